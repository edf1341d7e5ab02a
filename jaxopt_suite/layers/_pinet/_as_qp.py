"""The projection onto a large polyhedron as a sparse QP, with no dense factors."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxopt_suite import qp
from jaxopt_suite._numerics.host_linalg import inverse_or_one
from jaxopt_suite._numerics.sparse_matrices import from_entries, is_sparse, stack_rows
from jaxopt_suite.layers._pinet._dual import stack_field, to_blocks
from jaxopt_suite.layers._pinet._method import Options
from jaxopt_suite.layers._pinet._project import (
    ProjectionSolution,
    masked,
    without_bad_numbers,
)
from jaxopt_suite.sets import ConvexSet, Rows
from jaxopt_suite.sets._internal import MOST_DENSE_LENGTH, Kind, kind_of

# Splitting keeps matrices of n x n. That pays until they are this many times the data.
_MOST_GROWTH = 16
# They take 20 n^2 bytes, which is 8 GB here.
MOST_SPLITTING_LENGTH = 20_000


def is_polyhedron(blocks: Sequence[Rows]) -> bool:
    """Whether all rows are equalities or intervals."""
    return all(block.within is None for block in blocks)


def suits_qp(blocks: Sequence[Rows], n: int) -> bool:
    """Whether the set is a polyhedron that is far smaller than its dense factors."""
    entries = sum(
        x.matrix.nse if is_sparse(x.matrix) else x.matrix.size for x in blocks
    )
    large = n > MOST_DENSE_LENGTH and _MOST_GROWTH * entries < n * n
    return large and is_polyhedron(blocks)


def _unit_rows(blocks: Sequence[Rows], raw: Array) -> tuple[Any, Array]:
    """Returns the blocks' matrix with rows of unit length, and their scales."""
    matrix = stack_rows([x.matrix for x in blocks], len(raw), raw.dtype)
    (row, column), count = matrix.indices.T, len(matrix)
    if not count:
        return matrix, raw[:0]
    sizes = jax.lax.stop_gradient(abs(matrix.data))
    scale = inverse_or_one(jax.ops.segment_max(sizes, row, count))  # against overflow
    squares = jax.ops.segment_sum((scale[row] * sizes) ** 2, row, count)
    scale *= inverse_or_one(jnp.sqrt(squares))
    return from_entries(scale[row] * matrix.data, row, column, matrix.shape), scale


def project_as_qp(
    constraints: Sequence[ConvexSet],
    raw: Array,
    start: Array | None,
    tolerances: dict[str, Any],
    options: Options,
) -> tuple[ProjectionSolution, Array]:
    """Like `project`. Without `tolerances` the point is polished to its rounding."""
    n, dtype = len(raw), raw.dtype
    cleaned, clean_raw, valid = without_bad_numbers(constraints, raw)
    blocks, order = to_blocks(cleaned, n)
    equal = [x for x in blocks if kind_of(x) == Kind.ZERO]
    others = blocks[len(equal) :]
    (A, of_a), (G, of_g) = _unit_rows(equal, raw), _unit_rows(others, raw)
    offset = stack_field(others, "offset", 0, dtype)
    lower, upper = (
        of_g * (stack_field(others, name, fill, dtype) - offset)
        for name, fill in (("lower", -jnp.inf), ("upper", jnp.inf))
    )
    scales, init = jnp.concatenate([of_a, of_g]), None
    if start is not None:
        earlier = start[order] / scales
        y, z = jnp.split(jnp.where(jnp.isfinite(earlier).all(), earlier, 0), [len(A)])
        x, zero = jax.lax.stop_gradient(clean_raw - y @ A - z @ G), jnp.int32(0)
        nothing: Any = qp.Violation(y, z, x), jnp.zeros((), dtype)
        init = qp.QPSolution(
            x, nothing[1], zero, zero, nothing[1], None, y, z, 0 * x, nothing[0]
        )
    found = qp.solve_qp(
        from_entries(np.ones(n, dtype), np.arange(n), np.arange(n), (n, n)),
        jnp.where(valid, -clean_raw, jnp.nan),
        G,
        upper,
        A,
        -of_a * stack_field(equal, "offset", 0, dtype),
        h_lower=lower,
        init=init,
        **tolerances,
        max_steps=options.max_steps,
        history=options.history,
        progress=options.progress,
    )
    multipliers = (scales * jnp.concatenate([found.y, found.z]))[np.argsort(order)]
    history = found.history
    if history is not None:
        history = history._replace(value=history.value + (clean_raw**2).sum() / 2)
    counts = found.status, found.steps, found.residual, history
    return masked(cleaned, clean_raw, found.x, multipliers, *counts)

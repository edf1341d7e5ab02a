"""One projection from end to end: from the sets and a raw point to a `Solution`."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxopt_suite import sets
from jaxopt_suite._core import (
    Progress,
    Solution,
    Status,
    first_status,
    is_among,
    is_valid,
)
from jaxopt_suite._numerics.host_linalg import (
    apply,
    constant,
    dot,
    inverse_or_one,
    largest,
)
from jaxopt_suite._numerics.sparse_matrices import densified, is_sparse
from jaxopt_suite.layers._pinet._derivative import Primal, with_derivative
from jaxopt_suite.layers._pinet._dual import (
    reduce,
    rounding,
    stack_field,
    to_blocks,
    to_pieces,
)
from jaxopt_suite.layers._pinet._factors import Factors, factorize
from jaxopt_suite.layers._pinet._finish import Found
from jaxopt_suite.layers._pinet._method import Options, search
from jaxopt_suite.layers._pinet._optimality import Problem
from jaxopt_suite.sets import ConvexSet, Rows
from jaxopt_suite.sets._internal import Kind, SimpleSet, kind_of

# In these an infinity is legal, bar a simplex's radius.
_BOUND_FIELDS = "lower", "upper", "radius"


class Settings(NamedTuple):
    """The settings that may be traced."""

    rtol: Any
    atol: Array
    rho: Array


class ProjectionSolution(Solution):
    """What `ProjectionLayer.solve` returns.

    `x` is the projection, and `value` is `|x - raw|^2 / 2`. `residual` is the largest
    error in the optimality condition, with every row scaled to unit length. An
    `INFEASIBLE` or `STALLED` sample has a finite `x` and no derivative; a `NON_FINITE`
    one has NaN.

    Attributes:
        violation: Each set's `violation` at `x`, joined in the order of the sets.
        multipliers: One for each row, in the order of the sets, such that
            `x - raw + rows.T @ multipliers = 0`; positive at an upper bound. The rows
            of a box or a ball are its entries; a simplex has its sum and then its
            entries; a cone has those of F and then f.
    """

    violation: Array
    multipliers: Array


def has_closed_form(constraints: Sequence[ConvexSet]) -> bool:
    """Whether the layer is one set that needs neither factors nor iterations."""
    if len(constraints) != 1:
        return False
    (one,) = constraints
    standard_cone = isinstance(one, sets.SecondOrderCone) and one.F is None
    return standard_cone or isinstance(one, SimpleSet)


def _cleaned(one: ConvexSet) -> tuple[ConvexSet, Array]:
    """Returns the set with zeros for illegal numbers, and whether it had none.

    Entry by entry, so that data which a batch shares stays shared.
    """
    fields, valid = {}, jnp.array(True)
    for field in dataclasses.fields(one):
        value = getattr(one, field.name)
        if is_sparse(value):
            legal = jnp.isfinite(value.data)
            entries = jnp.where(legal, value.data, 0), value.indices
            fields[field.name] = type(value)(entries, shape=value.shape)
            valid &= legal.all()
        elif isinstance(value, jax.Array):
            bound = field.name in _BOUND_FIELDS and not isinstance(one, sets.Simplex)
            legal = ~jnp.isnan(value) if bound else jnp.isfinite(value)
            fields[field.name], valid = jnp.where(legal, value, 0), valid & legal.all()
    return dataclasses.replace(one, **fields), valid


def without_bad_numbers(
    constraints: Sequence[ConvexSet], raw: Array
) -> tuple[list[ConvexSet], Array, Array]:
    """Returns both with zeros for illegal numbers, and whether they had none."""
    pairs = [_cleaned(one) for one in constraints]
    valid = jnp.stack([jnp.isfinite(raw).all(), *(legal for _, legal in pairs)]).all()
    return [one for one, _ in pairs], jnp.where(jnp.isfinite(raw), raw, 0), valid


def _without_steps(status: Array, dtype: Any, options: Options) -> Found:
    steps, zero = jnp.zeros_like(status), jnp.zeros((), dtype)
    if options.progress:
        Progress("projection", options.max_steps).close(steps, zero)
    return Found(jnp.zeros(0, dtype), zero, status, steps, options.blank_history(dtype))


def _closed_form(one: Any, raw: Array, options: Options) -> tuple[Array, Array, Found]:
    """Returns the projection onto a lone simple set, and its multipliers."""
    y = one.project(raw)
    empty = jnp.isnan(y)
    y = jnp.where(empty, raw, y)
    multipliers = one._part(raw - y) if isinstance(one, SimpleSet) else raw - y
    if isinstance(one, sets.Simplex):
        level = multipliers[jnp.argmax(one._part(raw))]
        multipliers = jnp.append(level, multipliers - level)
    status = first_status((empty.any(), Status.INFEASIBLE), (True, Status.SOLVED))
    return y, multipliers, _without_steps(status, raw.dtype, options)


def _stack_rows(blocks: Sequence[Rows], scale: Array, n: int) -> Array:
    rows = [jnp.asarray(block.matrix, scale.dtype) for block in blocks]
    return scale[:, None] * jnp.concatenate([jnp.zeros((0, n), scale.dtype), *rows])


def _equilibrated(
    blocks: Sequence[Rows],
    factors: Factors,
    raw: Array,
    settings: Settings,
    precision: np.dtype,
) -> tuple[Problem, Array]:
    """Returns the problem in the factors' scales, and whether a set is empty."""
    equal = [block for block in blocks if kind_of(block) == Kind.ZERO]
    others = blocks[len(equal) :]
    b = -factors.equality_scale * stack_field(equal, "offset", 0, raw.dtype)
    offset = jnp.zeros(len(factors.rows), raw.dtype)
    if any(block.offset is not None for block in others):
        offset = factors.row_scale * stack_field(others, "offset", 0, raw.dtype)
    pieces, empty = to_pieces(others, factors.row_scale)
    A = _stack_rows(equal, factors.equality_scale, len(raw))
    C = _stack_rows(others, factors.row_scale, len(raw))
    tolerances = settings.rtol, settings.atol, settings.rtol + rounding(precision)
    return Problem(raw, A, b, C, offset, pieces, factors, *tolerances), empty


def _iterative(
    constraints: Sequence[ConvexSet],
    factors: Factors | None,
    raw: Array,
    start: Array | None,
    valid: Array,
    settings: Settings,
    options: Options,
) -> tuple[Array, Array, Found]:
    blocks, order = densified(to_blocks(constraints, len(raw)))
    fresh, cutoff, rho = factors is None, options.cutoff, constant(settings.rho)
    if factors is None:
        matrices = [x._replace(matrix=constant(x.matrix)) for x in blocks]
        factors = factorize(matrices, len(raw), options.method, rho, cutoff)
    factors = jax.tree.map(
        lambda x: jnp.asarray(x, bool if x.dtype == bool else raw.dtype), factors
    )
    assert factors is not None
    data, empty = _equilibrated(blocks, factors, raw, settings, options.precision)
    problem = lax.stop_gradient(data)
    y0, A, b = problem.raw, problem.A, problem.b
    if len(b):
        y0 += apply(factors.inverse, b - apply(A, y0))
    dual = reduce(problem.pieces, factors, apply(problem.C, y0) + problem.offset)
    if start is not None:
        earlier = start[order[len(b) :]] / factors.row_scale
        start = jnp.where(jnp.isfinite(earlier).all(), earlier, 0)
    found, point, nu, eliminated = search(
        problem, dual, y0, rho, start, valid, empty, fresh, options
    )
    by_factors = dot(problem.raw - y0, factors.inverse)
    by_factors -= dot(found.mu, factors.coupling)
    solution = Primal(point.y, jnp.where(eliminated, nu, by_factors), found.mu)
    # The derivative is as accurate, relative to its size, as the point.
    accuracy = problem.rtol + problem.atol * inverse_or_one(largest(dual.g))
    accuracy = jnp.where(eliminated, 0, jnp.clip(accuracy, rounding(raw.dtype), 1e-3))
    if blocks:
        solution = with_derivative(solution, point.z, data, dual, accuracy, cutoff)
    scaled = factors.equality_scale * solution.nu, factors.row_scale * solution.mu
    multipliers = jnp.concatenate(scaled)[np.argsort(order)]
    return solution.y if blocks else raw, multipliers, found


def project(
    constraints: Sequence[ConvexSet],
    factors: Factors | None,
    raw: Array,
    start: Array | None,
    settings: Settings,
    options: Options,
) -> tuple[ProjectionSolution, Array]:
    """Returns the solution, and its point with NaN unless it is solved.

    Args:
        constraints: The sets, in the dtype of `raw`.
        factors: Of their matrices, or None to compute them here.
        raw: The point to project.
        start: The multipliers of an earlier solution.
        settings: The numbers.
        options: The static settings.
    """
    cleaned, raw, valid = without_bad_numbers(constraints, raw)
    rtol, atol, rho = settings
    in_range = (rtol >= 0) & (atol >= 0) & (rho > 0) & jnp.isfinite(rtol + atol + rho)

    if has_closed_form(cleaned):
        y, multipliers, found = _closed_form(cleaned[0], raw, options)
    else:
        y, multipliers, found = _iterative(
            cleaned, factors, raw, start, valid & in_range, settings, options
        )
    status = first_status(
        (~in_range, Status.INVALID_INPUT),
        (
            ~valid | (found.status == Status.SOLVED) & ~jnp.isfinite(y).all(),
            Status.NON_FINITE,
        ),
        (True, found.status),
    )
    counts = status, found.steps, found.residual, found.history
    return masked(cleaned, raw, y, multipliers, *counts)


def masked(
    constraints: Sequence[ConvexSet],
    raw: Array,
    y: Array,
    multipliers: Array,
    status: Array,
    steps: Array,
    residual: Array,
    history: Any,
) -> tuple[ProjectionSolution, Array]:
    """Returns what `project` does, with no derivative for a sample that failed."""
    usable, shown = is_among(status, Status.SOLVED, Status.MAX_STEPS), is_valid(status)

    def result(x: Array) -> Array:
        # Selects, so that not even a NaN flows back into a failed sample.
        return jnp.where(usable, x, jnp.where(shown, lax.stop_gradient(x), jnp.nan))

    violation = jnp.concatenate([y[:0], *(one.violation(y) for one in constraints)])
    solution = ProjectionSolution(
        x=result(y),
        value=result(((y - raw) ** 2).sum() / 2),
        status=status,
        steps=steps,
        residual=jnp.where(shown, residual, jnp.nan),
        history=history,
        violation=result(violation),
        multipliers=result(multipliers),
    )
    return solution, jnp.where(status == Status.SOLVED, y, jnp.nan)

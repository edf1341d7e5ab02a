"""Sparse matrices as BCOO, whichever format they came in."""

from collections.abc import Callable, Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from jax.experimental.sparse import BCOO, BCSR

from jaxopt_suite._core import checks
from jaxopt_suite._numerics.host_linalg import dot


def is_sparse(value: Any) -> bool:
    """Whether it is a sparse matrix of JAX's or SciPy's."""
    return isinstance(value, BCOO | BCSR) or scipy.sparse.issparse(value)


def from_entries(values: Any, row: Any, column: Any, shape: tuple[int, ...]) -> BCOO:
    """Returns a matrix in which repeated entries add up. Concrete ones stay so."""
    with jax.ensure_compile_time_eval():
        indices = jnp.stack([jnp.asarray(x, jnp.int32) for x in (row, column)], 1)
        return BCOO((jnp.asarray(values), indices), shape=shape)


def as_bcoo(name: str, value: Any) -> BCOO:
    """Checks a sparse matrix."""
    if isinstance(value, BCSR):
        value = value.to_bcoo()
    if value.ndim != 2 or (isinstance(value, BCOO) and value.n_sparse != 2):
        raise ValueError(f"{name} must have just two sparse axes, got {value!r}.")
    if isinstance(value, BCOO):
        checks.real_array(name, value.data)
        return value
    coo = value.tocoo()
    return from_entries(checks.real_array(name, coo.data), coo.row, coo.col, coo.shape)


def array_or_bcoo(name: str, value: Any) -> Any:
    """Accepts real data, dense or sparse."""
    return (as_bcoo if is_sparse(value) else checks.real_array)(name, value)


def map_floats(fn: Callable[[Any], Any], tree: Any) -> Any:
    """Like `jax.tree.map`, but leaves indices alone."""
    return jax.tree.map(lambda x: fn(x) if eqx.is_inexact_array(x) else x, tree)


def cast(tree: Any, dtype: Any) -> Any:
    """Returns all leaves in a dtype, except for the indices of BCOO matrices."""

    def one(x: Any) -> Any:
        if is_sparse(x):
            return BCOO((jnp.asarray(x.data, dtype), x.indices), shape=x.shape)
        return jnp.asarray(x, dtype)

    return jax.tree.map(one, tree, is_leaf=is_sparse)


def times(matrix: Any, x: Any) -> Any:
    """Returns the product of a dense or sparse matrix and a vector."""
    return matrix @ x if is_sparse(matrix) else dot(matrix, x)


def densified(tree: Any) -> Any:
    """Returns a pytree with arrays in place of its BCOO matrices."""
    with jax.ensure_compile_time_eval():
        return jax.tree.map(
            lambda x: x.todense() if is_sparse(x) else x, tree, is_leaf=is_sparse
        )


def stack_rows(matrices: Sequence[Any], n: int, dtype: Any) -> BCOO:
    """Joins dense and sparse matrices of n columns, one below the other."""
    parts, count = [(jnp.zeros(0, dtype), *np.zeros((2, 0), np.int32))], 0
    for matrix in matrices:
        if isinstance(matrix, BCOO):
            values, (row, column) = matrix.data, matrix.indices.T
            # Padding lies outside its matrix, and must not land in the next.
            values = jnp.where((row < len(matrix)) & (column < n), values, 0)
        else:
            values, (row, column) = matrix.ravel(), jnp.indices(matrix.shape)
        parts.append((values.astype(dtype), count + row.ravel(), column.ravel()))
        count += len(matrix)
    values, row, column = map(jnp.concatenate, zip(*parts, strict=True))
    return from_entries(values, row, column, (count, n))

"""Factorizations that are safe under `vmap` and `shard_map`, and not differentiable."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import jax.scipy.linalg
from jax import Array
from jax.typing import ArrayLike

from jaxopt_suite._core import one_at_a_time
from jaxopt_suite._kernels import vary_like


def matmul(a: Array, b: Array) -> Array:
    """`a @ b` in full precision, which is not the default on a GPU."""
    return jnp.matmul(a, b, precision="highest")


def lapack(fn: Callable[..., Any], *arrays: Array) -> Any:
    """Calls a function that uses LAPACK, one batch element at a time."""
    arrays = vary_like(arrays, arrays)
    return vary_like(one_at_a_time(fn)(*arrays), arrays)


def shifted_solve(
    matrix: Array, shift: ArrayLike, b: Array, *, symmetric: bool = True
) -> Array:
    """Solves `(matrix + shift * I) x = b`, for eigenvalues that are not negative.

    A shift that is lost in the rounding of a diagonal entry is raised to that level, so
    that a Gram matrix of low rank still has a Cholesky factor. A symmetric matrix that
    is indefinite beyond the shift gives NaN.
    """
    if b.size == 0:
        return b
    rounding = 8 * len(b) ** 0.5 * float(jnp.finfo(b.dtype).eps)
    shift = jnp.maximum(shift, rounding * abs(jnp.diag(matrix)))

    def solve(matrix: Array, b: Array) -> Array:
        if symmetric:
            return jax.scipy.linalg.cho_solve(jax.scipy.linalg.cho_factor(matrix), b)
        return jax.scipy.linalg.lu_solve(jax.scipy.linalg.lu_factor(matrix), b)

    return lapack(solve, matrix + jnp.diag(shift), b)


def eigh(matrix: Array) -> tuple[Array, Array]:
    """Returns the eigenvalues, largest first, and their vectors as columns."""
    if matrix.size == 0:
        return jnp.diag(matrix), matrix
    finite = jnp.isfinite(matrix).all()  # LAPACK may never return on an infinity
    values, vectors = lapack(
        lambda x: tuple(jnp.linalg.eigh(x)), jnp.where(finite, matrix, 0)
    )
    return (
        jnp.where(finite, values[::-1], jnp.nan),
        jnp.where(finite, vectors[:, ::-1], jnp.nan),
    )

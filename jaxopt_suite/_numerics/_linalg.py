"""Factorizations that are safe under `vmap` and `shard_map`.

Those that call LAPACK are not differentiable.
"""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import jax.scipy.linalg
from jax import Array, lax
from jax.typing import ArrayLike

from jaxopt_suite._core import lapack
from jaxopt_suite._numerics._norms import unit


def matmul(a: Array, b: Array) -> Array:
    """`a @ b` in full precision, which is not the default on a GPU."""
    return jnp.matmul(a, b, precision="highest")


def cholesky(matrix: Array) -> Array:
    """Returns the lower factor of a symmetric matrix, or NaN if it is not definite."""
    # The transpose has the same entries, in the layout that LAPACK wants.
    return lapack(lambda x: lax.linalg.cholesky(x.T, symmetrize_input=False), matrix)


def solve_lower(factor: Array, b: Array, *, transposed: bool = False) -> Array:
    """Solves with a lower triangular matrix or its transpose."""

    def solve(factor: Array, columns: Array) -> Array:
        # LAPACK reads by columns, so the transpose costs no copy.
        return lax.linalg.triangular_solve(
            factor.T, columns, left_side=True, transpose_a=not transposed
        )

    return (
        lapack(solve, factor, b.reshape(len(b), -1)).reshape(b.shape) if b.size else b
    )


def cholesky_solve(factor: Array, b: Array) -> Array:
    """Solves with the matrix that `cholesky` factored."""
    return lapack(lambda x, b: jax.scipy.linalg.cho_solve((x, True), b), factor, b)


def inverse_cholesky(matrix: Array) -> Array:
    """Returns R with `R.T @ R` the inverse, or NaN unless it is positive definite."""

    def invert(x: Array) -> Array:
        return solve_lower(cholesky((x + x.T) / 2), jnp.eye(len(x), dtype=x.dtype))

    return lapack(invert, matrix)


def cholesky_with_inverse(matrix: Array) -> tuple[Array, Array]:
    """Returns a small matrix's lower factor and its inverse, or NaN if not definite.

    Under `vmap` it runs on vectors of problems, where LAPACK takes them one by one.
    """
    n = len(matrix)
    below = jnp.arange(n)[:, None]

    def eliminate(k: Any, table: Array) -> Array:
        pivot = table[k, k]
        row = table[k] * lax.rsqrt(jnp.where(pivot > 0, pivot, jnp.nan))
        others = jnp.where(below > k, table - row[:n, None] * row, table)
        return jnp.where(below == k, row, others)

    table = jnp.hstack([matrix, jnp.eye(n, dtype=matrix.dtype)])
    table = lax.fori_loop(0, n, eliminate, table)
    return jnp.tril(table[:, :n].T), table[:, n:]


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

    matrix += jnp.diag(shift)
    if symmetric:
        return lapack(lambda x, b: cholesky_solve(cholesky(x), b), matrix, b)
    return lapack(lambda x, b: jnp.linalg.solve(x, b), matrix, b)


def gauss_jordan(matrix: Array, b: Array, *, unroll: bool = False) -> Array:
    """Solves for the columns of b. A small positive definite matrix needs no pivoting.

    Under `vmap` it runs on vectors of problems, where LAPACK takes them one by one.
    """
    n = len(matrix)

    def eliminate(k: Any, table: Array) -> Array:
        row = table[k] / table[k, k]
        others = table - table[:, k, None] * row
        return jnp.where(jnp.arange(n)[:, None] == k, row, others)

    table = jnp.column_stack([matrix, b])
    if not unroll:
        return lax.fori_loop(0, n, eliminate, table)[:, n:]
    for k in range(n):
        table = eliminate(k, table)
    return table[:, n:]


def bfgs_update(matrix: Array, s: Array, y: Array) -> Array:
    """Makes a symmetric matrix map s to y. It is not finite unless both curve up."""
    image = matmul(matrix, s)
    old, new = image / jnp.sqrt(matmul(s, image)), y / jnp.sqrt(matmul(s, y))
    return matrix - jnp.outer(old, old) + jnp.outer(new, new)


def if_finite(fn: Callable[[Array], Any], matrix: Array) -> Any:
    """Calls `lapack`, or gives NaN for a matrix on which that might never return."""
    finite = jnp.isfinite(matrix).all()
    found = lapack(fn, jnp.where(finite, matrix, 0))
    return jax.tree.map(lambda x: jnp.where(finite, x, jnp.nan), found)


def eigh(matrix: Array) -> tuple[Array, Array]:
    """Returns the eigenvalues, largest first, and their vectors as columns."""
    if matrix.size == 0:
        return jnp.diag(matrix), matrix
    values, vectors = if_finite(lambda x: tuple(jnp.linalg.eigh(x)), matrix)
    return values[::-1], vectors[:, ::-1]


def singular_values(matrix: Array) -> Array:
    """Returns the singular values, or NaN for a matrix that is not finite."""
    return if_finite(lambda x: jnp.linalg.svdvals(x), matrix)


def cosines(a: Array, b: Array) -> Array:
    """Returns the cosine of each row of `a` with each of `b`."""
    return matmul(unit(a), unit(b).T)

"""Cholesky factors and their solves, safe under `vmap` and not differentiable."""

import jax.numpy as jnp
from jax import Array, lax

from jaxopt_suite._numerics._dense import lapack


def cholesky(matrix: Array) -> Array:
    """Returns the lower factor, or NaN if the matrix is not positive definite."""
    return lapack(lambda x: jnp.linalg.cholesky(x, symmetrize_input=False), matrix)


def solve_lower(factor: Array, b: Array) -> Array:
    """Solves `factor @ x = b` for a vector."""

    def solve(factor: Array, b: Array) -> Array:
        # LAPACK reads by columns, so the transpose costs no copy.
        return lax.linalg.triangular_solve(
            factor.T, b[:, None], left_side=True, transpose_a=True
        )[:, 0]

    return lapack(solve, factor, b)

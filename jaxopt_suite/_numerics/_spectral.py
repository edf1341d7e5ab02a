"""Top eigenvectors, singular values and roots of matrices; not differentiable."""

from collections.abc import Callable

import jax.numpy as jnp
import jax.scipy.linalg
from jax import Array, lax

from jaxopt_suite._kernels import vary_like
from jaxopt_suite._numerics._dense import eigh, lapack, matmul
from jaxopt_suite._numerics._norms import safe_norm


def inverse_cholesky(matrix: Array) -> Array:
    """Returns R with `R.T @ R` the inverse, or NaN unless it is positive definite."""

    def invert(matrix: Array) -> Array:
        identity = jnp.eye(len(matrix), dtype=matrix.dtype)
        factor = jnp.linalg.cholesky(matrix)
        return jax.scipy.linalg.solve_triangular(factor, identity, lower=True)

    return lapack(invert, matrix)


def singular_values(matrix: Array) -> Array:
    """Returns the singular values, or NaN for a matrix that is not finite."""
    finite = jnp.isfinite(matrix).all()  # LAPACK may never return on an infinity
    values = lapack(lambda x: jnp.linalg.svdvals(x), jnp.where(finite, matrix, 0))
    return jnp.where(finite, values, jnp.nan)


def lanczos_vector(
    matvec_fn: Callable[[Array], Array], like: Array, num_steps: int
) -> Array:
    """Returns a unit vector near the top eigenvector of a symmetric matrix."""
    n, steps = len(like), min(num_steps, len(like))
    positions = jnp.arange(1, n + 1, dtype=like.dtype)

    def extend(i: Array, carry: tuple[Array, ...]) -> tuple[Array, ...]:
        basis, images, vector = carry
        size = safe_norm(vector)
        vector -= matmul(matmul(basis, vector), basis)
        # At the start, and in an invariant subspace, go on from an arbitrary vector.
        spent = safe_norm(vector) <= 100 * jnp.finfo(like.dtype).eps * size
        fresh = jnp.sin((i + 1).astype(like.dtype) * positions**1.5)
        vector = jnp.where(spent, fresh, vector)
        for _ in range(2):
            vector -= matmul(matmul(basis, vector), basis)
        vector /= safe_norm(vector)
        image = matvec_fn(vector)
        return basis.at[i].set(vector), images.at[i].set(image), image

    empty = jnp.zeros((steps, n), like.dtype)
    carry = vary_like((empty, empty, empty[0]), like)
    basis, images, _ = lax.fori_loop(0, steps, extend, carry)
    vector = matmul(eigh(matmul(basis, images.T))[1][:, 0], basis)
    return vector / safe_norm(vector)

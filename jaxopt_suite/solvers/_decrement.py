"""The test of a minimum: what one exact Newton step could still gain."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array

from jaxopt_suite._numerics import (
    conjugate_gradients,
    eigh,
    largest_eigenvalue,
    matmul,
    safe_norm,
)

# Both tests return `g @ inv(H) @ g`, the size of H on `sizes`, and whether H is seen to
# have a negative eigenvalue.


def dense_test(matrix: Array, gradient: Array, sizes: Array) -> tuple[Array, ...]:
    """Decomposes the Hessian, with each unknown in its own units."""
    eps, diagonal = float(jnp.finfo(gradient.dtype).eps), abs(jnp.diag(matrix))
    # Only a saddle has an entry that dwarfs the diagonal entries beside it.
    units = jnp.sqrt(jnp.where(diagonal == 0, abs(matrix).max(1), diagonal))
    flat = units == 0
    units = jnp.where(flat, 1, units)
    values, vectors = eigh(matrix / units / units[:, None])
    modes, top = matmul(gradient / units, vectors), jnp.maximum(abs(values).max(), 1)
    decrement = safe_norm(modes / jnp.sqrt(jnp.maximum(abs(values), eps * top))) ** 2
    return (
        jnp.where((flat & (gradient != 0)).any(), jnp.inf, decrement),
        matmul(sizes, matmul(abs(matrix), sizes)),
        values[-1] < -(eps**0.5) * top,
    )


def iterative_test(
    matvec_fn: Callable[[Array], Array], gradient: Array, sizes: Array, max_steps: int
) -> tuple[Array, ...]:
    """Solves by conjugate gradients, and looks for a saddle by power iteration."""
    eps = float(jnp.finfo(gradient.dtype).eps)
    top = largest_eigenvalue(matvec_fn, gradient, max_steps=10)[0]
    softest = largest_eigenvalue(
        lambda v: top * v - matvec_fn(v), jnp.zeros_like(gradient), max_steps=30
    )[1]

    # The shift keeps the gradient's rounding from growing along a flat direction.
    def shifted(v: Array) -> Array:
        return matvec_fn(v) + eps * top * v

    step = conjugate_gradients(shifted, gradient, rtol=1e-3, max_steps=max_steps)
    # What is left unsolved is taken to lie where the matrix is softest.
    left = safe_norm(gradient - shifted(step))
    unsolved = jnp.where(left == 0, 0, left * (left / (eps**0.5 * top)))
    return (
        abs(matmul(gradient, step)) + unsolved,
        matmul(sizes, abs(matvec_fn(sizes))),
        matmul(softest, matvec_fn(softest)) < -(eps**0.5) * top,
    )

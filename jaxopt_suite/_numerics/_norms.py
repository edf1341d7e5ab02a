"""Norms that neither overflow nor underflow."""

import jax.numpy as jnp
from jax import Array, lax


def safe_norm(
    x: Array, axis: int | tuple[int, ...] | None = None, *, keepdims: bool = False
) -> Array:
    """Returns the root of the sum of squares, whose gradient at 0 is 0."""
    peak = lax.stop_gradient(jnp.max(abs(x), axis, keepdims=True, initial=0))
    zero = peak == 0
    squares = jnp.sum((x / jnp.where(zero, 1, peak)) ** 2, axis, keepdims=True)
    norm = peak * jnp.sqrt(jnp.where(zero, 1, squares))
    return norm if keepdims else norm.squeeze(axis)


def largest(x: Array, axis: int | None = None) -> Array:
    """Returns the largest magnitude, or 0 if there is no entry."""
    return abs(x).max(axis, initial=0)

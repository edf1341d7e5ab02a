"""Entrywise helpers that the engines share."""

import jax.numpy as jnp
from jax import Array, lax


def finite_or_zero(x: Array) -> Array:
    """Replaces infinities and NaN by 0."""
    return jnp.where(jnp.isfinite(x), x, 0)


def power_of_two(x: Array) -> Array:
    """The nearest power of two: scaling by it rounds nothing."""
    info = jnp.finfo(x.dtype)
    bits = lax.bitcast_convert_type(x * 2**0.5, jnp.dtype(f"int{info.bits}"))
    return lax.bitcast_convert_type(bits >> info.nmant << info.nmant, x.dtype)

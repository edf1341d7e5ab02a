"""Weighted draws from uniform numbers, so that one call for bits serves many."""

import jax.numpy as jnp
from jax import Array


def draw(weights: Array, uniform: Array) -> Array:
    """Turns uniform numbers into indices, in proportion to a vector of weights."""
    total = jnp.cumsum(weights)
    found = (total <= (uniform * total[-1])[..., None]).sum(-1)
    return jnp.minimum(found, jnp.argmax(total)).astype(jnp.int32)

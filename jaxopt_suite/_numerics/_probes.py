"""Fixed vectors without a pattern, for estimates that must need no random key."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxopt_suite._kernels import vary_like


def irregular(like: Array, phase: ArrayLike = 1.0) -> Array:
    """Returns a vector in [-1, 1] with no pattern that a problem is likely to share."""
    positions = jnp.arange(1, like.size + 1, dtype=like.dtype)
    return vary_like(jnp.sin(phase * positions**1.5), like)


def probes(count: int, like: Array) -> Array:
    """Returns vectors of standard normal numbers, the same at each call."""
    draws = np.random.default_rng(0).standard_normal((count, like.size), np.float32)
    return vary_like(jnp.asarray(draws, like.dtype), like)


def probes_on_device(count: int, like: Array) -> Array:
    """As `probes`, with other numbers that add no large constant to the program."""
    # No key that a user would choose: a start drawn with it would share its directions.
    key = jax.random.fold_in(jax.random.key(0x5EED), 0x7A9E31C5)
    return jax.random.normal(key, (count, like.size), like.dtype)

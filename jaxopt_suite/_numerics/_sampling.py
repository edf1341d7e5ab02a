"""Random draws: weighted indices, a user's minibatches, and probes.

Probes are fixed vectors without a pattern, for estimates that must need no random key.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxopt_suite._core import checks
from jaxopt_suite._kernels import vary_like, with_batch_rule


def draw(weights: Array, uniform: Array) -> Array:
    """Turns uniform numbers into indices, in proportion to a vector of weights."""
    total = jnp.cumsum(weights)
    found = (total <= (uniform * total[-1])[..., None]).sum(-1)
    return jnp.minimum(found, jnp.argmax(total)).astype(jnp.int32)


def minibatch(
    sample_fn: Callable[..., Any] | None, args: tuple[Any, ...], key: Any, index: Any
) -> tuple[Any, ...]:
    """Returns the `args` of one step: a sample if there is a `sample_fn`, else all."""
    if sample_fn is None:
        return args
    batch = sample_fn(jax.random.fold_in(key, index), *args)
    checks.instance("the result of sample_fn", batch, tuple, "a tuple")
    return batch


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


def top_indices(values: Array, count: int) -> Array:
    """Those of the largest entries. For `lax.top_k`, XLA gathers a sharded batch."""

    def indices(values: Array) -> Array:
        return lax.top_k(values, count)[1]

    return with_batch_rule(indices, lambda _, x: indices(x))(lax.stop_gradient(values))

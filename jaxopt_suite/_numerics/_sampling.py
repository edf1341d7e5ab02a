"""Random draws: weighted indices, and a user's minibatches."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxopt_suite._core import checks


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

"""Regret matching on arrays whose last axis is a simplex."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike


def advantages(x: Array, gradient: Array, allowed: ArrayLike = True) -> Array:
    """Returns how much less than x each action loses, or 0 where it is not allowed."""
    # Measured from the best action, a large common part costs no digits.
    least = gradient.min(-1, keepdims=True, where=allowed, initial=jnp.inf)
    excess = jnp.where(allowed, gradient - least, 0)
    return jnp.where(allowed, (x * excess).sum(-1, keepdims=True) - excess, 0)


def proportional(weights: Array, fallback: Array) -> Array:
    """Scales the positive part to a sum of 1; without one, returns the fallback."""
    weights = jnp.maximum(weights, 0)
    total = weights.sum(-1, keepdims=True)
    return jnp.where(total == 0, fallback, weights / jnp.where(total == 0, 1, total))


class RegretRule(NamedTuple):
    """A variant of regret matching."""

    plus: bool
    predictive: bool
    discount: ArrayLike

    def step(self, x: Array, regrets: Array, gained: Array) -> tuple[Array, Array]:
        """Returns the next point and regrets, after a round with these advantages."""
        regrets = (1 - jnp.asarray(self.discount, x.dtype)) * regrets + gained
        if self.plus:
            regrets = jnp.maximum(regrets, 0)
        weights = regrets + gained if self.predictive else regrets
        return proportional(weights, x), regrets

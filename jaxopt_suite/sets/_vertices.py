"""Closed-form minimisers of a linear cost."""

import math

import jax.numpy as jnp
from jax import Array, lax

from jaxopt_suite._numerics import maximum


def _relative(x: Array) -> tuple[Array, Array]:
    """Returns the magnitudes over the largest, and the largest."""
    peak = lax.stop_gradient(abs(x).max())
    return abs(x) / jnp.where(peak == 0, 1, peak), peak


def _power(x: Array, exponent: float) -> Array:
    return jnp.where(x == 0, 0, jnp.where(x == 0, 1, x) ** exponent)


def p_norm(x: Array, p: float) -> Array:
    """Returns the p-norm, without overflow."""
    if p == math.inf:
        return maximum(abs(x))
    ratios, peak = _relative(x)
    return peak * _power(_power(ratios, p).sum(), 1 / p)


def of_simplex(c: Array, radius: Array) -> Array:
    """Puts all weight on the cheapest entry."""
    return jnp.where(jnp.arange(len(c)) == jnp.argmin(c), radius, 0)


def of_ball(c: Array, radius: Array, p: float) -> Array:
    """The point of a p-norm ball around 0 at which Hoelder's inequality is tight."""
    corner = jnp.where(c == 0, 0, -jnp.sign(c) * radius)
    if p == 1:
        return jnp.where(jnp.arange(len(c)) == jnp.argmax(abs(c)), corner, 0)
    if p == math.inf:
        return corner
    sizes = _power(_relative(c)[0], 1 / (p - 1))
    length = p_norm(sizes, p)
    return corner * sizes / jnp.where(length == 0, 1, length)


def of_interval(c: Array, lower: Array | None, upper: Array | None) -> Array:
    """The cheaper end of each interval, or its point nearest to 0 where c is 0."""
    low = -jnp.inf if lower is None else lower
    high = jnp.inf if upper is None else upper
    idle = jnp.clip(jnp.zeros_like(c), low, high)
    return jnp.where(c > 0, low, jnp.where(c < 0, high, idle))

"""Closed-form projections onto sets that are not empty.

Each picks its branch with `where`, so that its Jacobian is that of one branch also at a
tie: symmetric, with eigenvalues in [0, 1]. The projection layer relies on that.
"""

import jax.numpy as jnp
from jax import Array, lax

from jaxopt_suite._core import do_while
from jaxopt_suite._numerics.host_linalg import norm


def onto_interval(x: Array, lower: Array | None, upper: Array | None) -> Array:
    """Clips each entry. None is no bound."""
    y = x
    if upper is not None:
        above = x > upper
        y = jnp.where(above if lower is None else above | (lower == upper), upper, y)
    return y if lower is None else jnp.where(x < lower, lower, y)


def onto_simplex(x: Array, radius: Array) -> Array:
    """Michelot's method: drops the entries below the threshold until none is left."""
    x = x - lax.stop_gradient(x.max())

    def threshold(x: Array, radius: Array, kept: Array) -> Array:
        return (jnp.where(kept, x, 0).sum() - radius) / kept.sum().astype(x.dtype)

    values, total = lax.stop_gradient((x, radius))

    def drop(before: Array) -> tuple[Array, Array]:
        kept = before & (values >= threshold(values, total, before))
        return kept, (kept != before).any()

    kept = do_while(drop, values >= -total)
    return jnp.where(kept, x - threshold(x, radius, kept), 0)


def onto_l1_ball(x: Array, radius: Array) -> Array:
    """Projects the magnitudes onto the simplex, if their sum is too large."""
    outside = abs(x).sum() > radius
    shrunk = onto_simplex(abs(x), jnp.where(outside, radius, 1))
    return jnp.where(outside, jnp.sign(x) * shrunk, x)


def onto_l2_ball(x: Array, radius: Array) -> Array:
    """Rescales x, if it is too long."""
    length = norm(x)
    outside = length > radius
    return x * (jnp.where(outside, radius, 1) / jnp.where(outside, length, 1))


def onto_cone(x: Array) -> Array:
    """Projects onto `|x[..., :-1]| <= x[..., -1]`."""
    length, height = norm(x[..., :-1])[..., None], x[..., -1:]
    inside, opposite = length <= height, length <= -height
    level = (length + height) / 2
    ratio = level / jnp.where(inside | opposite, 1, length)
    last = jnp.arange(x.shape[-1]) == x.shape[-1] - 1
    edge = jnp.where(last, level, ratio * x)
    return jnp.where(inside, x, jnp.where(opposite, 0, edge))

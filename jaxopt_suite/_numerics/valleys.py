"""A stationary point that the precision cannot tell from a slope."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax

# A change of f counts as plain at this many times its rounding.
_PLAIN = 100
# This many sizes away, a curved valley has left its tangent.
_FAR = 8


def value_rounding(value: Array, stiffness: Array) -> Array:
    """Estimates the rounding of f, given `abs(x) @ abs(H) @ abs(x)`.

    A sum of squares hides terms as large as the root of that in its residuals.
    """
    eps, size, terms = jnp.finfo(value.dtype).eps, abs(value), jnp.sqrt(stiffness)
    return eps * (10 * size + terms * (jnp.sqrt(size) / 2 + eps * terms))


def may_hide_a_slope(
    objective: Callable[[Array], Array],
    x: Array,
    value: Array,
    stiffness: Array,
    direction: Array,
    curvature: Array,
) -> Array:
    """Whether x lies in a flat, curved valley, with a value that keeps few digits.

    `a exp(-k t) + c` has one where k nears 0 and the terms grow. No straight step can
    follow it, and its slope is rounding. A value that is itself rounding is a minimum.

    Args:
        objective: f.
        x: A stationary point.
        value: f at x.
        stiffness: As for `value_rounding`.
        direction: The flattest one, so long that it changes an unknown by its own size.
        curvature: `direction @ H @ direction`.
    """
    eps, plain = jnp.finfo(x.dtype).eps, _PLAIN * value_rounding(value, stiffness)
    residuals = jnp.sqrt(abs(value) / stiffness)
    blurred = (2 * eps < residuals) & (residuals < eps ** (1 / 3))
    distances = jnp.array([_FAR / 2, _FAR], x.dtype)
    half, rise = lax.map(lambda t: objective(x + t * direction), distances) - value
    # Twice as far, a kink gives twice the rise, a bowl 4 times, and a curved valley 16.
    curved = ~(rise < jnp.maximum(6 * half, _FAR * plain))
    return blurred & (abs(curvature) < 10 * plain) & curved

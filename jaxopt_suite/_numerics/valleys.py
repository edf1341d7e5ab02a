"""Detects a point that is stationary only because rounding hides its slope."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax

# A change of f counts as significant at this many times its rounding.
_SIGNIFICANT = 100
# This many times the size of x away, a curved valley has left its tangent.
_FAR = 8


def value_rounding(value: Array, hessian_terms: Array) -> Array:
    """Estimates the rounding of f, given `abs(x) @ abs(H) @ abs(x)`.

    A sum of squares hides terms as large as the root of that in its residuals.
    """
    eps, size, terms = jnp.finfo(value.dtype).eps, abs(value), jnp.sqrt(hessian_terms)
    return eps * (10 * size + terms * (jnp.sqrt(size) / 2 + eps * terms))


def may_hide_a_slope(
    objective: Callable[[Array], Array],
    x: Array,
    value: Array,
    hessian_terms: Array,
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
        hessian_terms: As for `value_rounding`.
        direction: The flattest one, so long that it changes an unknown by its own size.
        curvature: `direction @ H @ direction`.
    """
    eps = jnp.finfo(x.dtype).eps
    significant = _SIGNIFICANT * value_rounding(value, hessian_terms)
    residuals = jnp.sqrt(abs(value) / hessian_terms)
    distances = _FAR * jnp.array([1 / 2, -1 / 2, 1, -1], x.dtype)
    rises = lax.map(lambda t: objective(x + t * direction), distances) - value
    half, rise = rises.reshape(2, 2)
    # Twice as far, a kink rises 2 times as much and a bowl 4. A curved valley rises 16
    # times, or no more where the model has saturated.
    straight = (rise < _FAR * significant) | (1.5 * half < rise) & (rise < 6 * half)
    few_digits = (2 * eps < residuals) & (residuals < eps ** (1 / 3))
    return few_digits & (abs(curvature) < 10 * significant) & ~straight.all()

"""An exact line search, as the root of a slope."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxopt_suite._core import while_loop

_MOST_TRIALS = 60


class _Bracket(NamedTuple):
    trial: Array
    low: Array
    below: Array  # the slope at `low`
    high: Array
    above: Array
    side: Array  # which end moved last: -1 for `low`, and 1 for `high`
    done: Array


def root(
    slope_fn: Callable[[Array], Array],
    at_zero: Array,
    guess: Array,
    most: float,
    rtol: float,
) -> Array:
    """Returns where a rising function crosses 0 in [0, most], or the nearer end.

    The guess is widened to a bracket, which the Illinois method narrows. NaN counts as
    too far.
    """

    def refine(bracket: _Bracket) -> _Bracket:
        trial, low, below, high, above, side, _ = bracket
        slope = slope_fn(trial)
        short = slope <= 0
        done = (abs(slope) <= rtol * -at_zero) | short & (trial >= most)
        low = jnp.where(short | done, trial, low)
        high = jnp.where(short, high, trial)
        below = jnp.where(short, slope, jnp.where(side > 0, below / 2, below))
        above = jnp.where(short, jnp.where(side < 0, above / 2, above), slope)
        secant = low + (high - low) * (below / (below - above))
        inside = (secant > low) & (secant < high)
        trial = jnp.where(inside, secant, (low + high) / 2)
        trial = jnp.where(jnp.isinf(high), jnp.minimum(4 * low, most), trial)
        done |= low >= (1 - rtol) * high
        side = jnp.where(short, -1, 1).astype(side.dtype)
        return _Bracket(trial, low, below, high, above, side, done)

    zero, far = jnp.zeros_like(guess), jnp.full_like(guess, jnp.inf)
    first = _Bracket(guess, zero, at_zero, far, far, zero, ~(at_zero < 0))
    return while_loop(lambda b: ~b.done, refine, first, max_steps=_MOST_TRIALS).low

"""Line searches: backtracking by any rule of acceptance, and an exact search."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxopt_suite._core import while_loop


class Backtracked(NamedTuple):
    """The last trial of `backtrack`."""

    size: Array
    trial: Any
    done: Array  # False if the search ran out of trials
    count: Array


def backtrack(
    try_fn: Callable[[Array], tuple[Any, Array]],
    size: Array,
    factor: float,
    max_steps: ArrayLike,
    *,
    otherwise: Any = (),
    due: ArrayLike = True,
) -> Backtracked:
    """Tries `size`, `factor * size` and so on, until a trial ends the search.

    Args:
        try_fn: Returns a trial for a step size or a curvature, and whether to stop.
        size: The first of those.
        factor: From one trial to the next.
        max_steps: The most trials.
        otherwise: A pytree shaped like a trial, and the result if none is due.
        due: Whether to search at all.
    """

    def attempt(last: Backtracked) -> Backtracked:
        tried = jnp.where(last.count == 0, last.size, factor * last.size)
        return Backtracked(tried, *try_fn(tried), last.count + 1)

    first = Backtracked(size, otherwise, ~jnp.asarray(due), jnp.int32(0))
    return while_loop(lambda x: ~x.done & (x.count < max_steps), attempt, first)


def actual_reduction(
    decrease: Array, by_slopes: Array, noise: Array
) -> tuple[Array, Array]:
    """Returns how far a step lowered f, and whether that is within f's rounding.

    Args:
        decrease: The difference of the two values.
        by_slopes: The trapezoidal rule, `-(g + g_new) @ step / 2`. It takes the place
            of a difference that is all rounding (Hager and Zhang, 2005).
        noise: The rounding error of f.
    """
    below_noise = (abs(decrease) <= noise) & (by_slopes <= noise)
    return jnp.where(below_noise, by_slopes, decrease), below_noise


_MOST_TRIALS = 60


class _Bracket(NamedTuple):
    trial: Array
    low: Array
    below: Array  # the slope at `low`
    high: Array
    above: Array
    side: Array  # which end moved last: -1 for `low`, and 1 for `high`
    done: Array


def line_minimum(
    slope_fn: Callable[[Array], Array],
    at_zero: Array,
    guess: Array,
    most: float,
    rtol: float,
) -> Array:
    """Returns where a rising slope crosses 0 in [0, most], or the nearer end.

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

"""Statistics of the live entries of a vector, which ties and outliers do not upset."""

import jax.numpy as jnp
from jax import Array

_FENCE = 5.0  # an outlier lies this many of `score_floor`'s steps below the median


def below_top(values: Array, live: Array) -> Array:
    """Returns an eighth of each live value less the largest, and 0 elsewhere.

    It cannot overflow, and equal values give equal results however XLA fuses it.
    """
    top = jnp.max(values, where=live, initial=-jnp.inf)
    return jnp.where(live, values / 8 - top / 8, 0)


def standardized(values: Array, live: Array) -> tuple[Array, Array]:
    """Returns the live values at mean 0 and variance 1, 0 elsewhere, and their spread.

    Values that are all equal give zeros. Huge and tiny ones do not overflow.
    """
    count = jnp.maximum(live.sum(), 1).astype(values.dtype)
    gaps = below_top(values, live)
    size = jnp.where(gaps.min() < 0, -gaps.min(), 1)
    gaps = jnp.where(live, gaps / size - (gaps / size).sum() / count, 0)
    spread = jnp.sqrt((gaps**2).sum() / count)
    spread = jnp.where(spread > 0, spread, 1)
    return gaps / spread, 8 * (size * spread)


def live_quantile(values: Array, live: Array, level: Array) -> Array:
    """Returns quantiles of the live entries of a vector, and 0 if there are none."""
    last = jnp.maximum(live.sum() - 1, 0)
    ranked = jnp.sort(jnp.where(live, values, jnp.inf))
    position = level * last.astype(values.dtype)
    below = position.astype(jnp.int32)
    low, high = ranked[below], ranked[jnp.minimum(below + 1, last)]
    return jnp.where(live.any(), low + (position % 1) * (high - low), 0)


def live_entry(values: Array, live: Array, level: float) -> Array:
    """Returns the live entry at a quantile or just below, and inf if none is live."""
    last = jnp.maximum(live.sum() - 1, 0).astype(values.dtype)
    return jnp.sort(jnp.where(live, values, jnp.inf))[(level * last).astype(jnp.int32)]


def score_floor(scores: Array, live: Array) -> Array:
    """Returns the least live score or, if there are outliers, just under the rest.

    The yardstick is the step from the median to the 90% quantile, which no bad score
    enters. Both are of the distinct scores, so that ties cannot make it 0 and a fixed
    penalty counts once. With no live score, the result is inf.
    """
    ranked = jnp.sort(jnp.where(live, scores, jnp.inf))
    new = (ranked < jnp.inf) & (ranked != jnp.roll(ranked, 1).at[0].set(jnp.inf))
    count, rank = new.sum(), jnp.cumsum(new) - 1
    middle = (count - 1) // 2
    upper = jnp.maximum(9 * (count - 1) // 10, jnp.minimum(middle + 1, count - 1))
    median, high = (ranked[jnp.argmax(rank == x)] for x in (middle, upper))
    step = high - median
    least = jnp.min(ranked, where=ranked >= median - _FENCE * step, initial=jnp.inf)
    return jnp.where(least > ranked[0], jnp.maximum(least - step, ranked[0]), ranked[0])


def standardized_scores(scores: Array, live: Array) -> tuple[Array, Array]:
    """Is `standardized`, after raising the outliers to `score_floor`."""
    return standardized(jnp.maximum(scores, score_floor(scores, live)), live)

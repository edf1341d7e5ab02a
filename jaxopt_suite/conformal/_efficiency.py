"""How much longer than ideal the intervals are, and how to divide the data."""

import enum
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxopt_suite._core import checks, jit
from jaxopt_suite.conformal._method import allowed_misses

_MOST_CANDIDATES = 2**18


class Regime(enum.IntEnum):
    """Which training term leads the efficiency bound.

    Attributes:
        ROOT_N: alpha is at least `n ** -0.25`, and the gap falls as `1 / sqrt(n)`.
        SMALL_ALPHA: `1 / (alpha^2 n)` leads, so more training rows help most.
        VACUOUS: alpha is at most `n ** -0.5`, and the bound says nothing.
    """

    ROOT_N = 0
    SMALL_ALPHA = 1
    VACUOUS = 2


class EfficiencyBound(NamedTuple):
    """What `efficiency_bound` returns.

    Attributes:
        value: The bound.
        regime: A `Regime`, as an integer array.
    """

    value: Array
    regime: Array


class DataSplit(NamedTuple):
    """What `recommend_split` returns.

    Attributes:
        train_size: Rows to train on.
        calibration_size: Rows to calibrate on.
        bound: The efficiency bound there; infinite if the intervals will be.
        informative: False if no split has a bound below 1. The split is then even, as
            far as finite intervals allow.
    """

    train_size: Array
    calibration_size: Array
    bound: Array
    informative: Array


def _weights(weights: ArrayLike | None) -> Array | None:
    if weights is None:
        return None
    for weight in jax.tree.leaves(weights):
        checks.in_range("weights", weight)
    weights = checks.shaped("weights", weights, 4)
    return weights


def efficiency_bound(
    n: ArrayLike, m: ArrayLike, alpha: ArrayLike, *, weights: ArrayLike | None = None
) -> EfficiencyBound:
    """Returns `1/sqrt(n) + 1/(alpha^2 n) + 1/sqrt(m) + exp(-alpha^2 m)`.

    This is the order of the expected gap between the interval's length and the ideal
    one ("Non-Asymptotic Analysis of Efficiency in Conformalized Regression", Yao, He
    and Gastpar). Its constants are unknown, so it guarantees no length. It assumes
    linear quantiles, and a conditional density that is bounded above and below.

    Args:
        n: Training rows.
        m: Calibration rows.
        alpha: The allowed fraction of misses. These three broadcast.
        weights: Four factors for the terms, 1 by default.

    Examples:
        >>> from jaxopt_suite import conformal
        >>> value, regime = conformal.efficiency_bound(10_000, 10_000, 0.05)
        >>> print(f"{value:.2f}", conformal.Regime(int(regime)).name)
        0.06 SMALL_ALPHA
    """
    checks.in_range("n", n, 1)
    checks.in_range("m", m, 1)
    checks.in_range("alpha", alpha, 0, 1, "()")
    n, m, alpha = checks.floats(n=n, m=m, alpha=alpha)
    checks.broadcast_batch(n=n.shape, m=m.shape, alpha=alpha.shape)
    return _bound(n, m, alpha, _weights(weights))


@jit
def _bound(n: Array, m: Array, alpha: Array, weights: Array | None) -> EfficiencyBound:
    n, m, alpha = jnp.broadcast_arrays(n, m, alpha)
    terms = jnp.stack(
        [n**-0.5, 1 / (alpha**2 * n), m**-0.5, jnp.exp(-(alpha**2) * m)], -1
    )
    if weights is not None:
        terms *= jnp.where(weights < 0, jnp.nan, weights).astype(n.dtype)
    valid = (n >= 1) & (m >= 1) & (alpha > 0) & (alpha < 1)
    regime = jnp.where(terms[..., 1] > terms[..., 0], Regime.SMALL_ALPHA, Regime.ROOT_N)
    regime = jnp.where(valid & (terms[..., 1] < 1), regime, Regime.VACUOUS)
    return EfficiencyBound(
        jnp.where(valid, terms.sum(-1), jnp.nan), regime.astype(jnp.int32)
    )


def recommend_split(
    size: int, alpha: ArrayLike, *, weights: ArrayLike | None = None
) -> DataSplit:
    """Divides rows between training and calibration to minimise `efficiency_bound`.

    Only splits with finite intervals count. Large alphas get about an even split, and
    smaller ones give training more.

    Args:
        size: The number of rows.
        alpha: The allowed fraction of misses.
        weights: As for `efficiency_bound`.

    Examples:
        >>> from jaxopt_suite import conformal
        >>> split = conformal.recommend_split(4000, 0.05)
        >>> round(int(split.train_size) / 4000, 2), bool(split.informative)
        (0.63, True)
    """
    size = checks.count("size", size, 2)
    if size >= 2**31:
        raise ValueError(f"size must be below 2**31, got {size}.")
    return _recommend(
        size, checks.scalar("alpha", alpha, 0, 1, "()"), _weights(weights)
    )


@functools.partial(jit, static_argnums=0)
def _recommend(size: int, alpha: Array, weights: Array | None) -> DataSplit:
    # The bound is not convex in n, so every n is tried, or an even grid of very many.
    n = jnp.arange(1, size, -(-size // _MOST_CANDIDATES), np.int32)
    dtype = checks.float_dtype(alpha)
    finite = allowed_misses(alpha, size - n + 1) >= 1
    values = _bound(
        n.astype(dtype), (size - n).astype(dtype), alpha.astype(dtype), weights
    ).value
    values = jnp.where(finite | jnp.isnan(values), values, jnp.inf)
    informative = values.min() < 1
    even = jnp.argmin(jnp.where(finite | ~finite.any(), abs(n - size // 2), size))
    best = jnp.where(informative, values.argmin(), even)
    return DataSplit(n[best], size - n[best], values[best], informative)

"""GenBO's utilities and losses, as functions of the data's log-probabilities."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxopt_suite.search._statistics import (
    below_top,
    live_quantile,
    score_floor,
    standardized,
)

UTILITIES = ("soft_ei", "ei", "pi", "mean")
LOSSES = ("forward_kl", "balanced_forward_kl", "preference", "robust_preference")
_SOFTNESS = 0.25  # of soft EI, in standard deviations of the scores
_LARGEST_LOG_RATIO = 20.0


def utilities(kind: str, scores: Array, live: Array, quantile: Array) -> Array:
    """Returns utilities that are not negative, and 0 for failed trials."""
    # Ties are judged before any division, which rounds differently in each fusion.
    gaps = below_top(scores, live)
    floor = jnp.minimum(score_floor(gaps, live), 0)
    excess = gaps - jnp.maximum(live_quantile(gaps, live, quantile), floor)
    above = live & (excess > 0)
    # Tying with the worst is no success, unless there is nothing better.
    reaches = (live & (excess >= 0) & ((gaps > floor) | (floor == 0))).astype(
        gaps.dtype
    )
    gaps = jnp.maximum(gaps, floor)
    spread = jnp.where(floor < 0, standardized(gaps, live)[1], 1)
    excess /= spread
    # Scores crowd under a maximum, where a width set by the rest would blur them all.
    usual = jnp.where(above.any(), jnp.mean(excess, where=above), jnp.inf)
    found = {
        "soft_ei": lambda: jax.nn.softplus(excess / jnp.minimum(_SOFTNESS, usual)),
        "ei": lambda: jnp.maximum(excess, 0),
        "pi": lambda: reaches,
        "mean": lambda: (gaps - floor) / spread,
    }[kind]()
    found = jnp.where(live, found, 0)
    return jnp.where(found.any(), found, reaches)  # ties can leave every one at 0


def kl_weights(utility: Array, log_ratio: Array) -> Array:
    """Returns utility times exp(log_ratio), scaled to sum to 1, or else zeros."""
    logs = jnp.where(utility > 0, jnp.log(utility) + log_ratio, -jnp.inf)
    return jnp.where((logs > -jnp.inf).any(), jax.nn.softmax(logs), 0)


def forward_kl(log_q: Array, weights: Array) -> Array:
    """The cross-entropy from the weighted data."""
    return -(weights * jnp.where(weights > 0, log_q, 0)).sum()


def balance(log_q: Array, log_sampler: Array, used: Array) -> Array:
    """The mean of q over the sampler's density: it pushes mass off useless points."""
    ratios = jnp.exp(jnp.minimum(log_q - log_sampler, _LARGEST_LOG_RATIO))
    return jnp.where(used, ratios, 0).sum() / jnp.maximum(used.sum(), 1).astype(
        log_q.dtype
    )


def preference(gaps: Array, signs: Array, flip: Array | float) -> Array:
    """The mean loss of pairs, unbiased if a share `flip` of them is mislabelled.

    `gaps` is beta times the difference in log(q / prior). A sign of 0 skips its pair.
    """
    h = signs * jnp.where(signs != 0, gaps, 0)
    terms = ((1 - flip) * jax.nn.softplus(-h) - flip * jax.nn.softplus(h)) / (
        1 - 2 * flip
    )
    return (abs(signs) * terms).sum() / jnp.maximum(abs(signs).sum(), 1)

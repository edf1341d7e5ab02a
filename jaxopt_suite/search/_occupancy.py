"""Embeddings of what a policy does, and descriptors learned from them."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxopt_suite._numerics import eigh, matmul
from jaxopt_suite.search._statistics import (
    live_entry,
    live_quantile,
    standardized,
    standardized_scores,
)

_SPIKE = 5.0  # how far beyond the usual range a step is left out, in its widths


class Features(NamedTuple):
    """Random Fourier features of steps, less `center` and over `scale`."""

    frequencies: Array
    phases: Array
    center: Array
    scale: Array


class Projection(NamedTuple):
    """An affine map from embeddings to descriptors."""

    matrix: Array
    offset: Array

    def __call__(self, embeddings: Array) -> Array:
        return matmul(embeddings, self.matrix) + self.offset


def random_features(key: Array, dim: int, count: int, bandwidth: Array) -> Features:
    """Draws the features of a Gaussian kernel."""
    first, second = jax.random.split(key)
    dtype = bandwidth.dtype
    return Features(
        jax.random.normal(first, (dim, count), dtype) / bandwidth,
        jax.random.uniform(second, (count,), dtype, maxval=2 * math.pi),
        jnp.zeros(dim, dtype),
        jnp.ones(dim, dtype),
    )


def fitted_to(features: Features, steps: Array, mask: Array) -> Features:
    """Takes the centre and the scale from the steps `(n, ..., dim)` that count."""
    steps = steps.reshape(len(steps), -1, steps.shape[-1])
    live = mask.reshape(steps.shape[:2]) & jnp.isfinite(steps).all(2)
    center, scale = jax.vmap(_center_and_scale, (2, None))(steps, live)
    return features._replace(center=center, scale=scale)


def _center_and_scale(values: Array, live: Array) -> tuple[Array, Array]:
    """Takes one coordinate, a row for each policy, and leaves its spikes out.

    The usual range is what nine policies in ten stay within, so a brief event that
    many of them show is no spike.
    """

    def usual_peak(values: Array) -> Array:
        peaks = jnp.max(values, 1, where=live, initial=-jnp.inf)
        return live_entry(peaks, live.any(1), 0.9)

    high, low = usual_peak(values), -usual_peak(-values)
    margin = jnp.where(high > low, _SPIKE * (high - low), jnp.inf)
    live &= ~((values < low - margin) | (values > high + margin))
    count = jnp.maximum(live.sum(), 1).astype(values.dtype)
    scale = standardized(values.ravel(), live.ravel())[1]
    return jnp.where(live, values / count, 0).sum(), scale


def embed(features: Features, steps: Array, mask: Array, discount: Array) -> Array:
    """Returns the discounted mean feature of each policy's `(rollouts, T, dim)` steps.

    The weights sum to 1 over the whole horizon, so a rollout that ends early is
    shorter.
    """
    weights = discount ** jnp.arange(steps.shape[2], dtype=steps.dtype)
    weights = mask * weights / (weights.sum() * steps.shape[1])
    steps = jnp.where(mask[..., None], (steps - features.center) / features.scale, 0)
    waves = jnp.cos(matmul(steps, features.frequencies) + features.phases)
    total = jnp.einsum("nrt,nrtd->nd", weights, waves, precision="highest")
    return math.sqrt(2 / len(features.phases)) * total


def score_weights(scores: Array, live: Array) -> Array:
    """Maps the live scores onto 0 to 1, but to no less than one over their number."""
    z = standardized_scores(scores, live)[0]
    width = z.max() - z.min()
    shares = (z - z.min()) / jnp.where(width > 0, width, 1)
    return live * jnp.maximum(shares, 1 / jnp.maximum(live.sum(), 1).astype(z.dtype))


def calibrated_pca(embeddings: Array, weights: Array, k: int) -> Projection:
    """Maps the 5% and 95% quantiles along `k` weighted principal axes to -1 and 1."""
    live = weights > 0
    weights = weights / jnp.where(live.any(), weights.sum(), 1)
    embeddings = jnp.where(live[:, None], embeddings, 0)
    center = matmul(weights, embeddings)
    rows = embeddings - center
    axes = eigh(matmul(rows.T * weights, rows))[1][:, :k]
    axes *= jnp.sign(axes[jnp.argmax(abs(axes), 0), jnp.arange(k)])
    ends = jnp.array([0.05, 0.95], rows.dtype)
    low, high = jax.vmap(live_quantile, (1, None, None), 1)(
        matmul(rows, axes), live, ends
    )
    # Embeddings are about 1 long, so a smaller spread than this is rounding.
    half = jnp.where(high - low > 100 * jnp.finfo(rows.dtype).eps, (high - low) / 2, 1)
    return Projection(axes / half, -(matmul(center, axes) + (low + high) / 2) / half)


def vendi_score(embeddings: Array, live: Array) -> Array:
    """Returns the effective number of distinct live rows, under the cosine kernel."""
    norms = jnp.linalg.norm(embeddings, axis=1, keepdims=True)
    rows = jnp.where(live[:, None] & (norms > 0), embeddings / norms, 0)
    count = jnp.maximum(live.sum(), 1).astype(rows.dtype)
    shares, _ = eigh(matmul(rows.T, rows) / count)
    return live.any() * jnp.exp(jax.scipy.special.entr(jnp.maximum(shares, 0)).sum())

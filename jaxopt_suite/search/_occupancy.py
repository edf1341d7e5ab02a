"""Embeddings of what a policy does, and descriptors learned from them."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxopt_suite._numerics import eigh, matmul
from jaxopt_suite.search._searcher import live_quantile, standardized


class Features(NamedTuple):
    """Random Fourier features of steps, less `centre` and over `scale`."""

    frequencies: Array
    phases: Array
    centre: Array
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
    """Takes the centre and the scale from the steps `(..., dim)` that count."""
    steps, live = steps.reshape(-1, steps.shape[-1]), mask.ravel()
    live &= jnp.isfinite(steps).all(1)
    scale = jax.vmap(standardized, (1, None))(steps, live)[1]
    count = jnp.maximum(live.sum(), 1).astype(steps.dtype)
    centre = jnp.where(live[:, None], steps / count, 0).sum(0)
    return features._replace(centre=centre, scale=scale)


def embed(features: Features, steps: Array, mask: Array, discount: Array) -> Array:
    """Returns the discounted mean feature of each policy's `(rollouts, T, dim)` steps.

    The weights sum to 1 over the whole horizon, so a rollout that ends early is
    shorter.
    """
    weights = discount ** jnp.arange(steps.shape[2], dtype=steps.dtype)
    weights = mask * weights / (weights.sum() * steps.shape[1])
    steps = jnp.where(mask[..., None], (steps - features.centre) / features.scale, 0)
    waves = jnp.cos(matmul(steps, features.frequencies) + features.phases)
    total = jnp.einsum("nrt,nrtd->nd", weights, waves, precision="highest")
    return math.sqrt(2 / len(features.phases)) * total


def score_weights(scores: Array, live: Array) -> Array:
    """Maps the live scores onto 0 to 1, but to no less than one over their number."""
    z = standardized(scores, live)[0]
    width = z.max() - z.min()
    shares = (z - z.min()) / jnp.where(width > 0, width, 1)
    return live * jnp.maximum(shares, 1 / jnp.maximum(live.sum(), 1).astype(z.dtype))


def calibrated_pca(embeddings: Array, weights: Array, k: int) -> Projection:
    """Maps the 5% and 95% quantiles along `k` weighted principal axes to -1 and 1."""
    live = weights > 0
    weights = weights / jnp.where(live.any(), weights.sum(), 1)
    embeddings = jnp.where(live[:, None], embeddings, 0)
    centre = matmul(weights, embeddings)
    rows = embeddings - centre
    axes = eigh(matmul(rows.T * weights, rows))[1][:, :k]
    axes *= jnp.sign(axes[jnp.argmax(abs(axes), 0), jnp.arange(k)])
    ends = jnp.array([0.05, 0.95], rows.dtype)
    low, high = jax.vmap(live_quantile, (1, None, None), 1)(
        matmul(rows, axes), live, ends
    )
    # Embeddings are about 1 long, so a smaller spread than this is rounding.
    half = jnp.where(high - low > 100 * jnp.finfo(rows.dtype).eps, (high - low) / 2, 1)
    return Projection(axes / half, -(matmul(centre, axes) + (low + high) / 2) / half)


def vendi_score(embeddings: Array, live: Array) -> Array:
    """Returns the effective number of distinct live rows, under the cosine kernel."""
    norms = jnp.linalg.norm(embeddings, axis=1, keepdims=True)
    rows = jnp.where(live[:, None] & (norms > 0), embeddings / norms, 0)
    shares = eigh(matmul(rows.T, rows) / jnp.maximum(live.sum(), 1).astype(rows.dtype))[
        0
    ]
    return live.any() * jnp.exp(jax.scipy.special.entr(jnp.maximum(shares, 0)).sum())

"""Which items to keep: a start by k-means, and swaps by two importance scores."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxopt_suite._kernels import vary_like
from jaxopt_suite._numerics import kmeans, matmul
from jaxopt_suite.search._anchor_predictors import Layers, Rows, predict, ridge


def _profiles(rows: Rows) -> Array:
    """Each item as a unit vector over the models."""
    signs = (rows.live[:, None] * (2 * rows.x - 1)).T
    return signs / jnp.maximum(jnp.linalg.norm(signs, axis=1, keepdims=True), 1e-6)


def _distances(centers: Array, points: Array) -> Array:
    """Squared, for each centre and point, less the centre's own square."""
    return (points**2).sum(1) - 2 * matmul(centers, points.T)


def starting_anchors(rows: Rows, k: int, start: str, key: Array) -> Array:
    """Returns k different items."""
    drawn = jax.random.permutation(key, rows.x.shape[1])[:k].astype(jnp.int32)
    if start == "random":
        return drawn
    points = _profiles(rows)

    def nearest(taken: Array, distances: Array) -> tuple[Array, Array]:
        item = jnp.where(taken, jnp.inf, distances).argmin().astype(jnp.int32)
        return taken.at[item].set(True), item

    distances = _distances(
        kmeans(points, k, key, num_starts=2, max_steps=30).centers, points
    )
    central = lax.scan(
        nearest, vary_like(jnp.zeros(len(points), bool), distances), distances
    )[1]
    if start == "kmeans":
        return central
    both = jnp.stack([central, drawn])
    return both[lax.map(lambda anchors: ridge(rows.at(anchors))[1], both).argmin()]


def cluster_weights(rows: Rows, anchors: Array, shares: Array) -> Layers:
    """Weighs each anchor by the items that are nearest to it."""
    points = _profiles(rows)
    owners = _distances(points, points[anchors]).argmin(1)
    weights = jax.ops.segment_sum(shares, owners, len(anchors))
    return ((weights[:, None], jnp.zeros(1, weights.dtype)),)


def importances(layers: Layers, rows: Rows, anchors: Array) -> tuple[Array, Array]:
    """How much the loss feels each anchor, and how each item follows the errors."""
    kept = rows.at(anchors)
    slopes = jax.grad(lambda x: ((predict(layers, x) - rows.y) ** 2).sum())(kept.x)
    errors = kept.errors(layers)
    # Without its mean, a biased error does not favour items that all models get right.
    errors = rows.live * (errors - rows.mean(errors))
    return rows.mean(abs(slopes)), abs(matmul(errors, rows.x - 0.5))


def refine(
    fit_fn: Callable[[Array, Array], tuple[Layers, Array]],
    rows: Rows,
    anchors: Array,
    count: int,
    key: Array,
) -> tuple[Array, Array]:
    """Swaps `count` anchors. Returns the set that validates best, and its swaps.

    `fit_fn(anchors, key)` gives a fresh predictor and its validation error.
    """
    if not count:
        return anchors, jnp.zeros((0, 2), jnp.int32)

    def swap(anchors: Array, key: Array) -> tuple[Array, Any]:
        layers, error = fit_fn(anchors, key)
        own, others = importances(layers, rows, anchors)
        leaving = own.argmin()
        entering = others.at[anchors].set(-1).argmax().astype(jnp.int32)
        entering = jnp.where(len(anchors) < len(others), entering, anchors[leaving])
        pair = jnp.stack([anchors[leaving], entering])
        return anchors.at[leaving].set(entering), (anchors, error, pair)

    sets, errors, swaps = lax.scan(
        swap, vary_like(anchors, rows, key), jax.random.split(key, count + 1)
    )[1]
    best = errors.argmin()
    return sets[best], jnp.where(jnp.arange(count)[:, None] < best, swaps[:-1], -1)

"""K-means by Lloyd's algorithm from k-means++ starts; not differentiable."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxopt_suite._core import scan, while_loop
from jaxopt_suite._numerics._linalg import matmul
from jaxopt_suite._numerics._sampling import draw


class Clusters(NamedTuple):
    """Each point's cluster, their means, and the sum of squared distances to those."""

    labels: Array
    centers: Array
    inertia: Array


class _Lloyd(NamedTuple):
    clusters: Clusters
    improved: Array


def _distances(points: Array, centers: Array) -> Array:
    # Differences keep close clusters apart beside a far one; a matrix product does not.
    return ((points[:, None] - centers) ** 2).sum(2)


def clusters_of(points: Array, labels: Array, k: int) -> Clusters:
    """Returns the clusters that labels define. An empty one moves to a far point."""
    members = jax.nn.one_hot(labels, k, dtype=points.dtype)
    sizes = members.sum(0)
    means = matmul(members.T, points - points[0]) / jnp.maximum(sizes, 1)[:, None]
    centers = points[0] + means
    costs = ((points - centers[labels]) ** 2).sum(1)
    centers = jnp.where(sizes[:, None] > 0, centers, points[costs.argmax()])
    return Clusters(labels, centers, costs.sum())


def _plus_plus(points: Array, k: int, key: Array) -> Array:
    """Returns k of the points as centres, each the best of a few weighted draws."""
    first, rest = jax.random.split(key)
    start = points[jax.random.randint(first, (), 0, len(points))]

    def add(nearest: Array, key: Array) -> tuple[Array, Array]:
        uniform = jax.random.uniform(key, (2 + k.bit_length(),), points.dtype)
        drawn = points[draw(nearest, uniform)]
        left = jnp.minimum(nearest[:, None], _distances(points, drawn))
        best = left.sum(0).argmin()
        return left[:, best], drawn[best]

    nearest = _distances(points, start[None])[:, 0]
    _, others = scan(add, nearest, jax.random.split(rest, k - 1))
    return jnp.concatenate([start[None], others])


def lloyd(points: Array, centers: Array, max_steps: int = 300) -> Clusters:
    """Moves the centres until the inertia stops falling."""

    def step(run: _Lloyd) -> _Lloyd:
        old = run.clusters
        labels = _distances(points, old.centers).argmin(1).astype(jnp.int32)
        new = clusters_of(points, labels, len(centers))
        return _Lloyd(new, new.inertia < old.inertia)

    labels = jnp.zeros(len(points), jnp.int32)
    start = Clusters(labels, centers, jnp.asarray(jnp.inf, points.dtype))
    first = _Lloyd(start, jnp.array(True))
    return while_loop(lambda x: x.improved, step, first, max_steps=max_steps).clusters


def kmeans(
    points: Array, k: int, key: Array, *, num_starts: int = 10, max_steps: int = 300
) -> Clusters:
    """Returns the best of several runs on points of shape (n, d).

    With fewer than k distinct points some clusters are empty. A NaN in the points gives
    a NaN inertia.
    """
    runs = lax.map(
        lambda key: lloyd(points, _plus_plus(points, k, key), max_steps),
        jax.random.split(key, num_starts),
    )
    return jax.tree.map(lambda x: x[runs.inertia.argmin()], runs)

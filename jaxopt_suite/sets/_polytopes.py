"""Polytopes of vectors, with their linear oracles."""

import equinox as eqx
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxopt_suite._core import checks
from jaxopt_suite._numerics import matmul, top_indices
from jaxopt_suite.sets import _fields
from jaxopt_suite.sets._base import excess
from jaxopt_suite.sets._oracle import VectorSet


def _largest(values: Array, k: int) -> Array:
    """Returns the mask of the k largest values."""
    indices = top_indices(values, k)
    return jnp.zeros_like(values, bool).at[indices].set(True)


class Hypersimplex(VectorSet):
    """The points with `0 <= x <= radius` and `sum(x) = k * radius`.

    `violation` has one entry for the sum, and then one for each of x.

    Args:
        k: The number of entries that are not 0 at a vertex. It is static.
        radius: Their size.
        at_most: Whether the sum may be less. With k = 1 that is the unit simplex.

    Examples:
        >>> from jaxopt_suite import sets
        >>> print(sets.Hypersimplex(2).linear_min([3.0, 1.0, -2.0]))
        [0. 1. 1.]
    """

    k: int = eqx.field(static=True)
    radius: Array
    at_most: bool = eqx.field(static=True)

    def __init__(
        self, k: int, radius: ArrayLike = 1.0, *, at_most: bool = False
    ) -> None:
        self.k, self.at_most = checks.count("k", k, 1), checks.flag("at_most", at_most)
        self.radius = _fields.size("radius", radius)

    def _least_length(self) -> int:
        return 1 if self.at_most else self.k

    def _vertex(self, c: Array) -> Array:
        chosen = _largest(-c, min(self.k, len(c)))
        return jnp.where(chosen & (c < 0) if self.at_most else chosen, self.radius, 0)

    def _violation(self, x: Array) -> Array:
        total = self.k * self.radius
        beyond = excess(x.sum(), None if self.at_most else total, total)
        return jnp.append(beyond, excess(x, jnp.zeros_like(x), self.radius))


class KSparsePolytope(VectorSet):
    """The convex hull of the vectors with k entries of +-radius and no others.

    That is `|x| <= radius` and `sum(|x|) <= k * radius`. `violation` has one entry for
    the sum, and then one for each of x.

    Args:
        k: The number of entries. It is static.
        radius: Their size.

    Examples:
        >>> from jaxopt_suite import sets
        >>> print(sets.KSparsePolytope(2).linear_min([3.0, 1.0, -2.0]))
        [-1.  0.  1.]
    """

    k: int = eqx.field(static=True)
    radius: Array

    def __init__(self, k: int, radius: ArrayLike = 1.0) -> None:
        self.k, self.radius = checks.count("k", k, 1), _fields.size("radius", radius)

    def _vertex(self, c: Array) -> Array:
        chosen = _largest(abs(c), min(self.k, len(c)))
        return jnp.where(chosen, -jnp.sign(c) * self.radius, 0)

    def _violation(self, x: Array) -> Array:
        beyond = excess(abs(x).sum(), None, self.k * self.radius)
        return jnp.append(beyond, excess(abs(x), None, self.radius))


class OrderedWeightBall(VectorSet):
    """The points whose magnitudes, largest first, have `weights @ sorted <= radius`.

    Weights of k ones give the K-norm ball, which limits the sum of the k largest
    magnitudes. `violation` has one entry.

    Args:
        weights: They never rise and are not negative, and the first is positive. Those
            missing at the end are 0.
        radius: The limit.

    Examples:
        >>> from jaxopt_suite import sets
        >>> print(sets.OrderedWeightBall([1, 1]).linear_min([3.0, 2.0, -2.0]))
        [-0.5 -0.5  0.5]
    """

    weights: Array
    radius: Array

    def __init__(self, weights: ArrayLike, radius: ArrayLike = 1.0) -> None:
        self.weights = _fields.shaped("weights", weights, "k")
        self.radius = _fields.size("radius", radius)

    def _least_length(self) -> int:
        return max(len(self.weights), 1)

    def _valid(self) -> Array:
        falling = (jnp.diff(jnp.append(self.weights, 0)) <= 0).all()
        return falling & (self.weights.sum() > 0) & (self.radius >= 0)

    def _padded(self, x: Array) -> Array:
        return jnp.pad(self.weights, (0, len(x) - len(self.weights)))

    def _vertex(self, c: Array) -> Array:
        order, norms = jnp.argsort(-abs(c)), jnp.cumsum(self._padded(c))
        last = jnp.argmax(jnp.cumsum(abs(c)[order]) / norms)
        chosen = jnp.zeros_like(c, bool).at[order].set(jnp.arange(len(c)) <= last)
        return jnp.where(chosen, -jnp.sign(c) * self.radius / norms[last], 0)

    def _violation(self, x: Array) -> Array:
        norm = matmul(self._padded(x), jnp.sort(abs(x), descending=True))
        return excess(norm[None], None, self.radius)


class ConvexHull(eqx.Module):
    """The convex combinations of some points. It has no `violation`.

    Args:
        points: One point along the first axis, each an array of any shape.

    Examples:
        >>> from jaxopt_suite import sets
        >>> print(sets.ConvexHull([[0, 0], [2, 1], [1, 3]]).linear_min([-1.0, 0.0]))
        [2. 1.]
    """

    points: Array

    def __init__(self, points: ArrayLike) -> None:
        self.points = _fields.floats("points", points)
        if self.points.ndim < 2 or not self.points.size:
            raise ValueError(
                f"points must have shape (count, ...), got shape {self.points.shape}."
            )

    def linear_min(self, c: ArrayLike) -> Array:
        """Returns the point v with the least `sum(c * v)`; NaN for non-finite data."""
        (c,) = checks.floats(c=c)
        checks.shape("c", c, *self.points.shape[1:], because="to match points")
        points = self.points.astype(c.dtype)
        costs = matmul(points.reshape(len(points), -1), c.ravel())
        return jnp.where(jnp.isfinite(costs).all(), points[jnp.argmin(costs)], jnp.nan)

"""The product manifold that holds K-means' low-rank relaxation."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array

from jaxopt_suite._core import Manifold, checks
from jaxopt_suite._numerics import matmul, maximum, safe_norm
from jaxopt_suite.manifolds._arguments import matrices
from jaxopt_suite.manifolds._factors import polar_factor
from jaxopt_suite.manifolds._stiefel import tangent_part

Pair = tuple[Array, Array]


class KMeansManifold(Manifold):
    """The factors U of shape (n, rank) with `U @ U.T @ 1 = 1` and `norm(U)**2 = k`.

    A point is a tuple `(V, Q)`, for which `U = [1 / sqrt(n), V] @ Q`. V has zero column
    sums and `norm(V)**2 = k - 1`, and Q is orthogonal.

    Args:
        n: The number of points.
        k: The number of clusters, at least 2 and less than n.
        rank: More than k, as a positive U needs, and at most n. By default `k + 1`.

    Examples:
        >>> import jax
        >>> from jaxopt_suite import manifolds
        >>> manifold = manifolds.KMeansManifold(6, 2)
        >>> u = manifold.factor(manifold.random_point(jax.random.key(0)))
        >>> print(u.shape, f"{(u**2).sum():.3f}", u.min() > 0)
        (6, 3) 2.000 True

    References:
        "Scalable Second-order Riemannian Optimization for K-means Clustering", arXiv
        2509.21675.
    """

    n: int = eqx.field(static=True)
    k: int = eqx.field(static=True)
    rank: int = eqx.field(static=True)

    def __init__(self, n: int, k: int, *, rank: int | None = None) -> None:
        self.n, self.k = checks.count("n", n), checks.count("k", k, 2)
        if self.k >= self.n:
            raise ValueError(f"k must be less than the number of points, {n}, got {k}.")
        self.rank = self.k + 1 if rank is None else checks.count("rank", rank, k + 1)
        if self.rank > self.n:
            raise ValueError(
                f"rank must be at most the number of points, {n}, got {rank}."
            )

    def _pair(self, name: str, x: Any) -> Pair:
        checks.instance(name, x, tuple, "a tuple (V, Q)")
        if len(x) != 2:
            raise TypeError(f"{name} must be a tuple (V, Q), got {len(x)} parts.")
        (v,) = matrices((self.n, self.rank - 1), **{f"{name}[0]": x[0]})
        (q,) = matrices((self.rank, self.rank), **{f"{name}[1]": x[1]})
        return v, q.astype(v.dtype)

    def factor(self, x: Pair) -> Array:
        """Returns U."""
        v, q = self._pair("x", x)
        return q[0] * self.n**-0.5 + matmul(v, q[1:])

    def project(self, x: Pair, v: Pair) -> Pair:
        """Centres the first part, removes V from it, and makes the second a turn."""
        x, v = self._pair("x", x), self._pair("v", v)
        centered = v[0] - v[0].mean(0)
        along = (centered * x[0]).sum() / (self.k - 1)
        return centered - along * x[0], tangent_part(x[1], v[1])

    def retract(self, x: Pair, v: Pair) -> Pair:
        """Centres and rescales the first part; takes the second's polar factor."""
        x, v = self._pair("x", x), self._pair("v", v)
        return _retract(x[0] + v[0], x[1] + v[1], self.k)

    def random_point(self, key: Array) -> Pair:
        """Returns a point with a positive U, from a random split into `rank` groups."""
        return _random_point(checks.key(key), self.n, self.k, self.rank)

    def violation(self, x: Pair) -> Array:
        """Returns the largest error of V's sums, of its norm and of `Q.T @ Q`."""
        v, q = self._pair("x", x)
        errors = (
            abs(v.sum(0)).max() * self.n**-0.5,
            abs((v**2).sum() / (self.k - 1) - 1),
            maximum(abs(matmul(q.T, q) - jnp.eye(self.rank, dtype=q.dtype))),
        )
        return maximum(jnp.stack(errors))

    def _is_point(self, node: Any) -> bool:
        pair = type(node) is tuple and len(node) == 2
        return pair and all(map(eqx.is_array, node))

    def _check_point(self, name: str, x: Any) -> None:
        self._pair(name, x)


@eqx.filter_jit
def _retract(v: Array, q: Array, k: int) -> Pair:
    v = v - v.mean(0)
    return v * ((k - 1) ** 0.5 / safe_norm(v)), polar_factor(q)


@eqx.filter_jit
def _random_point(key: Array, n: int, k: int, rank: int) -> Pair:
    members = jax.nn.one_hot(jax.random.permutation(key, n) % rank, rank)
    sizes = members.sum(0)
    # A reflection completes the first row, which is sqrt(sizes / n).
    normal = jnp.sqrt(sizes / n).at[0].add(1)
    q = jnp.outer(normal, normal) / normal[0] - jnp.eye(rank)
    share = ((k - 1) / (rank - 1)) ** 0.5
    return share * matmul(members / jnp.sqrt(sizes), q[1:].T), q

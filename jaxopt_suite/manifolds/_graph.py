"""Cuts of a graph that is kept as a list of edges, and the rounding of soft ones."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxopt_suite._kernels import vary_like
from jaxopt_suite._numerics import eigh, kmeans, matmul
from jaxopt_suite.manifolds._arguments import ratio
from jaxopt_suite.manifolds._factors import inverse
from jaxopt_suite.manifolds._rim_sums import Sums


class Graph(NamedTuple):
    """Undirected edges, and what each node adds to its cluster's size."""

    edges: Array
    weights: Array
    masses: Array

    def _differences(self, f: Array) -> Array:
        return f[self.edges[:, 0]] - f[self.edges[:, 1]]

    def _gram(self, f: Array) -> Array:
        return matmul(f.T, self.masses[:, None] * f)

    def degrees(self) -> Array:
        """Returns the weight of each node's edges."""
        return jnp.zeros_like(self.masses).at[self.edges].add(self.weights[:, None])

    def relaxed_cut(self, f: Array) -> Array:
        """Returns `trace(F.T @ L @ F @ inv(F.T @ W @ F))`, with a small ridge.

        The ridge is priced above every eigenvalue, or losing a column would be a gain.
        """
        gram, differences = self._gram(f), self._differences(f)
        ridge = 10 * jnp.finfo(f.dtype).eps * jnp.trace(gram) / len(gram)
        ridge *= jnp.eye(len(gram), dtype=f.dtype)
        energy = matmul(differences.T, self.weights[:, None] * differences)
        energy += 2 * ratio(self.degrees(), self.masses).max() * ridge
        return (energy * inverse(gram + ridge)).sum()

    def cut(self, labels: Array, k: int) -> Array:
        """Adds up each cluster's boundary over its size; inf if one is empty."""
        members = jax.nn.one_hot(labels, k, dtype=self.weights.dtype)
        boundaries = matmul(self.weights, abs(self._differences(members)))
        cut = ratio(boundaries, matmul(self.masses, members)).sum()
        return jnp.where(members.any(0).all(), cut, jnp.inf)

    def rounded(self, f: Array, key: Array, sizes: Sums | None) -> tuple[Array, Array]:
        """Returns labels and their cut: F's peaks, or K-means on its span if better.

        The relaxed cut depends on that span alone, so the peaks may mean little.
        """
        k, (values, vectors) = f.shape[1], eigh(self._gram(f))
        basis = matmul(f, vectors) / jnp.sqrt(jnp.maximum(values, 1e-6 * values[0]))
        found = kmeans(basis, k, key)
        if sizes is None:
            options = jnp.stack([f.argmax(1).astype(jnp.int32), found.labels])
        else:
            nearness = -((basis[:, None] - found.centers) ** 2).sum(2)
            options = lax.map(lambda x: _within(x, sizes), jnp.stack([f, nearness]))
        cuts = lax.map(lambda labels: self.cut(labels, k), options)
        return options[cuts.argmin()], cuts.min()


def _within(scores: Array, sizes: Sums) -> Array:
    """Gives each node its best cluster that the sizes still allow, the surest first."""
    n, k = scores.shape
    best = lax.top_k(scores, 2)[0]
    order = jnp.argsort(best[:, 1] - best[:, 0])

    def place(counts: Array, row: Array) -> tuple[Array, Array]:
        lacking = jnp.maximum(sizes.lower - counts, 0)
        spare = n - counts.sum() > lacking.sum()
        allowed = (counts < sizes.upper) & (spare | (lacking > 0))
        label = jnp.where(allowed, row, -jnp.inf).argmax().astype(jnp.int32)
        return counts.at[label].add(1), label

    counts = vary_like(jnp.zeros(k, scores.dtype), scores, sizes)
    labels = lax.scan(place, counts, scores[order])[1]
    return jnp.zeros_like(labels).at[order].set(labels)

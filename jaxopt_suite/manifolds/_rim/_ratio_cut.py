"""Balanced graph clustering, by descent on the RIM manifold and a rounding."""

import dataclasses
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxopt_suite._core import (
    RUNNING,
    Method,
    Problem,
    Report,
    Solution,
    Status,
    checks,
    first_status,
    settings,
    solve,
)
from jaxopt_suite._kernels import Backend
from jaxopt_suite._numerics import all_finite, eigh, kmeans, matmul, ratio, safe_norm
from jaxopt_suite.manifolds._matrices import inverse
from jaxopt_suite.manifolds._riemannian._method import STEPS, first_state
from jaxopt_suite.manifolds._riemannian._problem import ManifoldObjective
from jaxopt_suite.manifolds._rim._method import RIMManifold
from jaxopt_suite.manifolds._rim._sized_labels import (
    sized_labels,
    smoothed_labels,
    whole_sizes,
)
from jaxopt_suite.manifolds._rim._sums import Sums, read_sums

# A start from labels gets this much noise, so that no cluster's column is 0.
_LABEL_NOISE = 0.01


class CutSolution(Solution):
    """The result of `ratio_cut`. x is the soft assignment, and the value its cut.

    Attributes:
        labels: Each node's cluster.
        cut: The cut of those labels.
    """

    labels: Array
    cut: Array


class _Graph(NamedTuple):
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

    def _diffused(self, f: Array) -> Array:
        """Moves each node's row halfway to the mean of its neighbours'."""
        flows = self.weights[:, None] * self._differences(f)
        net = jnp.zeros_like(f).at[self.edges].add(jnp.stack([flows, -flows], 1))
        return f - ratio(net, 2 * self.degrees()[:, None])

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
            options = lax.map(
                lambda x: sized_labels(x, sizes), jnp.stack([f, nearness])
            )
            more = lax.map(lambda x: smoothed_labels(x, sizes, self._diffused), options)
            options = jnp.concatenate([options, *more])
        cuts = lax.map(lambda labels: self.cut(labels, k), options)
        return options[cuts.argmin()], cuts.min()


class _Clustering(Problem):
    edges: Array
    weights: Array
    sums: Sums
    labels: Array | None
    key: Array
    num_starts: int

    def run(self, loop_fn: Callable[..., Any], method: Any, init: Any) -> Any:
        """Runs from each random start, and keeps the lowest cut."""
        if self.num_starts == 1:
            return loop_fn(method, self, init)
        found, states, fields = lax.map(
            lambda key: loop_fn(method, dataclasses.replace(self, key=key), init),
            jax.random.split(self.key, self.num_starts),
        )
        best = fields["cut"].argmin()
        return jax.tree.map(lambda x: x[best], (found, states, fields))


class _Run(NamedTuple):
    given: _Clustering
    graph: _Graph
    objective: ManifoldObjective
    status: Array  # of the input


class RatioCut(Method):
    """A fixed budget of Riemannian steps on the relaxed cut."""

    name, best_by = "ratio_cut", "last"
    solution = resumes = CutSolution

    backend: Backend
    normalized: bool = settings.flag()
    exact_sizes: bool = settings.flag()
    method: str = settings.choice(
        "gradient_descent", "conjugate_gradients", "trust_region"
    )

    def prepare(self, problem: _Clustering, x: None) -> _Run:
        edges, weights, sums = problem.edges, problem.weights, problem.sums
        n, k = len(sums.rows), len(sums.lower)
        invalid = (weights < 0).any() | ((edges < 0) | (edges >= n)).any()
        if problem.labels is not None:
            invalid |= ((problem.labels < 0) | (problem.labels >= k)).any()
        status = first_status(
            (~all_finite(weights), Status.NON_FINITE),
            (invalid, Status.INVALID_INPUT),
            (True, sums.status()),
        )
        graph = _Graph(edges, weights, jnp.ones(n, weights.dtype))
        if self.normalized:
            graph = graph._replace(masses=graph.degrees())
        manifold = RIMManifold(
            n, k, lower=sums.lower, upper=sums.upper, backend=self.backend
        )
        like = jnp.zeros((n, k), weights.dtype)
        return _Run(
            problem, graph, ManifoldObjective(graph.relaxed_cut, manifold, like), status
        )

    def init(self, problem: _Run, x: None, warm: CutSolution | None) -> Any:
        given, f = problem.given, problem.objective
        shape = f.unknowns.shape
        if warm is not None:
            checks.shape("init.x", warm.x, *shape)
            z = warm.x
        elif given.labels is not None:
            noise = jax.random.uniform(jax.random.fold_in(given.key, 1), shape, f.dtype)
            z = (
                jax.nn.one_hot(given.labels, shape[1], dtype=f.dtype)
                + _LABEL_NOISE * noise
            )
        else:
            z = abs(jax.random.normal(jax.random.split(given.key)[0], shape, f.dtype))
        assert isinstance(f.manifold, RIMManifold)
        return first_state(self.method, f, f.manifold.project_point(z).ravel())

    def step(self, problem: _Run, state: Any) -> Any:
        return STEPS[self.method](problem.objective, state)

    def report(self, problem: _Run, state: Any) -> Report:
        point = state.point
        outside = ~problem.objective.is_feasible(point.x) & all_finite(point.x)
        status = first_status(
            (problem.status != RUNNING, problem.status),
            (outside, Status.INFEASIBLE),
            (state.stalled & all_finite(point.value), Status.FINISHED),
        )
        return Report(point.x, point.value, safe_norm(point.gradient), None, status)

    def fields(self, problem: _Run, found: Solution, state: Any) -> dict[str, Any]:
        f, sums = problem.objective.as_tree(found.x), problem.given.sums
        sizes = whole_sizes(sums) if self.exact_sizes else None
        key = jax.random.split(problem.given.key)[1]
        labels, cut = problem.graph.rounded(f, key, sizes)
        return {"x": f, "labels": labels, "cut": cut}

    def refusal(self, problem: _Clustering) -> str:
        return "ratio_cut has no derivative."


def ratio_cut(
    edges: ArrayLike,
    weights: ArrayLike,
    n: int,
    k: int,
    *,
    key: Array,
    lower: ArrayLike | None = None,
    upper: ArrayLike | None = None,
    labels: ArrayLike | None = None,
    normalized: bool = False,
    exact_sizes: bool = True,
    method: Literal[
        "gradient_descent", "conjugate_gradients", "trust_region"
    ] = "gradient_descent",
    num_starts: int = 1,
    backend: Backend = "auto",
    init: CutSolution | None = None,
    max_steps: int = 200,
    history: bool = False,
    progress: bool = False,
) -> CutSolution:
    """Splits a graph into k clusters of bounded size, with little weight between them.

    With the Laplacian L, it lowers `trace(F.T @ L @ F @ inv(F.T @ F))` over a
    `RIMManifold`. A step costs O(k^2) for each edge and node. F is rounded both by its
    rows' peaks and by K-means on its span, within the bounds. Diffusion over the graph
    then smooths the labels, and the lowest cut is kept.

    The minimum is that of spectral clustering, and is not isolated. So the method has
    a budget and no optimality test: it ends as `FINISHED`. It has no derivative.

    Args:
        edges: Pairs of nodes, of shape (edges, 2). They have no direction, and the
            weights of a repeated pair add up.
        weights: Each edge's similarity, which must not be negative. 0 is padding.
        n: The number of nodes.
        k: The number of clusters, from 2 to n.
        key: A random key, for the start and the rounding.
        lower: The least size of a cluster: a number, or one for each. By default
            `0.9 * n / k`.
        upper: The largest; by default `1.1 * n / k`.
        labels: A clustering to start from, such as K-means'. By default F is random.
        normalized: Whether to divide by a cluster's degrees and not its size, which is
            the Normalized Cut. The bounds still count nodes.
        exact_sizes: Whether the labels meet the bounds, and not F's column sums alone.
            Bounds that no whole sizes meet are rounded outward.
        method: As for `riemannian_minimize`.
        num_starts: The number of random starts, of which the lowest cut is kept.
        backend: As for `rim_projection`.
        init: An earlier solution to start from.
        max_steps: The budget of each start.
        history: Whether to record the value and the gradient's norm at each step.
        progress: Whether to show a bar.

    Returns:
        The solution. A node out of range or a negative weight gives `INVALID_INPUT`.

    Raises:
        ValueError: If the bounds are concrete, and no clustering meets them.

    Examples:
        >>> import jax
        >>> from jaxopt_suite import manifolds
        >>> edges = [[0, 1], [1, 2], [2, 3]]
        >>> found = manifolds.ratio_cut(edges, [5, 1, 5], 4, 2, key=jax.random.key(0))
        >>> print(found.labels == found.labels[0], found.cut)
        [ True  True False False] 1.0

    References:
        "Riemannian Optimization on Relaxed Indicator Matrix Manifold", arXiv
        2503.20505.
    """
    edges = checks.integer_array("edges", edges)
    checks.shape("edges", edges, "edges", 2)
    weights = checks.shaped("weights", weights, len(edges), because="to match edges")
    n, k = checks.count("n", n, 2), checks.count("k", k, 2)
    if k > n:
        raise ValueError(f"k must be at most the number of nodes, {n}, got {k}.")
    dtype = checks.float_dtype(weights)
    lower = 0.9 * n / k if lower is None else lower
    sums = read_sums(n, k, 1, lower, 1.1 * n / k if upper is None else upper)
    num_starts = checks.count("num_starts", num_starts, 1)
    if (labels is not None) + (init is not None) + (num_starts > 1) > 1:
        raise ValueError(
            "Give only one of labels, init and num_starts above 1, got several."
        )
    if labels is not None:
        labels = checks.integer_array("labels", labels)
        checks.shape("labels", labels, n)
    problem = _Clustering(
        jnp.asarray(edges),
        jnp.asarray(weights, dtype),
        sums.astype(dtype),
        None if labels is None else jnp.asarray(labels),
        checks.key(key),
        num_starts,
    )
    descent = RatioCut(backend, normalized, exact_sizes, method)
    return solve(descent, problem, init, max_steps, history, progress)

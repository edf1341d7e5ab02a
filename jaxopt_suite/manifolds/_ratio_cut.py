"""Balanced graph clustering on the manifold of relaxed indicator matrices."""

from typing import Any, Literal

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxopt_suite._core import (
    RUNNING,
    Report,
    Solution,
    Status,
    checks,
    first_status,
    iterate,
    refuse_derivative,
)
from jaxopt_suite._kernels import Backend
from jaxopt_suite._numerics import all_finite, safe_norm
from jaxopt_suite.manifolds._graph import Graph
from jaxopt_suite.manifolds._minimize import Method, begin
from jaxopt_suite.manifolds._problem import Problem
from jaxopt_suite.manifolds._rim import RIMManifold
from jaxopt_suite.manifolds._rim_sums import Sums, read_sums

_METHODS = "gradient_descent", "conjugate_gradients", "trust_region"


class CutSolution(Solution):
    """The result of `ratio_cut`. x is the soft assignment, and the value its cut.

    Attributes:
        labels: Each node's cluster.
        cut: The cut of those labels.
    """

    labels: Array
    cut: Array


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
    exact_sizes: bool = False,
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
    rows' peaks and by K-means on its span, and the lower cut is kept.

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
        exact_sizes: Whether the labels too must meet the bounds, which are then rounded
            outward to whole numbers. The rounding is greedy.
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
    weights = checks.real_array("weights", weights)
    checks.shape("weights", weights, len(edges), because="to match edges")
    n, k = checks.count("n", n, 2), checks.count("k", k, 2)
    if k > n:
        raise ValueError(f"k must be at most the number of nodes, {n}, got {k}.")
    dtype = checks.float_dtype(weights)
    lower = 0.9 * n / k if lower is None else lower
    sums = read_sums(n, k, 1, lower, 1.1 * n / k if upper is None else upper)
    checks.choice("method", method, _METHODS)
    num_starts, start = checks.count("num_starts", num_starts, 1), None
    if (labels is not None) + (init is not None) + (num_starts > 1) > 1:
        raise ValueError(
            "Give only one of labels, init and num_starts above 1, got several."
        )
    if labels is not None:
        labels = checks.integer_array("labels", labels)
        checks.shape("labels", labels, n)
        start = jnp.asarray(labels)
    if init is not None:
        checks.instance("init", init, CutSolution, "an earlier CutSolution")
        checks.shape("init.x", init.x, n, k)
        start = jnp.asarray(init.x, dtype)
    return _cut(
        jnp.asarray(edges),
        jnp.asarray(weights, dtype),
        sums.astype(dtype),
        checks.key(key),
        start,
        checks.flag("normalized", normalized),
        checks.flag("exact_sizes", exact_sizes),
        method,
        num_starts,
        backend,
        **checks.loop_options(max_steps, history, progress),
    )


@eqx.filter_jit
def _cut(
    edges: Array,
    weights: Array,
    sums: Sums,
    key: Array,
    start: Array | None,
    normalized: bool,
    exact_sizes: bool,
    method: Method,
    num_starts: int,
    backend: Backend,
    **options: Any,
) -> CutSolution:
    weights, sums, start = refuse_derivative(
        (weights, sums, start), "ratio_cut has no derivative."
    )
    n, k, dtype = len(sums.rows), len(sums.lower), weights.dtype
    invalid = (weights < 0).any() | ((edges < 0) | (edges >= n)).any()
    if start is not None and start.ndim == 1:
        invalid |= ((start < 0) | (start >= k)).any()
        # The noise gives a cluster that the labels leave empty a column of its own.
        noise = jax.random.uniform(jax.random.fold_in(key, 1), (n, k), dtype)
        start = jax.nn.one_hot(start, k, dtype=dtype) + 0.01 * noise
    status = first_status(
        (~all_finite(weights), Status.NON_FINITE),
        (invalid, Status.INVALID_INPUT),
        (True, sums.status()),
    )
    graph = Graph(edges, weights, jnp.ones(n, dtype))
    if normalized:
        graph = graph._replace(masses=graph.degrees())
    manifold = RIMManifold(n, k, lower=sums.lower, upper=sums.upper, backend=backend)
    problem = Problem(graph.relaxed_cut, (), manifold, lambda x: x.reshape(n, k))
    sizes = Sums(sums.rows, jnp.floor(sums.lower), jnp.ceil(sums.upper))

    def report(state: Any) -> Report:
        point = state.point
        own = first_status(
            (status != RUNNING, status),
            (~problem.holds(point.x) & all_finite(point.x), Status.INFEASIBLE),
            (state.stalled & all_finite(point.value), Status.FINISHED),
        )
        return Report(point.x, point.value, safe_norm(point.gradient), None, own)

    def solve(key: Array) -> CutSolution:
        start_key, key = jax.random.split(key)
        z = abs(jax.random.normal(start_key, (n, k), dtype)) if start is None else start
        point = problem.start(manifold.project_point(z).ravel())
        step, state = begin(problem, point, method)
        found, _ = iterate(
            step, report, state, name="ratio_cut", best_by="last", **options
        )
        f = problem.as_tree(found.x)
        rounded = graph.rounded(f, key, sizes if exact_sizes else None)
        summary = found.value, found.status, found.steps, found.residual, found.history
        return CutSolution(f, *summary, *rounded)

    if num_starts == 1:
        return solve(key)
    runs = lax.map(solve, jax.random.split(key, num_starts))
    return jax.tree.map(lambda x: x[runs.cut.argmin()], runs)

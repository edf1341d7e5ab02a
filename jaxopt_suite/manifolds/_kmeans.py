"""K-means by cubic-regularized Newton steps on its low-rank relaxation."""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.flatten_util import ravel_pytree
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
from jaxopt_suite._kernels import vary_like
from jaxopt_suite._numerics import (
    Clusters,
    all_finite,
    clusters_of,
    eigh,
    kmeans,
    lloyd,
    matmul,
    safe_norm,
)
from jaxopt_suite.manifolds import _cubic
from jaxopt_suite.manifolds._arguments import ratio
from jaxopt_suite.manifolds._kmeans_manifold import KMeansManifold, Pair
from jaxopt_suite.manifolds._kmeans_newton import objective, shifted_solver
from jaxopt_suite.manifolds._minimize import flat_solver
from jaxopt_suite.manifolds._problem import Problem

# The first barrier blurs about this share of the points' sum of squares.
_BLUR = 0.02
# Below this share the barrier's gradient is lost in the rounding of the data's.
_LEAST_BLUR = 1e-9


class KMeansSolution(Solution):
    """The result of `manifold_kmeans`.

    x is the point `(V, Q)` of a `KMeansManifold`, and the value is the inertia of the
    labels. The history holds the relaxation's inertia instead.

    Attributes:
        labels: Each point's cluster.
        centers: The clusters' means, of shape (k, d).
        memberships: The positive factor U. `U @ U.T` has unit row sums, and says how
            much two points belong together. A cluster may fill several columns of U.
        rounded_inertia: The inertia before Lloyd's polish.
        barrier: The barrier's last weight.
        second_order: Whether the gradient is small and no curvature is negative.
    """

    labels: Array
    centers: Array
    memberships: Array
    rounded_inertia: Array
    barrier: Array
    second_order: Array


def manifold_kmeans(
    points: ArrayLike,
    k: int,
    *,
    key: Array,
    rank: int | None = None,
    barrier: ArrayLike | None = None,
    num_components: int | None = None,
    polish: bool = True,
    init: KMeansSolution | None = None,
    rtol: ArrayLike | None = None,
    max_steps: int = 2000,
    history: bool = False,
    progress: bool = False,
) -> KMeansSolution:
    """Clusters points by one run on a low-rank form of K-means' convex relaxation.

    With centred points X, it takes cubic-regularized Newton steps on::

        minimize  -norm(X.T @ U)**2 - barrier * log(U).sum()  on a KMeansManifold

    and rounds U by K-means on its leading singular vectors. A step costs about
    `n * k**3 * (d + k / 2)**2` operations. It needs float64, and has no derivative.

    Too heavy a barrier has a minimum that ignores the clusters. So whenever the blur
    costs more than half of what merging the two closest clusters would, the weight is
    divided by 5 and the run goes on. `SOLVED` means a second-order stationary point
    that passes this test; it does not prove that the labels are the best.

    Args:
        points: An array of shape (n, d). Points may repeat; with fewer than k distinct
            ones, some clusters are empty.
        k: The number of clusters, at least 2 and less than n.
        key: A random key, for the start and the rounding.
        rank: The number of U's columns; by default `k + 1`.
        barrier: The first weight; by default `0.02 * norm(X)**2 / (n * rank)`.
        num_components: If given, the relaxation sees only so many principal components.
            About k of them suit points with many dimensions.
        polish: Whether to end with Lloyd's algorithm on the points.
        init: An earlier solution, whose point and barrier are the start.
        rtol: The gradient's norm over `50 * barrier * n * rank`, which is `norm(X)**2`
            at the default weight. By default 1e-7.
        max_steps: The limit on Newton steps.
        history: Whether to record the relaxed inertia and the residual at each step.
        progress: Whether to show a bar.

    Returns:
        The solution, with `labels` and `centers`.

    Raises:
        ValueError: If float64 is off.

    Examples:
        >>> import jax
        >>> import numpy as np
        >>> from jaxopt_suite import manifolds
        >>> points = np.array([[0.0], [1.0], [10.0], [11.0], [12.0]])
        >>> with jax.enable_x64(True):
        ...     found = manifolds.manifold_kmeans(points, 2, key=jax.random.key(0))
        >>> print(np.sort(found.check().centers, axis=0).ravel())
        [ 0.5 11. ]

    References:
        "Scalable Second-order Riemannian Optimization for K-means Clustering", arXiv
        2509.21675.
    """
    points = checks.real_array("points", points)
    checks.shape("points", points, "n", "d")
    n, d = points.shape
    if d == 0:
        raise ValueError(f"points must have a column, got shape {points.shape}.")
    manifold = KMeansManifold(n, k, rank=rank)
    if num_components is not None:
        d = min(checks.count("num_components", num_components, 1), d)
    if jax.dtypes.canonicalize_dtype(jnp.float64) != jnp.float64:
        raise ValueError(
            "manifold_kmeans needs float64, as the barrier's curvature spans many "
            'magnitudes. Call jax.config.update("jax_enable_x64", True) first.'
        )
    if barrier is not None:
        barrier = jnp.asarray(checks.scalar("barrier", barrier, ends="()"), float)
    start = None
    if init is not None:
        checks.instance("init", init, KMeansSolution, "an earlier KMeansSolution")
        start = jax.tree.map(
            lambda x: x.astype(float), manifold._pair("init.x", init.x)
        )
        barrier = jnp.asarray(init.barrier, float) if barrier is None else barrier
    return _cluster(
        jnp.asarray(points, checks.float_dtype(points)),
        manifold,
        checks.key(key),
        start,
        barrier,
        checks.tolerances(1e-7 if rtol is None else rtol, None, jnp.float64)[0],
        d,
        checks.flag("polish", polish),
        **checks.loop_options(max_steps, history, progress),
    )


class _State(NamedTuple):
    newton: _cubic.CubicState
    barrier: Array
    second_order: Array
    blurred: Array  # at a stationary point, whether the barrier hides the clusters
    labels: Array  # from the last examination
    steps: Array


def _round(u: Array, k: int, key: Array) -> Array:
    values, vectors = eigh(matmul(u.T, u))
    leading = matmul(u, vectors[:, :k]) / jnp.sqrt(jnp.maximum(values[:k], 1e-12))
    return kmeans(leading, k, key).labels


def _cheapest_merger(clusters: Clusters) -> Array:
    """Returns the least rise of the inertia from joining two clusters."""
    centers, k = clusters.centers, len(clusters.centers)
    sizes = jax.nn.one_hot(clusters.labels, k).sum(0)
    weights = ratio(jnp.outer(sizes, sizes), sizes[:, None] + sizes)
    costs = weights * ((centers[:, None] - centers) ** 2).sum(2)
    return jnp.where(jnp.eye(k, dtype=bool), jnp.inf, costs).min()


@eqx.filter_jit
def _cluster(
    given: Array,
    manifold: KMeansManifold,
    key: Array,
    start: Pair | None,
    barrier: Array | None,
    rtol: Array,
    components: int,
    polish: bool,
    **options: Any,
) -> KMeansSolution:
    given, start, barrier, rtol = refuse_derivative(
        (given, start, barrier, rtol), "manifold_kmeans has no derivative."
    )
    points, k, entries = given.astype(float), manifold.k, manifold.n * manifold.rank
    data = points - points[0]
    data -= data.mean(0)
    if components < data.shape[1]:
        unit = ratio(data, safe_norm(data))
        data = matmul(data, eigh(matmul(unit.T, unit))[1][:, :components])
    size = safe_norm(data)
    data, total = ratio(data, size), jnp.where(size == 0, 1, size**2)
    barrier = jnp.asarray(_BLUR / entries) if barrier is None else barrier / total
    start_key, key = jax.random.split(key)
    x, as_tree = ravel_pytree(
        manifold.random_point(start_key)
        if start is None
        else manifold.retract(start, jax.tree.map(jnp.zeros_like, start))
    )
    status = first_status(
        (~all_finite(points, barrier, rtol), Status.NON_FINITE),
        ((barrier <= 0) | (rtol < 0), Status.INVALID_INPUT),
    )

    def problem_at(barrier: Array) -> Problem:
        return Problem(objective, (manifold, data, barrier), manifold, as_tree)

    def relaxed(x: Array) -> Array:
        return (data**2).sum() - (matmul(data.T, as_tree(x)[0]) ** 2).sum()

    def scale(barrier: Array) -> Array:
        return jnp.minimum(barrier * entries / _BLUR, 1)

    def residual(state: _State) -> Array:
        return safe_norm(state.newton.point.gradient) / scale(state.barrier)

    def settled(state: _State) -> Array:
        # From a solution no step gains anything, so a stall counts too.
        return (residual(state) <= rtol) | state.newton.stalled

    def examine(state: _State) -> _State:
        point, problem = state.newton.point, problem_at(state.barrier)
        solve = flat_solver(problem, point, shifted_solver)
        definite = solve(1e-6 * scale(state.barrier), point.gradient)[1]
        labels = _round(manifold.factor(as_tree(point.x)), k, key)
        found = lloyd(data, clusters_of(data, labels, k).centers)
        blurred = relaxed(point.x) - found.inertia > _cheapest_merger(found) / 2
        # Labels that leave no inertia are the best, however blurred U is.
        blurred &= (definite | state.newton.stalled) & (found.inertia > 1e-28)
        blurred &= settled(state)
        second_order = definite & (residual(state) <= rtol)
        return state._replace(second_order=second_order, blurred=blurred, labels=labels)

    def can_sharpen(state: _State) -> Array:
        return state.blurred & (state.barrier * entries > _LEAST_BLUR)

    def step(state: _State) -> _State:
        barrier = jnp.where(state.blurred, state.barrier / 5, state.barrier)
        problem, newton = problem_at(barrier), state.newton
        point = lax.cond(
            state.blurred, problem.start, lambda _: newton.point, newton.point.x
        )
        solve = flat_solver(problem, point, shifted_solver)
        newton = _cubic.cubic_step(problem, newton._replace(point=point), solve)
        state = _State(newton, barrier, no, no, state.labels, state.steps + 1)
        state = vary_like(state, newton)
        # Rounding the last iterate here spares compiling it a second time.
        due = settled(state) | (state.steps == options["max_steps"])
        return lax.cond(due, examine, lambda state: state, state)

    def report(state: _State) -> Report:
        passed = state.second_order & ~state.blurred
        stuck = (state.newton.stalled | state.blurred) & ~can_sharpen(state)
        own = first_status((status != RUNNING, status), (stuck, Status.STALLED))
        x = state.newton.point.x
        kept = x, state.barrier, state.second_order, state.labels
        tolerance = jnp.where(passed, rtol, -1)
        return Report(kept, total * relaxed(x), residual(state), tolerance, own)

    no = jnp.array(False)
    point = problem_at(barrier).start(vary_like(x, data, barrier, key, rtol))
    labels = manifold.factor(as_tree(x))[:, :k].argmax(1).astype(jnp.int32)
    newton = _cubic.start(point, jnp.ones(()))
    first = _State(newton, barrier, no, no, labels, jnp.int32(0))
    first = vary_like(first, first)
    found, _ = iterate(
        step, report, first, name="manifold_kmeans", best_by="last", **options
    )
    x, last_barrier, second_order, labels = found.x
    memberships = manifold.factor(as_tree(x))
    if options["max_steps"] == 0:
        labels = _round(memberships, k, key)
    rounded = clusters_of(points, labels, k)
    final = lloyd(points, rounded.centers) if polish else rounded
    solution = KMeansSolution(
        as_tree(x),
        final.inertia,
        found.status,
        found.steps,
        found.residual,
        found.history,
        final.labels,
        final.centers,
        memberships,
        rounded.inertia,
        last_barrier * total,
        second_order,
    )
    return jax.tree.map(
        lambda x: x.astype(given.dtype) if eqx.is_inexact_array(x) else x, solution
    )

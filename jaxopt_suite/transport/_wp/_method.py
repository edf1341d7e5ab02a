"""W_p transport between weighted points, for every p from 1 to infinity.

"A Scalable Constant-Factor Approximation Algorithm for W_p Optimal Transport",
OpenReview RPQKJxrEPs. For N points and a random sample S of sqrt(N) of them:

1. Each point q is a centre. Its members are the x with d(x, q) < d(x, S), or all points
   if q is in S. Its cluster i holds those within r_i = d_min (1 + eps / 4)^i of q.
2. A cluster is an arc of cost (2 r_i)^p, from its sources to its targets. The shortest
   path from x to y then costs between d(x, y)^p and ((4 + eps) d(x, y))^p.
3. The plan is the paths of a min-cost flow, or for p = inf of a bottleneck flow.

That is `_approximate`. The three parts are `build_index` in `_clusters`, and
`spanner_network` and `_best_plan` in `_networks`.
"""

import math
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxopt_suite._core import (
    RUNNING,
    Solution,
    Status,
    checks,
    filter_jit,
    first_status,
    refuse_derivative,
    stop_gradient,
)
from jaxopt_suite._numerics import all_finite
from jaxopt_suite.transport._masses import check_mass
from jaxopt_suite.transport._wp._clusters import ClusterIndex, build_index, to_radius
from jaxopt_suite.transport._wp._metric import Metric, check_points
from jaxopt_suite.transport._wp._networks import Flowed, TransportPlan, solve_on_host
from jaxopt_suite.transport._wp._potentials import price

# The relative amount by which rounding may make a cost differ from its certificate.
_SLACK = 1e-5


class TransportSolution(Solution):
    """The result of `wp_transport` and `exact_wp`.

    `x` is a `TransportPlan`, `value` its cost in the true metric, and `residual` is
    `value - lower_bound`. Refused data gives an empty plan and a NaN value, or +inf if
    it is `INFEASIBLE`. `steps` is 1 if a flow was solved for.

    Attributes:
        lower_bound: No plan costs less. It is a constant to `grad`.
        potentials: `(f, g)`, with one entry for each source and for each target. They
            have `f[i] + g[j] = distance^p` wherever mass moves, and
            `a @ f = b @ g = value^p / 2`. From `exact_wp` they solve the dual: no pair
            has a greater sum. They are 0 for p = inf, and NaN if the powers overflow.
    """

    lower_bound: Array
    potentials: tuple[Array, Array]


class _Problem(NamedTuple):
    x: Array
    y: Array
    a: Array
    b: Array
    p: Array
    metric: Metric
    mass_eps: float  # the precision in which the masses came


@filter_jit
def _approximate(
    problem: _Problem,
    clusters: ClusterIndex | Array,
    eps: Array,
    graph: str,
    num_levels: int,
) -> TransportSolution:
    (x, y, a, b, p, metric, mass_eps), status = _fixed(_fill_padding(problem))
    index, eps = clusters, lax.stop_gradient(eps)
    if not isinstance(index, ClusterIndex):
        # Odd and even names, so that padding on either side changes no point's draw.
        names = jnp.concatenate([2 * jnp.arange(len(x)), 2 * jnp.arange(len(y)) + 1])
        points, live = jnp.concatenate([x, y]), jnp.concatenate([a, b]) > 0
        index = build_index(points, names, live, metric, index, num_levels)
    index = stop_gradient(index)
    status = first_status(
        (status != RUNNING, status),
        (index.status != Status.FINISHED, index.status),
        (~((eps > 0) & (eps < jnp.inf)), Status.INVALID_INPUT),
    )
    distances = index._distances.astype(metric.dtype)
    promised = 2 * num_levels * (1 + eps / 4)
    if graph == "spanner":
        distances, factor = to_radius(distances, index, eps), promised
    else:
        factor = 2 * num_levels * ((1 + (1 - 1 / num_levels) ** p) / 2) ** (1 / p)
    distances = distances.astype(metric.dtype)
    indices = index._offsets, index._centers
    found = solve_on_host(
        graph, status == RUNNING, indices, distances, a, b, p, mass_eps
    )
    return _solution(problem, status, found, (factor, (1 + _SLACK) * promised))


@filter_jit
def _exact(problem: _Problem) -> TransportSolution:
    (x, y, a, b, p, metric, mass_eps), status = _fixed(_fill_padding(problem))
    rows = max(2**21 // max(y.size, 1), 1)
    table = lax.map(lambda x: metric.all_pairs(x[None], y)[0], x, batch_size=rows)
    table = jnp.where((a > 0)[:, None] & (b > 0), table, 0)
    status = first_status(
        (status != RUNNING, status),
        (~(table > -jnp.inf).all(), Status.NON_FINITE),
        ((table < 0).any(), Status.INVALID_INPUT),
    )
    found = solve_on_host("complete", status == RUNNING, (), table, a, b, p, mass_eps)
    return _solution(problem, status, found, None)


def _solution(
    problem: _Problem,
    status: Array,
    found: Flowed,
    factors: tuple[Array, Array] | None,
) -> TransportSolution:
    """Compares the plan's true cost with the network's optimum, and its bound.

    `factors` are the network's distortion and the one promised, or None if it is exact.
    """
    x, y, a, b, p, metric, _ = problem
    (low, high, omitted), refusal = found.costs, found.status
    if metric.is_euclidean:
        refusal = jnp.where(refusal == RUNNING, refusal, Status.NON_FINITE)
    lengths, p = _lengths(_fill_padding(problem), found.plan), lax.stop_gradient(p)
    plan, value, potentials = price((x, y), (a, b), p, metric, lengths, found)
    value = jnp.where(jnp.isnan(low), jnp.nan, value)
    low, value = (
        jnp.where(refusal == Status.INFEASIBLE, jnp.inf, z) for z in (low, value)
    )
    cost = lax.stop_gradient(value)
    steps = (status == RUNNING).astype(jnp.int32)
    # With the omitted mass, cost^p would grow by a fraction (omitted / cost)^p.
    incomplete = omitted > (1 + _SLACK) * cost * _SLACK ** (1 / p)
    if factors is None:
        passed = abs(cost - low) <= _SLACK * low, Status.SOLVED
    else:
        distortion, promised = factors
        low /= distortion
        between = (cost >= (1 - _SLACK) * low) & (cost <= promised * low)
        passed = between, Status.FINISHED
    status = first_status(
        (status != RUNNING, status),
        (refusal != RUNNING, refusal),
        # A path that is shorter than its ends' distance breaks the triangle inequality.
        (cost > (1 + 100 * _SLACK) * high, Status.INVALID_INPUT),
        (~jnp.isfinite(cost), Status.NON_FINITE),
        (incomplete, Status.STALLED),
        passed,
        (True, Status.STALLED),
    )
    bound = jnp.where(status == Status.INVALID_INPUT, jnp.nan, low)
    bound = jnp.minimum(bound, cost)
    residual = cost - bound
    return TransportSolution(
        plan, value, status, steps, residual, None, bound, potentials
    )


def _lengths(problem: _Problem, plan: TransportPlan) -> Array:
    """Returns the length of each move, in a form that has no NaN slope."""
    ends = problem.x[plan.rows], problem.y[plan.columns]
    lengths = jax.vmap(stop_gradient(problem.metric))(*stop_gradient(ends))
    moves = (plan.mass > 0) & (lengths > 0)

    # A user's metric may have a NaN slope between coincident points. So the longest
    # move stands in for those, and selects keep out the slope if there is none.
    def gated(x: Any, keep: Array, other: Any) -> Any:
        if not eqx.is_inexact_array(x):
            return x
        keep = keep.reshape(*keep.shape, *[1] * (x.ndim - keep.ndim))
        return jnp.where(keep, x, lax.stop_gradient(other))

    longest = jnp.where(moves, lengths, 0).argmax()
    metric = jax.tree.map(lambda x: gated(x, moves.any(), x), problem.metric)
    lengths = jax.vmap(metric)(*(gated(x, moves, x[longest]) for x in ends))
    return jnp.where(moves, lengths, 0)


def _fixed(problem: _Problem) -> tuple[_Problem, Array]:
    """Returns the problem as a constant, and its status if it is refused."""
    p = refuse_derivative(problem.p, "W_p has no derivative in p: apply stop_gradient.")
    fixed = stop_gradient(problem)._replace(p=p)
    a, b = fixed.a, fixed.b
    finite = all_finite(fixed.x, fixed.y, a, b)
    supply, demand = a.sum(), b.sum()
    valid = (a >= 0).all() & (b >= 0).all() & (p >= 1) & (supply > 0)
    valid &= jnp.isfinite(supply + demand) & ~_differ(supply, demand, fixed.mass_eps)
    return fixed, first_status(
        (~finite, Status.NON_FINITE), (~valid, Status.INVALID_INPUT)
    )


def _fill_padding(problem: _Problem) -> _Problem:
    """Puts a point that has mass in the place of each that has none."""

    def filled(x: Array, mass: Array) -> Array:
        padding = (mass == 0).reshape(-1, *[1] * (x.ndim - 1))
        return jnp.where(padding, lax.stop_gradient(x[(mass != 0).argmax()]), x)

    return problem._replace(
        x=filled(problem.x, problem.a), y=filled(problem.y, problem.b)
    )


def _differ(first: Any, second: Any, eps: float) -> Any:
    return abs(first - second) > (1e-5 + 4 * eps) * (first + second)


def _check_problem(
    points: list[Array], metric: Metric, a: Any, b: Any, p: Any
) -> _Problem:
    masses, eps = [], float(jnp.finfo(metric.dtype).eps)
    for name, value, x in zip("ab", (a, b), points, strict=True):
        value = np.full(len(x), 1 / len(x)) if value is None else value
        masses.append(mass := checks.real_array(name, value))
        checks.shape(name, mass, len(x), because="with one mass for each point")
        check_mass(name, mass)
        if eqx.is_inexact_array(mass):
            eps = max(eps, float(jnp.finfo(mass.dtype).eps))
    known = [checks.concrete(x) for x in masses]
    totals = [float(x.astype(float).sum()) for x in known if x is not None]
    if len(totals) == 2 and _differ(totals[0], totals[1], eps):
        raise ValueError(
            f"a and b must have equal totals, got {totals[0]:.7g} and {totals[1]:.7g}. "
            "Divide each by its sum."
        )
    p = checks.scalar("p", p, 1, math.inf, "[]")
    a, b, p = (jnp.asarray(x, metric.dtype) for x in (*masses, p))
    return _Problem(points[0], points[1], a, b, p, metric, eps)


def wp_transport(
    x: ArrayLike,
    y: ArrayLike,
    a: ArrayLike | None = None,
    b: ArrayLike | None = None,
    *,
    p: ArrayLike,
    key: Array | None = None,
    graph: Literal["hub", "spanner"] = "hub",
    eps: ArrayLike = 0.5,
    num_levels: int | None = None,
    index: ClusterIndex | None = None,
    metric_fn: Callable[..., Any] | None = None,
    args: tuple[Any, ...] = (),
    distances: ArrayLike | None = None,
) -> TransportSolution:
    """Finds a transport plan whose W_p cost is within 4 + eps of the least.

    ::

        cost = (sum of mass * distance^p)^(1 / p),  or the longest move if p = inf

    The points are clustered at random, and the masses flow through the clusters: for N
    points about N^1.5 arcs in place of N^2. The factor holds for every draw, in any
    metric. See "A Scalable Constant-Factor Approximation Algorithm for W_p Optimal
    Transport" (ICLR 2026).

    It works under `jit` and `vmap`; the flow runs on the host, and needs the
    `transport` extra. `value` can be differentiated in the points, the metric and the
    masses, with the pairs that exchange mass held fixed. The derivative of `value^p` in
    the masses is `potentials`; it holds for changes that keep the totals equal.

    Args:
        x: The sources, of shape (n, ...).
        y: The targets, of shape (m, ...).
        a: The sources' masses, 1 / n each by default. A zero leaves a point out, even
            one that is not finite.
        b: The targets', with the same total up to rounding. Bad masses are
            refused; if they are traced, the status is `INVALID_INPUT`.
        p: From 1 to `inf`.
        key: Draws the clustering. Give this or `index`.
        graph: "spanner" is the paper's. "hub" is smaller and more accurate: its factor
            is 3 at p = 1, and never above 4.
        eps: The spanner's radii grow by `1 + eps / 4`. The hub graph meets every eps.
        num_levels: 2 by default. With k levels there are about k N^(1 + 1 / k) arcs,
            and the factor is `2 k (1 + eps / 4)`.
        index: The `cluster_index` of x followed by y, in the same metric, to reuse for
            new masses or a new p.
        metric_fn: `metric_fn(x[i], y[j], *args)` is a distance; Euclidean by default.
            The guarantee needs symmetry and the triangle inequality, which a squared
            distance lacks. If the plan shows a breach, the status is `INVALID_INPUT`.
            It gets integer points as floats: to index, use `x.astype(int)`.
        args: More arguments of `metric_fn`.
        distances: In place of `metric_fn`, the square matrix of a metric. `x` and `y`
            are then integer indices into it. A distance of +inf, here or from
            `metric_fn`, forbids a pair. In a metric that can only part whole groups of
            points; to forbid single pairs, use `exact_wp`.

    Returns:
        A `TransportSolution`, normally `FINISHED`: `x` is the sparse plan, `value` its
        true cost, and `lower_bound <= W_p <= value <= factor * lower_bound`. It is
        `STALLED` if masses too small to be counted could change the cost, and
        `INFEASIBLE` if every plan needs a forbidden pair.

    Examples:
        >>> import jax
        >>> from jaxopt_suite import transport
        >>> found = transport.wp_transport(
        ...     [0.0, 10.0], [13.0, 1.0], p=float("inf"), key=jax.random.key(0))
        >>> print(found.value, found.x.columns[:2])
        3.0 [1 0]
    """
    points, metric = check_points(
        {"x": x, "y": y}, metric_fn, args, distances, square=True
    )
    problem = _check_problem(points, metric, a, b, p)
    checks.choice("graph", graph, ("hub", "spanner"))
    eps = jnp.asarray(checks.scalar("eps", eps, ends="()"), metric.dtype)
    if index is None:
        num_levels = (
            2 if num_levels is None else checks.count("num_levels", num_levels, 2)
        )
        return _approximate(problem, checks.key(key), eps, graph, num_levels)
    checks.instance("index", index, ClusterIndex, "a ClusterIndex")
    if key is not None or num_levels is not None:
        raise ValueError("index already fixes key and num_levels, got one of them too.")
    total = len(problem.x) + len(problem.y)
    if index._offsets.shape != (total + 1,):
        raise ValueError(
            f"index must be of the {total} points of x and y, got one of "
            f"{index._offsets.shape[-1] - 1}."
        )
    return _approximate(problem, index, eps, graph, index.num_levels)


def exact_wp(
    x: ArrayLike,
    y: ArrayLike,
    a: ArrayLike | None = None,
    b: ArrayLike | None = None,
    *,
    p: ArrayLike,
    metric_fn: Callable[..., Any] | None = None,
    args: tuple[Any, ...] = (),
    distances: ArrayLike | None = None,
) -> TransportSolution:
    """Finds an optimal W_p plan, W_inf included, from all n x m distances.

    It is `wp_transport` on the complete graph, with the same cost and derivatives, and
    needs no triangle inequality. The masses are not normalized.

    Args:
        x: The sources, of shape (n, ...).
        y: The targets, of shape (m, ...).
        a: As for `wp_transport`.
        b: As for `wp_transport`.
        p: From 1 to `inf`.
        metric_fn: `metric_fn(x[i], y[j], *args)` is a distance; Euclidean by default.
            It gets integer points as floats: to index, use `x.astype(int)`.
        args: More arguments of `metric_fn`.
        distances: In place of `metric_fn`, any matrix of distances. `x` and `y` are
            then integer indices of its rows and its columns. A distance of +inf, here
            or from `metric_fn`, forbids a pair.

    Returns:
        A `TransportSolution`. It is `SOLVED` if the plan's cost is within a relative
        1e-5 of the dual's bound, `STALLED` if rounding has prevented that, and
        `INFEASIBLE` if every plan needs a forbidden pair.

    Examples:
        >>> from jaxopt_suite import transport
        >>> for p in (1, float("inf")):
        ...     print(f"{transport.exact_wp([0, 10], [13, 1], p=p).value:.1f}")
        2.0
        3.0
    """
    points, metric = check_points(
        {"x": x, "y": y}, metric_fn, args, distances, square=False
    )
    sizes = len(points[0]), len(points[1])
    checks.dense_size("exact_wp", *sizes, "Use transport.wp_transport.")
    return _exact(_check_problem(points, metric, a, b, p))

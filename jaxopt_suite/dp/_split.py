"""The best way to cut a giant tour into vehicle routes, in each demand scenario."""

import dataclasses
import functools
import math
import warnings
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float, Int, Real

from jaxopt_suite._core import Problem, checks, jit, keep_rule, only_if
from jaxopt_suite._kernels import (
    OVERLOADED,
    ROUTE_START,
    Backend,
    Implementation,
    SplitPlan,
    choose_with_cuda,
    plan_split,
    solve_split,
    tour_legs,
)
from jaxopt_suite.dp._time_windows import checked_windows
from jaxopt_suite.dp._whole_numbers import (
    WholeNumbers,
    exact_plan,
    total_excess,
    whole_numbers,
)


class RoutingProblem(Problem):
    """Everything that a split needs except the tour."""

    demands: Real[Array, "*batch n+1"]
    distances: Float[Array, "n+1 n+1"]
    capacity: Float[Array, ""]
    penalty: Float[Array, ""] | None
    max_duration: Float[Array, ""] | None
    service_time: Float[Array, "#n+1"]
    time_windows: Float[Array, "n+1 2"] | None  # from the depot's opening
    fixed_cost: Float[Array, ""] | None
    in_digits: WholeNumbers | None
    max_vehicles: int | None = eqx.field(static=True)
    impl: Implementation = eqx.field(static=True)

    @property
    def num_customers(self) -> int:
        return len(self.distances) - 1

    def _floats(self) -> dict[str, Any]:
        names = "distances", "capacity", "penalty", "max_duration", "service_time"
        return {name: getattr(self, name) for name in (*names, "fixed_cost")}

    @property
    def is_timed(self) -> bool:
        return self.max_duration is not None or self.time_windows is not None

    @property
    def dtype(self) -> np.dtype:
        return checks.float_dtype(self.demands, *self._floats().values())

    def with_scenarios(self, fn: Callable[[Array], Array]) -> "RoutingProblem":
        """Selects or reshapes the scenarios, in each form that the demands have."""
        whole = self.in_digits
        if whole is not None and whole.demands is not None:
            whole = dataclasses.replace(whole, demands=fn(whole.demands))
        return dataclasses.replace(self, demands=fn(self.demands), in_digits=whole)

    def in_one_dtype(self) -> "RoutingProblem":
        """Casts all to floats, but for int32 demands, which the kernels read as is."""
        demands, dtype = self.demands, self.dtype
        if (demands.dtype, dtype) != (jnp.int32, jnp.float32):
            demands = demands.astype(dtype)
        floats = jax.tree.map(lambda x: jnp.asarray(x, dtype), self._floats())
        return dataclasses.replace(self, demands=demands, **floats)


class SplitResult(eqx.Module):
    """What `split` returns.

    Attributes:
        cost: The least cost in each scenario: +inf where no split is feasible, and NaN
            where the input is invalid.
        starts: With `return_routes=True`, true at each position of the tour where a
            route begins, and all false where the cost is not finite. Otherwise None.
    """

    cost: Float[Array, "*batch"]
    starts: Bool[Array, "*batch n"] | None
    # With an axis of 1 for each of the scenarios', so that results stack and join.
    _tours: Int[Array, "*tours n"] | None

    def routes(
        self, tour: ArrayLike | None = None, *, scenario: Any = ()
    ) -> list[list[int]]:
        """Lists one scenario's routes, each as its customers. Call it outside `jit`.

        Args:
            tour: Not needed. If given, it must be the tour that was split.
            scenario: The index of one scenario, if `cost` has several.

        Returns:
            The routes; none if the scenario's cost is not finite.
        """
        if self.starts is None or self._tours is None:
            raise ValueError("routes() needs a split with return_routes=True.")
        starts = np.asarray(self.starts)[scenario]
        if starts.ndim != 1:
            raise ValueError(
                f"scenario must pick one of the {self.cost.shape} scenarios, got "
                f"{'none' if scenario == () else repr(scenario)}."
            )
        # Each of the tours serves an equal run of the scenarios along an axis.
        batch = self.starts.shape[:-1]
        place = (
            (np.broadcast_to(axis * count // size, batch))[scenario]
            for axis, count, size in zip(
                np.indices(batch, sparse=True), self._tours.shape, batch, strict=False
            )
        )
        customers = np.asarray(self._tours)[tuple(place)]
        if tour is not None and not np.array_equal(tour, customers):
            raise ValueError("tour must be the one that was split, got another.")
        pieces = np.split(customers, np.flatnonzero(starts))[1:]
        return [piece.tolist() for piece in pieces]


def split(
    tour: ArrayLike,
    demands: ArrayLike,
    distances: ArrayLike,
    capacity: ArrayLike,
    *,
    penalty: ArrayLike | None = None,
    max_vehicles: int | None = None,
    max_duration: ArrayLike | None = None,
    service_time: ArrayLike = 0.0,
    time_windows: ArrayLike | None = None,
    fixed_cost: ArrayLike | None = None,
    return_routes: bool = False,
    backend: Backend = "auto",
) -> SplitResult:
    """Cuts a tour into vehicle routes at the least cost, in each demand scenario.

    The order of the customers is fixed beforehand. Each scenario's demands are all
    known before the cuts are chosen, which is not the classical recourse of driving
    back when the vehicle runs empty. With F[0] = 0, the cost is F[n] in::

        F[i] = min over p < i of (F[p] + length(p, i) + price(load(p, i) - capacity))

    where route (p, i) leaves the depot, serves customers p+1..i of the tour and
    returns. It serves them even where their demand is 0, and its length includes
    `fixed_cost`. The price of an excess is +inf, or `penalty` for each unit. A tie goes
    to the longest last route. Whole demands and times are summed exactly.

    The cost is differentiable in `distances`, `demands`, `capacity`, `penalty` and
    `fixed_cost`, with the cuts held fixed. Its derivative is zero where it is not
    finite.

    Args:
        tour: A permutation of the customers 1..n; node 0 is the depot. Anything else
            raises, or gives NaN if the tour is traced.
        demands: Shape (..., n + 1), in node order; column 0 is ignored. A negative or
            NaN demand gives NaN for its scenario, and one above a hard capacity +inf.
        distances: Shape (n + 1, n + 1), from row to column. They need not be symmetric
            or metric. +inf forbids an arc.
        capacity: The load that a vehicle carries.
        penalty: The price of each unit of load above the capacity. None or +inf makes
            the capacity hard.
        max_vehicles: The most routes allowed, a static integer.
        max_duration: A hard limit on each route's length plus its service times and
            the waiting that it cannot avoid. With it or with time windows, distances
            are also travel times, and a negative one gives NaN.
        service_time: The time at each customer, a scalar or one for each node. It
            counts towards the limits on time, and not towards the cost.
        time_windows: Shape (n + 1, 2): the earliest and the latest start of each
            node's service, as a hard limit. A vehicle that is early waits for free. The
            depot's row bounds the departure and the return; its opening must be finite.
            Other entries may be infinite. An opening after its closing gives NaN.
        fixed_cost: The price of each vehicle that is used.
        return_routes: Whether to find the cuts too.
        backend: "native" is the CPU kernel, and "jax" runs anywhere. "auto" takes the
            kernel where it can. "cuda" is the GPU kernel, which is untested on a GPU,
            so that "auto" first checks it there.

    Returns:
        The cost of each scenario, and the cuts if asked for.

    Examples:
        >>> import jax.numpy as jnp
        >>> from jaxopt_suite import dp
        >>> place = jnp.array([0.0, 1.0, 2.0, 3.0])  # on a line, the depot first
        >>> distances = abs(place[:, None] - place)
        >>> demands = jnp.array([[0, 1, 1, 1], [0, 3, 2, 2]])
        >>> result = dp.split([1, 2, 3], demands, distances, 4, return_routes=True)
        >>> result.cost
        Array([6., 8.], dtype=float32)
        >>> result.routes(scenario=1)
        [[1], [2, 3]]

    References:
        Zhao et al., "From Sequential to Parallel: Reformulating Dynamic Programming as
        GPU Kernels for Large-Scale Stochastic Combinatorial Optimization", ICLR 2026.
    """
    problem = checked_problem(
        demands,
        distances,
        capacity,
        penalty,
        max_vehicles,
        max_duration,
        service_time,
        time_windows,
        fixed_cost,
        backend,
    )
    tour = checked_tour("tour", tour, problem.num_customers)
    return _split(tour, problem, checks.flag("return_routes", return_routes))


@functools.partial(jit, static_argnums=2)
def _split(tour: Array, problem: RoutingProblem, return_routes: bool) -> SplitResult:
    problem = problem.in_one_dtype()
    batch, n = problem.demands.shape[:-1], problem.num_customers
    if n == 0:
        cost = jnp.zeros(batch, problem.distances.dtype)
        marks = jnp.zeros((*batch, 0), jnp.uint8)
    else:
        problem = problem.with_scenarios(lambda x: x.reshape(math.prod(batch), n + 1))
        cost, marks = _solve(return_routes, *safe_tour(tour), problem)
    if not return_routes:
        return SplitResult(cost.reshape(batch), None, None)
    starts = (marks & ROUTE_START > 0).reshape(*batch, n)
    tours = tour.astype(jnp.int32).reshape(*[1] * len(batch), n)
    return SplitResult(cost.reshape(batch), starts, tours)


def tour_costs(tour: Array, problem: RoutingProblem) -> Float[Array, " scenarios"]:
    """Returns the split's costs for a permutation, and a problem in one dtype."""
    return _solve(False, tour, jnp.array(True), problem)[0]


def _solve(marks: bool, *operands: Any) -> tuple[Array, Array]:
    return keep_rule(functools.partial(_run_kernel, marks))(*operands)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _run_kernel(
    marks: bool, tour: Array, valid: Array, problem: RoutingProblem
) -> tuple[Array, Array]:
    penalty, limit, whole = problem.penalty, problem.max_duration, problem.in_digits

    def planned(limit: Array | None) -> tuple[SplitPlan, Array]:
        return plan_split(
            tour,
            problem.distances,
            problem.capacity,
            jnp.full_like(problem.capacity, jnp.inf) if penalty is None else penalty,
            limit,
            jnp.broadcast_to(problem.service_time, len(problem.distances)),
            free_fleet=problem.max_vehicles is None,
            time_windows=problem.time_windows,
            fixed_cost=problem.fixed_cost,
        )

    solve = functools.partial(
        solve_split,
        hard=penalty is None,
        max_vehicles=problem.max_vehicles,
        marks=marks,
    )

    def exactly() -> tuple[Array, Array]:
        assert whole is not None
        own, exact = plan, whole.converted(problem.distances.dtype)
        if limit is not None and whole.distances is not None:
            # What this plan rules out is then too long in whole numbers, too.
            own = planned(limit * (1 + 4 * jnp.finfo(limit.dtype).eps))[0]
            own = own._replace(stops=plan.stops)
        demands = problem.demands if exact.demands is None else exact.demands
        impl = Implementation()
        return solve(exact_plan(own, exact), demands, impl=impl)

    plan, valid_data = planned(limit)
    if whole is not None and whole.needed is None:
        cost, found = exactly()
    else:
        cost, found = solve(plan, problem.demands, impl=problem.impl)
    if whole is not None and whole.needed is not None:
        cost, found = only_if(whole.needed, exactly, (cost, found))
    valid &= valid_data
    return jnp.where(valid, cost, jnp.nan), jnp.where(valid, found, 0)


@_run_kernel.defjvp
def _(marks: bool, primals: tuple, tangents: tuple) -> tuple:
    tour, _, problem = primals
    _, _, tangent = tangents
    cost, found = _solve(True, *primals)
    starts = found & ROUTE_START > 0

    # Each cut swaps an arc of the tour for two arcs to the depot.
    out, onward, home = tour_legs(tour, tangent.distances)
    cuts = starts[:, 1:].astype(cost.dtype)
    dot = functools.partial(jnp.dot, precision=lax.Precision.HIGHEST)
    change = out[0] + home[-1] + dot(cuts, home[:-1] + out[1:]) + dot(1 - cuts, onward)
    if tangent.fixed_cost is not None:
        change += tangent.fixed_cost * (1 + cuts.sum(1))

    if problem.penalty is not None and tangent.penalty is not None:
        overloaded = found & OVERLOADED > 0
        num_overloaded = (overloaded & starts).sum(1, dtype=cost.dtype)
        position = jnp.argsort(tour)
        in_node_order = overloaded[:, position]

        def excess(demands: Array, capacity: Array) -> Array:
            load = 0
            if demands.dtype != jax.dtypes.float0:
                load = jnp.where(in_node_order, demands[:, 1:], 0).sum(1, cost.dtype)
            return load - num_overloaded * jnp.where(num_overloaded > 0, capacity, 0)

        rate = jnp.where(num_overloaded > 0, problem.penalty, 0)
        change += rate * excess(tangent.demands, tangent.capacity)
        if problem.in_digits is None or problem.in_digits.demands is None:
            total = excess(problem.demands, problem.capacity)
        else:
            exact = problem.in_digits.converted(cost.dtype)
            total = total_excess(exact, tour, overloaded, overloaded & starts)
        change += tangent.penalty * total

    change = jnp.where(jnp.isfinite(cost), change, 0)
    found = found if marks else found[:, :0]
    return (cost, found), (change, jax.custom_derivatives.zero_from_primal(found))


def checked_distances(distances: Any) -> Array:
    """Accepts a square matrix with at least the depot."""
    distances = checks.shaped("distances", distances, "n + 1", "n + 1")
    nodes = len(distances)
    if distances.shape[1] != nodes or nodes == 0:
        raise ValueError(
            "distances must be square, with a row for the depot and for each customer, "
            f"got shape {distances.shape}."
        )
    return distances


def checked_problem(
    demands: Any,
    distances: Any,
    capacity: Any,
    penalty: Any,
    max_vehicles: Any,
    max_duration: Any,
    service_time: Any,
    time_windows: Any,
    fixed_cost: Any,
    backend: Backend,
) -> RoutingProblem:
    """Checks a user's arguments. Call `in_one_dtype` on the result, inside `jit`."""
    given = demands, distances, capacity, max_duration, service_time
    by_rows = {"distances.T": distances, "time_windows": time_windows}
    checks.same_order(
        distances=distances,
        demands=demands,
        service_time=service_time,
        **{
            name: getattr(x, "T", None)
            for name, x in by_rows.items()
            if hasattr(x, "isna")
        },
    )
    distances = checked_distances(distances)
    nodes = len(distances)
    matching = f"to match distances {distances.shape}, with the depot first"
    demands = checks.shaped("demands", demands, ..., nodes, because=matching)

    def amount(name: str, value: Any) -> Array:
        return checks.scalar(name, value, 0, math.inf, "[]")

    checks.in_range("service_time", service_time)
    service_time = checks.real_array("service_time", service_time)
    if service_time.ndim:
        checks.shape("service_time", service_time, nodes, because=matching)
    untimed = max_duration is None and time_windows is None
    if untimed and np.any(checks.concrete(service_time)):
        warnings.warn(
            "service_time has no effect without max_duration or time_windows: a "
            "route's cost is its length alone.",
            stacklevel=3,
        )
    if max_vehicles is not None:
        max_vehicles = checks.count("max_vehicles", max_vehicles, least=1)
        if max_vehicles >= nodes - 1:  # a vehicle for each customer is no limit
            max_vehicles = None
    problem = RoutingProblem(
        demands,
        distances,
        amount("capacity", capacity),
        None if penalty is None else amount("penalty", penalty),
        None if max_duration is None else amount("max_duration", max_duration),
        service_time,
        None,
        None if fixed_cost is None else checks.scalar("fixed_cost", fixed_cost),
        None,
        max_vehicles,
        choose_with_cuda(backend, "split"),
    )
    dtype = problem.dtype
    if time_windows is not None:
        time_windows = checked_windows(time_windows, distances, service_time, dtype)
    whole = whole_numbers(*given, dtype)
    return dataclasses.replace(problem, time_windows=time_windows, in_digits=whole)


def checked_tour(name: str, tour: Any, n: int) -> Int[Array, " n"]:
    """Checks a tour's shape and, where it is concrete, that it is a permutation."""
    tour = checks.integer_array(name, tour)
    because = f"to hold the customers of distances {n + 1, n + 1}, without the depot"
    checks.shape(name, tour, n, because=because)
    known = checks.concrete(tour)
    if known is not None and not np.array_equal(np.sort(known), np.arange(1, n + 1)):
        outside = known[(known < 1) | (known > n)]
        values, counts = np.unique(known, return_counts=True)
        fault = f"{outside[0]}" if outside.size else f"{values[counts > 1][0]} twice"
        raise ValueError(
            f"{name} must be a permutation of 1..{n} (node 0 is the depot), but it "
            f"holds {fault}."
        )
    return tour


def safe_tour(tour: Int[Array, " n"]) -> tuple[Int[Array, " n"], Bool[Array, ""]]:
    """Returns the tour if it is a permutation, else 1..n; and whether it is one."""
    n = len(tour)
    if tour.dtype.itemsize < 4:
        tour = tour.astype(jnp.int32)
    tour = jnp.where((tour < 1) | (tour > n), 0, tour).astype(jnp.int32)
    valid = jnp.zeros(n + 1, bool).at[tour].set(True)[1:].all()
    return jnp.where(valid, tour, jnp.arange(1, n + 1, dtype=jnp.int32)), valid

"""Today's delivery routes with the least expected cost over demand scenarios."""

import dataclasses
import functools
import itertools
import math
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float, Int

from jaxopt_suite import _kernels
from jaxopt_suite._core import (
    RUNNING,
    Report,
    Solution,
    Status,
    checks,
    first_status,
    iterate,
    stop_gradient,
)
from jaxopt_suite._kernels import Backend
from jaxopt_suite.dp import _delivery_plan as plans
from jaxopt_suite.dp._delivery_plan import InventoryProblem
from jaxopt_suite.dp._delivery_search import Searcher, SearchState
from jaxopt_suite.dp._reinserter import Reinserter
from jaxopt_suite.dp._routing_problem import checked_distances
from jaxopt_suite.dp._whole_numbers import rounded_loads

_BY_NODE = "max_level", "initial_level", "holding_cost", "stockout_cost"
_SUPPLIER = "supplier_holding_cost", "supplier_level", "production"
_AMOUNTS = "demands", "capacity", "penalty", *_BY_NODE, *_SUPPLIER
_WHOLE: dict[str, str] = dict.fromkeys(
    ("capacity", "max_level"), ", nor an integer too large for the floats to count"
)
_RULES = (
    *(f"{name} must not be negative{_WHOLE.get(name, '')}" for name in _AMOUNTS),
    "initial_level must be at most max_level",
    *(
        f"{name} must hold 0 and the customers 1 to n, each at most once a day"
        for name in ("first_day", "init")
    ),
)


class InventoryRoutingSolution(Solution):
    """What `optimize_inventory_routing` returns: a `Solution` whose `x` is day 0.

    `x` has shape (vehicles, n): each vehicle's customers in order, then zeros. Its
    `residual` is the mean load above the capacity.

    Attributes:
        costs: The total in each scenario; `value` is their mean.
        routes: Routes like `x` for each scenario and day.
        quantity: What each node receives.
        stock: Each node's stock at the end of the day. Column 0 is the supplier's.
    """

    costs: Float[Array, "*batch scenarios"]
    routes: Int[Array, "*batch scenarios days vehicles n"]
    quantity: Float[Array, "*batch scenarios days n+1"]
    stock: Float[Array, "*batch scenarios days n+1"]
    _idle_steps: Int[Array, "*batch"]  # since the last gain, for a warm start
    _broken: Bool[Array, "*batch rules"]

    def check(self) -> Self:
        """As `Solution.check`, and names the arguments behind `INVALID_INPUT`."""
        try:
            return super().check()
        except RuntimeError as error:
            invalid = np.asarray(self.status) == Status.INVALID_INPUT
            broken = np.ravel(np.asarray(self._broken)[invalid].any(0))
            if causes := "; ".join(itertools.compress(_RULES, broken)):
                error.args = (f"{error} Here {causes}.",)
            raise

    def day_routes(self, day: int = 0, *, scenario: int = 0) -> list[list[int]]:
        """Lists the customers of each vehicle that drives. Call it outside `jit`."""
        routes = np.asarray(self.routes)
        because = "for day_routes(); index a batch first"
        checks.shape("routes", routes, "S", "T", "vehicles", "n", because=because)
        return [x[x > 0].tolist() for x in routes[scenario, day] if x.any()]


def optimize_inventory_routing(
    demands: ArrayLike,
    distances: ArrayLike,
    capacity: ArrayLike,
    *,
    key: Array,
    max_vehicles: int,
    max_level: ArrayLike,
    initial_level: ArrayLike,
    holding_cost: ArrayLike,
    stockout_cost: ArrayLike,
    supplier_holding_cost: ArrayLike = 0.0,
    supplier_level: ArrayLike = 0.0,
    production: ArrayLike = 0.0,
    penalty: ArrayLike | None = None,
    first_day: ArrayLike | None = None,
    init: InventoryRoutingSolution | None = None,
    max_steps: int = 200,
    patience: int = 20,
    history: bool = False,
    progress: bool = False,
    backend: Backend = "auto",
) -> InventoryRoutingSolution:
    """Searches for the first day's routes with the least mean cost over the scenarios.

    The first day is the same in all scenarios, and the later days adapt to each. A
    visit fills a customer up to its `max_level`. The total of a scenario is::

        distance + penalty * load above the capacity
            + holding_cost * stock + stockout_cost * lost demand
            + supplier_holding_cost * the supplier's stock

    summed over the days, with the stocks at each day's end. A sweep takes each customer
    out, puts it back by `inventory_reinsertion`, and then shortens the routes by 2-opt.
    A step takes out some neighbours, and sweeps once at distorted distances and twice
    at the true ones. It is kept only where it gains, so the total never rises. This is
    a heuristic, and `value` is optimistic: score `x` on fresh scenarios, by passing it
    as `first_day`.

    Args:
        demands: Shape (scenarios, days, n + 1). Node 0 is the supplier, and column 0 is
            ignored, here and in the customers' settings.
        distances: Shape (n + 1, n + 1), from row to column, and finite. They need not
            be symmetric or metric.
        capacity: The load that a vehicle carries.
        key: The random key.
        max_vehicles: The fleet, a static integer. Each may drive one route a day.
        max_level: The stock after a visit. Like the next three, a scalar or one for
            each node.
        initial_level: The stock at the start, at most `max_level`.
        holding_cost: The price of a unit in stock at the end of a day.
        stockout_cost: The price of a unit of lost demand.
        supplier_holding_cost: The price of a unit that the supplier holds.
        supplier_level: The supplier's stock at the start. It limits no delivery, so
            with `production` it only adds a constant to the total.
        production: What the supplier gains each day.
        penalty: The price of each unit of load above the capacity. None or +inf makes
            the capacity hard.
        first_day: Routes to hold fixed while the later days are planned: a solution's
            `x`, or an array like it, and not the lists of `day_routes()`.
        init: An earlier solution to go on from. If its numbers of scenarios or days
            differ, only its first day is used.
        max_steps: The budget, a static integer.
        patience: The search ends after this many steps that each gain under 0.01%.
        history: Whether to record the total after each step.
        progress: Whether to show a bar.
        backend: As for `split`.

    Returns:
        The first day's routes as `x`, and the mean total as `value`, which is
        differentiable with all routes held fixed. The status is `FINISHED`;
        `INFEASIBLE` if `first_day` exceeds a hard capacity; `NON_FINITE` for a NaN, or
        an infinity outside `capacity` and `penalty`; or `INVALID_INPUT`, for which
        `check()` names the argument. Its causes are a negative demand, level, price,
        capacity or production; an `initial_level` above `max_level`; routes in
        `first_day` or `init` with an unknown customer, or with one twice in a day; and,
        without a penalty in float32, a traced integer `capacity` or `max_level` of 2^24
        or more.

    Examples:
        >>> import jax
        >>> import jax.numpy as jnp
        >>> from jaxopt_suite import dp
        >>> place = jnp.array([0.0, 1.0, 2.0])  # on a line, the supplier first
        >>> demands = jnp.array([[[0, 2, 2], [0, 2, 2]], [[0, 2, 6], [0, 2, 2]]])
        >>> solution = dp.optimize_inventory_routing(
        ...     demands, abs(place[:, None] - place), 10, key=jax.random.key(0),
        ...     max_vehicles=1, max_level=8, initial_level=4, holding_cost=0.0,
        ...     stockout_cost=5.0)
        >>> print(solution.value, solution.quantity[0, 0, 2])
        4.0 4.0

    References:
        Zhao et al., "From Sequential to Parallel: Reformulating Dynamic Programming as
        GPU Kernels for Large-Scale Stochastic Combinatorial Optimization", ICLR 2026.
    """
    distances = checked_distances(distances)
    nodes, fleet = len(distances), checks.count("max_vehicles", max_vehicles, least=1)
    matching = f"to match distances {distances.shape}, with the supplier first"
    demands = checks.real_array("demands", demands)
    checks.shape("demands", demands, "scenarios", "days", nodes, because=matching)
    if demands.size == 0 or nodes == 1:
        raise ValueError(
            "demands must hold a scenario, a day and a customer, got shape "
            f"{demands.shape}."
        )

    def by_node(name: str, value: Any) -> Array:
        checks.in_range(name, value)
        array = checks.real_array(name, value)
        if array.ndim:
            checks.shape(name, array, nodes, because=f"or be a scalar, {matching}")
        return array

    penalty = math.inf if penalty is None else penalty
    problem = InventoryProblem(
        demands,
        distances,
        checks.scalar("capacity", capacity, 0, math.inf, "[]"),
        checks.scalar("penalty", penalty, 0, math.inf, "[]"),
        by_node("max_level", max_level),
        by_node("initial_level", initial_level),
        by_node("holding_cost", holding_cost),
        by_node("stockout_cost", stockout_cost),
        checks.scalar("supplier_holding_cost", supplier_holding_cost),
        checks.scalar("supplier_level", supplier_level),
        checks.scalar("production", production),
        fleet,
    )
    dtype = checks.float_dtype(*jax.tree.leaves(problem))
    rounded = rounded_loads(capacity, max_level, penalty, nodes, dtype)
    start = earlier = None
    if init is not None:
        expected = "a result of optimize_inventory_routing"
        checks.instance("init", init, InventoryRoutingSolution, expected)
        start = _checked_routes("init.x", init.x, fleet, nodes - 1)[None, None]
        if init.routes.shape[:2] == demands.shape[:2]:
            start, earlier = init.routes, (init.value, init._idle_steps)
    fixed = first_day is not None
    first_day = first_day if fixed else np.zeros((fleet, nodes - 1), np.int32)
    return _optimize(
        problem,
        _checked_routes("first_day", first_day, fleet, nodes - 1),
        fixed,
        start,
        earlier,
        checks.key(key),
        Reinserter(_kernels.choose_engine(backend, has_cuda=True)),
        checks.count("max_steps", max_steps),
        checks.count("patience", patience, least=1),
        checks.flag("history", history),
        checks.flag("progress", progress),
        rounded,
    )


def _checked_routes(name: str, routes: Any, fleet: int, n: int) -> Array:
    try:
        routes = checks.integer_array(name, routes)
        because = "to hold each vehicle's customers, then zeros"
        checks.shape(name, routes, fleet, n, because=because)
    except (TypeError, ValueError) as error:
        if name == "first_day":
            error.args = (f"{error} Pass a solution's routes as first_day=sol.x.",)
        raise
    return routes


def _sound_routes(routes: Array) -> Array:
    """Whether all entries are nodes, and no day has a customer twice."""
    n = routes.shape[-1]
    stops = jnp.sort(routes.reshape(*routes.shape[:-2], -1))
    repeated = (stops[..., 1:] == stops[..., :-1]) & (stops[..., 1:] > 0)
    return ((stops >= 0) & (stops <= n)).all() & ~repeated.any()


def _prepared(
    problem: InventoryProblem, rounded: dict[str, Array]
) -> tuple[InventoryProblem, Array, Array]:
    """Returns the problem in one dtype, and zero where it is ignored.

    With it come its status, and which of the first `_RULES` it breaks.
    """
    dtype = checks.float_dtype(*jax.tree.leaves(problem))
    problem = jax.tree.map(lambda x: jnp.asarray(x, dtype), problem)
    is_customer = jnp.arange(len(problem.distances)) > 0
    changes = {
        name: jnp.where(is_customer, getattr(problem, name), 0)
        for name in ("demands", *_BY_NODE)
    }
    arcs = jnp.where(jnp.eye(len(is_customer), dtype=bool), 0, problem.distances)
    problem = dataclasses.replace(problem, distances=arcs, **changes)
    limits = jnp.stack([problem.capacity, problem.penalty])
    finite = jnp.isfinite(arcs).all() & ~jnp.isnan(limits).any()
    for name in (*changes, *_SUPPLIER):
        finite &= jnp.isfinite(getattr(problem, name)).all()
    bad = [(getattr(problem, x) < 0).any() | rounded.get(x, False) for x in _AMOUNTS]
    broken = jnp.stack([*bad, (problem.initial_level > problem.max_level).any()])
    status = first_status(
        (~finite, Status.NON_FINITE), (broken.any(), Status.INVALID_INPUT)
    )
    problem = jax.tree.map(lambda x: jnp.where(status == RUNNING, x, 0), problem)
    return problem, status, broken


def _first_plan(
    problem: InventoryProblem, first_day: Array, fixed: Array, start: Array | None
) -> tuple[plans.Outcome, Array]:
    """Returns where the search starts, and whether each given plan is unsound."""
    scenarios, days, nodes = problem.demands.shape
    node = jnp.zeros((scenarios, days, nodes + problem.max_vehicles), jnp.int32)
    sound = jnp.stack([_sound_routes(first_day), start is None or _sound_routes(start)])
    if start is not None:
        node = node.at[:, : start.shape[1]].set(plans.tours_of(start.astype(jnp.int32)))
    given = plans.tours_of(first_day.astype(jnp.int32))
    node = node.at[:, 0].set(jnp.where(fixed, given, node[0, 0]))
    node = jnp.where(sound.all(), node, 0)
    if start is not None:
        # Under other demands a load may not fit: from that day on, start empty.
        unfit = (plans.follow(problem, node).excess > 0) & (problem.penalty == jnp.inf)
        dropped = (unfit.cumsum(1) > 0) & ((jnp.arange(days) > 0) | ~fixed)
        node = jnp.where(dropped[..., None], 0, node)
    return plans.follow(problem, node), ~sound


@functools.partial(jax.jit, static_argnums=(6, 7, 8, 9, 10))
def _optimize(
    problem: InventoryProblem,
    first_day: Array,
    fixed: Array,
    start: Array | None,
    earlier: tuple[Array, Array] | None,
    key: Array,
    solver: Reinserter,
    max_steps: int,
    patience: int,
    history: bool,
    progress: bool,
    rounded: dict[str, Array],
) -> InventoryRoutingSolution:
    differentiable, refusal, broken = _prepared(problem, rounded)
    problem = stop_gradient(differentiable)
    first, unsound = _first_plan(problem, first_day, fixed, start)
    overloaded = (first.excess > 0).any() & (problem.penalty == jnp.inf)
    refusal = first_status(
        (refusal != RUNNING, refusal), (unsound.any(), Status.INVALID_INPUT)
    )
    idle = jnp.int32(0)
    if earlier is not None:
        unchanged = jnp.isclose(earlier[0], first.cost.mean(), rtol=1e-6, atol=0)
        idle = jnp.where(unchanged, earlier[1], idle).astype(jnp.int32)

    def report(state: SearchState) -> Report:
        status = first_status(
            (refusal != RUNNING, refusal),
            (overloaded, Status.INFEASIBLE),
            (state.idle >= patience, Status.FINISHED),
        )
        load = plans.loads(state.plan, problem.max_vehicles)
        excess = jnp.maximum(load - problem.capacity, 0).sum((1, 2)).mean()
        return Report((), state.costs.mean(), excess, None, status)

    searcher = Searcher(problem, key, solver, fixed)
    state = SearchState(first.plan, first.cost, jnp.int32(0), idle)
    found, state = iterate(
        searcher.step,
        report,
        _kernels.vary_like(state, searcher, state, refusal),
        max_steps=max_steps,
        name="optimize_inventory_routing",
        best_by="value",
        history=history,
        progress=progress,
    )
    # An infinite price must not reach the derivative.
    price = jnp.where(overloaded, 0, differentiable.penalty)
    differentiable = dataclasses.replace(differentiable, penalty=price)
    outcome = plans.follow(differentiable, state.plan.node)
    costs = jnp.where(overloaded, jnp.inf, outcome.cost)
    shipped = outcome.quantity.sum(-1)
    gained = (differentiable.production - shipped).cumsum(1)
    held = differentiable.supplier_level + gained
    costs, excess, quantity, stock = (
        jnp.where(refusal == RUNNING, x, jnp.nan)
        for x in (
            costs,
            outcome.excess.sum(1).mean(),
            outcome.quantity,
            outcome.stock.at[..., 0].set(held),
        )
    )
    routes = plans.routes_of(state.plan.node, problem.max_vehicles)
    return InventoryRoutingSolution(
        routes[0, 0],
        costs.mean(),
        found.status,
        found.steps,
        excess,
        found.history,
        costs,
        routes,
        quantity,
        stock,
        state.idle,
        jnp.concatenate([broken, unsound]),
    )

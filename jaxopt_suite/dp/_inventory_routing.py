"""Today's delivery routes with the least expected cost over demand scenarios."""

import dataclasses
import functools
import itertools
import math
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float, Int

from jaxopt_suite._core import (
    RUNNING,
    Method,
    Problem,
    Report,
    Solution,
    Status,
    checks,
    first_status,
    fori_loop,
    is_valid,
    scan,
    settings,
    solve,
)
from jaxopt_suite._kernels import NO_VISIT, Backend, Customer, choose_with_cuda
from jaxopt_suite.dp import _delivery_plan as plans
from jaxopt_suite.dp._delivery_plan import InventoryProblem, Outcome, Plan
from jaxopt_suite.dp._inventory import (
    Reinserter,
    Scenario,
    follow_visits,
    map_scenarios,
)
from jaxopt_suite.dp._split import checked_distances
from jaxopt_suite.dp._tour_search import steps_without_gain
from jaxopt_suite.dp._whole_numbers import rounded_loads

# A step is one sweep at distorted prices, then this many at the true ones.
_REPAIRS = 2
# The factors by which a perturbation makes a day attract customers or repel them, and
# the fraction of the days that get each.
_CHEAP, _EXPENSIVE, _PERTURBED = 0.3, 2.0, 0.2
# It removes up to this fraction of the customers, but small problems may lose all.
_RUINED, _FEW = 0.5, 8
# A gain of less than this fraction of the total counts as none.
_LEAST_GAIN = 1e-4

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


class _State(NamedTuple):
    plan: Plan
    costs: Array
    steps: Array
    no_gain: Array  # steps since the last gain


class _Planning(Problem):
    data: InventoryProblem
    rounded: dict[str, Array]  # whether the floats would round an integer argument
    first_day: Array
    fixed: Array  # whether it was given; traced, so that both cases compile once
    routes: Array | None  # to start from


class _Setup(NamedTuple):
    data: InventoryProblem
    fixed: Array
    first: Outcome
    status: Array  # of the input
    broken: Array  # which of the `_RULES`


class DeliverySearch(Method):
    """Ruin and recreate. The settings are the arguments of the public function."""

    name, best_by = "optimize_inventory_routing", "value"
    solution = resumes = InventoryRoutingSolution

    key: Array
    solver: Reinserter
    patience: int = settings.count(1)

    def step(self, problem: _Setup, state: _State) -> _State:
        data = problem.data
        scenarios, days, nodes = data.demands.shape
        # All randomness comes from one draw, as each further one is slow to compile.
        sweeps = 1 + _REPAIRS
        count = sweeps * (nodes - 1)
        key = jax.random.fold_in(self.key, state.steps)
        draws = jax.random.uniform(key, (count + scenarios * (days + 2),), jnp.float32)
        orders = 1 + draws[:count].reshape(sweeps, -1).argsort(1).astype(jnp.int32)
        frozen = problem.fixed | (state.steps % 2 == 1)
        ruined, first_factors = _perturbed(
            data, state.plan, draws[count:].reshape(scenarios, -1), frozen
        )

        def sweep(index: Array, plan: Plan) -> Plan:
            factors = jnp.where(index == 0, first_factors, 1)

            def move(plan: Plan, node: Array) -> tuple[Plan, None]:
                return reinsert(data, self.solver, plan, node, factors, frozen), None

            swept, _ = scan(move, plan, orders[index])
            return _shortened(data, plan, swept, frozen)

        tried = fori_loop(0, sweeps, sweep, ruined)
        found = plans.follow(data, tried.node)
        # Under the same first day the scenarios are independent.
        same = (tried.node[0, 0] == state.plan.node[0, 0]).all()
        before = state.costs.mean()
        better = jnp.where(same, found.cost < state.costs, found.cost.mean() < before)
        plan = optax.tree.where(better[:, None, None], found.plan, state.plan)
        costs = jnp.where(better, found.cost, state.costs)
        gained = before - costs.mean() > _LEAST_GAIN * abs(before)
        no_gain = jnp.where(gained, 0, state.no_gain + 1)
        return _State(plan, costs, state.steps + 1, no_gain)

    def prepare(self, problem: _Planning, x: None) -> _Setup:
        data, status, broken = _prepared(problem.data, problem.rounded)
        first, invalid = _first_plan(
            data, problem.first_day, problem.fixed, problem.routes
        )
        status = first_status(
            (status != RUNNING, status),
            (invalid.any(), Status.INVALID_INPUT),
            ((first.excess > 0).any() & (data.penalty == jnp.inf), Status.INFEASIBLE),
        )
        broken = jnp.concatenate([broken, invalid])
        return _Setup(data, problem.fixed, first, status, broken)

    def init(self, problem: _Setup, x: None, warm: Any) -> _State:
        plan, costs = problem.first.plan, problem.first.cost
        return _State(plan, costs, jnp.int32(0), steps_without_gain(warm, costs.mean()))

    def report(self, problem: _Setup, state: _State) -> Report:
        status = first_status(
            (problem.status != RUNNING, problem.status),
            (state.no_gain >= self.patience, Status.FINISHED),
        )
        load = plans.loads(state.plan, problem.data.max_vehicles)
        excess = jnp.maximum(load - problem.data.capacity, 0).sum((1, 2)).mean()
        return Report((), state.costs.mean(), excess, None, status)

    def fields(self, problem: _Setup, found: Solution, state: _State) -> dict[str, Any]:
        routes = plans.routes_of(state.plan.node, problem.data.max_vehicles)
        later = dict.fromkeys(("costs", "quantity", "stock"))  # by `differentiate`
        return later | {
            "x": routes[0, 0],
            "routes": routes,
            "_idle_steps": state.no_gain,
            "_broken": problem.broken,
        }

    def differentiate(
        self, problem: _Planning, found: Solution, state: _State
    ) -> dict[str, Any]:
        data, _, _ = _prepared(problem.data, problem.rounded)
        overloaded = found.status == Status.INFEASIBLE
        # An infinite price must not reach the derivative.
        data = dataclasses.replace(data, penalty=jnp.where(overloaded, 0, data.penalty))
        outcome = plans.follow(data, state.plan.node)
        costs = jnp.where(overloaded, jnp.inf, outcome.cost)
        supplier = data.supplier_level + (
            data.production - outcome.quantity.sum(-1)
        ).cumsum(1)
        fields = {
            "value": costs.mean(),
            "residual": outcome.excess.sum(1).mean(),
            "costs": costs,
            "quantity": outcome.quantity,
            "stock": outcome.stock.at[..., 0].set(supplier),
        }
        return jax.tree.map(
            lambda x: jnp.where(is_valid(found.status), x, jnp.nan), fields
        )


def reinsert(
    problem: InventoryProblem,
    solver: Reinserter,
    plan: Plan,
    node: Array,
    factors: Array,
    frozen: Array,
) -> Plan:
    """Takes a customer out of all tours, and puts it back at the least cost.

    Its old visits are among the choices: with factors of 1, the total cannot rise.

    Args:
        problem: The data.
        solver: The dynamic program.
        plan: Tours for each scenario and day.
        node: The customer.
        factors: What each day's detours are multiplied by.
        frozen: Whether the first day stays as it is.
    """
    fleet = problem.max_vehicles
    rest = plans.without(plan, node)
    added = plans.detours(rest, node, problem.distances)
    detours, added = plans.cheapest(rest, added, fleet)
    slacks = jnp.maximum(problem.capacity - plans.loads(rest, fleet), 0)
    kept = frozen & (jnp.arange(slacks.shape[1]) == 0)[:, None]
    demands = problem.demands[:, :, node]
    scenarios = Scenario(demands, factors * detours, jnp.where(kept, jnp.inf, slacks))

    current = jnp.where(plan.node[0, 0] == node, plan.vehicle[0, 0], NO_VISIT).max()
    customer = Customer(
        problem.max_level[node],
        problem.initial_level[node],
        problem.holding_cost[node],
        problem.stockout_cost[node],
        problem.supplier_holding_cost,
        problem.penalty,
        current.astype(demands.dtype),
    )
    best = solver.best_first_option(customer, scenarios)
    first = jnp.where(frozen, customer.first_option, best)
    customer = customer._replace(first_option=first)
    solve_fn = functools.partial(solver.solve, customer, track=True)
    vehicle = map_scenarios(solve_fn, scenarios)[1]
    quantity = follow_visits(
        customer.max_level, customer.initial_level, demands.T, vehicle.T >= 0
    )[0].T
    changed = plans.with_stops(rest, Plan(node, vehicle, quantity), added)
    return optax.tree.where(kept, plan, changed)


def _shortened(problem: InventoryProblem, old: Plan, new: Plan, frozen: Array) -> Plan:
    """Applies 2-opt to the new plan. All scenarios then get the first one's day 0."""
    shorten = functools.partial(plans.reversed_best, distances=problem.distances)
    return jax.tree.map(
        lambda old, new: new.at[:, 0].set(jnp.where(frozen, old[0, 0], new[0, 0])),
        old,
        lax.map(jax.vmap(shorten), new),
    )


def _perturbed(
    problem: InventoryProblem, plan: Plan, draws: Array, frozen: Array
) -> tuple[Plan, Array]:
    """Takes out a neighbourhood, and returns factors for each day's detours.

    That moves customers together, where none would gain by moving alone. With the
    first day frozen, each scenario has its own draws.
    """
    n = len(problem.distances) - 1
    draws = jnp.where(frozen, draws, draws[:1])
    most = max(int(_RUINED * n), min(n, _FEW))
    center, count = (draws[:, :2] * jnp.array([n, most + 1])).astype(jnp.int32).T
    arcs = problem.distances[1:, 1:]
    rank = jnp.pad((arcs + arcs.T).argsort(1).argsort(1), ((0, 0), (1, 0)))
    gone = rank[center[:, None, None], plan.node] < count[:, None, None]
    gone = gone.at[:, 0].set(gone[:, 0] & ~frozen)
    by_day = draws[:, 2:, None]
    otherwise = jnp.where(by_day >= 1 - _PERTURBED, _EXPENSIVE, 1)
    factors = jnp.where(by_day < _PERTURBED, _CHEAP, otherwise).astype(arcs.dtype)
    return plans.without_stops(plan, gone, problem.max_vehicles), factors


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
        first_day: Routes to keep fixed while the later days are planned: a solution's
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
    shape = "scenarios", "days", nodes
    demands = checks.shaped("demands", demands, *shape, because=matching)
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
    start = None
    if init is not None:
        expected = "a result of optimize_inventory_routing"
        checks.instance("init", init, InventoryRoutingSolution, expected)
        start = _checked_routes("init.x", init.x, fleet, nodes - 1)[None, None]
        if init.routes.shape[:2] == demands.shape[:2]:
            start = init.routes
        else:
            init = None
    fixed = first_day is not None
    first_day = first_day if fixed else np.zeros((fleet, nodes - 1), np.int32)
    first_day = _checked_routes("first_day", first_day, fleet, nodes - 1)
    planning = _Planning(problem, rounded, first_day, jnp.asarray(fixed), start)
    solver = Reinserter(choose_with_cuda(backend, "inventory"))
    search = DeliverySearch(checks.key(key), solver, patience)
    return solve(search, planning, init, max_steps, history, progress)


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


def _valid_routes(routes: Array) -> Array:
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
) -> tuple[Outcome, Array]:
    """Returns where the search starts, and whether each given plan is invalid."""
    scenarios, days, nodes = problem.demands.shape
    node = jnp.zeros((scenarios, days, nodes + problem.max_vehicles), jnp.int32)
    valid = jnp.stack([_valid_routes(first_day), start is None or _valid_routes(start)])
    if start is not None:
        node = node.at[:, : start.shape[1]].set(plans.tours_of(start.astype(jnp.int32)))
    given = plans.tours_of(first_day.astype(jnp.int32))
    node = node.at[:, 0].set(jnp.where(fixed, given, node[0, 0]))
    node = jnp.where(valid.all(), node, 0)
    if start is not None:
        # Under other demands a load may not fit: from that day on, start empty.
        unfit = (plans.follow(problem, node).excess > 0) & (problem.penalty == jnp.inf)
        dropped = (unfit.cumsum(1) > 0) & ((jnp.arange(days) > 0) | ~fixed)
        node = jnp.where(dropped[..., None], 0, node)
    return plans.follow(problem, node), ~valid

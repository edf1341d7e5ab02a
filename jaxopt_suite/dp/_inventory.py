"""One customer's cheapest deliveries over some days, in each demand scenario."""

import dataclasses
import functools
import math
import numbers
from collections.abc import Hashable
from typing import Any, Literal, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float, Int

from jaxopt_suite._core import checks, jit, keep_rule, scan, stop_gradient
from jaxopt_suite._kernels import (
    ANY_OPTION,
    NO_VISIT,
    Backend,
    Customer,
    Implementation,
    choose_with_cuda,
    solve_inventory,
)
from jaxopt_suite.dp._method import broadcast_map
from jaxopt_suite.dp._saa import checked_axis, sum_over
from jaxopt_suite.dp._whole_numbers import is_rounded

_MOST_LEVELS = 1_000_000


class InventoryResult(eqx.Module):
    """What `inventory_reinsertion` returns.

    With `return_plan=False` all but the cost are None. Where the cost is not finite
    there is no visit, and the quantities and stocks are NaN.

    Attributes:
        cost: The least cost in each scenario, or NaN where the input is invalid.
        visit: Whether the customer is visited on each day.
        quantity: What is delivered on each day.
        option: The route option that delivers it, or -1.
        stock: The stock at the end of each day.
    """

    cost: Float[Array, "*batch"]
    visit: Bool[Array, "*batch days"] | None
    quantity: Float[Array, "*batch days"] | None
    option: Int[Array, "*batch days"] | None
    stock: Float[Array, "*batch days"] | None


class Scenario(NamedTuple):
    """What one customer faces. Each array may have batch axes, which broadcast."""

    demands: Float[Array, "*batch days"]
    detours: Float[Array, "*batch days options"]
    slacks: Float[Array, "*batch days options"]


def follow_visits(
    max_level: Array, initial_level: Array, demands: Array, visit: Array
) -> tuple[Array, Array]:
    """Returns the deliveries, and the closing stock less the lost demand.

    The days are the first axis of `demands`, `visit` and the results.
    """

    def day(stock: Array, today: tuple[Array, Array]) -> tuple[Array, tuple]:
        demand, visit = today
        left = jnp.where(visit, max_level, stock) - demand
        quantity = jnp.where(visit, max_level - stock, 0)
        return jnp.where(left > 0, left, 0), (quantity, left)

    start = jnp.broadcast_to(initial_level, visit.shape[1:])
    return scan(day, start, (demands, visit))[1]


def _plan_cost(option: Array, customer: Customer, scenario: Scenario) -> Array:
    """One scenario's cost under given options, in operations that differentiate."""
    visit = option >= 0
    quantity, left = follow_visits(
        customer.max_level, customer.initial_level, scenario.demands, visit
    )
    used = option[:, None] == jnp.arange(scenario.detours.shape[1])
    over = used & (quantity[:, None] > scenario.slacks)
    excess = jnp.where(over, quantity[:, None] - scenario.slacks, 0).sum()
    days_left = jnp.arange(len(option), 0, -1).astype(quantity.dtype)
    return (
        jnp.where(used, scenario.detours, 0).sum()
        + jnp.where(over.any(), customer.penalty, 0) * excess
        + customer.stock_cost(left).sum()
        - customer.supplier_holding_cost * (days_left * quantity).sum()
    )


def _where_solved(cost: Array, tree: Any) -> Any:
    """Zeroes a failed scenario's numbers, so that none reaches a derivative."""
    return jax.tree.map(lambda x: jnp.where(jnp.isfinite(cost), x, 0), tree)


@dataclasses.dataclass(frozen=True)
class Reinserter:
    """The dynamic program with its static settings, on floats of one dtype."""

    impl: Implementation
    levels: int | None = None

    def solve(
        self, customer: Customer, scenario: Scenario, *, track: bool
    ) -> tuple[Array, Array]:
        """Returns one scenario's differentiable cost and, if `track`, its options."""
        rule = functools.partial(_run_kernel, self, track)
        return keep_rule(rule)(customer, scenario)

    def best_first_option(
        self, customer: Customer, scenarios: Scenario, axis_name: Hashable | None = None
    ) -> Array:
        """Returns the `first_option` with the least mean cost over some scenarios.

        Each of their arrays has a leading axis, or none if all scenarios share it.
        """
        customer, scenarios = stop_gradient((customer, scenarios))
        dtype, (days, options) = scenarios.demands.dtype, scenarios.detours.shape[-2:]
        if days == 0 or options == 0:
            return jnp.asarray(NO_VISIT, dtype)

        def costs(first: ArrayLike) -> Array:
            fixed = customer._replace(first_option=jnp.asarray(first, dtype))
            solve = functools.partial(self.solve, fixed, track=False)
            return jnp.atleast_1d(map_scenarios(solve, scenarios)[0])

        unvisited = costs(NO_VISIT)
        valid = ~jnp.isnan(unvisited)
        # What follows a visit does not depend on the option that made it.
        quantity = customer.max_level - customer.initial_level
        first_day = scenarios.detours[..., 0, :], scenarios.slacks[..., 0, :]
        prices = jnp.where(valid[:, None], customer.price(quantity, *first_day), 0)
        option = sum_over(prices.T, axis_name).argmin()
        gain = sum_over(jnp.where(valid, unvisited - costs(option), 0), axis_name)
        return jnp.where(gain > 0, option, NO_VISIT).astype(dtype)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _run_kernel(
    solver: Reinserter, track: bool, customer: Customer, scenario: Scenario
) -> tuple[Array, Array]:
    return solve_inventory(
        customer, *scenario, track=track, levels=solver.levels, impl=solver.impl
    )


@_run_kernel.defjvp
def _(solver: Reinserter, track: bool, primals: tuple, tangents: tuple) -> tuple:
    cost, option = solver.solve(*primals, track=True)
    _, change = jax.jvp(
        lambda *data: _plan_cost(option, *_where_solved(cost, data)), primals, tangents
    )
    option = option if track else option[:0]
    return (cost, option), (change, jax.custom_derivatives.zero_from_primal(option))


def map_scenarios(fn: Any, scenarios: Scenario, keep: int = 0) -> Any:
    """Maps over all batch axes but the last `keep`."""
    return broadcast_map(lambda *x: fn(Scenario(*x)), scenarios, (1, 2, 2), keep)


def inventory_reinsertion(
    demands: ArrayLike,
    detours: ArrayLike,
    slacks: ArrayLike,
    *,
    max_level: ArrayLike,
    initial_level: ArrayLike,
    holding_cost: ArrayLike,
    stockout_cost: ArrayLike,
    supplier_holding_cost: ArrayLike = 0.0,
    penalty: ArrayLike | None = None,
    shared_first_day: bool = False,
    axis_name: Hashable | None = None,
    method: Literal["last_delivery", "grid"] = "last_delivery",
    return_plan: bool = True,
    backend: Backend = "auto",
) -> InventoryResult:
    """Chooses when to visit a customer, and by which route, in each demand scenario.

    A visit fills the stock I up to `max_level` (the order-up-to policy), before the
    day's demand d. Unmet demand is lost. Day t = 0..T-1 with the delivery q costs::

        holding_cost * max(0, I + q - d) + stockout_cost * max(0, d - I - q)

    and a visit adds::

        min over r of (detours[t, r] + penalty * max(0, q - slacks[t, r]))
            - supplier_holding_cost * (T - t) * q

    The last term is what the supplier no longer holds, so a cost can be negative. A tie
    means no visit, looking from the last day back, and then the lowest option.

    The cost, quantities and stocks are differentiable in all numbers, with the visits
    held fixed. The cost's derivative is zero where it is not finite.

    Args:
        demands: Shape (..., T). One that is negative or not finite gives NaN for its
            scenario.
        detours: Shape (..., T, R): what each route option adds to the distance. +inf is
            no option, and a day with none has no visit. NaN or -inf gives NaN.
        slacks: Shape (..., T, R): the spare capacity of each option's vehicle. A
            negative one gives NaN, unless there is no such option.
        max_level: The stock after a visit. Like all settings, a scalar; `vmap` over
            customers still makes one call of the kernel. Without a penalty, an integer
            of 2^24 or more in float32 is refused, or gives NaN if it is traced.
        initial_level: The stock at the start. Above `max_level`, it raises, or gives
            NaN if either is an array.
        holding_cost: The price of a unit in stock at the end of a day.
        stockout_cost: The price of a unit of lost demand.
        supplier_holding_cost: The price of a unit that stays a day at the supplier.
        penalty: The price of each unit above the slack. None or +inf makes it hard.
        shared_first_day: Whether day 0's visit and option are the same in all
            scenarios, those with the least mean cost. The scenarios are the last batch
            axis, and invalid ones have no say.
        axis_name: With `shared_first_day`, a mapped axis that holds more scenarios.
        method: "last_delivery" takes O(T^2 R) steps. "grid" is the paper's recursion
            over the stock levels, in pure JAX, and gives the same plan in
            O(T R max_level). It needs a static whole `max_level`, and gives NaN for a
            demand or a start that is not whole.
        return_plan: Whether to find the plan too. The cost alone is much faster.
        backend: As for `split`.

    Returns:
        The cost of each scenario, and its plan. The arrays' batch axes broadcast.

    Examples:
        >>> from jaxopt_suite import dp
        >>> result = dp.inventory_reinsertion(
        ...     [4, 7, 3, 6], [[9, 4]] * 4, [[10, 3]] * 4, max_level=10,
        ...     initial_level=5, holding_cost=1, stockout_cost=5, penalty=2)
        >>> print(result.cost, result.quantity, result.stock)
        26.0 [ 0.  9.  0. 10.] [1. 3. 0. 4.]

    References:
        Zhao et al., "From Sequential to Parallel: Reformulating Dynamic Programming as
        GPU Kernels for Large-Scale Stochastic Combinatorial Optimization", ICLR 2026.
    """
    scenario = _checked_scenario(demands, detours, slacks)
    top = checks.scalar("max_level", max_level)
    penalty = math.inf if penalty is None else penalty
    settings = (
        top,
        checks.scalar("initial_level", initial_level),
        checks.scalar("holding_cost", holding_cost),
        checks.scalar("stockout_cost", stockout_cost),
        checks.scalar("supplier_holding_cost", supplier_holding_cost),
        checks.scalar("penalty", penalty, ends="[]"),
    )
    if isinstance(max_level, numbers.Real):
        name = "initial_level, which max_level bounds,"
        checks.in_range(name, initial_level, 0, float(max_level), "[]")
    dtype = checks.float_dtype(*scenario, *settings)
    rounded = is_rounded("max_level", max_level, penalty == math.inf, dtype)
    shared = checks.flag("shared_first_day", shared_first_day)
    if checked_axis(axis_name) is not None and not shared:
        raise ValueError(
            f"axis_name has no effect without shared_first_day, got {axis_name!r}."
        )
    checks.choice("method", method, ("last_delivery", "grid"))
    levels = None
    if method == "grid":
        levels = _grid_levels(top, backend)
        backend = "jax" if backend == "auto" else backend
    solver = Reinserter(choose_with_cuda(backend, "inventory"), levels)
    plan = checks.flag("return_plan", return_plan)
    return _reinsert(settings, scenario, solver, shared, axis_name, plan, rounded)


def _checked_scenario(demands: Any, detours: Any, slacks: Any) -> Scenario:
    demands = checks.shaped("demands", demands, ..., "days")
    because, days = f"to match demands {demands.shape}", demands.shape[-1]
    detours = checks.shaped("detours", detours, ..., days, "options", because=because)
    because = f"to match detours {detours.shape}"
    slacks = checks.shaped("slacks", slacks, ..., *detours.shape[-2:], because=because)
    checks.broadcast_batch(
        demands=demands.shape[:-1], detours=detours.shape[:-2], slacks=slacks.shape[:-2]
    )
    return Scenario(demands, detours, slacks)


def _grid_levels(max_level: Array, backend: Backend) -> int:
    if backend in ("native", "cuda"):
        raise ValueError(
            f"backend must be 'auto' or 'jax' for method='grid', got {backend!r}."
        )
    known = checks.concrete(max_level)
    if known is None or not 0 <= known < _MOST_LEVELS or known % 1:
        raise ValueError(
            f"max_level must be a static whole number below {_MOST_LEVELS} for "
            f"method='grid', got {'a traced value' if known is None else known}."
        )
    return int(known) + 1


@functools.partial(jit, static_argnums=(2, 3, 4, 5))
def _reinsert(
    settings: tuple[Array, ...],
    scenarios: Scenario,
    solver: Reinserter,
    shared: bool,
    axis_name: Hashable | None,
    return_plan: bool,
    rounded: Array,
) -> InventoryResult:
    dtype = checks.float_dtype(*scenarios, *settings)
    scenarios = Scenario(*(x.astype(dtype) for x in scenarios))
    customer = Customer(*(jnp.asarray(x, dtype) for x in (*settings, ANY_OPTION)))
    *amounts, _ = (jnp.asarray(x, dtype) for x in settings)  # all but the penalty
    amounts = jnp.stack(amounts)
    valid = ((amounts >= 0) & (amounts < jnp.inf)).all() & (customer.penalty >= 0)
    valid &= (customer.initial_level <= customer.max_level) & ~rounded
    start = jnp.where(valid, customer.initial_level, jnp.nan)
    customer = customer._replace(initial_level=start)

    def solve(customer: Customer, scenario: Scenario) -> InventoryResult:
        cost, option = solver.solve(customer, scenario, track=return_plan)
        if not return_plan:
            return InventoryResult(cost, None, None, None, None)
        data = customer.max_level, customer.initial_level, scenario.demands
        max_level, initial_level, demands = _where_solved(cost, data)
        quantity, left = follow_visits(max_level, initial_level, demands, option >= 0)
        quantity, stock = (
            jnp.where(jnp.isfinite(cost), x, jnp.nan)
            for x in (quantity, jnp.where(left > 0, left, 0))
        )
        return InventoryResult(cost, option >= 0, quantity, option, stock)

    def solve_together(scenarios: Scenario) -> InventoryResult:
        first = solver.best_first_option(customer, scenarios, axis_name)
        fixed = customer._replace(first_option=first)
        return map_scenarios(functools.partial(solve, fixed), scenarios)

    if shared:
        return map_scenarios(solve_together, scenarios, keep=1)
    return map_scenarios(functools.partial(solve, customer), scenarios)

"""The inventory kernel with its derivative, as the public DP and the search call it."""

import dataclasses
import functools
from collections.abc import Hashable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike
from jaxtyping import Array, Float

from jaxopt_suite import _kernels
from jaxopt_suite._core import keep_rule, stop_gradient
from jaxopt_suite._kernels import NO_VISIT, Customer, Engine
from jaxopt_suite.dp._axes import sum_over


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
    start = _kernels.vary_like(start, max_level, demands, visit)
    return lax.scan(day, start, (demands, visit))[1]


def _plan_cost(option: Array, customer: Customer, scenario: Scenario) -> Array:
    """One scenario's cost under given options, in operations that differentiate."""
    visit = option >= 0
    quantity, left = follow_visits(*customer[:2], scenario.demands, visit)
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


def where_solved(cost: Array, tree: Any) -> Any:
    """Zeroes a failed scenario's numbers, so that none reaches a derivative."""
    return jax.tree.map(lambda x: jnp.where(jnp.isfinite(cost), x, 0), tree)


@dataclasses.dataclass(frozen=True)
class Reinserter:
    """The dynamic program with its static settings, on floats of one dtype."""

    engine: Engine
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

        idle = costs(NO_VISIT)
        counts = ~jnp.isnan(idle)
        # What follows a visit does not depend on the option that made it.
        quantity = customer.max_level - customer.initial_level
        first_day = scenarios.detours[..., 0, :], scenarios.slacks[..., 0, :]
        prices = jnp.where(counts[:, None], customer.price(quantity, *first_day), 0)
        option = sum_over(prices.T, axis_name).argmin()
        gain = sum_over(jnp.where(counts, idle - costs(option), 0), axis_name)
        return jnp.where(gain > 0, option, NO_VISIT).astype(dtype)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _run_kernel(
    solver: Reinserter, track: bool, customer: Customer, scenario: Scenario
) -> tuple[Array, Array]:
    return _kernels.solve_inventory(
        customer, *scenario, track=track, levels=solver.levels, engine=solver.engine
    )


@_run_kernel.defjvp
def _(solver: Reinserter, track: bool, primals: tuple, tangents: tuple) -> tuple:
    cost, option = solver.solve(*primals, track=True)
    _, change = jax.jvp(
        lambda *data: _plan_cost(option, *where_solved(cost, data)), primals, tangents
    )
    option = option if track else option[:0]
    return (cost, option), (change, jax.custom_derivatives.zero_from_primal(option))


def map_scenarios(fn: Any, scenarios: Scenario, keep: int = 0) -> Any:
    """Maps over all batch axes but the last `keep`, and copies no shared array."""
    depths = [x.ndim - rank for x, rank in zip(scenarios, (1, 2, 2), strict=True)]
    if max(depths) <= keep:
        return fn(scenarios)
    outer = [depth == max(depths) for depth in depths]
    pairs = list(zip(scenarios, outer, strict=True))
    size = next((len(x) for x, has in pairs if has and len(x) != 1), 1)
    axes: Any = [0 if has and len(x) == size else None for x, has in pairs]
    arrays = [x[0] if has and len(x) != size else x for x, has in pairs]
    return jax.vmap(lambda *x: map_scenarios(fn, Scenario(*x), keep), axes)(*arrays)

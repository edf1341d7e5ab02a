"""The steps of the inventory routing search: sweeps of reinsertions, and kicks."""

import functools
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from jaxopt_suite._kernels import NO_VISIT, Customer
from jaxopt_suite.dp import _delivery_plan as plans
from jaxopt_suite.dp._delivery_plan import InventoryProblem, Plan
from jaxopt_suite.dp._reinserter import (
    Reinserter,
    Scenario,
    follow_visits,
    map_scenarios,
)

# A step is one sweep at distorted prices, then this many at the true ones.
_REPAIRS = 2
# The factors by which a kick makes a day attract customers or repel them, and the share
# of the days that get each.
_CHEAP, _DEAR, _KICKED = 0.3, 2.0, 0.2
# A kick takes out up to this share of the customers, but small problems may lose all.
_RUINED, _FEW = 0.5, 8
# A step that gains less than this share of the total counts as idle.
_LEAST_GAIN = 1e-4


class SearchState(NamedTuple):
    plan: Plan
    costs: Array
    steps: Array
    idle: Array


class Searcher(eqx.Module):
    """What stays the same from step to step."""

    problem: InventoryProblem
    key: Array
    solver: Reinserter = eqx.field(static=True)
    fixed_first_day: Array  # traced, so that planning and testing share a program

    def reinsert(self, plan: Plan, node: Array, factors: Array, frozen: Array) -> Plan:
        """Takes a customer out of all tours, and puts it back at the least cost.

        Its old visits are among the choices: with factors of 1, the total cannot rise.

        Args:
            plan: Tours for each scenario and day.
            node: The customer.
            factors: What each day's detours are multiplied by.
            frozen: Whether the first day stays as it is.
        """
        problem, fleet = self.problem, self.problem.max_vehicles
        rest = plans.without(plan, node)
        added = plans.detours(rest, node, problem.distances)
        detours, added = plans.cheapest(rest, added, fleet)
        slacks = jnp.maximum(problem.capacity - plans.loads(rest, fleet), 0)
        kept = frozen & (jnp.arange(slacks.shape[1]) == 0)[:, None]
        demands = problem.demands[:, :, node]
        scenarios = Scenario(
            demands, factors * detours, jnp.where(kept, jnp.inf, slacks)
        )

        held = jnp.where(plan.node[0, 0] == node, plan.vehicle[0, 0], NO_VISIT).max()
        customer = Customer(
            problem.max_level[node],
            problem.initial_level[node],
            problem.holding_cost[node],
            problem.stockout_cost[node],
            problem.supplier_holding_cost,
            problem.penalty,
            held.astype(demands.dtype),
        )
        best = self.solver.best_first_option(customer, scenarios)
        first = jnp.where(frozen, customer.first_option, best)
        customer = customer._replace(first_option=first)
        solve = functools.partial(self.solver.solve, customer, track=True)
        vehicle = map_scenarios(solve, scenarios)[1]
        quantity = follow_visits(*customer[:2], demands.T, vehicle.T >= 0)[0].T
        changed = plans.with_stops(rest, Plan(node, vehicle, quantity), added)
        return optax.tree.where(kept, plan, changed)

    def _sweep(self, plan: Plan, order: Array, factors: Array, frozen: Array) -> Plan:
        def reinsert(plan: Plan, node: Array) -> tuple[Plan, None]:
            return self.reinsert(plan, node, factors, frozen), None

        swept = lax.scan(reinsert, plan, order)[0]
        shorten = functools.partial(
            plans.reversed_best, distances=self.problem.distances
        )
        swept = lax.map(jax.vmap(shorten), swept)
        return jax.tree.map(
            lambda old, new: new.at[:, 0].set(jnp.where(frozen, old[0, 0], new[0, 0])),
            plan,
            swept,
        )

    def _kick(self, plan: Plan, draws: Array, frozen: Array) -> tuple[Plan, Array]:
        """Takes out a neighbourhood, and returns factors for each day's detours.

        That moves customers together, where none would gain by moving alone. With the
        first day frozen, each scenario tries its own luck.
        """
        problem, n = self.problem, len(self.problem.distances) - 1
        draws = jnp.where(frozen, draws, draws[:1])
        most = max(int(_RUINED * n), min(n, _FEW))
        center, count = (draws[:, :2] * jnp.array([n, most + 1])).astype(jnp.int32).T
        arcs = problem.distances[1:, 1:]
        rank = jnp.pad((arcs + arcs.T).argsort(1).argsort(1), ((0, 0), (1, 0)))
        gone = rank[center[:, None, None], plan.node] < count[:, None, None]
        gone = gone.at[:, 0].set(gone[:, 0] & ~frozen)
        by_day = draws[:, 2:, None]
        dear = jnp.where(by_day >= 1 - _KICKED, _DEAR, 1)
        factors = jnp.where(by_day < _KICKED, _CHEAP, dear).astype(arcs.dtype)
        return plans.without_stops(plan, gone, problem.max_vehicles), factors

    def step(self, state: SearchState) -> SearchState:
        scenarios, days, nodes = self.problem.demands.shape
        # All randomness comes from one draw, as each further one is slow to compile.
        sweeps = 1 + _REPAIRS
        count = sweeps * (nodes - 1)
        key = jax.random.fold_in(self.key, state.steps)
        draws = jax.random.uniform(key, (count + scenarios * (days + 2),), jnp.float32)
        orders = 1 + draws[:count].reshape(sweeps, -1).argsort(1).astype(jnp.int32)
        frozen = self.fixed_first_day | (state.steps % 2 == 1)
        ruined, kick = self._kick(
            state.plan, draws[count:].reshape(scenarios, -1), frozen
        )

        def sweep(index: Array, plan: Plan) -> Plan:
            factors = jnp.where(index == 0, kick, 1)
            return self._sweep(plan, orders[index], factors, frozen)

        tried = lax.fori_loop(0, sweeps, sweep, ruined)
        found = plans.follow(self.problem, tried.node)
        # Under the same first day the scenarios are independent.
        same = (tried.node[0, 0] == state.plan.node[0, 0]).all()
        before = state.costs.mean()
        better = jnp.where(same, found.cost < state.costs, found.cost.mean() < before)
        plan = optax.tree.where(better[:, None, None], found.plan, state.plan)
        costs = jnp.where(better, found.cost, state.costs)
        gained = before - costs.mean() > _LEAST_GAIN * abs(before)
        idle = jnp.where(gained, 0, state.idle + 1)
        return SearchState(plan, costs, state.steps + 1, idle)

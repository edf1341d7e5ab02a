"""Plans of inventory routing: their layout, their cost, and edits to their routes.

A day's routes are one *tour* of fixed length: each vehicle's customers after a 0 for
the supplier, then more zeros. Beside it lie the vehicle that drives on from each
position, and the amount that is delivered there.
"""

from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxopt_suite.dp._inventory import follow_visits


class InventoryProblem(eqx.Module):
    """The data of `optimize_inventory_routing`. Node 0 is the supplier."""

    demands: Float[Array, "scenarios days n+1"]
    distances: Float[Array, "n+1 n+1"]
    capacity: Float[Array, ""]
    penalty: Float[Array, ""]
    max_level: Float[Array, " n+1"]
    initial_level: Float[Array, " n+1"]
    holding_cost: Float[Array, " n+1"]
    stockout_cost: Float[Array, " n+1"]
    supplier_holding_cost: Float[Array, ""]
    supplier_level: Float[Array, ""]
    production: Float[Array, ""]
    max_vehicles: int = eqx.field(static=True)


class Plan(NamedTuple):
    """Tours for each scenario and day; the last axis has n + vehicles + 1 positions."""

    node: Int[Array, "*batch positions"]
    vehicle: Int[Array, "*batch positions"]
    amount: Float[Array, "*batch positions"]


class Outcome(NamedTuple):
    """What comes of following some tours."""

    cost: Float[Array, " scenarios"]
    excess: Float[Array, "scenarios days"]  # load above the capacity
    quantity: Float[Array, "scenarios days n+1"]
    stock: Float[Array, "scenarios days n+1"]
    plan: Plan


def _scatter(index: Array, values: Array, size: int) -> Array:
    """Puts values at indices along the last axis, and drops those out of range."""
    out = jnp.zeros_like(values, shape=(*values.shape[:-1], size))
    return jnp.put_along_axis(out, index, values, -1, inplace=False, mode="drop")


def _vehicles(node: Array, fleet: int) -> Array:
    return jnp.minimum((node == 0).cumsum(-1, dtype=jnp.int32), fleet) - 1


def tours_of(routes: Int[Array, "*batch vehicles n"]) -> Int[Array, "*batch positions"]:
    """Joins routes that are padded with zeros, and have no customer twice."""
    *batch, fleet, n = routes.shape
    stops = routes.reshape(*batch, fleet * n)
    vehicle = jnp.arange(fleet * n, dtype=jnp.int32) // n
    position = (stops > 0).cumsum(-1, dtype=jnp.int32) + vehicle
    return _scatter(jnp.where(stops > 0, position, n + fleet + 1), stops, n + fleet + 1)


def routes_of(node: Array, fleet: int) -> Int[Array, "*batch vehicles n"]:
    """The inverse of `tours_of`."""
    positions = jnp.arange(node.shape[-1], dtype=jnp.int32)
    n = len(positions) - fleet - 1
    start = jax.lax.cummax(jnp.where(node == 0, positions, 0), node.ndim - 1)
    index = _vehicles(node, fleet) * n + positions - start - 1
    routes = _scatter(jnp.where(node > 0, index, fleet * n), node, fleet * n)
    return routes.reshape(*node.shape[:-1], fleet, n)


def _by_vehicle(vehicle: Array, fleet: int) -> Bool[Array, "*batch vehicles positions"]:
    return vehicle[..., None, :] == jnp.arange(fleet, dtype=jnp.int32)[:, None]


def loads(plan: Plan, fleet: int) -> Float[Array, "*batch vehicles"]:
    """Returns what each vehicle carries."""
    own = _by_vehicle(plan.vehicle, fleet)
    return jnp.where(own, plan.amount[..., None, :], 0).sum(-1)


def follow(problem: InventoryProblem, node: Array) -> Outcome:
    """Computes stocks, loads and costs from the tours alone. Differentiable."""
    days, nodes = problem.demands.shape[1:]
    visit = _scatter(node, node > 0, nodes)
    quantity, left = (
        x.swapaxes(0, 1)
        for x in follow_visits(
            problem.max_level,
            problem.initial_level,
            problem.demands.swapaxes(0, 1),
            visit.swapaxes(0, 1),
        )
    )
    stock, lost = jnp.where(left > 0, left, 0), jnp.where(left > 0, 0, -left)
    plan = Plan(
        node,
        _vehicles(node, problem.max_vehicles),
        jnp.take_along_axis(quantity, node, -1, mode="clip"),
    )
    load = loads(plan, problem.max_vehicles)
    # A load that fitted when summed in another order is not refused. Whole numbers
    # have the same sum in any order, while floats can count them.
    eps = jnp.finfo(load.dtype).eps
    whole = (plan.amount % 1 == 0).all(-1, keepdims=True) & (load <= 2 / eps)
    margin = jnp.where(whole | (problem.penalty < jnp.inf), 0, 8 * eps)
    over = load * (1 - margin) > problem.capacity
    excess = jnp.where(over, load - problem.capacity, 0).sum(-1)
    days_left = jnp.arange(days, 0, -1).astype(load.dtype)
    supplier = problem.supplier_level + days_left * (problem.production - load.sum(-1))
    daily = (
        problem.distances[node[..., :-1], node[..., 1:]].sum(-1)
        + jnp.where(excess > 0, problem.penalty, 0) * excess
        + (problem.holding_cost * stock + problem.stockout_cost * lost).sum(-1)
        + problem.supplier_holding_cost * supplier
    )
    return Outcome(daily.sum(-1), excess, quantity, stock, plan)


def without(plan: Plan, customer: Array) -> Plan:
    """Takes a customer out of the tours that have it."""
    positions = jnp.arange(plan.node.shape[-1], dtype=jnp.int32)
    found = jnp.where(plan.node == customer, positions, len(positions))
    moves = positions >= found.min(-1, keepdims=True)

    def close_up(x: Array) -> Array:
        return jnp.where(moves, jnp.concatenate([x[..., 1:], x[..., -1:]], -1), x)

    return jax.tree.map(close_up, plan)


def without_stops(plan: Plan, gone: Array, fleet: int) -> Plan:
    """Takes out the customers at the positions where `gone` is true."""
    size, gone = plan.node.shape[-1], gone & (plan.node > 0)
    position = jnp.where(gone, size, (~gone).cumsum(-1, dtype=jnp.int32) - 1)
    node, amount = (_scatter(position, x, size) for x in (plan.node, plan.amount))
    return Plan(node, _vehicles(node, fleet), amount)


def detours(
    plan: Plan, customer: Array, distances: Array
) -> Float[Array, "*batch positions"]:
    """Returns what a stop at a customer after each position adds to the distance."""
    added = distances[:, customer, None] + distances[customer] - distances
    return added[plan.node, jnp.roll(plan.node, -1, -1)]


def cheapest(
    plan: Plan, added: Array, fleet: int
) -> tuple[Float[Array, "*batch vehicles"], Array]:
    """Returns each vehicle's least detour, and the detours with +inf in the padding."""
    # The last vehicle's padding begins at the 0 that ends its route.
    positions = jnp.arange(plan.node.shape[-1], dtype=jnp.int32)
    used = positions < fleet + (plan.node > 0).sum(-1, keepdims=True)
    added = jnp.where(used, added, jnp.inf)
    own = _by_vehicle(plan.vehicle, fleet)
    return jnp.where(own, added[..., None, :], jnp.inf).min(-1), added


def first_least(values: Array) -> Array:
    """An argmin over the last axis, in a form that XLA's CPU backend vectorizes."""
    positions = jnp.arange(values.shape[-1], dtype=jnp.int32)
    least = values == values.min(-1, keepdims=True)
    return jnp.where(least, positions, len(positions) - 1).min(-1)


def with_stops(plan: Plan, stop: Plan, added: Array) -> Plan:
    """Adds a stop to each tour, at its vehicle's cheapest place, or none for -1."""
    positions = jnp.arange(plan.node.shape[-1], dtype=jnp.int32)
    own = plan.vehicle == stop.vehicle[..., None]
    place = 1 + first_least(jnp.where(own, added, jnp.inf))
    place = jnp.where(stop.vehicle < 0, len(positions), place)[..., None]

    def open_up(x: Array, new: Array) -> Array:
        later = jnp.where(positions == place, new[..., None], jnp.roll(x, 1, -1))
        return jnp.where(positions < place, x, later)

    return jax.tree.map(open_up, plan, stop)


def reversed_best(plan: Plan, distances: Array) -> Plan:
    """Makes the best 2-opt move within a route of one tour, if it is a gain."""
    node, vehicle = plan.node, plan.vehicle
    positions = jnp.arange(len(node), dtype=jnp.int32)
    after = jnp.roll(node, -1)
    onward = distances[node, after]
    # Reversing i+1..j reverses the legs between them, which may change their length.
    turned = distances[after, node] - onward
    through = turned.cumsum()
    change = (
        distances[node[:, None], node]
        + distances[after[:, None], after]
        - (onward + through)[:, None]
        - (onward - (through - turned))
    )
    allowed = (vehicle[:, None] == vehicle) & (positions[:, None] + 1 < positions)
    change = jnp.where(allowed & (node > 0), change, 0)
    i = first_least(change.min(1))
    j = first_least(change[i])
    inside = (positions > i) & (positions <= j) & (change[i, j] < 0)
    source = jnp.where(inside, i + 1 + j - positions, positions)
    return Plan(node[source], vehicle, plan.amount[source])

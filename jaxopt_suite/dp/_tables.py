"""Shortest paths through stages that are given by each action's cost and next state.

The recursion runs from the end, on the cost to go:

    V[t][s] = min over a of (cost[t][s, a] + V[t + 1][next_state[t][s, a]]).

That gathers, where the forward one would scatter. The actions are then chosen along the
best path alone, which also gives the derivative.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxopt_suite._core import checkpoint, keep_rule, scan


def cheapest(totals: Array) -> tuple[Array, Array]:
    """Returns the least total, or NaN if one is NaN or -inf, and its index."""
    index, valid = jnp.argmin(totals).astype(jnp.int32), (totals > -jnp.inf).all()
    solved = valid & (totals[index] < jnp.inf)
    return jnp.where(solved, totals[index], jnp.where(valid, jnp.inf, jnp.nan)), index


def _to_go(cost: Array, target: Array, values: Array) -> Array:
    """Returns each action's cost to go, or -inf, which wins a minimum, if invalid."""
    inside = jnp.clip(target, 0, len(values) - 1)
    valid = (cost > -jnp.inf) & ((inside == target) | (cost == jnp.inf))
    following = values.at[inside].get(
        mode="promise_in_bounds", wrap_negative_indices=False
    )
    return jnp.where(valid, cost + following, -jnp.inf)


@jax.custom_jvp
def _along(value: Array, path_cost: Array) -> Array:
    """Returns the value, with its path's derivative. Only that needs the path."""
    return value


@_along.defjvp
def _(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> Any:
    change = jnp.where(jnp.isfinite(primals[0]), tangents[1], 0)
    return keep_rule(_along)(*primals), change


def through_tables(
    initial: Array,
    terminal: Array,
    arcs_fn: Callable[[Any], tuple[Array, Array]],
    inputs: Any,
) -> tuple[Array, Array, Array]:
    """Returns the least cost, the states and the actions.

    `arcs_fn` gives a stage's costs and next states from an entry of `inputs`.
    """

    def table(entry: Any) -> list[Array]:
        cost, target = arcs_fn(entry)
        target = target.astype(jnp.promote_types(target.dtype, jnp.int32))
        return jnp.broadcast_arrays(cost, target, initial[:, None])[:2]

    def backward(values: Array, entry: Any) -> tuple[Array, Array]:
        cost, target = lax.stop_gradient(table(entry))
        least = _to_go(cost, target, values).min(1)
        # The mark of bad input stays, also in a state that no action leads to.
        return jnp.where(values > -jnp.inf, least, -jnp.inf), values

    @checkpoint
    def forward(state: Array, step: Any) -> tuple[Array, tuple[Array, ...]]:
        entry, values = step
        cost, target = (x[state] for x in table(entry))
        action = jnp.argmin(_to_go(cost, target, values)).astype(jnp.int32)
        return target[action].astype(jnp.int32), (state, action, cost[action])

    first, values = scan(backward, lax.stop_gradient(terminal), inputs, reverse=True)
    value, start = cheapest(lax.stop_gradient(initial) + first)
    last, (states, actions, costs) = scan(forward, start, (inputs, values))
    solved = jnp.isfinite(value)
    return (
        keep_rule(_along)(value, initial[start] + costs.sum() + terminal[last]),
        jnp.where(solved, jnp.append(states, last), -1),
        jnp.where(solved, actions, -1),
    )

"""The stages of a layered DP: their two forms, and the recursion through them."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxopt_suite._core import checkpoint
from jaxopt_suite._kernels import Engine, vary_like
from jaxopt_suite.dp._minplus import vector_product


class TransitionTable(NamedTuple):
    """Transitions by action, for `layered_dp`: cheaper than matrices if they are few.

    The two arrays broadcast to (..., stages, states, actions), or to (states, actions)
    where a function returns the table of one stage.

    Attributes:
        next_state: The state that each action leads to. It may be out of range only
            where the action is masked or costs +inf.
        cost: The action's cost.

    Examples:
        >>> import jax.numpy as jnp
        >>> from jaxopt_suite import dp
        >>> stay_or_switch = jnp.array([[0, 1], [1, 0]])
        >>> cost = jnp.array([[[3.0, 1.0], [0.0, 1.0]]] * 2)  # two stages
        >>> table = dp.TransitionTable(stay_or_switch, cost)
        >>> dp.layered_dp([0.0, jnp.inf], table, return_path=True).actions
        Array([1, 0], dtype=int32)
    """

    next_state: ArrayLike
    cost: ArrayLike


class Stage(NamedTuple):
    """Checked arcs, of one stage or many. Without `next_state`, `cost` is a matrix."""

    cost: Array
    next_state: Array | None
    mask: Array | None


def _relax(
    value: Array, stage: Stage, track: bool, engine: Engine
) -> tuple[Array, Array]:
    """Returns the next layer's values, and the arc that gave each of them."""
    cost = stage.cost.astype(value.dtype)
    if stage.mask is not None:
        cost = jnp.where(stage.mask, cost, jnp.inf)
    if stage.next_state is None:
        return vector_product(value, cost, track=track, engine=engine)

    states = len(value)
    total = value[:, None] + cost
    total, cost, target = map(
        jnp.ravel, jnp.broadcast_arrays(total, cost, stage.next_state)
    )
    stray = (target < 0) | (target >= states)
    target = jnp.where(stray, 0, target)
    # -inf stands for NaN, so that it wins every minimum.
    sound = (total > -jnp.inf) & ~(stray & (cost != jnp.inf))
    ranked = lax.stop_gradient(jnp.where(sound, total, -jnp.inf))
    best = jnp.full_like(value, jnp.inf).at[target].min(ranked)
    arcs = jnp.arange(len(total), dtype=jnp.int32)
    winners = jnp.where(ranked == best[target], arcs, len(arcs) - 1)
    arc = jnp.full(states, len(arcs) - 1, jnp.int32).at[target].min(winners)
    not_finite = jnp.where(best < 0, jnp.nan, best)
    return jnp.where(jnp.isfinite(best), total[arc], not_finite), arc


def shortest_path(
    initial: Array,
    terminal: Array,
    stage_fn: Callable[[Any], Stage],
    inputs: Any,
    *,
    num_actions: int | None,
    track: bool,
    engine: Engine,
) -> tuple[Array, Array | None, Array | None]:
    """Solves one scenario, whose stages are `stage_fn` of each entry of `inputs`.

    Returns:
        The value and, if `track`, the states and (for tables) the actions.
    """

    @checkpoint
    def forward(value: Array, entry: Any) -> tuple[Array, Array | None]:
        value, arc = _relax(value, stage_fn(entry), track, engine)
        return value, arc if track else None

    value, arcs = initial, jnp.zeros((0, len(initial)), jnp.int32)
    if len(jax.tree.leaves(inputs)[0]) > 0:
        first = stage_fn(jax.tree.map(lambda x: x[0], inputs))
        value, arcs = lax.scan(forward, vary_like(initial, first), inputs)
    total = value + terminal
    last = jnp.argmin(total).astype(jnp.int32)
    sound = (total > -jnp.inf).all()
    solved = sound & (total[last] < jnp.inf)
    value = jnp.where(solved, total[last], jnp.where(sound, jnp.inf, jnp.nan))
    if not track:
        return value, None, None

    def backward(state: Array, arcs: Array) -> tuple[Array, tuple[Array, Array]]:
        before, action = jnp.divmod(jnp.maximum(arcs[state], 0), num_actions or 1)
        return before, (before, action)

    _, (states, actions) = lax.scan(backward, last, arcs, reverse=True)
    path = jnp.where(solved, jnp.append(states, last), -1)
    return value, path, None if num_actions is None else jnp.where(solved, actions, -1)

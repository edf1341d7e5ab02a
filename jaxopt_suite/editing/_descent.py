"""Moves each row of a matrix downhill inside its ball, until a test of it holds."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from jaxopt_suite._numerics import safe_norm
from jaxopt_suite.editing._alignment import unit

_NORMALIZE = optax.stateless(lambda updates, _: unit(jnp.asarray(updates)))
# Steps of one length along the gradient reach a target by a shorter way than Adam's.
_STEEPEST = optax.chain(_NORMALIZE, optax.trace(0.6), _NORMALIZE, optax.scale(-1))


class _Rows(NamedTuple):
    step: Array
    point: Array
    state: Any
    streak: Array  # the steps in a row at which the point has held


def descend_until(
    judge_fn: Callable[[Array, Array], tuple[Array, Array]],
    optimizer: optax.GradientTransformation | Array,
    start: Array,
    *,
    scale: Array,
    radius: Array,
    cycle: int,
    max_steps: Array,
) -> Array:
    """Returns for each row the first point that held, or else its last one.

    Args:
        judge_fn: Takes the rows and the step. Returns gradients, and which rows hold.
        optimizer: For one row, or the length of a step in units of `scale`.
        start: Shape (rows, size).
        scale: Each row's unit of length.
        radius: Each row's greatest length.
        cycle: A point must hold at this many steps in a row, and rests meanwhile.
        max_steps: The limit.
    """
    if isinstance(optimizer, optax.GradientTransformation):
        rule, rate = optimizer, jnp.ones_like(scale)
    else:
        rule, rate = _STEEPEST, optimizer * scale

    def advance(rows: _Rows) -> _Rows:
        grads, holds = judge_fn(rows.point, rows.step)
        updates, state = jax.vmap(rule.update)(grads, rows.state, rows.point)
        point = rows.point + rate[:, None] * jnp.asarray(updates)
        point *= jnp.minimum(1, radius / safe_norm(point, 1))[:, None]
        point = jnp.where(holds[:, None], rows.point, point)
        return _Rows(rows.step + 1, point, state, jnp.where(holds, rows.streak + 1, 0))

    def running(rows: _Rows) -> Array:
        return (rows.streak < cycle).any() & (rows.step < max_steps)

    state, streak = jax.vmap(rule.init)(start), jnp.zeros(len(start), jnp.int32)
    first = _Rows(jnp.int32(0), start, state, streak)
    return lax.while_loop(running, advance, first).point

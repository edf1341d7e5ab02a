"""Descends until a test holds, and then seeks a shorter point where it still does."""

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
# After a success, the ball's radius as a share of its length, and the steps' size.
_SHRINK, _SLOW = 0.95, 0.6


class Descent(NamedTuple):
    """The settings. A number as the optimizer is a step in units of `scale`."""

    optimizer: optax.GradientTransformation | Array
    max_steps: Array
    shorten_steps: Array


class _Rows(NamedTuple):
    step: Array
    point: Array
    state: Any
    radius: Array
    streak: Array  # the steps in a row at which the point has held
    best: Array
    age: Array  # the steps since the first success, or -1


def shortest(
    judge_fn: Callable[[Array, Array], tuple[Array, Array]],
    start: Array,
    scale: Array,
    radius: Array,
    cycle: int,
    descent: Descent,
) -> Array:
    """Returns for each row the shortest point that held, or else its last one.

    Args:
        judge_fn: Takes the rows and the step. Returns gradients, and which rows hold.
        start: Shape (rows, size).
        scale: Each row's unit of length.
        radius: Each row's greatest length.
        cycle: A point must hold at this many steps in a row, and rests meanwhile.
        descent: The settings.
    """
    optimizer, rate = descent.optimizer, jnp.ones_like(scale)
    if not isinstance(optimizer, optax.GradientTransformation):
        optimizer, rate = _STEEPEST, optimizer * scale

    def advance(rows: _Rows) -> _Rows:
        grads, holds = judge_fn(rows.point, rows.step)
        streak = jnp.where(holds, rows.streak + 1, 0)
        success = streak == cycle
        age = rows.age + (success | (rows.age >= 0))
        # A row that is done keeps its result, however long the others take.
        better = success & (age <= descent.shorten_steps)
        radius = jnp.where(success, _SHRINK * safe_norm(rows.point, 1), rows.radius)

        updates, state = jax.vmap(optimizer.update)(grads, rows.state, rows.point)
        size = jnp.where(age >= 0, _SLOW, 1) * rate
        point = rows.point + size[:, None] * jnp.asarray(updates)
        length = safe_norm(point, 1)
        point *= jnp.where(length > radius, radius / length, 1)[:, None]
        point = jnp.where((holds & ~success)[:, None], rows.point, point)
        best = jnp.where(better[:, None], rows.point, rows.best)
        return _Rows(rows.step + 1, point, state, radius, streak % cycle, best, age)

    def running(rows: _Rows) -> Array:
        unfinished = (rows.age < descent.shorten_steps).any()
        return unfinished & (rows.step < descent.max_steps)

    zeros, state = jnp.zeros(len(start), jnp.int32), jax.vmap(optimizer.init)(start)
    first = _Rows(jnp.int32(0), start, state, radius, zeros, start, zeros - 1)
    last = lax.while_loop(running, advance, first)
    return jnp.where(last.age[:, None] >= 0, last.best, last.point)

"""Mehrotra's predictor-corrector method, regularized, with elastic rows.

Each finite side of a row is `+-C x + slack - excess = limit`, with a multiplier z that
pairs with the slack. On a soft row `room = penalty - z` pairs with the excess; a hard
one has no excess. All are eliminated row by row, so the system keeps its pattern.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxopt_suite._core import RUNNING, Status, first_status, repeat, while_loop
from jaxopt_suite._numerics import largest
from jaxopt_suite.qp._arrays import finite_or_zero
from jaxopt_suite.qp._kkt import polish
from jaxopt_suite.qp._log import Log, Recorder
from jaxopt_suite.qp._optimality import Point, better, measure, verdict
from jaxopt_suite.qp._precision import precision_of
from jaxopt_suite.qp._problem import Problem

_STEPS = 150
_PATIENCE = 25
_SOLVES = 3  # for each direction: one, and two refinements


class _Sides(NamedTuple):
    """Arrays of shape (2, rows): the upper sides, then the lower ones."""

    limit: Array
    used: Array
    paired: Array  # all that are used but hard equalities, whose multiplier is free
    soft: Array


class Iterate(NamedTuple):
    """The variables of the method. The middle four have shape (2, rows)."""

    x: Array
    slack: Array
    z: Array
    excess: Array
    room: Array
    give: Array  # the regularization of the hard rows

    @property
    def y(self) -> Array:
        """The rows' multipliers."""
        return self.z[0] - self.z[1]


class _State(NamedTuple):
    now: Iterate
    best: Point
    status: Array
    log: Log
    records: Array  # the lowest of each residual
    waited: Array  # the steps since the last record


def _both(rows: Array) -> Array:
    return jnp.stack([rows, -rows])


def _sides(problem: Problem) -> _Sides:
    limit = jnp.stack([problem.upper, -problem.lower])
    soft = jnp.isfinite(problem.penalty)
    equality = (problem.lower == problem.upper) & ~soft
    paired = jnp.isfinite(limit) & ~equality
    used = paired | jnp.stack([equality, jnp.zeros_like(equality)])
    return _Sides(finite_or_zero(limit), used, paired, paired & soft)


def _start(problem: Problem, sides: _Sides) -> Iterate:
    """A least-squares x, and pairs that all have the same product."""
    form = problem.form
    weights = sides.used.any(0).astype(problem.q.dtype)
    nearest = jnp.clip(0, problem.lower, problem.upper)
    factor = form.factor(jnp.asarray(1e-3, weights.dtype), weights)
    x = form.solve(factor, form.columns(nearest) - problem.q, 1e-6)
    slack = sides.limit - _both(form.rows(x))
    least = 1 + largest(jnp.where(sides.used, jnp.minimum(slack, 0), 0).ravel())
    penalty = jnp.where(sides.soft, problem.penalty, 0)
    product = least * jnp.sqrt(1 + largest(penalty.ravel()))
    z = jnp.minimum(product / jnp.maximum(slack, least), problem.penalty / 2)
    room = jnp.where(sides.soft, penalty - z, 1)
    return Iterate(
        x,
        jnp.where(sides.paired, product / z, 0),
        jnp.where(sides.paired, z, 0),
        jnp.where(sides.soft, product / room, 0),
        room,
        jnp.asarray(precision_of(x).give, x.dtype),
    )


def _step(
    problem: Problem, sides: _Sides, now: Iterate, target: Array | None = None
) -> tuple[Iterate, Array]:
    """Returns the next iterate and the step's length. Products stop at `target`."""
    form, precision = problem.form, precision_of(now.x)
    x, slack, z, excess, room, give = now
    divisor = jnp.where(sides.paired, z, 1)
    pairs = jnp.maximum(sides.paired.sum() + sides.soft.sum(), 1).astype(x.dtype)
    products = jnp.stack([slack * z, excess * room])
    mean = products.sum() / pairs
    exists = jnp.stack([sides.paired, sides.soft])

    compliance = slack / divisor + excess / room + give
    weights = jnp.where(sides.used, 1 / compliance, 0)
    factor = form.factor(precision.shift / (1 + largest(x)), weights.sum(0))
    primal = _both(form.rows(x)) + slack - excess - sides.limit
    dual = form.hessian(x) + problem.q + form.columns(now.y)
    to_mend = largest(jnp.where(sides.used, primal, 0).ravel())
    stiffer = jnp.maximum(give / 10, 100 * jnp.finfo(x.dtype).eps)

    def refine(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        dx, dz = carry
        left = dual + form.hessian(dx) + form.columns(dz[0] - dz[1])
        change = form.solve(factor, -left, 1e-6)
        return dx + change, dz + weights * _both(form.rows(change))

    def direction(carry: tuple[Array, Iterate, Array]) -> tuple[Array, Iterate, Array]:
        """Steps towards the wanted products, and says which to want after that."""
        change = jnp.where(exists, carry[0] - products, 0)
        dz = weights * (primal + change[0] / divisor - change[1] / room)
        dx, dz = repeat(_SOLVES, refine, (jnp.zeros_like(x), dz))
        d_slack = (change[0] - slack * dz) / divisor
        d_excess = (change[1] + excess * dz) / room
        d_room = jnp.where(sides.soft, -dz, 0)
        shrinking = jnp.stack(
            [
                jnp.where(exists, -jnp.stack([d_slack / slack, d_excess / excess]), 0),
                jnp.where(exists, -jnp.stack([dz / divisor, d_room / room]), 0),
            ]
        )
        lengths = 0.99 / shrinking.reshape(2, -1).max(1, initial=0.99)
        if target is not None:
            lengths = jnp.full(2, lengths.min())
        a, b = lengths
        moved = Iterate(
            x + a * dx,
            slack + a * d_slack,
            z + b * dz,
            excess + a * d_excess,
            room + b * d_room,
            # Stiffen the rows if they gave way by as much as the step should mend.
            jnp.where(give * largest(dz.ravel()) > to_mend / 2, stiffer, give),
        )
        reached = (moved.slack * moved.z + moved.excess * moved.room).sum() / pairs
        center = mean * jnp.fmin(reached / mean, 1) ** 3
        wanted = center - jnp.stack([d_slack * dz, d_excess * d_room])
        if target is not None:
            wanted = jnp.where(center > target, wanted, target)
        return wanted, moved, lengths.min()

    _, moved, length = repeat(2, direction, (jnp.zeros_like(products), now, mean))
    return moved, length


def run(
    problem: Problem, start: Point, log: Log, recorder: Recorder
) -> tuple[Point, Array, Log]:
    """Returns the best point, the status and the log. `start` only has to be beaten."""
    sides = _sides(problem)

    def advance(state: _State) -> _State:
        now, best, _, log, records, waited = state
        moved, _ = _step(problem, sides, now)
        point = measure(problem, moved.x, moved.y)
        moved = moved._replace(
            give=jnp.where(point.errors[0] > 1, moved.give, now.give)
        )
        status = verdict(problem, point, moved.x - now.x, moved.y - now.y)
        # Progress is a new low in a residual that still fails.
        lower = (point.errors > 1) & (point.residuals < 0.9 * records)
        waited = jnp.where(lower.any(), 0, waited + 1)
        stalled = (waited >= _PATIENCE) | (log.steps + 1 - first_step >= _STEPS)
        status = first_status((status != RUNNING, status), (stalled, Status.STALLED))
        best = better(point, best)
        records = jnp.where(lower, point.residuals, records)
        log = recorder.record(log, problem, best)
        return _State(moved, best, status, log, records, waited)

    first_step = log.steps
    status = first_status((start.error <= 1, Status.SOLVED))
    records = jnp.full_like(start.residuals, jnp.inf)
    _, best, status, log, _, _ = while_loop(
        lambda state: (state.status == RUNNING) & recorder.has_steps(state.log),
        advance,
        _State(_start(problem, sides), start, status, log, records, jnp.int32(0)),
    )
    ended = (status == Status.SOLVED) | (status == Status.STALLED)
    best = polish(problem, best, best, ended & (log.steps > first_step))
    return best, jnp.where(best.error <= 1, Status.SOLVED, status), log


def central_point(problem: Problem, target: Array) -> tuple[Iterate, Array, Array]:
    """Returns the point of the central path where all products equal `target`.

    With it come, for each side, the derivatives of z in the row and in the penalty.
    """
    sides = _sides(problem)
    close = jnp.finfo(target.dtype).eps ** 0.5

    def advance(carry: tuple[Iterate, Array]) -> tuple[Iterate, Array]:
        now, length = _step(problem, sides, carry[0], target)
        now = now._replace(give=carry[0].give)
        off = jnp.where(sides.paired, now.slack * now.z / target - 1, 0)
        off = abs(off) + abs(
            jnp.where(sides.soft, now.excess * now.room / target - 1, 0)
        )
        return now, (length < 1) | (largest(off.ravel()) > close)

    first = _start(problem, sides), jnp.bool_(True)
    now, _ = while_loop(lambda carry: carry[1], advance, first, max_steps=_STEPS)
    softness = now.excess / now.room
    stiffness = jnp.where(sides.paired, 1 / (now.slack / now.z + softness), 0)
    equality = sides.used & ~sides.paired
    return now, jnp.where(equality, jnp.inf, stiffness), stiffness * softness

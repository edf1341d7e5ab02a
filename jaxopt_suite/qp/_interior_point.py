"""Mehrotra's predictor-corrector method, regularized, with elastic rows.

Each finite side of a row is `+-C x + slack - excess = limit`, with a multiplier z that
pairs with the slack. On a soft row `room = penalty - z` pairs with the excess; a hard
one has no excess. All are eliminated row by row, so the system keeps its pattern.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
import optax
from jax import Array

from jaxopt_suite._core import RUNNING, Status, first_status, repeat, while_loop
from jaxopt_suite._numerics import largest
from jaxopt_suite.qp._arrays import finite_or_zero
from jaxopt_suite.qp._conclusion import (
    FIRST_RADIUS,
    RADIUS_GROWTH,
    Leads,
    conclude,
    find_leads,
    no_leads,
)
from jaxopt_suite.qp._log import Log, Recorder
from jaxopt_suite.qp._optimality import ACTIVE, SATURATED, Point, better, measure
from jaxopt_suite.qp._polish import FEW_ROUNDS, Guess, many_rounds
from jaxopt_suite.qp._precision import precision_of
from jaxopt_suite.qp._problem import Problem

_STEPS = 150
_PATIENCE = 25
_LARGE_START = 1e6  # the least slack of a second try
_SOLVES = 2  # for each direction: one, and a refinement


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
    dual_regularization: Array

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
    guess: Guess  # from the best step, or the last that is near the solution
    least_merit: Array
    tried: Array  # whether the guessed states have been polished
    rounds: Array  # of the polish that is due, or 0
    leads: Leads
    radius: Array
    stalled: Array


class _Direction(NamedTuple):
    wanted: Array  # the products that the next direction aims at
    moved: Iterate
    length: Array
    dz: Array
    previous_dz: Array


def _both(rows: Array) -> Array:
    return jnp.stack([rows, -rows])


def _sides(problem: Problem) -> _Sides:
    limit = jnp.stack([problem.upper, -problem.lower])
    soft = jnp.isfinite(problem.penalty)
    equality = (problem.lower == problem.upper) & ~soft
    paired = jnp.isfinite(limit) & ~equality
    used = paired | jnp.stack([equality, jnp.zeros_like(equality)])
    return _Sides(finite_or_zero(limit), used, paired, paired & soft)


def _start(problem: Problem, sides: _Sides, least: Any = 1.0) -> Iterate:
    """A least-squares x, and pairs that all have the same product."""
    form = problem.form
    weights = sides.used.any(0).astype(problem.q.dtype)
    nearest = jnp.clip(0, problem.lower, problem.upper)
    factor = form.factor(jnp.asarray(1e-3, weights.dtype), weights)
    x = form.solve(factor, form.columns(nearest) - problem.q, 1e-6)
    slack = sides.limit - _both(form.rows(x))
    broken = largest(jnp.where(sides.used, jnp.minimum(slack, 0), 0).ravel())
    least = jnp.maximum(least, 1 + broken)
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
        jnp.asarray(precision_of(x).regularization / 10, x.dtype),
    )


def _guess_states(problem: Problem, sides: _Sides, now: Iterate, dz: Array) -> Array:
    """Tapia's indicator: the predictor takes the vanishing one of a pair to about 0."""
    active = (sides.paired & (dz > -now.z / 2)) | (problem.lower == problem.upper)
    states = jnp.where(sides.soft & (dz > now.room / 2), SATURATED, active * ACTIVE)
    return jnp.where(now.y < 0, -states[1], states[0]).astype(jnp.int32)


def _step(
    problem: Problem, sides: _Sides, now: Iterate, target: Array | None = None
) -> tuple[Iterate, Array, Array]:
    """Returns the next iterate, the step's length and a guess of the rows' states.

    Products stop at `target`.
    """
    form, precision = problem.form, precision_of(now.x)
    x, slack, z, excess, room, regularization = now
    divisor = jnp.where(sides.paired, z, 1)
    pairs = jnp.maximum(sides.paired.sum() + sides.soft.sum(), 1).astype(x.dtype)
    products = jnp.stack([slack * z, excess * room])
    mean = products.sum() / pairs
    exists = jnp.stack([sides.paired, sides.soft])

    compliance = slack / divisor + excess / room + regularization
    weights = jnp.where(sides.used, 1 / compliance, 0)
    total = weights.sum(0)
    shares = jnp.where(weights > 0, weights / total, 0)
    factor = form.factor_kkt(precision.regularization / 100 / (1 + largest(x)), total)
    primal = _both(form.rows(x)) + slack - excess - sides.limit
    dual = form.hessian(x) + problem.q + form.columns(now.y)
    to_mend = largest(jnp.where(sides.used, primal, 0).ravel())
    stiffer = jnp.maximum(regularization / 10, precision.regularization * 1e-6)

    def newton(offsets: Array) -> tuple[Array, Array]:
        """Solves for dx and for `dz = weights (offsets +- C dx)`."""
        g = shares[1] * offsets[1] - shares[0] * offsets[0]

        def refine(carry: tuple[Array, Array]) -> tuple[Array, Array]:
            dx, dy = carry
            f = -dual - form.hessian(dx) - form.columns(dy)
            left = jnp.where(total > 0, g - form.rows(dx) + dy / total, 0)
            return optax.tree.add(carry, form.solve_kkt(factor, f, left))

        dx, dy = repeat(_SOLVES, refine, (jnp.zeros_like(x), jnp.zeros_like(g)))
        common = shares[0] * weights[1] * offsets.sum(0)
        return dx, shares * _both(dy) + common

    def direction(last: _Direction) -> _Direction:
        """Steps towards the wanted products, and says which to want after that."""
        change = jnp.where(exists, last.wanted - products, 0)
        dx, dz = newton(primal + change[0] / divisor - change[1] / room)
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
            # Regularize less if that caused half of the primal residual.
            jnp.where(
                regularization * largest(dz.ravel()) > to_mend / 2,
                stiffer,
                regularization,
            ),
        )
        reached = (moved.slack * moved.z + moved.excess * moved.room).sum() / pairs
        center = mean * jnp.fmin(reached / mean, 1) ** 3
        wanted = center - jnp.stack([d_slack * dz, d_excess * d_room])
        if target is not None:
            wanted = jnp.where(center > target, wanted, target)
        return _Direction(wanted, moved, lengths.min(), dz, last.dz)

    last = repeat(2, direction, _Direction(jnp.zeros_like(products), now, mean, z, z))
    return last.moved, last.length, _guess_states(problem, sides, now, last.previous_dz)


def _advance(
    problem: Problem, sides: _Sides, state: _State, recorder: Recorder, last_step: Array
) -> _State:
    """Takes a step, and decides whether a polish or a certificate is due."""
    now, precision = state.now, precision_of(problem.q)
    moved, _, states = _step(problem, sides, now)
    point = measure(problem, moved.x, moved.y)
    infeasible = (point.errors[0] > 1) & (point.relative[0] > 4 * precision.rounding)
    moved = moved._replace(
        dual_regularization=jnp.where(
            infeasible, moved.dual_regularization, now.dual_regularization
        )
    )
    best = better(point, state.best)
    log = recorder.record(state.log, best)
    # Progress is a new low in a residual that still fails.
    lower = (point.errors > 1) & (point.relative < 0.9 * state.records)
    waited = jnp.where(lower.any(), 0, state.waited + 1)
    stalled = jnp.isinf(point.merit) | (waited >= _PATIENCE) | (log.steps >= last_step)

    met, steady = point.error <= 1, (states == state.guess.states).all()
    keep = met | (point.merit <= jnp.maximum(state.least_merit, precision.near))
    keep &= jnp.isfinite(point.merit)
    tried = state.tried & (steady | ~keep)
    # Without atol an interior point passes late, as each inactive row has a multiplier.
    ripe = (problem.atol == 0) & (point.merit <= precision.near) & steady & ~tried
    leads = find_leads(problem, moved.x - now.x, moved.y - now.y, state.radius)
    rounds = jnp.where(met | (ripe & ~leads.any), FEW_ROUNDS, 0)
    rounds = jnp.where(stalled, many_rounds(problem), rounds).astype(jnp.int32)
    guess = Guess(point.x, point.y, jnp.where(met, point.states, states))
    guess = optax.tree.where(keep, guess, state.guess)
    guess = optax.tree.where(
        stalled & (best.error <= 1), Guess(best.x, best.y, best.states), guess
    )
    return _State(
        moved,
        best,
        state.status,
        log,
        jnp.where(lower, point.relative, state.records),
        waited,
        guess,
        jnp.minimum(point.merit, state.least_merit),
        tried | (rounds > 0),
        rounds,
        leads,
        jnp.where(leads.any, RADIUS_GROWTH * state.radius, state.radius),
        stalled,
    )


def _run_from(
    problem: Problem, start: Point, least_slack: Array, log: Log, recorder: Recorder
) -> tuple[Point, Array, Log]:
    sides, last_step = _sides(problem), log.steps + _STEPS

    def is_due(state: _State) -> Array:
        return (state.rounds > 0) | state.leads.any

    def running(state: _State) -> Array:
        return (state.status == RUNNING) & (
            is_due(state) | recorder.has_steps(state.log)
        )

    def epoch(state: _State) -> _State:
        state = while_loop(
            lambda state: running(state) & ~is_due(state),
            lambda state: _advance(problem, sides, state, recorder, last_step),
            state,
        )
        best, status = conclude(
            problem, state.guess, state.rounds, state.leads, state.best
        )
        status = first_status(
            (status != RUNNING, status), (state.stalled, Status.STALLED)
        )
        return state._replace(
            best=best, status=status, rounds=jnp.int32(0), leads=no_leads(best)
        )

    rounds = jnp.where(start.x.any() & recorder.has_steps(log), FEW_ROUNDS, 0)
    rounds = jnp.where(start.error <= 1, many_rounds(problem), rounds)
    first = _State(
        now=_start(problem, sides, least_slack),
        best=start,
        status=first_status((start.passes, Status.SOLVED)),
        log=log,
        records=jnp.full_like(start.residuals, jnp.inf),
        waited=jnp.int32(0),
        guess=Guess(start.x, start.y, start.states),
        least_merit=jnp.full_like(start.objective, jnp.inf),
        tried=jnp.bool_(False),
        rounds=rounds.astype(jnp.int32),
        leads=no_leads(start),
        radius=jnp.full_like(start.objective, FIRST_RADIUS),
        stalled=jnp.bool_(False),
    )
    last = while_loop(running, epoch, first)
    return last.best, last.status, last.log


def run(
    problem: Problem, start: Point, log: Log, recorder: Recorder
) -> tuple[Point, Array, Log]:
    """Returns the best point, the status and the log.

    A start that is not 0 is polished first, and otherwise only has to be beaten. Slacks
    that are too small for the solution jam, so a stall far from it tries larger ones.
    """

    def is_open(carry: tuple[Point, Array, Log, Array]) -> Array:
        best, status, _, least = carry
        jammed = (status == Status.STALLED) & (best.merit > precision_of(least).near)
        return (least == 1) | (jammed & (least == _LARGE_START))

    def attempt(
        carry: tuple[Point, Array, Log, Array],
    ) -> tuple[Point, Array, Log, Array]:
        best, _, log, least = carry
        return *_run_from(problem, best, least, log, recorder), least * _LARGE_START

    first = start, jnp.int32(RUNNING), log, jnp.ones_like(start.objective)
    return while_loop(is_open, attempt, first)[:3]


def central_point(problem: Problem, target: Array) -> tuple[Iterate, Array, Array]:
    """Returns the point of the central path where all products equal `target`.

    With it come, for each side, the derivatives of z in the row and in the penalty.
    """
    sides = _sides(problem)
    close = jnp.finfo(target.dtype).eps ** 0.5

    def advance(carry: tuple[Iterate, Array]) -> tuple[Iterate, Array]:
        now, length, _ = _step(problem, sides, carry[0], target)
        now = now._replace(dual_regularization=carry[0].dual_regularization)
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

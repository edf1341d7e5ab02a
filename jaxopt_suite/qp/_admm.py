"""The FlexQP ADMM, in a compact form with one multiplier and one target z for each row.

x <- argmin  x'Px/2 + q'x + y'C x + |C x - z|^2 rho/2 + |x - x_old|^2 shift/2
a  = z + relaxation (C x - z)
y <- clip(force(a, y), -penalty, penalty);    z <- a + (y_old - y) / rho
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxopt_suite._core import RUNNING, Status, first_status, repeat, while_loop
from jaxopt_suite._numerics import largest, matmul
from jaxopt_suite.qp._conclusion import (
    FIRST_RADIUS,
    RADIUS_GROWTH,
    Leads,
    conclude,
    find_leads,
    no_leads,
)
from jaxopt_suite.qp._forms import Dense
from jaxopt_suite.qp._log import Log, Recorder
from jaxopt_suite.qp._optimality import Point, better, force, is_far, measure
from jaxopt_suite.qp._polish import FEW_ROUNDS, Guess
from jaxopt_suite.qp._precision import precision_of
from jaxopt_suite.qp._problem import Problem

_RELAXATION = 1.6
_CHECK_EVERY = 10
_FIRST_REVIEW = 50  # of the step size, with a polish; later ones come less often
_STEPS_FOR_A_ROUND = 25  # a review's polish may take one more round for each of these
_CLOSE = 30  # within this many tolerances, more steps cost less than a review
_CG_RTOL = 0.1


class _State(NamedTuple):
    point: Point
    z: Array
    best: Point
    status: Array
    log: Log
    leads: Leads
    radius: Array
    rho: Array
    review: Array  # the count of steps at which the next is due


class _Iterate(NamedTuple):
    x: Array
    z: Array
    y: Array
    dx: Array  # the change over the last few steps
    dy: Array
    count: Array
    far: Array


def _row_steps(problem: Problem, rho: Array) -> Array:
    """Equalities get a larger step, as far as the linear solver bears it."""
    boost = 100 if problem.form.direct else 10
    free = jnp.isinf(problem.lower) & jnp.isinf(problem.upper)
    return jnp.where(
        problem.lower == problem.upper, boost * rho, jnp.where(free, 1e-6 * rho, rho)
    )


def _sweeper(problem: Problem, rho: Array) -> Any:
    """Factors, and returns a function that takes some steps from (x, z, y)."""
    form = problem.form
    shift = precision_of(rho).proximal
    steps = _row_steps(problem, rho)
    factor = form.factor(jnp.asarray(shift, rho.dtype), steps)

    def update_x(x: Array, rows: Array, z: Array, y: Array) -> Array:
        slope = form.hessian(x) + problem.q + form.columns(y + steps * (rows - z))
        return x - form.solve(factor, slope, _CG_RTOL)

    def update_rows(rows: Array, z: Array, y: Array) -> tuple[Array, Array]:
        relaxed = z + _RELAXATION * (rows - z)
        pushed = force(problem, relaxed, y, steps)
        pushed = jnp.clip(pushed, -problem.penalty, problem.penalty)
        return relaxed + (y - pushed) / steps, pushed

    def step(carry: tuple[Array, ...]) -> tuple[Array, ...]:
        x = update_x(*carry)
        rows = form.rows(x)
        return x, rows, *update_rows(rows, *carry[2:])

    def sweep(count: Array, x: Array, z: Array, y: Array) -> tuple[Array, ...]:
        x, _, z, y = repeat(count, step, (x, form.rows(x), z, y))
        return x, z, y

    if not isinstance(form, Dense) or len(steps) > 3 * form.size:
        return sweep

    # While x_old stays, C x is linear in rho z - y: a step is one product, no solve.
    whitened = form.whiten(factor)
    response = matmul(whitened.T, whitened)

    def sweep_rows(count: Array, x: Array, z: Array, y: Array) -> tuple[Array, ...]:
        x = update_x(x, form.rows(x), z, y)
        rows = form.rows(x)

        def change(now: Array) -> Array:
            return steps * (now[0] - z) - (now[1] - y)

        def row_step(now: Array) -> Array:
            return jnp.stack(update_rows(rows + matmul(response, change(now)), *now))

        now = repeat(count, row_step, jnp.stack([z, y]))
        return x + form.solve(factor, form.columns(change(now)), 0), now[0], now[1]

    return sweep_rows


def _approach(problem: Problem, sweep: Any, state: _State, limit: Array) -> _Iterate:
    """Takes up to `limit` steps, and stops at a point that is worth testing."""

    def advance(last: _Iterate) -> _Iterate:
        count = jnp.minimum(_CHECK_EVERY, limit - last.count)
        x, z, y = sweep(count, last.x, last.z, last.y)
        far = is_far(problem, x, y)
        return _Iterate(x, z, y, x - last.x, y - last.y, last.count + count, far)

    x, y = state.point.x, state.point.y
    first = _Iterate(x, state.z, y, x, y, jnp.int32(0), jnp.bool_(True))
    return while_loop(lambda now: now.far & (now.count < limit), advance, first)


def _balanced(problem: Problem, state: _State) -> Array:
    """The step size that would even out the relative primal and dual residuals."""
    point, precision = state.point, precision_of(state.rho)
    tiny = precision.negligible
    terms = problem.form.hessian(point.x), problem.q, problem.form.columns(point.y)
    primal = largest(point.rows - state.z) / (largest(point.rows) + tiny)
    dual = largest(terms[0] + terms[1] + terms[2]) / (largest(jnp.hstack(terms)) + tiny)
    ratio = jnp.clip(jnp.sqrt((primal + tiny) / (dual + tiny)), 1 / 30, 30)
    limit = precision.step_range**0.75
    return jnp.clip(state.rho * ratio, 1 / limit, limit)


def run(
    problem: Problem, start: Point, log: Log, recorder: Recorder
) -> tuple[Point, Array, Log]:
    """Returns the best point, the status and the log."""
    first_step = log.steps
    near_start = problem.exact & (start.merit <= precision_of(start.x).near / 10)
    near_start |= start.error <= 1

    def running(state: _State) -> Array:
        return (state.status == RUNNING) & recorder.has_steps(state.log)

    def epoch(state: _State) -> _State:
        sweep = _sweeper(problem, state.rho)

        def advance(carry: tuple[_State, Array]) -> tuple[_State, Array]:
            state = carry[0]
            stride = _CHECK_EVERY if recorder.watched else _FIRST_REVIEW
            stride -= (state.log.steps - first_step) % stride
            limit = jnp.minimum(stride, recorder.max_steps - state.log.steps)
            now = _approach(problem, sweep, state, limit)
            point = measure(problem, now.x, now.y)
            best = better(point, state.best)
            state = state._replace(
                point=point,
                z=now.z,
                best=best,
                status=first_status((jnp.isinf(point.merit), Status.STALLED)),
                log=recorder.record(state.log, best, now.count),
                leads=find_leads(problem, now.dx, now.dy, state.radius),
            )
            close = ~problem.exact & (point.error < _CLOSE)
            review = first_step + state.review + close * _FIRST_REVIEW
            return state, (point.error <= 1) | (state.log.steps >= review)

        state, due = while_loop(
            lambda carry: running(carry[0]) & ~carry[1] & ~carry[0].leads.any,
            advance,
            (state, near_start & (state.review == _FIRST_REVIEW)),
        )
        point, done = state.point, state.best.passes & ~problem.exact
        wanted = due & ~done & (state.status == RUNNING) & ~state.leads.any
        if not problem.form.direct:  # a round then costs as much as hundreds of steps
            near = problem.exact & (point.merit <= precision_of(point.x).near)
            wanted &= near | (point.error <= 1)
        rounds = jnp.where(wanted, FEW_ROUNDS + state.review // _STEPS_FOR_A_ROUND, 0)
        guess = Guess(point.x, point.y, point.states)
        best, status = conclude(problem, guess, rounds, state.leads, state.best)
        wait = jnp.clip(state.review // 2, _FIRST_REVIEW, 10 * _FIRST_REVIEW)
        return state._replace(
            best=best,
            status=first_status(
                (best.passes, Status.SOLVED),
                (status != RUNNING, status),
                (state.status != RUNNING, state.status),
            ),
            leads=no_leads(best),
            radius=jnp.where(
                state.leads.any, RADIUS_GROWTH * state.radius, state.radius
            ),
            rho=jnp.where(due, _balanced(problem, state), state.rho),
            review=state.review + due * wait,
        )

    # A saturated row's target lies outside its interval.
    inside = jnp.clip(start.rows, problem.lower, problem.upper)
    one = jnp.ones_like(start.objective)
    first = _State(
        point=start,
        z=jnp.where(abs(start.y) >= problem.penalty, start.rows, inside),
        best=start,
        status=first_status((start.passes, Status.SOLVED)),
        log=log,
        leads=no_leads(start),
        radius=FIRST_RADIUS * one,
        rho=one,
        review=jnp.int32(_FIRST_REVIEW),
    )
    last = while_loop(running, epoch, first)
    return last.best, last.status, last.log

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
from jaxopt_suite.qp._forms import Dense
from jaxopt_suite.qp._kkt import polish
from jaxopt_suite.qp._log import Log, Recorder
from jaxopt_suite.qp._optimality import Point, better, force, measure, verdict
from jaxopt_suite.qp._precision import precision_of
from jaxopt_suite.qp._problem import Problem

_RELAXATION = 1.6
_CHECK_EVERY = 10
_FIRST_REVIEW = 50  # of the step size, with a polish; later ones come less often
_CG_RTOL = 0.1


class _State(NamedTuple):
    point: Point
    z: Array
    best: Point
    status: Array
    log: Log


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
    shift = precision_of(rho).rtol ** 0.75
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

    def sweep(count: Array, point: Point, z: Array) -> tuple[Array, Array, Array]:
        x, _, z, y = repeat(count, step, (point.x, point.rows, z, point.y))
        return x, z, y

    if not isinstance(form, Dense) or len(steps) > 3 * form.size:
        return sweep

    # While x_old stays, C x is linear in rho z - y: a step is one product, no solve.
    whitened = form.whiten(factor)
    response = matmul(whitened.T, whitened)

    def sweep_rows(count: Array, point: Point, z: Array) -> tuple[Array, Array, Array]:
        x = update_x(point.x, point.rows, z, point.y)
        rows = form.rows(x)

        def change(now: Array) -> Array:
            return steps * (now[0] - z) - (now[1] - point.y)

        def row_step(now: Array) -> Array:
            return jnp.stack(update_rows(rows + matmul(response, change(now)), *now))

        now = repeat(count, row_step, jnp.stack([z, point.y]))
        return x + form.solve(factor, form.columns(change(now)), 0), now[0], now[1]

    return sweep_rows


def _balanced(problem: Problem, state: _State, rho: Array) -> Array:
    """The step size that would even out the relative primal and dual residuals."""
    point, precision = state.point, precision_of(rho)
    primal = largest(point.rows - state.z) / (largest(point.rows) + precision.noise)
    slope = problem.form.hessian(point.x) + problem.q + problem.form.columns(point.y)
    dual = largest(slope) / (point.pull + precision.noise)
    ratio = jnp.sqrt((primal + precision.noise) / (dual + precision.noise))
    limit = precision.radius**0.75
    return jnp.clip(rho * jnp.clip(ratio, 1 / 30, 30), 1 / limit, limit)


def run(
    problem: Problem, start: Point, log: Log, recorder: Recorder, *, exact: bool
) -> tuple[Point, Array, Log]:
    """Returns the best point, the status and the log.

    With `exact`, even a point that passes the test is polished.
    """
    first_step = log.steps

    def running(state: _State) -> Array:
        return (state.status == RUNNING) & recorder.has_steps(state.log)

    def epoch(carry: tuple[_State, Array, Array]) -> tuple[_State, Array, Array]:
        state, rho, review = carry
        sweep = _sweeper(problem, rho)

        def advance(state: _State) -> _State:
            last = state.point
            count = jnp.minimum(_CHECK_EVERY, recorder.max_steps - state.log.steps)
            x, z, y = sweep(count, last, state.z)
            point = measure(problem, x, y)
            status = verdict(problem, point, x - last.x, y - last.y)
            best = better(point, state.best)
            return _State(
                point, z, best, status, recorder.record(state.log, problem, best, count)
            )

        state = while_loop(
            lambda state: running(state) & (state.log.steps - first_step < review),
            advance,
            state,
        )
        wanted = running(state) | (exact & (state.status == Status.SOLVED))
        best = polish(problem, state.point, state.best, wanted)
        status = jnp.where(best.error <= 1, Status.SOLVED, state.status)
        rho = _balanced(problem, state, rho)
        wait = jnp.clip(review // 2, _FIRST_REVIEW, 10 * _FIRST_REVIEW)
        return state._replace(best=best, status=status), rho, review + wait

    # A saturated row's target lies outside its interval.
    inside = jnp.clip(start.rows, problem.lower, problem.upper)
    z = jnp.where(abs(start.y) >= problem.penalty, start.rows, inside)
    status = first_status((start.error <= 1, Status.SOLVED))
    state, _, _ = while_loop(
        lambda carry: running(carry[0]),
        epoch,
        (
            _State(start, z, start, status, log),
            jnp.ones_like(start.error),
            jnp.int32(_FIRST_REVIEW),
        ),
    )
    return state.best, state.status, state.log

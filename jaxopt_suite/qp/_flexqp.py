"""FlexQP: the ADMM for a QP whose rows may be violated at an l1 penalty.

Oshin et al., "Deep FlexQP: Accelerated Nonlinear Programming via Deep Unfolding",
arXiv 2512.01565. We use a compact form of its splitting, with one multiplier y and one
copy z of C x for each row, in place of its slacks. For the problem

    minimize  x'Px / 2 + q'x + sum_i mu_i distance(C_i x, [l_i, u_i])

a step with the step sizes rho, the relaxation alpha and a small sigma is

    x+ = argmin  x'Px / 2 + q'x + y'C x + rho |C x - z|^2 / 2 + sigma |x - x_old|^2 / 2
    v  = z + alpha (C x+ - z) + y / rho
    y+ = clip(rho (v - clip(v, l, u)), -mu, mu)
    z+ = v - y+ / rho

That is `admm_step`. `run` adapts rho, polishes and looks for certificates. In `_policy`
a network chooses rho, alpha and mu instead.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxopt_suite._core import (
    RUNNING,
    ZERO,
    Status,
    do_while,
    first_status,
    repeat,
    while_loop,
)
from jaxopt_suite._numerics import largest, matmul
from jaxopt_suite.qp._conclusion import Candidates, conclude, find_candidates
from jaxopt_suite.qp._constants import TUNING, precision_of
from jaxopt_suite.qp._forms import Dense
from jaxopt_suite.qp._log import Log
from jaxopt_suite.qp._optimality import (
    Point,
    better,
    is_far,
    measure,
    multiplier_update,
)
from jaxopt_suite.qp._polish import Guess
from jaxopt_suite.qp._problem import Problem

_CLOSE = 30  # within this many tolerances, more steps cost less than a polish
_CG_RTOL = 0.1


class Iterate(NamedTuple):
    """The variables of the ADMM."""

    x: Array
    Cx: Array
    z: Array
    y: Array


class Parameters(NamedTuple):
    """Those of a step."""

    rho: Array
    alpha: Array | float
    mu: Array
    solve_fn: Callable[[Array], Array]  # with P + sigma I + C' diag(rho) C


def admm_step(problem: Problem, step: Parameters, now: Iterate) -> Iterate:
    """Takes one step."""
    x = _update_x(problem, step, now)
    Cx = problem.form.jvp(x)
    return Iterate(x, Cx, *_update_rows(problem, step, Cx, now.z, now.y))


def _update_x(problem: Problem, step: Parameters, now: Iterate) -> Array:
    gradient = problem.gradient(now.x, now.y + step.rho * (now.Cx - now.z))
    return now.x - step.solve_fn(gradient)


def _update_rows(
    problem: Problem, step: Parameters, Cx: Array, z: Array, y: Array
) -> tuple[Array, Array]:
    relaxed = z + step.alpha * (Cx - z)
    new_y = jnp.clip(
        multiplier_update(problem, relaxed, y, step.rho), -step.mu, step.mu
    )
    return relaxed + (y - new_y) / step.rho, new_y


def first_iterate(problem: Problem, x: Array, y: Array) -> Iterate:
    """Adds z, which lies outside its interval only on a saturated row."""
    Cx = problem.form.jvp(x)
    inside = jnp.clip(Cx, problem.lower, problem.upper)
    return Iterate(x, Cx, jnp.where(abs(y) >= problem.penalty, Cx, inside), y)


_Sweep = Callable[[Array, Iterate], Iterate]


def _factor(problem: Problem, rho: Array) -> _Sweep:
    """Returns a function that takes a number of steps with this rho."""
    form = problem.form
    boost = TUNING.equality_rho if form.direct else TUNING.iterative_equality_rho
    free = jnp.isinf(problem.lower) & jnp.isinf(problem.upper)
    of_others = jnp.where(free, TUNING.free_rho * rho, rho)
    rho = jnp.where(problem.lower == problem.upper, boost * rho, of_others)
    factor = form.factor(jnp.asarray(precision_of(rho).proximal, rho.dtype), rho)
    step = Parameters(
        rho,
        TUNING.relaxation,
        problem.penalty,
        lambda b: form.solve(factor, b, _CG_RTOL),
    )
    if not isinstance(form, Dense) or len(rho) > 3 * form.size:
        return lambda count, now: repeat(
            count, lambda x: admm_step(problem, step, x), now
        )

    # While x_old stays, C x is linear in rho z - y: a step is one product, no solve.
    whitened = form.whiten(factor)
    response = matmul(whitened.T, whitened)

    def sweep(count: Array, first: Iterate) -> Iterate:
        x = _update_x(problem, step, first)
        Cx = form.jvp(x)

        def change(z: Array, y: Array) -> Array:
            return rho * (z - first.z) - (y - first.y)

        def row_step(z_and_y: Array) -> Array:
            moved = Cx + matmul(response, change(*z_and_y))
            return jnp.stack(_update_rows(problem, step, moved, *z_and_y))

        z, y = repeat(count, row_step, jnp.stack([first.z, first.y]))
        x += step.solve_fn(form.vjp(change(z, y)))
        return Iterate(x, form.jvp(x), z, y)

    return sweep


class _Run(NamedTuple):
    now: Iterate
    dx: Array  # the change over the last few steps
    dy: Array
    count: Array = ZERO


def _approach(problem: Problem, sweep: _Sweep, first: Iterate, limit: Array) -> _Run:
    """Takes up to `limit` steps, and stops at a point that is worth testing."""

    def advance(last: _Run) -> tuple[_Run, Array]:
        count = jnp.minimum(last.count + TUNING.check_every, limit)
        now = sweep(count - last.count, last.now)
        again = is_far(problem, now.x, now.y) & (count < limit)
        return _Run(now, now.x - last.now.x, now.y - last.now.y, count), again

    return do_while(advance, _Run(first, first.x, first.y))


class _State(NamedTuple):
    point: Point
    z: Array
    best: Point
    status: Array
    log: Log
    candidates: Candidates
    radius: Array
    rho: Array
    next_update: Array  # the count of steps at which to polish and to update rho next
    update_now: Array  # whether to do so now


def _advance(
    problem: Problem, sweep: _Sweep, state: _State, first_step: Array
) -> _State:
    """Takes steps as far as the next test of the point."""
    point, log = state.point, state.log
    stride = TUNING.check_every if log.watched else TUNING.first_review
    stride -= (log.steps - first_step) % stride
    limit = jnp.minimum(stride, log.max_steps - log.steps)
    first = Iterate(point.x, point.Cx, state.z, point.y)
    now, dx, dy, count = _approach(problem, sweep, first, limit)
    point = measure(problem, now.x, now.y)
    best, close = better(point, state.best), ~problem.exact & (point.error < _CLOSE)
    end = first_step + state.next_update + close * TUNING.first_review
    return state._replace(
        point=point,
        z=now.z,
        best=best,
        status=first_status((jnp.isinf(point.merit), Status.STALLED)),
        log=log.record(best, count),
        candidates=find_candidates(problem, dx, dy, state.radius),
        update_now=(point.error <= 1) | (log.steps + count >= end),
    )


def _balanced_rho(problem: Problem, state: _State) -> Array:
    """The rho that evens out the relative primal and dual residuals, as in OSQP."""
    point, precision = state.point, precision_of(state.rho)
    tiny, most = precision.negligible, TUNING.rho_change
    Px, Cty = problem.form.hvp(point.x), problem.form.vjp(point.y)
    terms = largest(jnp.hstack([Px, problem.q, Cty]))
    primal = largest(point.Cx - state.z) / (largest(point.Cx) + tiny)
    dual = largest(Px + problem.q + Cty) / (terms + tiny)
    ratio = jnp.clip(jnp.sqrt((primal + tiny) / (dual + tiny)), 1 / most, most)
    limit = precision.step_range**0.75
    return jnp.clip(state.rho * ratio, 1 / limit, limit)


def _polish_and_update(problem: Problem, state: _State) -> _State:
    """Polishes the point and adapts rho, or tries the candidates for a certificate."""
    point, candidates, next_update = state.point, state.candidates, state.next_update
    done = state.best.passes & ~problem.exact
    wanted = state.update_now & ~done & (state.status == RUNNING) & ~candidates.any
    if not problem.form.direct:  # a round then costs as much as hundreds of steps
        near = problem.exact & (point.merit <= precision_of(point.x).polish_merit)
        wanted &= near | (point.error <= 1)
    rounds = wanted * (TUNING.few_rounds + next_update // TUNING.steps_for_a_round)
    guess = Guess(point.x, point.y, point.states)
    best, status = conclude(problem, guess, rounds, candidates, state.best)
    wait = jnp.clip(next_update // 2, TUNING.first_review, 10 * TUNING.first_review)
    return state._replace(
        best=best,
        status=first_status(
            (best.passes, Status.SOLVED),
            (status != RUNNING, status),
            (True, state.status),
        ),
        candidates=Candidates(best.x, best.y),
        radius=candidates.next_radius(state.radius),
        rho=jnp.where(state.update_now, _balanced_rho(problem, state), state.rho),
        next_update=next_update + state.update_now * wait,
    )


def is_ready(problem: Problem, point: Point) -> Array:
    """Whether a point passes, or is near enough to leave the default to a polish."""
    near = point.merit <= precision_of(point.x).polish_merit / 10
    return (point.error <= 1) | problem.exact & near


def run(problem: Problem, start: Point, log: Log) -> tuple[Point, Array, Log]:
    """Returns the best point, the status and the log."""
    ready, one = is_ready(problem, start), jnp.ones_like(start.objective)

    def running(state: _State) -> Array:
        return (state.status == RUNNING) & state.log.has_steps

    def epoch(state: _State) -> _State:
        sweep = _factor(problem, state.rho)
        state = while_loop(
            lambda state: running(state) & ~state.update_now & ~state.candidates.any,
            lambda state: _advance(problem, sweep, state, log.steps),
            state._replace(
                update_now=ready & (state.next_update == TUNING.first_review)
            ),
        )
        return _polish_and_update(problem, state)

    first = _State(
        point=start,
        z=first_iterate(problem, start.x, start.y).z,
        best=start,
        status=first_status((start.passes, Status.SOLVED)),
        log=log,
        candidates=Candidates(start.x, start.y),
        radius=TUNING.first_radius * one,
        rho=one,
        next_update=jnp.int32(TUNING.first_review),
        update_now=ready,
    )
    last = while_loop(running, epoch, first)
    return last.best, last.status, last.log

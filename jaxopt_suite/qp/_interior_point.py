"""Mehrotra's predictor-corrector method, regularized, with elastic rows.

`_numerics/mehrotra.py` has the equations and the step. Here are the start, the linear
system, and the decisions to polish or to try a certificate.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
import optax
from jax import Array

from jaxopt_suite._core import (
    FALSE,
    RUNNING,
    ZERO,
    Status,
    do_while,
    first_status,
    repeat,
    while_loop,
)
from jaxopt_suite._numerics import finite_or_zero, largest
from jaxopt_suite._numerics.mehrotra import (
    Corrected,
    Interior,
    Sides,
    both_sides,
    mehrotra_step,
)
from jaxopt_suite.qp._conclusion import Candidates, conclude, find_candidates
from jaxopt_suite.qp._constants import TUNING, precision_of
from jaxopt_suite.qp._forms import Pair
from jaxopt_suite.qp._log import Log
from jaxopt_suite.qp._optimality import (
    ACTIVE,
    PRIMAL,
    SATURATED,
    Point,
    better,
    measure,
)
from jaxopt_suite.qp._polish import Guess, many_rounds
from jaxopt_suite.qp._problem import Problem

_SOLVES = 2  # for each direction: one, and a refinement


class _State(NamedTuple):
    now: Interior
    delta: Array  # the dual regularization
    best: Point
    status: Array
    log: Log
    records: Array  # the lowest of each residual
    guess: Guess  # from the best step, or the last that is near the solution
    least_merit: Array
    rounds: Array  # of the polish to do next, or 0
    candidates: Candidates
    radius: Array
    waited: Array = ZERO  # the steps since the last record
    tried: Array = FALSE  # whether the guessed states have been polished
    stalled: Array = FALSE


def _sides(problem: Problem) -> Sides:
    limit = jnp.stack([problem.upper, -problem.lower])
    soft = jnp.isfinite(problem.penalty)
    equality = (problem.lower == problem.upper) & ~soft
    paired = jnp.isfinite(limit) & ~equality
    used = paired | jnp.stack([equality, jnp.zeros_like(equality)])
    return Sides(finite_or_zero(limit), used, paired, paired & soft)


def _start(problem: Problem, sides: Sides, least: Any = 1.0) -> Interior:
    """A least-squares x, and pairs that all have the same product."""
    form = problem.form
    weights = sides.used.any(0).astype(problem.q.dtype)
    nearest = jnp.clip(0, problem.lower, problem.upper)
    factor = form.factor(jnp.asarray(TUNING.start_shift, weights.dtype), weights)
    x = form.solve(factor, form.vjp(nearest) - problem.q, 1e-6)
    slack = sides.limit - both_sides(form.jvp(x))
    violated = largest(jnp.where(sides.used, jnp.minimum(slack, 0), 0).ravel())
    least = jnp.maximum(least, 1 + violated)
    penalty = jnp.where(sides.soft, problem.penalty, 0)
    product = least * jnp.sqrt(1 + largest(penalty.ravel()))
    z = jnp.minimum(product / jnp.maximum(slack, least), problem.penalty / 2)
    duals = jnp.stack(
        [jnp.where(sides.paired, z, 0), jnp.where(sides.soft, penalty - z, 1)]
    )
    return Interior(x, jnp.where(sides.pairs, product / duals, 0), duals)


def _first_delta(problem: Problem) -> Array:
    return jnp.full_like(problem.rtol, precision_of(problem.q).regularization / 10)


def _guess_states(problem: Problem, sides: Sides, now: Interior, dz: Array) -> Array:
    """Tapia's indicator: the predictor takes the vanishing one of a pair to about 0."""
    z, w = now.duals
    active = (sides.paired & (dz > -z / 2)) | (problem.lower == problem.upper)
    upper, lower = jnp.where(sides.soft & (dz > w / 2), SATURATED, active * ACTIVE)
    return jnp.where(now.y < 0, -lower, upper).astype(jnp.int32)


def _step(
    problem: Problem,
    sides: Sides,
    now: Interior,
    delta: Array,
    least: Array | None = None,
) -> tuple[Corrected, Array]:
    """Returns the step, and the primal residual before it. Products stop at `least`."""
    form, x = problem.form, now.x
    primal, dual = now.residual(sides, form.jvp(x)), problem.gradient(x, now.y)

    def factor(weights: Array) -> Any:
        """Joins the two sides of each row into one equation."""
        total, (_, lower_weight) = weights.sum(0), weights
        upper, lower = fractions = jnp.where(weights > 0, weights / total, 0)
        shift = precision_of(x).regularization / 100 / (1 + largest(x))
        factors = form.factor_kkt(shift, total)

        def solve(offsets: Array) -> tuple[Array, Array]:
            of_upper, of_lower = offsets
            g = lower * of_lower - upper * of_upper

            def refine(d: Pair) -> Pair:
                f = -dual - form.hvp(d.x) - form.vjp(d.y)
                left = jnp.where(total > 0, g - form.jvp(d.x) + d.y / total, 0)
                return optax.tree.add(d, form.solve_kkt(factors, f, left))

            dx, dy = repeat(_SOLVES, refine, Pair(jnp.zeros_like(x), jnp.zeros_like(g)))
            dz = fractions * both_sides(dy) + upper * lower_weight * offsets.sum(0)
            return dx, dz

        return solve

    def target(center: Array, second_order: Array, _: Array) -> Array:
        wanted = center - second_order
        return wanted if least is None else jnp.where(center > least, wanted, least)

    options = {
        "fraction": TUNING.fraction_to_boundary,
        "equal_steps": least is not None,
    }
    return mehrotra_step(
        sides, now, primal, factor, target, regularization=delta, **options
    ), primal


def _advance(problem: Problem, sides: Sides, state: _State, last_step: Array) -> _State:
    """Takes a step, and decides whether to polish or to try a certificate."""
    now, delta, precision = state.now, state.delta, precision_of(problem.q)
    step, primal = _step(problem, sides, now, delta)
    moved, states = step.moved, _guess_states(problem, sides, now, step.predictor_dz)
    point = measure(problem, moved.x, moved.y)
    # Divide delta by 10 if delta |dz| exceeds half of a primal residual that matters.
    lowers = delta * largest(step.dz.ravel()) > largest(primal.ravel()) / 2
    lowers &= point.errors[PRIMAL] > 1
    lowers &= point.relative[PRIMAL] > 4 * precision.rounding
    lowered = jnp.maximum(delta / 10, precision.regularization * 1e-6)
    best = better(point, state.best)
    log = state.log.record(best)
    # Progress is a new low in a residual that still fails.
    lower = (point.errors > 1) & (point.relative < TUNING.progress * state.records)
    waited = jnp.where(lower.any(), 0, state.waited + 1)
    stalled = (
        jnp.isinf(point.merit) | (waited >= TUNING.patience) | (log.steps >= last_step)
    )

    met, steady = point.error <= 1, (states == state.guess.states).all()
    keep = met | (point.merit <= jnp.maximum(state.least_merit, precision.polish_merit))
    keep &= jnp.isfinite(point.merit)
    tried = state.tried & (steady | ~keep)
    # Without atol an interior point passes late, as each inactive row has a multiplier.
    early = (
        (problem.atol == 0) & (point.merit <= precision.polish_merit) & steady & ~tried
    )
    candidates = find_candidates(
        problem, moved.x - now.x, moved.y - now.y, state.radius
    )
    rounds = jnp.where(met | (early & ~candidates.any), TUNING.few_rounds, 0)
    rounds = jnp.where(stalled, many_rounds(problem), rounds).astype(jnp.int32)
    guess = Guess(point.x, point.y, jnp.where(met, point.states, states))
    guess = optax.tree.where(keep, guess, state.guess)
    guess = optax.tree.where(
        stalled & (best.error <= 1), Guess(best.x, best.y, best.states), guess
    )
    return _State(
        now=moved,
        delta=jnp.where(lowers, lowered, delta),
        best=best,
        status=state.status,
        log=log,
        records=jnp.where(lower, point.relative, state.records),
        guess=guess,
        least_merit=jnp.minimum(point.merit, state.least_merit),
        rounds=rounds,
        candidates=candidates,
        radius=candidates.next_radius(state.radius),
        waited=waited,
        tried=tried | (rounds > 0),
        stalled=stalled,
    )


def _run_from(
    problem: Problem, start: Point, least_slack: Array, log: Log
) -> tuple[Point, Array, Log]:
    sides, last_step = _sides(problem), log.steps + TUNING.interior_steps

    def concludes(state: _State) -> Array:
        return (state.rounds > 0) | state.candidates.any

    def running(state: _State) -> Array:
        return (state.status == RUNNING) & (concludes(state) | state.log.has_steps)

    def epoch(state: _State) -> _State:
        state = while_loop(
            lambda state: running(state) & ~concludes(state),
            lambda state: _advance(problem, sides, state, last_step),
            state,
        )
        best, status = conclude(
            problem, state.guess, state.rounds, state.candidates, state.best
        )
        status = first_status(
            (status != RUNNING, status), (state.stalled, Status.STALLED)
        )
        return state._replace(
            best=best, status=status, rounds=ZERO, candidates=Candidates(best.x, best.y)
        )

    rounds = jnp.where(start.x.any() & log.has_steps, TUNING.few_rounds, 0)
    rounds = jnp.where(start.error <= 1, many_rounds(problem), rounds)
    first = _State(
        now=_start(problem, sides, least_slack),
        delta=_first_delta(problem),
        best=start,
        status=first_status((start.passes, Status.SOLVED)),
        log=log,
        records=jnp.full_like(start.residuals, jnp.inf),
        guess=Guess(start.x, start.y, start.states),
        least_merit=jnp.full_like(start.objective, jnp.inf),
        rounds=rounds.astype(jnp.int32),
        candidates=Candidates(start.x, start.y),
        radius=jnp.full_like(start.objective, TUNING.first_radius),
    )
    last = while_loop(running, epoch, first)
    return last.best, last.status, last.log


def run(problem: Problem, start: Point, log: Log) -> tuple[Point, Array, Log]:
    """Returns the best point, the status and the log.

    A start that is not 0 is polished first, and otherwise only has to be beaten. Slacks
    that are too small for the solution jam, so a stall far from it tries larger ones.
    """

    def attempt(last: tuple[Any, Array]) -> tuple[tuple[Any, Array], Array]:
        (best, _, log), least = last
        best, status, log = _run_from(problem, best, least, log)
        far = best.merit > precision_of(least).polish_merit
        again = (least == 1) & (status == Status.STALLED) & far
        return ((best, status, log), least * TUNING.large_start), again

    first = (start, jnp.int32(RUNNING), log), jnp.ones_like(start.objective)
    found, _ = do_while(attempt, first)
    return found


def central_point(problem: Problem, target: Array) -> tuple[Interior, Array, Array]:
    """Returns the point of the central path where all products equal `target`.

    With it come, for each side, the derivatives of z in the row and in the penalty.
    """
    sides = _sides(problem)
    close = jnp.finfo(target.dtype).eps ** 0.5

    def advance(now: Interior) -> tuple[Interior, Array]:
        step, _ = _step(problem, sides, now, _first_delta(problem), target)
        products = step.moved.slacks * step.moved.duals
        off = jnp.where(sides.pairs, abs(products / target - 1), 0).sum(0)
        return step.moved, (step.step_size < 1) | (largest(off.ravel()) > close)

    now = do_while(advance, _start(problem, sides), max_steps=TUNING.interior_steps)
    of_s, of_t = now.slacks / now.duals
    weights = jnp.where(sides.paired, 1 / (of_s + of_t), 0)
    return now, jnp.where(sides.used & ~sides.paired, jnp.inf, weights), weights * of_t

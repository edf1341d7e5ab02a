"""The SQP as a `Method`: its scales, penalties and statuses.

The penalties rise while the iterates settle at a point that is not feasible. A point
that looks stationary gets the second-order test, which may name the next iterate.
"""

from typing import Any, NamedTuple

import equinox as eqx
import jax.numpy as jnp
import optax
from jax import Array

from jaxopt_suite._core import (
    FALSE,
    RUNNING,
    ZERO,
    Method,
    Report,
    Solution,
    Status,
    cond,
    do_while,
    first_status,
    is_among,
    per_device,
    settings,
)
from jaxopt_suite._numerics import finite_or_zero, largest
from jaxopt_suite.control._sqp import _certificates
from jaxopt_suite.control._sqp._certificates import Verdict, no_verdict
from jaxopt_suite.control._sqp._derivative import (
    Outcome,
    Summary,
    differentiate,
    outcome_at,
)
from jaxopt_suite.control._sqp._local_model import local_model
from jaxopt_suite.control._sqp._method import Move, Search, overshoot, sqp_step
from jaxopt_suite.control._sqp._model import Iterate, Model, Quadratic
from jaxopt_suite.control._sqp._optimality import Point, Setup, has_multiplier, measure
from jaxopt_suite.control._sqp._scaling import (
    Scales,
    block_max,
    estimate_scales,
    first_scales,
    row_mean,
    row_norms,
)
from jaxopt_suite.control._sqp._soft_rows import smooth_view

_PATIENCE = 6  # failed line searches in a row
_MOST_NON_FINITE = 25  # steps in a row that lead to a NaN
_RESCALE_EVERY = 4  # steps, after the first two
_PENALTY_GROWTH = 10  # also the first penalty, over the multiplier that is expected
_ALIKE = 100  # penalties within this factor of the largest are made equal to it
_MOST_CARRIED = 100  # the factor by which a real-time step's start may raise a penalty
# A start with multipliers is near a solution, where Newton's step needs less damping.
_WARM_DAMPING = 1e-4
_REAL_TIME_ACCURACY = 100  # how much more accurate a real-time step's QP may become
_RAISES_BEFORE_PROOF = 2  # of the penalties, before a conflict is looked for
# Fractions of the violation that a QP leaves. Above the first the iterates may be
# settling. Above the others the penalty rises at once: before those raises, and after.
_SETTLING, _EARLY_RAISE, _LATE_RAISE = 0.5, 0.95, 1.1


class _State(NamedTuple):
    point: Point
    scales: Scales
    search: Search
    verdict: Verdict
    least: Summary  # the least-violating point
    unbounded: Array = FALSE
    raises: Array = ZERO  # of the penalties
    count: Array = ZERO


class SQP(Method):
    """The method. A problem has a `model()`, and starts from an x and a y or None.

    Attributes:
        num_steps: If given, it takes that many steps and tests nothing. That is the
            real-time iteration of Diehl, Bock and Schloder (2005).
    """

    looped = True

    rtol: settings.Real = settings.rtol(lambda eps: 1e-8 if eps < 1e-10 else 1e-4)
    atol: settings.Real = settings.atol()
    num_steps: int | None = eqx.field(static=True, default=None)

    def step(self, problem: Setup, state: _State) -> _State:
        model, point, rtol = problem.model, state.point, self.rtol
        count = state.count + 1
        tests = self.num_steps is None
        move = _move(problem, state, jumps=tests)
        remaining = _remaining_fraction(model, point, move)
        conflict = (remaining > _SETTLING) & (state.raises >= _RAISES_BEFORE_PROOF)
        iterate, of_rows = _expand(model, move, point.quadratic, tests and conflict)
        scales, penalty = unchanged = state.scales, move.search.penalty
        if self.num_steps != 1:
            due = (count <= 2) | (count % _RESCALE_EVERY == 0)
            scales, penalty = cond(
                due, lambda: _rescale(model, state, iterate), lambda: unchanged
            )
        moved = measure(problem, scales, iterate, penalty)
        usable, relaxed = jnp.isfinite(moved.residual), moved.relaxed.any()
        still = (abs(moved.x - point.x) <= 10 * moved.x_tolerance).all()

        def tested() -> Verdict:
            smooth, at = smooth_view(model, moved)
            used = optax.tree.where(relaxed, of_rows.without_gradient(), at.quadratic)
            local = local_model(smooth, at, used, scales.length)
            found = _certificates.second_order_test(local, state.verdict, penalty, rtol)
            return _within_prices(model, found, moved.y - at.y)

        conflict &= relaxed & _settles_infeasible(point, moved)
        needed = conflict | _needs_second_order(problem, state, move, moved, still)
        verdict = untested = no_verdict(moved)
        if tests:
            verdict = cond(usable & needed, tested, lambda: untested)
        verdict, dominated = _unless_dominated(verdict, moved, state.least)
        raised = dominated | _needs_higher_penalty(
            state, scales, moved, remaining, rtol
        )
        # An inexact QP can hide that its multipliers have reached their penalties.
        stuck = still & _violates_hard_rows(model, moved)
        stuck &= ~verdict.jump & ~verdict.infeasible
        raised |= stuck & _settles_infeasible(point, moved) & (count % _PATIENCE == 0)

        search, eps = move.search, jnp.finfo(rtol.dtype).eps
        # Where a point seems solved and is not, the QP's tolerance hides its error.
        hidden = (moved.passed | (moved.error <= rtol)) & ~verdict.jump
        tighter = jnp.maximum(search.tightening / 100, eps)
        streak = search.non_finite
        search = search._replace(
            penalty=model.price_or(jnp.where(raised, _PENALTY_GROWTH, 1) * penalty),
            tightening=jnp.where(hidden, tighter, search.tightening),
            failures=jnp.where(usable, search.failures, state.search.failures + 1),
            non_finite=jnp.where(move.finite & usable, still * streak, streak + 1),
            rejected=~usable,
        )
        summary = Summary.of(model, moved)
        better = summary.total <= state.least.total * (1 + jnp.sqrt(eps))
        least = optax.tree.where(better, summary, state.least)
        unbounded = FALSE
        if tests:
            unbounded = _certificates.is_unbounded(problem, moved, moved.x - point.x)
        raises = state.raises + raised
        taken = _State(moved, scales, search, verdict, least, unbounded, raises, count)

        damping = overshoot(state.scales, point, moved, move, rtol)
        search = search._replace(
            penalty=state.search.penalty, damping=jnp.maximum(search.damping, damping)
        )
        kept = state._replace(search=search, verdict=no_verdict(point), count=count)
        return optax.tree.where(usable & ((damping == 0) | moved.passed), taken, kept)

    def prepare(self, problem: Any, x: tuple[Array, Array | None]) -> Setup:
        model = problem.model()
        x0, y = valid_start(model, *x)
        x0 = per_device(lambda x: (model.evaluate(x), y), x0)
        value, c = model.evaluate(x0)
        start = Iterate(x0, y, value, c, model.expand(x0, y, jnp.ones_like(value)))
        return Setup(model, self.rtol, self.atol, start, first_scales(model, start))

    def init(self, problem: Setup, x: Any, warm: Any) -> _State:
        model, start, scales = problem.model, problem.start, problem.first_scales
        penalty = _penalties(model, start, scales.length, scales.cost)
        of_start = 2 * (model.soft & ~model.priced) * abs(start.y)
        if self.num_steps is not None:
            # No step is left to raise them in, and a lasting conflict must not double
            # them at every tick.
            penalty *= _PENALTY_GROWTH**_RAISES_BEFORE_PROOF
            of_start = jnp.minimum(of_start, _MOST_CARRIED * penalty)
        penalty = jnp.maximum(penalty, of_start)
        # Rows in similar units get one penalty, so that their total violation counts.
        top = largest(penalty)
        penalty = jnp.where(_ALIKE * penalty > top, top, penalty)
        penalty = model.price_or(jnp.where(model.soft, penalty, jnp.inf))
        point = measure(problem, scales, start, penalty)
        eps = jnp.finfo(start.x.dtype).eps
        damping = jnp.clip(point.stationarity + point.infeasibility, 20 * eps, 1) / 5
        damping *= jnp.where(start.y.any(), _WARM_DAMPING, 1)
        weights, one = jnp.zeros_like(start.y), jnp.ones_like(damping)
        search = Search(penalty, weights, damping, one, jnp.zeros_like(start.x))
        search = search._replace(sample=model.sample)
        # The second-order test is compiled once, in the step. A start that passes the
        # first-order one jumps to itself.
        verdict = no_verdict(point)._replace(jump=point.passed)
        return _State(point, scales, search, verdict, Summary.of(model, point))

    def report(self, problem: Setup, state: _State) -> Report:
        model, point, search = problem.model, state.point, state.search
        verdict, refused = state.verdict, input_status(model)
        value = point.value + model.cost_of(point.violation + abs(point.paid))
        if self.num_steps is not None:
            return Report((), value, point.residual, None, refused)
        failing = (search.failures >= _PATIENCE) & ~verdict.jump
        lost = search.non_finite >= jnp.where(failing, 1, _MOST_NON_FINITE)
        flat = _certificates.is_flat(problem, point, state.scales, verdict.singular)
        flat &= verdict.solved
        overpriced = state.raises > 2 * jnp.finfo(point.x.dtype).precision
        status = first_status(
            (refused != RUNNING, refused),
            (lost, Status.NON_FINITE),
            (state.unbounded, Status.UNBOUNDED),
            (verdict.infeasible & (state.least.total > 0), Status.INFEASIBLE),
            (failing | flat | verdict.infeasible | overpriced, Status.STALLED),
        )
        solved = verdict.solved & ~flat | model.any_point & ~point.violation.any()
        return Report((), value, point.residual, solved, status)

    def finish(self, problem: Setup, found: Solution, state: _State) -> Outcome:
        model, point = problem.model, state.point
        last = Summary.of(model, point)
        ended = is_among(found.status, Status.INFEASIBLE, Status.STALLED)
        best = optax.tree.where(
            ended & (state.least.total < last.total), state.least, last
        )
        active = state.verdict.active & has_multiplier(model, point)
        return outcome_at(best, point, state.scales, active, point.paid)._replace(
            qp_steps=state.search.qp_steps,
            singular=state.verdict.singular,
            sample=state.search.sample,
        )

    def refusal(self, problem: Any) -> str | None:
        if self.num_steps is None:
            return None
        return (
            "With num_steps the result is no optimum, and has no derivative. Use "
            "max_steps, or jax.lax.stop_gradient on the arguments."
        )

    def fields(self, problem: Setup, found: Solution, state: Outcome) -> dict[str, Any]:
        model, point = problem.model, state.point
        return model.multiplier_fields(point.y) | {
            "x": point.x,
            "value": point.value,
            "residual": point.residual,
            "violation": model.by_kind(point.violation),
            "qp_steps": state.qp_steps,
        }

    def differentiate(
        self, problem: Any, found: Solution, state: Outcome
    ) -> dict[str, Any]:
        return differentiate(problem.model(), found, state)


def input_status(model: Model) -> Array:
    """Returns the status that bad bounds or prices call for, or `RUNNING`."""
    lower, upper = model.stated or (model.lower, model.upper)
    price = jnp.zeros_like(lower) if model.price is None else model.price
    empty = (lower > upper) | (lower == jnp.inf) | (upper == -jnp.inf)
    broken = jnp.isnan(lower) | jnp.isnan(upper) | jnp.isnan(price)
    return first_status(
        (broken.any(), Status.NON_FINITE),
        ((price < 0).any(), Status.INVALID_INPUT),
        (empty.any(), Status.INFEASIBLE),
    )


def valid_start(model: Model, x: Array, y: Array | None) -> tuple[Array, Array]:
    """Brings a point within its bounds, and its multipliers within theirs."""
    y = jnp.zeros_like(model.lower) if y is None else y
    y = jnp.where(jnp.isinf(model.bound(y)), 0, y)
    if model.price is not None:
        y = jnp.clip(y, -model.price, model.price)
    return jnp.where(jnp.isfinite(x), jnp.clip(x, model.lb, model.ub), jnp.nan), y


def warm_multipliers(y: Array, status: Array) -> Array:
    """Returns an earlier solve's multipliers, unless it failed."""
    kept = is_among(status, Status.SOLVED, Status.FINISHED, Status.MAX_STEPS)
    return jnp.where(kept, y, 0)


def _move(problem: Setup, state: _State, *, jumps: bool) -> Move:
    """Takes a step, or goes to the point that the second-order test named."""
    model, verdict, search = problem.model, state.verdict, state.search

    def jump() -> Move:
        to = model.trial(verdict.x)
        one = jnp.ones_like(to.value)
        return Move(to, verdict.y, one, 0 * to.c, ~FALSE, 0 * one, search)

    def step() -> Move:
        # Without the tests, no Newton step removes the error that the QP leaves.
        rtol = problem.rtol if jumps else problem.rtol / _REAL_TIME_ACCURACY
        return sqp_step(model, state.scales, state.point, search, rtol)

    return cond(verdict.jump, jump, step) if jumps else step()


def _within_prices(model: Model, verdict: Verdict, left_out: Array) -> Verdict:
    """Restores the soft rows' multipliers. One beyond its price needs another QP."""
    if model.price is None:
        return verdict
    y = verdict.y + left_out
    jump = verdict.jump & (abs(y) <= model.price).all()
    return verdict._replace(y=jnp.clip(y, -model.price, model.price), jump=jump)


class _Expansions(NamedTuple):
    weight: Array  # of f in the next Hessian
    lagrangian: Quadratic
    last: Quadratic


def _expand(
    model: Model, move: Move, like: Quadratic, twice: Array | bool
) -> tuple[Iterate, Quadratic]:
    """Differentiates at the new point and, if `twice`, again without the objective."""
    x, value, c = move.to
    if twice is False:
        found = model.expand(x, move.y, jnp.ones_like(value))
        return Iterate(x, move.y, value, c, found), found

    # A loop, so that the user's Hessian is compiled once.
    def expand(last: _Expansions) -> tuple[_Expansions, Array]:
        first = last.weight == 1
        found = model.expand(
            x, jnp.where(first | ~model.priced, move.y, 0), last.weight
        )
        lagrangian = optax.tree.where(first, found, last.lagrangian)
        return _Expansions(last.weight - 1, lagrangian, found), first & twice

    found = do_while(expand, _Expansions(jnp.ones_like(value), like, like))
    return Iterate(x, move.y, value, c, found.lagrangian), found.last


def _penalties(model: Model, at: Iterate, length: Array, cost: Array) -> Array:
    """A multiple of the multipliers that these costs of the variables suggest."""
    norms = row_norms(at.quadratic, length)
    distance = jnp.minimum(abs(at.c - model.lower), abs(at.c - model.upper))
    # Where a row is nearly flat, its distance from the bound tells its size.
    norms = jnp.maximum(norms, finite_or_zero(distance) / _ALIKE)
    row_cost = _PENALTY_GROWTH * row_mean(at.quadratic, length, cost)
    row_cost *= at.quadratic.reach
    adapted = model.soft & ~model.priced
    return jnp.where(adapted, row_cost / jnp.where(norms > 0, norms, 1), 0)


def _rescale(model: Model, state: _State, at: Iterate) -> tuple[Scales, Array]:
    """Returns new scales, and the penalties with any raised that were far too low."""
    scales, penalty = estimate_scales(model, at, state.scales), state.search.penalty
    wanted = _penalties(
        model, at, scales.length, _objective_terms(at.quadratic, scales)
    )
    return scales, jnp.where(wanted > _ALIKE * penalty, wanted, penalty)


def _objective_terms(quadratic: Quadratic, scales: Scales) -> Array:
    """The most that f changes by over one variable's length, in each block."""
    return block_max(quadratic, scales.block, scales.length * abs(quadratic.gradient))


def _remaining_fraction(model: Model, point: Point, move: Move) -> Array:
    """The fraction of the violation for which the QP paid, and did not remove."""
    remaining = jnp.where(move.remaining > point.row_tolerance, move.remaining, 0)
    penalty = jnp.where(model.soft & ~model.priced, move.search.penalty, 0)
    before, after = (penalty * point.violation).sum(), (penalty * remaining).sum()
    # A new violation counts as settling, and causes no raise by itself.
    return jnp.where(before > 0, after / before, jnp.sign(after) * 0.9)


def _violates_hard_rows(model: Model, point: Point) -> Array:
    return ((point.violation > 0) & ~model.priced).any()


def _settles_infeasible(point: Point, moved: Point) -> Array:
    unchanged = abs(moved.violation - point.violation) <= point.violation / 1000
    return moved.violation.any() & ((moved.stationarity < 0.1) | unchanged.all())


def _needs_higher_penalty(
    state: _State, scales: Scales, moved: Point, remaining: Array, rtol: Array
) -> Array:
    """After the first raises, only if it is the objective that prevents feasibility."""
    allowed = _objective_terms(moved.quadratic, scales)
    allowed += jnp.sqrt(rtol) * moved.cost / 10
    balanced = (abs(moved.dual) * scales.length <= allowed).all(where=moved.involved)
    early = state.raises < _RAISES_BEFORE_PROOF
    settles = _settles_infeasible(state.point, moved) & (remaining > _SETTLING)
    at_once = remaining > jnp.where(early, _EARLY_RAISE, _LATE_RAISE)
    return settles & (early | balanced) | at_once


def _needs_second_order(
    problem: Setup, state: _State, move: Move, moved: Point, still: Array
) -> Array:
    """Whether the first-order test passes, or the QP's steps no longer get it there."""
    point, concave = state.point, move.search.concave
    near = moved.stationarity <= jnp.sqrt(problem.rtol)
    slow = (move.alpha < 1) | (moved.stationarity > point.stationarity / 2)
    # Variables on a saddle never move, and the shift that they need slows the others.
    unmoved = ((moved.x == point.x) & ~problem.model.unused & (moved.terms == 0)).any()
    trapped = (concave > 1) & (concave % jnp.where(unmoved, 2, 2 * _PATIENCE) == 1)
    polishing = near & state.verdict.jump & ~moved.relaxed.any()
    # The QP's barrier can leave a soft row just off its bound. Newton's step does not.
    stuck = ~_violates_hard_rows(problem.model, moved) & (trapped | still | near & slow)
    return moved.passed | polishing | stuck


def _unless_dominated(
    verdict: Verdict, point: Point, least: Summary
) -> tuple[Verdict, Array]:
    """Goes back to an earlier point that is better in every row than a "conflict"."""
    dominated = verdict.infeasible & (least.violation <= point.violation).all()
    dominated &= (2 * least.violation < point.violation).any()
    back = verdict._replace(infeasible=~dominated, jump=dominated, x=least.x, y=least.y)
    return optax.tree.where(dominated, back, verdict), dominated

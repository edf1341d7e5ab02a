"""Sequential quadratic programming whose QPs may violate their rows at a penalty.

Oshin et al., "Deep FlexQP: Accelerated Nonlinear Programming via Deep Unfolding",
arXiv 2512.01565. The line search follows Nocedal and Wright, "Numerical Optimization",
chapters 15 and 18. The settings are ours, as the paper's were not at hand.

To minimize f(x) subject to lower <= c(x) <= upper, take f's gradient g, c's Jacobian J,
and the Lagrangian's exact Hessian made convex, H. With v the distance from the bounds,

    d, y+ = argmin  g'd + d'H d / 2 + sum_i penalty_i v_i(c + J d),
    x <- x + alpha d,    y <- y + alpha (y+ - y),

where alpha passes Armijo's test on the l1 merit function `f + sum_i weight_i v_i(c)`.
That is `sqp_step`. Its QP always has a solution. `_solver.py` runs it, and updates the
scales and the penalties.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
import optax
from jax import Array

from jaxopt_suite._core import FALSE, ZERO, do_while
from jaxopt_suite._numerics import backtrack, largest
from jaxopt_suite.control._sqp._model import Model, Quadratic, Subproblem, Trial
from jaxopt_suite.control._sqp._optimality import Point
from jaxopt_suite.control._sqp._scaling import Scales, block_max, block_sum, row_mean

_ARMIJO = 1e-4  # Nocedal and Wright, section 3.1
_BACKTRACKS = 12
# The step size to try after a step's end had no finite derivatives, as a root has none
# at its bound.
_FRACTION_TO_BOUNDARY = 0.9
# The Hessian's shift grows by this factor until it is convex, and falls by the other
# after a full step.
_SHIFT_GROWTH, _SHIFT_DECAY, _MOST_SHIFTS = 4, 8, 30
# In a control problem the curvature across an active row is at most the first multiple
# of its variables' own. It is then cut by the second, up to the third number of times.
_MOST_STAGED_TRUST, _WEIGHT_GROWTH, _WEIGHT_CUTS = 100, 8, 6
# The merit function is exact if a row's weight exceeds its multiplier. The weight is
# this multiple of it, plus this fraction of the multipliers' size in its block.
_WEIGHT_MARGIN, _LEAST_WEIGHT = 1.5, 0.05
# At a start that minimizes f, only the violation tells what the objective will change
# by: this multiple of its scale, for each unit of relative infeasibility.
_COST_OF_FEASIBILITY = 30
# The QP's tolerance is error^1.5 / 100, for superlinear convergence, and at most this.
_LOOSEST_QP = 1e-3
# The QP's regularization is relative to a curvature of at least the first fraction of
# the cost. In a linear block, the interior point's barrier supplies the second.
_LEAST_CURVATURE, _BARRIER_CURVATURE = 1e-7, 1e-2
# A multiplier above this fraction of its penalty counts as having reached it.
_SATURATION = 0.9
# A step has overshot if its end rises at this fraction of the rate that its start fell.
_OVERSHOOT = 0.7


class Search(NamedTuple):
    """What one step hands to the next. The counts are of steps in a row."""

    penalty: Array  # of each row, infinite if it is hard
    weights: Array  # of the rows in the merit function
    damping: Array  # the first shift to try, relative to the scales
    tightening: Array  # a factor of the QP's tolerance, where large terms hide others
    last_step: Array
    rejected: Array = FALSE  # whether the last step was taken back
    concave: Array = ZERO  # steps whose Hessian needed a larger shift
    failures: Array = ZERO  # steps whose line search failed
    non_finite: Array = ZERO  # steps that led to a NaN
    qp_steps: Array = ZERO  # in all
    sample: Any = None  # as in `Model`


class Move(NamedTuple):
    """The outcome of a step."""

    to: Trial
    y: Array
    alpha: Array
    remaining: Array  # the linearized violations for which the QP paid the penalty
    finite: Array  # whether the full step was
    resolution: Array  # the least change that the line search could notice
    search: Search


def sqp_step(
    model: Model, scales: Scales, point: Point, search: Search, rtol: Array
) -> Move:
    """Solves the QP at a point, and searches along its solution."""
    quadratic, shift, added = convexify(model, scales, point, search.damping)
    vectors = subproblem(model, scales, point, search, rtol)
    qp = _QP(model, scales, point, search, quadratic, vectors)
    tried = _solve_and_correct(qp)
    step, penalty = tried.step, search.penalty
    alpha, trial, accepted = _line_search(qp, tried)

    # The curvature that was added across a row did part of its multiplier's work.
    Jd = quadratic.jvp(step.d)
    y = jnp.clip(
        step.y + added * Jd,
        jnp.where(jnp.isfinite(model.lower), -penalty, 0),
        jnp.where(jnp.isfinite(model.upper), penalty, 0),
    )
    y = point.y + jnp.where(accepted, alpha, 1) * (y - point.y)
    # A step that leads only to NaN says nothing of the multipliers either.
    y = jnp.where(jnp.isfinite(y).all() & (accepted | step.finite), y, point.y)

    weights, change, noise = step.merit
    search = search._replace(
        weights=jnp.where(jnp.isfinite(weights), weights, search.weights),
        damping=_next_damping(qp, shift, step.d, alpha),
        concave=jnp.where(shift > search.damping, search.concave + 1, 0),
        failures=jnp.where(accepted & ~step.qp_failed, 0, search.failures + 1),
        qp_steps=tried.qp_steps,
        sample=tried.sample,
        last_step=trial.x - point.x,
    )
    paid = ((abs(step.y) > _SATURATION * penalty) & ~model.priced).any()
    remaining = (paid & ~model.priced) * model.violation(point.c + Jd)
    # An overflow inside the QP is a failed step, and no fault of the user's functions.
    finite = step.finite | ~jnp.isfinite(step.d.sum() + step.y.sum())
    return Move(trial, y, alpha, remaining, finite, noise + abs(change) / 1000, search)


def convexify(
    model: Model, scales: Scales, point: Point, damping: Array
) -> tuple[Quadratic, Array, Array]:
    """Returns `H + J'WJ + shift D`, which is convex, with that shift and W.

    Curvature across the active rows changes no step that keeps them, so it is added
    first. Near a strict minimum the shift then stays small, and the steps Newton's.
    """
    eps, length, rows = jnp.finfo(damping.dtype).eps, scales.length, point.row_scales
    across = jnp.where(point.active & ~model.exact, 1 / rows.norm**2, 0)
    row_cost = row_mean(point.quadratic, length, scales.cost)
    rounding = 8 * eps * point.quadratic.diagonal()
    # Far from a solution the active rows are a poor guess, and must be easy to leave.
    # Near one they take the place of most of the shift, which would shorten the step.
    most = _MOST_STAGED_TRUST if point.quadratic.staged else eps**-0.3
    trust = jnp.clip(1 / point.error, 10, most)

    def weights(shift: Array) -> Array:
        return trust * jnp.minimum(trust**2 * shift * row_cost, rows.curvature) * across

    def regularized(shift: Array, fraction: float, share: Any = 1) -> Quadratic:
        diagonal = fraction * (shift * scales.cost / length**2 + rounding)
        return point.quadratic.regularized(diagonal, share * weights(shift))

    def attempt(size: Array) -> tuple[Array, Array]:
        shift = jnp.where(size > base, size, damping)
        # Half the shift is a margin against a nearly flat direction.
        return shift, regularized(shift, 0.5).factor()[1]

    # The damping is tried first, and then no shift that the curvature would dwarf.
    least = 1e-6 * largest(point.curvature / scales.cost)
    base = jnp.maximum(damping, least / _SHIFT_GROWTH)
    shift = backtrack(attempt, base, _SHIFT_GROWTH, _MOST_SHIFTS, otherwise=base).trial
    if not point.quadratic.staged:
        return regularized(shift, 1), shift, weights(shift)

    # On a fine grid many rows look active beside the one that is, and W would hold the
    # point of contact in place. So it is cut to about the least that will do.
    def suffices(share: Array) -> tuple[Array, Array]:
        return share, regularized(shift, 0.5, share / 2).factor()[1]

    one = jnp.ones_like(shift)
    least = _WEIGHT_GROWTH**-_WEIGHT_CUTS * one
    tried = backtrack(
        suffices, least, _WEIGHT_GROWTH, _WEIGHT_CUTS, otherwise=one, due=across.any()
    )
    share = jnp.where(tried.done, tried.trial, 1)
    return regularized(shift, 1, share), shift, share * weights(shift)


def subproblem(
    model: Model, scales: Scales, point: Point, search: Search, rtol: Array
) -> Subproblem:
    """Returns the vectors of the QP, with the accuracy that this step needs."""
    quadratic, eps = point.quadratic, jnp.finfo(rtol.dtype).eps
    # A violation says nothing of other blocks, whose QPs would stay inexact with it.
    violated = quadratic.absolute.vjp(point.violation)
    violated = block_max(quadratic, scales.block, violated) > 0
    infeasibility = jnp.minimum(point.infeasibility, violated)
    cost = point.cost + _COST_OF_FEASIBILITY * scales.cost * infeasibility
    row_cost = row_mean(quadratic, scales.length, cost)
    curved = block_max(quadratic, scales.block, quadratic.diagonal()) > 0
    least = cost * jnp.where(curved, _LEAST_CURVATURE, _BARRIER_CURVATURE)
    rows = point.row_scales._replace(
        cost=search.tightening * row_cost,
        curvature=row_mean(
            quadratic, scales.length, jnp.maximum(point.curvature, least)
        ),
    )
    tightest = jnp.maximum(rtol / 5, eps)
    return Subproblem(
        lower=model.lower - point.c,
        upper=model.upper - point.c,
        penalty=search.penalty,
        y=point.y,
        error=jnp.minimum(jnp.minimum(point.error, 1) / search.tightening, 1),
        accuracy=jnp.clip(point.stationarity**1.5 / 100, tightest, _LOOSEST_QP),
        length=scales.length,
        cost=search.tightening * cost,
        row_scales=rows,
        cost_unit=jnp.maximum(point.curvature, scales.cost),
    )


class _QP(NamedTuple):
    """One step's QP, and where it was made."""

    model: Model
    scales: Scales
    point: Point
    search: Search
    quadratic: Quadratic
    vectors: Subproblem


class _Merit(NamedTuple):
    """The merit function of one step."""

    weights: Array  # of the rows
    change: Array  # that the QP predicts
    noise: Array  # a rise that counts as none


def _merit(qp: _QP, d: Array, y: Array) -> _Merit:
    """Chooses weights for which d is a direction of descent."""
    model, scales, point, search, quadratic, vectors = qp
    absolute, length = point.quadratic.absolute, scales.length
    before, linearized = model.violation(point.c), point.c + quadratic.jvp(d)
    typical = block_max(quadratic, scales.block, length * absolute.vjp(abs(y)))
    least = _LEAST_WEIGHT * search.tightening * row_mean(quadratic, length, typical)
    needed = _WEIGHT_MARGIN * abs(y) + least / point.row_scales.norm
    # Powell's rule: a weight rises at once, and falls halfway.
    weights = jnp.maximum(needed, (search.weights + needed) / 2)
    weights = jnp.minimum(weights, search.penalty)
    change = (quadratic.gradient * d).sum()
    change += (weights * (model.violation(linearized) - before)).sum()
    # The QP need not be convex across the exact rows, so those may need more.
    defect = jnp.where(model.exact, before, 0).sum()
    lacking = jnp.clip(-(d * quadratic.hvp(d)).sum(), 0, jnp.maximum(change, 0))
    extra = jnp.where(defect > 0, 2 * lacking / defect, 0)

    # An inexact QP keeps a distance from the bounds, which is no fault of the step.
    gap = (abs(y) * model.slack(linearized, y)).sum()
    gap = jnp.minimum(gap, vectors.accuracy * vectors.row_scales.cost.sum())
    of_rows = (weights * (absolute.jvp(abs(point.x)) + before)).sum()
    of_gradient = (absolute.gradient * abs(point.x)).sum()
    terms = 10 * abs(point.value) + 4 * of_rows + of_gradient
    noise = jnp.finfo(d.dtype).eps * terms + gap
    return _Merit(weights + extra * model.exact, change - extra * defect, noise)


def _passes_armijo(qp: _QP, merit: _Merit, trial: Trial, alpha: Array | int) -> Array:
    violation = qp.model.violation(trial.c) - qp.model.violation(qp.point.c)
    rise = (merit.weights * violation).sum() + (trial.value - qp.point.value)
    allowed = _ARMIJO * alpha * jnp.minimum(merit.change, 0) + merit.noise
    return (rise <= allowed) & jnp.isfinite(rise)


class _Step(NamedTuple):
    """The solution of the QP."""

    d: Array
    y: Array
    merit: _Merit
    finite: Array = ~FALSE
    qp_failed: Array = FALSE  # whether it spent its budget, and returned its start


class _Attempts(NamedTuple):
    step: _Step
    d: Array  # of the last solve, which may be the correction
    y: Array
    trial: Trial
    qp_steps: Array
    sample: Any
    accepted: Array = FALSE
    count: Array = ZERO


def _solve_and_correct(qp: _QP) -> _Attempts:
    """Solves the QP and, if its full step is refused, its second-order correction.

    That is the same QP with the rows moved by what their linearization missed. A QP
    that failed would do so at every step, and gets a cold start instead.
    """
    model, point = qp.model, qp.point

    def solve(last: _Attempts) -> tuple[_Attempts, Array]:
        c = last.trial.c - qp.quadratic.jvp(last.d)
        guess = jnp.where(last.step.qp_failed, 0, last.y)
        moved = qp.vectors._replace(
            lower=model.lower - c, upper=model.upper - c, y=guess
        )
        d, y, steps = model.solve(qp.quadratic, moved)
        trial = model.trial(point.x + d)
        finite = jnp.isfinite(trial.value + trial.c.sum() + y.sum())
        spent = model.budget is not None and steps >= model.budget
        failed = (d == 0).all() & (y == guess).all() & spent
        step = _Step(d, jnp.where(failed, point.y, y), _merit(qp, d, y), finite, failed)
        step = optax.tree.where(
            (last.count == 0) | last.step.qp_failed, step, last.step
        )
        accepted = _passes_armijo(qp, step.merit, trial, 1) & ~step.qp_failed
        count, steps = last.count + 1, last.qp_steps + steps
        again = ~accepted & step.finite & (count < 2)
        sample = model.record(last.sample, qp.quadratic, moved)
        return _Attempts(step, d, y, trial, steps, sample, accepted, count), again

    d, zero = jnp.zeros_like(point.x), jnp.zeros_like(point.value)
    blank = _Step(d, point.y, _Merit(qp.search.weights, zero, zero))
    so_far = qp.search.qp_steps, qp.search.sample
    return do_while(solve, _Attempts(blank, d, point.y, point.trial, *so_far))


def _line_search(qp: _QP, tried: _Attempts) -> tuple[Array, Trial, Array]:
    """Backtracks along the arc of the step and its correction.

    Returns alpha, the point to go to, and whether one was accepted.
    """
    d, length, rejected = tried.step.d, qp.scales.length, qp.search.rejected
    correction = tried.d - d
    correction = jnp.where(largest(correction) <= largest(d), correction, 0)

    def attempt(alpha: Array) -> tuple[Trial, Array]:
        trial = qp.model.trial(qp.point.x + (alpha * d + alpha**2 * correction))
        return trial, _passes_armijo(qp, tried.step.merit, trial, alpha)

    # The merit function's weights change, so it can accept a step that undoes the last.
    cycles = 10 * largest((d + qp.search.last_step) / length) < largest(d / length)
    cut = ~tried.accepted | rejected | cycles
    first = jnp.where(rejected, _FRACTION_TO_BOUNDARY, 0.5).astype(d.dtype)
    alpha, trial, accepted, _ = backtrack(
        attempt, first, 0.5, _BACKTRACKS + rejected, otherwise=tried.trial, due=cut
    )
    trial = optax.tree.where(accepted, trial, qp.point.trial)
    return jnp.where(cut, alpha, 1), trial, accepted


def _next_damping(qp: _QP, shift: Array, d: Array, alpha: Array) -> Array:
    """After a short step, about the shift that would have given its length."""
    square = (qp.scales.cost * (d / qp.scales.length) ** 2).sum()
    curvature = abs((d * qp.quadratic.hvp(d)).sum()) / square
    wanted = jnp.where(alpha < 0.5, curvature / alpha / _SHIFT_DECAY, 0)
    full = alpha >= _FRACTION_TO_BOUNDARY
    damping = jnp.where(full, shift / _SHIFT_DECAY, jnp.fmax(2 * shift, wanted))
    return jnp.maximum(damping, jnp.finfo(d.dtype).eps ** 2)


def overshoot(
    scales: Scales, point: Point, moved: Point, move: Move, rtol: Array
) -> Array:
    """Returns the damping that would have spared a block a step far too long, or 0.

    The merit function is blind to a block beside a far larger one, or a large constant.
    The slopes at both ends of the step still show if it went well past its minimum.
    """
    d, quadratic = moved.x - point.x, point.quadratic

    def total(values: Array) -> Array:
        return block_sum(quadratic, scales.block, values)

    before = total((quadratic.gradient + quadratic.vjp(moved.y)) * d)
    long = abs(d) > jnp.sqrt(rtol) * scales.length + 10 * moved.x_tolerance
    unseen = (before < 0) & (-before < move.resolution) & long
    past = unseen & (total(moved.dual * d) > -_OVERSHOOT * before)
    square = total(scales.cost * (d / scales.length) ** 2)
    return largest(jnp.where(past, 4 * before / square, 0))

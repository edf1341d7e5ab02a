"""Elastic SQP with a line search on the l1 merit function, on any `Model`.

Each step solves the QP of the Lagrangian's exact Hessian, in which a soft row may be
broken at a price, so it always has a solution. The price rises while the iterates
settle at a point that is not feasible.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
import optax
from jax import Array

from jaxopt_suite._core import (
    Report,
    Solution,
    Status,
    first_status,
    iterate,
    while_loop,
)
from jaxopt_suite._kernels import vary_like
from jaxopt_suite._numerics import largest
from jaxopt_suite.control._model import Model, Quadratic, Subproblem, violation
from jaxopt_suite.control._optimality import Point, Scales, measure, row_norms

_ARMIJO = 1e-4
_BACKTRACKS = 12
_PATIENCE = 6  # failed line searches in a row
_SPOILED = 25  # steps in a row that would lead to a NaN


class Result(NamedTuple):
    """What a solve finds beside its `Solution`."""

    y: Array
    violation: Array
    held: Array
    compliance: Array  # what makes dependent held rows solvable, in a derivative
    qp_steps: Array


class _Summary(NamedTuple):
    """What a result needs of a point."""

    total: Array  # of the violations
    x: Array
    y: Array
    value: Array
    residual: Array
    broken: Array


class _State(NamedTuple):
    point: Point
    least: _Summary  # of the least-violating point
    penalty: Array
    weights: Array  # of the rows in the merit function
    damping: Array
    failures: Array
    spoiled: Array
    qp_steps: Array


def convexify(
    model: Model, point: Point, damping: Array
) -> tuple[Quadratic, Array, Array]:
    """Returns a convex QP, with the shift and the rows' weights that it took.

    Curvature across the held rows changes no step that keeps them held, so it is added
    first. Near a strict minimum the shift then stays small, and the steps Newton's.
    """
    size, eps = largest(point.quadratic.hessian), jnp.finfo(damping.dtype).eps
    usable = point.held & ~model.exact & (point.norms > eps)
    across = jnp.where(usable, 1 / point.norms**2, 0)

    # Far from a solution the held rows are a poor guess, and must stay easy to leave.
    error = jnp.maximum(point.stationarity, point.infeasibility)
    trust = jnp.clip(1 / error, 10, eps**-0.3)

    def weights(shift: Array) -> Array:
        return trust * jnp.minimum(100 * shift, size) * across

    def attempt(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        shift = jnp.where(carry[2] > 0, jnp.maximum(4 * carry[0], 1e-6 * size), damping)
        # Half the shift is a margin against a nearly flat direction.
        convex = point.quadratic.stiffened(shift / 2, weights(shift)).is_convex()
        return shift, convex, carry[2] + 1

    shift, _, _ = while_loop(
        lambda carry: ~carry[1] & (carry[2] < 30),
        attempt,
        (damping, jnp.bool_(False), jnp.int32(0)),
        point,
    )
    return point.quadratic.stiffened(shift, weights(shift)), shift, weights(shift)


class _Trial(NamedTuple):
    x: Array
    value: Array
    rows: Array


class _Prices(NamedTuple):
    """The merit function of one step."""

    weights: Array  # of the rows
    change: Array  # that the QP predicts
    noise: Array  # a rise that counts as none


class _Step(NamedTuple):
    d: Array
    y: Array
    prices: _Prices
    finite: Array
    futile: Array  # whether the QP spent its budget, and gave back its start


class _Attempts(NamedTuple):
    count: Array
    accepted: Array
    trial: _Trial
    first: _Step
    d: Array  # of the last attempt
    y: Array
    qp_steps: Array


def _step(model: Model, scales: Scales, state: _State) -> _State:
    point, eps = state.point, jnp.finfo(state.damping.dtype).eps
    quadratic, shift, stiffness = convexify(model, point, state.damping)
    penalty = jnp.where(model.soft, state.penalty, jnp.inf)
    error = jnp.minimum(jnp.maximum(point.stationarity, point.infeasibility), 1)
    # At a start that minimizes the objective, only the violation tells of the forces.
    force = point.force + 30 * scales.unit * jnp.minimum(point.infeasibility, 1)
    accuracy = jnp.clip(point.stationarity**1.5 / 100, scales.rtol / 5, 1e-3)
    # Once the largest entries have settled, the QP must resolve the small ones.
    hidden = (error <= scales.rtol) & (point.entrywise > point.stationarity)
    force *= jnp.where(hidden, point.stationarity / point.entrywise, 1)
    error = jnp.where(hidden, jnp.clip(point.entrywise, error, 1), error)
    now = violation(model, point.rows)

    def attempt(move: Array) -> _Trial:
        x = jnp.clip(point.x + move, model.lb, model.ub)
        return _Trial(x, *model.evaluate(x))

    def prices(d: Array, y: Array) -> _Prices:
        rows = point.rows + quadratic.rows(d)
        needed = 1.5 * abs(y) + 0.05 * largest(y * point.norms) / (point.norms + 1e-3)
        weights = jnp.maximum(needed, (state.weights + needed) / 2)
        weights = jnp.minimum(weights, penalty)
        slope = (quadratic.gradient * d).sum()
        change = slope + (weights * (violation(model, rows) - now)).sum()
        # The QP need not be convex across the exact rows, so those may need more.
        defect = jnp.where(model.exact, now, 0).sum()
        lacking = jnp.clip(-(d * quadratic.curve(d)).sum(), 0, jnp.maximum(change, 0))
        extra = jnp.where(defect > 0, 2 * lacking / defect, 0)
        # An inexact QP keeps a distance from the bounds, which is no fault of the step.
        slack = jnp.where(y > 0, model.upper - rows, rows - model.lower)
        gap = jnp.where(y == 0, 0, abs(y) * jnp.maximum(slack, 0)).sum()
        gap = jnp.minimum(gap, len(y) * accuracy * force)
        terms = point.quadratic.map_entries(abs).rows(abs(point.x)) + now
        noise = 10 * eps * (abs(point.value) + (weights * terms).sum()) + gap
        return _Prices(weights + extra * model.exact, change - extra * defect, noise)

    def accepts(trial: _Trial, length: Any, priced: _Prices) -> Array:
        weights, change, noise = priced
        rise = (weights * (violation(model, trial.rows) - now)).sum()
        rise += trial.value - point.value
        allowed = _ARMIJO * length * jnp.minimum(change, 0) + noise
        return (rise <= allowed) & jnp.isfinite(rise)

    # The step and then, if it is refused, its second-order correction: the same QP
    # with the rows moved by what their linearization missed. A futile QP would be so
    # at every step, and gets a cold start instead.
    def solve(last: _Attempts) -> _Attempts:
        rows = last.trial.rows - quadratic.rows(last.d)
        bounds = model.lower - rows, model.upper - rows
        guess = jnp.where(last.first.futile, 0, last.y)
        task = Subproblem(*bounds, penalty, guess, error, accuracy, force)
        d, y, steps = model.solve(quadratic, task)
        trial = attempt(d)
        finite = jnp.isfinite(trial.value + trial.rows.sum() + y.sum())
        spent = model.budget is not None and steps >= model.budget
        futile = (d == 0).all() & (y == guess).all() & spent
        step = _Step(d, jnp.where(futile, point.y, y), prices(d, y), finite, futile)
        fresh = (last.count == 0) | last.first.futile
        first = optax.tree.where(fresh, step, last.first)
        accepted = accepts(trial, 1, first.prices) & ~first.futile
        return _Attempts(
            last.count + 1, accepted, trial, first, d, y, last.qp_steps + steps
        )

    zero, nothing = jnp.zeros_like(point.x), jnp.zeros_like(point.value)
    stay = _Trial(point.x, point.value, point.rows)
    free = _Prices(state.weights, nothing, nothing)
    blank = _Step(zero, point.y, free, jnp.bool_(True), jnp.bool_(False))
    tried = while_loop(
        lambda last: ~last.accepted & (last.count < 2) & last.first.finite,
        solve,
        _Attempts(
            jnp.int32(0), jnp.bool_(False), stay, blank, zero, point.y, state.qp_steps
        ),
    )
    d, y, priced, finite, futile = tried.first
    bend = tried.d - d
    bend = jnp.where(largest(bend) <= largest(d), bend, 0)

    def backtrack(carry: tuple[Any, ...]) -> tuple[Any, ...]:
        length = carry[0] / 2
        trial = attempt(length * d + length**2 * bend)
        return length, accepts(trial, length, priced), trial

    length, done, trial = while_loop(
        lambda carry: ~carry[1] & (carry[0] > 0.5**_BACKTRACKS),
        backtrack,
        (nothing + 1, tried.accepted, tried.trial),
    )
    trial = optax.tree.where(done, trial, stay)
    change = quadratic.rows(d)
    y = jnp.clip(
        y + stiffness * change,
        jnp.where(jnp.isfinite(model.lower), -penalty, 0),
        jnp.where(jnp.isfinite(model.upper), penalty, 0),
    )
    y = point.y + jnp.where(done, length, 1) * (y - point.y)
    y = jnp.where(jnp.isfinite(y).all(), y, point.y)
    expanded = model.expand(trial.x, y)
    moved = measure(model, scales, trial.x, y, trial[1:], expanded, state.penalty)

    # A higher price, if the QP left rows broken and the iterates settle or get worse.
    left = jnp.where(model.soft, violation(model, point.rows + change), 0).sum()
    before = jnp.where(model.soft, now, 0).sum()
    stuck = (moved.stationarity < 0.1) & (left > 0.5 * before) | (left > 1.1 * before)
    stuck &= (model.soft & (moved.broken > 0) & (abs(y) > 0.9 * state.penalty)).any()
    stuck &= ~_priced_out(scales, moved, state.penalty)

    size = jnp.maximum(largest(expanded.hessian), eps * scales.unit)
    # After a short step, the shift that would have given its length.
    bent = abs((d * quadratic.curve(d)).sum()) / (d * d).sum()
    damping = jnp.fmax(2 * shift, jnp.where(length < 0.5, bent / length / 8, 0))
    damping = jnp.where(length == 1, shift / 8, damping)
    summary = _summary(moved)
    better = summary.total <= state.least.total * (1 + jnp.sqrt(eps))
    usable = jnp.isfinite(moved.residual)
    return _State(
        optax.tree.where(usable, moved, point),
        optax.tree.where(better & usable, summary, state.least),
        jnp.where(stuck, 10 * state.penalty, state.penalty),
        jnp.where(jnp.isfinite(priced.weights), priced.weights, state.weights),
        jnp.maximum(damping, 4 * eps * size),
        jnp.where(done & usable & ~futile, 0, state.failures + 1),
        jnp.where(finite & usable, 0, state.spoiled + 1),
        tried.qp_steps,
    )


def _priced_out(scales: Scales, point: Point, penalty: Array) -> Array:
    """Whether the price dwarfs the objective on every row that is broken."""
    reach = point.norms + point.broken / (1 + largest(point.x))
    reach = reach.min(where=point.broken > 0, initial=jnp.inf)
    pull = jnp.maximum(scales.unit, largest(point.quadratic.gradient))
    return penalty * reach >= pull / jnp.sqrt(jnp.finfo(pull.dtype).eps)


def _summary(point: Point) -> _Summary:
    total = point.broken.sum()
    return _Summary(total, point.x, point.y, point.value, point.residual, point.broken)


def warm_multipliers(model: Model, y: Array, status: Array) -> Array:
    """Keeps of an earlier solve's multipliers what this problem can use."""
    bounded = jnp.isfinite(jnp.where(y > 0, model.upper, model.lower))
    return jnp.where(bounded & (status <= Status.MAX_STEPS), y, 0)


def start(
    model: Model, x: Array, y: Array, rtol: Array, atol: Array
) -> tuple[_State, Scales]:
    """Returns the first state, and the scales that the solve keeps."""
    eps = jnp.finfo(x.dtype).eps
    x = jnp.where(jnp.isfinite(x), jnp.clip(x, model.lb, model.ub), jnp.nan)
    evaluated = model.evaluate(x)
    # Under `shard_map`, a gradient in an x that all devices share would be their sum.
    x, y = vary_like((x, y), evaluated, x, y, rtol, atol)
    quadratic = model.expand(x, y)
    unit = jnp.maximum(largest(quadratic.gradient), largest(quadratic.hessian) / 10)
    flat = unit == 0
    sizes = quadratic.map_entries(abs)
    units = jnp.maximum(sizes.gradient, sizes.curve(jnp.ones_like(x)) / 10)
    floor = jnp.where(flat, rtol, eps**1.5 * unit)
    scales = Scales(rtol, atol, jnp.where(flat, 1, unit), units, floor)
    norms = jnp.where(model.soft, row_norms(quadratic), 0)
    typical = norms.sum() / jnp.maximum((norms > 0).sum(), 1).astype(x.dtype)
    penalty = 10 * scales.unit / jnp.where(typical > eps, typical, 1)
    penalty = jnp.maximum(penalty, 2 * largest(jnp.where(model.soft, y, 0)))
    point = measure(model, scales, x, y, evaluated, quadratic, penalty)
    count = jnp.int32(0)
    damping = scales.unit * jnp.minimum(point.stationarity + point.infeasibility, 1)
    damping = jnp.maximum(damping / 5, 4 * eps * scales.unit)
    weights = jnp.zeros_like(y)
    state = _State(
        point, _summary(point), penalty, weights, damping, count, count, count
    )
    return vary_like(state, state), scales


def minimize(
    model: Model,
    x: Array,
    y: Array,
    rtol: Array,
    atol: Array,
    *,
    any_point: Array | bool = False,
    **options: Any,
) -> tuple[Solution, Result]:
    """Solves from a start. Not differentiable; `options` go to `iterate`.

    With `any_point`, the first feasible iterate counts as the solution.
    """
    first, scales = start(model, x, y, rtol, atol)
    eps = jnp.finfo(x.dtype).eps
    far = (1 + largest(first.point.x)) / eps**0.75
    bounds = jnp.concatenate([model.lower, model.upper])
    empty = (model.lb > model.ub) | (model.lb == jnp.inf) | (model.ub == -jnp.inf)

    def report(state: _State) -> Report:
        point = state.point
        feasible, settled = point.infeasibility <= rtol, point.entrywise <= rtol
        stalled = state.failures >= _PATIENCE
        priced_out = ~feasible & _priced_out(scales, point, state.penalty)
        conflict = priced_out & (point.stationarity <= jnp.sqrt(rtol))
        # A slight violation that the QP can mend below its price is no conflict.
        conflict &= ((point.broken > 0) & (abs(point.y) > state.penalty / 2)).any()
        status = first_status(
            (jnp.isnan(bounds).any(), Status.NON_FINITE),
            (~((rtol >= 0) & (atol >= 0)), Status.INVALID_INPUT),
            (empty.any(), Status.INFEASIBLE),
            (state.spoiled >= jnp.where(stalled, 1, _SPOILED), Status.NON_FINITE),
            (feasible & (largest(point.x) > far), Status.UNBOUNDED),
            (conflict & (state.least.total > 0), Status.INFEASIBLE),
            (stalled | conflict, Status.STALLED),
        )
        passed = jnp.where(feasible & (settled | any_point), point.residual, -1)
        return Report((), point.value, point.residual, passed, status)

    found, last = iterate(lambda s: _step(model, scales, s), report, first, **options)
    point = last.point
    gave_up = (found.status == Status.INFEASIBLE) | (found.status == Status.STALLED)
    gave_up &= last.least.total < point.broken.sum()
    _, x, y, value, residual, broken = optax.tree.where(
        gave_up, last.least, _summary(point)
    )
    x, y = (jnp.where(jnp.isfinite(a), a, 0) for a in (x, y))
    stiffness = largest(point.quadratic.hessian) + scales.unit
    compliance = 10 * eps * (point.norms**2 + eps) / stiffness
    return (
        Solution(x, value, found.status, found.steps, residual, found.history),
        Result(y, broken, point.held, compliance, last.qp_steps),
    )

"""One step of the elastic SQP: a convex QP, and a line search on the l1 merit function.

The QP has the Lagrangian's exact Hessian. In it a soft row may be broken at a penalty,
so it always has a solution.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
import optax
from jax import Array

from jaxopt_suite._core import while_loop
from jaxopt_suite._numerics import largest
from jaxopt_suite.control._model import Model, Quadratic, Subproblem, violation
from jaxopt_suite.control._optimality import Point
from jaxopt_suite.control._scaling import Scales, block_max, block_sum, row_mean

_ARMIJO = 1e-4
_BACKTRACKS = 12
# The share of a step that is tried after its end had no finite derivatives, as a root
# has none at its bound.
_FRACTION_TO_BOUNDARY = 0.9


class Search(NamedTuple):
    """What one step hands to the next."""

    penalty: Array  # of each row, infinite if it is hard
    weights: Array  # of the rows in the merit function
    damping: Array  # relative to the scales
    focus: Array  # tightens the QP's tolerance, where large terms hide small ones
    concave: Array  # steps in a row whose Hessian needed a larger shift
    failures: Array  # line searches in a row
    spoiled: Array  # steps in a row that would lead to a NaN
    retreat: Array  # whether the last step was taken back
    qp_steps: Array
    last_step: Array


class Move(NamedTuple):
    """The outcome of a step."""

    x: Array
    y: Array
    value: Array
    rows: Array
    length: Array  # the share of the QP's step that was taken
    left: Array  # the violations for which the QP paid the penalty
    finite: Array  # whether the whole step was
    resolution: Array  # the least change that the line search could notice
    search: Search


def convexify(
    model: Model, scales: Scales, point: Point, damping: Array
) -> tuple[Quadratic, Array, Array]:
    """Returns a convex QP, with the relative shift and the rows' weights that it took.

    Curvature across the active rows changes no step that keeps them, so it is added
    first. Near a strict minimum the shift then stays small, and the steps Newton's.
    """
    eps, length, rows = jnp.finfo(damping.dtype).eps, scales.length, point.row_scales
    across = jnp.where(point.active & ~model.exact, 1 / rows.norm**2, 0)
    row_cost = row_mean(point.quadratic, length, scales.cost)
    rounding = 8 * eps * point.quadratic.diagonal()
    least = 1e-6 * largest(point.curvature / scales.cost)

    # Far from a solution the active rows are a poor guess, and must be easy to leave.
    # Near one they take the place of most of the shift, which would shorten the step.
    error = jnp.maximum(point.stationarity, point.infeasibility)
    trust = jnp.clip(1 / error, 10, eps**-0.3)

    def weights(shift: Array) -> Array:
        return trust * jnp.minimum(trust**2 * shift * row_cost, rows.curvature) * across

    def stiffened(shift: Array, share: float) -> Quadratic:
        diagonal = share * (shift * scales.cost / length**2 + rounding)
        return point.quadratic.stiffened(diagonal, weights(shift))

    def attempt(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        shift = jnp.where(carry[2] > 0, jnp.maximum(4 * carry[0], least), damping)
        # Half the shift is a margin against a nearly flat direction.
        return shift, stiffened(shift, 0.5).factor()[1], carry[2] + 1

    shift, _, _ = while_loop(
        lambda carry: ~carry[1] & (carry[2] < 30),
        attempt,
        (damping, jnp.bool_(False), jnp.int32(0)),
    )
    return stiffened(shift, 1), shift, weights(shift)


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


def take_step(
    model: Model, scales: Scales, point: Point, state: Search, rtol: Array
) -> Move:
    """Solves the QP at a point, and searches along its solution."""
    eps, penalty = jnp.finfo(rtol.dtype).eps, state.penalty
    quadratic, shift, stiffness = convexify(model, scales, point, state.damping)
    error = jnp.minimum(jnp.maximum(point.stationarity, point.infeasibility), 1)
    sizes, norms = point.quadratic.map_entries(abs), point.row_scales.norm
    # At a start that minimizes the objective, only the violation tells of the costs.
    # It says nothing of other blocks, whose QPs would stay inexact as long as it lasts.
    infeasible = block_max(quadratic, scales.block, sizes.columns(point.broken)) > 0
    cost = point.cost + 30 * scales.cost * jnp.minimum(point.infeasibility, infeasible)
    row_cost = row_mean(point.quadratic, scales.length, cost)
    units = (
        scales.length,
        state.focus * cost,
        point.row_scales._replace(cost=state.focus * row_cost),
    )
    accuracy = jnp.clip(point.stationarity**1.5 / 100, jnp.maximum(rtol / 5, eps), 1e-3)
    error = jnp.minimum(error / state.focus, 1)
    now = violation(model, point.rows)

    def attempt(move: Array) -> _Trial:
        x = jnp.clip(point.x + move, model.lb, model.ub)
        return _Trial(x, *model.evaluate(x))

    def prices(d: Array, y: Array) -> _Prices:
        rows = point.rows + quadratic.rows(d)
        forces = block_max(
            quadratic, scales.block, scales.length * sizes.columns(abs(y))
        )
        needed = (
            1.5 * abs(y)
            + 0.05 * state.focus * row_mean(quadratic, scales.length, forces) / norms
        )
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
        gap = jnp.where(y == 0, 0, abs(y) * jnp.maximum(slack, 0))
        gap = jnp.minimum(gap.sum(), accuracy * state.focus * row_cost.sum())
        terms = (weights * (sizes.rows(abs(point.x)) + now)).sum()
        noise = (
            eps
            * (
                10 * abs(point.value)
                + 4 * terms
                + (sizes.gradient * abs(point.x)).sum()
            )
            + gap
        )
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
        task = Subproblem(*bounds, penalty, guess, error, accuracy, *units)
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

    # The merit function's weights change, so it can accept a step that undoes the last.
    undone = largest((d + state.last_step) / scales.length)
    cycles = 10 * undone < largest(d / scales.length)
    length, done, trial = while_loop(
        lambda carry: ~carry[1] & (carry[0] > 0.5**_BACKTRACKS),
        backtrack,
        (
            jnp.where(state.retreat, nothing + 2 * _FRACTION_TO_BOUNDARY, 1),
            tried.accepted & ~state.retreat & ~cycles,
            tried.trial,
        ),
    )
    trial = optax.tree.where(done, trial, stay)
    change = quadratic.rows(d)
    y = jnp.clip(
        y + stiffness * change,
        jnp.where(jnp.isfinite(model.lower), -penalty, 0),
        jnp.where(jnp.isfinite(model.upper), penalty, 0),
    )
    y = point.y + jnp.where(done, length, 1) * (y - point.y)
    # A step that leads only to NaN says nothing of the multipliers either.
    y = jnp.where(jnp.isfinite(y).all() & (done | finite), y, point.y)

    # After a short step, the shift that would have given its length.
    bent = (
        abs((d * quadratic.curve(d)).sum())
        / (scales.cost * (d / scales.length) ** 2).sum()
    )
    damping = jnp.fmax(2 * shift, jnp.where(length < 0.5, bent / length / 8, 0))
    damping = jnp.where(length >= _FRACTION_TO_BOUNDARY, shift / 8, damping)
    state = state._replace(
        weights=jnp.where(jnp.isfinite(priced.weights), priced.weights, state.weights),
        damping=jnp.maximum(damping, eps**2),
        concave=jnp.where(shift > state.damping, state.concave + 1, 0),
        failures=jnp.where(done & ~futile, 0, state.failures + 1),
        qp_steps=tried.qp_steps,
        last_step=trial.x - point.x,
    )
    paid = (abs(tried.first.y) > 0.9 * penalty).any()
    left = paid * violation(model, point.rows + change)
    resolution = priced.noise + abs(priced.change) / 1000
    # An overflow inside the QP is a failed step, and no fault of the user's functions.
    finite |= ~jnp.isfinite(d.sum() + tried.first.y.sum())
    return Move(
        trial.x, y, trial.value, trial.rows, length, left, finite, resolution, state
    )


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

    before = total((quadratic.gradient + quadratic.columns(moved.y)) * d)
    long = abs(d) > jnp.sqrt(rtol) * scales.length + 10 * moved.x_tolerance
    unseen = (before < 0) & (-before < move.resolution) & long
    past = unseen & (total(moved.slope * d) > -0.7 * before)
    return largest(
        jnp.where(past, 4 * before / total(scales.cost * (d / scales.length) ** 2), 0)
    )

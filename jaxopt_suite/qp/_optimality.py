"""The stopping test, and the certificates that there is no solution."""

from typing import NamedTuple

import jax.numpy as jnp
import optax
from jax import Array

from jaxopt_suite._core import Status, first_status
from jaxopt_suite._numerics import summarize
from jaxopt_suite.qp._arrays import finite_or_zero
from jaxopt_suite.qp._precision import precision_of
from jaxopt_suite.qp._problem import Problem

# A row's state, signed by the side of its interval: positive for the upper one.
HELD, SATURATED = 1, 2
# A residual's own terms may all vanish, so they count as at least this share of the
# largest ones.
_LEAST_SHARE = 1e-3


class Point(NamedTuple):
    """A primal and dual point of a scaled problem, with what the test says of it."""

    x: Array
    y: Array
    rows: Array  # C x
    violation: Array  # signed, and 0 where it is within the tolerance
    residuals: Array  # primal, dual and gap, in the user's units
    errors: Array  # the same as multiples of their tolerances
    error: Array  # the largest of those: the test passes at 1 or less
    objective: Array  # without the penalties
    pull: Array  # the size of the terms of the dual residual


def _support(problem: Problem, y: Array) -> Array:
    """For each row, the largest `y_i v` for v in its interval."""
    return y * finite_or_zero(jnp.where(y > 0, problem.upper, problem.lower))


def _admissible(problem: Problem, y: Array, limit: Array) -> Array:
    low = jnp.where(jnp.isfinite(problem.lower), -limit, 0)
    return jnp.clip(y, low, jnp.where(jnp.isfinite(problem.upper), limit, 0))


def measure(problem: Problem, x: Array, y: Array) -> Point:
    """Tests the primal residual, the dual residual and the duality gap.

    Each entry may be `atol`, in the user's units, plus `rtol` times the size of its own
    terms, plus what rounding leaves of it (unless `rtol` is less). So a large row or
    variable hides no error in a small one.
    """
    form, rtol, atol = problem.form, problem.rtol, problem.atol
    info = jnp.finfo(x.dtype)
    noise, floor = (jnp.minimum(rtol, a) for a in precision_of(x)[1:3])
    y = _admissible(problem, y, problem.penalty)
    rows, curve, push = form.rows(x), form.hessian(x), form.columns(y)
    terms = jnp.maximum(jnp.maximum(abs(curve), abs(push)), abs(problem.q))
    unit = problem.x_unit
    size, pull, given_size, given_pull, drive = summarize(
        largest_of=[x, terms, x * unit, terms / unit, problem.q]
    )
    row_size, force = summarize(largest_of=[rows, y])

    magnitudes = form.map_entries(abs)
    row_terms = magnitudes.rows(abs(x))
    dual_terms = (
        magnitudes.hessian(abs(x)) + abs(problem.q) + magnitudes.columns(abs(y))
    )

    def allowed(own: Array, largest: Array) -> Array:
        return rtol * jnp.minimum(largest, own + _LEAST_SHARE * largest)

    extent = jnp.full_like(rows, jnp.maximum(size, row_size))
    if form.box:
        extent = extent.at[-len(x) :].min(given_size / unit)
    row_noise = noise * row_terms + floor * (1 + size)
    row_tolerance = atol / problem.row_unit + allowed(row_terms, extent) + row_noise
    excess = rows - jnp.clip(rows, problem.lower, problem.upper)
    violation = jnp.where(abs(excess) > row_tolerance, excess, 0)
    hard = jnp.isinf(problem.penalty)
    primal = jnp.where(hard, excess, 0)

    # Without q all terms may vanish, and then only the scaling says what is small.
    # The cap keeps a point that runs off to infinity from passing as rounding.
    dual_noise = noise * dual_terms + floor * (problem.curvature * size + force)
    dual_noise = jnp.minimum(dual_noise, 0.01 * pull)
    dual_noise += jnp.where(drive > 0, floor * drive, noise)
    dual_unit = problem.cost_unit / unit
    dual_tolerance = atol / dual_unit + allowed(
        dual_terms, jnp.minimum(pull, given_pull * unit)
    )
    dual = curve + problem.q + push

    support = _support(problem, y)
    slack = support - y * rows + jnp.where(hard, 0, problem.penalty) * abs(violation)
    dual_tolerance += dual_noise + info.tiny
    *of_columns, quadratic, linear, stationary, x_noise = summarize(
        largest_of=[dual * dual_unit, dual / dual_tolerance],
        sums_of=[x * curve, x * problem.q, x * dual, abs(x) * dual_noise],
    )
    *of_rows, bound, slack, y_noise = summarize(
        largest_of=[primal * problem.row_unit, primal / (row_tolerance + info.tiny)],
        sums_of=[support, slack, abs(y) * row_noise],
    )
    cost = jnp.maximum(jnp.maximum(abs(quadratic), abs(linear)), abs(bound))
    # A gap under the rounding of its terms is luck, and would not survive a recount.
    gap = abs(stationary + slack) + 2 * info.eps * cost
    gap_tolerance = atol / problem.cost_unit + rtol * cost + x_noise + y_noise

    of_gap = gap * problem.cost_unit, gap / (gap_tolerance + info.tiny)
    residuals, errors = map(jnp.stack, zip(of_rows, of_columns, of_gap, strict=True))
    error = jnp.maximum(jnp.maximum(errors[0], errors[1]), errors[2])
    error = jnp.where(jnp.isfinite(gap), jnp.fmin(error, info.max), jnp.inf)
    objective = quadratic / 2 + linear
    return Point(x, y, rows, violation, residuals, errors, error, objective, pull)


def better(new: Point, old: Point) -> Point:
    """Returns the point with the smaller error."""
    return optax.tree.where(new.error <= old.error, new, old)


def verdict(problem: Problem, point: Point, dx: Array, dy: Array) -> Array:
    """Returns the status after a step, which may itself prove there is no solution."""
    form, radius = problem.form, precision_of(dx).radius
    hard = jnp.isinf(problem.penalty)

    # Farkas: a feasible x has dy'C x <= support(dy), so it cannot be short.
    dy = _admissible(problem, dy, jnp.where(hard, jnp.inf, 0).astype(dy.dtype))
    tolerance = problem.atol / problem.row_unit + problem.rtol * (1 + abs(point.rows))
    margins = -(_support(problem, dy) + tolerance * abs(dy))

    # A ray along which P is flat, no hard row objects, and the objective falls.
    outward = abs(_admissible(problem, form.rows(dx), jnp.asarray(jnp.inf, dx.dtype)))

    objection, margin, price = summarize(
        largest_of=[jnp.where(hard, outward, 0)],
        sums_of=[margins, jnp.where(hard, 0, problem.penalty) * outward],
    )
    push, bend, length, slope, doubt = summarize(
        largest_of=[form.columns(dy), form.hessian(dx), dx],
        sums_of=[problem.q * dx, abs(problem.q * dx)],
    )
    infeasible = margin > precision_of(dx).near * push
    bend /= jnp.where(problem.curvature > 0, problem.curvature, 1)
    resistance = jnp.maximum(bend, objection)
    fall = -slope - price - 10 * precision_of(dx).rtol * (doubt + _LEAST_SHARE * length)
    return first_status(
        (point.error <= 1, Status.SOLVED),
        (jnp.isinf(point.error), Status.STALLED),
        (infeasible, Status.INFEASIBLE),
        (~problem.definite & (fall > radius * resistance), Status.UNBOUNDED),
    )


def force(problem: Problem, rows: Array, y: Array, stiffness: Array | float) -> Array:
    """Returns the multipliers after a step of the method of multipliers, unclipped."""
    upper = jnp.maximum(y + stiffness * (rows - problem.upper), 0)
    return upper + jnp.minimum(y + stiffness * (rows - problem.lower), 0)


def classify(
    problem: Problem, rows: Array, y: Array, stiffness: Array | float = 1.0
) -> Array:
    """Guesses each row's state: 0 if idle, else +-`HELD` or +-`SATURATED`."""
    pushed = force(problem, rows, y, stiffness)
    touching = (pushed != 0) | (problem.lower == problem.upper)
    state = jnp.where(abs(pushed) >= problem.penalty, SATURATED, HELD)
    return jnp.where(touching, jnp.where(pushed < 0, -state, state), 0).astype(
        jnp.int32
    )


def implied(problem: Problem, states: Array, y: Array) -> tuple[Array, Array, Array]:
    """Returns which rows are held, their bounds, and y with the other rows' set."""
    held = abs(states) == HELD
    bounds = jnp.where(held, jnp.where(states > 0, problem.upper, problem.lower), 0)
    limit = jnp.where(states > 0, problem.penalty, -problem.penalty)
    return held, bounds, jnp.where(held, y, jnp.where(states == 0, 0, limit))


def same_states(problem: Problem, a: Array, b: Array) -> Array:
    """Whether two guesses agree. The side of a held equality does not count."""
    either_side = (problem.lower == problem.upper) & (a * b == -HELD)
    return ((a == b) | either_side).all()

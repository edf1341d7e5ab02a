"""The first-order test of the SQP: each row and each entry by its own terms."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxopt_suite._numerics import largest
from jaxopt_suite.control._model import Model, Quadratic, RowScales, violation
from jaxopt_suite.control._scaling import Scales, block_max, row_mean

# A quantity that is 0 at the solution has no size of its own. It counts as this share
# of the typical one.
_FLOOR = 1e-2


class Tolerances(NamedTuple):
    """The user's tolerances, and the start."""

    rtol: Array
    atol: Array
    start: Array
    first_gradient: Array
    first_length: Array


class Point(NamedTuple):
    """A primal and dual point, and what the first-order test says of it."""

    x: Array
    y: Array
    value: Array
    rows: Array
    quadratic: Quadratic
    terms: Array  # of each entry of the Lagrangian's gradient
    cost: Array  # the largest term times its length, in each variable's block
    curvature: Array  # the same for the Hessian
    row_scales: RowScales
    size: Array  # of each variable, which its tolerance is relative to
    x_tolerance: Array
    row_tolerance: Array  # which steers the steps
    final_tolerance: Array  # of each row at a solution, with a lower floor
    slope: Array  # the Lagrangian's gradient
    slope_tolerance: Array  # by its terms, without what an error in x explains
    involved: Array  # the blocks with a relaxed row, or all if there is none
    broken: Array  # each row's violation, or 0 within the tolerance
    active: Array  # the rows that rest on a bound
    relaxed: Array  # those that are broken and not active
    stationarity: Array  # the error in the penalized problem, relative to `cost`
    infeasibility: Array  # the violation, relative to the rows' norms
    passed: Array  # whether the test holds
    residual: Array  # the KKT residual in the user's units, or NaN


def row_norms(quadratic: Quadratic, length: Array) -> Array:
    """The norm of each constraint's gradient, in these lengths of the variables."""
    return jnp.sqrt(abs(quadratic.map_entries(jnp.square).rows(length**2)))


def has_multiplier(model: Model, point: Point) -> Array:
    """Which rows are equalities, or move some entry of the gradient beyond rounding.

    A big-M row can rest on its bound by chance, as a tiny move closes a wide slack.
    """
    sizes, eps = point.quadratic.map_entries(abs), jnp.finfo(point.x.dtype).eps
    rounding = eps * (4 * point.terms + sizes.curve(abs(point.x)))
    effect = abs(point.y) * sizes.rows(jnp.where(rounding > 0, 1 / rounding, 0))
    return (effect > 4) | (model.lower == model.upper)


def _size(
    model: Model,
    tolerances: Tolerances,
    length: Array,
    x: Array,
    quadratic: Quadratic,
    terms: Array,
) -> tuple[Array, Array]:
    """What the error in each variable is relative to, and a floor to add for zeros.

    The first is the least of several measures, as each alone can be far too large. A
    far start or a high price inflates the length, a far origin the magnitude, and small
    units make 1 large.
    """

    def pooled(values: Array) -> Array:
        return quadratic.unpool(quadratic.pool(jnp.where(model.unused, 0, values)))

    # The distance over which the slope changes by its own terms.
    own = pooled(terms) / pooled(quadratic.diagonal())
    length = jnp.fmin(length, jnp.maximum(own, _FLOOR * length))
    magnitude, unit = pooled(abs(x)), jnp.minimum(tolerances.first_length, 1)
    size = jnp.minimum(jnp.minimum(length, magnitude), unit + _FLOOR * magnitude)
    travel = jnp.minimum(pooled(abs(x - tolerances.start)) / 10, 1)
    return size, _FLOOR * jnp.maximum(jnp.minimum(length, unit), travel)


def _row_floor(sizes: Quadratic, floor: Array) -> Array:
    """The floor of each row: about that of its least term.

    Their sum would let a big-M coefficient on a zero excuse the row's other terms.
    """
    count = sizes.map_entries(jnp.sign).rows(jnp.ones_like(floor))
    harmonic = count**2 / sizes.map_entries(lambda a: jnp.where(a > 0, 1 / a, 0)).rows(
        1 / floor
    )
    return jnp.fmax(harmonic, jnp.finfo(floor.dtype).eps ** 0.5 * sizes.rows(floor))


def measure(
    model: Model,
    tolerances: Tolerances,
    scales: Scales,
    x: Array,
    y: Array,
    evaluated: tuple[Array, Array],
    quadratic: Quadratic,
    penalty: Array,
) -> Point:
    """Applies the test to a point, and finds the errors that steer the next step."""
    (value, rows), eps = evaluated, jnp.finfo(x.dtype).eps
    sizes, length = quadratic.map_entries(abs), scales.length
    rtol, atol = jnp.maximum(tolerances.rtol, eps**2), tolerances.atol

    pushes = sizes.columns(abs(y))
    terms = jnp.where(model.unused, 0, jnp.maximum(sizes.gradient, pushes))
    rounding = 4 * eps * sizes.curve(abs(x)) + eps**1.5 * scales.cost / length
    cost = block_max(
        quadratic, scales.block, length * (terms + (atol + rounding) / rtol)
    )
    curvature = block_max(quadratic, scales.block, length * sizes.curve(length))
    curvature = jnp.maximum(curvature, eps * scales.cost)

    size, floor = _size(model, tolerances, length, x, quadratic, terms)
    row_tolerance = atol + sizes.rows(rtol * size + 2 * eps * abs(x))
    final_tolerance = row_tolerance + rtol * _row_floor(sizes, floor)
    row_tolerance += rtol * sizes.rows(floor)
    size += floor
    x_tolerance = rtol * size + 2 * eps * abs(x)
    excess = violation(model, rows)
    broken = jnp.where(excess > row_tolerance, excess, 0)
    norms = row_norms(quadratic, length)
    row_scales = RowScales(
        jnp.where(norms > eps * excess, norms, jnp.where(excess > 0, excess, 1)),
        row_mean(quadratic, length, cost),
        row_mean(quadratic, length, curvature),
    )

    slope = jnp.where(model.unused, 0, quadratic.gradient + quadratic.columns(y))
    slope_tolerance = atol + rtol * (terms + _FLOOR * cost / length)
    # A sum of squares hides terms of size sqrt(f H) in its gradient.
    hidden_terms = jnp.sqrt(abs(value)) * jnp.sqrt(quadratic.diagonal())
    allowed = (
        slope_tolerance + sizes.curve(x_tolerance) + rounding + 8 * eps * hidden_terms
    )
    slack = jnp.where(y > 0, model.upper - rows, rows - model.lower)
    slack = jnp.where((y == 0) | (model.lower == model.upper), 0, jnp.maximum(slack, 0))
    gap = abs(y) * jnp.maximum(slack - row_tolerance, 0)
    passed = (abs(slope) <= allowed).all() & ~broken.any()
    passed &= (gap <= atol + rtol * (row_scales.cost + row_scales.curvature)).all()

    # A broken row must push back with its whole penalty.
    pushing = jnp.where(rows > model.upper, y, -y)
    unpaid = jnp.where(
        model.soft, (penalty - pushing) * broken / row_scales.cost, jnp.inf
    )
    unpaid = jnp.minimum(unpaid, broken / row_scales.norm)
    active = abs(y) * row_scales.norm**2 > row_scales.curvature * slack
    active = (active | (model.lower == model.upper)) & (abs(y) < 0.99 * penalty)
    # While rows give way, only their blocks steer the penalties.
    relaxed = (broken > 0) & ~active
    involved = block_max(quadratic, scales.block, sizes.columns(relaxed * broken)) > 0
    involved |= ~relaxed.any()
    gap *= sizes.rows(involved * length) > 0
    errors = involved * slope * length / cost, gap / row_scales.cost, unpaid

    optimality = jnp.maximum(largest(slope), largest(y * slack))
    finite = jnp.isfinite(value + largest(quadratic.hessian) + norms.sum() + rows.sum())
    return Point(
        x=x,
        y=y,
        value=value,
        rows=rows,
        quadratic=quadratic,
        terms=terms,
        cost=cost,
        curvature=curvature,
        row_scales=row_scales,
        size=size,
        x_tolerance=x_tolerance,
        row_tolerance=row_tolerance,
        final_tolerance=final_tolerance,
        slope=slope,
        slope_tolerance=slope_tolerance,
        involved=involved,
        broken=broken,
        active=active,
        relaxed=relaxed,
        stationarity=largest(jnp.concatenate(errors)),
        infeasibility=largest(broken / row_scales.norm),
        passed=passed,
        residual=jnp.where(finite, jnp.maximum(optimality, largest(excess)), jnp.nan),
    )

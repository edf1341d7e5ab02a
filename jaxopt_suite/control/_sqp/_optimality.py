"""The first-order test of the SQP: each row and each entry by its own terms."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxopt_suite._numerics import largest
from jaxopt_suite.control._sqp._model import Iterate, Model, Quadratic, RowScales, Trial
from jaxopt_suite.control._sqp._scaling import Scales, block_max, row_mean, row_norms

# A quantity that is 0 at the solution has no size of its own. It counts as this
# fraction of the typical one.
_FLOOR = 1e-2
# A row whose multiplier is above this fraction of its penalty is not active.
_AT_PENALTY = 0.99


class Setup(NamedTuple):
    """What stays the same throughout a solve."""

    model: Model
    rtol: Array
    atol: Array
    start: Iterate
    first_scales: Scales


class Point(NamedTuple):
    """A primal and dual point, and what the first-order test says of it."""

    x: Array
    y: Array
    value: Array
    c: Array
    quadratic: Quadratic
    terms: Array  # of each entry of the Lagrangian's gradient
    cost: Array  # the largest term times its length, in each variable's block
    curvature: Array  # the same for the Hessian
    row_scales: RowScales
    size: Array  # of each variable, which its tolerance is relative to
    x_tolerance: Array
    row_tolerance: Array  # which steers the steps
    final_tolerance: Array  # of each row at a solution, with a lower floor
    dual: Array  # the dual residual, which is the Lagrangian's gradient
    dual_tolerance: Array  # by its terms, without what an error in x explains
    involved: Array  # the blocks with a relaxed row, or all if there is none
    violation: Array  # of each row, or 0 within the tolerance
    paid: Array  # the signed one of a row whose multiplier is its price, kept apart
    active: Array  # the rows that rest on a bound
    relaxed: Array  # those that are violated and not active
    stationarity: Array  # the error in the penalized problem, relative to `cost`
    infeasibility: Array  # the violation, relative to the rows' norms
    passed: Array  # whether the test holds
    residual: Array  # the KKT residual in the user's units, or NaN

    @property
    def trial(self) -> Trial:
        """The point without its derivatives."""
        return Trial(self.x, self.value, self.c)

    @property
    def error(self) -> Array:
        """The relative error in the first-order conditions."""
        return jnp.maximum(self.stationarity, self.infeasibility)


def has_multiplier(model: Model, point: Point) -> Array:
    """Which rows are equalities, or move some entry of the gradient beyond rounding.

    A big-M row can rest on its bound by chance, as a tiny move closes a wide slack.
    """
    absolute, eps = point.quadratic.absolute, jnp.finfo(point.x.dtype).eps
    rounding = eps * (4 * point.terms + absolute.hvp(abs(point.x)))
    effect = abs(point.y) * absolute.jvp(jnp.where(rounding > 0, 1 / rounding, 0))
    return (effect > 4) | model.equality


def _size(
    setup: Setup, length: Array, at: Iterate, terms: Array
) -> tuple[Array, Array]:
    """What the error in each variable is relative to, and a floor to add for zeros.

    The first is the least of several measures, as each alone can be far too large. A
    far start or a high cost inflates the length, a far origin the magnitude, and small
    units make 1 large.
    """
    x, quadratic, unused = at.x, at.quadratic, setup.model.unused

    def pooled(values: Array) -> Array:
        return quadratic.unpool(quadratic.pool(jnp.where(unused, 0, values)))

    # The distance over which the gradient changes by its own terms.
    own = pooled(terms) / pooled(quadratic.diagonal())
    length = jnp.fmin(length, jnp.maximum(own, _FLOOR * length))
    magnitude, unit = pooled(abs(x)), jnp.minimum(setup.first_scales.length, 1)
    size = jnp.minimum(jnp.minimum(length, magnitude), unit + _FLOOR * magnitude)
    travel = jnp.minimum(pooled(abs(x - setup.start.x)) / 10, 1)
    return size, _FLOOR * jnp.maximum(jnp.minimum(length, unit), travel)


def _row_floor(absolute: Quadratic, floor: Array) -> Array:
    """The floor of each row: about that of its least term.

    Their sum would let a big-M coefficient on a zero excuse the row's other terms.
    """
    count = absolute.map_entries(jnp.sign).jvp(jnp.ones_like(floor))
    inverses = absolute.map_entries(lambda a: jnp.where(a > 0, 1 / a, 0))
    harmonic = count**2 / inverses.jvp(1 / floor)
    return jnp.fmax(harmonic, jnp.finfo(floor.dtype).eps ** 0.5 * absolute.jvp(floor))


def measure(setup: Setup, scales: Scales, at: Iterate, penalty: Array) -> Point:
    """Applies the test to a point, and finds the errors that steer the next step."""
    (x, y, value, c, quadratic), model, length = at, setup.model, scales.length
    absolute, eps = quadratic.absolute, jnp.finfo(x.dtype).eps
    rtol, atol = jnp.maximum(setup.rtol, eps**2), setup.atol

    terms = jnp.maximum(absolute.gradient, absolute.vjp(abs(y)))
    terms = jnp.where(model.unused, 0, terms)
    rounding = 4 * eps * absolute.hvp(abs(x)) + eps**1.5 * scales.cost / length
    cost = length * (terms + (atol + rounding) / rtol)
    cost = block_max(quadratic, scales.block, cost)
    curvature = block_max(quadratic, scales.block, length * absolute.hvp(length))
    curvature = jnp.maximum(curvature, eps * scales.cost)

    size, floor = _size(setup, length, at, terms)
    row_tolerance = atol + absolute.jvp(rtol * size + 2 * eps * abs(x))
    final_tolerance = row_tolerance + rtol * _row_floor(absolute, floor)
    row_tolerance += rtol * absolute.jvp(floor)
    size += floor
    x_tolerance = rtol * size + 2 * eps * abs(x)
    distance, norms = model.violation(c), row_norms(quadratic, length)
    violation = jnp.where(distance > row_tolerance, distance, 0)
    rows = RowScales(
        jnp.where(norms > eps * distance, norms, jnp.where(distance > 0, distance, 1)),
        row_mean(quadratic, length, cost),
        row_mean(quadratic, length, curvature),
    )

    paid = jnp.zeros_like(c)
    if model.price is not None:
        excess = model.excess(c)
        lacking = (model.price - jnp.sign(excess) * y) * rows.norm
        pays = abs(excess) / rows.norm > lacking / (rows.cost + rows.curvature)
        pays &= abs(excess) > row_tolerance
        y = jnp.where(pays, jnp.sign(excess) * model.price, y)
        paid, violation = jnp.where(pays, excess, 0), jnp.where(pays, 0, violation)

    dual = jnp.where(model.unused, 0, quadratic.gradient + quadratic.vjp(y))
    dual_tolerance = atol + rtol * (terms + _FLOOR * cost / length)
    # A sum of squares hides terms of size sqrt(f H) in its gradient.
    hidden = jnp.sqrt(abs(value)) * jnp.sqrt(quadratic.diagonal())
    allowed = dual_tolerance + absolute.hvp(x_tolerance) + rounding + 8 * eps * hidden
    slack = jnp.where(model.equality, 0, model.slack(c, y))
    gap = abs(y) * jnp.maximum(slack - row_tolerance, 0)
    passed = (abs(dual) <= allowed).all() & ~violation.any()
    passed &= (gap <= atol + rtol * (rows.cost + rows.curvature)).all()

    # In the penalized problem, a violated row's multiplier must equal its penalty.
    unpaid = (penalty - jnp.where(c > model.upper, y, -y)) * violation / rows.cost
    unpaid = jnp.minimum(jnp.where(model.soft, unpaid, jnp.inf), violation / rows.norm)
    active = (abs(y) * rows.norm**2 > rows.curvature * slack) | model.equality
    resting = (active | (violation > 0)) & (paid == 0)
    active = jnp.where(model.priced, resting, active & (abs(y) < _AT_PENALTY * penalty))
    # While some rows are relaxed, only their blocks steer the penalties.
    relaxed = (violation > 0) & ~active
    involved = block_max(quadratic, scales.block, absolute.vjp(relaxed * violation)) > 0
    involved |= ~relaxed.any()
    gap *= absolute.jvp(involved * length) > 0
    errors = involved * dual * length / cost, gap / rows.cost, unpaid

    optimality = jnp.maximum(largest(dual), largest(y * slack))
    finite = jnp.isfinite(value + largest(quadratic.hessian) + norms.sum() + c.sum())
    return Point(
        **at._replace(y=y)._asdict(),
        terms=terms,
        cost=cost,
        curvature=curvature,
        row_scales=rows,
        size=size,
        x_tolerance=x_tolerance,
        row_tolerance=row_tolerance,
        final_tolerance=final_tolerance,
        dual=dual,
        dual_tolerance=dual_tolerance,
        involved=involved,
        violation=violation,
        paid=paid,
        active=active,
        relaxed=relaxed,
        stationarity=largest(jnp.concatenate(errors)),
        infeasibility=largest(violation / rows.norm),
        passed=passed,
        residual=jnp.where(finite, jnp.maximum(optimality, largest(distance)), jnp.nan),
    )

"""The stopping test: the componentwise backward error of the optimality conditions.

Each condition may be off by `atol`, in the user's units, plus `rtol` times the sum of
the magnitudes of its own terms (Oettli and Prager, 1964):

    row i:        distance(C_i x, [lower_i, upper_i])   against  |C_i| |x|
    pair i:       the slack of a row whose y_i is not 0  against  the same
    gradient j:   (P x + q + C'y)_j                      against  |P||x| + |q| + |C'||y|

A pair also passes if its product is within `atol`. Where that is not 0, the duality
gap must pass the same rule. No scaling of the variables or the rows changes the
verdict, and no independent block does. Only terms under `Problem.floor` count as 0.
"""

import functools
from typing import Any, NamedTuple

import jax.numpy as jnp
import optax
from jax import Array

from jaxopt_suite._core import FALSE, ZERO, do_while, only_if
from jaxopt_suite._numerics import finite_or_zero, largest, summarize
from jaxopt_suite.qp._constants import TUNING, precision_of
from jaxopt_suite.qp._forms import Pair
from jaxopt_suite.qp._problem import Problem

# A row's state is 0 or one of these, signed by the side of its interval: positive for
# the upper one. A saturated row is violated, and its multiplier is at its penalty.
ACTIVE, SATURATED = 1, 2
# The entries of a point's residuals and errors.
PRIMAL, DUAL, GAP = range(3)


class Point(NamedTuple):
    """A primal and dual point of a scaled problem, with what the test says of it."""

    x: Array
    y: Array
    Cx: Array
    violation: Array  # signed, and 0 where it is within the tolerance
    states: Array
    residuals: Array  # primal, dual and complementarity, in the user's units
    relative: Array  # the same beside the largest terms anywhere
    errors: Array  # the same as multiples of each entry's own tolerance
    objective: Array  # without the penalties, in the user's units
    doubtful: Array  # whether only a polish can tell if small errors mean anything
    overpriced: Array  # whether the excess that a loose rtol excuses is worth much

    @property
    def error(self) -> Array:
        """The test is met at 1 or less."""
        return functools.reduce(jnp.maximum, self.errors)

    @property
    def merit(self) -> Array:
        """The normwise error, which ranks the points that fail."""
        return functools.reduce(jnp.maximum, self.relative)

    @property
    def passes(self) -> Array:
        """Whether this point is a solution."""
        return (self.error <= 1) & ~self.doubtful


class _Failures(NamedTuple):
    rows: Array  # 1 for each row or pair that fails, else 0
    inactive: Array  # the pairs that fail by a multiplier under their slack, apart
    entries: Array  # the same for the gradient
    negligible: Array  # whether some fail, and all of them have negligible terms


def blank_point(problem: Problem) -> Point:
    """Returns a point that every other beats."""
    x, y = jnp.zeros_like(problem.q), jnp.zeros_like(problem.lower)
    worst, states = jnp.full(3, jnp.inf, x.dtype), jnp.zeros(len(y), jnp.int32)
    return Point(x, y, y, y, states, worst, worst, worst, x[0], FALSE, FALSE)


def beats(new: Point, old: Point) -> Array:
    """Whether a point passes more clearly than another, or fails by less."""
    met = jnp.minimum(new.error, old.error) <= 1
    ahead = jnp.where(met, new.error <= old.error, new.merit <= old.merit)
    return jnp.where(new.passes == old.passes, ahead, new.passes)


def better(new: Point, old: Point) -> Point:
    """Returns the one of two points that beats the other."""
    return optax.tree.where(beats(new, old), new, old)


def has_small_gap(problem: Problem, point: Point) -> Array:
    """The last condition on a solution at the default tolerance.

    In float32 it cannot be part of the test. Rounding opens a gap far along any flat
    direction, and a polish looks for a ray only at points that pass.
    """
    return ~problem.exact | (point.relative[GAP] <= precision_of(point.x).gap)


def support(problem: Problem, y: Array) -> Array:
    """For each row, the largest `y_i v` for v in its interval."""
    return y * finite_or_zero(jnp.where(y > 0, problem.upper, problem.lower))


def admissible(problem: Problem, y: Array, limit: Array | float) -> Array:
    """Clips multipliers to a limit, and to 0 on the side where a row has no bound."""
    low = jnp.where(jnp.isfinite(problem.lower), -limit, 0)
    return jnp.clip(y, low, jnp.where(jnp.isfinite(problem.upper), limit, 0))


def _negligible(problem: Problem) -> Array:
    """The fraction of the largest terms under which others may be zeros with noise."""
    return TUNING.negligible_terms * jnp.maximum(problem.rtol, 1e-7)


def _tiny(like: Array) -> Any:
    """A tolerance that only keeps a quotient finite."""
    return jnp.finfo(like.dtype).tiny / jnp.finfo(like.dtype).eps


class _RowTest(NamedTuple):
    """What the rows and their complementary pairs add to the test."""

    tolerance: Array  # these six have an entry for each row
    violation: Array
    slack: Array
    w: Array  # the penalty less the multiplier, complementary to a soft violation
    failed: Array
    inactive: Array  # as in `_Failures`
    user_residual: Array  # the primal residual, in the user's units
    residual: Array
    error: Array
    pair_error: Array
    failed_terms: Array  # the largest of a row that fails, relative to x or y
    size: Array  # of C x within its bounds
    support: Array  # the rest are sums
    gap: Array
    user_gap: Array
    user_terms: Array
    price: Array  # of the hard rows' excess that the tolerance excuses, at y
    soft_price: Array


def _test_rows(
    problem: Problem, Cx: Array, y: Array, terms: Array, sizes: Pair
) -> _RowTest:
    """Tests feasibility and complementarity. `sizes` are those of x and y."""
    tiny, hard = _tiny(y), jnp.isinf(problem.penalty)
    cost_tolerance = problem.atol / problem.row_cost + tiny
    floor = problem.floor * jnp.minimum(sizes.x, TUNING.floor_size)
    tolerance = problem.atol / problem.row_unit + problem.rtol * terms + floor + tiny
    excess = Cx - jnp.clip(Cx, problem.lower, problem.upper)
    violation = jnp.where(abs(excess) > tolerance, excess, 0)
    slack = jnp.where(y > 0, problem.upper - Cx, Cx - problem.lower)
    slack = jnp.where(y == 0, 0, jnp.maximum(slack, 0))
    w = problem.penalty - jnp.where(excess > 0, y, -y)
    outside = abs(excess) / jnp.maximum(tolerance, cost_tolerance / w)
    inside = slack / jnp.maximum(tolerance, cost_tolerance / abs(y))
    inactive = (inside > 1) & (abs(y) < slack)
    failed = (jnp.maximum(inside, outside) > 1) & ~inactive
    paid = jnp.where(hard, 0, problem.penalty) * abs(violation)
    primal = jnp.where(hard, excess, 0)
    gaps = support(problem, y) - y * Cx + paid
    prices = abs(y * (excess - violation))
    totals = summarize(
        largest_of=[
            primal * problem.row_unit,
            primal,
            jnp.where(hard, outside, 0),
            jnp.maximum(inside, jnp.where(hard, 0, outside)),
            jnp.where(failed, jnp.maximum(terms, slack + abs(excess)), 0) / sizes.x
            + jnp.where(inactive, abs(y), 0) / sizes.y,
            Cx - excess,
        ],
        sums_of=[
            support(problem, y),
            gaps,
            gaps * problem.row_cost,
            abs(y) * terms * problem.row_cost,
            jnp.where(hard, prices, 0),
            jnp.where(hard, 0, prices),
        ],
    )
    return _RowTest(tolerance, violation, slack, w, failed, inactive, *totals)


class _GradientTest(NamedTuple):
    """What the Lagrangian's gradient adds to the test, named as in `_RowTest`."""

    errors: Array  # of each entry
    user_residual: Array
    residual: Array
    error: Array
    failed_terms: Array
    size: Array  # of P x and C'y, and at least 1
    xPx: Array
    qx: Array
    gap: Array
    user_xPx: Array
    user_qx: Array
    user_gap: Array
    user_terms: Array
    objective_terms: Array


def _test_gradient(
    problem: Problem, x: Array, Px: Array, Cty: Array, terms: Array, y_size: Array
) -> _GradientTest:
    """Tests stationarity."""
    q, unit = problem.q, problem.x_cost / problem.x_unit
    dual, terms = Px + q + Cty, terms + abs(q)
    floor = problem.floor * jnp.minimum(y_size, TUNING.floor_size) * (q == 0)
    errors = abs(dual) / (problem.atol / unit + problem.rtol * terms + floor + _tiny(x))
    weights = x * problem.x_cost  # a sum with these is in the user's units
    failed = jnp.where(errors > 1, terms, 0)
    sizes = jnp.maximum(jnp.maximum(abs(Px), abs(Cty)), 1)
    totals = summarize(
        largest_of=[dual * unit, dual, errors, failed, sizes],
        sums_of=[
            *(x * Px, x * q, x * dual),
            *(weights * Px, weights * q, weights * dual, abs(weights) * terms),
            abs(x) * (abs(Px) + abs(q)),
        ],
    )
    return _GradientTest(errors, *totals)


def _with_gap(
    problem: Problem, rows: _RowTest, dual: _GradientTest
) -> tuple[Array, Array, Array, Array]:
    """Adds the duality gap. Returns `Point`'s three measures, and if it is large."""
    atol, info = problem.atol, jnp.finfo(dual.gap.dtype)
    cost = jnp.maximum(jnp.maximum(abs(dual.xPx), abs(dual.qx)), abs(rows.support))
    gap = abs(rows.gap + dual.gap)
    # A gap under the rounding of its terms is luck, and would not survive a recount.
    rounding = 2 * info.eps * jnp.maximum(dual.user_xPx, abs(dual.user_qx))
    user_gap = abs(rows.user_gap + dual.user_gap) + rounding
    allowed = atol + problem.rtol * (rows.user_terms + dual.user_terms) + _tiny(gap)
    gap_error = jnp.where(atol > 0, user_gap / allowed, 0)

    residuals = jnp.stack([rows.user_residual, dual.user_residual, user_gap])
    sizes = jnp.stack([jnp.maximum(rows.size, 1), dual.size, jnp.maximum(cost, 1)])
    relative = jnp.stack([rows.residual, dual.residual, gap]) / sizes
    gap_error = jnp.maximum(gap_error, rows.pair_error)
    # Under an ill-conditioned P the terms excuse a large error in x, but not the gap.
    if info.bits == 64:  # for float32, see `has_small_gap`
        wide = relative[GAP] / precision_of(gap).gap
        gap_error = jnp.maximum(gap_error, jnp.where(problem.exact, wide, 0))
    errors = jnp.stack([rows.error, dual.error, gap_error])
    relative, errors = (
        jnp.where(jnp.isfinite(gap), jnp.fmin(a, info.max), jnp.inf)
        for a in (relative, errors)
    )
    large = (user_gap > atol) & (gap > TUNING.doubtful_gap * cost)
    return residuals, relative, errors, large


def _states(problem: Problem, y: Array, rows: _RowTest) -> Array:
    saturated = (abs(y) >= problem.penalty) | (rows.w < abs(rows.violation))
    active = (y != 0) & (rows.slack <= jnp.maximum(rows.tolerance, abs(y)))
    states = jnp.where(saturated, SATURATED, active | (problem.lower == problem.upper))
    return jnp.where(y < 0, -states, states).astype(jnp.int32)


def _evaluate(problem: Problem, x: Array, y: Array) -> tuple[Point, _Failures]:
    form = problem.form
    Cx, Px, Cty, terms = form.jvp(x), form.hvp(x), form.vjp(y), form.magnitudes(x, y)
    sizes = Pair(jnp.maximum(largest(x), 1), jnp.maximum(largest(y), 1))
    rows = _test_rows(problem, Cx, y, terms.rows, sizes)
    dual = _test_gradient(problem, x, Px, Cty, terms.gradient, sizes.y)
    residuals, relative, errors, large_gap = _with_gap(problem, rows, dual)
    # Where a row's terms cancel, a loose rtol of them can exceed all that it is about.
    fair = jnp.maximum(TUNING.doubtful_gap, problem.rtol) * dual.objective_terms
    fair += TUNING.usual_terms * problem.rtol
    fair = jnp.where(problem.rtol > precision_of(x).rtol, fair, jnp.inf)
    errors = errors.at[PRIMAL].max(2 * (rows.price > fair).astype(errors.dtype))
    overpriced = rows.price + rows.soft_price > fair
    # Along a flat direction x may drift until a loose tolerance excuses a conflict.
    excess = jnp.maximum(Cx - problem.upper, problem.lower - Cx)
    usual = problem.atol / problem.row_unit + problem.rtol * TUNING.usual_terms
    strained = (jnp.isinf(problem.penalty) & (excess > usual)).any()
    strained |= (problem.rtol > 0) & (sizes.x > precision_of(x).oversize)
    doubtful = ~problem.definite & (problem.exact | large_gap | strained)
    # The multipliers of dependent rows can also be huge, and cancel.
    doubtful |= problem.exact & (sizes.y > precision_of(x).oversize * dual.size)

    worst = jnp.maximum(rows.failed_terms, dual.failed_terms / dual.size)
    failures = _Failures(
        rows.failed.astype(x.dtype),
        rows.inactive,
        (dual.errors > 1).astype(x.dtype),
        (worst > 0) & (worst <= _negligible(problem)),
    )
    measures = residuals, relative, errors, dual.user_xPx / 2 + dual.user_qx, doubtful
    states = _states(problem, y, rows)
    return Point(x, y, Cx, rows.violation, states, *measures, overpriced), failures


def is_far(problem: Problem, x: Array, y: Array) -> Array:
    """Whether the gradient is so large that `measure` can be spared."""
    Px, Cty = problem.form.hvp(x), problem.form.vjp(y)
    excess = abs(Px + problem.q + Cty) - problem.atol * problem.x_unit / problem.x_cost
    excess, size = summarize(largest_of=[jnp.maximum(excess, 0), abs(Px) + abs(Cty)])
    return excess > _negligible(problem) * (1 + size)


class _Cleaning(NamedTuple):
    point: Point
    x: Array
    y: Array
    passes: Array = ZERO


def measure(problem: Problem, x: Array, y: Array) -> Point:
    """Tests a point.

    A condition whose terms should all be 0 fails on their rounding noise. If only such
    conditions fail, their unknowns are set to 0, and that point is returned if it
    passes.
    """

    def clean(values: Array, marks: Array) -> Array:
        limit = _negligible(problem) * jnp.maximum(largest(values), 1)
        return jnp.where((marks > 0) & (abs(values) <= limit), 0, values)

    def attempt(now: _Cleaning) -> tuple[_Cleaning, Array]:
        found, failures = _evaluate(problem, now.x, now.y)

        def cleaned() -> tuple[Array, Array]:
            of_rows, of_entries = problem.form.magnitudes(
                failures.entries, failures.rows
            )
            return clean(now.x, of_entries), clean(now.y, of_rows + failures.inactive)

        x, y = only_if(failures.negligible, cleaned, (now.x, now.y))
        keep = (now.passes == 0) | (found.error <= 1)
        point = optax.tree.where(keep, found, now.point)
        again = failures.negligible & (now.passes < TUNING.cleaning_passes)
        return _Cleaning(point, x, y, now.passes + 1), again

    y = admissible(problem, y, problem.penalty)
    return do_while(attempt, _Cleaning(blank_point(problem), x, y)).point


def multiplier_update(problem: Problem, Cx: Array, y: Array, rho: Array) -> Array:
    """Returns y after a step of the method of multipliers, before any penalty."""
    upper = jnp.maximum(y + rho * (Cx - problem.upper), 0)
    return upper + jnp.minimum(y + rho * (Cx - problem.lower), 0)


def implied(problem: Problem, states: Array, y: Array) -> tuple[Array, Array, Array]:
    """Returns which rows are active, their bounds, and y with the other rows' set."""
    active = abs(states) == ACTIVE
    bounds = jnp.where(active, jnp.where(states > 0, problem.upper, problem.lower), 0)
    limit = jnp.where(states > 0, problem.penalty, -problem.penalty)
    return active, bounds, jnp.where(active, y, jnp.where(states == 0, 0, limit))

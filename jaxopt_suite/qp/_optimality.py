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
from typing import NamedTuple

import jax.numpy as jnp
import optax
from jax import Array

from jaxopt_suite._core import FALSE, ZERO, do_while, only_if
from jaxopt_suite._numerics import finite_or_zero, largest, summarize
from jaxopt_suite.qp._constants import TUNING, precision_of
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
    return Point(x, y, y, y, states, worst, worst, worst, x[0], FALSE)


def beats(new: Point, old: Point) -> Array:
    """Whether a point passes more clearly than another, or fails by less."""
    met = jnp.minimum(new.error, old.error) <= 1
    ahead = jnp.where(met, new.error <= old.error, new.merit <= old.merit)
    return jnp.where(new.passes == old.passes, ahead, new.passes)


def better(new: Point, old: Point) -> Point:
    """Returns the one of two points that beats the other."""
    return optax.tree.where(beats(new, old), new, old)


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


def _evaluate(problem: Problem, x: Array, y: Array) -> tuple[Point, _Failures]:
    form, rtol, atol = problem.form, problem.rtol, problem.atol
    info, hard = jnp.finfo(x.dtype), jnp.isinf(problem.penalty)
    tiny = info.tiny / info.eps
    rows, Px, Cty = form.jvp(x), form.hvp(x), form.vjp(y)
    row_terms, gradient_terms = form.magnitudes(x, y)
    cost_tolerance = atol / problem.row_cost + tiny

    size, y_size = (jnp.maximum(largest(a), 1) for a in (x, y))
    floor, y_floor = (
        problem.floor * jnp.minimum(a, TUNING.floor_size) for a in (size, y_size)
    )
    tolerance = atol / problem.row_unit + rtol * row_terms + floor + tiny
    excess = rows - jnp.clip(rows, problem.lower, problem.upper)
    violation = jnp.where(abs(excess) > tolerance, excess, 0)
    slack = jnp.where(y > 0, problem.upper - rows, rows - problem.lower)
    slack = jnp.where(y == 0, 0, jnp.maximum(slack, 0))
    # A soft row's violation is complementary to w, the penalty less its multiplier.
    w = problem.penalty - jnp.where(excess > 0, y, -y)
    outside = abs(excess) / jnp.maximum(tolerance, cost_tolerance / w)
    inside = slack / jnp.maximum(tolerance, cost_tolerance / abs(y))
    inactive = (inside > 1) & (abs(y) < slack)
    failed_rows = (jnp.maximum(inside, outside) > 1) & ~inactive
    paid = jnp.where(hard, 0, problem.penalty) * abs(violation)
    primal = jnp.where(hard, excess, 0)
    row_gaps = support(problem, y) - y * rows + paid
    *of_rows, pair_error, failed_row, extent, bound, row_gap, user_gap, user_terms = (
        summarize(
            largest_of=[
                primal * problem.row_unit,
                primal,
                jnp.where(hard, outside, 0),
                jnp.maximum(inside, jnp.where(hard, 0, outside)),
                jnp.where(failed_rows, jnp.maximum(row_terms, slack + abs(excess)), 0)
                / size
                + jnp.where(inactive, abs(y), 0) / y_size,
                rows - excess,
            ],
            sums_of=[
                support(problem, y),
                row_gaps,
                row_gaps * problem.row_cost,
                abs(y) * row_terms * problem.row_cost,
            ],
        )
    )

    dual, unit = Px + problem.q + Cty, problem.x_cost / problem.x_unit
    terms = gradient_terms + abs(problem.q)
    noise = y_floor * (problem.q == 0)
    dual_errors = abs(dual) / (atol / unit + rtol * terms + noise + tiny)
    weights = x * problem.x_cost  # a sum with these is in the user's units
    failed = jnp.where(dual_errors > 1, terms, 0)
    sizes = jnp.maximum(jnp.maximum(abs(Px), abs(Cty)), 1)
    *rest, user_xPx, user_qx, user_x_gap, user_x_terms = summarize(
        largest_of=[dual * unit, dual, dual_errors, failed, sizes],
        sums_of=[
            *(x * Px, x * problem.q, x * dual),
            *(weights * Px, weights * problem.q, weights * dual, abs(weights) * terms),
        ],
    )
    *of_entries, failed_entry, gradient_size, xPx, qx, x_gap = rest

    cost = jnp.maximum(jnp.maximum(abs(xPx), abs(qx)), abs(bound))
    gap = abs(row_gap + x_gap)
    # A gap under the rounding of its terms is luck, and would not survive a recount.
    rounding = 2 * info.eps * jnp.maximum(user_xPx, abs(user_qx))
    user_gap = abs(user_gap + user_x_gap) + rounding
    gap_error = user_gap / (atol + rtol * (user_terms + user_x_terms) + tiny)
    gap_error = jnp.where(atol > 0, gap_error, 0)
    of_gap = user_gap, gap, jnp.maximum(gap_error, pair_error)
    residuals, scaled, errors = map(
        jnp.stack, zip(of_rows, of_entries, of_gap, strict=True)
    )
    relative = scaled / jnp.stack(
        [jnp.maximum(extent, 1), gradient_size, jnp.maximum(cost, 1)]
    )
    relative, errors = (
        jnp.where(jnp.isfinite(gap), jnp.fmin(a, info.max), jnp.inf)
        for a in (relative, errors)
    )
    suspect = (user_gap > atol) & (gap > TUNING.doubtful_gap * cost)
    doubtful = ~problem.definite & (problem.exact | suspect)
    # Likewise, the multipliers of dependent rows can be huge and cancel.
    doubtful |= problem.exact & (y_size > precision_of(x).oversize * gradient_size)

    saturated = (abs(y) >= problem.penalty) | (w < abs(violation))
    active = (y != 0) & (slack <= jnp.maximum(tolerance, abs(y)))
    states = jnp.where(saturated, SATURATED, active | (problem.lower == problem.upper))
    states = jnp.where(y < 0, -states, states).astype(jnp.int32)

    worst = jnp.maximum(failed_row, failed_entry / gradient_size)
    failures = _Failures(
        failed_rows.astype(x.dtype),
        inactive,
        (dual_errors > 1).astype(x.dtype),
        (worst > 0) & (worst <= _negligible(problem)),
    )
    measures = residuals, relative, errors, user_xPx / 2 + user_qx, doubtful
    return Point(x, y, rows, violation, states, *measures), failures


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

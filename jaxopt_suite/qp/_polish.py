"""From an approximate solution to an exact one, by a parametric active-set method.

Each round solves the KKT system of the guessed states, and moves towards that solution
until a row would leave its state. That row changes state, and the next round begins. A
good guess needs one round, and a poor one a few more.

Where the solution is not unique, a point can be so large that its terms excuse an
error. Its flat part is then checked for a slope, and is shrunk towards 0.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
import optax
from jax import Array

from jaxopt_suite._core import FALSE, ZERO, do_while, only_if
from jaxopt_suite._numerics import largest, matmul
from jaxopt_suite.qp import _kkt
from jaxopt_suite.qp._constants import TUNING, precision_of
from jaxopt_suite.qp._forms import Pair
from jaxopt_suite.qp._optimality import (
    ACTIVE,
    DUAL,
    SATURATED,
    Point,
    beats,
    implied,
    measure,
)
from jaxopt_suite.qp._problem import Problem

# What a polish looks for. A Farkas vector has no x, and a ray no multipliers.
SOLUTION, FARKAS, RAY = range(3)


class Guess(NamedTuple):
    """Where a polish starts."""

    x: Array
    y: Array
    states: Array


class Polished(NamedTuple):
    """The best point, and the last step, which may point to a certificate."""

    best: Point
    dx: Array
    dy: Array
    slopes: Array  # whether the objective is known to fall along dx


class _FlatPart(NamedTuple):
    """The parts of x and y in the null space of the KKT system."""

    x: Array
    y: Array
    descent: Array  # x, or its opposite
    level_size: Array  # its size if the objective is level along it, else 0
    hides_slope: Array = FALSE  # whether it is so large that the test misses its slope
    oversized: Array = FALSE  # whether it inflates the tolerances far beyond the data


class _Round(NamedTuple):
    guess: Guess
    result: Polished
    level: Array = ZERO
    count: Array = ZERO
    has_met: Array = FALSE  # whether any point has met the test, oversized or not
    inflated: Array = FALSE  # whether one was oversized
    passed: Array = FALSE


def many_rounds(problem: Problem) -> int:
    """The most rounds that a polish takes."""
    if not problem.form.direct:
        return TUNING.few_rounds
    return min(2 * (len(problem.q) + len(problem.lower)) + 10, TUNING.most_rounds)


def _ratio_test(
    problem: Problem, now: Guess, x: Array, y: Array, sought: Array, noise: Array
) -> tuple[Array, Array]:
    """Returns how far towards (x, y) all rows keep their states, and the next ones."""
    form, states, lower, upper = problem.form, now.states, problem.lower, problem.upper
    active, equality = abs(states) == ACTIVE, lower == upper
    # An active row's multiplier has a range, and any other row's value has.
    low = jnp.where(states == 0, lower, jnp.where(states > 0, upper, -jnp.inf))
    high = jnp.where(states == 0, upper, jnp.where(states < 0, lower, jnp.inf))
    negative, positive = (states < 0) | equality, (states > 0) | equality
    low = jnp.where(active, jnp.where(negative, -problem.penalty, 0), low)
    high = jnp.where(active, jnp.where(positive, problem.penalty, 0), high)
    start = jnp.where(active, now.y, form.jvp(now.x))
    end = jnp.where(active, y, form.jvp(x))
    edge = jnp.clip(end, low, high)
    beyond, side = abs(end - edge), jnp.where(end > edge, 1, -1)
    blocks = beyond > jnp.where(active, 0, noise * form.magnitudes(x, y).rows)
    blocks &= sought != jnp.where(active, RAY, FARKAS)
    ahead = jnp.maximum(side * (edge - start), 0)
    lengths = jnp.minimum(ahead / (ahead + beyond), 1 - jnp.finfo(x.dtype).eps)
    length = lengths.min(where=blocks, initial=1)
    following = jnp.where(
        active,
        jnp.where(edge == 0, 0, side * SATURATED),
        jnp.where(states == 0, side, jnp.sign(states)),
    )
    changed = jnp.where(blocks & (lengths <= length), following, states)
    return length, changed.astype(jnp.int32)


def _flat_part(
    problem: Problem, system: _kkt.System, factors: Any, level: Array, point: Point
) -> _FlatPart:
    # Later levels resolve what is only rounding.
    factors = only_if(level > 0, lambda: _kkt.factor(system, 0 * level), factors)
    form, precision = problem.form, precision_of(point.x)
    free_y = jnp.where(system.delta == 0, point.y, 0)
    flat, flat_y = _kkt.null_part(system, factors, Pair(point.x, free_y))
    # Where rounding has made the curvature negative, that iteration overshoots.
    fraction = matmul(flat, point.x) / matmul(flat, flat)
    flat *= jnp.where((fraction > 0) & (fraction < 1), fraction, 1)

    def along(x: Array, y: Array) -> tuple[Array, Array]:
        """The slope along the flat part at a point, and the sum of its terms."""
        terms = form.magnitudes(x, y).gradient + abs(problem.q)
        return matmul(problem.gradient(x, y), flat), matmul(terms, abs(flat))

    slope, slope_terms = along(point.x - flat, point.y - flat_y)
    seen, seen_terms = along(point.x, point.y)
    size = largest(flat)
    steep = (abs(slope) > precision.slope * slope_terms) & (size > 1)
    hidden = abs(seen) + precision.rounding * seen_terms >= abs(slope) / 2
    # Does a row hold only by the tolerance that the flat part adds?
    excess = jnp.maximum(point.Cx - problem.upper, problem.lower - point.Cx)
    excess += precision.rounding / 4 * form.magnitudes(flat, flat_y).rows
    most = jnp.where(problem.exact, precision.oversize, TUNING.usual_terms)
    rest = form.magnitudes(point.x - flat, flat_y).rows
    rest = jnp.clip(rest, 1, most.astype(rest.dtype))
    outside = excess > problem.atol / problem.row_unit + problem.rtol * rest
    far = (outside & (point.violation == 0)).any() & (size > TUNING.usual_size)
    # Large multipliers are harmless if they neither cancel nor excuse an error.
    y_size = largest(flat_y)
    cancels = largest(form.vjp(flat_y)) <= 16 * precision.rounding * y_size
    excuses = point.relative[DUAL] > problem.rtol
    far |= (y_size > precision.oversize) & (cancels | excuses)
    descent, level_size = -jnp.sign(slope) * flat, jnp.where(steep, 0, size)
    return _FlatPart(flat, flat_y, descent, level_size, steep & hidden, far)


def _should_shrink(
    problem: Problem, now: _Round, found: Point, flat: _FlatPart
) -> Array:
    """Whether to remove the flat part from a point, and go on."""
    precision = precision_of(found.x)
    # Where size has mattered once, barely passing may again be due to it.
    barely = now.inflated & ~now.passed & (found.error > 0.25) & (found.error <= 1)
    # Shrinking from a moderate size may cycle between rows, so it ends halfway.
    optional = (found.errors[DUAL] > 0.01) & (2 * now.count < many_rounds(problem))
    usual = jnp.where(now.has_met, TUNING.needless_size, 1)
    most = precision.oversize * precision.rtol / precision.rounding
    needless = flat.level_size > jnp.where(optional, usual, most)
    return (flat.oversized | barely | needless) & ~flat.hides_slope


def polish(
    problem: Problem, guess: Guess, best: Point, rounds: Array, sought: Array
) -> Polished:
    """Takes some rounds, and more once a point passes, until the states are settled."""
    size = jnp.where(problem.curvature > 0, problem.curvature, 1)
    eps, solution = precision_of(size).rounding / 4, sought == SOLUTION
    goal = jnp.where(solution, jnp.minimum(eps / problem.rtol, 1), 1)
    # At the first and the last try, a point that meets the test is only confirmed.
    confirms = (best.error <= 1) & (rounds >= many_rounds(problem))
    noise = jnp.maximum(confirms * problem.rtol, eps)
    noise = jnp.where(solution, noise, problem.rtol / 8)
    # Later levels are spent only on more than the rounding of the data.
    enough = jnp.where(solution & ~confirms, 64 * eps / problem.rtol, jnp.inf)

    def advance(now: _Round) -> tuple[_Round, Array]:
        active, bounds, y = implied(problem, now.guess.states, now.guess.y)
        start, delta = Pair(now.guess.x, y), jnp.where(active, 0, jnp.inf)
        system = _kkt.System(problem.form, delta.astype(y.dtype), size)
        factors = _kkt.factor(system, now.level)
        end, _ = _kkt.refine(system, factors, Pair(-problem.q, bounds), start, noise)
        x, y = optax.tree.where(jnp.isfinite(jnp.concatenate(end)).all(), end, start)
        found = measure(
            problem, jnp.where(sought == FARKAS, 0, x), jnp.where(sought == RAY, 0, y)
        )
        flat = only_if(
            (found.error <= 1) & solution & (found.doubtful | ~problem.definite),
            lambda: _flat_part(problem, system, factors, now.level, found),
            _FlatPart(0 * x, 0 * y, x, 0 * size),
        )
        shrinks, slopes = _should_shrink(problem, now, found, flat), flat.hides_slope
        met, found = (found.error <= 1) & ~shrinks, found._replace(doubtful=slopes)
        take = slopes | (met & ~now.passed) | beats(found, now.result.best)
        best = optax.tree.where(take & ~shrinks, found, now.result.best)

        start = optax.tree.where(shrinks, Pair(found.x, found.y), start)
        x, y = optax.tree.where(shrinks, (found.x - flat.x, found.y - flat.y), (x, y))
        origin = Guess(start.x, start.y, now.guess.states)
        length, states = _ratio_test(problem, origin, x, y, sought, noise)
        dx, dy, count = x - start.x, y - start.y, now.count + 1
        passed, level = now.passed | met, now.level + (length == 1)
        settled = (passed & (found.error <= enough)) | (level == _kkt.LEVELS)
        done = ~shrinks & (slopes | (length == 1) & settled | (found.error <= goal))
        has_met = now.has_met | (found.error <= 1)
        allowed = (has_met | (count < rounds)) & (count < many_rounds(problem))
        return _Round(
            Guess(start.x + length * dx, start.y + length * dy, states),
            Polished(best, jnp.where(slopes, flat.descent, dx), dy, slopes),
            jnp.where(shrinks, 0, level),
            count,
            has_met,
            now.inflated | flat.oversized,
            passed,
        ), allowed & ~done

    first = _Round(guess, Polished(best, guess.x, guess.y, FALSE))
    return do_while(advance, first, due=rounds > 0).result

"""From an approximate solution to an exact one, by a parametric active-set method.

Each round solves the KKT system of the guessed states, and moves towards that solution
until a row would leave its state. That row changes state, and the next round begins. A
good guess needs one round, and a poor one a few more.

Where the solution is not unique, a point can be so large that its terms excuse an
error. Its flat part is then checked for a slope, and retreats towards 0.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
import optax
from jax import Array

from jaxopt_suite._core import only_if, while_loop
from jaxopt_suite._numerics import largest, matmul
from jaxopt_suite.qp import _kkt
from jaxopt_suite.qp._optimality import (
    ACTIVE,
    SATURATED,
    Point,
    beats,
    implied,
    measure,
)
from jaxopt_suite.qp._precision import precision_of
from jaxopt_suite.qp._problem import Problem

FEW_ROUNDS = 6
# The scaling expects x to stay under this size.
_USUAL_SIZE = 4
# A level flat part retreats from this size, and the first time already from 1.
_NEEDLESS_SIZE = 16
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
    """The part of x that neither P nor an active row resists, and of y that cancels."""

    x: Array
    y: Array
    descent: Array  # x, or its opposite
    hides_slope: Array  # whether it is so large that the test cannot see its slope
    oversized: Array  # whether it inflates the tolerances far beyond the data
    level_size: Array  # its size if the objective is level along it, else 0


class _Round(NamedTuple):
    guess: Guess
    result: Polished
    level: Array
    count: Array
    has_met: Array  # whether any point has met the test, oversized or not
    inflated: Array  # whether one was oversized
    passed: Array
    done: Array


def many_rounds(problem: Problem) -> int:
    """The most rounds that a polish takes."""
    if not problem.form.direct:
        return FEW_ROUNDS
    return min(2 * (len(problem.q) + len(problem.lower)) + 10, 200)


def _ratio_test(
    problem: Problem, now: Guess, x: Array, y: Array, sought: Array, noise: Array
) -> tuple[Array, Array]:
    """Returns how far towards (x, y) all rows keep their states, and the next ones."""
    form, states, lower, upper = problem.form, now.states, problem.lower, problem.upper
    active, equality = abs(states) == ACTIVE, lower == upper
    # An active row's multiplier has a range, and any other row's value has.
    low = jnp.where(states == 0, lower, jnp.where(states > 0, upper, -jnp.inf))
    high = jnp.where(states == 0, upper, jnp.where(states < 0, lower, jnp.inf))
    low = jnp.where(
        active, jnp.where((states < 0) | equality, -problem.penalty, 0), low
    )
    high = jnp.where(
        active, jnp.where((states > 0) | equality, problem.penalty, 0), high
    )
    start = jnp.where(active, now.y, form.rows(now.x))
    end = jnp.where(active, y, form.rows(x))
    edge = jnp.clip(end, low, high)
    beyond, side = abs(end - edge), jnp.where(end > edge, 1, -1)
    blocks = beyond > jnp.where(active, 0, noise * form.magnitudes(x, y)[0])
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
    free_y = jnp.where(system.compliance == 0, point.y, 0)
    flat, flat_y = _kkt.null_part(system, factors, (point.x, free_y))
    # Where rounding has made the curvature negative, that iteration overshoots.
    share = matmul(flat, point.x) / matmul(flat, flat)
    flat *= jnp.where((share > 0) & (share < 1), share, 1)

    def along(x: Array, y: Array) -> tuple[Array, Array]:
        """The slope along the flat part at a point, and the sum of its terms."""
        gradient = form.hessian(x) + problem.q + form.columns(y)
        terms = form.magnitudes(x, y)[1] + abs(problem.q)
        return matmul(gradient, flat), matmul(terms, abs(flat))

    slope, slope_terms = along(point.x - flat, point.y - flat_y)
    seen, seen_terms = along(point.x, point.y)
    size = largest(flat)
    steep = (abs(slope) > precision.slope * slope_terms) & (size > 1)
    hidden = abs(seen) + precision.rounding * seen_terms >= abs(slope) / 2
    # Does a row hold only by the tolerance that the flat part gives it?
    excess = jnp.maximum(point.rows - problem.upper, problem.lower - point.rows)
    excess += precision.rounding / 4 * form.magnitudes(flat, flat_y)[0]
    rest = jnp.clip(form.magnitudes(point.x - flat, flat_y)[0], 1, precision.oversize)
    blurred = excess > problem.atol / problem.row_unit + problem.rtol * rest
    far = (blurred & (point.violation == 0)).any() & (size > _USUAL_SIZE)
    # Large multipliers are sound if they neither cancel nor excuse an error.
    y_size = largest(flat_y)
    cancels = largest(form.columns(flat_y)) <= 16 * precision.rounding * y_size
    far |= (y_size > precision.oversize) & (
        cancels | (point.relative[1] > problem.rtol)
    )
    return _FlatPart(
        flat,
        flat_y,
        -jnp.sign(slope) * flat,
        steep & hidden,
        far,
        jnp.where(steep, 0, size),
    )


def polish(
    problem: Problem, guess: Guess, best: Point, rounds: Array, sought: Array
) -> Polished:
    """Takes some rounds, and more once a point passes, until the states are settled."""
    size = jnp.where(problem.curvature > 0, problem.curvature, 1)
    precision, no = precision_of(size), jnp.bool_(False)
    eps = precision.rounding / 4
    most_size = precision.oversize * precision.rtol / precision.rounding
    goal = jnp.where(sought == SOLUTION, jnp.minimum(eps / problem.rtol, 1), 1)
    # At the first and the last try, a point that meets the test is only confirmed.
    content = (best.error <= 1) & (rounds >= many_rounds(problem))
    noise = jnp.maximum(content * problem.rtol, eps)
    noise = jnp.where(sought == SOLUTION, noise, problem.rtol / 8)
    # Later levels are spent only on more than the rounding of the data.
    enough = jnp.where(
        (sought == SOLUTION) & ~content, 64 * eps / problem.rtol, jnp.inf
    )

    def advance(now: _Round) -> _Round:
        active, bounds, y = implied(problem, now.guess.states, now.guess.y)
        start = now.guess._replace(y=y)
        compliance = jnp.where(active, 0, jnp.inf).astype(y.dtype)
        system = _kkt.System(problem.form, compliance, size)
        factors = _kkt.factor(system, now.level)
        target, _ = _kkt.refine(system, factors, (-problem.q, bounds), start[:2], noise)
        finite = jnp.isfinite(jnp.concatenate(target)).all()
        x, y = optax.tree.where(finite, target, start[:2])
        found = measure(
            problem, jnp.where(sought == FARKAS, 0, x), jnp.where(sought == RAY, 0, y)
        )
        flat = only_if(
            (found.error <= 1)
            & (sought == SOLUTION)
            & (found.doubtful | ~problem.definite),
            lambda: _flat_part(problem, system, factors, now.level, found),
            _FlatPart(0 * x, 0 * y, x, no, no, 0 * size),
        )
        # Where size has mattered once, barely passing may again be due to it.
        barely = now.inflated & ~now.passed & (found.error > 0.25) & (found.error <= 1)
        # A retreat from a moderate size may cycle between rows, so it ends halfway.
        optional = (found.errors[1] > 0.01) & (2 * now.count < many_rounds(problem))
        usual = jnp.where(now.has_met, _NEEDLESS_SIZE, 1)
        usual = jnp.where(optional, usual, most_size)
        needless = flat.level_size > usual
        retreat = (flat.oversized | barely | needless) & ~flat.hides_slope
        met = (found.error <= 1) & ~retreat
        found = found._replace(doubtful=flat.hides_slope)
        take = flat.hides_slope | (met & ~now.passed) | beats(found, now.result.best)
        best = optax.tree.where(take & ~retreat, found, now.result.best)

        start, (x, y) = optax.tree.where(
            retreat,
            (
                Guess(found.x, found.y, start.states),
                (found.x - flat.x, found.y - flat.y),
            ),
            (start, (x, y)),
        )
        length, states = _ratio_test(problem, start, x, y, sought, noise)
        dx, dy = x - start.x, y - start.y
        passed, level = now.passed | met, now.level + (length == 1)
        settled = (length == 1) & (
            (passed & (found.error <= enough)) | (level == _kkt.LEVELS)
        )
        return _Round(
            Guess(start.x + length * dx, start.y + length * dy, states),
            Polished(
                best,
                jnp.where(flat.hides_slope, flat.descent, dx),
                dy,
                flat.hides_slope,
            ),
            jnp.where(retreat, 0, level),
            now.count + 1,
            now.has_met | (found.error <= 1),
            now.inflated | flat.oversized,
            passed,
            ~retreat & (flat.hides_slope | settled | (found.error <= goal)),
        )

    def goes_on(now: _Round) -> Array:
        allowed = now.has_met | (now.count < rounds)
        return ~now.done & allowed & (now.count < many_rounds(problem))

    zero = jnp.int32(0)
    first = _Round(
        guess, Polished(best, guess.x, guess.y, no), zero, zero, no, no, no, no
    )
    return while_loop(goes_on, advance, first).result

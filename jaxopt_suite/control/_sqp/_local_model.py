"""What second derivatives say of a point: a Newton step, and negative curvature.

Both keep the active rows by the method of multipliers, on factors of `H + J'WJ`. So
they cost a few factorizations, and keep the structure of a control problem.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxopt_suite._core import FALSE, ZERO, do_while, repeat
from jaxopt_suite._numerics import irregular, largest
from jaxopt_suite._numerics.host_linalg import inverse_or_one
from jaxopt_suite.control._sqp._model import Model, Quadratic
from jaxopt_suite.control._sqp._optimality import Point
from jaxopt_suite.control._sqp._scaling import row_mean

_LEAST_REFINEMENTS, _MOST_REFINEMENTS = 3, 20
# The fraction of its tolerance by which a step may miss an active row. Nearly dependent
# rows turn a stricter demand into long steps that gain nothing.
_ROW_ACCURACY = 0.25
_ACTIVE_SET_CHANGES = 5
# The factor by which a row's weight in W rises, if a step leaves most of its error.
_WEIGHT_GROWTH = 300
_MOST_SHIFTS = 30  # each 4 times the last
_BISECTIONS = 7  # on the logarithm of a shift, which they find to 20%
_INVERSE_ITERATIONS = 12
_CONJUGATE_STEPS = 10  # about two for each eigenvalue that rounding has hidden
# Curvatures, in multiples of their rounding in the formed Hessian. Under the first, QP
# steps crawl. Under the second, a derivative has less than two digits.
NARROW, SINGULAR = 2000, 16


class LocalModel(NamedTuple):
    """The quadratic model of the Lagrangian, or of the violation alone."""

    model: Model
    point: Point
    quadratic: Quadratic
    length: Array
    metric: Array  # a diagonal that dominates the Hessian

    def weights(self, active: Array, factor: Any) -> Array:
        """W, with which an active row has `factor` times its variables' curvature."""
        norms = self.quadratic.squared.jvp(1 / self.metric)
        return jnp.where(active & ~self.model.exact & (norms > 0), factor / norms, 0)


def local_model(
    model: Model, point: Point, quadratic: Quadratic, length: Array
) -> LocalModel:
    """Adds the metric. A variable without curvature gets some of its block's."""
    eps = jnp.finfo(length.dtype).eps
    own = quadratic.absolute.hvp(length) / length
    least = jnp.maximum(point.curvature / 100, jnp.sqrt(eps) * point.cost) / length**2
    return LocalModel(model, point, quadratic, length, jnp.maximum(own, least))


class Factored(NamedTuple):
    """The factors of `H + J'WJ`, with the least shift that has any."""

    factors: Any
    weights: Array  # W
    definite: Array = FALSE  # whether the Hessian clearly is, along the active rows
    count: Array = ZERO  # of the shifts that were tried


class NewtonStep(NamedTuple):
    """The solution of the local model."""

    d: Array
    y: Array
    active: Array
    rounding: Array  # how much of each entry of d may be due to rounding
    system: Factored
    consistent: Array = FALSE  # whether d violates no row, and y has the right signs


class _ActiveSet(NamedTuple):
    active: Array
    at_upper: Array
    factors: Array  # of the rows' weights
    last: NewtonStep


def newton_step(local: LocalModel) -> NewtonStep:
    """Solves on the active set, and corrects that. Relaxed rows keep their y."""
    model, point, quadratic = local.model, local.point, local.quadratic
    eps, rows = jnp.finfo(point.x.dtype).eps, point.row_scales
    penalized, (above, below) = point.relaxed & model.soft, model.slacks(point.c)
    involved = quadratic.absolute.jvp(point.involved.astype(above.dtype)) > 0
    y_rounding = row_mean(quadratic, local.length, local.length * point.terms)
    y_rounding *= 16 * eps / rows.norm
    row_rounding = 4 * eps * quadratic.absolute.jvp(abs(point.x) + point.size)

    def attempt(guess: _ActiveSet) -> tuple[_ActiveSet, Array]:
        active, at_upper, factors, _ = guess
        system = _factor(local, local.weights(active, factors))
        y = jnp.where(active & involved | penalized, point.y, 0)
        offsets = jnp.where(at_upper, -above, below)
        d, y, rounding = _solve_with_rounding(local, system, active, y, offsets)
        slacks = model.slacks(point.c + quadratic.jvp(d))
        over, under = (slack < -point.row_tolerance for slack in slacks)
        added = (over | under) & ~active & ~penalized
        wrong_sign = active & ~model.equality & jnp.where(at_upper, y < 0, y > 0)
        dropped = wrong_sign & (abs(y) > y_rounding)
        consistent = ~(added | dropped).any() & jnp.isfinite(d.sum() + y.sum())
        y = jnp.where(wrong_sign, 0, y)
        found = NewtonStep(d, y, active & ~wrong_sign, rounding, system, consistent)
        at_upper = jnp.where(added, over, at_upper)
        # A row whose variables have no curvature gets too little weight for the
        # curvature that other rows pass on to them.
        missed = abs(offsets + quadratic.jvp(d))
        weak = (system.weights > 0) & (missed > abs(offsets) / 2 + row_rounding)
        weak &= factors < 1 / eps
        factors = jnp.where(weak, _WEIGHT_GROWTH * factors, factors)
        guess = _ActiveSet((active | added) & ~dropped, at_upper, factors, found)
        return guess, ~consistent | weak.any()

    # A multiplier that is mere rounding would hide the curvature on its free side.
    significant = abs(point.y) * rows.norm > eps * rows.curvature
    active = point.active & (model.equality | significant)
    system = Factored(quadratic.blank_factors(), point.y)
    blank = NewtonStep(point.x, point.y, active, point.x, system)
    factors = jnp.full_like(point.y, eps ** (-1 / 3))
    first = _ActiveSet(active, point.y > 0, factors, blank)
    return do_while(attempt, first, max_steps=_ACTIVE_SET_CHANGES).last


def _factor(local: LocalModel, weights: Array) -> Factored:
    """Tries a shift below 0, and then the least one that rounding allows."""
    quadratic, eps = local.quadratic, jnp.finfo(weights.dtype).eps
    diagonal = local.metric + quadratic.squared.vjp(weights)
    # Along a flat direction, this keeps the step that rounding causes short.
    diagonal += local.point.terms / local.length / (100 * eps**0.5)

    def attempt(last: Factored) -> tuple[Factored, Array]:
        first, count = last.count == 0, last.count + 1
        shift = eps * jnp.where(first, -SINGULAR, 4 ** last.count.astype(weights.dtype))
        factors, ok = quadratic.regularized(shift * diagonal, weights).factor()
        found = Factored(factors, weights, last.definite | ok & first, count)
        return found, (first | ~ok) & (count < _MOST_SHIFTS)

    return do_while(attempt, Factored(quadratic.blank_factors(), weights))


class _Refined(NamedTuple):
    d: Array
    dy: Array
    error: Array  # of the active rows, relative to their tolerances
    count: Array = ZERO


def _solve_with_rounding(
    local: LocalModel, system: Factored, active: Array, y: Array, offsets: Array
) -> tuple[Array, Array, Array]:
    """Returns d and y, and the d that two samples of the residuals' rounding give."""
    point, quadratic, weights = local.point, local.quadratic, system.weights

    def solve(gradient: Array, offsets: Array) -> _Refined:
        def primal(d: Array) -> Array:
            return jnp.where(active, offsets + quadratic.jvp(d), 0)

        def refine(last: _Refined) -> tuple[_Refined, Array]:
            missed, count = primal(last.d), last.count + 1
            dy = last.dy + weights * missed
            dual = gradient + quadratic.hvp(last.d) + quadratic.vjp(dy)
            step, of_exact = quadratic.solve(system.factors, dual, missed)
            d, dy = last.d + step, dy + of_exact + weights * quadratic.jvp(step)
            # A step off its rows would be taken back by the next, and the pair would
            # pass for the functions' rounding.
            error = largest(primal(d) * inverse_or_one(point.row_tolerance))
            gains = (error > _ROW_ACCURACY) & (error < last.error)
            again = gains & (count < _MOST_REFINEMENTS) | (count < _LEAST_REFINEMENTS)
            return _Refined(d, dy, error, count), again

        d = jnp.zeros_like(gradient)
        return do_while(refine, _Refined(d, jnp.zeros_like(offsets), d.sum()))

    def with_samples(residual: Array, terms: Array) -> Array:
        rounding = jnp.finfo(terms.dtype).eps * terms
        return jnp.stack(
            [residual, *(rounding * irregular(terms, k) for k in (1.0, 2.3))]
        )

    terms = 4 * point.terms + ~system.definite * quadratic.absolute.hvp(abs(point.x))
    found = jax.vmap(solve)(
        with_samples(quadratic.gradient + quadratic.vjp(y), terms),
        with_samples(offsets, quadratic.absolute.jvp(abs(point.x))),
    )
    return found.d[0], y + found.dy[0], abs(found.d[1:]).max(0)


class ExactStep(NamedTuple):
    """Newton's step from exact products with the Hessian."""

    d: Array
    curvature: Array  # the least that was met, over its rounding in the formed Hessian
    decrease: Array  # the most along a narrow valley, within the variables' sizes
    flattest: Array  # a direction of those sizes
    least: Array  # the curvature along it


class _Conjugate(NamedTuple):
    found: ExactStep
    residual: Array
    direction: Array
    square: Array


def exact_newton_step(local: LocalModel, newton: NewtonStep) -> ExactStep:
    """Runs projected conjugate gradients, preconditioned by the factors of `newton`.

    Forming the Hessian rounds away its eigenvalues below eps, such as those of a fit on
    an uncentred feature. Its products by automatic differentiation keep them to eps^2.
    """
    model, point, quadratic = local.model, local.point, local.quadratic
    system = newton.system
    eps, absolute = jnp.finfo(point.x.dtype).eps, quadratic.absolute
    gradient, hvp_fn = jax.linearize(model.gradient_fn(newton.y), point.x)
    # A gradient of exactly 0 would explore no direction.
    gradient += eps**2 * absolute.hvp(abs(point.x)) * irregular(gradient)
    # It is scaled up to the variables' sizes, so that its squares stay in range.
    descent, _ = quadratic.solve(system.factors, gradient, 0 * newton.y)
    size = abs(point.x) + point.x_tolerance
    unit = inverse_or_one(largest(descent / size))

    def step(last: _Conjugate) -> _Conjugate:
        descent, y = quadratic.solve(system.factors, last.residual, 0 * newton.y)
        found, residual = last.found, last.residual + quadratic.vjp(y)
        square = -(residual * descent).sum()
        p = descent + square * inverse_or_one(last.square) * last.direction
        Hp = hvp_fn(p) + quadratic.vjp(system.weights * quadratic.jvp(p))
        curvature = (p * Hp).sum()
        alpha = jnp.where(curvature > 0, square / curvature, 0)
        rounding = eps * (abs(p) * absolute.hvp(abs(p))).sum()
        longest = 1 / largest(p / size)
        distance = jnp.where(curvature > 0, alpha / unit / 2, longest)
        decrease = square / unit * jnp.minimum(distance, longest)
        along = abs(curvature) * longest * longest
        flatter = (along < found.least) & (eps * rounding > 0)  # and no underflow
        found = ExactStep(
            found.d + alpha / unit * p,
            jnp.fmin(found.curvature, abs(curvature) / rounding),
            jnp.fmax(found.decrease, (abs(curvature) < NARROW * rounding) * decrease),
            jnp.where(flatter, longest * p, found.flattest),
            jnp.where(flatter, along, found.least),
        )
        return _Conjugate(found, residual + alpha * Hp, p, square)

    zeros, zero = jnp.zeros_like(gradient), jnp.zeros_like(unit)
    blank = ExactStep(zeros, zero + jnp.inf, zero, zeros, zero + jnp.inf)
    first = _Conjugate(blank, unit * gradient, zeros, zero)
    found = repeat(_CONJUGATE_STEPS, step, first).found
    return found._replace(d=jnp.where(model.unused, 0, found.d))


class _Bisection(NamedTuple):
    low: Array
    high: Array
    factors: Any
    count: Array = ZERO


def _least_eigenvector(local: LocalModel, weights: Array, v: Array) -> Array:
    """Inverse iteration from v, with a shift just above the least that is definite."""
    quadratic, eps = local.quadratic, jnp.finfo(v.dtype).eps

    def bisect(last: _Bisection) -> _Bisection:
        low, high, _, count = last
        shift = jnp.where(count < _BISECTIONS, jnp.sqrt(low * high), 1.25 * high)
        factors, ok = quadratic.regularized(shift * local.metric, weights).factor()
        low, high = jnp.where(ok, low, shift), jnp.where(ok, shift, high)
        return _Bisection(low, high, factors, count + 1)

    low, high = jnp.array([4 * eps**0.5, 2], v.dtype)
    first = _Bisection(low, high, quadratic.blank_factors())
    factors = repeat(_BISECTIONS + 1, bisect, first).factors

    def iterate(last: tuple[Array, Array]) -> tuple[Array, Array]:
        v, y = last
        v, _ = quadratic.solve(factors, quadratic.vjp(y) - local.metric * v, 0 * y)
        size = jnp.maximum(largest(v / local.length), eps)
        return v / size, y + weights * quadratic.jvp(v)

    v, _ = repeat(_INVERSE_ITERATIONS, iterate, (v, 0 * weights))
    return v


class _Direction(NamedTuple):
    active: Array
    v: Array
    sign: Array
    blocked: Array = FALSE


def least_curvature(
    local: LocalModel, active: Array, sign: Array
) -> tuple[Array, Array]:
    """Returns a direction that keeps the rows, and a bound on the curvature along it.

    It is the least eigenvector along the active rows. Where that would violate a row
    which is on its bound without a multiplier, the row is made active too. This is a
    heuristic, as the exact problem on a cone is NP-hard: try both signs.
    """
    model, point, quadratic = local.model, local.point, local.quadratic
    eps, norms = jnp.finfo(point.x.dtype).eps, point.row_scales.norm
    at_upper, at_lower = (
        abs(x) <= 10 * point.row_tolerance for x in model.slacks(point.c)
    )

    def attempt(last: _Direction) -> tuple[_Direction, Array]:
        weights = local.weights(last.active, eps**-0.5)
        v = last.sign * _least_eigenvector(local, weights, last.v)
        change = quadratic.jvp(v) / norms
        crossed = at_upper & (change > eps**0.5) | at_lower & (change < -(eps**0.5))
        blocked = (crossed & ~last.active).any()
        return _Direction(last.active | crossed, v, abs(last.sign), blocked), blocked

    sides = (1.0 * at_lower - at_upper).astype(norms.dtype)
    inward = quadratic.vjp(sides * ~active / norms)
    start = local.length * (local.length * inward + 0.2 + irregular(inward) / 10)
    first = _Direction(active, jnp.where(model.unused, 0, start), sign)
    active, v, _, blocked = do_while(attempt, first, max_steps=_ACTIVE_SET_CHANGES)
    # What the direction owes to leaving the active rows does not count.
    leak = (local.weights(active, 10 * eps**-0.5) * quadratic.jvp(v) ** 2).sum()
    rounding = 16 * eps * (abs(v) * quadratic.absolute.hvp(abs(v))).sum()
    curvature = (v * quadratic.hvp(v)).sum() + leak + rounding
    return v, jnp.where(blocked, jnp.inf, curvature)

"""What second derivatives say of a point: a Newton step, and negative curvature.

Both keep the active rows by the method of multipliers, on factors of `H + J'WJ`. So
they cost a few factorizations, and keep the structure of a control problem.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxopt_suite._core import repeat, while_loop
from jaxopt_suite._numerics import largest
from jaxopt_suite._numerics.host_linalg import inverse_or_one
from jaxopt_suite.control._model import Model, Quadratic, slope_fn
from jaxopt_suite.control._optimality import Point
from jaxopt_suite.control._scaling import row_mean

_LEAST_REFINEMENTS, _MOST_REFINEMENTS = 3, 20
# The share of its tolerance by which a step may miss an active row. Nearly dependent
# rows turn a stricter demand into long steps that gain nothing.
_ROW_ACCURACY = 0.25
_ACTIVE_SET_CHANGES = 5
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
        """W, with which an active row is `factor` times as stiff as its variables."""
        compliance = self.quadratic.map_entries(jnp.square).rows(1 / self.metric)
        usable = active & ~self.model.exact & (compliance > 0)
        return jnp.where(usable, factor / compliance, 0)

    def slacks(self, rows: Array) -> tuple[Array, Array]:
        """The distances to the upper bounds and to the lower ones."""
        return self.model.upper - rows, rows - self.model.lower


def local_model(
    model: Model, point: Point, quadratic: Quadratic, length: Array
) -> LocalModel:
    """Adds the metric. A variable without curvature gets some of its block's."""
    eps = jnp.finfo(length.dtype).eps
    own = quadratic.map_entries(abs).curve(length) / length
    least = jnp.maximum(point.curvature / 100, jnp.sqrt(eps) * point.cost) / length**2
    return LocalModel(model, point, quadratic, length, jnp.maximum(own, least))


def irregular(like: Array, phase: float) -> Array:
    """Numbers in [-1, 1] without a pattern that a problem is likely to share."""
    return jnp.sin(phase * jnp.arange(1, len(like) + 1, dtype=like.dtype) ** 1.5)


class NewtonStep(NamedTuple):
    """The solution of the local model."""

    d: Array
    y: Array
    active: Array
    rounding: Array  # how much of each entry of d may be due to rounding
    definite: Array  # whether the Hessian clearly is, along the active rows
    consistent: Array  # whether the step breaks no row, and y has the right signs
    factors: Any  # of the Hessian, with the active rows weighted in
    weights: Array  # W


class _Refined(NamedTuple):
    d: Array
    dy: Array
    error: Array  # of the active rows, relative to their tolerances
    count: Array
    running: Array


def newton_step(local: LocalModel) -> NewtonStep:
    """Solves on the active set, and corrects that. Relaxed rows keep their y."""
    model, point, quadratic = local.model, local.point, local.quadratic
    eps = jnp.finfo(point.x.dtype).eps
    stiffness, equality = eps ** (-1 / 3), model.lower == model.upper
    penalized = point.relaxed & model.soft
    above, below = local.slacks(point.rows)
    involved = (
        quadratic.map_entries(abs).rows(1.0 * point.involved.astype(above.dtype)) > 0
    )
    involved |= penalized
    row_terms = quadratic.map_entries(abs).rows(abs(point.x))

    y_rounding = row_mean(quadratic, local.length, local.length * point.terms)
    y_rounding *= 16 * eps / point.row_scales.norm

    def factor(weights: Array) -> tuple[Any, Array]:
        """Tries a shift below 0, and then the least one that rounding allows."""
        diagonal = local.metric + quadratic.map_entries(jnp.square).columns(weights)
        # Along a flat direction, this keeps the step that rounding causes short.
        diagonal += point.terms / local.length / (100 * eps**0.5)

        def attempt(carry: tuple[Any, ...]) -> tuple[Any, ...]:
            count, _, _, definite = carry
            shift = eps * jnp.where(count == 0, -16, 4 ** count.astype(diagonal.dtype))
            factors, ok = quadratic.stiffened(shift * diagonal, weights).factor()
            return count + 1, factors, ok & (count > 0), definite | ok & (count == 0)

        no = jnp.bool_(False)
        _, factors, _, definite = while_loop(
            lambda carry: ~carry[2] & (carry[0] < 30),
            attempt,
            (jnp.int32(0), quadratic.blank_factors(), no, no),
        )
        return factors, definite

    def attempt(carry: tuple[Any, ...]) -> tuple[Any, ...]:
        active, at_upper, _ = carry
        weights = local.weights(active, stiffness)
        factors, definite = factor(weights)

        def solve(slope: Array, offsets: Array) -> tuple[Array, Array]:
            def misses(d: Array) -> Array:
                return jnp.where(active, offsets + quadratic.rows(d), 0)

            def refine(last: _Refined) -> _Refined:
                missed = misses(last.d)
                dy = last.dy + weights * missed
                left = slope + quadratic.curve(last.d) + quadratic.columns(dy)
                step, of_exact = quadratic.solve(factors, left, missed)
                d, dy = last.d + step, dy + of_exact + weights * quadratic.rows(step)
                # A step off its rows would be taken back by the next, and the pair
                # would pass for the functions' rounding.
                error = largest(misses(d) * inverse_or_one(point.row_tolerance))
                gains = (error > _ROW_ACCURACY) & (error < last.error)
                count = last.count + 1
                return _Refined(
                    d, dy, error, count, gains | (count < _LEAST_REFINEMENTS)
                )

            d, dy = jnp.zeros_like(slope), jnp.zeros_like(offsets)
            first = _Refined(d, dy, d.sum(), jnp.int32(0), jnp.bool_(True))
            found = while_loop(
                lambda last: last.running & (last.count < _MOST_REFINEMENTS),
                refine,
                first,
            )
            return found.d, found.dy

        # Beside the residuals, two samples of their rounding errors.
        y = jnp.where((active | penalized) & involved, point.y, 0)
        slopes = [quadratic.gradient + quadratic.columns(y)]
        offsets = [jnp.where(at_upper, -above, below)]
        terms = 4 * point.terms + ~definite * quadratic.map_entries(abs).curve(
            abs(point.x)
        )
        for phase in 1.0, 2.3:
            slopes.append(eps * terms * irregular(terms, phase))
            offsets.append(eps * row_terms * irregular(row_terms, phase))
        d, dy = jax.vmap(solve)(jnp.stack(slopes), jnp.stack(offsets))
        rounding, d, y = abs(d[1:]).max(0), d[0], y + dy[0]

        over, under = (
            x < -point.row_tolerance
            for x in local.slacks(point.rows + quadratic.rows(d))
        )
        added = (over | under) & ~active & ~penalized
        wrong_sign = active & ~equality & jnp.where(at_upper, y < 0, y > 0)
        dropped = wrong_sign & (abs(y) > y_rounding)
        consistent = ~(added | dropped).any() & jnp.isfinite(d.sum() + y.sum())
        found = NewtonStep(
            d,
            jnp.where(wrong_sign, 0, y),
            active & ~wrong_sign,
            rounding,
            definite,
            consistent,
            factors,
            weights,
        )
        return (active | added) & ~dropped, jnp.where(added, over, at_upper), found

    # A multiplier that is mere rounding would hide the curvature on its free side.
    scales = point.row_scales
    active = point.active & (
        equality | (abs(point.y) * scales.norm > eps * scales.curvature)
    )
    no = jnp.bool_(False)
    blank = NewtonStep(
        point.x, point.y, active, point.x, no, no, quadratic.blank_factors(), point.y
    )
    return while_loop(
        lambda carry: ~carry[2].consistent,
        attempt,
        (active, point.y > 0, blank),
        max_steps=_ACTIVE_SET_CHANGES,
    )[2]


class ExactStep(NamedTuple):
    """Newton's step from exact products with the Hessian."""

    d: Array
    curvature: Array  # the least that was met, over its rounding in the formed Hessian
    promise: Array  # the most gain along a narrow valley, within the variables' sizes
    flattest: Array  # a direction of those sizes
    least: Array  # the curvature along it


def exact_newton_step(local: LocalModel, newton: NewtonStep) -> ExactStep:
    """Runs conjugate gradients, with the factors of `newton` as preconditioner.

    Forming the Hessian rounds away its eigenvalues below eps, such as those of a fit on
    an uncentred feature. Its products by automatic differentiation keep them to eps^2.
    """
    model, point, quadratic = local.model, local.point, local.quadratic
    eps, sizes = jnp.finfo(point.x.dtype).eps, quadratic.map_entries(abs)
    gradient_fn = slope_fn(model.evaluate, 1, newton.y)
    slope, hessian_fn = jax.linearize(lambda x: gradient_fn(x)[0], point.x)
    # A slope of exactly 0 would explore no direction.
    slope += eps**2 * sizes.curve(abs(point.x)) * irregular(slope, 1.0)

    # The slope is scaled up to the variables' sizes, so that its squares stay in range.
    descent = quadratic.solve(newton.factors, slope, 0 * newton.y)[0]
    sized = abs(point.x) + point.x_tolerance
    unit = inverse_or_one(largest(descent / sized))

    def step(carry: tuple[Any, ...]) -> tuple[Any, ...]:
        found, slope, direction, last_square = carry
        descent, y = quadratic.solve(newton.factors, slope, 0 * newton.y)
        slope += quadratic.columns(y)
        square = -(slope * descent).sum()
        direction = descent + square * inverse_or_one(last_square) * direction
        image = hessian_fn(direction)
        image += quadratic.columns(newton.weights * quadratic.rows(direction))
        curvature = (direction * image).sum()
        length = jnp.where(curvature > 0, square / curvature, 0)
        rounding = eps * (abs(direction) * sizes.curve(abs(direction))).sum()
        longest = 1 / largest(direction / sized)
        distance = jnp.where(curvature > 0, length / unit / 2, longest)
        promise = square / unit * jnp.minimum(distance, longest)
        along = abs(curvature) * longest * longest
        flatter = (along < found.least) & (eps * rounding > 0)  # and no underflow
        found = ExactStep(
            found.d + length / unit * direction,
            jnp.fmin(found.curvature, abs(curvature) / rounding),
            jnp.fmax(found.promise, (abs(curvature) < NARROW * rounding) * promise),
            jnp.where(flatter, longest * direction, found.flattest),
            jnp.where(flatter, along, found.least),
        )
        return found, slope + length * image, direction, square

    zero = jnp.zeros_like(slope)
    unknown = zero.sum() + jnp.inf
    first = (
        ExactStep(zero, unknown, zero.sum(), zero, unknown),
        unit * slope,
        zero,
        zero.sum(),
    )
    found = repeat(_CONJUGATE_STEPS, step, first)[0]
    return found._replace(d=jnp.where(model.unused, 0, found.d))


def least_curvature(
    local: LocalModel, active: Array, sign: Array
) -> tuple[Array, Array]:
    """Returns a direction that keeps the rows, and a bound on the curvature along it.

    It is the least eigenvector along the active rows. Where that would break a row
    which is on its bound without a multiplier, the row is made active too. This is a
    heuristic, as the exact problem on a cone is NP-hard: try both signs.
    """
    model, point, quadratic = local.model, local.point, local.quadratic
    eps, norms = jnp.finfo(point.x.dtype).eps, point.row_scales.norm
    slacks = local.slacks(point.rows)
    at_upper, at_lower = (abs(x) <= 10 * point.row_tolerance for x in slacks)

    def attempt(carry: tuple[Array, ...]) -> tuple[Array, ...]:
        active, v, sign, _ = carry
        weights = local.weights(active, eps**-0.5)

        def bisect(carry: tuple[Any, ...]) -> tuple[Any, ...]:
            count, low, high, _ = carry
            shift = jnp.where(count < _BISECTIONS, jnp.sqrt(low * high), 1.25 * high)
            factors, ok = quadratic.stiffened(shift * local.metric, weights).factor()
            low, high = jnp.where(ok, low, shift), jnp.where(ok, shift, high)
            return count + 1, low, high, factors

        ends = jnp.array([4 * eps**0.5, 2], v.dtype)
        first = jnp.int32(0), ends[0], ends[1], quadratic.blank_factors()
        factors = repeat(_BISECTIONS + 1, bisect, first)[3]

        def iterate(carry: tuple[Array, Array]) -> tuple[Array, Array]:
            v, y = carry
            v, _ = quadratic.solve(
                factors, quadratic.columns(y) - local.metric * v, 0 * y
            )
            size = jnp.maximum(largest(v / local.length), eps)
            return v / size, y + weights * quadratic.rows(v)

        v = sign * repeat(_INVERSE_ITERATIONS, iterate, (v, 0 * weights))[0]
        change = quadratic.rows(v) / norms
        blocked = at_upper & (change > eps**0.5) | at_lower & (change < -(eps**0.5))
        return active | blocked, v, abs(sign), (blocked & ~active).any()

    inward = quadratic.columns(
        (1.0 * at_lower - at_upper).astype(norms.dtype) * ~active / norms
    )
    start = local.length * (local.length * inward + 0.2 + irregular(inward, 1.0) / 10)
    active, v, _, blocked = while_loop(
        lambda carry: carry[3],
        attempt,
        (active, jnp.where(model.unused, 0, start), sign, jnp.bool_(True)),
        max_steps=_ACTIVE_SET_CHANGES,
    )
    # What the direction owes to leaving the active rows does not count.
    leak = (local.weights(active, 10 * eps**-0.5) * quadratic.rows(v) ** 2).sum()
    rounding = 16 * eps * (abs(v) * quadratic.map_entries(abs).curve(abs(v))).sum()
    curvature = (v * quadratic.curve(v)).sum() + leak + rounding
    return v, jnp.where(blocked, jnp.inf, curvature)

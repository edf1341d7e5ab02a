"""The proofs behind `SOLVED`, `INFEASIBLE` and `UNBOUNDED`."""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax

from jaxopt_suite._core import FALSE, ZERO, cond
from jaxopt_suite._numerics import irregular, largest
from jaxopt_suite._numerics.host_linalg import inverse_or_one
from jaxopt_suite._numerics.valleys import may_hide_a_slope, value_rounding
from jaxopt_suite.control._sqp._local_model import (
    NARROW,
    SINGULAR,
    LocalModel,
    NewtonStep,
    exact_newton_step,
    least_curvature,
    newton_step,
)
from jaxopt_suite.control._sqp._optimality import Point, Setup
from jaxopt_suite.control._sqp._scaling import Scales, block_sum
from jaxopt_suite.control._sqp._soft_rows import into_objective

# The multiples of the lengths at which a direction is tried, the likeliest first.
_DISTANCES = 4.0 ** np.array(sorted(range(-10, 11), key=abs))
# Newton steps within the tolerance, for a variable near a singularity. Each goes only
# this far towards a bound, where its derivatives may overflow.
_MOST_EXTRA_STEPS, _FRACTION_TO_BOUNDARY = 16, 0.99
# A ray is followed for this power of eps times the size of the start, which is as far
# as rounding lets its direction be trusted.
_RAY_POWER = -1.75
# A derivative is off by about as much as rounding x changes the least curvature.
_MOST_CURVATURE_CHANGE = 0.03


class Verdict(NamedTuple):
    """What the local model makes of a point that looks stationary."""

    x: Array
    y: Array
    active: Array
    newton: Array  # the Newton step
    noisy: Array  # the entries in which such steps have stopped shrinking
    row_error: Array  # of the active rows, relative to their tolerances
    extra_steps: Array = ZERO  # within the tolerance, as the curvature still changed
    jump: Array = FALSE  # whether the next iterate is x and y, with no QP
    solved: Array = FALSE
    infeasible: Array = FALSE
    singular: Array = FALSE  # whether rounding makes the solution's Hessian so


class _Descent(NamedTuple):
    """The outcome of a search for a better point."""

    x: Array
    found: Array = FALSE
    doubtful: Array = FALSE  # whether there may be one all the same


def no_verdict(point: Point) -> Verdict:
    """That on a point which was not tested."""
    zero = jnp.zeros_like(point.x)
    return Verdict(point.x, point.y, point.active, zero, zero > 0, 0 * point.value)


def second_order_test(
    local: LocalModel, last: Verdict, penalty: Array, rtol: Array
) -> Verdict:
    """Confirms a minimum, or says where to go on.

    At a feasible point `local` models the Lagrangian, and the Newton step must be
    within the tolerance in each variable. Elsewhere it models the violation, of which
    the step must remove next to nothing. Neither may fall along a flat or concave
    direction.
    """
    model, point, newton = local.model, local.point, newton_step(local)
    feasible, definite = ~point.relaxed.any(), newton.system.definite
    d = jnp.where(model.unused, 0, newton.d)
    hidden = jnp.sqrt(abs(point.value) / local.metric)
    noise = 100 * jnp.finfo(d.dtype).eps * (abs(point.x) + hidden)
    short = (abs(d) <= jnp.sqrt(rtol) * (local.length + 10 * point.size) + noise).all()

    # Steps that go back and forth without shrinking follow the functions' own rounding.
    reverses = jnp.sign(d) * jnp.sign(last.newton) < 0
    noisy = last.noisy | reverses & (abs(d) > abs(last.newton) / 2)
    noisy &= abs(d) <= jnp.sqrt(rtol) * point.size + noise
    errors = jnp.nan_to_num(jnp.minimum(*model.slacks(point.c)) / point.row_tolerance)
    row_error = largest(jnp.where(newton.active, errors, 0))
    # If the rows' error has grown, the last step was only inexact.
    noisy &= point.passed & newton.consistent & (row_error <= 2 * last.row_error)

    converged = _is_negligible(local, newton, d, noisy, last.jump, rtol)
    changes, remains = _beside_a_singularity(local, d, newton.y, rtol)
    extra_steps = last.extra_steps + (converged & changes & ~remains)
    converged &= ~remains & (~changes | (extra_steps > _MOST_EXTRA_STEPS))
    converged &= _rows_agree(local, newton)
    conflict = ~feasible & _keeps_violation(local, d, rtol)
    stationary = (converged | conflict) & newton.consistent

    valley, singular = cond(
        feasible & ~(definite & short),
        lambda: _search_valley(local, newton),
        lambda: (_Descent(point.x), FALSE),
    )
    # Beside a singularity the Newton step is short, however large the gradient.
    unexplained = (abs(point.dual) > point.dual_tolerance).any()
    suspect = jnp.where(feasible, ~definite | stationary & unexplained, stationary)
    descent = cond(
        suspect & ~valley.found,
        lambda: _search_directions(local, newton, penalty, rtol),
        lambda: valley._replace(doubtful=FALSE),
    )
    mended = _mend_steep_rows(local, rtol)
    descent = optax.tree.where(point.passed & mended.found, mended, descent)
    # At a vertex the rows fix x, also where the Hessian is not definite.
    singular |= ~newton.active.any() & ~definite
    if not local.quadratic.staged:  # which spares a control problem's compilation
        singular |= _curvature_is_rounding(local, newton)
    polishes = feasible & newton.consistent & short & ~descent.found
    gap = jnp.where(d < 0, point.x - model.lb, model.ub - point.x)
    limit = jnp.where(changes, _FRACTION_TO_BOUNDARY * gap, jnp.inf)
    return Verdict(
        x=jnp.where(descent.found, descent.x, point.x + jnp.clip(d, -limit, limit)),
        y=jnp.where(polishes, newton.y, point.y),
        active=jnp.where(newton.consistent, newton.active, point.active),
        newton=d,
        noisy=noisy,
        row_error=row_error,
        extra_steps=extra_steps,
        jump=descent.found | polishes,
        solved=stationary & feasible & ~descent.found & ~valley.doubtful,
        infeasible=stationary & ~feasible & ~descent.found & ~descent.doubtful,
        singular=stationary & singular,
    )


def _is_negligible(
    local: LocalModel,
    newton: NewtonStep,
    d: Array,
    noisy: Array,
    polished: Array,
    rtol: Array,
) -> Array:
    """Whether the point passes, and Newton's step is within tolerance or rounding."""
    point, quadratic = local.point, local.quadratic
    rounding = quadratic.unpool(quadratic.pool(newton.rounding))
    within = ((abs(d) <= point.x_tolerance + rounding) | noisy).all()
    # The tolerance has a floor for zeros, which is too wide for a variable in small
    # units. One more Newton step finds its digits.
    magnitude = quadratic.unpool(quadratic.pool(abs(point.x)))
    coarse = (abs(d) > 4 * rtol * magnitude + rounding) & (2 * abs(d) < magnitude)
    return point.passed & within & (polished | ~coarse.any())


def _rows_agree(local: LocalModel, newton: NewtonStep) -> Array:
    """Whether the rows hold, and the step keeps the multipliers that are in H."""
    model, point, quadratic = local.model, local.point, local.point.quadratic
    rounding = quadratic.absolute.hvp(16 * jnp.finfo(point.x.dtype).eps * abs(point.x))
    allowed = point.dual_tolerance + rounding + point.terms / 2
    kept = (abs(quadratic.vjp(newton.y - point.y)) <= allowed).all(where=~model.unused)
    slack = jnp.minimum(*model.slacks(point.c))
    tight = (slack <= 2 * point.final_tolerance).all(where=newton.active)
    return kept & tight & (slack >= -point.final_tolerance).all()


def _keeps_violation(local: LocalModel, d: Array, rtol: Array) -> Array:
    """Whether a step removes next to nothing of the weighted violation."""
    point = local.point
    y = jnp.where(point.relaxed, point.y, 0)
    decrease = abs((y * local.quadratic.jvp(d)).sum())
    decrease += (point.active * abs(point.y) * point.violation).sum()
    negligible = jnp.sqrt(rtol) * point.violation / 100
    negligible += jnp.minimum(point.row_tolerance, point.violation / 100)
    return decrease < (abs(y) * negligible).sum()


def _beside_a_singularity(
    local: LocalModel, d: Array, y: Array, rtol: Array
) -> tuple[Array, Array]:
    """Tests a Newton step at its end, as x log x or sqrt(x) near 0 make it too short.

    Returns whether the curvature changes by more than the tolerance along it, and
    whether the gradient then also remains. At a minimum of a high power only the first
    holds, as a step leaves under 1/e of the gradient.
    """
    model, point, quadratic = local.model, local.point, local.quadratic
    x = jnp.clip(point.x + d, model.lb, model.ub)
    after, Hd = jax.jvp(model.gradient_fn(y), (x,), (d,))
    change, terms = abs(Hd - quadratic.hvp(d)), quadratic.absolute.hvp(abs(d))
    before = abs(quadratic.gradient + quadratic.vjp(y))
    counted = jnp.isfinite(after) & ~model.unused
    if quadratic.staged:  # at the end of a plan the costates, and so both, can be noise
        # `point.cost` alone would grow with the curvature beside a singularity.
        cost = jnp.minimum(point.cost, largest(point.terms * local.length))
        counted &= before > jnp.finfo(d.dtype).eps * cost / local.length
    changes = ~(change <= 10 * rtol * terms) & (before > rtol * point.terms)
    remains = abs(after) > jnp.maximum(math.exp(-1) * before, rtol * point.terms)
    return (counted & changes).any(), (counted & (change > terms / 4) & remains).any()


def _mend_steep_rows(local: LocalModel, rtol: Array) -> _Descent:
    """Steps onto the rows that hold only by the tolerance's floor for zeros.

    The slope of a row such as 1/x excuses any violation near 0. The step is found if
    the slope changes along it, and over 1/e of the violation stays.
    """
    model, point, quadratic = local.model, local.point, local.point.quadratic
    excess = point.c - jnp.clip(point.c, model.lower, model.upper)
    excess *= abs(excess) > rtol * quadratic.absolute.jvp(abs(point.x))
    squares = quadratic.squared.jvp(point.size**2)
    d = -(point.size**2) * quadratic.vjp(excess * inverse_or_one(squares))
    x = jnp.clip(point.x + jnp.where(model.unused, 0, d), model.lb, model.ub)
    (_, c), (_, Jd) = jax.jvp(model.evaluate, (x,), (x - point.x,))
    terms = quadratic.absolute.jvp(abs(x - point.x))
    bends = abs(Jd - quadratic.jvp(x - point.x)) > terms / 4
    stays = (excess != 0) & (model.violation(c) > math.exp(-1) * abs(excess))
    return _Descent(x, (bends & stays).any())


def _curvature_is_rounding(local: LocalModel, newton: NewtonStep) -> Array:
    """Whether rounding x changes the least curvature too much for a derivative.

    Beside a valley of minima that curvature is in proportion to the gradient.
    """
    model, quadratic, noise = local.model, local.quadratic, irregular(local.point.x)
    rhs = jnp.sqrt(local.metric) * noise
    flattest, _ = quadratic.solve(newton.system.factors, rhs, 0 * newton.y)
    x = local.point.x * (1 + 2 * jnp.finfo(noise.dtype).eps * jnp.sign(noise))
    x = jnp.clip(x, model.lb, model.ub)
    _, product = jax.jvp(model.gradient_fn(newton.y), (x,), (flattest,))
    curvature = (flattest * quadratic.hvp(flattest)).sum()
    across = (newton.system.weights * quadratic.jvp(flattest) ** 2).sum()
    change = abs((flattest * product).sum() - curvature)
    return change > _MOST_CURVATURE_CHANGE * abs(curvature + across)


def _hessian_terms(point: Point) -> Array:
    return (abs(point.x) * point.quadratic.absolute.hvp(abs(point.x))).sum()


def _search_valley(local: LocalModel, newton: NewtonStep) -> tuple[_Descent, Array]:
    """Tries the exact Newton step, and says if the Hessian is singular to rounding.

    A curved valley may slope although no straight step gains anything.
    """
    model, point, exact = local.model, local.point, exact_newton_step(local, newton)
    terms = _hessian_terms(point)
    rounding = value_rounding(point.value, terms)

    def gain(alpha: Array) -> tuple[Array, Array]:
        x, value, c = model.trial(point.x + alpha * exact.d)
        departure = abs(c - point.c) + point.row_tolerance
        noise = rounding + (abs(newton.y) * departure).sum()
        usable = (model.violation(c) <= point.row_tolerance).all()
        usable &= (abs(x - point.x) > point.x_tolerance).any() & jnp.isfinite(value)
        return jnp.where(usable, point.value - value - noise, -jnp.inf), x

    def inside_bounds(x: Array) -> Array:
        inside = ((model.lb <= x) & (x <= model.ub)).all()
        return model.evaluate(jnp.where(inside, x, point.x))[0]

    gains, x = jax.vmap(gain)(jnp.array([1, 1 / 4, 1 / 16], terms.dtype))
    falls = (gains.max() > 0) & (exact.curvature < NARROW)
    slopes = exact.decrease > 2 * rounding + (abs(newton.y) * point.row_tolerance).sum()
    slopes |= ~newton.y.any() & may_hide_a_slope(
        inside_bounds, point.x, point.value, terms, exact.flattest, exact.least
    )
    return _Descent(x[gains.argmax()], falls, slopes), exact.curvature < SINGULAR


class _Comparison(NamedTuple):
    """How `_is_better` compares a trial with the point."""

    active: Array
    weights: Array  # of the rows' violations
    violation: Array  # the point's, weighted by its multipliers
    noise: Array
    rtol: Array


def _search_directions(
    local: LocalModel, newton: NewtonStep, penalty: Array, rtol: Array
) -> _Descent:
    """Looks for a better point along directions in which the model does not rise.

    If it finds none, a violation that is concave is still in doubt.
    """
    model, point, length = local.model, local.point, local.length
    feasible, definite = ~point.relaxed.any(), newton.system.definite
    signs, norms = jnp.array([1, -1], length.dtype), point.row_scales.norm
    # A bound that is active only for the objective does not limit the violation.
    active = newton.active & ((abs(newton.y) > abs(point.y) / 1000) | model.equality)
    directions, curvatures = cond(
        definite,
        lambda: (
            jnp.zeros((2, len(length)), length.dtype),
            jnp.full_like(signs, jnp.inf),
        ),
        lambda: lax.map(lambda sign: least_curvature(local, active, sign), signs),
    )
    directions = jnp.vstack([directions, newton.d / largest(newton.d / length)])
    curvatures = jnp.append(curvatures, jnp.inf)

    violation = (abs(point.y) * point.violation).sum()
    of_hard = 2 * abs(point.y) + largest(point.y * norms) / norms
    terms = jnp.where(feasible, abs(point.value), violation)
    terms += (abs(point.y) * point.quadratic.absolute.jvp(abs(point.x))).sum()
    rounding = value_rounding(point.value, _hessian_terms(point))
    noise = 10 * jnp.finfo(length.dtype).eps * terms
    noise += jnp.where(feasible & definite, rounding, 0)
    weights = jnp.where(model.soft, penalty, of_hard)
    comparison = _Comparison(active, weights, violation, noise, rtol)

    # Where the violation is concave, it tells its own distance: that which halves it.
    own = jnp.where(~feasible & (curvatures < 0), jnp.sqrt(violation / -curvatures), 1)
    distances = jnp.outer(jnp.asarray(_DISTANCES, length.dtype), jnp.ones_like(own))
    probe = jax.vmap(functools.partial(_is_better, local, comparison))
    # One distance at a time, as all the trial plans together would set the peak memory.
    better, x = lax.map(
        lambda distance: probe(directions, curvatures, distance),
        jnp.vstack([own, distances]),
    )
    concave = ~feasible & (curvatures < -violation / 10).any()
    return _Descent(x.reshape(better.size, -1)[better.argmax()], better.any(), concave)


def _is_better(
    local: LocalModel, by: _Comparison, v: Array, curvature: Array, distance: Array
) -> tuple[Array, Array]:
    """Whether a step lowers f from a feasible point, or else the violation; and x."""
    model, point = local.model, local.point
    feasible, y = ~point.relaxed.any(), by.active * point.y
    x = jnp.clip(point.x + distance * v, model.lb, model.ub)
    (value, c), (d_value, d_c) = jax.jvp(model.evaluate, (x,), (x - point.x,))
    violation, slope = model.violation(c), d_value + (y * d_c).sum()
    # A tangent leaves curved rows. The Lagrangian measures the rise along them.
    lagrangian = (y * (c - point.c)).sum() + feasible * (value - point.value)
    # Far from the rows it falls where f rises, and jumps would cycle. That is risked
    # only on what may be a saddle, which the QP's steps would never leave.
    trapped = point.passed | ((point.terms == 0) & ~model.unused).any()
    lagrangian += jnp.where(feasible & ~trapped, abs(y * (c - point.c)).sum(), 0)

    def rise(counted: Array, of_others: Array | float) -> Array:
        violated = (counted & (violation > point.row_tolerance)).any()
        growth = by.weights * (violation - model.violation(point.c))
        of_rows = jnp.where(counted, growth, 0).sum() + of_others
        return jnp.where(feasible, jnp.where(violated, jnp.inf, lagrangian), of_rows)

    whole, along = rise(jnp.ones_like(by.active), 0), rise(~by.active, lagrangian)
    allowed, root = (point.dual_tolerance * abs(x - point.x)).sum(), jnp.sqrt(by.rtol)
    needed = by.noise + jnp.where(feasible, allowed, root * by.violation)
    falls = feasible & (curvature < 0) & (along < -needed) & (distance <= 1)
    falls |= whole < -needed

    # A large constant hides a fall from the objective, not from its derivatives.
    typical = (v**2 * (local.metric + point.terms / local.length)).sum()
    bends = curvature < -jnp.where(feasible, root * typical, by.violation) / 10
    bends &= (along < by.noise + curvature * distance**2 / 8) & (distance <= 1)
    slopes_down = feasible & (whole <= by.noise) & (slope < -4 * allowed)
    falls |= (bends | slopes_down) & (distance > 1e-2)
    return falls & jnp.isfinite(value + violation.sum()), x


def _relative_size(setup: Setup, step: Array) -> tuple[Array, Array]:
    """Returns a step over the size of each variable at the start, and its largest."""
    relative = step / jnp.maximum(setup.first_scales.length + abs(setup.start.x), 1)
    return relative, largest(relative)


def is_flat(setup: Setup, point: Point, scales: Scales, singular: Array) -> Array:
    """Whether a point passes the tests only because f has become flat on the way."""
    model, start, quadratic, x = setup.model, setup.start, point.quadratic, point.x
    eps = jnp.finfo(x.dtype).eps
    # A variable may have moved onto a plateau, and lost all effect, as by underflow.
    in_rows = quadratic.absolute.vjp((model.soft | model.exact).astype(x.dtype))
    size = abs(x) + abs(start.x) + point.size
    effect = size * (point.terms + size * quadratic.diagonal())
    plateau = effect <= eps * jnp.minimum(abs(point.value), point.curvature)
    inside = (model.lb < x) & (x < model.ub) & ~model.unused & (x != start.x)
    plateau = (plateau & inside & (in_rows == 0)).any() & (point.value != 0)

    # Or the way may have added so much rounding to a block's gradient that its slope is
    # lost. An unbounded quadratic ends so.
    way = jnp.minimum(abs(x - start.x), abs(x))
    terms = jnp.maximum(point.terms, abs(start.quadratic.gradient))
    allowed = jnp.where(singular, 1e-3, 1 / SINGULAR) * terms
    excess = eps * quadratic.absolute.hvp(way) - allowed
    lost = (block_sum(quadratic, scales.block, way * excess) > 0).any()
    _, travelled = _relative_size(setup, x - start.x)
    return plateau | lost | singular & (travelled > eps**_RAY_POWER)


def is_unbounded(setup: Setup, point: Point, step: Array) -> Array:
    """Whether the last step is a feasible ray along which the objective falls."""
    model, eps = setup.model, jnp.finfo(step.dtype).eps
    if model.price is not None:
        model = into_objective(model, model.priced)
    _, travelled = _relative_size(setup, point.x - setup.start.x)

    def follow() -> Array:
        relative, size = _relative_size(setup, step)
        ray = jnp.where(abs(relative) > eps**0.5 * size, step, 0) / size
        distance = jnp.maximum(eps**_RAY_POWER, travelled)
        x = point.x + distance * ray
        _, value, c = model.trial(x)
        slope = (point.quadratic.gradient * ray).sum()
        falls = (slope < 0) & (value <= point.value + distance * slope / 2)
        falls &= value < point.value - abs(point.value)  # unlike a plateau's rounding
        allowed = 100 * eps * point.quadratic.absolute.jvp(abs(x)) + point.row_tolerance
        # On curved rows there is no ray, but the iterates themselves go that far.
        holds = (model.violation(c) <= allowed).all() | (travelled > eps**_RAY_POWER)
        unlimited = jnp.isinf(jnp.where(ray > 0, model.ub, model.lb))
        return falls & holds & ((ray == 0) | unlimited).all()

    far = (travelled > eps**-0.5) & ~point.violation.any()
    return cond(far, follow, lambda: FALSE)

"""The proofs behind `SOLVED`, `INFEASIBLE` and `UNBOUNDED`."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxopt_suite._kernels import vary_like
from jaxopt_suite._numerics import largest
from jaxopt_suite._numerics.valleys import may_hide_a_slope, value_rounding
from jaxopt_suite.control._local_model import (
    NARROW,
    SINGULAR,
    LocalModel,
    NewtonStep,
    exact_newton_step,
    irregular,
    least_curvature,
    newton_step,
)
from jaxopt_suite.control._model import Model, slope_fn, violation
from jaxopt_suite.control._optimality import Point, Tolerances
from jaxopt_suite.control._scaling import Scales, block_sum

# The multiples of the lengths at which a direction is tried, the likeliest first.
_DISTANCES = 4.0 ** np.array(sorted(range(-10, 11), key=abs))
# Newton steps within the tolerance, for a variable near a singularity. Each goes only
# this far towards a bound, where its derivatives may overflow.
_MOST_EXTRA_STEPS, _FRACTION_TO_BOUNDARY = 16, 0.99


class Verdict(NamedTuple):
    """What the local model makes of a point that looks stationary."""

    solved: Array
    infeasible: Array
    active: Array
    jump: Array  # whether the next iterate is x and y, with no QP
    x: Array
    y: Array
    newton: Array  # the Newton step
    noisy: Array  # the entries in which such steps have stopped shrinking
    row_error: Array  # of the active rows, relative to their tolerances
    extra_steps: Array  # taken within the tolerance, as the curvature still changed
    singular: Array  # whether x is solved, with a Hessian that rounding makes singular


def no_verdict(point: Point) -> Verdict:
    """That on a point which was not examined."""
    no, zero = jnp.bool_(False), jnp.zeros_like(point.x)
    return Verdict(
        no,
        no,
        point.active,
        no,
        point.x,
        point.y,
        zero,
        zero > 0,
        0 * point.value,
        jnp.int32(0),
        no,
    )


def _stiffness(point: Point) -> Array:
    return (abs(point.x) * point.quadratic.map_entries(abs).curve(abs(point.x))).sum()


def _escape(
    local: LocalModel, newton: NewtonStep, penalty: Array, rtol: Array
) -> tuple[tuple[Array, Array], Array]:
    """Looks for a better point along directions in which the model does not rise.

    Returns whether there is one, and it. Better is a lower objective at a feasible
    point, and else a lower violation. Also returns whether the violation is concave.
    """
    model, point, length = local.model, local.point, local.length
    eps, feasible = jnp.finfo(length.dtype).eps, ~point.relaxed.any()
    signs = jnp.array([1, -1], length.dtype)
    # A bound that only the objective pressed on does not hold the violation back.
    pressed = (abs(newton.y) > abs(point.y) / 1000) | (model.lower == model.upper)
    newton = newton._replace(active=newton.active & pressed)
    skipped = jnp.zeros((2, len(length)), length.dtype), jnp.full_like(signs, jnp.inf)
    directions, curvatures = lax.cond(
        newton.definite,
        lambda: vary_like(skipped, point),
        lambda: vary_like(
            lax.map(lambda s: least_curvature(local, newton.active, s), signs), point
        ),
    )
    directions = jnp.vstack([directions, newton.d / largest(newton.d / length)])
    curvatures = jnp.append(curvatures, jnp.inf)

    now = violation(model, point.rows)
    debt = jnp.where(point.broken > 0, abs(point.y) * now, 0).sum()
    weights = jnp.where(
        model.soft,
        penalty,
        2 * abs(point.y)
        + largest(point.y * point.row_scales.norm) / point.row_scales.norm,
    )
    row_terms = point.quadratic.map_entries(abs).rows(abs(point.x))
    noise = jnp.where(feasible, abs(point.value), debt)
    noise = 10 * eps * (noise + (abs(point.y) * row_terms).sum())
    noise += jnp.where(
        feasible & newton.definite, value_rounding(point.value, _stiffness(point)), 0
    )
    # Whether x may be on a saddle, which the QP's steps would never leave.
    trapped = point.passed | ((point.terms == 0) & ~model.unused).any()

    def probe(v: Array, curvature: Array, distance: Array) -> tuple[Array, Array]:
        x = jnp.clip(point.x + distance * v, model.lb, model.ub)
        (value, rows), slopes = jax.jvp(model.evaluate, (x,), (x - point.x,))
        excess, y = violation(model, rows), newton.active * point.y
        # A tangent leaves curved rows. The Lagrangian gives the rise along them.
        lagrangian = (y * (rows - point.rows)).sum() + feasible * (value - point.value)
        # Far from the rows it falls where the objective rises, and jumps would cycle.
        departure = abs(y * (rows - point.rows)).sum()
        lagrangian += jnp.where(feasible & ~trapped, departure, 0)
        slope = slopes[0] + (y * slopes[1]).sum()

        def rise(counted: Array, of_others: Array | float) -> Array:
            broken = (counted & (excess > point.row_tolerance)).any()
            of_rows = jnp.where(counted, weights * (excess - now), 0).sum()
            return jnp.where(
                feasible, jnp.where(broken, jnp.inf, lagrangian), of_rows + of_others
            )

        whole, along = (
            rise(jnp.ones_like(newton.active), 0),
            rise(~newton.active, lagrangian),
        )
        allowed = (point.slope_tolerance * abs(x - point.x)).sum()
        needed = noise + jnp.where(feasible, allowed, jnp.sqrt(rtol) * debt)
        falls = (whole < -needed) | feasible & (curvature < 0) & (along < -needed) & (
            distance <= 1
        )

        # A large constant hides a fall from the objective, not from its derivatives.
        typical = (v**2 * (local.metric + point.terms / length)).sum()
        bends = curvature < -jnp.where(feasible, jnp.sqrt(rtol) * typical, debt) / 10
        bends &= (along < noise + curvature * distance**2 / 8) & (distance <= 1)
        slopes_down = feasible & (whole <= noise) & (slope < -4 * allowed)
        falls |= (bends | slopes_down) & (distance > 1e-2)
        return falls & jnp.isfinite(value + excess.sum()), x

    # Where the violation is concave, it tells its own distance: that which halves it.
    own = jnp.where(~feasible & (curvatures < 0), jnp.sqrt(debt / -curvatures), 1)
    distances = jnp.outer(jnp.asarray(_DISTANCES, length.dtype), jnp.ones_like(own))
    along_each = jax.vmap(jax.vmap(probe), (None, None, 0))
    better, x = along_each(directions, curvatures, jnp.vstack([own, distances]))
    concave = ~feasible & (curvatures < -debt / 10).any()
    return (better.any(), x.reshape(better.size, -1)[better.argmax()]), concave


def _follow_valley(local: LocalModel, newton: NewtonStep) -> tuple[Any, ...]:
    """As `_escape`, along a narrow valley.

    Also returns whether the Hessian is singular to rounding, and whether the valley may
    slope. A curved one may do so although no straight step gains anything.
    """
    model, point = local.model, local.point
    d, curvature, promise, flattest, least = exact_newton_step(local, newton)
    rounding = value_rounding(point.value, _stiffness(point))

    def gain(step_size: Array) -> tuple[Array, Array]:
        x = jnp.clip(point.x + step_size * d, model.lb, model.ub)
        value, rows = model.evaluate(x)
        departure = abs(rows - point.rows) + point.row_tolerance
        noise = rounding + (abs(newton.y) * departure).sum()
        usable = (violation(model, rows) <= point.row_tolerance).all()
        usable &= (abs(x - point.x) > point.x_tolerance).any() & jnp.isfinite(value)
        return jnp.where(usable, point.value - value - noise, -jnp.inf), x

    def inside_bounds(x: Array) -> Array:
        inside = ((model.lb <= x) & (x <= model.ub)).all()
        return model.evaluate(jnp.where(inside, x, point.x))[0]

    gains, x = jax.vmap(gain)(jnp.array([1, 1 / 4, 1 / 16], d.dtype))
    falls = (gains.max() > 0) & (curvature < NARROW)
    slopes = promise > 2 * rounding + (abs(newton.y) * point.row_tolerance).sum()
    slopes |= ~newton.y.any() & may_hide_a_slope(
        inside_bounds,
        point.x,
        point.value,
        _stiffness(point),
        flattest,
        least,
    )
    return (falls, x[gains.argmax()]), curvature < SINGULAR, slopes


def _beside_a_singularity(
    local: LocalModel, d: Array, y: Array, rtol: Array
) -> tuple[Array, Array]:
    """Tests a Newton step at its end, as x log x or sqrt(x) near 0 make it too short.

    Returns whether the curvature changes by more than the tolerance along it, and
    whether the slope then also remains. At a minimum of a high power only the first
    holds, as a step leaves under 1/e of the slope.
    """
    model, point, quadratic = local.model, local.point, local.quadratic
    gradient_fn = slope_fn(model.evaluate, 1, y)
    x = jnp.clip(point.x + d, model.lb, model.ub)
    slope, curved = jax.jvp(lambda x: gradient_fn(x)[0], (x,), (d,))
    change = abs(curved - quadratic.curve(d))
    terms = quadratic.map_entries(abs).curve(abs(d))
    before = abs(quadratic.gradient + quadratic.columns(y))
    counted = jnp.isfinite(slope) & ~model.unused
    changes = ~(change <= 10 * rtol * terms) & (before > rtol * point.terms)
    remains = abs(slope) > jnp.maximum(np.exp(-1) * before, rtol * point.terms)
    return (counted & changes).any(), (counted & (change > terms / 4) & remains).any()


def _curvature_is_rounding(local: LocalModel, newton: NewtonStep) -> Array:
    """Whether rounding x changes the least curvature by over a third.

    Beside a valley of minima that curvature is in proportion to the gradient.
    """
    point, quadratic = local.point, local.quadratic
    noise = irregular(point.x, 1.0)
    flattest, _ = quadratic.solve(
        newton.factors, jnp.sqrt(local.metric) * noise, 0 * newton.y
    )
    gradient_fn = slope_fn(local.model.evaluate, 1, newton.y)
    x = point.x * (1 + 2 * jnp.finfo(noise.dtype).eps * jnp.sign(noise))
    x = jnp.clip(x, local.model.lb, local.model.ub)
    _, product = jax.jvp(lambda x: gradient_fn(x)[0], (x,), (flattest,))
    curvature = (flattest * quadratic.curve(flattest)).sum()
    across = (newton.weights * quadratic.rows(flattest) ** 2).sum()
    return abs((flattest * product).sum() - curvature) > abs(curvature + across) / 3


def examine(local: LocalModel, last: Verdict, penalty: Array, rtol: Array) -> Verdict:
    """Confirms a minimum, or says where to go on.

    At a feasible point `local` models the Lagrangian, and the Newton step must be
    within the tolerance in each variable. Elsewhere it models the violation, of which
    the step must remove next to nothing. Neither may fall along a flat or concave
    direction.
    """
    model, point, length = local.model, local.point, local.length
    feasible, newton = ~point.relaxed.any(), newton_step(local)
    d = jnp.where(model.unused, 0, newton.d)

    # Steps that go back and forth without shrinking follow the functions' own rounding.
    hidden = jnp.sqrt(abs(point.value) / local.metric)
    noise = 100 * jnp.finfo(d.dtype).eps * (abs(point.x) + hidden)
    short = abs(d) <= jnp.sqrt(rtol) * (length + 10 * point.size) + noise
    reversal = (jnp.sign(d) * jnp.sign(last.newton) < 0) & (
        abs(d) > abs(last.newton) / 2
    )
    slack = jnp.minimum(*local.slacks(point.rows))
    row_error = largest(
        jnp.where(newton.active, jnp.nan_to_num(slack / point.row_tolerance), 0)
    )
    noisy = (
        (abs(d) <= jnp.sqrt(rtol) * point.size + noise)
        & (last.noisy | reversal)
        & point.passed
        & newton.consistent
        & (row_error <= 2 * last.row_error)  # or the last step was only inexact
    )
    rounding = local.quadratic.unpool(local.quadratic.pool(newton.rounding))
    converged = point.passed & ((abs(d) <= point.x_tolerance + rounding) | noisy).all()
    # The tolerance has a floor for zeros, which is too wide for a variable in small
    # units. One more Newton step gives it its digits.
    magnitude = local.quadratic.unpool(local.quadratic.pool(abs(point.x)))
    coarse = (abs(d) > 4 * rtol * magnitude + rounding) & (2 * abs(d) < magnitude)
    converged &= last.jump | ~coarse.any()
    changes, remains = _beside_a_singularity(local, d, newton.y, rtol)
    extra_steps = last.extra_steps + (converged & changes & ~remains)
    converged &= ~remains & (~changes | (extra_steps > _MOST_EXTRA_STEPS))
    # The Hessian was taken with the old multipliers, so the step must not undo them.
    sizes = point.quadratic.map_entries(abs)
    blur = point.slope_tolerance + sizes.curve(
        jnp.finfo(d.dtype).eps * 16 * abs(point.x)
    )
    change = abs(point.quadratic.columns(newton.y - point.y))
    converged &= (change <= blur + point.terms / 2).all(where=~model.unused)
    converged &= (slack >= -point.final_tolerance).all()
    converged &= (slack <= 2 * point.final_tolerance).all(where=newton.active)

    penalized = jnp.where(point.relaxed, point.y, 0)
    promise = abs((penalized * local.quadratic.rows(d)).sum())
    promise += (point.active * abs(point.y) * point.broken).sum()
    negligible = jnp.sqrt(rtol) * point.broken / 100
    negligible += jnp.minimum(point.row_tolerance, point.broken / 100)
    conflict = ~feasible & (promise < (abs(penalized) * negligible).sum())

    stationary = (converged | conflict) & newton.consistent
    # Beside a singularity the Newton step is short, however large the slope.
    unexplained = (abs(point.slope) > point.slope_tolerance).any()
    stay = jnp.bool_(False), point.x
    descent, singular, slopes = lax.cond(
        feasible & ~(newton.definite & short.all()),
        lambda: vary_like(_follow_valley(local, newton), point),
        lambda: vary_like((stay, jnp.bool_(False), jnp.bool_(False)), point),
    )
    (escapes, x), concave = lax.cond(
        jnp.where(feasible, ~newton.definite | stationary & unexplained, stationary)
        & ~descent[0],
        lambda: vary_like(_escape(local, newton, penalty, rtol), point),
        lambda: vary_like((descent, jnp.bool_(False)), point),
    )
    # At a vertex the rows fix x, also where the Hessian is not definite.
    singular |= ~newton.active.any() & ~newton.definite
    if not local.quadratic.staged:  # which spares a control problem's compilation
        singular |= _curvature_is_rounding(local, newton)
    polishes = feasible & newton.consistent & short.all() & ~escapes
    gap = jnp.where(d < 0, point.x - model.lb, model.ub - point.x)
    reached = jnp.where(changes, _FRACTION_TO_BOUNDARY * gap, jnp.inf)
    moved = jnp.clip(point.x + jnp.clip(d, -reached, reached), model.lb, model.ub)
    return Verdict(
        solved=stationary & feasible & ~escapes & ~slopes,
        infeasible=stationary & ~feasible & ~escapes & ~concave,
        active=jnp.where(newton.consistent, newton.active, point.active),
        jump=escapes | polishes,
        x=jnp.where(escapes, x, moved),
        y=jnp.where(polishes, newton.y, point.y),
        newton=d,
        noisy=noisy,
        extra_steps=extra_steps,
        row_error=row_error,
        singular=stationary & singular,
    )


def on_plateau(model: Model, point: Point, start: Array) -> Array:
    """Whether a variable has moved to where it has lost all effect, as by underflow."""
    sizes, x = point.quadratic.map_entries(abs), point.x
    in_rows = sizes.columns((model.soft | model.exact).astype(x.dtype))
    size = abs(x) + abs(start) + point.size
    effect = size * (point.terms + size * point.quadratic.diagonal())
    noticed = jnp.finfo(x.dtype).eps * jnp.minimum(abs(point.value), point.curvature)
    flat = (effect <= noticed) & (in_rows == 0)
    inside = (model.lb < x) & (x < model.ub) & ~model.unused
    return (flat & inside & (x != start)).any() & (point.value != 0)


def lost_in_rounding(
    point: Point, scales: Scales, tolerances: Tolerances, singular: Array
) -> Array:
    """Whether x has gone so far along a flat direction that its slope is rounding.

    An unbounded quadratic ends so. In each block, the rounding that the way from the
    start has added to the gradient is compared with the gradient's terms.
    """
    quadratic = point.quadratic
    way = jnp.minimum(abs(point.x - tolerances.start), abs(point.x))
    rounding = jnp.finfo(way.dtype).eps * quadratic.map_entries(abs).curve(way)
    terms = jnp.maximum(point.terms, abs(tolerances.first_gradient))
    allowed = jnp.where(singular, 1e-3, 1 / SINGULAR) * terms
    return (block_sum(quadratic, scales.block, way * (rounding - allowed)) > 0).any()


def is_unbounded(
    model: Model, point: Point, step: Array, start: Array, reach: Array
) -> Array:
    """Whether the last step is a feasible ray along which the objective falls.

    `reach` is the size of each variable at the start. The ray is tested as far out as
    rounding lets its direction be trusted.
    """
    eps = jnp.finfo(step.dtype).eps
    travelled = largest((point.x - start) / reach)

    def follow() -> Array:
        size = largest(step / reach)
        ray = jnp.where(abs(step / reach) > eps**0.5 * size, step, 0) / size
        distance = jnp.maximum(eps**-1.75, travelled)
        x = point.x + distance * ray
        bound = jnp.where(ray > 0, model.ub, model.lb)
        value, rows = model.evaluate(jnp.clip(x, model.lb, model.ub))
        slope = (point.quadratic.gradient * ray).sum()
        falls = (slope < 0) & (value <= point.value + distance * slope / 2)
        falls &= value < point.value - abs(point.value)  # unlike a plateau's rounding
        drift = point.quadratic.map_entries(abs).rows(abs(x))
        allowed = 100 * eps * drift + point.row_tolerance
        # On curved rows there is no ray, but the iterates themselves go that far.
        holds = (violation(model, rows) <= allowed).all() | (travelled > eps**-1.75)
        return vary_like(falls & holds & ((ray == 0) | jnp.isinf(bound)).all(), point)

    far = (travelled > eps**-0.5) & ~point.broken.any()
    return lax.cond(far, follow, lambda: vary_like(jnp.bool_(False), point))

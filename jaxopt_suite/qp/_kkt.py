"""The optimality conditions for a known set of active rows.

    P x + C'y = f,    C x - delta y = g

A regularized neighbour is factored, and iterative refinement undoes the regularization.
So dependent rows and a singular P are fine: what the system leaves open stays near the
start. A row whose dual regularization delta is infinite keeps its y.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
import optax
from jax import Array

from jaxopt_suite._core import FALSE, ZERO, do_while, only_if, repeat
from jaxopt_suite._numerics import finite_or_zero, irregular, largest, matmul, summarize
from jaxopt_suite.qp._constants import TUNING, precision_of
from jaxopt_suite.qp._forms import Form, Pair
from jaxopt_suite.qp._scaling import Blocks

# Where refinement is too slow, the next level regularizes this much less.
LEVELS, _LEVEL_FACTOR = 4, 1e-3
# With less, conjugate gradients converge too slowly.
_ITERATIVE_REGULARIZATION = 1e-2


class System(NamedTuple):
    """The matrices of the equations."""

    form: Form
    delta: Array
    size: Array  # of P, or 1 if P is 0
    blocks: Blocks | None = None  # if given, no block's noise excuses another's error


class _Refinement(NamedTuple):
    point: Pair
    residuals: Pair
    left: Array  # see `unresolved`
    count: Array = ZERO


def _regularization(system: System, level: Array) -> Array:
    first = precision_of(system.size).regularization
    return first * _LEVEL_FACTOR ** level.astype(system.size.dtype)


def factor(system: System, level: Array) -> Any:
    """Factors the regularized system."""
    form, delta, size = system.form, system.delta, system.size
    primal = _regularization(system, level)
    dual = primal if form.direct else _ITERATIVE_REGULARIZATION
    return form.factor_kkt(primal * size, 1 / (delta + dual / size))


def residuals(system: System, rhs: Pair, point: Pair) -> Pair:
    """Returns what is left of f and g."""
    form, delta, (f, g), (x, y) = system.form, system.delta, rhs, point
    primal = g - form.jvp(x) + finite_or_zero(delta) * y
    return Pair(f - form.hvp(x) - form.vjp(y), jnp.where(delta < jnp.inf, primal, 0))


def unresolved(
    system: System, rhs: Pair, point: Pair, left: Pair, tolerance: Any, noise: Any
) -> Array:
    """The largest residual among the equations that miss a fraction of their terms.

    An equation with no right-hand side may have only noise for terms, so it is allowed
    `noise` times the largest ones.
    """
    (x, y), size, blocks = point, system.size, system.blocks
    row_terms, gradient_terms = system.form.magnitudes(x, y)
    row_terms += abs(finite_or_zero(system.delta) * y)
    if blocks is None:
        length, gradient = summarize(largest_of=[x, gradient_terms])
    else:
        length, gradient = (blocks.largest(abs(a), 0.0) for a in (x, gradient_terms))
    of_gradient = jnp.maximum(gradient, TUNING.coupling * length * size)
    of_rows = jnp.maximum(length, TUNING.coupling * gradient / size)
    # A derivative's right-hand side may be a tangent times the noise in x.
    negligible = 0 if blocks is None else TUNING.coupling
    if blocks is not None:
        of_gradient, of_rows = of_gradient[blocks.variables], of_rows[blocks.rows]

    def missed(residual: Array, terms: Array, given: Array, most: Array) -> Array:
        floor = noise * most
        floor = jnp.where(abs(given) <= negligible * floor, floor, 0)
        met = abs(residual) <= tolerance * (terms + abs(given)) + floor
        return largest(jnp.where(met, 0, residual))

    return jnp.maximum(
        missed(left.x, gradient_terms, rhs.x, of_gradient),
        missed(left.y, row_terms, rhs.y, of_rows),
    )


def refine(
    system: System, factors: Any, rhs: Pair, start: Pair, tolerance: Any
) -> tuple[Pair, Pair]:
    """Improves x and y for as long as that helps. Returns them and their residuals."""

    def step(now: _Refinement) -> tuple[_Refinement, Array]:
        change = system.form.solve_kkt(factors, *now.residuals)
        point = optax.tree.add(now.point, change)
        found = residuals(system, rhs, point)
        left = unresolved(system, rhs, point, found, tolerance, tolerance)
        helps = (left < TUNING.progress * now.left) | (now.count < 2)
        again = (left > 0) & helps & (now.count + 1 < TUNING.refinements)
        return _Refinement(point, found, left, now.count + 1), again

    # A start that already holds is left alone, as a step could only make it drift.
    given = residuals(system, rhs, start)
    left = unresolved(system, rhs, start, given, tolerance, tolerance)
    last = do_while(step, _Refinement(start, given, left), due=left > 0)
    return last.point, last.residuals


def null_part(system: System, factors: Any, point: Pair) -> Pair:
    """Inverse iteration: what is left of a point lies nearly in the null space."""
    zeros = optax.tree.zeros_like(point)

    def step(point: Pair) -> Pair:
        left = residuals(system, zeros, point)
        return optax.tree.add(point, system.form.solve_kkt(factors, *left))

    return repeat(3, step, point)


def _curvature_is_lost(
    system: System, factors: Any, level: Array, point: Pair
) -> Array:
    """Whether x rests on a curvature that the rounding of cancelling multipliers hides.

    The residual cannot show that. Such entries of x are harmless if rows or other
    curvatures fix them, and not if only the regularization limits them.
    """
    form, (x, y) = system.form, point
    own = form.diagonal() * abs(x)
    rounding = 10 * precision_of(x).rounding * form.magnitudes(x, y).gradient
    probe = ((own > 0) & (own < rounding)) * irregular(x)
    response = form.solve_kkt(factors, probe, jnp.zeros_like(y)).x
    return _regularization(system, level) * matmul(probe, response) > 1e-3


class _Attempt(NamedTuple):
    point: Pair
    g: Array
    factors: Any
    level: Array = ZERO
    reconciled: Array = FALSE
    solved: Array = FALSE


def solve_checked(system: System, factors: Any, f: Array, g: Array) -> Pair:
    """Solves from the factors of level 0. The result is NaN unless it passes its test.

    P and the right-hand side must be of about unit size.

    Dependent rows that ask for different things get their least-squares compromise.
    """
    form, zeros = system.form, Pair(jnp.zeros_like(f), jnp.zeros_like(g))
    tolerance, noise = precision_of(f).derivative, precision_of(f).rounding

    def attempt(now: _Attempt) -> tuple[_Attempt, Array]:
        factors = only_if(now.level > 0, lambda: factor(system, now.level), now.factors)
        start = optax.tree.where(now.level > 0, now.point, zeros)
        rhs = Pair(f, now.g)
        point, left = refine(system, factors, rhs, start, noise / 4)
        solved = unresolved(system, rhs, point, left, tolerance, noise) == 0
        # A point that has drifted along the null space has terms that excuse anything.
        solved &= largest(left.x) <= 0.01 * largest(jnp.concatenate(rhs))
        length, energy = largest(point.x), matmul(point.x, form.hvp(point.x))
        cause = jnp.maximum(largest(now.g), energy)
        solved &= (length <= 1) | (cause >= 100 * noise * length)
        lost = _curvature_is_lost(system, factors, now.level, point)
        unmet = jnp.where(system.delta == 0, left.y, 0)
        dependent = largest(form.vjp(unmet)) < tolerance * largest(unmet)
        dependent &= ~now.reconciled & g.any()
        point = optax.tree.where(jnp.isfinite(point.x).all(), point, start)
        reconciled = jnp.where(dependent, now.g - unmet, now.g)
        level = now.level + ~dependent
        found = _Attempt(point, reconciled, factors, level, ~FALSE, solved & ~lost)
        return found, ~solved & (level < LEVELS)

    last = do_while(attempt, _Attempt(zeros, g, factors))
    x, y = last.point
    # The regularization leaves noise in an x that the rows fix. A bound determines its
    # variable, and with g = 0 that noise is all there is of other such entries.
    if form.box:
        x = jnp.where(system.delta[-len(x) :] == 0, last.g[-len(x) :], x)
    x, y = (jnp.where(last.solved, a, jnp.nan) for a in (x, y))
    floor = noise * largest(form.magnitudes(x, y).gradient) / system.size
    rhs, flushed = Pair(f, g), Pair(jnp.where((abs(x) <= floor) & ~g.any(), 0, x), y)
    left = residuals(system, rhs, flushed)
    holds = unresolved(system, rhs, flushed, left, tolerance, noise) == 0
    return Pair(jnp.where(holds, flushed.x, x), y)

"""The optimality conditions for a known set of active rows.

    P x + C'y = f,    C x - compliance y = g

A regularized neighbour is factored, and iterative refinement undoes the regularization.
So dependent rows and a singular P are fine: what the system leaves open stays near the
start. A row of infinite compliance keeps its y.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
import optax
from jax import Array

from jaxopt_suite._core import only_if, repeat, while_loop
from jaxopt_suite._numerics import largest, matmul, summarize
from jaxopt_suite.qp._arrays import finite_or_zero
from jaxopt_suite.qp._forms import Form
from jaxopt_suite.qp._precision import precision_of
from jaxopt_suite.qp._scaling import Blocks

# Where refinement is too slow, the next level regularizes this much less.
LEVELS, _LEVEL_FACTOR = 4, 1e-3
_REFINEMENTS = 30
# The regularization passes at most this share of the noise in y on to x, and back.
_COUPLING = 1e-3
# Conjugate gradients bear no stiffer rows.
_ITERATIVE_REGULARIZATION = 1e-2

Pair = tuple[Array, Array]


class System(NamedTuple):
    """The matrices of the equations."""

    form: Form
    compliance: Array
    size: Array  # of P, or 1 if P is 0
    blocks: Blocks | None = None  # if given, no block's noise excuses another's error


class _Refinement(NamedTuple):
    point: Pair
    residuals: Pair
    left: Array  # see `unresolved`
    go_on: Array
    count: Array


def _regularization(system: System, level: Array) -> Array:
    first = precision_of(system.size).regularization
    return first * _LEVEL_FACTOR ** level.astype(system.size.dtype)


def factor(system: System, level: Array) -> Any:
    """Factors the regularized system."""
    form, compliance, size = system.form, system.compliance, system.size
    primal = _regularization(system, level)
    dual = primal if form.direct else _ITERATIVE_REGULARIZATION
    return form.factor_kkt(primal * size, 1 / (compliance + dual / size))


def residuals(system: System, rhs: Pair, point: Pair) -> Pair:
    """Returns what is left of f and g."""
    form, compliance, (f, g), (x, y) = system.form, system.compliance, rhs, point
    primal = g - form.rows(x) + finite_or_zero(compliance) * y
    return f - form.hessian(x) - form.columns(y), jnp.where(
        compliance < jnp.inf, primal, 0
    )


def unresolved(
    system: System, rhs: Pair, point: Pair, left: Pair, tolerance: Any, noise: Any
) -> Array:
    """The largest residual among the equations that miss a share of their own terms.

    An equation with no right-hand side may have only noise for terms, so it is allowed
    `noise` times the largest ones.
    """
    (x, y), size, blocks = point, system.size, system.blocks
    row_terms, gradient_terms = system.form.magnitudes(x, y)
    row_terms += abs(finite_or_zero(system.compliance) * y)
    if blocks is None:
        length, force = summarize(largest_of=[x, gradient_terms])
    else:
        length, force = (blocks.largest(abs(a), 0.0) for a in (x, gradient_terms))
    of_gradient = jnp.maximum(force, _COUPLING * length * size)
    of_rows = jnp.maximum(length, _COUPLING * force / size)
    if blocks is not None:
        of_gradient, of_rows = of_gradient[blocks.variables], of_rows[blocks.rows]

    def missed(residual: Array, terms: Array, given: Array, most: Array) -> Array:
        floor = jnp.where(given == 0, noise * most, 0)
        met = abs(residual) <= tolerance * (terms + abs(given)) + floor
        return largest(jnp.where(met, 0, residual))

    return jnp.maximum(
        missed(left[0], gradient_terms, rhs[0], of_gradient),
        missed(left[1], row_terms, rhs[1], of_rows),
    )


def refine(
    system: System, factors: Any, rhs: Pair, start: Pair, tolerance: Any
) -> tuple[Pair, Pair]:
    """Improves x and y for as long as that helps. Returns them and their residuals."""

    def step(now: _Refinement) -> _Refinement:
        point = optax.tree.add(
            now.point, system.form.solve_kkt(factors, *now.residuals)
        )
        found = residuals(system, rhs, point)
        left = unresolved(system, rhs, point, found, tolerance, tolerance)
        go_on = (left > 0) & ((left < 0.9 * now.left) | (now.count < 2))
        return _Refinement(point, found, left, go_on, now.count + 1)

    # A start that already holds is left alone, as a step could only make it drift.
    given = residuals(system, rhs, start)
    left = unresolved(system, rhs, start, given, tolerance, tolerance)
    first = given, left, left > 0, jnp.int32(0)
    last = while_loop(
        lambda now: now.go_on & (now.count < _REFINEMENTS),
        step,
        _Refinement(start, *first),
    )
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
    curvatures fix them, and not if only the regularization resists a force on them.
    """
    form, (x, y) = system.form, point
    own = form.diagonal() * abs(x)
    hidden = (own > 0) & (
        own < 10 * precision_of(x).rounding * form.magnitudes(x, y)[1]
    )
    force = hidden * jnp.sin(jnp.arange(1, len(x) + 1, dtype=x.dtype) ** 1.5)
    move = form.solve_kkt(factors, force, jnp.zeros_like(y))[0]
    return _regularization(system, level) * matmul(force, move) > 1e-3


class _Attempt(NamedTuple):
    point: Pair
    g: Array
    factors: Any
    level: Array
    reconciled: Array
    solved: Array


def solve_checked(system: System, factors: Any, f: Array, g: Array) -> Pair:
    """Solves from the factors of level 0. The result is NaN unless it passes its test.

    P and the right-hand side must be of about unit size.

    Dependent rows that ask for different things get their least-squares compromise.
    """
    form, zeros = system.form, (jnp.zeros_like(f), jnp.zeros_like(g))
    tolerance, noise = precision_of(f).derivative, precision_of(f).rounding

    def attempt(now: _Attempt) -> _Attempt:
        factors = only_if(now.level > 0, lambda: factor(system, now.level), now.factors)
        start = optax.tree.where(now.level > 0, now.point, zeros)
        point, (dual, primal) = refine(system, factors, (f, now.g), start, noise / 4)
        solved = (
            unresolved(system, (f, now.g), point, (dual, primal), tolerance, noise) == 0
        )
        # A point that has drifted along the null space has terms that excuse anything.
        solved &= largest(dual) <= 0.01 * largest(jnp.concatenate([f, now.g]))
        length, energy = largest(point[0]), matmul(point[0], form.hessian(point[0]))
        cause = jnp.maximum(largest(now.g), energy)
        solved &= (length <= 1) | (cause >= 100 * noise * length)
        lost = _curvature_is_lost(system, factors, now.level, point)
        stiff = jnp.where(system.compliance == 0, primal, 0)
        dependent = largest(form.columns(stiff)) < tolerance * largest(stiff)
        dependent &= ~now.reconciled & g.any()
        return _Attempt(
            optax.tree.where(jnp.isfinite(point[0]).all(), point, start),
            jnp.where(dependent, now.g - stiff, now.g),
            factors,
            jnp.where(solved & lost, LEVELS, now.level + ~dependent),
            jnp.bool_(True),
            solved & ~lost,
        )

    no = jnp.bool_(False)
    last = while_loop(
        lambda now: ~now.solved & (now.level < LEVELS),
        attempt,
        _Attempt(zeros, g, factors, jnp.int32(0), no, no),
    )
    x, y = last.point
    # The regularization leaves noise in an x that the rows fix. A bound gives its
    # variable exactly, and with g = 0 that noise is all there is of other such entries.
    if form.box:
        x = jnp.where(system.compliance[-len(x) :] == 0, last.g[-len(x) :], x)
    x, y = (jnp.where(last.solved, a, jnp.nan) for a in (x, y))
    floor = noise * largest(form.magnitudes(x, y)[1]) / system.size
    flushed = jnp.where((abs(x) <= floor) & ~g.any(), 0, x), y
    left = residuals(system, (f, g), flushed)
    holds = unresolved(system, (f, g), flushed, left, tolerance, noise) == 0
    return jnp.where(holds, flushed[0], x), y

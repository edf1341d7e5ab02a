"""Cubic-regularized Newton steps, from any solver of the shifted Newton system."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxopt_suite._core import while_loop
from jaxopt_suite._kernels import vary_like
from jaxopt_suite._numerics import eigh, matmul, safe_norm
from jaxopt_suite.manifolds._arguments import ratio
from jaxopt_suite.manifolds._factors import symmetric
from jaxopt_suite.manifolds._problem import (
    Point,
    Problem,
    Trial,
    agreement,
    arbitrary,
    dot,
)

# From a shift and b to the tangent p with (H + shift * I) p = b, and to whether that
# matrix is positive definite on the tangent space.
Solve = Callable[[Array, Array], tuple[Array, Array]]

# A step may be this much shorter than the model's minimizer. A tighter bracket costs
# more solves than it saves steps.
_SLACK = 0.4


class CubicState(NamedTuple):
    """An iterate, the weight L of the cubic term, and a guess of the next shift."""

    point: Point
    stalled: Array
    weight: Array
    shift: Array


class _Bracket(NamedTuple):
    low: Array
    high: Array
    shift: Array  # the next to try
    step: Array  # at `high`
    singular: Array  # whether the matrix is indefinite at `low`
    done: Array


def start(point: Point, curvature: Array) -> CubicState:
    """Returns the state before the first step, given the size of the Hessian."""
    weight = ratio(curvature, safe_norm(point.x))
    return vary_like(CubicState(point, jnp.array(False), weight, curvature), point)


def dense_solver(problem: Problem, point: Point) -> Solve:
    """Diagonalizes the Hessian, as a matrix on the surrounding space."""
    hessian_fn = problem.hessian_fn(point)

    def project(v: Array) -> Array:
        return problem.on_face(point.x, point.face, v)

    identity = vary_like(jnp.eye(point.x.size, dtype=point.x.dtype), point.x)
    values, basis = eigh(
        symmetric(jax.vmap(lambda v: hessian_fn(project(v)))(identity))
    )
    rounding = 10 * jnp.finfo(values.dtype).eps * abs(values).max()
    values = jnp.where(values < -rounding, values, jnp.maximum(values, 0))

    def solve(shift: Array, b: Array) -> tuple[Array, Array]:
        step = matmul(basis, matmul(project(b), basis) / (values + shift))
        return project(step), values[-1] + shift > 0

    return solve


def _minimize_model(
    solve: Solve, gradient: Array, weight: Array, shift: Array
) -> tuple[Array, Array]:
    """Bisects for the shift that equals `weight * norm(step) / 2`."""

    def narrow(old: _Bracket) -> _Bracket:
        step, definite = solve(old.shift, -gradient)
        wanted = weight * safe_norm(step) / 2
        enough = definite & (wanted <= old.shift)
        low = jnp.where(enough, old.low, old.shift)
        high = jnp.where(enough, old.shift, old.high)
        middle = jnp.sqrt(low) * jnp.sqrt(high)
        # The shift sought is at least `wanted`, so this skips most of the halvings.
        lower = jnp.clip(jnp.sqrt(wanted) * jnp.sqrt(high), high / 16, high / 2)
        return _Bracket(
            low,
            high,
            jnp.where(low == 0, lower, jnp.where(jnp.isinf(high), 2 * low, middle)),
            jnp.where(enough, step, old.step),
            jnp.where(enough, old.singular, ~definite),
            enough & (wanted > _SLACK * old.shift) | (high < 1.05 * low),
        )

    zero, no = jnp.zeros_like(shift), jnp.array(False)
    first = _Bracket(zero, zero + jnp.inf, shift, jnp.zeros_like(gradient), no, no)
    found = while_loop(lambda bracket: ~bracket.done, narrow, first, max_steps=100)
    step, shift = found.step, found.high
    length = 2 * shift / weight

    def along_negative_curvature() -> Array:
        """The shift is just above an eigenvalue's, so inverse iteration is quick."""

        def inverse_step(_: Array, v: Array) -> Array:
            v = solve(shift, v)[0]
            return ratio(v, safe_norm(v))

        v = lax.fori_loop(0, 3, inverse_step, vary_like(arbitrary(step), step))
        along = dot(step, v)
        root = jnp.sqrt(along**2 + length**2 - dot(step, step))
        return step + (jnp.where(along < 0, -root, root) - along) * v

    hard = found.singular & (safe_norm(step) < _SLACK * length)
    return lax.cond(hard, along_negative_curvature, lambda: step), shift


def cubic_step(problem: Problem, state: CubicState, solve: Solve) -> CubicState:
    """Triples the weight until a step gains a tenth of what its model predicts.

    A step is first halved a few times, which costs no solve.
    """
    point = state.point

    def attempt(carry: tuple[Trial, Array, Array, Array]) -> tuple:
        weight, shift = carry[2:]
        step, shift = _minimize_model(solve, point.gradient, weight, shift)
        size, slope = safe_norm(step), -dot(point.gradient, step)

        def halve(last: tuple[Trial, Array, Array]) -> tuple[Trial, Array, Array]:
            share = last[2] / 2
            predicted = (shift / 2 - weight * share * size / 6) * (share * size) ** 2
            predicted += share * (1 - share / 2) * slope
            trial = problem.attempt(point, share * step)
            return trial, agreement(point, share * step, predicted, trial), share

        trial, rho, share = while_loop(
            lambda last: last[1] <= 0.1,
            halve,
            (carry[0], jnp.zeros_like(size), jnp.full_like(size, 2)),
            max_steps=5,
        )
        factor = jnp.where((rho > 0.75) & (share == 1), 0.5, share**-0.5)
        factor = jnp.where(rho > 0.1, factor, 3)
        # A step lost in rounding ends the search, as a NaN does.
        rho = jnp.where((size > point.shortest_step()) | (rho > 0.1), rho, jnp.nan)
        return trial, rho, factor * weight, jnp.sqrt(factor) * shift

    first = point.no_trial(), jnp.zeros_like(state.shift), state.weight, state.shift
    trial, rho, weight, shift = while_loop(
        lambda c: c[1] <= 0.1, attempt, first, max_steps=60
    )
    accepted = rho > 0.1
    return CubicState(
        problem.moved(point, trial, accepted),
        ~accepted & point.certain,
        jnp.where(accepted, weight, state.weight),
        jnp.where(accepted, shift, state.shift),
    )

"""Trust regions by Steihaug's truncated conjugate gradients, and the stopping test."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxopt_suite._core import while_loop
from jaxopt_suite._kernels import vary_like
from jaxopt_suite._numerics import safe_norm
from jaxopt_suite.manifolds._arguments import ratio
from jaxopt_suite.manifolds._problem import Point, Problem, agreement, arbitrary, dot

_MAX_PRODUCTS = 500


class _Conjugate(NamedTuple):
    step: Array
    residual: Array
    direction: Array
    reach: Array  # the step's length, had the radius not cut it


def truncated(
    hessian_fn: Callable[[Array], Array],
    gradient: Array,
    radius: Array,
    rtol: ArrayLike,
) -> tuple[Array, Array, Array]:
    """Returns a step within a radius, the model's gain, and the step's reach."""
    size = safe_norm(gradient)
    unit = ratio(gradient, size)

    def advance(state: _Conjugate) -> _Conjugate:
        step, residual, direction, _ = state
        product = hessian_fn(direction) / size
        square, curvature = dot(residual, residual), dot(direction, product)
        length = ratio(square, curvature)
        reach = jnp.where(curvature > 0, safe_norm(step + length * direction), jnp.inf)
        along, span = dot(step, direction), dot(direction, direction)
        room = jnp.maximum(radius**2 - dot(step, step), 0)
        edge = ratio(room, along + jnp.sqrt(along**2 + span * room))
        length = jnp.where(reach > radius, edge, length)
        residual = residual + length * product
        following = dot(residual, residual) / square * direction - residual
        return _Conjugate(step + length * direction, residual, following, reach)

    step, residual, _, reach = while_loop(
        lambda state: (state.reach <= radius) & (safe_norm(state.residual) > rtol),
        advance,
        _Conjugate(jnp.zeros_like(unit), unit, -unit, jnp.zeros_like(size)),
        max_steps=_MAX_PRODUCTS,
    )
    return step, -size * dot(step, unit + residual) / 2, reach


def _gradient_noise(problem: Problem, point: Point) -> Array:
    """Returns a vector such as the rounding of the Euclidean gradient leaves."""
    errors = jnp.finfo(point.x.dtype).eps * point.ambient * arbitrary(point.x)
    return problem.on_face(point.x, point.face, 2 * errors)


def distance(problem: Problem, point: Point, tolerance: Array) -> Array:
    """Estimates the way to a stationary point by Newton's step, up to `norm(x)`.

    The iterates of conjugate gradients only grow, so the first beyond the tolerance
    ends the work. Far from a solution this costs one product with the Hessian.
    """
    hessian_fn, noise = problem.hessian_fn(point), _gradient_noise(problem, point)
    size, floor = safe_norm(point.gradient), safe_norm(noise)
    rtol = jnp.maximum(jnp.finfo(size.dtype).eps ** 0.75, ratio(floor, size))
    reach = truncated(hessian_fn, point.gradient, tolerance, rtol)[2]
    free = problem.on_face(point.x, point.face, arbitrary(point.x))
    free = problem.on_face(point.x, point.face, free)
    rounding = 10 * jnp.finfo(size.dtype).eps

    def with_noise() -> Array:
        # A gradient that is lost in its own rounding proves nothing.
        curvature, usual = lax.map(
            lambda v: safe_norm(hessian_fn(ratio(v, safe_norm(v)))),
            jnp.stack([noise, free]),
        )
        # Noise that lies along a symmetry leads to no other value.
        curvature = jnp.where(curvature < rounding * usual, usual, curvature)
        flat = (curvature == 0) & (size == 0)
        return jnp.maximum(reach, jnp.where(flat, 0, floor / 4 / curvature))

    reach = lax.cond((reach <= tolerance) & (floor > 0), with_noise, lambda: reach)
    # At a vertex nothing is free, and the gradient is rounding alone.
    vertex = safe_norm(free) <= rounding
    vertex &= size <= rounding * safe_norm(point.ambient)
    reach = jnp.where(vertex, 0, reach)
    far = safe_norm(point.x) + 2 * tolerance
    reach = jnp.where(point.certain & (reach < far), reach, far)
    return jnp.where(jnp.isfinite(size), reach, jnp.nan)


class TrustState(NamedTuple):
    """An iterate, and how far the quadratic model is trusted around it."""

    point: Point
    stalled: Array
    radius: Array


def start(point: Point) -> TrustState:
    """Returns the state before the first step."""
    return vary_like(TrustState(point, jnp.array(False), safe_norm(point.x) / 8), point)


def trust_step(problem: Problem, state: TrustState) -> TrustState:
    """Tries one step. In a small region it is the projected gradient's."""
    point, radius = state.point, state.radius
    hessian_fn = problem.hessian_fn(point)
    step, predicted, reach = truncated(hessian_fn, point.gradient, radius, 0.05)
    trial = problem.attempt(point, step)
    rho = agreement(point, step, predicted, trial)
    grown = jnp.minimum(2 * radius, safe_norm(point.x))
    kept = jnp.where((rho > 0.75) & (reach > radius), grown, radius)
    shrunk = jnp.where(point.certain, safe_norm(step), radius) / 4
    radius = jnp.where(rho > 0.25, kept, shrunk)
    stalled = ~(radius > point.shortest_step())
    return TrustState(problem.moved(point, trial, rho > 0.1), stalled, radius)

"""Gradient descent and conjugate gradients, on Armijo's search."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxopt_suite._core import while_loop
from jaxopt_suite._kernels import vary_like
from jaxopt_suite._numerics import safe_norm
from jaxopt_suite.manifolds._arguments import ratio
from jaxopt_suite.manifolds._problem import Point, Problem, Trial, dot


class SearchState(NamedTuple):
    """An iterate, the next direction, and the last step over its direction's length."""

    point: Point
    stalled: Array
    direction: Array
    rate: Array
    steepest: Array  # whether the direction is the gradient's


def start(point: Point) -> SearchState:
    """Returns the state before the first step."""
    rate = ratio(safe_norm(point.x), 20 * safe_norm(point.gradient))
    state = SearchState(point, jnp.array(False), -point.gradient, rate, jnp.array(True))
    return vary_like(state, point)


def _sufficient(trial: Trial) -> Array:
    return (trial.linear_gain > 0) & (trial.gain >= 0.1 * trial.linear_gain)


def _search(
    problem: Problem, state: SearchState, rate: Array
) -> tuple[Point, Array, Array]:
    """Halves the rate until the move that the retraction makes gains enough."""
    point, size = state.point, safe_norm(state.direction)
    rate = jnp.minimum(rate, ratio(safe_norm(point.x), size))

    def halve(carry: tuple[Trial, Array]) -> tuple[Trial, Array]:
        return problem.attempt(point, carry[1] / 2 * state.direction), carry[1] / 2

    trial, found = while_loop(
        lambda c: ~_sufficient(c[0]) & (c[1] * size > point.shortest_step()),
        halve,
        (point.no_trial(), 2 * rate),
        max_steps=64,
    )
    accepted = _sufficient(trial)
    found = jnp.where(accepted, found, state.rate)
    return problem.moved(point, trial, accepted), found, accepted


def along(problem: Problem, point: Point, step: Array) -> tuple[Point, Array]:
    """Takes a step, or the longest half that gains. Also returns whether one does."""
    state = start(point)._replace(direction=step)
    point, _, accepted = _search(problem, state, jnp.ones_like(state.rate))
    return point, accepted


def gradient_step(problem: Problem, state: SearchState) -> SearchState:
    """One step of steepest descent, whose search starts at twice the last rate."""
    point, rate, accepted = _search(problem, state, 2 * state.rate)
    stalled = ~accepted & state.point.certain
    return SearchState(point, stalled, -point.gradient, rate, state.steepest)


def conjugate_step(problem: Problem, state: SearchState) -> SearchState:
    """One step of Polak-Ribiere+, whose search starts at the quadratic's minimum."""
    old, size = state.point, safe_norm(state.direction)
    unit = ratio(state.direction, size)
    curvature = dot(unit, problem.hessian_fn(old)(unit))
    best = ratio(ratio(-dot(old.gradient, unit), curvature), size)
    guess = jnp.where(curvature > 0, best, 2 * state.rate)
    point, rate, accepted = _search(problem, state, guess)

    scale = safe_norm(old.gradient)
    new = ratio(point.gradient, scale)
    weight = jnp.maximum(dot(new, new - ratio(old.gradient, scale)), 0)
    carried = problem.on_face(point.x, point.face, state.direction)
    direction = weight * carried - point.gradient
    restart = ~accepted | (weight == 0) | ~(dot(direction, new) < 0)
    direction = jnp.where(restart, -point.gradient, direction)
    stalled = ~accepted & state.steepest & old.certain
    return SearchState(point, stalled, direction, rate, restart)

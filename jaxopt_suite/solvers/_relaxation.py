"""Accelerated projected ascent on the concave relaxation of a set function."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax
from jaxtyping import Array

from jaxopt_suite._kernels import vary_like
from jaxopt_suite._numerics import Budget
from jaxopt_suite.solvers._set_functions import Rows


class _Point(NamedTuple):
    x: Array
    loads: Array


class State(NamedTuple):
    """The ascent's variables, with its best point, value and bound so far."""

    point: _Point
    ahead: _Point  # extrapolated, so perhaps outside the box
    momentum: Array
    curvature: Array
    width: Array
    best: Array
    value: Array
    bound: Array
    tangent: tuple[Array, Array]


class Relaxation:
    """The concave relaxation, without the choices that are too dear on their own."""

    def __init__(self, rows: Rows, budget: Budget, accelerated: bool) -> None:
        self.rows, self.budget, self.accelerated = rows, budget, accelerated
        self.eps = float(jnp.finfo(rows.dtype).eps)
        fits = budget.prices <= budget.each(budget.limits)
        self.allowed = jnp.broadcast_to(fits, rows.size)
        wanted = budget.spent(self.allowed)
        share = jnp.where(wanted > budget.limits, budget.limits / wanted, 1)
        self.uniform = self.at(self.allowed * budget.each(share))

    def at(self, x: Array) -> _Point:
        return _Point(x, self.rows.loads(x))

    def smoothed(self, point: _Point, width: Array) -> tuple[Array, ...]:
        return self.rows.tangent(point.loads, width, self.uniform.loads)

    def linearized(self, point: _Point, width: Array) -> tuple[Array, ...]:
        """Returns the rows' smooth values, the gradient, its reach and the bound."""
        heights, slopes, lines = self.smoothed(point, width)
        gradient = self.allowed * self.rows.gradient(slopes)
        most = (gradient * self.budget.linear_max(gradient)).sum()
        reach = most - (gradient * point.x).sum()
        top = self.rows.weighted(point.x, lines)
        return heights, gradient, reach, top + reach + 8 * self.eps * (abs(top) + most)

    def start(self, warm: tuple[Array, tuple[Array, Array]] | None) -> State:
        """Starts at the uniform point, or at an earlier point and its tangent."""
        point, one = self.uniform, jnp.ones((), self.rows.dtype)
        tangent, touch = (point.x, one / 2), point
        if warm is not None:
            fractional, (touched, width) = warm
            point = self.at(self.budget.project(self.allowed * fractional))
            tangent = self.allowed * touched, width
            touch = self.at(tangent[0])
        _, gradient, _, bound = self.linearized(touch, tangent[1])
        value, curvature = self.rows.value(*point), gradient.max()
        curvature = jnp.where(curvature > 0, curvature, 1)
        return State(
            point=point,
            ahead=point,
            momentum=one,
            curvature=curvature,
            width=tangent[1],
            best=point.x,
            value=value,
            bound=bound,
            tangent=tangent,
        )

    def step(self, state: State) -> State:
        rows, ahead = self.rows, state.ahead
        heights, gradient, reach, bound = self.linearized(ahead, state.width)
        noise = 2 * self.eps * abs(state.value)

        def attempt(carry: tuple[Any, ...]) -> tuple[Any, ...]:
            curvature = 2 * carry[0]
            point = self.at(self.budget.project(ahead.x + gradient / curvature))
            move = point.x - ahead.x
            rise = rows.weighted(move, self.smoothed(point, state.width)[0] - heights)
            promised = ((gradient - curvature / 2 * move) * move).sum()
            again = (rise < promised - noise) & jnp.isfinite(curvature)
            return curvature, point, rise, again

        # Each search begins at 0.8 of the last curvature, so that steps can grow.
        least = self.eps * gradient.max() + jnp.finfo(rows.dtype).tiny
        carry = jnp.maximum(0.4 * state.curvature, 64 * least), ahead, reach, True
        curvature, point, rise, _ = lax.while_loop(
            lambda carry: carry[3], attempt, vary_like(carry, state)
        )
        value, tighter = rows.value(*point), bound < state.bound
        best, bound = jnp.maximum(value, state.value), jnp.minimum(bound, state.bound)
        # When the smoothing is most of the gap, less is smoothed.
        narrow = (reach - rise < (bound - best) / 2) & (state.width > self.eps**0.5)
        turned = ((point.x - ahead.x) * (point.x - state.point.x)).sum() < 0
        old = jnp.where(turned | (not self.accelerated), 1, state.momentum)
        momentum = (1 + jnp.sqrt(1 + 4 * old**2)) / 2
        return State(
            point=point,
            ahead=jax.tree.map(
                lambda a, b: a + (old - 1) / momentum * (a - b), point, state.point
            ),
            momentum=momentum,
            curvature=curvature,
            width=jnp.where(narrow, state.width / 2, state.width),
            best=jnp.where(value > state.value, point.x, state.best),
            value=best,
            bound=bound,
            tangent=optax.tree.where(tighter, (ahead.x, state.width), state.tangent),
        )

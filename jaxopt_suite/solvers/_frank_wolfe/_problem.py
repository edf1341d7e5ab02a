"""An objective over a convex set, with the gaps and bounds that its oracle gives."""

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxopt_suite._core import (
    Objective,
    Optimality,
    Status,
    first_status,
    flatten,
    grad,
    stop_gradient,
    value_and_grad,
)
from jaxopt_suite._numerics import finite_or_zero, probes, safe_norm
from jaxopt_suite.sets import Box, Product
from jaxopt_suite.sets._internal import (
    BudgetSet,
    SimpleSet,
    exact,
    linear_min,
    violation,
)
from jaxopt_suite.solvers._frank_wolfe._certificate import Mean, rounding


class Point(NamedTuple):
    """An iterate."""

    x: Mean
    smooth: Array  # f alone
    gradient: Array
    penalty: Array

    @property
    def value(self) -> Array:
        """The objective."""
        return self.smooth + self.penalty


class OverSet(Objective):
    """`f + penalty_fn` over a set that is known by its linear minimization oracle."""

    convex_set: Any
    penalty_fn: Callable[..., Any] | None

    def __init__(
        self, f: Any, convex_set: Any, x0: Any, args: Any, penalty_fn: Any
    ) -> None:
        super().__init__(f, x0, args)
        self.convex_set, self.penalty_fn = convex_set, penalty_fn

    @property
    def projects(self) -> bool:
        """Whether the set has a projection."""
        return isinstance(self.convex_set, SimpleSet | BudgetSet)

    @property
    def approximate(self) -> bool:
        """Whether a bound needs a better oracle than the steps use."""
        return jax.tree.structure(exact(self.convex_set)) != jax.tree.structure(
            self.convex_set
        )

    def oracle(self, cost: Array, *, certain: bool = False) -> Array:
        """Returns the cheapest vertex. Unless `certain`, it may be approximate."""
        convex_set = exact(self.convex_set) if certain else self.convex_set
        vertex = linear_min(convex_set, self.as_tree(cost))
        return flatten("convex_set's result", vertex, cost.dtype)[0]

    def penalty(self, x: Array) -> Array:
        """Returns the term that the oracle minimises together with the cost."""
        if self.penalty_fn is None:
            return jnp.zeros((), x.dtype)
        return self.scalar("penalty_fn", self.penalty_fn, x)

    def at(self, x: Mean) -> Point:
        """Evaluates the objective."""
        return Point(x, *value_and_grad(self)(x.value), self.penalty(x.value))

    def gap(self, point: Point, vertex: Array) -> Array:
        """Returns the Frank-Wolfe gap."""
        linear = (point.gradient * (point.x.value - vertex)).sum()
        return linear + point.penalty - self.penalty(vertex)

    def tangent_bound(self, point: Point, vertex: Array | None = None) -> Array:
        """Returns one tangent's bound. `vertex` is its exact minimiser, if known."""
        if vertex is None:
            vertex = self.oracle(point.gradient, certain=True)
        terms = point.gradient * (abs(point.x.value - vertex) + abs(vertex))
        error = rounding(point.smooth, point.penalty, terms)
        return point.value - self.gap(point, vertex) - error

    def secant_curvature(self, point: Point, vertex: Array) -> Array:
        """Returns the gradient's change over a thousandth of the way to a vertex."""
        move = (vertex - point.x.value) / 1000
        change = grad(self)(point.x.value + move) - point.gradient
        return finite_or_zero(safe_norm(change) / safe_norm(move))

    def gradient_range(self, point: Point) -> Array:
        """Estimates how far each entry of the gradient moves across the set."""
        x = point.x.value

        def change(cost: Array) -> Array:
            return 2 * abs(grad(self)((x + self.oracle(cost)) / 2) - point.gradient)

        draws = probes(2, x)
        return finite_or_zero(lax.map(change, jnp.concatenate([draws, -draws]))).max(0)

    def factors(self) -> np.ndarray:
        """Gives each unknown the number of its independent factor of the set."""
        return _factors(self.convex_set, self.unknowns)

    def each_factor_passes(self, x: Array, rtol: Array) -> Array:
        """Judges the gap of each factor of a product by that factor's own terms.

        The gap at x is of first order in its error, where the value is of second.
        """
        point = self.at(Mean.of(x))
        g = point.gradient
        best, worst = (self.oracle(cost, certain=True) for cost in (g, -g))
        own = g * (worst - best) + self.gradient_range(point) * abs(worst - best)
        noise = 2 * float(jnp.finfo(x.dtype).eps) * abs(g * x)
        excess = g * (x - best) - jnp.sqrt(rtol) * own - noise
        return (jax.ops.segment_sum(excess, self.factors(), len(x)) <= 0).all()

    def feasible(self, x: Array, *, trusted: bool = False) -> Point:
        """Returns x if it is in the set, or else its projection or a vertex.

        A `trusted` point stays where the set cannot judge it.
        """
        if self.projects:
            return self.at(Mean.of(self.convex_set.project(x)))
        excess = violation(self.convex_set, self.as_tree(x))
        kept = (excess <= 16 * jnp.finfo(x.dtype).eps * abs(x).max()).all()
        kept |= ~jnp.isfinite(x).all() | trusted & jnp.isposinf(excess).any()
        # Outside the set f may have no gradient, and then any vertex will do.
        vertex = self.oracle(finite_or_zero(grad(self)(x)))
        return self.at(Mean.of(jnp.where(kept, x, vertex)))

    def fault(self) -> Array:
        """Returns the status for NaN in the data, or an empty or unbounded set."""
        ones = jnp.ones_like(self.x0)
        # With a zero cost, only the set itself can make the oracle fail.
        empty = ~jnp.isfinite(self.oracle(0 * ones)).all()
        unbounded = (jnp.isinf(self.oracle(ones)) | jnp.isinf(self.oracle(-ones))).any()
        fields = jax.tree.leaves(eqx.filter(self.convex_set, eqx.is_inexact_array))
        has_nan = jnp.stack([jnp.isnan(x).any() for x in (self.x0, *fields)]).any()
        return first_status(
            (has_nan, Status.NON_FINITE), (empty | unbounded, Status.INVALID_INPUT)
        )

    def fixed_point(self, x: Array) -> Optimality:
        """A minimiser is a fixed point of projected gradient descent."""
        rate, project = stop_gradient(self._rate(x)), self.convex_set.project

        # At a minimum this is f. It is stationary in x, and it sees the set's own data.
        def forward_backward_envelope(x: Array) -> Array:
            value, gradient = value_and_grad(self)(x)
            move = project(x - rate * gradient) - x
            return value + ((gradient + move / (2 * rate)) * move).sum()

        return Optimality(
            x,
            forward_backward_envelope,
            lambda x: x - project(x - rate * grad(self)(x)),
        )

    def _rate(self, x: Array) -> Array:
        point = self.at(Mean.of(x))
        vertex = self.oracle(point.gradient)
        least = safe_norm(point.gradient) / (safe_norm(x - vertex) + safe_norm(x))
        curvature = jnp.maximum(self.secant_curvature(point, vertex), least)
        if isinstance(self.convex_set, Box):
            # Its entries may each have their own units.
            width = self.oracle(-jnp.ones_like(x)) - self.oracle(jnp.ones_like(x))
            slopes = jnp.maximum(self.gradient_range(point), abs(point.gradient))
            curvature = jnp.where(width > 0, slopes / width, curvature)
        return jnp.where(curvature > 0, 1 / curvature, 1)


def _factors(convex_set: Any, x: Any) -> np.ndarray:
    size = sum(leaf.size for leaf in jax.tree.leaves(x))
    if not isinstance(convex_set, Product):
        return np.arange(size) * isinstance(convex_set, Box)
    found = [np.zeros(0, int)]

    def add(factor: Any, part: Any) -> None:
        found.append(sum(map(len, found)) + _factors(factor, part))

    convex_set._map(add, "x0", x)
    return np.concatenate(found)

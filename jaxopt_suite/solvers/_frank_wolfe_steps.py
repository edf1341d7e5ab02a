"""The steps of Frank-Wolfe's variants, and their lower bounds, on flat vectors."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxopt_suite._core import RUNNING, Status, first_status, stop_gradient, while_loop
from jaxopt_suite._kernels import vary_like
from jaxopt_suite._numerics import line_minimum, safe_norm
from jaxopt_suite.solvers._certified import Mean, Record, rounding
from jaxopt_suite.solvers._rounding import precision, probes

_Map = Callable[[Array], Array]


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


class Model(NamedTuple):
    """A mean of tangents of f, as its height at the start and its slope."""

    height: Mean
    slope: Mean
    touch: Mean  # the mean of the points of tangency


class State(NamedTuple):
    """All variants' state. Each has only the parts that it uses."""

    point: Point
    record: Record
    count: Array
    status: Array
    model: Model | None = None
    vertex: Array | None = None  # the oracle's answer to the gradient
    own_bound: Array | None = None  # the mean of `value - gap`, for the step rules
    curvature: Array | None = None


class _Trial(NamedTuple):
    share: Array
    point: Point
    curvature: Array
    accepted: Array


@dataclasses.dataclass
class Iteration:
    """One variant on one problem."""

    f: _Map
    penalty_fn: _Map
    oracle: _Map
    exact_oracle: _Map | None  # for the bound, where `oracle` approximates
    origin: Array
    method: str
    step_rule: str
    smoothness: Array | None
    gap_every: int

    def at(self, x: Mean) -> Point:
        """Evaluates the objective."""
        found = *jax.value_and_grad(self.f)(x.value), self.penalty_fn(x.value)
        return vary_like(Point(x, *stop_gradient(found)), x.value)

    def gap(self, point: Point, vertex: Array) -> Array:
        """Returns the Frank-Wolfe gap."""
        linear = (point.gradient * (point.x.value - vertex)).sum()
        return linear + point.penalty - self.penalty_fn(vertex)

    def certify(self, slope: Array) -> Array:
        """Calls the exact oracle."""
        return (self.exact_oracle or self.oracle)(slope)

    def tangent_bound(self, point: Point, vertex: Array) -> Array:
        """Returns the bound that the tangent at one point gives."""
        terms = point.gradient * (abs(point.x.value - vertex) + abs(vertex))
        error = rounding(point.smooth, point.penalty, terms)
        return point.value - self.gap(point, vertex) - error

    def tangent(self, point: Point) -> tuple[Array, Array, Array]:
        """Returns the parts of a `Model` of one point."""
        rise = (point.gradient * (self.origin - point.x.value)).sum()
        return point.smooth + rise, point.gradient, point.x.value

    def secant_curvature(self, point: Point, vertex: Array) -> Array:
        """Returns the gradient's change over a thousandth of the way to a vertex."""
        move = (vertex - point.x.value) / 1000
        change = self.at(Mean.of(point.x.value + move)).gradient - point.gradient
        found = safe_norm(change) / safe_norm(move)
        return jnp.where(jnp.isfinite(found), found, 0)

    def gradient_range(self, point: Point) -> Array:
        """Estimates how far each entry of the gradient moves across the set."""
        x = point.x.value

        def change(cost: Array) -> Array:
            halfway = self.at(Mean.of((x + self.oracle(cost)) / 2))
            return 2 * abs(halfway.gradient - point.gradient)

        draws = probes(2, x)
        found = lax.map(change, jnp.concatenate([draws, -draws]))
        return jnp.where(jnp.isfinite(found), found, 0).max(0)

    def each_part_passes(self, x: Array, parts: Array, rtol: Array) -> Array:
        """Judges the gap of each factor of a product by that factor's own terms.

        The gap at x is of first order in its error, where the value is of second.
        """
        point = self.at(Mean.of(x))
        best, worst = self.certify(point.gradient), self.certify(-point.gradient)
        width = abs(worst - best)
        own = point.gradient * (worst - best) + self.gradient_range(point) * width
        noise = 2 * precision(x) * abs(point.gradient * x)
        excess = point.gradient * (x - best) - jnp.sqrt(rtol) * own - noise
        return (jax.ops.segment_sum(excess, parts, len(x)) <= 0).all()

    def start(self, point: Point, witness: Point, count: Array) -> State:
        """Starts at a feasible point, with the bound from its tangent and another."""
        vertex, x = self.certify(point.gradient), point.x.value
        record = Record(x, point.value, self.tangent_bound(point, vertex), x)
        if witness is not point:
            bound = self.tangent_bound(witness, self.certify(witness.gradient))
            record = record.with_bound(bound, witness.x.value)
        state = State(point, record, count, jnp.int32(RUNNING))
        if self.method != "vanilla":
            return state._replace(model=Model(*map(Mean.of, self.tangent(witness))))
        adaptive = self.step_rule == "adaptive"
        return state._replace(
            vertex=vertex,
            own_bound=point.value - self.gap(point, vertex),
            curvature=self.secant_curvature(point, vertex) if adaptive else None,
        )

    def step(self, state: State) -> State:
        """Takes one step."""
        step_fn = self._vanilla if self.method == "vanilla" else self._averaged
        following = step_fn(state)
        before, point = state.point, following.point
        finite = jnp.isfinite(point.value) & jnp.isfinite(point.gradient).all()
        stuck = (
            self.step_rule != "open_loop" and (point.x.value == before.x.value).all()
        )
        stuck &= self.step_rule not in ("primal_dual", "primal_dual_line_search")
        stuck &= (point.x.lost == before.x.lost).all()
        return following._replace(
            record=following.record.with_point(point.x.value, point.value),
            count=state.count + 1,
            status=first_status((~finite, Status.NON_FINITE), (stuck, Status.STALLED)),
        )

    def _sometimes(self, state: State, bound_fn: Callable[[], Array]) -> Array:
        due = (state.count + 1) % self.gap_every == 0
        return lax.cond(due, bound_fn, lambda: state.record.bound)

    def _model_bound(self, model: Model, vertex: Array) -> Array:
        height, slope = model.height.value, model.slope.value
        terms, penalty = slope * (vertex - self.origin), self.penalty_fn(vertex)
        error = rounding(height, terms, slope * vertex, penalty)
        return height + terms.sum() + penalty - error

    def _averaged(self, state: State) -> State:
        point, model, share = state.point, state.model, 2 / (state.count + 2)
        assert model is not None

        def joined(point: Point) -> Model:
            pairs = zip(model, self.tangent(point), strict=True)
            return Model(*(mean.towards(new, share) for mean, new in pairs))

        guess = joined(point)
        vertex = self.oracle(guess.slope.value)
        point = self.at(point.x.towards(vertex, share))
        # The optimist took the last tangent for the next, and now puts that right.
        kept = joined(point) if self.method == "optimistic" else guess
        if self.method == "heavy_ball" and self.exact_oracle is None:
            bound = self._model_bound(kept, vertex)
        else:
            bound = self._sometimes(
                state, lambda: self._model_bound(kept, self.certify(kept.slope.value))
            )
        record = state.record.with_bound(bound, kept.touch.value)
        return state._replace(point=point, model=kept, record=record)

    def _vanilla(self, state: State) -> State:
        before, vertex, own = state.point, state.vertex, state.own_bound
        assert vertex is not None
        assert own is not None
        gap = self.gap(before, vertex)
        if self.step_rule == "adaptive":
            share, point, curvature = self._adaptive(state, vertex, gap)
        else:
            share, curvature = self._share(state, vertex, gap, before.value - own), None
            point = self.at(before.x.towards(vertex, share))
        vertex = self.oracle(point.gradient)
        if self.exact_oracle is None:
            bound = self.tangent_bound(point, vertex)
        else:
            bound = self._sometimes(
                state, lambda: self.tangent_bound(point, self.certify(point.gradient))
            )
        # A mean of bounds is never above the best of them, so the record needs no more.
        return state._replace(
            point=point,
            record=state.record.with_bound(bound, point.x.value),
            vertex=vertex,
            own_bound=own + share * (before.value - gap - own),
            curvature=curvature,
        )

    def _share(self, state: State, vertex: Array, gap: Array, own_gap: Array) -> Array:
        if self.step_rule == "open_loop":
            return 2 / (state.count + 2)
        point = state.point
        direction = vertex - point.x.value
        drive = own_gap if self.step_rule.startswith("primal_dual") else gap
        if self.smoothness is not None:
            return _short(drive, self.smoothness * (direction**2).sum())

        def slope(share: Array) -> Array:
            there = self.at(Mean.of(point.x.value + share * direction))
            return ((there.gradient - point.gradient) * direction).sum() - drive

        return line_minimum(slope, -drive, jnp.ones_like(drive), 1, 1e-3)

    def _adaptive(
        self, state: State, vertex: Array, gap: Array
    ) -> tuple[Array, Point, Array]:
        before = state.point
        direction = vertex - before.x.value
        square = (direction**2).sum()
        penalty = self.penalty_fn(vertex) - before.penalty
        assert state.curvature is not None

        def attempt(last: _Trial) -> _Trial:
            curvature = 2 * last.curvature
            share = _short(gap, curvature * square)
            point = self.at(before.x.towards(vertex, share))
            slope = (point.gradient * direction).sum() + penalty
            # Where the rise is within rounding, the slope alone decides.
            noise = jnp.finfo(gap.dtype).eps ** 0.5 * abs(before.value)
            fine = (point.value <= before.value + noise) & (slope <= 0)
            return _Trial(share, point, curvature, fine | (share == 0))

        # Less than this would only give the same full step again.
        least = jnp.where(square > 0, gap / square, 0)
        first = jnp.maximum(0.9 * state.curvature, least) / 2
        trial = _Trial(gap, before, first, jnp.array(False))
        return while_loop(lambda t: ~t.accepted, attempt, trial, max_steps=100)[:3]


def _short(drive: Array, stiffness: Array) -> Array:
    return jnp.where(drive >= stiffness, 1, jnp.maximum(drive / stiffness, 0))

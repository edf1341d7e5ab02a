"""Frank-Wolfe: minimization over a set that is known by its linear oracle.

"Beyond Short Steps in Frank-Wolfe Algorithms", OpenReview HBmZlcD8Ue.

Each step takes the vertex v = argmin <c, v> of a cost c, and moves to

    x+ = (1 - gamma) x + gamma v.

In `FrankWolfe.averaged_step`, gamma = 2 / (t + 2), and c = (1 - gamma) m + gamma g,
for the gradient g at x and the mean m of the earlier ones. The heavy ball keeps c as
its next m. The optimistic variant takes g as a prediction, and puts the gradient at x+
in its place. In `FrankWolfe.vanilla_step`, c = g, and the primal-dual rules choose the
gamma that minimises the next gap between f and the mean of the lower bounds.
"""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import jax.numpy as jnp
import optax
from jax.typing import ArrayLike
from jaxtyping import Array, PyTree

from jaxopt_suite._core import (
    RUNNING,
    Optimality,
    Report,
    Solution,
    Status,
    checks,
    cond,
    first_status,
    refuse_derivative,
    settings,
    solve,
)
from jaxopt_suite._numerics import all_finite, backtrack, line_minimum
from jaxopt_suite.sets._internal import SimpleSet, check_set
from jaxopt_suite.solvers._frank_wolfe._certificate import (
    Certified,
    CertifiedSolution,
    Mean,
    Record,
    Resume,
    Tangent,
    rounding,
)
from jaxopt_suite.solvers._frank_wolfe._problem import OverSet, Point

_NEED_SMOOTHNESS = "short", "primal_dual"
_RULES = "open_loop", "adaptive", "line_search", "primal_dual_line_search"
# The adaptive rule of Pedregosa et al. (2020) first shrinks its estimate of L by this,
# and then doubles it at most so often.
_SHRINKAGE, _MOST_DOUBLINGS = 0.9, 100
# A second mean of the tangents moves by this over t plus this, so that early ones fade.
_FORGETTING = 8
# One bound in this many comes from the paper's mean, whose rate is proven.
_TURNS = 8
# Steps between bounds, unless the oracle is a closed form, and f reads this many
# numbers in all and for each unknown.
_GAP_EVERY, _MUCH_DATA, _DATA_PER_UNKNOWN = 10, 2**16, 256


class _Run(NamedTuple):
    """The problem, with what the user's start fixes for the whole run."""

    f: OverSet
    origin: Point
    first_value: Array
    first_gap: Array
    fault: Array
    gap_every: int

    def tangent(self, point: Point) -> Tangent:
        rise = (point.gradient * (self.origin.x.value - point.x.value)).sum()
        return Tangent(point.smooth + rise, point.gradient, point.x.value)

    def bound(self, model: Tangent, vertex: Array | None = None) -> Array:
        """Returns the least value on the set of a mean of tangents."""
        height, slope = model.height.value, model.slope.value
        if vertex is None:
            vertex = self.f.oracle(slope, certain=True)
        terms, penalty = slope * (vertex - self.origin.x.value), self.f.penalty(vertex)
        error = rounding(height, terms, slope * vertex, penalty)
        return height + terms.sum() + penalty - error


class _State(NamedTuple):
    """All variants' state. Each has only the fields that it uses."""

    point: Point
    record: Record
    t: Array
    status: Array
    model: Any = None  # the mean `Tangent`
    recent: Any = None  # a second mean, for the optimistic bound in each step
    vertex: Any = None  # the oracle's answer to the gradient
    mean_bound: Any = None  # of `value - gap`, for the primal-dual step rules
    curvature: Any = None  # the adaptive rule's estimate of L


class FrankWolfe(Certified):
    """The method. Its settings are the arguments of `frank_wolfe`."""

    name = "Frank-Wolfe"

    method: str = settings.choice("optimistic", "vanilla", "heavy_ball")
    step_rule: str = settings.choice(*_RULES, *_NEED_SMOOTHNESS)
    smoothness: settings.Real = settings.positive(optional=True)
    convex: bool = settings.flag()
    gap_every: int | None = settings.checked(
        lambda name, value: None if value is None else checks.count(name, value, 1)
    )

    @property
    def best_by(self) -> str:  # pyright: ignore[reportIncompatibleVariableOverride]
        return "last" if self.convex else "value"

    def averaged_step(self, run: _Run, state: _State) -> _State:
        """The optimistic and the heavy-ball variants."""
        gamma = 2 / (state.t + 2)
        model = state.model.towards(run.tangent(state.point), gamma)
        vertex = run.f.oracle(model.slope.value)
        point = run.f.at(state.point.x.towards(vertex, gamma))
        if self.method == "optimistic":
            # Replace the predicted gradient by the observed one.
            model = state.model.towards(run.tangent(point), gamma)
        state = state._replace(point=point, model=model)
        if state.recent is not None:
            return _with_recent_bounds(run, state)
        if self.method == "heavy_ball" and not run.f.approximate:
            bound = run.bound(model, vertex)
        else:
            bound = _periodically(run, state, lambda: run.bound(model))
        return state._replace(record=state.record.with_bound(bound, model.point.value))

    def vanilla_step(self, run: _Run, state: _State) -> _State:
        """The classic step, with any of the step rules."""
        f, before, curvature = run.f, state.point, None
        gap = f.gap(before, state.vertex)
        if self.step_rule == "adaptive":
            gamma, point, curvature = _adaptive_step(f, state, gap)
        else:
            gamma = self._step_size(f, state, gap)
            point = f.at(before.x.towards(state.vertex, gamma))
        vertex = f.oracle(point.gradient)
        if f.approximate:
            bound = _periodically(run, state, lambda: f.tangent_bound(point))
        else:
            bound = f.tangent_bound(point, vertex)
        mean_bound = state.mean_bound + gamma * (before.value - gap - state.mean_bound)
        # A mean of bounds is never above the best of them, so the record needs no more.
        return state._replace(
            point=point,
            record=state.record.with_bound(bound, point.x.value),
            vertex=vertex,
            mean_bound=mean_bound,
            curvature=curvature,
        )

    def _step_size(self, f: OverSet, state: _State, gap: Array) -> Array:
        if self.step_rule == "open_loop":
            return 2 / (state.t + 2)
        point, direction = state.point, state.vertex - state.point.x.value
        if self.step_rule.startswith("primal_dual"):
            gap = point.value - state.mean_bound
        if self.smoothness is not None:
            return _short_step(gap, self.smoothness * (direction**2).sum())

        def slope(gamma: Array) -> Array:
            there = f.at(Mean.of(point.x.value + gamma * direction))
            return ((there.gradient - point.gradient) * direction).sum() - gap

        return line_minimum(slope, -gap, jnp.ones_like(gap), 1, 1e-3)

    def prepare(self, problem: OverSet, x: Array) -> _Run:
        origin = problem.feasible(problem.x0)
        first_gap = origin.value - problem.tangent_bound(origin)
        every = self.gap_every or _gap_every(problem)
        return _Run(problem, origin, origin.value, first_gap, problem.fault(), every)

    def init(self, problem: _Run, x: Array, warm: CertifiedSolution | None) -> _State:
        f = problem.f
        point = witness = (
            problem.origin if warm is None else f.feasible(x, trusted=True)
        )
        x, vertex = point.x.value, f.oracle(point.gradient, certain=True)
        record = Record(x, point.value, f.tangent_bound(point, vertex), x)
        t = jnp.zeros((), x.dtype)
        if warm is not None:
            witness = f.at(Mean.of(warm._resume.witness))
            record = record.with_bound(f.tangent_bound(witness), witness.x.value)
            # If the gap has grown, go back to the longer steps of an earlier time.
            shrink = jnp.sqrt(warm.residual / (record.value - record.bound))
            t = jnp.floor(warm._resume.count * jnp.where(shrink < 1, shrink, 1))
            t = jnp.where(jnp.isfinite(warm.residual), t, 0)
        state = _State(point, record, t, jnp.int32(RUNNING))
        if self.method != "vanilla":
            model = Tangent(*map(Mean.of, problem.tangent(witness)))
            eager = self.method == "optimistic" and problem.gap_every == 1
            return state._replace(model=model, recent=model if eager else None)
        if self.step_rule == "adaptive":
            state = state._replace(curvature=f.secant_curvature(point, vertex))
        return state._replace(
            vertex=vertex, mean_bound=point.value - f.gap(point, vertex)
        )

    def step(self, problem: _Run, state: _State) -> _State:
        step_fn = self.vanilla_step if self.method == "vanilla" else self.averaged_step
        following = step_fn(problem, state)
        before, after = state.point, following.point
        record = following.record.with_point(after.x.value, after.value)
        move = after.x.value - before.x.value
        tangent = before.smooth + (before.gradient * move).sum()
        size = abs(before.value) + problem.first_gap
        noise = jnp.finfo(tangent.dtype).eps ** 0.5 * size
        concave = after.smooth < tangent - noise
        concave |= record.bound > record.value + noise
        same = (after.x.value == before.x.value) & (after.x.error == before.x.error)
        # The other rules go on changing their step while x stays.
        stalled = same.all() & (self.step_rule in ("short", "adaptive", "line_search"))
        status = first_status(
            (self.convex & concave, Status.NON_CONVEX),
            (~all_finite(after.value, after.gradient), Status.NON_FINITE),
            (stalled, Status.STALLED),
        )
        return following._replace(record=record, t=state.t + 1, status=status)

    def report(self, problem: _Run, state: _State) -> Report:
        f, record, point = problem.f, state.record, state.point
        gap = record.value - record.bound
        if not self.convex:
            vertex = state.vertex
            if vertex is None or f.approximate:
                vertex = f.oracle(point.gradient, certain=True)
            record = record._replace(x=point.x.value, value=point.value)
            gap = f.gap(point, vertex)
        status = jnp.where(problem.fault == RUNNING, state.status, problem.fault)
        each_part_fn = f.each_factor_passes if f.factors().any() else None
        return self.gap_report(problem, record, gap, status, each_part_fn)

    def fields(self, problem: _Run, found: Solution, state: _State) -> dict[str, Any]:
        sound = (found.status != Status.NON_CONVEX) & (problem.fault == RUNNING)
        sound &= found.status != Status.INVALID_INPUT
        bound = found.value - found.residual
        return {
            "residual": jnp.where(sound | (not self.convex), found.residual, jnp.inf),
            "lower_bound": jnp.where(
                sound & self.convex & jnp.isfinite(bound), bound, -jnp.inf
            ),
            "_resume": Resume(state.record.witness, state.t),
        }

    def optimality(
        self, problem: OverSet, found: Solution, state: _State
    ) -> Optimality:
        return problem.fixed_point(found.x)

    def differentiate(
        self, problem: OverSet, found: Any, state: _State
    ) -> dict[str, Any]:
        if not problem.projects:
            refuse_derivative(
                (problem(found.x), problem.penalty(found.x), problem.oracle(found.x)),
                "frank_wolfe has derivatives only over a set with `project`. Call it "
                "on stop_gradient of the data; then differentiate f at the solution.",
            )
            return {}
        return super().differentiate(problem, found, state)


def _gap_every(f: OverSet) -> int:
    """A bound in each step pays where it costs little beside a gradient."""
    much = max(_MUCH_DATA, _DATA_PER_UNKNOWN * f.size)
    cheap = isinstance(f.convex_set, SimpleSet) and f.data_size() >= much
    return 1 if cheap else _GAP_EVERY


def _periodically(run: _Run, state: _State, bound_fn: Callable[[], Array]) -> Array:
    due = (state.t + 1) % run.gap_every == 0
    return cond(due, bound_fn, lambda: state.record.bound)


def _with_recent_bounds(run: _Run, state: _State) -> _State:
    """Bounds f by the last tangent and by a recent mean, which win in a small set."""
    point, weight = state.point, _FORGETTING / (state.t + _FORGETTING)
    recent = state.recent.towards(run.tangent(point), weight)
    mean = optax.tree.where((state.t + 1) % _TURNS == 0, state.model, recent)
    record = state.record.with_bound(run.bound(mean), mean.point.value)
    record = record.with_bound(run.f.tangent_bound(point), point.x.value)
    return state._replace(recent=recent, record=record)


def _short_step(gap: Array, curvature: Array) -> Array:
    """Minimises `curvature * gamma^2 / 2 - gap * gamma` on [0, 1]."""
    return jnp.where(gap >= curvature, 1, jnp.maximum(gap / curvature, 0))


def _adaptive_step(f: OverSet, state: _State, gap: Array) -> tuple[Array, Point, Array]:
    """Returns a short step's gamma, its end, and the L at which f falls all the way."""
    before, vertex = state.point, state.vertex
    direction = vertex - before.x.value
    square, penalty = (direction**2).sum(), f.penalty(vertex) - before.penalty
    # Where a rise is within rounding, the slope alone decides.
    noise = jnp.finfo(gap.dtype).eps ** 0.5 * abs(before.value)

    def attempt(curvature: Array) -> tuple[tuple[Array, Point], Array]:
        gamma = _short_step(gap, curvature * square)
        point = f.at(before.x.towards(vertex, gamma))
        slope = (point.gradient * direction).sum() + penalty
        falls = (point.value <= before.value + noise) & (slope <= 0)
        return (gamma, point), falls | (gamma == 0)

    # Less than this would only give the same full step again.
    least = jnp.where(square > 0, gap / square, 0)
    first = jnp.maximum(_SHRINKAGE * state.curvature, least)
    search = backtrack(attempt, first, 2, _MOST_DOUBLINGS, otherwise=(gap, before))
    return *search.trial, search.size


def frank_wolfe(
    f: Callable[..., Any],
    convex_set: Any,
    x0: PyTree[ArrayLike],
    *,
    args: tuple[Any, ...] = (),
    method: Literal["optimistic", "vanilla", "heavy_ball"] = "optimistic",
    step_rule: Literal[
        "open_loop",
        "short",
        "adaptive",
        "line_search",
        "primal_dual",
        "primal_dual_line_search",
    ] = "open_loop",
    smoothness: ArrayLike | None = None,
    penalty_fn: Callable[..., Any] | None = None,
    convex: bool = True,
    gap_every: int | None = None,
    rtol: ArrayLike | None = None,
    atol: ArrayLike | None = None,
    max_steps: int = 50_000,
    init: CertifiedSolution | None = None,
    history: bool = False,
    progress: bool = False,
) -> CertifiedSolution:
    """Minimises a smooth f over a bounded convex set, and bounds its minimum.

    Each step is `x <- x + s * (linear_min(c) - x)`. The cost c is the gradient
    ("vanilla"), the mean of the gradients so far ("heavy_ball"), or that mean with the
    last one standing in for the next ("optimistic").

    `lower_bound` is the least that a mean of f's tangents takes on the set. **It holds
    only if f is convex**, and the oracle exact. Where f is seen to fall below a tangent
    the status is `NON_CONVEX`, but that can go unseen. The status is `SOLVED` when
    `value - lower_bound <= atol + rtol * abs(value)`. If the minimum may be 0, `rtol`
    times the gap at x0 stands in for the value, but at most 16 times the decrease. Each
    entry of a `Box` and each factor of a `Product` must also have a gap within
    `sqrt(rtol)` of its own range.

    Over a set with `project`, derivatives are implicit, and as accurate as x is. Over
    any other they are refused.

    Args:
        f: `f(x, *args)` gives a scalar.
        convex_set: A set with `linear_min`, or a function from a cost shaped like x to
            the cheapest point. A set of vectors takes all numbers of x as one vector,
            and a `sets.Product` takes each part on its own.
        x0: The start, a pytree or an Equinox model. Unless it is known to be feasible,
            its projection or else a vertex takes its place.
        args: More arguments for `f` and `penalty_fn`.
        method: Which cost the oracle gets.
        step_rule: "open_loop" is `s = 2 / (t + 2)`. The others are for "vanilla". With
            d the way to the vertex, "short" is `-(g @ d) / (L * d @ d)`; "adaptive"
            estimates that L; "primal_dual" has the gap to the mean bound for `-g @ d`.
            The line searches minimise f, or that gap.
        smoothness: L, the gradient's Lipschitz constant, for "short" and "primal_dual".
        penalty_fn: A convex term `penalty_fn(x, *args)` to add, which needs no
            gradient. `convex_set` must then be a function that minimises the sum of the
            linear cost and this term.
        convex: If False, there is no bound, and the residual is the Frank-Wolfe gap at
            x, which measures stationarity alone.
        gap_every: Steps between bounds, where a bound needs an oracle call of its own:
            for "optimistic", and for a set with `lanczos_steps`. None is 10, or 1 if f
            reads much data and the set is a box, a simplex or an L1 or L2 ball.
        rtol: The relative tolerance. None is 3.5e-4 in float32 and 1e-6 in float64.
        atol: The absolute tolerance. None is 0.
        max_steps: The step limit.
        init: An earlier solution to go on from. Its bound is computed afresh. A set
            that has no `violation` must still hold its point.
        history: Whether to record the best value and the gap at each step.
        progress: Whether to show a bar.

    Returns:
        A `CertifiedSolution`, with the best point met. An empty or unbounded set gives
        `INVALID_INPUT`.

    Examples:
        >>> import jax.numpy as jnp
        >>> from jaxopt_suite import sets, solvers
        >>> def f(x):
        ...     return ((x - jnp.array([1.0, 0.5, -1.0])) ** 2).sum()
        >>> solution = solvers.frank_wolfe(f, sets.Simplex(), jnp.zeros(3)).check()
        >>> print(solution.x.round(2), solution.lower_bound <= 1.125)
        [0.75 0.25 0.  ] True

    References:
        "Beyond Short Steps in Frank-Wolfe Algorithms", OpenReview HBmZlcD8Ue.
    """
    check_set("convex_set", convex_set)
    solver = FrankWolfe(rtol, atol, method, step_rule, smoothness, convex, gap_every)
    if method != "vanilla" and step_rule != "open_loop":
        raise ValueError(
            f'step_rule must be "open_loop" unless method="vanilla", got {step_rule!r}.'
        )
    if (smoothness is None) == (step_rule in _NEED_SMOOTHNESS):
        raise ValueError(
            f"smoothness must be given with the step rules {_NEED_SMOOTHNESS} and no "
            f"other, got {smoothness} with {step_rule!r}."
        )
    if not convex and step_rule.startswith("primal_dual"):
        raise ValueError(
            f"step_rule must need no bound unless convex, got {step_rule!r}."
        )
    if penalty_fn is not None:
        checks.function("penalty_fn", penalty_fn)
        if hasattr(convex_set, "linear_min"):
            raise ValueError(
                "With penalty_fn, convex_set must be a function that minimises the "
                f"cost and the penalty together, got a {type(convex_set).__name__}."
            )
    problem = OverSet(f, convex_set, x0, args, penalty_fn)
    return solve(solver, problem, init, max_steps, history, progress)

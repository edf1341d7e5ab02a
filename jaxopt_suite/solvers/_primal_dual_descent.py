"""Gradient descent whose steps minimise a primal-dual gap."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, PyTree

from jaxopt_suite._core import (
    RUNNING,
    Report,
    Status,
    checks,
    first_status,
    flatten,
    iterate,
    stop_gradient,
)
from jaxopt_suite._kernels import vary_like
from jaxopt_suite._numerics import line_minimum, safe_norm
from jaxopt_suite.solvers._certified import (
    CertifiedSolution,
    Mean,
    Record,
    Resume,
    WarmStart,
    gap_report,
    gap_tolerances,
    rounding,
    value_range,
    warm_start,
)
from jaxopt_suite.solvers._problem import Problem, at_minimum, is_valid, settings_status
from jaxopt_suite.solvers._rounding import probes

if TYPE_CHECKING:
    import lineax as lx


class _Numbers(NamedTuple):
    """The settings that may be traced."""

    radius: Array
    smoothness: Array | None
    tolerances: tuple[Array, Array]
    warm: WarmStart | None


class _State(NamedTuple):
    x: Array
    value: Array
    gradient: Array
    rate: Array
    total: Array  # the sum of the rates, A
    excess: Array  # A times the method's own gap
    model: tuple[Mean, ...]  # the tangents' mean: height at x0, slope and point
    record: Record
    status: Array


class _Descent(NamedTuple):
    """The iteration, for a minimiser within `radius` of `center`."""

    f: Callable[[Array], Array]
    center: Array
    radius: Array
    smoothness: Array | None

    def at(self, x: Array) -> tuple[Array, Array]:
        return vary_like(stop_gradient(jax.value_and_grad(self.f)(x)), x)

    def tangent(self, x: Array, value: Array, gradient: Array) -> tuple[Array, ...]:
        return value + (gradient * (self.center - x)).sum(), gradient, x

    def bound(self, height: Array, slope: Array, x: Array) -> tuple[Array, Array]:
        """Returns a tangent's least value on the ball, and its point."""
        drop = self.radius * safe_norm(slope)
        return height - drop - rounding(height, drop, slope * x), x

    def joint_bound(
        self, one: tuple[Array, ...], other: tuple[Array, ...]
    ) -> tuple[Array, Array]:
        """As `bound`, for the flattest mean of two tangents.

        The rates settle near 2 / L, so x swings across the valley and its gradient
        shrinks only as 1 / steps. In two successive tangents that swing cancels.
        """
        change = other[1] - one[1]
        size = safe_norm(change)
        share = -(one[1] / size * (change / size)).sum()
        share = jnp.where(share > 0, jnp.minimum(share, 1), 0)
        mean = (a + share * (b - a) for a, b in zip(one, other, strict=True))
        bound, x = self.bound(*mean)
        return bound - rounding(one[0], self.radius * size), x

    def each_entry_passes(self, x: Array, rtol: Array) -> Array:
        """Judges each entry of the gradient by how far it moves across the ball."""
        gradient, reach = self.at(x)[1], jnp.sqrt(rtol) * self.radius / len(x) ** 0.5
        changes = jax.lax.map(
            lambda z: self.at(x + reach * z)[1] - gradient, probes(4, x)
        )
        return ~(abs(gradient) > abs(changes).max(0)).any()

    def start(self, x: Array) -> _State:
        value, gradient = self.at(x)
        tangent, zero = self.tangent(x, value, gradient), jnp.zeros_like(value)
        reach = self.radius + safe_norm(x - self.center)
        model = tuple(map(Mean.of, tangent))
        record = Record(x, value, *self.bound(*tangent))
        rate, running = reach / safe_norm(gradient), jnp.int32(RUNNING)
        return _State(
            x, value, gradient, rate, zero, reach**2 / 2, model, record, running
        )

    def rate(self, state: _State) -> Array:
        """Minimises the next gap, or its bound by the smoothness."""
        size, total = safe_norm(state.gradient), state.total

        # The gap's derivative, times (total + rate)^2, which keeps it finite at 0.
        def slope(rate: Array) -> Array:
            if self.smoothness is None:
                there = self.at(state.x - rate * state.gradient)[1]
                fall = (there / size * (state.gradient / size)).sum()
            else:
                fall = 1 - self.smoothness * rate
            own = size * rate * (size * (total + rate / 2)) - state.excess
            return own - (size * (total + rate)) ** 2 * fall

        at_zero = -state.excess - (size * total) ** 2
        return line_minimum(slope, at_zero, state.rate, jnp.inf, 1e-3)

    def step(self, state: _State) -> _State:
        rate = self.rate(state)
        total, move = state.total + rate, rate * state.gradient
        x = state.x - move
        value, gradient = self.at(x)
        before, after = self.tangent(*state[:3]), self.tangent(x, value, gradient)
        pairs = zip(state.model, before, strict=True)
        model = tuple(mean.towards(new, rate / total) for mean, new in pairs)
        record = state.record.with_point(x, value)
        record = record.with_bound(*self.bound(*(mean.value for mean in model)))
        record = record.with_bound(*self.bound(*after))
        bound, between = self.joint_bound(before, after)
        record = record.with_bound(bound, between)
        record = record.with_point(between, stop_gradient(self.f(between)))
        excess = state.excess + (move**2).sum() / 2 + total * (value - state.value)
        status = first_status(
            (~jnp.isfinite(value) | ~jnp.isfinite(gradient).all(), Status.NON_FINITE),
            ((x == state.x).all(), Status.STALLED),
        )
        excess = jnp.maximum(excess, 0)
        return _State(x, value, gradient, rate, total, excess, model, record, status)


@eqx.filter_jit
def _descend(
    f: Callable[..., Any],
    x0: Any,
    rest: Any,
    args: tuple[Any, ...],
    numbers: _Numbers,
    linear_solver: Any,
    **options: Any,
) -> CertifiedSolution:
    x0, as_tree = flatten("x0", stop_gradient(x0))
    radius, smoothness, tolerances, warm = stop_gradient(numbers)
    problem = Problem(f, args, as_tree, rest)
    x0 = vary_like(x0, problem(x0), numbers)
    descent = _Descent(problem, x0, radius, smoothness)
    state = descent.start(x0)
    first, span = state.value, state.value - state.record.bound
    if warm is not None:
        witness = descent.start(vary_like(warm.resume.witness, x0)).record
        state = descent.start(vary_like(warm.x, x0))
        state = state._replace(
            record=state.record.with_bound(witness.bound, witness.witness)
        )
    fault = settings_status(tolerances, radius, smoothness)

    def step(state: _State) -> _State:
        after = descent.step(state)
        rise = (state.gradient * (after.x - state.x)).sum()
        noise = jnp.finfo(x0.dtype).eps ** 0.5 * (abs(state.value) + span)
        status = first_status(
            (after.value < state.value + rise - noise, Status.NON_CONVEX),
            (after.record.value < after.record.bound - noise, Status.INVALID_INPUT),
            (True, after.status),
        )
        return after._replace(status=status)

    def report(state: _State) -> Report:
        status = first_status((fault != RUNNING, fault), (True, state.status))
        record = state.record
        return gap_report(
            record,
            record.value - record.bound,
            value_range(span, first - record.value),
            tolerances,
            status,
            lambda: descent.each_entry_passes(record.x, tolerances[0]),
        )

    found, state = iterate(
        step, report, vary_like(state, x0), name="descent", best_by="last", **options
    )
    x, value = at_minimum(problem, found, linear_solver)
    sound = is_valid(found) & (found.status != Status.NON_CONVEX)
    return CertifiedSolution(
        x=x,
        value=value,
        status=found.status,
        steps=found.steps,
        residual=jnp.where(sound, found.residual, jnp.inf),
        history=found.history,
        lower_bound=jnp.where(sound, value - found.residual, -jnp.inf),
        _resume=Resume(state.record.witness, jnp.zeros_like(found.value)),
    )


def primal_dual_descent(
    f: Callable[..., Any],
    x0: PyTree[ArrayLike],
    *,
    radius: ArrayLike,
    smoothness: ArrayLike | None = None,
    args: tuple[Any, ...] = (),
    rtol: ArrayLike | None = None,
    atol: ArrayLike | None = None,
    max_steps: int = 50_000,
    init: CertifiedSolution | None = None,
    linear_solver: "lx.AbstractLinearSolver | None" = None,
    history: bool = False,
    progress: bool = False,
) -> CertifiedSolution:
    """Minimises a smooth convex f without constraints, and bounds its minimum.

    Each step is `x <- x - a * g`. With A the sum of the earlier rates, G the method's
    gap and `A * G = radius^2 / 2` at the start, a minimises the next gap::

        (A * G + |a * g|^2 / 2) / (A + a) + f(x - a * g) - f(x)

    `lower_bound` **holds only if f is convex and a minimiser lies within `radius` of
    x0**. Evidence against the first gives `NON_CONVEX`, and against the second
    `INVALID_INPUT`, but either can go unseen. The gap's tolerance is
    `frank_wolfe`'s, and each entry of the gradient must be below its change over
    `sqrt(rtol) * radius`. Derivatives are implicit.

    The gap is sure to fall only as `L * radius^2 / steps`. A loose radius or an
    ill-conditioned f can therefore give `MAX_STEPS` while x is already good.

    Args:
        f: `f(x, *args)` gives a scalar.
        x0: The start, a pytree or an Equinox model.
        radius: A bound on the distance from x0 to a minimiser.
        smoothness: The gradient's Lipschitz constant L, with which the last two terms
            become `-a * |g|^2 * (1 - L * a / 2)`. None searches along the line.
        args: More arguments for `f`.
        rtol: The relative tolerance. None is 3.5e-4 in float32 and 1e-6 in float64.
        atol: The absolute tolerance. None is 0.
        max_steps: The step limit.
        init: An earlier solution to go on from. The radius stays one around x0.
        linear_solver: A lineax solver for the Hessian in derivatives. None is dense LU.
        history: Whether to record the best value and the gap at each step.
        progress: Whether to show a bar.

    Returns:
        A `CertifiedSolution`, with the best point met.

    Examples:
        >>> import jax.numpy as jnp
        >>> from jaxopt_suite import solvers
        >>> def f(x):
        ...     return 1 + (x[0] - 1) ** 2 + 4 * (x[1] - 2) ** 2
        >>> solution = solvers.primal_dual_descent(f, jnp.zeros(2), radius=3.0).check()
        >>> print(solution.x.round(1), 0.999 < solution.lower_bound <= 1)
        [1. 2.] True

    References:
        "Beyond Short Steps in Frank-Wolfe Algorithms", OpenReview HBmZlcD8Ue.
    """
    checks.function("f", f)
    checks.linear_solver(linear_solver)
    x0, rest = checks.parameters("x0", x0)
    dtype = jax.tree.leaves(x0)[0].dtype

    def positive(name: str, value: ArrayLike) -> Array:
        return jnp.asarray(checks.scalar(name, value, ends="()"), dtype)

    numbers = _Numbers(
        positive("radius", radius),
        None if smoothness is None else positive("smoothness", smoothness),
        gap_tolerances(rtol, atol, dtype),
        warm_start(init, x0),
    )
    return _descend(
        f,
        x0,
        rest,
        checks.arguments(args),
        numbers,
        linear_solver,
        **checks.loop_options(max_steps, history, progress),
    )

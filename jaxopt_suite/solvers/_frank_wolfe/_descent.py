"""Gradient descent whose steps minimise a primal-dual gap.

It is the unconstrained form of the primal-dual step rule in "Beyond Short Steps in
Frank-Wolfe Algorithms", OpenReview HBmZlcD8Ue. With A the sum of the earlier step sizes
and G the gap, a step is x+ = x - a g, for the a that minimises

    G+ = (A G + |a g|^2 / 2) / (A + a) + f(x+) - f(x).
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, PyTree

from jaxopt_suite._core import (
    RUNNING,
    Objective,
    Optimality,
    Report,
    Solution,
    Status,
    first_status,
    is_valid,
    settings,
    solve,
    value_and_grad,
)
from jaxopt_suite._numerics import all_finite, line_minimum, probes, safe_norm
from jaxopt_suite.solvers._frank_wolfe._certificate import (
    Certified,
    CertifiedSolution,
    Mean,
    Record,
    Resume,
    Tangent,
    rounding,
)

if TYPE_CHECKING:
    import lineax as lx


class _Ball(NamedTuple):
    """The problem, whose minimiser lies within `radius` of `center`."""

    f: Objective
    center: Array
    radius: Array
    first_value: Any = None
    first_gap: Any = None

    def tangent(self, x: Array) -> tuple[Array, Tangent]:
        value, gradient = value_and_grad(self.f)(x)
        return value, Tangent(value + (gradient * (self.center - x)).sum(), gradient, x)

    def bound(self, tangent: Tangent) -> tuple[Array, Array]:
        """Returns a tangent's least value on the ball, and its point."""
        height, slope, x = tangent
        drop = self.radius * safe_norm(slope)
        return height - drop - rounding(height, drop, slope * x), x

    def joint_bound(self, one: Tangent, other: Tangent) -> tuple[Array, Array]:
        """As `bound`, for the flattest mean of two tangents.

        The step sizes settle near 2 / L, so x oscillates across the valley and its
        gradient shrinks only as 1 / steps. In two successive tangents that cancels.
        """
        change = other.slope - one.slope
        size = safe_norm(change)
        weight = -(one.slope / size * (change / size)).sum()
        weight = jnp.where(weight > 0, jnp.minimum(weight, 1), 0)
        bound, x = self.bound(
            jax.tree.map(lambda a, b: a + weight * (b - a), one, other)
        )
        return bound - rounding(one.height, self.radius * size), x

    def each_entry_passes(self, x: Array, rtol: Array) -> Array:
        """Judges each entry of the gradient by how far it moves across the ball."""
        gradient_fn = jax.grad(self.f)
        distance = jnp.sqrt(rtol) * self.radius / len(x) ** 0.5
        gradient = gradient_fn(x)
        changes = jax.lax.map(
            lambda z: gradient_fn(x + distance * z) - gradient, probes(4, x)
        )
        return ~(abs(gradient) > abs(changes).max(0)).any()


class _State(NamedTuple):
    value: Array
    tangent: Tangent  # at x
    a: Array
    total: Array  # A
    scaled_gap: Array  # A G
    model: Tangent  # the mean of the tangents
    record: Record
    status: Array


class PrimalDualDescent(Certified):
    """The method. Its settings are the arguments of `primal_dual_descent`."""

    name, best_by = "descent", "last"

    radius: settings.Real = settings.positive()
    smoothness: settings.Real = settings.positive(optional=True)
    linear_solver: Any = settings.linear_solver()

    def step_size(self, f: Objective, state: _State) -> Array:
        """Returns the a that minimises the next gap, or its bound by the smoothness."""
        g, x, total = state.tangent.slope, state.tangent.point, state.total
        size = safe_norm(g)

        # The gap's derivative, times (A + a)^2, which keeps it finite at 0.
        def slope(a: Array) -> Array:
            if self.smoothness is None:
                fall = (jax.grad(f)(x - a * g) / size * (g / size)).sum()
            else:
                fall = 1 - self.smoothness * a
            own = size * a * (size * (total + a / 2)) - state.scaled_gap
            return own - (size * (total + a)) ** 2 * fall

        return line_minimum(
            slope, -state.scaled_gap - (size * total) ** 2, state.a, jnp.inf, 1e-3
        )

    def step(self, problem: _Ball, state: _State) -> _State:
        before, a = state.tangent, self.step_size(problem.f, state)
        total, move = state.total + a, a * before.slope
        x = before.point - move
        value, after = problem.tangent(x)
        scaled_gap = (
            state.scaled_gap + (move**2).sum() / 2 + total * (value - state.value)
        )

        model = state.model.towards(before, a / total)
        record = state.record.with_point(x, value)
        record = record.with_bound(*problem.bound(Tangent(*(m.value for m in model))))
        record = record.with_bound(*problem.bound(after))
        bound, between = problem.joint_bound(before, after)
        record = record.with_bound(bound, between)
        record = record.with_point(between, problem.f(between))

        linear = state.value + (before.slope * (x - before.point)).sum()
        noise = jnp.finfo(x.dtype).eps ** 0.5 * (abs(state.value) + problem.first_gap)
        status = first_status(
            (value < linear - noise, Status.NON_CONVEX),
            (record.value < record.bound - noise, Status.INVALID_INPUT),
            (~all_finite(value, after.slope), Status.NON_FINITE),
            ((x == before.point).all(), Status.STALLED),
        )
        return _State(
            value, after, a, total, jnp.maximum(scaled_gap, 0), model, record, status
        )

    def prepare(self, problem: Objective, x: Array) -> _Ball:
        ball = _Ball(problem, problem.x0, self.radius)
        value, tangent = ball.tangent(problem.x0)
        return ball._replace(
            first_value=value, first_gap=value - ball.bound(tangent)[0]
        )

    def init(self, problem: _Ball, x: Array, warm: CertifiedSolution | None) -> _State:
        value, tangent = problem.tangent(x)
        record = Record(x, value, *problem.bound(tangent))
        if warm is not None:
            _, witness = problem.tangent(warm._resume.witness)
            record = record.with_bound(*problem.bound(witness))
        distance = self.radius + safe_norm(x - problem.center)
        a, model = distance / safe_norm(tangent.slope), Tangent(*map(Mean.of, tangent))
        total, running = jnp.zeros_like(value), jnp.int32(RUNNING)
        return _State(value, tangent, a, total, distance**2 / 2, model, record, running)

    def report(self, problem: _Ball, state: _State) -> Report:
        gap = state.record.value - state.record.bound
        return self.gap_report(
            problem, state.record, gap, state.status, problem.each_entry_passes
        )

    def fields(self, problem: _Ball, found: Solution, state: _State) -> dict[str, Any]:
        sound = is_valid(found.status) & (found.status != Status.NON_CONVEX)
        return {
            "residual": jnp.where(sound, found.residual, jnp.inf),
            "lower_bound": jnp.where(sound, found.value - found.residual, -jnp.inf),
            "_resume": Resume(state.record.witness, jnp.zeros_like(found.value)),
        }

    def optimality(
        self, problem: Objective, found: Solution, state: _State
    ) -> Optimality:
        return Optimality(
            found.x, problem, linear_solver=self.linear_solver, definite=True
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
    descent = PrimalDualDescent(rtol, atol, radius, smoothness, linear_solver)
    return solve(descent, Objective(f, x0, args), init, max_steps, history, progress)

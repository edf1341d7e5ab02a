"""Newton's method, regularized by the gradient's norm, with any curvature."""

import dataclasses
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike
from jaxtyping import Array, Float, Int, PyTree

from jaxopt_suite._core import (
    RUNNING,
    Report,
    Solution,
    Status,
    checks,
    first_status,
    iterate,
    stop_gradient,
)
from jaxopt_suite._kernels import vary_like
from jaxopt_suite._numerics import conjugate_gradients, flatten, matmul, shifted_solve
from jaxopt_suite.solvers._curvature import (
    Linear,
    check_curvature,
    curvature_at,
    hessian,
    is_low_rank,
)
from jaxopt_suite.solvers._decrement import dense_test, iterative_test
from jaxopt_suite.solvers._metric import Metric, check_metric
from jaxopt_suite.solvers._problem import Problem, at_minimum, settings_status

if TYPE_CHECKING:
    import lineax as lx

_MOST_FACTORED, _MOST_TRIALS, _CG_RTOL = 1024, 60, 1e-4


class NewtonSolution(Solution):
    """A `Solution` whose `residual` is the gradient's norm, in the metric's dual.

    Attributes:
        gamma: The step length that the search would try next.
        solves: The number of linear solves, which is that of the points tried.
    """

    gamma: Float[Array, "*batch"]
    solves: Int[Array, "*batch"]


class _Point(NamedTuple):
    x: Array
    value: Array
    gradient: Array
    norm: Array


class _State(NamedTuple):
    point: _Point
    gamma: Array
    solves: Array
    flatness: Array  # a guess of the Newton decrement over the gradient's norm
    tested: Array  # whether that guess comes from a test
    status: Array


@dataclasses.dataclass
class _Newton:
    """The iteration, on flat vectors."""

    problem: Problem
    curvature: Any
    metric: Metric
    linear_solver: Any
    dense: bool
    dense_test: bool
    adaptive: bool
    cg_steps: int
    least_size: Array  # smaller entries of x count as 0, which no step would reach
    rtol: Array
    atol: Array
    target: Array

    def at(self, x: Array) -> _Point:
        value, gradient = stop_gradient(jax.value_and_grad(self.problem)(x))
        return vary_like(_Point(x, value, gradient, self.metric.dual_norm(gradient)), x)

    def _solver(self, linear: Linear, point: _Point) -> tuple[Any, Array]:
        """Returns the step as a function of the damping, and `x @ H @ x` or more."""
        metric, x = self.metric, point.x
        if self.dense:
            matrix = stop_gradient(linear.matrix())
            stiffness = matmul(abs(x), matmul(abs(matrix), abs(x)))
            if self.linear_solver is None:
                return lambda damping: shifted_solve(
                    matrix + damping * metric.dense(x), 0, -point.gradient
                ), stiffness
            linear = Linear(lambda v: matmul(matrix, v), lambda: matrix)
        else:
            stiffness = matmul(abs(x), abs(stop_gradient(linear.matvec(x))))

        def step(damping: Array) -> Array:
            def matvec(v: Array) -> Array:
                product = stop_gradient(linear.matvec(metric.restore(v)))
                return metric.whiten(product) + damping * v

            b = metric.whiten(-point.gradient)
            if self.linear_solver is None:
                found = conjugate_gradients(
                    matvec, b, rtol=_CG_RTOL, max_steps=self.cg_steps
                )
                return metric.restore(found)
            return metric.restore(_with_lineax(matvec, b, self.linear_solver))

        return step, stiffness

    def step(self, state: _State) -> _State:
        point, eps = state.point, float(jnp.finfo(state.gamma.dtype).eps)
        linear = curvature_at(self.curvature, self.problem, point.x)
        solve, stiffness = self._solver(linear, point)
        noise = 8 * eps * (abs(point.value) + stiffness)

        def attempt(carry: tuple[Any, ...]) -> tuple[Any, ...]:
            gamma = carry[1] / 2
            damping = point.norm / gamma
            step = solve(damping)
            trial = self.at(point.x + step)
            moved = (trial.x != point.x).any()
            accepted = moved & jnp.isfinite(trial.value) & jnp.isfinite(trial.norm)
            if self.adaptive:
                wanted = trial.norm * (trial.norm / damping) / 8
                gain = point.value - trial.value
                # Where rounding hides the gain, the slopes at both ends give it.
                sloped = -matmul(point.gradient + trial.gradient, step) / 2
                hidden = (abs(gain) <= noise) & (sloped <= noise)
                falls = (sloped >= wanted) & (sloped > 0)
                accepted &= jnp.where(hidden, falls, gain >= wanted)
            # An indefinite matrix gives no step at all, and needs more damping.
            hopeless = ~moved & step.any() | (not self.adaptive)
            return trial, gamma, accepted, accepted | hopeless, carry[4] + 1

        gamma = state.gamma
        if self.adaptive:
            gamma = jnp.maximum(gamma, 1024 * eps * self.metric.norm(point.x))
        carry = point, 2 * gamma, jnp.array(False), jnp.array(False), jnp.int32(0)
        trial, gamma, accepted, _, solves = lax.while_loop(
            lambda carry: ~carry[3] & (carry[4] < _MOST_TRIALS),
            attempt,
            vary_like(carry, carry),
        )
        step = trial.x - point.x
        if self.adaptive:
            gamma = jnp.minimum(2 * gamma, 2**20 * self.metric.norm(step))
        flatness = jnp.sqrt(abs(matmul(point.gradient / point.norm, step)) / point.norm)
        following = _State(
            jax.tree.map(lambda a, b: jnp.where(accepted, a, b), trial, point),
            jnp.where(accepted, gamma, state.gamma),
            state.solves + solves,
            jnp.where(state.tested | ~accepted, state.flatness, flatness),
            state.tested,
            first_status((~accepted, Status.STALLED)),
        )
        return self.judged(following)

    def start(self, x: Array, gamma: Array, warm: bool) -> _State:
        """Only a warm start is likely enough to be a minimum to be tested at once."""
        flatness = jnp.full_like(gamma, 0 if warm else jnp.inf)
        state = _State(
            self.at(x),
            gamma,
            jnp.int32(0),
            flatness,
            jnp.array(False),
            jnp.int32(RUNNING),
        )
        return self.judged(state)

    def judged(self, state: _State) -> _State:
        """Runs the costly test of a minimum, if a guess says that it might pass."""
        point, eps = state.point, float(jnp.finfo(state.gamma.dtype).eps)
        sizes, allowed = abs(point.x) + self.least_size, self.rtol**2 * abs(point.value)
        enough = (point.norm < self.atol) | (point.value <= self.target)
        guess = state.flatness * point.norm
        near = state.flatness * guess <= 64 * eps * self.metric.norm(sizes)
        due = (guess**2 <= 4 * allowed) | near | (point.norm == 0)
        due = (due | (state.status == Status.STALLED)) & ~enough

        def test(carry: tuple[_State, Array]) -> tuple[_State, Array]:
            linear = hessian(self.problem, point.x)
            if self.dense_test:
                found = dense_test(
                    stop_gradient(linear.matrix()), point.gradient, sizes
                )
            else:
                found = iterative_test(
                    lambda v: stop_gradient(linear.matvec(v)),
                    point.gradient,
                    sizes,
                    10 * self.cg_steps,
                )
            decrement, stiffness, saddle = found
            passed = decrement <= allowed + 16 * eps**2 * stiffness
            passed &= jnp.isfinite(stiffness)
            # Unless it is stuck there, the iteration may yet slide off a saddle.
            stuck = (state.status == Status.STALLED) | (point.norm == 0)
            status = first_status(
                (passed & ~saddle, Status.SOLVED),
                (passed & stuck, Status.NON_CONVEX),
                (stuck, Status.STALLED),
            )
            flatness = jnp.sqrt(decrement) / point.norm
            known = jnp.isfinite(flatness)
            following = state._replace(
                flatness=jnp.where(known, flatness, state.flatness),
                tested=known,
                status=status,
            )
            return vary_like((following, jnp.array(False)), carry)

        # Unlike a cond, a loop is skipped under vmap too when no element needs it.
        carry = state, due & jnp.isfinite(point.value) & jnp.isfinite(point.norm)
        state = lax.while_loop(lambda c: c[1], test, vary_like(carry, carry))[0]
        lost = (state.status == Status.STALLED) & (
            point.value < -eps * jnp.finfo(point.value.dtype).max
        )
        status = first_status(
            (enough, Status.SOLVED), (lost, Status.UNBOUNDED), (True, state.status)
        )
        return state._replace(status=status)


def _with_lineax(matvec: Callable[[Array], Array], b: Array, solver: Any) -> Array:
    import lineax as lx

    from jaxopt_suite._core._linear import linear_solve

    tags = lx.positive_semidefinite_tag
    return linear_solve(matvec, b, linear_solver=solver, tags=tags)


@eqx.filter_jit
def _minimize(
    f: Callable[..., Any],
    start: tuple[Any, Any, Any],
    args: tuple[Any, ...],
    curvature: Any,
    numbers: tuple[Any, ...],
    linear_solver: Any,
    *,
    warm: bool,
    method: str,
    adaptive: bool,
    cg_steps: int,
    **options: Any,
) -> NewtonSolution:
    x0, as_tree = flatten("x0", stop_gradient(start[0]))
    x = flatten("init.x", stop_gradient(start[1]))[0]
    matrix, gamma, target, tolerances = stop_gradient(numbers)
    problem, metric = Problem(f, args, as_tree, start[2]), Metric.of(matrix)
    x = vary_like(x, x0, problem(x), numbers)
    small = method == "cholesky" or (method == "auto" and len(x) <= _MOST_FACTORED)
    newton = _Newton(
        problem,
        curvature,
        metric,
        linear_solver,
        small and not (method == "auto" and is_low_rank(curvature)),
        small,
        adaptive,
        cg_steps,
        abs(x0) / 1024,
        tolerances[0],
        tolerances[1],
        target,
    )
    fault = first_status(
        (jnp.isnan(target), Status.NON_FINITE),
        (True, settings_status(tolerances, gamma)),
    )
    if matrix is not None and metric.root is not None:
        fault = first_status(
            (~jnp.isfinite(matrix).all(), Status.NON_FINITE),
            (~jnp.isfinite(metric.root).all(), Status.INVALID_INPUT),
            (True, fault),
        )

    def report(state: _State) -> Report:
        point, solved = state.point, state.status == Status.SOLVED
        status = first_status((fault != RUNNING, fault), (~solved, state.status))
        tolerance = jnp.where(solved, point.norm, -1)
        return Report(point.x, point.value, point.norm, tolerance, status)

    found, state = iterate(
        lambda state: stop_gradient(newton.step(state)),
        report,
        stop_gradient(newton.start(x, gamma, warm)),
        name="Newton",
        best_by="value",
        **options,
    )
    if linear_solver is None and not small:
        import lineax as lx

        linear_solver = lx.CG(rtol=float(jnp.finfo(x.dtype).eps) ** 0.5, atol=0.0)
    return NewtonSolution(
        *at_minimum(problem, found, linear_solver),
        found.status,
        found.steps,
        found.residual,
        found.history,
        state.gamma,
        state.solves,
    )


def regularized_newton(
    f: Callable[..., Any],
    x0: PyTree[ArrayLike],
    *,
    args: tuple[Any, ...] = (),
    curvature: Literal["exact", "zero"] | Callable[..., Any] = "exact",
    metric: ArrayLike | None = None,
    gamma: ArrayLike = 1.0,
    adaptive: bool = True,
    method: Literal["auto", "cholesky", "cg"] = "auto",
    cg_steps: int = 200,
    rtol: ArrayLike | None = None,
    atol: ArrayLike | None = None,
    target: ArrayLike | None = None,
    max_steps: int = 1000,
    init: Solution | None = None,
    linear_solver: "lx.AbstractLinearSolver | None" = None,
    history: bool = False,
    progress: bool = False,
) -> NewtonSolution:
    """Finds a local minimum from any start, with an exact or an approximate Hessian.

    With g the gradient, H the curvature, B the metric and `|g|` in its dual norm::

        x+ = x - (H + lambda * B)^-1 g,   lambda = |g| / gamma

    gamma is halved until `f(x) - f(x+) >= |g+|^2 / (8 * lambda)`, and then doubled for
    the next step. A matrix that is indefinite counts as a failure.

    The status is `SOLVED` when `g @ inv(hessian) @ g`, twice what an exact Newton step
    would gain, is at most `rtol^2 * abs(f)` plus the effect of rounding x, and no
    negative curvature shows. That test uses the true Hessian, whatever `curvature` is.
    `atol` and `target` each end the run without it. Derivatives are implicit, and need
    an isolated minimum.

    Args:
        f: `f(x, *args)` gives a scalar.
        x0: The start, a pytree or an Equinox model.
        args: More arguments for `f` and `curvature`.
        curvature: "exact" is the Hessian, and "zero" gives normalized gradient descent.
            Or a `GaussNewtonCurvature`, `WeightedGaussNewtonCurvature` or
            `FisherCurvature`, or any `curvature(x, *args)` that gives a symmetric
            matrix or lineax operator for all numbers of x.
        metric: B, a positive definite matrix or its diagonal. None is the identity.
        gamma: The first limit on a step's length.
        adaptive: Whether to search. If False, gamma is fixed and every step is taken.
        method: "cholesky" forms and factors H. "cg" runs conjugate gradients on its
            products. "auto" takes the first up to 1024 unknowns, unless H has rank 1.
        cg_steps: The most steps of conjugate gradients in one solve.
        rtol: The relative tolerance. None is the root of the dtype's precision.
        atol: A gradient norm below which the status is `SOLVED`. None is 0.
        target: A value at or below which the status is `SOLVED`.
        max_steps: The step limit. A step's whole search counts once.
        init: An earlier solution, whose x and gamma replace `x0` and `gamma`.
        linear_solver: A lineax solver, for the steps and for derivatives.
        history: Whether to record the value and the gradient's norm at each step.
        progress: Whether to show a bar.

    Returns:
        A `NewtonSolution`. `STALLED` means that the search found no step, and
        `NON_CONVEX` that it is stuck at a saddle or a maximum.

    Examples:
        >>> import jax.numpy as jnp
        >>> from jaxopt_suite import solvers
        >>> def rosenbrock(x):
        ...     return (1 - x[0]) ** 2 + 100 * (x[1] - x[0] ** 2) ** 2
        >>> solution = solvers.regularized_newton(rosenbrock, jnp.array([0.0, 1.0]))
        >>> print(solution.check().x.round(3))
        [1. 1.]

    References:
        Semenov, Jaggi and Doikov, "Gradient-Normalized Smoothness for Optimization with
        Approximate Hessians", arXiv 2506.13710.
    """
    checks.function("f", f)
    check_curvature(curvature)
    checks.choice("method", method, ("auto", "cholesky", "cg"))
    checks.linear_solver(linear_solver)
    x0, rest = checks.parameters("x0", x0)
    start, dtype = x0, jax.tree.leaves(x0)[0].dtype
    gamma = checks.scalar("gamma", gamma, ends="()")
    if init is not None:
        checks.instance("init", init, Solution, "an earlier Solution")
        start = checks.parameters("init.x", init.x, dtype)[0]
        checks.same_shapes("init.x", start, "x0", x0)
        if isinstance(init, NewtonSolution) and adaptive:
            gamma = init.gamma
    target = checks.scalar("target", -jnp.inf if target is None else target, -jnp.inf)
    numbers = (
        check_metric(metric, x0),
        jnp.asarray(gamma, dtype),
        jnp.asarray(target, dtype),
        checks.tolerances(rtol, atol, dtype),
    )
    return _minimize(
        f,
        (x0, start, rest),
        checks.arguments(args),
        curvature,
        numbers,
        linear_solver,
        warm=init is not None,
        method=method,
        adaptive=checks.flag("adaptive", adaptive),
        cg_steps=checks.count("cg_steps", cg_steps, 1),
        max_steps=checks.count("max_steps", max_steps),
        history=checks.flag("history", history),
        progress=checks.flag("progress", progress),
    )

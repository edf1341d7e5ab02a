"""Newton's method, regularized by the gradient's norm, with any curvature."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Literal

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, Float, Int, PyTree

from jaxopt_suite._core import (
    RUNNING,
    Report,
    Solution,
    Status,
    checks,
    detached,
    first_status,
    flatten,
    iterate,
    stop_gradient,
)
from jaxopt_suite._kernels import vary_like
from jaxopt_suite.solvers._curvature import (
    check_curvature,
    is_low_rank,
)
from jaxopt_suite.solvers._metric import Metric, check_metric
from jaxopt_suite.solvers._newton_steps import Newton, State
from jaxopt_suite.solvers._problem import (
    Problem,
    at_minimum,
    like_start,
    settings_status,
)
from jaxopt_suite.solvers._rounding import ALWAYS_FORMED

if TYPE_CHECKING:
    import lineax as lx

_MOST_FACTORED = 1024


class NewtonSolution(Solution):
    """A `Solution` whose `residual` is the gradient's norm, in the metric's dual.

    Attributes:
        gamma: The step length that the search would try next.
        solves: The number of linear solves, which is that of the points tried.
    """

    gamma: Float[Array, "*batch"]
    solves: Int[Array, "*batch"]


@eqx.filter_jit
def _minimize(
    f: Callable[..., Any],
    x0: Any,
    start: Any,
    rest: Any,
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
    x0, as_tree = flatten("x0", stop_gradient(x0))
    x = flatten("init.x", stop_gradient(start))[0]
    matrix, gamma, target, tolerances = stop_gradient(numbers)
    problem, metric = Problem(f, args, as_tree, rest), Metric.of(matrix)
    x = vary_like(x, x0, problem(x), numbers)
    small = method == "cholesky" or (method == "auto" and len(x) <= _MOST_FACTORED)
    newton = Newton(
        problem=problem,
        curvature=curvature,
        metric=metric,
        linear_solver=linear_solver,
        dense=small and not (method == "auto" and is_low_rank(curvature)),
        dense_test=small or len(x) <= ALWAYS_FORMED,
        adaptive=adaptive,
        cg_steps=cg_steps,
        rtol=tolerances[0],
        atol=tolerances[1],
        target=target,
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

    def report(state: State) -> Report:
        point, solved = state.point, state.status == Status.SOLVED
        status = first_status((fault != RUNNING, fault), (~solved, state.status))
        tolerance = jnp.where(solved, point.norm, -1)
        return Report(point.x, point.value, point.norm, tolerance, status)

    def run() -> tuple[Solution, State]:
        first = newton.start(x, gamma, warm)
        return iterate(
            newton.step, report, first, name="Newton", best_by="value", **options
        )

    found, state = detached(run, looped=not options["progress"])  # one bar for a batch
    if linear_solver is None and not small:
        from jaxopt_suite.solvers._hessian_solver import CheckedCG

        linear_solver = CheckedCG()
    isolated = newton.may_be_isolated(state)
    x, value = at_minimum(problem, found, linear_solver, state.basis, isolated)
    return NewtonSolution(
        x=x,
        value=value,
        status=found.status,
        steps=found.steps,
        residual=found.residual,
        history=found.history,
        gamma=state.gamma,
        solves=state.solves,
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

    Close to the end, and wherever that search does not suit the unknowns' units, damped
    Newton steps on the true Hessian take over, scaled by its diagonal.

    The status is `SOLVED` when the gradient is 0 to within its own rounding, in each
    entry and along each eigenvector of the scaled Hessian, and no negative curvature
    shows. That test uses the true Hessian, whatever `curvature` is. `atol` and `target`
    each end the run without it. Derivatives are implicit, and need an isolated minimum.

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
        rtol: A point also passes if `g @ inv(hessian) @ g`, twice what a Newton step
            would gain, is at most `rtol^2 * abs(f)`. None is 0.
        atol: A gradient norm below which the status is `SOLVED`. None is 0.
        target: A value at or below which the status is `SOLVED`.
        max_steps: The step limit. A step's whole search counts once.
        init: An earlier solution, whose x and gamma replace `x0` and `gamma`.
        linear_solver: A lineax solver, for the steps and for derivatives.
        history: Whether to record the value and the gradient's norm at each step.
        progress: Whether to show a bar.

    Returns:
        A `NewtonSolution`. `STALLED` means that the search found no step at a point
        that the precision cannot confirm, and `NON_CONVEX` that it is at a saddle.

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
        start = like_start("init.x", init.x, x0)
        if isinstance(init, NewtonSolution) and adaptive:
            gamma = init.gamma
    target = checks.scalar("target", -jnp.inf if target is None else target, -jnp.inf)
    numbers = (
        check_metric(metric, x0),
        jnp.asarray(gamma, dtype),
        jnp.asarray(target, dtype),
        checks.tolerances(0.0 if rtol is None else rtol, atol, dtype),
    )
    return _minimize(
        f,
        x0,
        start,
        rest,
        checks.arguments(args),
        curvature,
        numbers,
        linear_solver,
        warm=init is not None,
        method=method,
        adaptive=checks.flag("adaptive", adaptive),
        cg_steps=checks.count("cg_steps", cg_steps, 1),
        **checks.loop_options(max_steps, history, progress),
    )

"""Nonlinear least squares by Levenberg-Marquardt with adaptive damping."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Literal

import equinox as eqx
import jax
import jax.core
import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, PyTree

from jaxopt_suite._core import (
    Report,
    Solution,
    Status,
    checks,
    envelope,
    first_status,
    flatten,
    iterate,
    refuse_derivative,
    stop_gradient,
)
from jaxopt_suite._kernels import vary_like
from jaxopt_suite._numerics import GaussNewton, matmul, method_for
from jaxopt_suite.solvers._fit_optimality import Fit
from jaxopt_suite.solvers._marquardt import Marquardt, State
from jaxopt_suite.solvers._problem import (
    implicit_minimum,
    is_valid,
    like_start,
    settings_status,
)

if TYPE_CHECKING:
    import lineax as lx


@eqx.filter_jit
def _least_squares(
    residual_fn: Callable[..., Any],
    start: Any,
    rest: Any,
    args: tuple[Any, ...],
    numbers: tuple[Array, Array, Array],
    linear_solver: Any,
    *,
    method: str,
    uniform: bool,
    cg_steps: int,
    **options: Any,
) -> Solution:
    start, as_tree = flatten("x0", stop_gradient(start))
    damping, rtol, atol = stop_gradient(numbers)

    def residuals(x: Array) -> Array:
        result = residual_fn(eqx.combine(as_tree(x), rest), *args)
        return flatten("residual_fn's result", result, x.dtype)[0]

    def objective(x: Array) -> Array:
        return (residuals(x) ** 2).sum() / 2

    first = residuals(start)
    if first.size == 0:
        raise ValueError("residual_fn must return at least one number, got none.")
    start = vary_like(start, first, numbers)
    if method == "auto":
        method = method_for(first.size, start.size)
    if method == "dual" and first.size >= start.size:
        method = "primal"
    invalid = settings_status((rtol, atol), damping)

    # No derivative may enter the iteration, not even from what residual_fn closes over.
    traced = jax.make_jaxpr(residuals)(start)
    closure = stop_gradient(traced.consts)

    def frozen(x: Array) -> Array:
        return jax.core.eval_jaxpr(traced.jaxpr, closure, x)[0]

    iteration = Marquardt(Fit(frozen, method, cg_steps, rtol, atol), uniform)

    def report(state: State) -> Report:
        point, verdict = state.point, state.verdict
        status = first_status(
            (invalid >= 0, invalid),
            (state.stalled & verdict.saddle, Status.NON_CONVEX),
            (state.stalled, Status.STALLED),
        )
        tolerance = jnp.where(verdict.solved, verdict.removable, -1)
        return Report(point.x, point.value, verdict.removable, tolerance, status)

    found, last = iterate(
        iteration.advance,
        report,
        iteration.start(start, damping),
        name="least squares",
        best_by="value",
        **options,
    )
    sign = 1
    if linear_solver is None and method == "cg":
        from jaxopt_suite.solvers._hessian_solver import CheckedCG

        # It refuses a negative Hessian, so an unconfirmed point's derivative is NaN.
        linear_solver = CheckedCG()
        sign = jnp.where(found.status == Status.STALLED, -1, 1)
    valid = is_valid(found)
    basis, removable = last.verdict.basis, 0
    if basis.ndim == 2:
        # In a narrow curved valley the Hessian is sensitive to what is left to remove.
        linear = GaussNewton(frozen, found.x)
        step = matmul(basis, matmul(linear.vjp(linear.outputs), basis))
        removable = jnp.where(found.success, linear.jvp(step), 0)
    x = implicit_minimum(
        lambda x: sign * ((residuals(x) - removable) ** 2).sum() / 2,
        found,
        linear_solver,
        basis,
    )
    if first.size < start.size:
        x = refuse_derivative(
            x,
            "least_squares_lm has no derivative with fewer residuals than unknowns, as "
            "the minimiser is not unique. Add residuals that regularise it.",
        )
    value = envelope(objective, x, valid=valid)
    x = eqx.combine(as_tree(x), rest)
    return Solution(x, value, found.status, found.steps, found.residual, found.history)


def least_squares_lm(
    residual_fn: Callable[..., Any],
    x0: PyTree[ArrayLike],
    *,
    args: tuple[Any, ...] = (),
    damping: ArrayLike = 1e-3,
    method: Literal["auto", "primal", "dual", "cg"] = "auto",
    scaling: Literal["auto", "columns", "uniform"] = "auto",
    cg_steps: int = 100,
    rtol: ArrayLike | None = None,
    atol: ArrayLike | None = None,
    max_steps: int = 256,
    init: Solution | None = None,
    linear_solver: "lx.AbstractLinearSolver | None" = None,
    history: bool = False,
    progress: bool = False,
) -> Solution:
    """Finds a local minimum of half the sum of squared residuals.

    Each step tries `x - (mu * D^2 + J.T @ J)^-1 J.T @ r`. The diagonal D follows the
    lengths of J's columns, so the unknowns' units do not matter. With rho the ratio of
    the actual to the predicted decrease, the step is taken if rho > 0, and mu is
    multiplied by `max(1/10, 1 - (2 rho - 1)^3)`. Failures in a row multiply mu by 2, 4,
    8 and so on. A slow fit gets second-order corrections to its steps.

    The status is `SOLVED` when r is orthogonal to each column q of J, and of the Q in
    its QR factorization: `abs(q @ r) <= atol + rtol * abs(q) @ abs(r)`, beyond
    rounding. The solution's `residual`, the length of what one more undamped step would
    remove from r, must also be at most `atol + rtol * norm(r)`. Where J is singular,
    the Hessian decides.

    Derivatives of `x` and `value` are implicit, and need an isolated minimum. With
    redundant unknowns that of `x` is NaN, and with fewer residuals than unknowns asking
    for either raises.

    Args:
        residual_fn: `residual_fn(x, *args)` gives an array or a pytree of residuals.
        x0: The start, a pytree of arrays. Of an Equinox model, the float arrays are
            the unknowns, and `x` is the whole model.
        args: More arguments for `residual_fn`.
        damping: The first mu, which is positive, as a share of the curvatures.
        method: "primal" factors a matrix as large as x. "dual" factors one as large as
            r if that is smaller, and is "primal" if not. "cg" runs conjugate gradients,
            and never forms J. "auto" takes the smaller factorization up to a side of
            2048, else "cg".
        scaling: "columns" is the D above, which "cg" estimates. "uniform" gives all
            unknowns D's largest entry, which keeps a network's units from saturating.
            "auto" takes that if `x0` has several arrays and a matrix among them.
        cg_steps: The most steps of conjugate gradients in one step. A solve in the test
            of optimality has ten times as many, and too few cannot pass it.
        rtol: The relative tolerance. None is the root of the dtype's precision.
        atol: The absolute tolerance, in the residuals' units. None is 0.
        max_steps: The step limit. Failed steps count.
        init: An earlier solution, to start from in place of `x0`.
        linear_solver: A lineax solver for the Hessian in derivatives. None is a dense
            LU factorization, or checked conjugate gradients where the method is "cg".
        history: Whether to record the value and the residual at each step.
        progress: Whether to show a bar.

    Returns:
        A `Solution`. `STALLED` means that no step lowered the value at a point that
        the precision cannot confirm, and `NON_CONVEX` that it is stuck at a saddle.

    Examples:
        >>> import jax.numpy as jnp
        >>> from jaxopt_suite import solvers
        >>> def rosenbrock(x):
        ...     return 1 - x[0], 10 * (x[1] - x[0] ** 2)
        >>> solution = solvers.least_squares_lm(rosenbrock, jnp.array([-1.2, 1.0]))
        >>> print(solution.check().x.round(4))
        [1. 1.]

    References:
        Jiang, Voronin, Cyr and Southworth, "On the Convergence Behavior of
        Preconditioned Gradient Descent Toward the Rich Learning Regime", ICLR 2026.
    """
    checks.function("residual_fn", residual_fn)
    checks.choice("method", method, ("auto", "primal", "dual", "cg"))
    checks.choice("scaling", scaling, ("auto", "columns", "uniform"))
    checks.linear_solver(linear_solver)
    x0, rest = checks.parameters("x0", x0)
    leaves = jax.tree.leaves(x0)
    start, dtype = x0, leaves[0].dtype
    network = len(leaves) > 1 and any(leaf.ndim > 1 for leaf in leaves)
    if init is not None:
        checks.instance("init", init, Solution, "an earlier Solution")
        start = like_start("init.x", init.x, x0)
    damping = jnp.asarray(checks.scalar("damping", damping, ends="()"), dtype)
    return _least_squares(
        residual_fn,
        start,
        rest,
        checks.arguments(args),
        (damping, *checks.tolerances(rtol, atol, dtype)),
        linear_solver,
        method=method,
        uniform=network if scaling == "auto" else scaling == "uniform",
        cg_steps=checks.count("cg_steps", cg_steps, 1),
        **checks.loop_options(max_steps, history, progress),
    )

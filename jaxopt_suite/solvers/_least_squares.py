"""Nonlinear least squares by Levenberg-Marquardt with adaptive damping."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike
from jaxtyping import Array, PyTree

from jaxopt_suite._core import (
    Report,
    Solution,
    Status,
    checks,
    envelope,
    first_status,
    implicit_root,
    iterate,
    refuse_derivative,
    stop_gradient,
)
from jaxopt_suite._kernels import vary_like
from jaxopt_suite._numerics import (
    GaussNewton,
    conjugate_gradients,
    flatten,
    matmul,
    method_for,
    safe_norm,
    shifted_solve,
)

if TYPE_CHECKING:
    import lineax as lx

_CG_RTOL = 1e-3


class _Point(NamedTuple):
    """An iterate, and what is known of it."""

    x: Array
    residuals: Array
    gradient: Array
    jacobian: Array | None
    gram: Array | None  # J.T @ J, or for the dual method J @ J.T
    removable: Array  # the measure of optimality
    rounding: Array  # how far the residuals move when x is rounded
    curvature: Array  # the size of J.T @ J, as a unit for the damping


class _State(NamedTuple):
    point: _Point
    damping: Array
    growth: Array  # the damping's factor at the next failure
    stalled: Array


def _quotient(top: Array, bottom: Array) -> Array:
    return jnp.where(bottom == 0, 0, top / bottom)


def _along(r: Array, image: Array) -> Array:
    """Returns the length of r's projection on a vector."""
    return abs(matmul(r, _quotient(image, safe_norm(image))))


class _Method(NamedTuple):
    """The iteration, on flat vectors."""

    residual_fn: Callable[[Array], Array]
    name: str
    cg_steps: int
    least_size: Array  # smaller entries of x count as 0, which no step would reach

    def examine(self, x: Array) -> _Point:
        linear, eps = GaussNewton(self.residual_fn, x), float(jnp.finfo(x.dtype).eps)
        r, sizes, jacobian, gram = linear.outputs, abs(x) + self.least_size, None, None
        if self.name == "cg":
            gradient = linear.vjp(r)
            image = linear.jvp(_quotient(gradient, safe_norm(gradient)))
            removable, curvature = _along(r, image), (image**2).sum()
            reach = linear.jvp(jnp.copysign(sizes, x))
        else:
            jacobian = linear.jacobian()
            gradient, squares = matmul(r, jacobian), (jacobian**2).sum(0)
            curvature, reach = squares.max(), matmul(abs(jacobian), sizes)
            # Each unknown is measured in its own units, so that none is overlooked.
            scaled = _quotient(gradient, squares)
            removable = _along(r, matmul(jacobian, scaled))
            if self.name == "dual":
                gram = matmul(jacobian, jacobian.T)
            else:
                # This sees along a narrow valley, where the gradient alone is small.
                gram = matmul(jacobian.T, jacobian)
                shift = jnp.where(squares == 0, 1, eps**0.5 * squares)
                step = shifted_solve(*stop_gradient((gram, shift, gradient)))
                gain = matmul(gradient, step)
                # A singular root at 0 is approached ever more slowly, so this test
                # ends at the precision of the start.
                slack = safe_norm(matmul(abs(jacobian), self.least_size))
                removable = jnp.maximum(removable, jnp.sqrt(abs(gain)) - slack)
            # Where the squares underflow, nothing is known.
            lost = (curvature == 0) & jacobian.any()
            removable = jnp.where(lost, safe_norm(r), removable)
        rounding = eps * safe_norm(reach)
        point = _Point(x, r, gradient, jacobian, gram, removable, rounding, curvature)
        return vary_like(point, point)

    def direction(self, point: _Point, mu: Array) -> tuple[Array, Array]:
        """Returns the damped step, and its image under the Jacobian."""
        if point.jacobian is None or point.gram is None:
            linear = GaussNewton(self.residual_fn, point.x)
            step = conjugate_gradients(
                lambda v: linear.matvec(v) + mu * v,
                -point.gradient,
                rtol=_CG_RTOL,
                max_steps=self.cg_steps,
            )
            return step, linear.jvp(step)
        if self.name == "primal":
            step = shifted_solve(point.gram, mu, -point.gradient)
        else:
            weights = shifted_solve(point.gram, mu, -point.residuals)
            step = matmul(weights, point.jacobian)
        return step, matmul(point.jacobian, step)


def _advance(method: _Method, state: _State) -> _State:
    """Tries one step, and adapts the damping to how well its gain was predicted."""
    point, limits = state.point, jnp.finfo(state.damping.dtype)
    step, image = method.direction(point, state.damping)
    trial = point.x + step
    r, pullback = jax.vjp(method.residual_fn, trial)
    gradient = pullback(r)[0]
    predicted = -matmul(point.gradient, step) - (image**2).sum() / 2
    actual = matmul(point.residuals - r, point.residuals + r) / 2
    # Near a minimum the gain is lost in rounding, but the slopes at both ends give it.
    size = safe_norm(point.residuals)
    hidden = abs(actual) <= 4 * size * (limits.eps * size + point.rounding)
    actual = jnp.where(hidden, -matmul(point.gradient + gradient, step) / 2, actual)
    accepted = (actual > 0) & (predicted > 0) & jnp.isfinite(gradient).all()
    shrink = jnp.maximum(1 / 3, 1 - (2 * actual / predicted - 1) ** 3)
    damping = state.damping * jnp.where(accepted, shrink, state.growth)
    stuck = (trial == point.x).all() & (state.growth > 2)
    return _State(
        lax.cond(accepted, lambda: method.examine(trial), lambda: point),
        jnp.maximum(damping, limits.tiny),
        jnp.where(accepted, 2, 2 * state.growth),
        stuck | ~jnp.isfinite(damping),
    )


@eqx.filter_jit
def _least_squares(
    residual_fn: Callable[..., Any],
    x0: Any,
    start: Any,
    args: tuple[Any, ...],
    numbers: tuple[Array, Array, Array],
    linear_solver: Any,
    *,
    method: str,
    cg_steps: int,
    **options: Any,
) -> Solution:
    start, as_tree = flatten("x0", stop_gradient(start))
    least_size = jnp.finfo(start.dtype).eps * abs(flatten("x0", stop_gradient(x0))[0])
    damping, rtol, atol = stop_gradient(numbers)

    def residuals(x: Array) -> Array:
        result = residual_fn(as_tree(x), *args)
        return flatten("residual_fn's result", result, x.dtype)[0]

    def objective(x: Array) -> Array:
        return (residuals(x) ** 2).sum() / 2

    first = residuals(start)
    if first.size == 0:
        raise ValueError("residual_fn must return at least one number, got none.")
    start = vary_like(start, first, numbers, least_size)
    if method == "auto":
        method = method_for(first.size, start.size)
    settings = jnp.stack([damping, rtol, atol])
    invalid = first_status(
        (~jnp.isfinite(settings).all(), Status.NON_FINITE),
        ((settings < 0).any() | (damping == 0), Status.INVALID_INPUT),
    )

    def report(state: _State) -> Report:
        point = state.point
        size = safe_norm(point.residuals)
        status = first_status((invalid >= 0, invalid), (state.stalled, Status.STALLED))
        tolerance = atol + rtol * size + point.rounding
        return Report(point.x, size**2 / 2, point.removable, tolerance, status)

    iteration = _Method(residuals, method, cg_steps, least_size)
    point = stop_gradient(iteration.examine(start))
    growth = jnp.full_like(damping, 2)
    found, _ = iterate(
        lambda state: stop_gradient(_advance(iteration, state)),
        report,
        _State(point, damping * point.curvature, growth, jnp.array(False)),
        name="least squares",
        best_by="value",
        **options,
    )

    tags = ()
    if linear_solver is None and method == "cg":
        import lineax as lx

        linear_solver = lx.CG(rtol=float(jnp.finfo(start.dtype).eps) ** 0.5, atol=0.0)
    if linear_solver is not None:
        import lineax as lx

        tags = lx.positive_semidefinite_tag
    valid = (found.status != Status.NON_FINITE) & (found.status != Status.INVALID_INPUT)
    x = implicit_root(
        jax.grad(objective),
        found.x,
        valid=valid,
        linear_solver=linear_solver,
        tags=tags,
    )
    if first.size < start.size:
        x = refuse_derivative(
            x,
            "least_squares_lm has no derivative with fewer residuals than unknowns, as "
            "the minimiser is not unique. Add residuals that regularise it.",
        )
    value = envelope(objective, x, valid=valid)
    return Solution(
        as_tree(x), value, found.status, found.steps, found.residual, found.history
    )


def least_squares_lm(
    residual_fn: Callable[..., Any],
    x0: PyTree[ArrayLike],
    *,
    args: tuple[Any, ...] = (),
    damping: ArrayLike = 1e-3,
    method: Literal["auto", "primal", "dual", "cg"] = "auto",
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

    Each step tries `x - (mu * I + J.T @ J)^-1 J.T @ r`. With rho the ratio of the
    actual to the predicted decrease, it is taken if rho > 0, and mu is multiplied by
    `max(1/3, 1 - (2 rho - 1)^3)`. Failures in a row multiply mu by 2, 4, 8 and so on.

    The solution's `residual` is the length of the part of r that one more step would
    remove, to first order: a barely damped Gauss-Newton step under "primal", and the
    best one along the gradient otherwise. The status is `SOLVED` when this is at most
    `atol + rtol * norm(r)`, plus the change of r that rounding x makes.

    Derivatives of `x` and `value` are implicit, and need an isolated minimum. With
    fewer residuals than unknowns there is none, and asking for them raises.

    Args:
        residual_fn: `residual_fn(x, *args)` gives an array or a pytree of residuals.
        x0: The start, a pytree of arrays.
        args: More arguments for `residual_fn`.
        damping: The first mu, which is positive, as a share of the curvature at `x0`.
        method: "primal" factors a matrix as large as x, and "dual" one as large as r.
            "cg" runs conjugate gradients, and never forms J. "auto" takes the smaller
            factorization up to a side of 2048, else "cg".
        cg_steps: The most steps of conjugate gradients in one step.
        rtol: The relative tolerance. None is the root of the dtype's precision.
        atol: The absolute tolerance, in the residuals' units. None is 0.
        max_steps: The step limit. Failed steps count.
        init: An earlier solution, to start from in place of `x0`.
        linear_solver: A lineax solver for the Hessian in derivatives. None is a dense
            LU factorization, or `lineax.CG` where the method is "cg".
        history: Whether to record the value and the residual at each step.
        progress: Whether to show a bar.

    Returns:
        A `Solution`. `STALLED` means that no step, however short, lowered the value.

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
    x0 = jax.tree.map(functools.partial(checks.real_array, "x0"), x0)
    if not any(leaf.size for leaf in jax.tree.leaves(x0)):
        raise ValueError(f"x0 must hold at least one number, got {x0!r}.")
    dtype = checks.float_dtype(*jax.tree.leaves(x0))
    if init is not None:
        checks.instance("init", init, Solution, "an earlier Solution")
        wanted, found = (jax.tree.map(jnp.shape, x) for x in (x0, init.x))
        if wanted != found:
            raise ValueError(f"init must have the shapes of x0, {wanted}, got {found}.")
    if linear_solver is not None:
        import lineax as lx

        kind = lx.AbstractLinearSolver
        checks.instance("linear_solver", linear_solver, kind, "a lineax solver")
    damping = jnp.asarray(checks.scalar("damping", damping, ends="()"), dtype)
    start = x0 if init is None else init.x
    x0, start = jax.tree.map(lambda x: jnp.asarray(x, dtype), (x0, start))
    return _least_squares(
        residual_fn,
        x0,
        start,
        checks.arguments(args),
        (damping, *checks.tolerances(rtol, atol, dtype)),
        linear_solver,
        method=method,
        cg_steps=checks.count("cg_steps", cg_steps, 1),
        max_steps=checks.count("max_steps", max_steps),
        history=checks.flag("history", history),
        progress=checks.flag("progress", progress),
    )

"""The Riemannian solvers, for any manifold."""

import functools
from collections.abc import Callable
from typing import Any, Literal, get_args

import equinox as eqx
import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.flatten_util import ravel_pytree
from jax.typing import ArrayLike

from jaxopt_suite._core import (
    RUNNING,
    Manifold,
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
from jaxopt_suite._numerics import all_finite, safe_norm
from jaxopt_suite.manifolds import _cubic, _line_search, _trust_region
from jaxopt_suite.manifolds._arguments import ratio
from jaxopt_suite.manifolds._problem import Point, Problem, arbitrary, flat

Method = Literal[
    "gradient_descent", "conjugate_gradients", "trust_region", "cubic_newton"
]
_DENSE_LIMIT = 4096


def riemannian_minimize(
    f: Callable[..., Any],
    manifold: Manifold,
    x0: Any,
    *,
    args: tuple[Any, ...] = (),
    method: Method = "trust_region",
    shifted_solver_fn: Callable[..., Any] | None = None,
    init: Solution | None = None,
    rtol: ArrayLike | None = None,
    atol: ArrayLike | None = None,
    max_steps: int = 1000,
    linear_solver: Any = None,
    history: bool = False,
    progress: bool = False,
) -> Solution:
    """Minimizes a twice differentiable function on a manifold.

    Each step retracts a tangent vector p, chosen from the Riemannian gradient g and
    Hessian H by one of::

        "gradient_descent":     p = -t g, with t by Armijo's search
        "conjugate_gradients":  the same along the direction of Polak-Ribiere+
        "trust_region":         p lowers g.p + p.Hp / 2 within a radius (Steihaug)
        "cubic_newton":         p minimizes g.p + p.Hp / 2 + L |p|^3 / 6

    The residual is the length of Newton's step, which estimates the way to a stationary
    point. `SOLVED` means that it is at most `atol + rtol * norm(x)`; a longer one is
    only bounded from below. "cubic_newton" also tests for negative curvature and
    follows it, so it alone escapes an exact saddle.

    The value and x have implicit derivatives in `args` and in what f closes over. That
    of x needs a minimum that is isolated, or is so but for a symmetry of f, as in PCA:
    what is computed from x must then share the symmetry. A derivative in the manifold's
    own arrays raises.

    Args:
        f: The objective, called as `f(x, *args)`. It may be NaN outside its domain.
        manifold: A `Manifold`.
        x0: The start, such as `manifold.random_point(key)`. It is retracted first.
        args: More arguments for f.
        method: As above.
        shifted_solver_fn: For "cubic_newton", which otherwise diagonalizes a dense
            Hessian and takes at most 4096 unknowns. `shifted_solver_fn(x, *args)`
            returns `solve(shift, b)`. That returns the tangent p for which
            `(H + shift * I) p` is b's tangent part, and whether this matrix is
            positive definite on the tangent space.
        init: An earlier solution, to start from in place of x0.
        rtol: The relative tolerance on x.
        atol: The absolute one.
        max_steps: The step limit.
        linear_solver: A lineax solver for the derivative of x; by default a dense LU.
        history: Whether to record the value and the residual at each step.
        progress: Whether to show a bar.

    Returns:
        The solution. `INFEASIBLE` means that x0 could not be put on the manifold.

    Examples:
        >>> import jax
        >>> import jax.numpy as jnp
        >>> from jaxopt_suite import manifolds
        >>> def rayleigh(x, diagonal):
        ...     return (diagonal[:, None] * x**2).sum()
        >>> found = manifolds.riemannian_minimize(
        ...     rayleigh, manifolds.Stiefel(3, 1), jnp.ones((3, 1)),
        ...     args=(jnp.array([3.0, 2.0, 5.0]),))
        >>> print(f"{found.check().value:.3f}")
        2.000

    References:
        "Riemannian Optimization on Relaxed Indicator Matrix Manifold", arXiv
        2503.20505, and "Scalable Second-order Riemannian Optimization for K-means
        Clustering", arXiv 2509.21675.
    """
    checks.function("f", f)
    checks.instance("manifold", manifold, Manifold, "a manifolds.Manifold")
    checks.choice("method", method, get_args(Method))
    checks.linear_solver(linear_solver)
    if isinstance(x0, list) and all(map(np.isscalar, jax.tree.leaves(x0))):
        x0 = checks.real_array("x0", x0)
    manifold._check_point("x0", x0)
    x0 = checks.parameters("x0", x0)[0]
    leaves = jax.tree.leaves(x0)
    dtype, size = leaves[0].dtype, sum(leaf.size for leaf in leaves)
    if init is not None:
        checks.instance("init", init, Solution, "an earlier Solution")
        start = checks.parameters("init.x", init.x, dtype)[0]
        checks.same_shapes("init.x", start, "x0", x0)
        x0 = start
    if shifted_solver_fn is not None:
        checks.function("shifted_solver_fn", shifted_solver_fn)
        if method != "cubic_newton":
            raise ValueError(
                f'shifted_solver_fn is for method="cubic_newton", got {method!r}.'
            )
    elif method == "cubic_newton" and size > _DENSE_LIMIT:
        raise ValueError(
            f'x0 must hold at most {_DENSE_LIMIT} numbers for "cubic_newton", got '
            f'{size}. Pass shifted_solver_fn, or use method="trust_region".'
        )
    return _minimize(
        f,
        manifold,
        x0,
        checks.arguments(args),
        checks.tolerances(rtol, atol, dtype),
        method,
        shifted_solver_fn,
        linear_solver,
        **checks.loop_options(max_steps, history, progress),
    )


def _curvature(problem: Problem, point: Point) -> Array:
    """Returns the size of the Hessian, or of the one that the gradient suggests."""
    v = problem.on_face(point.x, point.face, arbitrary(point.x))
    found = ratio(safe_norm(problem.hessian_fn(point)(v)), safe_norm(v))
    return found + ratio(safe_norm(point.gradient), safe_norm(point.x))


def flat_solver(problem: Problem, point: Point, given: Any) -> _cubic.Solve:
    """Returns the given shifted solver on flat vectors, or the dense one."""
    if given is None:
        return _cubic.dense_solver(problem, point)
    solve = given(problem.as_tree(point.x), *problem.args)

    def on_vectors(shift: Array, b: Array) -> tuple[Array, Array]:
        step, definite = solve(shift, problem.as_tree(b))
        return flat(step), jnp.asarray(definite)

    return on_vectors


def begin(
    problem: Problem, point: Point, method: Method, shifted_solver_fn: Any = None
) -> tuple[Callable[[Any], Any], Any]:
    """Returns a method's step, and its first state, which has `point` and `stalled`."""
    if method == "trust_region":
        step = functools.partial(_trust_region.trust_step, problem)
        return step, _trust_region.start(point)
    if method == "cubic_newton":

        def cubic(state: _cubic.CubicState) -> _cubic.CubicState:
            solve = flat_solver(problem, state.point, shifted_solver_fn)
            return _cubic.cubic_step(problem, state, solve)

        return cubic, _cubic.start(point, _curvature(problem, point))
    steepest = method == "gradient_descent"
    search = _line_search.gradient_step if steepest else _line_search.conjugate_step
    return functools.partial(search, problem), _line_search.start(point)


def _without_derivatives(problem: Problem, x: Array) -> Problem:
    """Cuts the objective off from the data that a caller may be differentiating."""
    traced = jax.make_jaxpr(problem)(x)
    constants = stop_gradient(traced.consts)

    def f(tree: Any, *_: Any) -> Array:
        return jax.core.eval_jaxpr(traced.jaxpr, constants, flat(tree))[0]

    return problem._replace(f=f, args=stop_gradient(problem.args))


@eqx.filter_jit
def _minimize(
    f: Callable[..., Any],
    manifold: Manifold,
    x0: Any,
    args: tuple[Any, ...],
    tolerances: tuple[Array, Array],
    method: Method,
    shifted_solver_fn: Any,
    linear_solver: Any,
    **options: Any,
) -> Solution:
    arrays, static = eqx.partition(manifold, eqx.is_array)
    reason = "riemannian_minimize has no derivative in the arrays of its manifold."
    manifold = eqx.combine(refuse_derivative(arrays, reason), static)
    x0, (rtol, atol) = stop_gradient((x0, tolerances))
    given, as_tree = ravel_pytree(x0)
    moving = Problem(f, args, manifold, as_tree)
    x = flat(manifold.retract(x0, jax.tree.map(jnp.zeros_like, x0)))
    x = vary_like(x, moving(x), tolerances)
    problem = _without_derivatives(moving, x)
    point = problem.start(x)
    unknown = [jnp.isnan(leaf).any() for leaf in jax.tree.leaves(arrays)]
    status = first_status(
        (
            jnp.stack([~all_finite(given, rtol, atol), *unknown]).any(),
            Status.NON_FINITE,
        ),
        ((rtol < 0) | (atol < 0), Status.INVALID_INPUT),
        (~problem.holds(x), Status.INFEASIBLE),
    )

    def report(state: Any) -> Report:
        point, size = state.point, safe_norm(state.point.x)
        tolerance = atol + rtol * size
        residual = _trust_region.distance(problem, point, tolerance)
        if method == "cubic_newton":

            def unless_saddle() -> Array:
                level = jnp.finfo(x.dtype).eps ** 0.5 * _curvature(problem, point)
                solve = flat_solver(problem, point, shifted_solver_fn)
                definite = (level == 0) | solve(10 * level, point.gradient)[1]
                return jnp.where(definite, residual, size + 2 * tolerance)

            residual = lax.cond(residual <= tolerance, unless_saddle, lambda: residual)
        own = first_status((status != RUNNING, status), (state.stalled, Status.STALLED))
        return Report((point.x, point.face), point.value, residual, tolerance, own)

    step, state = begin(problem, point, method, shifted_solver_fn)
    found, _ = iterate(step, report, state, name=method, best_by="last", **options)
    x, value = _with_derivatives(moving, found, status == RUNNING, linear_solver)
    return Solution(
        as_tree(x), value, found.status, found.steps, found.residual, found.history
    )


def _with_derivatives(
    problem: Problem, found: Solution, valid: Array, linear_solver: Any
) -> tuple[Array, Array]:
    """In a chart around it, the solution is an unconstrained minimum at 0."""
    (x, face), tags = found.x, ()
    valid &= found.status != Status.NON_FINITE
    if linear_solver is not None:
        import lineax as lx

        tags = lx.positive_semidefinite_tag

    def chart(u: Array) -> Array:
        v = problem.as_tree(problem.on_face(x, face, u))
        return flat(problem.manifold._chart(problem.as_tree(x), face, v))

    def objective(u: Array) -> Array:
        return problem(chart(u))

    # Under `vmap` the root must be batched as its derivative is.
    zero, probe = 0 * jnp.nan_to_num(x), arbitrary(x)

    def stationarity(u: Array) -> Array:
        # A weight of the Hessian's size holds the directions that leave the manifold.
        curved = jax.jvp(jax.grad(objective), (zero,), (vary_like(probe, zero),))[1]
        weight = stop_gradient(safe_norm(curved) / safe_norm(probe))
        normal = u - problem.on_face(x, face, u)
        # Along a symmetry, the Hessian is what is left of the gradient, squared. A
        # shift below the Hessian's own error keeps its inverse from amplifying that.
        left = ratio(safe_norm(jax.grad(objective)(zero)), safe_norm(x))
        shift = stop_gradient(10 * jnp.finfo(x.dtype).eps * weight + left / 10)
        held = jnp.where(weight > 0, weight, 1) * normal
        return jax.grad(objective)(u) + held + jnp.where(weight > 0, shift, 0) * u

    u = implicit_root(
        stationarity, zero, valid=valid, linear_solver=linear_solver, tags=tags
    )
    return x + (chart(u) - chart(zero)), envelope(objective, u, valid=valid)

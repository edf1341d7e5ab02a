"""The Riemannian solvers, for any manifold."""

import functools
from collections.abc import Callable
from typing import Any, Literal, NamedTuple, get_args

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
    only_if,
    refuse_derivative,
    stop_gradient,
)
from jaxopt_suite._kernels import vary_like
from jaxopt_suite._numerics import all_finite, safe_norm
from jaxopt_suite.manifolds import _cubic, _line_search, _trust_region
from jaxopt_suite.manifolds._arguments import ratio
from jaxopt_suite.manifolds._confirmation import (
    Confirmation,
    across,
    confirm,
    diagonal,
    ignores_rotations,
    tolerance_at,
)
from jaxopt_suite.manifolds._problem import Point, Problem, arbitrary, flat
from jaxopt_suite.manifolds._stiefel import Stiefel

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
    point. `SOLVED` means that it is at most `atol + rtol * norm(x)`, and that each of
    its entries is as small beside that entry's own size. Where only the second fails,
    preconditioned Newton steps finish the run. "cubic_newton" also tests for negative
    curvature and follows it, so it alone escapes an exact saddle.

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
    start = x0
    if init is not None:
        checks.instance("init", init, Solution, "an earlier Solution")
        start = checks.parameters("init.x", init.x, dtype)[0]
        checks.same_shapes("init.x", start, "x0", x0)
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
        (start, x0),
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


class _State(NamedTuple):
    method: Any  # has `point` and `stalled`
    residual: Array
    tolerance: Array
    second: Confirmation
    polishing: Array  # whether the confirmation's steps have taken over


@eqx.filter_jit
def _minimize(
    f: Callable[..., Any],
    manifold: Manifold,
    starts: tuple[Any, Any],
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
    (x0, origin), (rtol, atol) = stop_gradient((starts, tolerances))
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

    symmetric = ignores_rotations(problem, x)
    # The sizes follow the user's own start, also in a run that goes on from `init`.
    origin = jnp.nan_to_num(flat(origin))
    method_step, first = begin(problem, point, method, shifted_solver_fn)

    def judged(state: Any, polishing: Array) -> _State:
        point = state.point
        limits = tolerance_at(problem, point.x, origin, rtol, atol)
        tolerance = limits.norm
        residual = _trust_region.distance(problem, point, tolerance)
        if method == "cubic_newton":

            def unless_saddle() -> Array:
                level = jnp.finfo(x.dtype).eps ** 0.5 * _curvature(problem, point)
                solve = flat_solver(problem, point, shifted_solver_fn)
                definite = (level == 0) | solve(10 * level, point.gradient)[1]
                return jnp.where(definite, residual, safe_norm(point.x) + 2 * tolerance)

            residual = lax.cond(residual <= tolerance, unless_saddle, lambda: residual)
        passed = residual <= tolerance
        due = polishing | state.stalled | passed
        blank = Confirmation(0 * point.x, 0 * residual, jnp.array(False))
        second = only_if(
            due, lambda: confirm(problem, point, limits, symmetric, passed), blank
        )
        stalled = (polishing & state.stalled) | (due & ~second.step.any())
        stalled |= second.blurred & (second.excess <= 1)
        excess = jnp.where(second.blurred, 2, second.excess)
        residual = jnp.where(
            excess > 1, jnp.maximum(residual, excess * tolerance), residual
        )
        return _State(state._replace(stalled=stalled), residual, tolerance, second, due)

    def step(state: _State) -> _State:
        old, polishing = state.method, state.polishing

        def polish() -> Any:
            point, gained = _line_search.along(problem, old.point, state.second.step)
            return old._replace(point=point, stalled=~gained)

        new = lax.cond(polishing, lambda: old, lambda: vary_like(method_step(old), old))
        return judged(only_if(polishing, polish, new), polishing)

    def report(state: _State) -> Report:
        point, stalled = state.method.point, state.method.stalled
        own = first_status((status != RUNNING, status), (stalled, Status.STALLED))
        kept = point.x, point.face
        return Report(kept, point.value, state.residual, state.tolerance, own)

    state = judged(first, jnp.array(False))
    state = vary_like(state, state)
    found, _ = iterate(step, report, state, name=method, best_by="last", **options)
    sizes = tolerance_at(problem, found.x[0], origin, rtol, atol).sizes
    x, value = _with_derivatives(
        moving, found, status == RUNNING, symmetric, sizes, linear_solver
    )
    return Solution(
        as_tree(x), value, found.status, found.steps, found.residual, found.history
    )


def _with_derivatives(
    problem: Problem,
    found: Solution,
    valid: Array,
    symmetric: Array,
    sizes: Array,
    linear_solver: Any,
) -> tuple[Array, Array]:
    """In a chart around it, the solution is an unconstrained minimum at 0."""
    x, face = found.x
    valid &= found.status != Status.NON_FINITE

    def free(u: Array) -> Array:
        return across(problem, x, face, symmetric, u)

    def chart(u: Array) -> Array:
        v = problem.as_tree(free(u))
        return flat(problem.manifold._chart(problem.as_tree(x), face, v))

    def objective(u: Array) -> Array:
        return problem(chart(u))

    # Under `vmap` the root must be batched as its derivative is.
    zero, eps = 0 * jnp.nan_to_num(x), jnp.finfo(x.dtype).eps
    sizes = jnp.where(sizes > 0, sizes, 1)
    # On this manifold, a solved point has no flat direction that `free` leaves.
    isolated = isinstance(problem.manifold, Stiefel) & (found.status == Status.SOLVED)

    def stationarity(u: Array) -> Array:
        left, curved_fn = jax.linearize(jax.grad(objective), zero)
        left, weights = stop_gradient((left, diagonal(curved_fn, free, sizes)))
        # Weights like the Hessian's diagonal hold the directions that leave the face.
        usual = ratio(safe_norm(weights * sizes), safe_norm(sizes))
        usual = jnp.where(usual > 0, usual, 1)
        weights = jnp.where(weights > 0, weights, usual)
        held = weights * (u - free(u))
        # Along a symmetry, the Hessian is what is left of the gradient, squared. A
        # shift below the Hessian's own error keeps its inverse from amplifying that.
        error = 10 * eps + jnp.sqrt(((left / (weights * sizes)) ** 2).mean()) / 10
        shift = jnp.where(isolated, eps, error) * weights
        return jax.grad(objective)(u) + held - free(held) + shift * u

    u = implicit_root(
        stationarity, zero, valid=valid, linear_solver=linear_solver, definite=True
    )
    return x + (chart(u) - chart(zero)), envelope(objective, u, valid=valid)

"""`riemannian_minimize`: the steps of `_method`, a stopping test and derivatives."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxopt_suite._core import (
    RUNNING,
    Manifold,
    Method,
    Optimality,
    Report,
    Solution,
    Status,
    checks,
    cond,
    first_status,
    grad,
    linearize,
    only_if,
    refuse_derivative,
    settings,
    solve,
    stop_gradient,
)
from jaxopt_suite._numerics import all_finite, ratio, safe_norm
from jaxopt_suite.manifolds._riemannian._method import (
    STEPS,
    MethodName,
    armijo,
    first_state,
)
from jaxopt_suite.manifolds._riemannian._problem import ManifoldObjective, Point, flat
from jaxopt_suite.manifolds._riemannian._stopping import (
    EntrywiseTest,
    StoppingTest,
    hessian_row_sizes,
    ignores_rotations,
)
from jaxopt_suite.manifolds._stiefel import Stiefel

# The most unknowns for which "cubic_newton" diagonalizes the Hessian.
_DENSE_LIMIT = 4096


class _Run(NamedTuple):
    f: ManifoldObjective
    x: Array  # the start, retracted
    test: StoppingTest
    status: Array  # of the input


class _State(NamedTuple):
    descent: Any  # the state of one of the four steps
    residual: Array
    tolerance: Array
    newton_step: Array  # of the entrywise test
    polishing: Array  # whether those steps have taken over
    symmetric: Array  # as the test has it, for the derivatives


class RiemannianDescent(Method):
    """Takes one kind of step, and preconditioned Newton steps once the norm passes."""

    name, best_by = "riemannian_minimize", "last"

    method: str = settings.choice(*STEPS)
    rtol: settings.Real = settings.rtol()
    atol: settings.Real = settings.atol()
    linear_solver: Any = settings.linear_solver()

    def prepare(self, problem: ManifoldObjective, x: Array) -> _Run:
        start = flat(
            problem.manifold.retract(*map(problem.as_tree, (x, jnp.zeros_like(x))))
        )
        unknown = ~all_finite(x)
        for array in filter(eqx.is_array, jax.tree.leaves(problem.manifold)):
            unknown |= jnp.isnan(array).any()
        status = first_status(
            (unknown, Status.NON_FINITE),
            (~problem.is_feasible(start), Status.INFEASIBLE),
        )
        symmetric = ignores_rotations(problem, start)
        test = StoppingTest.of(problem, self.rtol, self.atol, symmetric)
        return _Run(problem, start, test, status)

    def init(self, problem: _Run, x: Array, warm: Solution | None) -> _State:
        descent = first_state(self.method, problem.f, problem.x)
        return self._tested(problem, descent, jnp.array(False))

    def step(self, problem: _Run, state: _State) -> _State:
        f, old, polishing = problem.f, state.descent, state.polishing

        def polish() -> Any:
            point, _, accepted = armijo(f, old.point, state.newton_step, 1)
            return old._replace(point=point, stalled=~accepted)

        new = cond(polishing, lambda: old, lambda: STEPS[self.method](f, old))
        return self._tested(problem, only_if(polishing, polish, new), polishing)

    def _tested(self, run: _Run, descent: Any, polishing: Array) -> _State:
        """Applies the stopping test to a new iterate."""
        f, test, point = run.f, run.test, descent.point
        limits = test.tolerance(f, point.x)
        tolerance = limits.norm
        residual = test.distance(f, point, tolerance)
        if self.method == "cubic_newton":
            saddle = cond(
                residual <= tolerance,
                lambda: _is_saddle(f, point),
                lambda: jnp.array(False),
            )
            residual = jnp.where(saddle, safe_norm(point.x) + 2 * tolerance, residual)
        passed = residual <= tolerance
        due = polishing | descent.stalled | passed
        blank = EntrywiseTest(0 * point.x, 0 * residual, jnp.array(False))
        entries = only_if(due, lambda: test.entrywise(f, point, limits, passed), blank)
        stalled = (polishing & descent.stalled) | (due & ~entries.step.any())
        stalled |= entries.noisy & (entries.excess <= 1)
        excess = jnp.where(entries.noisy, 2, entries.excess)
        residual = jnp.where(
            excess > 1, jnp.maximum(residual, excess * tolerance), residual
        )
        descent = descent._replace(stalled=stalled)
        return _State(descent, residual, tolerance, entries.step, due, test.symmetric)

    def report(self, problem: _Run, state: _State) -> Report:
        point, passed = state.descent.point, state.residual <= state.tolerance
        status = first_status(
            (problem.status != RUNNING, problem.status),
            (state.descent.stalled, Status.STALLED),
        )
        return Report(
            (point.x, point.face), point.value, state.residual, passed, status
        )

    def optimality(
        self, problem: ManifoldObjective, found: Solution, state: _State
    ) -> Optimality:
        """In a chart around it, the solution is an unconstrained minimum at 0."""
        arrays, static = eqx.partition(problem.manifold, eqx.is_array)
        reason = "riemannian_minimize has no derivative in the arrays of its manifold."
        manifold = eqx.combine(refuse_derivative(arrays, reason), static)
        x, face = found.x
        test = stop_gradient(
            StoppingTest.of(problem, self.rtol, self.atol, state.symmetric)
        )
        free = functools.partial(test.free, problem, x, face)

        def chart(u: Array) -> Array:
            return flat(
                manifold._chart(problem.as_tree(x), face, problem.as_tree(free(u)))
            )

        def objective(u: Array) -> Array:
            return problem(chart(u))

        # Under `vmap` the root must be batched as its derivative is.
        zero, eps = 0 * jnp.nan_to_num(x), jnp.finfo(x.dtype).eps
        sizes = test.tolerance(problem, x).sizes
        sizes = jnp.where(sizes > 0, sizes, 1)
        # On this manifold, a solved point has no flat direction that `free` leaves.
        isolated = isinstance(manifold, Stiefel) & (found.status == Status.SOLVED)

        def stationarity(u: Array) -> Array:
            gradient, hessian_fn = linearize(grad(objective), zero)
            weights = hessian_row_sizes(hessian_fn, free, test.probes, sizes)
            gradient, weights = stop_gradient((gradient, weights))
            # A penalty like the Hessian's diagonal fixes the directions off the face.
            usual = ratio(safe_norm(weights * sizes), safe_norm(sizes))
            weights = jnp.where(weights > 0, weights, jnp.where(usual > 0, usual, 1))
            penalty = weights * (u - free(u))
            # Along a symmetry, the Hessian is what is left of the gradient, squared. A
            # shift below the Hessian's own error keeps that from being amplified.
            error = (
                10 * eps + jnp.sqrt(((gradient / (weights * sizes)) ** 2).mean()) / 10
            )
            shift = jnp.where(isolated, eps, error) * weights
            return grad(objective)(u) + penalty - free(penalty) + shift * u

        return Optimality(
            zero,
            objective,
            stationarity,
            lambda u: {"x": x + (chart(u) - chart(zero))},
            self.linear_solver,
            definite=True,
            valid=found.status != Status.INFEASIBLE,
        )


def _is_saddle(problem: ManifoldObjective, point: Point) -> Array:
    """Whether the Hessian has an eigenvalue below -10 sqrt(eps) times its size."""
    level = jnp.finfo(point.x.dtype).eps ** 0.5 * problem.curvature(point)
    _, definite = problem.shifted_solver(point)(10 * level, point.gradient)
    return (level != 0) & ~definite


def riemannian_minimize(
    f: Callable[..., Any],
    manifold: Manifold,
    x0: Any,
    *,
    args: tuple[Any, ...] = (),
    method: MethodName = "trust_region",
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
        x0: The start, such as `manifold.random_point(key)`. It is retracted first. Of
            an Equinox model, f gets the whole and the manifold the float arrays.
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
    checks.instance("manifold", manifold, Manifold, "a manifolds.Manifold")
    descent = RiemannianDescent(method, rtol, atol, linear_solver)
    if isinstance(x0, list) and all(map(np.isscalar, jax.tree.leaves(x0))):
        x0 = checks.real_array("x0", x0)
    manifold._check_point("x0", x0)
    checks.optional_function("shifted_solver_fn", shifted_solver_fn)
    problem = ManifoldObjective(f, manifold, x0, args, shifted_solver_fn)
    if shifted_solver_fn is not None and method != "cubic_newton":
        raise ValueError(
            f'shifted_solver_fn is for method="cubic_newton", got {method!r}.'
        )
    dense = method == "cubic_newton" and shifted_solver_fn is None
    if dense and problem.size > _DENSE_LIMIT:
        raise ValueError(
            f'x0 must hold at most {_DENSE_LIMIT} numbers for "cubic_newton", got '
            f'{problem.size}. Pass shifted_solver_fn, or use method="trust_region".'
        )
    return solve(descent, problem, init, max_steps, history, progress)

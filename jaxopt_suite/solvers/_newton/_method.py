"""Newton's method, regularized by the gradient's norm, with any curvature.

Semenov, Jaggi and Doikov, "Gradient-Normalized Smoothness for Optimization with
Approximate Hessians", arXiv 2506.13710.

With g the gradient, H any approximation of the Hessian, B the metric, and |g| in the
dual norm of B, a step is

    lambda = |g| / gamma,    x+ = x - (H + lambda B)^-1 g.

gamma is halved until f(x) - f(x+) >= |g+|^2 / (8 lambda), and doubled for the next
step. That is `RegularizedNewton.regularized_step`. The rest is ours: the optimality
test, the reuse of a costly H in `_secant`, and the damped steps of `_refinement`, which
take over close to the end and wherever a fixed metric does not suit the unknowns'
units.
"""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike
from jaxtyping import Array, Float, Int, PyTree

from jaxopt_suite._core import (
    RUNNING,
    Method,
    Objective,
    Optimality,
    Report,
    Solution,
    Status,
    checks,
    first_status,
    linear_solve,
    only_if,
    settings,
    solve,
    stop_gradient,
    while_loop,
)
from jaxopt_suite._numerics import backtrack, conjugate_gradients, matmul, shifted_solve
from jaxopt_suite.solvers._newton._curvature import (
    Linear,
    Metric,
    check_curvature,
    check_metric,
    curvature_at,
    hessian,
    is_low_rank,
)
from jaxopt_suite.solvers._newton._refinement import (
    CG_RTOL,
    Dense,
    MatrixFree,
    Point,
    Refinement,
    Test,
    falls,
    is_isolated,
    reduction,
)
from jaxopt_suite.solvers._newton._secant import Kept, is_costly
from jaxopt_suite.solvers._second_order import (
    ALWAYS_FORMED,
    checked_cg,
    magnification,
    precision,
    stationary_in_basis,
    vanishing,
)

if TYPE_CHECKING:
    import lineax as lx

# Beyond this many unknowns, conjugate gradients are cheaper than a factorization.
_MOST_FACTORED = 1024
# The most halvings of gamma in one step.
_MOST_TRIALS = 60
# With secant updates, gamma moves by this factor, and this share of the decrease that
# the slope predicts is enough.
_SECANT_GROWTH, _ARMIJO = 8, 0.1
# gamma stays above this many roundings of x, and below this many times the last step.
_LEAST_GAMMA, _MOST_GAMMA = 1024, 2**20
# The identity is a poor metric if the curvature's diagonal spreads more widely than
# this, or if exact Newton steps have not ended after this many.
_WIDEST_DIAGONAL, _MOST_REGULARIZED_STEPS = 1e6, 64
# The refinement has stalled after this many steps that show no progress.
_MOST_IDLE = 30


class NewtonSolution(Solution):
    """A `Solution` whose `residual` is the gradient's norm, in the metric's dual.

    Attributes:
        gamma: The step length that the search would try next.
        solves: The number of linear solves, which is that of the points tried.
    """

    gamma: Float[Array, "*batch"]
    solves: Int[Array, "*batch"]


class _Problem(NamedTuple):
    objective: Objective
    factor: Array  # its `magnification`, which all values and gradients below include
    metric: Metric

    def f(self, x: Array) -> Array:
        return self.factor * self.objective(x)

    def at(self, x: Array) -> Point:
        value, gradient = jax.value_and_grad(self.f)(x)
        return Point(x, value, gradient, self.metric.dual_norm(gradient))


class _State(NamedTuple):
    point: Point
    gamma: Array
    steps: Array
    solves: Array
    inverse_root: Array  # estimates the Newton decrement's root over |g|
    tested: Array  # whether that estimate comes from a test
    refining: Array  # whether the refinement has taken over for good
    damping: Array  # the refinement's
    decrement: Array  # at its last step
    idle: Array  # its steps without progress
    largest_x: Array  # the largest magnitude that each unknown has had
    basis: Array  # for derivatives
    factor: Array  # the problem's
    kept: Kept | None  # for secant updates
    status: Array


class _System(NamedTuple):
    """H at one point."""

    solve: Callable[[Array], Array]  # maps lambda to -(H + lambda B)^-1 g
    quadratic_terms: Array  # abs(x) @ abs(H) @ abs(x), which scales the rounding of f
    badly_scaled: Array
    matrix: Any = None


class _Visit(NamedTuple):
    state: _State
    stationary: Array
    again: Array
    first: Array


class RegularizedNewton(Method):
    """The method. Its settings are the arguments of `regularized_newton`."""

    name, solution, best_by, looped = "Newton", NewtonSolution, "value", True

    metric: Array | None
    curvature: Any = settings.checked(check_curvature)
    gamma: settings.Real = settings.positive()
    adaptive: bool = settings.flag()
    method: str = settings.choice("auto", "cholesky", "cg")
    step_rule: str = settings.choice("auto", "plain", "secant")
    cg_steps: int = settings.count(1)
    rtol: settings.Real = settings.rtol(0.0)
    atol: settings.Real = settings.atol()
    target: settings.Real = settings.real(-jnp.inf, if_none=-jnp.inf)
    linear_solver: Any = settings.linear_solver()

    def regularized_step(self, problem: _Problem, state: _State, due: Array) -> _State:
        """Takes the paper's step. With a `kept` matrix, its search is bolder."""
        point, eps, kept = state.point, precision(state.gamma), state.kept
        system = self._system(problem, state, due)
        growth = 2 if kept is None else _SECANT_GROWTH
        fresh = jnp.array(True) if kept is None else kept.uses == 0
        noise = 8 * eps * (abs(point.value) + system.quadratic_terms)

        def attempt(gamma: Array) -> tuple[tuple[Point, Array], Array]:
            lambda_ = point.norm / gamma
            step = system.solve(lambda_)
            trial = problem.at(point.x + step)
            moved = (trial.x != point.x).any()
            accepted = moved & jnp.isfinite(trial.value) & jnp.isfinite(trial.norm)
            if self.adaptive:
                actual, below_noise = reduction(point, trial, step, noise)
                least = trial.norm * (trial.norm / lambda_) / 8
                if kept is not None:
                    armijo = _ARMIJO * abs(matmul(point.gradient, step))
                    least = jnp.minimum(least, armijo)
                accepted &= actual >= least
                accepted &= ~below_noise | (actual > 0)
            # An indefinite matrix gives no step at all, and needs a larger lambda.
            too_short = ~moved & step.any()
            return (trial, accepted), accepted | too_short | (not self.adaptive)

        gamma, failed = state.gamma, (point, jnp.array(False))
        if self.adaptive:
            gamma = jnp.maximum(
                gamma, _LEAST_GAMMA * eps * problem.metric.norm(point.x)
            )
        # An old matrix that fails is formed again, and not searched with.
        trials = jnp.where(fresh, _MOST_TRIALS, 1)
        search = backtrack(
            attempt, gamma, 1 / growth, trials, otherwise=failed, due=due
        )
        (trial, accepted), gamma = search.trial, search.size
        step = trial.x - point.x
        if self.adaptive:
            gamma = jnp.minimum(growth * gamma, _MOST_GAMMA * problem.metric.norm(step))
        if kept is not None:
            change = trial.gradient - point.gradient
            kept = kept.after(system.matrix, point.gradient, step, change, accepted)
        root = jnp.sqrt(abs(matmul(point.gradient / point.norm, step)) / point.norm)
        return state._replace(
            point=optax.tree.where(accepted, trial, point),
            gamma=jnp.where(accepted, gamma, state.gamma),
            solves=state.solves + search.count,
            inverse_root=jnp.where(state.tested | ~accepted, state.inverse_root, root),
            refining=~accepted & fresh | self._metric_is_poor(state, system, trial),
            kept=kept,
        )

    def prepare(self, problem: Objective, x: Array) -> _Problem:
        if self._factors(x):
            checks.dense_size('method="cholesky"', len(x), len(x), 'Use method="cg".')
        return _Problem(problem, magnification(problem(x)), Metric.of(self.metric))

    def init(self, problem: _Problem, x: Array, warm: Solution | None) -> _State:
        gamma, zero, no = self.gamma, jnp.int32(0), jnp.array(False)
        if isinstance(warm, NewtonSolution) and self.adaptive:
            gamma = jnp.where(warm.gamma > 0, warm.gamma, gamma)
        ones = jnp.ones_like(x)
        return _State(
            point=problem.at(x),
            gamma=gamma,
            steps=zero,
            solves=zero,
            # Only a warm start is likely enough to be a minimum to be tested at once.
            inverse_root=jnp.full_like(gamma, jnp.inf if warm is None else 0),
            tested=no,
            refining=no,
            damping=jnp.zeros_like(gamma),
            decrement=jnp.full_like(gamma, jnp.inf),
            idle=zero,
            largest_x=abs(x),
            basis=jnp.diag(ones) if self._tests_densely(x) else ones,
            factor=problem.factor,
            kept=Kept.none(x) if self._keeps_curvature(problem, x) else None,
            status=jnp.int32(RUNNING),
        )

    def step(self, problem: _Problem, state: _State) -> _State:
        """Runs the costly test if an estimate says that it might pass, and steps."""
        point, eps = state.point, precision(state.gamma)
        root = state.inverse_root * point.norm
        near = state.inverse_root * root <= 64 * eps * problem.metric.norm(point.x)
        near |= (root**2 <= self._small_decrement(point)) | (point.norm == 0)
        # Under vmap a finished element goes on, and must not ask for costly work.
        active = jnp.isfinite(point.value) & jnp.isfinite(point.norm)
        active &= ~self._reached_target(state)
        due = active & (state.status == RUNNING) & (near | state.refining)
        tested = only_if(due, lambda: self._refine(problem, state, due), state)
        active &= (tested.status == RUNNING) & ~tested.refining
        state = only_if(
            active, lambda: self.regularized_step(problem, tested, active), tested
        )
        largest_x = jnp.maximum(state.largest_x, abs(state.point.x))
        return state._replace(steps=state.steps + 1, largest_x=largest_x)

    def report(self, problem: _Problem, state: _State) -> Report:
        point, limits = state.point, jnp.finfo(state.gamma.dtype)
        solved = (state.status == Status.SOLVED) | self._reached_target(state)
        overflows = point.value < -limits.eps * limits.max
        status = first_status(
            *problem.metric.faults(),
            (solved, RUNNING),
            ((state.status == Status.STALLED) & overflows, Status.UNBOUNDED),
            (True, state.status),
        )
        value, norm = point.value / state.factor, point.norm / state.factor
        return Report(point.x, value, norm, solved, status)

    def fields(self, problem: Any, found: Solution, state: _State) -> dict[str, Any]:
        return {"gamma": state.gamma, "solves": state.solves}

    def optimality(
        self, problem: Objective, found: Solution, state: _State
    ) -> Optimality:
        """Where the last test's Hessian is partly rounding, x has no derivative."""
        solver, basis = self.linear_solver, jnp.sqrt(state.factor) * state.basis
        if solver is None and not self._factors(found.x):
            solver = checked_cg
        if not self._tests_densely(found.x):
            return stationary_in_basis(problem, found, basis, solver, problem)

        def f(x: Array) -> Array:
            return state.factor * problem(x)

        untested = (state.status == RUNNING) | self._reached_target(state)
        isolated = untested | is_isolated(f, state.point.x, state.basis)
        # In a narrow curved valley the Hessian changes within one rounding of x. So it
        # is taken, to first order, at the end of the Newton step that is left.
        slopes = matmul(jax.grad(f)(found.x), state.basis)
        step = jnp.where(found.success & ~untested, -matmul(state.basis, slopes), 0)
        step = stop_gradient(step)

        def model_fn(x: Array) -> Array:
            value, gradient = jax.value_and_grad(f)(x)
            value += matmul(gradient, step)
            return jnp.where(isolated, 1, jnp.nan) * value / state.factor

        return stationary_in_basis(problem, found, basis, solver, model_fn)

    def _factors(self, x: Array) -> bool:
        return self.method == "cholesky" or (
            self.method == "auto" and len(x) <= _MOST_FACTORED
        )

    def _forms_curvature(self, x: Array) -> bool:
        low_rank = self.method == "auto" and is_low_rank(self.curvature)
        return self._factors(x) and not low_rank

    def _keeps_curvature(self, problem: _Problem, x: Array) -> bool:
        possible = self.adaptive and self._forms_curvature(x)
        if self.step_rule == "secant" and not possible:
            raise ValueError(
                'step_rule="secant" needs adaptive=True and a formed curvature, as '
                f'with method="cholesky", got {self.adaptive} and {self.method!r}.'
            )
        if self.step_rule == "auto":
            return possible and is_costly(problem.objective)
        return self.step_rule == "secant"

    def _tests_densely(self, x: Array) -> bool:
        return self._factors(x) or len(x) <= ALWAYS_FORMED

    def _reached_target(self, state: _State) -> Array:
        norm, value = state.point.norm / state.factor, state.point.value / state.factor
        return (norm < self.atol) | (value <= self.target)

    def _small_decrement(self, point: Point) -> Array:
        """Returns the Newton decrement below which a point is close to the end."""
        return 4 * jnp.maximum(self.rtol**2, precision(point.x)) * abs(point.value)

    def _system(self, problem: _Problem, state: _State, due: Array) -> _System:
        metric, x, g = problem.metric, state.point.x, state.point.gradient

        def curvature() -> Linear:
            return curvature_at(self.curvature, problem.objective, x, problem.factor)

        if state.kept is not None:
            matrix = state.kept.current(lambda: curvature().matrix(), due)
        else:
            matrix = curvature().matrix() if self._forms_curvature(x) else None
        matvec_fn = curvature().matvec if matrix is None else partial(matmul, matrix)

        def solve_fn(lambda_: Array) -> Array:
            if matrix is not None and self.linear_solver is None:
                return shifted_solve(matrix + lambda_ * metric.dense(x), 0, -g)

            def whitened(v: Array) -> Array:
                return metric.whiten(matvec_fn(metric.restore(v))) + lambda_ * v

            b, solver = metric.whiten(-g), self.linear_solver
            if solver is None:
                v = conjugate_gradients(
                    whitened, b, rtol=CG_RTOL, max_steps=self.cg_steps
                ).x
            else:
                v = linear_solve(whitened, b, linear_solver=solver, definite=True)
            return metric.restore(v)

        if matrix is None:
            return _System(
                solve_fn, matmul(abs(x), abs(matvec_fn(x))), jnp.array(False)
            )
        diagonal = abs(jnp.diag(matrix))
        tiny = (diagonal > 0) & (_WIDEST_DIAGONAL * diagonal < diagonal.max())
        terms = matmul(abs(x), matmul(abs(matrix), abs(x)))
        return _System(solve_fn, terms, tiny.any(), matrix)

    def _metric_is_poor(self, state: _State, system: _System, trial: Point) -> Array:
        slow = self.curvature == "exact" and state.steps >= _MOST_REGULARIZED_STEPS
        poor = (system.badly_scaled | slow) & (self.metric is None)
        poor |= vanishing(state.point.x, trial.x, state.largest_x).any()
        return poor & self.adaptive

    def _refine(self, problem: _Problem, state: _State, due: Array) -> _State:
        """Tests the point. If it is close or `refining`, steps and tests again."""
        point, matvec_fn = state.point, hessian(problem.f, state.point.x).matvec
        if self._tests_densely(point.x):
            model = Dense.of(matvec_fn, point.gradient, due)
        else:
            model = MatrixFree.of(matvec_fn, point.gradient, 10 * self.cg_steps)
        refinement = Refinement(problem.f, problem.at, matvec_fn, model)

        # A loop of at most two passes, so that the test is compiled once.
        def visit(last: _Visit) -> _Visit:
            state, no = last.state, jnp.array(False)
            measured = due & (state.refining | ~last.first)
            test = refinement.test(state.point, self.rtol, measured)
            state, again = only_if(
                last.first,
                lambda: self._damped_step(refinement, state, test, due),
                (state, no),
            )
            return _Visit(state, test.stationary, again, first=no)

        first = _Visit(state, jnp.array(False), due, first=jnp.array(True))
        last = while_loop(lambda last: last.again, visit, first)
        state, stationary = last.state, last.stationary
        status = first_status(
            (refinement.is_minimum(state.point, stationary), Status.SOLVED),
            (stationary & model.saddle, Status.NON_CONVEX),
            (stationary, Status.STALLED),
            (True, state.status),
        )
        return state._replace(basis=model.basis(), status=status)

    def _damped_step(
        self, refinement: Refinement, state: _State, test: Test, due: Array
    ) -> tuple[_State, Array]:
        """Returns the next state, and whether this Hessian still serves there."""
        point = state.point
        rounding = precision(point.x) ** 1.5 * refinement.quadratic_terms(point.x)
        close = test.decrement <= self._small_decrement(point) + rounding
        moves = due & ~test.stationary & (close | state.refining)
        found = refinement.search(
            point, test.slopes, state.damping, state.largest_x, moves
        )
        slow = found.below_noise & (2 * test.decrement > state.decrement)
        # A large independent term hides the reductions of real steps along a valley.
        idle = state.idle + (slow & ~test.steep & ~falls(point, found.point))
        stalled = state.refining & ~found.accepted | (idle >= _MOST_IDLE)
        root = jnp.sqrt(test.decrement) / point.norm
        state = state._replace(
            point=optax.tree.where(found.accepted, found.point, point),
            solves=state.solves + found.trials,
            inverse_root=jnp.where(jnp.isfinite(root), root, state.inverse_root),
            tested=jnp.isfinite(root),
            refining=moves,
            damping=found.damping,
            decrement=test.decrement,
            idle=idle,
            status=first_status((stalled, Status.STALLED)),
        )
        return state, found.accepted & close & self._tests_densely(point.x)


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
    step_rule: Literal["auto", "plain", "secant"] = "auto",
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
        step_rule: "plain" is the paper's rule above, with a new H in each step.
            "secant" keeps a formed H, with BFGS updates, until progress slows, and
            searches more boldly: it takes more steps, and far fewer Hessians. "auto"
            takes it from 32 unknowns, if f reads 16 numbers for each entry of H.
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
    problem = Objective(f, x0, args)
    metric = check_metric(metric, problem)
    newton = RegularizedNewton(
        metric,
        curvature,
        gamma,
        adaptive,
        method,
        step_rule,
        cg_steps,
        rtol,
        atol,
        target,
        linear_solver,
    )
    return solve(newton, problem, init, max_steps, history, progress)

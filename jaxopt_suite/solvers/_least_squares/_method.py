"""Nonlinear least squares by Levenberg-Marquardt with adaptive damping.

Jiang, Voronin, Cyr and Southworth, "On the Convergence Behavior of Preconditioned
Gradient Descent Toward the Rich Learning Regime", ICLR 2026. Their step, with a fixed
damping, is `optimizers.levenberg_marquardt`. This solver scales it as More (1978) does
and adapts the damping mu as Nielsen (1999) does:

    x+ = x - (J.T @ J + mu D^2)^-1 J.T @ r,    rho = actual / predicted reduction,
    mu <- mu * max(1/10, 1 - (2 rho - 1)^3) if rho > 0, else 2 mu, 4 mu, and so on.

That is `LevenbergMarquardt.step`. The linear solves and the corrections of a trial
point follow it. There A is the Jacobian with columns of norm 1, so that the unknowns'
units change nothing. `_optimality` has the test.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike
from jaxtyping import Array, PyTree

from jaxopt_suite._core import (
    Method,
    Objective,
    Optimality,
    Report,
    Solution,
    Status,
    checks,
    cond,
    do_while,
    first_status,
    flatten,
    lapack,
    only_if,
    rarely,
    settings,
    solve,
    stop_gradient,
)
from jaxopt_suite._numerics import (
    GaussNewton,
    actual_reduction,
    check_factored,
    cholesky,
    cholesky_solve,
    cholesky_with_inverse,
    conjugate_gradients,
    matmul,
    method_for,
    probes,
    ratio,
    safe_norm,
    shifted_solve,
    unit_images,
)
from jaxopt_suite.solvers._least_squares._optimality import (
    MOST_WITHOUT_LAPACK,
    Fit,
    Point,
    Verdict,
)
from jaxopt_suite.solvers._second_order import (
    checked_cg,
    magnification,
    precision,
    stationary_in_basis,
    vanishing,
)

if TYPE_CHECKING:
    import lineax as lx

# The most that one step divides mu by. Nielsen's is 3, but easy fits end sooner so.
_MOST_SHRINKAGE = 10
# The iteration has stalled after this many failed tests with no gain beyond rounding.
_MOST_IDLE = 40
# For this many steps none may wipe out a column of J. Later one may, as at a hinge.
_GUARDED_STEPS = 16
# Easy fits end within these steps, and need no second-order corrections.
_PLAIN_STEPS = 8
# Normal equations serve while their least eigenvalue is this far above their rounding.
_LEAST_EIGENVALUE = 32
# A step with a lower rho than this, the usual bar of a trust region, is corrected.
_GOOD_RHO, _MOST_CORRECTIONS = 0.75, 12
# Newton's step is for when half the sum of squares falls by under a fifth (Fletcher
# and Xu, 1987), and for sizes at which a Hessian is cheap.
_SLOW_GAIN, _MOST_FOR_NEWTON = 0.1, 128


class _Residuals(Objective):
    """Half the sum of squares of what f returns."""

    def __init__(self, residual_fn: Callable[..., Any], x0: Any, args: Any) -> None:
        checks.function("residual_fn", residual_fn)
        super().__init__(residual_fn, x0, args)

    def residuals(self, x: Array) -> Array:
        return flatten("residual_fn's result", self.call(self.f, x), x.dtype)[0]

    def __call__(self, x: Array) -> Array:
        return (self.residuals(x) ** 2).sum() / 2


class _Direction(NamedTuple):
    """A damped step, with what only the primal method knows of its system."""

    d: Array
    factor: Any = None  # the matrix is factor @ factor.T
    matrix: Any = None
    moving: Array | bool = True
    accurate: Array | bool = False  # whether the matrix was good enough to factor


class _Trial(NamedTuple):
    """A point tried. Reductions are relative to `r @ r`, which may itself underflow."""

    x: Array
    deviation: Array  # of the residuals from their linear model
    predicted: Array
    actual: Array
    noise: Array  # the rounding of the actual reduction


class _State(NamedTuple):
    point: Point
    verdict: Verdict
    largest_norms: Array  # of each column so far, in proportion to norm(r)
    largest_x: Array  # the largest magnitude that each unknown has had
    sized: Array  # whether the start told an unknown's size, by not being 0
    mu: Array
    growth: Array  # mu's factor at the next failure
    steps: Array
    idle: Array  # failed tests since the last gain beyond rounding
    stalled: Array


class LevenbergMarquardt(Method):
    """The method. Its settings are the arguments of `least_squares_lm`."""

    name, best_by = "least squares", "value"

    uniform: bool  # whether all unknowns share one entry of D
    damping: settings.Real = settings.positive()
    method: str = settings.choice("auto", "primal", "dual", "cg")
    cg_steps: int = settings.count(1)
    rtol: settings.Real = settings.rtol()
    atol: settings.Real = settings.atol()
    linear_solver: Any = settings.linear_solver()

    def step(self, problem: Fit, state: _State) -> _State:
        point, size = state.point, safe_norm(state.point.residuals)
        # Under vmap a finished element goes on, and must not ask for costly work.
        active = ~(state.verdict.solved | state.stalled)
        active &= jnp.isfinite(size) & jnp.isfinite(point.gradient).all()
        trial = self._trial(problem, state, active)
        step, predicted = trial.x - point.x, trial.predicted
        promising = (trial.actual >= -trial.noise) & (predicted > 0)
        new = cond(promising, lambda: problem.at(trial.x), lambda: point)
        before, after = (
            matmul(p.gradient / size, step * p.column_norms / size)
            for p in (point, new)
        )
        by_slopes = -(before + after) / 2
        actual, below_noise = actual_reduction(trial.actual, by_slopes, trial.noise)
        accepted = promising & (actual > 0) & jnp.isfinite(by_slopes)
        accepted &= self._keeps_columns(state, new)
        rho = actual / predicted
        shrink = jnp.maximum(1 / _MOST_SHRINKAGE, 1 - (2 * rho - 1) ** 3)
        # A step that fails only by being lost in rounding needs less damping, not more.
        too_short = (
            (predicted <= 0) & (state.growth == 2) & (state.mu > precision(size) ** 4)
        )
        factor = jnp.where(accepted, shrink, jnp.where(too_short, 1e-2, state.growth))
        mu = jnp.maximum(state.mu * factor, jnp.finfo(size.dtype).tiny)

        point, verdict = cond(
            accepted,
            lambda: (new, problem.untested(new)),
            lambda: (point, state.verdict),
        )
        stalled = (step == 0).all() & (state.growth > 2) | ~jnp.isfinite(mu)
        may_pass = (accepted | (state.steps == 0)) & point.stationary.all()
        due = active & (stalled | may_pass | accepted & below_noise)
        idle = jnp.where(accepted & ~below_noise, 0, state.idle + due)
        # D falls with the residuals, as columns do that an amplitude multiplies.
        fall = 1 if self.uniform else safe_norm(point.residuals) / size
        return state._replace(
            point=point,
            verdict=only_if(
                due, lambda: problem.test(point, due, stalled | (idle > 2)), verdict
            ),
            largest_norms=jnp.fmax(state.largest_norms * fall, point.column_norms),
            largest_x=jnp.maximum(state.largest_x, abs(point.x)),
            mu=mu,
            growth=jnp.where(accepted | too_short, 2, 2 * state.growth),
            steps=state.steps + 1,
            idle=idle,
            stalled=stalled | (idle >= _MOST_IDLE),
        )

    def prepare(self, problem: _Residuals, x: Array) -> Fit:
        method = self._method(problem.residuals(x).size, x.size)
        return Fit(problem.residuals, method, self.cg_steps, self.rtol, self.atol)

    def init(self, problem: Fit, x: Array, warm: Any) -> _State:
        point = problem.at(x)
        return _State(
            point=point,
            verdict=problem.untested(point),
            largest_norms=point.column_norms,
            largest_x=abs(x),
            sized=x != 0,
            mu=self.damping,
            growth=jnp.full_like(self.damping, 2),
            steps=jnp.int32(0),
            idle=jnp.int32(0),
            stalled=jnp.array(False),
        )

    def report(self, problem: Fit, state: _State) -> Report:
        point, verdict = state.point, state.verdict
        status = first_status(
            (state.stalled & verdict.saddle, Status.NON_CONVEX),
            (state.stalled, Status.STALLED),
        )
        return Report(point.x, point.value, verdict.removable, verdict.solved, status)

    def refusal(self, problem: _Residuals) -> str | None:
        if problem.residuals(problem.x0).size >= problem.size:
            return None
        return (
            "least_squares_lm has no derivative with fewer residuals than unknowns, as "
            "the minimiser is not unique. Add residuals that regularise it."
        )

    def optimality(
        self, problem: _Residuals, found: Solution, state: _State
    ) -> Optimality:
        solver, sign, basis, removable = self.linear_solver, 1, state.verdict.basis, 0
        method = self._method(state.point.residuals.size, problem.size)
        if solver is None and method == "cg":
            # It refuses a negative Hessian, so a stalled point's derivative is NaN.
            solver, sign = checked_cg, jnp.where(found.status == Status.STALLED, -1, 1)
        if basis.ndim == 2:
            # In a narrow curved valley the Hessian is sensitive to what is left of r.
            linear = GaussNewton(problem.residuals, found.x)
            factor = magnification(found.value)
            slopes = matmul(linear.vjp(factor * linear.outputs), basis) / factor
            step = matmul(basis, slopes)
            removable = stop_gradient(jnp.where(found.success, linear.jvp(step), 0))

        def model_fn(x: Array) -> Array:
            return sign * ((problem.residuals(x) - removable) ** 2).sum() / 2

        return stationary_in_basis(problem, found, basis, solver, model_fn)

    def _method(self, residuals: int, unknowns: int) -> str:
        if residuals == 0:
            raise ValueError("residual_fn must return at least one number, got none.")
        method = (
            method_for(residuals, unknowns) if self.method == "auto" else self.method
        )
        if method == "dual" and residuals >= unknowns:
            method = "primal"
        if method != "cg":
            side = unknowns if method == "primal" else residuals
            check_factored(side, residuals, unknowns)
        return method

    def _scales(self, state: _State) -> Array:
        """Returns the diagonal of D."""
        if self.uniform:
            return state.largest_norms.max()
        # An unknown with little effect would leap to where it has none. So a move by
        # its own size is damped at least as one that removes all of r.
        least = ratio(safe_norm(state.point.residuals), state.largest_x)
        return jnp.maximum(state.largest_norms, jnp.where(state.sized, least, 0))

    def _trial(self, fit: Fit, state: _State, active: Array) -> _Trial:
        point = state.point
        direction = _damped_direction(fit, point, self._scales(state), state.mu, active)
        trial = _evaluate(fit, point, point.x - ratio(direction.d, point.column_norms))
        if point.gram is not None and not self.uniform:
            due = active & (state.steps >= _PLAIN_STEPS)
            trial = _with_corrections(fit, point, direction, trial, due)
        return _with_zeros(fit, point, trial, state.largest_x, active)

    def _keeps_columns(self, state: _State, new: Point) -> Array | bool:
        """No gradient leads back from where an unknown has lost its effect."""
        if self.uniform:
            return True
        old = state.point
        least = precision(old.x) * old.column_norms * safe_norm(new.residuals)
        kept = new.column_norms >= least / safe_norm(old.residuals)
        return kept.all() | (state.steps >= _GUARDED_STEPS)


def _damped_direction(
    fit: Fit, point: Point, scales: Array, mu: Array, active: Array
) -> _Direction:
    """Solves `(J.T @ J + mu * scales^2) h = J.T @ r`, and returns h in A's units."""
    relative = ratio(point.column_norms, scales)
    b, eps = relative * point.gradient, precision(mu)
    if point.columns is None:
        linear = GaussNewton(fit.residual_fn, point.x)
        units = ratio(relative, point.column_norms)
        found = conjugate_gradients(
            lambda v: units * linear.matvec(units * v) + mu * v,
            b,
            rtol=eps**0.5,
            max_steps=fit.cg_steps,
        )
        return _Direction(relative * found.x)
    if point.gram is None:
        columns = relative[:, None] * point.columns
        return _Direction(relative * _dual_solve(columns, point.residuals, b, mu))
    return _primal_solve(
        point, jnp.clip(jnp.sqrt(mu) / relative, eps**2, eps**-2), active
    )


def _dual_solve(columns: Array, r: Array, b: Array, mu: Array | float) -> Array:
    """Returns (A.T @ A + mu I)^-1 b for b = A.T @ r, by a system as large as r."""
    kernel = matmul(columns.T, columns)
    mu = jnp.maximum(mu, 8 * r.size**0.5 * precision(r) * jnp.diag(kernel).max())
    sides = jnp.stack([r, matmul(b, columns)], 1)
    first, second = matmul(columns, shifted_solve(kernel, mu, sides)).T

    def model(d: Array) -> Array:
        return (matmul(d, columns) ** 2).sum() + matmul(d, mu * d - 2 * b)

    # The first form cancels where much of r cannot be removed, the second elsewhere.
    second = (b - second) / mu
    return jnp.where(model(second) < model(first), second, first)


def _primal_solve(point: Point, weights: Array, active: Array) -> _Direction:
    """Solves `(A.T @ A + weights^2) d = A.T @ r` by Cholesky, or by QR if it must."""
    b, columns, gram = point.gradient, point.columns, point.gram
    assert gram is not None
    rounding = 8 * len(b) ** 0.5 * precision(b)
    matrix = jnp.diag(jnp.maximum(weights**2, rounding)) + gram
    sides = jnp.vstack([b, jnp.where(point.stationary, 0, b), probes(2, b)]).T

    def by_cholesky(matrix: Array, sides: Array) -> tuple[Array, Array]:
        factor = cholesky(matrix)
        return cholesky_solve(factor, sides), factor

    def by_qr(columns: Array, b: Array, weights: Array) -> tuple[Array, Array]:
        rows = jnp.vstack([columns.T, jnp.diag(weights)])
        # Householder's reflections keep small rows only if large ones come first.
        factor = jnp.linalg.qr(rows[jnp.argsort(-abs(rows).max(1))], mode="r").T
        return cholesky_solve(factor, b), factor

    if len(b) <= MOST_WITHOUT_LAPACK:
        factor, root = cholesky_with_inverse(matrix)
        found = matmul(root.T, matmul(root, sides))
    else:
        found, factor = lapack(by_cholesky, matrix, sides)
    # How much each solve magnifies estimates the inverse of the least eigenvalue.
    inverse = ratio(abs(found).max(0), abs(sides).max(0)).max()
    accurate = _LEAST_EIGENVALUE * rounding * inverse < 1
    accurate |= weights.min() ** 2 > rounding
    due = active & ~(accurate & jnp.isfinite(found).all())
    d, factor = rarely(
        due, lambda: lapack(by_qr, columns, b, weights), (found[:, 0], factor)
    )
    # Stationary unknowns that are not coupled to the others stay, or the rounding of a
    # large independent block would hide what the rest gains.
    moving = (found[:, 1] != 0) | point.stationary.all()
    return _Direction(moving * d, factor, matrix, moving, accurate)


def _evaluate(
    fit: Fit, point: Point, x: Array, second_order: Array | float = 0
) -> _Trial:
    """Evaluates a point. `second_order` is what the model has beyond Gauss-Newton's."""
    size = safe_norm(point.residuals)
    scaled = (x - point.x) * point.column_norms / size
    before, after = point.residuals / size, fit.residual_fn(x) / size
    image = fit.image(point, scaled)
    errors = precision(x) * abs(before) + point.noise / size
    # Residuals that move by rounding alone, from 0 or for no cause, have not moved.
    still = ((image == 0) | (before == 0)) & (abs(after - before) <= 4 * errors)
    after = jnp.where(still, before, after)
    image = jnp.where(still & (abs(image) <= 4 * errors), 0, image)
    actual = matmul(before - after, before + after) / 2
    linear = -matmul(point.gradient / size, scaled)
    return _Trial(
        x=x,
        deviation=size * (after - before - image),
        predicted=linear - (image**2).sum() / 2 - second_order,
        actual=jnp.where(jnp.isnan(actual), -jnp.inf, actual),
        noise=4 * matmul(abs(before), jnp.where(still, 0, errors)),
    )


def _with_corrections(
    fit: Fit, point: Point, direction: _Direction, trial: _Trial, due: Array
) -> _Trial:
    """For a poor trial, returns the best of it, its geodesic correction and Newton's.

    The geodesic acceleration is Transtrum and Sethna's (2012), from the trial's own
    residuals, and repeated. Newton's step is for large residuals.
    """
    d, factor, matrix, moving, accurate = direction
    columns = point.columns
    assert columns is not None
    units, size = ratio(moving, point.column_norms), safe_norm(point.residuals)
    due &= trial.actual < _GOOD_RHO * trial.predicted + trial.noise

    def accelerate(last: _Trial) -> tuple[_Trial, Array]:
        correction = cholesky_solve(factor, matmul(columns, last.deviation))
        new = _evaluate(fit, point, trial.x - units * correction)
        new = new._replace(predicted=trial.predicted)
        better = new.actual > last.actual + trial.noise
        better &= safe_norm(correction) < safe_norm(d)
        again = better & (new.actual < _GOOD_RHO * trial.predicted)
        return optax.tree.where(better, new, last), again

    def corrected() -> _Trial:
        best = do_while(accelerate, trial, due=due, max_steps=_MOST_CORRECTIONS)
        if len(d) > _MOST_FOR_NEWTON:
            return best
        second = unit_images(fit.second_order(point), point.x)
        second = second * units * (size * units)[:, None]
        h = shifted_solve(matrix + second, 0, point.gradient)
        term = matmul(h / size, matmul(second, h / size)) / 2
        newton = _evaluate(fit, point, point.x - units * h, term)
        margin = jnp.where(accurate, -trial.noise, trial.noise)
        better = (newton.actual > best.actual + margin) & (trial.actual < _SLOW_GAIN)
        return optax.tree.where(better & (newton.predicted > 0), newton, best)

    return rarely(due, corrected, trial)


def _with_zeros(
    fit: Fit, point: Point, trial: _Trial, largest_x: Array, active: Array
) -> _Trial:
    """Sets vanishing unknowns to exactly 0, unless that is worse."""
    zeroed = vanishing(point.x, trial.x, largest_x)

    def attempt() -> _Trial:
        other = _evaluate(fit, point, jnp.where(zeroed, 0, trial.x))
        better = other.actual >= trial.actual - precision(trial.x)
        return optax.tree.where(
            better, other._replace(predicted=trial.predicted), trial
        )

    return rarely(active & zeroed.any(), attempt, trial)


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
        damping: The first mu, which is positive, relative to the curvatures.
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
    checks.choice("scaling", scaling, ("auto", "columns", "uniform"))
    problem = _Residuals(residual_fn, x0, args)
    leaves = jax.tree.leaves(problem.unknowns)
    network = len(leaves) > 1 and any(leaf.ndim > 1 for leaf in leaves)
    uniform = network if scaling == "auto" else scaling == "uniform"
    lm = LevenbergMarquardt(
        uniform, damping, method, cg_steps, rtol, atol, linear_solver
    )
    return solve(lm, problem, init, max_steps, history, progress)

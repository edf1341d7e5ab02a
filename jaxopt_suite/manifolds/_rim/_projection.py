"""`rim_projection`: the nearest matrix with given row sums and bounded column sums."""

from typing import Any, Literal, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxopt_suite._core import (
    RUNNING,
    Method,
    Problem,
    Report,
    Solution,
    Status,
    checks,
    first_status,
    is_valid,
    settings,
    solve,
    stop_gradient,
    unfused,
)
from jaxopt_suite._kernels import Backend, Implementation, choose_implementation
from jaxopt_suite.manifolds._rim import _newton as newton
from jaxopt_suite.manifolds._rim._method import Dual, Projection, with_derivative
from jaxopt_suite.manifolds._rim._sums import RTOL_POWER, Sums, centred_rows, read_sums


class RIMProjection(Solution):
    """The result of `rim_projection`. Its value is half the squared distance to z.

    Attributes:
        multipliers: One for each column: positive at its upper bound and negative at
            its lower. Each row of x is that of `z - multipliers`, put on its simplex.
    """

    multipliers: Array


class _Nearest(Problem):
    z: Array
    centred: Array | None  # z less a constant in each row, if that has more digits
    sums: Sums

    def status(self) -> Array:
        z = stop_gradient(self.z)
        broken = jnp.isnan((z - z).sum())  # three times as fast as `isfinite(z).all()`
        return first_status((broken, Status.NON_FINITE), (True, self.sums.status()))

    @property
    def scores(self) -> Array:
        return self.z if self.centred is None else self.centred

    def gated(self, valid: Array) -> Self:
        """Stops the derivatives of bad input. XLA copies nothing for that."""
        return jax.tree.map(lambda x: jnp.where(valid, x, stop_gradient(x)), self)

    def projection(self, impl: Implementation) -> Projection:
        """Shifts each row's largest entry to 0, and replaces bad input by zeros."""
        z, sums = stop_gradient((self.scores, self.sums))
        (peaks,), valid = unfused((z.max(1),)), self.status() == RUNNING
        z, sums = jax.tree.map(
            lambda x: jnp.where(valid, x, 0), (z - peaks[:, None], sums)
        )
        return Projection(z, sums, impl)


class _Run(NamedTuple):
    projection: Projection
    z: Array
    status: Array


class _State(NamedTuple):
    dual: Dual
    model: newton.Model | None = None


class DualAscent(Method):
    """The iterations of `Projection`, to a tolerance of the user's."""

    name = "rim_projection"
    solution = resumes = RIMProjection

    impl: Implementation
    shows_value: bool  # in a history or a bar; it costs as much as a step
    method: str = settings.choice("auto", "newton", "dual", "dykstra")
    rtol: settings.Real = settings.rtol(lambda eps: eps**RTOL_POWER)

    def prepare(self, problem: _Nearest, x: None) -> _Run:
        return _Run(problem.projection(self.impl), problem.z, problem.status())

    def init(self, problem: _Run, x: None, warm: RIMProjection | None) -> _State:
        (n, c), w = problem.z.shape, None
        if warm is not None:
            checks.shape("init.multipliers", w := warm.multipliers, c)
        if self.method == "newton" or (self.method == "auto" and newton.pays(n, c)):
            return _State(*newton.start(problem.projection, w))
        return _State(problem.projection.start(w))

    def step(self, problem: _Run, state: _State) -> _State:
        if state.model is None:
            return _State(problem.projection.step_fn(self.method)(state.dual))
        return _State(*newton.step(problem.projection, state.dual, state.model))

    def report(self, problem: _Run, state: _State) -> Report:
        dual, value = state.dual, jnp.zeros((), problem.z.dtype)
        if self.shows_value:
            value = ((problem.projection.matrix(dual) - problem.z) ** 2).sum() / 2
        residual = problem.projection.residual(dual)
        return Report(dual, value, residual, residual <= self.rtol, problem.status)

    def fields(self, problem: _Run, found: Solution, state: _State) -> dict[str, Any]:
        return {"multipliers": found.x.w}

    def differentiate(
        self, problem: _Nearest, found: Solution, state: _State
    ) -> dict[str, Any]:
        valid = is_valid(found.status) & (found.status != Status.INFEASIBLE)
        data, solved = problem.gated(valid), problem.projection(self.impl)
        x, w = with_derivative(solved, found.x, data.scores, data.sums)
        x = jnp.where(valid, x, jnp.nan)
        return {
            "x": x,
            "value": jnp.where(valid, ((x - data.z) ** 2).sum() / 2, jnp.nan),
            "multipliers": w,
        }


def rim_projection(
    z: ArrayLike,
    row_sums: ArrayLike = 1.0,
    lower: ArrayLike | None = None,
    upper: ArrayLike | None = None,
    *,
    method: Literal["auto", "newton", "dual", "dykstra"] = "auto",
    backend: Backend = "auto",
    init: RIMProjection | None = None,
    rtol: ArrayLike | None = None,
    max_steps: int = 5000,
    history: bool = False,
    progress: bool = False,
) -> RIMProjection:
    """Finds the nearest x to z with `x >= 0`, given row sums and bounded column sums.

    Each step costs O(n c). It puts the rows of `z - w` on their simplices, and moves
    the multipliers w by what each column's sum lacks or has too much. The rows of x
    are exact whatever the status. Derivatives in z, the sums and the bounds are
    implicit, and cost O(n c^2 + c^3).

    Args:
        z: A matrix of shape (n, c).
        row_sums: A number, or one for each row.
        lower: The least sum of a column: a number, one for each, or None.
        upper: The largest.
        method: All give the same point. "dual" is gradient ascent with momentum.
            "dykstra" cycles through the rows and the two bounds, in more steps.
            "newton" takes its start and its Hessian from a sample of the rows, and
            turns to "dual" if it stalls. "auto" is "newton" for large matrices with
            about 100 rows or more for each column, and else "dual".
        backend: "native" puts the rows on their simplices by the CPU kernel, and "jax"
            in plain JAX. "auto" takes the kernel where it can.
        init: An earlier solution, whose multipliers are the start.
        rtol: The error allowed in each column's sum, relative to that sum. By default
            2e-5 in float32 and 4e-11 in float64.
        max_steps: The step limit.
        history: Whether to record the value and the residual at each step.
        progress: Whether to show a bar.

    Returns:
        The solution. Traced bounds that no matrix meets give `INFEASIBLE` and NaN.

    Raises:
        ValueError: If the bounds are concrete, and no matrix meets them.

    Examples:
        >>> from jaxopt_suite import manifolds
        >>> found = manifolds.rim_projection([[1.0, 0.0], [0.8, 0.2]], 1, 1, 1)
        >>> print(found.check().x.round(2))
        [[0.6 0.4]
         [0.4 0.6]]

    References:
        "Riemannian Optimization on Relaxed Indicator Matrix Manifold", arXiv
        2503.20505.
    """
    given, z = z, checks.shaped("z", z, "n", "c")
    if z.size == 0:
        raise ValueError(f"z must hold at least one number, got shape {z.shape}.")
    dtype = checks.float_dtype(z)
    sums = read_sums(z.shape[0], z.shape[1], row_sums, lower, upper).astype(dtype)
    shows_value = checks.flag("history", history) | checks.flag("progress", progress)
    ascent = DualAscent(choose_implementation(backend), shows_value, method, rtol)
    z = jnp.asarray(z, dtype)
    centred = centred_rows(given, z)
    problem = _Nearest(z, None if centred is z else centred, sums)
    return solve(ascent, problem, init, max_steps, history, progress)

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
)
from jaxopt_suite._kernels import Backend, Implementation, choose_implementation
from jaxopt_suite._numerics import all_finite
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
    centred: Array  # z, or z less a constant in each row if that has more digits
    sums: Sums

    def status(self) -> Array:
        return first_status(
            (~all_finite(self.z), Status.NON_FINITE), (True, self.sums.status())
        )

    def cleaned(self) -> Self:
        """Replaces bad input by zeros, which stops its derivatives too."""
        valid = self.status() == RUNNING
        return jax.tree.map(lambda x: jnp.where(valid, x, 0), self)

    def projection(self, impl: Implementation) -> Projection:
        z = self.centred - self.centred.max(1, keepdims=True)
        return stop_gradient(Projection(z, self.sums, impl))


class _Run(NamedTuple):
    projection: Projection
    z: Array
    status: Array


class DualAscent(Method):
    """The iterations of `Projection`, to a tolerance of the user's."""

    name = "rim_projection"
    solution = resumes = RIMProjection

    impl: Implementation
    shows_value: bool  # in a history or a bar; it costs as much as a step
    method: str = settings.choice("dual", "dykstra")
    rtol: settings.Real = settings.rtol(lambda eps: eps**RTOL_POWER)

    def prepare(self, problem: _Nearest, x: None) -> _Run:
        clean = problem.cleaned()
        return _Run(clean.projection(self.impl), clean.z, problem.status())

    def init(self, problem: _Run, x: None, warm: RIMProjection | None) -> Dual:
        if warm is None:
            return problem.projection.start()
        checks.shape("init.multipliers", warm.multipliers, problem.z.shape[1])
        return problem.projection.start(warm.multipliers)

    def step(self, problem: _Run, state: Dual) -> Dual:
        return problem.projection.step_fn(self.method)(state)

    def report(self, problem: _Run, state: Dual) -> Report:
        value = jnp.zeros((), problem.z.dtype)
        if self.shows_value:
            value = ((problem.projection.matrix(state) - problem.z) ** 2).sum() / 2
        residual = problem.projection.residual(state)
        return Report(state, value, residual, residual <= self.rtol, problem.status)

    def fields(self, problem: _Run, found: Solution, state: Dual) -> dict[str, Any]:
        return {"multipliers": found.x.w}

    def differentiate(
        self, problem: _Nearest, found: Solution, state: Dual
    ) -> dict[str, Any]:
        clean = problem.cleaned()
        solved = clean.projection(self.impl)
        x, w = with_derivative(solved, found.x, clean.centred, clean.sums)
        valid = is_valid(found.status) & (found.status != Status.INFEASIBLE)
        return {
            "x": jnp.where(valid, x, jnp.nan),
            "value": jnp.where(valid, ((x - clean.z) ** 2).sum() / 2, jnp.nan),
            "multipliers": w,
        }


def rim_projection(
    z: ArrayLike,
    row_sums: ArrayLike = 1.0,
    lower: ArrayLike | None = None,
    upper: ArrayLike | None = None,
    *,
    method: Literal["dual", "dykstra"] = "dual",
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
        method: "dual" is gradient ascent with momentum. "dykstra" cycles through the
            rows and the two bounds, and takes more steps to the same point.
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
    problem = _Nearest(z, centred_rows(given, z), sums)
    return solve(ascent, problem, init, max_steps, history, progress)

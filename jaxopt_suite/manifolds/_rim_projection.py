"""The nearest matrix with given row sums and bounded column sums."""

from typing import Any, Literal

import equinox as eqx
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxopt_suite._core import (
    RUNNING,
    Report,
    Solution,
    Status,
    checks,
    first_status,
    iterate,
    stop_gradient,
)
from jaxopt_suite._kernels import Backend, Engine, choose_engine
from jaxopt_suite._numerics import all_finite
from jaxopt_suite.manifolds._arguments import centred_rows
from jaxopt_suite.manifolds._rim_dual import Dual, Projection
from jaxopt_suite.manifolds._rim_face import with_derivative
from jaxopt_suite.manifolds._rim_sums import Sums, accuracy, read_sums


class RIMProjection(Solution):
    """The result of `rim_projection`. Its value is half the squared distance to z.

    Attributes:
        multipliers: One for each column: positive at its upper bound and negative at
            its lower. Each row of x is that of `z - multipliers`, put on its simplex.
    """

    multipliers: Array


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
            by its twin. "auto" takes the kernel where it can.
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
    given, z = z, checks.real_array("z", z)
    checks.shape("z", z, "n", "c")
    if z.size == 0:
        raise ValueError(f"z must hold at least one number, got shape {z.shape}.")
    dtype = checks.float_dtype(z)
    sums = read_sums(z.shape[0], z.shape[1], row_sums, lower, upper).astype(dtype)
    checks.choice("method", method, ("dual", "dykstra"))
    w = jnp.zeros(z.shape[1], dtype)
    if init is not None:
        checks.instance("init", init, RIMProjection, "an earlier RIMProjection")
        checks.shape("init.multipliers", init.multipliers, z.shape[1])
        w = jnp.asarray(init.multipliers, dtype)
    rtol = checks.tolerances(accuracy(dtype) if rtol is None else rtol, None, dtype)[0]
    options = checks.loop_options(max_steps, history, progress)
    engine = choose_engine(backend)
    z = jnp.asarray(z, dtype)
    return _project(centred_rows(given, z), z, sums, w, rtol, method, engine, **options)


@eqx.filter_jit
def _project(
    z: Array,
    uncentred: Array,
    sums: Sums,
    w: Array,
    rtol: Array,
    method: str,
    engine: Engine,
    **options: Any,
) -> RIMProjection:
    status = first_status(
        (~all_finite(uncentred, w, rtol), Status.NON_FINITE),
        (rtol < 0, Status.INVALID_INPUT),
        (True, sums.status()),
    )
    valid = status == RUNNING
    z, uncentred = (jnp.where(valid, x, 0) for x in (z, uncentred))
    sums = sums.or_zero(valid)
    problem = stop_gradient(Projection(z - z.max(1, keepdims=True), sums, engine))
    fixed, rtol = stop_gradient((uncentred, rtol))

    def report(dual: Dual) -> Report:
        value = jnp.zeros((), z.dtype)
        if options["history"] or options["progress"]:
            value = ((problem.matrix(dual) - fixed) ** 2).sum() / 2
        return Report(dual, value, problem.residual(dual), rtol, status)

    start = problem.start(stop_gradient(w))
    step = problem.step_fn(method)
    found, _ = iterate(step, report, start, name="rim_projection", **options)
    x, w = with_derivative(problem, found.x, z, sums)
    return RIMProjection(
        jnp.where(valid, x, jnp.nan),
        jnp.where(valid, ((x - uncentred) ** 2).sum() / 2, jnp.nan),
        found.status,
        found.steps,
        found.residual,
        found.history,
        w,
    )

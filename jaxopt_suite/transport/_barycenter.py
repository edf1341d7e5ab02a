"""Barycenters of densities on a grid."""

from collections.abc import Sequence
from typing import Any, Literal

import equinox as eqx
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.typing import ArrayLike

from jaxopt_suite._core import (
    checks,
    refuse_derivative,
    stop_gradient,
)
from jaxopt_suite._kernels import Backend, choose_engine
from jaxopt_suite.transport._ascent import (
    SCHEMES,
    Problem,
    Settings,
    Start,
    ascend,
)
from jaxopt_suite.transport._grid import (
    PUSHFORWARDS,
    Pushforward,
    check_mass,
    check_spacing,
)
from jaxopt_suite.transport._grid_problem import (
    GridSolution,
    check_init,
    check_rate,
    in_units,
    normalize,
)


@eqx.filter_jit
def _barycenter(problem: Problem, start: Any, settings: Settings) -> GridSolution:
    reason = (
        "sobolev_barycenter has no derivative. For that of the objective at a fixed "
        "density, use grid_wasserstein; otherwise apply stop_gradient to the inputs."
    )
    data = refuse_derivative(problem[:3], reason)
    problem, length = normalize(Problem._make((*data, *stop_gradient(problem[3:]))))
    problem = problem._replace(atol=problem.atol / length**2)
    if start is not None:
        potentials, clock, value = stop_gradient(start)
        start = Start(potentials / length**2, clock, value / length**2)
    found, state = ascend(problem, start, settings)
    refused = problem.status >= 0
    fields = in_units(
        found, lambda x: jnp.where(refused, jnp.nan, length**2 * x), length
    )
    fields["x"] = found.x / found.x.sum()
    potentials = length**2 * state.best_potentials
    return GridSolution(**fields, potentials=potentials, _clock=state.clock)


def sobolev_barycenter(
    densities: ArrayLike | Sequence[ArrayLike],
    weights: ArrayLike | Sequence[float] | None = None,
    *,
    spacing: ArrayLike | None = None,
    method: Literal["balanced", "parallel", "sequential", "random"] = "balanced",
    pushforward: Pushforward = "argmin",
    learning_rate: optax.ScalarOrSchedule | None = None,
    key: Array | None = None,
    init: GridSolution | None = None,
    rtol: ArrayLike | None = None,
    atol: ArrayLike | None = None,
    max_steps: int = 300,
    backend: Backend = "auto",
    history: bool = False,
    progress: bool = False,
) -> GridSolution:
    """Finds the Wasserstein barycenter of densities on a grid, with no regularization.

    It minimises `sum_i w_i W_2(densities[i], x)^2 / 2` by ascent on the dual, whose
    potentials have `sum_i w_i f_i = 0`. With `rho_i = pushforward(densities[i], f_i)`
    and m the index of the largest weight::

        balanced:    f_i += rate * inverse(-Laplacian)(sum_j w_j rho_j - rho_i)
        the others:  f_i += rate * w_i * inverse(-Laplacian)(rho_m - rho_i)

    The balanced step also has a momentum of 0.6, which by default rises while the
    duality gap is large. See "Sobolev Gradient Ascent for Optimal Transport:
    Barycenter Optimization and Convergence Analysis" (Kim, Zhou, Zhu and Chen, 2026).

    Negative entries, and a density of all zeros that has weight, are refused; if they
    are traced, the status is `INVALID_INPUT`. There is no derivative.

    Args:
        densities: Shape (m, n1, ..., nd), or a list of m grids of one shape. Each is
            normalized, so images of any brightness will do.
        weights: Shape (m,), normalized too; equal by default. A zero leaves one out.
        spacing: The side of a cell, or one for each axis. By default cells are square,
            and the grid's longest side has length 1.
        method: "balanced" treats all densities alike. The paper's "parallel" moves all
            potentials at once, "sequential" one after the other, and "random" one in
            each step, so that it needs m - 1 times the steps.
        pushforward: "argmin" ascends the grid's exact dual. "splat" is the paper's; its
            result is smoother, and its dual ends lower.
        learning_rate: A number or an optax schedule, for densities of mean 1 on a grid
            of length 1. By default it adapts to the dual and the gradients.
        key: For the random method.
        init: An earlier solution, whose potentials and step size are taken up. If they
            keep less than half of their dual on this problem, the start is cold.
        rtol: The run ends when the best dual has gained less than `atol + rtol * dual`
            in 50 steps, and the last is within three times that of the best, and the
            duality gap is small. By default the square root of the dtype's precision.
        atol: See `rtol`; 0 by default.
        max_steps: The most steps.
        backend: Of the c-transform; see `c_transform`.
        history: Whether to record `value` and `residual` after each step.
        progress: Whether to show a bar.

    Returns:
        A `GridSolution`. `x` is the barycenter, with a sum of 1: the mean pushforward,
        averaged over the later steps. `value` is the best dual, a lower bound on every
        density's objective. `residual` is the last gradient's Sobolev norm. The status
        is `FINISHED` if the estimated duality gap is at most `atol + (0.05 + rtol) *
        value`, and otherwise `MAX_STEPS`, as when the densities differ only faintly.

    Examples:
        >>> import numpy as np
        >>> from jaxopt_suite import transport
        >>> ends = np.eye(5)[[0, 4]]
        >>> found = transport.sobolev_barycenter(ends, [3, 1], spacing=1.0).check()
        >>> print(found.x.argmax(), f"{found.value:.2f}")
        1 1.50
    """
    if isinstance(densities, list | tuple) and densities:
        grids = [checks.real_array("densities", x) for x in densities]
        if len(shapes := dict.fromkeys(x.shape for x in grids)) > 1:
            raise ValueError(f"densities must all have one shape, got {[*shapes]}.")
        known = all(checks.concrete(x) is not None for x in grids)
        densities = np.stack(grids) if known else jnp.stack(grids)
    densities = checks.real_array("densities", densities)
    if densities.ndim < 2 or not densities.size:
        raise ValueError(
            "densities must have shape (m, n1, ...) and some cells, got shape "
            f"{densities.shape}."
        )
    weights = np.ones(len(densities), bool) if weights is None else weights
    weights = checks.real_array("weights", weights)
    checks.shape("weights", weights, len(densities), because="as densities has")
    check_mass("weights", weights)
    if (known := checks.concrete(densities)) is not None:
        shares = checks.concrete(weights)
        for i, density in enumerate(known):
            unused = shares is None or shares[i] == 0
            check_mass(f"densities[{i}]", density, may_be_empty=unused)
    checks.choice("method", method, SCHEMES)
    checks.choice("pushforward", pushforward, PUSHFORWARDS)
    if method != "random" and key is not None:
        raise ValueError(f"key is for method='random' alone, got {method!r}.")
    dtype = checks.float_dtype(densities)
    problem = Problem(
        jnp.asarray(densities, dtype),
        jnp.asarray(weights, dtype),
        check_spacing(spacing, densities.shape[1:], dtype),
        jnp.int32(0),
        check_rate(learning_rate),
        *checks.tolerances(rtol, atol, dtype),
        checks.key(key) if method == "random" else None,
    )
    settings = Settings(
        method,
        pushforward,
        choose_engine(backend),
        **checks.loop_options(max_steps, history, progress),
    )
    return _barycenter(problem, check_init(init, problem.densities), settings)

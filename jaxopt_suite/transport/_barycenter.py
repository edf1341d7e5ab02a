"""Barycenters of densities on a grid, and the distance between two."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Literal

import equinox as eqx
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax
from jax.typing import ArrayLike

from jaxopt_suite._core import (
    History,
    Solution,
    Status,
    checks,
    first_status,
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
    on_support,
)
from jaxopt_suite.transport._grid import (
    PUSHFORWARDS,
    Pushforward,
    check_grid,
    check_mass,
    check_spacing,
    coordinates,
    transform,
)


class GridSolution(Solution):
    """The result of `sobolev_barycenter` and of `grid_wasserstein`.

    Attributes:
        potentials: The best dual point, one grid for each density.
        clock: What a warm start needs to go on with the same step sizes.
    """

    potentials: Array
    clock: Array

    @property
    def lower_bound(self) -> Array:
        """The same as `value`, which comes from the dual."""
        return self.value


def _check_init(init: Any, densities: Array) -> tuple[Array, ...] | None:
    if init is None:
        return None
    checks.instance("init", init, GridSolution, "an earlier GridSolution")
    checks.shape("init.potentials", init.potentials, *densities.shape)
    kept = init.potentials, init.clock, init.value
    return tuple(jnp.asarray(x, densities.dtype) for x in kept)


def _check_rate(learning_rate: Any) -> Any:
    if learning_rate is None or callable(learning_rate):
        return learning_rate
    return checks.scalar("learning_rate", learning_rate, ends="()")


def _normalize(problem: Problem) -> tuple[Problem, Array]:
    """Returns densities of mean 1 on a grid of length 1, and the true length.

    Refused data is replaced, so that nothing of it reaches a derivative.
    """
    densities, weights, spacing = problem[:3]
    axes = tuple(range(1, densities.ndim))
    peaks = lax.stop_gradient(densities.max(axes, keepdims=True))
    empty = ((peaks.ravel() == 0) & (weights > 0)).any() | (weights == 0).all()
    negative = (densities < 0).any() | (weights < 0).any()
    finite = jnp.isfinite(densities).all() & jnp.isfinite(weights).all()
    status = first_status(
        (~finite, Status.NON_FINITE),
        (empty | negative | jnp.isnan(spacing).any(), Status.INVALID_INPUT),
    )
    used = (status < 0) & (peaks > 0)
    # Two divisions by the root, as the reciprocal of a huge peak would underflow.
    root = jnp.sqrt(jnp.where(used, peaks, 1))
    densities = lax.optimization_barrier(jnp.where(used, densities, 1) / root) / root
    weights = jnp.where(status < 0, weights / weights.max(), 1)
    spacing = jnp.where(status < 0, spacing, 1)
    length = (spacing * np.array(densities.shape[1:], spacing.dtype)).max()
    problem = problem._replace(
        densities=densities / densities.mean(axes, keepdims=True),
        weights=weights / weights.sum(),
        spacing=spacing / length,
        status=status,
    )
    return problem, length


def _in_units(found: Solution, value_fn: Any, length: Array) -> dict[str, Any]:
    """Returns a solution's fields, with the dual converted and in the user's units."""
    fields = {x.name: getattr(found, x.name) for x in dataclasses.fields(found)}
    if (trace := found.history) is not None:
        fields["history"] = History(value_fn(trace.value), length * trace.residual)
    return fields | {
        "value": value_fn(found.value),
        "residual": length * found.residual,
    }


@eqx.filter_jit
def _barycenter(problem: Problem, start: Any, settings: Settings) -> GridSolution:
    reason = (
        "sobolev_barycenter has no derivative. For that of the objective at a fixed "
        "density, use grid_wasserstein; otherwise apply stop_gradient to the inputs."
    )
    data = refuse_derivative(problem[:3], reason)
    problem, length = _normalize(Problem._make((*data, *stop_gradient(problem[3:]))))
    problem = problem._replace(atol=problem.atol / length**2)
    if start is not None:
        potentials, clock, value = stop_gradient(start)
        start = Start(potentials / length**2, clock, value / length**2)
    found, state = ascend(problem, start, settings)
    refused = problem.status >= 0
    fields = _in_units(
        found, lambda x: jnp.where(refused, jnp.nan, length**2 * x), length
    )
    fields["x"] = found.x / found.x.sum()
    potentials = length**2 * state.best_potentials
    return GridSolution(**fields, potentials=potentials, clock=state.clock)


def sobolev_barycenter(
    densities: ArrayLike | Sequence[ArrayLike],
    weights: ArrayLike | Sequence[float] | None = None,
    *,
    spacing: ArrayLike | None = None,
    scheme: Literal["balanced", "parallel", "sequential", "random"] = "balanced",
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
    pushforwards disagree. See "Sobolev Gradient Ascent for Optimal Transport:
    Barycenter Optimization and Convergence Analysis" (Kim, Zhou, Zhu and Chen, 2026).

    Negative entries, and a density of all zeros that has weight, are refused; if they
    are traced, the status is `INVALID_INPUT`. There is no derivative.

    Args:
        densities: Shape (m, n1, ..., nd), or a list of m grids of one shape. Each is
            normalized, so images of any brightness will do.
        weights: Shape (m,), normalized too; equal by default. A zero leaves one out.
        spacing: The side of a cell, or one for each axis. By default cells are square,
            and the grid's longest side has length 1.
        scheme: "balanced" treats all densities alike. The paper's "parallel" moves all
            potentials at once, "sequential" one after the other, and "random" one in
            each step, so that it needs m - 1 times the steps.
        pushforward: "argmin" ascends the grid's exact dual. "splat" is the paper's; its
            result is smoother, and its dual ends lower.
        learning_rate: A number or an optax schedule, for densities of mean 1 on a grid
            of length 1. By default it adapts to the dual and the gradients.
        key: For the random scheme.
        init: An earlier solution, whose potentials and step size are taken up. If they
            keep less than half of their dual on this problem, the start is cold.
        rtol: The run ends when the best dual has gained less than `atol + rtol * dual`
            in 50 steps, and the last is within three times that of the best, and
            the pushforwards agree. By default the square root of the dtype's precision.
        atol: See `rtol`; 0 by default.
        max_steps: The most steps.
        backend: Of the c-transform; see `c_transform`.
        history: Whether to record `value` and `residual` after each step.
        progress: Whether to show a bar.

    Returns:
        A `GridSolution`. `x` is the barycenter, with a sum of 1: the mean pushforward,
        averaged over the later steps. `value` is the best dual, a lower bound on every
        density's objective. `residual` is the last gradient's Sobolev norm. There is no
        test of optimality: the status is `FINISHED`, or `MAX_STEPS` if the dual was
        still gaining over 5% in the last steps, or never rose, or if the mass that is
        still misplaced would cost over about a fifth of the dual. That happens when the
        densities differ only faintly, or by a little mass far away.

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
    checks.choice("scheme", scheme, SCHEMES)
    checks.choice("pushforward", pushforward, PUSHFORWARDS)
    if scheme != "random" and key is not None:
        raise ValueError(f"key is for scheme='random' alone, got scheme={scheme!r}.")
    dtype = checks.float_dtype(densities)
    problem = Problem(
        jnp.asarray(densities, dtype),
        jnp.asarray(weights, dtype),
        check_spacing(spacing, densities.shape[1:], dtype),
        jnp.int32(0),
        _check_rate(learning_rate),
        *checks.tolerances(rtol, atol, dtype),
        checks.key(key) if scheme == "random" else None,
    )
    settings = Settings(
        scheme,
        pushforward,
        choose_engine(backend),
        checks.count("max_steps", max_steps),
        checks.flag("history", history),
        checks.flag("progress", progress),
    )
    return _barycenter(problem, _check_init(init, problem.densities), settings)


def _root(x: Array) -> Array:
    """The square root, with 0 for a value and a slope at 0 and below. NaN stays."""
    return jnp.where(x <= 0, 0, jnp.sqrt(jnp.where(x <= 0, 1, x)))


@eqx.filter_jit
def _wasserstein(problem: Problem, start: Any, settings: Settings) -> GridSolution:
    reason = "grid_wasserstein has no derivative in spacing."
    spacing = refuse_derivative(problem.spacing, reason)
    problem, length = _normalize(problem._replace(spacing=spacing))
    fixed = stop_gradient(problem._replace(atol=(problem.atol / length) ** 2 / 4))
    if start is not None:
        potentials, clock, value = stop_gradient(start)
        potentials = jnp.stack([potentials[1], -potentials[1]]) / length**2
        start = Start(potentials, clock, (value / length) ** 2 / 4)
    found, state = ascend(fixed, start, settings)
    # Two more transforms can only raise the dual, and make it tight in empty cells too.
    source, target = problem.densities
    grid = fixed.spacing, settings.engine
    first, cells = transform(on_support(state.best_potentials[0], target), *grid)
    second, _ = transform(on_support(first, source), *grid)
    dual = (first * source + second * target).mean()
    fields = _in_units(found, lambda x: 2 * length * _root(x), 2 * length)
    fields["value"] = jnp.where(problem.status < 0, length * _root(2 * dual), jnp.nan)
    fields["x"] = (coordinates(cells).astype(dual.dtype) + 0.5) * fixed.spacing * length
    potentials = length**2 * jnp.stack([first, second])
    return GridSolution(**fields, potentials=potentials, clock=state.clock)


def grid_wasserstein(
    source: ArrayLike,
    target: ArrayLike,
    *,
    spacing: ArrayLike | None = None,
    learning_rate: optax.ScalarOrSchedule | None = None,
    init: GridSolution | None = None,
    rtol: ArrayLike | None = None,
    atol: ArrayLike | None = None,
    max_steps: int = 300,
    backend: Backend = "auto",
    history: bool = False,
    progress: bool = False,
) -> GridSolution:
    """Returns the W_2 distance and the transport map between two densities on a grid.

    It is the ascent of `sobolev_barycenter` with the target held still, and with moves
    only to the cells where it has mass::

        f += rate * inverse(-Laplacian)(target - pushforward(source, f))

    `value` can be differentiated in both densities, by the envelope theorem; where it
    is 0, so is its gradient. On a grid, the map and the potentials are piecewise
    constant in the densities.

    Args:
        source: A grid of masses, which is normalized. Bad values are treated as by
            `sobolev_barycenter`.
        target: Likewise, of the same shape.
        spacing: As for `sobolev_barycenter`.
        learning_rate: As for `sobolev_barycenter`.
        init: An earlier solution of this function; see `sobolev_barycenter`.
        rtol: As for `sobolev_barycenter`, on the squared distance.
        atol: As for `sobolev_barycenter`; its square applies to the squared distance.
        max_steps: The most steps.
        backend: Of the c-transform; see `c_transform`.
        history: Whether to record `value` and `residual` after each step.
        progress: Whether to show a bar.

    Returns:
        A `GridSolution` with the statuses of `sobolev_barycenter`. `value` is W_2,
        approached from below. `x` has shape (n1, ..., nd, d), and holds the centre of
        the cell to which each cell goes; cell j's centre is `(j + 0.5) * spacing`.
        `potentials` holds the source's and the target's, for `|x - y|^2 / 2`.

    Examples:
        >>> from jaxopt_suite import transport
        >>> found = transport.grid_wasserstein([1, 0, 0, 0], [0, 0, 0, 1], spacing=1.0)
        >>> print(f"{found.value:.2f}", found.x[0])
        3.00 [3.5]
    """
    source, target = check_grid("source", source), check_grid("target", target)
    checks.shape("target", target, *source.shape, because="as source has")
    check_mass("source", source)
    check_mass("target", target)
    dtype = checks.float_dtype(source, target)
    problem = Problem(
        jnp.stack([jnp.asarray(x, dtype) for x in (source, target)]),
        jnp.ones(2, dtype),
        check_spacing(spacing, source.shape, dtype),
        jnp.int32(0),
        _check_rate(learning_rate),
        *checks.tolerances(rtol, atol, dtype),
        None,
    )
    settings = Settings(
        "balanced",
        "argmin",
        choose_engine(backend),
        checks.count("max_steps", max_steps),
        checks.flag("history", history),
        checks.flag("progress", progress),
        pinned=True,
    )
    return _wasserstein(problem, _check_init(init, problem.densities), settings)

"""The W_2 distance and the transport map between two densities on a grid."""

from typing import Any

import equinox as eqx
import jax.numpy as jnp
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
    Problem,
    Settings,
    Start,
    ascend,
    on_support,
)
from jaxopt_suite.transport._grid import (
    check_grid,
    check_mass,
    check_spacing,
    coordinates,
    transform,
)
from jaxopt_suite.transport._grid_problem import (
    GridSolution,
    check_init,
    check_rate,
    in_units,
    normalize,
)


def _root(x: Array) -> Array:
    """The square root, with 0 for a value and a slope at 0 and below. NaN stays."""
    return jnp.where(x <= 0, 0, jnp.sqrt(jnp.where(x <= 0, 1, x)))


@eqx.filter_jit
def _wasserstein(problem: Problem, start: Any, settings: Settings) -> GridSolution:
    reason = "grid_wasserstein has no derivative in spacing."
    spacing = refuse_derivative(problem.spacing, reason)
    problem, length = normalize(problem._replace(spacing=spacing))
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
    fields = in_units(found, lambda x: 2 * length * _root(x), 2 * length)
    fields["value"] = jnp.where(problem.status < 0, length * _root(2 * dual), jnp.nan)
    fields["x"] = (coordinates(cells).astype(dual.dtype) + 0.5) * fixed.spacing * length
    potentials = length**2 * jnp.stack([first, second])
    return GridSolution(**fields, potentials=potentials, _clock=state.clock)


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
        check_rate(learning_rate),
        *checks.tolerances(rtol, atol, dtype),
        None,
    )
    settings = Settings(
        "balanced",
        "argmin",
        choose_engine(backend),
        **checks.loop_options(max_steps, history, progress),
        pinned=True,
    )
    return _wasserstein(problem, check_init(init, problem.densities), settings)

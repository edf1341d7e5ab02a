"""What the two solvers on grids share: their checks, their units and their result."""

import dataclasses
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxopt_suite._core import (
    History,
    Solution,
    Status,
    checks,
    first_status,
)
from jaxopt_suite.transport._ascent import (
    Problem,
)


class GridSolution(Solution):
    """The result of `sobolev_barycenter` and of `grid_wasserstein`.

    Attributes:
        potentials: The best dual point, one grid for each density.
    """

    potentials: Array
    _clock: Array  # what a warm start needs to go on with the same step sizes

    @property
    def lower_bound(self) -> Array:
        """The same as `value`, which comes from the dual."""
        return self.value


def check_init(init: Any, densities: Array) -> tuple[Array, ...] | None:
    if init is None:
        return None
    checks.instance("init", init, GridSolution, "an earlier GridSolution")
    checks.shape("init.potentials", init.potentials, *densities.shape)
    kept = init.potentials, init._clock, init.value
    return tuple(jnp.asarray(x, densities.dtype) for x in kept)


def check_rate(learning_rate: Any) -> Any:
    if learning_rate is None or callable(learning_rate):
        return learning_rate
    return checks.scalar("learning_rate", learning_rate, ends="()")


def normalize(problem: Problem) -> tuple[Problem, Array]:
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


def in_units(found: Solution, value_fn: Any, length: Array) -> dict[str, Any]:
    """Returns a solution's fields, with the dual converted and in the user's units."""
    fields = {x.name: getattr(found, x.name) for x in dataclasses.fields(found)}
    if (trace := found.history) is not None:
        fields["history"] = History(value_fn(trace.value), length * trace.residual)
    return fields | {
        "value": value_fn(found.value),
        "residual": length * found.residual,
    }

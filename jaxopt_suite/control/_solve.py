"""Runs the SQP so that it batches well and has implicit derivatives."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxopt_suite._core import (
    Solution,
    Status,
    checks,
    detached,
    envelope,
    implicit_root,
    stop_gradient,
)
from jaxopt_suite.control import _sqp
from jaxopt_suite.control._model import Model, slope_fn


def tolerances(rtol: Any, atol: Any, dtype: Any) -> tuple[Array, Array]:
    """Returns `rtol` and `atol`, with the default of this package."""
    if rtol is None:
        rtol = 1e-8 if jnp.dtype(dtype).itemsize == 8 else 1e-4
    return checks.tolerances(rtol, atol, dtype)


def solve(
    model: Model, x: Array, y: Array, rtol: Array, atol: Array, **options: Any
) -> tuple[Solution, _sqp.Result]:
    """Solves, and attaches derivatives in all that the model closes over."""
    found, result = detached(
        lambda: _sqp.minimize(model, x, y, rtol, atol, **options),
        looped=not options["progress"],  # one bar for the whole batch
    )
    return differentiable(model, found, result)


def differentiable(
    model: Model, found: Solution, result: _sqp.Result
) -> tuple[Solution, _sqp.Result]:
    """Attaches the derivatives that the optimality conditions imply."""
    valid = found.status < Status.NON_FINITE
    active, at_upper = result.active & valid, result.y > 0
    # This makes dependent active rows solvable.
    regularization = 10 * jnp.finfo(found.x.dtype).eps

    def offsets(x: Array) -> tuple[Array, Array]:
        value, rows = model.evaluate(x)
        bound = jnp.where(at_upper, model.upper, model.lower)
        return value, rows - jnp.where(jnp.isfinite(bound), bound, 0)

    def conditions(point: tuple[Array, Array]) -> tuple[Array, Array]:
        """A row that is not active keeps its multiplier: 0, or its price."""
        x, y = point
        slope, (_, rows) = slope_fn(offsets, 1, y)(x)
        slope += jnp.where(result.singular, jnp.nan, 0) * (x - found.x)
        # The factors leave the root as it is, and let the pivoting compare the rows.
        return (
            jnp.where(model.unused, x, slope / result.slope_scale),
            jnp.where(active, rows / result.row_scale, y / result.multiplier_scale),
        )

    shift = 0 * result.slope_scale, -regularization * active / result.multiplier_scale
    x, y = implicit_root(conditions, (found.x, result.y), valid=valid, shift=shift)

    def lagrangian(point: tuple[Array, Array]) -> Array:
        value, rows = offsets(point[0])
        return value + jnp.where(active, point[1] * rows, 0).sum()

    # The envelope theorem spares a linear solve, and holds at a solution.
    value = envelope(lagrangian, (x, y), valid=valid)
    value = found.value + jnp.where(valid, value - stop_gradient(value), 0)
    return (
        Solution(x, value, found.status, found.steps, found.residual, found.history),
        result._replace(y=y),
    )

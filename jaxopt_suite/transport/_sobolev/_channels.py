"""The barycenter of images with channels: one for each channel, and then their mix."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxopt_suite._core import Solution, Status, checks, first_status, jit
from jaxopt_suite._numerics import matmul


def check_channel_axis(axis: Any, ndim: int) -> int:
    """Accepts an axis of the densities but the first, and returns it as positive."""
    axis = checks.count("channel_axis", axis, 1 - ndim)
    if ndim < 3 or axis == 0 or axis >= ndim:
        raise ValueError(
            "channel_axis must be an axis of densities other than the first, beside "
            f"at least one of space, got {axis} for {ndim} axes."
        )
    return axis % ndim


@jit
def separate(densities: Array, weights: Array) -> tuple[Array, Array]:
    """Takes (m, channels, ...). Returns each channel's densities, and its mean share.

    A channel that an image lacks has that image's shape, as a faint tint would.
    """
    space = tuple(range(2, densities.ndim))
    peaks = densities.max((1, *space), keepdims=True)
    densities /= jnp.where(peaks > 0, peaks, 1)
    masses = densities.sum(space)
    shares = masses / jnp.where(masses.any(1), masses.sum(1), 1)[:, None]
    shares = matmul(weights / weights.max(), shares)
    lacking = ~densities.any(space, keepdims=True)
    filled = jnp.where(lacking, densities.sum(1, keepdims=True), densities)
    return jnp.moveaxis(filled, 1, 0), shares / shares.sum()


def mix(found: Solution, shares: Array) -> dict[str, Any]:
    """Returns the shared fields of a solution, given one for each channel."""

    def held(trace: Array, last: Array) -> Array:
        steps = jnp.arange(trace.shape[1])
        trace = jnp.where(steps < found.steps[:, None], trace, last[:, None])
        return jnp.where(steps < found.steps.max(), matmul(shares, trace), jnp.nan)

    failures = Status.NON_FINITE, Status.INVALID_INPUT, Status.MAX_STEPS
    cases = [((found.status == code).any(), code) for code in failures]
    history = found.history
    if history is not None:
        history = type(history)(*map(held, history, (found.value, found.residual)))
    return {
        "x": jax.vmap(jnp.multiply)(
            jnp.nan_to_num(shares, nan=1 / len(shares)), found.x
        ),
        "value": matmul(shares, found.value),
        "status": first_status(*cases, (True, Status.FINISHED)),
        "steps": found.steps.max(),
        "residual": matmul(shares, found.residual),
        "history": history,
    }

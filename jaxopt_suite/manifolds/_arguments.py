"""Checks that the manifolds share."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxopt_suite._core import checks


def matrices(shape: tuple[int, int], **named: Any) -> list[Array]:
    """Accepts matrices of a manifold's shape, and returns them in one float dtype."""
    arrays = [checks.real_array(name, value) for name, value in named.items()]
    for name, array in zip(named, arrays, strict=True):
        checks.shape(name, array, *shape, because="to match the manifold")
    dtype = checks.float_dtype(*arrays)
    return [jnp.asarray(array, dtype) for array in arrays]


def loop_options(max_steps: Any, history: Any, progress: Any) -> dict[str, Any]:
    """Accepts the static settings of `iterate`."""
    return {
        "max_steps": checks.count("max_steps", max_steps),
        "history": checks.flag("history", history),
        "progress": checks.flag("progress", progress),
    }


def all_finite(*arrays: Array) -> Array:
    """Whether no array holds a NaN or an infinity."""
    return jnp.stack([jnp.isfinite(array).all() for array in arrays]).all()


def ratio(top: Any, bottom: Array) -> Array:
    """`top / bottom`, or 0 where `bottom` is 0."""
    return jnp.where(bottom == 0, 0, top / jnp.where(bottom == 0, 1, bottom))

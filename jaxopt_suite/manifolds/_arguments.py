"""The manifolds' check of a matrix, and their division that allows for 0."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxopt_suite._core import checks


def matrices(shape: tuple[int, int], **named: Any) -> list[Array]:
    """Accepts matrices of a manifold's shape, and returns them in one float dtype."""
    arrays = [checks.real_array(name, value) for name, value in named.items()]
    for name, array in zip(named, arrays, strict=True):
        checks.shape(name, array, *shape, because="to match the manifold")
    dtype = checks.float_dtype(*arrays)
    return [jnp.asarray(array, dtype) for array in arrays]


def centred_rows(given: Any, z: Array) -> Array:
    """Returns z or, if it was rounded from `given`, that less each row's largest entry.

    A projection onto given row sums ignores such a shift.
    """
    traced = any(isinstance(x, jax.Array) for x in jax.tree.leaves(given))
    known = None if traced else np.asarray(given)
    if known is None or known.dtype == z.dtype:
        return z
    with np.errstate(invalid="ignore", over="ignore"):
        return jnp.asarray(known.astype(float) - known.max(1, keepdims=True), z.dtype)


def ratio(top: Any, bottom: Array) -> Array:
    """`top / bottom`, or 0 where `bottom` is 0."""
    return jnp.where(bottom == 0, 0, top / jnp.where(bottom == 0, 1, bottom))

"""Turns a set's arguments into its fields, and checks a point against them."""

from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.experimental.sparse import BCOO

from jaxopt_suite._core import checks
from jaxopt_suite._numerics.sparse_matrices import as_bcoo, cast, is_sparse
from jaxopt_suite.sets._base import ConvexSet

Set = TypeVar("Set", bound=ConvexSet)


def floats(name: str, value: Any) -> Array:
    """Returns data as a float array. What is concrete stays so inside `jit`."""
    array = checks.real_array(name, value)
    dtype = checks.float_dtype(array)
    known = checks.concrete(array)
    if known is None:
        return array.astype(dtype)
    with jax.ensure_compile_time_eval(), np.errstate(over="ignore"):
        return jnp.asarray(known.astype(dtype))


def shaped(name: str, value: Any, *shape: int | str, because: str = "") -> Array:
    """Accepts an array of the given shape."""
    return floats(name, checks.shaped(name, value, *shape, because=because))


def matrix(name: str, value: Any) -> Any:
    """Accepts a matrix, which stays sparse if it is."""
    if not is_sparse(value):
        return shaped(name, value, "rows", "n")
    found = as_bcoo(name, value)
    return BCOO((floats(name, found.data), found.indices), shape=found.shape)


def entries(name: str, value: Any, *shape: int | str, because: str = "") -> Array:
    """Accepts an array of the given shape, or one number for all of its entries."""
    array = floats(name, value)
    if array.ndim:
        checks.shape(name, array, *shape, because=because)
    return array


def optional(
    name: str, value: Any, *shape: int | str, because: str = ""
) -> Array | None:
    """As `entries`, for an argument that may be None."""
    return None if value is None else entries(name, value, *shape, because=because)


def coordinates(indices: Any) -> tuple[int, ...] | None:
    """Accepts None, or distinct static positions in a vector."""
    if indices is None:
        return None
    known = checks.concrete(indices)
    if known is None or known.ndim != 1 or known.dtype.kind not in "iu":
        raise TypeError(f"indices must be static integers, got {indices!r}.")
    if not known.size or known.min() < 0 or len(np.unique(known)) < len(known):
        raise ValueError(
            f"indices must be one or more distinct positions from 0, got {indices!r}."
        )
    return tuple(known.tolist())


def point(convex_set: Set, x: Any, name: str = "x") -> tuple[Set, Array]:
    """Checks a point, and returns the set and the point in the point's dtype."""
    x = checks.shaped(name, x, "n", because="(use jax.vmap for a batch)")
    convex_set._check_length(name, len(x))
    return cast((convex_set, x), checks.float_dtype(x))


def size(name: str, value: Any) -> Array:
    """Accepts one number, which may be traced, and if a Python one is not negative."""
    checks.scalar(name, value, ends="[]")
    return floats(name, value)

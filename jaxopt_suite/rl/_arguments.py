"""Checks that the losses and the training loops share."""

import math
import numbers
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from jaxopt_suite._core import checks


def floats(**named: Any) -> list[Array]:
    """Accepts arrays of one shape, and returns them in float32 at least."""
    arrays = {name: checks.real_array(name, x) for name, x in named.items()}
    first_name, first = next(iter(arrays.items()))
    for name, array in arrays.items():
        checks.shape(name, array, *first.shape, because=f"like {first_name}")
    dtype = checks.float_dtype(*arrays.values())
    return [jnp.asarray(x, dtype) for x in arrays.values()]


def flags(name: str, value: Any, shape: tuple[int, ...], default: bool = True) -> Array:
    """Accepts booleans, or zeros and ones. None gives the default."""
    if value is None:
        return jnp.full(shape, default)
    array = checks.real_array(name, value)
    checks.shape(name, array, *shape)
    known = None if array.dtype == bool else checks.concrete(array)
    if known is not None and len(wrong := known[(known != 0) & (known != 1)]):
        raise ValueError(f"{name} must hold booleans, or 0 and 1, got {wrong[0]}.")
    return jnp.asarray(array if array.dtype == bool else array != 0)


def setting(
    name: str,
    value: Any,
    dtype: DTypeLike,
    low: float = 0,
    high: float = math.inf,
    ends: str = "[)",
) -> Array:
    """Accepts a scalar. Out of its range, a number is refused and an array is NaN."""
    array = jnp.asarray(checks.scalar(name, value, low, high, ends), dtype)
    if isinstance(value, numbers.Real):
        return array
    above = array >= low if ends[0] == "[" else array > low
    below = array <= high if ends[1] == "]" else array < high
    return jnp.where(above & below, array, jnp.nan)


def threshold(name: str, value: Any, dtype: DTypeLike) -> Array:
    """Accepts a finite scalar of either sign."""
    return setting(name, value, dtype, -math.inf, math.inf, "()")


def leading_size(name: str, tree: Any) -> int:
    """Accepts a pytree of arrays that share a leading axis, and returns its size."""
    shapes = [getattr(x, "shape", ()) for x in jax.tree.leaves(tree)]
    sizes = {shape[0] if shape else 0 for shape in shapes}
    if len(sizes) != 1 or 0 in sizes:
        raise ValueError(
            f"{name} must hold arrays with one leading size of 1 or more, "
            f"got shapes {shapes[:5]}."
        )
    return sizes.pop()


def split_trainable(params: Any, filter_spec: Any = None) -> tuple[Any, Any]:
    """Returns the float arrays that `filter_spec` picks, and the rest."""
    picked, rest = eqx.partition(params, True if filter_spec is None else filter_spec)
    moving, fixed = eqx.partition(picked, eqx.is_inexact_array)
    if not jax.tree.leaves(moving):
        raise ValueError("params must hold a float array to train, got none.")
    return jax.tree.map(jnp.asarray, moving), eqx.combine(fixed, rest)

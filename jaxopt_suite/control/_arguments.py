"""Checks of the user's bounds and functions, and of what those return."""

import inspect
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxopt_suite._core import checks


def _called(name: str, fn: Any, own: tuple[Any, ...], args: tuple[Any, ...]) -> Any:
    """Calls a function, and names it if it cannot take these arguments."""
    try:
        return fn(*own, *args)
    except TypeError as error:
        try:
            inspect.signature(fn).bind(*own, *args)
        except TypeError:
            names = ("x", "x, t", "x, u, t")[len(own) - 1]
            raise TypeError(
                f"{name} must take ({names}, *args), with {len(args)} in args: {error}"
            ) from error
        except ValueError:  # it has no signature
            pass
        raise


def shaped_fn(
    name: str, fn: Any, args: tuple[Any, ...], dtype: Any, *shape: int
) -> Callable[..., Array]:
    """Binds `args` to a function that returns one array. None gives 0."""

    def call(*arguments: Any) -> Array:
        if fn is None:
            return jnp.zeros(shape, dtype)
        label = f"The result of {name}"
        found = checks.shaped(label, _called(name, fn, arguments, args), *shape)
        return jnp.asarray(found, dtype)

    return call


def rows_fn(
    name: str, fn: Any, args: tuple[Any, ...], dtype: Any
) -> Callable[..., Array]:
    """Binds `args` to a function that returns a pytree, and flattens that."""

    def call(*arguments: Any) -> Array:
        found = [] if fn is None else _called(name, fn, arguments, args)
        if found is None:
            raise TypeError(f"{name} must return arrays, got None.")
        leaves = [
            jnp.ravel(checks.real_array(f"The result of {name}", x))
            for x in jax.tree.leaves(found)
        ]
        if any(x.dtype == bool for x in leaves):
            raise TypeError(
                f"{name} must return numbers, got booleans: write a - b for a <= b."
            )
        return jnp.concatenate([jnp.zeros(0, dtype), *leaves], dtype=dtype)

    return call


def bound(name: str, value: Any, shape: tuple[int, ...], fill: float) -> Array:
    """Checks that a bound broadcasts to a shape, and returns it as it came."""
    array = checks.real_array(name, fill if value is None else value)
    sizes = zip(array.shape[::-1], shape[::-1], strict=False)
    if array.ndim > len(shape) or any(got not in (1, want) for got, want in sizes):
        raise ValueError(
            f"{name} must broadcast to shape {shape}, got shape {array.shape}."
        )
    return array


def vector(name: str, value: Any) -> Array:
    """Accepts a vector that is not empty."""
    array = checks.real_array(name, value)
    if array.ndim != 1 or array.size == 0:
        raise ValueError(
            f"{name} must be a vector that is not empty, got shape {array.shape}. For "
            "a batch, use jax.vmap."
        )
    return array

"""Checks of the user's bounds and functions, and of what those return."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxopt_suite._core import checks

# Other solvers write 1e20 for a missing bound, and float32 rounds that.
_NO_BOUND = 0.999e20


def _called(name: str, fn: Any, own: tuple[Any, ...], args: tuple[Any, ...]) -> Any:
    """Calls a function, and names it if it cannot take these arguments."""
    try:
        return fn(*own, *args)
    except TypeError as error:
        try:
            inspect.signature(fn).bind(*own, *args)
        except TypeError:
            names = ("x", "x, t", "x, u, t")[len(own) - 1]
            names = "change, t" if name == "rate_cost_fn" else names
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


def bounds(
    prefix: str, lb: Any, ub: Any, shape: tuple[int, ...]
) -> tuple[Array, Array] | None:
    """Checks a pair of bounds. Returns None if neither is given."""
    if lb is None and ub is None:
        return None
    lower = bound(f"{prefix}lb", lb, shape, -jnp.inf)
    return lower, bound(f"{prefix}ub", ub, shape, jnp.inf)


def without_huge(lb: Array, ub: Array) -> tuple[Array, Array]:
    """Makes the bounds infinite that stand for none."""
    lb = jnp.where(lb <= -_NO_BOUND, -jnp.inf, lb)
    return lb, jnp.where(ub >= _NO_BOUND, jnp.inf, ub)


def penalties(penalty: Any, kinds: Mapping[str, Any]) -> dict[str, Array] | None:
    """Returns the price of each soft kind. `kinds` has None for one that is absent."""
    if penalty is None:
        return None
    present = [name for name, given in kinds.items() if given is not None]
    if not isinstance(penalty, Mapping):
        because = f"or a dict with any of {tuple(kinds)}"
        checks.shaped("penalty", penalty, because=because)
        if not present:
            raise ValueError("penalty needs a constraint that can be soft, got none.")
        penalty = dict.fromkeys(present, penalty)
    found = {}
    for kind, value in penalty.items():
        if kind not in kinds or (value is not None and kind not in present):
            raise ValueError(
                f"penalty may have those of the keys {tuple(kinds)} whose constraints "
                f"are given, here {tuple(present)}, got {kind!r}."
            )
        if value is not None:
            found[kind] = checks.real_array(f"penalty[{kind!r}]", value)
            checks.in_range(f"penalty[{kind!r}]", value, ends="[]")
    return found or None


def prices(penalty: Mapping[str, Array], shapes: Mapping[str, Any]) -> list[Array]:
    """Returns the price of each kind of row, or inf, and checks it against a shape."""
    return [
        bound(f"penalty[{kind!r}]", penalty.get(kind), shape, jnp.inf)
        for kind, shape in shapes.items()
    ]


def vector(name: str, value: Any) -> Array:
    """Accepts a vector that is not empty."""
    array = checks.real_array(name, value)
    if array.ndim != 1 or array.size == 0:
        raise ValueError(
            f"{name} must be a vector that is not empty, got shape {array.shape}. For "
            "a batch, use jax.vmap."
        )
    return array

"""What the losses and the trainers share: checks, masked means and chunked maps."""

import inspect
import math
import numbers
from collections.abc import Callable, Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from jaxopt_suite._core import checks


def floats_alike(**named: Any) -> list[Array]:
    """Accepts arrays of one shape, and returns them in float32 at least."""
    arrays, first = checks.floats(**named), next(iter(named))
    for name, array in zip(named, arrays, strict=True):
        checks.shape(name, array, *arrays[0].shape, because=f"like {first}")
    return arrays


def flags(name: str, value: Any, shape: tuple[int, ...], default: bool = True) -> Array:
    """Accepts booleans, or zeros and ones. None gives the default."""
    if value is None:
        return jnp.full(shape, default)
    array = checks.shaped(name, value, *shape)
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


def own_filter(params: Any, filter_spec: Any) -> Any:
    """Returns the user's filter, or else the one that a model gives for itself."""
    trainable = getattr(params, "trainable", None)
    return trainable() if filter_spec is None and callable(trainable) else filter_spec


def loss_settings(
    loss_fn: Callable[..., Any], data: Sequence[Any], given: dict[str, Any]
) -> dict[str, Any]:
    """Accepts settings that a loss takes on some data, and adds its defaults.

    Numbers become arrays, so that new ones compile nothing.
    """
    parameters = inspect.signature(loss_fn).parameters.values()
    known = {x.name: x.default for x in parameters if x.kind == x.KEYWORD_ONLY}
    known = {name: x for name, x in known.items() if x is not None}
    if unknown := given.keys() - known.keys():
        raise TypeError(
            f"{min(unknown)} is no argument of the trainer. {loss_fn.__name__} has the "
            f"settings {', '.join(known)}, got {', '.join(given)}."
        )
    jax.eval_shape(lambda: loss_fn(*data, **given))
    settings = known | given
    return {k: x if isinstance(x, str) else jnp.asarray(x) for k, x in settings.items()}


def masked_mean(x: Array, mask: Array, axis: int | None = None) -> Array:
    """Returns the mean over the true entries, or 0 if there are none."""
    count = jnp.maximum(mask.sum(axis), 1).astype(x.dtype)
    return jnp.where(mask, x, 0).sum(axis) / count


def map_chunks(fn: Callable[[Any], Any], tree: Any, size: int) -> Any:
    """Applies a function of many rows to `size` rows at a time.

    The last chunk overlaps the one before it. `lax.map(batch_size=...)` would instead
    copy the input to cut off a remainder, and compile `fn` twice.
    """
    rows = len(jax.tree.leaves(tree)[0])
    if rows <= size:
        return fn(tree)
    count = -(-rows // size)

    def chunk(start: Array) -> Any:
        # Else XLA's CPU backend widens all of a bfloat16 input before the loop.
        whole, start = lax.optimization_barrier((tree, start))
        return fn(
            jax.tree.map(lambda x: lax.dynamic_slice_in_dim(x, start, size), whole)
        )

    def join(x: Array) -> Array:
        whole = x[:-1].reshape((count - 1) * size, *x.shape[2:])
        return jnp.concatenate([whole, x[-1, count * size - rows :]])

    starts = jnp.minimum(jnp.arange(count) * size, rows - size)
    return jax.tree.map(join, lax.map(chunk, starts))

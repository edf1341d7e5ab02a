"""Unit vectors that exist for any input, and the batching of one-problem functions."""

import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxopt_suite._core import checks, jit


def batched(signature: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Compiles a function of one problem, and maps it over leading axes."""
    return lambda fn: jit(jnp.vectorize(fn, signature=signature))


def floats(name: str, value: Any, *shape: int | str) -> Array:
    """Accepts an array whose last axes have a shape, in the dtype to compute in."""
    array = checks.shaped(name, value, ..., *shape)
    return jnp.asarray(array, checks.float_dtype(array))


def float_pair(*shape: int, **named: Any) -> list[Array]:
    """As `floats`, for arrays in one dtype whose leading axes broadcast."""
    arrays = dict(zip(named, checks.floats(**named), strict=True))
    for name, array in arrays.items():
        checks.shape(name, array, ..., *shape)
    checks.broadcast_batch(**{k: x.shape[: -len(shape)] for k, x in arrays.items()})
    return list(arrays.values())


def product(*matrices: Array) -> Array:
    """Multiplies small matrices entry by entry, which fuses and keeps all digits."""

    def times(a: Array, b: Array) -> Array:
        return functools.reduce(jnp.add, (a[:, k, None] * b[k] for k in range(len(b))))

    return functools.reduce(times, matrices)


def by_peak(x: Array) -> Array:
    """Scales the largest entry to 1, for a map that ignores scale. Keeps zero."""
    peak = lax.stop_gradient(abs(x).max(initial=0))
    return x / jnp.where(peak == 0, 1, peak)


def unit(x: Array, axis_at_zero: int = 0) -> Array:
    """Returns a vector's direction, or a coordinate axis if it has none."""
    axis = jnp.eye(len(x), dtype=x.dtype)[axis_at_zero]
    x = jnp.where((x == 0).all(), axis, by_peak(x))
    return x / jnp.sqrt((x * x.conj()).real.sum())


def perpendicular(x: Array, to: Array) -> Array:
    """Returns the direction of x's part at right angles to a unit vector.

    x is at most about 1 long. If only rounding is left of it, an axis takes its place.
    """

    def reject(x: Array) -> Array:
        return x - (x * to).sum() * to

    x = reject(x)
    lost = (x * x).sum() < (8 * jnp.finfo(x.dtype).eps) ** 2
    axis = (jnp.arange(3) == jnp.where(abs(to[1]) < 0.7, 1, 2)).astype(x.dtype)
    x = jnp.where(lost, axis, x)
    # Once more, as the first may have cancelled.
    x = reject(x / jnp.sqrt((x * x).sum()))
    return x / jnp.sqrt((x * x).sum())


def leading_column(outer: Array) -> Array:
    """Returns the unit vector q, up to its phase, from a multiple of q q^H."""
    pick = jnp.arange(len(outer)) == jnp.argmax(outer.diagonal().real)
    return unit(jnp.where(pick, outer, 0).sum(1), -1)

"""Norms that neither overflow nor underflow, and maxima that keep a NaN.

On a CPU, jax 0.10's `max` and `min` skip NaN once an array has 4096 entries, its batch
included. A reduction of several arrays at once does not. It is also one kernel, where
a plain one of over 32 entries is three or more, so it compiles faster.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

Axis = int | tuple[int, ...] | None

# Longer sums are left to XLA, which adds in a tree and so rounds less.
_SHORT = 4096


@functools.partial(jax.jit, static_argnums=(0, 2))
def _together(
    combiners: tuple[Callable[[Array, Array], Array], ...],
    arrays: Sequence[Array],
    axis: Axis = None,
) -> list[Array]:
    """Reduces arrays of one shape, each from 0 by its own function."""

    def combine(a: list[Array], b: list[Array]) -> list[Array]:
        return [fn(x, y) for fn, x, y in zip(combiners, a, b, strict=True)]

    axes = np.arange(arrays[0].ndim)[np.s_[:] if axis is None else np.ravel(axis)]
    zeros = [np.zeros((), x.dtype) for x in arrays]
    return lax.reduce(lax.stop_gradient(list(arrays)), zeros, combine, axes.tolist())


def largest(x: Array, axis: Axis = None) -> Array:
    """Returns the largest magnitude, or 0 if there is no entry. Its derivative is 0."""
    if not isinstance(x, Array):
        return abs(x).max(axis, initial=0)
    high, low = _together((lax.max, lax.min), (x, x), axis)
    return jnp.maximum(high, abs(low))


def maximum(x: Array, axis: Axis = None, initial: float | None = None) -> Array:
    """Returns `x.max(axis)`, with its derivative, or NaN where an entry is."""
    return jnp.where(jnp.isnan(x).any(axis), jnp.nan, x.max(axis, initial=initial))


def summarize(
    *, largest_of: Sequence[Array], sums_of: Sequence[Array] = ()
) -> list[Array]:
    """Returns some vectors' largest magnitudes, then others' sums, as constants."""
    if len(largest_of[0]) > _SHORT:
        return [*map(largest, largest_of), *map(jnp.sum, lax.stop_gradient(sums_of))]
    combiners = (lax.max,) * len(largest_of) + (lax.add,) * len(sums_of)
    return _together(combiners, [*map(abs, largest_of), *sums_of])


def safe_norm(x: Array, axis: Axis = None, *, keepdims: bool = False) -> Array:
    """Returns the root of the sum of squares, whose gradient at 0 is 0."""
    if axis is None and 32 < jnp.size(x) <= _SHORT:
        peak = largest(abs(x)).reshape((1,) * x.ndim)
    else:
        peak = lax.stop_gradient(jnp.max(abs(x), axis, keepdims=True, initial=0))
    squares = jnp.sum((x / jnp.where(peak == 0, 1, peak)) ** 2, axis, keepdims=True)
    norm = peak * jnp.sqrt(jnp.where(squares == 0, 1, squares))
    return norm if keepdims else norm.squeeze(axis)


def ratio(top: Any, bottom: Array) -> Array:
    """Returns `top / bottom`, or 0 where `bottom` is 0, with a finite gradient."""
    return jnp.where(bottom == 0, 0, top / jnp.where(bottom == 0, 1, bottom))

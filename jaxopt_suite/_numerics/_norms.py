"""Norms that neither overflow nor underflow, and reductions that see a NaN."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxopt_suite._core import reduce_together

Axis = int | tuple[int, ...] | None

# Longer sums are left to XLA, which adds in a tree and so rounds less.
_SHORT = 4096


def largest(x: Array, axis: Axis = None) -> Array:
    """Returns the largest magnitude, or 0 if there is no entry. Its derivative is 0."""
    if not isinstance(x, Array):
        return abs(x).max(axis, initial=0)
    high, low = reduce_together((lax.max, lax.min), (x, x), axis)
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
    return reduce_together(combiners, [*map(abs, largest_of), *sums_of])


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


def unit(x: Array, axis: Axis = -1) -> Array:
    """Scales to length 1 along an axis, and leaves a zero vector as it is."""
    norm = safe_norm(x, axis, keepdims=True)
    return x / jnp.where(norm == 0, 1, norm)


def all_finite(*trees: Any) -> Array:
    """Whether no leaf holds a NaN or an infinity."""
    tests = (jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(trees))
    return functools.reduce(jnp.logical_and, tests, jnp.array(True))


def finite_or_zero(x: Array) -> Array:
    """Replaces infinities and NaN by 0."""
    return jnp.where(jnp.isfinite(x), x, 0)

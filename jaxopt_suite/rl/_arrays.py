"""Masked means and chunked maps."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax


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
        held, start = lax.optimization_barrier((tree, start))
        part = jax.tree.map(lambda x: lax.dynamic_slice_in_dim(x, start, size), held)
        return fn(part)

    def join(x: Array) -> Array:
        whole = x[:-1].reshape((count - 1) * size, *x.shape[2:])
        return jnp.concatenate([whole, x[-1, count * size - rows :]])

    starts = jnp.minimum(jnp.arange(count) * size, rows - size)
    return jax.tree.map(join, lax.map(chunk, starts))

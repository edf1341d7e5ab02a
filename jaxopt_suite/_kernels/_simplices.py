"""Puts each row of a matrix on its simplex: the native call and its fallback."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxopt_suite._kernels._batch import batch_size, map_batch, run_batched
from jaxopt_suite._kernels._call import native_call
from jaxopt_suite._kernels._loader import Implementation
from jaxopt_suite._kernels._varying import vary_like

_BLOCK = 2**18  # entries that the fallback keeps in the cache for all its passes
_TASK = 2**15  # entries of one thread's turn

_Found = tuple[Array, Array, Array]


def simplex_thresholds(
    z: Array,
    free: Array | None,
    w: Array,
    totals: Array,
    guesses: Array,
    impl: Implementation,
) -> _Found:
    """Finds the nearest rows to `z - w` with given totals, by Newton's method.

    They are `z - w - peaks - thresholds`, with each negative entry that is not `free`
    set to 0. Measured from its peak, a small row keeps its digits. The data must be
    finite. Not differentiable.

    Returns:
        Each row's peak, its threshold, and each column's sum.
    """
    floors = z[:0] if free is None else jnp.where(free, -jnp.inf, 0).astype(z.dtype)
    return run_batched(
        impl,
        functools.partial(_native, impl=impl),
        functools.partial(map_batch, _in_blocks),
        *(z, floors, w, totals, guesses),
        parallel=functools.partial(map_batch, _whole),
    )


def _native(*operands: Array, impl: Implementation) -> _Found:
    batch, (_, n, c) = batch_size(operands), operands[0].shape
    blocks = -(-n // max(_TASK // c, 256))
    shapes = (batch, n), (batch, n), (batch, blocks, c)
    results = [jax.ShapeDtypeStruct(shape, operands[0].dtype) for shape in shapes]
    peaks, thresholds, sums = native_call("simplices", results, operands, impl)
    return peaks, thresholds, sums.sum(1)


class _Newton(NamedTuple):
    thresholds: Array
    counts: Array  # of the entries above them
    again: Array
    steps: Array


def _rows(z: Array, floors: Array, w: Array, totals: Array, guesses: Array) -> _Found:
    """Returns the peaks, the thresholds and the matrix."""
    c, peaks = z.shape[1], (z - w).max(1)
    lowest, floor = (-jnp.inf, floors) if floors.size else (-totals, 0)

    def entries(thresholds: Array) -> tuple[Array, Array]:
        unclipped = z - w - peaks[:, None] - thresholds[:, None]
        return jnp.where(unclipped > floor, unclipped, 0), unclipped > floor

    def newton(last: _Newton) -> _Newton:
        x, kept = entries(last.thresholds)
        counts = kept.astype(z.dtype).sum(1)
        change = jnp.where(counts > 0, (x.sum(1) - totals) / jnp.maximum(counts, 1), 0)
        # After one step they can only rise, and so rounding makes no cycle.
        change = jnp.where(last.steps > 0, jnp.maximum(change, 0), change)
        thresholds = jnp.maximum(last.thresholds + change, lowest)
        again = (counts != last.counts).any() & (last.steps <= c)
        return _Newton(thresholds, counts, again, last.steps + 1)

    start = jnp.clip(guesses, lowest, -totals / c)
    first = _Newton(start, jnp.full_like(totals, -1), jnp.array(True), jnp.int32(0))
    thresholds = lax.while_loop(
        lambda x: x.again, newton, vary_like(first, z)
    ).thresholds
    x, _ = entries(thresholds)
    return peaks, thresholds, x


def _whole(*operands: Array) -> _Found:
    peaks, thresholds, x = _rows(*operands)
    return peaks, thresholds, x.sum(0)


def _in_blocks(
    z: Array, floors: Array, w: Array, totals: Array, guesses: Array
) -> _Found:
    if z.size <= _BLOCK:
        return _whole(z, floors, w, totals, guesses)
    n, count = len(z), -(-z.size // _BLOCK)
    size = -(-n // count)

    def block(i: Array, found: _Found) -> _Found:
        first = jnp.minimum(i * size, n - size)  # the last may overlap

        def cut(x: Array) -> Array:
            return lax.dynamic_slice_in_dim(x, first, size) if x.size else x

        def put(whole: Array, piece: Array) -> Array:
            return lax.dynamic_update_slice_in_dim(whole, piece, first, 0)

        peaks, thresholds, x = _rows(cut(z), cut(floors), w, cut(totals), cut(guesses))
        new = first + jnp.arange(size) >= i * size
        all_peaks, all_thresholds, sums = found
        sums += jnp.where(new[:, None], x, 0).sum(0)
        return put(all_peaks, peaks), put(all_thresholds, thresholds), sums

    return lax.fori_loop(0, count, block, (totals, guesses, jnp.zeros_like(w)))

"""Loops that a batch runs together."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxopt_suite._core import cond, while_loop

# An array of this many bytes leaves room for a loop's others in a core's own cache.
_CHUNK_BYTES = 2**15
# Fewer samples than this would not repay reading a shared matrix.
_LEAST_CHUNK = 128


def where_needed(fn: Callable[..., Any]) -> Callable[..., Any]:
    """Returns `(needed, result, *args) -> fn(result, *args) if needed else result`.

    Under `vmap` it visits the samples that need it and no others, one at a time, so
    that LAPACK sees no batch. `fn` must close over no traced value.
    """

    @jax.custom_batching.custom_vmap
    def guarded(needed: Array, result: Any, *args: Any) -> Any:
        return cond(needed, lambda: fn(result, *args), lambda: result)

    @guarded.def_vmap
    def _(size: int, batched: list[Any], *operands: Any) -> tuple[Any, Any]:
        def spread(x: Array, has_axis: bool) -> Array:
            return x if has_axis else jnp.broadcast_to(x, (size, *jnp.shape(x)))

        needed, results = jax.tree.map(spread, operands[:2], tuple(batched[:2]))

        def visit(carry: tuple[Array, Any]) -> tuple[Array, Any]:
            needed, results = carry
            i = needed.argmax()
            args = jax.tree.map(
                lambda x, has_axis: x[i] if has_axis else x,
                operands[2:],
                tuple(batched[2:]),
            )
            own = guarded(needed[i], jax.tree.map(lambda x: x[i], results), *args)
            results = jax.tree.map(lambda x, new: x.at[i].set(new), results, own)
            return needed.at[i].set(False), results

        if size:
            _, results = while_loop(lambda x: x[0].any(), visit, (needed, results))
        return results, jax.tree.map(lambda _: True, results)

    return guarded


def in_chunks(fn: Callable[..., Any], sample_bytes: int) -> Callable[..., Any]:
    """Makes `vmap` on a CPU run a loop on one cache-sized chunk after another.

    Each chunk also stops with its own slowest sample, and not with the batch's.

    Args:
        fn: A function of arrays that closes over no traced value.
        sample_bytes: The size of a typical array of one sample.
    """
    chunked = jax.custom_batching.custom_vmap(fn)

    @chunked.def_vmap
    def _(size: int, batched: list[Any], *args: Any) -> tuple[Any, Any]:
        leaves, structure = jax.tree.flatten(args)
        flags = jax.tree.leaves(batched)
        own = [x for x, flag in zip(leaves, flags, strict=True) if flag]

        @jax.vmap
        def run(own: list[Array]) -> Any:
            rest = iter(own)
            merged = [
                next(rest) if f else x for x, f in zip(leaves, flags, strict=True)
            ]
            return fn(*jax.tree.unflatten(structure, merged))

        count = size // max(_CHUNK_BYTES // sample_bytes, _LEAST_CHUNK)
        if count < 2 or jax.default_backend() != "cpu":
            found = run(own)
        else:
            padding = -size % count

            def cut(x: Array) -> Array:
                x = jnp.concatenate([x, x[:padding]])
                return x.reshape(count, (size + padding) // count, *x.shape[1:])

            found = lax.map(run, [cut(x) for x in own])
            found = jax.tree.map(
                lambda x: x.reshape(size + padding, *x.shape[2:])[:size], found
            )
        return found, jax.tree.map(lambda _: True, found)

    return chunked

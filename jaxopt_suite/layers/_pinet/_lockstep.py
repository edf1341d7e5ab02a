"""A loop that a batch runs together."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxopt_suite._kernels import with_batch_rule

# An array of this many bytes leaves room for a loop's others in a core's own cache.
_CHUNK_BYTES = 2**15
# Fewer samples than this would not repay reading a shared matrix.
_LEAST_CHUNK = 128


def in_chunks(fn: Callable[..., Any], sample_bytes: int) -> Callable[..., Any]:
    """Makes `vmap` on a CPU run a loop on one cache-sized chunk after another.

    Each chunk also stops with its own slowest sample, and not with the batch's.

    Args:
        fn: A function of arrays that closes over no traced value.
        sample_bytes: The size of a typical array of one sample.
    """

    def batch(batched: Any, *args: Any) -> Any:
        leaves, structure = jax.tree.flatten(args)
        flags = jax.tree.leaves(batched)
        own = [x for x, flag in zip(leaves, flags, strict=True) if flag]
        size = len(own[0])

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
        return found

    return with_batch_rule(fn, batch)

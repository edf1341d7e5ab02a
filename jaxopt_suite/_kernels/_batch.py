"""The rule for `vmap` of kernels that solve whole problems, one for each batch element.

Every operand of such a kernel has a leading axis: the batch, or 1 if all share it.
Every result has the batch.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxopt_suite._kernels._call import dispatch
from jaxopt_suite._kernels._loader import Implementation
from jaxopt_suite._kernels._shards import may_be_sharded, on_shards


def batch_size(operands: Any) -> int:
    """Returns the length of the leading axes that are not 1, or 1."""
    return next((len(x) for x in jax.tree.leaves(operands) if len(x) != 1), 1)


def map_batch(fn: Callable[..., Any], *operands: Any) -> Any:
    """Applies a function of one problem to a batch.

    A CPU loops: each problem stays in the cache and stops by itself, and batched LAPACK
    calls can deadlock XLA there. Other devices take the batch at once.
    """
    leaves, structure = jax.tree.flatten(operands)
    own = [None if len(x) == 1 else x for x in leaves]

    def one(own: list[Any]) -> Any:
        merged = (x[0] if y is None else y for x, y in zip(leaves, own, strict=True))
        return fn(*jax.tree.unflatten(structure, merged))

    if batch_size(leaves) == 1:
        return jax.tree.map(lambda x: x[None], one(own))
    if jax.default_backend() == "cpu":  # and spare the time to trace both
        return lax.map(one, own)
    return lax.platform_dependent(
        own, cpu=lambda own: lax.map(one, own), default=jax.vmap(one)
    )


def map_chunks(fn: Callable[..., Any], most: int, *operands: Array) -> Any:
    """Applies a function of a batch to at most `most` of its elements at a time."""
    total = batch_size(operands)
    if total <= most:
        return fn(*operands)
    chunks = -(-total // most)
    size = -(-total // chunks)

    def solve(start: Array) -> Any:
        cut = functools.partial(
            lax.dynamic_slice_in_dim, start_index=start, slice_size=size
        )
        return fn(*(x if len(x) == 1 else cut(x) for x in operands))

    def join(x: Array) -> Array:
        whole = x[:-1].reshape((chunks - 1) * size, *x.shape[2:])
        return jnp.concatenate([whole, x[-1, chunks * size - total :]])

    starts = jnp.minimum(size * jnp.arange(chunks), total - size)  # the last overlaps
    return jax.tree.map(join, lax.map(solve, starts))


def _with_one_axis(batch_fn: Callable[..., Any]) -> Callable[..., Any]:
    """Returns a function of a batch, for which `vmap` only makes the batch longer."""

    @jax.custom_batching.custom_vmap
    def kernel(*operands: Any) -> Any:
        return on_shards(batch_fn, 1, *operands)

    @kernel.def_vmap
    def _(size: int, batched: Any, *operands: Any) -> tuple[Any, Any]:
        flags = tuple(batched)
        pairs = zip(jax.tree.leaves(operands), jax.tree.leaves(flags), strict=True)
        inner = next((x.shape[has] for x, has in pairs if x.shape[has] != 1), 1)

        def merge(x: Array, has: bool) -> Array:
            if not has and len(x) == 1:
                return x
            shape = x.shape[1 + has :]
            whole = jnp.broadcast_to(x, (size, inner, *shape))
            return whole.reshape(size * inner, *shape)

        outputs = kernel(*jax.tree.map(merge, operands, flags))
        outputs = jax.tree.map(lambda x: x.reshape(size, inner, *x.shape[1:]), outputs)
        return outputs, jax.tree.map(lambda _: True, outputs)

    return kernel


def run_batched(
    impl: Implementation,
    native: Callable[..., Any],
    fallback: Callable[..., Any],
    *operands: Any,
    parallel: Callable[..., Any] | None = None,
) -> Any:
    """Applies a kernel to one problem, so that `vmap` still makes one call."""
    kernel = _with_one_axis(
        functools.partial(dispatch, impl, native, fallback, parallel)
    )
    outputs = kernel(*jax.tree.map(lambda x: x[None], operands))
    return jax.tree.map(lambda x: x[0], outputs)


def run_looped(fn: Callable[..., Any], *operands: Any) -> Any:
    """Calls pure JAX on one problem, so that `vmap` becomes `map_batch`."""
    fallback = functools.partial(map_batch, fn)
    return run_batched(Implementation(), fallback, fallback, *operands)


def with_batch_rule(fn: Callable[..., Any], batch_fn: Callable[..., Any]) -> Any:
    """Returns `fn`, whose `vmap` is `batch_fn(batched, *operands)` on each device.

    `batched` says of each leaf whether it starts with the batch's axis, as results do.
    Both functions must close over no traced value.
    """
    function = jax.custom_batching.custom_vmap(fn)

    def with_flags(*operands: Any) -> Any:
        size = batch_size(operands)
        batched = jax.tree.map(lambda x: len(x) == size, operands)
        operands = jax.tree.map(lambda x: x if len(x) == size else x[0], operands)
        return batch_fn(batched, *operands)

    @function.def_vmap
    def _(size: int, batched: Any, *operands: Any) -> tuple[Any, Any]:
        batched = tuple(batched)
        if may_be_sharded(operands):
            operands = jax.tree.map(
                lambda x, has: x if has else jnp.expand_dims(x, 0), operands, batched
            )
            found = _with_one_axis(with_flags)(*operands)
        else:
            found = batch_fn(batched, *operands)
        return found, jax.tree.map(lambda _: True, found)

    return function

"""Runs a function of a batch on each device's own part of it.

Left to XLA, a custom call or a loop over the elements would gather the whole batch on
every device. The mesh's axes must be Auto here, as they are inside `_core.jit`.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.custom_partitioning import (
    ArrayMapping,
    SdyShardingRule,
    custom_partitioning,
)
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec


def mesh_of(tree: Any) -> AbstractMesh:
    """Returns the context's mesh, or else that of the arrays. It may be empty."""
    mesh = jax.sharding.get_abstract_mesh()
    meshes = (jax.typeof(x).sharding.mesh for x in jax.tree.leaves(tree))
    return next((x for x in meshes if not x.empty), mesh) if mesh.empty else mesh


def may_be_sharded(tree: Any) -> bool:
    """Whether XLA may divide these arrays among devices."""
    mesh = mesh_of(tree)
    return not mesh.manual_axes and math.prod(mesh.axis_sizes) > 1


def _rule(operands: list[Any], ranks: list[int], results: list[Any]) -> SdyShardingRule:
    """Names the batch's axes alike in all arrays, and lets no other be divided."""
    whole: list[str] = []

    def factors(x: Any, rank: int) -> ArrayMapping:
        names = []
        for axis, size in enumerate(x.shape):
            shared = axis >= rank or size == 1
            whole.extend([f"own{len(whole)}"] * shared)
            names.append(whole[-1] if shared else f"batch{axis}")
        return ArrayMapping(*names)

    mappings = (
        tuple(map(factors, operands, ranks)),
        tuple(factors(x, max(ranks)) for x in results),
    )
    return SdyShardingRule(*mappings, need_replication_factors=tuple(whole))


def on_shards(fn: Callable[..., Any], ranks: Any, *operands: Any) -> Any:
    """Calls `fn(*operands)`, which must treat the elements of a batch apart.

    The call has no derivative, and no rule for `vmap`.

    Args:
        fn: Closes over no traced value. Each result starts with all the batch's axes.
        ranks: A prefix of the operands, which says with how many of the batch's axes a
            leaf starts. Where all elements share it, an axis may have the length 1.
        *operands: Pytrees of arrays.
    """
    if not may_be_sharded(operands):
        return fn(*operands)
    whole = jax.jit(lambda *operands: fn(*operands))
    traced, shapes = jax.make_jaxpr(whole, return_shape=True)(*operands)
    results = [x for x in jax.tree.leaves(shapes) if x.size]
    if traced.effects or not results:  # a progress bar counts for all devices
        return whole(*operands)
    ranks = jax.tree.leaves(jax.tree.broadcast(ranks, operands))
    leaves, structure = jax.tree.flatten(operands)
    # XLA cannot divide an empty array, so only its batch's axes cross.
    tails = [
        None if x.size else x.shape[r:] for x, r in zip(leaves, ranks, strict=True)
    ]
    given = [
        x if x.size else jnp.zeros(x.shape[:r], x.dtype)
        for x, r in zip(leaves, ranks, strict=True)
    ]
    x64 = jax.dtypes.result_type(float).itemsize == 8

    def run(*arrays: Any) -> list[Any]:
        leaves = [
            x if tail is None else jnp.zeros(x.shape + tail, x.dtype)
            for x, tail in zip(arrays, tails, strict=True)
        ]
        found = whole(*structure.unflatten(leaves))
        return [x for x in jax.tree.leaves(found) if x.size]

    def on_device(*arrays: Any) -> list[Any]:  # is traced while XLA compiles
        with jax.sharding.use_abstract_mesh(AbstractMesh((), ())), jax.enable_x64(x64):
            return run(*arrays)

    def partition(mesh: Any, arrays: Any, found: Any) -> Any:
        names = [*found[0].sharding.spec, *max(ranks) * [None]]

        def sharding(x: Any, rank: int) -> NamedSharding:
            own = (names[k] if x.shape[k] != 1 else None for k in range(rank))
            return NamedSharding(mesh, PartitionSpec(*own))

        outputs = [sharding(x, max(ranks)) for x in found]
        return mesh, on_device, outputs, tuple(map(sharding, arrays, ranks))

    call = custom_partitioning(run)
    call.def_partition(partition, sharding_rule=_rule(given, ranks, results))
    found = iter(call(*given))
    return jax.tree.map(
        lambda x: next(found) if x.size else jnp.zeros(x.shape, x.dtype), shapes
    )

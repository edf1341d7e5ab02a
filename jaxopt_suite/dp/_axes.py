"""Scenarios that lie on several devices."""

from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.core
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxopt_suite._core import checks
from jaxopt_suite._kernels import vary_like

_AXIS = "scenarios"


def checked_axis(axis_name: Any) -> Hashable | None:
    """Accepts None, or the name of an axis that is mapped where the call is made."""
    if axis_name is not None:
        try:
            hash(axis_name)
            lax.axis_size(axis_name)
        except (NameError, TypeError):
            raise ValueError(
                "axis_name must name an axis of an enclosing shard_map, pmap or vmap, "
                f"got {axis_name!r}."
            ) from None
    return axis_name


def sum_over(x: Array, axis_name: Hashable | None) -> Array:
    """Sums over the last axis, and over the mapped one if there is one."""
    total = x.sum(-1, dtype=x.dtype)
    return total if axis_name is None else lax.psum(total, axis_name)


def checked_mesh(devices: Any) -> Mesh | None:
    """Returns a mesh with one axis over a user's devices, or None for None."""
    return checks.mesh("devices", devices, _AXIS)


def placed(rows: Any, mesh: Mesh | None) -> Any:
    """Moves arrays that lie on another mesh, which `shard_map` would refuse."""

    def place(x: Any) -> Any:
        if mesh is None or not isinstance(x, Array) or isinstance(x, jax.core.Tracer):
            return x
        if not isinstance(x.sharding, NamedSharding):
            return x
        spec = PartitionSpec() if len(x) % mesh.size else PartitionSpec(_AXIS)
        return jax.device_put(x, NamedSharding(mesh, spec))

    return jax.tree.map(place, rows)


def spread(fn: Callable[[Any], Any], rows: Any, mesh: Mesh | None) -> Any:
    """Returns `fn(rows)`, for a function that treats each leading index by itself.

    Each device takes a run of the rows, and all get the whole result.
    """
    if mesh is None:
        return fn(rows)
    count = len(jax.tree.leaves(rows)[0])

    def padded(x: Array) -> Array:
        spare = -count % mesh.size
        return jnp.concatenate([x, x[-1:].repeat(spare, 0)]) if spare else x

    spec = PartitionSpec(_AXIS)
    found = jax.shard_map(
        lambda own: vary_like(fn(own), own), mesh=mesh, in_specs=spec, out_specs=spec
    )(jax.tree.map(padded, rows))
    found = lax.with_sharding_constraint(found, NamedSharding(mesh, PartitionSpec()))
    return jax.tree.map(lambda x: x[:count], found)

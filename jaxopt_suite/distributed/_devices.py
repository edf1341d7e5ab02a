"""Running over nodes that are simulated on one device, or spread over several."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
from jax import lax
from jax.sharding import Mesh, PartitionSpec

from jaxopt_suite._core import checks

AXIS = "nodes"
OWN, SHARED = PartitionSpec(AXIS), PartitionSpec()


def mesh_of(devices: Any) -> Mesh | None:
    """Returns the mesh of a sequence of devices, or None for a simulation."""
    return checks.mesh("devices", devices, AXIS)


def check_even(mesh: Mesh | None, count: int, what: str) -> None:
    """Refuses a number of nodes that the devices cannot share."""
    if mesh is not None and count % mesh.size:
        raise ValueError(
            f"devices must share the {count} {what} evenly, got {mesh.size} devices."
        )


def total(tree: Any, mesh: Mesh | None) -> Any:
    """Adds up what each device holds."""
    return tree if mesh is None else lax.psum(tree, AXIS)


def on_devices(
    fn: Callable[[Any, Any], tuple[Any, Any]], mesh: Mesh | None, own: Any, shared: Any
) -> tuple[Any, Any]:
    """Calls `fn(own, shared)`, where arrays of `own` are split along their first axis.

    It must return such a pair of arrays too.
    """
    if mesh is None:
        return fn(own, shared)
    arrays, rest = eqx.partition((own, shared), eqx.is_array)
    # With check_vma on, jax.grad would sum the nodes' gradients in a shared point.
    return jax.shard_map(
        lambda arrays: fn(*eqx.combine(arrays, rest)),
        mesh=mesh,
        in_specs=((OWN, SHARED),),
        out_specs=(OWN, SHARED),
        check_vma=False,
    )(arrays)

"""Nodes or clients: their data, and running them on one device or on several."""

from collections.abc import Callable, Sequence
from typing import Any

import equinox as eqx
import jax
import numpy as np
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


def stack_nodes(parts: Sequence[Any]) -> tuple[Any, np.ndarray]:
    """Stacks the data of nodes that hold unequal numbers of rows, on the host.

    Args:
        parts: For each node, a pytree of arrays with its rows along the first axis. A
            node may have no rows.

    Returns:
        One such pytree, padded with zeros and with the nodes as a new first axis, and
        booleans of shape (nodes, rows) that are false for the padding.

    Examples:
        >>> import numpy as np
        >>> from jaxopt_suite import distributed
        >>> rows, present = distributed.stack_nodes([np.array([7, 8]), np.array([9])])
        >>> print(rows.tolist(), present.tolist())
        [[7, 8], [9, 0]] [[True, True], [True, False]]
    """
    checks.instance("parts", parts, Sequence, "a list with the data of each node")
    if not parts:
        raise ValueError("parts must hold the data of at least one node, got none.")
    for leaves in zip(*map(jax.tree.leaves, parts), strict=False):
        frames = {f"parts[{i}]": x for i, x in enumerate(leaves) if np.ndim(x) == 2}
        checks.same_order(**frames)
    parts = [jax.tree.map(np.asarray, checks.data("parts", part)) for part in parts]
    counts = [leading_size(f"parts[{i}]", part, "rows") for i, part in enumerate(parts)]
    first = jax.tree.map(lambda x: x[:0], parts[0])
    for i, part in enumerate(parts):
        no_rows = jax.tree.map(lambda x: x[:0], part)
        checks.same_shapes(
            f"parts[{i}], apart from its rows,", no_rows, "parts[0]", first
        )
    rows = max(*counts, 1)

    def stack(*leaves: np.ndarray) -> np.ndarray:
        stacked = np.zeros(
            (len(leaves), rows, *leaves[0].shape[1:]), np.result_type(*leaves)
        )
        for target, leaf in zip(stacked, leaves, strict=True):
            target[: len(leaf)] = leaf
        return stacked

    return jax.tree.map(stack, *parts), np.arange(rows) < np.array(counts)[:, None]


def leading_size(name: str, tree: Any, what: str) -> int:
    """Returns the length of the first axis, which all leaves must share."""
    shapes = [np.shape(leaf) for leaf in jax.tree.leaves(tree)]
    if not shapes or not all(shapes) or len({shape[0] for shape in shapes}) > 1:
        raise ValueError(
            f"{name} must hold arrays with the same number of {what} along their first "
            f"axis, got the shapes {shapes}."
        )
    return shapes[0][0]

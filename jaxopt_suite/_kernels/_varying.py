"""Keeps `shard_map`'s record of which values differ between devices."""

from typing import Any, TypeVar

import jax
import jax.core
from jax import lax

Tree = TypeVar("Tree")


def in_shard_map() -> bool:
    """Whether the caller is being traced for one device of a mesh."""
    return bool(jax.sharding.get_abstract_mesh().manual_axes)


def _varying_axes(tree: Any) -> set[Any]:
    """The leaves are values, or the types of values."""
    types = (
        x if isinstance(x, jax.core.ShapedArray) else jax.typeof(x)
        for x in jax.tree.leaves(tree)
    )
    return set().union(*(x.manual_axis_type.varying for x in types))


def vary_like(tree: Tree, *references: Any) -> Tree:
    """Marks `tree` as varying over every mesh axis that some reference varies over.

    A loop's first carry needs this, to match the later ones. So does the result of a
    custom call, which JAX types as equal on all devices: a wrong `out_specs` would
    pass, and silently keep one shard. Outside `shard_map` it does nothing.
    """
    if not in_shard_map():
        return tree
    axes = _varying_axes(references)

    def cast(leaf: Any) -> Any:
        missing = tuple(sorted(axes - _varying_axes(leaf), key=str))
        return lax.pcast(leaf, missing, to="varying") if missing else leaf

    return jax.tree.map(cast, tree)

"""Steps and states for parameters that are sharded, on Auto and on Explicit axes.

A step is written for one device, and `partitioned` hands it to XLA's partitioner on
either kind of mesh. Under `jit` an Auto axis does not show which way a leaf is sharded,
so `spread` and `on_shards` go by the mesh alone.
"""

import math
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec
from jax.typing import DTypeLike

from jaxopt_suite._kernels import mesh_of


def _mesh(tree: Any) -> AbstractMesh | None:
    """Returns the mesh over which the arrays may be sharded, if there is one."""
    mesh = mesh_of([x for x in jax.tree.leaves(tree) if isinstance(x, jax.Array)])
    return mesh if mesh.auto_axes or mesh.explicit_axes else None


def _spec(x: Any) -> PartitionSpec:
    return jax.typeof(x).sharding.spec


def sharded_like(tree: Any, like: Any, *, insist: bool = False) -> Any:
    """Gives each leaf the sharding of the one in its place in `like`.

    On Auto axes, a leaf that was computed in another layout keeps that unless we
    `insist`.
    """
    mesh = _mesh(like)
    if mesh is None:
        return tree

    def place(x: Array, other: Array) -> Array:
        if not (isinstance(x, jax.core.Tracer) or isinstance(other, jax.core.Tracer)):
            on_mesh = isinstance(getattr(other, "sharding", None), NamedSharding)
            return jax.device_put(x, other.sharding) if on_mesh else x
        if mesh.explicit_axes:
            x = jax.sharding.reshard(x, NamedSharding(mesh, _spec(other)))
        if not (mesh.auto_axes and jnp.ndim(x)):
            return x
        # The partitioner shards a select's operands like the first. XLA then drops it.
        other = lax.stop_gradient(other).astype(x.dtype)
        return jnp.where(False, other, x) if insist else jnp.where(True, x, other)

    return jax.tree.map(place, tree, like)


def replicated(tree: Any) -> Any:
    """Gathers the leaves along Explicit axes, on which they could not be flattened."""
    mesh = _mesh(tree)
    if mesh is None or not mesh.explicit_axes:
        return tree
    whole = NamedSharding(mesh, PartitionSpec())

    def gather(x: Any) -> Any:
        if not isinstance(x, jax.Array) or not any(_spec(x)):
            return x
        if isinstance(x, jax.core.Tracer):
            return jax.sharding.reshard(x, whole)
        return jax.device_put(x, NamedSharding(x.sharding.mesh, whole.spec))  # type: ignore

    return jax.tree.map(gather, tree)


def partitioned(
    fn: Callable[..., Any], like: Any, *args: Any, insist: bool = False
) -> Any:
    """Returns `fn(*args)`, which has the structure of `like`, sharded as that is.

    `fn` must close over no array, as that would keep the type of an Explicit mesh.
    """
    if _mesh((like, args)) is None:
        return fn(*args)
    like = jax.tree.map(jnp.asarray, like)
    return sharded_like(_in_auto_mode(fn, like, args), like, insist=insist)


@eqx.filter_jit
def _in_auto_mode(fn: Callable[..., Any], like: Any, args: tuple[Any, ...]) -> Any:
    arrays, rest = eqx.partition(args, eqx.is_array)
    mesh = _mesh((like, args))
    assert mesh is not None

    def run(arrays: Any) -> Any:
        return fn(*eqx.combine(arrays, rest))

    with jax.sharding.use_abstract_mesh(mesh):
        if not mesh.explicit_axes:
            return run(arrays)
        specs = jax.tree.map(_spec, like)
        axes: Any = mesh.explicit_axes
        return jax.sharding.auto_axes(run, axes=axes, out_sharding=specs)(arrays)


def _dealt(x: Array, axes: Sequence[int]) -> PartitionSpec | None:
    """Gives each Auto axis of the mesh to the first of `axes` that it divides."""
    mesh = _mesh(x)
    if mesh is None:
        return None
    lengths = list(x.shape)
    names: list[tuple[Any, ...]] = [()] * x.ndim
    for name in mesh.auto_axes:
        size = mesh.shape[name]
        axis = next((i for i in axes if lengths[i] % size == 0), None)
        if size > 1 and axis is not None:
            lengths[axis] //= size
            names[axis] += (name,)
    return PartitionSpec(*(x or None for x in names)) if any(names) else None


def _constrained(x: Array, spec: PartitionSpec | None) -> Array:
    mesh = _mesh(x)
    if spec is None or mesh is None or not mesh.auto_axes:
        return x
    return lax.with_sharding_constraint(x, NamedSharding(mesh, spec))


def spread(x: Array, axes: Sequence[int]) -> Array:
    """Shares an array among all devices, by the first of `axes` that they divide."""
    return _constrained(x, _dealt(x, axes))


def by_rows(x: Array) -> Array:
    """Shares stacked matrices among all devices by rows, or else by layers."""
    return spread(x, rows_first(x))


def rows_first(x: Array) -> list[int]:
    return [x.ndim - 2, *range(x.ndim - 2)]


def gathered(x: Array) -> Array:
    """Gives every device the whole array."""
    return _constrained(x, PartitionSpec())


def whole_rows(x: Array) -> Array:
    """Keeps the last axis on one device, and leaves the others to the partitioner."""
    free = [PartitionSpec.UNCONSTRAINED] * (x.ndim - 1)
    return _constrained(x, PartitionSpec(*free, None))


def num_devices(x: Array) -> int:
    """Returns the number of devices among which `spread` would share."""
    mesh = _mesh(x)
    return 1 if mesh is None else math.prod(mesh.shape[x] for x in mesh.auto_axes)


def on_shards(
    fn: Callable[..., Any], axes: Sequence[int], arrays: Sequence[Array], *whole: Any
) -> Any:
    """Returns `fn(*arrays, *whole)`, where entries along `axes` are independent.

    The arrays and the results have those axes in common. The partitioner would gather
    the operand of an FFT or of `top_k`, so each device calls `fn` on its own part.
    """
    mesh, spec = _mesh(arrays[0]), _dealt(arrays[0], axes)
    if mesh is None or spec is None:
        return fn(*arrays, *whole)
    spec = PartitionSpec(*spec[: max(axes) + 1])
    return jax.shard_map(
        fn,
        mesh=mesh,
        in_specs=(*[spec] * len(arrays), *[PartitionSpec()] * len(whole)),
        out_specs=spec,
        axis_names=set(mesh.auto_axes),
    )(*arrays, *whole)


class Slot(NamedTuple):
    """An array of the state whose shape is not its parameter's.

    Attributes:
        shape: Its shape.
        dtype: Its dtype.
        sources: For each of its axes, the parameter's axes whose sharding it takes.
            What does not divide one axis goes to the next that has sources.
        fill: Its first value.
    """

    shape: tuple[int, ...]
    dtype: DTypeLike
    sources: tuple[tuple[int, ...], ...]
    fill: Any = 0

    def spec(self, parameter: PartitionSpec, mesh: Any) -> PartitionSpec:
        found, used = [], set()
        for length, sources in zip(self.shape, self.sources, strict=True):
            entries = [parameter[i] for i in sources if i < len(parameter)]
            names = []
            for name in jax.tree.leaves(entries):
                size = mesh.shape.get(name, 1)
                if name not in used and length % size == 0:
                    length //= size
                    names.append(name)
                    used.add(name)
            found.append(tuple(names) or None)
        return PartitionSpec(*found)


def is_variable(node: Any) -> bool:
    """Whether a node is a Flax NNX variable. Without Flax imported there is none."""
    nnx = sys.modules.get("flax.nnx")
    return nnx is not None and isinstance(node, nnx.Variable)


def _sharding(leaf: Any) -> Any:
    traced = isinstance(leaf, jax.core.Tracer)
    return jax.typeof(leaf).sharding if traced else getattr(leaf, "sharding", None)


def _allocate(leaf: Any, slot: Slot | None) -> Array | None:
    if slot is None:
        return None
    own = _sharding(leaf)
    if not isinstance(own, NamedSharding) or own.mesh.empty:
        return jnp.full(slot.shape, slot.fill, slot.dtype)
    sharding = NamedSharding(own.mesh, slot.spec(own.spec, own.mesh))
    if not isinstance(own.mesh, AbstractMesh):
        values = np.broadcast_to(np.asarray(slot.fill, slot.dtype), slot.shape)
        return jax.make_array_from_callback(
            slot.shape, sharding, lambda i: values[i].copy()
        )
    full = jnp.full(slot.shape, slot.fill, slot.dtype)
    return jax.sharding.reshard(full, sharding) if own.mesh.explicit_axes else full


def _annotated(variable: Any, slot: Slot | None) -> Any:
    """Rewrites the annotation by which `nnx.Optimizer` shards a variable's state."""
    metadata = variable.get_metadata()
    names = metadata.get("optimizer_sharding", metadata.get("out_sharding"))
    if slot is None or not names:
        return variable
    if isinstance(names, NamedSharding):
        spec = slot.spec(names.spec, names.mesh)
        new = NamedSharding(names.mesh, spec)
    else:
        # This turns logical names into those of the mesh.
        named = variable.replace(out_sharding=names)
        spec = sys.modules["flax.nnx"].get_partition_spec(named).get_value()
        mesh = metadata.get("mesh") or jax.sharding.get_abstract_mesh()
        new = tuple(slot.spec(spec, mesh))
    keys = {"optimizer_sharding", "out_sharding"} & set(metadata)
    return variable.replace(**dict.fromkeys(keys, new))


def _is_partitioned(node: Any) -> bool:
    """Whether a node is a Linen parameter with the names of its axes."""
    return hasattr(type(node), "unbox") and hasattr(node, "names")


def _renamed(box: Any, slot: Slot | None) -> Any:
    """Rewrites the names from which `flax.linen.get_sharding` shards a state."""
    if slot is None:
        return box
    mesh = box.mesh or jax.sharding.get_abstract_mesh()
    names = slot.spec(PartitionSpec(*box.names), mesh)
    if hasattr(box, "rules"):  # logical names cannot share an axis
        names = (x[0] if isinstance(x, tuple) else x for x in names)
    return box.replace(names=tuple(names))


def allocate(params: Any, slots: Sequence[Slot | None]) -> Any:
    """Returns a tree like the parameters with a slot's array, or None, for each."""
    remaining = iter(slots)

    def for_node(node: Any) -> Any:
        own = [next(remaining) for _ in jax.tree.leaves(node)]
        arrays = map(_allocate, jax.tree.leaves(node), own)
        made = jax.tree.unflatten(jax.tree.structure(node), arrays)
        if len(own) != 1 or not is_boxed(node):
            return made
        return (_annotated if is_variable(node) else _renamed)(made, own[0])

    def is_boxed(node: Any) -> bool:
        return is_variable(node) or _is_partitioned(node)

    return jax.tree.map(for_node, params, is_leaf=is_boxed)


def restructured(tree: Any, like: Any) -> Any:
    """Moves leaves into the nodes of `like`, which `allocate` may have annotated."""
    leaves = jax.tree.leaves(tree, is_leaf=lambda x: x is None)
    return jax.tree.structure(like, is_leaf=lambda x: x is None).unflatten(leaves)

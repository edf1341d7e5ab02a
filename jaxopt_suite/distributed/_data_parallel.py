"""A data-parallel training step in which the optimizer alone communicates."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxopt_suite._core import checks
from jaxopt_suite._numerics import all_finite, apply_gradients
from jaxopt_suite.distributed._agreement import (
    check_agreement,
    kept_unless,
    merged,
    regrouped,
)
from jaxopt_suite.optimizers._sharding import sharded_like

# Takes what workers share, what each owns, and a batch. Returns the first two, then a
# loss that they share and an output of each.
_Worker = Callable[[Any, Any, Any], tuple[Any, Any, Array, Any]]


class DataParallel(NamedTuple):
    """The functions that `demo_data_parallel` builds.

    Attributes:
        init: `init(params)` returns `(params, state)`, placed on the workers. Each leaf
            of the optimizer's state has a leading axis of workers, and a checkpoint
            needs all of it. Every process must pass the same parameters. With
            `has_state` it is `init(params, model_state)`, and `state` is the pair of
            the optimizer's state and the model's. `init(params, resume=state)` goes on
            from the state of any number of workers, and its model state replaces a
            `model_state` that is also given.
        step: `step(params, state, batch)` returns `(params, state, loss)`, with the
            mean of the workers' losses. With `has_aux` the last is `(loss, aux)`, and
            `aux` has a leading axis of workers. Each leaf of the batch is split evenly
            along its first axis. It is compiled already.
        shard: `shard(batch)` places this process's part of a batch on its workers.
            With one process and no `mesh` this is optional.
    """

    init: Callable[..., tuple[Any, Any]]
    step: Callable[[Any, Any, Any], tuple[Any, Any, Any]]
    shard: Callable[[Any], Any]


def _devices(num_workers: int | None, devices: Any) -> Any:
    if devices is not None:
        return devices
    if num_workers is None:
        return jax.devices()
    count = checks.count("num_workers", num_workers, least=1)
    if count > jax.device_count():
        raise ValueError(
            f"num_workers must be at most the {jax.device_count()} devices, got "
            f"{count}. method='vmap' simulates any number on one."
        )
    return jax.devices()[:count]


def _checked_mesh(mesh: Any, axis_name: str, method: str, *others: Any) -> Mesh:
    checks.instance("mesh", mesh, Mesh, "a jax.sharding.Mesh")
    if axis_name not in mesh.axis_names:
        raise ValueError(
            f"mesh must have the workers' axis {axis_name!r}, got {mesh.axis_names}."
        )
    if method != "shard_map" or any(x is not None for x in others):
        raise ValueError(
            "mesh must be None with num_workers, devices or a method other than "
            f"'shard_map', got {mesh}."
        )
    return mesh


def _spec(leaf: Any, mesh: Mesh, axis_name: str) -> PartitionSpec:
    """Returns how a leaf is sharded within a worker: as it came, if on this mesh."""
    own = getattr(leaf, "sharding", None)
    if not isinstance(own, NamedSharding) or own.mesh.axis_names != mesh.axis_names:
        return PartitionSpec()
    axes = (set(jax.tree.leaves(entry)) for entry in own.spec)
    return PartitionSpec(
        *(None if axis_name in x else e for x, e in zip(axes, own.spec, strict=True))
    )


def _placed(tree: Any, mesh: Mesh, axis_name: str) -> Any:
    """Gives each worker a copy."""
    shardings = jax.tree.map(
        lambda x: NamedSharding(mesh, _spec(x, mesh, axis_name)), tree
    )
    try:
        return jax.device_put(tree, shardings)
    except AssertionError as error:  # JAX compares the processes' values
        raise ValueError(
            "params must be equal in all processes, as no step brings them together, "
            "got different ones. Draw them from one key."
        ) from error


def _checked_params(params: Any) -> Any:
    if others := jax.tree.leaves(checks.parameters("params", params)[1]):
        raise TypeError(
            f"params must hold float arrays alone, got a model with {others[0]!r}. "
            "Split it by `params, rest = eqx.partition(model, "
            "eqx.is_inexact_array)`, and call `eqx.combine` in loss_fn."
        )
    return jax.tree.map_with_path(
        lambda path, x: checks.real_array(f"params{jax.tree_util.keystr(path)}", x),
        params,
    )


def _stacked(state: Any, count: int, mesh: Mesh | None, axis_name: str) -> Any:
    """Gives an optimizer's fresh state a leading axis of workers."""

    def stack(state: Any) -> Any:
        return jax.tree.map(
            lambda x: jnp.broadcast_to(x, (count, *jnp.shape(x))), state
        )

    if mesh is None:
        return jax.jit(stack)(state)
    shardings = jax.tree.map(
        lambda x: NamedSharding(
            mesh, PartitionSpec(axis_name, *_spec(x, mesh, axis_name))
        ),
        state,
    )
    return jax.jit(stack, out_shardings=shardings)(state)


def _both_states(resume: Any, optimizer: Any, params: Any) -> tuple[Any, Any]:
    """Splits a checkpoint into the optimizer's state and the model's."""
    structure = jax.tree.structure(resume)
    # The state of a chain of two is a pair too.
    alone = structure == jax.tree.structure(jax.eval_shape(optimizer.init, params))
    if alone or not isinstance(resume, tuple | list) or len(resume) != 2:
        got = "the optimizer's state alone" if alone else structure
        raise ValueError(
            "resume must be the pair (optimizer_state, model_state) with has_state, as "
            f"step returns it, got {got}."
        )
    return resume[0], resume[1]


def _resumed(stored: Any, fresh: Any) -> Any:
    """Returns a stored optimizer state for the workers of a fresh one."""
    leaves, structure = jax.tree.flatten_with_path(fresh)
    given = jax.tree.leaves(stored)
    if len(given) != len(leaves):
        raise ValueError(
            f"resume must be a state of this optimizer, with {len(leaves)} arrays, got "
            f"{len(given)}."
        )
    workers = np.shape(given[0])[:1] if given else ()

    def resume(old: Any, pair: tuple[Any, Array]) -> Array:
        path, new = pair
        name = f"resume{jax.tree_util.keystr(path)}"
        shape = *(workers or ["workers"]), *new.shape[1:]
        checks.shape(name, old, *shape, because="with an axis of workers")
        values = regrouped(np.asarray(old), len(new)).astype(new.dtype)
        return jax.make_array_from_callback(new.shape, new.sharding, values.__getitem__)

    return structure.unflatten(map(resume, given, leaves))


def _check_split(name: str, tree: Any, count: int, *, exactly: bool = False) -> None:
    for path, leaf in jax.tree.leaves_with_path(tree):
        rows = np.shape(leaf)[0] if np.ndim(leaf) else 0
        if rows == 0 or (rows != count if exactly else rows % count):
            wanted = "one entry" if exactly else "equally many entries"
            raise ValueError(
                f"{name}{jax.tree_util.keystr(path)} must have {wanted} for each of "
                f"{count} workers along its first axis, got shape {np.shape(leaf)}."
            )


def _local_rows(mesh: Mesh, axis_name: str, leaf: Any) -> Array:
    """A worker's devices share its rows, unless those are too few, as its key is."""
    others = (name for name in mesh.axis_names if name != axis_name)
    even = len(leaf) % mesh.local_mesh.size == 0
    spec = PartitionSpec((axis_name, *others) if even else axis_name)
    return jax.make_array_from_process_local_data(NamedSharding(mesh, spec), leaf)


def _worker(
    loss_fn: Any, optimizer: Any, has_aux: bool, has_state: bool, axis_name: str
) -> _Worker:
    def outputs(params: Any, model_state: Any, batch: Any) -> tuple[Array, Any]:
        if not has_state:
            found = loss_fn(params, batch)
            loss, aux = _pair(found, "(loss, aux)") if has_aux else (found, None)
            return loss, (None, aux)
        form = "(loss, (model_state, aux))" if has_aux else "(loss, model_state)"
        loss, rest = _pair(loss_fn(params, model_state, batch), form)
        return loss, _pair(rest, form) if has_aux else (rest, None)

    def step(shared: Any, state: Any, batch: Any) -> tuple[Any, Any, Array, Any]:
        params, model_state = shared
        gradient_fn = jax.value_and_grad(outputs, has_aux=True)
        (loss, (model_state, aux)), grads = gradient_fn(params, model_state, batch)
        # The loss travels anyway, and tells of a gradient that is not finite.
        loss = lax.pmean(jnp.where(all_finite(loss, grads), loss, jnp.nan), axis_name)
        finite = jnp.isfinite(loss)
        grads = jax.tree.map(lambda x: jnp.where(finite, x, jnp.nan), grads)
        params, new = apply_gradients(optimizer, params, state, grads)
        model_state = jax.tree.map(lambda x: merged(x, axis_name), model_state)
        found = kept_unless(finite, ((params, model_state), new), (shared, state))
        return *found, loss, aux

    return step


def _pair(found: Any, form: str) -> tuple[Any, Any]:
    if not isinstance(found, tuple | list) or len(found) != 2:
        raise TypeError(f"loss_fn must return {form}, got {jax.tree.structure(found)}.")
    return found[0], found[1]


def _over_workers(
    worker: _Worker, method: str, count: int, mesh: Mesh | None, axis_name: str
) -> _Worker:
    """Maps a worker's step over the state and the batch."""

    def first(tree: Any) -> Any:
        return jax.tree.map(lambda x: x[0], tree)

    def split(batch: Any) -> Any:
        return jax.tree.map(
            lambda x: x.reshape(count, len(x) // count, *x.shape[1:]), batch
        )

    def on_devices(shared: Any, state: Any, batch: Any) -> tuple[Any, Any, Array, Any]:
        shared, state, loss, aux = worker(shared, first(state), batch)
        state, aux = jax.tree.map(lambda x: jnp.asarray(x)[None], (state, aux))
        return shared, state, loss, aux

    def step(shared: Any, state: Any, batch: Any) -> tuple[Any, Any, Array, Any]:
        _check_split("state", state, count, exactly=True)
        _check_split("batch", batch, count)
        if mesh is None:
            mapped = jax.vmap(worker, (None, 0, 0), axis_name=axis_name)
            shared, state, loss, aux = mapped(shared, state, split(batch))
            return first(shared), state, loss[0], aux
        if method == "pmap":
            return jax.pmap(
                worker,
                axis_name,
                in_axes=(None, 0, 0),
                out_axes=(None, 0, None, 0),
                devices=list(mesh.devices),
            )(shared, state, split(batch))
        each, own = PartitionSpec(), PartitionSpec(axis_name)
        # With check_vma on, jax.grad would sum the dense gradients over the workers.
        # The mesh's other axes are left to the partitioner.
        *carried, loss, aux = jax.shard_map(
            on_devices,
            mesh=mesh,
            in_specs=(each, own, own),
            out_specs=(each, own, each, own),
            axis_names={axis_name},
            check_vma=False,
        )(shared, state, batch)
        if mesh.size > count:
            carried = sharded_like(carried, [shared, state])
        return carried[0], carried[1], loss, aux

    return step


def demo_data_parallel(
    loss_fn: Callable[..., Any],
    optimizer: optax.GradientTransformation,
    *,
    num_workers: int | None = None,
    devices: Sequence[Any] | None = None,
    method: Literal["shard_map", "pmap", "vmap"] = "shard_map",
    axis_name: str = "workers",
    mesh: Mesh | None = None,
    has_aux: bool = False,
    has_state: bool = False,
) -> DataParallel:
    """Builds DeMo's training step and its state, with every sharding in place.

    Each worker differentiates the loss on its part of the batch, and gives that
    gradient to its own copy of the optimizer. Only the optimizer's payload and the
    scalar loss travel. After `jax.distributed.initialize`, the same code spans
    processes. If any worker's loss or gradient is not finite, all skip the step, and
    its loss is NaN.

    Args:
        loss_fn: `loss_fn(params, batch)` returns a scalar. The parameters are a pytree
            of float arrays: split an Equinox model by `eqx.partition`. Random keys go
            in the batch, one for each example or each worker.
        optimizer: `optimizers.demo` with this `axis_name`, or a chain around it or
            around `scale_by_demo`. `init` refuses one that gives workers different
            updates.
        num_workers: Takes this many of the first devices. By default all of them, in
            all processes.
        devices: Or the devices themselves, one for each worker.
        method: "shard_map"; "pmap", in one process only; or "vmap", which simulates
            `num_workers` on one device.
        axis_name: The name of the workers' axis.
        mesh: In place of `devices`, a mesh with the axis `axis_name`, whose other axes
            lie within a worker. Parameters that come to `init` sharded along those stay
            so, and so does their state: FSDP within a node, and DeMo between nodes.
            With Explicit axes, call `init` and `step` inside `jax.set_mesh(mesh)`.
        has_aux: Whether `loss_fn` returns `(loss, aux)`, with any pytree of arrays.
        has_state: Whether the model has a state that it updates, such as batch
            statistics. Then `loss_fn(params, model_state, batch)` returns
            `(loss, model_state)`, or `(loss, (model_state, aux))` with `has_aux`. After
            each step the workers take the mean of its floats, and the first worker's
            integers and keys.

    Returns:
        The functions `init`, `step` and `shard`.

    Examples:
        >>> import jax.numpy as jnp
        >>> from jaxopt_suite import distributed, optimizers
        >>> trainer = distributed.demo_data_parallel(
        ...     lambda params, batch: ((params - batch) ** 2).mean(),
        ...     optimizers.demo(0.25, top_k=1, axis_name="workers"),
        ...     num_workers=2, method="vmap")
        >>> params, state = trainer.init(jnp.zeros(4))
        >>> params, state, loss = trainer.step(params, state, jnp.ones((6, 4)))
        >>> print(params, loss)
        [0.25 0.25 0.25 0.25] 1.0

    References:
        "DeMo: Decoupled Momentum Optimization", ICLR 2026.
    """
    checks.function("loss_fn", loss_fn)
    checks.optimizer("optimizer", optimizer)
    checks.choice("method", method, ("shard_map", "pmap", "vmap"))
    checks.instance("axis_name", axis_name, str, "a string")
    if devices is not None and (num_workers is not None or method == "vmap"):
        raise ValueError(
            f"devices must be None with num_workers or method='vmap', got {devices}."
        )
    has_aux = checks.flag("has_aux", has_aux)
    has_state = checks.flag("has_state", has_state)
    if mesh is not None:
        mesh = _checked_mesh(mesh, axis_name, method, num_workers, devices)
    elif method != "vmap":
        mesh = checks.mesh("devices", _devices(num_workers, devices), axis_name)
    if mesh is None:
        count = checks.count("num_workers", num_workers, least=1)
    else:
        count = mesh.shape[axis_name]
        if method == "pmap" and mesh.is_multi_process:
            raise ValueError("method must be 'shard_map' across processes, got 'pmap'.")
    worker = _worker(loss_fn, optimizer, has_aux, has_state, axis_name)
    all_workers = _over_workers(worker, method, count, mesh, axis_name)

    def init(params: Any, model_state: Any = None, *, resume: Any = None) -> Any:
        params = _checked_params(params)
        if has_state and resume is not None:
            resume, model_state = _both_states(resume, optimizer, params)
        if (model_state is not None) != has_state:
            wanted = "be given with" if has_state else "be None without"
            raise ValueError(f"model_state must {wanted} has_state, got {model_state}.")
        check_agreement(optimizer, params, axis_name)
        shared = params, model_state
        params, model_state = (
            jax.device_put(shared) if mesh is None else _placed(shared, mesh, axis_name)
        )
        state = _stacked(optimizer.init(params), count, mesh, axis_name)
        if resume is not None:
            state = _resumed(resume, state)
        return params, (state, model_state) if has_state else state

    @jax.jit
    def step(params: Any, state: Any, batch: Any) -> tuple[Any, Any, Any]:
        state, model_state = state if has_state else (state, None)
        shared, state, loss, aux = all_workers((params, model_state), state, batch)
        params, model_state = shared
        state = (state, model_state) if has_state else state
        return params, state, (loss, aux) if has_aux else loss

    def shard(batch: Any) -> Any:
        if mesh is None:
            _check_split("batch", batch, count)
            return jax.device_put(batch)
        _check_split("batch", batch, mesh.local_mesh.shape[axis_name])
        return jax.tree.map(functools.partial(_local_rows, mesh, axis_name), batch)

    return DataParallel(init, step, shard)

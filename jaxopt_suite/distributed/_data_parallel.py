"""A data-parallel training step in which the optimizer alone communicates."""

from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxopt_suite._core import checks
from jaxopt_suite._numerics import apply_gradients

_Step = Callable[[Any, Any, Any], tuple[Any, Any, Array]]


class DataParallel(NamedTuple):
    """The functions that `demo_data_parallel` builds.

    Attributes:
        init: `init(params)` returns `(params, state)`, placed on the workers. Each leaf
            of the state has a leading axis of workers, and a checkpoint needs all of
            it. Every process must pass the same parameters.
        step: `step(params, state, batch)` returns `(params, state, loss)`, with the
            mean of the workers' losses. Each leaf of the batch is split evenly along
            its first axis. It is compiled already.
        shard: `shard(batch)` places this process's part of a batch on its workers.
            With one process this is optional.
    """

    init: Callable[[Any], tuple[Any, Any]]
    step: _Step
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


def _check_agreement(optimizer: Any, params: Any, axis_name: str) -> None:
    """Refuses an optimizer whose update depends on the worker, by tracing it."""

    def first_update(params: Any) -> Any:
        def update(grads: Any) -> Any:
            return optimizer.update(grads, optimizer.init(params), params)[0]

        grads = jax.tree.map(lambda x: jnp.stack([x, x]), params)
        return jax.vmap(update, out_axes=None, axis_name=axis_name)(grads)

    try:
        jax.eval_shape(first_update, params)
    except (NameError, ValueError) as error:
        if "unbound axis name" not in str(error) and "out_axes" not in str(error):
            raise
        raise ValueError(
            f"optimizer must combine the workers' gradients along {axis_name!r} for "
            f"every leaf, as optimizers.demo(..., axis_name={axis_name!r}) does, got "
            "one that would let their parameters drift apart."
        ) from error


def _replicate(params: Any, mesh: Mesh) -> Any:
    try:
        return jax.device_put(params, NamedSharding(mesh, PartitionSpec()))
    except AssertionError as error:  # JAX compares the processes' values
        raise ValueError(
            "params must be equal in all processes, as no step brings them together, "
            "got different ones. Draw them from one key."
        ) from error


def _check_split(name: str, tree: Any, count: int, *, exactly: bool = False) -> None:
    for path, leaf in jax.tree.leaves_with_path(tree):
        rows = np.shape(leaf)[0] if np.ndim(leaf) else 0
        if rows == 0 or (rows != count if exactly else rows % count):
            wanted = "one entry" if exactly else "equally many entries"
            raise ValueError(
                f"{name}{jax.tree_util.keystr(path)} must have {wanted} for each of "
                f"{count} workers along its first axis, got shape {np.shape(leaf)}."
            )


def _over_workers(
    worker: _Step, method: str, count: int, mesh: Mesh | None, axis_name: str
) -> _Step:
    """Maps a worker's step over the state and the batch."""

    def first(tree: Any) -> Any:
        return jax.tree.map(lambda x: x[0], tree)

    def split(batch: Any) -> Any:
        return jax.tree.map(
            lambda x: x.reshape(count, len(x) // count, *x.shape[1:]), batch
        )

    def on_device(params: Any, state: Any, batch: Any) -> tuple[Any, Any, Array]:
        params, state, loss = worker(params, first(state), batch)
        return params, jax.tree.map(lambda x: x[None], state), loss

    def step(params: Any, state: Any, batch: Any) -> tuple[Any, Any, Array]:
        _check_split("state", state, count, exactly=True)
        _check_split("batch", batch, count)
        if mesh is None:
            mapped = jax.vmap(worker, (None, 0, 0), axis_name=axis_name)
            params, state, loss = mapped(params, state, split(batch))
            return first(params), state, loss[0]
        if method == "pmap":
            return jax.pmap(
                worker,
                axis_name,
                in_axes=(None, 0, 0),
                out_axes=(None, 0, None),
                devices=list(mesh.devices),
            )(params, state, split(batch))
        shared, own = PartitionSpec(), PartitionSpec(axis_name)
        # With check_vma on, jax.grad would sum the dense gradients over the workers.
        return jax.shard_map(
            on_device,
            mesh=mesh,
            in_specs=(shared, own, own),
            out_specs=(shared, own, shared),
            check_vma=False,
        )(params, state, batch)

    return jax.jit(step)


def demo_data_parallel(
    loss_fn: Callable[[Any, Any], Array],
    optimizer: optax.GradientTransformation,
    *,
    num_workers: int | None = None,
    devices: Sequence[Any] | None = None,
    method: Literal["shard_map", "pmap", "vmap"] = "shard_map",
    axis_name: str = "workers",
) -> DataParallel:
    """Builds DeMo's training step and its state, with every sharding in place.

    Each worker differentiates the loss on its part of the batch, and gives that
    gradient to its own copy of the optimizer. Only the optimizer's payload and the
    scalar loss travel. After `jax.distributed.initialize`, the same code spans
    processes.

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
    if method == "vmap":
        mesh, count = None, checks.count("num_workers", num_workers, least=1)
    else:
        mesh = checks.mesh("devices", _devices(num_workers, devices), axis_name)
        assert mesh is not None
        count = mesh.size
        if method == "pmap" and mesh.is_multi_process:
            raise ValueError("method must be 'shard_map' across processes, got 'pmap'.")

    def worker(params: Any, state: Any, batch: Any) -> tuple[Any, Any, Array]:
        loss, grads = jax.value_and_grad(loss_fn)(params, batch)
        params, state = apply_gradients(optimizer, params, state, grads)
        return params, state, lax.pmean(loss, axis_name)

    def stacked_state(params: Any) -> Any:
        return jax.tree.map(
            lambda x: jnp.broadcast_to(x, (count, *jnp.shape(x))),
            optimizer.init(params),
        )

    def init(params: Any) -> tuple[Any, Any]:
        if others := jax.tree.leaves(checks.parameters("params", params)[1]):
            raise TypeError(
                f"params must hold float arrays alone, got a model with {others[0]!r}. "
                "Split it by `params, rest = eqx.partition(model, "
                "eqx.is_inexact_array)`, and call `eqx.combine` in loss_fn."
            )
        params = jax.tree.map_with_path(
            lambda path, x: checks.real_array(f"params{jax.tree_util.keystr(path)}", x),
            params,
        )
        _check_agreement(optimizer, params, axis_name)
        if mesh is None:
            return jax.device_put(params), jax.jit(stacked_state)(params)
        params = _replicate(params, mesh)
        own = NamedSharding(mesh, PartitionSpec(axis_name))
        return params, jax.jit(stacked_state, out_shardings=own)(params)

    def shard(batch: Any) -> Any:
        _check_split("batch", batch, count if mesh is None else len(mesh.local_devices))
        if mesh is None:
            return jax.device_put(batch)
        own = NamedSharding(mesh, PartitionSpec(axis_name))
        return jax.make_array_from_process_local_data(own, batch)

    return DataParallel(
        init, _over_workers(worker, method, count, mesh, axis_name), shard
    )

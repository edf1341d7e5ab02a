"""DeMo: workers keep their own momentum, and share its largest coefficients.

"DeMo: Decoupled Momentum Optimization", ICLR 2026, arXiv 2411.19870.

A worker with its own gradient g and momentum m takes the step

    m <- beta m + g,
    q = the `top_k` largest DCT coefficients of each tile of m,
    m <- m - alpha inverse(q),
    x <- x - learning_rate sign(inverse(the mean of all workers' q)).

That is `advance` in `scale_by_demo`, up to the sign and the rate, which `demo` adds.
`_demo_payload` has the tiles and their transforms.
"""

import functools
from collections.abc import Hashable
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from jaxopt_suite._core import checks
from jaxopt_suite.optimizers._common import (
    Mask,
    checked_dtype,
    decayed_weights,
    like_gradient,
    map_leaves,
    real_leaves,
    scale_by_rate,
    state_dtype,
    zeros,
)
from jaxopt_suite.optimizers._demo_payload import (
    Aggregate,
    Basis,
    Codec,
    DemoPayload,
    Format,
    Tiling,
    stack_depths,
)
from jaxopt_suite.optimizers._layout import Layout, LayoutLike, check_layout, matrices
from jaxopt_suite.optimizers._matrices import Matrix, newton_schulz
from jaxopt_suite.optimizers._report import Reading, report
from jaxopt_suite.optimizers._sharding import (
    gathered,
    num_devices,
    on_shards,
    partitioned,
    restructured,
)
from jaxopt_suite.optimizers._turns import Turns, after

_NS_STEPS = 5  # Muon's number of Newton-Schulz steps


class ScaleByDemoState(NamedTuple):
    """The step count, this worker's momentum, and a random basis's key data or None."""

    count: Array
    mu: optax.Updates
    key: Any


def scale_by_demo(
    top_k: int = 32,
    chunk_size: int = 64,
    beta: ArrayLike = 0.999,
    alpha: ArrayLike = 1.0,
    *,
    axis_name: Hashable | None = None,
    aggregate: Aggregate = "senders",
    basis: Basis = "dct",
    pad: bool = False,
    key: Array | None = None,
    layout: Layout | None = None,
    mu_dtype: DTypeLike | None = None,
) -> optax.GradientTransformationExtraArgs:
    """Shares the largest coefficients of each worker's momentum, and returns the mean.

    With this worker's **own** gradient g, not one averaged over workers::

        m <- beta * m + g
        q = the `top_k` largest DCT coefficients of each tile of m
        m <- m - alpha * inverse(q)
        direction = inverse(the mean of all workers' q)

    The direction is equal on all workers, and the momentum is not. By default it is
    float32, or float64 if the parameters are. A vector is cut into segments, a layer
    with more than two axes is folded into a matrix, and a leaf is sent whole where that
    takes no more bytes. For `inject_hyperparams`, `top_k`, `chunk_size`, `key` and
    `mu_dtype` are static.

    Args:
        top_k: The number of coefficients that a tile sends.
        chunk_size: The longest side of a tile, at most 256. Along each axis the side is
            the largest divisor of the length that does not exceed it.
        beta: The decay rate of the momentum.
        alpha: The fraction of what was sent that leaves the momentum. The paper finds
            0.2 best.
        axis_name: The workers' axis in `shard_map`, `pmap` or `vmap`. None means one
            worker and no collective.
        aggregate: Divides each coefficient's sum by the number of its "senders", or by
            the number of "workers".
        basis: "dct", "identity", or "random" for a new orthogonal one at each step.
        pad: Whether to fill up a side with zeros, not to look for a divisor. Use it for
            lengths with no large divisor, such as a prime.
        key: Draws the random basis. It must be the same on all workers.
        layout: Names stacked layers, each of which is cut into its own tiles.
        mu_dtype: The dtype in which the momentum is stored. In bfloat16, a decay of
            less than 0.4% a step is lost to rounding.

    Returns:
        The transformation.

    Examples:
        >>> import jax
        >>> import jax.numpy as jnp
        >>> from jaxopt_suite import optimizers
        >>> core = optimizers.scale_by_demo(top_k=1, axis_name="workers")
        >>> grads = jnp.stack([jnp.full(4, 1.0), jnp.full(4, 3.0)])  # of two workers
        >>> update = jax.vmap(core.update, axis_name="workers")
        >>> print(update(grads, jax.vmap(core.init)(grads))[0].round(3))
        [[2. 2. 2. 2.]
         [2. 2. 2. 2.]]

    References:
        "DeMo: Decoupled Momentum Optimization", ICLR 2026.
    """
    form = Format.checked(top_k, chunk_size, basis, pad, key)
    checks.scalar("beta", beta, 0, 1, "[]")
    checks.scalar("alpha", alpha, 0, 1, "[]")
    checks.choice("aggregate", aggregate, ("senders", "workers"))
    mu_dtype = checked_dtype("mu_dtype", mu_dtype)
    checks.instance("layout", layout, Layout | None, "a Layout or None")
    key, form = form.key, form._replace(key=None)
    impl = None if key is None else jax.random.key_impl(key)

    def init(params: optax.Params) -> ScaleByDemoState:
        leaves, structure = real_leaves("params", params)
        mu = structure.unflatten(zeros(leaf, mu_dtype) for leaf in leaves)
        report(
            params, map(_reading, Codec(form, leaves, stack_depths(mu, layout)).plans)
        )
        data = key if key is None else jax.random.key_data(key).copy()
        return ScaleByDemoState(jnp.zeros((), jnp.int32), mu, data)

    def advance(updates: Any, state: Any, beta: Any, alpha: Any) -> Any:
        grads, structure = real_leaves("updates", updates)
        stored, step_key = structure.flatten_up_to(state.mu), None
        if impl is not None:
            step_key = jax.random.wrap_key_data(state.key, impl=impl)
            step_key = jax.random.fold_in(step_key, state.count)
        depths, turns = stack_depths(state.mu, layout), Turns()
        codec = Codec(form._replace(key=step_key), stored, depths)
        parts, shared, mu = [], [], []
        for i, (old, grad) in enumerate(zip(stored, grads, strict=True)):
            given = beta, alpha, old, grad
            decay, share, m, g = (jnp.asarray(x, state_dtype(old)) for x in given)
            m = after(turns.flag(), decay) * m + g
            part = codec.encode(i, m)
            sent = codec.decode(i, jax.tree.map(lambda x: x[None], part), aggregate)
            if codec.plans[i]:
                turns.finish(sent)
            parts.append(part)
            shared.append(sent)
            mu.append((m - share * sent).astype(old.dtype))
        if axis_name is not None:
            payloads = _gather(codec.pack(parts), grads, axis_name)
            shared = codec.decompress(payloads, aggregate)
        count = jnp.asarray(optax.safe_increment(state.count))
        state = ScaleByDemoState(count, structure.unflatten(mu), state.key)
        return structure.unflatten(map(like_gradient, shared, grads)), state

    def update(
        updates: optax.Updates, state: Any, params: Any = None, **extra_args: Any
    ) -> tuple[optax.Updates, ScaleByDemoState]:
        del params, extra_args
        # The direction is sharded as the momentum. An accumulated gradient has no
        # sharding of its own on Auto axes, and would take that of a later step.
        like = restructured(state.mu, updates), state
        return partitioned(advance, like, updates, state, beta, alpha, insist=True)

    return optax.GradientTransformationExtraArgs(init, update)


def _reading(plan: Tiling | None) -> Reading:
    return Reading("demo, tiles {} x {}".format(*plan.tile) if plan else "demo, whole")


def _varying(x: Any) -> frozenset[Hashable]:
    return jax.typeof(x).manual_axis_type.varying


def _gather(payload: DemoPayload, grads: list[Any], axis_name: Any) -> DemoPayload:
    """Stacks the payloads of all workers."""
    # This is empty except in a `shard_map` that tracks what differs between devices.
    tracked = _varying(lax.axis_index(axis_name))
    if tracked and grads and not any(tracked <= _varying(x) for x in grads):
        raise ValueError(
            f"DeMo needs each worker's own gradient, got one that is equal along "
            f"{axis_name!r}: in shard_map, jax.grad has already summed it densely. "
            f"Differentiate at lax.pcast(params, {axis_name!r}, to='varying'), or use "
            "jaxopt_suite.distributed.demo_data_parallel."
        )

    def gather(x: Array) -> Array:
        if x.size == 0:
            return jnp.zeros((lax.axis_size(axis_name), 0), x.dtype)
        to = "invarying" if tracked else "varying"
        if (devices := num_devices(x)) == 1:
            return lax.all_gather(x, axis_name, to=to)
        # Each of a worker's devices sends its share, and they pool what they receive.
        shares = jnp.pad(x, (0, -len(x) % devices))
        send = functools.partial(lax.all_gather, axis_name=axis_name, axis=1, to=to)
        return gathered(on_shards(send, [0], [shares]))[: len(x)].T

    return DemoPayload(*map(gather, payload))


def _muon_or_sign(updates: optax.Updates, plans: list[Matrix | None]) -> optax.Updates:
    def step(leaf: Array, matrix: Matrix | None) -> tuple[Array]:
        if not matrix:
            return (jnp.sign(leaf),)
        direction = newton_schulz(
            matrix.fold(leaf.astype(state_dtype(leaf))), _NS_STEPS
        )
        return (like_gradient(matrix.unfold(matrix.scale("muon") * direction), leaf),)

    return map_leaves(step, 1, updates, plans)[0]


def _orthogonalize(layout: LayoutLike) -> optax.GradientTransformation:
    """Takes Muon's direction of each matrix, and the sign of any other leaf."""

    def init(params: optax.Params) -> optax.EmptyState:
        plans = matrices(params, layout)
        report(params, (Reading("muon" if x else "sign", x) for x in plans))
        return optax.EmptyState()

    def update(updates: optax.Updates, state: Any, params: Any = None) -> Any:
        del params
        plans = matrices(updates, layout)
        return partitioned(_muon_or_sign, updates, updates, plans, insist=True), state

    return optax.GradientTransformation(init, update)


def demo(
    learning_rate: optax.ScalarOrSchedule,
    *,
    top_k: int = 32,
    chunk_size: int = 64,
    beta: ArrayLike = 0.999,
    alpha: ArrayLike = 1.0,
    post: Literal["sign", "identity", "muon"] = "sign",
    weight_decay: optax.ScalarOrSchedule = 0.0,
    mask: Mask = None,
    axis_name: Hashable | None = None,
    aggregate: Aggregate = "senders",
    basis: Basis = "dct",
    pad: bool = False,
    key: Array | None = None,
    layout: LayoutLike = None,
    mu_dtype: DTypeLike | None = None,
) -> optax.GradientTransformationExtraArgs:
    """DeMo: data-parallel training in which workers never average their gradients.

    With the shared direction M of `scale_by_demo`::

        x <- x - learning_rate * (post(M) + weight_decay * x)

    `distributed.demo_data_parallel` builds the training step around it. For
    `inject_hyperparams`, `top_k`, `chunk_size`, `key` and `mu_dtype` are static, and so
    is a `layout` or a `mask` that is callable.

    Args:
        learning_rate: The step size, or a schedule of it.
        top_k: The number of coefficients that a tile sends.
        chunk_size: The longest side of a tile, at most 256.
        beta: The decay rate of the momentum.
        alpha: The fraction of what was sent that leaves the momentum. The paper finds
            0.2 best.
        post: "sign", "identity", or "muon", which orthogonalises the matrices and takes
            the sign of the other leaves.
        weight_decay: The strength of decoupled decay, or a schedule of it.
        mask: The leaves to decay, as for `optax.adamw`.
        axis_name: The workers' axis, or None for one worker.
        aggregate: Whether the mean is over a coefficient's "senders" or all "workers".
        basis: "dct", "identity" or "random".
        pad: Whether to fill up a side with zeros, not to look for a divisor.
        key: Draws the random basis. It must be the same on all workers.
        layout: A `Layout` names stacked layers, each of which is cut into its own
            tiles. Without one, a tile may span layers. For "muon" it is as for
            `scale_by_trion`, and may be required.
        mu_dtype: The dtype in which the momentum is stored. In bfloat16, a decay of
            less than 0.4% a step is lost to rounding.

    Returns:
        The optimizer. Its `update` takes each worker's own gradient.

    Examples:
        >>> import jax.numpy as jnp
        >>> from jaxopt_suite import optimizers
        >>> optimizer = optimizers.demo(0.5, top_k=1, alpha=0.2)
        >>> grads = jnp.array([3.0, 2.0, -1.0, -4.0])
        >>> print(optimizer.update(grads, optimizer.init(grads))[0])
        [-0.5 -0.5  0.5  0.5]

    References:
        "DeMo: Decoupled Momentum Optimization", ICLR 2026.
    """
    core = scale_by_demo(
        top_k,
        chunk_size,
        beta,
        alpha,
        axis_name=axis_name,
        aggregate=aggregate,
        basis=basis,
        pad=pad,
        key=key,
        layout=layout if isinstance(layout, Layout) else None,
        mu_dtype=mu_dtype,
    )
    checks.choice("post", post, ("sign", "identity", "muon"))
    check_layout(layout)
    if not isinstance(layout, Layout | None) and post != "muon":
        raise ValueError(f"layout must be a Layout unless post='muon', got {layout!r}.")
    finish = {
        "sign": optax.scale_by_sign(),
        "identity": optax.identity(),
        "muon": _orthogonalize(layout),
    }[post]
    decay = decayed_weights(weight_decay, mask)
    return optax.chain(core, finish, decay, scale_by_rate(learning_rate))

"""DTO-KD: weights for several losses that improve each at the same relative rate."""

from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.typing import ArrayLike

from jaxopt_suite._core import checks
from jaxopt_suite._numerics import hull_weights, matmul, segment_weights
from jaxopt_suite.optimizers._common import (
    Mask,
    decayed_weights,
    keeping_dtypes,
    scale_by_rate,
)
from jaxopt_suite.optimizers._dto_amortized import dto_amortized
from jaxopt_suite.optimizers._leafwise import like_gradient
from jaxopt_suite.optimizers._losses import (
    check_min_weight,
    floored,
    loss_values,
    weights_dtype,
)


class ScaleByDTOState(NamedTuple):
    """What the last update found, on the shared leaves. No later one depends on it.

    Attributes:
        weights: The weight of each loss.
        norms: The norm of each gradient that was weighted. Their ratio is dominance.
        cosines: The cosine of each pair of gradients. A negative one is a conflict.
    """

    weights: Array
    norms: Array
    cosines: Array


def _balance(rows: list[Array], least: Array) -> ScaleByDTOState:
    """Weighs gradients that are given in pieces, each of shape (losses, entries)."""
    peak = jnp.stack([abs(x).max(initial=0) for x in rows]).max()
    rows = [x / jnp.where(peak == 0, 1, peak) for x in rows]
    gram = jnp.stack([matmul(x, x.T) for x in rows]).sum(0)
    if len(gram) == 2:
        # From the difference itself: the Gram matrix loses it for similar gradients.
        pulls = jnp.stack([(x * (x - x[::-1])).sum(1) for x in rows]).sum(0)
        weights = segment_weights(pulls[::-1], least)
    else:
        weights = hull_weights(gram, least)
    norms = jnp.sqrt(jnp.diag(gram))
    divisors = jnp.where(norms == 0, 1, norms)
    return ScaleByDTOState(weights, peak * norms, gram / divisors / divisors[:, None])


def _is_masked(x: Any) -> bool:
    return isinstance(x, optax.MaskedNode)


def _like_updates(name: str, tree: Any, updates: Any) -> list[Any]:
    """Returns the leaves of a tree, less those that `optax.masked` hid in updates."""
    leaves, structure = jax.tree.flatten(updates, is_leaf=_is_masked)
    try:
        found = structure.flatten_up_to(tree)
    except (ValueError, TypeError) as error:
        raise ValueError(
            f"{name} must have the structure of the parameters, {structure}, got "
            f"{jax.tree.structure(tree)}."
        ) from error
    return [x for x, leaf in zip(found, leaves, strict=True) if not _is_masked(leaf)]


def _shared_flags(shared: Mask, updates: Any) -> list[bool]:
    if shared is None:
        return [True] * len(jax.tree.leaves(updates))
    # A mask that is an Equinox module is callable too.
    if callable(shared) and all(map(callable, jax.tree.leaves(shared))):
        shared = shared(updates)
    flags = _like_updates("shared", shared, updates)
    return [checks.flag("each leaf of shared", flag) for flag in flags]


def scale_by_dto(
    num_losses: int = 2,
    *,
    log_losses: bool = True,
    min_weight: ArrayLike = 0.0,
    shared: Mask = None,
) -> optax.GradientTransformationExtraArgs:
    """The exact form of DTO-KD: the direction that best improves the slowest loss.

    With g_i the gradient of `log(L_i)`, and the weights w >= 0 of sum 1 that make u
    shortest::

        u = sum_i w_i g_i

    Multiplying a loss by a constant changes nothing, but adding one does. Call
    `update(grads, state, params, values=values, loss_grads=loss_grads)` with what
    `multi_value_and_grad` returns. The result takes the place of `grads`, so this comes
    first in a chain. Losses below 1e-8 count as 1e-8, and one below -0.01 gives NaN.

    The extra arguments describe one batch, so `optax.MultiSteps` does not apply.
    `num_losses`, and a callable `shared`, are static for `inject_hyperparams`.

    Args:
        num_losses: The number of losses.
        log_losses: If false, g_i is the gradient of L_i itself, and `values` is not
            needed. That is multiple-gradient descent, which depends on the scales.
        min_weight: The least weight. At 0, a loss whose gradient vanishes takes all
            the weight, and the shared leaves stop.
        shared: A boolean for each leaf, or a function that gives them. The weights are
            found on the true leaves. The others, such as a head that one loss alone
            reaches, get the sum of the g_i. None shares all.

    Returns:
        The transformation. Its state has the last `weights`, and the gradients' `norms`
        and `cosines`, which `optax.tree.get(state, "weights")` finds in any chain.

    Examples:
        >>> import jax.numpy as jnp
        >>> from jaxopt_suite import optimizers
        >>> def losses(x):
        ...     return 1 + x[0], 1000 * (1 - x[0] + x[1])
        >>> params, core = jnp.zeros(2), optimizers.scale_by_dto()
        >>> values, grads, each = optimizers.multi_value_and_grad(losses)(params)
        >>> direction, state = core.update(
        ...     grads, core.init(params), values=values, loss_grads=each)
        >>> print(direction.round(3), state.weights.round(3))
        [0.2 0.4] [0.6 0.4]

    References:
        Hayder, Cheraghian, Petersson, Harandi and Hartley, "DTO-KD: Dynamic Trade-off
        Optimization for Effective Knowledge Distillation", ICLR 2026.
    """
    count = checks.count("num_losses", num_losses, 2)
    checks.flag("log_losses", log_losses)
    checks.scalar("min_weight", min_weight, 0, 1 / count, "[]")

    def init(params: optax.Params) -> ScaleByDTOState:
        dtype = weights_dtype(params)
        weights = jnp.full(count, 1 / count, dtype)
        return ScaleByDTOState(
            weights, jnp.zeros(count, dtype), jnp.eye(count, dtype=dtype)
        )

    def update(
        updates: optax.Updates, state: Any, params: Any = None, **extra_args: Any
    ) -> tuple[optax.Updates, ScaleByDTOState]:
        del params
        for name in ("values", "loss_grads")[not log_losses :]:
            if extra_args.get(name) is None:
                raise TypeError(
                    f"update needs {name}, from multi_value_and_grad, got none."
                )
        dtype = state.weights.dtype
        divisors = jnp.ones(count, dtype)
        if log_losses:
            divisors = floored(
                loss_values("values", extra_args["values"], count, dtype)
            )

        def as_rows(stacked: Any, leaf: Array) -> Array:
            stacked = checks.real_array("loss_grads", stacked)
            because = "with one gradient for each loss"
            checks.shape("loss_grads", stacked, count, *leaf.shape, because=because)
            rows = jnp.asarray(stacked, dtype).reshape(count, leaf.size)
            return rows / divisors[:, None]

        leaves, structure = jax.tree.flatten(jax.tree.map(jnp.asarray, updates))
        if not leaves:
            return updates, state
        stacks = _like_updates("loss_grads", extra_args["loss_grads"], updates)
        rows, flags = list(map(as_rows, stacks, leaves)), _shared_flags(shared, updates)
        if not any(flags):
            raise ValueError("shared must be true for some leaf, got none.")
        common = [x for x, flag in zip(rows, flags, strict=True) if flag]
        state = _balance(common, check_min_weight(min_weight, count, dtype))

        def combine(rows: Array, is_shared: bool, leaf: Array) -> Array:
            total = (state.weights[:, None] * rows if is_shared else rows).sum(0)
            return like_gradient(total.reshape(leaf.shape), leaf)

        return structure.unflatten(map(combine, rows, flags, leaves)), state

    return optax.GradientTransformationExtraArgs(init, update)


def dto_kd(
    learning_rate: optax.ScalarOrSchedule,
    *,
    method: Literal["exact", "amortized"] = "exact",
    num_losses: int = 2,
    min_weight: ArrayLike = 0.0,
    shared: Mask = None,
    max_norm: ArrayLike = 1.0,
    b1: ArrayLike = 0.9,
    b2: ArrayLike = 0.999,
    eps: ArrayLike = 1e-8,
    weight_decay: optax.ScalarOrSchedule = 0.0,
    mask: Mask = None,
) -> optax.GradientTransformationExtraArgs:
    """AdamW on several positive losses, with no weight between them to tune.

    The gradients of the losses' logarithms are weighted, clipped, and passed to AdamW.
    `update` takes the extra arguments of `scale_by_dto` for the exact method, and of
    `dto_amortized` for the other. `num_losses`, and masks that are callable, are static
    for `inject_hyperparams`.

    Args:
        learning_rate: The step size, or a schedule of it.
        method: "exact" takes a backward pass for each loss. "amortized" takes one, and
            a second forward pass.
        num_losses: The number of losses.
        min_weight: The least weight of a loss.
        shared: For the exact method, the leaves that several losses reach.
        max_norm: The weighted gradient is clipped to this norm.
        b1: The decay rate of Adam's first moment.
        b2: The decay rate of its second moment.
        eps: Added to the root of the second moment.
        weight_decay: The strength of decoupled decay, or a schedule of it.
        mask: The leaves to decay, as for `optax.adamw`.

    Returns:
        The optimizer.

    Examples:
        >>> import jax.numpy as jnp
        >>> from jaxopt_suite import optimizers
        >>> def losses(x):
        ...     return 1 + x[0], 1000 * (1 - x[0] + x[1])
        >>> params, optimizer = jnp.zeros(2), optimizers.dto_kd(0.1)
        >>> values, grads, each = optimizers.multi_value_and_grad(losses)(params)
        >>> updates, state = optimizer.update(
        ...     grads, optimizer.init(params), params, values=values, loss_grads=each)
        >>> print(updates.round(3))
        [-0.1 -0.1]

    References:
        Hayder, Cheraghian, Petersson, Harandi and Hartley, "DTO-KD: Dynamic Trade-off
        Optimization for Effective Knowledge Distillation", ICLR 2026.
    """
    checks.choice("method", method, ("exact", "amortized"))
    checks.scalar("max_norm", max_norm, ends="(]")
    checks.scalar("b1", b1, 0, 1)
    checks.scalar("b2", b2, 0, 1)
    checks.scalar("eps", eps)
    inner = optax.chain(
        optax.clip_by_global_norm(max_norm),
        keeping_dtypes(optax.scale_by_adam(b1, b2, eps)),
        decayed_weights(weight_decay, mask),
        scale_by_rate(learning_rate),
    )
    if method == "exact":
        core = scale_by_dto(num_losses, min_weight=min_weight, shared=shared)
        return optax.chain(core, inner)
    if shared is not None:
        raise ValueError(f'shared needs method="exact", got {method!r}.')
    return dto_amortized(inner, num_losses, min_weight=min_weight)

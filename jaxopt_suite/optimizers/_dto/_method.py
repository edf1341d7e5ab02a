"""DTO-KD: weights for several losses that improve each at the same relative rate.

Hayder, Cheraghian, Petersson, Harandi and Hartley, "DTO-KD: Dynamic Trade-off
Optimization for Effective Knowledge Distillation", ICLR 2026, OpenReview QMItTyQW92.

With g_i the gradient of log L_i, the direction is u = sum_i w_i g_i. The exact form,
`_balance`, takes a backward pass for each loss, and finds

    w = argmin |sum_i w_i g_i|    over w >= 0 of sum 1.

The amortized form, `_learn_weights`, takes one. It has w = softmax(logits), and after a
step that lowered log L_i by d_i, it moves the logits by Adam against w * (d - <w, d>).
"""

from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax
from jax.typing import ArrayLike

from jaxopt_suite._core import checks
from jaxopt_suite.optimizers._common import (
    Mask,
    adam_step,
    check_adam,
    decayed_weights,
    keeping_dtypes,
    like_gradient,
    scale_by_rate,
)
from jaxopt_suite.optimizers._dto._losses import (
    floored,
    least_weight,
    loss_values,
    weights_dtype,
)
from jaxopt_suite.optimizers._dto._min_norm import hull_weights, segment_weights
from jaxopt_suite.optimizers._sharding import partitioned
from jaxopt_suite.optimizers._wrappers import (
    held_back,
    refuse_accumulation,
    with_extra_args,
)

_LOGIT_ADAM = 0.9, 0.999, 1e-8  # b1, b2 and eps: Adam's defaults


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


class DTOAmortizedState(NamedTuple):
    """The losses' weights, their logits with Adam's state, and the inner state."""

    weights: Array
    logits: Array
    count: Array
    mu: Array
    nu: Array
    inner_state: optax.OptState


def _balance(rows: list[Array], least: Array) -> ScaleByDTOState:
    """Weighs gradients that are given in pieces, each of shape (losses, ...)."""

    # The pieces keep their shapes, as flattening would gather a sharded one.
    def inner(x: Array, y: Array) -> Array:
        axes = list(range(1, x.ndim))
        return jnp.tensordot(x, y, (axes, axes), precision="highest")

    peak = jnp.stack([abs(x).max(initial=0) for x in rows]).max()
    rows = [x / jnp.where(peak == 0, 1, peak) for x in rows]
    gram = jnp.stack([inner(x, x) for x in rows]).sum(0)
    if len(gram) == 2:
        # From the difference itself: the Gram matrix loses it for similar gradients.
        products = jnp.stack([jax.vmap(jnp.sum)(x * (x - x[::-1])) for x in rows]).sum(
            0
        )
        weights = segment_weights(products[::-1], least)
    else:
        weights = hull_weights(gram, least)
    norms = jnp.sqrt(jnp.diag(gram))
    divisors = jnp.where(norms == 0, 1, norms)
    return ScaleByDTOState(weights, peak * norms, gram / divisors / divisors[:, None])


def _weighted_sums(
    stacks: list[Array], divisors: Array, shared: list[bool], least: Array
) -> tuple[list[Array], ScaleByDTOState]:
    """Returns each leaf's direction, from its gradients of shape (losses, ...)."""
    rows = [jax.vmap(jnp.divide)(x, divisors) for x in stacks]
    state = _balance([x for x, flag in zip(rows, shared, strict=True) if flag], least)
    weighted = (
        jax.vmap(jnp.multiply)(state.weights, x) if flag else x
        for x, flag in zip(rows, shared, strict=True)
    )
    return [x.sum(0) for x in weighted], state


def _learn_weights(
    state: DTOAmortizedState, d: Array, rate: ArrayLike, decay: ArrayLike, least: Array
) -> DTOAmortizedState:
    """Takes an Adam step on the logits, unless a loss's improvement d is not finite."""
    count = jnp.asarray(optax.safe_increment(state.count))
    w = jax.nn.softmax(state.logits)
    gradient = w * (d - (w * d).sum()) + jnp.asarray(decay, d.dtype) * state.logits
    step, mu, nu = adam_step(gradient, state.mu, state.nu, count, *_LOGIT_ADAM)
    logits = state.logits - jnp.asarray(rate, d.dtype) * step
    weights = least + (1 - len(d) * least) * jax.nn.softmax(logits)
    new = DTOAmortizedState(weights, logits, count, mu, nu, ())
    old = state._replace(inner_state=())
    return optax.tree.where(jnp.isfinite(d).all(), new, old)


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

    The extra arguments describe one batch, so it refuses to run in `optax.MultiSteps`.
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
        advice = "Average the three results of multi_value_and_grad, and update once."
        refuse_accumulation("DTO-KD", "values and loss_grads", advice)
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

        def checked(stacked: Any, leaf: Array) -> Array:
            stacked = checks.real_array("loss_grads", stacked)
            because = "with one gradient for each loss"
            checks.shape("loss_grads", stacked, count, *leaf.shape, because=because)
            return jnp.asarray(stacked, dtype)

        leaves, structure = jax.tree.flatten(jax.tree.map(jnp.asarray, updates))
        if not leaves:
            return updates, state
        stacks = _like_updates("loss_grads", extra_args["loss_grads"], updates)
        stacks, flags = (
            list(map(checked, stacks, leaves)),
            _shared_flags(shared, updates),
        )
        if not any(flags):
            raise ValueError("shared must be true for some leaf, got none.")
        least = least_weight(min_weight, count, dtype)
        totals, state = partitioned(
            _weighted_sums, (leaves, state), stacks, divisors, flags, least
        )
        return structure.unflatten(map(like_gradient, totals, leaves)), state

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
    check_adam(b1, b2, eps)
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


def dto_amortized(
    inner: optax.GradientTransformation,
    num_losses: int = 2,
    *,
    logit_learning_rate: ArrayLike = 0.025,
    logit_decay: ArrayLike = 0.01,
    normalize: bool = False,
    min_weight: ArrayLike = 0.0,
) -> optax.GradientTransformationExtraArgs:
    """The amortized form of DTO-KD: the loss that improved faster loses weight.

    Differentiate `dto_weighted_loss(values, state)`, and call
    `update(grads, state, params, values=values, value_fn=value_fn)`. `value_fn(params)`
    must give the losses on the same batch, with the same dropout key. With
    w = softmax(logits)::

        step = inner.update(grads)
        d = log(values) - log(value_fn(params + step))
        logits <- one Adam step on the gradient w * (d - w . d) + logit_decay * logits

    Nothing may follow it in a chain, as it judges the step that it returns. If d is not
    finite, the weights stay. The extra arguments describe one batch, so it refuses to
    run in `optax.MultiSteps`. `inner` may be one: the weights then move once for each
    accumulated step, judged on its last micro-batch. `inner` and `num_losses` are
    static for `inject_hyperparams`.

    Args:
        inner: A complete optimizer, best with a clip in front.
        num_losses: The number of losses.
        logit_learning_rate: Adam's rate for the logits.
        logit_decay: Their weight decay, which favours equal weights.
        normalize: Whether to divide the gradient by `sum(w / values)`, as FAMO does.
            Its length then depends on the losses' scales.
        min_weight: The least weight. The softmax divides the rest.

    Returns:
        The optimizer. `optax.tree.get(state, "weights")` gives the weights.

    Examples:
        >>> import jax
        >>> import jax.numpy as jnp
        >>> import optax
        >>> from jaxopt_suite import optimizers
        >>> def losses(x):
        ...     return jnp.exp(x * jnp.array([1.0, 3.0]))
        >>> params, optimizer = jnp.zeros(2), optimizers.dto_amortized(optax.sgd(0.1))
        >>> state = optimizer.init(params)
        >>> grads = jax.grad(
        ...     lambda x: optimizers.dto_weighted_loss(losses(x), state))(params)
        >>> updates, state = optimizer.update(
        ...     grads, state, params, values=losses(params), value_fn=losses)
        >>> print(state.weights.round(2))
        [0.51 0.49]

    References:
        Hayder, Cheraghian, Petersson, Harandi and Hartley, "DTO-KD: Dynamic Trade-off
        Optimization for Effective Knowledge Distillation", ICLR 2026.

        Liu, Feng, Stone and Liu, "FAMO: Fast Adaptive Multitask Optimization", 2023.
    """
    checks.optimizer("inner", inner)
    size = checks.count("num_losses", num_losses, 2)
    checks.scalar("logit_learning_rate", logit_learning_rate)
    checks.scalar("logit_decay", logit_decay)
    checks.flag("normalize", normalize)
    checks.scalar("min_weight", min_weight, 0, 1 / size, "[]")
    optimizer = with_extra_args(inner)

    def init(params: optax.Params) -> DTOAmortizedState:
        dtype = weights_dtype(params)
        logits, mu, nu = (jnp.zeros(size, dtype) for _ in range(3))
        weights, count = jnp.full(size, 1 / size, dtype), jnp.zeros((), jnp.int32)
        return DTOAmortizedState(weights, logits, count, mu, nu, inner.init(params))

    def update(
        updates: optax.Updates, state: Any, params: Any = None, **extra_args: Any
    ) -> tuple[optax.Updates, DTOAmortizedState]:
        advice = "Put it inside instead: dto_amortized(optax.MultiSteps(inner, k))."
        refuse_accumulation("Amortized DTO-KD", "values and value_fn", advice)
        values = extra_args.pop("values", None)
        value_fn = extra_args.pop("value_fn", None)
        needed = {"params": params, "values": values, "value_fn": value_fn}
        for name, given in needed.items():
            if given is None:
                raise TypeError(f"The amortized update needs {name}, got none.")
        checks.function("value_fn", value_fn)
        dtype = state.weights.dtype
        before = floored(loss_values("values", values, size, dtype))
        if normalize:
            total = (state.weights / before).sum()
            updates = jax.tree.map(lambda x: like_gradient(x / total, x), updates)
        updates, inner_state = optimizer.update(
            updates, state.inner_state, params, **extra_args
        )
        after = value_fn(optax.apply_updates(params, updates))
        after = floored(loss_values("value_fn's result", after, size, dtype))
        least = least_weight(min_weight, size, dtype)
        gains = jnp.log(before / after)
        if (held := held_back(updates, state.inner_state, inner_state)) is not None:
            gains = jnp.where(held, jnp.nan, gains)  # so the weights stay
        state = _learn_weights(state, gains, logit_learning_rate, logit_decay, least)
        return updates, state._replace(inner_state=inner_state)

    return optax.GradientTransformationExtraArgs(init, update)


def dto_weighted_loss(values: Any, state: optax.OptState) -> Array:
    """Returns `sum(weights * log(values))`, to differentiate for `dto_amortized`.

    Args:
        values: A vector of positive losses, or a tuple of scalars. Those below 1e-8
            count as 1e-8, and one below -0.01 gives NaN.
        state: The optimizer's state, with any wrappers around it.

    Returns:
        A scalar. No gradient reaches the weights.

    Examples:
        >>> import jax.numpy as jnp
        >>> from jaxopt_suite import optimizers
        >>> state = optimizers.dto_kd(0.1, method="amortized").init(jnp.zeros(3))
        >>> print(f"{optimizers.dto_weighted_loss((1.0, 100.0), state):.3f}")
        2.303
    """

    def is_own(node: Any) -> bool:
        return isinstance(node, DTOAmortizedState)

    found = list(filter(is_own, jax.tree.leaves(state, is_leaf=is_own)))
    if len(found) != 1:
        raise ValueError(f"state must hold one of dto_amortized, got {len(found)}.")
    weights = lax.stop_gradient(found[0].weights)
    values = loss_values("values", values, len(weights), weights.dtype)
    return (weights * jnp.log(floored(values))).sum()

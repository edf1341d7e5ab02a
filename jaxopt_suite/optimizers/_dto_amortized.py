"""DTO-KD with one backward pass: the weights are learnt from each step's outcome."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax
from jax.typing import ArrayLike

from jaxopt_suite._core import checks
from jaxopt_suite.optimizers._common import check_transformation
from jaxopt_suite.optimizers._leafwise import adam_step, like_gradient
from jaxopt_suite.optimizers._losses import (
    check_min_weight,
    floored,
    loss_values,
    weights_dtype,
)


class DTOAmortizedState(NamedTuple):
    """The losses' weights, their logits with Adam's state, and the inner state."""

    weights: Array
    logits: Array
    count: Array
    mu: Array
    nu: Array
    inner_state: optax.OptState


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
    finite, the weights stay. The extra arguments describe one batch, so
    `optax.MultiSteps` does not apply. `inner` and `num_losses` are static for
    `inject_hyperparams`.

    Args:
        inner: A complete optimizer, best with a clip in front.
        num_losses: The number of losses.
        logit_learning_rate: Adam's rate for the logits.
        logit_decay: The strength of their pull towards equal weights.
        normalize: Whether to divide the gradient by `sum(w / values)`, as FAMO does.
            Its length then depends on the losses' scales.
        min_weight: The least weight. The softmax shares out the rest.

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
    check_transformation("inner", inner)
    size = checks.count("num_losses", num_losses, 2)
    checks.scalar("logit_learning_rate", logit_learning_rate)
    checks.scalar("logit_decay", logit_decay)
    checks.flag("normalize", normalize)
    checks.scalar("min_weight", min_weight, 0, 1 / size, "[]")
    optimizer = optax.with_extra_args_support(inner)

    def init(params: optax.Params) -> DTOAmortizedState:
        dtype = weights_dtype(params)
        logits, mu, nu = (jnp.zeros(size, dtype) for _ in range(3))
        weights, count = jnp.full(size, 1 / size, dtype), jnp.zeros((), jnp.int32)
        return DTOAmortizedState(weights, logits, count, mu, nu, inner.init(params))

    def learn(state: DTOAmortizedState, gains: Array) -> tuple[Array, ...]:
        dtype, count = gains.dtype, jnp.asarray(optax.safe_increment(state.count))
        shares = jax.nn.softmax(state.logits)
        gradient = shares * (gains - (shares * gains).sum())
        gradient += jnp.asarray(logit_decay, dtype) * state.logits
        step, mu, nu = adam_step(gradient, state.mu, state.nu, count, 0.9, 0.999, 1e-8)
        logits = state.logits - jnp.asarray(logit_learning_rate, dtype) * step
        least = check_min_weight(min_weight, size, dtype)
        weights = least + (1 - size * least) * jax.nn.softmax(logits)
        return weights, logits, count, mu, nu

    def update(
        updates: optax.Updates, state: Any, params: Any = None, **extra_args: Any
    ) -> tuple[optax.Updates, DTOAmortizedState]:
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
        gains = jnp.log(before / after)
        finite = jnp.isfinite(gains).all()
        pairs = zip(learn(state, gains), state[:-1], strict=True)
        weights, logits, count, mu, nu = (jnp.where(finite, *pair) for pair in pairs)
        return updates, DTOAmortizedState(weights, logits, count, mu, nu, inner_state)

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

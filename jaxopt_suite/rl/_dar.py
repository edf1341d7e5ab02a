"""DAR: RLHF with two KL penalties, as a weighted likelihood.

"Unifying Stable Optimization and Reference Regularization in RLHF", arXiv 2602.11523.

With the advantages A, the starting policy `ref` and the current one `old`,

    E[A] - beta (alpha KL(pi || ref) + (1 - alpha) KL(pi || old))

is largest for pi proportional to ref^alpha old^(1 - alpha) exp(A / beta). Answers drawn
from `old` are fitted to that by

    w = min((ref / old)^alpha exp(A / beta), max_weight),    loss = -mean(w log pi).

That is `_dar_loss`.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from jaxopt_suite._core import checks, filter_jit
from jaxopt_suite._numerics import descend
from jaxopt_suite.rl._common import (
    flags,
    floats_alike,
    masked_mean,
    setting,
    split_trainable,
)
from jaxopt_suite.rl._ppo import group_advantages


@functools.partial(jax.jit, static_argnums=5)
def _dar_loss(
    arrays: list[Array],
    mask: Array,
    alpha: Array,
    beta: Array,
    max_weight: Array,
    normalize: bool,
) -> tuple[Array, dict[str, Array]]:
    logp, *fixed = (jnp.where(mask, x, 0) for x in arrays)
    ref, old, advantages = lax.stop_gradient(fixed)
    raw = _times(alpha, ref - old) + advantages / beta
    floor = jnp.finfo(raw.dtype).min
    log_w = jnp.where(mask, jnp.clip(raw, floor, jnp.log(max_weight)), -jnp.inf)

    def normalized(axis: int | None) -> Array:
        return jnp.where(mask, jax.nn.softmax(log_w, axis), 0)

    if normalize:
        weights = normalized(-1) * mask.sum(-1, keepdims=True).astype(raw.dtype)
        squares = ((weights / jnp.maximum(weights.sum(), 1)) ** 2).sum()
    else:
        weights, squares = jnp.exp(log_w), (normalized(None) ** 2).sum()
    aux = {
        "weights": weights,
        "clipped_share": masked_mean((raw > log_w).astype(raw.dtype), mask),
        "effective_sample_size": jnp.where(squares == 0, 0, 1 / squares),
        "kl": masked_mean(old - ref, mask),
    }
    aux = lax.stop_gradient(aux)
    return masked_mean(-aux["weights"] * logp, mask), aux


def dar_loss(
    logp: ArrayLike,
    logp_ref: ArrayLike,
    logp_old: ArrayLike,
    advantages: ArrayLike,
    mask: ArrayLike | None = None,
    *,
    alpha: ArrayLike = 0.1,
    beta: ArrayLike = 0.05,
    max_weight: ArrayLike = 20.0,
    normalize_weights: bool = False,
) -> tuple[Array, dict[str, Array]]:
    """Returns the weighted likelihood loss that fits the dual-KL optimum.

    From "Unifying Stable Optimization and Reference Regularization in RLHF"::

        w    = min(exp(alpha * (logp_ref - logp_old) + advantages / beta), max_weight)
        loss = -mean(w * logp)

    Only `logp` gets a gradient. Equal rewards give weights near 1, not 0.

    Args:
        logp: The policy's log-probability of each answer, shape (..., K). The
            derivation needs sums over the tokens, though means can be passed too.
        logp_ref: The same under the starting policy.
        logp_old: The same under the policy that drew them. It may be `logp` itself.
        advantages: Such as `group_advantages(rewards, mask, scale="batch")`.
        mask: False at answers that are padding, which may hold anything.
        alpha: The starting policy's weight in the penalty, from 0 to 1.
        beta: The strength of the penalty.
        max_weight: The clip.
        normalize_weights: Divides the clipped weights by their mean on the last axis.

    Returns:
        The loss, and a dict: the `weights`, the `clipped_share` of them, their
        `effective_sample_size`, and `kl`, the mean of `logp_old - logp_ref`.

    Examples:
        >>> from jaxopt_suite import rl
        >>> logp = [-1.0, -2.0]
        >>> loss, aux = rl.dar_loss(logp, logp, logp, [1.0, -1.0])
        >>> round(float(loss), 3), float(aux["clipped_share"])
        (10.0, 0.5)
    """
    arrays = floats_alike(
        logp=logp, logp_ref=logp_ref, logp_old=logp_old, advantages=advantages
    )
    checks.shape("logp", arrays[0], ..., "K")
    dtype = arrays[0].dtype
    return _dar_loss(
        arrays,
        flags("mask", mask, arrays[0].shape),
        *_strengths(alpha, beta, dtype),
        setting("max_weight", max_weight, dtype, 0, math.inf, "(]"),
        checks.flag("normalize_weights", normalize_weights),
    )


def train_dar(
    sample_fn: Callable[..., Any],
    log_prob_fn: Callable[..., Array],
    reward_fn: Callable[..., Array],
    params: Any,
    optimizer: optax.GradientTransformation,
    *,
    key: Array,
    num_steps: int,
    alpha: ArrayLike = 0.1,
    beta: ArrayLike = 0.05,
    max_weight: ArrayLike = 20.0,
    normalize_weights: bool = False,
    scale: str = "batch",
    reference: Any = None,
    filter_spec: Any = None,
    args: tuple[Any, ...] = (),
    progress: bool = False,
) -> tuple[Any, dict[str, Array]]:
    """Draws answers, scores them and takes a step on `dar_loss`, in one compiled loop.

    From "Unifying Stable Optimization and Reference Regularization in RLHF".

    Args:
        sample_fn: `sample_fn(params, key, *args)` picks P prompts and draws K answers
            to each, K being 2 or more. It may return any pytree of arrays.
        log_prob_fn: `log_prob_fn(params, samples, *args)` gives shape (P, K).
        reward_fn: `reward_fn(samples, *args)` gives shape (P, K). A reward that runs in
            Python goes through `jax.pure_callback`.
        params: A pytree or an Equinox model.
        optimizer: Any optax optimizer.
        key: A random key.
        num_steps: The number of batches, each of which gives one step.
        alpha: As in `dar_loss`.
        beta: As in `dar_loss`.
        max_weight: As in `dar_loss`.
        normalize_weights: As in `dar_loss`.
        scale: As in `group_advantages`.
        reference: The starting policy's parameters. By default `params`.
        filter_spec: Picks the leaves that train, as in `eqx.partition`. By default
            every float array does.
        args: More arguments of the three functions, such as frozen weights.
        progress: Shows a bar with the mean reward.

    Returns:
        The trained parameters, and a dict with a value for each step: `loss`, `reward`,
        `kl`, `clipped_share`, `effective_sample_size` and `skipped_share`. The last is
        that of the prompts left out, as one of their rewards was not finite. A step
        with no prompt left, or whose loss or gradient is not finite, is skipped and has
        a `loss` of NaN.

    Examples:
        >>> import jax
        >>> import optax
        >>> from jaxopt_suite import rl
        >>> logits, history = rl.train_dar(
        ...     lambda logits, key: jax.random.categorical(key, logits, shape=(4, 4)),
        ...     lambda logits, arms: jax.nn.log_softmax(logits)[arms],
        ...     lambda arms: arms == 2,
        ...     jax.numpy.zeros(3), optax.sgd(0.1), key=jax.random.key(0), num_steps=20,
        ... )
        >>> int(logits.argmax())
        2
    """
    fns = {"sample_fn": sample_fn, "log_prob_fn": log_prob_fn, "reward_fn": reward_fn}
    for name, fn in fns.items():
        checks.function(name, fn)
    checks.optimizer("optimizer", optimizer)
    moving, fixed = split_trainable(params, filter_spec)
    alpha, beta = _strengths(alpha, beta, checks.float_dtype(*jax.tree.leaves(moving)))
    settings = {
        "alpha": alpha,
        "beta": beta,
        "max_weight": checks.scalar("max_weight", max_weight, ends="(]"),
        "normalize_weights": normalize_weights,
    }
    return _train(
        (sample_fn, log_prob_fn, reward_fn),
        optimizer,
        (moving, fixed, reference),
        checks.key(key),
        checks.count("num_steps", num_steps, 1),
        settings,
        scale,
        checks.arguments(args),
        checks.flag("progress", progress),
    )


@filter_jit
def _train(
    fns: tuple[Callable[..., Any], ...],
    optimizer: optax.GradientTransformation,
    models: tuple[Any, Any, Any],
    key: Array,
    num_steps: int,
    settings: dict[str, Any],
    scale: str,
    args: tuple[Any, ...],
    progress: bool,
) -> tuple[Any, dict[str, Array]]:
    sample_fn, log_prob_fn, reward_fn = fns
    moving, fixed, reference = models
    reference = eqx.combine(moving, fixed) if reference is None else reference

    def collect(moving: Any, i: Array) -> tuple[Any, Array, Array]:
        samples = sample_fn(
            eqx.combine(moving, fixed), jax.random.fold_in(key, i), *args
        )
        results = {
            "the result of log_prob_fn": log_prob_fn(reference, samples, *args),
            "the result of reward_fn": reward_fn(samples, *args),
        }
        logp_ref, rewards = floats_alike(**results)
        checks.shape("the result of log_prob_fn", logp_ref, "P", "K")
        checks.count("K, the number of answers to a prompt,", rewards.shape[1], 2)
        return samples, logp_ref, rewards

    def loss_fn(moving: Any, batch: tuple[Any, Array, Array]) -> tuple[Array, Any]:
        samples, logp_ref, rewards = batch
        scored = jnp.isfinite(rewards).all(1, keepdims=True)
        mask = jnp.broadcast_to(scored, rewards.shape)
        fraction = scored.mean(dtype=rewards.dtype)
        advantages = group_advantages(rewards, mask, scale=scale)
        logp = log_prob_fn(eqx.combine(moving, fixed), samples, *args)
        loss, aux = dar_loss(logp, logp_ref, logp, advantages, mask, **settings)
        del aux["weights"]
        aux |= {"reward": jnp.mean(rewards, where=mask), "skipped_share": 1 - fraction}
        return jnp.where(scored.any(), loss, jnp.nan), aux

    found = descend(
        loss_fn,
        optimizer,
        moving,
        jnp.arange(num_steps),
        has_aux=True,
        sample_fn=collect,
        skip_non_finite=True,
        progress="train_dar" if progress else None,
        shown="reward",
    )
    return eqx.combine(found.params, fixed), found.aux | {"loss": found.losses}


def _strengths(alpha: Any, beta: Any, dtype: DTypeLike) -> tuple[Array, Array]:
    """Accepts the two settings of the objective."""
    return (
        setting("alpha", alpha, dtype, 0, 1, "[]"),
        setting("beta", beta, dtype, ends="()"),
    )


def _times(weight: Array, logp: Array) -> Array:
    """Returns the product, with 0 * -inf = 0."""
    ruled_out = logp == -jnp.inf
    product = weight * jnp.where(ruled_out, 0, logp)
    return jnp.where(ruled_out & (weight > 0), -jnp.inf, product)


def _log_mix(ref_logits: Array, old_logits: Array, alpha: Array) -> Array:
    ref, old = jax.nn.log_softmax(ref_logits), jax.nn.log_softmax(old_logits)
    return _times(alpha, ref) + _times(1 - alpha, old)


def dual_kl_objective(
    logits: ArrayLike,
    ref_logits: ArrayLike,
    old_logits: ArrayLike,
    advantages: ArrayLike,
    *,
    alpha: ArrayLike = 0.1,
    beta: ArrayLike = 0.05,
) -> Array:
    """Returns `E[A] - beta * (alpha KL(pi || ref) + (1 - alpha) KL(pi || old))`.

    This is the objective to maximise, for a finite set of actions.

    Args:
        logits: The policy pi, shape (..., actions). -inf rules an action out.
        ref_logits: The starting policy.
        old_logits: The current policy.
        advantages: One for each action.
        alpha: The starting policy's weight in the penalty, from 0 to 1.
        beta: The strength of the penalty.

    Examples:
        >>> from jaxopt_suite import rl
        >>> float(rl.dual_kl_objective([0, 0], [0, 0], [0, 0], [1, 3]).round(3))
        2.0
    """
    arrays = floats_alike(
        logits=logits,
        ref_logits=ref_logits,
        old_logits=old_logits,
        advantages=advantages,
    )
    checks.shape("logits", arrays[0], ..., "actions")
    return _objective(*arrays, *_strengths(alpha, beta, arrays[0].dtype))


@jax.jit
def _objective(
    logits: Array, ref: Array, old: Array, advantages: Array, alpha: Array, beta: Array
) -> Array:
    logp = jax.nn.log_softmax(logits)
    ratio = jnp.where(logp == -jnp.inf, 0, logp - _log_mix(ref, old, alpha))
    advantages = jnp.where(logp == -jnp.inf, 0, advantages)
    return (jnp.exp(logp) * (advantages - beta * ratio)).sum(-1)


def dual_kl_optimal_policy(
    ref_logits: ArrayLike,
    old_logits: ArrayLike,
    advantages: ArrayLike,
    *,
    alpha: ArrayLike = 0.1,
    beta: ArrayLike = 0.05,
) -> Array:
    """Returns the log-probabilities of the maximiser of `dual_kl_objective`.

    It is proportional to `ref^alpha * old^(1 - alpha) * exp(A / beta)`. Fed back as
    `old_logits` it converges to `ref * exp(A / (alpha * beta))`, normalised.

    Args:
        ref_logits: The starting policy, shape (..., actions). -inf rules an action out.
        old_logits: The current policy.
        advantages: One for each action.
        alpha: The starting policy's weight in the penalty, from 0 to 1.
        beta: The strength of the penalty.

    Examples:
        >>> from jaxopt_suite import rl
        >>> logp = rl.dual_kl_optimal_policy([0, 0], [0, 0], [0, 1], beta=1.0)
        >>> round(float(logp[1] - logp[0]), 3)
        1.0
    """
    arrays = floats_alike(
        ref_logits=ref_logits, old_logits=old_logits, advantages=advantages
    )
    checks.shape("ref_logits", arrays[0], ..., "actions")
    return _optimum(*arrays, *_strengths(alpha, beta, arrays[0].dtype))


@jax.jit
def _optimum(
    ref: Array, old: Array, advantages: Array, alpha: Array, beta: Array
) -> Array:
    mix = _log_mix(ref, old, alpha)
    advantages = jnp.where(mix == -jnp.inf, -jnp.inf, advantages)
    gaps = advantages - lax.stop_gradient(advantages.max(-1, keepdims=True))
    return jax.nn.log_softmax(mix + _times(1 / beta, gaps))

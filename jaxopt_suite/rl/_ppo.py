"""PPO's pieces: the clipped loss, and advantages against a group or a critic."""

import functools
import math

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxopt_suite._core import checks, scan
from jaxopt_suite._numerics import safe_norm
from jaxopt_suite.rl._common import flags, floats_alike, masked_mean, setting

_REDUCTIONS = "sequence_mean", "token_mean", "sequence_mean_token_sum"
_MAX_LOG_RATIO = 20.0  # keeps the ratio and its gradient finite in float32


def surrogate(
    ratio: Array, bounded: Array, advantages: Array, low: Array, high: Array
) -> Array:
    """Returns PPO's loss for each sample. Plain PPO has `bounded` equal to `ratio`."""
    clipped = jnp.clip(bounded, 1 - low, 1 + high)
    return -jnp.minimum(ratio * advantages, clipped * advantages)


def _kl_estimate(log_ratio: Array) -> Array:
    """Returns exp(d) - d - 1, continued along its tangent where exp would overflow."""
    capped = jnp.minimum(log_ratio, _MAX_LOG_RATIO)
    return jnp.expm1(capped) * (1 + (log_ratio - capped)) - capped


def clipped_policy_loss(
    logp: ArrayLike,
    logp_old: ArrayLike,
    advantages: ArrayLike,
    mask: ArrayLike | None = None,
    *,
    clip_low: ArrayLike = 0.2,
    clip_high: ArrayLike = 0.28,
    dual_clip: ArrayLike = math.inf,
    reduction: str = "sequence_mean",
    logp_ref: ArrayLike | None = None,
    kl_weight: ArrayLike | None = None,
) -> tuple[Array, dict[str, Array]]:
    """Returns `-min(r A, clip(r, 1 - clip_low, 1 + clip_high) A)`, reduced over tokens.

    r is `exp(logp - logp_old)`, and at most exp(20). Only `logp` gets a gradient. From
    "Proximal Policy Optimization Algorithms", with the wider upper clip of DAPO.

    Args:
        logp: The policy's log-probability of each token or action, shape (..., T).
        logp_old: The same under the policy that drew them. It may be `logp` itself.
        advantages: The same shape.
        mask: False at tokens that are not the policy's own, which may hold anything.
        clip_low: How far the ratio may fall.
        clip_high: How far it may rise.
        dual_clip: Above 1. Where A < 0, a token's loss is at most `-dual_clip * A`.
        reduction: "sequence_mean" averages each sequence and then the sequences,
            "sequence_mean_token_sum" sums each instead, and "token_mean" averages all
            tokens at once. An empty sequence is not counted.
        logp_ref: The same under a reference policy. Give it with `kl_weight`.
        kl_weight: The weight of `exp(d) - d - 1`, with `d = logp_ref - logp`.

    Returns:
        The loss, and a dict of means over the tokens: `clipped_share`, and `approx_kl`
        from the old policy.

    Examples:
        >>> from jaxopt_suite import rl
        >>> loss, aux = rl.clipped_policy_loss([-1.0], [-2.0], [1.0])
        >>> round(float(loss), 2), float(aux["clipped_share"])
        (-1.28, 1.0)
    """
    if (logp_ref is None) != (kl_weight is None):
        raise ValueError("logp_ref and kl_weight must come together, got one of them.")
    reference = {} if logp_ref is None else {"logp_ref": logp_ref}
    arrays = floats_alike(
        logp=logp, logp_old=logp_old, advantages=advantages, **reference
    )
    checks.shape("logp", arrays[0], ..., "T")
    checks.choice("reduction", reduction, _REDUCTIONS)
    dtype = arrays[0].dtype
    return _clipped_loss(
        arrays,
        flags("mask", mask, arrays[0].shape),
        setting("clip_low", clip_low, dtype, 0, 1, "[]"),
        setting("clip_high", clip_high, dtype, 0, math.inf, "[]"),
        setting("dual_clip", dual_clip, dtype, 1, math.inf, "(]"),
        None if kl_weight is None else setting("kl_weight", kl_weight, dtype),
        reduction,
    )


@functools.partial(jax.jit, static_argnums=6)
def _clipped_loss(
    arrays: list[Array],
    mask: Array,
    low: Array,
    high: Array,
    dual: Array,
    kl_weight: Array | None,
    reduction: str,
) -> tuple[Array, dict[str, Array]]:
    logp, *fixed = (jnp.where(mask, x, 0) for x in arrays)
    logp_old, advantages, *reference = lax.stop_gradient(fixed)
    ratio = jnp.exp(jnp.minimum(logp - logp_old, _MAX_LOG_RATIO))
    capped = jnp.where(advantages < 0, jnp.minimum(ratio, dual), ratio)
    losses = surrogate(capped, capped, advantages, low, high)
    if kl_weight is not None:
        losses += kl_weight * _kl_estimate(reference[0] - logp)
    if reduction == "token_mean":
        loss = masked_mean(losses, mask)
    elif reduction == "sequence_mean":
        loss = masked_mean(masked_mean(losses, mask, -1), mask.any(-1))
    else:
        loss = masked_mean(losses.sum(-1), mask.any(-1))
    clipped = jnp.where(advantages > 0, ratio > 1 + high, ratio < 1 - low)
    clipped = (clipped & (advantages != 0)) | (capped < ratio)
    aux = {
        "clipped_share": masked_mean(clipped.astype(loss.dtype), mask),
        "approx_kl": masked_mean(_kl_estimate(logp - logp_old), mask),
    }
    return loss, lax.stop_gradient(aux)


def group_advantages(
    rewards: ArrayLike, mask: ArrayLike | None = None, *, scale: str = "none"
) -> Array:
    """Returns each reward less the mean of its group.

    An advantage within the rounding error of its group's rewards is exactly 0, so equal
    rewards give zeros at any scale.

    Args:
        rewards: Shape (..., G), with the answers to one prompt along the last axis.
        mask: False at answers to leave out. They may hold anything, count in neither
            the mean nor the scale, and get 0.
        scale: Divides by the advantages' root mean square over the "group", as GRPO
            does, over the whole "batch", as DAR does, or by "none".

    Examples:
        >>> from jaxopt_suite import rl
        >>> rl.group_advantages([[1.0, 0.0], [0.1, 0.1]]).tolist()
        [[0.5, -0.5], [0.0, 0.0]]
    """
    (rewards,) = floats_alike(rewards=rewards)
    checks.shape("rewards", rewards, ..., "G")
    checks.count("the last size of rewards", rewards.shape[-1], 1)
    checks.choice("scale", scale, ("none", "group", "batch"))
    return _group_advantages(rewards, flags("mask", mask, rewards.shape), scale)


@functools.partial(jax.jit, static_argnums=2)
def _group_advantages(rewards: Array, mask: Array, scale: str) -> Array:
    rewards = jnp.where(mask, rewards, 0)
    first = rewards.sum(-1, where=mask & (mask.cumsum(-1) == 1), keepdims=True)
    shifted = jnp.where(mask, rewards - first, 0)
    centered = jnp.where(mask, shifted - masked_mean(shifted, mask, -1)[..., None], 0)
    size = (abs(rewards) + 2 * abs(shifted)).max(-1, keepdims=True)
    noise = abs(centered) < jnp.finfo(rewards.dtype).eps * size
    centered -= lax.stop_gradient(jnp.where(noise, centered, 0))
    if scale == "none":
        return centered
    axis = -1 if scale == "group" else None
    count = jnp.maximum(mask.sum(axis, keepdims=True), 1).astype(rewards.dtype)
    spread = safe_norm(centered, axis, keepdims=True) / count**0.5
    return jnp.where(mask, centered / jnp.where(spread == 0, 1, spread), 0)


def gae(
    rewards: ArrayLike,
    values: ArrayLike,
    next_values: ArrayLike,
    terminated: ArrayLike | None = None,
    truncated: ArrayLike | None = None,
    *,
    discount: ArrayLike = 0.99,
    gae_lambda: ArrayLike = 0.95,
) -> Array:
    """Returns generalized advantage estimates. Add `values` for the critic's targets.

    `A[t] = rewards[t] + discount * (next_values[t] + gae_lambda * A[t+1]) - values[t]`
    within an episode. A truncation keeps `next_values[t]`, and a termination does not.
    From "High-Dimensional Continuous Control Using Generalized Advantage Estimation".

    Args:
        rewards: Shape (T, ...), time first, as `lax.scan` stacks it.
        values: The critic's value of the state before each step.
        next_values: Its value of the state after each step, before any reset.
        terminated: True where the step ended the episode for good.
        truncated: True where a time limit cut the episode after the step.
        discount: From 0 to 1.
        gae_lambda: From 0, one-step errors, to 1, whole returns.

    Examples:
        >>> from jaxopt_suite import rl
        >>> rl.gae([1, 1], [0, 0], [0, 9], [0, 1], discount=0.5, gae_lambda=1).tolist()
        [1.5, 1.0]
    """
    arrays = floats_alike(rewards=rewards, values=values, next_values=next_values)
    checks.shape("rewards", arrays[0], ..., "T")
    shape, dtype = arrays[0].shape, arrays[0].dtype
    return _gae(
        *arrays,
        flags("terminated", terminated, shape, False),
        flags("truncated", truncated, shape, False),
        setting("discount", discount, dtype, 0, 1, "[]"),
        setting("gae_lambda", gae_lambda, dtype, 0, 1, "[]"),
    )


@jax.jit
def _gae(
    rewards: Array,
    values: Array,
    next_values: Array,
    terminated: Array,
    truncated: Array,
    discount: Array,
    gae_lambda: Array,
) -> Array:
    errors = rewards + discount * jnp.where(terminated, 0, next_values) - values

    def back(later: Array, step: tuple[Array, Array]) -> tuple[Array, Array]:
        error, ended = step
        advantage = error + discount * gae_lambda * jnp.where(ended, 0, later)
        return advantage, advantage

    last = jnp.zeros(errors.shape[1:], errors.dtype)
    _, advantages = scan(back, last, (errors, terminated | truncated), reverse=True)
    return advantages

"""GVPO: advantages that punish the steps that failed. GRPO is its baseline.

"Group Verification-based Policy Optimization for Interactive Coding Agents", OpenReview
RY47Tq0VsV.

Let a be a trajectory's reward less its group's mean, and b the penalty. A token gets

    A = a            in a step that succeeded, and in a failed one
    A = 0            if a > 0,
    A = -b           if a = 0,
    A = (1 + b) a    if a < 0.

That is `_shaped_advantages`. The loss is PPO's on A, with a dual clip where A < 0.
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxopt_suite._core import checks
from jaxopt_suite.rl._common import flags, floats_alike, masked_mean, setting
from jaxopt_suite.rl._ppo import clipped_policy_loss, group_advantages


@functools.partial(jax.jit, static_argnums=5)
def _shaped_advantages(
    outcome: Array,
    failed: Array,
    mask: Array,
    penalty: Array,
    atol: Array,
    shaping: str,
) -> Array:
    a = outcome[..., None]
    zero = abs(a) <= atol
    a = jnp.where(zero & (a != 0), 0, a)
    if shaping == "gvpo":
        shaped = jnp.where(zero, -penalty, (1 + penalty) * jnp.minimum(a, 0))
    else:
        shaped = a - penalty if shaping == "additive" else a
    return jnp.where(mask, jnp.where(failed != 0, shaped, a), 0)


def gvpo_advantages(
    rewards: ArrayLike,
    failed: ArrayLike,
    mask: ArrayLike | None = None,
    *,
    penalty: ArrayLike = 0.2,
    shaping: str = "gvpo",
    scale: str = "none",
    atol: ArrayLike = 0.0,
) -> Array:
    """Returns each token's advantage, from the outcome and from the steps that failed.

    A token gets its trajectory's `a = group_advantages(rewards)`. In a failed step it
    gets 0 if a > 0, `-penalty` if a = 0, and `(1 + penalty) * a` if a < 0. So a group
    of equal rewards still teaches: do not filter it out.

    Args:
        rewards: The outcome of each trajectory, shape (..., G).
        failed: Shape (..., G, T), true at the tokens of a failed step.
        mask: False at the environment's tokens and at padding, which get 0. A
            trajectory that is masked out whole does not count in its group.
        penalty: The paper's b.
        shaping: "gvpo", or the ablations "additive", `a - penalty` in every failed
            step, and "none".
        scale: As in `group_advantages`.
        atol: Counts an outcome advantage up to this size as 0. One within the
            rounding error of the rewards always is.

    Examples:
        >>> from jaxopt_suite import rl
        >>> found = rl.gvpo_advantages([1.0, 0.5, 0.0], [[False, True]] * 3)
        >>> [[round(x, 3) for x in row] for row in found.tolist()]
        [[0.5, 0.0], [0.0, -0.2], [-0.5, -0.6]]
    """
    rewards = checks.shaped("rewards", rewards, ..., "G")
    failed = checks.shaped(
        "failed", failed, *rewards.shape, "T", because="to match rewards"
    )
    mask = flags("mask", mask, failed.shape)
    outcome = group_advantages(rewards, mask.any(-1), scale=scale)
    checks.choice("shaping", shaping, ("gvpo", "additive", "none"))
    return _shaped_advantages(
        outcome,
        failed,
        mask,
        setting("penalty", penalty, outcome.dtype),
        setting("atol", atol, outcome.dtype),
        shaping,
    )


def gvpo_loss(
    logp: ArrayLike,
    logp_old: ArrayLike,
    rewards: ArrayLike,
    failed: ArrayLike,
    mask: ArrayLike | None = None,
    *,
    penalty: ArrayLike = 0.2,
    shaping: str = "gvpo",
    scale: str = "none",
    atol: ArrayLike = 0.0,
    clip_low: ArrayLike = 0.2,
    clip_high: ArrayLike = 0.28,
    dual_clip: ArrayLike = 3.0,
    reduction: str = "sequence_mean",
    logp_ref: ArrayLike | None = None,
    kl_weight: ArrayLike | None = None,
) -> tuple[Array, dict[str, Array]]:
    """Returns `clipped_policy_loss` on `gvpo_advantages`.

    From "Group Verification-based Policy Optimization for Interactive Coding Agents".
    It is not Group Variance Policy Optimization, which has the same initials.

    Args:
        logp: The policy's log-probability of each token, shape (..., G, T).
        logp_old: The same under the policy that drew them.
        rewards: The outcome of each trajectory, shape (..., G).
        failed: True at the tokens of a failed step; see `steps_to_tokens`.
        mask: False at the environment's tokens and at padding. A trajectory that is
            masked out whole does not count in its group, whatever its reward.
        penalty: As in `gvpo_advantages`.
        shaping: As in `gvpo_advantages`.
        scale: As in `group_advantages`.
        atol: As in `gvpo_advantages`.
        clip_low: As in `clipped_policy_loss`.
        clip_high: As in `clipped_policy_loss`.
        dual_clip: As in `clipped_policy_loss`.
        reduction: As in `clipped_policy_loss`.
        logp_ref: As in `clipped_policy_loss`.
        kl_weight: As in `clipped_policy_loss`.

    Returns:
        The loss, and a dict of `clipped_share`, `approx_kl` and `failed_share`.

    Examples:
        >>> from jaxopt_suite import rl
        >>> logp = [[-1.0], [-2.0]]
        >>> loss, aux = rl.gvpo_loss(logp, logp, [1.0, 1.0], [[True], [False]])
        >>> round(float(loss), 3), float(aux["failed_share"])
        (0.1, 0.5)
    """
    logp, rewards = _tokens_and_rewards(logp, rewards)
    failed = flags("failed", checks.real_array("failed", failed), logp.shape)
    mask = flags("mask", mask, logp.shape)
    advantages = gvpo_advantages(
        rewards,
        failed,
        mask,
        penalty=penalty,
        shaping=shaping,
        scale=scale,
        atol=atol,
    )
    loss, aux = clipped_policy_loss(
        logp,
        logp_old,
        advantages,
        mask,
        clip_low=clip_low,
        clip_high=clip_high,
        dual_clip=dual_clip,
        reduction=reduction,
        logp_ref=logp_ref,
        kl_weight=kl_weight,
    )
    return loss, aux | {"failed_share": masked_mean(failed.astype(loss.dtype), mask)}


def steps_to_tokens(step_failed: ArrayLike, step_id: ArrayLike) -> Array:
    """Returns for each token whether its step failed.

    Args:
        step_failed: Booleans of shape (..., S).
        step_id: The step of each token, shape (..., T). One outside 0 to S - 1, such as
            -1 at padding, gives false.

    Examples:
        >>> from jaxopt_suite import rl
        >>> rl.steps_to_tokens([False, True], [0, 0, 1, -1]).tolist()
        [False, False, True, False]
    """
    failed = checks.shaped("step_failed", step_failed, ..., "S")
    ids = checks.integer_array("step_id", step_id)
    checks.shape("step_id", ids, *failed.shape[:-1], "T", because="like step_failed")
    found = jnp.take_along_axis(failed != 0, ids, -1, mode="fill", fill_value=False)
    return found & (ids >= 0)


def grpo_loss(
    logp: ArrayLike,
    logp_old: ArrayLike,
    rewards: ArrayLike,
    mask: ArrayLike | None = None,
    *,
    clip_low: ArrayLike = 0.2,
    clip_high: ArrayLike = 0.2,
    dual_clip: ArrayLike = math.inf,
    reduction: str = "sequence_mean",
    logp_ref: ArrayLike | None = None,
    kl_weight: ArrayLike | None = None,
) -> tuple[Array, dict[str, Array]]:
    """Returns `clipped_policy_loss` on rewards standardised within each group.

    From "DeepSeekMath: Pushing the Limits of Mathematical Reasoning in Open Language
    Models".

    Args:
        logp: The policy's log-probability of each token, shape (..., G, T).
        logp_old: The same under the policy that drew them.
        rewards: The outcome of each trajectory, shape (..., G).
        mask: False at the environment's tokens and at padding. A trajectory that is
            masked out whole does not count in its group, whatever its reward.
        clip_low: As in `clipped_policy_loss`.
        clip_high: As in `clipped_policy_loss`.
        dual_clip: As in `clipped_policy_loss`.
        reduction: As in `clipped_policy_loss`.
        logp_ref: As in `clipped_policy_loss`.
        kl_weight: As in `clipped_policy_loss`.

    Examples:
        >>> from jaxopt_suite import rl
        >>> loss, _ = rl.grpo_loss([[-1.0], [-2.0]], [[-2.0], [-2.0]], [1.0, 0.0])
        >>> round(float(loss), 3)
        -0.1
    """
    logp, rewards = _tokens_and_rewards(logp, rewards)
    mask = flags("mask", mask, logp.shape)
    advantages = group_advantages(rewards, mask.any(-1), scale="group")
    return clipped_policy_loss(
        logp,
        logp_old,
        jnp.broadcast_to(advantages[..., None], logp.shape),
        mask,
        clip_low=clip_low,
        clip_high=clip_high,
        dual_clip=dual_clip,
        reduction=reduction,
        logp_ref=logp_ref,
        kl_weight=kl_weight,
    )


def _tokens_and_rewards(logp: Any, rewards: Any) -> tuple[Array, Array]:
    (logp,) = floats_alike(logp=logp)
    checks.shape("logp", logp, ..., "G", "T")
    rewards = checks.shaped(
        "rewards", rewards, *logp.shape[:-1], because="to match logp"
    )
    return logp, jnp.asarray(rewards, checks.float_dtype(logp, rewards))

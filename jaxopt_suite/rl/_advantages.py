"""Advantages: against a group's mean reward, or against a critic."""

import functools

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxopt_suite._core import checks
from jaxopt_suite._kernels import vary_like
from jaxopt_suite._numerics import safe_norm
from jaxopt_suite.rl._arguments import flags, floats, setting


def group_advantages(rewards: ArrayLike, *, scale: str = "none") -> Array:
    """Returns each reward less the mean of its group.

    An advantage within the rounding error of its group's rewards is exactly 0, so equal
    rewards give zeros at any scale.

    Args:
        rewards: Shape (..., G), with the answers to one prompt along the last axis.
        scale: Divides by the advantages' root mean square over the "group", as GRPO
            does, over the whole "batch", as DAR does, or by "none".

    Examples:
        >>> from jaxopt_suite import rl
        >>> rl.group_advantages([[1.0, 0.0], [0.1, 0.1]]).tolist()
        [[0.5, -0.5], [0.0, 0.0]]
    """
    (rewards,) = floats(rewards=rewards)
    checks.shape("rewards", rewards, ..., "G")
    checks.count("the last size of rewards", rewards.shape[-1], 1)
    checks.choice("scale", scale, ("none", "group", "batch"))
    return _group_advantages(rewards, scale)


@functools.partial(jax.jit, static_argnums=1)
def _group_advantages(rewards: Array, scale: str) -> Array:
    shifted = rewards - rewards[..., :1]
    centered = shifted - shifted.mean(-1, keepdims=True)
    size = (abs(rewards) + 2 * abs(shifted)).max(-1, keepdims=True)
    noise = abs(centered) < jnp.finfo(rewards.dtype).eps * size
    centered -= lax.stop_gradient(jnp.where(noise, centered, 0))
    if scale == "none":
        return centered
    axis, count = (-1, rewards.shape[-1]) if scale == "group" else (None, rewards.size)
    spread = safe_norm(centered, axis, keepdims=True) / count**0.5
    return centered / jnp.where(spread == 0, 1, spread)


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
    arrays = floats(rewards=rewards, values=values, next_values=next_values)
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
        advantage = step[0] + discount * gae_lambda * jnp.where(step[1], 0, later)
        return advantage, advantage

    steps = errors, terminated | truncated
    last = vary_like(jnp.zeros(errors.shape[1:], errors.dtype), steps, gae_lambda)
    return lax.scan(back, last, steps, reverse=True)[1]

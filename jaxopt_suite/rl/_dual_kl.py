"""The dual-KL objective: its exact optimum, and its weighted likelihood loss."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from jaxopt_suite._core import checks
from jaxopt_suite.rl._arguments import flags, floats, setting
from jaxopt_suite.rl._arrays import masked_mean


def strengths(alpha: Any, beta: Any, dtype: DTypeLike) -> tuple[Array, Array]:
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
        alpha: The starting policy's share of the penalty, from 0 to 1.
        beta: The strength of the penalty.

    Examples:
        >>> from jaxopt_suite import rl
        >>> float(rl.dual_kl_objective([0, 0], [0, 0], [0, 0], [1, 3]).round(3))
        2.0
    """
    arrays = floats(
        logits=logits,
        ref_logits=ref_logits,
        old_logits=old_logits,
        advantages=advantages,
    )
    checks.shape("logits", arrays[0], ..., "actions")
    return _objective(*arrays, *strengths(alpha, beta, arrays[0].dtype))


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
        alpha: The starting policy's share of the penalty, from 0 to 1.
        beta: The strength of the penalty.

    Examples:
        >>> from jaxopt_suite import rl
        >>> logp = rl.dual_kl_optimal_policy([0, 0], [0, 0], [0, 1], beta=1.0)
        >>> round(float(logp[1] - logp[0]), 3)
        1.0
    """
    arrays = floats(ref_logits=ref_logits, old_logits=old_logits, advantages=advantages)
    checks.shape("ref_logits", arrays[0], ..., "actions")
    return _optimum(*arrays, *strengths(alpha, beta, arrays[0].dtype))


@jax.jit
def _optimum(
    ref: Array, old: Array, advantages: Array, alpha: Array, beta: Array
) -> Array:
    mix = _log_mix(ref, old, alpha)
    advantages = jnp.where(mix == -jnp.inf, -jnp.inf, advantages)
    gaps = advantages - lax.stop_gradient(advantages.max(-1, keepdims=True))
    return jax.nn.log_softmax(mix + _times(1 / beta, gaps))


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
        advantages: Such as `group_advantages(rewards, scale="batch")`.
        mask: False at answers that are padding, which may hold anything.
        alpha: The starting policy's share of the penalty, from 0 to 1.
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
    arrays = floats(
        logp=logp, logp_ref=logp_ref, logp_old=logp_old, advantages=advantages
    )
    checks.shape("logp", arrays[0], ..., "K")
    dtype = arrays[0].dtype
    return _dar_loss(
        arrays,
        flags("mask", mask, arrays[0].shape),
        *strengths(alpha, beta, dtype),
        setting("max_weight", max_weight, dtype, 0, math.inf, "(]"),
        checks.flag("normalize_weights", normalize_weights),
    )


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

    def shares(axis: int | None) -> Array:
        return jnp.where(mask, jax.nn.softmax(log_w, axis), 0)

    if normalize:
        weights = shares(-1) * mask.sum(-1, keepdims=True).astype(raw.dtype)
        squares = ((weights / jnp.maximum(weights.sum(), 1)) ** 2).sum()
    else:
        weights, squares = jnp.exp(log_w), (shares(None) ** 2).sum()
    aux = {
        "weights": weights,
        "clipped_share": masked_mean((raw > log_w).astype(raw.dtype), mask),
        "effective_sample_size": jnp.where(squares == 0, 0, 1 / squares),
        "kl": masked_mean(old - ref, mask),
    }
    aux = lax.stop_gradient(aux)
    return masked_mean(-aux["weights"] * logp, mask), aux

"""The losses of Guided Policy Optimization and of its baselines."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from jaxopt_suite._core import checks
from jaxopt_suite.rl._arguments import flags, floats, setting
from jaxopt_suite.rl._arrays import masked_mean
from jaxopt_suite.rl._clipped import surrogate
from jaxopt_suite.rl._distributions import Distribution, entropy, kl, log_prob

METHODS = "clip", "penalty", "naive", "ppo_bc", "asymmetric"
_MAX_LOG_RATIO = 10.0


def loss_settings(
    dtype: DTypeLike, clip: Any, delta: Any, alpha: Any, entropy_weight: Any
) -> dict[str, Array]:
    """Accepts the settings that the loss and the training loop share."""
    return {
        "clip": setting("clip", clip, dtype),
        "delta": setting("delta", delta, dtype),
        "alpha": setting("alpha", alpha, dtype),
        "entropy_weight": setting("entropy_weight", entropy_weight, dtype),
    }


def _checked(named: dict[str, Any], actions: Any) -> tuple[list[Distribution], Array]:
    if not isinstance(named["guider"], tuple):
        logits = floats(**named)
        actions = checks.integer_array("actions", actions)
        checks.shape("guider", logits[0], ..., "actions")
        checks.shape("actions", actions, *logits[0].shape[:-1], because="like guider")
        return list(logits), actions
    parts = {}
    for name, value in named.items():
        if not isinstance(value, tuple) or len(value) != 2:
            found = type(value).__name__
            raise TypeError(f"{name} must be a tuple (mean, scale), got {found}.")
        parts |= {f"the mean of {name}": value[0], f"the scale of {name}": value[1]}
    *arrays, actions = floats(**parts, actions=actions)
    checks.shape("actions", actions, ..., "dimensions")
    return list(zip(arrays[::2], arrays[1::2], strict=True)), actions


def gpo_loss(
    guider: Any,
    learner: Any,
    behavior: Any,
    actions: ArrayLike,
    advantages: ArrayLike,
    mask: ArrayLike | None = None,
    *,
    method: str = "clip",
    clip: ArrayLike = 0.3,
    delta: ArrayLike = 0.2,
    alpha: ArrayLike = 2.0,
    kl_weight: ArrayLike | None = None,
    entropy_weight: ArrayLike = 0.0,
) -> tuple[Array, dict[str, Array]]:
    """Returns the policy loss of a privileged guider and of its learner.

    From "Guided Policy Optimization under Partial Observability". With `imitate` the KL
    from guider to learner as it trains the learner, `pull` the same KL as it trains the
    guider, and k the `kl_weight`, the methods are::

        clip        PPO'(guider) + outside * pull + imitate + alpha * PPO(learner)
        penalty     PPO(guider) + k * pull + imitate + k * PPO(learner)
        naive       PPO(guider) + k * pull + imitate
        ppo_bc      PPO(guider) + imitate
        asymmetric  PPO(learner)

    PPO' gains nothing from moving the guider beyond a ratio of `1 +- delta` to the
    learner, and `outside` marks the samples that lie there. The critic's loss is not
    included.

    Args:
        guider: Logits of shape (..., actions), or a Gaussian's tuple (mean, scale).
        learner: The same, from the observation alone.
        behavior: The same, of the policy that drew the actions: the guider at that
            time, or for "asymmetric" the learner. It gets no gradient.
        actions: Integers of shape (...), or the Gaussian's samples before any tanh.
        advantages: Shape (...), used as they are.
        mask: Shape (...), false at padding, which may hold anything.
        method: One of the five above.
        clip: PPO's clip.
        delta: For "clip", how far the guider may run ahead.
        alpha: For "clip", the weight of the learner's own PPO loss.
        kl_weight: For "penalty" and "naive" alone; see `update_kl_weight`.
        entropy_weight: The weight of a bonus for the acting policy's entropy.

    Returns:
        The loss, and a dict of the means `imitation_kl` and `outside_share`.

    Examples:
        >>> from jaxopt_suite import rl
        >>> logits = [[0.0, 0.0]]
        >>> round(float(rl.gpo_loss(logits, logits, logits, [1], [1.0])[0]), 3)
        -3.0
    """
    checks.choice("method", method, METHODS)
    if (kl_weight is None) == (method in ("penalty", "naive")):
        raise ValueError(
            'kl_weight goes with the methods "penalty" and "naive", which need it, '
            f'got {kl_weight} with "{method}".'
        )
    named = {"guider": guider, "learner": learner, "behavior": behavior}
    policies, actions = _checked(named, actions)
    first = jax.tree.leaves(policies)[0]
    advantages = checks.real_array("advantages", advantages)
    checks.shape("advantages", advantages, *first.shape[:-1], because="like guider")
    settings = loss_settings(first.dtype, clip, delta, alpha, entropy_weight)
    if kl_weight is not None:
        settings["kl_weight"] = setting("kl_weight", kl_weight, first.dtype)
    mask = flags("mask", mask, advantages.shape)
    advantages = jnp.asarray(advantages, first.dtype)
    return _gpo_loss(policies, actions, advantages, mask, settings, method)


@functools.partial(jax.jit, static_argnums=5)
def _gpo_loss(
    policies: list[Distribution],
    actions: Array,
    advantages: Array,
    mask: Array,
    settings: dict[str, Array],
    method: str,
) -> tuple[Array, dict[str, Array]]:
    frozen = lax.stop_gradient
    guider, learner, behavior = jax.tree.map(
        lambda x: jnp.where(mask[..., None], x, 1), policies
    )
    real = mask if actions.ndim == mask.ndim else mask[..., None]
    actions = frozen(jnp.where(real, actions, 0))
    advantages = frozen(jnp.where(mask, advantages, 0))
    mu, pi, old = (log_prob(x, actions) for x in (guider, learner, frozen(behavior)))

    def ratio(log_ratio: Array) -> Array:
        return jnp.exp(jnp.minimum(log_ratio, _MAX_LOG_RATIO))

    def ppo(r: Array, bounded: Array) -> Array:
        return surrogate(r, bounded, advantages, settings["clip"], settings["clip"])

    r_mu, r_pi = ratio(mu - old), ratio(pi - old)
    imitate, pull = kl(frozen(guider), learner), kl(guider, frozen(learner))
    lead, delta = ratio(mu - frozen(pi)), settings["delta"]
    outside = abs(lead - 1) > delta
    if method == "asymmetric":
        losses = ppo(r_pi, r_pi)
    elif method == "clip":
        bounded = jnp.clip(lead, 1 - delta, 1 + delta) * frozen(r_pi)
        losses = ppo(r_mu, bounded) + jnp.where(outside, pull, 0) + imitate
        losses += settings["alpha"] * ppo(r_pi, r_pi)
    else:
        losses = ppo(r_mu, r_mu) + imitate
        if method != "ppo_bc":
            losses += settings["kl_weight"] * pull
        if method == "penalty":
            losses += settings["kl_weight"] * ppo(r_pi, r_pi)
    acting = learner if method == "asymmetric" else guider
    losses -= settings["entropy_weight"] * entropy(acting)
    aux = {
        "imitation_kl": masked_mean(imitate, mask),
        "outside_share": masked_mean(outside.astype(losses.dtype), mask),
    }
    return masked_mean(losses, mask), frozen(aux)


def update_kl_weight(
    kl_weight: ArrayLike, imitation_kl: ArrayLike, *, kl_target: ArrayLike = 0.01
) -> Array:
    """Returns GPO-penalty's weight for the next epoch.

    A weight of about 0 jumps to 0.1 once the KL passes its target. Then it grows by a
    factor of 1.2, up to 10, if the KL is above 1.2 times the target, and shrinks by
    that factor if it is below the target over 1.2.

    Args:
        kl_weight: The weight so far. Start at 0.
        imitation_kl: The epoch's mean of it, from `gpo_loss`.
        kl_target: The KL to hold.

    Examples:
        >>> from jaxopt_suite import rl
        >>> round(float(rl.update_kl_weight(0.0, 0.5)), 3)
        0.12
    """
    k, found = floats(kl_weight=kl_weight, imitation_kl=imitation_kl)
    return _next_weight(k, found / setting("kl_target", kl_target, k.dtype, ends="()"))


@jax.jit
def _next_weight(k: Array, excess: Array) -> Array:
    k = jnp.where((k < 1e-5) & (excess > 1), 0.1, k)
    k = jnp.where(excess > 1.2, k * 1.2, jnp.where(excess < 1 / 1.2, k / 1.2, k))
    return jnp.where(jnp.isnan(excess), jnp.nan, jnp.minimum(k, 10))

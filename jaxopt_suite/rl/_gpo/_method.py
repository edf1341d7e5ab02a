"""Guided Policy Optimization: a guider that sees the state trains one that does not.

"Guided Policy Optimization under Partial Observability", arXiv 2505.15418.

The guider mu collects the steps. With the learner pi, and sg for no gradient,

    GPO-clip     PPO'(mu) + [|mu / pi - 1| > delta] KL(mu || sg pi)
                 + KL(sg mu || pi) + alpha PPO(pi),
    GPO-penalty  PPO(mu) + k KL(mu || sg pi) + KL(sg mu || pi) + k PPO(pi),

where PPO' also clips the ratio mu / pi to 1 +- delta. That is `_gpo_loss`. After each
epoch `_next_weight` adapts k.
"""

import functools
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from jaxopt_suite._core import Progress, checks, filter_jit, scan
from jaxopt_suite._numerics import descend
from jaxopt_suite.rl._common import flags, floats_alike, masked_mean, setting
from jaxopt_suite.rl._gpo._policy import (
    Distribution,
    Environment,
    GuidedPolicy,
    Transition,
    advance,
    both_roles,
    check_setup,
    entropy,
    float_type,
    kl,
    log_prob,
    start,
    with_statistics,
)
from jaxopt_suite.rl._ppo import gae, group_advantages, surrogate

METHODS = "clip", "penalty", "naive", "ppo_bc", "asymmetric"
_MAX_LOG_RATIO = 10.0  # keeps the ratios and their products finite
# The authors' rule for k: what counts as 0, its restart, its factor and its cap.
_K_ZERO, _K_START, _K_FACTOR, _K_MAX = 1e-5, 0.1, 1.2, 10


@functools.partial(jax.jit, static_argnums=5)
def _gpo_loss(
    policies: list[Distribution],
    actions: Array,
    advantages: Array,
    mask: Array,
    settings: dict[str, Array],
    method: str,
) -> tuple[Array, dict[str, Array]]:
    sg = lax.stop_gradient
    guider, learner, behavior = jax.tree.map(
        lambda x: jnp.where(mask[..., None], x, 1), policies
    )
    real = mask if actions.ndim == mask.ndim else mask[..., None]
    actions = sg(jnp.where(real, actions, 0))
    advantages = sg(jnp.where(mask, advantages, 0))
    mu, pi, old = (log_prob(x, actions) for x in (guider, learner, sg(behavior)))

    def ratio(log_ratio: Array) -> Array:
        return jnp.exp(jnp.minimum(log_ratio, _MAX_LOG_RATIO))

    def ppo(r: Array, bounded: Array) -> Array:
        return surrogate(r, bounded, advantages, settings["clip"], settings["clip"])

    r_mu, r_pi = ratio(mu - old), ratio(pi - old)
    imitate, backtrack = kl(sg(guider), learner), kl(guider, sg(learner))
    mu_over_pi, delta = ratio(mu - sg(pi)), settings["delta"]
    outside = abs(mu_over_pi - 1) > delta
    if method == "asymmetric":
        losses = ppo(r_pi, r_pi)
    elif method == "clip":
        bounded = jnp.clip(mu_over_pi, 1 - delta, 1 + delta) * sg(r_pi)
        losses = ppo(r_mu, bounded) + jnp.where(outside, backtrack, 0) + imitate
        losses += settings["alpha"] * ppo(r_pi, r_pi)
    else:
        losses = ppo(r_mu, r_mu) + imitate
        if method != "ppo_bc":
            losses += settings["kl_weight"] * backtrack
        if method == "penalty":
            losses += settings["kl_weight"] * ppo(r_pi, r_pi)
    acting = learner if method == "asymmetric" else guider
    losses -= settings["entropy_weight"] * entropy(acting)
    aux = {
        "imitation_kl": masked_mean(imitate, mask),
        "outside_share": masked_mean(outside.astype(losses.dtype), mask),
    }
    return masked_mean(losses, mask), sg(aux)


@jax.jit
def _next_weight(k: Array, excess: Array) -> Array:
    k = jnp.where((k < _K_ZERO) & (excess > 1), _K_START, k)
    k = jnp.where(excess < 1 / _K_FACTOR, k / _K_FACTOR, k)
    k = jnp.where(excess > _K_FACTOR, k * _K_FACTOR, k)
    return jnp.where(jnp.isnan(excess), jnp.nan, jnp.minimum(k, _K_MAX))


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
        logits = floats_alike(**named)
        actions = checks.integer_array("actions", actions)
        checks.shape("guider", logits[0], ..., "actions")
        checks.shape("actions", actions, *logits[0].shape[:-1], because="like guider")
        return list(logits), actions
    parts = {}
    for name, value in named.items():
        if not isinstance(value, tuple) or len(value) != 2:
            found = type(value).__name__
            raise TypeError(f"{name} must be a tuple (mean, scale), got {found}.")
        parts[f"the mean of {name}"], parts[f"the scale of {name}"] = value
    *arrays, actions = floats_alike(**parts, actions=actions)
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
    from guider to learner as it trains the learner, `backtrack` the same KL as it
    trains the guider, and k the `kl_weight`, the methods are::

        clip        PPO'(guider) + outside * backtrack + imitate + alpha * PPO(learner)
        penalty     PPO(guider) + k * backtrack + imitate + k * PPO(learner)
        naive       PPO(guider) + k * backtrack + imitate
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
    advantages = checks.shaped(
        "advantages", advantages, *first.shape[:-1], because="like guider"
    )
    settings = loss_settings(first.dtype, clip, delta, alpha, entropy_weight)
    if kl_weight is not None:
        settings["kl_weight"] = setting("kl_weight", kl_weight, first.dtype)
    mask = flags("mask", mask, advantages.shape)
    advantages = jnp.asarray(advantages, first.dtype)
    return _gpo_loss(policies, actions, advantages, mask, settings, method)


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
    k, found = floats_alike(kl_weight=kl_weight, imitation_kl=imitation_kl)
    return _next_weight(k, found / setting("kl_target", kl_target, k.dtype, ends="()"))


class _Plan(NamedTuple):
    method: str
    num_updates: int
    num_envs: int
    unroll_length: int
    num_epochs: int
    num_minibatches: int
    progress: bool


class _Batch(NamedTuple):
    """Each field has an axis of environments, and then all but `memory` of time."""

    steps: Transition
    advantages: Array
    targets: Array
    memory: Array | None


class _Learning(NamedTuple):
    weights: Any
    optimizer_state: Any
    kl_weight: Array


def train_gpo(
    env: Environment,
    policy: GuidedPolicy,
    optimizer: optax.GradientTransformation,
    *,
    key: Array,
    num_updates: int,
    method: str = "clip",
    num_envs: int = 64,
    unroll_length: int = 16,
    num_epochs: int = 4,
    num_minibatches: int = 4,
    discount: ArrayLike = 0.99,
    gae_lambda: ArrayLike = 0.95,
    clip: ArrayLike = 0.3,
    delta: ArrayLike = 0.2,
    alpha: ArrayLike = 2.0,
    kl_target: ArrayLike = 0.01,
    entropy_weight: ArrayLike = 0.0,
    value_weight: ArrayLike = 0.25,
    args: tuple[Any, ...] = (),
    progress: bool = False,
) -> tuple[GuidedPolicy, dict[str, Array]]:
    """Trains a learner through a guider that sees the state, in one compiled loop.

    Each update collects steps with the guider, and then descends on `gpo_loss` plus the
    critic's squared error, with advantages standardised in each minibatch. Map it over
    seeds or float settings with `eqx.filter_vmap`. From "Guided Policy Optimization
    under Partial Observability".

    Args:
        env: An `Environment`.
        policy: A `GuidedPolicy`.
        optimizer: Any optax optimizer. The paper has Adam at 3e-4, with the gradient's
            norm clipped to 1.
        key: A random key.
        num_updates: How many batches are collected.
        method: As in `gpo_loss`. With "asymmetric" the learner collects.
        num_envs: How many environments run side by side.
        unroll_length: The steps of each in a batch, and of a GRU's backpropagation.
        num_epochs: The passes over each batch.
        num_minibatches: The optimizer's steps in each pass. It must divide `num_envs`.
        discount: As in `gae`.
        gae_lambda: As in `gae`.
        clip: As in `gpo_loss`.
        delta: As in `gpo_loss`.
        alpha: As in `gpo_loss`.
        kl_target: As in `update_kl_weight`, for "penalty" and "naive".
        entropy_weight: As in `gpo_loss`.
        value_weight: The weight of the critic's error.
        args: More arguments of the environment's functions.
        progress: Shows a bar with the mean reward of a step.

    Returns:
        The trained policy, and a dict with a value for each update: `loss`,
        `value_loss`, `imitation_kl`, `outside_share`, `kl_weight`, the mean `reward` of
        a step, and the mean `episode_return`, which is NaN if no episode ended. The
        last two are the collecting role's: judge the learner by `evaluate_learner`. A
        step whose loss or gradient is not finite is skipped, and makes `loss` NaN.

    Examples:
        >>> import jax
        >>> import optax
        >>> from jaxopt_suite import rl
        >>> env = rl.Environment(
        ...     lambda key: 0,
        ...     lambda key, world, action: (world, action, True, False),
        ...     lambda key, world: ([world], [0.0]),
        ... )
        >>> key = jax.random.key(0)
        >>> policy = rl.GuidedPolicy(1, 1, 2, width=8, key=key)
        >>> sgd = optax.sgd(0.1)
        >>> policy, _ = rl.train_gpo(env, policy, sgd, key=key, num_updates=5)
        >>> int(policy([0.0])[0])
        1
    """
    check_setup(env, policy)
    checks.optimizer("optimizer", optimizer)
    checks.choice("method", method, METHODS)
    plan = _Plan(
        method,
        checks.count("num_updates", num_updates, 1),
        checks.count("num_envs", num_envs, 1),
        checks.count("unroll_length", unroll_length, 1),
        checks.count("num_epochs", num_epochs, 1),
        checks.count("num_minibatches", num_minibatches, 1),
        checks.flag("progress", progress),
    )
    if num_envs % num_minibatches or num_envs * unroll_length < 2 * num_minibatches:
        raise ValueError(
            f"num_minibatches must divide num_envs, {num_envs}, and leave two steps or "
            f"more in each, got {num_minibatches}."
        )
    dtype = float_type(policy)
    settings = {
        "loss": loss_settings(dtype, clip, delta, alpha, entropy_weight),
        "gae": {
            "discount": setting("discount", discount, dtype, 0, 1, "[]"),
            "gae_lambda": setting("gae_lambda", gae_lambda, dtype, 0, 1, "[]"),
        },
        "kl_target": setting("kl_target", kl_target, dtype, ends="()"),
        "value_weight": setting("value_weight", value_weight, dtype),
    }
    key, args = checks.key(key), checks.arguments(args)
    return _train(env, policy, optimizer, key, plan, settings, args)


def _replay(policy: GuidedPolicy, steps: Transition, memory: Array | None) -> Any:
    """Returns both roles' distributions along one environment's steps."""
    if memory is None:
        *roles, _ = jax.vmap(lambda x: both_roles(policy, x.state, x.obs, None))(steps)
        return roles

    def step(memory: Any, x: Transition) -> tuple[Array, Any]:
        guider, learner, memory = both_roles(policy, x.state, x.obs, memory)
        return jnp.where(x.terminated | x.truncated, 0, memory), (guider, learner)

    _, roles = scan(step, memory, steps)
    return roles


def _loss(
    policy: GuidedPolicy, batch: _Batch, kl_weight: Array, method: str, settings: Any
) -> tuple[Array, dict[str, Array]]:
    steps = batch.steps
    guider, learner = jax.vmap(lambda *x: _replay(policy, *x))(steps, batch.memory)
    advantages = group_advantages(batch.advantages.ravel(), scale="batch")
    loss, aux = gpo_loss(
        guider,
        learner,
        steps.behavior,
        steps.action,
        advantages.reshape(batch.advantages.shape),
        method=method,
        kl_weight=kl_weight if method in ("penalty", "naive") else None,
        **settings["loss"],
    )
    values = jax.vmap(jax.vmap(policy.value))(steps.state, steps.obs)
    error = ((values - batch.targets) ** 2).mean()
    return loss + settings["value_weight"] * error, aux | {"value_loss": error}


def _batch(
    policy: GuidedPolicy, steps: Transition, memory: Array | None, settings: Any
) -> _Batch:
    """Adds advantages to the steps, and puts the environments before time."""
    value_fn = jax.vmap(jax.vmap(policy.value))
    values = value_fn(steps.state, steps.obs)
    following = value_fn(steps.next_state, steps.next_obs)
    ends = steps.terminated, steps.truncated
    advantages = gae(steps.reward, values, following, *ends, **settings["gae"])
    batch = _Batch(steps, advantages, advantages + values, None)
    return jax.tree.map(lambda x: x.swapaxes(0, 1), batch)._replace(memory=memory)


def _fit(
    optimizer: optax.GradientTransformation,
    learning: _Learning,
    fixed: Any,
    batch: _Batch,
    key: Array,
    plan: _Plan,
    settings: Any,
) -> tuple[_Learning, dict[str, Array]]:
    """Runs the epochs on one batch."""
    whole = plan.num_minibatches == 1

    def epoch(learning: _Learning, key: Array) -> tuple[_Learning, Any]:
        weights, state, k = learning

        def loss_fn(weights: Any, rows: Array) -> tuple[Array, Any]:
            part = batch if whole else jax.tree.map(lambda x: x[rows], batch)
            return _loss(eqx.combine(weights, fixed), part, k, plan.method, settings)

        order = jnp.arange(1) if whole else jax.random.permutation(key, plan.num_envs)
        weights, state, losses, aux = descend(
            loss_fn,
            optimizer,
            weights,
            order.reshape(plan.num_minibatches, -1),
            state=state,
            has_aux=True,
            skip_non_finite=True,
        )
        if plan.method in ("penalty", "naive"):
            found = aux["imitation_kl"].mean()
            new = update_kl_weight(k, found, kl_target=settings["kl_target"])
            k = jnp.where(jnp.isnan(found), k, new)
        return _Learning(weights, state, k), aux | {"loss": losses}

    learning, aux = scan(epoch, learning, jax.random.split(key, plan.num_epochs))
    return learning, jax.tree.map(jnp.mean, aux) | {"kl_weight": learning.kl_weight}


@filter_jit
def _train(
    env: Environment,
    policy: GuidedPolicy,
    optimizer: optax.GradientTransformation,
    key: Array,
    plan: _Plan,
    settings: Any,
    args: Any,
) -> tuple[GuidedPolicy, dict[str, Array]]:
    moving, rest = eqx.partition(policy, eqx.is_inexact_array)
    statistics, static = eqx.partition(rest, eqx.is_array)
    bar = Progress("train_gpo", plan.num_updates) if plan.progress else None
    guided = plan.method != "asymmetric"

    def update(carry: Any, i: Array) -> Any:
        learning, statistics, actors = carry
        fixed, memory = eqx.combine(statistics, static), actors.memory
        policy = eqx.combine(learning.weights, fixed)
        acting, fitting = jax.random.split(jax.random.fold_in(key, i + 1))
        actors, steps = scan(
            jax.vmap(lambda x, key: advance(env, policy, x, key, args, guided=guided)),
            actors,
            jax.random.split(acting, (plan.unroll_length, plan.num_envs)),
        )
        batch = _batch(policy, steps, memory, settings)
        learning, aux = _fit(optimizer, learning, fixed, batch, fitting, plan, settings)
        # The statistics move last, so that every ratio starts at exactly 1.
        rows = (lax.collapse(x, 0, 2) for x in (steps.state, steps.obs))
        policy = with_statistics(policy, *rows)
        statistics = eqx.tree_at(
            lambda p: p._statistics, statistics, policy._statistics
        )
        ended = steps.terminated | steps.truncated
        aux["episode_return"] = steps.episode_return.mean(where=ended)
        aux["reward"] = steps.reward.mean()
        if bar:
            bar.update(i + 1, aux["reward"])
        return (learning, statistics, actors), aux

    keys = jax.random.split(jax.random.fold_in(key, 0), plan.num_envs)
    actors = jax.vmap(lambda key: start(env, policy, key, args))(keys)
    learning = _Learning(
        moving, optimizer.init(moving), jnp.zeros((), float_type(policy))
    )
    (learning, statistics, _), history = scan(
        update, (learning, statistics, actors), jnp.arange(plan.num_updates)
    )
    if bar:
        bar.close(jnp.asarray(plan.num_updates), history["reward"][-1])
    return eqx.combine(learning.weights, statistics, static), history

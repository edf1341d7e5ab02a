"""The training loop of Guided Policy Optimization and of its baselines."""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jax import Array, lax
from jax.typing import ArrayLike

from jaxopt_suite._core import Progress, checks
from jaxopt_suite._kernels import vary_like
from jaxopt_suite._numerics import apply_finite_gradients
from jaxopt_suite.rl._advantages import gae, group_advantages
from jaxopt_suite.rl._arguments import setting
from jaxopt_suite.rl._gpo import METHODS, gpo_loss, loss_settings, update_kl_weight
from jaxopt_suite.rl._guided_policy import GuidedPolicy, float_type, with_statistics
from jaxopt_suite.rl._rollout import (
    Environment,
    Transition,
    advance,
    both_roles,
    check_setup,
    start,
)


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
        unroll_length: The steps of each in a batch, and the reach of a GRU's gradient.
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
        return jax.vmap(lambda x: both_roles(policy, x.state, x.obs, None)[:2])(steps)

    def step(memory: Any, x: Transition) -> tuple[Array, Any]:
        guider, learner, memory = both_roles(policy, x.state, x.obs, memory)
        return jnp.where(x.terminated | x.truncated, 0, memory), (guider, learner)

    return lax.scan(step, memory, steps)[1]


def _loss(
    policy: GuidedPolicy, batch: _Batch, kl_weight: Array, method: str, settings: Any
) -> tuple[Array, dict[str, Array]]:
    steps = batch.steps
    roles = jax.vmap(lambda *x: _replay(policy, *x))(steps, batch.memory)
    advantages = group_advantages(batch.advantages.ravel(), scale="batch")
    loss, aux = gpo_loss(
        roles[0],
        roles[1],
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
    learning: tuple[Any, Any, Array],
    fixed: Any,
    batch: _Batch,
    key: Array,
    plan: _Plan,
    settings: Any,
) -> tuple[tuple[Any, Any, Array], dict[str, Array]]:
    """Runs the epochs. `learning` holds the weights, the optimizer's state and k."""

    def epoch(learning: tuple[Any, Any, Array], key: Array) -> Any:
        *carry, kl_weight = learning

        def step(carry: Any, rows: Array | slice) -> Any:
            part = jax.tree.map(lambda x: x[rows], batch)
            (loss, aux), grads = jax.value_and_grad(
                lambda moving: _loss(
                    eqx.combine(moving, fixed), part, kl_weight, plan.method, settings
                ),
                has_aux=True,
            )(carry[0])
            *carry, loss = apply_finite_gradients(
                optimizer, carry[0], carry[1], loss, grads
            )
            return carry, aux | {"loss": loss}

        if plan.num_minibatches == 1:
            carry, aux = step(carry, slice(None))
        else:
            order = jax.random.permutation(key, plan.num_envs)
            carry, aux = lax.scan(step, carry, order.reshape(plan.num_minibatches, -1))
        if plan.method in ("penalty", "naive"):
            found, target = aux["imitation_kl"].mean(), settings["kl_target"]
            new = update_kl_weight(kl_weight, found, kl_target=target)
            kl_weight = jnp.where(jnp.isnan(found), kl_weight, new)
        return (*carry, kl_weight), aux

    learning, aux = lax.scan(epoch, learning, jax.random.split(key, plan.num_epochs))
    return learning, jax.tree.map(jnp.mean, aux) | {"kl_weight": learning[2]}


@eqx.filter_jit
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
        policy = eqx.combine(learning[0], fixed)
        acting, fitting = jax.random.split(jax.random.fold_in(key, i + 1))
        actors, steps = lax.scan(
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
        aux["episode_return"] = steps.gained.mean(where=ended)
        aux["reward"] = steps.reward.mean()
        if bar:
            bar.update(i + 1, aux["reward"])
        return (learning, statistics, actors), aux

    keys = jax.random.split(jax.random.fold_in(key, 0), plan.num_envs)
    actors = jax.vmap(lambda key: start(env, policy, key, args))(keys)
    learning = moving, optimizer.init(moving), jnp.zeros((), float_type(policy))
    inputs = eqx.filter((policy, key, settings, args), eqx.is_array)
    first = vary_like((learning, statistics, actors), inputs)
    last, history = lax.scan(update, first, jnp.arange(plan.num_updates))
    if bar:
        bar.close(jnp.asarray(plan.num_updates), history["reward"][-1])
    return eqx.combine(last[0][0], last[1], static), history

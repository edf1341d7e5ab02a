"""Trains an agent on the traces of its own steps, by GVPO or GRPO."""

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.typing import ArrayLike

from jaxopt_suite._core import Progress, checks, cond, filter_jit, scan
from jaxopt_suite._numerics import descend
from jaxopt_suite.rl._common import (
    flags,
    loss_settings,
    masked_mean,
    own_filter,
    split_trainable,
)
from jaxopt_suite.rl._gvpo import grpo_loss, gvpo_loss

_LOSSES = {"gvpo": gvpo_loss, "grpo": grpo_loss}


class AgentEnvironment(NamedTuple):
    """An environment that runs an agent's steps, and says which of them failed.

    The functions are for one trajectory. `state` is any pytree of arrays, and holds all
    that the policy reads, such as the task and the transcript so far. One that runs in
    Python, as an interpreter does, goes through `jax.pure_callback`.

    Attributes:
        reset_fn: `reset_fn(key)` draws a task, and returns its first state.
        step_fn: `step_fn(key, state, action)` runs a step. It returns the next state,
            whether the step failed, and whether the trajectory is done.
        reward_fn: `reward_fn(state)` scores the last state, from 0 to 1 for the default
            `penalty`. NaN leaves the trajectory out.
    """

    reset_fn: Callable[..., Any]
    step_fn: Callable[..., Any]
    reward_fn: Callable[..., Any]


class _Plan(NamedTuple):
    """The static settings."""

    env: AgentEnvironment
    sample_fn: Callable[..., Any]
    log_prob_fn: Callable[..., Any]
    method: str
    num_updates: int
    max_steps: int
    num_tasks: int
    group_size: int
    num_epochs: int
    num_minibatches: int
    progress: bool


class _Traces(NamedTuple):
    """Trajectories, with the leading axes [tasks, group, steps]."""

    states: Any
    actions: Any
    failed: Array
    live: Array


def train_gvpo(
    env: AgentEnvironment,
    sample_fn: Callable[..., Any],
    log_prob_fn: Callable[..., Any],
    params: Any,
    optimizer: optax.GradientTransformation,
    *,
    key: Array,
    num_updates: int,
    max_steps: int,
    method: str = "gvpo",
    num_tasks: int = 4,
    group_size: int = 8,
    num_epochs: int = 1,
    num_minibatches: int = 1,
    kl_weight: ArrayLike | None = None,
    filter_spec: Any = None,
    args: tuple[Any, ...] = (),
    progress: bool = False,
    **settings: Any,
) -> tuple[Any, dict[str, Array]]:
    """Lets an agent act in an environment, and learn by `gvpo_loss`, in one loop.

    Each update draws tasks, and a group of trajectories for each. The policy acts for
    all at once. The environment runs one step at a time, and none after a trajectory is
    done. From "Group Verification-based Policy Optimization for Interactive Coding
    Agents".

    Args:
        env: An `AgentEnvironment`.
        sample_fn: `sample_fn(params, key, state, *args)` draws one action: any pytree
            of arrays, such as the result of `pretrained.generate`.
        log_prob_fn: `log_prob_fn(params, state, action, *args)` gives its
            log-probability, or a tuple: those of its tokens, and their mask.
        params: A pytree or an Equinox model.
        optimizer: Any optax optimizer.
        key: A random key.
        num_updates: How many batches of trajectories are drawn.
        max_steps: The most steps in a trajectory.
        method: "gvpo", or the baseline "grpo", which ignores the failures.
        num_tasks: The tasks in a batch.
        group_size: The trajectories for each task.
        num_epochs: The passes over each batch.
        num_minibatches: The optimizer's steps in a pass. It must divide `num_tasks`.
        kl_weight: Ties the policy to `params` as given; see `clipped_policy_loss`.
        filter_spec: Picks the leaves that train, as in `train_dpo`.
        args: More arguments of `sample_fn` and `log_prob_fn`.
        progress: Shows a bar with the mean reward.
        **settings: Those of the method's loss, such as `penalty` and `dual_clip`.

    Returns:
        The trained parameters, and a dict with a value for each update: the mean
        `reward`, the `failed_share` of the steps, the `skipped_share` of trajectories
        whose reward was not finite, and the means of `loss`, `clipped_share` and
        `approx_kl`. A step whose loss or gradient is not finite is skipped, and makes
        `loss` NaN.

    Examples:
        >>> import jax
        >>> import optax
        >>> from jaxopt_suite import rl
        >>> env = rl.AgentEnvironment(
        ...     lambda key: 0,
        ...     lambda key, state, action: (state, action != 2, True),  # only 2 runs
        ...     lambda state: 0.0,
        ... )
        >>> logits, history = rl.train_gvpo(
        ...     env,
        ...     lambda logits, key, state: jax.random.categorical(key, logits),
        ...     lambda logits, state, action: jax.nn.log_softmax(logits)[action],
        ...     jax.numpy.zeros(3), optax.sgd(1.0), key=jax.random.key(0),
        ...     num_updates=10, max_steps=1,
        ... )
        >>> int(logits.argmax())
        2
    """
    checks.instance("env", env, AgentEnvironment, "an AgentEnvironment")
    for name, fn in (env._asdict() | {"sample_fn": sample_fn}).items():
        checks.function(name, fn)
    checks.function("log_prob_fn", log_prob_fn)
    checks.optimizer("optimizer", optimizer)
    checks.choice("method", method, tuple(_LOSSES))
    plan = _Plan(
        env,
        sample_fn,
        log_prob_fn,
        method,
        checks.count("num_updates", num_updates, 1),
        checks.count("max_steps", max_steps, 1),
        checks.count("num_tasks", num_tasks, 1),
        checks.count("group_size", group_size, 2),
        checks.count("num_epochs", num_epochs, 1),
        checks.count("num_minibatches", num_minibatches, 1),
        checks.flag("progress", progress),
    )
    if num_tasks % num_minibatches:
        raise ValueError(
            f"num_minibatches must divide the {num_tasks} tasks, got {num_minibatches}."
        )
    zeros = [[0.0]], [[0.0]], [0.0], [[False]]
    settings = loss_settings(_LOSSES[method], zeros, settings)
    if kl_weight is not None:
        settings["kl_weight"] = checks.scalar("kl_weight", kl_weight)
    moving, fixed = split_trainable(params, own_filter(params, filter_spec))
    key, args = checks.key(key), checks.arguments(args)
    moving, history = _train(moving, fixed, optimizer, key, plan, settings, args)
    return eqx.combine(moving, fixed), history


def _in_turn(fn: Callable[..., Any], *rows: Any) -> Any:
    """Maps a function with a loop, so that a branch in it stays one."""
    return scan(lambda _, row: (None, fn(*row)), None, rows)[1]


def _roll_out(params: Any, key: Array, plan: _Plan, args: Any) -> tuple[_Traces, Array]:
    """Returns a batch of trajectories, and their rewards [tasks, group]."""
    env, groups = plan.env, (plan.num_tasks, plan.group_size)
    count = plan.num_tasks * plan.group_size
    dtype = checks.float_dtype(*filter(eqx.is_array, jax.tree.leaves(params)))

    def run_step(key: Array, state: Any, action: Any, live: Array) -> Any:
        def run() -> Any:
            new, failed, done = env.step_fn(key, state, action)
            new = jax.tree.map(jnp.asarray, new)
            checks.same_shapes("the state from step_fn", new, "the first state", state)
            failed = flags("step_fn's flag of a failure", failed, ())
            return new, failed, ~flags("step_fn's flag of the end", done, ())

        return cond(live, run, lambda: (state, live, live))

    def step(carry: tuple[Any, Array], key: Array) -> tuple[Any, _Traces]:
        (states, live), (acting, running) = carry, jax.random.split(key, (2, count))
        actions = jax.vmap(lambda *x: plan.sample_fn(params, *x, *args))(acting, states)
        new, failed, going = _in_turn(run_step, running, states, actions, live)
        return (new, going), _Traces(states, actions, failed, live)

    def reward(state: Any) -> Array:
        found = checks.shaped("the result of reward_fn", env.reward_fn(state))
        return jnp.asarray(found, dtype)

    drawing, stepping = jax.random.split(key)
    tasks = _in_turn(env.reset_fn, jax.random.split(drawing, plan.num_tasks))
    states = jax.tree.map(lambda x: x.repeat(plan.group_size, 0), tasks)
    keys = jax.random.split(stepping, plan.max_steps)
    (states, _), traces = scan(step, (states, jnp.ones(count, bool)), keys)
    traces = jax.tree.map(
        lambda x: x.swapaxes(0, 1).reshape(*groups, len(x), *x.shape[2:]), traces
    )
    return traces, _in_turn(reward, states).reshape(groups)


def _token_log_probs(
    params: Any, traces: _Traces, plan: _Plan, args: Any
) -> tuple[Array, Array, Array]:
    """Returns the log-probabilities, failures and mask, each [tasks, group, tokens]."""

    def score(state: Any, action: Any, failed: Array, live: Array) -> list[Array]:
        found = plan.log_prob_fn(params, state, action, *args)
        logp, mask = found if isinstance(found, tuple) else (found, None)
        logp = jnp.asarray(checks.real_array("the result of log_prob_fn", logp))
        mask = flags("the mask from log_prob_fn", mask, logp.shape) & live
        return [logp, mask & failed, mask]

    found = jax.vmap(jax.vmap(jax.vmap(score)))(*traces)
    logp, failed, mask = (x.reshape(*x.shape[:2], -1) for x in found)
    return logp, failed, mask


@filter_jit
def _train(
    moving: Any,
    fixed: Any,
    optimizer: optax.GradientTransformation,
    key: Array,
    plan: _Plan,
    settings: dict[str, Any],
    args: tuple[Any, ...],
) -> tuple[Any, dict[str, Array]]:
    reference = eqx.combine(moving, fixed)
    bar = Progress("train_gvpo", plan.num_updates) if plan.progress else None
    on_policy = plan.num_epochs == plan.num_minibatches == 1

    def loss_fn(moving: Any, batch: Any) -> tuple[Array, Any]:
        traces, rewards, logp_old, logp_ref = batch
        params = eqx.combine(moving, fixed)
        logp, failed, mask = _token_log_probs(params, traces, plan, args)
        data = [
            logp,
            logp if logp_old is None else logp_old,
            rewards.astype(logp.dtype),
        ]
        data += [failed] if plan.method == "gvpo" else []
        mask &= jnp.isfinite(rewards)[..., None]
        loss, aux = _LOSSES[plan.method](*data, mask, logp_ref=logp_ref, **settings)
        return jnp.where(mask.any(), loss, jnp.nan), aux

    def update(carry: tuple[Any, Any], i: Array) -> tuple[Any, dict[str, Array]]:
        moving, state = carry
        params = eqx.combine(moving, fixed)
        traces, rewards = _roll_out(params, jax.random.fold_in(key, i), plan, args)
        batch = (
            traces,
            rewards,
            None if on_policy else _token_log_probs(params, traces, plan, args)[0],
            _token_log_probs(reference, traces, plan, args)[0]
            if "kl_weight" in settings
            else None,
        )
        # The tasks are drawn independently, so they need no shuffling.
        tasks = jnp.arange(plan.num_tasks).reshape(plan.num_minibatches, -1)
        found = descend(
            loss_fn,
            optimizer,
            moving,
            jnp.tile(tasks, (plan.num_epochs, 1)),
            state=state,
            has_aux=True,
            sample_fn=lambda _, rows: jax.tree.map(lambda x: x[rows], batch),
            skip_non_finite=True,
        )
        figures = jax.tree.map(jnp.mean, found.aux | {"loss": found.losses})
        dtype, scored = found.losses.dtype, jnp.isfinite(rewards)
        figures["reward"] = rewards.mean(where=scored).astype(dtype)
        figures["skipped_share"] = 1 - scored.mean(dtype=dtype)
        figures["failed_share"] = masked_mean(traces.failed.astype(dtype), traces.live)
        if bar:
            bar.update(i + 1, figures["reward"])
        return (found.params, found.state), figures

    start = moving, optimizer.init(moving)
    (moving, _), history = scan(update, start, jnp.arange(plan.num_updates))
    if bar:
        bar.close(jnp.asarray(plan.num_updates), history["reward"][-1])
    return moving, history

"""Runs a guided policy in a pure environment."""

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array

from jaxopt_suite._core import checks, while_loop
from jaxopt_suite.rl._gpo._policy import (
    Distribution,
    GuidedPolicy,
    blank_memory,
    draw,
    float_type,
    squash,
)


class Environment(NamedTuple):
    """One environment as three pure functions. `world` is any pytree of arrays.

    Each also gets the caller's `args`, last.

    Attributes:
        reset_fn: `reset_fn(key)` returns the world at the start of an episode.
        step_fn: `step_fn(key, world, action)` returns the next world, the reward, and
            whether the episode is terminated and whether truncated. It must not reset.
        observe_fn: `observe_fn(key, world)` returns two vectors: the privileged state,
            and the learner's observation.
    """

    reset_fn: Callable[..., Any]
    step_fn: Callable[..., Any]
    observe_fn: Callable[..., Any]


class Actor(NamedTuple):
    """One running environment. `memory` holds the guider's, then the learner's."""

    world: Any
    state: Array
    obs: Array
    memory: Array | None
    episode_return: Array


class Transition(NamedTuple):
    """One step. `episode_return` is the sum so far, this reward included."""

    state: Array
    obs: Array
    behavior: Distribution
    action: Array
    reward: Array
    terminated: Array
    truncated: Array
    next_state: Array
    next_obs: Array
    episode_return: Array


def check_setup(env: Any, policy: Any) -> None:
    """Accepts an environment and a policy."""
    checks.instance("env", env, Environment, "an rl.Environment")
    for name, fn in env._asdict().items():
        checks.function(name, fn)
    checks.instance("policy", policy, GuidedPolicy, "an rl.GuidedPolicy")


def _results(name: str, found: Any, *parts: str) -> Any:
    if not isinstance(found, tuple | list) or len(found) != len(parts):
        size = len(found) if isinstance(found, tuple | list) else 1
        raise TypeError(f"{name} must return ({', '.join(parts)}), got {size} values.")
    return found


def _observe(
    env: Environment, policy: GuidedPolicy, key: Array, world: Any, args: Any
) -> tuple[Array, Array]:
    found = _results("observe_fn", env.observe_fn(key, world, *args), "state", "obs")
    state, obs = (jnp.asarray(x, float_type(policy)) for x in found)
    because = "for this policy"
    checks.shape("the state of observe_fn", state, policy.state_size, because=because)
    checks.shape("the obs of observe_fn", obs, policy.obs_size, because=because)
    return state, obs


def start(env: Environment, policy: GuidedPolicy, key: Array, args: Any) -> Actor:
    """Begins an episode."""
    first, second = jax.random.split(key)
    world = jax.tree.map(jnp.asarray, env.reset_fn(first, *args))
    seen = _observe(env, policy, second, world, args)
    return Actor(
        world, *seen, blank_memory(policy, 2), jnp.zeros((), float_type(policy))
    )


def both_roles(
    policy: GuidedPolicy, state: Array, obs: Array, memory: Array | None
) -> tuple[Distribution, Distribution, Array | None]:
    """Returns the guider's and the learner's distribution, and their new memories."""
    guider, first = policy.guider(state, obs, None if memory is None else memory[0])
    learner, second = policy.learner(obs, None if memory is None else memory[1])
    if first is None or second is None:
        return guider, learner, None
    return guider, learner, jnp.stack([first, second])


def advance(
    env: Environment,
    policy: GuidedPolicy,
    actor: Actor,
    key: Array,
    args: Any,
    *,
    guided: bool,
    greedy: bool = False,
) -> tuple[Actor, Transition]:
    """Takes one step, and begins a new episode if this one ends."""
    keys = jax.random.split(key, 4)
    guider, learner, memory = both_roles(policy, actor.state, actor.obs, actor.memory)
    behavior = guider if guided else learner
    action = draw(behavior, None if greedy else keys[0])
    found = env.step_fn(keys[1], actor.world, squash(action), *args)
    names = "reward", "terminated", "truncated"
    world, *rest = _results("step_fn", found, "world", *names)
    reward, terminated, truncated = (
        jnp.asarray(checks.objective(f"step_fn, {name},", x), kind)
        for name, x, kind in zip(
            names, rest, (actor.episode_return.dtype, bool, bool), strict=True
        )
    )
    seen, episode_return = (
        _observe(env, policy, keys[2], world, args),
        actor.episode_return + reward,
    )
    following = jax.tree.map(
        lambda fresh, going: jnp.where(terminated | truncated, fresh, going),
        start(env, policy, keys[3], args),
        Actor(world, *seen, memory, episode_return),
    )
    taken = behavior, action, reward, terminated, truncated
    return following, Transition(actor.state, actor.obs, *taken, *seen, episode_return)


def evaluate_learner(
    env: Environment,
    policy: GuidedPolicy,
    *,
    key: Array,
    num_episodes: int = 128,
    max_steps: int = 1000,
    greedy: bool = False,
    args: tuple[Any, ...] = (),
) -> Array:
    """Returns the undiscounted return of each episode that the learner plays.

    Args:
        env: An `Environment`.
        policy: A `GuidedPolicy`.
        key: A random key.
        num_episodes: How many run, side by side.
        max_steps: Cuts an episode that has not ended by then.
        greedy: Takes the likeliest actions, and does not sample.
        args: More arguments of the environment's functions.

    Examples:
        >>> import jax
        >>> from jaxopt_suite import rl
        >>> env = rl.Environment(
        ...     lambda key: 0,
        ...     lambda key, time, action: (time + 1, 1.0, time == 2, False),
        ...     lambda key, time: ([time], [0.0]),
        ... )
        >>> policy = rl.GuidedPolicy(1, 1, 2, width=8, key=jax.random.key(0))
        >>> rl.evaluate_learner(env, policy, key=jax.random.key(1), num_episodes=2)
        Array([3., 3.], dtype=float32)
    """
    check_setup(env, policy)
    return _evaluate(
        env,
        policy,
        checks.key(key),
        checks.count("num_episodes", num_episodes, 1),
        checks.count("max_steps", max_steps, 1),
        checks.flag("greedy", greedy),
        checks.arguments(args),
    )


class _Episode(NamedTuple):
    steps: Array
    actor: Actor
    total: Array
    ended: Array


@eqx.filter_jit
def _evaluate(
    env: Environment,
    policy: GuidedPolicy,
    key: Array,
    num_episodes: int,
    max_steps: int,
    greedy: bool,
    args: Any,
) -> Array:
    def episode(key: Array) -> Array:
        def step(run: _Episode) -> _Episode:
            subkey = jax.random.fold_in(key, run.steps + 1)
            actor, x = advance(
                env, policy, run.actor, subkey, args, guided=False, greedy=greedy
            )
            # A discrete action is a valid integer even where its logits are NaN.
            failed = jnp.isnan(jax.tree.leaves(x.behavior)[0]).any()
            total = jnp.where(failed, jnp.nan, x.episode_return)
            ended = x.terminated | x.truncated | failed
            return _Episode(run.steps + 1, actor, total, ended)

        actor = start(env, policy, jax.random.fold_in(key, 0), args)
        first = _Episode(jnp.int32(0), actor, actor.episode_return, jnp.bool_(False))
        return while_loop(lambda x: (x.steps < max_steps) & ~x.ended, step, first).total

    return jax.vmap(episode)(jax.random.split(key, num_episodes))

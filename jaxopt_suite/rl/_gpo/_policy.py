"""One network for guider and learner, and its episodes in a pure environment.

A distribution of actions is logits, or a Gaussian's (mean, scale) before its tanh.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxopt_suite._core import checks, filter_jit, while_loop

Distribution = Array | tuple[Array, Array]

# As in the authors' code.
_INPUT_CLIP, _MIN_SCALE = 5, 1e-3


def draw(distribution: Distribution, key: Array | None) -> Array:
    """Returns a sample, or the mode if there is no key."""
    if not isinstance(distribution, tuple):
        if key is None:
            return distribution.argmax(-1).astype(jnp.int32)
        return jax.random.categorical(key, distribution).astype(jnp.int32)
    mean, scale = distribution
    if key is None:
        return mean
    return mean + scale * jax.random.normal(key, mean.shape, mean.dtype)


def squash(sample: Array) -> Array:
    """Turns a sample into the action that the environment gets."""
    return jnp.tanh(sample) if jnp.issubdtype(sample.dtype, jnp.floating) else sample


def log_prob(distribution: Distribution, sample: Array) -> Array:
    """Leaves out the terms that cancel in a ratio, the tanh's Jacobian among them."""
    if isinstance(distribution, tuple):
        mean, scale = distribution
        return -(((sample - mean) / scale) ** 2 / 2 + jnp.log(scale)).sum(-1)
    index = jnp.where(sample < 0, distribution.shape[-1], sample)[..., None]
    logp = jax.nn.log_softmax(distribution)
    return jnp.take_along_axis(logp, index, -1, mode="fill")[..., 0]


def kl(p: Distribution, q: Distribution) -> Array:
    """Returns KL(p || q); for Gaussians, the mean over the action's dimensions."""
    if isinstance(p, tuple) or isinstance(q, tuple):
        (p_mean, p_scale), (q_mean, q_scale) = p, q
        ratio, gap = p_scale / q_scale, (p_mean - q_mean) / q_scale
        return ((ratio**2 + gap**2 - 1) / 2 - jnp.log(ratio)).mean(-1)
    logp, logq = jax.nn.log_softmax(p), jax.nn.log_softmax(q)
    return (jnp.exp(logp) * jnp.where(logp == -jnp.inf, 0, logp - logq)).sum(-1)


def entropy(p: Distribution) -> Array:
    """Returns the entropy; for a Gaussian, up to a constant and before the tanh."""
    if isinstance(p, tuple):
        _, scale = p
        return jnp.log(scale).sum(-1)
    logp = jax.nn.log_softmax(p)
    return -(jnp.exp(logp) * jnp.where(logp == -jnp.inf, 0, logp)).sum(-1)


class GuidedPolicy(eqx.Module):
    """A policy that acts as guider, from state and observation, or as learner.

    One network plays both roles: its input is the state, the observation and a flag,
    and the learner's has zeros for the state. Inputs are standardised by figures that
    `train_gpo` gathers, and clipped to +-5. The critic is a feed-forward network on the
    guider's input. Each method takes one example.

    Args:
        state_size: The number of privileged features.
        obs_size: The size of an observation.
        action_size: The number of actions, or of a continuous action's dimensions.
        continuous: Acts in (-1, 1), by a Gaussian and a tanh.
        recurrent: Puts a GRU before the policy's layers. Each role has its own
            `memory`, which is None at an episode's start, and always without a GRU.
        width: The size of the hidden layers and of the memory.
        depth: The number of hidden layers.
        key: Draws the weights.

    Examples:
        >>> import jax
        >>> from jaxopt_suite import rl
        >>> policy = rl.GuidedPolicy(3, 2, 4, width=8, key=jax.random.key(0))
        >>> logits, memory = policy.learner([0.5, 1.0])
        >>> logits.shape
        (4,)
    """

    cell: eqx.nn.GRUCell | None
    actor: eqx.nn.MLP
    critic: eqx.nn.MLP
    # The inputs' count, mean and deviation: float32 as bits, which no optimizer decays.
    _statistics: Array
    state_size: int = eqx.field(static=True)
    obs_size: int = eqx.field(static=True)
    continuous: bool = eqx.field(static=True)

    def __init__(
        self,
        state_size: int,
        obs_size: int,
        action_size: int,
        *,
        continuous: bool = False,
        recurrent: bool = False,
        width: int = 128,
        depth: int = 2,
        key: Array,
    ) -> None:
        self.state_size = checks.count("state_size", state_size)
        self.obs_size = checks.count("obs_size", obs_size, 1)
        self.continuous = checks.flag("continuous", continuous)
        outputs = checks.count("action_size", action_size, 1) * (1 + self.continuous)
        width, depth = checks.count("width", width, 1), checks.count("depth", depth)
        inputs = self.state_size + self.obs_size + 1
        keys, layers = jax.random.split(checks.key(key), 3), (width, depth, jax.nn.silu)
        recurrent = checks.flag("recurrent", recurrent)
        self.cell = eqx.nn.GRUCell(inputs, width, key=keys[0]) if recurrent else None
        self.actor = eqx.nn.MLP(
            inputs + width * recurrent, outputs, *layers, key=keys[1]
        )
        self.critic = eqx.nn.MLP(inputs, "scalar", *layers, key=keys[2])
        start = jnp.zeros((3, inputs), jnp.float32).at[2].set(1)
        self._statistics = lax.bitcast_convert_type(start, jnp.int32)

    def __call__(
        self, obs: ArrayLike, memory: Array | None = None, *, key: Array | None = None
    ) -> tuple[Array, Array | None]:
        """Returns the learner's action, its likeliest without a key, and its memory.

        A NaN in the observation gives NaN, or -1 for a discrete action.
        """
        distribution, memory = self.learner(obs, memory)
        key = None if key is None else checks.key(key)
        action = squash(draw(distribution, key))
        if not isinstance(distribution, tuple):
            action = jnp.where(jnp.isnan(distribution).any(), -1, action)
        return action, memory

    def guider(
        self, state: ArrayLike, obs: ArrayLike, memory: Array | None = None
    ) -> tuple[Distribution, Array | None]:
        """Returns logits or (mean, scale), as `gpo_loss` takes them, and the memory."""
        return self._act(self._input(state, obs), memory)

    def learner(
        self, obs: ArrayLike, memory: Array | None = None
    ) -> tuple[Distribution, Array | None]:
        """Returns the same as `guider`, from the observation alone."""
        return self._act(self._input(None, obs), memory)

    def value(self, state: ArrayLike, obs: ArrayLike) -> Array:
        """Returns the critic's estimate of the return."""
        return self.critic(self._standardized(self._input(state, obs)))

    def _input(self, state: ArrayLike | None, obs: ArrayLike) -> Array:
        flag = jnp.full(1, state is not None)
        state = jnp.zeros(self.state_size, bool) if state is None else state
        state = checks.shaped("state", state, self.state_size)
        obs = checks.shaped("obs", obs, self.obs_size)
        return jnp.concatenate([state, obs, flag], dtype=float_type(self))

    def _standardized(self, x: Array) -> Array:
        _, mean, deviation = lax.bitcast_convert_type(self._statistics, jnp.float32)
        varies = deviation > 4 * jnp.finfo(jnp.float32).eps * abs(mean)
        return jnp.clip(
            (x - mean) / jnp.where(varies, deviation, 1), -_INPUT_CLIP, _INPUT_CLIP
        )

    def _act(self, x: Array, memory: Array | None) -> tuple[Distribution, Array | None]:
        x = self._standardized(x)
        if self.cell is not None:
            size = self.cell.hidden_size
            memory = jnp.zeros(size, x.dtype) if memory is None else memory
            checks.shape("memory", memory, size)
            memory = self.cell(x, memory)
            x = jnp.concatenate([x, memory])
        elif memory is not None:
            raise ValueError("memory must be None without a GRU, got an array.")
        out = self.actor(x)
        if not self.continuous:
            return out, memory
        mean, raw = jnp.split(out, 2)
        return (mean, jax.nn.softplus(raw) + _MIN_SCALE), memory


def float_type(policy: GuidedPolicy) -> jnp.dtype:
    """Returns the dtype that a policy computes in."""
    return checks.float_dtype(policy.actor.layers[0].weight)


def blank_memory(policy: GuidedPolicy, *shape: int) -> Array | None:
    """Returns memories as they are at the start of an episode."""
    if policy.cell is None:
        return None
    return jnp.zeros((*shape, policy.cell.hidden_size), float_type(policy))


def with_statistics(policy: GuidedPolicy, states: Array, obs: Array) -> GuidedPolicy:
    """Pools both roles' inputs for some rows into the statistics, if all are finite."""
    both = [jax.vmap(policy._input)(x, obs) for x in (states, None)]
    x = jnp.concatenate(both, dtype=jnp.float32)
    old = lax.bitcast_convert_type(policy._statistics, jnp.float32)
    count, mean, deviation = old
    weight = len(x) / (count + len(x))
    shifted = x - x[0]  # so that a constant feature has a deviation of exactly 0
    gap = x[0] + shifted.mean(0) - mean
    variance = (1 - weight) * (deviation**2 + weight * gap**2) + weight * shifted.var(0)
    new = jnp.stack([count + len(x), mean + weight * gap, jnp.sqrt(variance)])
    new = jnp.where(jnp.isfinite(new).all(), new, old)
    return eqx.tree_at(
        lambda p: p._statistics, policy, lax.bitcast_convert_type(new, jnp.int32)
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
    seen = _observe(env, policy, keys[2], world, args)
    episode_return = actor.episode_return + reward
    following = jax.tree.map(
        lambda fresh, continued: jnp.where(terminated | truncated, fresh, continued),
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


@filter_jit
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

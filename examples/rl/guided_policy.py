"""Guided Policy Optimization and its baselines, on two gymnax tasks.

In "cartpole" the learner sees the state through heavy noise. In "memory" it sees a bit
once and must report it five steps later, which takes a GRU; the guider sees it always.
"""

import pathlib
import sys
from collections.abc import Sequence
from typing import Any

import equinox as eqx
import gymnax
import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import optax
from jax import Array

from jaxopt_suite import rl

sys.path.append(str(pathlib.Path(__file__).parents[1]))
from _common import command_line, save_figure

METHODS = "clip", "penalty", "ppo_bc", "asymmetric"
OPTIMIZER = optax.chain(optax.clip_by_global_norm(1.0), optax.adam(3e-3))


def from_gymnax(name: str, observe_fn: Any, reward_scale: float) -> rl.Environment:
    """The world is gymnax's pair of an observation and a state."""
    env, params = gymnax.make(name)

    def step_fn(key: Array, world: Any, action: Array) -> Any:
        obs, state, reward, *_ = env.step_env(key, world[1], action, params)
        ends = env.is_terminated(state, params), env.is_truncated(state, params)
        return (obs, state), reward_scale * reward, *ends

    return rl.Environment(lambda key: env.reset_env(key, params), step_fn, observe_fn)


def noisy(key: Array, world: Any) -> tuple[Array, Array]:
    state = world[0] * jnp.array([1, 1, 10, 1])
    return state, state + 0.7 * jax.random.normal(key, state.shape)


def forgetful(key: Array, world: Any) -> tuple[Array, Array]:
    return 2.0 * world[1].context - 1, world[0]


# The environment, the scale of its rewards, and the sizes of state and observation.
TASKS = {
    "cartpole": (from_gymnax("CartPole-v1", noisy, 0.05), 0.05, 4, 4),
    "memory": (from_gymnax("MemoryChain-bsuite", forgetful, 1.0), 1.0, 1, 3),
}
UPDATES = {"cartpole": 120, "memory": 30}


@eqx.filter_jit
def run(task: str, method: str, num_updates: int, progress: bool, keys: Array) -> Any:
    """Returns for each seed the learner's return, and the collector's on the way."""
    env, scale, *sizes = TASKS[task]

    def one_seed(key: Array) -> tuple[Array, Array]:
        keys = jax.random.split(key, 3)
        policy = rl.GuidedPolicy(
            sizes[0], sizes[1], 2, recurrent=task == "memory", width=32, key=keys[0]
        )
        policy, history = rl.train_gpo(
            env,
            policy,
            OPTIMIZER,
            key=keys[1],
            num_updates=num_updates,
            method=method,
            num_minibatches=1,
            discount=0.98,
            progress=progress,
        )
        returns = rl.evaluate_learner(env, policy, key=keys[2])
        return returns.mean() / scale, history["episode_return"] / scale

    return jax.vmap(one_seed)(keys)


def experiment(
    task: str, methods: Sequence[str], num_seeds: int, num_updates: int
) -> dict[str, Any]:
    keys = jax.random.split(jax.random.key(0), num_seeds)
    return {x: jax.device_get(run(task, x, num_updates, True, keys)) for x in methods}


def main() -> None:
    parser = command_line(__doc__)
    parser.add_argument("--task", choices=TASKS, default="cartpole")
    options = parser.parse_args()
    task = options.task
    size = (METHODS[:1], 1, 10) if options.quick else (METHODS, 5, UPDATES[task])
    figure, axes = plt.subplots(1, 2, figsize=(9, 3.5), layout="constrained")
    for method, (returns, curves) in experiment(task, *size).items():
        spread = f"{returns.min():.3g} to {returns.max():.3g}"
        print(f"{method:12} the learner's return: {returns.mean():.3g} ({spread})")
        axes[0].plot(np.ma.masked_invalid(curves).mean(0), label=method)
        axes[1].plot([method] * len(returns), returns, "o")
    axes[0].set(xlabel="update", ylabel="return of the collecting role", title=task)
    axes[1].set(ylabel="return of the learner, by seed")
    axes[1].margins(x=0.2)
    axes[0].legend()
    save_figure(f"guided_{task}", figure)


if __name__ == "__main__":
    main()

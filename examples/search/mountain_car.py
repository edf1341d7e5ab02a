"""AutoQD on gymnax's continuous mountain car, with an Equinox policy.

The judge is a grid of how far left the car goes and of its mean speed. The baseline
puts as many random policies through the same rollouts and the same judge.
"""

import pathlib
import sys
from typing import Any

import equinox as eqx
import gymnax
import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
from jax import Array, lax

from jaxopt_suite import plot, search

sys.path.append(str(pathlib.Path(__file__).parents[1]))
from _common import command_line, save_figure

HORIZON, WORST = 200, -20.0
ENV, PARAMS = gymnax.make("MountainCarContinuous-v0")


def rollout(policy: Any, key: Array) -> tuple[Array, Array, Array]:
    def step(carry: Any, _: Any) -> tuple[Any, Any]:
        seen, state, running = carry
        action = jnp.tanh(policy((seen + jnp.array([0.5, 0])) / jnp.array([0.5, 0.03])))
        after, state, reward, done, _ = ENV.step_env(key, state, action[0], PARAMS)
        record = reward * running, jnp.append(seen, action), running
        return (after, state, running & ~done), record

    start = *ENV.reset(key, PARAMS), jnp.array(True)
    rewards, steps, mask = lax.scan(step, start, length=HORIZON)[1]
    return rewards.sum(), steps, mask


@eqx.filter_jit
def judge(grid: search.Archive, policies: Any, live: Array) -> tuple[Any, Any]:
    scores, steps, mask = eqx.filter_vmap(lambda x: rollout(x, jax.random.key(0)))(
        policies
    )
    left = jnp.min(steps[..., 0], 1, where=mask, initial=0)
    speed = jnp.mean(abs(steps[..., 1]), 1, where=mask)
    scores = jnp.where(live, scores, jnp.nan)
    return grid.add(scores, scores, jnp.stack([left, speed], 1)), (scores, steps, mask)


def main() -> None:
    parser = command_line(__doc__)
    num_steps = 6 if parser.parse_args().quick else 100
    policy = eqx.nn.MLP(2, 1, 8, 1, jnp.tanh, key=jax.random.key(0))
    autoqd = search.AutoQD(policy, step_dim=3, min_score=WORST)
    found = search.maximize(
        rollout,
        autoqd,
        num_steps=num_steps,
        key=jax.random.key(1),
        stochastic=True,
        progress=True,
    )
    empty = search.Archive.empty(0.0, bounds=[(-1.2, -0.4), (0, 0.04)], cells=10)
    ours, (scores, steps, mask) = judge(empty, found.archive.x, found.archive.occupied)
    drawn, everyone = empty, jnp.ones(autoqd.batch_size, bool)
    for key in jax.random.split(jax.random.key(2), num_steps):
        drawn = judge(drawn, autoqd.ask(autoqd.init(key=key)), everyone)[0]

    print(f"{'':16}{'coverage':>9}{'QD score':>10}{'best':>7}")
    for name, grid in ("AutoQD", ours), ("random policies", drawn):
        print(
            f"{name:16}{grid.coverage:9.2f}{grid.qd_score(WORST):10.0f}{grid.scores.max():7.1f}"
        )
    figure, axes = plt.subplots(1, 2, figsize=(9.5, 3.8), layout="constrained")
    plot.archive(found.archive, ax=axes[0]).set_title("the learned grid")
    plot.behaviors(steps[..., 0], scores, mask=mask, ax=axes[1])
    axes[1].set(xlabel="step", ylabel="position", title="the elites")
    save_figure("mountain_car", figure)


if __name__ == "__main__":
    main()

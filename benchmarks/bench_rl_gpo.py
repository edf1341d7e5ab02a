"""GPO-clip's environment steps a second on noisy CartPole, training included."""

from collections.abc import Iterator
from typing import Any

import jax

from benchmarks.harness import Figure, timed
from examples.rl import guided_policy
from jaxopt_suite import rl

UPDATES, ENVS, UNROLL = 60, 64, 16


def run() -> Iterator[Figure]:
    key = jax.random.key(0)
    policy = rl.GuidedPolicy(4, 4, 2, width=32, key=key)

    def train() -> Any:
        return rl.train_gpo(
            guided_policy.TASKS["cartpole"][0],
            policy,
            guided_policy.OPTIMIZER,
            key=key,
            num_updates=UPDATES,
            num_envs=ENVS,
            unroll_length=UNROLL,
            num_minibatches=1,
        )

    first, *later = (timed(train)[0] for _ in range(4))
    print(f"\ntrain_gpo compiles in {first - min(later):.1f} s")
    steps = UPDATES * ENVS * UNROLL
    yield Figure("rl: GPO's environment steps a second", steps / min(later))

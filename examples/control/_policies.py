"""Policies for the vehicles' QPs: learned, with fixed parameters, and open-loop."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxopt_suite import control, qp

SETTINGS: dict[str, Any] = {"rtol": 1e-6, "max_steps": 50}


@functools.partial(jax.jit, static_argnames=("problem_fn", "budget"))
def plan(
    problem_fn: Any, batch: Any, policy: Any = None, budget: Any = None, key: Any = None
) -> control.OCPSolution:
    """Solves each scene. With a key, the result holds one QP of each."""
    keys = None if key is None else jax.random.split(key, len(batch.start))

    def one(scene: Any, key: Any) -> control.OCPSolution:
        options = {"policy": policy, "max_qp_steps": budget, "sample_key": key}
        return control.solve_ocp(**problem_fn(scene), **options, **SETTINGS)

    return jax.vmap(one)(batch, keys)


def train(problems: Any, init: qp.DeepFlexQP, learning_rate: float = 0.01) -> Any:
    settings: Any = {"num_steps": 200, "unroll_length": 10, "batch_size": 4}
    key = jax.random.key(0)
    return qp.train_policy(
        problems, key=key, init=init, learning_rate=learning_rate, **settings
    )


def fixed(step_size: float, boost: float, relaxation: float) -> qp.DeepFlexQP:
    """An untrained policy is the ADMM with fixed parameters. It factors once."""
    return qp.DeepFlexQP(
        key=jax.random.key(0),
        hidden_size=1,
        horizon=1000,
        refactor_every=1000,
        step_size=step_size,
        equality_step_size=min(boost * step_size, 5e3),
        relaxation=relaxation,
        headroom=1e12,
    )


def best_fixed(problem_fn: Any, batch: Any, budget: int) -> qp.DeepFlexQP:
    """Tunes each parameter in turn, for the scenes solved and then the ADMM's steps."""

    @functools.cache
    def score(parameters: tuple[float, ...]) -> tuple[int, int]:
        found = plan(problem_fn, batch, fixed(*parameters), budget)
        return -int(found.success.sum()), int(found.qp_steps.sum())

    best = 1.0, 100.0, 1.6
    choices = 3.0 ** np.arange(-2, 4), (1, 10, 100, 1000), (1.2, 1.6, 1.8)
    for index, values in enumerate(choices):
        tried = [(*best[:index], float(x), *best[index + 1 :]) for x in values]
        best = min(tried, key=score)
    return fixed(*best)


class OpenLoop(qp.DeepFlexQP):
    """The ADMM whose parameters are learned for each step, and see no residual.

    Each step has a relaxation and a step size for each kind of row. The last go on.
    """

    def __init__(self, length: int = 10) -> None:
        self.horizon, self.refactor_every = 100, 1
        first = np.log([1, 100, 4], dtype=np.float32)
        self._weights = {"schedule": jnp.tile(first, (length, 1))}

    @property
    def hidden_size(self) -> int:
        return 0

    def _blank_memory(self, rows: int) -> Any:
        return jnp.int32(0)

    def _decide(self, features: Array, memory: Any) -> tuple[list[Array], Any]:
        schedule = self._weights["schedule"].astype(features.dtype)
        ineq, eq, alpha = schedule[jnp.minimum(memory, len(schedule) - 1)]
        rho = jnp.exp(jnp.where(features[:, 1] > 0, eq, ineq))
        return [rho, jnp.full_like(rho, 1e12), 2 * jax.nn.sigmoid(alpha)], memory + 1

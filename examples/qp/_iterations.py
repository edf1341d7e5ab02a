"""Counts the ADMM's steps to `rtol=1e-4`, with and without a policy."""

import functools
from typing import Any

import jax
import numpy as np

from jaxopt_suite import qp

TOLERANCE, LIMIT = 1e-4, 1000


@jax.jit
def solve_all(problems: Any, policy: qp.DeepFlexQP | None) -> qp.QPSolution:
    """Without a policy it is the plain ADMM, with its adaptive step and its polish."""
    settings: Any = {"method": "admm", "rtol": TOLERANCE, "max_steps": LIMIT}
    return jax.vmap(lambda x: qp.solve_qp(**x, policy=policy, **settings))(problems)


def steps_to_solve(problems: Any, policy: qp.DeepFlexQP | None) -> np.ndarray:
    """A failure counts as `LIMIT` steps."""
    found = solve_all(problems, policy)
    return np.where(found.success, found.steps, LIMIT)


def fixed(step: float, boost: float, relaxation: float) -> qp.DeepFlexQP:
    """An untrained policy is the ADMM with fixed parameters. It factors once."""
    return qp.DeepFlexQP(
        key=jax.random.key(0),
        horizon=LIMIT,
        refactor_every=LIMIT,
        step_size=step,
        equality_step_size=min(boost * step, 5e3),
        relaxation=relaxation,
        headroom=1e12,
    )


def best_fixed(problems: Any) -> qp.DeepFlexQP:
    """Tunes each parameter in turn, twice, for the median steps on these problems."""

    @functools.cache
    def score(parameters: tuple[float, ...]) -> float:
        return float(np.median(steps_to_solve(problems, fixed(*parameters))))

    best = 1.0, 30.0, 1.6
    for factors in (2.0 ** np.arange(-5, 5), 2.0 ** np.arange(-1, 1.5, 0.5)):
        boosts = (1, 5, 30, 1000) if "A" in problems else (30,)
        choices = best[0] * factors, boosts, (1.0, 1.4, 1.6, 1.8, 1.9)
        for index, values in enumerate(choices):
            tried = [(*best[:index], float(x), *best[index + 1 :]) for x in values]
            best = min(tried, key=score)
    return fixed(*best)

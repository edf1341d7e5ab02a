"""Counts the ADMM's steps to `rtol=1e-4`, with and without a policy."""

import itertools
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


def best_fixed(problems: Any) -> qp.DeepFlexQP:
    """The fixed parameters of a grid with the fewest median steps on these problems.

    An untrained policy is the ADMM with fixed parameters. It factors once.
    """
    boosts = (1, 30, 1000) if "A" in problems else (1,)
    grid = itertools.product(2.0 ** np.arange(-4, 4), boosts, (1.0, 1.6, 1.85))
    candidates = (
        qp.DeepFlexQP(
            key=jax.random.key(0),
            horizon=LIMIT,
            refactor_every=LIMIT,
            step_size=step,
            equality_step_size=min(boost * step, 5e3),
            relaxation=relaxation,
            headroom=1e12,
        )
        for step, boost, relaxation in grid
    )
    return min(candidates, key=lambda x: float(np.median(steps_to_solve(problems, x))))

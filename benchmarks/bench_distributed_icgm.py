"""The ledger of `icgm` at its defaults, beside its best fixed constants.

Logistic regression on mushrooms, until the gradient has fallen a hundredfold.
"""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.harness import Figure, data_file
from examples.solvers import _libsvm
from jaxopt_suite import distributed


def _loss(x: jax.Array, rows: jax.Array) -> jax.Array:
    return _libsvm.mean_loss(x, rows) + (x**2 / (1 + x**2)).sum() / 100


def _over_tuned(rows: np.ndarray, clients: int, per_round: int) -> Figure:
    data = jnp.asarray(rows[:8000].reshape(clients, -1, rows.shape[1]), jnp.float32)
    x0 = jnp.zeros(rows.shape[1])
    atol = jnp.linalg.norm(jax.grad(_loss)(x0, data.reshape(8000, -1))) / 100
    settings = {
        "clients_per_round": per_round,
        "rtol": 0,
        "atol": atol,
        "max_steps": 600,
    }

    def cost(**more: Any) -> float:
        runs = (
            distributed.icgm(_loss, x0, data, key=jax.random.key(i), **settings | more)
            for i in range(3)
        )
        return float(
            np.median([float(x.ledger.cost()) if x.success else np.inf for x in runs])
        )

    first = distributed.estimate_similarity(_loss, x0, data)
    fixed = [
        cost(similarity=distributed.Similarity(*(x / 2**k for x in first)))
        for k in range(6)
    ]
    default, title = cost(), f"icgm, {per_round} of {clients} clients a round"
    print(
        f"\n{title}: {default:.0f}. At the start's constants, halved in turn:", *fixed
    )
    cause = "the delegate's smoothness stays that of the start" * (per_round > 1)
    return Figure(
        f"{title}: cost over tuned", default / min(fixed), at_most=1.5, known_miss=cause
    )


def run() -> Iterator[Figure]:
    if path := data_file("libsvm/mushrooms.bz2"):
        rows = np.random.default_rng(0).permutation(_libsvm.signed_rows(str(path)))
        yield _over_tuned(rows, 10, 1)
        yield _over_tuned(rows, 25, 5)

"""Robust phase retrieval by both options of derandomized O2NC, untuned, and by SGDM.

Recovers a unit vector, up to its sign, from 400 squared measurements of which a tenth
are corrupted. The loss is weakly convex and not smooth. SGDM takes its best rate.
"""

import functools
import pathlib
import sys
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import optax
from jax import Array
from tqdm import tqdm

from jaxopt_suite import solvers

sys.path.append(str(pathlib.Path(__file__).parents[1]))
from _common import command_line, minimize, save_figure

OPTIONS: dict[str, Any] = {"option I": {"delta": 0.1}, "option II": {"mu": 1.0}}
SGDM_RATES = (1e-5, 3e-5, 1e-4, 3e-4, 1e-3)


def loss(w: Array, rows: Array, measured: Array) -> Array:
    return abs((rows @ w) ** 2 - measured).mean()


def minibatch(key: Array, rows: Array, measured: Array) -> tuple[Array, Array]:
    chosen = jax.random.randint(key, (8,), 0, len(rows))
    return rows[chosen], measured[chosen]


def experiment(budgets: Sequence[int], seed: int = 0) -> dict[str, np.ndarray]:
    """Returns the median distance, residual and radius of 10 starts, by budget."""
    rng = np.random.default_rng(seed)
    points = rng.normal(size=(11, 20))
    points /= np.linalg.norm(points, axis=1, keepdims=True)
    truth, starts, rows = points[0], jnp.asarray(points[1:]), rng.normal(size=(400, 20))
    measured = (rows @ truth) ** 2
    measured[:40] = 5 * abs(rng.normal(size=40))
    args = jnp.asarray(rows), jnp.asarray(measured)
    keys = jax.random.split(jax.random.key(seed), len(starts))

    def distance(w: Array) -> Array:
        return jnp.minimum(jnp.linalg.norm(w - truth), jnp.linalg.norm(w + truth))

    def o2nc(name: str, budget: int, start: Array, key: Array) -> Array:
        solution = solvers.o2nc_minimize(
            loss,
            start,
            args=args,
            sample_fn=minibatch,
            key=key,
            num_steps=budget,
            output="last",
            **OPTIONS[name],
        )
        return jnp.stack([distance(solution.x), solution.residual, solution.radius])

    def sgdm(budget: int, rate: Array, start: Array, key: Array) -> Array:
        def sampled(w: Array, key: Array) -> Array:
            return loss(w, *minibatch(key, *args))

        optimizer, keys = optax.sgd(rate, momentum=0.9), jax.random.split(key, budget)
        return distance(minimize(sampled, optimizer, start, keys))

    results: dict[str, list[Any]] = {name: [] for name in (*OPTIONS, "SGDM")}
    for budget in tqdm(budgets):
        for name in OPTIONS:
            run = jax.jit(jax.vmap(functools.partial(o2nc, name, budget)))
            results[name].append(np.median(run(starts, keys), 0))
        run = jax.jit(jax.vmap(functools.partial(sgdm, budget), (None, 0, 0)))
        best = min(np.median(run(rate, starts, keys)) for rate in SGDM_RATES)
        results["SGDM"].append([best, np.nan, np.nan])
    return {name: np.array(table) for name, table in results.items()}


def main() -> None:
    parser = command_line(__doc__)
    budgets = (1000,) if parser.parse_args().quick else (1000, 4000, 16_000)
    figure, axes = plt.subplots(figsize=(6, 3.6), layout="constrained")
    results = experiment(budgets)
    print(f"{'':10}{'steps':>8}{'distance':>10}{'residual':>10}{'radius':>10}")
    for name, table in results.items():
        for budget, row in zip(budgets, table, strict=True):
            figures = "".join(f"{x:10.4f}" for x in row[np.isfinite(row)])
            print(f"{name:10}{budget:8}{figures}")
        label = f"O2NC, {name}" if name in OPTIONS else "tuned SGDM"
        axes.loglog(budgets, table[:, 0], "o-", label=label)
    axes.set(xlabel="steps", ylabel="distance to the solution")
    axes.set_xticks(budgets, list(map(str, budgets)))
    axes.set_xticks([], minor=True)
    axes.legend()
    save_figure("phase_retrieval", figure)


if __name__ == "__main__":
    main()

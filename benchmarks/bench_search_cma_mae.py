"""CMA-MAE on the 100-D sphere with linear-projection descriptors, beside pyribs."""

from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from ribs.archives import GridArchive
from ribs.emitters import EvolutionStrategyEmitter
from ribs.schedulers import Scheduler

from benchmarks.harness import Figure, compare
from jaxopt_suite import search

DIM, EMITTERS, SIZE, CELLS, STEPS, RATE, EDGE = 100, 15, 36, 100, 300, 0.01, 5.12
BOUNDS = [(-DIM / 2 * EDGE, DIM / 2 * EDGE)] * 2


def sphere(x: Any, xp: Any = jax.numpy) -> tuple[Any, Any]:
    """The score runs from 0 in the worst corner to 100. It takes a batch too."""
    score = 100 - 100 * ((x - 0.4 * EDGE) ** 2).mean(-1) / (1.4 * EDGE) ** 2
    clipped = xp.where(abs(x) <= EDGE, x, EDGE / xp.where(x == 0, 1, x))
    return score, clipped.reshape(*x.shape[:-1], 2, -1).sum(-1)


def ours(steps: int = STEPS, seed: int = 0) -> float:
    searcher = search.CMAMAE(
        np.zeros(DIM, np.float32),
        bounds=BOUNDS,
        cells=CELLS,
        step_size=0.5,
        num_emitters=EMITTERS,
        emitter_size=SIZE,
        learning_rate=RATE,
        min_score=0.0,
    )
    found = search.maximize(sphere, searcher, num_steps=steps, key=jax.random.key(seed))
    return float(found.archive.qd_score())


def pyribs(steps: int = STEPS, seed: int = 0) -> float:
    grid: Any = {"solution_dim": DIM, "dims": (CELLS, CELLS), "ranges": BOUNDS}
    grid |= {"dtype": np.float32, "seed": seed}
    archive = GridArchive(**grid, learning_rate=RATE, threshold_min=0.0)
    result = GridArchive(**grid)
    emitters = [
        EvolutionStrategyEmitter(
            archive,
            x0=np.zeros(DIM),
            sigma0=0.5,
            ranker="imp",
            selection_rule="mu",
            restart_rule="basic",
            batch_size=SIZE,
            seed=EMITTERS * seed + i,
        )
        for i in range(EMITTERS)
    ]
    scheduler = Scheduler(archive, emitters, result_archive=result)
    for _ in range(steps):
        scheduler.tell(*sphere(scheduler.ask(), np))
    return float(result.stats.qd_score)


def run() -> Iterator[Figure]:
    scores: dict[str, float] = {}
    times = compare(
        f"CMA-MAE, {STEPS} batches of {EMITTERS * SIZE}",
        {"CMAMAE": ours, "pyribs": pyribs},
        check_fn=scores.update,
        rounds=3,
    )
    print("  QD scores:", {name: round(x) for name, x in scores.items()})
    yield Figure(
        "CMA-MAE: our QD score over pyribs'",
        scores["CMAMAE"] / scores["pyribs"],
        0.9,
        1.1,
    )
    yield Figure(
        "CMA-MAE: our time over pyribs'", times["CMAMAE"] / times["pyribs"], at_most=0.5
    )

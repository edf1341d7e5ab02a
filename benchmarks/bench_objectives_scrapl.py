"""A loss and its gradient at the paper's size: one random path, and all 315."""

import time
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from benchmarks.harness import Figure, compare, timed
from jaxopt_suite import objectives


def run() -> Iterator[Figure]:
    start = time.perf_counter()
    jtfs = objectives.JTFS(32768, J=12)
    x, y = jax.random.normal(jax.random.key(0), (2, 1, 32768))
    one = jax.jit(
        jax.value_and_grad(
            lambda x, y, p: objectives.scrapl_loss(jtfs, x, y, p, squared=True)
        )
    )
    timed(lambda: one(x, y, 0))
    yield Figure(
        "SCRAPL: seconds to build and compile",
        time.perf_counter() - start,
        at_most=5,
        known_miss="each rate has its own FFT sizes, and so its own kernels",
    )
    whole = jax.jit(
        jax.value_and_grad(lambda x, y: objectives.jtfs_loss(jtfs, x, y, squared=True))
    )

    paths = range(0, 315, 11)  # these meet every rate, and every scale about twice

    def check(results: dict[str, Any]) -> None:
        assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(results))

    contenders = {
        f"{len(paths)} steps of one path": lambda: [one(x, y, p) for p in paths],
        "the whole transform": lambda: whole(x, y),
    }
    times = compare("32,768 samples", contenders, check_fn=check, rounds=1)
    steps, full = times.values()
    step = steps / len(paths)
    yield Figure("SCRAPL: a mean step in ms", 1e3 * step)
    yield Figure("SCRAPL: the whole transform's time over a step's", full / step, 15)

"""`wp_transport` against the exact solvers: its accuracy, and where it is quicker."""

import functools
import math
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
import ot

from benchmarks.harness import Figure, compare
from jaxopt_suite import transport

SIZES = (500, 1000, 2000, 4000)


def _ours(x: np.ndarray, y: np.ndarray, p: float, seed: int = 0) -> float:
    return float(
        transport.wp_transport(x, y, p=p, key=jax.random.key(seed)).check().value
    )


def _exact(x: np.ndarray, y: np.ndarray, p: float) -> float:
    return float(transport.exact_wp(x, y, p=p).check().value)


def _pot(x: np.ndarray, y: np.ndarray) -> float:
    return float(np.sqrt(np.asarray(ot.emd2([], [], ot.dist(x, y), numItermax=10**9))))


def _close(results: dict[str, Any]) -> None:
    assert max(results.values()) <= 2 * min(results.values()), results


def _speedup(n: int, p: float) -> float:
    x, y = np.random.default_rng(n).random((2, n, 2))
    calls = {
        "wp_transport": functools.partial(_ours, x, y, p),
        "exact_wp": functools.partial(_exact, x, y, p),
    }
    if p == 2:
        calls["POT, emd2"] = functools.partial(_pot, x, y)
    title = f"W_{p}, {n} uniform points a side"
    ours, *exact = compare(
        title, calls, check_fn=_close, rounds=3 if n < 4000 else 1
    ).values()
    return min(exact) / ours


def run() -> Iterator[Figure]:
    pairs = [*enumerate(np.random.default_rng(0).random((5, 2, 500, 2)))]
    for p in (1, 2, 5, 50, math.inf):
        worst = max(_ours(x, y, p, seed) / _exact(x, y, p) for seed, (x, y) in pairs)
        label = f"W_{p} in the plane: cost over the optimum, the worst of 5"
        yield Figure(label, worst, at_most=1.3 if p <= 5 else 2)
    for p in (2, math.inf):
        speedups = {n: _speedup(n, p) for n in SIZES}
        if p == 2:
            label = "W_2, 4000 points a side: times the speed of the best exact solver"
            cause = (
                "POT's simplex on the hub network alone takes a third of emd2's time"
            )
            yield Figure(label, speedups[4000], 3, known_miss=cause)
        ahead = [n for n in SIZES if speedups[n] > 1]
        label = f"W_{p}: the first size at which it is ahead of the exact solvers"
        yield Figure(label, min(ahead, default=math.inf))

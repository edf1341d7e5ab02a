"""Probabilistic coverage by the default and by AAPGA, beside a compiled lazy greedy."""

import functools
import heapq
from collections.abc import Iterator
from typing import Any

import jax
import numba
import numpy as np

from benchmarks.harness import Figure, compare, data_file
from examples.solvers import _graphs
from jaxopt_suite import sets, solvers

_PASSES = "each of about 20 rounds takes a whole pass and a top_k"


@numba.njit
def _lazy_greedy(starts: np.ndarray, rows: np.ndarray, p: float, k: int) -> float:
    n = len(starts) - 1
    missed, heap = np.ones(n), [(-p * (starts[j + 1] - starts[j]), j) for j in range(n)]
    heapq.heapify(heap)
    while k:
        j, gain = heapq.heappop(heap)[1], 0.0
        for i in rows[starts[j] : starts[j + 1]]:
            gain += p * missed[i]
        if gain < -heap[0][0]:
            heapq.heappush(heap, (-gain, j))
            continue
        k -= 1
        for i in rows[starts[j] : starts[j + 1]]:
            missed[i] *= 1 - p
    return n - missed.sum()


def _value(function: Any, constraint: Any, **settings: Any) -> jax.Array:
    key = jax.random.key(0)
    return (
        solvers.maximize_submodular(function, constraint, key=key, **settings)
        .check()
        .value
    )


def _large(name: str, degree: int | None) -> Iterator[Figure]:
    graph, values = _graphs.random_cover(50_000, degree).tocsc(), {}
    function = solvers.probabilistic_coverage(0.5 * graph)
    solve = functools.partial(_value, function, sets.Cardinality(2000))
    contenders = {
        "default": solve,
        "AAPGA": functools.partial(solve, method="aapga"),
        "lazy greedy, Numba": lambda: _lazy_greedy(
            graph.indptr, graph.indices, 0.5, 2000
        ),
    }
    times = compare(f"Coverage, {name}", contenders, check_fn=values.update, rounds=5)
    for who, bar in ("default", 99.5), ("AAPGA", 99):
        share = 100 * float(values[who] / values["lazy greedy, Numba"])
        yield Figure(f"{name}, {who}: % of greedy", share, bar)
    ratio = times["lazy greedy, Numba"] / times["default"]
    yield Figure(f"{name}: speed-up over lazy greedy", ratio, 1, known_miss=_PASSES)


def run() -> Iterator[Figure]:
    if path := data_file("snap_graphs/email-Eu-core.txt.gz"):
        graph, fifty = _graphs.neighborhoods(str(path)), sets.Cardinality(50)
        knapsack = sets.Knapsack(1 + np.arange(1005) % 5 / 2, 50)
        for p, limit in (0.1, fifty), (0.5, fifty), (0.9, fifty), (0.5, knapsack):
            solve = functools.partial(
                _value, solvers.probabilistic_coverage(p * graph), limit
            )
            label = f"email-Eu-core, p = {p}, {type(limit).__name__}: % of greedy"
            yield Figure(label, 100 * float(solve() / solve(method="greedy")), 99)
    yield from _large("Pareto degrees", None)
    yield from _large("equal degrees", 20)

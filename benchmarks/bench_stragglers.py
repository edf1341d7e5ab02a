"""What one infeasible problem costs a batch of 4096, in the code that a GPU runs.

A CPU runs that code here, so its time measures work and not a GPU's latency.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import jax
import numpy as np

from benchmarks.harness import Figure, compare
from benchmarks.qp_problems import dense_batch
from jaxopt_suite import Status, layers, qp, sets

_COUNT = 4096


def _cost(title: str, solve: Callable[[Any], Any], clean: Any, broken: Any) -> Figure:
    def default_form(*operands: Any, cpu: Any, default: Any) -> Any:
        # Batched LAPACK calls can deadlock a CPU, so those alone stay loops.
        is_lapack = isinstance(cpu, jax.custom_batching.custom_vmap)
        return (cpu if is_lapack else default)(*operands)

    with (
        mock.patch.object(jax, "default_backend", return_value="gpu"),
        mock.patch.object(jax.lax, "platform_dependent", default_form),
    ):
        jax.clear_caches()
        statuses = jax.jit(jax.vmap(lambda x: solve(x).status)).lower(clean).compile()
    jax.clear_caches()

    def as_expected(results: dict[str, Any]) -> None:
        first, second = map(np.asarray, results.values())
        assert (first == Status.SOLVED).all()
        assert second[0] == Status.INFEASIBLE
        assert (second[1:] == Status.SOLVED).all()

    batches = {"all feasible": clean, "one infeasible": broken}
    calls = {
        k: functools.partial(statuses, jax.device_put(x)) for k, x in batches.items()
    }
    plain, slowed = compare(title, calls, check_fn=as_expected, rounds=3).values()
    return Figure(f"{title}: times the work", slowed / plain, at_most=1.5)


def _qps(method: Any) -> Figure:
    clean = dense_batch(_COUNT, 20, 5, 15)
    broken = jax.tree.map(np.copy, clean)
    broken["G"][0, 1], broken["h"][0, 1] = -clean["G"][0, 0], -clean["h"][0, 0] - 1
    solve = functools.partial(qp.solve_qp, method=method, backend="jax")
    return _cost(f"solve_qp, {method}", lambda p: solve(**p), clean, broken)


def _projections() -> Figure:
    rng = np.random.default_rng(0)
    A, G = rng.standard_normal((2, 50, 100))
    G[1] = -G[0]
    h = np.tile(abs(G @ np.linalg.pinv(A)).sum(1), (_COUNT, 1))
    layer = layers.ProjectionLayer(
        [sets.Equality(A, 0.0), sets.Inequality(G, upper=h[0])]
    )
    raw, b = 3 * rng.standard_normal((_COUNT, 100)), rng.uniform(-1, 1, (_COUNT, 50))
    crossed = h.copy()
    crossed[0, 1] = -h[0, 0] - 1

    def solve(sample: Any) -> Any:
        return layer.solve(sample[0], {0: {"b": sample[1]}, 1: {"upper": sample[2]}})

    return _cost("ProjectionLayer", solve, (raw, b, h), (raw, b, crossed))


def run() -> Iterator[Figure]:
    yield _projections()
    yield from map(_qps, ("auto", "interior_point"))

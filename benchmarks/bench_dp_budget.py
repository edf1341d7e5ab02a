"""The tour search at equal wall-clock budgets, on the native and a scalar evaluator."""

import contextlib
import pathlib
import time
from collections.abc import Iterator
from typing import Any
from unittest import mock

import jax
import matplotlib.pyplot as plt
import numba
import numpy as np

from benchmarks.bench_dp_split import sampled_problem
from benchmarks.deque_split import deque_split
from benchmarks.harness import Figure, data_file
from jaxopt_suite import dp

_BUDGETS = 0.125 * 2.0 ** np.arange(6)  # seconds
_SCENARIOS, _SEEDS, _STEPS_IN_A_BLOCK = 256, 3, 8


def _scalar_costs(tour: jax.Array, problem: Any) -> jax.Array:
    """Stands in for the kernel inside the search, a batch of tours at a time."""

    def on_host(tours: Any, demands: Any, distances: Any, capacity: Any) -> np.ndarray:
        demands, distances = (
            np.asarray(x).reshape(x.shape[-2:]) for x in (demands, distances)
        )
        tours, limit = np.asarray(tours), np.float32(capacity.item())
        costs = _split_tours(
            tours.reshape(-1, tours.shape[-1]), demands, distances, limit
        )
        return costs.reshape(*tours.shape[:-1], -1)

    result = jax.ShapeDtypeStruct((len(problem.demands),), np.float32)
    operands = tour, problem.demands, problem.distances, problem.capacity
    return jax.pure_callback(on_host, result, *operands, vmap_method="expand_dims")


_split_tour = numba.njit(nogil=True)(deque_split.py_func)


@numba.njit(parallel=True, nogil=True)
def _split_tours(
    tours: np.ndarray, demands: np.ndarray, distances: np.ndarray, capacity: Any
) -> np.ndarray:
    costs = np.empty((len(tours), len(demands)), np.float32)
    for t in numba.prange(len(tours)):
        costs[t] = _split_tour(tours[t], demands, distances, capacity)
    return costs


@contextlib.contextmanager
def _evaluator(name: str) -> Iterator[None]:
    if name == "native":
        yield
        return
    jax.clear_caches()
    with mock.patch("jaxopt_suite.dp._tour_search.tour_costs", _scalar_costs):
        yield
    jax.clear_caches()


def _tours_in_time(
    problem: Any, start: dp.TourSolution, seed: int
) -> tuple[list, float]:
    """Returns the tour that was in hand at each budget, and the steps a second."""
    keys = list(jax.random.split(jax.random.key(seed), 2000))
    solution, tours, steps = start, [], 0

    def block() -> dp.TourSolution:
        options = {"max_steps": _STEPS_IN_A_BLOCK, "patience": 10**6}
        found = dp.optimize_tour(
            *problem, key=keys[steps // _STEPS_IN_A_BLOCK], init=solution, **options
        )
        return jax.block_until_ready(found)

    block()  # compiles
    began = time.perf_counter()
    while len(tours) < len(_BUDGETS):
        found = block()
        passed = (time.perf_counter() - began > _BUDGETS).sum()
        tours += [solution.x] * int(passed - len(tours))
        solution, steps = found, steps + _STEPS_IN_A_BLOCK
    return tours, steps / _BUDGETS[-1]


def run() -> Iterator[Figure]:
    if not (path := data_file("cvrplib/X-n101-k25.vrp")):
        return
    fresh = sampled_problem(path, 65_536)[1:]
    seeds = range(1, _SEEDS + 1)
    problems = [jax.device_put(sampled_problem(path, _SCENARIOS, x)[1:]) for x in seeds]
    starts = [
        dp.optimize_tour(*x, key=jax.random.key(0), max_steps=0) for x in problems
    ]
    curves, rates = {}, {}
    for name in ("native", "scalar"):
        with _evaluator(name):
            runs = list(map(_tours_in_time, problems, starts, seeds))
        costs = [[dp.split(x, *fresh).cost.mean() for x in tours] for tours, _ in runs]
        curves[name], rates[name] = np.mean(costs, 0), np.mean([x for _, x in runs])

    print(
        f"\noptimize_tour, {path.stem}: cost on fresh scenarios, mean of {_SEEDS} seeds"
    )
    print(f"  {'seconds':8}", *(f"{x:7g}" for x in _BUDGETS), " steps a second")
    figure, ax = plt.subplots(layout="constrained")
    for name, curve in curves.items():
        print(f"  {name:8}", *(f"{x:7.0f}" for x in curve), f"{rates[name]:15.0f}")
        ax.semilogx(
            _BUDGETS, curve, "o-", label=f"{name}: {rates[name]:.0f} steps a second"
        )
    ax.set_xticks(_BUDGETS, [f"{x:g}" for x in _BUDGETS])
    ax.minorticks_off()
    ax.set(xlabel="seconds", ylabel="mean cost on fresh scenarios", title=path.stem)
    ax.legend()
    pathlib.Path("outputs").mkdir(exist_ok=True)
    figure.savefig("outputs/equal_budgets.png")
    print("Saved outputs/equal_budgets.png")
    gains = 100 * (1 - curves["native"] / curves["scalar"])
    label = "optimize_tour at equal budgets: native under scalar, % of the fresh cost"
    yield Figure(f"{label}, least", gains.min(), at_least=0)
    yield Figure(f"{label}, most", gains.max())

"""`dp.split` against a compiled deque, its scaling, and the tour search."""

import functools
import pathlib
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numba
import numpy as np
import vrplib

from benchmarks.deque_split import deque_split
from benchmarks.harness import Figure, compare, data_file, timed
from jaxopt_suite import dp, io

_SCENARIOS = 131_072


def sampled_problem(
    path: pathlib.Path, scenarios: int, seed: int = 0
) -> tuple[Any, ...]:
    """Returns the best-known tour, demands, distances and capacity."""
    instance = io.read_vrplib(path)
    solution: Any = vrplib.read_solution(path.with_suffix(".sol"))
    shape = scenarios, len(instance.demands)
    factors = 0.5 + np.random.default_rng(seed).random(shape, np.float32)
    demands = np.round(instance.demands.astype(np.float32) * factors)
    return (
        np.concatenate(solution["routes"]).astype(np.int32),
        np.minimum(demands, np.float32(instance.capacity)),
        instance.distances.astype(np.float32),
        np.float32(instance.capacity),
    )


def _all_equal(results: dict[str, Any]) -> None:
    """Integer data is exact in float32. Shorter results are of the first scenarios."""
    longest = max(results.values(), key=len)
    for name, costs in results.items():
        np.testing.assert_array_equal(costs, longest[: len(costs)], name)


def _ours(problem: tuple[Any, ...], backend: Any = "native") -> Any:
    cost = jax.jit(lambda *problem: dp.split(*problem, backend=backend).cost)
    return functools.partial(cost, *map(jnp.asarray, problem))


def _against_deque(path: pathlib.Path, native: float, pure: float) -> Iterator[Figure]:
    problem = sampled_problem(path, _SCENARIOS)
    deque = f"numba deque, {numba.get_num_threads()} threads"
    times = compare(
        f"split, {path.stem}, {_SCENARIOS} scenarios",
        {
            "native": _ours(problem),
            "jax": _ours(problem, "jax"),
            deque: functools.partial(deque_split, *problem),
        },
        check_fn=_all_equal,
        rounds=25,
    )
    for backend, bar in (("native", native), ("jax", pure)):
        label = f"split, {path.stem}, {backend}: times the deque's speed"
        yield Figure(label, times[deque] / times[backend], at_least=bar)


def _scaling(path: pathlib.Path) -> Iterator[Figure]:
    tour, demands, *rest = sampled_problem(path, 1_000_000)
    sizes = {f"{size} scenarios": size for size in (_SCENARIOS, 500_000, 1_000_000)}
    calls = {name: _ours((tour, demands[:size], *rest)) for name, size in sizes.items()}
    times = compare(f"split, {path.stem}, native", calls, check_fn=_all_equal)
    each = [times[name] / size for name, size in sizes.items()]
    label = "split, up to 1e6 scenarios: most over least time for a scenario"
    yield Figure(label, max(each) / min(each), at_most=1.25)

    # Linux resets and reports the peak resident size, which sees the kernel's scratch.
    status, reset = (pathlib.Path("/proc/self", x) for x in ("status", "clear_refs"))
    if not reset.exists():
        return

    def kilobytes(key: str) -> int:
        return int(status.read_text().partition(key)[2].split()[0])

    call = calls["1000000 scenarios"]
    reset.write_text("5")
    before = kilobytes("VmRSS:")
    timed(call)
    resident = 1024 * (kilobytes("VmHWM:") - before)
    memory = call.func.lower(*call.args).compile().memory_analysis()
    extra = max(resident, memory.temp_size_in_bytes + memory.output_size_in_bytes)
    label = "split, 1e6 scenarios: extra memory, % of the input"
    yield Figure(label, 100 * extra / demands.nbytes, at_most=10)


def _search(path: pathlib.Path) -> Iterator[Figure]:
    best_known, *fresh = sampled_problem(path, _SCENARIOS)
    baseline = dp.split(best_known, *fresh).cost.mean()
    gains, seconds = [], []
    for seed in range(1, 6):
        problem, key = sampled_problem(path, 256, seed)[1:], jax.random.key(seed)
        time, solution = timed(functools.partial(dp.optimize_tour, *problem, key=key))
        cost = dp.split(solution.x, *fresh).cost.mean()
        gains.append(float(100 * (1 - cost / baseline)))
        seconds.append(time)
    label = f"optimize_tour, {path.stem}, 256 scenarios, 5 seeds"
    yield Figure(
        f"{label}: least gain on the best-known tour, %", min(gains), at_least=3.5
    )
    yield Figure(f"{label}: most gain, %", max(gains))
    yield Figure(f"{label}: seconds with compilation", seconds[0], at_most=10)
    yield Figure(f"{label}: seconds after it", float(np.median(seconds[1:])))


def run() -> Iterator[Figure]:
    if short_routes := data_file("cvrplib/X-n101-k25.vrp"):
        yield from _search(short_routes)
        yield from _against_deque(short_routes, native=8, pure=1)
        yield from _scaling(short_routes)
    if long_routes := data_file("cvrplib/X-n143-k7.vrp"):
        yield from _against_deque(long_routes, native=3, pure=-np.inf)

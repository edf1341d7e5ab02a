"""Awkward inputs on which a kernel must give the very bits of its JAX fallback.

The sizes straddle the warps, the blocks, and the tiles of shared memory. The numbers
are small multiples of a power of two, so that no order of the sums changes a result.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxopt_suite import dp

_ODD = [0.0, np.inf, np.nan, -1.0, -np.inf]
Arguments = tuple[tuple[Any, ...], dict[str, Any]]


@dataclasses.dataclass(frozen=True)
class Case:
    name: str
    fn: Callable[..., Any]
    draw: Callable[[np.random.Generator], Arguments]

    def run(self, backend: str, seeds: int = 12) -> list[Any]:
        results = []
        for seed in range(seeds):
            args, options = self.draw(np.random.default_rng(seed))
            with jax.enable_x64(any(x.dtype == np.float64 for x in args)):
                results += jax.tree.leaves(self.fn(*args, **options, backend=backend))
        return jax.device_get(results)


def assert_same(found: list[Any], expected: list[Any]) -> None:
    for ours, fallback in zip(found, expected, strict=True):
        np.testing.assert_array_equal(ours, fallback, strict=True)


def sprinkled(rng: np.random.Generator, array: Any, values: Any, share: float) -> Any:
    odd = rng.choice(values, array.shape)
    return np.where(rng.random(array.shape) < share, odd, array).astype(array.dtype)


def _split_each(tours: Any, *args: Any, **options: Any) -> Any:
    return jax.vmap(lambda tour: dp.split(tour, *args, **options))(tours)


def time_windows(rng: np.random.Generator, nodes: int) -> np.ndarray:
    """Windows that most routes of a few customers meet, some of them by waiting."""
    windows = np.cumsum(rng.integers([0, 20], [40, 150], (nodes, 2)), 1)
    windows[0] = 0, 400
    return windows + 7


def _split(tours: int, n: int, scenarios: int, dtype: str, **static: Any) -> Case:
    def draw(rng: np.random.Generator) -> Arguments:
        demands = rng.integers(0, 10, (scenarios, n + 1)).astype(dtype)
        demands = sprinkled(rng, demands, [-1, 500] if dtype == "i4" else _ODD, 0.003)
        distances = rng.integers(1, 20, (n + 1, n + 1)).astype(f"f{dtype[1]}")
        distances = sprinkled(rng, distances, [np.inf, 99], rng.choice([0, 0.05]))
        orders = np.array([rng.permutation(n) + 1 for _ in range(tours)])
        drawn = {k: x(rng, n + 1) if callable(x) else x for k, x in static.items()}
        return (orders, demands, distances), drawn | {
            "capacity": float(rng.choice([0, 9, 20, 60, 100, np.inf])),
            "penalty": float(rng.choice([np.inf, np.inf, 0, 0.5, 3])),
        }

    name = f"split {tours}x{n}x{scenarios} {dtype} {' '.join(static)}"
    return Case(name.strip(), _split_each, draw)


def _minplus(x: tuple[int, ...], a: tuple[int, ...], dtype: str, argmin: bool) -> Case:
    def draw(rng: np.random.Generator) -> Arguments:
        share = rng.choice([0, 0.002, 0.3])
        arrays = (rng.integers(-9, 9, shape).astype(dtype) for shape in (x, a))
        odd = _ODD if share < 0.1 else [np.inf]
        args = tuple(sprinkled(rng, array, odd, share) for array in arrays)
        return args, {"return_argmin": argmin}

    return Case(f"minplus {x} {a} {dtype} argmin={argmin}", dp.minplus_matmul, draw)


def _inventory(
    shape: tuple[int, int, int], dtype: str, shared: bool, **static: Any
) -> Case:
    def draw(rng: np.random.Generator) -> Arguments:
        demands = rng.integers(0, 24, shape[:2]).astype(dtype)
        detours, slacks = rng.integers(0, 20, (2, *shape[shared:])).astype(dtype)
        detours = sprinkled(rng, detours, [np.inf], 0.2)
        share = 0.05 / math.prod(shape[1:])
        arrays = tuple(
            sprinkled(rng, x, _ODD, share) for x in (demands, detours, slacks)
        )
        return arrays, static | {
            "max_level": 20.0,
            "initial_level": float(rng.integers(21)),
            "holding_cost": float(rng.integers(3)) / 2,
            "stockout_cost": float(rng.integers(6)),
            "supplier_holding_cost": float(rng.integers(2)) / 4,
            "penalty": float(rng.choice([np.inf, 0, 2])),
        }

    name = f"inventory {shape} {dtype} {'shared ' * shared}{' '.join(static)}"
    return Case(name.strip(), dp.inventory_reinsertion, draw)


SPLIT = [
    _split(1, 45, 401, "i4", return_routes=True),
    _split(3, 9, 130, "f8", max_vehicles=4, return_routes=True),
    _split(2, 31, 33, "f4", max_duration=90.0, service_time=2.0),
    _split(
        2,
        17,
        33,
        "f4",
        time_windows=time_windows,
        max_duration=70.0,
        fixed_cost=4.0,
        return_routes=True,
    ),
    _split(1, 920, 35, "f4", return_routes=True),  # too large for shared memory
]
MINPLUS = [
    _minplus((131, 37), (37, 70), "f4", True),
    _minplus((2, 9, 16), (2, 1, 16, 65), "f8", False),
    _minplus((5, 41), (5, 41, 35), "f8", True),
    _minplus((9, 300), (300, 3), "f4", True),
]
INVENTORY = [
    _inventory((401, 7, 5), "f4", False),
    _inventory((131, 3, 2), "f4", True, return_plan=False),
    _inventory((67, 35, 1), "f8", False, shared_first_day=True),
    _inventory((35, 5, 200), "f4", False),  # too large for shared memory
]
CASES = [*SPLIT, *MINPLUS, *INVENTORY]

"""`dp.inventory_reinsertion` against compiled loops over the stock grid."""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import numba
import numpy as np

from benchmarks.grid_inventory import grid_loop, pruned_grid_loop
from benchmarks.harness import Figure, compare
from jaxopt_suite import dp

_SCENARIOS, _DAYS, _OPTIONS = 200_000, 6, 3
_SETTINGS = {
    "max_level": 195.0,
    "initial_level": 130.0,
    "holding_cost": 0.23,
    "stockout_cost": 23.0,
    "supplier_holding_cost": 0.3,
    "penalty": 2.0,
}


def _agree(results: dict[str, Any]) -> None:
    for name, costs in results.items():
        np.testing.assert_allclose(costs, results["native"], 0, 2e-3, err_msg=name)


def run() -> Iterator[Figure]:
    rng = np.random.default_rng(0)
    arrays = [
        rng.uniform(*bounds).round().astype(np.float32)
        for bounds in (
            (32, 98, (_SCENARIOS, _DAYS)),
            (20, 200, (_DAYS, _OPTIONS)),
            (0, 200, (_DAYS, _OPTIONS)),
        )
    ]

    def ours(**options: Any) -> Any:
        @jax.jit
        def solve(arrays: Any, settings: Any) -> dp.InventoryResult:
            return dp.inventory_reinsertion(*arrays, **settings, **options)

        operands = jax.device_put((arrays, _SETTINGS))
        return lambda: jax.block_until_ready(solve(*operands)).cost

    settings = np.array(list(_SETTINGS.values()), np.float32)
    loop = f"grid loop, {numba.get_num_threads()} threads"
    times = compare(
        f"inventory_reinsertion, {_SCENARIOS} scenarios, T = 6, U = 195, R = 3",
        {
            "native": ours(backend="native", return_plan=False),
            "jax": ours(backend="jax", return_plan=False),
            "native, with the plan": ours(backend="native"),
            "jax, with the plan": ours(backend="jax"),
            loop: functools.partial(grid_loop, *arrays, settings),
            "pruned loop": functools.partial(pruned_grid_loop, *arrays, settings),
        },
        check_fn=_agree,
        rounds=9,
    )
    for backend, bar in (("native", 200), ("jax", 80)):
        label = f"inventory_reinsertion, {backend}: times the speed of the"
        yield Figure(
            f"{label} full grid loop", times[loop] / times[backend], at_least=bar
        )
        yield Figure(f"{label} pruned loop", times["pruned loop"] / times[backend])

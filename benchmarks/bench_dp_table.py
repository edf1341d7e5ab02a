"""`layered_dp` on the table of a store of 101 levels, beside a parallel numba loop."""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numba
import numpy as np

from benchmarks.harness import Figure, compare
from jaxopt_suite import dp

_SCENARIOS, _STAGES, _STATES, _ACTIONS = 4096, 96, 101, 11


def _stage(t: jax.Array, scenario: Any) -> dp.TransitionTable:
    (demand, price), order = scenario, jnp.arange(_ACTIONS)
    left = jnp.arange(_STATES)[:, None] + order - demand[t]
    stock = jnp.clip(left, 0, _STATES - 1)
    cost = price[t] * order + stock / 8 + 4 * jnp.maximum(-left, 0)
    return dp.TransitionTable(stock, cost)


@numba.njit(parallel=True)
def _loop(demand: np.ndarray, price: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    costs, orders = np.empty(len(demand), np.float32), np.empty_like(demand)
    for i in numba.prange(len(demand)):
        values = np.zeros((_STAGES + 1, _STATES), np.float32)
        best = np.zeros((_STAGES, _STATES), np.int8)
        for t in range(_STAGES - 1, -1, -1):
            for state in range(_STATES):
                least, choice = np.float32(np.inf), 0
                for order in range(_ACTIONS):
                    left = state + order - demand[i, t]
                    stock = min(max(left, 0), _STATES - 1)
                    cost = price[i, t] * np.float32(order) + values[t + 1, stock]
                    cost += np.float32(stock + 32 * max(-left, 0)) * np.float32(1 / 8)
                    if cost < least:
                        least, choice = cost, order
                values[t, state], best[t, state] = least, choice
        costs[i], state = values[0, 0], 0
        for t in range(_STAGES):
            orders[i, t] = best[t, state]
            state = min(max(state + orders[i, t] - demand[i, t], 0), _STATES - 1)
    return costs, orders


def _agree(results: dict[str, Any]) -> None:
    ours, (costs, orders) = results.values()
    np.testing.assert_allclose(ours.cost, costs, 1e-5)
    assert np.mean(ours.actions == orders) > 0.99  # but for ties


def run() -> Iterator[Figure]:
    rng, shape = np.random.default_rng(0), (_SCENARIOS, _STAGES)
    data = (
        rng.integers(11, size=shape, dtype=np.int32),
        1 + rng.random(shape, np.float32),
    )
    calls = {
        "layered_dp": functools.partial(
            dp.layered_dp,
            np.r_[0, np.full(_STATES - 1, np.inf)],
            _stage,
            num_stages=_STAGES,
            scenarios=jax.device_put(data),
            return_path=True,
        ),
        "numba": functools.partial(_loop, *data),
    }
    ours, theirs = compare(
        "A table, with paths", calls, check_fn=_agree, rounds=2
    ).values()
    cause = "XLA's gather reads one number at a time, as the loop does"
    label = "layered_dp on a table: times the speed of numba"
    yield Figure(label, theirs / ours, 2, known_miss=cause)

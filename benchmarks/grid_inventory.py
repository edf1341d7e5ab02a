"""The peers of `dp.inventory_reinsertion`: numba's loops over the stock grid.

Both take float32 demands (scenarios, days) with whole values, detours and slacks (days,
options), and then U, I0, h, pi, h0 and the penalty. They return the least costs.
"""

import numba
import numpy as np

_BLOCK = 256
_INF, _ZERO = np.float32(np.inf), np.float32(0)


@numba.njit(inline="always")
def _visit_cost(
    detours: np.ndarray,
    slacks: np.ndarray,
    t: int,
    quantity: np.float32,
    settings: np.ndarray,
) -> float:
    best = _INF
    for r in range(detours.shape[1]):
        best = min(
            best, detours[t, r] + settings[5] * max(quantity - slacks[t, r], _ZERO)
        )
    return best - settings[4] * np.float32(len(detours) - t) * quantity


@numba.njit(parallel=True, nogil=True)
def grid_loop(
    demands: np.ndarray, detours: np.ndarray, slacks: np.ndarray, settings: np.ndarray
) -> np.ndarray:
    """The recursion as the paper states it: each level, each option, each day."""
    top, holding, stockout = int(settings[0]), settings[2], settings[3]
    costs = np.empty(len(demands), np.float32)
    for block in numba.prange((len(demands) + _BLOCK - 1) // _BLOCK):
        value, after = np.empty(top + 1, np.float32), np.empty(top + 1, np.float32)
        for s in range(block * _BLOCK, min((block + 1) * _BLOCK, len(demands))):
            value[:] = _INF
            value[int(settings[1])] = 0
            for t in range(len(detours)):
                demand, visit = int(demands[s, t]), _INF
                after[:] = _INF
                for level in range(top + 1):
                    quantity = np.float32(top - level)
                    price = _visit_cost(detours, slacks, t, quantity, settings)
                    visit = min(visit, value[level] + price)
                    left = np.float32(level - demand)
                    to = np.uint64(max(level - demand, 0))
                    cost = value[level] + max(holding * left, -stockout * left)
                    after[to] = min(after[to], cost)
                left, to = np.float32(top - demand), np.uint64(max(top - demand, 0))
                after[to] = min(
                    after[to], visit + max(holding * left, -stockout * left)
                )
                value, after = after, value
            costs[s] = value.min()
    return costs


@numba.njit(parallel=True, nogil=True)
def pruned_grid_loop(
    demands: np.ndarray, detours: np.ndarray, slacks: np.ndarray, settings: np.ndarray
) -> np.ndarray:
    """The same, but it prices each visit once for all, and skips unreached levels."""
    top, holding, stockout = int(settings[0]), settings[2], settings[3]
    prices = np.empty((len(detours), top + 1), np.float32)
    for t in range(len(detours)):
        for level in range(top + 1):
            quantity = np.float32(top - level)
            prices[t, level] = _visit_cost(detours, slacks, t, quantity, settings)
    costs = np.empty(len(demands), np.float32)
    for block in numba.prange((len(demands) + _BLOCK - 1) // _BLOCK):
        value = np.empty(top + 1, np.float32)
        for s in range(block * _BLOCK, min((block + 1) * _BLOCK, len(demands))):
            value[:] = _INF
            value[int(settings[1])] = 0
            for t in range(len(detours)):
                demand, visit = int(demands[s, t]), _INF
                for level in range(top + 1):  # stock only falls, so this works in place
                    so_far = value[level]
                    if so_far < _INF:
                        value[level] = _INF
                        visit = min(visit, so_far + prices[t, level])
                        left = np.float32(level - demand)
                        to = np.uint64(max(level - demand, 0))
                        cost = so_far + max(holding * left, -stockout * left)
                        value[to] = min(value[to], cost)
                left, to = np.float32(top - demand), np.uint64(max(top - demand, 0))
                value[to] = min(
                    value[to], visit + max(holding * left, -stockout * left)
                )
            costs[s] = value.min()
    return costs

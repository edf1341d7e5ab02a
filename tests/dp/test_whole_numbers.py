"""Whole loads are exact beyond the 2^24 that float32 counts to."""

import jax
import numpy as np
import pytest

from jaxopt_suite import Status, dp

LINE = abs(np.arange(3.0)[:, None] - np.arange(3.0))


@pytest.mark.parametrize("half", [12_000_000, 12_000_000.0, 10**12])
def test_a_load_that_is_one_too_large_needs_another_route(half):
    demands = np.array([[0, half, half + 1], [0, half - 1, half + 1]])
    assert dp.split([1, 2], demands, LINE, 2 * half).cost.tolist() == [6, 4]


def test_many_moderate_demands_are_summed_exactly():
    distances = np.zeros((201, 201))
    distances[0, 1:] = 1  # the cost counts the routes
    demands = np.full((2, 201), 100_001, np.int32)
    demands[1] -= 1
    found = jax.jit(lambda x: dp.split(np.arange(1, 201), x, distances, 200_001).cost)
    assert found(demands).tolist() == [200, 100]


def test_a_total_beyond_two_digits_is_refused():
    with pytest.raises(ValueError, match="Whole demands must sum to less than"):
        dp.split([1, 2], np.array([0, 10**14, 1]), LINE, 10**14)


def test_inventory_routing_counts_each_unit_or_refuses():
    def solve(level):
        return dp.optimize_inventory_routing(
            np.zeros((1, 1, 3), int),
            LINE,
            2 * level - 1,
            key=jax.random.key(0),
            max_vehicles=1,
            max_level=level,
            initial_level=0,
            holding_cost=0.0,
            stockout_cost=1.0,
            first_day=[[1, 2]],
            max_steps=0,
        )

    assert solve(6_000_000).status == Status.INFEASIBLE
    with pytest.raises(ValueError, match="capacity must be below 16777216"):
        solve(12_000_000)
    found = jax.jit(jax.vmap(solve))(np.array([6_000_000, 12_000_000]))
    assert found.status.tolist() == [Status.INFEASIBLE, Status.INVALID_INPUT]
    with pytest.raises(RuntimeError, match=r"capacity must not be .* too large"):
        jax.tree.map(lambda x: x[1], found).check()


def test_a_traced_level_that_floats_would_round_gives_nan():
    def cost(level):
        prices = {"initial_level": 0, "holding_cost": 0.0, "stockout_cost": 5.0}
        slacks = (level - 1).reshape(1, 1)
        return dp.inventory_reinsertion(
            [1], [[1.0]], slacks, max_level=level, **prices
        ).cost

    found = jax.vmap(cost)(np.array([12_000_001, 24_000_001]))
    np.testing.assert_array_equal(found, [5, np.nan])

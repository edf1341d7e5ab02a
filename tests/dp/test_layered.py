import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.sparse import csgraph

from jaxopt_suite import dp
from tests.support import assert_close


def shortest(initial, matrices, terminal):
    """Bellman-Ford on the unrolled graph, with a source and a sink."""
    blocks = [initial[None], *matrices, terminal[:, None]]
    edges = np.cumsum([0, *map(len, blocks), 1])
    graph = np.full((edges[-1], edges[-1]), np.inf)
    for t, block in enumerate(blocks):
        graph[edges[t] : edges[t + 1], edges[t + 1] : edges[t + 2]] = block
    sparse = csgraph.csgraph_from_dense(graph, null_value=np.inf)
    return csgraph.bellman_ford(sparse, indices=0)[-1]


def assert_best_path(result, s, initial, matrices, terminal):
    expected = shortest(initial, matrices, terminal)
    assert result.cost[s] == expected
    path = np.asarray(result.path[s])
    if expected == np.inf:
        assert (path == -1).all()
    else:
        arcs = (
            m[arc] for m, arc in zip(matrices, itertools.pairwise(path), strict=True)
        )
        assert initial[path[0]] + sum(arcs) + terminal[path[-1]] == expected


def costs(rng, *shape, missing=0.4):
    return np.where(rng.random(shape) < missing, np.inf, rng.integers(-5, 9, shape))


@pytest.mark.parametrize("backend", ["native", "jax"])
def test_arrays_and_masks(backend):
    rng = np.random.default_rng(0)
    initial, terminal, shared = (
        costs(rng, 30, 4),
        costs(rng, 4),
        costs(rng, 5, 4, 4, missing=0.2),
    )
    allowed = rng.random((30, 5, 1, 4)) < 0.7  # states, in each scenario
    result = dp.layered_dp(
        initial,
        shared,
        terminal=terminal,
        mask=allowed,
        return_path=True,
        backend=backend,
    )
    assert 0 < np.isinf(result.cost).sum() < 30
    assert result.actions is None
    for s in range(30):
        assert_best_path(
            result, s, initial[s], np.where(allowed[s], shared, np.inf), terminal
        )


def test_layers_of_unequal_size():
    rng = np.random.default_rng(1)
    initial, terminal = costs(rng, 2, missing=0), costs(rng, 3, missing=0)
    matrices = [costs(rng, 10, 2, 5), costs(rng, 5, 1, missing=0), costs(rng, 10, 1, 3)]
    masks = [None, np.arange(5)[:, None] != 2, None]
    result = dp.layered_dp(
        initial, matrices, terminal=terminal, mask=masks, return_path=True
    )
    for s in range(10):
        own = matrices[0][s], np.where(masks[1], matrices[1], np.inf), matrices[2][s]
        assert_best_path(result, s, initial, own, terminal)


def test_a_table_solves_a_knapsack():
    rng = np.random.default_rng(2)
    weights, values, room = rng.integers(1, 7, 8), rng.integers(1, 20, (5, 8)), 15
    after = np.arange(room + 1)[:, None] + weights[:, None, None] * np.array([0, 1])
    table = dp.TransitionTable(after, -values[:, :, None, None] * np.array([0, 1]))
    initial = np.where(np.arange(room + 1) == 0, 0, np.inf)
    result = dp.layered_dp(initial, table, mask=after <= room, return_path=True)
    subsets = np.array(list(itertools.product((0, 1), repeat=8)))
    best = (subsets[subsets @ weights <= room] @ values.T).max(0)
    np.testing.assert_array_equal(-result.cost, best)
    np.testing.assert_array_equal((result.actions * values).sum(1), best)
    np.testing.assert_array_equal(
        result.path[:, 1:], np.cumsum(result.actions * weights, 1)
    )

    with pytest.raises(ValueError, match=r"next_state must be in 0\.\.15, got"):
        dp.layered_dp(initial, table)
    assert np.isnan(jax.jit(dp.layered_dp)(initial, table).cost).all()


def stocking(t, demand, price):
    """Order 0 to 3 units each day, with room for 63."""
    after = jnp.arange(64)[:, None] + jnp.arange(4) - demand[t]
    return dp.TransitionTable(after, price[t] * jnp.arange(4) + 0.125 * after)


def in_stock(t, demand, price):
    after = stocking(t, demand, price).next_state
    return (after >= 0) & (after < 64)


def stocking_matrix(t, demand, price):
    order = jnp.arange(64) - jnp.arange(64)[:, None] + demand[t]
    cost = price[t] * order + 0.125 * jnp.arange(64)
    return jnp.where((order >= 0) & (order < 4), cost, jnp.inf)


def test_functions_equal_stored_arrays_in_value_path_and_gradient():
    rng = np.random.default_rng(3)
    demands, price = rng.integers(0, 4, (150, 4)), rng.uniform(1, 3, 4).astype("f4")
    initial = np.where(np.arange(64) == rng.integers(3, size=(150, 1)), 0, np.inf)
    common = {"num_stages": 4, "scenarios": demands, "return_path": True}

    def stored(price):
        one = jax.vmap(stocking_matrix, (0, None, None))
        matrices = jax.vmap(one, (None, 0, None))(jnp.arange(4), demands, price)
        return dp.layered_dp(initial, matrices, return_path=True)

    def answer(solve):
        def total(price):
            result = solve(price)
            return result.cost.sum(), (result.cost, result.path)

        return jax.jit(jax.grad(total, has_aux=True))(price)

    expected = answer(stored)
    assert_close(
        answer(lambda p: dp.layered_dp(initial, stocking_matrix, args=(p,), **common)),
        expected,
    )
    by_table = answer(
        lambda p: dp.layered_dp(initial, stocking, mask=in_stock, args=(p,), **common)
    )
    assert_close(by_table, expected)


def test_a_function_s_matrices_are_never_all_in_memory():
    def total(price, demands):
        options = {"num_stages": 4, "scenarios": demands, "args": (price,)}
        return dp.layered_dp(jnp.zeros(64), stocking_matrix, **options).cost.sum()

    demands = jax.ShapeDtypeStruct((100_000, 4), jnp.int32)
    compiled = jax.jit(jax.grad(total)).lower(jnp.ones(4), demands).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 100_000 * 64 * 64 * 4 / 50


def test_the_gradient_marks_one_path_also_at_ties():
    matrices = np.zeros((2, 3, 2, 2), "f4")
    matrices[1, 1] = np.inf
    gradient = jax.grad(lambda m: dp.layered_dp(np.zeros(2), m).cost.sum())(matrices)
    expected = np.zeros_like(matrices)
    expected[0, :, 0, 0] = 1
    np.testing.assert_array_equal(gradient, expected)


@pytest.mark.parametrize("stages", [[], np.zeros((0, 2, 2))])
def test_no_stages(stages):
    result = dp.layered_dp([3.0, 1.0], stages, terminal=[0.0, 1.0], return_path=True)
    assert (result.cost, result.path.tolist()) == (2, [1])


def test_a_function_without_scenarios():
    result = dp.layered_dp(np.eye(2), lambda t, _: t + jnp.eye(2), num_stages=3)
    assert result.cost.tolist() == [3, 3]
    stay = np.eye(2, dtype=bool)
    result = dp.layered_dp([0, 1], lambda t, _: t + jnp.eye(2), num_stages=3, mask=stay)
    assert result.cost == 6


@pytest.mark.parametrize("backend", ["native", "jax"])
def test_second_derivatives(backend):
    def value(w):
        matrices = w**3 * jnp.arange(1.0, 9).reshape(2, 2, 2)
        return dp.layered_dp(jnp.zeros(2), matrices, backend=backend).cost

    assert jax.hessian(value)(2.0) == jax.grad(jax.grad(value))(2.0) == 6 * 6 * 2


@pytest.mark.parametrize("bad", [np.nan, -np.inf])
def test_a_bad_cost_in_a_table_shows_also_where_no_path_leads(bad):
    cost = np.ones((64, 3, 40, 2), np.float32)
    cost[1, 1, 39, 0] = bad
    cost[2, 2] = np.inf
    table = dp.TransitionTable(np.zeros((40, 2), int), cost)
    found = dp.layered_dp(np.r_[0, np.full(39, np.inf)], table, return_path=True)
    np.testing.assert_array_equal(found.cost[:4], [3, np.nan, np.inf, 3])
    np.testing.assert_array_equal(found.actions[:4, 0], [0, -1, -1, 0])

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec

from jaxopt_suite import dp
from tests.dp.oracles import best_known, brute_force_split, routes_cost
from tests.support import assert_close, two_devices

both_backends = pytest.mark.parametrize("backend", ["native", "jax"])
INSTANCES = [
    "A-n32-k5",
    "CMT6",
    "E-n13-k4",
    "F-n72-k4",
    "ORTEC-n242-k12",
    "X-n1001-k43",
    "X-n101-k25",
    "X-n106-k14",
    "X-n143-k7",
    "X-n502-k39",
]


def problem(seed, n=7, scenarios=6):
    """Asymmetric distances that are not metric, and zero and oversize demands."""
    rng = np.random.default_rng(seed)
    demands = rng.choice(13, (scenarios, n + 1), p=[0.14] * 7 + [0] * 5 + [0.02])
    distances = rng.integers(0, 30, (n + 1, n + 1))
    return rng.permutation(n) + 1, demands.astype("f4"), distances.astype("f4")


@both_backends
@pytest.mark.parametrize("fleet", [None, 3])
@pytest.mark.parametrize("timed", [False, True, "windows"])
def test_equals_brute_force(backend, fleet, timed):
    finite = []
    for seed, penalty in itertools.product(range(8), (None, 0.0, 2.0, np.inf)):
        tour, demands, distances = problem(seed)
        if seed % 2:
            distances[np.random.default_rng(seed).random(distances.shape) < 0.1] = (
                np.inf
            )
        limits = {"penalty": penalty, "max_vehicles": fleet}
        if timed:
            limits |= {"max_duration": 75.0, "service_time": np.arange(8.0)}
        if timed == "windows":
            windows = np.random.default_rng(seed).integers([0, 25], [60, 70], (8, 2))
            windows[0] = 0, 125
            limits |= {"time_windows": windows.cumsum(1) + 1.7e9, "fixed_cost": 3.0}
            limits["max_duration"] = np.inf if seed < 4 else 75.0
            demands = demands[:2]
        result = dp.split(
            tour, demands, distances, 11, **limits, return_routes=True, backend=backend
        )
        for s, row in enumerate(demands):
            expected = brute_force_split(tour, row, distances, 11, **limits)
            assert result.cost[s] == expected
            routes = result.routes(scenario=s)
            finite.append(expected < np.inf)
            if finite[-1]:
                assert np.array_equal(np.concatenate(routes), tour)
                assert routes_cost(routes, row, distances, 11, **limits) == expected
            else:
                assert routes == []
    assert 0.2 < np.mean(finite) < 1


@both_backends
@pytest.mark.parametrize("name", INSTANCES)
def test_best_known_costs(name, backend):
    instance, tour, cost = best_known(name)
    result = dp.split(
        tour,
        instance.demands,
        instance.distances,
        instance.capacity,
        max_duration=instance.max_duration,
        service_time=instance.service_time,
        backend=backend,
    )
    assert float(result.cost) == pytest.approx(cost, abs=0.005)


def dense_split(tour, demands, distances, capacity, penalty):
    """The O(n^2) recursion, for autodiff."""
    values = [0.0]
    for i in range(1, len(tour) + 1):
        options = []
        for p in range(i):
            stops = np.array([0, *tour[p:i], 0])
            excess = jnp.maximum(demands[tour[p:i]].sum() - capacity, 0)
            options.append(
                values[p] + distances[stops[:-1], stops[1:]].sum() + penalty * excess
            )
        values.append(jnp.stack(options).min())
    return values[-1]


@both_backends
def test_gradients_equal_autodiff_of_the_recursion(backend):
    rng = np.random.default_rng(0)
    tour = rng.permutation(5) + 1
    data = rng.uniform(1, 6, (8, 6)), rng.uniform(1, 9, (6, 6)), 7.0, 1.5
    weights = rng.uniform(size=8)

    def ours(demands, distances, capacity, penalty):
        result = dp.split(
            tour, demands, distances, capacity, penalty=penalty, backend=backend
        )
        return weights @ result.cost

    def dense(demands, *rest):
        return weights @ jax.vmap(lambda row: dense_split(tour, row, *rest))(demands)

    expected = jax.jit(jax.grad(dense, range(4)))(*data)
    assert all(np.any(x) for x in expected)
    assert_close(jax.jit(jax.grad(ours, range(4)))(*data), expected)
    assert_close(jax.jit(jax.jacfwd(ours, range(4)))(*data), expected)


@both_backends
def test_a_hard_split_s_gradient_counts_the_arcs_of_feasible_scenarios(backend):
    tour, demands, distances = problem(0)
    demands[0, 3], demands[1, 2] = 12, np.nan
    result = dp.split(tour, demands, distances, 11, return_routes=True, backend=backend)
    expected = np.zeros_like(distances)
    for s in range(len(demands)):
        for route in result.routes(tour, scenario=s):
            np.add.at(expected, ([0, *route], [*route, 0]), 1)

    def total(*data):
        return dp.split(tour, *data, backend=backend).cost.sum()

    by_demands, by_distances, by_capacity = jax.grad(total, range(3))(
        demands, distances, 11.0
    )
    np.testing.assert_array_equal(by_distances, expected)
    assert not by_demands.any()
    assert by_capacity == 0


@both_backends
def test_bad_demands_spoil_their_scenario_alone(backend):
    tour, demands, distances = problem(1)
    demands = np.minimum(demands, 11)
    expected = np.array(dp.split(tour, demands, distances, 11, backend=backend).cost)
    demands[:4, 2] = -1, np.nan, 12, np.inf
    demands[4:, 0] = np.nan, -5  # the depot's column is ignored
    expected[:4] = np.nan, np.nan, np.inf, np.inf
    found = dp.split(tour, demands, distances, 11, backend=backend).cost
    np.testing.assert_array_equal(found, expected)


@both_backends
@pytest.mark.parametrize("entry", [0, 8, -1, 2**31 - 1, -(2**31), 2])
def test_a_tour_that_is_no_permutation(backend, entry):
    _, demands, distances = problem(0)
    tour = np.array([entry, 2, 3, 4, 5, 6, 7], np.int32)
    with pytest.raises(ValueError, match=rf"permutation of 1\.\.7.*holds {entry}"):
        dp.split(tour, demands, distances, 11, backend=backend)
    split = jax.jit(dp.split, static_argnames=("backend", "return_routes"))
    result = split(tour, demands, distances, 11, return_routes=True, backend=backend)
    assert np.isnan(result.cost).all()
    assert not result.starts.any()


@both_backends
def test_rounding_never_refuses_a_demand_clipped_to_the_capacity(backend):
    rng = np.random.default_rng(0)
    capacity = np.float32(0.7)
    demands = np.minimum(rng.uniform(0, 1, (500, 201)).astype("f4"), capacity)
    distances = rng.uniform(size=(201, 201))
    cost = dp.split(
        np.arange(1, 201), demands, distances, capacity, backend=backend
    ).cost
    assert np.isfinite(cost).all()


@both_backends
def test_sizes_at_the_edge(backend):
    distances = np.array([[0.0, 2.0], [3.0, 0.0]])
    assert dp.split([1], [0, 1], distances, 1, backend=backend).cost == 5
    assert dp.split([1], np.ones((0, 2)), distances, 1, backend=backend).cost.shape == (
        0,
    )
    empty = dp.split(np.zeros(0, int), np.ones((3, 1)), [[0.0]], 1, backend=backend)
    assert empty.cost.tolist() == [0, 0, 0]


@both_backends
def test_nested_vmap_over_tours_capacities_and_scenarios(backend):
    _, demands, distances = problem(0)
    tours = np.stack([problem(seed)[0] for seed in range(3)])
    capacities = np.array([9.0, 14.0])

    def cost(tour, capacity, demands):
        return dp.split(tour, demands, distances, capacity, backend=backend).cost

    nested = cost
    for axes in ((None, None, 0), (None, 0, None), (0, None, None)):
        nested = jax.vmap(nested, axes)
    expected = [[cost(tour, q, demands) for q in capacities] for tour in tours]
    np.testing.assert_array_equal(nested(tours, capacities, demands), expected)
    if backend == "native":
        text = jax.jit(nested).lower(tours, capacities, demands).as_text()
        assert text.count("custom_call @jaxopt_suite_split") == 1


@both_backends
def test_gradients_across_devices(backend):
    tour, demands, distances = problem(0)

    def total(distances, demands):
        return dp.split(
            tour, demands, distances, 11, penalty=2, backend=backend
        ).cost.sum()

    expected = jax.value_and_grad(total)(distances, demands)
    sharded = jax.shard_map(
        lambda *data: jax.lax.psum(total(*data), "devices"),
        mesh=two_devices(),
        in_specs=(PartitionSpec(), PartitionSpec("devices")),
        out_specs=PartitionSpec(),
    )
    assert_close(jax.jit(jax.value_and_grad(sharded))(distances, demands), expected)
    mapped = jax.pmap(jax.value_and_grad(total), in_axes=(None, 0))
    parts = mapped(distances, demands.reshape(2, 3, -1))
    assert_close(jax.tree.map(lambda x: np.sum(x, 0), parts), expected)


def test_a_service_time_without_a_limit_warns():
    with pytest.warns(UserWarning, match="no effect without max_duration"):
        dp.split(*problem(0), 11, service_time=1.0)


def test_routes_need_the_cuts_and_one_scenario():
    tour, *data = problem(0)
    with pytest.raises(ValueError, match="return_routes=True"):
        dp.split(tour, *data, 11).routes(tour, scenario=0)
    with pytest.raises(ValueError, match="pick one of"):
        dp.split(tour, *data, 11, return_routes=True).routes(tour)


def test_routes_come_from_the_tour_that_was_split():
    tour, *data = problem(0)
    tours = np.stack([tour, tour[::-1]])
    found = jax.vmap(lambda x: dp.split(x, *data, 99, return_routes=True))(tours)
    for which in 0, 1:
        routes = found.routes(tours[which], scenario=(which, -1))
        assert np.array_equal(np.concatenate(routes), tours[which])
        assert jax.tree.map(lambda x: x[which][5], found).routes() == routes  # noqa: B023
        with pytest.raises(ValueError, match="the one that was split"):
            found.routes(tours[1 - which], scenario=(which, 0))


LINE = abs(np.arange(3.0)[:, None] - np.arange(3.0))


@pytest.mark.parametrize(
    ("unit", "windows", "expected"),
    [
        (1, [[0, 9], [0, 1], [0, 3]], 4),  # in time on the dot
        (1, [[0, 9], [0, 1], [0, 2]], 6),
        (1, [[0, 4], [0, 1], [0, 3]], np.inf),  # home too late
        (1, [[0, 2**62], [-9, 2**62], [0, 2]], 6),  # a huge number for no limit
        (1, [[0, np.inf], [-np.inf, np.inf], [0, np.inf]], 4),
        (1, [[0, 9], [2, 1], [0, 9]], np.nan),
        (0.1, [[0, 0.6], [0, 0.1], [0, 0.3]], 0.4),
    ],
)
def test_time_windows_at_their_edges(unit, windows, expected):
    limits = {"service_time": 1.0 * unit, "time_windows": np.array(windows)}
    assert_close(dp.split([1, 2], [0, 1, 1], unit * LINE, 2, **limits).cost, expected)


def test_whole_times_that_floats_would_round_are_refused():
    def cost(windows):
        return dp.split([1, 2], [0, 1, 1], LINE, 2, time_windows=windows).cost

    windows = np.array([[0, 9], [0, 1], [0, 2]]) + 1_700_000_000
    assert jax.jit(cost)(windows) == 4
    windows[0, 0] = 0
    assert np.isnan(jax.jit(cost)(windows))
    with pytest.raises(ValueError, match="Whole time_windows must lie within"):
        cost(windows)


def test_the_derivative_in_the_fixed_cost_counts_the_vehicles():
    def cost(price):
        return dp.split([1, 2], [[0, 1, 1], [0, 2, 2]], LINE, 2, fixed_cost=price).cost

    assert_close(jax.jvp(cost, (10.0,), (1.0,)), (np.r_[14, 26], np.r_[1, 2]))

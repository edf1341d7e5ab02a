import itertools

import jax
import numpy as np
import pytest
import pyvrp
import vrplib
from scipy.optimize import linear_sum_assignment

from jaxopt_suite import Status, dp, io
from jaxopt_suite.dp._tour_moves import (
    DRAWS_FOR_A_MOVE,
    first_tours,
    nearest_customers,
    neighbors,
)

KEY = jax.random.key(0)
TOURS = np.array(list(itertools.permutations(range(1, 7))))


def problem(seed, scenarios=8):
    rng = np.random.default_rng(seed)
    demands = rng.integers(1, 5, 7) + rng.integers(0, 2, (scenarios, 7))
    return demands.astype("f4"), rng.integers(1, 50, (7, 7)).astype("f4")


def mean_costs(tours, *data, **limits):
    return jax.vmap(lambda tour: dp.split(tour, *data, **limits).cost.mean())(tours)


@pytest.mark.parametrize(
    ("scenarios", "limits"),
    [
        (8, {}),
        (8, {"max_vehicles": 3, "max_duration": 150.0, "service_time": 5.0}),
        (300, {"penalty": 4.0}),
        (5000, {}),
    ],
)
def test_finds_the_best_of_all_tours(scenarios, limits):
    for seed in range(4):
        data = *problem(seed, scenarios), 10
        solution = dp.optimize_tour(*data, key=KEY, max_steps=300, **limits).check()
        costs = mean_costs(np.vstack([solution.x, TOURS]), *data, **limits)
        np.testing.assert_allclose([costs[0], costs.min()], solution.value, 1e-6)


def test_packs_a_tight_fleet_from_an_infeasible_start():
    rng = np.random.default_rng(0)
    demands = np.append(0, np.sort(np.tile([5, 3, 2], 5)))[None]  # five full vehicles
    data = demands, rng.uniform(1, 9, (16, 16)), 10
    start = np.arange(1, 16)
    assert dp.split(start, *data, max_vehicles=5).cost == np.inf
    solution = dp.optimize_tour(
        *data, key=KEY, tour=start, max_vehicles=5, max_steps=300
    )
    assert solution.status == Status.FINISHED
    assert solution.value == dp.split(solution.x, *data, max_vehicles=5).cost


def test_an_unservable_scenario_is_reported_and_the_rest_optimised():
    demands, distances = problem(0)
    demands[0, 1] = 11
    solution = dp.optimize_tour(demands, distances, 10, key=KEY, max_steps=300)
    assert (solution.status, solution.value, solution.residual) == (
        Status.INFEASIBLE,
        np.inf,
        1 / 8,
    )
    costs = mean_costs(np.vstack([solution.x, TOURS]), demands[1:], distances, 10)
    assert costs[0] == costs.min()


def test_starts_and_invalid_input():
    demands, distances = problem(0)

    @jax.jit
    def solve(tour, demands, temperature):
        return dp.optimize_tour(
            demands,
            distances,
            10,
            key=KEY,
            tour=tour,
            temperature=temperature,
            max_steps=20,
        )

    costs = mean_costs(TOURS, demands, distances, 10)
    assert solve(TOURS[costs.argmin()], demands, 100.0).value == costs.min()
    for found in (solve(TOURS[0] % 3, demands, 0.1), solve(TOURS[0], -demands, 0.1)):
        assert (found.status, found.steps) == (Status.INVALID_INPUT, 0)
        assert np.isnan(found.value)


def test_a_warm_start_on_new_scenarios_searches_again():
    options = {"key": KEY, "max_steps": 300, "patience": 20}
    first = dp.optimize_tour(*problem(0), 10, **options)
    second = dp.optimize_tour(*problem(1), 10, init=first, **options)
    assert second.value < mean_costs(first.x[None], *problem(1), 10)[0]
    with pytest.raises(ValueError, match="not both"):
        dp.optimize_tour(*problem(0), 10, init=first, tour=first.x, **options)


@pytest.mark.parametrize("n", [1, 2])
def test_one_or_two_customers(n):
    distances = np.array([[0, 5, 1], [1, 0, 5], [5, 1, 0]])[: n + 1, : n + 1]
    solution = dp.optimize_tour(np.ones((1, n + 1)), distances, 9, key=KEY, max_steps=9)
    assert solution.check().value == (6 if n == 1 else 3)


@pytest.mark.parametrize("n", [3, 40])
def test_moves_and_starts_are_permutations_whatever_the_numbers(n):
    rng = np.random.default_rng(0)
    draws = rng.random((5000, DRAWS_FOR_A_MOVE), "f4")
    draws[:2] = [[0], [1 - 2**-24]]

    @jax.jit
    def tours(distances, demands):
        nearest = nearest_customers(distances)
        starts = first_tours(distances, demands, 3.0, nearest)
        return starts, neighbors(draws, starts[0], nearest)

    for odd in (1.0, np.nan, np.inf, -np.inf):
        distances = np.where(
            rng.random((n + 1, n + 1)) < 0.5, odd, rng.random((n + 1, n + 1))
        )
        found = np.vstack(tours(distances, distances[0]))
        assert (np.sort(found) == np.arange(1, n + 1)).all()


def test_a_start_that_needs_too_many_vehicles_is_annealed():
    # Each vehicle must take a 7 and a 3, and the start has all the 7s first.
    points = np.random.default_rng(0).uniform(size=(9, 2))
    distances = np.linalg.norm(points[:, None] - points, axis=2)
    problem = np.array([[0, 7, 7, 7, 7, 3, 3, 3, 3]]), distances, 10
    found = dp.optimize_tour(
        *problem,
        key=jax.random.key(0),
        tour=np.arange(1, 9),
        max_vehicles=4,
        max_steps=200,
        patience=5,
    ).check()
    assert found.steps >= 170
    pairs = distances[0, 1:5, None] + distances[1:5, 5:] + distances[5:, 0]
    np.testing.assert_allclose(
        found.value, pairs[linear_sum_assignment(pairs)].sum(), 1e-5
    )


def test_pyvrp_finds_a_plan_with_time_windows_feasible_at_our_cost(tmp_path):
    rng, instance, plan = (
        np.random.default_rng(0),
        tmp_path / "a.vrp",
        tmp_path / "a.sol",
    )
    windows = np.r_[[[0, 600]], rng.integers([60, 20], [350, 90], (20, 2)).cumsum(1)]
    entries = {
        "DIMENSION": 21,
        "CAPACITY": 60,
        "VEHICLES": 6,
        "VEHICLES_FIXED_COST": 50,
        "VEHICLES_MAX_DURATION": 300,
        "SERVICE_TIME": 10,
        "EDGE_WEIGHT_TYPE": "EUC_2D",
        "NODE_COORD_SECTION": np.r_[[[40, 40]], rng.integers(80, size=(20, 2))],
        "DEMAND_SECTION": np.r_[0, rng.integers(20, size=20)],
        "TIME_WINDOW_SECTION": windows,
    }
    vrplib.write_instance(instance, entries)
    read = io.read_vrplib(instance)
    found = dp.optimize_tour(read.demands[None], **read.problem, key=KEY, max_steps=500)
    result = dp.split(found.check().x, read.demands, **read.problem, return_routes=True)
    io.write_solution(plan, result.routes(), cost=result.cost)
    data = pyvrp.read(instance, "round")
    ours = pyvrp.read_solution(plan, data)
    assert ours.is_feasible()
    assert ours.distance() + ours.fixed_vehicle_cost() == result.cost == found.value
    best = pyvrp.solve(data, pyvrp.stop.MaxIterations(300), display=False).cost()
    assert found.value <= 1.03 * best

import itertools

import jax
import numpy as np
import pytest

from jaxopt_suite import Status, _kernels, dp
from jaxopt_suite.dp import _delivery_plan as plans
from jaxopt_suite.dp._inventory import Reinserter
from jaxopt_suite.dp._inventory_routing import reinsert
from tests.dp.oracles import delivery_total

SCENARIOS, DAYS, CUSTOMERS, FLEET = 5, 3, 6, 2
SETTINGS = {"max_vehicles": FLEET, "max_steps": 30, "history": True}


def random_problem(seed):
    """Has distances that are neither symmetric nor metric."""
    rng = np.random.default_rng(seed)
    nodes = CUSTOMERS + 1
    arrays = {
        "demands": rng.uniform(0, 8, (SCENARIOS, DAYS, nodes)),
        "distances": rng.uniform(1, 20, (nodes, nodes)) * (1 - np.eye(nodes)),
        "capacity": 17,
        "penalty": np.inf if seed % 2 else 0.7,
        "max_level": rng.uniform(8, 12, nodes),
        "initial_level": rng.uniform(0, 8, nodes),
        "holding_cost": rng.uniform(0, 0.5, nodes),
        "stockout_cost": rng.uniform(3, 9, nodes),
        "supplier_holding_cost": 0.1,
        "supplier_level": 50,
        "production": 20,
    }
    return {name: np.float32(x) for name, x in arrays.items()}


def totals(routes, problem):
    pairs = zip(np.asarray(routes), problem["demands"], strict=True)
    return np.array([delivery_total(x, **problem | {"demands": d}) for x, d in pairs])


def search(problem, **more):
    return dp.optimize_inventory_routing(
        **problem, key=jax.random.key(0), **SETTINGS, **more
    )


@pytest.mark.parametrize("seed", range(6))
def test_the_total_never_rises_and_is_that_of_the_routes(seed):
    problem = random_problem(seed)
    solution = jax.device_get(search(problem).check())
    np.testing.assert_allclose(solution.costs, totals(solution.routes, problem), 1e-5)
    assert solution.value == pytest.approx(solution.costs.mean())
    trace = solution.history.value[: solution.steps]
    assert (np.diff(trace) <= 0).all()
    assert trace[0] > trace[-1] == pytest.approx(solution.value)
    assert (solution.routes[:, 0] == solution.x).all()
    assert solution.day_routes() == [[x for x in r if x] for r in solution.x if r[0]]
    before = np.insert(solution.stock[:, :-1], 0, problem["initial_level"], 1)
    after = np.maximum(before + solution.quantity - problem["demands"], 0)
    np.testing.assert_allclose(solution.stock[..., 1:], after[..., 1:], atol=1e-5)
    supplied = 50 + DAYS * 20 - solution.quantity.sum((1, 2))
    np.testing.assert_allclose(solution.stock[:, -1, 0], supplied, atol=1e-4)


@jax.jit
def unguarded_move(problem, node, customer):
    """Returns the routes after a reinsertion and after 2-opt, whatever they cost."""
    solver = Reinserter(_kernels.choose_implementation("native"))
    plan = plans.follow(problem, node).plan
    plan = reinsert(problem, solver, plan, customer, 1.0, False)
    shorter = jax.vmap(jax.vmap(lambda x: plans.reversed_best(x, problem.distances)))(
        plan
    )
    return shorter.node, [plans.routes_of(x.node, FLEET) for x in (plan, shorter)]


@pytest.mark.parametrize("seed", range(4))
def test_no_reinsertion_or_reversal_raises_the_total(seed):
    problem = random_problem(seed)
    data = plans.InventoryProblem(**problem, max_vehicles=FLEET)
    node = np.zeros((SCENARIOS, DAYS, CUSTOMERS + FLEET + 1), np.int32)
    means = [totals(np.zeros((SCENARIOS, DAYS, FLEET, CUSTOMERS), int), problem).mean()]
    for customer in 3 * list(range(1, CUSTOMERS + 1)):
        node, routes = unguarded_move(data, node, customer)
        means += [totals(x, problem).mean() for x in routes]
    assert np.diff(means).max() <= 1e-4
    assert means[-1] < 0.9 * means[0]


def test_it_finds_the_optimum_where_two_customers_count():
    problem = random_problem(1)
    problem["stockout_cost"][3:] = problem["supplier_holding_cost"] = np.float32(0)
    place = np.float32([0, 9, 10, -50, -51, -52, -53])
    problem["distances"] = abs(place[:, None] - place)
    days = [[[]], [[1]], [[2]], [[1, 2]], [[1], [2]]]
    costs = [
        [delivery_total(plan, **problem | {"demands": d}) for d in problem["demands"]]
        for plan in itertools.product(days, repeat=DAYS)
    ]
    best = np.reshape(costs, (len(days), -1, SCENARIOS)).min(1).mean(1).min()
    assert search(problem).value == pytest.approx(best, 1e-5)


def test_a_given_first_day_is_kept_and_an_unfit_warm_start_is_mended():
    earlier, problem = search(random_problem(0)), random_problem(1)
    problem["initial_level"][1:4] = problem["max_level"][1:4] - 7

    def fixed(*routes):
        first_day = np.array([np.pad(x, (0, CUSTOMERS - len(x))) for x in routes])
        return search(problem, first_day=first_day, init=earlier), first_day

    solution, first_day = fixed([2, 1], [3])
    assert (solution.check().routes[:, 0] == first_day).all()
    np.testing.assert_allclose(solution.costs, totals(solution.routes, problem), 1e-5)
    overloaded = fixed([1, 2, 3], [0])[0]
    assert (overloaded.status, overloaded.value) == (Status.INFEASIBLE, np.inf)
    assert overloaded.residual >= 4 - 1e-5
    for wrong in ([1], [7], [-1]):
        assert fixed([1], wrong)[0].status == Status.INVALID_INPUT
    with pytest.raises(RuntimeError, match="Here first_day must"):
        fixed([1], [1])[0].check()


@pytest.mark.parametrize(
    ("name", "value"), [("demands", -1), ("initial_level", 13), ("holding_cost", -1)]
)
def test_a_value_out_of_range_is_invalid_unless_it_is_the_suppliers(name, value):
    problem = random_problem(0)
    expected = search(problem).value
    problem[name][..., 0] = value
    assert search(problem).value == expected
    problem[name][..., 1] = value
    solution = search(problem)
    assert (solution.status, solution.steps) == (Status.INVALID_INPUT, 0)
    assert np.isnan(solution.value)
    with pytest.raises(RuntimeError, match=f"Here {name} must [^;]*$"):
        solution.check()


@pytest.mark.parametrize("routes", [[[1, 2], [3]], [[1, 2]], []])
def test_lists_of_routes_as_the_first_day_point_to_x(routes):
    with pytest.raises((TypeError, ValueError), match=r"first_day=sol\.x"):
        search(random_problem(0), first_day=routes)

import functools

import jax
import numpy as np
import pytest

from jaxopt_suite import dp
from jaxopt_suite._kernels import _inventory
from tests.dp import oracles
from tests.support import assert_close, take

FORMS = {
    "native": {"backend": "native"},
    "jax": {"backend": "jax"},
    "grid": {"method": "grid"},
}
SCENARIOS, DAYS, OPTIONS = 12, 4, 2
forms = pytest.mark.parametrize("form", FORMS)


def random_case(seed):
    """Has ties, missing options, days without any, and demands above the maximum."""
    rng = np.random.default_rng(seed)
    shape = SCENARIOS, DAYS, OPTIONS
    detours = np.where(rng.random(shape) < 0.3, np.inf, rng.integers(-1, 12, shape))
    arrays = rng.integers(0, 13, shape[:2]), detours, rng.integers(0, 12, shape)
    return [x.astype(np.float32) for x in arrays], {
        "max_level": 10.0,
        "initial_level": float(rng.integers(11)),
        "holding_cost": float(rng.integers(3)),
        "stockout_cost": float(rng.integers(8)),
        "supplier_holding_cost": rng.integers(3) / 2,
        "penalty": [np.inf, 0.0, 2.0][seed % 3],
    }


def solve(form, arrays, customer, **more):
    return take(
        dp.inventory_reinsertion(*arrays, **customer, **FORMS[form], **more), ...
    )


@pytest.mark.parametrize("seed", range(12))
def test_all_forms_give_one_plan_at_the_cost_of_brute_force(seed):
    arrays, customer = random_case(seed)
    found, *others = (solve(form, arrays, customer) for form in FORMS)
    for other in others:
        assert_close(other, found, 0)
    for form in ("native", "jax"):
        alone = solve(form, arrays, customer, return_plan=False)
        assert_close(jax.tree.leaves(alone), [found.cost], 0)
    np.testing.assert_array_equal(found.visit, found.option >= 0)
    for s, scenario in enumerate(zip(*arrays, strict=True)):
        assert found.cost[s] == oracles.best_inventory_cost(*scenario, **customer)
        played = oracles.inventory_plan_cost(found.option[s], *scenario, **customer)
        assert played == (found.cost[s], list(found.quantity[s]), list(found.stock[s]))


@forms
def test_a_tie_or_a_day_without_an_option_means_no_visit(form):
    (demands, detours, slacks), customer = random_case(1)
    free = dict.fromkeys(customer, 0.0) | {"max_level": 10.0}
    assert not solve(form, (demands, 0 * slacks, slacks), free).visit.any()
    detours[:], detours[:, 2], slacks[:, 2] = 0, np.inf, np.nan
    found = solve(
        form, (0 * demands + 10, detours, slacks), free | {"stockout_cost": 1.0}
    )
    assert (found.option == [0, 0, -1, 0]).all()


@forms
def test_bad_values_spoil_their_scenario_alone(form):
    (demands, detours, slacks), customer = arrays, _ = random_case(2)
    expected = solve(form, arrays, customer)
    demands[:3, 1] = -1, np.nan, np.inf
    detours[3:7, 0, 1] = np.nan, -np.inf, 1, 1
    slacks[5:7, 0, 1] = -1, np.nan
    found = solve(form, arrays, customer)
    assert np.isnan(found.cost[:7]).all()
    assert np.isnan(found.stock[:7]).all()
    assert not found.visit[:7].any()
    assert_close(take(found, slice(7, None)), take(expected, slice(7, None)), 0)


def test_a_start_above_the_maximum_raises_or_gives_nan():
    arrays, customer = random_case(0)
    with pytest.raises(ValueError, match=r"initial_level.*max_level.*got 11"):
        solve("native", arrays, customer | {"initial_level": 11.0})
    traced = jax.jit(functools.partial(dp.inventory_reinsertion, return_plan=False))
    assert np.isnan(traced(*arrays, **customer | {"initial_level": 11.0}).cost).all()


def test_the_grid_refuses_what_is_not_whole():
    arrays, customer = random_case(0)
    with pytest.raises(ValueError, match="max_level must be a static whole number"):
        solve("grid", arrays, customer | {"max_level": 10.5})
    with pytest.raises(ValueError, match="backend must be 'auto' or 'jax'"):
        solve("grid", arrays, customer, backend="native")
    arrays[0][3, 1] = 0.5
    assert np.flatnonzero(np.isnan(solve("grid", arrays, customer).cost)).tolist() == [
        3
    ]


@pytest.mark.parametrize("form", ["native", "jax"])
def test_a_shared_first_day_has_the_least_mean_cost(form):
    chosen = set()
    for seed in range(10):
        arrays, customer = random_case(seed)
        arrays[1][:, 0] = np.minimum(arrays[1][:, 0], 8)
        arrays[0][0, 0] = -1  # an invalid scenario has no say
        found = solve(form, arrays, customer, shared_first_day=True)
        valid = list(zip(*arrays, strict=True))[1:]
        costs = {
            first: [oracles.best_inventory_cost(*x, first, **customer) for x in valid]
            for first in range(-1, OPTIONS)
        }
        best = min(costs, key=lambda first: sum(costs[first]))
        assert (found.option[1:, 0] == best).all()
        np.testing.assert_array_equal(found.cost, [np.nan, *costs[best]])
        chosen.add(best)
    assert chosen == {-1, 0, 1}


def test_batch_axes_broadcast_and_customers_map():
    (demands, detours, slacks), customer = random_case(5)
    arrays = demands[:6].reshape(2, 3, DAYS), detours[:2, None], slacks[0]
    starts = np.float32([0, 7])

    def costs(start):
        settings = customer | {"initial_level": start}
        return dp.inventory_reinsertion(*arrays, **settings, return_plan=False).cost

    for (c, i, j), cost in np.ndenumerate(jax.jit(jax.vmap(costs))(starts)):
        scenario = arrays[0][i, j], detours[i], slacks[0]
        settings = customer | {"initial_level": starts[c]}
        assert cost == oracles.best_inventory_cost(*scenario, **settings)


@pytest.mark.parametrize("form", ["native", "jax"])
@pytest.mark.parametrize("shape", [(0, 2, 1), (3, 0, 1), (3, 2, 0)])
def test_there_may_be_no_scenario_day_or_option(form, shape):
    customer = random_case(0)[1] | {"initial_level": 0.0, "stockout_cost": 3.0}
    found = solve(form, (np.ones(shape[:2]), np.ones(shape), np.ones(shape)), customer)
    assert found.cost.tolist() == [3 * shape[1]] * shape[0]
    assert found.stock.shape == shape[:2]


def test_the_fallback_joins_its_chunks(monkeypatch):
    monkeypatch.setattr(_inventory, "_CPU_CHUNK", 1)
    arrays, customer = random_case(3)
    arrays = arrays[0][:11], arrays[1][:11], arrays[2][0]
    assert_close(solve("jax", arrays, customer), solve("native", arrays, customer), 0)


@pytest.mark.usefixtures("x64")
def test_the_gradient_matches_differences_of_brute_force():
    rng = np.random.default_rng(0)
    arrays, customer = random_case(2)
    customer |= {"initial_level": 3.0, "stockout_cost": 4.0, "holding_cost": 0.5}
    data = [x[0].astype(float) for x in arrays], customer
    data = jax.tree.map(lambda x: x + rng.uniform(0.1, 0.4, np.shape(x)), data)
    direction = jax.tree.map(lambda x: rng.normal(size=np.shape(x)), data)
    gradient = jax.jit(jax.grad(lambda x: dp.inventory_reinsertion(*x[0], **x[1]).cost))
    slope = sum(jax.tree.leaves(jax.tree.map(np.vdot, gradient(data), direction)))

    def moved(step):
        arrays, customer = jax.tree.map(lambda x, d: x + step * d, data, direction)
        return oracles.best_inventory_cost(*arrays, **customer)

    assert slope == pytest.approx((moved(1e-6) - moved(-1e-6)) / 2e-6, 1e-6)

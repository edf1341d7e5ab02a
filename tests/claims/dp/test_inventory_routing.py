import numpy as np
import pytest

from jaxopt_suite import dp, io
from tests.dp.oracles import best_inventory_cost
from tests.support import data_path, load_example

pytestmark = pytest.mark.claims


@pytest.mark.parametrize("penalty", [np.inf, 2.0])
def test_both_forms_equal_brute_force_at_full_size(penalty):
    rng = np.random.default_rng(0)
    demands = rng.integers(0, 220, (20, 6))
    detours, slacks = rng.integers(0, 250, (2, 20, 6, 3))
    detours = np.where(rng.random(detours.shape) < 0.2, np.inf, detours)
    customer = {"max_level": 195, "initial_level": 58, "penalty": penalty}
    customer |= {
        "holding_cost": 0.25,
        "stockout_cost": 4,
        "supplier_holding_cost": 0.125,
    }
    expected = [
        best_inventory_cost(*scenario, **customer)
        for scenario in zip(demands, detours, slacks, strict=True)
    ]
    for form in ({"backend": "native"}, {"backend": "jax"}, {"method": "grid"}):
        found = dp.inventory_reinsertion(demands, detours, slacks, **customer, **form)
        assert found.cost.tolist() == expected


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("source", ["file", "generated"])
def test_the_plan_for_many_scenarios_beats_the_plan_for_the_mean(source, seed):
    inventories = load_example("dp/_inventories")
    instance = inventories.generate(30, 6)
    if source == "file":
        instance = io.read_irp(data_path("irp/low_h6_abs2n30_2.dat"))
    ours, theirs = (
        load_example("dp/inventory_routing")
        .experiment(
            instance,
            inventories.problem(instance, 500),
            scenarios=64,
            steps=100,
            seed=seed,
        )
        .values()
    )
    gap = dp.saa_estimate(ours.costs, baseline=theirs.costs)
    print(f"{source}, seed {seed}: {ours.value:.0f} against {theirs.value:.0f}, {gap}")
    assert gap.interval(0.99)[1] < 0

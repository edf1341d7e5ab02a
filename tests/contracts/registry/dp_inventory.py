import numpy as np

from jaxopt_suite import dp
from tests.contracts.cases import Function, Solver
from tests.contracts.registry.dp import pad, raw_key

EXEMPT = {
    "dp.InventoryResult": "a result type",
    "dp.InventoryRoutingSolution": "a result type",
}
PRICES = "distances", "penalty", "holding_cost", "stockout_cost"


def deliveries(rng):
    return {
        "demands": rng.uniform(1, 6, (2, 2, 4)),
        "distances": rng.uniform(1, 9, (4, 4)),
        "capacity": 8.0,
        "penalty": 0.5,
        "max_level": rng.uniform(7, 9, 4),
        "initial_level": rng.uniform(0, 4, 4),
        "holding_cost": rng.uniform(0.1, 0.3, 4),
        "stockout_cost": 5.0,
        "key": raw_key(rng),
    }


def shortfall(demand, order):
    return abs(demand - order).sum()


CASES = [
    Function(
        name="dp.inventory_reinsertion",
        fn=dp.inventory_reinsertion,
        data=lambda rng: {
            "demands": rng.uniform(1, 6, (5, 3)),
            "detours": rng.uniform(1, 9, (5, 3, 2)),
            "slacks": rng.uniform(1, 9, (3, 2)),
            "max_level": 9.0,
            "initial_level": 2.0,
            "holding_cost": 0.3,
            "stockout_cost": 4.0,
            "supplier_holding_cost": 0.1,
            "penalty": 0.5,
        },
        static={"shared_first_day": True},
        integers=("demands", "detours", "slacks", "max_level"),
        wrong={
            "demands": 1.0,
            "detours": np.ones((4, 2)),
            "slacks": np.ones((3, 3)),
            "holding_cost": -1.0,
            "max_level": np.ones(2),
            "method": "dense",
            "axis_name": "absent",
        },
        loss=lambda result: result.cost.sum() + result.stock.sum(),
        wrt=("demands", "detours", "slacks", "max_level", "penalty"),
        padded=lambda data: (
            data
            | {
                "detours": pad(data["detours"], 0, 0, 1),
                "slacks": pad(data["slacks"], 0, 1, value=np.nan),
            }
        ),
    ),
    Function(
        name="dp.saa_evaluate",
        fn=dp.saa_evaluate,
        data=lambda rng: {"scenarios": rng.uniform(0, 9, (7, 2)), "args": (2.5,)},
        static={"cost_fn": shortfall},
        integers=("scenarios",),
        wrong={"cost_fn": 1.0, "scenarios": (np.ones(2), np.ones(3)), "devices": 2},
        loss=lambda estimate: estimate.mean + estimate.standard_error,
        wrt=("scenarios", "args"),
        padded=lambda data: (
            data | {"scenarios": pad(data["scenarios"], 0, 1, value=2.5)}
        ),
    ),
    Solver(
        name="dp.optimize_inventory_routing",
        fn=dp.optimize_inventory_routing,
        data=deliveries,
        static={"max_vehicles": 1, "max_steps": 40, "patience": 4},
        wrong={
            "demands": np.ones((2, 4)),
            "max_vehicles": 0,
            "max_level": np.ones(3),
            "first_day": np.ones((1, 2), int),
            "init": 1,
        },
        sensitive=("demands", "capacity", "penalty", "max_level", "stockout_cost"),
        bounds=("capacity", "penalty"),
        loss=lambda solution: solution.value,
        wrt=("demands", "capacity", "max_level", *PRICES),
        rescaled=lambda data, factor: data | {x: factor * data[x] for x in PRICES},
        exempt={
            "E6": "another customer changes the random path of a heuristic",
            "S1": "a heuristic has no optimality test",
            "S8": "it says FINISHED: the problem is NP-hard, and no plan is certified",
            "S9": "its settings are static, and its prices and limits are data",
        },
    ),
]

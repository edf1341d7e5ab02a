import jax
import jax.numpy as jnp
import numpy as np

from jaxopt_suite import dp
from tests.contracts.cases import Function, Solver

EXEMPT = {
    "dp.LayeredResult": "a result type",
    "dp.SAAEstimate": "a result type",
    "dp.SplitResult": "a result type",
    "dp.TourSolution": "a result type",
    "dp.TransitionTable": "an argument of layered_dp",
}


def pad(array, *widths, value=np.inf):
    return np.pad(array, [(0, width) for width in widths], constant_values=value)


def raw_key(rng):
    return rng.integers(2**32, size=2, dtype=np.uint32)


def routing(rng):
    return {
        "demands": rng.uniform(1, 5, (9, 7)),
        "distances": rng.uniform(1, 9, (7, 7)),
        "capacity": 8.0,
        "penalty": 2.0,
    }


def with_idle_customer(data):
    """Adds a last customer who wants nothing, at the depot."""
    nodes = [*range(7), 0]
    distances = data["distances"][np.ix_(nodes, nodes)]
    distances[0, 7] = distances[7, 0] = 0
    demands = pad(data["demands"], 0, 1, value=0)
    return data | {
        "tour": np.append(data["tour"], 7),
        "demands": demands,
        "distances": distances,
    }


def on_backend(backend):
    yield Function(
        name=f"dp.minplus_matmul:{backend}",
        fn=dp.minplus_matmul,
        data=lambda rng: {"x": rng.normal(size=(5, 4)), "A": rng.normal(size=(4, 3))},
        static={"return_argmin": True, "backend": backend},
        integers=("x", "A"),
        wrong={"A": np.ones((3, 3)), "x": "text", "backend": "gpu", "return_argmin": 1},
        loss=lambda result: result[0].sum(),
        wrt=("x", "A"),
        padded=lambda data: {"x": pad(data["x"], 0, 2), "A": pad(data["A"], 2, 0)},
    )
    yield Function(
        name=f"dp.split:{backend}",
        fn=dp.split,
        data=lambda rng: routing(rng) | {"tour": rng.permutation(6) + 1},
        static={"return_routes": True, "backend": backend},
        integers=("demands", "distances", "capacity"),
        wrong={
            "tour": np.array([1, 1, 2, 3, 4, 5]),
            "demands": np.ones((9, 6)),
            "distances": np.ones((7, 6)),
            "capacity": -1.0,
            "penalty": np.ones(2),
            "max_vehicles": 0,
            "service_time": np.ones(3),
            "time_windows": np.ones((2, 7)),
            "fixed_cost": -1.0,
        },
        sensitive=("demands", "capacity", "penalty"),  # no route drives the diagonal
        loss=lambda result: result.cost.sum(),
        wrt=("demands", "distances", "capacity", "penalty"),
        padded=with_idle_customer,
    )


def layered(label, data, **more):
    return Function(
        name=f"dp.layered_dp:{label}",
        fn=dp.layered_dp,
        data=lambda rng: {
            "initial": rng.normal(size=3),
            "terminal": rng.normal(size=3),
            **data(rng),
        },
        integers=("initial", "terminal"),
        loss=lambda result: result.cost.sum(),
        **{"static": {"return_path": True}, "wrt": ("initial", "transitions")} | more,
    )


def masked_state(data):
    return {
        "initial": pad(data["initial"], 1),
        "terminal": pad(data["terminal"], 1),
        "transitions": pad(data["transitions"], 0, 0, 1, 1, value=np.nan),
        "mask": pad(np.ones((3, 3), bool), 1, 1, value=False),
    }


def barred_action(data):
    next_state, cost = data["transitions"]
    table = dp.TransitionTable(pad(next_state, 0, 1, value=-1), pad(cost, 0, 0, 1))
    return data | {"transitions": table}


def tracking(t, target, price):
    place = jnp.arange(3, dtype=target.dtype)
    return price * abs(place[:, None] - place) + (place - target[t]) ** 2


def newsvendor(key, orders):
    return abs(jax.random.uniform(key, dtype=jnp.float32) - orders).sum()


def anneal_unless_warm(temperature, init=None, **arguments):
    """Does with a traced temperature what the default does."""
    temperature = temperature if init is None else None
    return dp.optimize_tour(temperature=temperature, init=init, **arguments)


CASES = [
    *on_backend("auto"),
    *on_backend("jax"),
    layered(
        "arrays",
        lambda rng: {"transitions": rng.normal(size=(2, 4, 3, 3))},
        wrong={
            "transitions": np.ones((4, 3, 2)),
            "terminal": np.ones(2),
            "mask": np.ones((3, 3)),
            "num_stages": 4,
        },
        padded=masked_state,
    ),
    layered(
        "table",
        lambda rng: {
            "transitions": dp.TransitionTable(
                rng.integers(3, size=(3, 2)), rng.normal(size=(4, 3, 2))
            )
        },
        wrong={
            "transitions": dp.TransitionTable(np.full((3, 2), 3), np.ones((4, 3, 2)))
        },
        wrt=("initial",),
        padded=barred_action,
    ),
    layered(
        "function",
        lambda rng: {"scenarios": rng.uniform(0, 2, (5, 4)), "args": (0.5,)},
        static={"transitions": tracking, "num_stages": 4, "return_path": True},
        wrong={"num_stages": None, "scenarios": 1.0, "mask": np.ones((3, 2), bool)},
        wrt=("scenarios", "args"),
        padded=lambda data: data | {"scenarios": pad(data["scenarios"], 0, 1, value=0)},
    ),
    Function(
        name="dp.saa_estimate",
        fn=dp.saa_estimate,
        data=lambda rng: {
            "costs": rng.normal(size=(2, 9)),
            "baseline": rng.normal(size=9),
        },
        integers=("costs", "baseline"),
        wrong={"costs": 1.0, "baseline": np.ones(8), "mask": np.ones(9)},
        loss=lambda estimate: (estimate.mean + estimate.standard_error).sum(),
        wrt=("costs", "baseline"),
        padded=lambda data: {
            "costs": pad(data["costs"], 0, 2),
            "baseline": pad(data["baseline"], 2),
            "mask": np.arange(11) < 9,
        },
    ),
    Function(
        name="dp.saa_simulate",
        fn=dp.saa_simulate,
        data=lambda rng: {"key": raw_key(rng), "args": (rng.uniform(size=2),)},
        static={"cost_fn": newsvendor, "num_scenarios": 50, "chunk_size": 16},
        wrong={"cost_fn": 1.0, "num_scenarios": 1e6, "chunk_size": 0, "key": 0},
        loss=lambda estimate: estimate.mean,
        wrt=("args",),
        exempt={"E6": "it draws its own scenarios, so there is nothing to pad"},
    ),
    Solver(
        name="dp.optimize_tour",
        fn=anneal_unless_warm,
        data=lambda rng: (
            routing(rng) | {"key": raw_key(rng), "tour": None, "temperature": 0.3}
        ),
        tolerances=(),
        settings={"temperature": -1.0},
        static={"max_steps": 200, "patience": 10},
        wrong={"demands": np.ones(7), "init": 1, "temperature": -1.0, "patience": 0},
        sensitive=("demands", "capacity", "penalty"),
        bounds=("capacity", "penalty"),
        loss=lambda solution: solution.value,
        wrt=("demands", "distances", "capacity", "penalty"),
        rescaled=lambda data, factor: (
            data | {name: factor * data[name] for name in ("distances", "penalty")}
        ),
        exempt={
            "E6": "another customer changes the random path of a heuristic",
            "S1": "a heuristic has no optimality test",
        },
    ),
]

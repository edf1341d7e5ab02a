import numpy as np
import optax

from jaxopt_suite import optimizers, transport
from tests.contracts.cases import Function, Solver, Transformation
from tests.transport import oracles

EXEMPT = {
    "transport.GridSolution": "a result",
    "transport.TransportSolution": "a result",
    "transport.TransportPlan": "a result",
    "transport.ClusterIndex": "a result",
    "transport.cluster_index": "the case of proxy_distance calls it",
}
NO_MASK = "a grid has no weights or masks"
NO_SLOPE = "averaged subgradient steps end at no root, so the derivative is refused"
NO_TEST = "it has no optimality test"
NO_POINT = "it says FINISHED, which `make fuzz` holds to the linear program"
DIRECT = "a flow is solved whole: it has no iterates to resume or to show"
WARM = "a warm start runs until the dual is flat again; tests/transport has the rest"


def sobolev_descent(learning_rate, spacing):
    return optax.chain(
        optimizers.scale_by_sobolev(spacing),
        optax.scale_by_learning_rate(learning_rate),
    )


def proxy(points, key, eps, i=(0, 1, 2), num_levels=2):
    index = transport.cluster_index(points, key=key, num_levels=num_levels)
    return transport.proxy_distance(index, i, 4, eps=eps)


def key(rng):
    return rng.integers(2**32, size=2, dtype=np.uint32)


def clouds(rng):
    # Totals of 6 on both sides, also when they are rounded up.
    return {
        "x": 9 * rng.normal(size=(4, 2)),
        "y": 9 * rng.normal(size=(3, 2)),
        "a": rng.permutation([1.0, 1.0, 2.0, 2.0]),
        "b": rng.permutation([1.0, 2.0, 3.0]),
        "p": 2.0,
    }


def with_weightless_points(data):
    more = {k: np.concatenate([data[k], data["x"][:1]]) for k in "xy"}
    return data | more | {k: np.pad(data[k], (0, 1)) for k in "ab"}


def direct(fn):
    """A flow is solved whole, so the rows' step limit has nothing to cut short."""
    return lambda max_steps=None, **arguments: fn(**arguments)


def is_cheapest(data, solution):
    costs = ((data["x"][:, None] - data["y"]).astype(float) ** 2).sum(2)
    least = oracles.ot.emd2(data["a"].astype(float), data["b"].astype(float), costs)
    return np.isclose((oracles.dense(solution.x, 4, 3) * costs).sum(), least)


POINTS = {
    "integers": ("x", "y", "a", "b"),
    "loss": lambda solution: solution.value,
    "wrt": ("x", "y"),
    "padded": with_weightless_points,
    "rescaled": lambda data, factor: data | {k: data[k] * factor for k in "xy"},
    "tolerances": (),
}
WRONG_POINTS = {"y": np.ones((3, 5)), "a": np.ones(2), "p": 0.5, "metric_fn": 1}

# The ascent gets few steps: a rounding can change an argmin, and all later steps.
CASES = [
    Transformation(
        name="optimizers.scale_by_sobolev",
        factory=sobolev_descent,
        settings={"spacing": 0.5},
        refused=(("spacing", 0.0),),
        exempt={"T7": "it takes no rate; tests/transport checks its own settings"},
    ),
    Function(
        name="transport.c_transform",
        fn=transport.c_transform,
        data=lambda rng: {"potential": rng.normal(size=(3, 4)), "spacing": 0.7},
        integers=("potential",),
        wrong={"potential": 1.0, "spacing": np.ones(3), "backend": "fast"},
        loss=lambda values: values.sum(),
        wrt=("potential",),
        exempt={"E6": NO_MASK},
    ),
    Function(
        name="transport.pushforward",
        fn=transport.pushforward,
        data=lambda rng: {
            "density": rng.uniform(size=5),
            "potential": rng.normal(size=5) / 9,
        },
        integers=("density",),
        wrong={"potential": np.ones(4), "method": "round", "density": -np.ones(5)},
        loss=lambda moved: moved[0],
        wrt=("density",),
        exempt={"E6": NO_MASK},
    ),
    Function(
        name="transport.poisson_neumann",
        fn=transport.poisson_neumann,
        data=lambda rng: {"source": rng.normal(size=(3, 4)), "spacing": 0.7},
        integers=("source",),
        wrong={"source": np.ones((0, 2)), "spacing": -1.0},
        loss=lambda u: u[0, 0],
        wrt=("source",),
        exempt={"E6": NO_MASK},
    ),
    Solver(
        name="transport.sobolev_barycenter",
        fn=transport.sobolev_barycenter,
        data=lambda rng: {
            "densities": 9 * rng.uniform(size=(2, 6)) ** 3,
            "weights": rng.uniform(1, 2, 2),
        },
        static={"max_steps": 6},
        integers=("densities", "weights"),
        wrong={
            "densities": [np.ones(3), np.ones(4)],
            "weights": np.ones(3),
            "channel_axis": 1,
            "method": "all",
            "pushforward": "round",
            "learning_rate": 0.0,
            "key": np.zeros(2, np.uint32),
            "init": 1,
        },
        loss=lambda solution: solution.value,
        wrt=(),
        exempt=dict.fromkeys(("E6", "S4", "S6"), NO_SLOPE)
        | {"S1": NO_TEST, "S8": NO_POINT, "S2": "its data is normalized", "S7": WARM},
    ),
    Solver(
        name="transport.grid_wasserstein",
        fn=transport.grid_wasserstein,
        data=lambda rng: {
            "source": 9 * rng.uniform(size=6) ** 3,
            "target": 9 * rng.uniform(size=6) ** 3,
        },
        static={"max_steps": 6, "atol": 1.0},  # so that it finishes
        integers=("source", "target"),
        wrong={"target": np.ones(5), "source": np.zeros(6), "max_steps": 1.5},
        loss=lambda solution: solution.value,
        wrt=("source", "target"),
        exempt={
            "E6": NO_MASK,
            "S1": NO_TEST,
            "S2": "its data is normalized",
            "S6": "the dual is inexact; tests/transport has the linear program's slope",
            "S7": WARM,
        },
    ),
    Function(
        name="transport.proxy_distance",
        fn=proxy,
        data=lambda rng: {
            "points": 9 * rng.normal(size=5),
            "key": key(rng),
            "eps": 0.5,
        },
        integers=("points",),
        wrong={"i": 0.5, "num_levels": 1, "eps": 0.0, "key": None, "points": 1.0},
        loss=lambda found: found.sum(),
        wrt=(),
        exempt={"E6": "an index has no weights, and is a constant"},
    ),
    Solver(
        name="transport.wp_transport",
        fn=direct(transport.wp_transport),
        data=lambda rng: clouds(rng) | {"key": key(rng), "eps": 0.5},
        settings={"p": 0.5, "eps": 0.0},
        exempt={
            "S1": "it approximates, within a factor that its own lower bound proves",
            "S7": DIRECT,
            "S8": "it says FINISHED, and promises a factor and no point",
        },
        wrong=WRONG_POINTS | {"graph": "all", "num_levels": 1, "key": 0, "index": 1},
        **POINTS,
    ),
    Solver(
        name="transport.exact_wp",
        fn=direct(transport.exact_wp),
        is_optimal=is_cheapest,
        settings={"p": 0.5},
        exempt={"S7": DIRECT},
        data=clouds,
        wrong=WRONG_POINTS | {"distances": np.ones((4, 3))},
        **POINTS,
    ),
]

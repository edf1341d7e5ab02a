import jax
import numpy as np

from jaxopt_suite import distributed
from tests.contracts.cases import Function, Solver

_TERM = "a term of ds_admm's objective, and tested as its argument"
_ESTIMATOR = "an argument of icgm, and tested as one"
EXEMPT = {
    "distributed.DataParallel": "a tuple of functions",
    "distributed.demo_data_parallel": "it applies vmap, pmap or shard_map itself",
    "distributed.Network": "a constant, made on the host",
    "distributed.stack_nodes": "its result's shape depends on a list's lengths",
    "distributed.ICGM": "its init and step are the whole of icgm",
    **dict.fromkeys(
        (
            f"distributed.{x}"
            for x in ("ElasticNet", "Hinge", "LeastSquares", "Logistic", "Proximal")
        ),
        _TERM,
    ),
    **dict.fromkeys(
        (
            f"distributed.{x}"
            for x in ("GradientEstimator", "RecursiveGradient", "Round", "SAGA", "SVRG")
        ),
        _ESTIMATOR,
    ),
    **dict.fromkeys(
        (
            f"distributed.{x}"
            for x in (
                "ConsensusSolution",
                "FederatedSolution",
                "FederatedState",
                "Ledger",
                "Similarity",
            )
        ),
        "a result",
    ),
}
RING = distributed.Network.ring(4)


def rows(rng):
    return {"features": rng.normal(size=(4, 5, 3)), "targets": rng.normal(size=(4, 5))}


def on_a_ring(solve):
    def fn(features, targets, l1, weights=None, network=RING, **settings):
        loss = distributed.LeastSquares(features, targets, weights)
        return solve(loss, distributed.ElasticNet(l1), network, **settings)

    return fn


def is_the_lasso(data, solution):
    x, features = np.asarray(solution.x, float), data["features"].reshape(-1, 3)
    z = x - (features @ x - data["targets"].ravel()) @ features / 20
    return abs(x - z + np.clip(z, -data["l1"], data["l1"])).max() < 2e-3


def scaled_lasso(data, c):
    root = np.float32(c**0.5)
    factors = {"features": root, "targets": root, "l1": c}
    return data | {name: data[name] * factor for name, factor in factors.items()}


def with_an_empty_row(data):
    padded = {k: np.insert(data[k], 0, 7, 1) for k in ("features", "targets")}
    return data | padded | {"weights": np.tile(np.arange(6) > 0, (4, 1))}


def misfit(x, own, scale):
    return scale * ((own["features"] @ x - own["targets"]) ** 2).sum()


def federation(rng):
    return {
        "x0": rng.normal(size=3),
        "data": rows(rng),
        "args": (0.1,),
        "key": rng.integers(2**32, size=2, dtype=np.uint32),
    }


def is_stationary(data, solution):
    features, targets = data["data"]["features"], data["data"]["targets"]
    first, last = (
        ((features @ np.asarray(x) - targets)[..., None] * features).sum(1)
        for x in (data["x0"], solution.x)
    )
    scale = np.linalg.norm(last, axis=1).mean() + np.linalg.norm(first.mean(0)) / 100
    return np.linalg.norm(last.mean(0)) <= 4e-4 * scale


def with_a_row_of_zeros(data):
    return data | {"data": jax.tree.map(lambda x: np.insert(x, 0, 0, 1), data["data"])}


def solution_loss(solution):
    return solution.value + (solution.x**2).sum()


LASSO = {
    "is_optimal": is_the_lasso,
    "rescaled": scaled_lasso,
    "integers": ("targets",),
    "loss": solution_loss,
    "wrt": ("features", "targets", "l1"),
    "padded": with_an_empty_row,
}
FEDERATED = {
    "is_optimal": is_stationary,
    "integers": ("x0",),
    "loss": solution_loss,
    "wrt": ("data",),
    "padded": with_a_row_of_zeros,
    "tolerance": 3e-5,
}
CASES = [
    Solver(
        name="distributed.ds_admm",
        fn=on_a_ring(distributed.ds_admm),
        wrong={
            "features": np.ones((4, 5)),
            "targets": np.ones(4),
            "l1": np.ones(2),
            "network": np.eye(4),
            "beta": 0.0,
            "mixing": "sparse",
            "devices": 2,
            "init": 1,
        },
        data=lambda rng: rows(rng) | {"l1": 0.05, "tau": 0.01},
        settings={"tau": 0.0},
        **LASSO,
    ),
    Solver(
        name="distributed.decentralized_gradient",
        data=lambda rng: rows(rng) | {"l1": 0.05},
        fn=on_a_ring(distributed.decentralized_gradient),
        wrong={"method": "extra", "learning_rate": -1.0},
        **LASSO,
    ),
    Solver(
        name="distributed.icgm",
        fn=distributed.icgm,
        static={"f": misfit},
        wrong={
            "clients_per_round": 5,
            "delegate": 4,
            "data": (np.ones(3), np.ones(4)),
            "estimator": "sarah",
            "similarity": 1.0,
            "prices": 1.0,
            "f": lambda x, *args: x,
        },
        data=lambda rng: federation(rng) | {"max_cost": 1e6},
        settings={"max_cost": -1.0},
        rescaled=lambda data, c: data | {"args": (0.1 * c,)},
        **FEDERATED,
    ),
    Solver(
        name="distributed.federated_baseline",
        fn=distributed.federated_baseline,
        static={"f": misfit, "method": "scaffold"},
        data=lambda rng: federation(rng) | {"learning_rate": 0.02},
        settings={"learning_rate": 0.0},
        rescaled=lambda data, c: data | {"args": (0.1 * c,), "learning_rate": 0.02 / c},
        wrong={"method": "fedprox", "learning_rate": 0.0, "clients_per_round": 0},
        **FEDERATED,
    ),
    Function(
        name="distributed.estimate_similarity",
        fn=distributed.estimate_similarity,
        data=lambda rng: {"x": rng.normal(size=3), "data": rows(rng), "args": (0.1,)},
        static={"f": misfit},
        integers=("x",),
        wrong={"delegate": 4, "data": 1.0},
        sensitive=("data", "args"),
        loss=sum,
        wrt=(),
        exempt={"E6": "a power iteration that stops early has no derivative: refused"},
    ),
]

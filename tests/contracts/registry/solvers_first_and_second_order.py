import jax.numpy as jnp
import numpy as np

from jaxopt_suite import optimizers, sets, solvers
from tests.contracts.cases import Function, Solver, Transformation

PART = "a setting of regularized_newton, which tests/solvers holds to its formula"
EXEMPT = {
    "solvers.CertifiedSolution": "a result",
    "solvers.NewtonSolution": "a result",
    "solvers.SubmodularSolution": "a result",
    "solvers.FisherCurvature": PART,
    "solvers.GaussNewtonCurvature": PART,
    "solvers.WeightedGaussNewtonCurvature": PART,
    "solvers.ConcaveOverModular": "probabilistic_coverage makes one",
    "optimizers.scale_by_frank_wolfe": "frank_wolfe is this and a rate",
}
DISCRETE = "a subset is no smooth function of the data: the derivative is refused"


def bowl(x, targets, weights):
    offsets = x - targets
    return weights @ (1 + offsets**2 + offsets**4 / 50).sum(1)


def slope(data, solution):
    targets, weights = data["args"]
    offsets = np.asarray(solution.x, float) - targets
    return weights @ (2 * offsets + offsets**3 * 0.08)


def on_bowl(name, fn, fields=None, **more):
    def data(rng):
        args = rng.normal(1, 1, (4, 3)), rng.uniform(1, 2, 4)
        return {"x0": rng.normal(size=3), "args": args} | (fields or {})

    def padded(data):
        targets, weights = data["args"]
        return data | {
            "args": (np.pad(targets, ((0, 1), (0, 0))), np.pad(weights, (0, 1)))
        }

    return Solver(
        name=f"solvers.{name}",
        fn=fn,
        data=data,
        static={"f": bowl},
        integers=("x0",),
        loss=lambda solution: solution.value + jnp.sin(solution.x).sum(),
        padded=padded,
        rescaled=lambda data, c: (
            data | {"args": (data["args"][0], c * data["args"][1])}
        ),
        **more,
    )


def tight(arguments):
    """Differences need a solution that is exact to rounding."""
    return {"rtol": 1e-14} if arguments["args"][0].dtype == np.float64 else {}


def in_ball(radius, **arguments):
    settings = {
        "convex_set": sets.L2Ball(radius),
        "method": "vanilla",
        "step_rule": "line_search",
    }
    return solvers.frank_wolfe(**settings | tight(arguments) | arguments)


def gap_is_small(data, solution):
    gradient, x = slope(data, solution), np.asarray(solution.x)
    gap = gradient @ x + 0.5 * np.linalg.norm(gradient)
    return np.linalg.norm(x) < 0.500001 and gap < 4e-4 * solution.value


def cover(p, k, **arguments):
    problem = {
        "f": solvers.probabilistic_coverage(p),
        "constraint": sets.Cardinality(k),
    }
    return solvers.maximize_submodular(**problem | arguments)


def weighted_cover(weights, **arguments):
    p = arguments.pop("p")
    function = solvers.probabilistic_coverage(p, weights=weights)
    return cover(p, **{"f": function, "search_steps": 0} | arguments)


CASES = [
    on_bowl(
        "regularized_newton",
        solvers.regularized_newton,
        {"gamma": 1.0},
        settings={"gamma": 0.0},
        wrong={
            "gamma": 0.0,
            "curvature": "bfgs",
            "metric": np.ones(2),
            "method": "lu",
            "init": 1,
        },
        wrt=("args",),
        is_optimal=lambda data, solution: abs(slope(data, solution)).max() < 0.02,
    ),
    on_bowl(
        "frank_wolfe",
        in_ball,
        {"radius": 0.5},
        wrong={
            "convex_set": 1,
            "smoothness": 1.0,
            "gap_every": 0,
            "init": 1,
            "penalty_fn": bowl,
        },
        wrt=("args", "radius"),
        bounds=("radius",),
        is_optimal=gap_is_small,
        tolerance=1e-4,
    ),
    on_bowl(
        "primal_dual_descent",
        lambda **arguments: solvers.primal_dual_descent(**tight(arguments) | arguments),
        {"radius": 6.0},
        settings={"radius": -1.0},
        wrong={"radius": 0.0, "smoothness": -1.0, "init": 1},
        wrt=("args",),
        tolerance=1e-3,
        is_optimal=lambda data, solution: abs(slope(data, solution)).max() < 0.02,
    ),
    Function(
        name="solvers.gradient_normalized_smoothness",
        fn=solvers.gradient_normalized_smoothness,
        data=lambda rng: {
            "x": rng.normal(size=3),
            "args": (rng.normal(3, 1, (4, 3)), rng.uniform(1, 2, 4)),
            "key": rng.integers(2**32, size=2, dtype=np.uint32),
        },
        static={"f": bowl, "num_samples": 4, "curvature": "zero"},
        integers=("x",),
        wrong={"num_samples": 0, "key": 0, "metric": np.ones(2)},
        loss=lambda gamma: gamma,
        wrt=(),
        tolerance=1e-3,
        exempt={"E6": "a minimum over samples: the derivative is refused"},
    ),
    Function(
        name="solvers.probabilistic_coverage",
        fn=lambda x, **data: solvers.probabilistic_coverage(**data)(x),
        data=lambda rng: {
            "x": rng.uniform(size=3),
            "p": rng.uniform(size=(4, 3)),
            "weights": rng.uniform(size=4),
        },
        integers=("x", "p", "weights"),
        wrong={"p": np.ones(3), "weights": np.ones(3), "x": np.ones(4)},
        loss=lambda value: value,
        wrt=("x", "p", "weights"),
        padded=lambda data: (
            data
            | {"x": np.pad(data["x"], (0, 1)), "p": np.pad(data["p"], ((0, 0), (0, 1)))}
        ),
    ),
    Solver(
        name="solvers.maximize_submodular",
        fn=weighted_cover,
        data=lambda rng: {
            "p": rng.uniform(size=(6, 5)) ** 2,
            "weights": rng.uniform(1, 2, 6),
            "k": 2.0,
            "key": rng.integers(2**32, size=2, dtype=np.uint32),
        },
        integers=("weights",),
        bounds=("k", "p"),
        wrong={
            "constraint": sets.Knapsack([1, 2], 1),
            "f": bowl,
            "key": None,
            "num_roundings": 0,
            "init": 1,
        },
        loss=lambda solution: solution.value,
        wrt=(),
        rescaled=lambda data, c: data | {"weights": c * data["weights"]},
        exempt={
            "E6": DISCRETE,
            "S1": "a gap is usual; tests/solvers has brute force",
            "S4": DISCRETE,
            "S6": DISCRETE,
        },
    ),
    Transformation(
        name="optimizers.frank_wolfe",
        factory=optimizers.frank_wolfe,
        settings={"convex_set": sets.L2Ball(0.5)},
        static_args=("convex_set", "method"),
        refused=(("learning_rate", 1.5), ("method", "away"), ("convex_set", 1)),
    ),
]

import jax.numpy as jnp
import numpy as np

from jaxopt_suite import manifolds, optimizers
from tests.contracts.cases import Function, Solver, Transformation
from tests.manifolds import problems

OWN_TESTS = "tests/manifolds holds it to the rows"
EXEMPT = {
    "manifolds.Manifold": "an abstract class",
    "manifolds.RIMProjection": "the result of rim_projection",
    "manifolds.CutSolution": "the result of ratio_cut",
    "manifolds.KMeansSolution": "the result of manifold_kmeans",
    "manifolds.SensingSolution": "the result of matrix_sensing",
    "manifolds.RIMManifold": "its points come from rim_projection's iteration",
    "manifolds.KMeansManifold": "manifold_kmeans runs on it",
    "manifolds.WeightNormFactor": "matrix_sensing returns one, and x is its call",
    "manifolds.manifold_kmeans": f"it refuses the rows' float32; {OWN_TESTS}",
    "manifolds.ratio_cut": f"its minimum is not isolated; {OWN_TESTS}",
    "optimizers.scale_by_retraction": "the last link of riemannian_sgd",
}


def raw_key(rng):
    return rng.integers(2**32, size=2, dtype=np.uint32)


def sines(solution):
    return jnp.sin(3 * solution.x).sum() + solution.value


class Flat(manifolds.Manifold):
    """Takes the rows' leaves, of any shape, which no curved manifold does."""

    def project(self, x, v):
        return v

    def retract(self, x, v):
        return x + v

    def random_point(self, key):
        return jnp.zeros(())

    def violation(self, x):
        return jnp.zeros(())


def is_lowest_eigenvector(data, solution):
    matrix = data["args"][0].astype(float)
    vector = np.linalg.eigh(matrix + matrix.T)[1][:, 0]
    return min(np.linalg.norm(solution.x - sign * vector) for sign in (1, -1)) < 1e-3


def is_projection(data, solution):
    nearest = problems.nearest_by_qp(data["z"], data["row_sums"], 1.8, data["upper"])
    return abs(solution.x - nearest).max() < 1e-4


def with_empty_row(data):
    z = np.vstack([data["z"], np.zeros((1, 3), np.float32)])
    return data | {"z": z, "row_sums": np.append(data["row_sums"], np.float32(0))}


def sensing_data(rng):
    matrices = rng.normal(size=(40, 3, 3))
    y = (matrices * problems.planted_matrix(rng, 3, [2.0])).sum((1, 2))
    y += rng.normal(size=40) / 2
    return {"operator": matrices, "y": y, "key": raw_key(rng), "learning_rate": 0.5}


def is_least_squares(data, solution):
    rows = (data["operator"] + data["operator"].mT).reshape(40, 9) / 2
    best = np.linalg.lstsq(rows, data["y"], 1e-5)[0].reshape(3, 3)
    return abs(solution.x - best).max() < 1e-3


CASES = [
    Solver(
        name="manifolds.riemannian_minimize",
        fn=manifolds.riemannian_minimize,
        data=lambda rng: {"x0": rng.normal(size=4), "args": (rng.normal(size=(4, 4)),)},
        static={"f": problems.quadratic, "manifold": problems.Sphere()},
        integers=("x0",),
        wrong={
            "f": lambda x, matrix: x,
            "manifold": "sphere",
            "method": "newton",
            "shifted_solver_fn": print,
            "init": 1,
            "rtol": -1.0,
        },
        loss=sines,
        wrt=("args",),
        is_optimal=is_lowest_eigenvector,
        rescaled=lambda data, factor: data | {"args": (data["args"][0] * factor,)},
        exempt={"E6": "another entry of x is another dimension, and no padding"},
        tolerance=1e-4,
    ),
    Solver(
        name="manifolds.rim_projection",
        fn=manifolds.rim_projection,
        data=lambda rng: {
            "z": rng.normal(size=(6, 3)) / 2 + [0.5, 0, 0],
            "row_sums": rng.uniform(0.95, 1.05, 6),
            "upper": np.full(3, 2.2),
        },
        static={"lower": 1.8},
        integers=("z",),
        wrong={"z": np.ones(3), "upper": np.ones(2), "method": "sinkhorn", "init": 1},
        bounds=("upper",),
        tolerances=("rtol",),
        loss=sines,
        wrt=("z", "row_sums", "upper"),
        padded=with_empty_row,
        is_optimal=is_projection,
        exempt={"S2": "the objective is a distance, and has no scale of its own"},
        tolerance=1e-4,
    ),
    Solver(
        name="manifolds.matrix_sensing",
        fn=manifolds.matrix_sensing,
        data=sensing_data,
        static={"rank": 3, "rtol": 1e-4},
        integers=("operator",),
        wrong={
            "operator": np.ones((40, 3, 2)),
            "y": np.ones(39),
            "rank": 4,
            "size": 2,
            "retraction": "exp",
            "learning_rate": 0.0,
        },
        loss=sines,
        wrt=(),
        is_optimal=is_least_squares,
        settings={"learning_rate": 0.0},
        rescaled=lambda data, factor: (
            data | {name: data[name] * factor**0.5 for name in ("operator", "y")}
        ),
        exempt=dict.fromkeys(("E6", "S4", "S6"), "its factors are not unique: refused"),
        tolerance=1e-4,
    ),
    Function(
        name="manifolds.Stiefel",
        fn=manifolds.Stiefel(4, 2).retract,
        data=lambda rng: {"x": np.eye(4, 2), "v": rng.normal(size=(4, 2))},
        integers=("x",),
        wrong={"x": np.eye(4), "v": "text"},
        loss=lambda x: jnp.sin(x).sum(),
        wrt=("x", "v"),
        exempt={"E6": "its shape is fixed"},
    ),
    Function(
        name="manifolds.rim_denoise",
        fn=manifolds.rim_denoise,
        data=lambda rng: {"image": rng.uniform(size=(4, 5)), "weight": 0.1},
        static={"num_steps": 5},
        integers=("image",),
        wrong={"image": np.ones(3), "weight": -1.0, "width": 0.0},
        loss=jnp.sum,
        wrt=(),
        exempt={"E6": "a black pixel is a neighbour, and the derivative is refused"},
        tolerance=1e-4,
    ),
    Transformation(
        name="optimizers.riemannian_sgd",
        factory=optimizers.riemannian_sgd,
        settings={"manifold": Flat(), "momentum": 0.5},
        static_args=("manifold",),
        refused=(("momentum", 1.0), ("manifold", "sphere")),
    ),
]

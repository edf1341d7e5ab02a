import jax
import numpy as np
from scipy.spatial.transform import Rotation

from jaxopt_suite import rotations
from tests.contracts.cases import Function, Solver

EXEMPT = {
    "rotations.Alignment": "a result type",
    "rotations.RobustAlignment": "a result type",
}
PROBE = np.arange(9, dtype=np.float32).reshape(3, 3)
NO_PADDING = {"E6": "it has no weights or masks; tests/rotations holds it at zero"}


def pairs(rng):
    a = rng.normal(size=(6, 3))
    b = Rotation.random(None, rng).apply(a) + 0.1 * rng.normal(size=a.shape)
    return {"a": a, "b": b, "weights": rng.uniform(0.5, 1, 6)}


def padded(data):
    return data | {
        "a": np.pad(data["a"], [(0, 2), (0, 0)]),
        "b": np.pad(data["b"], [(0, 2), (0, 0)], constant_values=np.nan),
        "weights": np.pad(data["weights"], (0, 2)),
    }


def is_stationary(data, solution):
    a, b, matrix = data["a"], data["b"], np.array(solution.x, float)
    trust = (1 + ((b - a @ matrix.T) ** 2).sum(1) / data["scale"] ** 2) ** -2
    again = Rotation.align_vectors(b, a, data["weights"] * trust)[0]
    return abs(again.as_matrix() - matrix).max() < 2e-5


def plain(name, shapes, fn=None, **changes):
    fields = {
        "fn": fn or getattr(rotations, name),
        "data": lambda rng: {k: rng.normal(size=shape) for k, shape in shapes.items()},
        "integers": tuple(shapes),
        "wrong": dict.fromkeys(shapes, np.ones(7)),
        "loss": np.sum,
        "wrt": tuple(shapes),
        "exempt": NO_PADDING,
    }
    return Function(name=f"rotations.{name}", **fields | changes)


CASES = [
    Function(
        name="rotations.wahba",
        fn=rotations.wahba,
        data=pairs,
        integers=("a", "b", "weights"),
        wrong={
            "a": np.ones(3),
            "b": np.ones((5, 3)),
            "weights": np.ones(2),
            "method": "q",
            "solver": "svd",
        },
        loss=lambda found: (found.matrix * PROBE).sum() + found.value,
        wrt=("a", "b", "weights"),
        padded=padded,
    ),
    Solver(
        name="rotations.robust_wahba",
        fn=rotations.robust_wahba,
        data=lambda rng: pairs(rng) | {"scale": 0.5},
        integers=("weights",),
        wrong={"b": np.ones((5, 3)), "scale": 0.0, "loss": "l1", "init": np.eye(3)},
        loss=lambda found: (found.x * PROBE).sum() + found.value,
        wrt=("a", "b", "weights"),
        padded=padded,
        is_optimal=is_stationary,
        settings={"scale": 0.0},
        rescaled=lambda data, factor: (
            data | {"weights": np.float32(factor) * data["weights"]}
        ),
    ),
    plain("align_one", {"a": 3, "b": 3}),
    plain("wahba_constraints", {"a": 3, "b": 3}),
    plain("two_vec", {"x": 6}),
    plain("quad_mobius", {"x": 16}),
    plain("gram_schmidt", {"x": 6}),
    plain("svd_rotation", {"x": (3, 3)}),
    plain("qcqp_rotation", {"x": 10}),
    plain(
        "RotationHead",
        {"features": 4},
        lambda features: rotations.RotationHead(4, key=jax.random.key(0))(features),
    ),
    plain("quaternion_to_matrix", {"quaternion": 4}),
    plain(
        "matrix_to_quaternion",
        {"matrix": (3, 3)},
        data=lambda rng: {"matrix": Rotation.random(None, rng).as_matrix()},
        integers=(),
    ),
    plain(
        "quaternion_to_su2",
        {"quaternion": 4},
        lambda quaternion: rotations.quaternion_to_su2(quaternion).imag,
    ),
    plain("su2_to_quaternion", {"matrix": (2, 2)}),
    plain("geodesic_angle", {"first": (3, 3), "second": (3, 3)}),
]

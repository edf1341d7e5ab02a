"""The top-level names, and a solver of a few lines that holds `_core` to the rows."""

import jax
import numpy as np

from tests.contracts.cases import Solver
from tests.core.newton import newton

EXEMPT = {
    "Solution": "a result type",
    "Status": "an enumeration",
    "show_config": "prints on the host",
}


def softplus_fit(x, matrix, centre, weights, scale):
    return scale * (
        weights @ jax.nn.softplus(matrix @ x) + 2 * ((x - centre) ** 2).sum()
    )


def fit(rng):
    args = rng.normal(size=(6, 3)), rng.normal(size=3), np.ones(6), 1.0
    return {"x0": np.zeros(3), "args": args}


def padded(data):
    matrix, centre, weights, scale = data["args"]
    return data | {
        "args": (
            np.pad(matrix, ((0, 2), (0, 0))),
            centre,
            np.pad(weights, (0, 2)),
            scale,
        )
    }


def is_optimal(data, solution):
    matrix, centre, weights, _ = data["args"]

    x = np.asarray(solution.x)
    slopes = 1 / (1 + np.exp(-matrix @ x))
    gradient = matrix.T @ (weights * slopes) + 4 * (x - centre)
    hessian = matrix.T * (weights * slopes * (1 - slopes)) @ matrix + 4 * np.eye(3)
    return (abs(np.linalg.solve(hessian, gradient)) <= 4e-4 * abs(x)).all()


CASES = [
    Solver(
        name="_core.solve",
        exempt={"S8": "a sample method, which tests the loop and is not public"},
        fn=newton,
        data=fit,
        static={"f": softplus_fit},
        integers=("x0",),
        wrong={"max_steps": 1.5, "rtol": -1.0, "history": "yes", "args": 3.0},
        loss=lambda solution: solution.value + (solution.x**3).sum(),
        wrt=("args",),
        padded=padded,
        is_optimal=is_optimal,
        rescaled=lambda data, factor: data | {"args": (*data["args"][:3], factor)},
    )
]

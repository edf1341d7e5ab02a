import cvxpy as cp
import numpy as np

from jaxopt_suite import layers
from tests.contracts.cases import Function

EXEMPT = {
    "layers.CvxpySolution": "a result type",
    "qp.cvxpy_solver": "CVXPY calls it on the host",
}
X = cp.Variable(3)
PARAMETERS = cp.Parameter(3, name="y"), cp.Parameter((2, 3), name="G")
COST = cp.sum_squares(X - PARAMETERS[0]) + cp.norm1(X) / 4
PROBLEM = cp.Problem(cp.Minimize(COST), [PARAMETERS[1] @ X <= 0.5])


def call(y, G, problem=PROBLEM, **settings):
    return layers.CvxpyLayer(problem, PARAMETERS, [X], **settings)(y, G)


CASES = [
    Function(
        name="layers.CvxpyLayer",
        fn=call,
        data=lambda rng: {"y": 3 * rng.normal(size=3), "G": rng.normal(size=(2, 3))},
        integers=("y",),
        wrong={"y": np.ones((2, 3)), "G": np.ones(3), "problem": COST, "rtol": -1.0},
        loss=lambda found: (found[0] ** 3).sum(),
        wrt=("y", "G"),
        exempt={"E6": "the problem fixes every shape, so nothing can be padded"},
    )
]

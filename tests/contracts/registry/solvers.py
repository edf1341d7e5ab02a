import jax
import numpy as np

from jaxopt_suite import solvers
from tests.contracts.cases import Solver

EXEMPT = {"solvers.O2NCSolution": "the result of o2nc_minimize"}
NO_DERIVATIVE = "a point near a kink is no smooth function of the data: refused"


def robust_fit(x, matrix, targets):
    return abs(matrix @ x - targets).mean()


def minibatch(key, matrix, targets):
    rows = jax.random.randint(key, (2,), 0, len(targets))
    return matrix[rows], targets[rows]


def o2nc(max_steps=12, **arguments):
    settings = {"num_steps": max_steps, "block_size": min(max_steps, 4)}
    return solvers.o2nc_minimize(**settings | arguments)


CASES = [
    Solver(
        name="solvers.o2nc_minimize",
        fn=o2nc,
        data=lambda rng: {
            "x0": rng.normal(size=3),
            "args": (rng.normal(size=(6, 3)), rng.normal(size=6)),
            "key": rng.integers(2**32, size=2, dtype=np.uint32),
            "delta": 0.5,
        },
        static={"f": robust_fit, "sample_fn": minibatch},
        integers=("x0",),
        wrong={
            "delta": 0.0,
            "mu": 1.0,
            "gamma": 1e6,
            "block_size": 13,
            "output": "first",
            "init": 1,
            "key": 0,
            "sample_fn": lambda key, *args: args[0],
            "f": lambda x, *args: x,
        },
        loss=lambda solution: solution.value,
        wrt=(),
        tolerances=(),
        settings={"delta": -1.0},
        exempt={
            "E6": NO_DERIVATIVE,
            "S1": "it has a budget, and no optimality test",
            "S2": "the guarantee's step sizes are for gradients of order 1",
            "S4": NO_DERIVATIVE,
            "S6": NO_DERIVATIVE,
            "S7": "a warm start spends the whole budget; tests/solvers has the rest",
            "S8": "delta is a length in x, and the method only ever says FINISHED",
        },
    )
]

import jax.numpy as jnp
import numpy as np

from jaxopt_suite import control
from jaxopt_suite.control._stages import Rows
from tests.contracts.cases import Function, Solver

EXEMPT = {
    "control.FilterSolution": "a result type",
    "control.NLPSolution": "a result type",
    "control.OCPSolution": "a result type",
    "control.Plan": "a container",
    "control.StageQP": "a container",
    "control.cold_start": "it reads shapes, and computes nothing",
}
NO_PADDING = {"E6": "it takes functions, and no weights or masks"}


def distance(x, centre, radius, scale):
    return scale * ((x - centre) ** 2).sum()


def ball(x, centre, radius, scale):
    return x @ x - radius**2


def on_ball(fn):
    def call(centre, radius, scale, **arguments):
        return fn(args=(centre, radius, scale), **arguments)

    return call


def ball_data(rng):
    return {
        "x0": rng.normal(size=3),
        "centre": rng.uniform(2, 3, size=3),
        "radius": np.array(rng.uniform(1, 2)),
        "scale": np.array(1.0),
    }


def is_projection(data, found):
    centre = data["centre"]
    return abs(found.x - data["radius"] * centre / np.linalg.norm(centre)).max() < 1e-3


def drift(x, u, t, *_):
    return x + u + 0.1 * x**2


def effort(x, u, t, scale):
    return scale * (x @ x + u @ u)


def regulate(scale, **arguments):
    return control.solve_ocp(args=(scale,), **arguments)


def is_regulated(data, found):
    """The last input is 0, and the first halves where the state would drift to."""
    (x,), (u, last) = data["x0"], found.x.inputs[:, 0]
    return max(abs(u + (x + 0.1 * x**2) / 2), abs(last)) < 1e-3


def stops_at_wall(data, found):
    return abs(drift(data["x0"], found.x, 0) - 1).max() < 1e-3


def wall(x, t):
    return x - 1


def shift(states, inputs, solution=None):
    rows = Rows(*[inputs] * 3, inputs[0], inputs[0], inputs)
    plan, value = control.Plan(states, inputs), states[0, 0]
    made = control.OCPSolution(plan, value, *[None] * 4, rows, rows, None)
    return control.shift_plan(made if solution is None else solution).x


def swing(x, u, dt, **arguments):
    given = {"f": lambda x, u, time: u * time - jnp.sin(x)} | arguments
    return control.rk4(dt=dt, **given)(x, u, 1)


CASES = [
    Function(
        name="control.rk4",
        fn=swing,
        data=lambda rng: {"x": rng.normal(size=2), "u": rng.normal(size=2), "dt": 0.1},
        integers=("x",),
        wrong={"f": lambda x, u, time: x[0], "dt": -1.0, "substeps": 0},
        loss=lambda x: (x**3).sum(),
        wrt=("x", "u"),
        exempt=NO_PADDING,
    ),
    Solver(
        name="control.solve_nlp",
        fn=on_ball(control.solve_nlp),
        data=ball_data,
        static={"f": distance, "ineq_fn": ball, "max_steps": 40},
        wrong={
            "f": lambda x, *_: x,
            "eq_fn": 3,
            "lb": np.ones(2),
            "init": np.zeros(3),
            "policy": "general",
            "max_qp_steps": 0,
            "penalty": {"eq": 1.0},
        },
        loss=lambda solution: solution.value + (solution.x**3).sum(),
        wrt=("centre", "radius"),
        is_optimal=is_projection,
        rescaled=lambda data, factor: data | {"scale": np.float32(factor)[...]},
        tolerance=1e-4,
        exempt=NO_PADDING,
    ),
    Function(
        name="control.nlp_subproblem",
        fn=on_ball(control.nlp_subproblem),
        data=ball_data,
        static={"f": distance, "ineq_fn": ball},
        integers=("centre",),
        wrong={"f": None, "ub": np.ones(2)},
        loss=lambda problem: problem["q"].sum(),
        wrt=(),
        exempt=NO_PADDING,
    ),
    Solver(
        name="control.solve_ocp",
        fn=regulate,
        data=lambda rng: {
            "x0": rng.uniform(1, 2, 1),
            "inputs": rng.normal(size=(2, 1)),
            "scale": np.array(1.0),
        },
        static={"dynamics_fn": drift, "cost_fn": effort},
        wrong={
            "x0": np.ones((2, 1)),
            "inputs": np.ones(2),
            "states": np.ones((2, 1)),
            "ub": np.ones(3),
            "dynamics_fn": lambda x, u, t, _: jnp.append(x, u),
            "cost_fn": lambda x, u, t, _: x,
            "state_ineq_fn": lambda x, t, _: x > 0,
            "init": np.zeros(2),
            "state_lb": np.ones(3),
            "penalty": 1.0,
            "last_input": np.ones(1),
            "rate_cost_fn": lambda du, t, _: du,
            "policy": "general",
            "max_qp_steps": 0,
            "num_steps": 0,
            "backend": "fast",
        },
        loss=lambda solution: solution.value + (solution.x.inputs**3).sum(),
        wrt=("x0",),
        is_optimal=is_regulated,
        rescaled=lambda data, factor: data | {"scale": np.float32(factor)[...]},
        tolerance=1e-4,
        exempt=NO_PADDING,
    ),
    Solver(
        name="control.safety_filter",
        fn=control.safety_filter,
        data=lambda rng: {"x0": rng.uniform(0, 1, 1), "wanted": rng.uniform(2, 3, 1)},
        static={"dynamics_fn": drift, "horizon": 2, "state_ineq_fn": wall},
        wrong={
            "wanted": 1.0,
            "horizon": 0,
            "backup_fn": lambda x: jnp.zeros(2),
            "previous": np.zeros(2),
        },
        loss=lambda solution: solution.value,
        wrt=("x0", "wanted"),
        is_optimal=stops_at_wall,
        tolerance=1e-4,
        exempt=NO_PADDING
        | {
            "S2": "its objective is a distance between inputs, and has no scale",
            "S7": "it starts from the plan of the time step before, and its two "
            "searches have different objectives, so no one trace describes them",
        },
    ),
    Function(
        name="control.shift_plan",
        fn=shift,
        data=lambda rng: {"states": rng.random((4, 2)), "inputs": rng.random((3, 1))},
        wrong={"solution": np.ones(3)},
        loss=lambda plan: plan.inputs.sum(),
        wrt=("inputs",),
        exempt=NO_PADDING,
    ),
]

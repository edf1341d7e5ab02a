import jax
import numpy as np
import optax

from jaxopt_suite import optimizers, solvers
from tests.contracts.cases import Function, Solver, Transformation

EXEMPT = {
    "solvers.RegretSolution": "a result",
    "solvers.BilevelSolution": "a result",
    "solvers.F2SAInfo": "a result",
    "solvers.F2SAState": "a state, which tests/solvers saves and restores",
    "solvers.F2SA": "its init and step are the whole of solve_bilevel",
    "optimizers.scale_by_regret_matching": "regret_matching is this and a rate",
}
NO_ROOT = "a fixed number of steps ends at no root, so the derivative is refused"


def distance(x, target, weights):
    return (weights * (x - target) ** 2).sum() + weights[0, 0] * x[0] @ x[1] / 4


def distance_is_least(data, solution):
    target, weights = data["args"]
    x = np.asarray(solution.x, float)
    gradient = 2 * weights * (x - target) + weights[0, 0] * x[::-1] / 4
    gap = ((x * gradient).sum(1) - gradient.min(1)).sum()
    return x.min() >= 0 and np.allclose(x.sum(1), 1) and gap < 2e-3


def with_masked_action(data):
    def pad(x):
        return np.pad(x, ((0, 0), (0, 1)))

    return jax.tree.map(pad, data) | {"mask": np.tile(np.arange(5) < 4, (2, 1))}


def game_is_solved(data, solution):
    row, column = solution.x
    return (data["payoff"] @ column).max() - (row @ data["payoff"]).min() < 1e-3


def no_player_gains(data, solution):
    (row, column), table = solution.x, data["potential"]
    return (
        max((table @ column).max(), (row @ table).max()) < row @ table @ column + 1e-3
    )


def validation_loss(x, y, rows, targets):
    return ((rows[0] @ y - targets[0]) ** 2).mean()


def training_loss(x, y, rows, targets):
    return ((rows[1] @ y - targets[1]) ** 2).mean() + (x**2 + 1) @ y**2


def minibatch(key, rows, targets):
    chosen = jax.random.randint(key, (4,), 0, rows.shape[1])
    return rows[:, chosen], targets[:, chosen]


def bilevel(max_steps=5, **arguments):
    return solvers.solve_bilevel(**{"num_steps": max_steps} | arguments)


CASES = [
    Transformation(
        name="optimizers.regret_matching",
        factory=optimizers.regret_matching,
        settings={"discount": 0.1, "initial_regret": 0.01},
        static_args=("plus", "predictive"),
        refused=(("learning_rate", 1.5), ("discount", 1.0), ("initial_regret", -1.0)),
    ),
    Function(
        name="solvers.kkt_gap",
        fn=solvers.kkt_gap,
        data=lambda rng: {
            "gradient": rng.normal(size=(2, 4)),
            "x": rng.dirichlet(np.ones(4), 2),
        },
        integers=("gradient",),
        wrong={"gradient": np.ones(4), "x": 1.0, "mask": np.ones((2, 4))},
        loss=lambda gap: gap,
        wrt=("gradient", "x"),
        padded=with_masked_action,
    ),
    Solver(
        name="solvers.minimize_on_simplices",
        fn=solvers.minimize_on_simplices,
        data=lambda rng: {
            "x0": rng.uniform(size=(2, 4)),
            "args": (rng.uniform(-0.3, 1, (2, 4)), rng.uniform(1, 2, (2, 4))),
        },
        static={"f": distance},
        integers=("x0",),
        wrong={
            "x0": 1.0,
            "mask": np.ones(3, bool),
            "discount": 1.0,
            "plus": 1,
            "init": 1,
            "linear_solver": optax.sgd,
            "f": lambda x, *args: x,
        },
        loss=lambda solution: solution.value + (solution.x**2).sum(),
        wrt=("args",),
        padded=with_masked_action,
        is_optimal=distance_is_least,
        rescaled=lambda data, c: (
            data | {"args": (data["args"][0], c * data["args"][1])}
        ),
    ),
    Solver(
        name="solvers.solve_potential_game",
        fn=solvers.solve_potential_game,
        data=lambda rng: {"potential": rng.normal(size=(3, 2))},
        integers=("potential",),
        wrong={"potential": 1.0, "x0": ([1, 0], [1, 0])},
        loss=lambda solution: solution.value,
        wrt=("potential",),
        is_optimal=no_player_gains,
        rescaled=lambda data, c: {"potential": c * data["potential"]},
        exempt={"E6": "a table has no weights; an action is left out by slicing"},
    ),
    Solver(
        name="solvers.solve_zero_sum_game",
        fn=solvers.solve_zero_sum_game,
        data=lambda rng: {
            "payoff": np.eye(3, 4) - rng.uniform(0, 0.3, (3, 4)) + [0, 0, 0, 1]
        },
        integers=("payoff",),
        wrong={"payoff": np.ones(3)},
        loss=lambda solution: solution.value + (solution.x[0] ** 2).sum(),
        wrt=("payoff",),
        is_optimal=game_is_solved,
        rescaled=lambda data, c: {"payoff": c * data["payoff"]},
        exempt={"E6": "a table has no weights; an action is left out by slicing"},
    ),
    Solver(
        name="solvers.solve_bilevel",
        fn=bilevel,
        data=lambda rng: {
            "x0": rng.uniform(size=3),
            "y0": rng.normal(size=3),
            "args": (rng.normal(size=(2, 6, 3)), rng.normal(size=(2, 6))),
            "key": rng.integers(2**32, size=2, dtype=np.uint32),
            "nu": 0.1,
            "inner_optimizer": 0.05,
        },
        static={
            "f": validation_loss,
            "inner_fn": training_loss,
            "sample_fn": minibatch,
        },
        integers=("x0", "y0"),
        wrong={
            "nu": 0.0,
            "order": 0,
            "inner_optimizer": optax.adam,
            "key": None,
            "init": 1,
            "inner_fn": lambda x, y, *args: y,
            "sample_fn": lambda key, *args: args[0],
        },
        loss=lambda solution: solution.value,
        wrt=(),
        tolerance=1e-4,
        tolerances=(),
        settings={"nu": 0.0, "inner_optimizer": -1.0},
        exempt={
            "E6": NO_ROOT,
            "S1": "it has a budget, and no optimality test",
            "S2": "nu and the inner rate are in the objectives' units",
            "S4": NO_ROOT,
            "S6": NO_ROOT,
            "S7": "a warm start spends the whole budget; tests/solvers has the rest",
            "S8": "its rates are in the unknowns' units, and it only says FINISHED",
        },
    ),
]

"""Solvers that certify a gap, on problems whose optimum is known by construction.

A gap of rtol leaves x an error of about its root, in each block's own units.
"""

import itertools

import jax
import jax.numpy as jnp
import numpy as np

from jaxopt_suite import Status, sets, solvers
from tests.fuzz.harness import Family

N = 4


def is_solved(status):
    assert status in (Status.SOLVED, Status.STALLED, Status.MAX_STEPS), Status(
        status
    ).name
    return status == Status.SOLVED


def assert_near(name, found, expected, most):
    error = abs(found - expected).max()
    assert error <= most, f"{name} is off by {error:.3g} > {most:.3g}"


def bowls(rng):
    """Returns the Hessians of two independent blocks."""
    roots = rng.normal(size=(2, N, N)) / 2
    return roots @ roots.transpose(0, 2, 1) + np.eye(N)


def bowl_value(u, data, targets):
    offsets = u - targets
    each = jnp.einsum("bi,bij,bj->b", offsets, data["hessians"], offsets)
    return (data["weights"] * (each / 2 + data["floor"])).sum()


def draw_bowls(rng, units, optimum, slopes):
    """The gradient at the optimum is `slopes`. The second block is the large one."""
    hessians = bowls(rng)
    return {
        "hessians": hessians,
        "targets": optimum - np.linalg.solve(hessians, slopes[..., None])[..., 0],
        "change": rng.normal(size=(2, N)),
        # Rows have no meaning here, so one factor scales the objective.
        "weights": units.rows() * np.array([1, units.block()]),
        "floor": np.array(rng.choice([0.0, 1.0])),
    }


def moved_optimum(data, block, directions):
    """The optimum's derivative, where it is free to move along these columns."""
    hessian = data["hessians"][block].astype(float)
    pull = directions.T @ hessian @ data["change"][block]
    return directions @ np.linalg.solve(directions.T @ hessian @ directions, pull)


def judge_bowls(data, truth, u, du, rtol, blur=0):
    for block, (optimum, directions) in enumerate(truth):
        assert_near("x", u[block], optimum, 8 * rtol**0.5 + blur)
        if np.isnan(du[block]).any():
            return False
        expected = moved_optimum(data, block, directions)
        assert_near("the derivative", du[block], expected, 8 * rtol**0.5 + blur)
    return True


def gap_rtol(x):
    return max(np.finfo(x.dtype).eps ** 0.5, 1e-6)


def in_units(rng, units, data):
    return data | {"units": units.unknowns((2, N)), "origin": units.origin((2, N))}


def with_derivative(solve_fn):
    def solve(data):
        def point(targets):
            found = solve_fn(data, targets)
            return found.x, found.status

        return jax.jvp(point, (data["targets"],), (data["change"],), has_aux=True)

    return solve


def plain(data, x):
    return x.reshape(2, N) / data["units"] - data["origin"]


def judge_in_units(data, truth, found):
    x, dx, status = found
    if not is_solved(status):
        return False
    blur = 64 * np.finfo(x.dtype).eps * abs(data["origin"]).max()
    du = dx.reshape(2, N) / data["units"]
    return judge_bowls(data, truth, plain(data, x), du, gap_rtol(x), blur)


def draw_box(rng, units, dtype):
    sides = rng.integers(-1, 2, (2, N))
    optimum = np.where(sides, sides, rng.uniform(-0.6, 0.6, (2, N)))
    data = draw_bowls(rng, units, optimum, -sides * rng.uniform(0.5, 2, (2, N)))
    truth = [(u, np.eye(N)[:, s == 0]) for u, s in zip(optimum, sides, strict=True)]
    return in_units(rng, units, data), truth


@with_derivative
def solve_box(data, targets):
    low, mid, high = (
        (data["units"] * (data["origin"] + s)).ravel() for s in (-1, 0, 1)
    )
    return solvers.frank_wolfe(
        lambda x: bowl_value(plain(data, x), data, targets), sets.Box(low, high), mid
    )


def draw_free(rng, units, dtype):
    optimum = rng.uniform(-1, 1, (2, N))
    data = draw_bowls(rng, units, optimum, np.zeros((2, N)))
    return in_units(rng, units, data), [(u, np.eye(N)) for u in optimum]


@with_derivative
def solve_free(data, targets):
    return solvers.primal_dual_descent(
        lambda x: bowl_value(plain(data, x), data, targets),
        data["units"] * data["origin"],
        radius=jnp.linalg.norm(data["units"]),
    )


def draw_simplices(rng, units, dtype):
    """Probabilities have no units, so the losses change: by an offset, and by making
    an action that is not played far worse."""
    played = np.stack([rng.permutation(N) < rng.integers(1, N + 1) for _ in range(2)])
    optimum = played * rng.uniform(1, 2, (2, N))
    optimum /= optimum.sum(1, keepdims=True)
    data = draw_bowls(rng, units, optimum, ~played * rng.uniform(0.5, 2, (2, N)))
    worse = ~played * np.maximum(units.unknowns((2, N)) - 1, 0)
    columns = [np.eye(N)[:, used] for used in played]
    truth = [(u, c[:, 1:] - c[:, :1]) for u, c in zip(optimum, columns, strict=True)]
    return data | {"prices": worse + units.origin((2, 1))}, truth


def on_simplices(data, targets):
    def f(x):
        x = jnp.stack(x) if isinstance(x, tuple) else x
        return bowl_value(x, data, targets) + data["weights"] @ (
            data["prices"] * x
        ).sum(1)

    return f


@with_derivative
def solve_simplices(data, targets):
    start = jnp.ones_like(data["change"])
    return solvers.minimize_on_simplices(on_simplices(data, targets), start)


def judge_simplices(data, truth, found):
    x, dx, status = found
    eps = np.finfo(x.dtype).eps
    blur = 64 * eps * abs(data["prices"].min(1)).max()
    return is_solved(status) and judge_bowls(data, truth, x, dx, eps**0.5, blur)


def solve_product(data):
    found = solvers.frank_wolfe(
        on_simplices(data, data["targets"]),
        sets.Product((sets.Simplex(), sets.Simplex())),
        tuple(jnp.full_like(data["change"], 1 / N)),
    )
    return jnp.stack(found.x), found.status


def judge_product(data, truth, found):
    x, status = found
    if solved := is_solved(status):
        assert_near("x", x, np.stack([u for u, _ in truth]), 8 * gap_rtol(x) ** 0.5)
    return solved


def draw_game(rng, units, dtype):
    """A game with a known equilibrium, and one more action for each player.

    Strategies have no units. The payoffs are scaled and shifted, and the large block is
    those two actions, which are terrible.
    """
    size = rng.integers(1, N + 1)
    row, column = np.pad(rng.uniform(1, 2, (2, size)), ((0, 0), (0, N + 1 - size)))
    row, column = row / row.sum(), column / column.sum()
    payoff = rng.normal(size=(N + 1, N + 1)) / 2 + 2 * np.eye(N + 1)
    margins = np.where(row > 0, 0, rng.uniform(0.5, 1, (2, N + 1)))
    margins[:, -1] *= units.block()
    payoff -= (payoff @ column)[:, None]
    payoff += margins[1] - row @ payoff - margins[0][:, None]
    data = {"targets": payoff + units.origin(), "change": rng.normal(size=payoff.shape)}
    scale = units.rows()
    return {name: scale * x for name, x in data.items()}, (row, column, scale)


def judge_game(data, truth, found):
    (*x,), (*dx,), status = found
    if not is_solved(status):
        return False
    *optimum, scale = truth
    eps, size = np.finfo(x[0].dtype).eps, (optimum[0] > 0).sum()
    payoff, change = (
        data[k].astype(float)[:size, :size] / scale for k in ("targets", "change")
    )
    error = 16 * (eps**0.5 + eps * abs(payoff).max())
    payoff = payoff - payoff.mean()
    for player, (a, da) in enumerate([(payoff.T, change.T), (payoff, change)]):
        system = np.block([[a, np.ones((size, 1))], [np.ones(size), 0]])
        condition, own = np.linalg.cond(system), optimum[player]
        assert_near("x", x[player], own, error * condition)
        if np.isnan(dx[player]).any():
            return False
        expected = np.linalg.solve(system, np.r_[-da @ own[:size], 0])[:-1]
        expected = np.pad(expected, (0, N + 1 - size))
        assert_near("the derivative", dx[player], expected, error * condition**2)
    return True


def draw_potential(rng, units, dtype):
    """As `draw_game`, with one terrible action."""
    table = rng.normal(size=(3, 3, 3))
    table[0] -= units.block() - 1
    scale = units.rows()
    return {"table": scale * (table + units.origin())}, scale


def solve_potential(data):
    found = solvers.solve_potential_game(data["table"])
    return found.x, found.status


def judge_potential(data, scale, found):
    x, status = found
    if solved := is_solved(status):
        eps, table = np.finfo(x[0].dtype).eps, data["table"].astype(float) / scale
        most = 8 * (eps**0.5 + eps * abs(table[1:]).max())
        table = table - table[1:].mean()
        for player, own in enumerate(x):
            first, second = (y for i, y in enumerate(x) if i != player)
            payoffs = np.moveaxis(table, player, 0) @ second @ first
            assert_near("a best reply", payoffs.max(), payoffs @ own, most)
    return solved


def draw_cover(rng, units, dtype):
    """Choices are 0 or 1, and have no units or origin. The targets' weights and the
    costs have. A subset is judged by its value, as many are often equally good."""
    weights = units.rows(6) * np.r_[np.ones(5), units.block()]
    chances = rng.uniform(size=(6, 7)) * (rng.uniform(size=(6, 7)) < 0.4)
    chances = np.ceil(chances) if rng.integers(2) else chances
    costs = units.unknowns() * rng.integers(1, 5, 7)
    limit = np.array(costs.sum() * rng.integers(20, 70) / 101)
    return {"p": chances, "weights": weights, "costs": costs, "limit": limit}, None


def solve_cover(data):
    found = solvers.maximize_submodular(
        solvers.probabilistic_coverage(data["p"], weights=data["weights"]),
        sets.Knapsack(data["costs"], data["limit"]),
        key=jax.random.key(0),
    )
    return found.x, found.upper_bound, found.status


def judge_cover(data, _, found):
    x, bound, status = found
    assert status in (Status.SOLVED, Status.FINISHED, Status.MAX_STEPS)
    p, weights, costs = (data[k].astype(float) for k in ("p", "weights", "costs"))
    subsets = np.array([x, *itertools.product([False, True], repeat=len(x))])
    values = (1 - (1 - p * subsets[:, None]).prod(2)) @ weights
    feasible = subsets @ costs <= data["limit"]
    best, slack = values[feasible].max(), 1 - 16 * np.finfo(bound.dtype).eps
    assert feasible[0], "over the budget"
    assert bound >= slack * best, f"the bound {bound} is under the optimum {best}"
    near = values[0] >= slack * (1 - 1e-3) * best
    assert near or status != Status.SOLVED, f"SOLVED at {values[0]} of {best}"
    return near


def family(name, draw, solve, judge, floor, contract=True):
    floor = dict(zip(("float32", "float64"), floor, strict=True))
    return Family(
        name=f"solvers.{name}",
        draw=draw,
        solve=jax.jit(solve),
        judge=judge,
        floor=floor,
        contract=contract,
        batch=None,  # a batch would wait for its slowest problem
    )


FAMILIES = [
    family("frank_wolfe:box", draw_box, solve_box, judge_in_units, (0.75, 0.98)),
    family(
        "frank_wolfe:simplices",
        draw_simplices,
        solve_product,
        judge_product,
        (0.85, 0.9),
        False,
    ),
    family(
        "primal_dual_descent:bowls", draw_free, solve_free, judge_in_units, (0.35, 0.15)
    ),
    family(
        "minimize_on_simplices:bowls",
        draw_simplices,
        solve_simplices,
        judge_simplices,
        (0.95, 0.95),
    ),
    family(
        "solve_zero_sum_game:planted",
        draw_game,
        with_derivative(lambda _, payoff: solvers.solve_zero_sum_game(payoff)),
        judge_game,
        (0.75, 0.75),
    ),
    family(
        "solve_potential_game:random",
        draw_potential,
        solve_potential,
        judge_potential,
        (0.75, 0.75),
        False,
    ),
    family(
        "maximize_submodular:coverage",
        draw_cover,
        solve_cover,
        judge_cover,
        (0.93, 0.93),
        False,
    ),
]

"""A mass on a spring with soft limits and a cost on changes, in odd units.

Clarabel solves it with explicit slacks. It goes to the one QP and, with a term that
hides its linearity, to the SQP. The last state and input form the independent block.
"""

import functools

import clarabel
import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse

from jaxopt_suite import Status, control
from tests.fuzz.families.control import STEP, T, allowed_error, family, odd_units
from tests.fuzz.families.nlp import HONEST


def spring(x, u, data, xp=jnp):
    speed = x[1] + STEP * (u[0] - data["stiffness"] * x[0])
    return xp.stack([x[0] + STEP * speed, speed, x[2] + u[1]])


def by_clarabel(data, change=0.0):
    """Returns the inputs and the value, or None. x0 and the prices move by `change`."""
    # Each state as a row on (u, 1).
    x, rows = np.outer(np.r_[data["x0"] + change, 0], np.eye(T + 1)[-1]), []
    for u in np.eye(T, T + 1):
        x = spring(x, [u, 0 * u], data, np)
        rows.append(x[:2])
    (position, speed), one = np.swapaxes(rows, 0, 1), np.eye(T + 1)[-1]
    inputs = np.eye(T, T + 1)
    changes = inputs - np.r_[[data["last"] * one], inputs[:-1]]
    squares = np.r_[position - data["goal"] * one, 0.3 * inputs, changes]
    limits = [
        (position - data["wall"] * one, 0),
        (np.r_[speed, -speed] - data["limit"] * one, 1),
        (np.r_[speed[-1:], -speed[-1:]], 2),
    ]
    price = np.concatenate([[data["price"][k]] * len(x) for x, k in limits])
    G, soft = np.concatenate([x for x, _ in limits]), np.isfinite(price)
    slacks, price = np.eye(len(G))[:, soft], price[soft] * (1 + change)
    count = T + len(price)
    A = np.r_[np.c_[G[:, :T], -slacks], np.eye(T, count), -np.eye(count)]
    b = np.r_[-G[:, T], np.ones(2 * T), 0 * price]
    gram, settings = squares.T @ squares, clarabel.DefaultSettings()
    settings.verbose, settings.tol_feas = False, 1e-13
    settings.tol_gap_abs = settings.tol_gap_rel = 1e-14
    P = scipy.sparse.csc_matrix(np.triu(np.pad(2 * gram[:T, :T], (0, len(price)))))
    cones, q = [clarabel.NonnegativeConeT(len(b))], np.r_[2 * gram[T, :T], price]
    A = scipy.sparse.csc_matrix(A)
    found = clarabel.DefaultSolver(P, q, A, b, cones, settings).solve()
    if "Solved" not in str(found.status):
        return None
    return np.r_[found.x[:T], found.obj_val + gram[T, T]]


def draw(rng, units, dtype):
    """Draws until the answer is smooth nearby, or the hard rows clearly conflict."""
    while True:
        price = np.where(rng.random(3) < 0.25, np.inf, 10 ** rng.uniform(-1.5, 3, 3))
        price[rng.random(3) < 0.05] = 0
        data = {"x0": rng.normal(size=2) * 0.7, "price": price}
        data |= {"stiffness": rng.uniform(-0.3, 1), "last": rng.uniform(-1, 1)}
        data |= {"goal": 2 * rng.normal(), "wall": rng.normal() + 0.5}
        data |= {"limit": rng.uniform(0.1, 1)}
        found = [by_clarabel(data, x) for x in (-2e-2, 0, 2e-2)]
        if all(x is None for x in found):
            truth = None
            break
        if any(x is None for x in found):
            continue
        below, at, above = found
        near = [by_clarabel(data, x) for x in (-1e-3, 1e-3)]
        if abs(below + above - 2 * at)[:T].max() < 1e-7:
            truth = at, (near[1] - near[0]) / 2e-3
            break
    odd = odd_units(rng, units, 3, 2)
    return {name: np.array(x) for name, x in data.items()} | odd, truth


def solve(data, hidden):
    (x_unit, u_unit), (x_shift, u_shift) = (
        jnp.split(data[name], [3]) for name in ("unit", "shift")
    )

    def plain(x, u=u_shift):
        return (x - x_shift) / x_unit, (u - u_shift) / u_unit

    def tracking(x):
        return (plain(x)[0][0] - data["goal"]) ** 2

    def cost(x, u, t):
        _, v = plain(x, u)
        found = (t > 0) * tracking(x) + 0.09 * v[0] ** 2 + data["block"] * v[1] ** 2
        return found + 0 * jnp.sin(v[0]) if hidden else found

    def run(change):
        price, rows = (
            data["price"] + jnp.nan_to_num(data["price"], posinf=0) * change,
            data["rows"],
        )
        limit = x_unit * jnp.array([jnp.inf, 1, jnp.inf]) * data["limit"]
        found = control.solve_ocp(
            lambda x, u, t: x_shift + x_unit * spring(*plain(x, u), data),
            cost,
            x_shift + x_unit * jnp.append(data["x0"] + change, 0),
            jnp.tile(u_shift, (T, 1)),
            terminal_cost_fn=lambda x: (
                tracking(x) + data["block"] * (plain(x)[0][2] - 7) ** 2
            ),
            rate_cost_fn=lambda du, t: (du[0] / u_unit[0]) ** 2,
            last_input=u_shift + u_unit * data["last"],
            state_ineq_fn=lambda x, t: rows[0] * (plain(x)[0][0] - data["wall"]),
            terminal_eq_fn=lambda x: rows[1] * plain(x)[0][1],
            lb=u_shift - u_unit * jnp.array([1, 5]),
            ub=u_shift + u_unit * jnp.array([1, 5]),
            state_lb=x_shift - limit,
            state_ub=x_shift + limit,
            penalty={
                "state_ineq": price[0] / rows[0],
                "state_box": price[1] / x_unit,
                "terminal_eq": price[2] / rows[1],
            },
        )
        return (found.x.inputs, found.value), (found.status, found.steps)

    zero = jnp.zeros_like(data["block"])
    return jax.jvp(run, (zero,), (zero + 1,), has_aux=True)


def judge(data, truth, found):
    (u, value), (slope, value_slope), (status, _) = found
    if status in HONEST:
        return False
    expected = Status.INFEASIBLE if truth is None else Status.SOLVED
    assert status == expected, f"{Status(status).name} for {expected.name}"
    if truth is None:
        return True
    (best, slopes), unit = truth, data["unit"][3:]
    allowed = allowed_error(data, u.dtype, 100) + 1e-6
    error = abs((u - data["shift"][3:]) / unit - np.c_[best[:T], np.ones(T)]).max()
    assert error <= allowed, f"u is off by {error:.1e}"
    error = abs(slope / unit - np.c_[slopes[:T], np.zeros(T)]).max()
    assert error <= 100 * allowed, f"slope off by {error:.1e}"
    # The block's part of the value is 7 times its weight.
    size = (1 + np.nan_to_num(data["price"], posinf=0).max()) * 10 + 7 * data["block"]
    error = abs(value - 7 * data["block"] - best[T]) / size
    assert error <= allowed, f"value off by {error:.1e}"
    error = abs(value_slope - slopes[T]) / size
    assert error <= 100 * allowed, f"the value's slope is off by {error:.1e}"
    return True


FAMILIES = [
    x
    for label, hidden in (("one QP", False), ("the SQP", True))
    for x in family(
        f"solve_ocp: soft limits, by {label}",
        draw,
        functools.partial(solve, hidden=hidden),
        judge,
        contract=False,
    )
]

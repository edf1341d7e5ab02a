"""Nonlinear programs, written in plain units and handed over in odd ones.

Each has four unknowns, one equality and three inequalities, of which some may be void.
Two more unknowns and a row form the independent block.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.optimize

from jaxopt_suite import Status, control
from tests.fuzz.harness import Family

N, ROWS = 4, 4
HONEST = Status.STALLED, Status.MAX_STEPS
RTOL = {"float32": 1e-4, "float64": 1e-8}


class Truth(NamedTuple):
    status: Status = Status.SOLVED
    minima: np.ndarray | None = None  # each local one, as a row
    slopes: np.ndarray | None = None  # their derivatives in `tilt`
    condition: float = 1.0  # how much an error in the data moves them


def definite(rng, condition):
    basis = np.linalg.qr(rng.normal(size=(N, N)))[0]
    return basis * condition ** rng.uniform(-1, 0, N) @ basis.T


def sensitivity(hessian, active, tilt):
    """The derivative of a minimum as `t * tilt @ z` is added, and its condition."""
    zeros = np.zeros((len(active),) * 2)
    inverse = np.linalg.inv(np.block([[hessian, active.T], [active, zeros]]))[:N]
    return -inverse[:, :N] @ tilt, max(np.linalg.norm(inverse, 2), 1)


def plain(start, tilt, lb=-np.inf, ub=np.inf, **own):
    lb, ub = (np.broadcast_to(x, N).astype(float) for x in (lb, ub))
    return {"start": start, "tilt": tilt, "lb": lb, "ub": ub} | own


def family(label, draw_plain, functions, floor, contract=False):
    """`functions(z, data)` returns the objective and the rows, the equality first."""

    def draw(rng, units, dtype):
        data, truth = draw_plain(rng)
        unit, origin, block = units.unknowns(N + 2), units.origin(N + 2), units.block()
        if rng.integers(2):  # the block's unknowns are large, and not only its cost
            unit[N:], block = unit[N:] * block, block**2
        for name, rest in (
            ("start", rng.normal(size=2)),
            ("lb", -np.inf),
            ("ub", np.inf),
        ):
            data[name] = unit * (np.r_[data[name], rest * np.ones(2)] + origin)
        odd = {"unit": unit, "shift": unit * origin, "rows": units.rows(ROWS + 1)}
        return data | odd | {"block": np.array(block)}, truth

    def solve(data):
        def both(x, t):
            z = (x - data["shift"]) / data["unit"]
            value, rows = functions(z[:N], data)
            value += t * data["tilt"] @ z[:N] + data["block"] * ((z[N:] - 1) ** 2).sum()
            return value, data["rows"] * jnp.append(rows, z[N:].sum() - 1)

        def run(start, t):
            found = control.solve_nlp(
                lambda x: both(x, t)[0],
                start,
                eq_fn=lambda x: both(x, t)[1][0],
                ineq_fn=lambda x: both(x, t)[1][1:],
                lb=data["lb"],
                ub=data["ub"],
            )
            return found.x, (found.status, found.steps)

        def once(start, _):
            zero = jnp.zeros_like(data["block"])
            x, slope, rest = jax.jvp(
                lambda t: run(start, t), (zero,), (zero + 1,), has_aux=True
            )
            return x, (x, slope, *rest)

        return jax.lax.scan(once, data["start"], length=2)[1]  # and a restart

    def judge(data, truth, found):
        x, slopes, status, _ = found
        name, dtype = Status(status[0]).name, x.dtype
        if status[0] in HONEST:
            return False
        assert status[0] == truth.status, f"{name} for {truth.status.name}"
        if truth.status != Status.SOLVED:
            return True
        unit = data["unit"].astype(float)
        z = (x.astype(float) - data["shift"]) / unit
        rounding = np.finfo(dtype).eps * (10 + abs(data["shift"] / unit).max())
        allowed = 10 * RTOL[dtype.name] + 4 * rounding * truth.condition
        nearest = abs(truth.minima - z[0, :N]).max(1).argmin()
        expected = np.r_[truth.minima[nearest], 0.5, 0.5]
        errors = (abs(z - expected) / np.maximum(abs(expected), 1)).max(1)
        assert errors[0] <= allowed, f"x is off by {errors[0]:.1e}"
        assert status[1] in (Status.SOLVED, *HONEST), f"restart: status {status[1]}"
        assert status[1] in HONEST or errors[1] <= allowed, "a restart moved away"
        if truth.slopes is not None:
            expected = np.r_[truth.slopes[nearest], 0, 0]
            error = abs(slopes[0] / unit - expected).max() / max(abs(expected).max(), 1)
            assert error <= 10 * allowed * truth.condition, f"slope off by {error:.1e}"
        return True

    return Family(
        name=f"control.solve_nlp: {label}",
        draw=draw,
        solve=solve,
        judge=judge,
        floor=dict(zip(("float32", "float64"), floor, strict=True)),
        contract=contract,
    )


def curved(z, data):
    """Convex, with an exponential in the objective and balls or planes as rows."""
    w = z - data["centre"]
    value = data["q"] @ w + w @ data["P"] @ w / 2 + data["exp"] @ (jnp.exp(w) - w)
    return value, data["G"] @ w + data["bend"] * (w @ w) / 2 - data["slack"]


def draw_curved(rng, linear=False, price=1.0, distance=1.0):
    centre, tilt = rng.normal(size=N) * (rng.random(N) < 0.8), rng.normal(size=N)
    while True:  # rows 4 to 7 are the bounds
        G = np.r_[rng.normal(size=(ROWS, N)), np.diag(rng.choice([-1.0, 1.0], N))]
        count = N - 1 if linear else rng.integers(N - 1)
        active = np.isin(np.arange(8), [0, *rng.choice(range(1, 8), count, False)])
        active[-1] |= price > 1
        if np.linalg.svd(G[active])[1].min() > 0.2:
            break
    y = active * rng.uniform(0.3, 2, 8)
    y[-1] *= price
    slack = ~active * rng.uniform(0.3, 3, 8)
    slack[ROWS:] *= np.where(active[ROWS:], 1, rng.choice([1, 1e3, np.inf], N))
    bend = np.r_[0, rng.uniform(size=3)] * rng.integers(2, size=ROWS) * (not linear)
    P, exp = (x * (not linear) for x in (definite(rng, 30), rng.uniform(0, 0.5, N)))
    exp = exp * (distance == 1)
    side = np.diag(G[ROWS:])
    bound = centre + side * slack[ROWS:]
    hessian = P + np.diag(exp + y[:ROWS] @ bend)
    slope, condition = sensitivity(hessian, G[active], tilt)
    data = plain(
        rng.choice([0, 1], p=[0.3, 0.7]) * (centre + distance * rng.normal(size=N)),
        tilt,
        np.where(side < 0, bound, -np.inf),
        np.where(side > 0, bound, np.inf),
        centre=centre,
        q=-y @ G,
        P=P,
        exp=exp,
        G=G[:ROWS],
        bend=bend,
        slack=slack[:ROWS],
    )
    return data, Truth(Status.SOLVED, centre[None], slope[None], condition)


def rayleigh(z, data):
    return z @ data["P"] @ z / 2, jnp.array([z @ z - 1, -1, -1, -1]) / 2


def draw_rayleigh(rng):
    """The start is any point, the centre, or a saddle or the maximum on the sphere."""
    basis = np.linalg.qr(rng.normal(size=(N, N)))[0] if rng.integers(2) else np.eye(N)
    values = np.cumsum(rng.uniform(0.3, 1, N)) + rng.normal()
    P, tilt, least = basis * values @ basis.T, rng.normal(size=N), basis[:, 0]
    start = rng.choice([rng.normal(size=N), np.zeros(N), *basis.T[1:]])
    slope, condition = sensitivity(P - values[0] * np.eye(N), least[None], tilt)
    truth = Truth(Status.SOLVED, np.stack([least, -least]), [slope] * 2, condition)
    return plain(start, tilt, P=P), truth


def product(z, data):
    """The largest product of two or three sides, with the others drawn to 1."""
    value = -jnp.where(data["sides"], z, 1).prod() + ~data["sides"] @ (z - 1) ** 2
    return value, jnp.array([0, data["cost"] @ z - data["sides"].sum(), -1, -1])


def draw_product(rng):
    sides = np.arange(N) < rng.integers(2, 4)
    cost = sides * rng.uniform(0.5, 2, N)
    best = 1 / np.where(sides, cost, 1)
    start = rng.choice([np.zeros(N), 1.0 * ~sides, rng.uniform(size=N)])
    data = plain(start, np.zeros(N), 0, sides=sides, cost=cost)
    return data, Truth(Status.SOLVED, best[None], condition=4)


def returns(z, data):
    """Concave returns on a budget, whose slopes are infinite at the bounds."""
    return -data["gain"] @ z ** data["power"], jnp.array([z.sum() - N, -1, -1, -1])


def draw_returns(rng):
    best, power = 0.02 + 0.98 * N * rng.dirichlet(np.ones(N)), rng.uniform(0.2, 0.8, N)
    tilt, hessian = rng.normal(size=N), np.diag((1 - power) / best)
    slope, condition = sensitivity(hessian, np.ones((1, N)), tilt)
    gain = best ** (1 - power) / power
    data = plain(np.ones(N), tilt, 0, N, gain=gain, power=power)
    return data, Truth(Status.SOLVED, best[None], slope[None], condition)


def fit(z, data):
    """A robust regression with large residuals, so its gradient hides its terms."""
    residuals = data["A"] @ z - data["b"]
    return jnp.sqrt(1 + residuals**2).sum(), jnp.array([0.0, -1, -1, -1])


def draw_fit(rng):
    A, tilt = rng.normal(size=(12, N)), rng.normal(size=N)
    b = rng.normal(size=12)

    def derivatives(z):
        root = np.hypot(1, A @ z - b)
        return (A @ z - b) / root @ A, A.T / root**3 @ A

    least = scipy.optimize.minimize(lambda z: np.hypot(1, A @ z - b).sum(), np.zeros(N))
    best = scipy.optimize.root(derivatives, least.x, jac=True, tol=1e-14).x
    slope, condition = sensitivity(derivatives(best)[1], np.zeros((0, N)), tilt)
    moved = best * rng.integers(2, size=N)  # some entries of the minimum are 0
    data = plain(3 * rng.normal(size=N), tilt, A=A, b=b - A @ (best - moved))
    return data, Truth(Status.SOLVED, moved[None], slope[None], condition)


def draw_conflict(rng):
    """A ball is empty, or misses a half-space or another ball, or two planes do."""
    data, _ = draw_curved(rng)
    normal, kind = rng.normal(size=N), rng.integers(4)
    normal, gap = normal / np.linalg.norm(normal), 10 ** rng.uniform(-1, 1)
    data["G"][1:3] = normal * (kind > 0), -normal
    data["bend"][1:3] = kind < 3, kind == 2
    # The sum of the two rows is then at least the gap.
    data["slack"][1:3] = -gap, 0
    if rng.integers(2):
        data["q"] *= 0
    return data, Truth(Status.INFEASIBLE)


def draw_ray(rng):
    """The objective falls along a ray, for ever or up to a distant wall or minimum."""
    data, _ = draw_curved(rng)
    kind, far = rng.integers(4), 10 ** rng.uniform(3, 9)
    others = np.arange(N) > 0
    data["P"] *= np.outer(others, others)
    data["G"][:, 0], data["q"][0], data["exp"], data["bend"] = 0, -1, *np.zeros((2, N))
    data["G"][1:], data["slack"][1:] = 0, 1
    data["lb"][:], data["ub"][:], data["tilt"] = -np.inf, np.inf, np.zeros(N)
    if kind == 0:
        return data, Truth(Status.UNBOUNDED)
    slope, condition = sensitivity(
        data["P"] + np.diag(~others), data["G"][:1], data["q"]
    )
    best = data["centre"] + np.r_[far, slope[1:]]
    if kind == 1:
        data["ub"][0] = best[0]
    elif kind == 2:
        data["G"][1, 0], data["slack"][1] = 1, far
    else:
        data["P"][0, 0] = 1 / far
    return data, Truth(Status.SOLVED, best[None], condition=condition)


def quadratic(z, data):
    w = z - data["centre"]
    return data["q"] @ w + w @ data["P"] @ w / 2, data["G"] @ w - data["slack"]


def far_curved(z, data):
    w = z - data["centre"]
    value, rows = quadratic(z, data)
    return value, rows + data["bend"] * (w @ w) / 2


FAMILIES = [
    family("convex", draw_curved, curved, (0.97, 0.99), contract=True),
    family("linear", lambda rng: draw_curved(rng, True), quadratic, (0.97, 0.99)),
    family(
        "a high price at a bound",
        lambda rng: draw_curved(rng, price=10 ** rng.uniform(3, 8)),
        curved,
        (0.9, 0.99),
    ),
    family(
        "a far start",
        lambda rng: draw_curved(rng, distance=10 ** rng.uniform(1, 4)),
        far_curved,
        (0.97, 0.99),
    ),
    family("saddles on a sphere", draw_rayleigh, rayleigh, (0.97, 0.99)),
    family("saddles in a corner", draw_product, product, (0.97, 0.99)),
    family("concave returns", draw_returns, returns, (0.97, 0.99)),
    family("a robust fit", draw_fit, fit, (0.97, 0.99)),
    family("conflicting rows", draw_conflict, curved, (0.97, 0.99)),
    family("a long ray", draw_ray, quadratic, (0.97, 0.99)),
]

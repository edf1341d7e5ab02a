"""Control problems, written in plain units and handed over in odd ones.

The last state and the last input form the independent block.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import scipy.optimize

from jaxopt_suite import Status, control
from tests.fuzz.families.nlp import HONEST, RTOL
from tests.fuzz.harness import Family

T, STEP = 6, 0.4


def odd_units(rng, units, states, inputs):
    count = states + inputs
    unit, block = units.unknowns(count), units.block()
    if rng.integers(2):  # the block's unknowns are large, and not only its cost
        unit[[states - 1, -1]] *= block
        block = block**2
    odd = {"unit": unit, "shift": unit * units.origin(count), "rows": units.rows(2)}
    return odd | {"block": np.array(block), "T": np.zeros(T)}


def allowed_error(data, dtype, condition):
    rounding = np.finfo(dtype).eps * (10 + abs(data["shift"] / data["unit"]).max())
    return 10 * RTOL[dtype.name] + 4 * rounding * condition


def swing(x, u, data, xp=jnp):
    """A pendulum with two inputs, and a store that the third one fills."""
    speed = x[1] + STEP * (u[0] - data["gravity"] * xp.sin(x[0]))
    return xp.stack([x[0] + STEP * (speed + u[1] / 2), speed, x[2] + u[2]])


def draw_pendulum(rng, units, dtype, reachable=True):
    """Chooses a plan and its multipliers, and the linear costs that make it optimal."""
    while True:
        data = {"gravity": np.array(rng.uniform(0, 1) * rng.integers(2))}
        u = rng.normal(size=(T, 2)) * (rng.random(2) < 0.9)
        x = [np.r_[rng.normal(size=2) * (rng.random() < 0.8), 0]]
        for t in range(T):
            x.append(swing(x[-1], np.r_[u[t], 0], data, np))
        x = np.array(x)[:, :2]
        # The unknowns are the inputs and then the states from t = 1 on.
        index = np.arange(4 * T).reshape(2, T, 2)
        dynamics = np.zeros((T, 2, 4 * T))
        for t in range(T):
            pull = -STEP * data["gravity"] * np.cos(x[t, 0])
            dynamics[t][:, index[0, t]] = [[STEP**2, STEP / 2], [STEP, 0]]
            dynamics[t][:, index[1, t]] = -np.eye(2)
            if t:
                dynamics[t][:, index[1, t - 1]] = [[1 + STEP * pull, STEP], [pull, 1]]
        capped, limited = rng.random((2, T)) < 0.25
        places = np.r_[index[0, capped, 0], index[1, limited, 1], index[1, -1, 0]]
        J = np.r_[dynamics.reshape(2 * T, -1), np.eye(4 * T)[places]]
        if np.linalg.svd(J)[1].min() > 0.05:
            break
    weights = np.r_[rng.uniform(0.5, 2, 2), rng.uniform(0, 1, 2) * rng.integers(2)]
    hessian = np.diag(np.broadcast_to(weights.reshape(2, 1, 2), index.shape).ravel())
    # Without costates the sine adds no curvature, and the minimum is the global one.
    gradient = np.zeros(4 * T)
    gradient[places] = -rng.uniform(0.3, 2, len(places))
    kkt = np.block([[hessian, J.T], [J, np.zeros((len(J),) * 2)]])
    inverse = np.linalg.inv(kkt)[: 4 * T]
    data |= {
        "x": x,
        "u": u,
        "weights": weights,
        "gradient": gradient.reshape(index.shape),
        "cap": u[:, 0] + ~capped * rng.uniform(0.3, 3, T),
        "limit": x[1:, 1] + ~limited * rng.uniform(0.3, 3, T),
        "floor": np.array(-np.inf if reachable else -5.0),
        "miss": np.array(0 if reachable else rng.uniform(60, 100)),
    }
    truth = reachable, inverse[: 2 * T, -1].reshape(T, 2), np.linalg.norm(inverse, 2)
    return data | odd_units(rng, units, 3, 3), truth


def solve_pendulum(data):
    (x_unit, u_unit), (x_shift, u_shift) = (
        data[name].reshape(2, 3) for name in ("unit", "shift")
    )

    def plain(x, u=u_shift):
        return (x - x_shift) / x_unit, (u - u_shift) / u_unit

    def tracking(error, kind, t):
        weights = data["weights"].reshape(2, 2)[kind]
        return error @ (weights * error / 2 + data["gradient"][kind, t])

    def terminal_cost(x):
        x, _ = plain(x)
        return (
            tracking(x[:2] - data["x"][T], 1, T - 1) + data["block"] * (x[2] - 7) ** 2
        )

    def cost(x, u, t):
        x, u = plain(x, u)
        of_state = (t > 0) * tracking(x[:2] - data["x"][t], 1, t - 1)
        return (
            tracking(u[:2] - data["u"][t], 0, t) + of_state + data["block"] * u[2] ** 2
        )

    def run(guess, change):
        goal, wide = data["x"][T, 0] + data["miss"] + change, -data["floor"] + data["T"]
        found = control.solve_ocp(
            lambda x, u, t: x_shift + x_unit * swing(*plain(x, u), data),
            cost,
            x_shift + x_unit * jnp.append(data["x"][0], 0),
            guess,
            terminal_cost_fn=terminal_cost,
            state_ineq_fn=lambda x, t: (
                data["rows"][0] * (plain(x)[0][1] - data["limit"][t - 1])
            ),
            terminal_eq_fn=lambda x: data["rows"][1] * (plain(x)[0][0] - goal),
            lb=u_shift + u_unit * data["floor"],
            ub=u_shift + u_unit * jnp.stack([data["cap"], wide, wide], 1),
        )
        return found.x.inputs, (found.status, found.steps)

    def once(guess, _):
        zero = jnp.zeros_like(data["block"])
        u, slope, rest = jax.jvp(
            lambda t: run(guess, t), (zero,), (zero + 1,), has_aux=True
        )
        return u, (u, slope, *rest)

    return jax.lax.scan(once, jnp.tile(u_shift, (T, 1)), length=2)[1]  # and a restart


def judge_pendulum(data, truth, found):
    (reachable, slope, condition), (u, slopes, status, _) = truth, found
    if status[0] in HONEST:
        return False
    expected = Status.SOLVED if reachable else Status.INFEASIBLE
    assert status[0] == expected, f"{Status(status[0]).name} for {expected.name}"
    if reachable:
        unit, allowed = data["unit"][3:], allowed_error(data, u.dtype, condition)
        plain = (u.astype(float) - data["shift"][3:]) / unit
        errors = abs(plain - np.c_[data["u"], np.ones(T)]).max((1, 2))
        assert errors[0] <= allowed, f"u is off by {errors[0]:.1e}"
        assert status[1] in (Status.SOLVED, *HONEST), f"restart: status {status[1]}"
        assert status[1] in HONEST or errors[1] <= allowed, "a restart moved away"
        error = abs(slopes[0] / unit - np.c_[slope, np.zeros(T)]).max()
        assert error <= 10 * allowed * condition, f"slope off by {error:.1e}"
    return True


def cart(x, u, xp=jnp):
    return xp.stack([x[0] + STEP * x[1], x[1] + STEP * u[0], x[2] / 2 + u[1]])


def draw_cart(rng, units, dtype):
    """A cart must be able to stop before a wall. SLSQP finds the safe input.

    The filter measures changes in the inputs' own units, and draws later inputs to 0.
    So the inputs keep their origin, and what is judged is the one of the cart.
    """
    speed, wanted = rng.uniform(0.2, 1.1), rng.uniform(-1, 1)
    speeds = STEP * np.tril(np.ones((T, T)))
    positions = STEP * np.tril(np.ones((T, T)), -1) @ speeds
    coasting = STEP * speed * np.arange(1, T + 1)

    def stop(u):
        following = np.maximum(speed + STEP * (u - np.arange(T)), 0)
        return STEP * (speed + following.sum())

    wall = rng.uniform(stop(-1) + 0.02, stop(1) + 0.1)
    if rng.random() < 0.15:
        wall = stop(-1) - rng.uniform(0.1, 0.5)
    weights, target = np.r_[1, np.full(T - 1, 1e-4)], wanted * np.eye(T)[0]
    rows = [
        scipy.optimize.LinearConstraint(positions, ub=wall - coasting),
        scipy.optimize.LinearConstraint(speeds[-1], -speed, -speed),
    ]
    best = scipy.optimize.minimize(
        lambda u: (weights @ (u - target) ** 2, 2 * weights * (u - target)),
        np.zeros(T),
        jac=True,
        method="SLSQP",
        bounds=[(-1, 1)] * T,
        constraints=rows,
        options={"ftol": 1e-16, "maxiter": 500},
    ).x[0]
    odd = odd_units(rng, units, 3, 2)
    odd["shift"][3:] = 0
    data = {"speed": speed, "wanted": wanted, "wall": wall}
    truth = stop(-1) - wall, stop(wanted) - wall, best
    return {name: np.array(x) for name, x in data.items()} | odd, truth


def solve_cart(data):
    x_unit, u_unit, x_shift = data["unit"][:3], data["unit"][3:], data["shift"][:3]

    def plain(x):
        return (x - x_shift) / x_unit

    def run(wall):
        found = control.safety_filter(
            lambda x, u, t: x_shift + x_unit * cart(plain(x), u / u_unit),
            x_shift + x_unit * jnp.array([0, data["speed"], 1]),
            u_unit * jnp.append(data["wanted"], 0.5),
            horizon=T,
            state_ineq_fn=lambda x, t: data["rows"][0] * (plain(x)[0] - wall),
            terminal_eq_fn=lambda x: data["rows"][1] * plain(x)[1],
            lb=-u_unit,
            ub=u_unit,
        )
        return found.x, (found.status, found.steps, found.violation, found.modified)

    wall = data["wall"]
    u, slope, rest = jax.jvp(run, (wall,), (jnp.ones_like(wall),), has_aux=True)
    return u, slope, *rest


def judge_cart(data, truth, found):
    (least_overshoot, overshoot, best), (u, slope, status, _, violation, modified) = (
        truth,
        found,
    )
    allowed = allowed_error(data, u.dtype, T / STEP**2)
    plain = u / data["unit"][3:]
    if least_overshoot > 0:
        assert status in (Status.INFEASIBLE, *HONEST), f"status {status} for a crash"
        assert violation > 0, "a crash is called safe"
        return status == Status.INFEASIBLE
    if status in HONEST:
        return False
    assert status == Status.SOLVED, f"{Status(status).name} for SOLVED"
    assert violation == 0
    if abs(overshoot) > allowed:
        assert modified == (overshoot > 0), f"modified is {modified}"
    expected = [best if modified else data["wanted"], 0.5]
    error = abs(plain - expected).max()
    assert error <= allowed, f"u is off by {error:.1e}"
    # The stopping point grows by STEP^2 for each step that the cart still moves in.
    steps = (data["speed"] + STEP * best) / STEP
    if steps > 0 and abs(steps - round(steps)) > 0.05 and abs(overshoot) > 0.01:
        error = abs(slope[0] / data["unit"][3] * STEP**2 - modified / np.ceil(steps))
        assert error <= allowed, f"slope off by {error:.1e}"
    return True


def family(name, draw, solve, judge, contract):
    """Row S8 takes float32 alone, the harder case, as each dtype compiles for long."""
    return [
        Family(
            name=f"control.{name}",
            draw=draw,
            solve=solve,
            judge=judge,
            floor={dtype: floor},
            contract=contract and dtype == "float32",
        )
        for dtype, floor in (("float32", 0.94), ("float64", 0.99))
    ]


PENDULUM = solve_pendulum, judge_pendulum
OUT_OF_REACH = functools.partial(draw_pendulum, reachable=False)
FAMILIES = [
    *family("solve_ocp: a pendulum", draw_pendulum, *PENDULUM, contract=True),
    *family("solve_ocp: a goal out of reach", OUT_OF_REACH, *PENDULUM, contract=False),
    *family("safety_filter: a cart", draw_cart, solve_cart, judge_cart, contract=True),
]

"""The quadrotor's nonlinear MPC among obstacles, by `solve_ocp` and by CasADi.

It flies 8 m to a goal in gusts, within limits on its tilt and its inputs. Each solver
starts from its own last plan and multipliers, shifted by a step.
"""

import importlib
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from examples.control._vehicles import GRAVITY, INERTIA, Scene, quadrotor
from jaxopt_suite import control

HORIZON, DT, TOLERANCE = 20, 0.1, 1e-6
WEIGHTS = np.repeat([1.0, 0.3, 1.0, 0.3], 3)
INPUTS = np.array([6.0, 8.0, 8.0, 4.0])
TILT = np.repeat([np.inf, 0.6, np.inf], [6, 2, 4])


def gusts(ticks: int, seed: int) -> np.ndarray:
    """The change of the velocity in each tick."""
    pushes = 0.02 * np.random.default_rng(seed).standard_normal((ticks, 3))
    return np.pad(pushes, ((0, 0), (3, 6)))


def _cost(x: Array, u: Array, t: Any, scene: Scene, dt: Any) -> Any:
    return WEIGHTS @ (x - jnp.pad(scene.goal, (0, 9))) ** 2 + 0.1 * u @ u


def ours(**settings: Any) -> Callable[[Scene, Any], tuple[Array, Any]]:
    """Returns the closed loop, which gives the inputs and each tick's counts."""

    def fly(scene: Scene, pushes: Array) -> tuple[Array, Any]:
        given = quadrotor(scene)

        def mpc(x: Array, init: Any) -> control.OCPSolution:
            return control.solve_ocp(
                given["dynamics_fn"],
                _cost,
                x,
                jnp.zeros((HORIZON, 4)),
                state_ineq_fn=given["state_ineq_fn"],
                lb=-INPUTS,
                ub=INPUTS,
                state_lb=-TILT,
                state_ub=TILT,
                args=(scene, DT),
                init=init,
                rtol=TOLERANCE,
                **settings,
            )

        def tick(carry: Any, push: Array) -> tuple[Any, Any]:
            found = mpc(*carry)
            u = found.x.inputs[0]
            x = given["dynamics_fn"](carry[0], u, 0, scene, DT) + push
            counts = found.success, found.steps, found.qp_steps
            return (x, control.shift_plan(found)), (u, counts)

        first = given["x0"], control.cold_start(mpc, given["x0"], None)
        return lax.scan(tick, first, pushes)[1]

    return jax.jit(fly)


def _dynamics(ca: Any) -> Any:
    x, u = ca.SX.sym("x", 12), ca.SX.sym("u", 4)
    sr, sp, sy = ca.vertsplit(ca.sin(x[6:9]))
    cr, cp, cy = ca.vertsplit(ca.cos(x[6:9]))
    rates, (p, q, r) = x[9:], ca.vertsplit(x[9:])
    up = ca.vertcat(cy * sp * cr + sy * sr, sy * sp * cr - cy * sr, cp * cr)
    velocity = x[3:6] + DT * ((GRAVITY + u[0]) * up - ca.DM([0, 0, GRAVITY]))
    yawing = (q * sr + r * cr) / cp
    angles = x[6:9] + DT * ca.vertcat(p + sp * yawing, q * cr - r * sr, yawing)
    rates += DT * (u[1:] - ca.cross(rates, INERTIA * rates) / INERTIA)
    following = ca.vertcat(x[:3] + DT * velocity, velocity, angles, rates)
    return ca.Function("step", [x, u], [following])


# The fastest of those tried, for a warm start.
_OPTIONS = {
    "ipopt": {
        "print_level": 0,
        "sb": "yes",
        "warm_start_init_point": "yes",
        "mu_init": 1e-6,
        "warm_start_bound_push": 1e-6,
        "warm_start_mult_bound_push": 1e-6,
    },
    "fatrop": {"print_level": 0, "mu_init": 1e-3},
}


def with_casadi(name: str, scene: Scene) -> Callable[[np.ndarray], np.ndarray]:
    """Returns the closed loop on IPOPT or FATROP, which gives the inputs."""
    ca: Any = importlib.import_module("casadi")
    step, goal = _dynamics(ca), np.pad(scene.goal, (0, 9))
    w = ca.SX.sym("w", 16 * HORIZON + 12)
    start, cost, rows, equal = ca.SX.sym("x0", 12), 0, [], []
    for k in range(HORIZON + 1):
        x = w[16 * k : 16 * k + 12]
        if k < HORIZON:
            u = w[16 * k + 12 : 16 * k + 16]
            cost += ca.dot(WEIGHTS, (x - goal) ** 2) + 0.1 * ca.sumsqr(u)
            rows.append(w[16 * k + 16 : 16 * k + 28] - step(x, u))
        for center, radius in zip(scene.centers, scene.radii, strict=True) if k else ():
            rows.append(radius - ca.sqrt(ca.sumsqr(x[:3] - center) + 1e-6))
        rows += [x - start] * (k == 0)
        equal += [True] * 12 * (k < HORIZON) + ([False] * 4 if k else [True] * 12)
    options = {"print_time": False, name: _OPTIONS[name] | {"tol": TOLERANCE}}
    if name == "fatrop":
        options |= {"structure_detection": "auto", "equality": equal}
    problem = {"x": w, "p": start, "f": cost, "g": ca.vertcat(*rows)}
    solver = ca.nlpsol("mpc", name, problem, options)
    limits = np.tile(np.r_[TILT, INPUTS], HORIZON + 1)[:-4]
    limits[:12] = np.inf
    bounds = {"lbx": -limits, "ubx": limits, "lbg": np.where(equal, 0, -np.inf)}
    bounds = {key: ca.DM(value) for key, value in bounds.items()} | {"ubg": 0}

    def fly(pushes: np.ndarray) -> np.ndarray:
        x, inputs = np.pad(scene.start, (0, 9)), []
        warm = {"x0": np.tile(np.pad(x, (0, 4)), HORIZON + 1)[:-4]}
        for push in pushes:
            found = solver(p=x, **warm, **bounds)
            w, box, y = (found[key].full().ravel() for key in ("x", "lam_x", "lam_g"))
            inputs.append(w[12:16])
            x = step(x, inputs[-1]).full().ravel() + push
            warm = {
                "x0": np.r_[w[16:], w[-16:]],
                "lam_x0": np.r_[np.zeros(12), box[28:], box[-16:]],
                "lam_g0": np.r_[y[24:36], y[:12], y[40:-4], y[-20:-4], y[-4:]],
            }
        return np.array(inputs)

    return fly

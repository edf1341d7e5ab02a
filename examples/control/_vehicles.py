"""A Dubins car and a quadrotor among random obstacles, as arguments of `solve_ocp`.

Both start from a straight line to the goal, which may run through the obstacles.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from matplotlib.patches import Circle
from scipy.spatial.distance import pdist

GRAVITY, INERTIA = 9.81, np.array([0.02, 0.02, 0.04])


class Scene(NamedTuple):
    start: Any
    goal: Any
    centers: Any
    radii: Any


def scenes(count: int, dimensions: int, *, seed: int, gap: float = 0.1) -> Scene:
    """Start and goal lie about 8 apart, with four discs or balls between them.

    The obstacles keep a `gap` from each other. With -inf they may overlap.
    """
    rng = np.random.default_rng(seed)
    along = np.eye(dimensions)[0]
    start, goal = rng.uniform(-1, 1, (2, count, dimensions)) * (1 - 0.7 * along)

    def obstacles() -> tuple[np.ndarray, np.ndarray]:
        while True:
            centers = rng.uniform(-1.5, 1.5, (4, dimensions)) * (1 + along / 2)
            radii = rng.uniform(0.4, 0.9, 4)
            gaps = pdist(centers) - (radii + radii[:, None])[np.triu_indices(4, 1)]
            if gaps.min() >= gap:
                return centers, radii

    centers, radii = map(np.stack, zip(*(obstacles() for _ in start), strict=True))
    return Scene(start - 4 * along, goal + 4 * along, centers, radii)


def draw(ax: Any, batch: Scene, index: int, title: str) -> None:
    """Shows one scene from above."""
    for center, radius in zip(batch.centers[index], batch.radii[index], strict=True):
        ax.add_patch(Circle(center[:2], radius, color="gray", alpha=0.4))
    ax.plot(*batch.start[index, :2], "ko", label="start")
    ax.plot(*batch.goal[index, :2], "k*", markersize=11, label="goal")
    ax.set(title=title, aspect="equal", xlabel="x", ylabel="y")
    ax.set(xlim=(-4.7, 4.7), ylim=(-2.8, 2.8))


def add_legend(ax: Any) -> None:
    """Puts one scene's legend below the whole figure."""
    handles, labels = ax.get_legend_handles_labels()
    ax.figure.legend(handles, labels, loc="outside lower center", ncols=len(labels))


def intrusion(x: Array, t: Array, scene: Scene, *_: Any) -> Array:
    """How deep the position lies in each obstacle."""
    offsets = x[: scene.centers.shape[-1]] - scene.centers
    return scene.radii - jnp.sqrt((offsets**2).sum(1) + 1e-6)


def _line(scene: Scene, horizon: int, size: int) -> Array:
    line = jnp.linspace(scene.start, scene.goal, horizon + 1)
    return jnp.pad(line, ((0, 0), (0, size - len(scene.start))))


def _car_dynamics(x: Array, u: Array, t: Array, scene: Scene, dt: Array) -> Array:
    speed, turn = u
    return x + dt * jnp.stack([speed * jnp.cos(x[2]), speed * jnp.sin(x[2]), turn])


def _car_cost(x: Array, u: Array, t: Array, scene: Scene, dt: Array) -> Array:
    return dt * u @ u


def _car_miss(x: Array, scene: Scene, dt: Array) -> Array:
    return x[:2] - scene.goal


def dubins_car(scene: Scene, horizon: int = 20) -> dict[str, Any]:
    """Reach the goal in 6 s, at speeds up to 2 and turn rates up to 1.

    At the first guess the car stands still, so the first linearization is infeasible.
    """
    states = _line(scene, horizon, 3)
    return {
        "dynamics_fn": _car_dynamics,
        "cost_fn": _car_cost,
        "x0": states[0],
        "inputs": jnp.zeros((horizon, 2)),
        "states": states,
        "state_ineq_fn": intrusion,
        "terminal_eq_fn": _car_miss,
        "lb": -np.array([2.0, 1.0]),
        "ub": np.array([2.0, 1.0]),
        "args": (scene, 6 / horizon),
    }


def _quadrotor_dynamics(x: Array, u: Array, t: Array, scene: Scene, dt: Array) -> Array:
    """The state is position, velocity, Euler angles and body rates.

    The inputs are the thrust beyond hovering and the torques, as accelerations.
    """
    position, velocity, angles, rates = x.reshape(4, 3)
    (sr, sp, sy), (cr, cp, cy), (p, q, r) = jnp.sin(angles), jnp.cos(angles), rates
    up = jnp.stack([cy * sp * cr + sy * sr, sy * sp * cr - cy * sr, cp * cr])
    velocity += dt * ((GRAVITY + u[0]) * up - GRAVITY * np.eye(3)[2])
    yawing = (q * sr + r * cr) / cp
    angles += dt * jnp.stack([p + sp * yawing, q * cr - r * sr, yawing])
    rates += dt * (u[1:] - jnp.cross(rates, INERTIA * rates) / INERTIA)
    return jnp.concatenate([position + dt * velocity, velocity, angles, rates])


def _quadrotor_cost(x: Array, u: Array, t: Array, scene: Scene, dt: Array) -> Array:
    return dt * (0.1 * u @ u + x[6:] @ x[6:])


def _quadrotor_miss(x: Array, scene: Scene, dt: Array) -> Array:
    return jnp.concatenate([x[:3] - scene.goal, x[3:6]])


def quadrotor(scene: Scene, horizon: int = 30) -> dict[str, Any]:
    """Fly from rest to rest in 3 s."""
    states = _line(scene, horizon, 12)
    return {
        "dynamics_fn": _quadrotor_dynamics,
        "cost_fn": _quadrotor_cost,
        "x0": states[0],
        "inputs": jnp.zeros((horizon, 4)),
        "states": states,
        "state_ineq_fn": intrusion,
        "terminal_eq_fn": _quadrotor_miss,
        "lb": -np.array([6.0, 8.0, 8.0, 4.0]),
        "ub": np.array([6.0, 8.0, 8.0, 4.0]),
        "args": (scene, 3 / horizon),
    }


VEHICLES = {"Dubins car": (dubins_car, 2), "quadrotor": (quadrotor, 3)}

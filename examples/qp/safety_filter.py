"""A safety filter that answers when its constraints conflict.

Robots cross a field of moving discs. At each step a QP finds the velocity nearest to
the wanted one that keeps a barrier condition for every disc. When discs close in from
several sides no velocity does. One filter then takes the relaxed answer; the baseline
stops the robot.
"""

import pathlib
import sys

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
from jax import Array, lax

from jaxopt_suite import qp

sys.path.append(str(pathlib.Path(__file__).parents[1]))
from _common import command_line, save_figure

DISCS, RADIUS, STEP, STEPS = 14, 0.5, 0.05, 300
GOAL = np.array([5.0, 0.0], np.float32)


def drive(key: Array, relaxed: Array) -> tuple[Array, Array, Array]:
    """Returns a robot's path, its least clearance, and where its QP failed."""
    place_key, speed_key = jax.random.split(key)
    centers = jax.random.uniform(place_key, (DISCS, 2), minval=-3, maxval=3)
    speeds = jax.random.uniform(speed_key, (DISCS, 2), minval=-1, maxval=1)
    centers -= 5 * speeds  # they crowd the middle when the robot gets there

    def step(position: Array, time: Array) -> tuple[Array, tuple[Array, ...]]:
        offsets = position - centers - time * speeds
        distances = jnp.linalg.norm(offsets, axis=1)
        normals, clearance = offsets / distances[:, None], distances - RADIUS
        wanted = (GOAL - position) / jnp.maximum(jnp.linalg.norm(GOAL - position), 1)
        least = (normals * speeds).sum(1) - 0.5 * clearance
        found = qp.solve_qp(jnp.eye(2), -wanted, normals, h_lower=least, lb=-1, ub=1)
        velocity = jnp.where(found.success | relaxed, found.x.clip(-1, 1), 0)
        return position + STEP * velocity, (position, clearance.min(), ~found.success)

    _, (path, clearance, failed) = lax.scan(
        step, -jnp.asarray(GOAL), STEP * jnp.arange(STEPS)
    )
    return path, clearance.min(), failed


def experiment(robots: int) -> dict[str, tuple[np.ndarray, ...]]:
    keys = jax.random.split(jax.random.key(0), robots)
    run = jax.jit(jax.vmap(drive, (0, None)))
    return {
        name: tuple(map(np.asarray, run(keys, jnp.asarray(name == "relaxed"))))
        for name in ("relaxed", "stops")
    }


def main() -> None:
    parser = command_line(__doc__)
    results = experiment(100 if parser.parse_args().quick else 2000)

    print(f"{'filter':10}{'infeasible QPs':>16}{'robots hit':>12}")
    figure, axes = plt.subplots(
        1, 2, figsize=(10, 5), sharex=True, sharey=True, layout="constrained"
    )
    for ax, (name, (paths, clearance, failed)) in zip(
        axes, results.items(), strict=True
    ):
        print(f"{name:10}{failed.mean():16.1%}{(clearance < 0).mean():12.1%}")
        for path, least in zip(paths[:40], clearance, strict=False):
            ax.plot(*path.T, color="C3" if least < 0 else "C0", linewidth=0.7)
        title = f"{name}: {(clearance < 0).mean():.0%} of the robots are hit"
        ax.set(title=title, aspect="equal", xlabel="x", ylabel="y")
    figure.suptitle("The paths of 40 robots, from left to right; red ones are hit")
    save_figure("safety_filter", figure)


if __name__ == "__main__":
    main()

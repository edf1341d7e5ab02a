"""A predictive safety filter under two controllers that ignore the obstacles.

A drone with inertia and drag flies among four discs. The reckless controller heads for
one disc after another at full thrust; the goal-seeking one heads straight for the goal.
The filter lets an input through whenever the drone could still stop safely after it.
"""

import pathlib
import sys
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
from _vehicles import Scene, add_legend, draw, intrusion, scenes
from jax import Array, lax
from tqdm import tqdm

from jaxopt_suite import control

sys.path.append(str(pathlib.Path(__file__).parents[1]))
from _common import command_line, save_figure

STEP, HORIZON, THRUST, MARGIN = 0.15, 12, 2.0, 0.02


class Run(NamedTuple):
    path: Any
    wanted: Any
    applied: Any
    violation: Any
    depth: Any  # the deepest intrusion into a disc
    reached: Any


def dynamics(x: Array, u: Array, t: Any, scene: Scene) -> Array:
    speed = jnp.sqrt(x[2:] @ x[2:] + 0.01)
    velocity = x[2:] + STEP * (u - 0.3 * speed * x[2:])
    return jnp.concatenate([x[:2] + STEP * (x[2:] + velocity) / 2, velocity])


def controller(x: Array, time: Array, scene: Scene, reckless: Array) -> Array:
    ram = 10 * (scene.centers[time // 20 % 4] - x[:2]) - 3 * x[2:]
    seek = 1.5 * (scene.goal - x[:2]) - 2 * x[2:]
    push = jnp.where(reckless, ram, seek)
    return (push * THRUST / jnp.maximum(abs(push).max(), THRUST)).clip(-THRUST, THRUST)


def filtered(x: Array, wanted: Array, scene: Scene, previous: Any) -> Any:
    return control.safety_filter(
        dynamics,
        x,
        wanted,
        horizon=HORIZON,
        state_ineq_fn=lambda x, t, scene: intrusion(x, t, scene) + MARGIN,
        terminal_eq_fn=lambda x, scene: x[2:],
        lb=-THRUST,
        ub=THRUST,
        args=(scene,),
        previous=previous,
    )


@jax.jit(static_argnames=("protected", "steps"))
def fly(scene: Scene, reckless: Array, *, protected: bool, steps: int = 100) -> Run:
    def step(carry: tuple[Array, Any], time: Array) -> tuple[Any, Any]:
        x, last = carry
        u = wanted = controller(x, time, scene, reckless)
        if protected:
            last = filtered(x, wanted, scene, last)
            u = last.x
        x = dynamics(x, u, 0, scene)
        return (x, last), (x, wanted, u, last.violation if protected else 0.0)

    x = jnp.concatenate([scene.start, jnp.zeros(2)])
    blank = control.cold_start(filtered, x, x[2:], scene, None) if protected else None
    _, (path, *rest) = lax.scan(step, (x, blank), jnp.arange(steps))
    depth = jax.vmap(lambda x: intrusion(x, x[0], scene))(path).max()
    distance = jnp.linalg.norm(path[:, :2] - scene.goal, axis=1).min()
    return Run(path, *rest, depth=depth, reached=distance < 0.2)


def experiment(batch: Scene) -> dict[tuple[str, bool], Run]:
    results = {}
    for name in ("reckless", "goal-seeking"):
        for protected in (False, True):
            runs = [
                jax.device_get(fly(Scene(*x), name == "reckless", protected=protected))
                for x in tqdm(list(zip(*batch, strict=True)), name, leave=False)
            ]
            results[name, protected] = jax.tree.map(lambda *x: np.stack(x), *runs)
    return results


def main() -> None:
    parser = command_line(__doc__)
    jax.config.update("jax_enable_x64", True)
    batch = scenes(3 if parser.parse_args().quick else 100, 2, seed=0)
    results = experiment(batch)

    print(
        f"{'controller':14}{'filter':8}{'collide':>9}{'reach goal':>12}{'changed':>9}"
    )
    figure, axes = plt.subplots(2, 3, figsize=(12, 6), layout="constrained")
    for (name, protected), runs in results.items():
        changed = (runs.applied != runs.wanted).any(-1).mean()
        print(
            f"{name:14}{protected!s:8}{(runs.depth > 0).mean():9.0%}"
            f"{runs.reached.mean():12.0%}{changed:9.0%}"
        )
        for index, ax in enumerate(axes[int(name != "reckless")]):
            style, label = ("C0", "filtered") if protected else ("C3:", "no filter")
            ax.plot(*runs.path[index, :, :2].T, style, label=label)
            if protected:
                draw(ax, batch, index, f"{name}, scene {index}")
    add_legend(axes[0, 0])
    save_figure("predictive_safety_filter", figure)


if __name__ == "__main__":
    main()

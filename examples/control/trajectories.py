"""Plans for a Dubins car and a quadrotor among random obstacles, a batch at a time.

The baseline is the straight line that each solve starts from.
"""

import pathlib
import sys

import jax
import matplotlib.pyplot as plt
import numpy as np
from _vehicles import VEHICLES, Scene, add_legend, draw, scenes

from jaxopt_suite import control

sys.path.append(str(pathlib.Path(__file__).parents[1]))
from _common import command_line, save_figure


def plan(name: str, batch: Scene, *, progress: bool = False) -> control.OCPSolution:
    problem_fn, _ = VEHICLES[name]

    def solve(scene: Scene) -> control.OCPSolution:
        return control.solve_ocp(**problem_fn(scene), progress=progress)

    return jax.jit(jax.vmap(solve))(batch)


def collides(paths: np.ndarray, batch: Scene) -> np.ndarray:
    offsets = paths[:, :, None, : batch.start.shape[1]] - batch.centers[:, None]
    return (np.linalg.norm(offsets, axis=-1) < batch.radii[:, None] - 1e-4).any((1, 2))


def main() -> None:
    parser = command_line(__doc__)
    quick = parser.parse_args().quick
    jax.config.update("jax_enable_x64", True)
    names = list(VEHICLES)[: 1 if quick else None]
    figure, axes = plt.subplots(
        len(names),
        3,
        figsize=(12, 3.2 * len(names)),
        layout="constrained",
        squeeze=False,
    )
    print(f"{'':12}{'solved':>8}{'steps':>7}{'collide':>9}{'straight line':>15}")
    for name, row in zip(names, axes, strict=True):
        batch = scenes(3 if quick else 100, VEHICLES[name][1], seed=0)
        found = plan(name, batch, progress=not quick)
        paths = np.asarray(found.x.states)
        line = np.linspace(batch.start, batch.goal, paths.shape[1], axis=1)
        print(
            f"{name:12}{found.success.mean():8.0%}{np.median(found.steps):7.0f}"
            f"{collides(paths, batch).mean():9.0%}{collides(line, batch).mean():15.0%}"
        )
        for index, ax in enumerate(row):
            draw(ax, batch, index, f"{name}, from above")
            ax.plot(*line[index, :, :2].T, "C3:", label="first guess")
            ax.plot(*paths[index, :, :2].T, ".-", label="plan")
    add_legend(axes[0, 0])
    if "quadrotor" in names:
        figure.suptitle(
            "The quadrotor's obstacles are balls: it may pass over or under"
        )
    save_figure("trajectories", figure)


if __name__ == "__main__":
    main()

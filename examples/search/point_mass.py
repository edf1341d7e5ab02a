"""AutoQD on a point mass, judged in a grid of final positions that it never sees.

The baselines are CMA-MAE on a random projection of the parameters, and on the judge's
own descriptors, which are ideal here by construction.
"""

import pathlib
import sys
from typing import Any

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
from jax import Array, lax
from tqdm import tqdm

from jaxopt_suite import plot, search

sys.path.append(str(pathlib.Path(__file__).parents[1]))
from _common import command_line, save_figure

HORIZON, SIZE = 20, 30
METHODS = ("AutoQD", "random projection", "judge's descriptors")


def rollout(weights: Array) -> tuple[Array, Array]:
    """A tanh network of 4 hidden units steers by position and time."""
    first, second = weights[:20].reshape(5, 4), weights[20:].reshape(5, 2)

    def step(position: Array, time: Array) -> tuple[Array, Array]:
        inputs = jnp.append(position, jnp.array([time, time**2, 1]))
        action = jnp.tanh(jnp.append(jnp.tanh(inputs @ first), 1) @ second)
        position += action / HORIZON
        return position, jnp.append(position, action)

    steps = lax.scan(step, jnp.zeros(2), jnp.linspace(0, 1, HORIZON))[1]
    return 1 - (steps[:, 2:] ** 2).mean() / 2, steps


def projected(weights: Array, matrix: Array) -> tuple[Array, Array]:
    return rollout(weights)[0], weights @ matrix


def final_position(weights: Array) -> tuple[Array, Array]:
    score, steps = rollout(weights)
    return score, steps[-1, :2]


def run(name: str, seed: int, num_steps: int = 80, **settings: Any) -> search.Archive:
    x0, args = np.zeros(SIZE), ()
    if name == "AutoQD":
        f, searcher = rollout, search.AutoQD(x0, step_dim=4, **settings)
    else:
        f, edge = final_position, 1.0
        if name == "random projection":
            # Calibrated as AutoQD's are: 90% of a first batch lies within -1 and 1.
            matrix = np.random.default_rng(seed).normal(size=(SIZE, 2))
            f = projected
            edge = 1.2
            args = (matrix / (1.645 * np.linalg.norm(matrix, axis=0)),)
        searcher = search.CMAMAE(
            x0,
            bounds=[(-edge, edge)] * 2,
            cells=15,
            step_size=np.geomspace(1, 0.25, 3),
            num_emitters=3,
            emitter_size=24,
            learning_rate=0.1,
        )
    key = jax.random.key(seed)
    return search.maximize(f, searcher, num_steps=num_steps, key=key, args=args).archive


@jax.jit
def judged(archive: search.Archive) -> search.Archive:
    grid = search.Archive.empty(archive.x[0], bounds=[(-1, 1)] * 2, cells=10)
    return grid.add(archive.x, archive.scores, jax.vmap(final_position)(archive.x)[1])


def main() -> None:
    parser = command_line(__doc__)
    quick = parser.parse_args().quick
    archives = {
        name: [run(name, seed) for seed in tqdm(range(1 if quick else 10), desc=name)]
        for name in (METHODS[:1] if quick else METHODS)
    }
    print(f"{'':22}{'coverage':>9}{'sd':>6}{'QD score':>10}")
    for name, found in archives.items():
        coverage, total = np.array(
            [(x.coverage, x.qd_score()) for x in map(judged, found)]
        ).T
        print(
            f"{name:22}{coverage.mean():9.2f}{coverage.std():6.2f}{total.mean():10.1f}"
        )

    count = 1 + len(archives)
    size = 4.3 * count, 3.7
    figure, axes = plt.subplots(1, count, figsize=size, layout="constrained")
    plot.archive(archives["AutoQD"][0], ax=axes[0]).set_title("AutoQD's learned grid")
    for ax, name in zip(axes[1:], archives, strict=True):
        archive = archives[name][0]
        paths = jax.jit(jax.vmap(rollout))(archive.x)[1][..., :2]
        plot.behaviors(paths, archive.scores, ax=ax).set(
            title=name, xlabel="x", ylabel="y", xlim=(-1, 1), ylim=(-1, 1)
        )
    save_figure("point_mass", figure)


if __name__ == "__main__":
    main()

"""GenBO beside random search: on the word ALOHA, DNA binding and Ackley's function.

Each starts from poor data, and runs ten rounds. The DNA table is simulated unless
--data names TF Bind 8, as an .npz with the `score` of each 8-mer.
"""

import pathlib
import sys
from typing import Any

import _landscapes
import jax
import matplotlib.pyplot as plt
import numpy as np
from tqdm import tqdm

from jaxopt_suite import search

sys.path.append(str(pathlib.Path(__file__).parents[1]))
from _common import command_line, save_figure

ROUNDS = 10
METHODS: dict[str, dict[str, Any]] = {
    "random search": {"fit_steps": 0},
    "forward KL": {},
    "balanced forward KL": {"loss": "balanced_forward_kl"},
    "preference": {"loss": "preference"},
    "robust preference": {"loss": "robust_preference"},
}


def trials(
    task: _landscapes.Landscape, batch_size: int, seeds: int, **settings: Any
) -> np.ndarray:
    """Returns the scores in the order that they were asked for, a row for each seed."""
    budget = task.num_starts + ROUNDS * batch_size
    genbo = search.GenBO(
        task.proposal, max_evaluations=budget, batch_size=batch_size, **settings
    )

    @jax.jit
    def run(x0: np.ndarray, seed: int, args: Any) -> jax.Array:
        scores = jax.vmap(lambda x: task.f(x, *args))(x0)
        state = genbo.tell(genbo.init(key=jax.random.key(seed)), x0, scores)
        return search.maximize(
            task.f, genbo, num_steps=ROUNDS, init=state, args=args
        ).state.scores

    starts = (
        np.random.default_rng(x).choice(task.starts, task.num_starts, False)
        for x in range(seeds)
    )
    return np.array([run(x0, seed, task.args) for seed, x0 in enumerate(starts)])


def main() -> None:
    parser = command_line(__doc__)
    parser.add_argument("--data", help="the DNA-binding table")
    options = parser.parse_args()
    tasks = {"ALOHA, batches of 64": (_landscapes.aloha(), 64)}
    if not options.quick:
        tasks["ALOHA, batches of 8"] = _landscapes.aloha(), 8
        tasks["DNA, batches of 64"] = _landscapes.dna(options.data), 64
        tasks["Ackley, batches of 1000"] = _landscapes.ackley(), 1000
    names = list(METHODS)[: 2 if options.quick else None]
    figure, axes = plt.subplots(
        1,
        len(tasks),
        figsize=(3.8 * len(tasks), 3.4),
        layout="constrained",
        squeeze=False,
    )
    for ax, (title, (task, size)) in zip(axes[0], tasks.items(), strict=True):
        seeds = 3 if options.quick or size > 64 else 20
        found = {x: trials(task, size, seeds, **METHODS[x]) for x in tqdm(names, title)}
        print(f"{title:26}{'best':>8}{'last batch':>12}")
        for name, scores in found.items():
            means = scores[:, task.num_starts :].reshape(seeds, ROUNDS, -1).mean((0, 2))
            print(f"  {name:24}{scores.max(1).mean():8.3f}{means[-1]:12.3f}")
            style = "--" if "balanced" in name else "-"  # it can lie on the plain one
            ax.plot(np.arange(ROUNDS) + 1, means, style, label=name)
        ax.set(title=title, xlabel="round", ylabel="mean score of the batch")
    axes[0, -1].legend(loc="upper left", bbox_to_anchor=(1, 1))
    save_figure("genbo", figure)


if __name__ == "__main__":
    main()

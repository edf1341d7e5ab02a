"""Estimates held-out models' benchmark scores from 50 items.

The table is simulated, or your own: a CSV with a header of items, and a row for each
model that starts with its name. A quarter of the models are held out, four times over.
"""

import pathlib
import sys
from typing import Any

import _score_tables
import jax
import matplotlib.pyplot as plt
import numpy as np
from tqdm import tqdm

from jaxopt_suite import search

sys.path.append(str(pathlib.Path(__file__).parents[1]))
from _common import command_line, save_figure

METHODS: dict[str, dict[str, Any]] = {
    "default": {},
    "refined, ridge": {"predictor": "ridge"},
    "refined, MLP": {"predictor": "mlp"},
    "k-means, ridge": {"predictor": "ridge", "start": "kmeans", "num_refinements": 0},
    "k-means, cluster weights": {"predictor": "cluster_weights", "start": "kmeans"},
    "random, ridge": {"predictor": "ridge", "start": "random", "num_refinements": 0},
}


def held_out(scores: np.ndarray, name: str, k: int = 50, splits: int = 4) -> np.ndarray:
    """Returns the true and the estimated scores, as (split, 2, model)."""
    found = []
    for seed in range(splits):
        rng = np.random.default_rng(seed)
        test, train = np.split(rng.permutation(scores), [len(scores) // 4])
        if name in METHODS:
            model = search.sparse_eval(
                train, k, key=jax.random.key(seed), **METHODS[name]
            )
            estimates = model(test[:, model.anchors])
        else:
            estimates = test[:, rng.permutation(test.shape[1])[:k]].mean(1)
        found.append([test.mean(1), estimates])
    return np.array(found)


def figures(found: np.ndarray) -> tuple[float, float]:
    """Returns the mean error in points, and Kendall's tau."""
    taus = [float(search.kendall_tau(truth, estimate)) for truth, estimate in found]
    return 100 * abs(found[:, 0] - found[:, 1]).mean(), float(np.mean(taus))


def main() -> None:
    parser = command_line(__doc__)
    parser.add_argument(
        "--data",
        help="a CSV with items in its header and models in its first column, or .npz",
    )
    parser.add_argument("--anchors", type=int, default=50, help="items to keep")
    options = parser.parse_args()
    scores = (
        _score_tables.read(options.data)
        if options.data
        else _score_tables.simulated(300, 600)
    )
    complete = np.isfinite(scores).all(1)
    print(f"{complete.sum()} of {len(scores)} models have all {scores.shape[1]} items")
    names = [*(["refined, ridge"] if options.quick else METHODS), "random, plain mean"]
    results = {
        name: held_out(scores[complete], name, options.anchors) for name in tqdm(names)
    }
    print(f"{'':26}{'error':>7}{'tau':>7}")
    for name, found in results.items():
        print("{:26}{:7.2f}{:7.3f}".format(name, *figures(found)))
    figure, axes = plt.subplots(figsize=(5, 4.6), layout="constrained")
    for name in names[-1], names[0]:
        axes.scatter(*np.hstack(list(results[name])), s=8, label=name)
    axes.axline((0.5, 0.5), slope=1, color="black", linewidth=0.7)
    axes.set(
        xlabel="score on all items", ylabel=f"estimate from {options.anchors} items"
    )
    axes.legend()
    save_figure("sparse_eval", figure)


if __name__ == "__main__":
    main()

"""Clusters handwritten digits by Ratio Cut, beside K-means and spectral clustering."""

import pathlib
import sys

import jax
import matplotlib.pyplot as plt
import numpy as np
import scipy.optimize
import scipy.sparse
from sklearn import cluster, datasets, metrics, neighbors

from jaxopt_suite import manifolds

sys.path.append(str(pathlib.Path(__file__).parents[1]))
from _common import command_line, read_table, save_figure


def accuracy(labels: np.ndarray, truth: np.ndarray) -> float:
    counts = metrics.confusion_matrix(truth, labels)
    matched = scipy.optimize.linear_sum_assignment(counts, maximize=True)
    return counts[matched].sum() / len(truth)


def experiment(
    points: np.ndarray, truth: np.ndarray, seed: int = 0, max_steps: int = 200
) -> dict[str, tuple[float, float]]:
    """Returns each method's accuracy and cut, on the graph of 10 nearest neighbours."""
    n, k = len(points), len(set(truth))
    near = scipy.sparse.coo_matrix(neighbors.kneighbors_graph(points, 10))
    edges, weights = np.stack([near.row, near.col], 1), np.full(near.nnz, 0.5)
    found = {
        "K-means": cluster.KMeans(k, random_state=seed).fit_predict(points),
        "spectral": cluster.spectral_clustering(
            (near + near.T) / 2, n_clusters=k, random_state=seed
        ),
    }
    solution = manifolds.ratio_cut(
        edges,
        weights,
        n,
        k,
        key=jax.random.key(seed),
        labels=found["K-means"],
        max_steps=max_steps,
        progress=True,
    )
    found["ratio_cut"] = np.asarray(solution.check().labels)

    def cut(labels: np.ndarray) -> float:
        ends = labels[edges]
        return (0.5 / np.bincount(labels))[ends[ends[:, 0] != ends[:, 1]]].sum()

    return {name: (accuracy(x, truth), cut(x)) for name, x in found.items()}


def main() -> None:
    parser = command_line(__doc__)
    parser.add_argument("--data", help="a CSV with no header, and the class last")
    options = parser.parse_args()
    if options.data:
        table = read_table(options.data)
    else:
        table = np.column_stack(
            [np.asarray(x) for x in datasets.load_digits(return_X_y=True)]
        )
    truth = np.unique(table[:, -1], return_inverse=True)[1]
    results = experiment(table[:, :-1], truth, max_steps=20 if options.quick else 200)
    figure, axes = plt.subplots(figsize=(5, 3.6), layout="constrained")
    for name, (share, cut) in results.items():
        print(f"{name:10} accuracy {share:.3f}, cut {cut:.2f}")
        axes.scatter(cut, share)
        axes.annotate(
            name, (cut, share), (0, 7), textcoords="offset points", ha="center"
        )
    axes.set(xlabel="ratio cut (lower is better)", ylabel="accuracy")
    axes.margins(0.15)
    save_figure("ratio_cut", figure)


if __name__ == "__main__":
    main()

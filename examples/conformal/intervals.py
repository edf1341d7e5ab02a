"""Prediction intervals on real data, by conformalized quantile and median regression.

The baseline is least squares with the usual Gaussian interval, fitted on the training
and calibration rows together. The data is scikit-learn's diabetes set, or your own.
"""

import pathlib
import statistics
import sys
from typing import Any

import equinox as eqx
import jax
import matplotlib.pyplot as plt
import numpy as np
import sklearn.datasets
from tqdm import tqdm

from jaxopt_suite import conformal

sys.path.append(str(pathlib.Path(__file__).parents[1]))
from _common import command_line, read_table, reading, save_figure

ALPHA = 0.1


def load(path: str | None = None) -> tuple[np.ndarray, np.ndarray]:
    if path is None:
        X, y = sklearn.datasets.load_diabetes(return_X_y=True)
        return np.asarray(X), np.asarray(y)
    if path.endswith(".npz"):
        with reading(path), np.load(path) as arrays:
            return arrays["X"], arrays["y"]
    table = read_table(path)
    return table[:, :-1], table[:, -1]


def one_split(
    X: np.ndarray, y: np.ndarray, seed: int, full: bool
) -> dict[str, np.ndarray]:
    """Returns each method's lower ends, upper ends and labels on a held-out fifth."""
    test, seen = np.split(
        np.random.default_rng(seed).permutation(len(y)), [len(y) // 5]
    )
    key = jax.random.key(seed)
    methods: dict[str, tuple[str, Any]] = {"linear CQR": ("cqr", None)}
    if full:
        methods |= {"linear CMR": ("cmr", None)}
        methods |= {"network CQR": ("cqr", eqx.nn.MLP(X.shape[1], 2, 32, 2, key=key))}
    ends = {
        name: conformal.fit_conformal(
            X[seen], y[seen], alpha=ALPHA, key=key, method=method, model=model
        ).interval(X[test])
        for name, (method, model) in methods.items()
    }
    design = np.c_[X, np.ones(len(y))]
    fitted = design @ np.linalg.lstsq(design[seen], y[seen])[0]
    deviation = (y - fitted)[seen].std(ddof=design.shape[1])
    half = statistics.NormalDist().inv_cdf(1 - ALPHA / 2) * deviation
    ends["least squares"] = fitted[test] - half, fitted[test] + half
    return {name: np.array([*pair, y[test]]) for name, pair in ends.items()}


def summary(runs: list[dict[str, np.ndarray]]) -> dict[str, tuple[float, float]]:
    """Returns each method's coverage and mean length."""
    results = {}
    for name in runs[0]:
        lower, upper, y = np.hstack([run[name] for run in runs])
        results[name] = ((lower <= y) & (y <= upper)).mean(), (upper - lower).mean()
    return results


def main() -> None:
    parser = command_line(__doc__)
    parser.add_argument(
        "--data", help="an .npz of X and y, or a CSV with no header, the label last"
    )
    options = parser.parse_args()
    X, y = load(options.data)
    seeds = range(2 if options.quick else 20)
    runs = [one_split(X, y, seed, not options.quick) for seed in tqdm(seeds)]
    print(f"{'Aiming at ' + format(1 - ALPHA, '.0%'):16}{'coverage':>9}{'length':>9}")
    for name, (coverage, length) in summary(runs).items():
        print(f"{name:16}{coverage:9.3f}{length:9.2f}")
    figure, panels = plt.subplots(
        1, len(runs[0]), figsize=(12, 3.4), sharey=True, layout="constrained"
    )
    for axes, (name, ends) in zip(panels, runs[0].items(), strict=True):
        lower, upper, labels = ends[:, np.argsort(ends[0, :100] + ends[1, :100])]
        rank, inside = np.arange(len(labels)), (lower <= labels) & (labels <= upper)
        axes.vlines(rank, lower, upper, alpha=0.4)
        axes.scatter(rank, labels, 8, np.where(inside, "black", "red"))
        axes.set(title=name, xlabel="held-out rows, by prediction")
    panels[0].set(ylabel="label (red: missed)")
    save_figure("intervals", figure)


if __name__ == "__main__":
    main()

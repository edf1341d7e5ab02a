"""Recovers a matrix whose rank is overestimated, beside factored gradient descent."""

import pathlib
import sys
from typing import Any

import jax
import matplotlib.pyplot as plt
import numpy as np

from jaxopt_suite import manifolds

sys.path.append(str(pathlib.Path(__file__).parents[1]))
from _common import command_line, read_table, save_figure


def planted(seed: int = 0) -> np.ndarray:
    basis = np.linalg.qr(np.random.default_rng(seed).normal(size=(20, 3)))[0]
    return basis * [1, 2 / 3, 1 / 3] @ basis.T


def covariance(path: str | None) -> np.ndarray:
    """Returns the best rank-5 part of a table's covariance; by default the digits'."""
    from sklearn.datasets import load_digits

    table = read_table(path) if path else load_digits(return_X_y=True)[0]
    values, vectors = np.linalg.eigh(np.cov(np.asarray(table).T))
    return vectors[:, -5:] * values[-5:] @ vectors[:, -5:].T


def recover(
    truth: np.ndarray, rank: int, seed: int = 0, n: int = 2000, **options: Any
) -> tuple[float, manifolds.SensingSolution]:
    """Returns the error over the truth's spectral norm, and the solution."""
    matrices = np.random.default_rng([seed, 1]).normal(size=(n, *truth.shape))
    y = np.tensordot(matrices, truth)
    options = {"rtol": 1e-10, "max_steps": 1000} | options
    found = manifolds.matrix_sensing(
        matrices, y, rank, key=jax.random.key(seed), **options
    )
    return float(np.linalg.norm(found.x - truth) / np.linalg.norm(truth, 2)), found


def main() -> None:
    parser = command_line(__doc__)
    parser.add_argument("--data", help="a CSV table of numbers, with no header")
    options = parser.parse_args()
    jax.config.update("jax_enable_x64", True)
    runs = [("planted rank 3", planted(), 6, 500 if options.quick else 2000)]
    if not options.quick:
        truth = covariance(options.data)
        runs += [("covariance of rank 5", truth, min(10, len(truth)), 40 * len(truth))]
    figure, axes = plt.subplots(figsize=(6, 3.6), layout="constrained")
    for name, truth, rank, n in runs:
        for method in "weight_norm", "factored_gd":
            error, found = recover(
                truth, rank, n=n, method=method, history=True, progress=True
            )
            print(f"{name}, {method}: error {error:.1e} after {found.steps} steps")
            assert found.history is not None
            axes.semilogy(found.history.residual, label=f"{name}, {method}")
    axes.set(xlabel="step", ylabel="relative misfit")
    axes.legend(loc="upper left", bbox_to_anchor=(1, 1))
    save_figure("matrix_sensing", figure)


if __name__ == "__main__":
    main()

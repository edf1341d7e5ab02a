"""Logistic regression in an L1 ball, by Frank-Wolfe, to a certified gap of 1e-4."""

import pathlib
import sys
from typing import Literal, get_args

import _libsvm
import matplotlib.pyplot as plt
import numpy as np

from jaxopt_suite import sets, solvers

sys.path.append(str(pathlib.Path(__file__).parents[1]))
from _common import command_line, save_figure

Method = Literal["optimistic", "vanilla", "heavy_ball"]


def fit(rows: np.ndarray, radius: float, method: Method) -> solvers.CertifiedSolution:
    return solvers.frank_wolfe(
        _libsvm.mean_loss,
        sets.L1Ball(radius),
        np.zeros(rows.shape[1]),
        args=(rows,),
        method=method,
        rtol=0,
        atol=1e-4,
        max_steps=100_000,
        history=True,
        progress=True,
    )


def main() -> None:
    parser = command_line(__doc__)
    parser.add_argument("--data", help="a two-class file in LIBSVM's format")
    options = parser.parse_args()
    figure, axes = plt.subplots(figsize=(6, 3.6), layout="constrained")
    rows, radius = _libsvm.signed_rows(options.data), 2 if options.quick else 20
    for method in get_args(Method)[: 2 if options.quick else 3]:
        found = fit(rows, radius, method)
        print(f"{method:11}{found}, {np.count_nonzero(found.x)} weights in use")
        assert found.history is not None
        axes.loglog(np.arange(100_000) + 1, found.history.residual, label=method)
    axes.set(xlabel="step", ylabel="certified gap")
    axes.legend()
    save_figure("sparse_logistic", figure)


if __name__ == "__main__":
    main()

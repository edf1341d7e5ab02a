"""Logistic regression from a far start, by regularized Newton with each curvature."""

import pathlib
import sys

import _libsvm
import jax
import matplotlib.pyplot as plt
import numpy as np

from jaxopt_suite import solvers

sys.path.append(str(pathlib.Path(__file__).parents[1]))
from _common import command_line, save_figure

CURVATURES = {
    "exact": "exact",
    "zero": "zero",
    "Fisher": solvers.FisherCurvature(
        _libsvm.losses, mean=True, regularizer_fn=_libsvm.ridge
    ),
}


def main() -> None:
    parser = command_line(__doc__)
    parser.add_argument("--data", help="a two-class file in LIBSVM's format")
    options = parser.parse_args()
    figure, axes = plt.subplots(figsize=(6, 3.6), layout="constrained")
    jax.config.update("jax_enable_x64", True)
    rows, values = _libsvm.signed_rows(options.data), {}
    for name in list(CURVATURES)[: 2 if options.quick else 3]:
        found = solvers.regularized_newton(
            _libsvm.ridge_loss,
            np.full(rows.shape[1], 10.0),
            args=(rows,),
            curvature=CURVATURES[name],
            step_rule="plain",
            max_steps=300,
            history=True,
            progress=True,
        )
        print(f"{name:7}{found}, {found.solves} solves")
        assert found.history is not None
        values[name] = np.asarray(found.history.value)
    for name, value in values.items():
        excess = np.maximum(value - np.nanmin(values["exact"]), 1e-16)
        axes.loglog(np.arange(300) + 1, excess, label=name)
    axes.set(xlabel="step", ylabel="objective above its least")
    axes.legend(title="curvature")
    save_figure("newton_curvatures", figure)


if __name__ == "__main__":
    main()

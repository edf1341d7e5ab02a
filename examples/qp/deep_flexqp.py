"""Deep FlexQP: a policy for each family of QPs, against the best fixed parameters.

Each policy is trained on small problems, and tested on new ones of that size and of
five times that size. The fixed parameters are tuned on the test problems themselves.
SVM and lasso are also fitted to scikit-learn's breast cancer and diabetes data.
"""

import pathlib
import sys

import jax
import matplotlib.pyplot as plt
import numpy as np
from _families import FAMILIES, sample
from _iterations import best_fixed, steps_to_solve

from jaxopt_suite import qp

sys.path.append(str(pathlib.Path(__file__).parents[1]))
from _common import command_line, save_figure


def experiment(name: str, *, quick: bool = False) -> dict[int, dict[str, float]]:
    """Returns the median steps to 1e-4 by size and solver."""
    policy = qp.train_policy(
        sample(name, 500, seed=0),
        key=jax.random.key(0),
        num_steps=40 if quick else 300,
        progress=True,
    )
    results = {}
    for size in (1,) if quick else (1, 5):
        problems = sample(name, 4 if quick else 20, seed=1, size=size)
        solvers = {
            "learned": policy,
            "pretrained": qp.DeepFlexQP.pretrained(),
            "plain": None,
        }
        if not quick:
            solvers["best fixed"] = best_fixed(problems)
        results[size] = {
            label: float(np.median(steps_to_solve(problems, solver)))
            for label, solver in solvers.items()
        }
    return results


def main() -> None:
    parser = command_line(__doc__)
    quick = parser.parse_args().quick
    jax.config.update("jax_enable_x64", True)
    rows = {
        f"{name}, {size}x": steps
        for name in (["random"] if quick else FAMILIES)
        for size, steps in experiment(name, quick=quick).items()
    }
    labels = list(next(iter(rows.values())))
    print(f"{'median steps to 1e-4':24}", *(f"{x:>11}" for x in labels))
    for title, steps in rows.items():
        print(f"{title:24}", *(f"{x:11.1f}" for x in steps.values()))

    figure, ax = plt.subplots(layout="constrained")
    for label, marker in zip(labels, "o+sx", strict=False):
        steps = [x[label] for x in rows.values()]
        ax.plot(steps, list(rows), marker, markersize=8, fillstyle="none", label=label)
    ax.set(xscale="log", xlabel="median steps to 1e-4", ylabel="family and size")
    ax.grid(axis="y", color="0.9")
    figure.legend(loc="outside upper center", ncols=len(labels))
    save_figure("deep_flexqp", figure)


if __name__ == "__main__":
    main()

"""A lasso over 30 nodes by untuned DS-ADMM, and by tuned NIDS and PG-EXTRA.

The data is scikit-learn's digits, odd against even, or a two-class file in LIBSVM's
format. It runs on a random graph and on a ring.
"""

import pathlib
import sys
from collections.abc import Sequence
from typing import Any

import jax
import matplotlib.pyplot as plt
import numpy as np
import sklearn.linear_model
from _data import two_classes
from tqdm import tqdm

from jaxopt_suite import distributed

sys.path.append(str(pathlib.Path(__file__).parents[1]))
from _common import command_line, save_figure

NODES, L1, GAP = 30, 1e-3, 1e-6
BASELINES = ("NIDS", "nids"), ("PG-EXTRA", "pg_extra")


def networks() -> dict[str, distributed.Network]:
    return {
        "random": distributed.Network.random(NODES, 0.5, key=jax.random.key(0)),
        "ring": distributed.Network.ring(NODES),
    }


def rounds_to(gaps: np.ndarray, rounds_a_step: int) -> float:
    """The rounds until the gap is first under 1e-6."""
    reached = gaps < GAP
    return rounds_a_step * (1 + float(reached.argmax())) if reached.any() else np.inf


def experiment(
    data: tuple[np.ndarray, np.ndarray],
    network: distributed.Network,
    rounds: int,
    factors: Sequence[float] = (0.7, 1.1, 1.25, 1.5),
    baselines: Sequence[tuple[str, str]] = BASELINES,
) -> dict[str, tuple[np.ndarray, int]]:
    """Returns each method's gap after each step, and its rounds a step.

    A baseline takes the best of its default rate and that rate times each factor.
    """
    lasso = sklearn.linear_model.Lasso(
        L1, fit_intercept=False, tol=1e-10, max_iter=10**5, precompute=True
    )
    x = lasso.fit(*data).coef_
    least = ((data[0] @ x - data[1]) ** 2).mean() / 2 + L1 * abs(x).sum()
    parts = zip(*(np.array_split(a, NODES) for a in data), strict=True)
    (features, targets), present = distributed.stack_nodes(list(parts))

    def run(solve: Any, steps: int, **settings: Any) -> tuple[np.ndarray, float]:
        with jax.enable_x64(True):
            loss = distributed.LeastSquares(features, targets, present)
            found = solve(
                loss,
                distributed.ElasticNet(L1),
                network,
                max_steps=steps,
                history=True,
                **settings,
            )
        return np.asarray(found.history.value) - least, float(found.step_size)

    results = {"DS-ADMM": (run(distributed.ds_admm, rounds // 2)[0], 2)}
    for name, method in baselines:
        solve = distributed.decentralized_gradient
        gaps, default = run(solve, rounds, method=method)
        tries = [gaps] + [
            run(solve, rounds, method=method, learning_rate=factor * default)[0]
            for factor in tqdm(factors, name)
        ]
        results[name] = min(tries, key=lambda x: (rounds_to(x, 1), np.nanmin(x))), 1
    return results


def main() -> None:
    parser = command_line(__doc__)
    parser.add_argument("--data", help="a two-class file in LIBSVM's format")
    options = parser.parse_args()
    data, graphs = two_classes(options.data), networks()
    size: Any = (2000, (), BASELINES[:1]) if options.quick else (10_000,)
    if options.quick:
        del graphs["ring"]
    figure, panels = plt.subplots(
        1,
        len(graphs),
        figsize=(9, 3.6),
        layout="constrained",
        squeeze=False,
        sharey=True,
    )
    for axes, (title, network) in zip(panels[0], graphs.items(), strict=True):
        results = experiment(data, network, *size)
        print(
            f"{title}: {network}\n  {'to a gap of 1e-6':18}{'rounds':>8}{'vectors':>9}"
        )
        for name, (gaps, each) in results.items():
            rounds = rounds_to(gaps, each)
            print(f"  {name:18}{rounds:8.0f}{each * rounds:9.0f}")
            axes.loglog(each * (1 + np.arange(len(gaps))), gaps, label=name)
        axes.set(
            title=f"{title} graph",
            xlabel="rounds of talk",
            ylabel="objective above its least",
            ylim=(1e-9, 1),
        )
    panels[0, 0].legend()
    save_figure("decentralized_lasso", figure)


if __name__ == "__main__":
    main()

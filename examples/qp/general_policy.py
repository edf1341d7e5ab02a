"""Trains the general policy that ships as `qp.DeepFlexQP.pretrained()`.

It sees random problems of many kinds, and portfolio, SVM and lasso problems. It never
sees Huber fitting or real data, on which it is then compared with the plain ADMM. To
replace the shipped file, pass `--output jaxopt_suite/qp/general_policy.json`.
"""

import pathlib
import sys

import jax
import matplotlib.pyplot as plt
import numpy as np
from _families import sample
from _iterations import steps_to_solve

from jaxopt_suite import qp

sys.path.append(str(pathlib.Path(__file__).parents[1]))
from _common import command_line, save_figure

UNSEEN = ("huber", "breast_cancer_svm", "diabetes_lasso")


def varied(count: int, n: int, equalities: int, inequalities: int, seed: int) -> dict:
    """Boxed problems of any rank, condition and sparsity, half with soft rows."""
    rng = np.random.default_rng(seed)

    def spread(low: float, high: float, *shape: int) -> np.ndarray:
        return 10 ** rng.uniform(low, high, (count, *shape))

    def matrix(rows: int) -> np.ndarray:
        shape = count, rows, n
        kept = rng.random(shape) < spread(-0.8, 0, 1, 1)
        return rng.normal(size=shape) * (kept | np.eye(rows, n, dtype=bool))

    def sometimes(share: float, *shape: int) -> np.ndarray:
        return rng.random((count, *shape)) < share

    root = matrix(n) * spread(-1.5, 0, n, 1) ** rng.random((count, 1, 1))
    root *= ~(sometimes(0.3, 1, 1) & sometimes(0.5, n, 1))
    A, G, x = matrix(equalities), matrix(inequalities), rng.normal(size=(count, n, 1))
    width, soft = spread(-0.5, 1, 1), sometimes(0.5, 1)
    missed = soft * sometimes(0.1, inequalities) * rng.random((count, inequalities))
    price = np.where(soft, spread(0, 2.5, 1), np.inf)
    return {
        "P": root.mT @ root,
        "q": spread(-1, 1.5, 1) * rng.normal(size=(count, n)),
        "A": A,
        "b": (A @ x)[..., 0],
        "G": G,
        "h": (G @ x)[..., 0] + width * (rng.random((count, inequalities)) - 2 * missed),
        "lb": x[..., 0] - 3 * width * rng.random((count, n)),
        "ub": x[..., 0] + 3 * width * rng.random((count, n)),
        "penalty": {"eq": price[:, 0], "ineq": price[:, 0]},
    }


def train(quick: bool) -> qp.DeepFlexQP:
    key = jax.random.key(0)
    if quick:
        return qp.train_policy(sample("svm", 100, seed=0), key=key, num_steps=40)
    families = [
        varied(2000, 12, 2, 20, seed=0),
        sample("random", 500, seed=1),
        sample("portfolio", 500, seed=2),
        varied(2000, 24, 12, 12, seed=3),
        sample("svm", 500, seed=4),
        sample("portfolio", 500, seed=5, size=3),
        sample("lasso", 500, seed=6),
    ]
    return qp.train_policy(families, key=key, num_steps=2800, progress=True)


def main() -> None:
    parser = command_line(__doc__)
    parser.add_argument("--output", default="outputs/general_policy.json")
    options = parser.parse_args()
    jax.config.update("jax_enable_x64", True)
    pathlib.Path(options.output).parent.mkdir(exist_ok=True)
    policy = train(options.quick)
    policy.save(options.output)
    print(f"Saved {options.output}")

    print(f"{'median steps to 1e-4':24}{'policy':>8}{'plain ADMM':>12}")
    figure, ax = plt.subplots(layout="constrained")
    for index, name in enumerate(UNSEEN[: 1 if options.quick else None]):
        problems = sample(name, 50, seed=100)
        learned, plain = (steps_to_solve(problems, x) for x in (policy, None))
        print(f"{name:24}{np.median(learned):8.0f}{np.median(plain):12.0f}")
        ax.ecdf(learned, color=f"C{index}", label=f"{name}, policy")
        ax.ecdf(plain, color=f"C{index}", linestyle=":", label=f"{name}, plain ADMM")
    ax.set(xscale="log", xlabel="steps to 1e-4", ylabel="share solved")
    ax.set_title("Families that the policy never saw")
    figure.legend(loc="outside lower center", ncols=2)
    save_figure("general_policy", figure)


if __name__ == "__main__":
    main()

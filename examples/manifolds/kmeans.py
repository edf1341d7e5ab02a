"""K-means by cubic Newton, beside the first-order method and scikit-learn's Lloyd."""

import pathlib
import sys

import _mixtures
import jax
import matplotlib.pyplot as plt
import numpy as np
from sklearn import cluster, datasets, preprocessing

from jaxopt_suite import manifolds

sys.path.append(str(pathlib.Path(__file__).parents[1]))
from _common import command_line, read_table, save_figure


def real_data() -> dict[str, tuple[np.ndarray, int]]:
    iris = np.asarray(datasets.load_iris(return_X_y=True)[0])
    wine = np.asarray(preprocessing.scale(datasets.load_wine(return_X_y=True)[0]))
    return {"iris": (iris, 3), "wine": (wine, 3)}


def lloyd_inertia(points: np.ndarray, k: int) -> float:
    model = cluster.KMeans(k, random_state=0).set_params(n_init=10)
    return -float(model.fit(points).score(points))


def main() -> None:
    parser = command_line(__doc__)
    parser.add_argument("--data", help="a CSV file with no header, a point in each row")
    parser.add_argument("-k", type=int, default=3, help="its number of clusters")
    options = parser.parse_args()
    jax.config.update("jax_enable_x64", True)
    sets, key = {"mixture": (_mixtures.mixture(100)[0], 4)}, jax.random.key(0)
    if options.data:
        sets = {"data": (read_table(options.data), options.k)}
    elif not options.quick:
        sets |= real_data()
    figure, axes = plt.subplots(figsize=(6, 3.6), layout="constrained")
    for name, (points, k) in sets.items():
        found = manifolds.manifold_kmeans(
            points, k, key=key, history=True, progress=True
        )
        _, steps = _mixtures.nonnegative_low_rank(points, k, key)
        print(
            f"{name}: inertia {found.rounded_inertia:.3f}, polished {found.value:.3f}, "
            f"scikit-learn's {lloyd_inertia(points, k):.3f}; {found.steps} Newton "
            f"steps, {steps} first-order steps"
        )
        assert found.history is not None
        axes.semilogy(found.history.residual, label=name)
    axes.set(xlabel="Newton step", ylabel="relative gradient")
    axes.legend()
    save_figure("kmeans", figure)


if __name__ == "__main__":
    main()

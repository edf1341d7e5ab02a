"""The cost of approximate W_p plans over the optimum, beside a random matching's.

In many dimensions even a random matching is within 4 + eps, so the plane tells most.
"""

import pathlib
import sys

import jax
import matplotlib.pyplot as plt
import numpy as np
from sklearn.datasets import load_digits
from tqdm import tqdm

from jaxopt_suite import transport

sys.path.append(str(pathlib.Path(__file__).parents[1]))
from _common import command_line, save_figure

POWERS = (1, 2, 5, 50, np.inf)


def clouds(n: int, seed: int) -> dict[str, np.ndarray]:
    """Returns pairs of n points each."""
    rng = np.random.default_rng(seed)
    images = rng.permutation(np.asarray(load_digits(return_X_y=True)[0]))
    return {
        "uniform, 2-D": rng.random((2, n, 2)),
        "normal, 2-D": rng.normal(size=(2, n, 2)),
        "uniform, 10-D": rng.random((2, n, 10)),
        "digits, 64-D": images[: 2 * n].reshape(2, n, -1),
    }


def ratios(pair: np.ndarray, p: float, graphs: list, seed: int) -> dict[str, float]:
    (x, y), key = pair, jax.random.key(seed)
    least = float(transport.exact_wp(x, y, p=p).check().value)
    costs = {
        graph: transport.wp_transport(x, y, p=p, key=key, graph=graph).check().value
        for graph in graphs
    }
    lengths = np.linalg.norm(x - y, axis=1)
    costs["random"] = np.linalg.norm(lengths, p) / len(x) ** (1 / p)
    return {name: float(cost) / least for name, cost in costs.items()}


def main() -> None:
    parser = command_line(__doc__)
    parser.add_argument("--data", help="a .npy file of two clouds, of shape (2, n, d)")
    options = parser.parse_args()
    pairs = {"yours": np.load(options.data)} if options.data else clouds(400, 0)
    graphs = ["hub"] if options.quick else ["hub", "spanner"]
    if options.quick:
        pairs = {name: pair[:, :60] for name, pair in [*pairs.items()][:1]}
    print(f"{'Cost over the optimum, at p =':34}", *(f"{p:6}" for p in POWERS))
    for name, pair in tqdm(pairs.items()):
        found = [ratios(pair, p, graphs, 0) for p in POWERS]
        for method in found[0]:
            row = " ".join(f"{x[method]:6.2f}" for x in found)
            tqdm.write(f"  {name:20}{method:12} {row}")

    x, y = next(iter(pairs.values()))
    figure, axes = plt.subplots(1, 3, figsize=(11, 4), layout="constrained")
    for panel, p in zip(axes, (1, 2, np.inf), strict=True):
        found = transport.wp_transport(x, y, p=p, key=jax.random.key(0))
        rows, columns, mass = map(np.asarray, found.x)
        moves = np.stack([x[rows[mass > 0]], y[columns[mass > 0]]])
        panel.plot(moves[..., 0], moves[..., 1], color="gray", linewidth=0.7)
        for label, points in ("sources", x), ("targets", y):
            panel.plot(points[:, 0], points[:, 1], ".", markersize=4, label=label)
        panel.set(title=f"p = {p}: cost {found.value:.3f}", aspect="equal")
    figure.legend(handles=axes[0].lines[-2:], loc="outside lower center", ncols=2)
    save_figure("wp_matching", figure)


if __name__ == "__main__":
    main()

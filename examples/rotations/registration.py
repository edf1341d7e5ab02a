"""Recovers the rotation of a real point cloud from noisy and partly wrong matches.

The cloud is the depth map of the Middlebury motorcycle, from scikit-image, or the rows
of a text file. The paper's comparison of the solvers on random directions comes first.
"""

import functools
import pathlib
import sys

import jax
import matplotlib.pyplot as plt
import numpy as np
import skimage.data
from scipy.spatial.transform import Rotation
from tqdm import tqdm

from jaxopt_suite import rotations

sys.path.append(str(pathlib.Path(__file__).parents[1]))
from _common import command_line, save_figure

NOISE = 0.02


def motorcycle() -> np.ndarray:
    disparity = skimage.data.stereo_motorcycle()[2]
    row, column = np.nonzero(np.isfinite(disparity))
    rays = np.c_[column - 311.193, row - 254.877, np.full(len(row), 994.978)]
    return rays / (disparity[row, column, None] + 31.086)


def degrees(found: jax.Array | np.ndarray, truth: np.ndarray) -> np.ndarray:
    return np.degrees(rotations.geodesic_angle(found, truth))


def solver_errors(n: int, trials: int) -> dict[str, float]:
    """Returns median errors for n random directions, with noise of 0.1."""
    rng = np.random.default_rng(0)
    truth = Rotation.random(trials, rng).as_matrix()
    a = rng.normal(size=(trials, n, 3))
    a /= np.linalg.norm(a, axis=2, keepdims=True)
    b = a @ truth.mT + 0.1 * rng.normal(size=a.shape)
    b /= np.linalg.norm(b, axis=2, keepdims=True)
    weights = rng.uniform(size=(trials, n))
    data = zip(b, a, weights, strict=True)
    found = {
        "SciPy": np.array([Rotation.align_vectors(*x)[0].as_matrix() for x in data]),
        "adjugate": rotations.wahba(a, b, weights, solver="adjugate").matrix,
    }
    for method in "sphere", "stereographic", "mobius":
        found[method] = rotations.wahba(a, b, weights, method=method).matrix
    return {name: float(np.median(degrees(x, truth))) for name, x in found.items()}


def outlier_errors(
    cloud: np.ndarray, share: float, trials: int
) -> dict[str, np.ndarray]:
    """Returns the errors from 200 matches, of which a share are to random points."""
    rng = np.random.default_rng(0)
    cloud = (cloud - cloud.mean(0)) / np.linalg.norm(cloud.std(0))
    truth = Rotation.random(trials, rng).as_matrix()
    a, others = rng.choice(cloud, (2, trials, 200))
    b = np.where(np.arange(200)[:, None] < 200 * share, others, a) @ truth.mT
    b += NOISE * rng.normal(size=b.shape)
    robust = jax.vmap(functools.partial(rotations.robust_wahba, scale=3 * NOISE))
    return {
        "least squares": degrees(rotations.wahba(a, b).matrix, truth),
        "robust": degrees(robust(a, b).matrix, truth),
    }


def main() -> None:
    parser = command_line(__doc__)
    parser.add_argument("--data", help="a text file with x, y and z on each line")
    options = parser.parse_args()
    cloud = (
        np.loadtxt(options.data, usecols=(0, 1, 2)) if options.data else motorcycle()
    )
    for n in () if options.quick else (3, 100):
        errors = solver_errors(n, 2000)
        print(
            f"Median degrees, n = {n}:", *(f"{k} {x:.2f} " for k, x in errors.items())
        )
    shares, trials = (0, 0.3, 0.5, 0.7, 0.8, 0.9), 10 if options.quick else 200
    runs = [outlier_errors(cloud, share, trials) for share in tqdm(shares)]
    figure, axes = plt.subplots(figsize=(6, 3.8), layout="constrained")
    print(f"{'Share of wrong matches':32}", *(f"{share:6}" for share in shares))
    for name in runs[0]:
        errors = np.array([run[name] for run in runs])
        low, median, high = np.quantile(errors, [0.1, 0.5, 0.9], 1)
        print(f"{name + ', median degrees':32}", *(f"{x:6.2f}" for x in median))
        print(
            f"{'  within 2 degrees':32}", *(f"{x:6.0%}" for x in (errors < 2).mean(1))
        )
        axes.semilogy(shares, median, "o-", label=name)
        axes.fill_between(shares, low, high, alpha=0.2)
    axes.set(xlabel="share of wrong matches", ylabel="error in degrees")
    axes.set_title("median, and 10% to 90% of the trials")
    axes.legend()
    save_figure("registration", figure)


if __name__ == "__main__":
    main()

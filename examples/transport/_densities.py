"""The paper's four shapes, POT's barycenters, and the exact objective of any."""

import numpy as np
import ot
from numpy.typing import ArrayLike
from scipy.ndimage import gaussian_filter

# The paper's weights of the four shapes, and its objectives at 1024 x 1024.
PAPER = {
    (2 / 3, 0, 0, 1 / 3): 3.917e-3,
    (0, 0, 1 / 3, 2 / 3): 1.646e-3,
    (1 / 3, 1 / 4, 1 / 6, 1 / 4): 5.923e-3,
}


def shapes(n: int) -> np.ndarray:
    """Returns two discs, a drop, a ring and a flower, each n x n with a sum of 1."""
    x, y = np.meshgrid(*[(np.arange(n) + 0.5) / n] * 2)
    r, angle = np.hypot(x - 0.5, y - 0.5), np.arctan2(y - 0.5, x - 0.5)
    masks = [
        np.minimum(np.hypot(x - 0.3, y - 0.3), np.hypot(x - 0.7, y - 0.7)) < 0.15,
        (x - 0.5) ** 2 < (0.9 - y) ** 3 * (y - 0.1),
        (r > 0.2) & (r < 0.4),
        r < 0.35 * abs(np.sin(2 * angle)) ** 0.4,
    ]
    found = np.stack([gaussian_filter(1.0 * x, 50 * n / 1024) * x for x in masks])
    return found / found.sum((1, 2), keepdims=True)


def objective(candidate: ArrayLike, densities: ArrayLike, weights: ArrayLike) -> float:
    """Returns the sum of weight x W_2^2 / 2, by POT's network simplex."""

    def support(density: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
        density = np.asarray(density, float)
        kept = density > 1e-9 * density.max()
        return np.argwhere(kept) / max(kept.shape), density[kept] / density[kept].sum()

    x, a = support(candidate)
    total = 0.0
    for weight, density in zip(np.asarray(weights), np.asarray(densities), strict=True):
        if weight:
            y, b = support(density)
            cost = ot.emd2(a, b, ot.dist(x, y), numItermax=10**9)
            total += weight * float(np.asarray(cost)) / 2
    return total / float(np.sum(weights))


def entropic(
    densities: np.ndarray, weights: ArrayLike, *, debiased: bool
) -> np.ndarray:
    """Returns POT's convolutional barycenter, at the paper's regularization."""
    solve = ot.bregman.convolutional_barycenter2d
    if debiased:
        solve = ot.bregman.convolutional_barycenter2d_debiased
    weights = np.asarray(weights, float)
    used = densities[weights > 0]
    used = used / used.sum((1, 2), keepdims=True)
    return np.asarray(
        solve(used, 5e-3, weights[weights > 0] / weights.sum(), warn=False)
    )

"""Masses as whole numbers, in which flows are exact."""

import math

import numpy as np


def _small_multiples(masses: np.ndarray, eps: float) -> np.ndarray | None:
    """Returns small whole numbers in the masses' ratios, if rounding allows any."""
    ratios = np.unique(masses) / masses.min()
    for least in range(1, 1025):
        scaled = least * ratios
        if scaled[-1] * eps > 1e-2:
            break
        if (abs(scaled - np.rint(scaled)) <= 2 * eps * scaled).all():
            return np.rint(least * masses / masses.min()).astype(np.int64)
    return None


def whole_masses(
    a: np.ndarray, b: np.ndarray, most: int, eps: float
) -> tuple[np.ndarray, np.ndarray]:
    """Returns positive whole numbers in proportion, with one total of at most `most`.

    W_inf counts the least mass that moves. So rounding must not split what is equal,
    such as 0.1 + 0.2 and 0.3, and no mass may vanish.
    """
    supply, demand = _small_multiples(a, eps), _small_multiples(b, eps)
    if supply is not None and demand is not None:
        total = math.lcm(int(supply.sum()), int(demand.sum()))
        if total <= most:
            return supply * (total // supply.sum()), demand * (total // demand.sum())
    shares = [x / math.fsum(x) * (most - len(a) - len(b)) for x in (a, b)]
    counts = [np.maximum(np.rint(x), 1).astype(np.int64) for x in shares]
    total = max(x.sum() for x in counts)
    for count, share in zip(counts, shares, strict=True):
        # In proportion to the masses, which keeps the small ones as they are.
        order = np.argsort(-share, kind="stable")
        reached = np.cumsum(share[order])
        added = np.ceil(reached / reached[-1] * (total - count.sum()))
        count[order] += np.diff(added, prepend=0).astype(np.int64)
    return counts[0], counts[1]

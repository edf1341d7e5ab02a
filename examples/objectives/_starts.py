"""Means from which descent towards a target at 0 takes a known course."""

from typing import Any

import jax
import numpy as np
import scipy.optimize


def _stationary_distance(components: int) -> float:
    """The s at which the loss of the means (s, -s, 0, ...) is greatest."""
    x = np.linspace(-12, 12, 2401)

    def gain(s: float) -> float:
        pull = (
            s
            * np.sinh(s * x)
            / (np.cosh(s * x) + (components / 2 - 1) * np.exp(s**2 / 2))
        )
        return -(pull**2 * np.exp(-(x**2) / 2)).sum()

    found: Any = scipy.optimize.minimize_scalar(
        gain, bounds=(1, 8), options={"xatol": 1e-10}
    )
    return float(found.x)


def stationary(components: int) -> np.ndarray:
    """Means at s, -s and 0, where the gradient is zero and the loss is not."""
    means = np.zeros((components, 1))
    means[:2, 0] = np.array([1, -1]) * _stationary_distance(components)
    return means


def far(regime: str, components: int, dim: int, distance: float) -> np.ndarray:
    """Means around a point at some distance on the first axis. Needs float64.

    "tight" ones differ by 1e-7, and "random" ones by 1. With "one_ahead" all are equal,
    but for one that is `exp(-distance / 100)` nearer.
    """
    means = np.zeros((components, dim))
    means[:, 0] = distance
    if regime == "one_ahead":
        means[0, 0] -= np.exp(-distance / 100)
        return means
    noise = np.asarray(jax.random.normal(jax.random.key(0), means.shape))
    return means + {"tight": 1e-7, "random": 1}[regime] * noise

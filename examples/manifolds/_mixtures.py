"""Planted clusters, and the first-order baseline for K-means' relaxation."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax


def mixture(n: int, seed: int = 0, k: int = 4) -> tuple[np.ndarray, np.ndarray]:
    """Unit Gaussians on a simplex, 1.2 times the threshold of exact recovery apart."""
    threshold = 4 * (1 + np.sqrt(1 + k * k / (n * np.log(n)))) * np.log(n)
    labels = np.arange(n) % k
    noise = np.random.default_rng(seed).normal(size=(n, k))
    return np.sqrt(0.6 * threshold) * np.eye(k)[labels] + noise, labels


@functools.partial(jax.jit, static_argnames=("k", "max_steps"))
def nonnegative_low_rank(
    points: Array,
    k: int,
    key: Array,
    rate: float = 0.8,
    penalty: float = 0.3,
    rtol: float = 1e-7,
    max_steps: int = 200_000,
) -> tuple[Array, Array]:
    """Returns U and the steps: projected gradients on an augmented Lagrangian.

    It keeps U >= 0 and `norm(U)**2 = k` by projection, and prices `U @ U.T @ 1 = 1`
    ("Statistically Optimal K-means Clustering via Nonnegative Low-rank Semidefinite
    Programming", Zhuang, Chen, Yang and Zhang). The points are scaled to norm 1. The
    default rate and penalty were the best of 15 pairs on `mixture(100)`.
    """
    data = points - points.mean(0)
    data, n = data / jnp.linalg.norm(data), len(points)

    def project(u: Array) -> Array:
        u = jnp.maximum(u, 0)
        return u * k**0.5 / jnp.linalg.norm(u)

    def step(carry: tuple[Array, ...]) -> tuple[Array, ...]:
        u, prices, _, steps = carry
        excess = u @ u.sum(0) - 1
        raised = prices + penalty / n * excess
        gradient = jnp.outer(raised, u.sum(0)) + raised @ u - 2 * data @ (data.T @ u)
        new = project(u - rate * gradient)
        slope, error = jnp.linalg.norm(new - u) / rate, jnp.linalg.norm(excess) / n**0.5
        prices = jnp.where(slope < jnp.maximum(penalty * error, rtol), raised, prices)
        return new, prices, jnp.maximum(slope, error), steps + 1

    start = project(abs(jax.random.normal(key, (n, 2 * k))))
    u, _, _, steps = lax.while_loop(
        lambda carry: (carry[2] > rtol) & (carry[3] < max_steps),
        step,
        (start, jnp.zeros(n), jnp.ones(()), jnp.zeros((), int)),
    )
    return u, steps


def relaxed_inertia(points: np.ndarray, u: Array) -> float:
    centered = points - points.mean(0)
    return float((centered**2).sum() - ((centered.T @ np.asarray(u)) ** 2).sum())

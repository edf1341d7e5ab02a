"""CMA-ES for one emitter, with a Cholesky factor that is renewed only now and then."""

import math
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxopt_suite._numerics import matmul, solve_lower

# pyribs' restart rule: the least relative deviation, and a condition number of 1e14.
_TOL_X, _TOL_PIVOT = 1e-11, 1e-7


class Emitter(NamedTuple):
    """A Gaussian. With a diagonal covariance, it and its factor are vectors."""

    mean: Array
    step_size: Array
    covariance: Array
    factor: Array
    step_path: Array
    covariance_path: Array
    age: Array


class Rates(NamedTuple):
    """Hansen's default constants, and the generations between two factorizations."""

    weights: np.ndarray
    step_path: float
    covariance_path: float
    rank_one: float
    rank_mu: float
    damping: float
    period: int


def rates(n: int, size: int, diagonal: bool) -> Rates:
    """Returns the constants for `size` samples in `n` dimensions."""
    weights = math.log(size // 2 + 0.5) - np.log(np.arange(size // 2) + 1)
    weights /= weights.sum()
    mu_eff = float(1 / (weights**2).sum())
    boost = max((n + 2) / 3, 1) if diagonal else 1  # Ros and Hansen's sep-CMA-ES
    one = boost * 2 / ((n + 1.3) ** 2 + mu_eff)
    mu = min(1 - one, boost * 2 * (mu_eff - 2 + 1 / mu_eff) / ((n + 2) ** 2 + mu_eff))
    step = (mu_eff + 2) / (n + mu_eff + 5)
    damping = 1 + step + 2 * max(0, math.sqrt((mu_eff - 1) / (n + 1)) - 1)
    path = (4 + mu_eff / n) / (n + 4 + 2 * mu_eff / n)
    return Rates(
        weights, step, path, one, mu, damping, math.ceil(0.5 / (n * (one + mu)))
    )


def fresh(mean: Array, step_size: Array, diagonal: bool) -> Emitter:
    """Returns a round Gaussian."""
    unit = jnp.ones_like(mean) if diagonal else jnp.eye(len(mean), dtype=mean.dtype)
    zeros = jnp.zeros_like(mean)
    return Emitter(mean, step_size, unit, unit, zeros, zeros, jnp.zeros((), jnp.int32))


def sample(emitter: Emitter, normal: Array) -> Array:
    """Turns standard normal rows into candidates."""
    factor = emitter.factor
    steps = normal * factor if factor.ndim == 1 else matmul(normal, factor.T)
    return emitter.mean + emitter.step_size * steps


def update(emitter: Emitter, x: Array, merit: Array, c: Rates) -> Emitter:
    """Moves towards the better half. A merit of -inf weighs nothing."""
    n, diagonal = len(emitter.mean), emitter.factor.ndim == 1
    parents = jnp.argsort(-merit)[: len(c.weights)]
    weights = jnp.where(merit[parents] > -jnp.inf, c.weights.astype(x.dtype), 0)
    weights /= weights.sum()
    mu_eff = 1 / (weights**2).sum()
    steps = (
        jnp.where(weights[:, None] > 0, x[parents] - emitter.mean, 0)
        / emitter.step_size
    )
    y = (weights[:, None] * steps).sum(0)
    z = y / emitter.factor if diagonal else solve_lower(emitter.factor, y)

    cs, cc, age = c.step_path, c.covariance_path, emitter.age + 1
    step_path = (1 - cs) * emitter.step_path + jnp.sqrt(cs * (2 - cs) * mu_eff) * z
    power = (step_path**2).mean()
    h_sigma = power / (1 - (1 - cs) ** (2 * age.astype(x.dtype))) < 2 + 4 / (n + 1)
    path = (1 - cc) * emitter.covariance_path + h_sigma * jnp.sqrt(
        cc * (2 - cc) * mu_eff
    ) * y
    rows = jnp.vstack(
        [jnp.sqrt(c.rank_mu * weights)[:, None] * steps, math.sqrt(c.rank_one) * path]
    )
    decay = (
        1 - c.rank_one - c.rank_mu + jnp.where(h_sigma, 0, c.rank_one * cc * (2 - cc))
    )
    spread = (rows**2).sum(0) if diagonal else matmul(rows.T, rows)
    growth = jnp.exp(jnp.minimum(1, cs / c.damping * (power - 1) / 2))
    return Emitter(
        emitter.mean + emitter.step_size * y,
        emitter.step_size * growth,
        decay * emitter.covariance + spread,
        emitter.factor,
        step_path,
        path,
        age,
    )


def should_restart(emitter: Emitter, merit: Array, first_step_size: Array) -> Array:
    """Whether the ranking is flat, or the Gaussian has collapsed or degenerated."""
    pivots, variances = (
        x if x.ndim == 1 else jnp.diag(x) for x in (emitter.factor, emitter.covariance)
    )
    deviations = emitter.step_size * jnp.sqrt(variances)
    rounding = jnp.finfo(deviations.dtype).eps * abs(emitter.mean)
    least = jnp.maximum(_TOL_X * first_step_size, 4 * rounding)
    # Once a full covariance's narrowest axis is lost in rounding, it learns only noise.
    lost = (emitter.step_size * pivots < rounding) & (first_step_size > 1e3 * rounding)
    return ~(
        (merit.max() > merit.min())
        & (pivots.min() > _TOL_PIVOT * pivots.max())
        & (deviations > least).any()
        & ~(lost.any() & (emitter.factor.ndim == 2))
        & jnp.isfinite(deviations + emitter.mean).all()
    )

"""Fills the holes in a table of scores, by a low-rank fit to the cells that it has."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxopt_suite._core import repeat
from jaxopt_suite._numerics import gauss_jordan, matmul

_RANK = 5  # beside a level for each model and each item
_PENALTY = 5.0  # on the factors, for standardized scores; the levels get a tenth
_SWEEPS = 12


def filled(scores: Array, seen: Array, key: Array) -> tuple[Array, Array]:
    """Returns the table with each hole's expected score, and with a random one.

    An expected score knows the model's whole row, and as an anchor would look far
    better than a real one. The random score has a real one's noise.
    """
    start_key, draw_key = jax.random.split(key)
    low = jnp.where(seen, scores, 1).min()
    width = jnp.where(seen, scores, 0).max() - low
    x = jnp.where(seen & (width > 0), (scores - low) / width, 0)
    mask = seen.astype(x.dtype)

    def mean(values: Array) -> Array:
        return (mask * values).sum() / mask.sum()

    center = mean(x)
    spread = jnp.sqrt(mean((x - center) ** 2)) + 1e-9
    fit = _low_rank((x - center) / spread, mask, start_key)
    p = jnp.clip(center + spread * fit, 0, 1)
    # Scores of 0 and 1 have the variance p (1 - p), and those between them less.
    noise = jnp.sqrt(jnp.fmin(mean((x - p) ** 2) / mean(p * (1 - p)), 1))
    drawn = p + noise * ((jax.random.uniform(draw_key, p.shape, p.dtype) < p) - p)
    return (
        jnp.where(seen, scores, low + width * p),
        jnp.where(seen, scores, low + width * drawn),
    )


def _low_rank(x: Array, mask: Array, key: Array) -> Array:
    """Alternating ridge regression. Each side's column 0 is its level."""
    penalty = _PENALTY * jnp.eye(1 + _RANK, dtype=x.dtype).at[0, 0].set(0.1)

    def regress(x: Array, mask: Array, other: Array) -> Array:
        design = other.at[:, 0].set(1)
        squares = (design[:, :, None] * design[:, None]).reshape(len(design), -1)
        grams = matmul(mask, squares).reshape(-1, *penalty.shape) + penalty
        moments = matmul(mask * (x - other[:, 0]), design)
        return jax.vmap(gauss_jordan)(grams, moments[..., None])[..., 0]

    def sweep(sides: tuple[Array, Array]) -> tuple[Array, Array]:
        items = regress(x.T, mask.T, sides[0])
        return regress(x, mask, items), items

    models = jax.random.normal(key, (len(x), 1 + _RANK), x.dtype).at[:, 0].set(0)
    items = jnp.zeros((x.shape[1], 1 + _RANK), x.dtype)
    models, items = repeat(_SWEEPS, sweep, (models, items))
    return models[:, :1] + items[:, 0] + matmul(models[:, 1:], items[:, 1:].T)

"""Models that rank prompts from the scores of others."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jax import Array

from jaxopt_suite._core import checks
from jaxopt_suite._numerics import descend, draw, matmul, shifted_solve
from jaxopt_suite.search._prompt_edits import length

_PENALTY = 2.0
_PAIRS = 256


def _features(genomes: Array, size: int, dtype: Any) -> Array:
    """Presence and length. Counts would reward repeating one component for ever."""
    rows = jnp.arange(len(genomes))[:, None]
    present = jnp.zeros((len(genomes), size + 1), dtype).at[rows, genomes].set(1)
    return present.at[:, -1].set(length(genomes).astype(dtype))  # padding landed there


def ridge(genomes: Array, targets: Array, counts: Array, size: int) -> Array:
    """Returns the weights of the components and of the length, and the intercept."""
    x, counts = _features(genomes, size, targets.dtype), counts.astype(targets.dtype)
    shares = counts / jnp.maximum(counts.sum(), 1)
    center, level = matmul(shares, x), matmul(shares, targets)
    x = jnp.sqrt(counts)[:, None] * (x - center)
    y = jnp.sqrt(counts) * (targets - level)
    if len(x) < size:
        weights = matmul(shifted_solve(matmul(x, x.T), _PENALTY, y), x)
    else:
        weights = shifted_solve(matmul(x.T, x), _PENALTY, matmul(y, x))
    return jnp.append(weights, level - matmul(center, weights))


def ridge_scores(weights: Array, genomes: Array) -> Array:
    """Predicts by the result of `ridge`."""
    x = _features(genomes, len(weights) - 2, weights.dtype)
    return matmul(x, weights[:-1]) + weights[-1]


def model_scores(model: Any, genomes: Array) -> Array:
    """Predicts by a user's module."""
    return jax.vmap(lambda x: checks.objective("surrogate", model(x)))(genomes)


def train_on_pairs(
    model: Any,
    genomes: Array,
    targets: Array,
    live: Array,
    key: Array,
    num_steps: int,
    learning_rate: Array,
) -> Any:
    """Returns the weights after Adam on -log sigmoid(better - worse - margin)."""
    weights, rest = eqx.partition(model, eqx.is_inexact_array)

    def loss(weights: Any, uniform: Array) -> Array:
        pairs = draw(live, uniform)
        found = model_scores(eqx.combine(weights, rest), genomes[pairs.ravel()])
        first, second = found.reshape(2, -1)
        gap = targets[pairs[0]] - targets[pairs[1]]
        terms = jax.nn.softplus(abs(gap) - jnp.sign(gap) * (first - second))
        return jnp.where(gap != 0, terms, 0).mean()

    uniform = jax.random.uniform(key, (num_steps, 2, _PAIRS))
    return descend(loss, optax.adam(learning_rate), weights, uniform).params

"""The prompts that SPRIG has scored, and the surrogates and the bandit they train."""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jax import Array

from jaxopt_suite._core import checks
from jaxopt_suite._numerics import descend, draw, matmul, shifted_solve, top_indices
from jaxopt_suite.search._sprig import _edits as edits
from jaxopt_suite.search._sprig._edits import length
from jaxopt_suite.search._statistics import score_floor

_MOST_ARMS = 60  # the components that the paper's bandit offers to "add"
_TIE_BREAK = 1e-3  # the noise on its confidence bounds

_PENALTY = 2.0  # of the ridge, on standardized scores
_PAIRS = 256  # in a step of a user's surrogate


class Record(NamedTuple):
    """Each distinct prompt told: its mean score, and its finite and all its trials."""

    x: Array
    scores: Array
    counts: Array
    trials: Array

    def rows_of(self, genomes: Array) -> Array:
        return edits.matches(genomes, self.x) & (self.trials > 0)

    def add(self, told: tuple[Array, Array]) -> tuple["Record", None]:
        genome, score = told
        same, finite = self.rows_of(genome), jnp.isfinite(score)
        worth = jnp.where(self.counts > 0, self.scores, jnp.finfo(score.dtype).min)
        spare = jnp.argmin(jnp.where(self.trials > 0, worth, -jnp.inf))
        known = same.any()
        row = jnp.where(known, jnp.argmax(same), spare)
        count = known * self.counts[row] + finite
        old, n = jnp.where(known, self.scores[row], 0), count.astype(score.dtype)
        mean = jnp.where(finite, old + (score / n - old / n), old)
        new = Record(genome, mean, count, known * self.trials[row] + 1)
        return jax.tree.map(lambda rows, x: rows.at[row].set(x), self, new), None


def credit(bandit: Array, record: Record, x: Array, scores: Array) -> Array:
    """Credits each component with the change that inserting it made to a score."""
    positions = jnp.arange(x.shape[1])
    shorter = jax.vmap(jax.vmap(edits.without, (None, 0)), (0, None))(x, positions)
    parents = record.rows_of(shorter) & (record.counts > 0)
    floor = score_floor(record.scores, record.counts > 0)
    before = jnp.maximum(record.scores[parents.argmax(-1)], floor)
    gains = jnp.maximum(scores, floor)[:, None] - before
    known = (
        parents.any(-1) & (x >= 0) & jnp.isfinite(gains) & jnp.isfinite(scores)[:, None]
    )
    return bandit.at[:, x].add(jnp.stack([jnp.where(known, gains, 0), known]))


def favored(bandit: Array, spread: Array, available: Array, key: Array) -> Array:
    """Marks the components of the highest upper confidence bounds."""
    gains, counts = bandit
    counts += 1
    bounds = gains / spread / counts + jnp.sqrt(2 * jnp.log(counts.sum()) / counts)
    bounds += _TIE_BREAK * jax.random.uniform(key, bounds.shape, bounds.dtype)
    arms = min(_MOST_ARMS, max(len(bounds) // 5, 5), len(bounds))
    best = top_indices(jnp.where(available, bounds, -jnp.inf), arms)
    return jnp.zeros_like(available).at[best].set(True) & available


def _features(genomes: Array, size: int, dtype: Any) -> Array:
    """Presence and length. Counts would reward repeating one component for ever."""
    rows = jnp.arange(len(genomes))[:, None]
    present = jnp.zeros((len(genomes), size + 1), dtype).at[rows, genomes].set(1)
    return present.at[:, -1].set(length(genomes).astype(dtype))  # padding landed there


def ridge(genomes: Array, targets: Array, counts: Array, size: int) -> Array:
    """Returns the weights of the components and of the length, and the intercept."""
    x, counts = _features(genomes, size, targets.dtype), counts.astype(targets.dtype)
    fractions = counts / jnp.maximum(counts.sum(), 1)
    center, level = matmul(fractions, x), matmul(fractions, targets)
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

    uniform = jax.random.uniform(key, (num_steps, 2, _PAIRS), jnp.float32)
    return descend(loss, optax.adam(learning_rate), weights, uniform).params

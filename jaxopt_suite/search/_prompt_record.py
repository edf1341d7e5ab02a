"""The prompts that SPRIG has scored, and the bandit that credits their components."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxopt_suite.search import _prompt_edits as edits
from jaxopt_suite.search._statistics import score_floor

_MOST_ARMS = 60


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
    gains, pulls = bandit[0] / spread, bandit[1] + 1
    bounds = gains / pulls + jnp.sqrt(2 * jnp.log(pulls.sum()) / pulls)
    bounds += 1e-3 * jax.random.uniform(key, bounds.shape, bounds.dtype)
    arms = min(_MOST_ARMS, max(len(bounds) // 5, 5), len(bounds))
    best = lax.top_k(jnp.where(available, bounds, -jnp.inf), arms)[1]
    return jnp.zeros_like(available).at[best].set(True) & available

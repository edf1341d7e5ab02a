"""Greedy selection that takes many choices in each round, for a large sparse matrix.

A round ranks the choices with the best gains. Each is valued as if all before it were
taken, and is taken if that is still about as much as any outside the round gains.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxopt_suite._core import while_loop
from jaxopt_suite._numerics import ratio
from jaxopt_suite.solvers._submodular._incidence import Columns, Sparse
from jaxopt_suite.solvers._submodular._set_functions import Rows

# With fewer choices than this, a round costs as much as a pass over the matrix.
LEAST_CHOICES = 10_000
# The most choices in a round, and the most pieces of their columns.
_CANDIDATES, _PIECES = 512, 3072
# A choice may fall short of the best one outside its round by this share.
_SHORTFALL = 0.01
# The search gives up after this many rounds, and one more for each so many choices.
_PATIENCE = 24


class Selection(NamedTuple):
    """The subset so far."""

    mask: Array
    loads: Array
    left: Array  # how many more may be taken
    rounds: Array
    done: Array


def _ordered_gains(rows: Rows, loads: Array, part: Columns, live: Array) -> Array:
    """Bounds from below what each live column gains after those before it.

    The first to reach a row finds its present load, and the rest that of all others.
    """
    entries = jnp.where(live[part.owners], part.entries, 0)
    ranks = jnp.where(entries > 0, part.owners, len(live))
    first = jnp.full(len(loads), len(live), ranks.dtype).at[part.rows].min(ranks)
    added = jnp.zeros_like(loads).at[part.rows].add(entries)
    others = jnp.where(first[part.rows] == ranks, 0, added[part.rows] - entries)
    return rows.column_gains(loads, part, others)


def batched_greedy(rows: Rows, limit: Array, due: Array) -> Selection:
    """Takes up to `limit` choices. It is not `done` if they overlap too much."""
    matrix = rows.matrix
    assert isinstance(matrix, Sparse)
    places, limit = jnp.arange(_CANDIDATES), jnp.floor(jnp.minimum(limit, rows.size))

    def one_round(last: Selection) -> Selection:
        gains = jnp.where(last.mask, 0, rows.gains(last.loads))
        # XLA's `top_k` is fast in float32 alone.
        keys = ratio(gains, gains.max()).astype(jnp.float32)
        chosen = lax.top_k(keys, _CANDIDATES)[1]
        gains = gains[chosen]
        part, fits = matrix.some_columns(chosen, _PIECES)
        ranked = fits & (places < last.left) & (gains > 0)
        least = (1 - _SHORTFALL) * jnp.where(ranked, gains, jnp.inf).min()
        linear = jnp.broadcast_to(rows.linear, rows.size)[chosen]
        ordered = _ordered_gains(rows, last.loads, part, ranked) + linear
        taken = ranked & (ordered >= least)
        left = last.left - taken.sum(dtype=rows.dtype)
        return Selection(
            mask=last.mask.at[chosen].max(taken),
            loads=rows.with_columns(last.loads, part, taken),
            left=left,
            rounds=last.rounds + 1,
            done=(left == 0) | (gains[0] <= 0),
        )

    def goes_on(last: Selection) -> Array:
        patient = last.rounds < _PATIENCE + (limit - last.left) / _PATIENCE
        return due & ~last.done & patient

    mask, loads = jnp.zeros(rows.size, bool), jnp.zeros_like(rows.weights)
    first = Selection(mask, loads, limit, jnp.int32(0), jnp.array(False))
    return while_loop(goes_on, one_round, first)

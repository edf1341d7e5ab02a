"""The projection onto active rows, accurate in each unknown's own units.

Orthogonal factors spread the rounding of a row's largest entry over all of its entries.
Elimination with complete pivoting does not. It gives a well-conditioned basis of the
null space however the columns are scaled, as in Vavasis, "Stable numerical algorithms
for equilibrium systems" (1994).
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxopt_suite._core import while_loop
from jaxopt_suite._numerics import cholesky, cholesky_solve
from jaxopt_suite._numerics.host_linalg import apply, dot, inverse_or_one, norm
from jaxopt_suite.layers._pinet._dual import rounding


class Projected(NamedTuple):
    """A point and its multipliers, each with the sizes of the terms that made it."""

    y: Array
    multipliers: Array
    y_terms: Array
    multiplier_terms: Array
    accurate: Array  # whether each residual is small beside its own terms


class Tableau(NamedTuple):
    """New coordinates: the values of independent active rows, and free unknowns."""

    rows: Array
    reduced: Array  # the rows in these coordinates
    basis: Array  # takes the coordinates to y
    pivots: Array  # 1 where a row is a coordinate, else 0
    independent: Array  # marks the active rows that were kept
    free: Array  # marks the coordinates that no row fixes
    cutoff: float

    def project(self, raw: Array, values: Array) -> Projected:
        """Solves y + rows' multipliers = raw, with the kept rows at their values."""
        rows, null = self.rows, self.basis * self.free
        right_inverse = apply(self.pivots, self.basis)
        identity = jnp.eye(len(raw), dtype=raw.dtype)
        gram = dot(null.T, null) + identity * ~self.free
        left_inverse = cholesky_solve(cholesky(gram), null.T)
        values = jnp.where(self.independent, values, 0)

        def nearest(raw: Array, values: Array) -> Array:
            y = apply(right_inverse, values)
            return y + apply(null, apply(left_inverse, raw - y))

        y = nearest(raw, values)
        primal_residual, noise = values - apply(rows, y), rounding(y.dtype)
        # A row that is down to its rounding would only disturb the smaller ones.
        large = abs(primal_residual) > noise / 2 * apply(abs(rows), abs(y))
        y += nearest(jnp.zeros_like(y), large * primal_residual)
        multipliers = dot(raw - y, right_inverse)
        multipliers += dot(raw - y - dot(multipliers, rows), right_inverse)

        y_terms = apply(abs(right_inverse), abs(values))
        y_terms += apply(abs(null), apply(abs(left_inverse), abs(raw) + y_terms))
        multiplier_terms = dot(abs(raw) + y_terms, abs(right_inverse))
        primal_residual = jnp.where(self.independent, abs(apply(rows, y) - values), 0)
        dual_residual = abs(raw - y - dot(multipliers, rows))
        terms = abs(raw) + y_terms + dot(multiplier_terms, abs(rows))
        errors = jnp.concatenate([primal_residual, dual_residual])
        limits = noise * apply(abs(rows), y_terms), self.cutoff * terms
        accurate = (errors <= jnp.concatenate(limits)).all()
        return Projected(y, multipliers, y_terms, multiplier_terms, accurate)


class _Exchanging(NamedTuple):
    matrix: Array  # the rows above the basis
    terms: Array  # the largest that went into each entry
    pivot_rows: Array  # of each column, or -1
    running: Array


def eliminate(rows: Array, active: Array, equalities: int, cutoff: float) -> Tableau:
    """Gauss-Jordan exchanges, until each active row is a coordinate or depends on them.

    Args:
        rows: All rows.
        active: Marks those to exchange.
        equalities: The number of leading rows to keep before any others.
        cutoff: An entry that cancels to this fraction of its terms is zero.
    """
    m, n = rows.shape
    weights = jnp.where(active, inverse_or_one(norm(rows)), 0)
    weights = weights.at[:equalities].divide(cutoff**2)

    def exchange(state: _Exchanging) -> _Exchanging:
        matrix, terms, pivot_rows, _ = state
        sizes = weights[:, None] * jnp.where(pivot_rows < 0, abs(matrix[:m]), 0)
        i = sizes.max(1).argmax()
        j = sizes[i].argmax()
        running = sizes[i, j] > 0
        chosen = running & (jnp.arange(n) == j)
        column = matrix[:, j, None]
        pivot = jnp.where(running, matrix[i, j], jnp.inf)
        row = jnp.where(chosen, -1, matrix[i]) / pivot
        added = abs(column * row)
        terms = jnp.maximum(jnp.where(chosen, terms / abs(pivot), terms), added)
        matrix = jnp.where(chosen, 0, matrix) - column * row
        kept = abs(matrix) > cutoff * terms
        pivot_rows = jnp.where(chosen, i.astype(pivot_rows.dtype), pivot_rows)
        return _Exchanging(kept * matrix, kept * terms, pivot_rows, running)

    stacked = jnp.concatenate([rows, jnp.eye(n, dtype=rows.dtype)])
    first = _Exchanging(
        stacked, abs(stacked), jnp.full(n, -1, jnp.int32), jnp.array(True)
    )
    matrix, _, pivot_rows, _ = while_loop(lambda x: x.running, exchange, first)
    pivots = (jnp.arange(m)[:, None] == pivot_rows).astype(rows.dtype)
    free = pivot_rows < 0
    independent = apply(pivots, (~free).astype(rows.dtype)) > 0
    return Tableau(rows, matrix[:m], matrix[m:], pivots, independent, free, cutoff)

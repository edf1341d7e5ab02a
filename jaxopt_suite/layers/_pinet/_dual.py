"""One sample's projection, with the equalities eliminated.

With y0 the projection onto the equalities, every candidate is y = y0 - B' mu. Its
equilibrated rows take the values z = g - B B' mu, and it is the projection exactly when
z = P(z + mu), where P projects onto the product of the blocks' sets.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxopt_suite._numerics import projections
from jaxopt_suite._numerics.host_linalg import apply, dot, inverse_or_one, largest, norm
from jaxopt_suite.layers._pinet._factors import Factors
from jaxopt_suite.sets import ConvexSet, Rows
from jaxopt_suite.sets._internal import Kind, checked_rows, is_empty, kind_of

# Rounding errors in z, in units of the dtype's precision times the size of its terms.
_ROUNDING = 8


def rounding(dtype: Any) -> float:
    """The relative error that computing a row may make."""
    return _ROUNDING * float(jnp.finfo(dtype).eps)


class Piece(eqx.Module):
    """Consecutive rows, and the set that they must lie in."""

    size: int = eqx.field(static=True)
    lower: Array | None = None
    upper: Array | None = None
    within: Any = None  # or None for intervals

    @property
    def linear(self) -> bool:
        """Whether the set is a product of intervals."""
        return self.within is None

    def project(self, z: Array) -> Array:
        """Returns the nearest point of the piece's set."""
        if self.linear:
            return projections.onto_interval(z, self.lower, self.upper)
        with jax.default_matmul_precision("highest"):  # for a user's set
            return self.within.project(z)

    def clip(self, z: Array) -> Array:
        """`project` without a branch: much faster, but with no Jacobian at a tie."""
        return jnp.clip(z, self.lower, self.upper) if self.linear else self.project(z)

    def largest_of_group(self, x: Array) -> Array:
        """Gives each row the largest magnitude in its cone or ball."""
        if self.linear:
            return abs(x)
        group = self.within.group
        return jnp.repeat(largest(x.reshape(-1, group), -1), group)

    def propagated(self, errors: Array, normal: Array) -> Array:
        """Adds to each row's error what the others' cause along the set's normal.

        The largest of a cone's errors would let a large row excuse a small one.
        """
        if self.linear:
            return errors
        own, u = (x.reshape(-1, self.within.group) for x in (errors, abs(normal)))
        u *= inverse_or_one(norm(u))[:, None]
        total = own + 2 * u * (u * own).sum(1, keepdims=True)
        return jnp.minimum(total.reshape(-1), self.largest_of_group(errors))


def by_piece(fn: Callable[..., Array], pieces: Sequence[Piece], *rows: Array) -> Array:
    """Calls `fn` with each piece and its part of each vector, and joins the results."""
    parts, start = [], 0
    for piece in pieces:
        parts.append(fn(piece, *(x[start : start + piece.size] for x in rows)))
        start += piece.size
    return jnp.concatenate(parts) if parts else rows[0]


class Dual(NamedTuple):
    """All that the multipliers mu depend on."""

    g: Array
    pieces: tuple[Piece, ...]
    gram: Array | None  # B B'
    rows: Array | None  # or else B

    def project(self, z: Array) -> Array:
        """P, the projection onto the product of the pieces."""
        return by_piece(Piece.project, self.pieces, z)

    def clip(self, z: Array) -> Array:
        """P, for the iterations, which need no derivative."""
        return by_piece(Piece.clip, self.pieces, z)

    def centred(self) -> "Dual":
        """The same problem, with the interval rows measured from g.

        The iterates are then small, and so is their rounding, wherever the origin is.
        """
        if not self.pieces or not self.pieces[0].linear:
            return self
        first, size = self.pieces[0], self.pieces[0].size
        bounds = first.lower, first.upper
        lower, upper = (None if x is None else x - self.g[:size] for x in bounds)
        pieces = Piece(size, lower, upper), *self.pieces[1:]
        g = jnp.zeros(size, self.g.dtype)
        if len(pieces) > 1:
            g = jnp.concatenate([g, self.g[size:]])
        return self._replace(g=g, pieces=pieces)

    def gram_times(self, mu: Array) -> Array:
        """B B' mu: how far the multipliers move the rows."""
        if self.gram is not None:
            return dot(mu, self.gram)
        return apply(self.rows, dot(mu, self.rows))


def to_blocks(
    constraints: Sequence[ConvexSet], n: int
) -> tuple[list[Rows], np.ndarray]:
    """Returns the sets' rows by kind, and each row's place in the sets' own order."""
    blocks = [block for one in constraints for block in checked_rows(one, n)]
    kinds = [kind_of(block) for block in blocks for _ in range(len(block.matrix))]
    filled = [block for block in blocks if len(block.matrix)]
    return sorted(filled, key=kind_of), np.argsort(kinds, kind="stable")


def stack_field(blocks: Sequence[Rows], field: str, fill: float, dtype: Any) -> Array:
    """Returns one entry of a field for each row of the blocks."""
    parts = [jnp.zeros(0, dtype)]
    for block in blocks:
        value = getattr(block, field)
        value = jnp.asarray(fill if value is None else value, dtype)
        parts.append(jnp.broadcast_to(value, len(block.matrix)))
    return jnp.concatenate(parts)


def _intervals(blocks: Sequence[Rows], scale: Array) -> tuple[Piece, Array]:
    """Returns all intervals as one piece that is never empty, and whether they were."""
    lower = stack_field(blocks, "lower", -jnp.inf, scale.dtype)
    upper = stack_field(blocks, "upper", jnp.inf, scale.dtype)
    size, empty = len(lower), is_empty(lower, upper)
    lower = jnp.where(lower < jnp.inf, scale[:size] * lower, -jnp.inf)
    upper = jnp.where(upper > -jnp.inf, scale[:size] * upper, jnp.inf)
    lower = jnp.where(lower > upper, upper, lower)
    lower = lower if any(block.lower is not None for block in blocks) else None
    upper = upper if any(block.upper is not None for block in blocks) else None
    return Piece(size, lower, upper), empty.any()


def to_pieces(blocks: Sequence[Rows], scale: Array) -> tuple[tuple[Piece, ...], Array]:
    """Returns the sets of the equilibrated rows, and whether one is plainly empty.

    An empty one is replaced by one nearby, so that the solver still finds a point.
    """
    pieces, start, empty = [], 0, jnp.array(False)
    if intervals := [block for block in blocks if kind_of(block) == Kind.INTERVAL]:
        piece, empty = _intervals(intervals, scale)
        pieces, start = [piece], piece.size
    for block in blocks[len(intervals) :]:
        within, is_void = block.within.scaled(scale[start])
        pieces.append(Piece(len(block.matrix), within=within))
        empty |= is_void
        start += len(block.matrix)
    return tuple(pieces), empty


def release(pieces: tuple[Piece, ...], rows: Array) -> tuple[Piece, ...]:
    """Takes the bounds off the marked interval rows."""
    first = pieces[0]
    lower, upper = (
        None if bound is None else jnp.where(rows, free, bound)
        for bound, free in ((first.lower, -jnp.inf), (first.upper, jnp.inf))
    )
    return Piece(first.size, lower, upper), *pieces[1:]


def reduce(pieces: tuple[Piece, ...], factors: Factors, g: Array) -> Dual:
    """Returns the dual problem, for rows that take the values g at y0."""
    if factors.fixed is not None and len(factors.fixed):
        # No multiplier moves these rows. Left in, they would make the system singular.
        pieces = release(pieces, factors.fixed)
    return Dual(g, pieces, factors.gram, factors.rows if factors.gram is None else None)

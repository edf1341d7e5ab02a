"""One sample's projection, with the equalities eliminated.

With y0 the projection onto the equalities, every candidate is y = y0 - B' mu. Its
equilibrated rows take the values z = g - B B' mu, and it is the projection exactly when
z = P(z + mu), where P projects onto the product of the blocks' sets.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jax import Array

from jaxopt_suite._numerics import projections
from jaxopt_suite._numerics.host_linalg import apply, dot, largest
from jaxopt_suite.layers._blocks import Block, Kind
from jaxopt_suite.layers._factors import Factors
from jaxopt_suite.sets._internal import is_empty

# Rounding errors in z, in units of the dtype's precision times the size of its terms.
_ROUNDING = 8


def rounding(dtype: Any) -> float:
    """The relative error that computing a row may make."""
    return _ROUNDING * float(jnp.finfo(dtype).eps)


class Piece(eqx.Module):
    """Consecutive rows, and the set that they must lie in."""

    kind: Kind = eqx.field(static=True)
    size: int = eqx.field(static=True)
    group: int = eqx.field(static=True)
    lower: Array | None = None
    upper: Array | None = None

    def project(self, z: Array) -> Array:
        """Returns the nearest point of the piece's set."""
        if self.kind == Kind.INTERVAL:
            return projections.onto_interval(z, self.lower, self.upper)
        if self.kind == Kind.CONES:
            return projections.onto_cone(z.reshape(-1, self.group)).reshape(-1)
        assert self.upper is not None
        if self.kind == Kind.L1_BALL:
            return projections.onto_l1_ball(z, self.upper)
        return projections.onto_l2_ball(z, self.upper)

    def clip(self, z: Array) -> Array:
        """`project` without a branch: much faster, but with no Jacobian at a tie."""
        if self.kind == Kind.INTERVAL:
            return jnp.clip(z, self.lower, self.upper)
        return self.project(z)

    def largest_of_group(self, x: Array) -> Array:
        """Gives each row the largest magnitude in its cone or ball."""
        if self.group == 1:
            return abs(x)
        return jnp.repeat(largest(x.reshape(-1, self.group), -1), self.group)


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
        if not self.pieces or self.pieces[0].kind != Kind.INTERVAL:
            return self
        first, size = self.pieces[0], self.pieces[0].size
        bounds = first.lower, first.upper
        lower, upper = (None if x is None else x - self.g[:size] for x in bounds)
        pieces = Piece(first.kind, size, 1, lower, upper), *self.pieces[1:]
        g = jnp.zeros(size, self.g.dtype)
        if len(pieces) > 1:
            g = jnp.concatenate([g, self.g[size:]])
        return self._replace(g=g, pieces=pieces)

    def pull(self, mu: Array) -> Array:
        """B B' mu: how far the multipliers move the rows."""
        if self.gram is not None:
            return dot(mu, self.gram)
        return apply(self.rows, dot(mu, self.rows))


class Tolerance(NamedTuple):
    """When splitting hands its point in to be judged: a test that costs no product."""

    rtol: Array
    atol: Array
    offset: Array  # z at the origin
    shrink: Array  # takes each row of C to unit length
    least_size: Array  # the largest equilibrated right-hand side
    distance: Array  # of y0 from the set, from below
    reach: Array  # the largest entry of g

    def limit(self, z: Array) -> Array:
        """The largest mismatch to accept."""
        size = jnp.maximum(self.least_size, largest(self.shrink * (z - self.offset)))
        noise = rounding(z.dtype) * jnp.maximum(size, self.reach)
        return self.atol + self.rtol * jnp.minimum(self.distance, size) + noise


def stack_field(blocks: Sequence[Block], field: str, fill: float, dtype: Any) -> Array:
    """Returns one entry of a field for each row of the blocks."""
    parts = [jnp.zeros(0, dtype)]
    for block in blocks:
        value = getattr(block, field)
        value = jnp.asarray(fill if value is None else value, dtype)
        parts.append(jnp.broadcast_to(value, len(block.matrix)))
    return jnp.concatenate(parts)


def _intervals(blocks: Sequence[Block], scale: Array) -> tuple[Piece, Array]:
    """Returns all intervals as one piece that is never empty, and whether they were."""
    lower = stack_field(blocks, "lower", -jnp.inf, scale.dtype)
    upper = stack_field(blocks, "upper", jnp.inf, scale.dtype)
    size, empty = len(lower), is_empty(lower, upper)
    lower = jnp.where(lower < jnp.inf, scale[:size] * lower, -jnp.inf)
    upper = jnp.where(upper > -jnp.inf, scale[:size] * upper, jnp.inf)
    lower = jnp.where(lower > upper, upper, lower)
    lower = lower if any(block.lower is not None for block in blocks) else None
    upper = upper if any(block.upper is not None for block in blocks) else None
    return Piece(Kind.INTERVAL, size, 1, lower, upper), empty.any()


def to_pieces(blocks: Sequence[Block], scale: Array) -> tuple[tuple[Piece, ...], Array]:
    """Returns the sets of the equilibrated rows, and whether one is plainly empty.

    An empty one is replaced by one nearby, so that the solver still finds a point.
    """
    pieces, start, empty = [], 0, jnp.array(False)
    if intervals := [block for block in blocks if block.kind == Kind.INTERVAL]:
        piece, empty = _intervals(intervals, scale)
        pieces, start = [piece], piece.size
    for block in blocks[len(intervals) :]:
        radius = block.upper
        if radius is not None:
            empty |= radius < 0
            radius = jnp.where(radius >= 0, scale[start] * radius, 0)
        pieces.append(Piece(block.kind, len(block.matrix), block.group, upper=radius))
        start += len(block.matrix)
    return tuple(pieces), empty


def release(pieces: tuple[Piece, ...], rows: Array) -> tuple[Piece, ...]:
    """Takes the bounds off the marked interval rows."""
    first = pieces[0]
    lower, upper = (
        None if bound is None else jnp.where(rows, free, bound)
        for bound, free in ((first.lower, -jnp.inf), (first.upper, jnp.inf))
    )
    return Piece(first.kind, first.size, 1, lower, upper), *pieces[1:]


def reduce(pieces: tuple[Piece, ...], factors: Factors, g: Array) -> Dual:
    """Returns the dual problem, for rows that take the values g at y0."""
    if factors.fixed is not None and len(factors.fixed):
        # No multiplier moves these rows. Left in, they would make the system singular.
        pieces = release(pieces, factors.fixed)
    return Dual(g, pieces, factors.gram, factors.rows if factors.gram is None else None)

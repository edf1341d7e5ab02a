"""One sample's projection, with the equalities eliminated.

With y0 the projection onto the equalities, every candidate is y = y0 - B' mu. Its
equilibrated rows take the values z = g - B B' mu, and it is the projection exactly when
z = P(z + mu), where P projects onto the product of the blocks' sets.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jax import Array

from jaxopt_suite._numerics import projections
from jaxopt_suite._numerics.host_linalg import apply, dot, largest
from jaxopt_suite.layers._blocks import Block, Kind
from jaxopt_suite.layers._factors import Factors
from jaxopt_suite.sets._internal import excess, is_empty

# Rounding errors in z, in units of the dtype's precision times the size of its terms.
_ROUNDING = 8
# The most that large multipliers may excuse, as a share of the candidate's size.
_COARSEST = 3e-3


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


class Dual(NamedTuple):
    """All that the multipliers mu depend on."""

    g: Array
    pieces: tuple[Piece, ...]
    gram: Array | None  # B B'
    root: Array | None  # or else a factor of it

    def project(self, z: Array) -> Array:
        """P, the projection onto the product of the pieces."""
        parts, start = [], 0
        for piece in self.pieces:
            parts.append(piece.project(z[start : start + piece.size]))
            start += piece.size
        return jnp.concatenate(parts)

    def pull(self, mu: Array) -> Array:
        """B B' mu: how far the multipliers move the rows."""
        if self.gram is not None:
            return dot(mu, self.gram)
        return apply(self.root, dot(mu, self.root))

    def mismatch(self, mu: Array, z: Array | None = None) -> Array:
        """The optimality condition. It bounds the violation of the rows, too."""
        z = self.g - self.pull(mu) if z is None else z
        return z - self.project(z + mu)


class Tolerance(NamedTuple):
    """The stopping test, on the largest entry of the mismatch."""

    rtol: Array
    atol: Array
    origin: Array  # z at the least point that meets the equalities
    least_size: Array  # the largest equilibrated right-hand side
    reach: Array  # the largest component of the raw point along a row

    @property
    def rounding(self) -> float:
        """The relative error that computing z may make."""
        return _ROUNDING * float(jnp.finfo(self.rtol.dtype).eps)

    def size(self, z: Array) -> Array:
        """The candidate's largest component along a row: at most its 2-norm."""
        return jnp.maximum(self.least_size, largest(z - self.origin))

    def limit(self, z: Array, mu: Array | None = None) -> Array:
        """The mismatch to accept. Given mu, it allows for cancellation in B B' mu."""
        size = self.size(z)
        terms = jnp.maximum(self.reach, size)
        if mu is not None:
            # Capped, also by a share of the point's own size, or the multipliers of an
            # empty set would grow until they pass.
            cap = jnp.minimum(100 * terms, _COARSEST * size / self.rounding)
            terms = jnp.maximum(terms, jnp.minimum(largest(mu), cap))
        return self.atol + self.rtol * size + self.rounding * terms


def stack_field(blocks: Sequence[Block], field: str, fill: float, dtype: Any) -> Array:
    """Returns one entry of a field for each row of the blocks."""
    parts = [jnp.zeros(0, dtype)]
    for block in blocks:
        value = getattr(block, field)
        value = jnp.asarray(fill if value is None else value, dtype)
        parts.append(jnp.broadcast_to(value, len(block.matrix)))
    return jnp.concatenate(parts)


def _intervals(
    blocks: Sequence[Block], factors: Factors, g: Array, slack: Array
) -> tuple[Piece, Array]:
    """Returns all intervals as one piece that is never empty, and whether they were."""
    lower = stack_field(blocks, "lower", -jnp.inf, g.dtype)
    upper = stack_field(blocks, "upper", jnp.inf, g.dtype)
    size, empty = len(lower), is_empty(lower, upper)
    lower = jnp.where(lower < jnp.inf, factors.row_scale[:size] * lower, -jnp.inf)
    upper = jnp.where(upper > -jnp.inf, factors.row_scale[:size] * upper, jnp.inf)
    lower = jnp.where(lower > upper, upper, lower)
    if factors.fixed is not None:
        # No multiplier moves these rows. Left in, they would make the system singular.
        empty |= factors.fixed & (excess(g[:size], lower, upper) > slack)
        lower = jnp.where(factors.fixed, -jnp.inf, lower)
        upper = jnp.where(factors.fixed, jnp.inf, upper)
    lower = lower if any(block.lower is not None for block in blocks) else None
    upper = upper if any(block.upper is not None for block in blocks) else None
    return Piece(Kind.INTERVAL, size, 1, lower, upper), empty.any()


def reduce(
    blocks: Sequence[Block],
    factors: Factors,
    raw: Array,
    b: Array,
    tolerances: tuple[Array, Array],
    cutoff: float,
    matrices_vary: bool,
) -> tuple[Dual, Tolerance, Array]:
    """Returns the dual problem, its test, and whether the set is plainly empty.

    An empty set is replaced by one nearby, so that the solver still finds a point.

    Args:
        blocks: All but the equalities.
        factors: Of all blocks.
        raw: The point to project.
        b: The equilibrated right-hand side of the equalities.
        tolerances: `rtol` and `atol`.
        cutoff: The relative size of the data's rounding.
        matrices_vary: Whether derivatives may have to reach the matrices.
    """
    origin = apply(factors.coupling, b)
    if any(block.offset is not None for block in blocks):
        origin += factors.row_scale * stack_field(blocks, "offset", 0, raw.dtype)
    along = apply(factors.rows, raw)
    g = origin + along
    tolerance = Tolerance(*tolerances, origin, largest(b), largest(along))

    slack = tolerance.atol + (tolerance.rtol + 2 * cutoff) * tolerance.least_size
    empty = jnp.array(False)
    if factors.conflict is not None:
        # Ill-conditioned rows magnify the error of the pseudo-inverse.
        error = tolerance.rounding * largest(apply(factors.inverse, b))
        empty = largest(apply(factors.conflict, b)) > slack + error

    pieces, start = [], 0
    if intervals := [block for block in blocks if block.kind == Kind.INTERVAL]:
        piece, crossed = _intervals(intervals, factors, g, slack)
        pieces, start, empty = [piece], piece.size, empty | crossed
    for block in blocks[len(intervals) :]:
        radius = block.upper
        if radius is not None:
            empty |= radius < 0
            radius = jnp.where(radius >= 0, factors.row_scale[start] * radius, 0)
        pieces.append(Piece(block.kind, len(block.matrix), block.group, upper=radius))
        start += len(block.matrix)

    root = factors.rows if matrices_vary else factors.root
    dual = Dual(g, tuple(pieces), factors.gram, root if factors.gram is None else None)
    return dual, tolerance, empty

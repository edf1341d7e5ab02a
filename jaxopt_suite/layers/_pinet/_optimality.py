"""Whether a point is the projection, and whether the set is empty.

Both are judged on the user's own rows, and each row by its own terms: the componentwise
backward error of Oettli and Prager (1964). The factors only help to find the point.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxopt_suite._core import only_if
from jaxopt_suite._numerics import inverse_cholesky
from jaxopt_suite._numerics.host_linalg import apply, dot, inverse_or_one, largest, norm
from jaxopt_suite._numerics.least_size import least_size
from jaxopt_suite.layers._pinet._dual import Piece, by_piece, rounding
from jaxopt_suite.layers._pinet._factors import Factors

# The allowance for rounding covers sums of this many terms, and grows as their root.
_TERMS = 8
# A raw output more than this many times the size of its projection excuses no more.
_FARTHEST = 100
# Columns whose sizes differ by no more than this factor count as in like units.
_EVEN = 4
# A row's tolerance is relative to at most this many times its terms that are not noise.
_BIG_M = 1000


class _Sizes(NamedTuple):
    least: Array  # that an entry counts as
    distance: Array  # up to which `rtol` applies
    of_a: Array  # each row's terms on the entries that are clearly not 0, or 0
    of_c: Array


class Verdict(NamedTuple):
    """How a point stands. The arrays have an entry for each row of C."""

    z: Array  # the rows' values
    noise: Array  # their rounding
    limit: Array  # the error to accept
    passes: Array
    residual: Array  # the largest error
    excess: Array  # the largest ratio of an error to its limit, in any row


class Problem(NamedTuple):
    """Minimise |y - raw| subject to A y = b, and C y + offset in the pieces.

    The rows are equilibrated.
    """

    raw: Array
    A: Array
    b: Array
    C: Array
    offset: Array
    pieces: tuple[Piece, ...]
    factors: Factors
    rtol: Array
    atol: Array
    dependence: Array  # the relative error to accept between rows that are dependent

    @property
    def polyhedral(self) -> bool:
        """Whether there are rows, and all are equalities or intervals."""
        flat = all(piece.linear for piece in self.pieces)
        return flat and len(self.A) + len(self.C) > 0

    def spread(self) -> Array:
        """How mixed the units are: the largest column's size over the small ones'."""

        def of_columns(rows: Array) -> Array:
            # A bound says nothing of units.
            entries, sums = abs(jnp.sign(rows)).sum(1), abs(rows).sum(1)
            weights = (entries > 1) * inverse_or_one(sums)
            return abs(weights[:, None] * rows).max(0, initial=0)

        columns = jnp.maximum(of_columns(self.A), of_columns(self.C))
        return largest(columns) * inverse_or_one(least_size(columns))

    def mixed_units(self) -> Array:
        """Whether the columns' sizes differ by more than chance would have it."""
        return self.spread() > _EVEN

    def _least_bound(self) -> Array:
        """The smallest nonzero constant of the set, or inf for a cone."""
        bounds = [x for piece in self.pieces for x in (piece.lower, piece.upper)]
        bounds += [piece.within.radius for piece in self.pieces if not piece.linear]
        given = [abs(x) for x in (self.b, self.offset, *bounds) if x is not None]
        least = [jnp.where(x > 0, x, jnp.inf).min(initial=jnp.inf) for x in given]
        return jnp.stack(jnp.broadcast_arrays(*least)).min()

    def _pad(self, x: Array) -> Array:
        """Extends a vector on the interval rows to all rows of C."""
        return jnp.pad(x, (0, len(self.C) - len(x)))

    def _tolerances(self, y: Array, bound: Array, refined: bool) -> tuple[Array, ...]:
        """Returns the equalities' limits, and the other rows' noise and limits."""
        sizes = jnp.maximum(abs(self.raw), abs(y))
        top = largest(sizes)
        unit = inverse_or_one(top)
        length = top * jnp.linalg.norm(unit * y)

        def strict() -> _Sizes:
            least = least_size(sizes)
            noise = (self.rtol + rounding(y.dtype)) * jnp.maximum(sizes, least)
            clear = jnp.where(abs(y) > _FARTHEST * noise, abs(y), 0)
            of_a, of_c = (apply(abs(rows), clear) for rows in (self.A, self.C))
            return _Sizes(least, jnp.minimum(length, norm(y - self.raw)), of_a, of_c)

        if refined:
            least, distance, of_a, of_c = strict()
        else:
            # In like units, entries are small only by chance, and splitting has itself
            # limited its error to the length of the move.
            none = jnp.zeros_like(self.b), jnp.zeros_like(self.offset)
            even = _Sizes(least_size(sizes, even=True), length, *none)
            least, distance, of_a, of_c = only_if(self.mixed_units(), strict, even)
        most_terms = _FARTHEST * jnp.maximum(length * (least * unit), bound)

        def limits(rows: Array, constants: Array, clear: Array) -> tuple[Array, ...]:
            weight = norm(rows)
            terms, cap = least * weight, most_terms * jnp.where(weight > 0, weight, 1)
            if refined:
                terms = jnp.maximum(apply(abs(rows), sizes), terms)
                cap = _FARTHEST * jnp.maximum(apply(abs(rows), abs(y)), bound)
            terms = jnp.clip(cap, rounding(y.dtype) * terms, terms)
            # A big-M coefficient on a zero must not excuse the row's other terms.
            terms = jnp.where(clear > 0, jnp.minimum(terms, _BIG_M * clear), terms)
            noise = rounding(y.dtype) * (terms + abs(constants))
            noise *= 1 if refined else max(len(y) / _TERMS, 1) ** 0.5
            limit = self.atol + self.rtol * jnp.minimum(terms, distance) + noise
            return terms, noise, limit

        terms, _, equality_limit = limits(self.A, self.b, of_a)
        if self.factors.conflict is not None:
            shared = equality_limit + self.dependence * terms
            equality_limit += apply(abs(self.factors.conflict), shared)
        terms, noise, limit = limits(self.C, self.offset, of_c)
        if self.factors.fixed is not None:
            inherited = apply(abs(self.factors.coupling), equality_limit)
            fixed = self._pad(self.factors.fixed)
            limit += jnp.where(fixed, inherited + self.dependence * terms, 0)
        return equality_limit, noise, limit

    def judge(self, y: Array, mu: Array, *, refined: bool = True) -> Verdict:
        """Tests feasibility and complementarity, which is z = P(z + mu).

        A point that is not `refined` comes from splitting, and gets a cheaper test: all
        rows are measured by one size, which large entries cannot raise.
        """
        bound = self._least_bound()
        equality_limit, noise, limit = self._tolerances(y, bound, refined)

        def shifted(piece: Piece, z: Array, mu: Array) -> Array:
            if not piece.linear:
                # Only the direction of mu matters, and a long one would swamp z.
                most = _FARTHEST * jnp.maximum(piece.largest_of_group(z), bound)
                mu *= jnp.minimum(1, most * inverse_or_one(piece.largest_of_group(mu)))
            return z + mu

        z = apply(self.C, y) + self.offset
        w = by_piece(shifted, self.pieces, z, mu)
        nearest = by_piece(Piece.clip, self.pieces, w)
        errors, feasible = abs(z - nearest), True
        if not all(piece.linear for piece in self.pieces):
            # Where a row's tolerance is as wide as the set, its normal tells nothing.
            outward = jnp.sign(z - by_piece(Piece.clip, self.pieces, z))
            moved = z - outward * jnp.minimum(limit, abs(z))
            outside = abs(moved - by_piece(Piece.clip, self.pieces, moved))
            feasible = (outside <= limit).all()
        noise, limit = (
            by_piece(Piece.propagated, self.pieces, x, w - nearest)
            for x in (noise, limit)
        )
        primal_residual = abs(apply(self.A, y) - self.b)
        return Verdict(
            z,
            noise,
            limit,
            feasible
            & (errors <= limit).all()
            & (primal_residual <= equality_limit).all(),
            jnp.maximum(largest(errors), largest(primal_residual)),
            jnp.maximum(_ratio(errors, limit), _ratio(primal_residual, equality_limit)),
        )

    def is_settled(self, verdict: Verdict, y: Array, earlier: Array) -> Array:
        """Whether no entry hangs on the tolerance of a larger row.

        Two large rows at a small angle can determine a small entry. So the last step
        must have been short, unless all rows pass the strictest one's test.
        """
        sizes = jnp.maximum(abs(self.raw), abs(y))
        sizes = jnp.maximum(sizes, least_size(sizes))
        limit = self.atol + (self.rtol + rounding(y.dtype)) * sizes
        strictest = _EVEN * verdict.limit.min(initial=jnp.inf)
        return (verdict.residual <= strictest) | (abs(y - earlier) <= limit).all()

    def dual_residual(self, y: Array, mu: Array, *, refined: bool = True) -> Array:
        """The entries of raw - y - C' mu - A' nu that are too large, else 0.

        A point that is not `refined` gets a cheaper test, in which the equalities
        spread the rounding of large entries to small ones.
        """
        rest = self.raw - y - dot(mu, self.C)
        sizes = jnp.maximum(abs(self.raw), abs(y))
        terms = jnp.maximum(sizes, least_size(sizes)) + dot(abs(mu), abs(self.C))
        null = self.factors.null
        if null is not None:
            nu = dot(rest, self.factors.inverse)
            rest, terms = rest - dot(nu, self.A), terms + dot(abs(nu), abs(self.A))
            if refined:
                rest = _least_relative_residual(self.A, rest, terms)
            else:
                rest, terms = dot(rest, null), terms + dot(terms, abs(null))
        # Multipliers that cancel to half of the digits leave the point unknown.
        eps = float(jnp.finfo(y.dtype).eps)
        terms = jnp.minimum(terms, largest(sizes) / eps**0.5)
        limit = self.atol + self.rtol * jnp.minimum(terms, norm(y - self.raw))
        return jnp.where(abs(rest) <= limit + rounding(y.dtype) * terms, 0, rest)

    def refined(self, y: Array) -> Array:
        """One step of iterative refinement on the equalities."""
        primal_residual = self.b - apply(self.A, y)
        # A row that is down to its rounding would only disturb the smaller ones.
        noise = rounding(y.dtype) / 2 * apply(abs(self.A), abs(y))
        return y + apply(
            self.factors.inverse,
            jnp.where(abs(primal_residual) > noise, primal_residual, 0),
        )

    def onto_bounds(self, y: Array, mu: Array) -> Array:
        """Moves y onto the bounds that it misses by no more than equalities' rounding.

        At a degenerate vertex no move that keeps A y fixed can meet all active rows, if
        A y is off by its rounding. This move puts that error back into the equalities.
        """
        if not self.pieces or not self.pieces[0].linear:
            return y
        size = self.pieces[0].size
        rows = self.C[:size]
        z = apply(rows, y) + self.offset[:size]
        gap = z - self.pieces[0].clip(z + mu[:size])
        terms = apply(abs(self.factors.coupling[:size]), apply(abs(self.A), abs(y)))
        own = rounding(y.dtype) * apply(abs(rows), abs(y))
        inherited = (abs(gap) > own) & (abs(gap) <= rounding(y.dtype) * terms)
        return y - dot(inherited * gap * inverse_or_one(norm(rows)) ** 2, rows)

    def cancels(self, weights: Array, nu: Array, rtol: Array | float) -> Array:
        """Whether C' weights + A' nu is zero, relative to each column's own size.

        This completes a certificate of Farkas: a variable with small coefficients in
        all of these rows could still meet them by a long move.
        """
        top = jnp.maximum(largest(weights), largest(nu))
        nu = jnp.where(abs(nu) > rounding(nu.dtype) * top, nu, 0)
        columns = sum(
            dot((x != 0).astype(x.dtype), abs(rows))
            for x, rows in ((weights, self.C), (nu, self.A))
        )
        total = dot(weights, self.C) + dot(nu, self.A)
        return (abs(total) <= rtol * top * columns).all()

    def conflicts(self) -> tuple[Array, Array]:
        """Whether the equalities seem to contradict a row, and whether that is proved.

        The row is another equality, or an interval that they determine.
        """
        factors, seems, proved = self.factors, jnp.array(False), jnp.array(False)
        if factors.conflict is None and factors.fixed is None:
            return seems, proved
        y = apply(factors.inverse, self.b)
        first = apply(factors.inverse, self.b - apply(self.A, y))
        sizes = abs(y)
        sizes = jnp.maximum(sizes, least_size(sizes, even=True)) + abs(first)
        slack = self.atol + self.dependence * apply(abs(self.A), sizes)
        y, rtol = y + first, float(jnp.finfo(y.dtype).eps) ** 0.5
        if factors.conflict is not None:
            nu = apply(factors.conflict, apply(self.A, y) - self.b)
            beyond = abs(nu) > slack + apply(abs(factors.conflict), slack)
            seems = beyond.any()
            nu = apply(factors.conflict, jnp.where(beyond, nu, 0))
            proved = seems & self.cancels(jnp.zeros_like(self.offset), nu, rtol)
        if factors.fixed is not None and len(factors.fixed):
            z = apply(self.C, y) + self.offset
            gap = z - by_piece(Piece.project, self.pieces, z)
            slack = apply(abs(factors.coupling), slack) + self.atol
            slack += self.dependence * apply(abs(self.C), sizes)
            beyond = self._pad(factors.fixed) & (abs(gap) > slack)
            weights = beyond & (jnp.arange(len(z)) == beyond.argmax())
            weights = weights.astype(z.dtype)
            nu = -dot(weights, factors.coupling)
            seems |= beyond.any()
            proved |= beyond.any() & self.cancels(weights, nu, rtol)
        return seems, proved

    def proves_empty(self, gap: Array, y: Array, mu: Array, verdict: Verdict) -> Array:
        """Whether rows that miss their pieces by `gap` can come no closer.

        No feasible point lies within |gap|^2 / |B' gap| of y. So a gap above the
        tolerance, with B' gap = 0, is a certificate. Where rounding hides whether that
        is zero or the set a thin wedge, the multipliers must have diverged as well.

        The certificate combines these rows with the equalities. Its margin leaves out
        what y misses them by, and must exceed the rounding of all rows combined: where
        the set has no interior, that of a large row opens a gap in a small one.
        """
        gap = jnp.where(abs(gap) > verdict.noise / 4, gap, 0)
        flat = float(jnp.finfo(gap.dtype).eps) ** 0.6
        missing = gap != 0
        touched = dot(missing.astype(gap.dtype), abs(self.C)) > 0
        move = norm(jnp.where(touched, y - self.raw, 0))
        diverged = move <= flat * norm(jnp.where(missing, mu, 0))
        noise = jnp.where(diverged, norm(jnp.where(missing, verdict.noise, 0)), 0)
        allowed = flat * norm(gap) + noise
        unit, nu = inverse_or_one(largest(gap)), -dot(gap, self.factors.coupling)
        margin = dot(unit * gap, gap) + dot(unit * nu, apply(self.A, y) - self.b)
        terms = apply(abs(self.A), abs(y)) + abs(self.b)
        uncertainty = dot(abs(unit * gap), verdict.noise)
        uncertainty += rounding(y.dtype) * dot(abs(unit * nu), terms)
        # What is left of each column, times that unknown, is no part of the margin.
        uncertainty += dot(
            abs(dot(unit * gap, self.C) + dot(unit * nu, self.A)), abs(y)
        )
        return (
            (abs(gap) > verdict.limit).any()
            & (margin > uncertainty)
            & (norm(dot(gap, self.factors.rows)) <= allowed)
            & self.cancels(gap, nu, jnp.minimum(allowed * unit, flat**0.5))
        )


def _least_relative_residual(rows: Array, rest: Array, terms: Array) -> Array:
    """Subtracts the combination of rows that leaves least beside each entry's terms.

    Plain least squares would hand the rounding of a large entry to the small ones.
    """
    weights = largest(terms) * inverse_or_one(terms)
    weighted = rows * weights
    scale = inverse_or_one(norm(weighted))
    weighted *= scale[:, None]
    gram = dot(weighted, weighted.T)
    shift = rounding(rest.dtype) * len(rows) ** 0.5
    root = inverse_cholesky(gram + shift * jnp.eye(len(rows), dtype=rest.dtype))
    for _ in range(3):  # refinement removes the bias of the shift
        nu = scale * dot(apply(root, apply(weighted, weights * rest)), root)
        rest -= dot(nu, rows)
    return rest


def _ratio(errors: Array, limits: Array) -> Array:
    return largest(jnp.where(errors == 0, 0, errors / limits))

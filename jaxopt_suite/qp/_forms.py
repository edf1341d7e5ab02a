"""The matrices of a QP: products, a factorization and its solve.

C is the constraints' Jacobian. It stacks the rows of A, of G and, if the variables have
bounds, of the identity. Every method solves only systems in
`P + shift I + C' diag(weights) C`, or KKT systems that reduce to those.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxopt_suite._core import lapack, only_if
from jaxopt_suite._numerics import (
    backtrack,
    cholesky,
    cholesky_solve,
    conjugate_gradients,
    irregular,
    matmul,
    solve_lower,
)
from jaxopt_suite.qp._constants import precision_of

_SHIFT_GROWTH = 30  # from one failed factorization to the next
_CG_STEPS = 500
_KKT_RTOL = 1e-4  # of CG, whose result is then refined
# By Chebyshev's bound, these resolve eigenvalues down to 1e-6 of the largest.
_CONVEXITY_STEPS = 10_000
# OpenBLAS wakes its own threads for a larger triangular solve. On a small problem that
# costs more than the solve, and many times more on a busy machine.
_UNTHREADED_ENTRIES = 1000
# JAX makes sparse matrices dense up to this many variables and entries of A and G.
_DENSE_VARIABLES = 1500
_DENSE_ENTRIES = 5_000_000


class Coo(eqx.Module):
    """A sparse matrix as a list of entries. Repeated ones add up."""

    values: Array
    row: Array
    column: Array
    shape: tuple[int, int] = eqx.field(static=True)

    @property
    def dtype(self) -> Any:
        """The type of the values."""
        return self.values.dtype

    @property
    def size(self) -> int:
        """The number of stored entries."""
        return self.values.size


Block = Array | Coo


def _times(block: Block, x: Array, *, transposed: bool = False) -> Array:
    if not isinstance(block, Coo):
        return matmul(x, block) if transposed else matmul(block, x)
    source, target = (block.row, block.column)[:: 1 if transposed else -1]
    total = jnp.zeros(block.shape[transposed], x.dtype)
    if 0 in block.shape:
        return total
    terms = block.values * x.at[source].get(mode="clip", wrap_negative_indices=False)
    return total.at[target].add(terms, wrap_negative_indices=False)


def _least(
    block: Block, labels: Array, limit: int, *, transposed: bool = False
) -> Array:
    """For each row, the least label among its columns that are not 0, or the limit."""
    if not isinstance(block, Coo):
        pattern = (block.T if transposed else block) != 0
        return jnp.where(pattern, labels, limit).min(1, initial=limit)
    source, target = (block.row, block.column)[:: 1 if transposed else -1]
    least = jnp.full(block.shape[transposed], limit, labels.dtype)
    if 0 in block.shape:
        return least
    offered = jnp.where(block.values != 0, labels[source], limit)
    return least.at[target].min(offered)


def _scaled(block: Block, left: Array, right: Array) -> Block:
    if not isinstance(block, Coo):
        return left[:, None] * block * right
    if 0 in block.shape:
        return block
    values = left[block.row] * block.values * right[block.column]
    return dataclasses.replace(block, values=values)


class Pair(NamedTuple):
    """A vector for the variables and one for the rows: unknowns, or their equations."""

    x: Array
    y: Array


class Terms(NamedTuple):
    """The sums of the magnitudes of the terms in the optimality conditions."""

    rows: Array  # |C| |x|
    gradient: Array  # |P| |x| + |C'| |y|


class Form(eqx.Module):
    """P and C as they were given, dense or sparse, with Jacobi-preconditioned CG.

    Attributes:
        box: Whether C ends with the identity, which is not stored.
        blocks: The stored rows of C.
        direct: Whether P is symmetric, and `solve` exact however large the weights.
    """

    box: bool = eqx.field(static=True)
    P: Any
    blocks: tuple[Any, ...]
    direct: ClassVar[bool] = False

    @property
    def size(self) -> int:
        """The number of variables."""
        return self.P.shape[0]

    def _by_block(self, y: Array) -> list[tuple[Block, Array]]:
        ends = itertools.accumulate(block.shape[0] for block in self.blocks[:-1])
        return list(zip(self.blocks, jnp.split(y, list(ends)), strict=True))

    def hvp(self, x: Array) -> Array:
        """Returns P x, for the symmetric part of P."""
        if self.direct:
            return _times(self.P, x)
        return (_times(self.P, x) + _times(self.P, x, transposed=True)) / 2

    def stored_jvp(self, x: Array) -> Array:
        """Returns A x and G x."""
        return jnp.concatenate([_times(block, x) for block in self.blocks])

    def stored_vjp(self, y: Array) -> Array:
        """The transpose of `stored_jvp`."""
        parts = (_times(*pair, transposed=True) for pair in self._by_block(y))
        return functools.reduce(jnp.add, parts)

    def jvp(self, x: Array) -> Array:
        """Returns C x."""
        stored = self.stored_jvp(x)
        return jnp.concatenate([stored, x]) if self.box else stored

    def vjp(self, y: Array) -> Array:
        """Returns C' y."""
        if not self.box:
            return self.stored_vjp(y)
        return self.stored_vjp(y[: -self.size]) + y[-self.size :]

    def magnitudes(self, x: Array, y: Array) -> Terms:
        """Returns the terms at a point."""
        form = self.map_entries(abs)
        return Terms(form.jvp(abs(x)), form.hvp(abs(x)) + form.vjp(abs(y)))

    def diagonal(self) -> Array:
        """Returns that of P, where a convex P has its largest entry."""
        if not isinstance(self.P, Coo):
            return self.P.diagonal()
        values = jnp.where(self.P.row == self.P.column, self.P.values, 0)
        return jax.ops.segment_sum(values, self.P.row, self.size)

    def least_neighbours(self, labels: Array) -> Pair:
        """Returns the least label beside each variable, and in each stored row."""
        rows = jnp.concatenate([_least(x, labels, self.size) for x in self.blocks])
        found = jnp.minimum(labels, _least(self.P, labels, self.size))
        for pair in self._by_block(rows) + [(self.P, labels)] * (not self.direct):
            found = jnp.minimum(found, _least(*pair, self.size, transposed=True))
        return Pair(found, rows)

    def map_entries(self, fn: Callable[[Array], Array]) -> Self:
        """Applies a function, which must keep 0, to the stored entries."""
        return jax.tree.map(lambda x: fn(x) if eqx.is_inexact_array(x) else x, self)

    def scaled(self, cost: Array, variables: Array, rows: Array) -> Self:
        """Returns the form of `cost D P D` and of `E C D`, for the stored rows."""
        blocks = tuple(_scaled(*pair, variables) for pair in self._by_block(rows))
        P = _scaled(self.P, cost * variables, variables)
        return dataclasses.replace(self, P=P, blocks=blocks)

    def rounding_curvature(self, diagonal: Array) -> Array:
        """A diagonal that outweighs any rounding of P's entries, by Gershgorin."""
        scales = jnp.where(diagonal > 0, lax.rsqrt(diagonal), 1)
        sums = self.map_entries(abs).hvp(scales) / scales
        extra = jnp.where(diagonal > 0, 2 * precision_of(sums).rounding * sums, jnp.nan)
        return jnp.where(sums > 0, extra, 1)

    def is_convex(self) -> Array:
        """Returns whether P is semidefinite up to the rounding of its entries."""
        diagonal = self.diagonal()
        extra, ones = self.rounding_curvature(diagonal), jnp.ones_like(diagonal)
        dominant = (self.map_entries(abs).hvp(ones) <= 2 * diagonal + extra).all()

        def search() -> Array:
            # No step of CG shrinks the residual along a negative eigenvector. So from a
            # generic vector it meets negative curvature before it converges.
            found = conjugate_gradients(
                lambda x: self.hvp(x) + extra * x,
                irregular(diagonal) * jnp.sqrt(diagonal + extra),
                rtol=1e-6,
                max_steps=min(4 * self.size, _CONVEXITY_STEPS),
                diagonal=diagonal + extra,
            )
            return found.definite & jnp.isfinite(found.x).all()

        return only_if(~dominant, search, dominant) & (diagonal + extra > 0).all()

    def multiply(self, shift: Array, weights: Array, x: Array) -> Array:
        """Multiplies by `P + shift I + C' diag(weights) C`."""
        return self.hvp(x) + shift * x + self.vjp(weights * self.jvp(x))

    def factor(self, shift: Array, weights: Array) -> Any:
        """Prepares to solve with that matrix."""
        from_rows = self.map_entries(jnp.square).vjp(weights)
        return shift, weights, self.diagonal() + shift + from_rows

    def solve(self, factor: Any, rhs: Array, rtol: float) -> Array:
        """Solves with a factor. An iterative form may stop at `rtol`."""
        shift, weights, diagonal = factor
        matvec_fn = functools.partial(self.multiply, shift, weights)
        return conjugate_gradients(
            matvec_fn, rhs, rtol=rtol, max_steps=_CG_STEPS, diagonal=diagonal
        ).x

    def factor_kkt(self, shift: Array, weights: Array) -> Any:
        """Prepares to solve `(P + shift I) x + C'y = f` and `y = weights (C x - g)`."""
        return self.factor(shift, weights), weights

    def solve_kkt(self, factor: Any, f: Array, g: Array) -> Pair:
        """Returns that x and y."""
        factor, weights = factor
        x = self.solve(factor, f + self.vjp(weights * g), _KKT_RTOL)
        return Pair(x, weights * (self.jvp(x) - g))


def _add_diagonal(matrix: Array, extra: Array, fraction: Any = 0.0) -> Array:
    """Adds `extra`, and a fraction of the diagonal itself, to the diagonal."""
    diagonal = jnp.eye(len(matrix), dtype=bool)
    return jnp.where(diagonal, matrix * (1 + fraction) + extra, matrix)


class _Augmented(NamedTuple):
    """The LU factors of a KKT system in which only some rows are eliminated."""

    lu: Array
    order: Array
    kept: Array  # the indices of the other rows
    scales: Array  # of their equations and their multipliers
    folded: Array  # the weights of the eliminated rows, and 0 for the kept ones


class Dense(Form):
    """A symmetric P and one block C, with direct factors."""

    direct = True

    @property
    def C(self) -> Array:
        """The stored rows."""
        return self.blocks[0]

    def is_convex(self) -> Array:
        shifted = _add_diagonal(self.P, self.rounding_curvature(self.P.diagonal()))
        return jnp.isfinite(cholesky(shifted).diagonal()).all()

    def factor(self, shift: Array, weights: Array) -> Array:
        stored = len(self.C)
        matrix = self.P + matmul(self.C.T * weights[:stored], self.C)
        extra = shift + weights[stored:] if self.box else shift

        # Rounding can make the sum indefinite. Callers refine, which undoes the shift.
        def attempt(fraction: Array) -> tuple[Array, Array]:
            lower = cholesky(_add_diagonal(matrix, extra, fraction))
            return lower, ~jnp.isnan(lower[-1, -1]) | (_SHIFT_GROWTH * fraction >= 0.1)

        least = jnp.asarray(2 * jnp.finfo(matrix.dtype).eps, matrix.dtype)
        return backtrack(attempt, least, _SHIFT_GROWTH, 20, otherwise=matrix).trial

    def solve(self, factor: Array, rhs: Array, rtol: float) -> Array:
        return cholesky_solve(factor, rhs)

    def factor_kkt(self, shift: Array, weights: Array) -> "_Augmented":
        # Eliminating a row of large weight would square the condition number. So the
        # heaviest stay, as many as could be active; the bounds touch only the diagonal.
        n, stored = self.size, len(self.C)
        matrix, kept, folded = self.P, jnp.arange(stored), weights.at[:stored].set(0)
        if stored > 2 * n:
            kept = lax.top_k(weights[:stored], 2 * n)[1]
            folded = weights.at[kept].set(0)
            matrix += matmul(self.C.T * folded[:stored], self.C)
        extra = shift + folded[stored:] if self.box else shift
        matrix = _add_diagonal(matrix, extra, 2 * jnp.finfo(matrix.dtype).eps)
        scales = jnp.sqrt(jnp.minimum(weights[kept], 1))
        rows = scales[:, None] * self.C[kept]
        delta = jnp.diag(jnp.minimum(1 / weights[kept], 1))
        system = jnp.block([[matrix, rows.T], [rows, -delta]])
        lu, _, order = lapack(lambda x: lax.linalg.lu(x), system)
        return _Augmented(lu, order, kept, scales, folded)

    def solve_kkt(self, factor: Any, f: Array, g: Array) -> Pair:
        lu, order, kept, scales, folded = factor
        rhs = jnp.concatenate([f + self.vjp(folded * g), scales * g[kept]])
        solve = functools.partial(lax.linalg.triangular_solve, lu, left_side=True)
        half = solve(rhs[order, None], lower=True, unit_diagonal=True)
        x, y = jnp.split(solve(half, lower=False)[:, 0], [self.size])
        return Pair(x, (folded * (self.jvp(x) - g)).at[kept].set(scales * y))

    def whiten(self, factor: Array) -> Array:
        """Returns `inverse(factor) C'`."""
        identity = [jnp.eye(self.size, dtype=self.C.dtype)] * self.box
        rows, n = jnp.concatenate([self.C, *identity]), self.size
        width = _UNTHREADED_ENTRIES // n
        if width < 10 or len(rows) <= width or jax.default_backend() != "cpu":
            return solve_lower(factor, rows.T)
        count = -(-len(rows) // width)
        width = -(-len(rows) // count)
        pieces = jnp.pad(rows, ((0, count * width - len(rows)), (0, 0)))
        solved = lax.map(
            lambda piece: solve_lower(factor, piece.T).T,
            pieces.reshape(count, width, n),
        )
        return solved.reshape(-1, n)[: len(rows)].T


def is_triangular(P: Block, xp: Any = jnp) -> Array:
    """Whether P has entries on one side of its diagonal only."""
    if not isinstance(P, Coo):
        return xp.triu(P, 1).any() != xp.tril(P, -1).any()
    sides = xp.where(P.values != 0, P.column - P.row, 0)
    return (sides > 0).any() != (sides < 0).any()


def fits_densely(n: int, rows: int) -> bool:
    """Whether a sparse problem is small enough to be made dense."""
    return n <= _DENSE_VARIABLES and n * rows <= _DENSE_ENTRIES


def to_dense(block: Block) -> Array:
    """Returns the block as an array."""
    if not isinstance(block, Coo):
        return block
    zeros = jnp.zeros(block.shape, block.dtype)
    return zeros.at[block.row, block.column].add(block.values)


def make_form(P: Block, A: Block, G: Block, *, box: bool) -> Form:
    """Returns the form that JAX solves in: dense, unless it is large and sparse."""
    sparse = any(isinstance(x, Coo) for x in (P, A, G))
    if sparse and not fits_densely(P.shape[0], A.shape[0] + G.shape[0]):
        return Form(box, P, (A, G))
    P, A, G = map(to_dense, (P, A, G))
    return Dense(box, (P + P.T) / 2, (jnp.concatenate([A, G]),))

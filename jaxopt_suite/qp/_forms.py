"""The matrices of a QP behind one interface: products, a factorization and its solve.

C stacks the rows of A, of G and, if the variables have bounds, of the identity. Every
engine solves only systems in `P + shift I + C' diag(weights) C`, or KKT systems that
reduce to those, so a new structure needs a new `Form` and nothing else.
"""

import abc
import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxopt_suite._core import only_if, while_loop
from jaxopt_suite._kernels import vary_like
from jaxopt_suite._numerics import matmul
from jaxopt_suite.qp._precision import precision_of

_CG_STEPS = 500
# By Chebyshev's bound, these resolve eigenvalues down to 1e-6 of the largest.
_CONVEXITY_STEPS = 10_000
# OpenBLAS wakes its own threads for a larger triangular solve. On a small problem that
# costs more than the solve, and many times more on a busy machine.
_UNTHREADED_ENTRIES = 1000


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


Block = Array | Coo


def _times(block: Block, x: Array, *, transposed: bool = False) -> Array:
    if not isinstance(block, Coo):
        return matmul(x, block) if transposed else matmul(block, x)
    source, target = (block.row, block.column)[:: 1 if transposed else -1]
    total = jnp.zeros(block.shape[transposed], x.dtype)
    if 0 in block.shape:
        return total
    terms = block.values * x.at[source].get(mode="clip", wrap_negative_indices=False)
    return vary_like(total, terms).at[target].add(terms, wrap_negative_indices=False)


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
    return vary_like(least, offered).at[target].min(offered)


def _scaled(block: Block, left: Array, right: Array) -> Block:
    if not isinstance(block, Coo):
        return left[:, None] * block * right
    if 0 in block.shape:
        return block
    values = left[block.row] * block.values * right[block.column]
    return dataclasses.replace(block, values=values)


class Form(eqx.Module):
    """P and C. With `box`, C ends with the identity, which is not stored."""

    box: bool = eqx.field(static=True)

    @abc.abstractmethod
    def hessian(self, x: Array) -> Array:
        """Returns P x."""

    @abc.abstractmethod
    def stored_rows(self, x: Array) -> Array:
        """Returns A x and G x."""

    @abc.abstractmethod
    def stored_columns(self, y: Array) -> Array:
        """The transpose of `stored_rows`."""

    @abc.abstractmethod
    def diagonal(self) -> Array:
        """Returns that of P, where a convex P has its largest entry."""

    @abc.abstractmethod
    def least_neighbours(self, labels: Array) -> tuple[Array, Array]:
        """Returns the least label in each stored row, and beside each variable."""

    @abc.abstractmethod
    def scaled(self, cost: Array, variables: Array, rows: Array) -> Self:
        """Returns the form of `cost D P D` and of `E C D`, for the stored rows."""

    @abc.abstractmethod
    def is_convex(self) -> Array:
        """Returns whether P is semidefinite up to the rounding of its entries."""

    @abc.abstractmethod
    def factor(self, shift: Array, weights: Array) -> Any:
        """Prepares to solve with `P + shift I + C' diag(weights) C`."""

    @abc.abstractmethod
    def solve(self, factor: Any, rhs: Array, rtol: float) -> Array:
        """Solves with a factor. An iterative form may stop at `rtol`."""

    def factor_kkt(self, shift: Array, weights: Array) -> Any:
        """Prepares to solve `(P + shift I) x + C'y = f` and `y = weights (C x - g)`."""
        return self.factor(shift, weights), weights

    def solve_kkt(self, factor: Any, f: Array, g: Array) -> tuple[Array, Array]:
        """Returns that x and y."""
        factor, weights = factor
        x = self.solve(factor, f + self.columns(weights * g), 1e-4)
        return x, weights * (self.rows(x) - g)

    def magnitudes(self, x: Array, y: Array) -> tuple[Array, Array]:
        """Returns `|C| |x|` and `|P| |x| + |C'| |y|`."""
        form = self.map_entries(abs)
        return form.rows(abs(x)), form.hessian(abs(x)) + form.columns(abs(y))

    def rounding_curvature(self, diagonal: Array) -> Array:
        """A diagonal that outweighs any rounding of P's entries, by Gershgorin."""
        scales = jnp.where(diagonal > 0, lax.rsqrt(diagonal), 1)
        sums = self.map_entries(abs).hessian(scales) / scales
        extra = jnp.where(diagonal > 0, 2 * precision_of(sums).rounding * sums, jnp.nan)
        return jnp.where(sums > 0, extra, 1)

    @property
    def direct(self) -> bool:
        """Whether `solve` is exact, however large the weights."""
        return True

    def rows(self, x: Array) -> Array:
        """Returns C x."""
        stored = self.stored_rows(x)
        return jnp.concatenate([stored, x]) if self.box else stored

    def columns(self, y: Array) -> Array:
        """Returns C' y."""
        if not self.box:
            return self.stored_columns(y)
        stored = len(y) - self.size
        return self.stored_columns(y[:stored]) + y[stored:]

    @property
    @abc.abstractmethod
    def size(self) -> int:
        """The number of variables."""

    def map_entries(self, fn: Callable[[Array], Array]) -> Self:
        """Applies a function, which must keep 0, to the stored entries."""
        return jax.tree.map(lambda x: fn(x) if eqx.is_inexact_array(x) else x, self)


def cholesky(matrix: Array) -> Array:
    """Returns the lower factor of a symmetric matrix, or NaN if it is not definite."""
    # The transpose has the same entries, in the layout that LAPACK wants.
    return vary_like(lax.linalg.cholesky(matrix.T, symmetrize_input=False), matrix)


def lower_solve(factor: Array, rhs: Array, *, transposed: bool = False) -> Array:
    """Solves with a lower triangular matrix or its transpose."""
    if rhs.size == 0:
        return rhs
    columns = rhs.reshape(len(rhs), -1)
    return lax.linalg.triangular_solve(
        factor, columns, left_side=True, lower=True, transpose_a=transposed
    ).reshape(rhs.shape)


def cholesky_solve(factor: Array, rhs: Array) -> Array:
    """Solves with the matrix that `cholesky` factored."""
    return lower_solve(factor, lower_solve(factor, rhs), transposed=True)


def add_diagonal(matrix: Array, extra: Array, share: Any = 0.0) -> Array:
    """Adds `extra`, and a share of the diagonal itself, to the diagonal."""
    diagonal = jnp.eye(len(matrix), dtype=bool)
    return jnp.where(diagonal, matrix * (1 + share) + extra, matrix)


class _Augmented(NamedTuple):
    """The LU factors of a KKT system in which only some rows are eliminated."""

    lu: Array
    order: Array
    kept: Array  # the indices of the other rows
    scales: Array  # of their equations and their multipliers
    folded: Array  # the weights of the eliminated rows, and 0 for the kept ones


class Dense(Form):
    """Dense matrices with direct factors. P is symmetric."""

    P: Array
    C: Array

    @property
    def size(self) -> int:
        return len(self.P)

    def hessian(self, x: Array) -> Array:
        return matmul(self.P, x)

    def stored_rows(self, x: Array) -> Array:
        return matmul(self.C, x)

    def stored_columns(self, y: Array) -> Array:
        return matmul(y, self.C)

    def diagonal(self) -> Array:
        return self.P.diagonal()

    def least_neighbours(self, labels: Array) -> tuple[Array, Array]:
        rows = _least(self.C, labels, self.size)
        through_rows = _least(self.C, rows, self.size, transposed=True)
        through_p = _least(self.P, labels, self.size)
        return rows, jnp.minimum(labels, jnp.minimum(through_rows, through_p))

    def scaled(self, cost: Array, variables: Array, rows: Array) -> Self:
        P = (cost * variables)[:, None] * self.P * variables
        return dataclasses.replace(self, P=P, C=rows[:, None] * self.C * variables)

    def is_convex(self) -> Array:
        shifted = add_diagonal(self.P, self.rounding_curvature(self.P.diagonal()))
        return jnp.isfinite(cholesky(shifted).diagonal()).all()

    def factor(self, shift: Array, weights: Array) -> Array:
        stored = len(self.C)
        matrix = self.P + matmul(self.C.T * weights[:stored], self.C)
        extra = shift + weights[stored:] if self.box else shift

        # Rounding can make the sum indefinite. Callers refine, which undoes the share.
        def attempt(carry: tuple[Array, Array]) -> tuple[Array, Array]:
            return cholesky(add_diagonal(matrix, extra, carry[1])), 30 * carry[1]

        share = jnp.asarray(2 * jnp.finfo(matrix.dtype).eps, matrix.dtype)
        return while_loop(
            lambda carry: jnp.isnan(carry[0][-1, -1]) & (carry[1] < 0.1),
            attempt,
            (vary_like(jnp.full_like(matrix, jnp.nan), matrix), share),
        )[0]

    def solve(self, factor: Array, rhs: Array, rtol: float) -> Array:
        return cholesky_solve(factor, rhs)

    def factor_kkt(self, shift: Array, weights: Array) -> "_Augmented":
        # Eliminating a stiff row would square the condition, and drown P. So the
        # stiffest stay, as many as could be active; the bounds touch only the diagonal.
        n, stored = self.size, len(self.C)
        matrix, kept, folded = self.P, jnp.arange(stored), weights.at[:stored].set(0)
        if stored > 2 * n:
            kept = lax.top_k(weights[:stored], 2 * n)[1]
            folded = weights.at[kept].set(0)
            matrix += matmul(self.C.T * folded[:stored], self.C)
        extra = shift + folded[stored:] if self.box else shift
        matrix = add_diagonal(matrix, extra, 2 * jnp.finfo(matrix.dtype).eps)
        scales = jnp.sqrt(jnp.minimum(weights[kept], 1))
        rows = scales[:, None] * self.C[kept]
        compliance = jnp.diag(jnp.minimum(1 / weights[kept], 1))
        system = jnp.block([[matrix, rows.T], [rows, -compliance]])
        lu, _, order = vary_like(lax.linalg.lu(system), system)
        return _Augmented(lu, order, kept, scales, folded)

    def solve_kkt(self, factor: Any, f: Array, g: Array) -> tuple[Array, Array]:
        lu, order, kept, scales, folded = factor
        rhs = jnp.concatenate([f + self.columns(folded * g), scales * g[kept]])
        solve = functools.partial(lax.linalg.triangular_solve, lu, left_side=True)
        half = solve(rhs[order, None], lower=True, unit_diagonal=True)
        x, y = jnp.split(solve(half, lower=False)[:, 0], [self.size])
        return x, (folded * (self.rows(x) - g)).at[kept].set(scales * y)

    def whiten(self, factor: Array) -> Array:
        """Returns `inverse(factor) C'`."""
        identity = [jnp.eye(self.size, dtype=self.C.dtype)] * self.box
        rows, n = jnp.concatenate([self.C, *identity]), self.size
        width = _UNTHREADED_ENTRIES // n
        if width < 10 or len(rows) <= width or jax.default_backend() != "cpu":
            return lower_solve(factor, rows.T)
        count = -(-len(rows) // width)
        width = -(-len(rows) // count)
        pieces = jnp.pad(rows, ((0, count * width - len(rows)), (0, 0)))
        solved = lax.map(
            lambda piece: lower_solve(factor, piece.T).T,
            pieces.reshape(count, width, n),
        )
        return solved.reshape(-1, n)[: len(rows)].T


class MatrixFree(Form):
    """Blocks as they were given, dense or sparse, with Jacobi-preconditioned CG."""

    P: Block
    A: Block
    G: Block

    @property
    def size(self) -> int:
        return self.P.shape[0]

    @property
    def direct(self) -> bool:
        return False

    def hessian(self, x: Array) -> Array:
        return (_times(self.P, x) + _times(self.P, x, transposed=True)) / 2

    def stored_rows(self, x: Array) -> Array:
        return jnp.concatenate([_times(self.A, x), _times(self.G, x)])

    def stored_columns(self, y: Array) -> Array:
        of_a, of_g = jnp.split(y, [self.A.shape[0]])
        return _times(self.A, of_a, transposed=True) + _times(
            self.G, of_g, transposed=True
        )

    def diagonal(self) -> Array:
        if not isinstance(self.P, Coo):
            return self.P.diagonal()
        values = jnp.where(self.P.row == self.P.column, self.P.values, 0)
        return jax.ops.segment_sum(values, self.P.row, self.size)

    def least_neighbours(self, labels: Array) -> tuple[Array, Array]:
        n, found = self.size, labels
        of_a, of_g = _least(self.A, labels, n), _least(self.G, labels, n)
        for block, given in (self.P, labels), (self.A, of_a), (self.G, of_g):
            found = jnp.minimum(found, _least(block, given, n, transposed=True))
        return jnp.concatenate([of_a, of_g]), jnp.minimum(
            found, _least(self.P, labels, n)
        )

    def scaled(self, cost: Array, variables: Array, rows: Array) -> Self:
        of_a, of_g = jnp.split(rows, [self.A.shape[0]])
        return dataclasses.replace(
            self,
            P=_scaled(self.P, cost * variables, variables),
            A=_scaled(self.A, of_a, variables),
            G=_scaled(self.G, of_g, variables),
        )

    def is_convex(self) -> Array:
        diagonal = self.diagonal()
        extra, ones = self.rounding_curvature(diagonal), jnp.ones_like(diagonal)
        sums = self.map_entries(abs).hessian(ones)
        dominant = (sums <= 2 * diagonal + extra).all()

        def search() -> Array:
            # No step of CG shrinks the residual along a negative eigenvector. So from a
            # generic vector it meets negative curvature before it converges.
            probe = jnp.sin(1.0 + jnp.arange(self.size, dtype=diagonal.dtype) ** 1.5)
            return _conjugate_gradients(
                lambda x: self.hessian(x) + extra * x,
                diagonal + extra,
                probe * jnp.sqrt(diagonal + extra),
                1e-6,
                min(4 * self.size, _CONVEXITY_STEPS),
            )[1]

        return only_if(~dominant, search, dominant) & (diagonal + extra > 0).all()

    def factor(self, shift: Array, weights: Array) -> tuple[Array, Array, Array]:
        from_rows = self.map_entries(jnp.square).columns(weights)
        return shift, weights, self.diagonal() + shift + from_rows

    def solve(self, factor: Any, rhs: Array, rtol: float) -> Array:
        shift, weights, diagonal = factor

        def matvec(x: Array) -> Array:
            return self.hessian(x) + shift * x + self.columns(weights * self.rows(x))

        return _conjugate_gradients(matvec, diagonal, rhs, rtol)[0]


class _Krylov(NamedTuple):
    x: Array
    residual: Array
    direction: Array
    size: Array  # of the residual, squared, in the preconditioner's norm
    curvature: Array  # along the last direction


def _conjugate_gradients(
    matvec: Callable[[Array], Array],
    diagonal: Array,
    rhs: Array,
    rtol: float,
    max_steps: int = _CG_STEPS,
) -> tuple[Array, Array]:
    """Returns the solution, and whether all the curvature met was positive."""
    first = matmul(rhs, rhs / diagonal)

    def step(now: _Krylov) -> _Krylov:
        image = matvec(now.direction)
        curvature = matmul(now.direction, image)
        length = jnp.where(curvature > 0, now.size / curvature, 0)
        residual = now.residual - length * image
        size = matmul(residual, residual / diagonal)
        turned = residual / diagonal + size / now.size * now.direction
        return _Krylov(
            now.x + length * now.direction, residual, turned, size, curvature
        )

    last = while_loop(
        lambda now: (now.size > rtol**2 * first) & (now.curvature > 0),
        step,
        _Krylov(0 * rhs, rhs, rhs / diagonal, first, jnp.ones_like(first)),
        max_steps=max_steps,
    )
    return last.x, last.curvature > 0


def is_triangular(P: Block, xp: Any = jnp) -> Array:
    """Whether P has entries on one side of its diagonal only."""
    if not isinstance(P, Coo):
        return xp.triu(P, 1).any() != xp.tril(P, -1).any()
    sides = xp.where(P.values != 0, P.column - P.row, 0)
    return (sides > 0).any() != (sides < 0).any()


def make_form(P: Block, A: Block, G: Block, *, box: bool) -> Form:
    """Returns the form to solve in: dense unless a block is sparse."""
    if isinstance(P, Coo) or isinstance(A, Coo) or isinstance(G, Coo):
        return MatrixFree(box, P, A, G)
    return Dense(box, (P + P.T) / 2, jnp.concatenate([A, G]))

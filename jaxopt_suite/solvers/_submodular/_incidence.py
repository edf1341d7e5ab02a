"""A matrix of rows by choices, dense or sparse, and the passes of a selection."""

from collections.abc import Callable
from typing import Any, NamedTuple, cast

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from jax import Array, lax
from jax.experimental.sparse import BCOO

from jaxopt_suite._core import checks, fori_loop, unfused
from jaxopt_suite._numerics import matmul

# Lines are cut into pieces of this many entries. The sum within a piece vectorises, and
# a scatter, which is several times slower, is left with one number a piece.
_WIDTH = 8

_Entrywise = Callable[..., Array]


class Dense(eqx.Module):
    """A dense matrix."""

    entries: Array

    @property
    def shape(self) -> tuple[int, ...]:
        """The numbers of rows and of choices."""
        return self.entries.shape

    def mapped(self, fn: _Entrywise) -> "Dense":
        """Applies a function that keeps zeros to each entry."""
        return Dense(fn(self.entries))

    def times(self, x: Array) -> Array:
        """Returns `M @ x`."""
        return matmul(self.entries, x)

    def transposed_times(self, u: Array) -> Array:
        """Returns `u @ M`."""
        return matmul(u, self.entries)

    def column_sums(self, fn: _Entrywise, *rows: Array) -> Array:
        """Sums `fn(entry, *values of its row)`, which is 0 at 0, down each column."""
        return fn(self.entries, *(x[:, None] for x in rows)).sum(0)

    def plus_column(self, z: Array, column: Array) -> Array:
        """Returns `z + M[:, column]`."""
        return z + self.entries[:, column]


class _Lines(eqx.Module):
    """The rows, or the columns, of a sparse matrix in pieces padded with zeros."""

    entries: Array  # [width, pieces]
    indices: Array  # [width, pieces]
    owners: Array  # each piece's line
    starts: Array  # each line's first piece, and the end

    def sums(self, fn: _Entrywise, *vectors: Array) -> Array:
        vectors = unfused(vectors)

        def term(i: int) -> Array:
            found = (
                x.at[self.indices[i]].get(mode="promise_in_bounds") for x in vectors
            )
            return fn(self.entries[i], *found)

        (pieces,) = unfused((sum(map(term, range(1, _WIDTH)), term(0)),))
        lines = len(self.starts) - 1
        return jax.ops.segment_sum(pieces, self.owners, lines, indices_are_sorted=True)


def _lines_on_host(matrix: Any, dtype: Any) -> _Lines:
    """Cuts up a CSR or CSC matrix."""
    counts = np.diff(matrix.indptr)
    pieces = -(-counts // _WIDTH)
    starts = np.append(0, np.cumsum(pieces))
    places = np.arange(matrix.nnz) + np.repeat(
        _WIDTH * starts[:-1] - matrix.indptr[:-1], counts
    )

    def laid_out(values: np.ndarray, dtype: Any) -> Array:
        table = np.zeros((starts[-1] + 1, _WIDTH), dtype)
        table.ravel()[places] = values
        return jnp.asarray(np.ascontiguousarray(table.T))

    owners = np.append(np.repeat(np.arange(len(counts)), pieces), len(counts))
    return _Lines(
        laid_out(matrix.data, dtype),
        laid_out(matrix.indices, np.int32),
        jnp.asarray(owners, jnp.int32),
        jnp.asarray(starts, jnp.int32),
    )


def _lines_traced(data: Array, lines: Array, others: Array, count: int) -> _Lines:
    """Cuts up coordinates, of which those with a line of `count` are padding."""
    order = jnp.argsort(lines)
    lines, most = lines[order], len(data) // _WIDTH + count + 1
    first = jnp.searchsorted(lines, jnp.arange(count + 1))
    starts = jnp.append(0, jnp.cumsum(-(-jnp.diff(first) // _WIDTH))).astype(jnp.int32)
    rank = jnp.arange(len(data)) - first[lines]
    piece = jnp.where(lines < count, starts[lines] + rank // _WIDTH, most)

    def laid_out(values: Array) -> Array:
        table = jnp.zeros((_WIDTH, most), values.dtype)
        return table.at[rank % _WIDTH, piece].set(values[order], mode="drop")

    owners = jnp.searchsorted(starts, jnp.arange(most), side="right") - 1
    return _Lines(laid_out(data), laid_out(others), owners, starts)


class Columns(NamedTuple):
    """Some columns of a sparse matrix, in pieces padded with zeros."""

    entries: Array  # [width, pieces]
    rows: Array  # [width, pieces]
    owners: Array  # each piece's place among the columns
    size: int  # the number of columns


class Sparse(eqx.Module):
    """A sparse matrix, stored both by rows and by columns. See `Dense`."""

    rows: _Lines
    columns: _Lines

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self.rows.starts) - 1, len(self.columns.starts) - 1

    @property
    def entries(self) -> Array:
        return self.columns.entries

    def mapped(self, fn: _Entrywise) -> "Sparse":
        return eqx.tree_at(
            lambda m: (m.rows.entries, m.columns.entries), self, replace_fn=fn
        )

    def times(self, x: Array) -> Array:
        return self.rows.sums(jnp.multiply, x)

    def transposed_times(self, u: Array) -> Array:
        return self.columns.sums(jnp.multiply, u)

    def column_sums(self, fn: _Entrywise, *rows: Array) -> Array:
        return self.columns.sums(fn, *rows)

    def some_columns(self, chosen: Array, pieces: int) -> tuple[Columns, Array]:
        """Returns the chosen columns that fit into so many pieces, and which do."""
        lines, count = self.columns, len(chosen)
        lengths = lines.starts[chosen + 1] - lines.starts[chosen]
        ends, places = jnp.cumsum(lengths), jnp.arange(pieces)
        owners = jnp.repeat(jnp.arange(count), lengths, total_repeat_length=pieces)
        index = (lines.starts[chosen + 1] - ends)[owners] + places
        entries = jnp.where(places < ends[-1], lines.entries[:, index], 0)
        entries, rows = unfused((entries.ravel(), lines.indices[:, index].ravel()))
        entries, rows = (x.reshape(_WIDTH, -1) for x in (entries, rows))
        return Columns(entries, rows, owners, count), ends <= pieces

    def plus_column(self, z: Array, column: Array) -> Array:
        lines, slots = self.columns, np.arange(_WIDTH, dtype=np.int32)

        def add(piece: Array, z: Array) -> Array:
            indices, entries = (
                jnp.stack(
                    [lax.dynamic_slice(x, (i, piece), (1, 1))[0, 0] for i in slots]
                )
                for x in (lines.indices, lines.entries)
            )
            return z.at[indices].add(entries)

        ends = lines.starts[column], lines.starts[column + 1]
        return fori_loop(*ends, add, z)


def incidence(name: str, matrix: Any) -> Dense | Sparse:
    """Accepts an array, a BCOO or a SciPy sparse matrix. Repeated entries add up."""
    if isinstance(matrix, Dense | Sparse):
        return matrix
    sparse = isinstance(matrix, BCOO) or scipy.sparse.issparse(matrix)
    array = cast(Array, matrix) if sparse else checks.real_array(name, matrix)
    checks.shape(name, array, "rows", "choices")
    if 0 in array.shape:
        raise ValueError(f"{name} must not be empty, got shape {array.shape}.")
    if not sparse:
        return Dense(jnp.asarray(array, checks.float_dtype(array)))
    if isinstance(matrix, BCOO):
        if matrix.n_sparse != 2:
            raise ValueError(f"{name} must be sparse in both axes, got {matrix}.")
        data, indices = map(checks.concrete, (matrix.data, matrix.indices))
        if data is None or indices is None:
            return _traced(name, matrix)
        real = (indices < matrix.shape).all(1)
        matrix = scipy.sparse.coo_array((data[real], indices[real].T), matrix.shape)
    matrix = scipy.sparse.csr_array(matrix, copy=True)
    matrix.sum_duplicates()
    dtype = checks.float_dtype(checks.real_array(name, matrix.data))
    return Sparse(*(_lines_on_host(x, dtype) for x in (matrix, matrix.tocsc())))


def _traced(name: str, matrix: BCOO) -> Sparse:
    (m, n), data = matrix.shape, checks.real_array(name, matrix.data)
    real = ((matrix.indices >= 0) & (matrix.indices < np.array([m, n]))).all(1)
    rows, columns = jnp.where(real[:, None], matrix.indices, np.array([m, n])).T
    order = jnp.lexsort((columns, rows))
    rows, columns = rows[order], columns[order]
    new = (jnp.diff(rows, prepend=-1) != 0) | (jnp.diff(columns, prepend=-1) != 0)
    runs = jnp.cumsum(new) - 1
    data = data[order].astype(checks.float_dtype(data))
    data = jax.ops.segment_sum(data, runs, len(data))[runs]
    rows, columns = jnp.where(new, rows, m), jnp.where(new, columns, n)
    return Sparse(
        _lines_traced(data, rows, columns, m), _lines_traced(data, columns, rows, n)
    )

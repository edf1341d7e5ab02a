"""A few columns of the DCT of a matrix's rows: finding them, and the way back."""

import dataclasses
import functools
from typing import Literal

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from jaxopt_suite._core import checks
from jaxopt_suite._numerics import dct_makhoul, dct_matrix, idct_makhoul, safe_norm
from jaxopt_suite.optimizers._sharding import on_shards, rows_first

Method = Literal["auto", "matmul", "fft"]
Norm = Literal["l1", "l2"]

# The FFT is the faster path from this side on, for the whole transform, and from this
# rank on for some columns: benchmarks/bench_optimizers_dct_paths.py
_FFT_FROM_SIDE, _FFT_FROM_RANK = 2048, 512
# Up to this side the product of two indices of the DCT's matrix fits 32 bits.
_LONGEST_TABLE = 2**15

# Leaves share a side, and its cosines would take half of the time to trace a step.
_basis = functools.lru_cache(maxsize=2)(dct_matrix)


@dataclasses.dataclass(frozen=True)
class Subspace:
    """How `rank` columns are chosen from the DCT of the rows of stacked matrices.

    With `wide` the matrices are transposes of what memory holds. The products then run
    in that order, as a transposed copy costs half as much as one of them.
    """

    rank: int | float
    norm: Norm
    method: Method
    # 1 and 1.0 are equal, but as ranks they differ, and this is a key of jit's cache.
    fraction: bool
    wide: bool = False

    @classmethod
    def checked(cls, rank: int | float, norm: Norm, method: Method) -> "Subspace":
        checks.choice("norm", norm, ("l1", "l2"))
        checks.choice("method", method, ("auto", "matmul", "fft"))
        if isinstance(rank, float | np.floating):
            checks.in_range("rank, as a fraction,", rank, 0, 1, "(]")
            return cls(float(rank), norm, method, fraction=True)
        return cls(checks.count("rank", rank, least=1), norm, method, fraction=False)

    def size(self, side: int) -> int:
        """Returns the number of columns kept of `side`."""
        wanted = round(self.rank * side) if self.fraction else int(self.rank)
        return min(max(wanted, 1), side)

    def _all_by_fft(self, side: int) -> bool:
        return side >= _FFT_FROM_SIDE if self.method == "auto" else self.method == "fft"

    def _some_by_fft(self, side: int) -> bool:
        few = self.method == "auto" and self.size(side) < _FFT_FROM_RANK
        return (self._all_by_fft(side) and not few) or side > _LONGEST_TABLE

    def _stored(self, x: Array) -> Array:
        return x.mT if self.wide else x

    def _times(self, x: Array, matrix: Array | np.ndarray) -> Array:
        if self.wide:
            return jnp.matmul(matrix.mT, x.mT, precision="highest").mT
        return jnp.matmul(x, matrix, precision="highest")

    def _interleaved(self, x: Array) -> list[Array]:
        """Returns the DCT of each row: whole, or its even and its odd frequencies."""
        side, half = x.shape[-1], x.shape[-1] // 2
        if self._all_by_fft(side):
            return [on_shards(dct_makhoul, rows_first(x), [x])]
        basis = _basis(side, x.dtype)
        if side % 2:
            return [self._times(x, basis.T)]
        # Even frequencies are symmetric and odd ones antisymmetric: half the work.
        axis = x.ndim - (2 if self.wide else 1)
        left, right = jnp.split(self._stored(x), 2, axis)
        right = jnp.flip(right, axis)
        return [
            self._times(self._stored(part), basis[parity::2, :half].T)
            for parity, part in enumerate((left + right, left - right))
        ]

    def transform(self, x: Array) -> Array:
        """Returns the DCT of each row."""
        parts = list(map(self._stored, self._interleaved(x)))
        joined = jnp.stack(parts, -2 if self.wide else -1)
        return self._stored(joined.reshape(self._stored(x).shape))

    def select(self, *parts: Array) -> Array:
        """Returns the indices of the columns of largest norm, in ascending order.

        The columns of several parts alternate.
        """
        norms = [
            abs(x).sum(-2) if self.norm == "l1" else safe_norm(x, -2) for x in parts
        ]
        scores = jnp.stack(norms, -1).reshape(*norms[0].shape[:-1], -1)
        return jnp.sort(lax.top_k(scores, self.size(scores.shape[-1]))[1])

    def largest(self, x: Array) -> tuple[Array, Array]:
        """Returns the indices and the values of the DCT's columns of largest norm."""
        parts = self._interleaved(x)
        columns = self.select(*parts)
        places, parity = jnp.divmod(columns, len(parts))
        even, odd = (take(part, places) for part in (parts[0], parts[-1]))
        return columns, jnp.where(parity[..., None, :] == 0, even, odd)

    def project(self, x: Array, columns: Array) -> Array:
        """Returns the given columns of the DCT, without computing the others."""
        side = x.shape[-1]
        if self._some_by_fft(side):
            return take(self.transform(x), columns)
        return self._times(x, _basis_rows(columns, side, x.dtype).mT)

    def restore(self, low: Array, columns: Array, side: int) -> Array:
        """Returns the matrix whose DCT is `low` in the given columns, and else 0."""
        if self._some_by_fft(side):
            spectrum = take(low, positions(jnp.arange(side), columns))
            return on_shards(idct_makhoul, rows_first(low), [spectrum])
        return self._times(low, _basis_rows(columns, side, low.dtype))


def _basis_rows(rows: Array, side: int, dtype: DTypeLike) -> Array:
    """Returns `dct_matrix(side)[rows]`."""
    if side < _FFT_FROM_SIDE:
        return jnp.take(_basis(side, dtype), rows, 0, mode="clip")
    # The matrix would be a large constant, and holds only one period of a cosine.
    cosines = np.sqrt(2 / side) * np.cos(np.arange(4 * side) * (np.pi / (2 * side)))
    places = rows[..., None] * (2 * jnp.arange(side, dtype=jnp.int32) + 1) % (4 * side)
    found = jnp.take(cosines.astype(np.dtype(dtype)), places, mode="clip")
    return jnp.where(rows[..., None] == 0, side**-0.5, found)


def take(x: Array, columns: Array) -> Array:
    """Returns some columns of each matrix. An index past the end gives zeros."""
    places = jnp.minimum(columns, x.shape[-1] - 1)[..., None, :]
    places = jnp.broadcast_to(places, (*x.shape[:-1], columns.shape[-1]))
    found = jnp.take_along_axis(
        x, places, -1, mode="promise_in_bounds", wrap_negative_indices=False
    )
    return jnp.where((columns < x.shape[-1])[..., None, :], found, 0)


def positions(wanted: Array, columns: Array) -> Array:
    """Returns where each wanted index is in `columns`, or else their number."""
    rank = columns.shape[-1]
    places = jnp.arange(rank, dtype=jnp.int32)
    return jnp.where(wanted[..., None] == columns[..., None, :], places, rank).min(-1)

"""Subspaces spanned by a few columns of the DCT, and so stored as integers."""

import dataclasses
from typing import Literal

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxopt_suite._core import checks
from jaxopt_suite._numerics import dct_makhoul, dct_matrix, idct_makhoul, safe_norm

Method = Literal["auto", "matmul", "fft"]
Norm = Literal["l1", "l2"]

# From this side on the FFT is the faster path: benchmarks/bench_optimizers_dct_paths.py
_FFT_FROM = 512


@dataclasses.dataclass(frozen=True)
class Subspace:
    """How `rank` columns are chosen from the DCT of the rows of stacked matrices."""

    rank: int | float
    norm: Norm
    method: Method
    # 1 and 1.0 are equal, but as ranks they differ, and this is a key of jit's cache.
    fraction: bool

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

    def _by_fft(self, side: int) -> bool:
        return side >= _FFT_FROM if self.method == "auto" else self.method == "fft"

    def transform(self, x: Array) -> Array:
        """Returns the DCT of each row."""
        side = x.shape[-1]
        if self._by_fft(side):
            return dct_makhoul(x)
        return jnp.matmul(x, dct_matrix(side, x.dtype).T, precision="highest")

    def select(self, spectrum: Array) -> Array:
        """Returns the indices of the columns of largest norm, in ascending order."""
        scores = abs(spectrum).sum(-2) if self.norm == "l1" else safe_norm(spectrum, -2)
        return jnp.sort(lax.top_k(scores, self.size(spectrum.shape[-1]))[1])

    def restore(self, low: Array, columns: Array, side: int) -> Array:
        """Returns the matrix whose DCT is `low` in the given columns, and else 0."""
        if self._by_fft(side):
            return idct_makhoul(take(low, positions(columns, side)))
        basis = jnp.asarray(dct_matrix(side, low.dtype))[columns]
        return jnp.matmul(low, basis, precision="highest")


def take(x: Array, columns: Array) -> Array:
    """Returns some columns of each matrix. An index past the end gives zeros."""
    # A whole column at a time, so that the gather needs no index for each entry.
    one = jnp.vectorize(
        lambda x, columns: jnp.take(x, columns, 1, mode="clip"),
        signature="(m,n),(r)->(m,r)",
    )
    return jnp.where((columns < x.shape[-1])[..., None, :], one(x, columns), 0)


def positions(columns: Array, side: int) -> Array:
    """Returns where each of `side` indices is in `columns`, or else their number."""
    rank = columns.shape[-1]

    def one(columns: Array) -> Array:
        places = jnp.arange(rank, dtype=jnp.int32)
        absent = jnp.full(side, rank, jnp.int32)
        return absent.at[columns].set(places, unique_indices=True)

    return jnp.vectorize(one, signature="(r)->(n)")(columns)

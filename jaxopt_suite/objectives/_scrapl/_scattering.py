"""The joint time-frequency scattering transform, whole and by single path."""

import functools
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.flatten_util import ravel_pytree
from jax.typing import ArrayLike

from jaxopt_suite._core import checkpoint, checks, cond, jit, scan
from jaxopt_suite._numerics import matmul
from jaxopt_suite.objectives._scrapl._filter_banks import Banks, banks

_recomputed: Callable[..., Any] = functools.partial(checkpoint, prevent_cse=False)

# One path takes all first-layer wavelets from this j on at one sampling rate, and all
# slower ones of the second layer at another. Each rate has its own kernels to compile.
_COARSEST = 5

# For each piece: its matrix in real numbers, its smoother, and whether it is used.
_Filter = tuple[Array, Array, Array]


def modulus(real: Array, imaginary: Array) -> Array:
    """For signals of a peak near 1. Far below rounding it is 0, and so is its slope."""
    square = real**2 + imaginary**2
    nothing = square < jnp.finfo(square.dtype).eps ** 3
    return jnp.where(nothing, 0, jnp.sqrt(jnp.where(nothing, 1, square)))


def _band(half: Array, size: int) -> Array:
    """The `size` lowest frequencies of a real signal, from its `rfft`."""
    return jnp.concatenate(
        [half[..., : size // 2], half[..., size // 2 : 0 : -1].conj()], -1
    )


def _widened(bands: np.ndarray, size: int) -> np.ndarray:
    """The same filters at a higher sampling rate."""
    own = bands.shape[-1]
    return np.insert(bands, [own // 2] * (size - own), 0, -1)


def _comb(strides: Any, size: int, dtype: Any) -> Array:
    """Keeps the samples of a lower rate, so that spectra are those at that rate."""
    return jnp.where(jnp.arange(size) % strides == 0, strides, 0).astype(dtype)


def _merged(
    bands: dict[int, np.ndarray], first: int
) -> tuple[dict[int, np.ndarray], np.ndarray]:
    """Joins the filters from some j on under that j. Also returns their strides."""
    kept = {j: x for j, x in bands.items() if j < first}
    slow = [x for j, x in bands.items() if j >= first]
    if not slow:
        return kept, np.ones(0, np.int32)
    size = slow[0].shape[1]
    strides = np.concatenate(
        [np.full(len(x), size // x.shape[1], np.int32) for x in slow]
    )
    return kept | {first: np.concatenate([_widened(x, size) for x in slow])}, strides


def _envelope(bands: np.ndarray, spectrum: Array, comb: Any = 1) -> Array:
    """The first layer's spectra for the wavelets of one j. All spectra are means."""
    band = _band(spectrum, bands.shape[1])[:, None] * bands.astype(spectrum.real.dtype)
    wave = jnp.fft.ifft(band, norm="forward")
    return jnp.fft.rfft(comb * modulus(wave.real, wave.imag), norm="forward")


def _first_bands(filters: Banks) -> dict[int, np.ndarray]:
    """Those that some wavelet of the second layer is slower than."""
    slowest = max(filters.second_bands)
    return {j: x for j, x in filters.first_bands.items() if j < slowest}


def _modulations(envelopes: dict[int, Array], j: int, band: Array) -> Array:
    """The second layer for one wavelet, real parts above imaginary ones."""
    size = len(band)
    half = jnp.concatenate(
        [x[..., : size // 2 + 1] for k, x in envelopes.items() if k < j], 1
    )
    wave = jnp.fft.ifft(_band(half, size) * band, norm="forward")
    return jnp.concatenate([wave.real, wave.imag], 1)


def _along_frequency(filters: Banks, index: Array, dtype: Any) -> _Filter:
    """One filter's pieces, padded to the most that any filter has."""
    matrices, smoothers, starts = filters.pieces
    real, imaginary = np.real(matrices), np.imag(matrices)
    blocks = np.block([[real, -imaginary], [imaginary, real]])
    first, end = (jnp.asarray(x, jnp.int32)[index] for x in (starts[:-1], starts[1:]))
    pieces = first + jnp.arange(np.diff(starts).max(), dtype=jnp.int32)
    blocks, smoothers = (jnp.asarray(x, dtype)[pieces] for x in (blocks, smoothers))
    return blocks.reshape(*blocks.shape[:2], 2, -1), smoothers, pieces < end


def _pooled(filters: Banks, waves: Array, along: _Filter, comb: Any = 1) -> Array:
    """Applies a filter along frequency, takes the modulus, and smooths along that axis.

    It returns the slow frequencies in time. Filters differ in their number of outputs;
    in pieces, one compiled loop serves them all.
    """

    def add(total: Array, block: Array, smoother: Array) -> Array:
        block = lax.collapse(block[..., : waves.shape[1] // 2], 1)
        return total + matmul(smoother, modulus(*jnp.split(matmul(block, waves), 2, 1)))

    @_recomputed
    def step(total: Array, piece: _Filter) -> tuple[Array, None]:
        block, smoother, used = piece
        return cond(used, add, lambda x, *_: x, total, block, smoother), None

    _, smoothers, _ = along
    total = jnp.zeros((len(waves), smoothers.shape[1], waves.shape[2]), waves.dtype)
    total, _ = scan(step, total, along)
    return jnp.fft.rfft(comb * total, norm="forward")[..., : len(filters.low_pass)]


def _smoothed(filters: Banks, half: Array) -> Array:
    half *= filters.low_pass.astype(half.real.dtype)
    return jnp.fft.irfft(half, filters.length >> filters.log_stride, norm="forward")


def _spectrum(filters: Banks, x: Array) -> tuple[Array, Array]:
    """Returns the padded signals' spectra at a peak of 1, and the peaks."""
    x, extra = x.reshape(-1, filters.num_samples), filters.length - filters.num_samples
    peak = lax.stop_gradient(abs(x).max(1, keepdims=True))
    x = jnp.pad(
        x / jnp.where(peak == 0, 1, peak),
        [(0, 0), (extra // 2, extra - extra // 2)],
        "reflect",
    )
    return jnp.fft.rfft(x, norm="forward"), peak[..., None]


@functools.partial(jit, static_argnums=0)
def _one_path(filters: Banks, x: Array, path: Array) -> Array:
    wavelet, along = jnp.divmod(path, len(filters.along_frequency))
    first, first_strides = _merged(_first_bands(filters), _COARSEST)
    second, second_strides = _merged(filters.second_bands, _COARSEST + 1)
    j2 = jnp.array([x.j for x in filters.second], jnp.int32)[wavelet]
    scale = (j2 >= np.array(list(second), np.int32)).sum() - 1
    spectrum, peak = _spectrum(filters, x)

    # The first layer stands before the switch, or each branch would compile its own.
    def if_needed(j: int, bands: np.ndarray) -> Array:
        shape = len(spectrum), len(bands), bands.shape[1] // 2 + 1
        if j == _COARSEST:
            own = np.array([x.j for x in filters.first if x.j >= j], np.int32)
            comb = _comb(first_strides[:, None], bands.shape[1], x.dtype)
            return _envelope(bands, spectrum, comb * (own[: len(bands), None] < j2))
        return cond(
            j < j2,
            functools.partial(_envelope, bands),
            lambda spectrum: jnp.zeros(shape, spectrum.dtype),
            spectrum,
        )

    envelopes, as_dict = ravel_pytree(
        {j: if_needed(j, bands) for j, bands in first.items()}
    )
    rows = [band for bands in second.values() for band in bands]
    starts = jnp.asarray(np.cumsum([0, *map(len, rows)]), jnp.int32)
    table = np.concatenate([*rows, 0 * rows[0]]).astype(x.dtype)
    band = lax.dynamic_slice_in_dim(table, starts[wavelet], len(rows[0]))

    # For a gradient, each branch fills what all the others save with zeros. So they
    # save only their operands, which are the same.
    def branch(j: int, envelopes: Array, band: Array, along: _Filter) -> Array:
        band, comb = band[: second[j].shape[1]], 1
        if j > _COARSEST:
            stride = jnp.asarray(second_strides)[wavelet - (len(rows) - len(second[j]))]
            comb = _comb(stride, len(band), x.dtype)
        return _pooled(filters, _modulations(as_dict(envelopes), j, band), along, comb)

    branches = [_recomputed(functools.partial(branch, j)) for j in second]
    operands = envelopes, band, _along_frequency(filters, along, x.dtype)
    found = peak * _smoothed(filters, lax.switch(scale, branches, *operands))
    found = jnp.where((path >= 0) & (wavelet < len(rows)), found, jnp.nan)
    return found.reshape(*x.shape[:-1], *found.shape[1:])


@functools.partial(jit, static_argnums=0)
def _all_paths(filters: Banks, x: Array) -> Array:
    spectrum, peak = _spectrum(filters, x)
    envelopes = {j: _envelope(x, spectrum) for j, x in _first_bands(filters).items()}
    count = len(filters.along_frequency)
    along = jax.vmap(lambda n: _along_frequency(filters, n, x.dtype))(jnp.arange(count))

    def spins(j: int, band: Array) -> Array:
        pool = functools.partial(_pooled, filters, _modulations(envelopes, j, band))
        return lax.map(pool, along)

    parts = [
        lax.map(functools.partial(spins, j), bands.astype(x.dtype))
        for j, bands in filters.second_bands.items()
    ]
    found = _smoothed(filters, jnp.concatenate(parts))
    found = jnp.moveaxis(peak * lax.collapse(found, 0, 2), 0, 1)
    return found.reshape(*x.shape[:-1], *found.shape[1:])


class JTFS(eqx.Module):
    """The second-order joint time-frequency scattering transform of audio.

    A wavelet transform's modulus is filtered again, along time at some rate and along
    log-frequency at some scale. Each such pair is a path, and its smoothed modulus
    tells how much of that modulation the sound holds ("Joint Time-Frequency
    Scattering", Andén, Lostanlen and Mallat). The module holds no arrays, so training
    cannot change it.

    Args:
        num_samples: The signals' length.
        J: The longest wavelet spans about `2 ** J` samples.
        Q: Wavelets to an octave, in the first and in the second layer.
        J_fr: The widest filter along frequency spans about `2 ** J_fr` bins.
        Q_fr: Those filters to an octave.
        T: Samples to smooth over, which sets the tolerance of shifts; `2 ** J` by
            default.
        F: Bins to smooth over: a power of two up to its default, `2 ** J_fr`.

    Examples:
        >>> import numpy as np
        >>> from jaxopt_suite import objectives
        >>> objectives.JTFS(32768, J=12).num_paths
        315
        >>> jtfs = objectives.JTFS(64, J=4, Q=(1, 1), J_fr=1, Q_fr=1)
        >>> jtfs.path(np.ones((5, 64)), 0).shape  # batch, frequency, time
        (5, 10, 8)
    """

    _filters: Banks = eqx.field(static=True)

    def __init__(
        self,
        num_samples: int,
        J: int,
        *,
        Q: tuple[int, int] = (8, 2),
        J_fr: int = 3,
        Q_fr: int = 2,
        T: int | None = None,
        F: int | None = None,
    ) -> None:
        num_samples = checks.count("num_samples", num_samples, 8)
        J = checks.count("J", J, 1)
        if not isinstance(Q, tuple | list) or len(Q) != 2:
            raise TypeError(f"Q must be a pair of integers, got {Q!r}.")
        Q = checks.count("Q", Q[0], 1), checks.count("Q", Q[1], 1)
        J_fr, Q_fr = checks.count("J_fr", J_fr, 1), checks.count("Q_fr", Q_fr, 1)
        if num_samples.bit_length() <= J:
            raise ValueError(
                f"J must keep 2 ** J within {num_samples} samples, got {J}."
            )
        T = checks.count("T", 2**J if T is None else T, 1)
        F = checks.count("F", 2**J_fr if F is None else F, 1)
        if num_samples < T:
            raise ValueError(f"T must be at most num_samples, {num_samples}, got {T}.")
        if 2**J_fr % F:
            raise ValueError(f"F must be a power of two up to {2**J_fr}, got {F}.")
        self._filters = filters = banks(num_samples, J, Q, J_fr, Q_fr, T, F)
        if not filters.second:
            raise ValueError(f"J must be large enough for a second layer, got {J}.")
        if filters.num_bins < max(len(filters.first), 2 << J_fr):
            raise ValueError(f"J_fr is too large for so few wavelets, got {J_fr}.")

    @property
    def num_paths(self) -> int:
        """The number of paths."""
        return len(self._filters.second) * len(self._filters.along_frequency)

    @property
    def rates(self) -> np.ndarray:
        """Each path's modulation in time, in cycles per sample."""
        return np.repeat(
            [x.xi for x in self._filters.second], len(self._filters.along_frequency)
        )

    @property
    def scales(self) -> np.ndarray:
        """Each path's modulation along frequency, in cycles per bin, with a sign."""
        return np.tile(
            [x.xi for x in self._filters.along_frequency], len(self._filters.second)
        )

    @property
    def frames(self) -> slice:
        """The frames that cover the signal itself. The others cover its reflection."""
        filters = self._filters
        left = (filters.length - filters.num_samples) // 2
        stride = 2**filters.log_stride
        return slice(-(-left // stride), -(-(left + filters.num_samples) // stride))

    def _checked(self, x: ArrayLike) -> Array:
        x = checks.shaped(
            "x", x, ..., self._filters.num_samples, because="for this transform"
        )
        return jnp.asarray(x, checks.float_dtype(x))

    def __call__(self, x: ArrayLike, *, key: Any = None) -> Array:
        """Maps `(..., num_samples)` to all paths, `(..., path, frequency, time)`."""
        return _all_paths(self._filters, self._checked(x))

    def path(self, x: ArrayLike, path: ArrayLike) -> Array:
        """Returns one path's coefficients, `(..., frequency, time)`.

        The path may be traced, and one out of range then gives NaN. Give a batch one
        path: under a `vmap` over paths, each would cost nearly as much as all.
        """
        checks.in_range("path", path, 0, self.num_paths)
        index = checks.integer_array("path", path)
        checks.shape("path", index)
        return _one_path(self._filters, self._checked(x), jnp.asarray(index, jnp.int32))

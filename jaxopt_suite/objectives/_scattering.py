"""The joint time-frequency scattering transform, whole and by single path."""

import functools
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxopt_suite._core import checkpoint, checks
from jaxopt_suite._numerics import matmul
from jaxopt_suite.objectives._filter_banks import Banks, Stack, banks

_recomputed: Callable[..., Any] = functools.partial(checkpoint, prevent_cse=False)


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


def _envelopes(filters: Banks, spectrum: Array, below: int) -> dict[int, Array]:
    """The first layer's spectra, by the wavelets' j. All spectra here are means."""
    found = {}
    for j, bands in filters.first_bands.items():
        if j < below:
            band = _band(spectrum, bands.shape[1])[:, None] * bands.astype(
                spectrum.real.dtype
            )
            wave = jnp.fft.ifft(band, norm="forward")
            found[j] = jnp.fft.rfft(modulus(wave.real, wave.imag), norm="forward")
    return found


def _modulations(envelopes: dict[int, Array], j: int, band: Array) -> Array:
    """The second layer for one wavelet, real parts above imaginary ones."""
    size = len(band)
    half = jnp.concatenate(
        [x[..., : size // 2 + 1] for k, x in envelopes.items() if k < j], 1
    )
    wave = jnp.fft.ifft(_band(half, size) * band, norm="forward")
    return jnp.concatenate([wave.real, wave.imag], 1)


def _pooled(filters: Banks, stack: Stack, waves: Array, member: Array) -> Array:
    """Filters along frequency, takes the modulus, and smooths along both axes."""
    dtype, matrices = waves.dtype, stack.matrices[..., : waves.shape[1] // 2]
    real, imaginary = (
        jnp.asarray(x, dtype)[member] for x in (np.real(matrices), np.imag(matrices))
    )
    envelope = modulus(
        matmul(jnp.hstack([real, -imaginary]), waves),
        matmul(jnp.hstack([imaginary, real]), waves),
    )
    half = jnp.fft.rfft(
        matmul(jnp.asarray(stack.smoothers, dtype)[member], envelope), norm="forward"
    )
    half = half[..., : len(filters.low_pass)] * filters.low_pass.astype(dtype)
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


@functools.partial(jax.jit, static_argnums=0)
def _one_path(filters: Banks, x: Array, path: Array) -> Array:
    wavelet, along = jnp.divmod(path, len(filters.along_frequency))
    scales, stacks = list(filters.second_bands), filters.stacks
    # Where each wavelet and each filter along frequency lies among those of its shape.
    in_time = [
        (i, k)
        for i, x in enumerate(filters.second_bands.values())
        for k in range(len(x))
    ]
    placed = {
        n: (i, k) for i, stack in enumerate(stacks) for k, n in enumerate(stack.members)
    }
    scale, row = jnp.array(in_time, jnp.int32)[wavelet]
    shape, member = jnp.array([placed[n] for n in sorted(placed)], jnp.int32)[along]

    # A switch keeps room for what all branches save for a gradient, so they save none.
    def branch(j: int, spectrum: Array) -> Array:
        band = jnp.asarray(filters.second_bands[j], x.dtype)[row]
        waves = _modulations(_envelopes(filters, spectrum, j), j, band)
        ends = [
            _recomputed(functools.partial(_pooled, filters, stack)) for stack in stacks
        ]
        return lax.switch(shape, ends, waves, member)

    spectrum, peak = _spectrum(filters, x)
    found = peak * lax.switch(
        scale, [_recomputed(functools.partial(branch, j)) for j in scales], spectrum
    )
    found = jnp.where((path >= 0) & (wavelet < len(in_time)), found, jnp.nan)
    return found.reshape(*x.shape[:-1], *found.shape[1:])


@functools.partial(jax.jit, static_argnums=0)
def _all_paths(filters: Banks, x: Array) -> Array:
    spectrum, peak = _spectrum(filters, x)
    envelopes = _envelopes(filters, spectrum, max(filters.second_bands))
    order = np.argsort(np.concatenate([stack.members for stack in filters.stacks]))

    def spins(j: int, band: Array) -> Array:
        waves, found = _modulations(envelopes, j, band), []
        for stack in filters.stacks:
            pool = _recomputed(functools.partial(_pooled, filters, stack, waves))
            found.append(lax.map(pool, jnp.arange(len(stack.members))))
        return jnp.concatenate(found)[order]

    parts = [
        lax.map(functools.partial(spins, j), bands.astype(x.dtype))
        for j, bands in filters.second_bands.items()
    ]
    found = jnp.moveaxis(peak * lax.collapse(jnp.concatenate(parts), 0, 2), 0, 1)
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
        num_samples, J = (
            checks.count("num_samples", num_samples, 8),
            checks.count("J", J, 1),
        )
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
        if ((J + 1) * Q[0] + 8 * F) >> J_fr << J_fr < max(
            len(filters.first), 2 << J_fr
        ):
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
        left, stride = (
            (filters.length - filters.num_samples) // 2,
            2**filters.log_stride,
        )
        return slice(-(-left // stride), -(-(left + filters.num_samples) // stride))

    def _checked(self, x: ArrayLike) -> Array:
        x = checks.real_array("x", x)
        checks.shape(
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

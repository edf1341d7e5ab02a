"""The scattering transform's filters, built once on the host in float64.

Frequencies are in cycles per sample. A filter that is followed by subsampling is zero,
to 4e-6, outside the band that survives it, so only that band is kept.
"""

import dataclasses
import functools
import math
from typing import NamedTuple

import numpy as np


class Wavelet(NamedTuple):
    xi: float  # the centre; 0 for a low-pass
    sigma: float
    j: int  # its output can be subsampled by 2^j


def bank(J: int, Q: int) -> list[Wavelet]:
    """Morlet wavelets, Q to an octave, and evenly spaced below the scale 2^J."""
    ratio, narrowest = 2 ** (-1 / Q), 0.1 / 2**J
    xi = max(1 / (1 + 2 ** (3 / Q)), 0.35)
    sigma = xi * (1 - ratio) / (1 + ratio) / math.sqrt(math.log(2))
    if sigma <= narrowest:
        found, xi = [], sigma
    else:
        found = [(xi, sigma)]
        while sigma > narrowest / ratio:
            xi, sigma = xi * ratio, sigma * ratio
            found.append((xi, sigma))
    found += [(xi * (1 - q / Q), narrowest) for q in range(1, Q)]
    return [
        Wavelet(x, s, math.floor(-math.log2(min(x + 5 * s, 0.5))) - 1) for x, s in found
    ]


def response(xi: float, sigma: float, length: int) -> np.ndarray:
    """A filter's spectrum, scaled so that its impulse response has an L1 norm of 1."""

    def bump(center: float) -> np.ndarray:
        offset = (np.arange(length) / length - center + 0.5) % 1 - 0.5
        periods = np.array([-1, 0, 1] if sigma > 0.05 else [0])[:, None]
        return np.exp(-((offset + periods) ** 2) / (2 * sigma**2)).sum(0)

    spectrum, low = bump(xi), bump(0)
    if xi:
        spectrum -= spectrum[0] / low[0] * low
    return spectrum / abs(np.fft.ifft(spectrum)).sum()


def _band(spectrum: np.ndarray, level: int) -> np.ndarray:
    half = len(spectrum) >> (level + 1)
    return np.concatenate([spectrum[:half], spectrum[len(spectrum) - half :]])


def _convolution(spectrum: np.ndarray, level: int) -> np.ndarray:
    """The matrix of a circular convolution that keeps every 2^level-th output."""
    size = len(spectrum)
    return np.fft.ifft(spectrum)[
        np.arange(0, size, 2**level)[:, None] - np.arange(size)
    ]


class Pieces(NamedTuple):
    """The filters along frequency, cut into pieces of equally many outputs."""

    matrices: np.ndarray  # (pieces, rows, first-order wavelets), complex
    smoothers: np.ndarray  # (pieces, rows, rows)
    starts: np.ndarray  # each filter's first piece, and the end


@dataclasses.dataclass(frozen=True)
class Banks:
    """A transform's settings, and the filters that follow from them."""

    num_samples: int
    J: int
    Q: tuple[int, int]
    J_fr: int
    Q_fr: int
    T: int
    F: int

    @functools.cached_property
    def first(self) -> list[Wavelet]:
        return bank(self.J, self.Q[0])

    @functools.cached_property
    def second(self) -> list[Wavelet]:
        """Those that are slower than some first-order wavelet."""
        return [
            x for x in bank(self.J, self.Q[1]) if any(y.j < x.j for y in self.first)
        ]

    @functools.cached_property
    def along_frequency(self) -> list[Wavelet]:
        rising = bank(self.J_fr, self.Q_fr)
        low = Wavelet(0.0, 0.1 / 2**self.J_fr, self.J_fr)
        return [low, *rising, *(x._replace(xi=-x.xi) for x in rising)]

    @functools.cached_property
    def length(self) -> int:
        """The signal's length after padding."""
        n = self.num_samples
        pulse = abs(np.fft.ifft(response(0, 0.1 / self.T, n)))[: n // 2]
        small = np.flatnonzero(np.cumsum(pulse[::-1])[::-1] <= 1e-3)
        half_width = small[0] + 1 if len(small) else n // 2
        return 2 ** min(
            math.ceil(math.log2(n + 6 * half_width)), math.floor(math.log2(3 * n - 2))
        )

    @property
    def num_bins(self) -> int:
        """The frequency axis's length after padding, a multiple of 2^J_fr."""
        return ((self.J + 1) * self.Q[0] + 8 * self.F) >> self.J_fr << self.J_fr

    @property
    def log_stride(self) -> int:
        return self.T.bit_length() - 1

    def level(self, j: int) -> int:
        return min(j, self.log_stride)

    def _bands(self, wavelets: list[Wavelet]) -> dict[int, np.ndarray]:
        return {
            j: np.stack(
                [
                    _band(response(x.xi, x.sigma, self.length), self.level(j))
                    for x in wavelets
                    if x.j == j
                ]
            )
            for j in sorted({x.j for x in wavelets})
        }

    @functools.cached_property
    def first_bands(self) -> dict[int, np.ndarray]:
        return self._bands(self.first)

    @functools.cached_property
    def second_bands(self) -> dict[int, np.ndarray]:
        return self._bands(self.second)

    @functools.cached_property
    def low_pass(self) -> np.ndarray:
        """Its frequencies that are not negative and survive the last subsampling."""
        return response(0, 0.1 / self.T, self.length)[
            : (self.length >> self.log_stride) // 2 + 1
        ]

    @functools.cached_property
    def pieces(self) -> Pieces:
        """Filters along frequency, as matrices: that axis is short and padded."""
        log_stride, size = self.F.bit_length() - 1, self.num_bins
        low = response(0, 0.1 / self.F, size)
        matrices, smoothers, starts = [], [], [0]
        for n, (xi, sigma, j) in enumerate(self.along_frequency):
            level = min(j, log_stride)
            matrix = _convolution(response(xi, sigma, size), level)
            folded = low.reshape(2**level, -1).sum(0)
            smoother = np.real(_convolution(folded, log_stride - level))
            count = 2 ** (log_stride - level)
            matrices += np.split(matrix[:, : len(self.first)], count)
            smoothers += np.split(smoother if n else np.eye(len(smoother)), count, 1)
            starts.append(len(matrices))
        return Pieces(np.stack(matrices), np.stack(smoothers), np.array(starts))


banks = functools.lru_cache(maxsize=8)(Banks)

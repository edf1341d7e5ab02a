"""The orthonormal DCT-II, as a matrix and by a real FFT, and a Poisson solver on it.

The transforms are along the last axis. Tables are built in float64 NumPy: from float32
angles, the matrix of size 4096 is off orthogonal by 3e-4.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

# Up to this side a product with the DCT's matrix is quicker than an FFT.
_LONGEST_DENSE = 256


def _scales(n: int, count: int) -> np.ndarray:
    return np.sqrt(np.where(np.arange(count) == 0, 1, 2) / n)


def dct_matrix(n: int, dtype: DTypeLike) -> np.ndarray:
    """Returns D, whose row k is frequency k: `x @ D.T` transforms each row of x."""
    angles = np.outer(np.arange(n), 2 * np.arange(n) + 1) * (np.pi / (2 * n))
    return (_scales(n, n)[:, None] * np.cos(angles)).astype(np.dtype(dtype))


def _twiddles(n: int, power: int, dtype: np.dtype) -> tuple[np.ndarray, np.ndarray]:
    count = n // 2 + 1
    angles, scales = np.arange(count) * (np.pi / (2 * n)), _scales(n, count) ** power
    cos, sin = scales * np.cos(angles), scales * np.sin(angles)
    return cos.astype(dtype), sin.astype(dtype)


def dct_makhoul(x: Array) -> Array:
    """Makhoul's algorithm, for any length.

    One coefficient of a real FFT holds two of the DCT, k and n - k, so this does half
    the work of `jax.scipy.fft.dct`, which takes a complex FFT.
    """
    n = x.shape[-1]
    folded = jnp.concatenate([x[..., ::2], x[..., 1::2][..., ::-1]], -1)
    spectrum = jnp.fft.rfft(folded)
    cos, sin = _twiddles(n, 1, x.dtype)
    low = spectrum.real * cos + spectrum.imag * sin
    high = spectrum.real * sin - spectrum.imag * cos
    return jnp.concatenate([low, high[..., 1 : (n + 1) // 2][..., ::-1]], -1)


def idct_makhoul(y: Array) -> Array:
    """The inverse of `dct_makhoul`."""
    n = y.shape[-1]
    half = (n + 1) // 2
    leading = [(0, 0)] * (y.ndim - 1)
    low = y[..., : n // 2 + 1]
    high = jnp.pad(y[..., half:][..., ::-1], [*leading, (1, 0)])
    cos, sin = _twiddles(n, -1, y.dtype)
    spectrum = lax.complex(low * cos + high * sin, low * sin - high * cos)
    folded = jnp.fft.irfft(spectrum, n)
    odd = jnp.pad(folded[..., half:][..., ::-1], [*leading, (0, n % 2)])
    pairs = jnp.stack([folded[..., :half], odd], -1)
    return pairs.reshape(*y.shape[:-1], 2 * half)[..., :n]


def _transform(x: Array, axis: int, *, inverse: bool) -> Array:
    n = x.shape[axis]
    if n > _LONGEST_DENSE:
        fn = idct_makhoul if inverse else dct_makhoul
        return jnp.moveaxis(fn(jnp.moveaxis(x, axis, -1)), -1, axis)
    matrix = dct_matrix(n, x.dtype)
    product = jnp.tensordot(x, matrix, (axis, int(not inverse)), precision="highest")
    return jnp.moveaxis(product, -1, axis)


def solve_poisson(source: Array, spacing: Array) -> Array:
    """Returns the u of mean 0 with `-Laplacian u = source - mean(source)`.

    The grid is the last `len(spacing)` axes, with reflecting walls, and `spacing` the
    sides of a cell.
    """
    axes = range(-len(spacing), 0)
    eigenvalues = jnp.zeros((), source.dtype)
    for axis in axes:
        n = source.shape[axis]
        waves = (2 * np.sin(np.pi * np.arange(n) / (2 * n))).astype(source.dtype)
        eigenvalues = eigenvalues[..., None] + (waves / spacing[axis]) ** 2
    for axis in reversed(axes):
        source = _transform(source, axis, inverse=False)
    constant = eigenvalues == 0
    source *= jnp.where(constant, 0, 1 / jnp.where(constant, 1, eigenvalues))
    for axis in axes:
        source = _transform(source, axis, inverse=True)
    return source

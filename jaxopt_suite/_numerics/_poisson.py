"""Poisson's equation on a grid with reflecting walls, solved by the DCT."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxopt_suite._numerics._dct import dct_makhoul, dct_matrix, idct_makhoul

# Up to this side a product with the DCT's matrix is quicker than an FFT.
_LONGEST_DENSE = 256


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

    The grid is the last `len(spacing)` axes, and `spacing` the sides of a cell.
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

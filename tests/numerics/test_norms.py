import jax
import numpy as np
import pytest

from jaxopt_suite._numerics import largest, safe_norm, summarize


@pytest.mark.parametrize("size", [0, 5, 100, 5000])
def test_every_length_gives_numpy_s_results(size):
    x = np.random.default_rng(0).normal(size=(4, size)).astype(np.float32)
    x[1, :1], x[2, 3:4], x[3, -1:] = -9, np.nan, -np.inf

    @jax.jit
    @jax.vmap
    def reduce(x):
        return largest(x), *summarize(largest_of=[x], sums_of=[x, 2 * x])

    peaks = abs(x).max(1, initial=0)
    expected = peaks, peaks, x.sum(1), 2 * x.sum(1)
    np.testing.assert_allclose(reduce(x), expected, 1e-4)


def test_a_nan_among_zeros_is_kept_in_a_large_batch():
    x = np.zeros((2048, 4), np.float32)
    x[1, 2] = x[2] = np.nan
    for found in largest(jax.device_put(x), 1), safe_norm(x, 1), jax.vmap(largest)(x):
        np.testing.assert_array_equal(found, x.sum(1))

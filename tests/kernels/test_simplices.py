import jax
import numpy as np
import pytest

from jaxopt_suite._kernels import Implementation, _loader, simplex_thresholds


def by_bisection(z, free, w, totals):
    z = z.astype(float) - w
    low, high = np.full((2, len(z), 1), [[[-1e3]], [[1e3]]])
    for _ in range(80):
        middle = (low + high) / 2
        x = np.where(free | (z > middle), z - middle, 0)
        above = x.sum(1, keepdims=True) > totals[:, None]
        low, high = np.where(above, middle, low), np.where(above, high, middle)
    return x


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize(
    ("n", "c", "dtype", "some_free"),
    # The first has several blocks, a ragged tile, and enough entries for the threads.
    [
        (1301, 43, np.float32, False),
        (70, 9, np.float64, True),
        (3, 1, np.float32, True),
    ],
)
def test_every_kernel_and_the_fallback_find_the_nearest_rows(n, c, dtype, some_free):
    rng = np.random.default_rng(0)
    z, shifts = rng.integers(-9, 9, (n, c)).astype(dtype), rng.random((2, c), dtype)
    shifts[0] = 0  # which leaves ties
    totals, guesses = rng.integers(0, 30, n).astype(dtype), 9 * z[:, 0]
    free = rng.random((n, c)) < 0.3 * some_free
    given = free if some_free else None

    for simd in (None, *range(len(_loader.available_simd()))):
        solve = jax.vmap(simplex_thresholds, (None, None, 0, None, None, None))
        found = jax.jit(solve)(z, given, shifts, totals, guesses, Implementation(simd))
        for w, peaks, thresholds, sums in zip(
            shifts, *map(np.array, found), strict=True
        ):
            x = z - w - peaks[:, None] - thresholds[:, None]
            wanted, error = by_bisection(z, free, w, totals), 300 * np.finfo(dtype).eps
            np.testing.assert_array_equal(peaks, (z - w).max(1))
            np.testing.assert_allclose(np.where(free | (x > 0), x, 0), wanted, 0, error)
            np.testing.assert_allclose(sums, wanted.sum(0), 0, n * error)

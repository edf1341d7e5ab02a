import jax
import numpy as np
import pytest
import scipy.fft

from jaxopt_suite import _numerics
from tests.support import assert_close


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("n", [1, 2, 7, 64, 257])
def test_both_paths_are_scipys_dct(n):
    x = np.random.default_rng(n).normal(size=(2, 3, n))
    expected = scipy.fft.dct(x, norm="ortho")
    assert_close(x @ _numerics.dct_matrix(n, float).T, expected, 1e-12)
    assert_close(jax.jit(_numerics.dct_makhoul)(x), expected, 1e-14)
    assert_close(jax.jit(_numerics.idct_makhoul)(expected), x, 1e-14)


def test_a_large_float32_matrix_is_orthogonal():
    matrix = _numerics.dct_matrix(4096, np.float32)[::64].astype(float)
    assert_close(matrix @ matrix.T, np.eye(64), 1e-6)


def test_the_norm_holds_at_every_scale_and_has_a_gradient_at_zero():
    norm = jax.jit(jax.value_and_grad(_numerics.safe_norm))
    for scale in (1e-30, 1.0, 1e30):
        assert_close(norm(scale * np.float32([3, -4]))[0], 5 * scale)
    assert_close(norm(np.float32([3, -4]))[1], np.array([0.6, -0.8]))
    assert_close(norm(np.zeros(2, np.float32)), (0, np.zeros(2)))

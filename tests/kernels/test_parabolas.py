import jax
import numpy as np
import pytest

from jaxopt_suite._kernels import choose_implementation, lower_envelope


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize(("axis", "dtype"), [(0, np.float32), (1, np.float64)])
def test_the_kernel_equals_its_fallback_on_ties_and_bad_values(axis, dtype):
    # Whole numbers round nowhere, and there are enough of them to start the threads.
    values = np.random.default_rng(0).integers(0, 99, (131, 77)).astype(dtype)
    values[values > 80] = values[5] = values[:, 5] = np.inf
    values[9, 9], values[20, 20] = np.nan, -np.inf
    labels = np.arange(values.size, dtype=np.int32).reshape(values.shape)

    def run(backend):
        impl = choose_implementation(backend)
        one = jax.vmap(lambda c: lower_envelope(values, labels, c, axis, impl))
        return jax.jit(one)(np.array([0, 0.5, 4, np.nan], dtype))

    (found, chosen), (expected, wanted) = run("auto"), run("jax")
    np.testing.assert_array_equal(found, expected)
    finite = np.isfinite(expected)
    np.testing.assert_array_equal(np.array(chosen)[finite], np.array(wanted)[finite])
    assert np.isin(chosen, labels).all()

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxopt_suite
from jaxopt_suite import _kernels, dp
from jaxopt_suite._kernels import _loader
from tests.support import run_python


def test_without_the_library_pure_jax_serves_with_one_warning(tmp_path):
    code = """
import warnings
import jaxopt_suite
from jaxopt_suite import dp
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    print(dp.minplus_matmul([1, 2], [[3], [1]]), end=" ")
    print(dp.split([1], [0, 1], [[0, 2], [3, 0]], 1).cost)
print([warning.category.__name__ for warning in caught])
try:
    dp.minplus_matmul([1], [[1]], backend="native")
except RuntimeError as error:
    print(error)
jaxopt_suite.show_config()
"""
    printed = run_python(code, JAXOPT_SUITE_KERNELS=str(tmp_path / "absent.so")).stdout
    assert printed.startswith("[3.] 5.0\n['RuntimeWarning']\nbackend='native'")
    assert "none, using pure JAX" in printed


def test_the_instruction_set_can_be_forced(monkeypatch, capsys):
    monkeypatch.setenv("JAXOPT_SUITE_SIMD", "portable")
    jaxopt_suite.show_config()
    assert "native CPU, portable" in capsys.readouterr().out
    monkeypatch.setenv("JAXOPT_SUITE_SIMD", "avx9")
    with pytest.raises(ValueError, match="JAXOPT_SUITE_SIMD must be one of"):
        dp.minplus_matmul([1], [[1]])


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="there may be a GPU")
def test_cuda_raises_with_the_reason_and_jax_goes_on(monkeypatch):
    reason = "no CUDA device" if _loader.find_cuda_library() else "no CUDA kernels"
    with pytest.raises(
        RuntimeError, match=f"backend='cuda' is not available.*{reason}"
    ):
        dp.minplus_matmul([1], [[1]], backend="cuda")
    monkeypatch.setattr(_loader, "find_cuda_library", lambda: None)
    with pytest.raises(RuntimeError, match="Reinstall the package with nvcc"):
        dp.minplus_matmul([1], [[1]], backend="cuda")
    with pytest.raises(RuntimeError, match="this method has no CUDA kernel"):
        _kernels.choose_implementation("cuda")
    assert dp.minplus_matmul([1], [[1]]) == 2


@pytest.mark.usefixtures("accelerator")
@pytest.mark.parametrize("platform", ["cpu", "cuda", "tpu"])
def test_auto_lowers_to_the_kernel_on_a_cpu_alone(platform):
    traced = jax.jit(dp.split).trace(
        jnp.arange(1, 4), jnp.ones((5, 4)), jnp.ones((4, 4)), 2
    )
    text = traced.lower(lowering_platforms=(platform,)).as_text()
    assert ("@jaxopt_suite_split" in text) == (platform == "cpu")


def test_the_handler_itself_refuses_an_index_out_of_range():
    ones = np.ones((3, 3), "f4")
    plan, _ = _kernels.plan_split(
        jnp.array([1, 2]), ones, ones[0, 0], ones[0, 0], None, ones[0], free_fleet=True
    )
    options = {"hard": False, "max_vehicles": None, "marks": False}
    options["impl"] = _kernels.choose_implementation("native")
    broken = plan._replace(tour=jnp.array([1, 3]))
    with pytest.raises(jax.errors.JaxRuntimeError, match="out of range"):
        jax.block_until_ready(
            _kernels.solve_split(broken, jnp.asarray(ones), **options)
        )

"""What can be checked of the GPU's code without one. `make test-gpu` does the rest."""

import functools

import jax
import numpy as np
import pytest

from benchmarks import cuda_cases
from jaxopt_suite import dp
from jaxopt_suite._kernels import _loader, _rows
from tests.kernels.replay import replaying_cuda

ONES = np.ones((5, 4), np.float32)
CALLS = {
    "split": lambda x, **kw: dp.split([1, 2, 3], x, ONES[:4], 2, **kw),
    "minplus": lambda x, **kw: dp.minplus_matmul(x, ONES.T, return_argmin=True, **kw),
    "inventory": lambda x, **kw: dp.inventory_reinsertion(
        x,
        ONES.T,
        ONES.T,
        max_level=3,
        initial_level=1,
        holding_cost=1,
        stockout_cost=2,
        **kw,
    ),
}


def lowered(fn, x, platform, backend):
    traced = jax.jit(functools.partial(fn, backend=backend)).trace(x)
    return traced.lower(lowering_platforms=(platform,)).as_text()


@pytest.mark.parametrize("case", cuda_cases.CASES, ids=lambda case: case.name)
def test_a_replayed_kernel_gives_the_bits_of_the_cpu_kernel(case):
    with replaying_cuda():
        cuda_cases.assert_same(case.run("cuda"), case.run("native"))


@pytest.mark.parametrize(
    "case", [*cuda_cases.SPLIT, cuda_cases.MINPLUS[0]], ids=lambda case: case.name
)
def test_the_parallel_fallback_gives_the_bits_of_the_cpu_kernel(case, monkeypatch):
    expected = case.run("native")
    monkeypatch.setattr(_rows, "dispatch", lambda _, native, cpu, gpu, *x: gpu(*x))
    # No other test makes this choice, so nothing that was traced is reused.
    monkeypatch.setattr(_loader, "_load_cuda", lambda: "the parallel fallback")
    cuda_cases.assert_same(case.run("cuda"), expected)


@pytest.mark.usefixtures("accelerator")
@pytest.mark.parametrize("kernel", CALLS)
def test_cuda_lowers_to_the_kernel_and_auto_to_pure_jax(kernel, monkeypatch):
    assert "@jaxopt_suite" not in lowered(CALLS[kernel], ONES, "cuda", "auto")
    monkeypatch.setattr(_loader, "_load_cuda", lambda: "jaxopt_suite_cuda")
    text = lowered(CALLS[kernel], ONES, "cuda", "cuda")
    assert text.count("@jaxopt_suite") == text.count("@jaxopt_suite_cuda(") == 1
    assert f'kernel = "{kernel}"' in text


@pytest.mark.usefixtures("accelerator")
def test_a_gpu_takes_the_scenarios_in_one_wide_batch():
    many = jax.ShapeDtypeStruct((100_000, 4), np.float32)
    assert "tensor<4x100000xf32>" in lowered(
        CALLS["split"], many, "cuda", "auto"
    ).replace("1x4", "4")
    assert "tensor<5x100000xf32>" in lowered(CALLS["inventory"], many, "cuda", "auto")


def test_the_replay_serves_gradients_and_empty_batches():
    def gradient(backend):
        return jax.grad(lambda x: CALLS["inventory"](x, backend=backend).cost.sum())

    with replaying_cuda():
        found = jax.jit(gradient("cuda"))(0.7 * ONES)
        for call in CALLS.values():
            assert len(jax.tree.leaves(call(ONES[:0], backend="cuda"))[0]) == 0
    np.testing.assert_array_equal(found, jax.jit(gradient("native"))(0.7 * ONES))

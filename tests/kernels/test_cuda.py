"""What can be checked of the GPU's code without one. `make test-gpu` does the rest."""

import ctypes
import functools

import jax
import numpy as np
import pytest

from benchmarks import cuda_cases
from jaxopt_suite import dp
from jaxopt_suite._kernels import _cuda, _loader, _minplus, _rows
from tests.kernels.replay import global_traffic, replaying_cuda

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
    "case", [*cuda_cases.SPLIT[:4], cuda_cases.MINPLUS[0]], ids=lambda case: case.name
)
def test_the_parallel_fallback_gives_the_bits_of_the_cpu_kernel(case, monkeypatch):
    expected = case.run("native")
    monkeypatch.setattr(_rows, "dispatch", lambda _, native, cpu, gpu, *x: gpu(*x))
    # No other test makes this choice, so nothing that was traced is reused.
    monkeypatch.setattr(_cuda, "_load", lambda: "the parallel fallback")
    cuda_cases.assert_same(case.run("cuda"), expected)


@pytest.mark.usefixtures("accelerator")
@pytest.mark.parametrize("kernel", CALLS)
def test_cuda_lowers_to_the_kernel_and_auto_needs_a_device(kernel, monkeypatch):
    assert "@jaxopt_suite" not in lowered(CALLS[kernel], ONES, "cuda", "auto")
    monkeypatch.setattr(_cuda, "_load", lambda: "jaxopt_suite_cuda")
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


@pytest.fixture
def device(monkeypatch, accelerator):
    """A CUDA device on which the replay runs, and no kernel has been tried."""
    monkeypatch.setattr(_cuda, "_has_device", lambda: True)
    with replaying_cuda():
        replay = _cuda._load
    monkeypatch.setattr(_cuda, "_load", replay)
    _cuda._verified.cache_clear()
    yield
    _cuda._verified.cache_clear()


@pytest.mark.devices
@pytest.mark.usefixtures("device")
@pytest.mark.parametrize("kernel", CALLS)
def test_auto_takes_a_kernel_that_has_passed_once(kernel):
    for platform in ("cuda", "cpu", "tpu"):
        text = lowered(CALLS[kernel], ONES, platform, "auto")
        assert ("@replay(" in text) == (platform == "cuda")
        assert (f"@jaxopt_suite_{kernel}" in text) == (platform == "cpu")
    assert _cuda._verified.cache_info().misses == 1


@pytest.mark.devices
@pytest.mark.usefixtures("device")
@pytest.mark.parametrize("fault", ["wrong result", "No FFI handler"])
def test_auto_leaves_a_faulty_kernel_with_one_warning(fault, monkeypatch):
    def off_by_one(*args, right=_minplus.native_call):
        value, index = right(*args)
        return value + (args[-1].cuda_target is not None), index

    if fault == "wrong result":
        monkeypatch.setattr(_minplus, "native_call", off_by_one)
    else:
        monkeypatch.setattr(_cuda, "_load", lambda: "absent")
    with pytest.warns(RuntimeWarning, match=f"'minplus' is not used.*{fault}"):
        assert "custom_call" not in lowered(CALLS["minplus"], ONES, "cuda", "auto")
    np.testing.assert_array_equal(CALLS["minplus"](ONES)[0], np.full((5, 5), 2))


def test_the_library_loads_where_jax_has_no_cpu_backend(monkeypatch):
    def devices(backend=None, real=jax.devices):
        if backend == "cpu":
            raise RuntimeError("Unknown backend cpu.")
        return real()

    monkeypatch.setattr(jax, "devices", devices)
    assert _loader._load.__wrapped__().levels


def test_the_handler_tells_xla_that_a_command_buffer_may_record_it():
    # In words of 8 bytes, the structs of xla/ffi/api/c_api.h: a call frame whose
    # extension asks for the metadata. Each begins with its size.
    metadata = (ctypes.c_uint64 * 8)(36)
    extension = (ctypes.c_uint64 * 4)(32, 1, 0, ctypes.addressof(metadata))
    frame = (ctypes.c_uint64 * 21)(168, ctypes.addressof(extension))
    assert ctypes.CDLL(_loader.find_library()).jaxopt_suite_cuda(frame) == 0
    assert metadata[4] & 1


@pytest.mark.devices
@pytest.mark.parametrize(
    ("n", "dtype", "options"),
    [
        (10, "f4", {}),
        (100, "f4", {"max_vehicles": 20, "return_routes": True}),
        (200, "f4", {"max_duration": 99.0}),
        (200, "f8", {"return_routes": True}),
        (1000, "f4", {}),
    ],
)
def test_a_split_moves_little_more_than_its_input_and_output(n, dtype, options):
    def costs(demands, backend):
        distances, tour = np.ones((n + 1, n + 1), dtype), np.arange(n) + 1
        return dp.split(tour, demands, distances, 9, **options, backend=backend).cost

    with jax.enable_x64(dtype == "f8"):
        demands = np.ones((256, n + 1), dtype)
        _, moved = global_traffic(lambda: costs(demands, "cuda"))
    least = demands.nbytes + 256 * (demands.itemsize + n * ("return_routes" in options))
    assert moved >= least
    assert (moved <= 1.2 * least) == (n <= 200)


@pytest.mark.devices
@pytest.mark.parametrize(("scenarios", "shared"), [(256, False), (2**19, True)])
def test_an_inventory_moves_little_more_than_its_input_and_output(scenarios, shared):
    demands = np.ones((scenarios, 10), np.float32)
    table = np.ones((scenarios, 10, 5)[shared:], np.float32)
    settings = {"max_level": 3, "initial_level": 1, "holding_cost": 1}
    settings |= {"stockout_cost": 2, "return_plan": not shared, "backend": "cuda"}
    _, moved = global_traffic(
        lambda: dp.inventory_reinsertion(demands, table, table, **settings)
    )
    least = demands.nbytes * (2 - shared) + 2 * table.nbytes + 4 * scenarios
    assert least <= moved <= 1.2 * least

"""Loads the CUDA kernels, and tries each on the device before "auto" takes it."""

import concurrent.futures
import ctypes
import dataclasses
import functools
import warnings
from typing import Any, Literal

import jax
import numpy as np

from jaxopt_suite._kernels import _loader
from jaxopt_suite._kernels._inventory import ANY_OPTION, Customer, solve_inventory
from jaxopt_suite._kernels._loader import Backend, Implementation
from jaxopt_suite._kernels._minplus import minplus
from jaxopt_suite._kernels._split import solve_split
from jaxopt_suite._kernels._split_plan import plan_split

Kernel = Literal["split", "minplus", "inventory"]


def _has_device() -> bool:
    try:
        return bool(jax.devices("cuda"))
    except RuntimeError:
        return False


@functools.cache
def _load() -> str:
    """Registers the CUDA handler, and returns its name."""
    try:
        if not _loader.available_simd():
            raise OSError(_loader.missing_message())
        if (path := _loader.find_cuda_library()) is None:
            raise OSError(
                "this build has no CUDA kernels. Reinstall the package with nvcc on "
                "the PATH to build them."
            )
        find_launcher = ctypes.CDLL(path).jaxopt_suite_cuda_launcher
        find_launcher.restype = ctypes.c_void_p
        if not (launcher := find_launcher(_loader.ABI_VERSION)):
            raise OSError("its kernels were built from another version of the package.")
        if not _has_device():  # as for the CPU, this comes before registering
            raise OSError("JAX sees no CUDA device.")
        library = ctypes.CDLL(_loader.find_library())
        library.jaxopt_suite_set_launcher(ctypes.c_void_p(launcher))
        capsule = jax.ffi.pycapsule(library.jaxopt_suite_cuda)
        jax.ffi.register_ffi_target("jaxopt_suite_cuda", capsule, platform="CUDA")
    except (OSError, AttributeError, RuntimeError) as error:
        raise RuntimeError(f"backend='cuda' is not available: {error}") from error
    return "jaxopt_suite_cuda"


def _small_case(kernel: Kernel, impl: Implementation) -> Any:
    """Several blocks with a ragged end. Whole numbers make all sums exact."""
    rng = np.random.default_rng(0)

    def draw(*shape: int) -> Any:
        return rng.integers(1, 20, shape).astype(np.float32)

    def split(distances: Any, demands: Any, tour: Any) -> Any:
        limits = np.float32(60), np.float32(2), None, distances[0]
        plan, _ = plan_split(tour, distances, *limits, free_fleet=True)  # pyright: ignore[reportArgumentType]
        options = {"hard": False, "max_vehicles": None, "marks": True}
        return solve_split(plan, demands, **options, impl=impl)

    def products(x: Any, a: Any) -> Any:  # in tiles, and as a reduction
        return [minplus(rows, a, argmin=True, impl=impl) for rows in (x, x[:3])]

    def inventory(*scenario: Any) -> Any:
        customer = Customer(*np.array([20, 9, 1, 4, 0, 2, ANY_OPTION], np.float32))
        return solve_inventory(customer, *scenario, track=True, levels=None, impl=impl)

    if kernel == "split":  # with more shared memory than a block gets unasked
        tour = rng.permutation(200).astype(np.int32) + 1
        return jax.jit(split)(draw(201, 201), draw(70, 201), tour)
    if kernel == "minplus":
        return jax.jit(products)(draw(70, 40), draw(40, 70))
    return jax.jit(jax.vmap(inventory))(draw(70, 5), draw(70, 5, 3), draw(70, 5, 3))


@functools.cache
def _verified(kernel: Kernel) -> Implementation | None:
    """Returns the CUDA kernel if there is a device on which it equals the fallback."""
    if not _has_device():
        return None

    def verify() -> Implementation:
        impl = Implementation(cuda_target=_load())
        results = (_small_case(kernel, x) for x in (impl, Implementation()))
        if not jax.tree.all(jax.tree.map(np.array_equal, *results)):
            raise RuntimeError("it gave a wrong result on this device.")
        return impl

    try:
        # Another thread is outside the caller's `jit`, `vmap` and mesh.
        with concurrent.futures.ThreadPoolExecutor(1) as thread:
            return thread.submit(verify).result()
    except RuntimeError as error:
        warnings.warn(
            f"jaxopt_suite's CUDA kernel '{kernel}' is not used: {error} Using the "
            "slower pure-JAX path; pass backend='jax' to choose it without this "
            "warning.",
            RuntimeWarning,
            stacklevel=4,
        )
        return None


def choose_with_cuda(backend: Backend, kernel: Kernel) -> Implementation:
    """As `choose_implementation`, for a method that has a CUDA kernel."""
    if backend == "cuda":
        return Implementation(cuda_target=_load())
    impl = _loader.choose_implementation(backend)
    if backend != "auto" or impl.simd is None or jax.default_backend() != "gpu":
        return impl
    return dataclasses.replace(impl, on_cuda=_verified(kernel))

"""Finds and registers the native library, and resolves `backend=`."""

import ctypes
import dataclasses
import functools
import importlib.metadata
import importlib.resources
import os
import warnings
from typing import Literal, get_args

import jax

Backend = Literal["auto", "native", "cuda", "jax"]
QPMethod = Literal["auto", "active_set", "interior_point", "admm"]

# Must equal the one in csrc/kernels.h.
ABI_VERSION = 5
SIMD_LEVELS = ("portable", "avx2", "avx512")
_TARGETS = (
    "jaxopt_suite_inventory",
    "jaxopt_suite_minplus",
    "jaxopt_suite_parabolas",
    "jaxopt_suite_qp",
    "jaxopt_suite_qp_kkt",
    "jaxopt_suite_simplices",
    "jaxopt_suite_split",
)
_FILE, _CUDA_FILE = "libkernels.so", "libkernels_cuda.so"


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Implementation:
    """The implementation that one call uses. Hashable, so static under `jit`.

    Attributes:
        simd: The native kernel's index in `SIMD_LEVELS`, or None for pure JAX.
        cpu_only: Whether to use the kernel even if the code is lowered for another
            platform, where it then fails, in place of falling back to pure JAX.
        cuda_target: The handler that runs the CUDA kernels, if they are asked for.
        on_cuda: What runs in place of the fallback if the code is lowered for CUDA.
    """

    simd: int | None = None
    cpu_only: bool = False
    cuda_target: str | None = None
    on_cuda: "Implementation | None" = None


@dataclasses.dataclass(frozen=True)
class _Library:
    levels: tuple[str, ...] = ()
    failure: str | None = None


def find_library() -> str:
    """Returns the path of the native library."""
    if path := os.environ.get("JAXOPT_SUITE_KERNELS"):
        return path
    beside = importlib.resources.files("jaxopt_suite._kernels") / _FILE
    if beside.is_file():
        return str(beside)
    # In a checkout, the source folder shadows the installed package and its library.
    for installed in importlib.metadata.distributions(name="jaxopt_suite"):
        path = str(installed.locate_file(f"jaxopt_suite/_kernels/{_FILE}"))
        if os.path.isfile(path):
            return path
    raise OSError("the package was installed without them")


@functools.cache
def _load() -> _Library:
    try:
        library = ctypes.CDLL(find_library())
        if library.jaxopt_suite_abi_version() != ABI_VERSION:
            raise OSError("they were built from another version of the package")
        # If XLA refuses a handler that was registered before the backend started, all
        # of JAX fails to start. Afterwards, the refusal is an ordinary exception.
        # This starts every backend; under JAX_PLATFORMS=cuda the CPU is not among them.
        jax.devices()
        for name in _TARGETS:
            capsule = jax.ffi.pycapsule(getattr(library, name))
            jax.ffi.register_ffi_target(name, capsule, platform="cpu")
    except (OSError, AttributeError, RuntimeError) as error:
        return _Library(failure=str(error))
    supports = library.jaxopt_suite_supports_simd
    return _Library(tuple(name for i, name in enumerate(SIMD_LEVELS) if supports(i)))


def find_cuda_library() -> str | None:
    """Returns the path of the CUDA kernels, if they were built."""
    path = os.path.join(os.path.dirname(find_library()), _CUDA_FILE)
    return path if os.path.isfile(path) else None


def available_simd() -> tuple[str, ...]:
    """Returns the instruction sets that this build can run here, slowest first."""
    return _load().levels


def _chosen_simd() -> str:
    levels = available_simd()
    wanted = os.environ.get("JAXOPT_SUITE_SIMD") or levels[-1]
    if wanted not in levels:
        raise ValueError(
            f"JAXOPT_SUITE_SIMD must be one of {levels} on this CPU, got {wanted!r}."
        )
    return wanted


def missing_message() -> str:
    """Says why there is no native library."""
    return (
        f"jaxopt_suite's native kernels are not available ({_load().failure}). "
        "Reinstall the package with GCC or Clang on the PATH to build them."
    )


@functools.cache
def _warn_once() -> None:
    warnings.warn(
        f"{missing_message()} Using the slower pure-JAX path; pass backend='jax' to "
        "choose it without this warning.",
        RuntimeWarning,
        stacklevel=4,
    )


def choose_implementation(backend: Backend) -> Implementation:
    """Resolves a user's `backend`. One that is asked for by name and missing raises."""
    if backend not in get_args(Backend):
        raise ValueError(
            f"backend must be one of {get_args(Backend)}, got {backend!r}."
        )
    if backend == "cuda":
        raise RuntimeError(
            "backend='cuda' is not available: this method has no CUDA kernel. On a "
            "GPU, backend='auto' runs the pure-JAX path."
        )
    if backend == "jax":
        return Implementation()
    if not available_simd():
        if backend == "native":
            raise RuntimeError(f"backend='native': {missing_message()}")
        _warn_once()
        return Implementation()
    return Implementation(
        SIMD_LEVELS.index(_chosen_simd()), cpu_only=backend == "native"
    )


def describe() -> str:
    """Says in one line which kernels are loaded, or why none is."""
    if not available_simd():
        return f"none, using pure JAX ({_load().failure})"
    cuda = "built" if find_cuda_library() else "not built"
    levels = ", ".join(available_simd())
    return f"native CPU, {_chosen_simd()} (available: {levels}); CUDA {cuda}"

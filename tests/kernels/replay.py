"""Runs the CUDA kernels on the CPU, thread by thread between their barriers."""

import ctypes
import functools
from unittest import mock

import jax

from jaxopt_suite._kernels import _loader


@functools.cache
def _target():
    _loader.choose_implementation("native")  # raises if there is no library
    handler = ctypes.CDLL(_loader._find_library()).jaxopt_suite_replay
    jax.ffi.register_ffi_target("replay", jax.ffi.pycapsule(handler), platform="cpu")
    return "replay"


def replaying_cuda():
    """Inside, `backend="cuda"` is that replay."""
    return mock.patch.object(_loader, "_load_cuda", _target)

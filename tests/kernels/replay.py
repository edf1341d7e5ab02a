"""Runs the CUDA kernels on the CPU, thread by thread between their barriers."""

import ctypes
import functools
from unittest import mock

import jax

from jaxopt_suite._kernels import _cuda, _loader


@functools.cache
def _target():
    _loader.choose_implementation("native")  # raises if there is no library
    handler = ctypes.CDLL(_loader.find_library()).jaxopt_suite_replay
    jax.ffi.register_ffi_target("replay", jax.ffi.pycapsule(handler), platform="cpu")
    return "replay"


def replaying_cuda():
    """Inside, `backend="cuda"` is that replay."""
    return mock.patch.object(_cuda, "_load", _target)


def global_traffic(fn):
    """Returns a call's result, and the bytes of global memory that its replay moved."""
    count = ctypes.CDLL(_loader.find_library()).jaxopt_suite_count_traffic
    count.restype = ctypes.c_int64
    count(True)
    with replaying_cuda():
        result = jax.block_until_ready(fn())
    return result, count(False)

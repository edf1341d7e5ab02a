"""Workarounds for faults of other libraries."""

from collections.abc import Callable
from typing import Any

import jax
from jax import lax

from jaxopt_suite._kernels import vary_like


def lapack(fn: Callable[..., Any], *arrays: Any) -> Any:
    """Calls a function that uses LAPACK. On a CPU, `vmap` over it becomes a loop.

    Batched LAPACK calls can deadlock XLA on a small CPU. And under `shard_map`, JAX
    types their results as equal on all devices.
    """
    arrays = vary_like(arrays, arrays)
    looped = jax.custom_batching.sequential_vmap(fn)
    if jax.default_backend() == "cpu":  # and spare the time to trace both
        return vary_like(looped(*arrays), arrays)
    return vary_like(lax.platform_dependent(*arrays, cpu=looped, default=fn), arrays)

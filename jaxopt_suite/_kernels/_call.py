"""How kernels are called: the native call, and the choice of implementation."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array, lax

from jaxopt_suite._kernels._loader import Implementation
from jaxopt_suite._kernels._varying import vary_like

# csrc/cuda/ has the same: the scenarios of a block, and the blocks of a launch.
_LANES, _MOST_BLOCKS = 32, 132 * 32
# The shared memory of a block on the oldest device that the kernels are built for.
_LEAST_SHARED_BYTES = 2**16
_MOST_SCRATCH_BYTES = 2**29


class Scratch(NamedTuple):
    """The working memory of a CUDA kernel with a thread for each scenario.

    The kernel keeps it in shared memory if the device has enough, and else in scratch.
    """

    problems: int
    scenarios: int
    thread_bytes: int  # at most, with its share of the block's arrays

    @property
    def shape(self) -> tuple[int, int]:
        """The blocks that get scratch, and the bytes of each."""
        size = _LANES * self.thread_bytes + 256  # and the arrays' alignment
        tiles = self.problems * -(-self.scenarios // _LANES)
        blocks = min(tiles, _MOST_BLOCKS, max(_MOST_SCRATCH_BYTES // size, 1))
        return blocks if size > _LEAST_SHARED_BYTES else 0, size


def native_call(
    kernel: str,
    results: Sequence[jax.ShapeDtypeStruct],
    operands: Sequence[Array],
    impl: Implementation,
    scratch: Scratch | None = None,
    **attributes: Any,
) -> tuple[Array, ...]:
    """Calls a kernel. XLA allocates a CUDA kernel's scratch, as one more result."""
    if impl.cuda_target is None:
        assert impl.simd is not None
        call = jax.ffi.ffi_call(f"jaxopt_suite_{kernel}", results)
        outputs = call(*operands, simd=np.int32(impl.simd), **attributes)
    else:
        memory = jax.ShapeDtypeStruct(scratch.shape if scratch else (0,), np.uint8)
        call = jax.ffi.ffi_call(impl.cuda_target, (*results, memory))
        attributes = {"kernel": kernel, "max_vehicles": np.int64(0)} | attributes
        *outputs, _ = call(*operands, **attributes)
    return vary_like(tuple(outputs), operands)


def dispatch(
    impl: Implementation,
    native: Callable[..., Any],
    fallback: Callable[..., Any],
    parallel: Callable[..., Any] | None,
    *operands: Any,
) -> Any:
    """Calls what the implementation and the platform ask for.

    `parallel`, if given, is the fallback for every device but a CPU. Under
    `shard_map`, a kernel's operands and results vary over the same axes.
    """
    if native is fallback:  # no kernel, and perhaps a jaxpr whose types must stay
        return fallback(*operands)
    operands = vary_like(operands, operands)

    def varying(fn: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *operands: vary_like(fn(*operands), operands)

    if impl.cpu_only or impl.cuda_target:
        return native(*operands)
    on_cpu = fallback if impl.simd is None else native
    elsewhere = parallel or fallback
    # With no other device at hand, tracing its code would only cost time.
    if on_cpu is elsewhere or jax.default_backend() == "cpu":
        return varying(on_cpu)(*operands)
    forms = {"cpu": on_cpu, "default": elsewhere}
    if impl.on_cuda:
        forms["cuda"] = functools.partial(native, impl=impl.on_cuda)
    return lax.platform_dependent(*operands, **jax.tree.map(varying, forms))

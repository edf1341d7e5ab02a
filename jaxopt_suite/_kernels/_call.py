"""How kernels are called: the native call, and the choice of implementation."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array, lax

from jaxopt_suite._kernels._loader import Implementation
from jaxopt_suite._kernels._varying import vary_like

# The scenarios of a CUDA block; csrc/cuda/block.h has the same.
_LANES = 128
# Blocks take one tile after another, so scratch need not grow with the scenarios. This
# many fill the 132 multiprocessors of an H100.
_MOST_BLOCKS = 2048
_MOST_SCRATCH_BYTES = 2**29


class Scratch(NamedTuple):
    """The memory of a CUDA kernel with a thread for each scenario of each problem."""

    problems: int
    scenarios: int
    entries: int  # that one thread needs

    def shape(self, dtype: np.dtype) -> tuple[int, ...]:
        """Returns the blocks, the entries and the lanes."""
        tiles = self.problems * -(-self.scenarios // _LANES)
        fitting = _MOST_SCRATCH_BYTES // (self.entries * _LANES * dtype.itemsize)
        return min(tiles, _MOST_BLOCKS, max(fitting, 1)), self.entries, _LANES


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
        dtype = results[0].dtype
        memory = jax.ShapeDtypeStruct(scratch.shape(dtype) if scratch else (0,), dtype)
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
    return lax.platform_dependent(
        *operands, cpu=varying(on_cpu), default=varying(elsewhere)
    )

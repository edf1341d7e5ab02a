"""How kernels are called: the native call, and the choice of implementation."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array, lax

from jaxopt_suite._kernels._loader import Engine
from jaxopt_suite._kernels._varying import vary_like


def native_call(
    target: str,
    results: Sequence[jax.ShapeDtypeStruct],
    *operands: Array,
    simd: int | None,
    **attributes: Any,
) -> tuple[Array, ...]:
    """Calls a handler of the native library."""
    assert simd is not None
    operands = vary_like(operands, operands)
    call = jax.ffi.ffi_call(target, results)
    outputs = call(*operands, simd=np.int32(simd), **attributes)
    return vary_like(tuple(outputs), operands)


def dispatch(
    engine: Engine,
    native: Callable[..., Any],
    twin: Callable[..., Any],
    wide: Callable[..., Any] | None,
    *operands: Any,
) -> Any:
    """Calls what the engine and the platform ask for.

    `wide`, if given, is the twin's form for every device but a CPU.
    """
    if engine.cpu_only or engine.cuda_target:
        return native(*operands)
    on_cpu = twin if engine.simd is None else native
    elsewhere = wide or twin
    # With no other device at hand, tracing its code would only cost time.
    if on_cpu is elsewhere or jax.default_backend() == "cpu":
        return on_cpu(*operands)
    return lax.platform_dependent(*operands, cpu=on_cpu, default=elsewhere)

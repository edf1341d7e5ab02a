"""The call of a CUDA kernel, which takes the operands of its CPU kernel."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np
from jax import Array

from jaxopt_suite._kernels._loader import Engine
from jaxopt_suite._kernels._varying import vary_like

# The scenarios of a block; csrc/cuda/block.h has the same.
_LANES = 128
# Blocks take one tile after another, so scratch need not grow with the scenarios. This
# many fill the 132 multiprocessors of an H100.
_MOST_BLOCKS = 2048
_MOST_SCRATCH_BYTES = 2**29


class Scratch(NamedTuple):
    """The memory of a kernel with a thread for each scenario of each problem."""

    problems: int
    scenarios: int
    entries: int  # that one thread needs


def call(
    kernel: str,
    results: Sequence[jax.ShapeDtypeStruct],
    operands: Sequence[Array],
    engine: Engine,
    scratch: Scratch | None = None,
    max_vehicles: int = 0,
) -> tuple[Array, ...]:
    """Calls csrc/cuda/handler.cc. XLA allocates the scratch, as one more result."""
    assert engine.cuda_target is not None
    dtype, shape = results[0].dtype, (0,)
    if scratch is not None:
        tiles = scratch.problems * -(-scratch.scenarios // _LANES)
        room = _MOST_SCRATCH_BYTES // (scratch.entries * _LANES * dtype.itemsize)
        shape = min(tiles, _MOST_BLOCKS, max(room, 1)), scratch.entries, _LANES
    outputs = jax.ffi.ffi_call(
        engine.cuda_target, (*results, jax.ShapeDtypeStruct(shape, dtype))
    )(
        *vary_like(operands, operands),
        kernel=kernel,
        max_vehicles=np.int64(max_vehicles),
    )
    return vary_like(tuple(outputs[:-1]), operands)

"""The inventory kernel: the native call, and the choice between it and its twin."""

import functools

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float, Int

from jaxopt_suite._kernels import _call, _cuda, _inventory_twin
from jaxopt_suite._kernels._batch import batch_size, run_batched
from jaxopt_suite._kernels._inventory_twin import Customer
from jaxopt_suite._kernels._loader import Engine


def solve_inventory(
    customer: Customer,
    demands: Float[Array, " days"],
    detours: Float[Array, "days options"],
    slacks: Float[Array, "days options"],
    *,
    track: bool,
    levels: int | None,
    engine: Engine,
) -> tuple[Float[Array, ""], Int[Array, " days_or_0"]]:
    """Plans one scenario's deliveries; `vmap` makes one call. Not differentiable.

    Args:
        customer: The settings.
        demands: Finite and not negative, or else the cost is NaN.
        detours: +inf for a missing option. -inf or NaN makes the cost NaN.
        slacks: Not negative where there is an option, or else the cost is NaN.
        track: Whether to trace the plan back.
        levels: The size of the stock grid, which only the twin has, or None.
        engine: The implementation.

    Returns:
        The least cost and, if asked for, each day's option. That is `NO_VISIT` on the
        other days, and throughout where the cost is not finite.
    """
    twin = functools.partial(_inventory_twin.solve, track=track, levels=levels)
    return run_batched(
        engine,
        functools.partial(_native, track=track, engine=engine),
        functools.partial(twin, wide=False),
        jnp.stack(customer),
        demands,
        detours,
        slacks,
        wide=functools.partial(twin, wide=True),
    )


def _native(*operands: Array, track: bool, engine: Engine) -> tuple[Array, ...]:
    size, (days, options) = batch_size(operands), operands[2].shape[1:]
    results = (
        jax.ShapeDtypeStruct((size,), operands[0].dtype),
        jax.ShapeDtypeStruct((size, days if track else 0), jnp.int32),
    )
    if engine.cuda_target:
        entries = len(Customer._fields) + days + 2 * days * options + 4 * (days + 1)
        scratch = _cuda.Scratch(problems=1, scenarios=size, entries=entries)
        return _cuda.call("inventory", results, operands, engine, scratch)
    return _call.native_call(
        "jaxopt_suite_inventory", results, *operands, simd=engine.simd
    )

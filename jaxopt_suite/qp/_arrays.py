"""Small helpers that the engines share."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax.numpy as jnp
from jax import Array, lax

from jaxopt_suite._core import while_loop

Carry = TypeVar("Carry")


def run_if(
    wanted: Array, fn: Callable[[Carry], Carry], value: Carry, *like: Any
) -> Carry:
    """Applies a function if wanted. Under `vmap` it is free unless one wants it."""
    return while_loop(
        lambda carry: carry[0],
        lambda carry: (jnp.bool_(False), fn(carry[1])),
        (wanted, value),
        *like,
    )[1]


def finite_or_zero(x: Array) -> Array:
    """Replaces infinities and NaN by 0."""
    return jnp.where(jnp.isfinite(x), x, 0)


def power_of_two(x: Array) -> Array:
    """The nearest power of two: scaling by it rounds nothing."""
    info = jnp.finfo(x.dtype)
    bits = lax.bitcast_convert_type(x * 2**0.5, jnp.dtype(f"int{info.bits}"))
    return lax.bitcast_convert_type(bits >> info.nmant << info.nmant, x.dtype)

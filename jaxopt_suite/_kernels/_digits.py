"""Whole numbers in two digits, for sums that one float would round.

The digits are a complex number's two parts, the high one first, so arrays of them keep
their shapes, and subtract as they are. Float32 parts hold numbers up to 2^46 exactly.
"""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxopt_suite._kernels._varying import vary_like


def base(dtype: Any) -> int:
    """The base, which leaves room to add a few low digits before a carry."""
    return 2 ** (jnp.finfo(dtype).nmant - 1)


def to_digits(x: Any, dtype: Any) -> Any:
    """Converts numbers of any dtype, on the host if they are there. Keeps +inf."""
    if jnp.iscomplexobj(x):
        return x
    xp: Any = np if isinstance(x, np.ndarray | np.generic) else jnp
    infinite = x == xp.inf
    x = xp.where(infinite, 0, x)
    high, low = 0 * x, x
    if x.dtype.kind == "f" or base(dtype) <= np.iinfo(x.dtype).max:
        high, low = xp.divmod(x, base(dtype))
    high, low = xp.where(infinite, xp.inf, high.astype(dtype)), low.astype(dtype)
    if xp is jnp:
        return lax.complex(high, low)
    return np.stack([high, low], -1).view(np.result_type(dtype, np.complex64))[..., 0]


def value(x: Array) -> Array:
    """Returns the nearest float, whose sign is exact. A real array is its own value."""
    return x.real * base(x.real.dtype) + x.imag if jnp.iscomplexobj(x) else x


def running_sums(x: Array) -> Array:
    """Sums along the first axis, with a carry at each step."""

    def add(total: Array, term: Array) -> tuple[Array, Array]:
        total += term
        carry = jnp.floor(total.imag / base(total.real.dtype))
        total += lax.complex(carry, -base(carry.dtype) * carry)
        return total, total

    return lax.scan(add, vary_like(jnp.zeros(x.shape[1:], x.dtype), x), x)[1]

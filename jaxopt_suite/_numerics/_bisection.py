"""A threshold that is exact to the last bit, without a sort."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax

from jaxopt_suite._core import fori_loop


def least_level(too_low_fn: Callable[[Array], Array], zeros: Array) -> Array:
    """Returns the least floats from 0 at which a test fails, or inf if it never does.

    It bisects on their bits, so it is exact at any size. It is not differentiable.

    Args:
        too_low_fn: Tests each entry of an array of levels. What passes must pass at
            any lower level too.
        zeros: Has the shape and dtype of the levels.
    """
    bits = 8 * zeros.dtype.itemsize
    whole = jnp.dtype(f"int{bits}")

    def refine(i: Array, low: Array) -> Array:
        trial = low + (jnp.ones((), whole) << (bits - 2 - i).astype(whole))
        level = lax.bitcast_convert_type(trial - 1, zeros.dtype)
        return jnp.where(too_low_fn(level) & jnp.isfinite(level), trial, low)

    found = fori_loop(0, bits - 1, refine, zeros.astype(whole))
    return lax.bitcast_convert_type(found, zeros.dtype)

"""A floor for componentwise tests, where a quantity has no size of its own."""

import jax.numpy as jnp
from jax import Array

from jaxopt_suite._numerics._norms import largest
from jaxopt_suite._numerics.host_linalg import inverse_or_one

# Of many normal numbers, the largest is at least this many times their typical size.
_SPREAD = 4
# Entries this much smaller than the largest are what float64 leaves of a zero.
_ZERO = 1e-13


def least_size(sizes: Array, *, even: bool = False) -> Array:
    """The size that counts for an entry or a row which is itself near zero.

    It is the harmonic mean of the nonzero sizes, which large ones cannot raise.

    Args:
        sizes: Not negative.
        even: For an iteration that spreads its error evenly. The result is then near
            the largest size if all are of one order, also if one is small by chance.
    """
    top = largest(sizes)
    counted = sizes > _ZERO * top
    ratios = jnp.where(counted, top / jnp.where(counted, sizes, 1), 0)
    total = (jnp.sqrt(ratios) if even else ratios).sum()
    fraction = counted.sum(dtype=top.dtype) * inverse_or_one(total)
    return top * (jnp.minimum(_SPREAD * fraction**2, 1) if even else fraction)

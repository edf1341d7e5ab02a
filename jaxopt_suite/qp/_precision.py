"""The constants that depend on the dtype, for a problem scaled to unit size.

`_kernels/csrc/qp_matrices.h` holds those of the kernel.
"""

from typing import NamedTuple

from jax import Array, ShapeDtypeStruct


class Precision(NamedTuple):
    """The constants of one dtype."""

    rtol: float  # the default
    noise: float  # what rounding alone leaves of a residual, as a share of its terms
    floor: float  # and as a share of the largest terms anywhere
    pivot: float  # P is definite if Cholesky leaves this share of each diagonal entry
    radius: float  # a certificate must rule out all solutions within this distance
    near: float  # or this one, for a conflict, which a relaxed solve then checks
    penalty: float  # the first weight tried on rows that cannot all hold
    growth: float  # and its factor from one try to the next
    shift: float  # added to P's diagonal in a Newton system
    give: float  # the compliance of a hard row in one
    reach: float  # the limit of a variable's scale, and of its inverse


SINGLE = Precision(1e-5, 1e-6, 2e-7, 2e-5, 1e4, 1e3, 2**8, 2**4, 1e-6, 1e-3, 2.0**20)
DOUBLE = Precision(
    1e-8, 1e-13, 1e-14, 1e-11, 1e8, 1e8, 2**13, 2**8, 1e-11, 1e-7, 2.0**26
)


def precision_of(array: Array | ShapeDtypeStruct) -> Precision:
    """Returns the constants for an array's dtype."""
    return DOUBLE if array.dtype.itemsize == 8 else SINGLE

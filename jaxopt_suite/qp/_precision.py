"""The constants that depend on the dtype, for a problem scaled to unit size.

`_kernels/csrc/qp_matrices.h` holds those of the kernel.
"""

from typing import NamedTuple

from jax import Array, ShapeDtypeStruct


class Precision(NamedTuple):
    """The constants of one dtype."""

    rounding: float  # 4 eps: what rounding leaves of a sum, as a share of its terms
    rtol: float  # the default
    certificate: float  # the `rtol` of a ray or a Farkas vector
    slope: float  # the share of its terms under which a slope counts as level
    derivative: float  # the `rtol` of the linear system of a derivative
    pivot: float  # P is definite if Cholesky leaves this share of each diagonal entry
    near: float  # the merit from which a polish is worth a try
    oversize: float  # beyond this, what the problem leaves open costs too many digits
    regularization: float  # of a KKT system, at first; about the root of eps
    penalty: float  # the first weight tried on rows that cannot all hold
    growth: float  # and its factor from one try to the next
    scale_limit: float  # of a variable's scale, and of its inverse
    proximal: float  # the ADMM's weight on the change in x
    step_range: float  # its step sizes stay within a power of this, and the inverse
    policy_floor: float  # the error under which training and certificates see no gain
    negligible: float  # is added to the residuals whose ratios steer those


SINGLE = Precision(
    rounding=2.0**-21,
    rtol=1e-6,
    certificate=1e-6,
    slope=5e-7,
    derivative=2e-6,
    pivot=2e-5,
    near=1e-3,
    oversize=1e2,
    regularization=1e-4,
    penalty=2**8,
    growth=2**4,
    scale_limit=2.0**20,
    proximal=1e-5**0.75,
    step_range=1e4,
    policy_floor=1e-5,
    negligible=1e-6,
)
DOUBLE = Precision(
    rounding=2.0**-50,
    rtol=1e-10,
    certificate=1e-13,
    slope=1e-11,
    derivative=1e-12,
    pivot=1e-11,
    near=1e-4,
    oversize=1e4,
    regularization=1e-9,
    penalty=2**13,
    growth=2**8,
    scale_limit=2.0**26,
    proximal=1e-6,
    step_range=1e8,
    policy_floor=1e-8,
    negligible=1e-13,
)


def precision_of(array: Array | ShapeDtypeStruct) -> Precision:
    """Returns the constants for an array's dtype."""
    return DOUBLE if array.dtype.itemsize == 8 else SINGLE

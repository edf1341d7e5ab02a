"""The solver's constants, for a problem scaled to unit size.

The kernel receives them by name, from `for_kernel`. A constant that only one of the two
implementations has stands beside its use.
"""

from typing import NamedTuple

import numpy as np
from jax import Array, ShapeDtypeStruct


class Precision(NamedTuple):
    """The constants of one dtype."""

    rounding: float  # 4 eps: what rounding leaves of a sum, relative to its terms
    rtol: float  # the default
    certificate: float  # the `rtol` of a ray or a Farkas vector
    slope: float  # the fraction of its terms under which a slope counts as level
    derivative: float  # the `rtol` of the linear system of a derivative
    pivot: float  # P is definite if Cholesky leaves this much of each diagonal entry
    polish_merit: float  # the normwise error from which a polish is tried
    gap: float  # the largest duality gap of a solution, as a fraction of the objective
    oversize: float  # beyond this, a part of x or y in a null space costs digits
    regularization: float  # of a KKT system, at first; about the root of eps
    penalty: float  # the first weight tried on rows that cannot all hold
    growth: float  # and its factor from one try to the next
    scale_limit: float  # of a variable's scale, and of its inverse
    proximal: float  # the ADMM's weight on the change in x
    step_range: float  # rho stays between a power of this and its inverse
    policy_floor: float  # the error under which training and certificates see no gain
    negligible: float  # is added to the residuals whose ratios steer rho


SINGLE = Precision(
    rounding=2.0**-21,
    rtol=1e-6,
    certificate=1e-6,
    slope=5e-7,
    derivative=2e-6,
    pivot=2e-5,
    polish_merit=1e-3,
    gap=3e-3,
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
    polish_merit=1e-4,
    gap=1e-4,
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


class Tuning(NamedTuple):
    """The constants of both dtypes."""

    # The ADMM. The first is OSQP's (Stellato et al., 2020).
    relaxation: float = 1.6
    equality_rho: float = 100  # over the rho of an inequality
    iterative_equality_rho: float = 10  # the same where CG solves, which it slows
    free_rho: float = 1e-6  # likewise, for a row without bounds
    check_every: int = 10  # steps
    first_review: int = 50  # steps before a polish and a new rho; later, up to 10 times
    rho_change: float = 30  # the largest factor of one update
    steps_for_a_round: int = 25  # the ADMM's polish takes one more round for each
    # The interior-point method.
    interior_steps: int = 150
    fraction_to_boundary: float = 0.99
    start_shift: float = 1e-3  # of P, for the least-squares start
    large_start: float = 1e6  # the least slack of a second try
    progress: float = 0.9  # an error must fall to this fraction of its least so far
    patience: int = 25  # steps without such progress
    # The polish, and its linear systems.
    few_rounds: int = 6
    most_rounds: int = 200
    usual_size: float = 4  # the scaling expects x to stay under it
    needless_size: float = 16  # a level part of x is removed from this size on
    refinements: int = 30
    coupling: float = 1e-3  # the most of y's noise that regularization passes on to x
    # Certificates. A step that rules out all solutions within the radius is tried as
    # one, and after each failure the radius grows.
    first_radius: float = 1e3
    radius_growth: float = 4
    paid_rate: float = 1e-3  # a ray pays for the soft rows that it leaves this fast
    cancellation: float = 200  # how much larger than q the gradient's terms may be
    stencil_condition: float = 1e14  # beyond it, rounding hides a stencil's curvature
    vanished: float = 1e-15  # a direction this short passes any test
    # The search for a penalty.
    penalty_stages: int = 3
    usual_terms: float = 10  # of a scaled row, at most
    # Scaling. Entries such as cos(pi / 2) would drag a geometric mean down. They are
    # under `noise` times both their row and their column, or `roundoff` times the row.
    scaling_passes: int = 10
    noise: float = 1e-6
    roundoff: float = 1e-13
    # A singular P leaves a pivot of about eps / v^2 of its diagonal entry, where v is
    # the last entry of a null vector. This many eps rule that out, unless v < 1e-6.
    safe_pivot: float = 1e12
    # The stopping test. Data often holds 1e-17 for 0, so terms under `floor` times the
    # largest unknown are noise. That unknown counts as at most `floor_size`.
    floor: float = 1e-14
    floor_size: float = 100
    negligible_terms: float = 100  # times rtol: such terms may be zeros with noise
    cleaning_passes: int = 8  # in which those are set to 0
    # Far along a flat direction the terms of P x excuse any slope. The duality gap is
    # then about the whole objective, and not under this fraction of it.
    doubtful_gap: float = 0.01
    # From a loose tolerance on to the default one, for a derivative's active rows.
    steps_to_confirm: int = 10_000


TUNING = Tuning()


def for_kernel(array: Array) -> dict[str, np.float64]:
    """Returns the kernel's constants, which csrc/qp_matrices.h lists.

    It computes in double precision, so only some follow the dtype of the data.
    """
    own, found = precision_of(array), DOUBLE._asdict() | TUNING._asdict()
    tolerances = "rounding", "rtol", "certificate", "slope", "derivative", "pivot"
    for name in *tolerances, "oversize", "penalty", "growth":
        found[name] = getattr(own, name)
    return {name: np.float64(value) for name, value in found.items()}


def precision_of(array: Array | ShapeDtypeStruct) -> Precision:
    """Returns the constants for an array's dtype."""
    return DOUBLE if array.dtype.itemsize == 8 else SINGLE

"""How a solver ended."""

import enum
import functools
import operator

from jax import Array


class Status(enum.IntEnum):
    """How a solver ended. `Solution.status` holds these as integers.

    Examples:
        >>> from jaxopt_suite import Status
        >>> Status(2).name
        'MAX_STEPS'
    """

    # Users store these numbers: add new ones at the end, and never change one.
    SOLVED = 0
    FINISHED = 1
    MAX_STEPS = 2
    STALLED = 3
    INFEASIBLE = 4
    UNBOUNDED = 5
    NON_CONVEX = 6
    NON_FINITE = 7
    INVALID_INPUT = 8

    @property
    def message(self) -> str:
        """What happened, and what to try."""
        return _MESSAGES[self]


def is_valid(status: Array) -> Array:
    """Whether a solve met neither non-finite nor invalid input."""
    return (status != Status.NON_FINITE) & (status != Status.INVALID_INPUT)


def is_among(status: Array, *codes: Status) -> Array:
    """Whether a status is one of these. Their numbers are in no order to rely on."""
    return functools.reduce(operator.or_, (status == code for code in codes))


_PRECISION = (
    "On an accelerator, your functions must not lower a product's precision, by its "
    "argument or by jax_default_matmul_precision."
)
_MESSAGES = {
    Status.SOLVED: "The optimality test passed at the returned point.",
    Status.FINISHED: (
        "The method has no optimality test, and ended normally. A larger budget may "
        "find a better point."
    ),
    Status.MAX_STEPS: (
        "The step limit came before the tolerance. Raise max_steps, loosen rtol or "
        f"atol, or go on with init=solution. {_PRECISION}"
    ),
    Status.STALLED: (
        "The steps became too small before the optimality test passed. Loosen the "
        f"tolerance, rescale the problem, or use float64. {_PRECISION}"
    ),
    Status.INFEASIBLE: (
        "No point that meets all constraints was found. Look for constraints that "
        "conflict, or make them soft with a penalty."
    ),
    Status.UNBOUNDED: (
        "The objective falls without limit, or the iterates diverge. Look for a "
        "missing constraint, a wrong sign, too large a step, or a curvature too slight "
        "for float32."
    ),
    Status.NON_CONVEX: (
        "The method needs a convex problem, and met negative curvature. Check the "
        "objective's sign, or use a method for non-convex problems."
    ),
    Status.NON_FINITE: (
        "A NaN or an infinity was in the input, or arose on the way. Check the data, "
        "and the objective at the start."
    ),
    Status.INVALID_INPUT: (
        "A value in the input is outside its allowed range. The solver's docstring "
        "gives the ranges."
    ),
}

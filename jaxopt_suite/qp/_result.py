"""What `solve_qp` and `factor_qp` return."""

from typing import NamedTuple

import equinox as eqx
from jaxtyping import Array, Float

from jaxopt_suite._core import Solution
from jaxopt_suite.qp._forms import Block
from jaxopt_suite.qp._problem import Factors


class Violation(NamedTuple):
    """How far each constraint is violated, or 0 if it holds within the tolerance.

    Attributes:
        eq: For each row of `A x = b`.
        ineq: For each row of `h_lower <= G x <= h`.
        box: For each variable, of `lb <= x <= ub`.
    """

    eq: Float[Array, "*batch equalities"]
    ineq: Float[Array, "*batch inequalities"]
    box: Float[Array, "*batch n"]


class QPSolution(Solution):
    """A `Solution` with multipliers, for which `P x + q + A'y + G'z + z_box = 0`.

    `value` is the objective plus the cost of the soft rows. `residual` is the largest
    of the primal residual, the dual residual and the duality gap; for an `INFEASIBLE`
    problem, those of its relaxation.

    Attributes:
        y: The multipliers of the equalities.
        z: Those of the rows of G: positive at `h`, negative at `h_lower`.
        z_box: Those of the bounds: positive at `ub`, negative at `lb`.
        violation: How far each constraint is violated, or 0 within the tolerance.
    """

    y: Float[Array, "*batch equalities"]
    z: Float[Array, "*batch inequalities"]
    z_box: Float[Array, "*batch n"]
    violation: Violation


class FactoredQP(eqx.Module):
    """The matrices of a QP with their factors. `factor_qp` makes it for `solve_qp`.

    It is a pytree, and opaque: to change a matrix, factor again.
    """

    _matrices: tuple[Block, Block, Block]
    _factors: Factors | None

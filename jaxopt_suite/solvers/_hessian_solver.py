"""The linear solver for matrix-free derivatives. It imports lineax, which is slow."""

from typing import Any

import jax.numpy as jnp
import lineax as lx
from jax import Array

from jaxopt_suite._kernels import vary_like
from jaxopt_suite.solvers._checked_solves import least_eigenvalue, refined_solve
from jaxopt_suite.solvers._rounding import precision, row_lengths

# Rounding delays conjugate gradients beyond their n steps. This is SciPy's allowance.
_STEPS_PER_UNKNOWN = 10


class CheckedCG(lx.AbstractLinearSolver):
    """Solves with a scaled Hessian to half the digits, or fails.

    It fails too if the Hessian is not positive definite beyond rounding.
    """

    def init(self, operator: Any, options: dict[str, Any]) -> Any:
        return operator

    def compute(
        self, state: Any, vector: Array, options: dict[str, Any]
    ) -> tuple[Array, Any, dict[str, Any]]:
        eps, steps = precision(vector), _STEPS_PER_UNKNOWN * vector.size
        ones = vary_like(jnp.ones_like(vector), vector)
        least = least_eigenvalue(state.mv, ones, steps)

        def enough(x: Array, left: Array) -> Array:
            terms = abs(vector) + row_lengths(lambda z: state.mv(x * z), x)
            terms += eps * terms.max()
            return (abs(left) <= eps**0.5 * least * terms).all()

        x, reached = refined_solve(state.mv, (least > 0) * vector, enough, steps)
        result = lx.RESULTS.where(
            reached & (least > 0), lx.RESULTS.successful, lx.RESULTS.singular
        )
        return x, result, {}

    def transpose(self, state: Any, options: dict[str, Any]) -> tuple[Any, Any]:
        return state, options

    def conj(self, state: Any, options: dict[str, Any]) -> tuple[Any, Any]:
        return state, options

    def assume_full_rank(self) -> bool:
        return True

"""A curvature that is kept over several steps, where forming it costs many gradients.

After a step s that changed the gradient by y, the matrix gets the BFGS update

    H+ = t (H - H s s' H / (s' H s)) + y y' / (s' y),    t = min(1, s' y / (s' H s)),

whose scaling t is Oren and Luenberger's (1974).
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxopt_suite._core import Objective, only_if
from jaxopt_suite._numerics import bfgs_update, matmul

# A matrix serves for at least this many steps, unless one fails.
_LEAST_USES = 5
# It serves on while the steps' predicted gains have fallen by this factor in each.
_CONTRACTION = 4
# Keeping it pays from this many unknowns, with so many numbers of data for each entry.
_LEAST_UNKNOWNS, _LEAST_DATA = 32, 16


def is_costly(f: Objective) -> bool:
    """Whether a Hessian costs several gradients, and each far more than a factor."""
    return f.size >= _LEAST_UNKNOWNS and f.data_size() >= _LEAST_DATA * f.size**2


class Kept(NamedTuple):
    """The matrix, and what decides when to form it again."""

    matrix: Array
    uses: Array  # 0 if it is yet to be formed
    expected: Array  # the most that the next step should have left to gain

    @classmethod
    def none(cls, x: Array) -> "Kept":
        """Returns the state before the first step."""
        return cls(jnp.diag(0 * x), jnp.int32(0), jnp.zeros((), x.dtype))

    def current(self, matrix_fn: Callable[[], Array], due: Array) -> Array:
        """Returns the matrix for the next step."""
        return only_if(due & (self.uses == 0), matrix_fn, self.matrix)

    def after(
        self, matrix: Array, gradient: Array, s: Array, y: Array, accepted: Array
    ) -> "Kept":
        """Updates the matrix that gave the step s from a point with this gradient."""
        scale = jnp.minimum(matmul(s, y) / matmul(s, matmul(matrix, s)), 1)
        matrix, gain = bfgs_update(scale * matrix, s, y), -matmul(gradient, s)
        expected = jnp.where(self.uses == 0, gain, self.expected)
        serves = (self.uses + 1 < _LEAST_USES) | (gain <= expected)
        serves &= accepted & (scale > 0) & jnp.isfinite(matrix).all()
        return Kept(
            matrix, jnp.where(serves, self.uses + 1, 0), expected / _CONTRACTION
        )

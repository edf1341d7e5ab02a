"""The Gauss-Newton matrix of a model at a point: its products, and damped solves."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxopt_suite._core import checks, linearize
from jaxopt_suite._kernels import vary_like
from jaxopt_suite._numerics._linalg import eigh, matmul, shifted_solve
from jaxopt_suite._numerics._norms import safe_norm

_Linear = Callable[[Array], Array]
_MOST_FACTORED, _MOST_ENTRIES = 2048, 2**26
# Products in flight at once. Each holds a copy of the model's activations.
_BATCH = 128


def method_for(outputs: int, parameters: int) -> str:
    """Returns "dual" or "primal" for the smaller system, or "cg" if it is too large."""
    side = min(outputs, parameters)
    if side > _MOST_FACTORED or outputs * parameters > _MOST_ENTRIES:
        return "cg"
    return "dual" if outputs < parameters else "primal"


def check_factored(side: int, outputs: int, parameters: int) -> None:
    """Refuses a system of this side if it, or the Jacobian, is too large to form."""
    longest = max(outputs, parameters)
    checks.dense_size("A Gauss-Newton step", side, longest, 'Use method="cg".')


def unit_images(linear_fn: _Linear, like: Array) -> Array:
    """Returns the images of the unit vectors."""

    def image(index: Array) -> Array:
        unit = jax.nn.one_hot(index, like.size, dtype=like.dtype)
        return linear_fn(vary_like(unit, like))

    indices = jnp.arange(like.size)
    if like.size <= _BATCH:
        return jax.vmap(image)(indices)
    return lax.map(image, indices, batch_size=_BATCH)


class GaussNewton:
    """G = J.T @ H @ J for `loss_fn(model_fn(x))`, with the model linearized once.

    J is the model's Jacobian, and H the loss's Hessian in the outputs. Without a loss
    the outputs are residuals: the loss is half the sum of their squares, and H is I.
    Points and outputs are vectors.

    Attributes:
        outputs: The model's outputs.
        slope: The loss's gradient in the outputs.
        jvp: Multiplies by J.
    """

    def __init__(
        self,
        model_fn: Callable[[Array], Array],
        x: Array,
        loss_fn: Callable[[Array], Array] | None = None,
    ) -> None:
        self._x, self._squares = x, loss_fn is None
        self.outputs, self.jvp = linearize(model_fn, x)
        self._transposed = jax.linear_transpose(self.jvp, x)
        self.slope, self._hvp = self.outputs, lambda u: u
        if loss_fn is not None:
            self.slope, self._hvp = linearize(jax.grad(loss_fn), self.outputs)

    def vjp(self, u: Array) -> Array:
        """Multiplies by J.T."""
        return self._transposed(vary_like(u, self.outputs))[0]

    def matvec(self, v: Array) -> Array:
        """Multiplies by G."""
        return self.vjp(self._hvp(self.jvp(v)))

    def jacobian(self) -> Array:
        """Forms J, by rows or by columns, whichever are fewer."""
        if self.outputs.size < self._x.size:
            return unit_images(self.vjp, self.outputs)
        return unit_images(self.jvp, self._x).T

    def _weighted(self, matrix: Array) -> Array:
        return matrix if self._squares else jax.vmap(self._hvp, 1, 1)(matrix)

    def matrix(self) -> Array:
        """Forms G."""
        check_factored(self._x.size, self.outputs.size, self._x.size)
        jacobian = self.jacobian()
        return matmul(jacobian.T, self._weighted(jacobian))

    def _excess(self, jacobian: Array, b: Array) -> Array:
        """Returns b less the loss's gradient, or 0 if they differ by rounding alone.

        A system in the outputs' space is accurate for a right side of J.T @ slope, but
        for any other it cancels, and magnifies rounding by 1 / damping.
        """
        excess = b - matmul(self.slope, jacobian)
        size = safe_norm(matmul(abs(self.slope), abs(jacobian)))
        rounding = 16 * jnp.finfo(b.dtype).eps * size
        return jnp.where(safe_norm(excess) <= rounding, 0, excess)

    def solve_primal(self, b: Array, damping: ArrayLike) -> Array:
        """Returns (G + damping I)^-1 b, by a system as large as x."""
        return shifted_solve(self.matrix(), damping, b)

    def solve_dual(self, b: Array, damping: ArrayLike) -> Array:
        """Returns (G + damping I)^-1 b, by a system as large as the outputs."""
        check_factored(self.outputs.size, self.outputs.size, self._x.size)
        jacobian = self.jacobian()
        excess = self._excess(jacobian, b)
        excess = jnp.where(excess == 0, 0, excess / damping)
        kernel = self._weighted(matmul(jacobian, jacobian.T))
        right = self.slope - self._hvp(matmul(jacobian, excess))
        weights = shifted_solve(kernel, damping, right, symmetric=self._squares)
        return matmul(weights, jacobian) + excess

    def solve_truncated(self, b: Array, damping: ArrayLike, cutoff: ArrayLike) -> Array:
        """Returns (G + damping I)^-1 b on the eigenvalues of G above the cutoff.

        Those within rounding of 0 are always left out.
        """

        def decompose(matrix: Array) -> tuple[Array, Array]:
            values, vectors = eigh(matrix)
            rounding = 8 * jnp.finfo(b.dtype).eps * values.max(initial=0)
            dropped = values <= jnp.maximum(cutoff, rounding)
            return jnp.where(dropped, jnp.inf, values), vectors

        if not self._squares or self._x.size <= self.outputs.size:
            values, vectors = decompose(self.matrix())
            return matmul(vectors, matmul(b, vectors) / (values + damping))
        check_factored(self.outputs.size, self.outputs.size, self._x.size)
        jacobian = self.jacobian()
        values, vectors = decompose(matmul(jacobian, jacobian.T))
        excess = matmul(jacobian, self._excess(jacobian, b))
        modes = matmul(self.slope, vectors) + matmul(excess, vectors) / values
        return matmul(matmul(vectors, modes / (values + damping)), jacobian)

"""Lp balls and ellipsoids, with their linear oracles."""

import math
import numbers

import equinox as eqx
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxopt_suite._core import checks, jit, linear_solve
from jaxopt_suite._numerics import inverse_cholesky, matmul
from jaxopt_suite.sets import _fields
from jaxopt_suite.sets._base import excess
from jaxopt_suite.sets._oracle import VectorSet, ball_vertex, p_norm

_inverse_root = jit(inverse_cholesky)


class LpBall(VectorSet):
    """The points with `|x - center| <= radius` in the p-norm. One `violation` entry.

    Args:
        p: The order, from 1 to inf. It is static.
        radius: The limit.
        center: One number for each entry, or one for all. None is 0.

    Examples:
        >>> from jaxopt_suite import sets
        >>> print(sets.LpBall(3).linear_min([1.0, -4.0]).round(3))
        [-0.481  0.961]
    """

    p: float = eqx.field(static=True)
    radius: Array
    center: Array

    def __init__(
        self, p: float, radius: ArrayLike = 1.0, *, center: ArrayLike | None = None
    ) -> None:
        checks.instance("p", p, numbers.Real, "a static number")
        checks.in_range("p", p, 1, math.inf, "[]")
        self.p, self.radius = float(p), _fields.size("radius", radius)
        self.center = _fields.entries("center", 0.0 if center is None else center, "n")

    def _length(self) -> int | str:
        return len(self.center) if self.center.ndim else "n"

    def _vertex(self, c: Array) -> Array:
        return self.center + ball_vertex(c, self.radius, self.p)

    def _violation(self, x: Array) -> Array:
        length = p_norm(x - self.center, self.p)
        return excess(length[None], None, self.radius)


class Ellipsoid(VectorSet):
    """The points with `(x - center) @ matrix @ (x - center) <= radius**2`.

    `violation` has one entry, in the units of the radius.

    Args:
        matrix: Positive definite. Its symmetric part is used.
        radius: The limit.
        center: One number for each entry, or one for all. None is 0.

    Examples:
        >>> from jaxopt_suite import sets
        >>> print(sets.Ellipsoid([[4, 0], [0, 1]]).linear_min([-6.0, 4.0]).round(3))
        [ 0.3 -0.8]
    """

    matrix: Array
    radius: Array
    center: Array
    # The inverse of the matrix's Cholesky factor, which is found once.
    _root: Array

    def __init__(
        self,
        matrix: ArrayLike,
        radius: ArrayLike = 1.0,
        *,
        center: ArrayLike | None = None,
    ) -> None:
        self.matrix = _fields.shaped("matrix", matrix, "rows", "n")
        n = len(self.matrix)
        checks.shape("matrix", self.matrix, n, n)
        self.radius = _fields.size("radius", radius)
        self.center = _fields.entries(
            "center", 0.0 if center is None else center, n, because="to match matrix"
        )
        self._root = _inverse_root(lax.stop_gradient(self.matrix))

    def _length(self) -> int:
        return len(self.matrix)

    def _valid(self) -> Array:
        return (self.radius >= 0) & jnp.isfinite(self._root).all()

    def _vertex(self, c: Array) -> Array:
        def solve(_: object, b: Array) -> Array:
            return matmul(matmul(self._root, b), self._root)

        matrix = (self.matrix + self.matrix.T) / 2
        unit = ball_vertex(c, jnp.ones_like(self.radius), 2)
        along = linear_solve(lambda v: matmul(matrix, v), unit, linear_solver=solve)
        square = matmul(along, matmul(matrix, along))
        return self.center + self.radius * along / jnp.sqrt(square + (square == 0))

    def _violation(self, x: Array) -> Array:
        square = matmul(x - self.center, matmul(self.matrix, x - self.center))
        length = jnp.where(square == 0, 0, jnp.sqrt(square + (square == 0)))
        return excess(length[None], None, self.radius)

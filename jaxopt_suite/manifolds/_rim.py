"""The manifold of relaxed indicator matrices."""

from typing import Any, Literal

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxopt_suite._core import (
    RUNNING,
    Manifold,
    checks,
    refuse_derivative,
    stop_gradient,
)
from jaxopt_suite._kernels import Backend, Engine, choose_engine
from jaxopt_suite._numerics import all_finite
from jaxopt_suite.manifolds._arguments import centred_rows, matrices, ratio
from jaxopt_suite.manifolds._rim_dual import Projection, sinkhorn
from jaxopt_suite.manifolds._rim_face import Descent, steepest_face, with_derivative
from jaxopt_suite.manifolds._rim_sums import Sums, read_sums

_Retraction = Literal["dual", "dykstra", "sinkhorn"]


class RIMManifold(Manifold):
    """Soft assignments of n items to c classes, with bounds on each class's size.

    A point is an n by c matrix X with `X >= 0`, `X.sum(1) = row_sums` and
    `lower <= X.sum(0) <= upper`. Equal bounds give the doubly stochastic case. The
    solvers also move along the boundary, where most solutions lie.

    A retraction stops after 2000 iterations, each O(n c). Its rows are exact even then,
    and `violation` shows its columns; `rim_projection` gives a status.

    Args:
        n: The number of rows.
        c: The number of columns.
        row_sums: A number, or one for each row.
        lower: The least sum of a column: a number, one for each, or None.
        upper: The largest.
        retraction: "dual" and "dykstra" both give the nearest point to `x + v`, the
            first in fewer iterations. "sinkhorn" rescales `x * exp(v / x)`. It needs
            `x > 0`, so it suits interior solutions alone, and has no derivative.
        backend: As for `rim_projection`.

    Raises:
        ValueError: If no matrix meets the bounds. Where they are traced, the points
            are NaN instead.

    Examples:
        >>> import jax.numpy as jnp
        >>> from jaxopt_suite import manifolds
        >>> manifold = manifolds.RIMManifold(2, 2, lower=0.5)
        >>> x = manifold.project_point(jnp.array([[1.0, 0.0], [1.0, 0.0]]))
        >>> print(x.round(2))
        [[0.75 0.25]
         [0.75 0.25]]

    References:
        "Riemannian Optimization on Relaxed Indicator Matrix Manifold", arXiv
        2503.20505.
    """

    row_sums: Array
    lower: Array
    upper: Array
    retraction: _Retraction = eqx.field(static=True)
    backend: Backend = eqx.field(static=True)

    def __init__(
        self,
        n: int,
        c: int,
        *,
        row_sums: ArrayLike = 1.0,
        lower: ArrayLike | None = None,
        upper: ArrayLike | None = None,
        retraction: _Retraction = "dual",
        backend: Backend = "auto",
    ) -> None:
        n, c = checks.count("n", n, 1), checks.count("c", c, 1)
        self.row_sums, self.lower, self.upper = read_sums(n, c, row_sums, lower, upper)
        checks.choice("retraction", retraction, ("dual", "dykstra", "sinkhorn"))
        choose_engine(backend)
        self.retraction, self.backend = retraction, backend

    @property
    def _shape(self) -> tuple[int, int]:
        return len(self.row_sums), len(self.lower)

    @property
    def _engine(self) -> Engine:
        return choose_engine(self.backend)

    def _sums(self, x: Array) -> Sums:
        return Sums(self.row_sums, self.lower, self.upper).astype(x.dtype)

    def project(self, x: ArrayLike, v: ArrayLike) -> Array:
        """Removes v's row sums, and its sums in the columns whose bounds are equal."""
        _, v = matrices(self._shape, x=x, v=v)
        v = v - v.mean(1, keepdims=True)
        fixed, means = self.lower == self.upper, v.mean(0)
        spread = ratio(jnp.where(fixed, means, 0).sum(), (~fixed).sum().astype(v.dtype))
        return v - jnp.where(fixed, means, -spread)

    def retract(self, x: ArrayLike, v: ArrayLike) -> Array:
        """Returns the point that a tangent step v from x leads to."""
        x, v = matrices(self._shape, x=x, v=v)
        if self.retraction == "sinkhorn":
            return _sinkhorn(x, v, self._sums(x))
        return _nearest(x + v, self._sums(x), self.retraction, self._engine)

    def project_point(self, z: ArrayLike) -> Array:
        """Returns the nearest point to any matrix z, differentiably."""
        z = centred_rows(z, *matrices(self._shape, z=z))
        method = "dykstra" if self.retraction == "dykstra" else "dual"
        return _nearest(z, self._sums(z), method, self._engine)

    def random_point(self, key: Array) -> Array:
        """Returns `abs(noise)`, projected or, for "sinkhorn", rescaled."""
        noise = abs(jax.random.normal(checks.key(key), self._shape))
        noise *= self._sums(noise).rows[:, None]
        return self.retract(noise, jnp.zeros_like(noise))

    def violation(self, x: ArrayLike) -> Array:
        """Returns the largest relative error of a sign, a row's sum or a column's."""
        (x,) = matrices(self._shape, x=x)
        return self._sums(x).violation(x)

    def _check_point(self, name: str, x: Any) -> None:
        matrices(self._shape, **{name: x})

    def _face(
        self, x: Array, gradient: Array, previous: Descent | None
    ) -> tuple[Descent, Array]:
        w = None if previous is None else previous.w
        return steepest_face(x, gradient, self._sums(x), w, self._engine)

    def _project_on_face(self, x: Array, face: Descent, v: Array) -> Array:
        return face.face.solve(v)[0]

    def _retract_on_face(self, x: Array, face: Descent, v: Array, rate: Array) -> Array:
        if self.retraction == "sinkhorn":
            return self.retract(x, v)
        # With the forces added back, a gradient step is the projected one. Those on the
        # columns are also its multipliers, nearly; larger ones would round x away.
        sums = self._sums(x)
        w = face.w * jnp.minimum(rate, ratio(sums.rows.mean(), abs(face.w).max()))
        pressure = jnp.maximum(rate * face.pressure, -sums.rows.max())
        projection = Projection(x + v + pressure + w, sums, self._engine)
        return projection.matrix(projection.solve(self.retraction, w))

    def _chart(self, x: Array, face: Descent, v: Array) -> Array:
        return x + v


@eqx.filter_jit
def _nearest(z: Array, sums: Sums, method: str, engine: Engine) -> Array:
    valid = all_finite(z) & (sums.status() == RUNNING)
    z, sums = jnp.where(valid, z, 0), sums.or_zero(valid)
    projection = stop_gradient(Projection(z, sums, engine))
    x, _ = with_derivative(projection, projection.solve(method), z, sums)
    return jnp.where(valid, x, jnp.nan)


@jax.jit
def _sinkhorn(x: Array, v: Array, sums: Sums) -> Array:
    x, v, sums = refuse_derivative(
        (x, v, sums), 'The "sinkhorn" retraction has no derivative: use "dual".'
    )
    valid = all_finite(x, v) & (sums.status() == RUNNING)
    return sinkhorn(jnp.where(valid, x, jnp.nan), v, sums)

"""Sets that constrain an affine image of the point."""

import functools
import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxopt_suite._core import checks, jit
from jaxopt_suite._numerics import largest
from jaxopt_suite._numerics.host_linalg import (
    dot,
    inverse_or_one,
    namespace,
    negligible,
    norm,
    pinv,
)
from jaxopt_suite._numerics.projections import onto_cone
from jaxopt_suite._numerics.sparse_matrices import densified, is_sparse, times
from jaxopt_suite.sets import _fields
from jaxopt_suite.sets._base import ConvexSet, excess
from jaxopt_suite.sets._rows import Cones, Rows, between, selection

_MOST_DENSE_ENTRIES = 2**25


@functools.partial(jit, static_argnums=3)
def _onto_plane(a: Array, b: Array, x: Array, cutoff: float) -> Array:
    scale = inverse_or_one(norm(a))
    a, b = scale[:, None] * a, scale * b
    inverse = pinv(a, cutoff)
    origin = dot(inverse, b)
    met = largest(dot(a, origin) - b) <= 10 * cutoff * norm(origin)
    return jnp.where(met, origin + x - dot(inverse, dot(a, x)), jnp.nan)


class Equality(ConvexSet):
    """The points with `A x = b`. Rows may depend on each other.

    Args:
        A: A matrix of shape `(rows, n)`: dense, a BCOO or SciPy sparse.
        b: One number for each row, or one for all.

    Examples:
        >>> from jaxopt_suite import sets
        >>> print(sets.Equality([[1, 1]], [2]).project([3.0, 2.0]).round(3))
        [1.5 0.5]
    """

    A: Any
    b: Array

    def __init__(self, A: Any, b: ArrayLike) -> None:
        self.A = _fields.matrix("A", A)
        because = f"to match A of shape {self.A.shape}"
        self.b = _fields.entries("b", b, len(self.A), because=because)

    def project(self, x: ArrayLike) -> Array:
        """Returns the nearest point of the set, or NaN if the rows conflict.

        Each call factors A as a dense matrix. A `ProjectionLayer` does that once.
        """
        cast, x = _fields.point(self, x)
        cutoff = max(negligible(self.A.dtype), negligible(x.dtype))
        if is_sparse(self.A) and math.prod(self.A.shape) > _MOST_DENSE_ENTRIES:
            raise ValueError(
                f"project needs A as a dense matrix, got one of shape {self.A.shape}. "
                "Use layers.ProjectionLayer."
            )
        return _onto_plane(densified(cast.A), cast.b, x, cutoff)

    def violation(self, x: ArrayLike) -> Array:
        """Returns `|A x - b|` for each row."""
        cast, x = _fields.point(self, x)
        return abs(times(cast.A, x) - cast.b)

    def rows(self, n: int) -> list[Rows]:
        return [Rows(self.A, -self.b)]

    def _length(self) -> int:
        return self.A.shape[1]

    def _matrix_fields(self) -> list[str]:
        return ["A"]


class Inequality(ConvexSet):
    """The points with `lower <= C x <= upper`. Project with a `ProjectionLayer`.

    Args:
        C: A matrix of shape `(rows, n)`: dense, a BCOO or SciPy sparse.
        lower: One bound for each row, or one for all. None or -inf is no bound.
        upper: Likewise. None or +inf is no bound.

    Examples:
        >>> from jaxopt_suite import sets
        >>> print(sets.Inequality([[1, 1], [1, 0]], upper=2).violation([1.0, 4.0]))
        [3. 0.]
    """

    C: Any
    lower: Array | None
    upper: Array | None

    def __init__(
        self,
        C: Any,
        lower: ArrayLike | None = None,
        upper: ArrayLike | None = None,
    ) -> None:
        self.C = _fields.matrix("C", C)
        because = f"to match C of shape {self.C.shape}"
        self.lower = _fields.optional("lower", lower, len(self.C), because=because)
        self.upper = _fields.optional("upper", upper, len(self.C), because=because)

    def violation(self, x: ArrayLike) -> Array:
        """Returns how far each row of `C x` lies outside its bounds."""
        cast, x = _fields.point(self, x)
        return excess(times(cast.C, x), cast.lower, cast.upper)

    def rows(self, n: int) -> list[Rows]:
        return [between(self.C, self.lower, self.upper)]

    def _length(self) -> int:
        return self.C.shape[1]

    def _matrix_fields(self) -> list[str]:
        return ["C"]


class SecondOrderCone(ConvexSet):
    """The points with `|F x + a| <= f . x + c`, in the 2-norm.

    With no arguments it is the standard cone, `|x[:-1]| <= x[-1]`. Give F a leading
    axis for several cones of one size; the other arguments then have it too.

    Args:
        F: A matrix of shape `(rows, n)`, or `(cones, rows, n)`.
        a: One offset for each row of F, or one for all. None is 0.
        f: A vector of length n for each cone. None is 0.
        c: A number for each cone, or one for all. None is 0.

    Examples:
        >>> from jaxopt_suite import sets
        >>> print(sets.SecondOrderCone().project([4.0, 0.0, 2.0]))
        [3. 0. 3.]
    """

    F: Array | None
    a: Array | None
    f: Array | None
    c: Array | None

    def __init__(
        self,
        F: ArrayLike | None = None,
        a: ArrayLike | None = None,
        f: ArrayLike | None = None,
        c: ArrayLike | None = None,
    ) -> None:
        if F is None:
            if any(x is not None for x in (a, f, c)):
                raise ValueError("F must be a matrix if a, f or c is given, got None.")
            self.F = self.a = self.f = self.c = None
            return
        self.F = _fields.floats("F", F)
        if self.F.ndim != 3:
            checks.shape("F", self.F, "rows", "n", because="or (cones, rows, n)")
        *cones, rows, n = self.F.shape
        because = f"to match F of shape {self.F.shape}"
        self.a = _fields.optional("a", a, *cones, rows, because=because)
        if f is not None:
            f = _fields.shaped("f", f, *cones, n, because=because)
        self.f = f
        self.c = _fields.optional("c", c, *cones, because=because)

    def project(self, x: ArrayLike) -> Array:
        """Returns the nearest point of the standard cone.

        Raises:
            TypeError: If F is given: that cone needs a `ProjectionLayer`.
        """
        if self.F is not None:
            raise TypeError(
                "Only the standard cone has a closed-form projection. With F, use "
                "layers.ProjectionLayer(cone)."
            )
        x = _fields.point(self, x)[1]
        return jnp.where(jnp.isfinite(x).all(), onto_cone(x), jnp.nan)

    def violation(self, x: ArrayLike) -> Array:
        """Returns how far the norm exceeds its limit, for each cone."""
        cast, x = _fields.point(self, x)
        if cast.F is None:
            return excess(norm(x[:-1])[None], None, x[-1])
        inner = dot(cast.F, x) + (0 if cast.a is None else cast.a)
        length = norm(inner) - (0 if cast.f is None else dot(cast.f, x))
        return jnp.maximum(length - (0 if cast.c is None else cast.c), 0).reshape(-1)

    def rows(self, n: int) -> list[Rows]:
        if self.F is None:
            return [Rows(selection(np.arange(n), n), within=Cones(n))]
        dtype = self.F.dtype

        def stacked(top: Any, last: Any, shape: tuple[int, ...], axis: int) -> Any:
            xp = namespace(top, last)
            top, last = (xp.zeros((), dtype) if x is None else x for x in (top, last))
            last = xp.broadcast_to(last, tuple(np.delete(shape, axis)))
            parts = xp.broadcast_to(top, shape), xp.expand_dims(last, axis)
            return xp.concatenate(parts, axis)

        matrix = stacked(self.F, self.f, self.F.shape, -2).reshape(-1, n)
        offset = stacked(self.a, self.c, self.F.shape[:-1], -1).reshape(-1)
        return [Rows(matrix, offset, within=Cones(self.F.shape[-2] + 1))]

    def _length(self) -> int | None:
        return None if self.F is None else self.F.shape[-1]

    def _matrix_fields(self) -> list[str]:
        return ["F", "f"]

    def _check_length(self, name: str, n: int) -> None:
        super()._check_length(name, n)
        if n == 0:
            raise ValueError(f"{name} must have an entry for a cone, got shape (0,).")

"""Sets with a closed-form projection, on all of a vector or on some of its entries."""

import abc
from collections.abc import Sequence
from typing import Any, ClassVar

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxopt_suite._core import filter_jit
from jaxopt_suite._numerics import projections
from jaxopt_suite._numerics.host_linalg import norm
from jaxopt_suite.sets import _fields
from jaxopt_suite.sets._base import ConvexSet, excess, is_empty
from jaxopt_suite.sets._oracle import ball_vertex, interval_vertex
from jaxopt_suite.sets._rows import Kind, NormBall, Rows, between, selection

Indices = Sequence[int] | np.ndarray | None


class SimpleSet(ConvexSet):
    """A set that constrains the entries `indices`, and leaves the others free."""

    indices: tuple[int, ...] | None = eqx.field(static=True)

    def project(self, x: ArrayLike) -> Array:
        """Returns the nearest point of the set.

        An empty set or a non-finite input gives NaN in the entries that it affects.
        """
        return _project(*_fields.point(self, x))

    def linear_min(self, c: ArrayLike) -> Array:
        """Returns a point v of the set with the least `c @ v`, also for c = 0.

        It is infinite in the entries along which the cost falls without limit. An empty
        set or a non-finite c gives NaN.
        """
        return _linear_min(*_fields.point(self, c, "c"))

    def violation(self, x: ArrayLike) -> Array:
        """Returns by how much x breaks each of the set's constraints; 0 if met."""
        cast, x = _fields.point(self, x)
        return cast._violation(self._part(x))

    @abc.abstractmethod
    def _nearest(self, part: Array) -> Array: ...

    @abc.abstractmethod
    def _vertex(self, part: Array) -> Array: ...

    @abc.abstractmethod
    def _violation(self, part: Array) -> Array: ...

    def _part(self, x: Array) -> Array:
        return x if self.indices is None else x[np.array(self.indices)]

    def _size(self) -> int | str:
        return "n" if self.indices is None else len(self.indices)

    def _chosen(self, n: int) -> np.ndarray:
        return np.arange(n) if self.indices is None else np.array(self.indices)

    def _selection(self, n: int) -> Any:
        return selection(self._chosen(n), n)

    def _matrix_fields(self) -> list[str]:
        return []

    def _check_length(self, name: str, n: int) -> None:
        super()._check_length(name, n)
        least = 1 + max(self.indices or (0,))
        if n < least:
            raise ValueError(
                f"{name} must have at least {least} entries for the "
                f"{type(self).__name__}'s indices, got shape {(n,)}."
            )


@filter_jit
def _project(simple: SimpleSet, x: Array) -> Array:
    nearest = simple._nearest(simple._part(x))
    if simple.indices is None:
        return nearest
    return x.at[np.array(simple.indices)].set(nearest)


@filter_jit
def _linear_min(simple: SimpleSet, c: Array) -> Array:
    vertex = simple._vertex(simple._part(c))
    if simple.indices is not None:
        free = interval_vertex(c, None, None)
        vertex = free.at[np.array(simple.indices)].set(vertex)
    return jnp.where(jnp.isfinite(c), vertex, jnp.nan)


def _unless_bad(nearest: Array, part: Array, radius: Array) -> Array:
    return jnp.where(jnp.isfinite(part).all() & (radius >= 0), nearest, jnp.nan)


class Box(SimpleSet):
    """The points with `lower <= x <= upper`. `violation` has an entry for each of x.

    Args:
        lower: One bound for each entry, or one for all. None or -inf is no bound.
        upper: Likewise. None or +inf is no bound.
        indices: The static positions that the set constrains. None is all.

    Examples:
        >>> from jaxopt_suite import sets
        >>> print(sets.Box(0, 1).project([-1.0, 0.5, 2.0]))
        [0.  0.5 1. ]
    """

    lower: Array | None
    upper: Array | None

    def __init__(
        self,
        lower: ArrayLike | None = None,
        upper: ArrayLike | None = None,
        *,
        indices: Indices = None,
    ) -> None:
        self.indices = _fields.coordinates(indices)
        size, because = self._size(), "" if indices is None else "to match indices"
        self.lower = _fields.optional("lower", lower, size, because=because)
        if self.lower is not None and self.lower.ndim:
            size, because = len(self.lower), "to match lower"
        self.upper = _fields.optional("upper", upper, size, because=because)

    def rows(self, n: int) -> list[Rows]:
        return [between(self._selection(n), self.lower, self.upper)]

    def _nearest(self, part: Array) -> Array:
        bad = is_empty(self.lower, self.upper) | ~jnp.isfinite(part)
        bad |= jnp.isnan(self._violation(part))
        nearest = projections.onto_interval(part, self.lower, self.upper)
        return jnp.where(bad, jnp.nan, nearest)

    def _vertex(self, part: Array) -> Array:
        bad = is_empty(self.lower, self.upper) | jnp.isnan(self._violation(part))
        vertex = interval_vertex(part, self.lower, self.upper)
        return jnp.where(bad, jnp.nan, vertex)

    def _violation(self, part: Array) -> Array:
        return excess(part, self.lower, self.upper)

    def _length(self) -> int | None:
        sizes = [len(x) for x in (self.lower, self.upper) if x is not None and x.ndim]
        return sizes[0] if sizes and self.indices is None else None


class Simplex(SimpleSet):
    """The points with `sum(x) = radius` and `x >= 0`.

    `violation` has one entry for the sum, and then one for each sign.

    Args:
        radius: The sum.
        indices: The static positions that the set constrains. None is all.

    Examples:
        >>> from jaxopt_suite import sets
        >>> print(sets.Simplex().project([1.0, 0.5, -1.0]))
        [0.75 0.25 0.  ]
    """

    radius: Array

    def __init__(self, radius: ArrayLike = 1.0, *, indices: Indices = None) -> None:
        self.indices = _fields.coordinates(indices)
        self.radius = _fields.shaped("radius", radius)

    def rows(self, n: int) -> list[Rows]:
        total = np.isin(np.arange(n), self._chosen(n))[None].astype(float)
        return [Rows(total, -self.radius), Rows(self._selection(n), lower=0.0)]

    def _nearest(self, part: Array) -> Array:
        nearest = projections.onto_simplex(part, self.radius)
        return _unless_bad(nearest, jnp.append(part, self.radius), self.radius)

    def _vertex(self, part: Array) -> Array:
        vertex = jnp.where(jnp.arange(len(part)) == jnp.argmin(part), self.radius, 0)
        return _unless_bad(vertex, part, self.radius)

    def _violation(self, part: Array) -> Array:
        return jnp.append(abs(part.sum() - self.radius), jnp.maximum(-part, 0))


class Ball(SimpleSet):
    """A norm ball around `center`."""

    radius: Array
    center: Array | None
    _order: ClassVar[int]

    def __init__(
        self,
        radius: ArrayLike = 1.0,
        *,
        center: ArrayLike | None = None,
        indices: Indices = None,
    ) -> None:
        self.indices = _fields.coordinates(indices)
        self.radius = _fields.shaped("radius", radius)
        self.center = _fields.optional("center", center, self._size())

    def rows(self, n: int) -> list[Rows]:
        entries = self._selection(n)
        offset = None if self.center is None else -self.center
        return [Rows(entries, offset, within=self._at_origin(len(entries)))]

    def _at_origin(self, size: int) -> NormBall:
        kind = Kind.L1_BALL if self._order == 1 else Kind.L2_BALL
        return NormBall(size, kind, self.radius)

    def _nearest(self, part: Array) -> Array:
        center = 0 if self.center is None else self.center
        nearest = center + self._at_origin(len(part)).project(part - center)
        return _unless_bad(nearest, part - center, self.radius)

    def _vertex(self, part: Array) -> Array:
        center = 0 if self.center is None else self.center
        vertex = center + ball_vertex(part, self.radius, self._order)
        return _unless_bad(vertex, part, self.radius)

    def _violation(self, part: Array) -> Array:
        offset = part if self.center is None else part - self.center
        length = abs(offset).sum() if self._order == 1 else norm(offset)
        return excess(length[None], None, self.radius)

    def _length(self) -> int | None:
        if self.indices is None and self.center is not None and self.center.ndim:
            return len(self.center)
        return None


class L1Ball(Ball):
    """The points with `sum(|x - center|) <= radius`. `violation` has one entry.

    Args:
        radius: The limit. It may be +inf.
        center: One number for each entry, or one for all. None is 0.
        indices: The static positions that the set constrains. None is all.

    Examples:
        >>> from jaxopt_suite import sets
        >>> print(sets.L1Ball().project([1.0, -0.5, 0.1]))
        [ 0.75 -0.25  0.  ]
    """

    _order: ClassVar[int] = 1
    __init__ = Ball.__init__  # or type checkers make one from the fields


class L2Ball(Ball):
    """The points with `|x - center| <= radius`, in the 2-norm. One `violation` entry.

    Args:
        radius: The limit. It may be +inf.
        center: One number for each entry, or one for all. None is 0.
        indices: The static positions that the set constrains. None is all.

    Examples:
        >>> from jaxopt_suite import sets
        >>> print(sets.L2Ball(2.5).project([3.0, 4.0]))
        [1.5 2. ]
    """

    _order: ClassVar[int] = 2
    __init__ = Ball.__init__  # or type checkers make one from the fields

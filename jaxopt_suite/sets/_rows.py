"""A set as rows and a projection, which is how `layers.ProjectionLayer` sees it."""

import enum
from typing import Any, NamedTuple

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxopt_suite._numerics import projections
from jaxopt_suite._numerics.sparse_matrices import from_entries

MOST_DENSE_LENGTH = 2000


class Rows(NamedTuple):
    """A constraint on `matrix @ x + offset`, for `ConvexSet.rows` to return.

    Give bounds, or `within`, or neither for rows that must be 0.

    Attributes:
        matrix: Of shape `(rows, n)`, dense or a BCOO.
        offset: One number for each row, or one for all. None is 0.
        lower: The rows' lower bounds, likewise.
        upper: Their upper bounds.
        within: A set with `project`, in which the rows must lie as one vector.
    """

    matrix: Any
    offset: Any = None
    lower: Any = None
    upper: Any = None
    within: Any = None


def selection(chosen: np.ndarray, n: int) -> Any:
    """Returns some rows of the identity, which are sparse if they are long."""
    if n <= MOST_DENSE_LENGTH:
        return (chosen[:, None] == np.arange(n)).astype(float)
    count = len(chosen)
    return from_entries(np.ones(count), np.arange(count), chosen, (count, n))


def between(matrix: Any, lower: Any, upper: Any) -> Rows:
    """Returns interval rows, which may have no bound at all."""
    return Rows(
        matrix, None, lower, jnp.inf if lower is None and upper is None else upper
    )


class Kind(enum.IntEnum):
    """The layer stacks rows in this order, on which saved layers' factors depend."""

    ZERO = 0
    INTERVAL = 1
    CONES = 2
    L1_BALL = 3
    L2_BALL = 4
    OTHER = 5


class Cones(eqx.Module):
    """A product of standard second-order cones, each of `group` rows."""

    group: int = eqx.field(static=True)
    kind, radius = Kind.CONES, None

    def project(self, z: Array) -> Array:
        return projections.onto_cone(z.reshape(-1, self.group)).reshape(-1)

    def scaled(self, scale: Array) -> tuple["Cones", Array | bool]:
        """Returns a multiple of the set that is not empty, and whether the set is."""
        return self, False


class NormBall(eqx.Module):
    """An L1 or L2 ball around 0. It has the members of `Cones`."""

    group: int = eqx.field(static=True)
    kind: Kind = eqx.field(static=True)
    radius: Array

    def project(self, z: Array) -> Array:
        if self.kind == Kind.L1_BALL:
            return projections.onto_l1_ball(z, self.radius)
        return projections.onto_l2_ball(z, self.radius)

    def scaled(self, scale: Array) -> tuple["NormBall", Array | bool]:
        radius = jnp.where(self.radius >= 0, scale * self.radius, 0)
        return NormBall(self.group, self.kind, radius), self.radius < 0


class Multiple(eqx.Module):
    """A multiple of any set that has `project`. It has the members of `Cones`."""

    group: int = eqx.field(static=True)
    convex_set: Any
    scale: Any = None
    kind, radius = Kind.OTHER, None

    def project(self, z: Array) -> Array:
        if self.scale is None:
            return self.convex_set.project(z)
        nearest = self.convex_set.project(z / self.scale)
        # A point inside must come back to the last bit.
        return jnp.where((nearest == z / self.scale).all(), z, self.scale * nearest)

    def scaled(self, scale: Array) -> tuple["Multiple", Array | bool]:
        return Multiple(self.group, self.convex_set, scale), False


def kind_of(rows: Rows) -> Kind:
    """Classifies rows whose `within` is None or one of the three classes above."""
    if rows.within is not None:
        return rows.within.kind
    return Kind.ZERO if rows.lower is None and rows.upper is None else Kind.INTERVAL

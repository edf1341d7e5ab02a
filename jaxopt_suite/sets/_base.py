"""What all sets have in common."""

import dataclasses

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxopt_suite._core import checks
from jaxopt_suite._numerics.host_linalg import norm
from jaxopt_suite._numerics.sparse_matrices import times
from jaxopt_suite.sets._rows import Cones, Multiple, NormBall, Rows, selection


class ConvexSet(eqx.Module):
    """A closed convex set of vectors. Subclass it to add a set to `ProjectionLayer`.

    Give the subclass a differentiable `project`, which returns the nearest point, or
    give it `rows`. Its fields must be named like its arguments. They hold real arrays,
    or are static.

    Examples:
        The points with `|M x| <= 1`:

        >>> import jax
        >>> import jax.numpy as jnp
        >>> from jaxopt_suite import layers, sets
        >>> class Ellipse(sets.ConvexSet):
        ...     M: jax.Array
        ...
        ...     def rows(self, n):
        ...         return [sets.Rows(self.M, within=sets.L2Ball(1.0))]
        >>> layer = layers.ProjectionLayer(Ellipse(jnp.diag(jnp.array([1.0, 0.5]))))
        >>> print(layer(jnp.array([0.0, 5.0])).round(3) + 0)
        [0. 2.]
    """

    def rows(self, n: int) -> list[Rows]:
        """Writes the set as constraints on affine images of a vector of length n.

        By default that vector itself must be a fixed point of the set's `project`.
        """
        if not hasattr(self, "project"):
            name = type(self).__name__
            raise TypeError(f"{name} must define `project` or `rows`, got neither.")
        return [Rows(selection(np.arange(n), n), within=self)]

    def violation(self, x: ArrayLike) -> Array:
        """Returns by how much x breaks each of the set's constraints; 0 if met.

        By default there is an entry for each linear row, and one for each `within`.
        """
        (x,), parts = checks.floats(x=x), []
        for matrix, offset, lower, upper, within in checked_rows(self, len(x)):
            z = times(matrix, x).astype(x.dtype) + (0 if offset is None else offset)
            if within is not None:
                parts.append(norm(z - within.project(z))[None])
            elif lower is None and upper is None:
                parts.append(abs(z))
            else:
                parts.append(excess(z, lower, upper))
        return jnp.concatenate([x[:0], *parts])

    def _length(self) -> int | None:
        """The length of the set's vectors, if its fields fix one."""
        return None

    def _matrix_fields(self) -> list[str]:
        """The fields that the matrices of `rows` may depend on."""
        identity = type(self).rows is ConvexSet.rows
        return [] if identity else [field.name for field in dataclasses.fields(self)]

    def _check_length(self, name: str, n: int) -> None:
        if self._length() not in (None, n):
            raise ValueError(
                f"{name} must have shape ({self._length()},) to match the "
                f"{type(self).__name__}, got shape {(n,)}."
            )


def checked_rows(one: ConvexSet, n: int) -> list[Rows]:
    """Returns a set's rows, in which each `within` has the members of `Cones`."""
    found, name = one.rows(n), f"{type(one).__name__}.rows"
    checks.instance(f"the result of {name}", found, list, "a list of sets.Rows")
    for rows in found:
        checks.instance(f"each result of {name}", rows, Rows, "a sets.Rows")
        checks.shape(f"a matrix of {name}", rows.matrix, "rows", n)
        for field in ("offset", "lower", "upper"):
            if np.ndim(value := getattr(rows, field)):
                checks.shape(f"{field} in {name}", value, len(rows.matrix))
        if rows.within is not None and not (rows.lower is None and rows.upper is None):
            raise ValueError(f"{name} must give bounds or `within`, got both.")
        if rows.within is not None and not (
            isinstance(rows.within, eqx.Module) and hasattr(rows.within, "project")
        ):
            kind = type(rows.within).__name__
            raise TypeError(f"{name} needs a set with `project`, got a {kind}.")
    return [
        rows
        if isinstance(rows.within, Cones | NormBall | None)
        else rows._replace(within=Multiple(len(rows.matrix), rows.within))
        for rows in found
    ]


def excess(values: Array, lower: Array | None, upper: Array | None) -> Array:
    """Returns how far each value lies outside its bounds."""
    beyond = jnp.zeros_like(values)
    if lower is not None:
        beyond = jnp.maximum(beyond, lower - values)
    return beyond if upper is None else jnp.maximum(beyond, values - upper)


def is_empty(lower: Array | None, upper: Array | None) -> Array:
    """Returns for each interval whether it holds no real number."""
    low = jnp.asarray(-jnp.inf if lower is None else lower)
    high = jnp.asarray(jnp.inf if upper is None else upper)
    return (low > high) | (low == jnp.inf) | (high == -jnp.inf)

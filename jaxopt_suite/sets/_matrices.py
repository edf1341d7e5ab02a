"""Convex sets of matrices, with their linear oracles."""

from typing import Self

import equinox as eqx
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxopt_suite._core import checks, refuse_derivative
from jaxopt_suite._numerics import (
    assignment,
    eigh,
    lanczos_vector,
    matmul,
    maximum,
    singular_values,
    unit,
)
from jaxopt_suite.sets import _fields
from jaxopt_suite.sets._base import excess
from jaxopt_suite.sets._oracle import OracleSet


def _fixed(x: Array) -> Array:
    """Refuses derivatives, which eigenvectors lack where eigenvalues meet."""
    return refuse_derivative(x, "A spectral set has no derivative in its matrices.")


def _spectrum(x: Array, total: Array, most: Array | None) -> Array:
    """Returns the violations of symmetry, of a trace, and of the eigenvalues' range."""
    values = eigh(_fixed(x + x.T) / 2)[0]
    outside = excess(values, jnp.zeros_like(values), most).max()
    return jnp.stack([maximum(abs(x - x.T)), abs(jnp.trace(x) - total), outside])


class _SquareSet(OracleSet):
    def _least_side(self) -> int:
        return 1

    def _check(self, name: str, x: Array) -> None:
        if x.ndim != 2 or not x.shape[0] == x.shape[1] >= self._least_side():
            raise ValueError(
                f"{name} must be a square matrix of side {self._least_side()} or more "
                f"for the {type(self).__name__}, got shape {x.shape}."
            )


class BirkhoffPolytope(_SquareSet):
    """The doubly stochastic matrices, whose vertices are the permutations.

    `violation` has the rows' sums, the columns' sums, and then each entry's sign.

    Examples:
        >>> from jaxopt_suite import sets
        >>> print(sets.BirkhoffPolytope().linear_min([[1.0, 2.0], [2.0, 5.0]]))
        [[0. 1.]
         [1. 0.]]
    """

    def _vertex(self, c: Array) -> Array:
        columns = assignment(unit(lax.stop_gradient(c), None))
        return (columns[:, None] == jnp.arange(len(c))).astype(c.dtype)

    def _violation(self, x: Array) -> Array:
        sums = jnp.append(x.sum(1), x.sum(0))
        return jnp.append(abs(sums - 1), jnp.maximum(-x, 0))


class _RankOneSet(OracleSet):
    """A set whose vertices come from a top eigenvector."""

    radius: Array
    lanczos_steps: int | None = eqx.field(static=True)

    def __init__(
        self, radius: ArrayLike = 1.0, *, lanczos_steps: int | None = None
    ) -> None:
        self.radius = _fields.size("radius", radius)
        if lanczos_steps is not None:
            lanczos_steps = checks.count("lanczos_steps", lanczos_steps, 2)
        self.lanczos_steps = lanczos_steps

    def _exact(self) -> Self:
        return type(self)(self.radius)


class NuclearBall(_RankOneSet):
    """The matrices whose singular values add up to at most `radius`.

    Its vertices have rank 1. `violation` has one entry.

    Args:
        radius: The limit.
        lanczos_steps: None finds the top singular pair by a dense factorization. A
            number finds it by that many Lanczos steps, for large matrices: the point is
            then in the set, but may not be the least.

    Examples:
        >>> from jaxopt_suite import sets
        >>> best = sets.NuclearBall(2).linear_min([[-1.0, -1.0], [-1.0, -1.0]])
        >>> print(best.round(4))
        [[1. 1.]
         [1. 1.]]
    """

    __init__ = _RankOneSet.__init__  # or type checkers make one from the fields

    def _check(self, name: str, x: Array) -> None:
        if x.ndim != 2 or not x.size:
            raise ValueError(
                f"{name} must be a matrix for the NuclearBall, got shape {x.shape}."
            )

    def _vertex(self, c: Array) -> Array:
        if c.shape[0] < c.shape[1]:
            return self._vertex(c.T).T
        c = unit(_fixed(c), None)
        if self.lanczos_steps is None:
            right = eigh(matmul(c.T, c))[1][:, 0]
        else:
            right = lanczos_vector(
                lambda v: matmul(matmul(c, v), c), c[0], self.lanczos_steps
            )
        return -self.radius * jnp.outer(unit(matmul(c, right), None), right)

    def _violation(self, x: Array) -> Array:
        return excess(singular_values(_fixed(x)).sum()[None], None, self.radius)


class Spectraplex(_RankOneSet, _SquareSet):
    """The positive semidefinite matrices of trace `radius`.

    `violation` has three entries: for symmetry, the trace and the least eigenvalue.

    Args:
        radius: The trace.
        lanczos_steps: As for `NuclearBall`.

    Examples:
        >>> from jaxopt_suite import sets
        >>> print(sets.Spectraplex().linear_min([[0.0, 1.0], [1.0, 0.0]]).round(4))
        [[ 0.5 -0.5]
         [-0.5  0.5]]
    """

    __init__ = _RankOneSet.__init__  # or type checkers make one from the fields

    def _vertex(self, c: Array) -> Array:
        gain = -unit(_fixed(c + c.T), None)
        if self.lanczos_steps is None:
            vector = eigh(gain)[1][:, 0]
        else:
            vector = lanczos_vector(
                lambda v: matmul(gain, v), gain[0], self.lanczos_steps
            )
        return self.radius * jnp.outer(vector, vector)

    def _violation(self, x: Array) -> Array:
        return _spectrum(x, self.radius, None)


class Fantope(_SquareSet):
    """The symmetric matrices of trace k with eigenvalues in [0, 1].

    Its vertices are the projections of rank k. `violation` has three entries: for
    symmetry, the trace and the eigenvalues.

    Args:
        k: The rank. It is static.

    Examples:
        >>> import jax.numpy as jnp
        >>> from jaxopt_suite import sets
        >>> best = sets.Fantope(2).linear_min(jnp.diag(jnp.array([1.0, 3.0, 2.0])))
        >>> print(best.diagonal().round(4))
        [1. 0. 1.]
    """

    k: int = eqx.field(static=True)

    def __init__(self, k: int) -> None:
        self.k = checks.count("k", k, 1)

    def _least_side(self) -> int:
        return self.k

    def _vertex(self, c: Array) -> Array:
        vectors = eigh(-unit(_fixed(c + c.T), None))[1][:, : self.k]
        return matmul(vectors, vectors.T)

    def _violation(self, x: Array) -> Array:
        return _spectrum(x, jnp.asarray(self.k, x.dtype), jnp.ones((), x.dtype))

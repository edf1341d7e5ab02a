"""Sets that are known by their linear oracle."""

import abc
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jaxopt_suite._core import checks


def in_dtype(tree: Any, dtype: DTypeLike) -> Any:
    """Casts the float arrays of a set."""
    return jax.tree.map(
        lambda x: jnp.asarray(x, dtype) if eqx.is_inexact_array(x) else x, tree
    )


class OracleSet(eqx.Module):
    """A bounded convex set of arrays, on which a linear cost is easy to minimise."""

    def linear_min(self, c: ArrayLike) -> Array:
        """Returns a point v of the set with the least `sum(c * v)`, also for c = 0.

        An empty set or a non-finite c gives NaN.
        """
        return _vertex(*self._with("c", c))

    def violation(self, x: ArrayLike) -> Array:
        """Returns by how much x breaks each of the set's constraints; 0 if met."""
        return _violation(*self._with("x", x))

    @abc.abstractmethod
    def _vertex(self, c: Array) -> Array: ...

    @abc.abstractmethod
    def _violation(self, x: Array) -> Array: ...

    @abc.abstractmethod
    def _valid(self) -> Array: ...

    @abc.abstractmethod
    def _check(self, name: str, x: Array) -> None: ...

    def _exact(self) -> Self:
        """Returns this set with an oracle that does not approximate."""
        return self

    def _with(self, name: str, value: ArrayLike) -> tuple[Self, Array]:
        x = checks.real_array(name, value)
        self._check(name, x)
        dtype = checks.float_dtype(x)
        return in_dtype(self, dtype), jnp.asarray(x, dtype)


@eqx.filter_jit
def _vertex(one: OracleSet, c: Array) -> Array:
    return jnp.where(jnp.isfinite(c).all() & one._valid(), one._vertex(c), jnp.nan)


@eqx.filter_jit
def _violation(one: OracleSet, x: Array) -> Array:
    return one._violation(x)


class VectorSet(OracleSet):
    """A set of vectors."""

    def _length(self) -> int | str:
        return "n"

    def _least_length(self) -> int:
        return 1

    def _check(self, name: str, x: Array) -> None:
        kind, least = type(self).__name__, self._least_length()
        checks.shape(name, x, self._length(), because=f"to match the {kind}")
        if len(x) < least:
            raise ValueError(
                f"{name} must have at least {least} entries for the {kind}, "
                f"got shape {x.shape}."
            )

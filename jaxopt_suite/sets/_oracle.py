"""Sets that are known by their linear oracle, and oracles in closed form."""

import abc
import math
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from jaxopt_suite._core import checks, filter_jit
from jaxopt_suite._numerics import maximum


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
    def _check(self, name: str, x: Array) -> None: ...

    def _valid(self) -> Array:
        """Whether the set has a point. By default only a `radius` can deny it one."""
        return jnp.asarray(getattr(self, "radius", 0) >= 0)

    def _exact(self) -> Self:
        """Returns this set with an oracle that does not approximate."""
        return self

    def _with(self, name: str, value: ArrayLike) -> tuple[Self, Array]:
        x = checks.real_array(name, value)
        self._check(name, x)
        dtype = checks.float_dtype(x)
        return in_dtype(self, dtype), jnp.asarray(x, dtype)


@filter_jit
def _vertex(one: OracleSet, c: Array) -> Array:
    return jnp.where(jnp.isfinite(c).all() & one._valid(), one._vertex(c), jnp.nan)


@filter_jit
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


def _relative(x: Array) -> tuple[Array, Array]:
    """Returns the magnitudes over the largest, and the largest."""
    peak = lax.stop_gradient(abs(x).max())
    return abs(x) / jnp.where(peak == 0, 1, peak), peak


def _power(x: Array, exponent: float) -> Array:
    return jnp.where(x == 0, 0, jnp.where(x == 0, 1, x) ** exponent)


def p_norm(x: Array, p: float) -> Array:
    """Returns the p-norm, without overflow."""
    if p == math.inf:
        return maximum(abs(x))
    ratios, peak = _relative(x)
    return peak * _power(_power(ratios, p).sum(), 1 / p)


def ball_vertex(c: Array, radius: Array, p: float) -> Array:
    """The point of a p-norm ball around 0 at which Hoelder's inequality is tight."""
    corner = jnp.where(c == 0, 0, -jnp.sign(c) * radius)
    if p == 1:
        return jnp.where(jnp.arange(len(c)) == jnp.argmax(abs(c)), corner, 0)
    if p == math.inf:
        return corner
    sizes = _power(_relative(c)[0], 1 / (p - 1))
    length = p_norm(sizes, p)
    return corner * sizes / jnp.where(length == 0, 1, length)


def interval_vertex(c: Array, lower: Array | None, upper: Array | None) -> Array:
    """The cheaper end of each interval, or its point nearest to 0 where c is 0."""
    low = -jnp.inf if lower is None else lower
    high = jnp.inf if upper is None else upper
    nearest = jnp.clip(jnp.zeros_like(c), low, high)
    return jnp.where(c > 0, low, jnp.where(c < 0, high, nearest))

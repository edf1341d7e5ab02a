"""Sets that are known by their linear oracle, and how any set acts on a pytree."""

import abc
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jaxopt_suite._core import checks
from jaxopt_suite._numerics import flatten
from jaxopt_suite.sets._simple import SimpleSet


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


def _is_factor(node: Any) -> bool:
    return hasattr(node, "linear_min") or (
        callable(node) and not isinstance(node, eqx.Module)
    )


def refuse_class(name: str, value: Any) -> None:
    """Refuses a class that stands where a set made from it should."""
    if isinstance(value, type):
        kind = value.__name__
        raise TypeError(
            f"{name} must be a set, got the class {kind}. Call it: {kind}(...)."
        )


def check_set(name: str, value: Any) -> None:
    """Accepts whatever has a linear oracle, or is one."""
    refuse_class(name, value)
    if not (hasattr(value, "linear_min") or callable(value)):
        raise TypeError(
            f"{name} must be a set with linear_min, or a function that minimises a "
            f"linear cost, got a {type(value).__name__}."
        )


def linear_min(convex_set: Any, c: Any) -> Any:
    """Calls the oracle on a pytree. A set of vectors sees all its numbers as one."""
    if isinstance(convex_set, VectorSet | SimpleSet):
        flat, as_tree = flatten("c", c)
        return as_tree(convex_set.linear_min(flat))
    found = getattr(convex_set, "linear_min", convex_set)(c)
    checks.same_shapes("The result of convex_set", found, "its argument", c)
    return found


def violation(convex_set: Any, x: Any) -> Array:
    """Returns a pytree's violations as one vector, or inf if the set cannot tell."""
    if not hasattr(convex_set, "violation"):
        return jnp.full(1, jnp.inf, flatten("x", x)[0].dtype)
    if isinstance(convex_set, VectorSet | SimpleSet):
        x = flatten("x", x)[0]
    return flatten("violation's result", convex_set.violation(x))[0]


def exact(convex_set: Any) -> Any:
    """Returns the set with exact oracles in place of iterative ones."""

    def is_ours(node: Any) -> bool:
        return isinstance(node, OracleSet)

    return jax.tree.map(
        lambda x: x._exact() if is_ours(x) else x, convex_set, is_leaf=is_ours
    )


class Product(eqx.Module):
    """The pytrees whose parts each lie in a set of their own.

    Args:
        factors: A pytree of sets or oracle functions, with the structure of the points
            or a prefix of it. A set of vectors takes all numbers of its part as one.

    Examples:
        >>> import jax.numpy as jnp
        >>> from jaxopt_suite import sets
        >>> both = sets.Product({"w": sets.Simplex(), "b": sets.Box(-1, 1)})
        >>> best = both.linear_min({"w": jnp.array([2.0, 1.0]), "b": jnp.array(3.0)})
        >>> print(best["w"], best["b"])
        [0. 1.] -1.0
    """

    factors: Any

    def __init__(self, factors: Any) -> None:
        for factor in jax.tree.leaves(factors, is_leaf=_is_factor):
            check_set("Each of factors", factor)
        self.factors = factors

    def _map(self, fn: Any, name: str, tree: Any) -> Any:
        factors, structure = jax.tree.flatten(self.factors, is_leaf=_is_factor)
        try:
            parts = structure.flatten_up_to(tree)
        except ValueError:
            raise ValueError(
                f"{name} must have the structure of the Product's factors, "
                f"{structure}, got {jax.tree.structure(tree)}."
            ) from None
        return structure.unflatten(map(fn, factors, parts))

    def linear_min(self, c: Any) -> Any:
        """Returns the pytree of each factor's `linear_min`."""
        return self._map(linear_min, "c", c)

    def violation(self, x: Any) -> Any:
        """Returns the pytree of each factor's `violation`; inf for a bare oracle."""
        return self._map(violation, "x", x)

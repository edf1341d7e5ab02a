"""How any set, or an oracle function, acts on a pytree."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array

from jaxopt_suite._core import checks, flatten
from jaxopt_suite.sets._oracle import OracleSet, VectorSet
from jaxopt_suite.sets._simple import SimpleSet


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

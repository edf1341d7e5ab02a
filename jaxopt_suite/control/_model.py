"""What the SQP needs to know of a problem, whatever its structure.

    minimize f(x)  subject to  lower <= c(x) <= upper

x and c are flat. Bounds on x are rows of c too.
"""

import abc
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array


class Subproblem(NamedTuple):
    """The vectors of a step's QP: each row costs `penalty` for a unit of violation."""

    lower: Array
    upper: Array
    penalty: Array
    y: Array  # a guess of the multipliers
    error: Array  # the relative error of that guess, with the step 0
    accuracy: Array  # the relative error to reach
    force: Array  # the size of the gradients, which both are relative to


class Quadratic(eqx.Module):
    """The gradient g, the Lagrangian's Hessian H and the Jacobian J at a point."""

    gradient: Array
    hessian: Array

    @abc.abstractmethod
    def curve(self, d: Array) -> Array:
        """Returns H d."""

    @abc.abstractmethod
    def rows(self, d: Array) -> Array:
        """Returns J d."""

    @abc.abstractmethod
    def columns(self, y: Array) -> Array:
        """Returns J' y."""

    @abc.abstractmethod
    def stiffened(self, shift: Array, weights: Array) -> Self:
        """Adds `shift I + J' diag(weights) J` to H."""

    @abc.abstractmethod
    def is_convex(self) -> Array:
        """Returns whether H is definite where the `exact` rows allow a step."""

    def map_entries(self, fn: Callable[[Array], Array]) -> Self:
        """Applies a function, which must keep 0, to the entries."""
        return jax.tree.map(fn, self)


class Model(NamedTuple):
    """A problem. Its functions close over the user's data."""

    evaluate: Callable[[Array], tuple[Array, Array]]  # x -> f, c
    expand: Callable[[Array, Array], Quadratic]  # x, y
    solve: Callable[..., tuple[Array, Array, Array]]  # a Quadratic and a Subproblem
    lower: Array  # -> the step, the multipliers and the number of inner steps
    upper: Array
    soft: Array  # the rows that a step may break at a price
    exact: Array  # the equalities that `solve` eliminates
    lb: Array  # of x, which is never evaluated outside its bounds
    ub: Array
    unused: Array  # the entries of x that nothing depends on
    budget: int | None = None  # the steps after which `solve` may give up with no step


def slope_fn(fn: Callable[[Array], tuple[Array, ...]], *multipliers: Array) -> Any:
    """Returns `x -> (the Lagrangian's gradient, fn(x))`, for a value and its rows."""

    def lagrangian(x: Array) -> tuple[Array, tuple[Array, ...]]:
        outputs = fn(x)
        pairs = zip(multipliers, outputs[1:], strict=True)
        return outputs[0] + sum((y * rows).sum() for y, rows in pairs), outputs

    return jax.grad(lagrangian, has_aux=True)


def violation(model: Model, rows: Array) -> Array:
    """How far each row lies outside its interval."""
    return abs(rows - jnp.clip(rows, model.lower, model.upper))

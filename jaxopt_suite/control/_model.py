"""What the SQP needs to know of a problem, whatever its structure.

    minimize f(x)  subject to  lower <= c(x) <= upper

x and c are flat. Bounds on x are rows of c too.
"""

import abc
import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array


class RowScales(NamedTuple):
    """The typical sizes of each row. See `_scaling`."""

    norm: Array  # what it changes by, over the variables' lengths
    cost: Array  # what the objective's terms then change by
    curvature: Array  # and the Hessian's term


class Subproblem(NamedTuple):
    """The vectors of a step's QP: each row costs `penalty` for a unit of violation."""

    lower: Array
    upper: Array
    penalty: Array
    y: Array  # a guess of the multipliers
    error: Array  # the relative error of that guess, with the step 0
    accuracy: Array  # the relative error to reach
    length: Array  # of each variable
    cost: Array  # of each variable, which the errors are relative to
    row_scales: RowScales


class Quadratic(eqx.Module):
    """The gradient g, the Lagrangian's Hessian H and the Jacobian J at a point."""

    gradient: Array
    hessian: Array
    staged: ClassVar[bool] = False  # whether it is a control problem's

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
        """Adds `diag(shift) + J' diag(weights) J` to H."""

    @abc.abstractmethod
    def diagonal(self) -> Array:
        """Returns the magnitudes on H's diagonal."""

    @abc.abstractmethod
    def factor(self) -> tuple[Any, Array]:
        """Factors H where the `exact` rows allow a step, and says if it is definite."""

    @abc.abstractmethod
    def solve(self, factors: Any, slope: Array, offsets: Array) -> tuple[Array, Array]:
        """Solves `H d + J' y = -slope`, with `J d = -offsets` on the `exact` rows.

        Returns d and y, which is 0 on the other rows.
        """

    @abc.abstractmethod
    def pooled_matrices(self, used: Array) -> tuple[Array, Array]:
        """Returns the magnitudes of H and of J's used rows, pooled as by `pool`."""

    def pool(self, values: Array) -> Array:
        """Keeps the largest value of each group of variables that share a unit."""
        return values

    def unpool(self, values: Array) -> Array:
        """Gives each variable the value of its group."""
        return values

    def pool_rows(self, values: Array) -> Array:
        """The same as `pool`, for rows."""
        return values

    def variation(self, x: Array) -> Array:
        """Gives each variable the range of x within its group."""
        return jnp.zeros_like(x)

    def without_gradient(self) -> Self:
        """Sets g to 0."""
        return dataclasses.replace(self, gradient=jnp.zeros_like(self.gradient))

    def blank_factors(self) -> Any:
        """Returns zeros like the factors, to start a loop with."""
        shapes = jax.eval_shape(lambda: self.factor()[0])
        return jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), shapes)

    def map_entries(self, fn: Callable[[Array], Array]) -> Self:
        """Applies a function, which must keep 0, to the entries."""
        return jax.tree.map(fn, self)


class Model(NamedTuple):
    """A problem. Its functions close over the user's data."""

    evaluate: Callable[[Array], tuple[Array, Array]]  # x -> f, c
    expand: Callable[[Array, Array, Array], Quadratic]  # x, y, the weight of f in H
    solve: Callable[..., tuple[Array, Array, Array]]  # a Quadratic and a Subproblem
    lower: Array  # -> the step, the multipliers and the number of inner steps
    upper: Array
    soft: Array  # the rows that a step may break at a price
    exact: Array  # the equalities that `solve` eliminates
    lb: Array  # of x, which is never evaluated outside its bounds
    ub: Array
    unused: Array  # the entries of x that nothing depends on
    budget: int | None = None  # the steps after which `solve` may give up with no step


def slope_fn(fn: Callable[[Array], tuple[Array, ...]], *multipliers: Any) -> Any:
    """Returns `x -> (the Lagrangian's gradient, fn(x))`. Each output has a weight."""

    def lagrangian(x: Array) -> tuple[Array, tuple[Array, ...]]:
        outputs = fn(x)
        pairs = zip(multipliers, outputs, strict=True)
        return jnp.asarray(sum((y * rows).sum() for y, rows in pairs)), outputs

    return jax.grad(lagrangian, has_aux=True)


def violation(model: Model, rows: Array) -> Array:
    """How far each row lies outside its interval."""
    return abs(rows - jnp.clip(rows, model.lower, model.upper))

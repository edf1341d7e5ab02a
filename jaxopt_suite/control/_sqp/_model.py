"""What the SQP needs to know of a problem, whatever its structure.

    minimize f(x)  subject to  lower <= c(x) <= upper

x and c are flat. An entry of c is a row, and bounds on x are rows too.
"""

import abc
import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array

from jaxopt_suite._core import FALSE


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
    cost_unit: Any = None  # of each variable's block, for a method that needs scaling


class KKTSystem(NamedTuple):
    """The Jacobian of the optimality conditions, and the size of each equation."""

    quadratic: Any
    active: Array
    unused: Array
    dual_scale: Array
    row_scale: Array
    regularization: Array  # of each scaled row, which makes dependent ones solvable


class Quadratic(eqx.Module):
    """The gradient g, the Lagrangian's Hessian H and the Jacobian J at a point."""

    gradient: Array
    hessian: Array
    staged: ClassVar[bool] = False  # whether it is a control problem's
    # Solves a `KKTSystem` by its structure, where a dense factorization would not do.
    solve_kkt: ClassVar[Callable[..., Array] | None] = None

    @abc.abstractmethod
    def hvp(self, d: Array) -> Array:
        """Returns H d."""

    @abc.abstractmethod
    def jvp(self, d: Array) -> Array:
        """Returns J d."""

    @abc.abstractmethod
    def vjp(self, y: Array) -> Array:
        """Returns J' y."""

    @abc.abstractmethod
    def regularized(self, shift: Array, weights: Array) -> Self:
        """Adds `diag(shift) + J' diag(weights) J` to H."""

    @abc.abstractmethod
    def diagonal(self) -> Array:
        """Returns the magnitudes on H's diagonal."""

    @abc.abstractmethod
    def factor(self) -> tuple[Any, Array]:
        """Factors H where the `exact` rows allow a step, and says if it is definite."""

    @abc.abstractmethod
    def solve(self, factors: Any, g: Array, offsets: Array) -> tuple[Array, Array]:
        """Solves `H d + J' y = -g`, with `J d = -offsets` on the `exact` rows.

        Returns d and y, which is 0 on the other rows.
        """

    @abc.abstractmethod
    def pooled_matrices(self, used: Array) -> tuple[Array, Array]:
        """Returns the magnitudes of H and of J's used rows, pooled as by `pool`."""

    def pool(self, values: Array) -> Array:
        """Keeps the largest value of each group of variables that share a unit."""
        return values

    def unpool(self, values: Array) -> Array:
        """Returns for each variable the value of its group."""
        return values

    def pool_rows(self, values: Array) -> Array:
        """The same as `pool`, for rows."""
        return values

    def variation(self, x: Array) -> Array:
        """Returns for each variable the range of x within its group."""
        return jnp.zeros_like(x)

    @property
    def reach(self) -> float:
        """By how much a multiplier may exceed what its own variables' costs suggest."""
        return 1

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

    @property
    def absolute(self) -> Self:
        """The magnitudes of the entries, whose products add up terms."""
        return self.map_entries(abs)

    @property
    def squared(self) -> Self:
        """The squares of the entries."""
        return self.map_entries(jnp.square)


class Trial(NamedTuple):
    """A point with f and c."""

    x: Array
    value: Array
    c: Array


class Iterate(NamedTuple):
    """A point with multipliers and derivatives too."""

    x: Array
    y: Array
    value: Array
    c: Array
    quadratic: Quadratic


class Model(NamedTuple):
    """A problem. Its functions close over the user's data."""

    evaluate: Callable[[Array], tuple[Array, Array]]  # x -> f, c
    expand: Callable[[Array, Array, Array], Quadratic]  # x, y, the weight of f in H
    solve: Callable[[Any, Subproblem], tuple[Array, Array, Array]]  # -> d, y, steps
    by_kind: Callable[[Array], Any]  # a number for each row -> the user's form
    multiplier_fields: Callable[[Array], dict[str, Any]]  # y -> those of the solution
    lower: Array
    upper: Array
    soft: Array  # the rows that a step may violate at a penalty
    exact: Array  # the equalities that `solve` eliminates
    lb: Array  # of x, which is never evaluated outside its bounds
    ub: Array
    unused: Array  # the entries of x that nothing depends on
    budget: int | None = None  # the steps after which `solve` may end with no step
    any_point: Array | bool = False  # whether the first feasible iterate will do
    price: Array | None = None  # of each row's violation: see `_soft_rows`
    stated: tuple[Array, Array] | None = None  # the bounds, also of rows with no price
    sample: Any = None  # one of the QPs so far, if they are recorded
    record: Callable[[Any, Any, Subproblem], Any] = lambda sample, *_: sample

    @property
    def priced(self) -> Array:
        """Which rows a solution may violate."""
        return FALSE if self.price is None else self.price < jnp.inf

    def price_or(self, penalty: Array) -> Array:
        """Returns the penalties with the price of each row that has one."""
        if self.price is None:
            return penalty
        return jnp.where(self.priced, self.price, penalty)

    def cost_of(self, violation: Array) -> Array | int:
        """Returns the price of a violation."""
        if self.price is None:
            return 0
        return (jnp.where(self.priced, self.price, 0) * violation).sum()

    def excess(self, c: Array) -> Array:
        """The signed violation of each row, as the user stated it."""
        return c - jnp.clip(c, *self.stated or (self.lower, self.upper))

    @property
    def equality(self) -> Array:
        """Which rows are equalities."""
        return self.lower == self.upper

    def trial(self, x: Array) -> Trial:
        """Evaluates the nearest point within the bounds."""
        x = jnp.clip(x, self.lb, self.ub)
        return Trial(x, *self.evaluate(x))

    def gradient_fn(self, y: Array) -> Callable[[Array], Array]:
        """Returns the Lagrangian's gradient as a function of x."""
        return lambda x: lagrangian_grad(self.evaluate, 1, y)(x)[0]

    def bound(self, y: Array) -> Array:
        """The bound that each multiplier belongs to, by its sign."""
        return jnp.where(y > 0, self.upper, self.lower)

    def slacks(self, c: Array) -> tuple[Array, Array]:
        """The distances to the upper bounds and to the lower ones."""
        return self.upper - c, c - self.lower

    def slack(self, c: Array, y: Array) -> Array:
        """The slack that is complementary to each multiplier."""
        return jnp.where(y == 0, 0, jnp.maximum(jnp.where(y > 0, *self.slacks(c)), 0))

    def violation(self, c: Array) -> Array:
        """How far each row lies outside its interval."""
        return abs(c - jnp.clip(c, self.lower, self.upper))


def lagrangian_grad(fn: Callable[[Array], tuple[Array, ...]], *weights: Any) -> Any:
    """Returns `x -> (the Lagrangian's gradient, fn(x))`. Each output has a weight."""

    def lagrangian(x: Array) -> tuple[Array, tuple[Array, ...]]:
        outputs = fn(x)
        pairs = zip(weights, outputs, strict=True)
        return jnp.asarray(sum((y * c).sum() for y, c in pairs)), outputs

    return jax.grad(lagrangian, has_aux=True)

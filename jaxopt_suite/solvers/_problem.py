"""A user's objective and settings, as the iterations on flat vectors see them."""

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array

from jaxopt_suite._core import (
    Solution,
    Status,
    checks,
    envelope,
    first_status,
    implicit_root,
)
from jaxopt_suite._numerics import matmul


class Problem(NamedTuple):
    """An objective on a pytree, as one on a vector."""

    f: Callable[..., Any]
    args: tuple[Any, ...]
    as_tree: Callable[[Array], Any]
    rest: Any

    def whole(self, x: Array) -> Any:
        """Returns the user's form of a point."""
        return eqx.combine(self.as_tree(x), self.rest)

    def __call__(self, x: Array) -> Array:
        value = checks.objective("f", self.f(self.whole(x), *self.args))
        return jnp.asarray(value, x.dtype)


def minibatch(
    sample_fn: Callable[..., Any] | None, args: tuple[Any, ...], key: Any, index: Any
) -> tuple[Any, ...]:
    """Returns the `args` of one step: a sample if there is a `sample_fn`, else all."""
    if sample_fn is None:
        return args
    batch = sample_fn(jax.random.fold_in(key, index), *args)
    checks.instance("the result of sample_fn", batch, tuple, "a tuple")
    return batch


def like_start(name: str, point: Any, x0: Any) -> Any:
    """Accepts the unknowns of a warm start, and returns them in the dtype of x0."""
    unknowns = checks.parameters(name, point, jax.tree.leaves(x0)[0].dtype)[0]
    checks.same_shapes(name, unknowns, "x0", x0)
    return unknowns


def settings_status(not_negative: tuple[Array, ...], *positive: Array | None) -> Array:
    """Returns the status that traced settings call for."""
    given = [x for x in positive if x is not None]
    numbers = jnp.stack([*not_negative, *given])
    invalid = (numbers < 0).any() | (numbers[len(not_negative) :] == 0).any()
    return first_status(
        (~jnp.isfinite(numbers).all(), Status.NON_FINITE),
        (invalid, Status.INVALID_INPUT),
    )


def is_valid(found: Solution) -> Array:
    """Whether a solve met neither non-finite nor invalid data."""
    return (found.status != Status.NON_FINITE) & (found.status != Status.INVALID_INPUT)


def implicit_minimum(
    objective: Callable[[Array], Array],
    found: Solution,
    linear_solver: Any,
    basis: Array,
) -> Array:
    """Returns an unconstrained minimiser, with its derivative.

    The Hessian is taken along the columns of `basis`, which may be given as a diagonal.
    Where it is well conditioned in them, the derivative loses half as many digits as
    in the unknowns themselves. A column of zeros makes the derivative NaN.
    """
    basis = jnp.where(jnp.isfinite(basis), basis, 0)

    def moved(y: Array) -> Array:
        return found.x + (basis * y if basis.ndim == 1 else matmul(basis, y))

    y = implicit_root(
        jax.grad(lambda y: objective(moved(y))),
        0 * jnp.nan_to_num(found.x),  # zeros, but batched as their derivative is
        valid=is_valid(found),
        linear_solver=linear_solver,
        definite=True,
    )
    return moved(y)


def at_minimum(
    problem: Problem,
    found: Solution,
    linear_solver: Any,
    basis: Array | None = None,
    isolated: Array | bool = True,
) -> tuple[Any, Array]:
    """Returns an unconstrained minimiser and its value, with their derivatives.

    That of x is NaN unless `isolated`, which is computed only for a derivative.
    """
    factor = jnp.where(isolated, 1, jnp.nan)
    basis = jnp.ones_like(found.x) if basis is None else basis
    x = implicit_minimum(lambda x: factor * problem(x), found, linear_solver, basis)
    return problem.whole(x), envelope(problem, x, valid=is_valid(found))

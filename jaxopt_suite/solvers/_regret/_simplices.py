"""Minimisation over a product of simplices, and its measure of optimality."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, Float, PyTree

from jaxopt_suite._core import Objective, checks, solve
from jaxopt_suite.solvers._regret._method import (
    RegretMatching,
    RegretSolution,
    Simplices,
    simplex_gaps,
)

if TYPE_CHECKING:
    import lineax as lx


def _checked_mask(name: str, tree: Any, mask: Any) -> Any:
    """Checks a point and its mask, and returns the mask."""
    for leaf in jax.tree.leaves(tree):
        if leaf.ndim == 0 or leaf.shape[-1] == 0:
            raise ValueError(
                f"{name} must hold arrays with a simplex as the last axis, got a leaf "
                f"of shape {leaf.shape}. A list of numbers is a pytree of scalars."
            )
    if mask is not None:
        mask = jax.tree.map(lambda leaf: checks.boolean_array("mask", leaf), mask)
        checks.same_shapes("mask", mask, name, tree)
    return mask


def kkt_gap(
    gradient: PyTree[ArrayLike],
    x: PyTree[ArrayLike],
    *,
    mask: PyTree[ArrayLike] | None = None,
) -> Float[Array, ""]:
    """Returns the sum over simplices of `<gradient, x> - min(gradient)`.

    It is 0 exactly at a KKT point, which in a game is a Nash equilibrium. For a convex
    loss it bounds the distance from the least value.

    Args:
        gradient: The gradient of the loss at x.
        x: A pytree, in which the last axis of each leaf is a point of a simplex.
        mask: Booleans shaped like x, false for entries that do not exist.

    Examples:
        >>> import jax.numpy as jnp
        >>> from jaxopt_suite import solvers
        >>> print(solvers.kkt_gap(jnp.array([1.0, 3.0]), jnp.array([0.75, 0.25])))
        0.5
    """
    x = checks.parameters("x", x)[0]
    points, mask = jax.tree.leaves(x), _checked_mask("x", x, mask)
    gradient = checks.parameters("gradient", gradient, points[0].dtype)[0]
    checks.same_shapes("gradient", gradient, "x", x)
    allowed = [True] * len(points) if mask is None else jax.tree.leaves(mask)
    points = [jnp.where(m, point, 0) for m, point in zip(allowed, points, strict=True)]
    return simplex_gaps(points, jax.tree.leaves(gradient), allowed).sum()


def minimize_on_simplices(
    f: Callable[..., Any],
    x0: PyTree[ArrayLike],
    *,
    args: tuple[Any, ...] = (),
    mask: PyTree[ArrayLike] | None = None,
    alternating: bool = True,
    plus: bool = True,
    predictive: bool = False,
    discount: ArrayLike = 0.0,
    initial_regret: ArrayLike = 0.0,
    lazy_gap: ArrayLike = 0.0,
    rtol: ArrayLike | None = None,
    atol: ArrayLike | None = None,
    max_steps: int = 10_000,
    init: RegretSolution | None = None,
    linear_solver: "lx.AbstractLinearSolver | None" = None,
    history: bool = False,
    progress: bool = False,
) -> RegretSolution:
    """Finds a KKT point of a smooth function on simplices, by regret matching.

    It needs no step size and no projection. With g a simplex's part of the gradient::

        r <- (1 - discount) * r + <x, g> - g,  and with plus  r <- max(r, 0)
        x <- max(r, 0) / sum(max(r, 0)),  unless that sum is 0

    The status is `SOLVED` when `kkt_gap` is at most `atol` plus `rtol` times a scale:
    `abs(f)` plus a hundredth of the largest gap after the start or, if that is less,
    the gap near the uniform point. Each simplex's own gap must also be at most `atol`
    plus `rtol` times how far its played actions' losses differ as their weights change.
    If f is convex, the gap bounds the distance from its least value. If not, a KKT
    point may be a saddle or a maximum, as the uniform point of a symmetric problem is.

    Derivatives of `x` and `value` are implicit. Those of `x` need an isolated solution.

    Args:
        f: The objective, `f(x, *args)`. Iterates have exact zeros, where its gradient
            must be finite.
        x0: The start: a pytree in which the last axis of each leaf is a simplex, so
            leaves may differ in size. Negative entries are dropped and the others
            scaled to a sum of 1; zeros give the uniform point.
        args: More arguments for `f`.
        mask: Booleans shaped like `x0`, false for entries that must stay 0.
        alternating: Whether simplices move in turn, at one gradient each. Otherwise a
            step moves all on one gradient, which suits many simplices.
        plus: Whether negative regrets are forgotten (RM+). Plain regret matching can
            take exponentially long.
        predictive: Whether to play as if the last round were to come again.
        discount: The fraction of the regrets that each round drops. It speeds up
            multilinear problems, and can keep others from converging.
        initial_regret: Starts the regrets at this multiple of `x0`, in the units of f.
            With 0, the first step forgets the start.
        lazy_gap: A simplex whose own gap is below this does not move. Keep it under the
            tolerance divided by the number of simplices.
        rtol: The relative tolerance. None is the root of the dtype's precision.
        atol: The absolute tolerance. None is 0.
        max_steps: The limit on rounds, in each of which every simplex moves once.
        init: An earlier solution, whose point and regrets to go on from.
        linear_solver: A lineax solver for the unsymmetric system in derivatives. None
            is a dense LU factorization.
        history: Whether to record the value and the gap at each step.
        progress: Whether to show a bar.

    Returns:
        A `RegretSolution`.

    Examples:
        >>> import jax.numpy as jnp
        >>> from jaxopt_suite import solvers
        >>> def f(x, target):
        ...     return ((x - target) ** 2).sum()
        >>> target = jnp.array([1.0, 0.5, -1.0])
        >>> found = solvers.minimize_on_simplices(f, jnp.ones(3), args=(target,))
        >>> print(found.check().x.round(2))
        [0.75 0.25 0.  ]

    References:
        Anagnostides et al., "Convergence of Regret Matching in Potential Games and
        Constrained Optimization", arXiv 2510.17067.
    """
    objective = Objective(f, x0, args)
    problem = Simplices(objective, _checked_mask("x0", objective.unknowns, mask))
    method = RegretMatching(
        rtol,
        atol,
        alternating,
        plus,
        predictive,
        discount,
        initial_regret,
        lazy_gap,
        linear_solver,
    )
    return solve(method, problem, init, max_steps, history, progress)

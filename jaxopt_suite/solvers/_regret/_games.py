"""Equilibria of games that are given by a table of payoffs."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array

from jaxopt_suite._core import Objective, checks, solve
from jaxopt_suite._numerics import matmul
from jaxopt_suite.solvers._regret._method import (
    RegretMatching,
    RegretSolution,
    Simplices,
)


def _table(name: str, value: Any) -> Array:
    table = checks.real_array(name, value)
    if table.ndim == 0 or table.size == 0:
        raise ValueError(
            f"{name} must have an axis for each player, and an action on each, got "
            f"shape {table.shape}."
        )
    return jnp.asarray(table, checks.float_dtype(table))


def _strategies(x0: Any, table: Array) -> tuple[Array, ...]:
    if x0 is None:
        return tuple(jnp.ones(count, table.dtype) for count in table.shape)
    checks.instance("x0", x0, tuple | list, "a tuple with a strategy for each player")
    x0 = tuple(jnp.asarray(checks.real_array("x0", x), table.dtype) for x in x0)
    checks.same_shapes("x0", x0, "the players' actions", _strategies(None, table))
    return x0


def _expected_payoff(strategies: tuple[Array, ...], table: Array) -> Array:
    for strategy in reversed(strategies):
        table = matmul(table, strategy)
    return table


def solve_potential_game(
    potential: ArrayLike,
    x0: Sequence[ArrayLike] | None = None,
    *,
    alternating: bool = True,
    plus: bool = True,
    discount: ArrayLike = 0.0,
    lazy_gap: ArrayLike = 0.0,
    rtol: ArrayLike | None = None,
    atol: ArrayLike | None = None,
    max_steps: int = 10_000,
    init: RegretSolution | None = None,
    history: bool = False,
    progress: bool = False,
) -> RegretSolution:
    """Finds a Nash equilibrium of a game in which all players maximise one table.

    This is `minimize_on_simplices` for the negated expected potential. The equilibrium
    need not be the best one; `vmap` over starts to see others.

    Args:
        potential: The shared payoff, with one axis of actions for each player.
        x0: The first strategies, one vector for each player. None is uniform play.
        alternating: Whether players move in turn, or all at once.
        plus: Whether negative regrets are forgotten (RM+).
        discount: The fraction of the regrets that is dropped in each round.
        lazy_gap: A player who can gain less than this does not move.
        rtol: The tolerance on the sum of what the players could gain by deviating,
            relative to the scale in `minimize_on_simplices`. None is the root of the
            dtype's precision.
        atol: The absolute tolerance. None is 0.
        max_steps: The limit on rounds.
        init: An earlier solution, whose strategies and regrets to go on from.
        history: Whether to record the payoff and the gap in each round.
        progress: Whether to show a bar.

    Returns:
        A `RegretSolution`: x is a tuple of strategies, and `value` the payoff.

    Examples:
        >>> from jaxopt_suite import solvers
        >>> found = solvers.solve_potential_game([[1, 0, 0], [0, 0, 3]]).check()
        >>> print(*found.x, found.value)
        [0. 1.] [0. 0. 1.] 3.0

    References:
        Anagnostides et al., "Convergence of Regret Matching in Potential Games and
        Constrained Optimization", arXiv 2510.17067.
    """
    table = _table("potential", potential)
    f = Objective(_expected_payoff, _strategies(x0, table), (table,))
    game = Simplices(f, maximizers=tuple(range(table.ndim)))
    method = RegretMatching(
        rtol, atol, alternating, plus, discount=discount, lazy_gap=lazy_gap
    )
    return solve(method, game, init, max_steps, history, progress)


def solve_zero_sum_game(
    payoff: ArrayLike,
    *,
    rtol: ArrayLike | None = None,
    atol: ArrayLike | None = None,
    max_steps: int = 100_000,
    init: RegretSolution | None = None,
    history: bool = False,
    progress: bool = False,
) -> RegretSolution:
    """Finds strategies that attain `max_x min_y x @ payoff @ y`.

    The players alternate under predictive RM+. Their last strategies may cycle in such
    a game, so the answer is the mean in which round t has the weight t^2. Its
    `residual` is the duality gap, which bounds the error of `value`.

    Args:
        payoff: What the column player pays the row player, (rows, columns).
        rtol: The tolerance on the gap, relative to `abs(value)` plus a tenth of the
            largest gap after the start, and to the spread of the played actions'
            payoffs. None is the root of the dtype's precision.
        atol: The absolute tolerance. None is 0.
        max_steps: The limit on rounds.
        init: An earlier solution, whose strategies and regrets to go on from.
        history: Whether to record the payoff and the gap in each round.
        progress: Whether to show a bar.

    Returns:
        A `RegretSolution`: x is the pair of strategies, and `value` the payoff.

    Examples:
        >>> from jaxopt_suite import solvers
        >>> found = solvers.solve_zero_sum_game([[3, 0], [0, 1]]).check()
        >>> print(found.x[0].round(2), f"{found.value:.2f}")
        [0.25 0.75] 0.75
    """
    table = _table("payoff", payoff)
    checks.shape("payoff", table, "rows", "columns")
    f = Objective(_expected_payoff, _strategies(None, table), (table,))
    method = RegretMatching(rtol, atol, predictive=True, averaged=True)
    return solve(
        method, Simplices(f, maximizers=(0,)), init, max_steps, history, progress
    )

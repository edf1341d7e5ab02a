"""Regret matching until the KKT gap closes, for an objective or a game.

Anagnostides et al., "Convergence of Regret Matching in Potential Games and Constrained
Optimization", arXiv 2510.17067.

Each simplex has a point x and regrets r. With g its part of the gradient, a round is

    r <- (1 - discount) r + <x, g> - g,    and for RM+  r <- max(r, 0),
    x <- max(r, 0) / sum(max(r, 0)).

That is `RegretMatching.move`, through `_numerics/_regret.py`, which the optimizer
`scale_by_regret_matching` shares.
"""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike
from jaxtyping import Array, Float, PyTree

from jaxopt_suite._core import (
    Method,
    Objective,
    Optimality,
    Report,
    Solution,
    Status,
    checks,
    first_status,
    fori_loop,
    grad,
    only_if,
    settings,
    solve,
    stop_gradient,
)
from jaxopt_suite._numerics import (
    RegretRule,
    advantages,
    matmul,
    maximum,
    probes,
    proportional,
)

if TYPE_CHECKING:
    import lineax as lx

Blocks = list[Array]  # each of shape (simplices, actions)

# The gap is relative to abs(f) plus the largest gap so far over these. A zero-sum game
# often has the value 0, and its mean strategies converge more slowly.
_GAP_DIVISOR, _AVERAGED_GAP_DIVISOR = 100, 10


class RegretSolution(Solution):
    """What regret matching returns. Its `residual` is the KKT gap at `x`.

    Attributes:
        regrets: The method's state, shaped like x, from which `init` goes on.
        cce_gap: The most that one block would have gained in a round, on average, by
            always playing one action. After simultaneous play, the rounds of this call
            form a coarse correlated equilibrium to within it.
    """

    regrets: PyTree[Array]
    cce_gap: Float[Array, "*batch"]
    _widest: Float[Array, "*batch"]


class _Player(NamedTuple):
    """Some simplices."""

    x: Array
    regrets: Array
    totals: Array  # the sums of the advantages, never clipped or discounted


class _State(NamedTuple):
    players: list[_Player]
    answer: Blocks
    gradient: Blocks  # at the answer
    rounds: Array
    largest_gap: Array  # after the start
    central_gap: Array  # near the uniform point


class _Iterate(NamedTuple):
    """What is kept of the best round."""

    x: Blocks
    regrets: Blocks
    cce_gap: Array
    largest_gap: Array
    spreads: Blocks


class RegretMatching(Method):
    """The method. `minimize_on_simplices` describes its settings."""

    name, solution, resumes = "regret matching", RegretSolution, RegretSolution

    rtol: settings.Real = settings.rtol()
    atol: settings.Real = settings.atol()
    alternating: bool = settings.flag(default=True)
    plus: bool = settings.flag(default=True)
    predictive: bool = settings.flag(default=False)
    discount: settings.Real = settings.real(0, 1, default=0.0)
    initial_regret: settings.Real = settings.real(default=0.0)
    lazy_gap: settings.Real = settings.real(default=0.0)
    linear_solver: Any = settings.linear_solver(default=None)
    averaged: bool = False  # whether the answer is a mean of the iterates

    def move(self, player: _Player, gradient: Array, allowed: Array) -> _Player:
        """Plays one round."""
        gains = advantages(player.x, gradient, allowed)
        rule = RegretRule(self.plus, self.predictive, self.discount)
        x, regrets = rule.step(player.x, player.regrets, gains)
        lazy = gains.max(-1, keepdims=True, initial=0) < self.lazy_gap
        x = jnp.where(lazy, player.x, x)
        regrets = jnp.where(lazy, player.regrets, regrets)
        return _Player(x, regrets, player.totals + gains)

    def step(self, problem: "Simplices", state: _State) -> _State:
        players = list(state.players)
        for i, player in enumerate(players):
            known = not self.averaged and i == 0 and len(player.x) == 1
            if self.alternating and not known:
                players[i] = self._in_turn(problem, players, i)
            else:
                players[i] = self.move(player, state.gradient[i], problem.allowed[i])
        answer = [player.x for player in players]
        if self.averaged:
            answer = _quadratic_mean(state, answer)
        gradient = problem.gradient(answer)
        gap = simplex_gaps(answer, gradient, problem.allowed).sum()
        largest_gap = jnp.fmax(state.largest_gap, gap)
        return _State(
            players, answer, gradient, state.rounds + 1, largest_gap, state.central_gap
        )

    def _in_turn(self, problem: "Simplices", players: list[_Player], i: int) -> _Player:
        """Moves the simplices of one leaf one by one, each on a fresh gradient."""
        x = [player.x for player in players]

        def visit(row: Any, player: _Player) -> _Player:
            gradient = problem.gradient([*x[:i], player.x, *x[i + 1 :]])[i]
            one = _Player(*(a[row] for a in player))
            moved = self.move(one, gradient[row], problem.allowed[i][row])
            return jax.tree.map(lambda a, b: a.at[row].set(b), player, moved)

        if len(x[i]) <= 1:
            return visit(0, players[i]) if len(x[i]) else players[i]
        return fori_loop(0, len(x[i]), visit, players[i])

    def init(
        self, problem: "Simplices", x: Blocks, warm: RegretSolution | None
    ) -> _State:
        first, allowed = problem.feasible(problem.unknowns), problem.allowed
        regrets = [self.initial_regret * a for a in x]
        largest_gap = jnp.zeros((), problem.dtype)
        if warm is not None:
            pairs = zip(allowed, problem.blocks(warm.regrets), strict=True)
            regrets, largest_gap = [jnp.where(m, r, 0) for m, r in pairs], warm._widest
        # Both points lie well inside, where even a logarithm has a moderate gradient.
        uniform = problem.feasible(list(map(jnp.zeros_like, x)))
        inside = [
            jnp.stack([u, (u + a) / 2]) for u, a in zip(uniform, first, strict=True)
        ]
        gaps = lax.map(
            lambda x: simplex_gaps(x, problem.gradient(x), allowed).sum(), inside
        )
        players = list(map(_Player, x, regrets, map(jnp.zeros_like, x)))
        return _State(
            players, x, problem.gradient(x), jnp.int32(0), largest_gap, gaps.max()
        )

    def report(self, problem: "Simplices", state: _State) -> Report:
        x, allowed, value = state.answer, problem.allowed, problem(state.answer)
        # One very bad action inflates the central gap, but is dropped at once.
        divisor = _AVERAGED_GAP_DIVISOR if self.averaged else _GAP_DIVISOR
        scale = jnp.minimum(state.central_gap, abs(value) + state.largest_gap / divisor)
        parts = zip(x, state.gradient, allowed, strict=True)
        terms = jnp.concatenate([(a * abs(g)).sum(-1, where=m) for a, g, m in parts])
        rounding = jnp.minimum(self.rtol, 2 * jnp.finfo(value.dtype).eps) * terms
        gaps = simplex_gaps(x, state.gradient, allowed)

        def by_simplex() -> tuple[Array, Blocks]:
            spreads = _spreads(problem, x, [player.x > 0 for player in state.players])
            if self.averaged:  # the players of a zero-sum game share their units
                spreads = [
                    jnp.full_like(a, sum(map(jnp.sum, spreads))) for a in spreads
                ]
            own = self.rtol * jnp.concatenate(spreads) + rounding
            return (gaps <= self.atol + self.lazy_gap + own).all(), spreads

        small = gaps.sum() <= self.atol + self.rtol * scale + rounding.sum()
        unknown = jnp.array(False), [jnp.zeros(len(a), a.dtype) for a in x]
        converged, spreads = only_if(small, by_simplex, unknown)
        regrets = [player.regrets for player in state.players]
        iterate = _Iterate(
            x, regrets, _cce_gap(state, allowed), state.largest_gap, spreads
        )
        status = first_status((~jnp.isfinite(state.central_gap), Status.NON_FINITE))
        return Report(iterate, value, gaps.sum(), converged, status)

    def fields(
        self, problem: "Simplices", found: Solution, state: _State
    ) -> dict[str, Any]:
        best = found.x
        return {
            "x": best.x,
            "regrets": problem.as_tree(best.regrets),
            "cce_gap": best.cce_gap,
            "_widest": best.largest_gap,
        }

    def optimality(
        self, problem: "Simplices", found: Solution, state: _State
    ) -> Optimality:
        """The KKT equations, for the actions that the solution uses."""
        x, count = found.x.x, sum(map(len, found.x.x))
        shared = jnp.where(state.central_gap > 0, state.central_gap / count, 1)
        units = [jnp.where(a > 0, a, shared)[:, None] for a in found.x.spreads]

        def support(x: Array, g: Array, allowed: Array, unit: Array) -> Array:
            excess = g - g.min(-1, keepdims=True, where=allowed, initial=jnp.inf)
            return allowed & ((x * unit > excess) | (excess == 0) & (x > 0))

        def equations(x: Array, g: Array, used: Array, unit: Array) -> Array:
            g = jnp.where(used, g / unit, 0)
            count = jnp.maximum(used.sum(-1, keepdims=True), 1).astype(x.dtype)
            centred = g - g.sum(-1, keepdims=True) / count
            return jnp.where(used, centred + x.sum(-1, keepdims=True) - 1, x)

        gradient = stop_gradient(problem.gradient(x))
        supports = list(map(support, x, gradient, problem.allowed, units))
        return Optimality(
            x,
            problem,
            lambda x: list(map(equations, x, problem.gradient(x), supports, units)),
            linear_solver=self.linear_solver,
        )


class Simplices(Objective):
    """A function on a product of simplices, the last axes of a pytree's leaves.

    Its points are `Blocks`, and not one vector.

    Attributes:
        f: The value to report, which must be stationary at an equilibrium.
        mask: False for entries that must stay 0, or None.
        maximizers: The leaves that maximise f. The others minimise it.
    """

    mask: Any
    maximizers: tuple[int, ...]

    def __init__(
        self, f: Any, x0: Any, args: Any, mask: Any = None, maximizers: Any = ()
    ) -> None:
        super().__init__(f, x0, args)
        self.mask = _checked_mask("x0", self.unknowns, mask)
        self.maximizers = tuple(maximizers)

    @property
    def allowed(self) -> Blocks:
        """The mask."""
        everything = jax.tree.map(jnp.ones_like, self.unknowns)
        return self.blocks(everything if self.mask is None else self.mask, bool)

    def blocks(self, tree: Any, dtype: Any = None) -> Blocks:
        """Gives each leaf one row for each simplex."""
        return [
            jnp.asarray(x, dtype).reshape(-1, x.shape[-1])
            for x in jax.tree.leaves(tree)
        ]

    def as_tree(self, x: Blocks) -> Any:
        """Undoes `blocks`."""
        leaves, structure = jax.tree.flatten(self.unknowns)
        return structure.unflatten(
            a.reshape(b.shape) for a, b in zip(x, leaves, strict=True)
        )

    def feasible(self, tree: Any) -> Blocks:
        """Drops negative and masked entries, and normalizes. Zeros become uniform."""

        def block(x: Array, allowed: Array) -> Array:
            weights = jnp.where(allowed, jnp.where(jnp.isfinite(x), x, jnp.nan), 0)
            return proportional(
                weights, proportional(allowed.astype(x.dtype), 0 * weights)
            )

        return list(map(block, self.blocks(tree), self.allowed))

    def start(self, init: Solution | None) -> tuple["Simplices", Blocks]:
        x = self.unknowns if init is None else checks.parameters("init.x", init.x)[0]
        checks.same_shapes("init.x", x, "this problem", self.unknowns)
        return self, self.feasible(x)

    def gradient(self, x: Blocks) -> Blocks:
        """Gives each block the gradient of its own loss."""
        return [-g if i in self.maximizers else g for i, g in enumerate(grad(self)(x))]


def simplex_gaps(x: Blocks, gradient: Blocks, allowed: list[Any]) -> Array:
    """Returns the best action's advantage in each simplex. The KKT gap is their sum."""
    gains = map(advantages, x, gradient, allowed)
    return jnp.concatenate([maximum(a, -1, 0).ravel() for a in gains])


def _quadratic_mean(state: _State, x: Blocks) -> Blocks:
    """Updates the mean of the iterates in which round t has the weight t^2."""
    t = (state.rounds + 1).astype(state.largest_gap.dtype)
    # Strategies that no longer move are an equilibrium, and need no mean.
    same = jnp.stack([(a == b.x).all() for a, b in zip(x, state.players, strict=True)])
    weight = jnp.where(same.all(), 1, 6 * t / ((t + 1) * (2 * t + 1)))
    mean = [a + weight * (b - a) for a, b in zip(state.answer, x, strict=True)]
    return list(map(proportional, mean, mean))


def _cce_gap(state: _State, allowed: Blocks) -> Array:
    totals = jnp.concatenate([player.totals.ravel() for player in state.players])
    exists = jnp.concatenate([a.ravel() for a in allowed])
    most = totals.max(where=exists, initial=totals.min())
    return most / jnp.maximum(state.rounds, 1).astype(most.dtype)


def _spreads(problem: Simplices, x: Blocks, played: Blocks) -> Blocks:
    """Returns how far the played actions' losses differ when their weights change.

    That is each simplex's own scale, which neither an offset, a very bad action nor
    another simplex changes.
    """
    draws = [probes(2, a.ravel()).reshape(2, *a.shape) for a in x]

    def spreads(draws: Blocks) -> Blocks:
        parts = zip(x, played, draws, strict=True)
        moved = [(a + proportional(used * jnp.exp(z), a)) / 2 for a, used, z in parts]
        return [
            g.max(-1, where=used, initial=-jnp.inf)
            - g.min(-1, where=used, initial=jnp.inf)
            for g, used in zip(problem.gradient(moved), played, strict=True)
        ]

    return [jnp.maximum(a.max(0), 0) for a in lax.map(spreads, draws)]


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
    problem = Simplices(f, x0, args, mask)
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
    x0, players = _strategies(x0, table), range(table.ndim)
    game = Simplices(_expected_payoff, x0, (table,), maximizers=players)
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
    x0 = _strategies(None, table)
    game = Simplices(_expected_payoff, x0, (table,), maximizers=(0,))
    method = RegretMatching(rtol, atol, predictive=True, averaged=True)
    return solve(method, game, init, max_steps, history, progress)

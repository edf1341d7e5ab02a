"""Regret matching until the KKT gap closes, for an objective or a game.

Anagnostides et al., "Convergence of Regret Matching in Potential Games and Constrained
Optimization", arXiv 2510.17067.

Each simplex has a point x and regrets r. With g its part of the gradient, a round is

    r <- (1 - discount) r + <x, g> - g,    and for RM+  r <- max(r, 0),
    x <- max(r, 0) / sum(max(r, 0)).

That is `RegretMatching.move`, through `_numerics.RegretRule`, which the optimizer
`scale_by_regret_matching` shares.
"""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, PyTree

from jaxopt_suite._core import (
    Method,
    Objective,
    Optimality,
    Problem,
    Report,
    Solution,
    Status,
    checks,
    first_status,
    fori_loop,
    grad,
    only_if,
    settings,
    stop_gradient,
)
from jaxopt_suite._numerics import RegretRule, advantages, maximum, probes, proportional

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


class Simplices(Problem):
    """A function on a product of simplices, the last axes of a pytree's leaves.

    Attributes:
        f: The value to report, which must be stationary at an equilibrium.
        mask: False for entries that must stay 0, or None.
        maximizers: The leaves that maximise f. The others minimise it.
    """

    f: Objective
    mask: Any = None
    maximizers: tuple[int, ...] = ()

    @property
    def dtype(self) -> Any:
        return self.f.dtype

    @property
    def allowed(self) -> Blocks:
        """The mask."""
        everything = jax.tree.map(jnp.ones_like, self.f.unknowns)
        return self.blocks(everything if self.mask is None else self.mask, bool)

    def blocks(self, tree: Any, dtype: Any = None) -> Blocks:
        """Gives each leaf one row for each simplex."""
        return [
            jnp.asarray(x, dtype).reshape(-1, x.shape[-1])
            for x in jax.tree.leaves(tree)
        ]

    def as_tree(self, x: Blocks) -> Any:
        """Undoes `blocks`."""
        leaves, structure = jax.tree.flatten(self.f.unknowns)
        return structure.unflatten(
            a.reshape(b.shape) for a, b in zip(x, leaves, strict=True)
        )

    def whole(self, x: Blocks) -> Any:
        return eqx.combine(self.as_tree(x), self.f.rest)

    def feasible(self, tree: Any) -> Blocks:
        """Drops negative and masked entries, and normalizes. Zeros become uniform."""

        def block(x: Array, allowed: Array) -> Array:
            weights = jnp.where(allowed, jnp.where(jnp.isfinite(x), x, jnp.nan), 0)
            return proportional(
                weights, proportional(allowed.astype(x.dtype), 0 * weights)
            )

        return list(map(block, self.blocks(tree), self.allowed))

    def start(self, init: Solution | None) -> tuple["Simplices", Blocks]:
        x = self.f.unknowns if init is None else checks.parameters("init.x", init.x)[0]
        checks.same_shapes("init.x", x, "this problem", self.f.unknowns)
        return self, self.feasible(x)

    def __call__(self, x: Blocks) -> Array:
        value = self.f.f(self.whole(x), *self.f.args)
        return jnp.asarray(checks.objective("f", value), self.dtype)

    def gradient(self, x: Blocks) -> Blocks:
        """Gives each block the gradient of its own loss."""
        return [-g if i in self.maximizers else g for i, g in enumerate(grad(self)(x))]


def simplex_gaps(x: Blocks, gradient: Blocks, allowed: list[Any]) -> Array:
    """Returns the best action's advantage in each simplex. The KKT gap is their sum."""
    gains = map(advantages, x, gradient, allowed)
    return jnp.concatenate([maximum(a, -1, 0).ravel() for a in gains])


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
        idle = gains.max(-1, keepdims=True, initial=0) < self.lazy_gap
        x, regrets = (
            jnp.where(idle, player.x, x),
            jnp.where(idle, player.regrets, regrets),
        )
        return _Player(x, regrets, player.totals + gains)

    def step(self, problem: Simplices, state: _State) -> _State:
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

    def _in_turn(self, problem: Simplices, players: list[_Player], i: int) -> _Player:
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
        self, problem: Simplices, x: Blocks, warm: RegretSolution | None
    ) -> _State:
        first, allowed = problem.feasible(problem.f.unknowns), problem.allowed
        regrets, largest_gap = (
            [self.initial_regret * a for a in x],
            jnp.zeros((), problem.dtype),
        )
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

    def report(self, problem: Simplices, state: _State) -> Report:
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
        self, problem: Simplices, found: Solution, state: _State
    ) -> dict[str, Any]:
        x, regrets, cce_gap, largest_gap, _ = found.x
        return {
            "x": x,
            "regrets": problem.as_tree(regrets),
            "cce_gap": cce_gap,
            "_widest": largest_gap,
        }

    def optimality(
        self, problem: Simplices, found: Solution, state: _State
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

"""Regret matching until the KKT gap closes, for an objective or a game."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, PyTree

from jaxopt_suite._core import (
    Report,
    Solution,
    Status,
    checks,
    envelope,
    first_status,
    implicit_root,
    iterate,
    stop_gradient,
)
from jaxopt_suite._kernels import vary_like
from jaxopt_suite._numerics import RegretRule, advantages, maximum, proportional
from jaxopt_suite.solvers._problem import is_valid
from jaxopt_suite.solvers._rounding import probes, when

Blocks = list[Array]  # each of shape (simplices, actions)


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


@dataclasses.dataclass(frozen=True, kw_only=True)
class Play:
    """The static settings."""

    alternating: bool = True
    plus: bool = True
    predictive: bool = False
    averaged: bool = False  # whether the answer is a mean of the iterates
    max_steps: int
    history: bool
    progress: bool

    def __post_init__(self) -> None:
        for name in ("alternating", "plus", "predictive", "history", "progress"):
            checks.flag(name, getattr(self, name))
        object.__setattr__(self, "max_steps", checks.count("max_steps", self.max_steps))


class Numbers(NamedTuple):
    """The settings that may be traced."""

    rtol: Array
    atol: Array
    discount: Array
    initial_regret: Array
    lazy_gap: Array


def check_numbers(
    dtype: Any,
    rtol: Any,
    atol: Any,
    discount: Any = 0.0,
    initial_regret: Any = 0.0,
    lazy_gap: Any = 0.0,
) -> Numbers:
    """Checks the settings that may be traced."""
    others = (
        checks.scalar("discount", discount, 0, 1),
        checks.scalar("initial_regret", initial_regret),
        checks.scalar("lazy_gap", lazy_gap),
    )
    return Numbers(
        *checks.tolerances(rtol, atol, dtype), *(jnp.asarray(x, dtype) for x in others)
    )


def check_init(init: Any, x0: Any) -> Any:
    """Returns what a warm start needs of a solution, or None."""
    if init is None:
        return None
    checks.instance("init", init, RegretSolution, "an earlier RegretSolution")
    checks.same_shapes("init.x", init.x, "this problem", x0)
    return init.x, init.regrets, init._widest


class _State(NamedTuple):
    x: Blocks
    regrets: Blocks
    totals: Blocks  # the sums of the advantages, never clipped or discounted
    answer: Blocks
    gradient: Blocks  # at the answer
    rounds: Array
    widest: Array  # the largest gap after the start


def _gaps(x: Blocks, gradient: Blocks, allowed: list[Any]) -> Array:
    """Returns the best action's advantage in each simplex."""
    gains = map(advantages, x, gradient, allowed)
    return jnp.concatenate([maximum(a, -1, 0).ravel() for a in gains])


def total_gap(x: Blocks, gradient: Blocks, allowed: list[Any]) -> Array:
    """Returns the sum over all simplices of the best action's advantage."""
    return _gaps(x, gradient, allowed).sum()


def _feasible(x: Array, allowed: Array) -> Array:
    weights = jnp.where(allowed, jnp.where(jnp.isfinite(x), x, jnp.nan), 0)
    return proportional(weights, proportional(allowed.astype(x.dtype), 0 * weights))


@dataclasses.dataclass(frozen=True)
class _Rounds:
    """One round of play."""

    gradient_fn: Callable[[Blocks], Blocks]
    allowed: Blocks
    numbers: Numbers
    play: Play

    def _move(self, own: tuple[Array, ...], gradient: Array, allowed: Array) -> Any:
        x, regrets, total = own
        gained = advantages(x, gradient, allowed)
        rule = RegretRule(self.play.plus, self.play.predictive, self.numbers.discount)
        idle = gained.max(-1, keepdims=True, initial=0) < self.numbers.lazy_gap
        moved = zip(own, rule.step(x, regrets, gained), strict=False)
        return *(jnp.where(idle, old, new) for old, new in moved), total + gained

    def _in_turn(self, x: Blocks, leaf: int, own: tuple[Array, ...]) -> Any:
        """Moves the simplices of one leaf one by one, each on a fresh gradient."""

        def visit(row: Any, own: tuple[Array, ...]) -> tuple[Array, ...]:
            gradient = self.gradient_fn([*x[:leaf], own[0], *x[leaf + 1 :]])[leaf]
            rows = tuple(a[row] for a in own)
            moved = self._move(rows, gradient[row], self.allowed[leaf][row])
            return tuple(a.at[row].set(b) for a, b in zip(own, moved, strict=True))

        count = len(own[0])
        if count <= 1:
            return visit(0, own) if count else own
        return lax.fori_loop(0, count, visit, own)

    def __call__(self, state: _State) -> _State:
        x, regrets, totals = map(list, state[:3])
        for leaf, own in enumerate(zip(*state[:3], strict=True)):
            known = not self.play.averaged and leaf == 0 and len(own[0]) == 1
            if self.play.alternating and not known:
                moved = self._in_turn(x, leaf, own)
            else:
                moved = self._move(own, state.gradient[leaf], self.allowed[leaf])
            x[leaf], regrets[leaf], totals[leaf] = moved
        answer, t = x, (state.rounds + 1).astype(x[0].dtype)
        if self.play.averaged:
            share = 6 * t / ((t + 1) * (2 * t + 1))  # round t weighs t^2
            # Strategies that no longer move are an equilibrium, and need no mean.
            same = jnp.stack([(a == b).all() for a, b in zip(x, state.x, strict=True)])
            share = jnp.where(same.all(), 1, share)
            answer = [a + share * (b - a) for a, b in zip(state.answer, x, strict=True)]
            answer = list(map(proportional, answer, answer))
        gradient = self.gradient_fn(answer)
        widest = jnp.fmax(state.widest, total_gap(answer, gradient, self.allowed))
        return _State(x, regrets, totals, answer, gradient, state.rounds + 1, widest)


def _spreads(
    gradient_fn: Callable[[Blocks], Blocks], x: Blocks, played: Blocks
) -> Blocks:
    """Returns how far the played actions' losses part when their weights change.

    That is each simplex's own scale, which neither an offset, a terrible action nor
    another simplex changes.
    """
    draws = [probes(2, a.ravel()).reshape(2, *a.shape) for a in x]

    def spreads(draws: Blocks) -> Blocks:
        parts = zip(x, played, draws, strict=True)
        moved = [(a + proportional(used * jnp.exp(z), a)) / 2 for a, used, z in parts]
        return [
            g.max(-1, where=used, initial=-jnp.inf)
            - g.min(-1, where=used, initial=jnp.inf)
            for g, used in zip(gradient_fn(moved), played, strict=True)
        ]

    return [jnp.maximum(a.max(0), 0) for a in lax.map(spreads, draws)]


def _optimality(
    gradient_fn: Callable[[Blocks], Blocks],
    found: Blocks,
    allowed: Blocks,
    units: Blocks,
) -> Callable[[Blocks], Blocks]:
    """The KKT equations, for the actions that a solution uses."""
    supports = []
    for x, g, mask, unit in zip(
        found, stop_gradient(gradient_fn(found)), allowed, units, strict=True
    ):
        excess = g - g.min(-1, keepdims=True, where=mask, initial=jnp.inf)
        supports.append(mask & ((x * unit > excess) | (excess == 0) & (x > 0)))

    def block(x: Array, g: Array, used: Array, unit: Array) -> Array:
        g = jnp.where(used, g / unit, 0)
        count = jnp.maximum(used.sum(-1, keepdims=True), 1).astype(x.dtype)
        level = g - g.sum(-1, keepdims=True) / count
        return jnp.where(used, level + x.sum(-1, keepdims=True) - 1, x)

    return lambda x: list(map(block, x, gradient_fn(x), supports, units))


def play_until_stable(
    value_fn: Callable[[Any], Array],
    loss_gradient_fn: Callable[[Any], Any],
    x0: Any,
    mask: Any,
    warm: Any,
    numbers: Numbers,
    play: Play,
    linear_solver: Any = None,
) -> RegretSolution:
    """Plays from x0, or from a warm point and its regrets.

    `loss_gradient_fn` gives each block the gradient of its own loss, and `value_fn` is
    what to report, which must be stationary at an equilibrium.
    """
    leaves, structure = jax.tree.flatten(x0)
    dtype = leaves[0].dtype

    def as_blocks(tree: Any, dtype: Any = dtype) -> Blocks:
        pairs = zip(jax.tree.leaves(tree), leaves, strict=True)
        return [jnp.asarray(a, dtype).reshape(-1, b.shape[-1]) for a, b in pairs]

    def as_tree(blocks: Blocks) -> Any:
        pairs = zip(blocks, leaves, strict=True)
        return structure.unflatten(a.reshape(b.shape) for a, b in pairs)

    def gradient_fn(x: Blocks) -> Blocks:
        # Under shard_map, a gradient in a replicated point is summed over the devices.
        point = vary_like(as_tree(x), value_fn(as_tree(x)))
        return as_blocks(loss_gradient_fn(point))

    def constant_gradient_fn(x: Blocks) -> Blocks:
        return stop_gradient(gradient_fn(x))

    x0, warm, numbers = stop_gradient((x0, warm, numbers))
    allowed = as_blocks(jax.tree.map(jnp.ones_like, x0) if mask is None else mask, bool)
    first = list(map(_feasible, as_blocks(x0), allowed))
    start, regrets = first, [numbers.initial_regret * x for x in first]
    if warm is not None:
        start = list(map(_feasible, as_blocks(warm[0]), allowed))
        regrets = list(map(jnp.where, allowed, as_blocks(warm[1]), [0] * len(leaves)))

    # Both points lie well inside, where even a logarithm has a moderate gradient.
    uniform = [
        _feasible(jnp.zeros_like(x), m) for x, m in zip(first, allowed, strict=True)
    ]
    inside = [jnp.stack([u, (u + x) / 2]) for u, x in zip(uniform, first, strict=True)]
    unit = lax.map(
        lambda x: total_gap(x, constant_gradient_fn(x), allowed), inside
    ).max()
    settings = jnp.stack(numbers)
    invalid = first_status(
        (~jnp.isfinite(jnp.append(settings, unit)).all(), Status.NON_FINITE),
        ((settings < 0).any() | (numbers.discount >= 1), Status.INVALID_INPUT),
    )

    def report(state: _State) -> Report:
        x, gradient = state.answer, state.gradient
        value = lax.stop_gradient(value_fn(as_tree(x))).astype(dtype)
        # One terrible action inflates the unit, but is dropped in the first round.
        scale = jnp.minimum(
            unit, abs(value) + state.widest / (10 if play.averaged else 100)
        )
        parts = zip(x, gradient, allowed, strict=True)
        sizes = jnp.concatenate([(a * abs(g)).sum(-1, where=m) for a, g, m in parts])
        rounding = jnp.minimum(numbers.rtol, 2 * jnp.finfo(dtype).eps) * sizes
        gaps = _gaps(x, gradient, allowed)
        gap, tolerance = (
            gaps.sum(),
            numbers.atol + numbers.rtol * scale + rounding.sum(),
        )

        def by_simplex() -> tuple[Array, Blocks]:
            spreads = _spreads(constant_gradient_fn, x, [a > 0 for a in state.x])
            if play.averaged:  # the players of a zero-sum game share their units
                spreads = [
                    jnp.full_like(a, sum(map(jnp.sum, spreads))) for a in spreads
                ]
            own = numbers.rtol * jnp.concatenate(spreads) + rounding
            return (gaps <= numbers.atol + numbers.lazy_gap + own).all(), spreads

        unknown = jnp.array(False), [jnp.zeros(len(a), dtype) for a in x]
        each, spreads = when(gap <= tolerance, by_simplex, unknown, gap)
        totals, exists = (
            jnp.concatenate([a.ravel() for a in blocks])
            for blocks in (state.totals, allowed)
        )
        most = totals.max(where=exists, initial=totals.min())
        cce_gap = most / jnp.maximum(state.rounds, 1).astype(dtype)
        return Report(
            (x, state.regrets, cce_gap, state.widest, spreads),
            value,
            gap,
            jnp.where(each, tolerance, -1),
            invalid,
        )

    totals = list(map(jnp.zeros_like, start))
    gradient = constant_gradient_fn(start)
    widest = jnp.asarray(0 if warm is None else warm[2], dtype)
    state = _State(start, regrets, totals, start, gradient, jnp.int32(0), widest)
    found, _ = iterate(
        _Rounds(constant_gradient_fn, allowed, numbers, play),
        report,
        vary_like(state, state, allowed, numbers),
        max_steps=play.max_steps,
        name="regret matching",
        history=play.history,
        progress=play.progress,
    )
    x, regrets, cce_gap, widest, spreads = found.x
    valid = is_valid(found)
    count = sum(len(block) for block in x)
    shared = jnp.where(unit > 0, unit / count, 1)
    units = [jnp.where(a > 0, a, shared)[:, None] for a in spreads]
    equations = _optimality(gradient_fn, x, allowed, units)
    x = implicit_root(equations, x, valid=valid, linear_solver=linear_solver)
    value = envelope(lambda x: value_fn(as_tree(x)).astype(dtype), x, valid=valid)
    return RegretSolution(
        x=as_tree(x),
        value=value,
        status=found.status,
        steps=found.steps,
        residual=found.residual,
        history=found.history,
        regrets=as_tree(regrets),
        cce_gap=cce_gap,
        _widest=widest,
    )

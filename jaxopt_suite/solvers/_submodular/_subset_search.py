"""Discrete search for a subset: roundings, greedy completion and exchanges."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from jaxopt_suite._core import cond, while_loop
from jaxopt_suite._numerics import Budget
from jaxopt_suite.solvers._submodular._set_functions import Rows


class Subset(NamedTuple):
    """A feasible mask, with its loads and its value."""

    mask: Array
    loads: Array
    value: Array


def subset(rows: Rows, mask: Array) -> Subset:
    """Evaluates a mask."""
    loads = rows.loads(mask)
    return Subset(mask, loads, rows.value(mask, loads))


def better(first: Subset, second: Subset) -> Subset:
    """Returns the first subset, unless the second is worth more."""
    return optax.tree.where(second.value > first.value, second, first)


def best_rounding(
    rows: Rows, budget: Budget, x: Array, key: Array, count: int, enough: Array
) -> Subset:
    """Returns the best of `count` roundings of x, or the first that is enough."""
    masks = budget.round(x, key, count)

    def compare(carry: tuple[Subset, Array]) -> tuple[Subset, Array]:
        best, index = carry
        return better(best, subset(rows, masks[index])), index + 1

    def goes_on(carry: tuple[Subset, Array]) -> Array:
        best, index = carry
        return (index < count) & (best.value < enough)

    best, _ = while_loop(goes_on, compare, (subset(rows, masks[0]), jnp.int32(1)))
    return best


def _affordable(budget: Budget, mask: Array) -> Array:
    return ~mask & (budget.prices <= budget.each(budget.spare(mask)))


def best_single(rows: Rows, budget: Budget) -> Subset:
    """Returns the best subset of one choice, or of none if none fits."""
    none = jnp.zeros(rows.size, bool)
    fits = _affordable(budget, none)
    gains = jnp.where(fits, rows.gains(rows.loads(none)), -1)
    return subset(rows, fits & (jnp.arange(rows.size) == jnp.argmax(gains)))


class _Greedy(NamedTuple):
    mask: Array
    loads: Array
    choice: Array  # the next to add
    useful: Array


def greedy(rows: Rows, budget: Budget, start: Subset, active: Array) -> Subset:
    """Adds the choice with the most gain per cost, while one fits and gains."""

    def with_best(mask: Array, loads: Array) -> _Greedy:
        gains = rows.gains(loads)
        useful = _affordable(budget, mask) & (gains > 0)
        choice = jnp.argmax(jnp.where(useful, gains / budget.prices, -1))
        return _Greedy(mask, loads, choice, useful[choice])

    def add(last: _Greedy) -> _Greedy:
        mask = last.mask.at[last.choice].set(True)
        return with_best(mask, rows.with_choice(last.loads, last.choice))

    first = with_best(start.mask, start.loads)
    return subset(rows, while_loop(lambda x: x.useful & active, add, first).mask)


class _Search(NamedTuple):
    best: Subset
    losses: Array
    tries: Array  # how often each choice was dropped without success
    batch: Array
    mark: Array  # the value after the last gain that mattered
    waited: Array  # steps since then
    steps: Array


def exchange(
    rows: Rows,
    budget: Budget,
    start: Subset,
    enough: Array,
    tolerance: Array,
    key: Array,
    max_steps: int,
) -> Subset:
    """Drops the least useful choices, refills, and keeps the result if it is better.

    The number dropped doubles after a success and halves after a failure. A choice that
    was dropped without success goes to the back of the queue. With k choices, the
    search ends after `8 + min(2 k, 32 value / (k tolerance))` steps that together gain
    under a quarter of the tolerance.
    """
    losses_fn = rows.losses_fn()

    def step(search: _Search) -> _Search:
        best = search.best
        noise, extra = jax.random.split(jax.random.fold_in(key, search.steps))
        noise = jax.random.uniform(noise, (rows.size,), rows.dtype)
        count = best.mask.sum(dtype=rows.dtype)
        mean = (best.mask * search.losses).sum() / budget.spent(best.mask).sum()
        worth = search.losses / budget.prices / mean + search.tries / 4 + noise / 16
        # Sometimes one or two more go, to make room for a costlier choice or a pair.
        more = jnp.floor(3 * jax.random.uniform(extra, (), rows.dtype) ** 2)
        ranking = Budget((search.batch + more)[None])
        dropped = ranking.best_subset(jnp.where(best.mask, 1 / worth, 0))
        kept = best.mask & ~dropped
        # The noise breaks ties, which would leave a place empty.
        gains = rows.gains(rows.loads(kept)) * (1 + noise / 256)
        added = budget._replace(limits=budget.spare(kept)).best_subset(
            jnp.where(_affordable(budget, kept), gains, 0)
        )
        trial = subset(rows, kept | added)
        margin = 4 * jnp.finfo(rows.dtype).eps * abs(best.value)
        feasible = (budget.spare(trial.mask) >= 0).all()
        improved = (trial.value > best.value + margin) & feasible
        best, losses = cond(
            improved,
            lambda: (trial, losses_fn(trial.loads)),
            lambda: (best, search.losses),
        )
        batch = jnp.where(improved, 2 * search.batch, search.batch // 2)
        matters = best.value > search.mark + tolerance / 4
        return _Search(
            best,
            losses,
            search.tries + (dropped & jnp.where(improved, added, True)),
            jnp.clip(batch, 1, jnp.maximum(count // 8, 1)),
            jnp.where(matters, best.value, search.mark),
            jnp.where(matters, 0, search.waited + 1),
            search.steps + 1,
        )

    def goes_on(search: _Search) -> Array:
        count = search.best.mask.sum(dtype=rows.dtype)
        patience = jnp.fmin(2 * count, 32 * search.best.value / (count * tolerance))
        patient = search.waited < 8 + patience
        return patient & (search.steps < max_steps) & (search.best.value < enough)

    if max_steps == 0:
        return start
    batch = jnp.maximum(start.mask.sum(dtype=rows.dtype) // 32, 1)
    zeros, zero = jnp.zeros(rows.size, rows.dtype), jnp.int32(0)
    search = _Search(
        start, losses_fn(start.loads), zeros, batch, start.value, zero, zero
    )
    return while_loop(goes_on, step, search).best

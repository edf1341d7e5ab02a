"""Mehrotra's predictor-corrector step (1992), for a QP with elastic rows.

Each finite side of a row is `+-C x + s - t = limit`. Its slack s >= 0 pairs with the
multiplier z. On a soft row the elastic slack t >= 0 pairs with `w = penalty - z`, and a
hard row has no t. Newton's equations for products s z and t w that change by a and b
reduce, row by row, to

    dz = (residual + a / z - b / w +- C dx) / (s / z + t / w + regularization).

The caller solves what is left, a system in dx with the pattern of its problem.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxopt_suite._core import repeat


def both_sides(rows: Array) -> Array:
    """Stacks a quantity of the rows for their upper sides and their lower ones."""
    return jnp.stack([rows, -rows])


class Sides(NamedTuple):
    """The sides of the rows, with a leading axis of the upper and the lower ones."""

    limit: Array
    used: Array
    paired: Array  # all that are used but a hard equality, whose z is free
    soft: Array

    @property
    def pairs(self) -> Array:
        """Which of the pairs (s, z) and (t, w) exist."""
        return jnp.stack([self.paired, self.soft])


class Interior(NamedTuple):
    """An iterate. Where a pair does not exist, its slack is 0."""

    x: Any  # a pytree of all the variables that have no sign
    slacks: Array  # s and t
    duals: Array  # z and w

    @property
    def y(self) -> Array:
        """The rows' multipliers."""
        (upper, lower), _ = self.duals
        return upper - lower

    def residual(self, sides: Sides, Cx: Array) -> Array:
        """The residual of each side's equation."""
        s, t = self.slacks
        return jnp.where(sides.used, both_sides(Cx) + s - t - sides.limit, 0)


class Corrected(NamedTuple):
    """The end of a predictor or of a corrector."""

    moved: Interior
    step_size: Array
    dz: Array
    predictor_dz: Array
    target: Array  # the products to aim for next


def mehrotra_step(
    sides: Sides,
    now: Interior,
    residual: Array,
    factor_fn: Callable[[Array], Callable[[Array], tuple[Any, Array]]],
    target_fn: Callable[[Array, Array, Array], Array],
    *,
    regularization: Array,
    fraction: float,
    equal_steps: bool,
    unit: ArrayLike = 1.0,
) -> Corrected:
    """Takes a predictor towards products of 0, and then the corrector.

    Args:
        sides: The rows.
        now: The iterate.
        residual: Its `Interior.residual`.
        factor_fn: Factors for the sides' weights. It returns a function of their
            offsets that solves for dx and for `dz = weights (offsets +- C dx)`.
        target_fn: Gives the corrector's products from Mehrotra's `sigma mu`, and the
            predictor's second-order term and step size.
        regularization: Bounds the weights.
        fraction: Of the way to the boundary that a step may go.
        equal_steps: Whether the primal and the dual variables take one step size.
        unit: Of each row's products.
    """
    pairs, products = sides.pairs, now.slacks * now.duals
    duals, count = jnp.where(pairs, now.duals, 1), jnp.maximum(pairs.sum(), 1)
    mu = (products / unit).sum() / count
    of_s, of_t = now.slacks / duals
    weights = jnp.where(sides.used, 1 / (of_s + of_t + regularization), 0)
    solve_fn = factor_fn(weights)

    def longest(rates: Array) -> Array:
        return fraction / jnp.where(pairs, rates, 0).max(initial=fraction)

    def newton(last: Corrected) -> Corrected:
        change = jnp.where(pairs, last.target - products, 0)
        for_s, for_t = change / duals
        dx, dz = solve_fn(residual + for_s - for_t)
        d_duals = jnp.stack([dz, jnp.where(sides.soft, -dz, 0)])
        d_slacks = (change - now.slacks * d_duals) / duals
        rates = -d_slacks / now.slacks, -d_duals / duals
        if equal_steps:
            primal = dual = longest(jnp.maximum(*rates))
        else:
            primal, dual = map(longest, rates)
        moved = Interior(
            jax.tree.map(lambda x, dx: x + primal * dx, now.x, dx),
            now.slacks + primal * d_slacks,
            now.duals + dual * d_duals,
        )
        reached = (moved.slacks * moved.duals / unit).sum() / count
        center = mu * jnp.fmin(reached / mu, 1) ** 3
        step_size = jnp.minimum(primal, dual)
        target = target_fn(center, d_slacks * d_duals, step_size)
        return Corrected(moved, step_size, dz, last.dz, target)

    first = Corrected(now, mu, weights, weights, jnp.zeros_like(products))
    return repeat(2, newton, first)

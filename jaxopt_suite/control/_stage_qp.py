"""The QP of a multiple-shooting step, by an interior-point method on Riccati factors.

The linearized dynamics and the bounds on the inputs can always be met together, so they
are hard, and all other rows elastic. Each side of a row is

    +-J d + slack - excess = limit

Its multiplier z pairs with the slack, and `room = penalty - z` with the excess. Unlike
the method of `qp`, this one eliminates the dynamics exactly, so the Hessian need only
be definite along them, and it starts from the last step's multipliers.
"""

from typing import NamedTuple

import jax.numpy as jnp
import optax
from jax import Array

from jaxopt_suite._core import repeat, while_loop
from jaxopt_suite._numerics import (
    factor_riccati,
    largest,
    solve_riccati,
    times,
    transposed_times,
)
from jaxopt_suite.control._model import Subproblem
from jaxopt_suite.control._stages import Stages

_STEPS = 40


class _Iterate(NamedTuple):
    d: Array
    costates: Array
    gaps: Array  # the slack and the excess, (2, sides, stages, rows)
    forces: Array  # z and the room, likewise


class _State(NamedTuple):
    now: _Iterate
    residuals: tuple[Array, Array, Array]  # dual, of the dynamics, of the rows
    go_on: Array
    steps: Array


def _both(rows: Array) -> Array:
    return jnp.stack([rows, -rows])


def solve(stages: Stages, task: Subproblem) -> tuple[Array, Array, Array]:
    """Returns the step, the multipliers and the number of iterations."""
    info = jnp.finfo(task.y.dtype)
    (target, lower), (_, upper), (_, penalty), (costates, y) = map(
        stages.split, task[:4]
    )
    gradient = stages.by_stage(stages.gradient)
    limit = jnp.stack([upper, -lower])
    used = jnp.isfinite(limit)
    exists = jnp.stack([used, used & jnp.isfinite(penalty)])
    limit, count = jnp.where(used, limit, 0), jnp.maximum(exists.sum(), 1)
    lengths, costs = stages.by_stage(task.length), stages.by_stage(task.cost)
    (defect_norms, norms), (_, cost), (_, curvature) = map(
        stages.split, task.row_scales
    )
    sizes = stages.map_entries(abs)
    # Without this, the rows' weights would cancel all else in the factors.
    dual_regularization = info.eps**0.6 * norms**2 / curvature

    def first() -> _Iterate:
        """Pairs with equal relative products, as near as can be to the guess."""
        product = cost * jnp.clip(task.error / 30, task.accuracy, 1e-2)
        spring = cost / norms**2
        push = jnp.maximum(_both(y), 0) - spring * limit
        root = jnp.sqrt(push**2 + 4 * spring * product)
        z = jnp.where(push > 0, (root + push) / 2, 2 * spring * product / (root - push))
        # The two sides of an equality both push, as they have no slack between them.
        z += jnp.where(lower == upper, jnp.minimum(penalty / 4, 10 * cost / norms), 0)
        z = jnp.minimum(z, 0.9 * penalty)
        forces = jnp.where(exists, jnp.stack([z, penalty - z]), 1)
        gaps = jnp.where(exists, product / forces, 0)
        return _Iterate(jnp.zeros_like(gradient), costates, gaps, forces)

    def multipliers(now: _Iterate) -> Array:
        z = jnp.where(used, now.forces[0], 0)
        return z[0] - z[1]

    def residuals(now: _Iterate) -> tuple[Array, Array, Array]:
        dual = times(stages.hessian, now.d) + gradient
        dual += stages.forces(now.costates, multipliers(now))
        primal = _both(times(stages.local, now.d)) + now.gaps[0] - now.gaps[1] - limit
        return dual, stages.defects(now.d) - target, jnp.where(used, primal, 0)

    def advance(state: _State) -> _State:
        now, (dual, defects, primal), _, steps = state
        gaps, forces = now.gaps, now.forces
        products, ratios = gaps * forces, gaps / forces
        mean = (products / cost).sum() / count
        weights = jnp.where(used, 1 / (ratios[0] + ratios[1] + dual_regularization), 0)
        factors = factor_riccati(
            stages.weighted(weights[0] + weights[1]), stages.dynamics
        )

        def direction(carry: tuple[Array, _Iterate]) -> tuple[Array, _Iterate]:
            """Steps towards some products, and says which to aim for after that."""
            change = jnp.where(exists, (carry[0] - products) / forces, 0)
            dz = weights * (primal + change[0] - change[1])
            slope = dual + transposed_times(stages.local, dz[0] - dz[1])
            dd, d_costates = solve_riccati(factors, slope, defects)
            dz += weights * _both(times(stages.local, dd))
            d_forces = jnp.where(exists, _both(dz), 0)
            d_gaps = change - ratios * d_forces
            shrinking = jnp.maximum(-d_gaps / gaps, -d_forces / forces)
            length = 0.999 / jnp.where(exists, shrinking, 0).max(initial=0.999)
            moved = _Iterate(
                now.d + length * dd,
                now.costates + length * d_costates,
                gaps + length * d_gaps,
                forces + length * d_forces,
            )
            reached = (moved.gaps * moved.forces / cost).sum() / count
            center = mean * jnp.fmin(reached / mean, 1) ** 3
            aim = cost * jnp.maximum(center, task.accuracy / 10)
            aim -= length * d_gaps * d_forces
            return aim, moved

        _, moved = repeat(2, direction, (jnp.zeros_like(products), now))
        found = dual, defects, primal = residuals(moved)
        noise = 10 * info.eps * largest(moved.d / lengths)
        terms = abs(gradient) + sizes.forces(
            abs(moved.costates), (used * moved.forces[0]).sum(0)
        )
        rounding = noise * times(sizes.hessian, lengths) + 10 * info.eps * terms
        of_rows = jnp.maximum(largest(defects / defect_norms), largest(primal / norms))
        go_on = (abs(dual) > task.accuracy * costs / lengths + rounding).any()
        go_on |= largest(moved.gaps * moved.forces / cost) > task.accuracy + noise
        go_on |= of_rows > task.accuracy + noise
        finite = jnp.isfinite(moved.d.sum() + moved.forces.sum())
        moved = optax.tree.where(finite, moved, now)
        return _State(moved, found, go_on & finite, steps + 1)

    start = first()
    last, _, _, steps = while_loop(
        lambda state: state.go_on & (state.steps < _STEPS),
        advance,
        _State(start, residuals(start), jnp.bool_(True), jnp.int32(0)),
    )
    y = jnp.concatenate([last.costates.ravel(), multipliers(last).ravel()])
    return last.d.ravel(), y, steps

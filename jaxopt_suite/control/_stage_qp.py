"""The QP of a multiple-shooting step, by Mehrotra's method on Riccati factors.

The linearized dynamics and the bounds on the inputs can always be met together, so they
are hard, and all other rows elastic. Unlike the method of `qp`, this one eliminates the
dynamics exactly, so the Hessian need only be definite along them, and it starts from
the last step's multipliers.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
import optax
from jax import Array

from jaxopt_suite._core import ZERO, do_while
from jaxopt_suite._numerics import largest
from jaxopt_suite._numerics.mehrotra import Interior, Sides, both_sides, mehrotra_step
from jaxopt_suite.control import _stage_algebra as algebra
from jaxopt_suite.control._sqp._model import RowScales, Subproblem
from jaxopt_suite.control._stages import Stages

DEFAULT_STEPS = 40
# A warm start lies near the boundary, so steps may go nearer than from a cold one.
_FRACTION_TO_BOUNDARY = 0.999


class _State(NamedTuple):
    now: Interior  # whose x is the step and the costates
    dual: Array  # the residuals
    defects: Array
    primal: Array
    steps: Array = ZERO


def _joined(of_dynamics: Array, of_stages: Array) -> Array:
    return jnp.concatenate([of_dynamics.ravel(), of_stages.ravel()])


def _warm_start(
    stages: Stages, task: Subproblem, sides: Sides, rows: RowScales
) -> Interior:
    """Pairs with equal relative products, as near as can be to the guess."""
    (costates, y), (_, penalty) = stages.split(task.y), stages.split(task.penalty)
    product = rows.cost * jnp.clip(task.error / 30, task.accuracy, 1e-2)
    # The z of `z s = product` and `z - rho s = y - rho limit`, without cancellation.
    rho = rows.cost / rows.norm**2
    b = jnp.maximum(both_sides(y), 0) - rho * sides.limit
    root = jnp.sqrt(b**2 + 4 * rho * product)
    z = jnp.where(b > 0, (root + b) / 2, 2 * rho * product / (root - b))
    # An equality has no slack between its two sides, so both need a multiplier.
    _, equality = stages.split(task.lower == task.upper)
    z += jnp.where(equality, jnp.minimum(penalty / 4, 10 * rows.cost / rows.norm), 0)
    z = jnp.minimum(z, 0.9 * penalty)
    duals = jnp.where(sides.pairs, jnp.stack([z, penalty - z]), 0)
    d = jnp.zeros_like(stages.gradient)
    return Interior((d, costates), jnp.where(sides.pairs, product / duals, 0), duals)


def _is_inexact(stages: Stages, task: Subproblem, state: _State) -> Array:
    """Whether a residual exceeds both the accuracy asked for and its rounding."""
    now, eps, absolute = state.now, jnp.finfo(task.y.dtype).eps, stages.absolute
    (d, costates), (z, _) = now.x, now.duals
    length, cost = task.length, task.cost
    defect_norms, norms = stages.split(task.row_scales.norm)
    noise = 10 * eps * largest(d / length)
    terms = absolute.gradient + absolute.vjp(_joined(abs(costates), z.sum(0)))
    rounding = noise * absolute.hvp(length) + 10 * eps * terms
    gap = largest(now.slacks * now.duals / stages.split(task.row_scales.cost)[1])
    primal = jnp.maximum(
        largest(state.defects / defect_norms), largest(state.primal / norms)
    )
    inexact = (abs(state.dual) > task.accuracy * cost / length + rounding).any()
    return inexact | (gap > task.accuracy + noise) | (primal > task.accuracy + noise)


def solve(budget: int, stages: Stages, task: Subproblem) -> tuple[Array, Array, Array]:
    """Returns the step, the multipliers and the number of iterations."""
    (offsets, lower), (_, upper) = stages.split(task.lower), stages.split(task.upper)
    limit, (_, penalty) = jnp.stack([upper, -lower]), stages.split(task.penalty)
    used, impl = jnp.isfinite(limit), stages.impl
    sides = Sides(jnp.where(used, limit, 0), used, used, used & jnp.isfinite(penalty))
    rows = RowScales(*(stages.split(scale)[1] for scale in task.row_scales))
    # Without this, the rows' weights would cancel all else in the factors.
    regularization = jnp.finfo(limit.dtype).eps ** 0.6 * rows.norm**2 / rows.curvature

    def with_residuals(now: Interior) -> _State:
        d, costates = now.x
        dual = stages.hvp(d) + stages.gradient + stages.vjp(_joined(costates, now.y))
        defects, local = stages.split(stages.jvp(d))
        return _State(now, dual, defects - offsets, now.residual(sides, local))

    def target(center: Array, second_order: Array, step_size: Array) -> Array:
        center = jnp.maximum(center, task.accuracy / 10)
        return rows.cost * center - step_size * second_order

    def advance(last: _State) -> tuple[_State, Array]:
        def factor(weights: Array) -> Any:
            factors = stages.factor_with(weights.sum(0))

            def newton(shifts: Array) -> tuple[Any, Array]:
                upper, lower = dz = weights * shifts
                g = algebra.transposed_times(impl, stages.local, upper - lower)
                given = stages.dynamics, last.dual + g.ravel(), last.defects.ravel()
                d, costates = jnp.split(algebra.solve(impl, factors, *given), [g.size])
                local = algebra.times(impl, stages.local, stages.by_stage(d))
                step = d, costates.reshape(offsets.shape)
                return step, dz + weights * both_sides(local)

            return newton

        moved = mehrotra_step(
            sides,
            last.now,
            last.primal,
            factor,
            target,
            regularization=regularization,
            fraction=_FRACTION_TO_BOUNDARY,
            equal_steps=True,
            unit=rows.cost,
        ).moved
        state, (d, _) = with_residuals(moved), moved.x
        finite = jnp.isfinite(d.sum() + moved.duals.sum())
        again = finite & _is_inexact(stages, task, state) & (last.steps + 1 < budget)
        now = optax.tree.where(finite, moved, last.now)
        return state._replace(now=now, steps=last.steps + 1), again

    last = do_while(advance, with_residuals(_warm_start(stages, task, sides, rows)))
    d, costates = last.now.x
    return d, _joined(costates, last.now.y), last.steps

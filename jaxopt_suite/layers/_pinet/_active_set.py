"""The last resort on a polyhedron: the dual method of Goldfarb and Idnani (1983).

It works on the user's own rows and uses none of the shared factors, in which a row's
small entries are lost beside its large ones.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxopt_suite._core import RUNNING, Status, first_status, while_loop
from jaxopt_suite._numerics.host_linalg import apply, dot, inverse_or_one, largest
from jaxopt_suite.layers._pinet._dual import rounding
from jaxopt_suite.layers._pinet._elimination import eliminate
from jaxopt_suite.layers._pinet._optimality import Problem


class ActiveSet(NamedTuple):
    """The state. Its rows are the equalities and then the intervals."""

    y: Array
    z: Array  # the rows' values, exactly at the bound where active
    multipliers: Array
    side: Array  # 1 at an upper bound, -1 at a lower one, else 0
    shift: Array  # of the bounds, within their rounding, until the active set changes
    residual: Array
    status: Array
    steps: Array


def _bounds(problem: Problem) -> tuple[Array, Array]:
    lower, upper = [problem.b], [problem.b]
    for piece in problem.pieces:
        absent = jnp.full(piece.size, jnp.inf, problem.b.dtype)
        lower.append(-absent if piece.lower is None else piece.lower)
        upper.append(absent if piece.upper is None else piece.upper)
    return jnp.concatenate(lower), jnp.concatenate(upper)


def _step(problem: Problem, cutoff: float, state: ActiveSet) -> ActiveSet:
    """Solves on the active rows. Then one of the wrong sign leaves, or one enters."""
    rows, (lower, upper) = jnp.concatenate([problem.A, problem.C]), _bounds(problem)
    equal, noise = lower == upper, rounding(rows.dtype)
    tableau = eliminate(rows, equal | (state.side != 0), len(problem.b), cutoff)
    active = tableau.independent
    side = jnp.where(active & ~equal, state.side, 0)
    bounds = jnp.where(active, jnp.where(side > 0, upper, lower), 0)
    found = tableau.project(problem.raw, bounds + state.shift)
    wrong_sign = side * found.multipliers < -noise * found.multiplier_terms
    optimal = ~wrong_sign.any()
    mu = jnp.where(wrong_sign | (side * found.multipliers >= 0), found.multipliers, 0)

    z = apply(rows, found.y)
    nearest = jnp.where(active, bounds, jnp.clip(z, lower, upper))
    terms = apply(abs(rows), abs(found.y) + noise * found.y_terms) + abs(nearest)
    errors, limit = abs(z - nearest), problem.atol + noise / 2 * terms
    violated = ~active & (errors > limit + abs(state.shift))
    # Steepest edge: the row that takes the longest move to meet.
    slopes = dot(abs(tableau.reduced), tableau.free)
    i = jnp.where(violated, errors / slopes, -1).argmax()
    enters = optimal & violated[i]
    sign = (enters & (jnp.arange(len(z)) == i)) * jnp.sign(z - nearest)

    # If the entering row depends on the active ones, rows' ray = 0.
    reduced = dot(sign, tableau.reduced)
    dependent = enters & (slopes[i] == 0)
    ray = sign - apply(tableau.pivots, reduced)
    margin, uncertainty = -dot(ray, nearest), dot(abs(ray), terms)
    blocking = jnp.where(optimal, dependent & (side * ray < 0), wrong_sign)
    start = jnp.where(optimal, mu, state.multipliers)
    direction = jnp.where(optimal, ray, mu - start)
    ratios = jnp.where(blocking, abs(start / direction), jnp.inf)
    length = ratios.min()
    unblocked = dependent & (length == jnp.inf)
    # A conflict within rounding is shared among its rows, by the size of each.
    of_equalities = dot(abs(ray), abs(side)) == 0
    tolerance = jnp.where(of_equalities, problem.dependence, noise / 2)
    shared = dependent & (margin <= tolerance * uncertainty)
    shift = errors[i] * inverse_or_one(uncertainty) * jnp.sign(ray) * terms
    cancels = abs(dot(ray, rows)) <= cutoff * dot(abs(ray), abs(rows))

    leaving = blocking & ~shared & (ratios == length)
    moved = jnp.where(leaving, 0, start + length * direction)
    side = jnp.where(leaving, 0, side) + jnp.where(shared, 0, sign)

    ended = optimal & ~enters
    inherited = jnp.minimum(abs(state.shift), problem.dependence * terms)
    status = first_status(
        (
            ended & found.accurate & (errors <= limit + inherited).all(),
            Status.SOLVED,
        ),
        (unblocked & ~shared & cancels.all(), Status.INFEASIBLE),
        (ended | unblocked & ~shared, Status.STALLED),
    )
    return ActiveSet(
        found.y,
        nearest,
        jnp.where(~shared & (length < jnp.inf), moved, mu),
        side,
        jnp.where(shared, state.shift + shift, 0),
        largest(errors),
        status,
        state.steps + 1,
    )


def solve(
    problem: Problem, mu: Array, steps: Array, max_steps: Array, cutoff: float
) -> ActiveSet:
    """Starts from the rows that `mu` marks, and counts on from `steps`."""
    lower, upper = _bounds(problem)

    def unfinished(state: ActiveSet) -> Array:
        return (state.status == RUNNING) & (state.steps < max_steps)

    zero = jnp.zeros_like(lower)
    mu = jnp.concatenate([jnp.zeros_like(problem.b), mu])
    side = jnp.where(jnp.isfinite(jnp.where(mu > 0, upper, lower)), jnp.sign(mu), 0)
    first = ActiveSet(
        problem.raw, zero, zero, side, zero, zero.sum(), jnp.int32(RUNNING), steps
    )
    return while_loop(unfinished, lambda state: _step(problem, cutoff, state), first)

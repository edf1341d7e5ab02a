"""One projection from end to end: from the sets and a raw point to a `Solution`."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxopt_suite import sets
from jaxopt_suite._core import Progress, Solution, Status, first_status
from jaxopt_suite._numerics.host_linalg import apply, dot, inverse_or_one, largest
from jaxopt_suite.layers._blocks import BOUND_FIELDS, Kind, to_blocks
from jaxopt_suite.layers._derivative import with_derivative
from jaxopt_suite.layers._dual import reduce, stack_field
from jaxopt_suite.layers._factors import Factors, factorize
from jaxopt_suite.layers._search import Found, Options, search
from jaxopt_suite.sets._internal import ConvexSet, SimpleSet


class ProjectionSolution(Solution):
    """What `ProjectionLayer.solve` returns.

    `x` is the projection, and `value` is `|x - raw|^2 / 2`. `residual` is the largest
    error in the optimality condition, with every row scaled to unit length. An
    `INFEASIBLE` sample has a finite `x` and no derivative; a `NON_FINITE` one has NaN.

    Attributes:
        violation: Each set's `violation` at `x`, joined in the order of the sets.
        multipliers: One for each row, in the order of the sets, such that
            `x - raw + rows.T @ multipliers = 0`; positive at an upper bound. The rows
            of a box or a ball are its entries; a simplex has its sum and then its
            entries; a cone has those of F and then f.
    """

    violation: Array
    multipliers: Array


def has_closed_form(constraints: Sequence[ConvexSet]) -> bool:
    """Whether the layer is one set that needs neither factors nor iterations."""
    return len(constraints) == 1 and (
        isinstance(constraints[0], SimpleSet)
        or (
            isinstance(constraints[0], sets.SecondOrderCone)
            and constraints[0].F is None
        )
    )


def _cleaned(one: ConvexSet) -> tuple[ConvexSet, Array]:
    """Returns the set with zeros for illegal numbers, and whether it had none.

    Entry by entry, so that data which a batch shares stays shared.
    """
    fields, valid = {}, jnp.array(True)
    for field in dataclasses.fields(one):
        value = getattr(one, field.name)
        if isinstance(value, jax.Array):
            bound = field.name in BOUND_FIELDS and not isinstance(one, sets.Simplex)
            legal = ~jnp.isnan(value) if bound else jnp.isfinite(value)
            fields[field.name], valid = jnp.where(legal, value, 0), valid & legal.all()
    return dataclasses.replace(one, **fields), valid


def _without_steps(status: Array, dtype: Any, options: Options) -> Found:
    steps, zero = jnp.zeros_like(status), jnp.zeros((), dtype)
    if options.progress:
        Progress("projection", options.max_steps).close(steps, zero)
    return Found(jnp.zeros(0, dtype), zero, status, steps, options.blank_history(dtype))


def _closed_form(one: Any, raw: Array, options: Options) -> tuple[Array, Array, Found]:
    """Returns the projection onto a lone simple set, and its multipliers."""
    y = one.project(raw)
    empty = jnp.isnan(y)
    y = jnp.where(empty, raw, y)
    multipliers = one._part(raw - y) if isinstance(one, SimpleSet) else raw - y
    if isinstance(one, sets.Simplex):
        level = multipliers[jnp.argmax(one._part(raw))]
        multipliers = jnp.append(level, multipliers - level)
    status = first_status((empty.any(), Status.INFEASIBLE), (True, Status.SOLVED))
    return y, multipliers, _without_steps(status, raw.dtype, options)


def _iterative(
    constraints: Sequence[ConvexSet],
    factors: Factors | None,
    raw: Array,
    start: Array | None,
    valid: Array,
    settings: tuple[Array, Array, Array],
    cutoff: float,
    options: Options,
) -> tuple[Array, Array, Found, Array]:
    """Also returns whether the point itself, after rounding, bears out a success."""
    rtol, atol, rho = settings
    blocks, order = to_blocks(constraints, len(raw))
    fresh = factors is None
    if factors is None:
        factors = factorize(blocks, len(raw), options.method, rho, cutoff)
    factors = jax.tree.map(
        lambda x: jnp.asarray(x, bool if x.dtype == bool else raw.dtype), factors
    )
    assert factors is not None
    equal = [block for block in blocks if block.kind == Kind.ZERO]
    others = blocks[len(equal) :]
    b = -factors.equality_scale * stack_field(equal, "offset", 0, raw.dtype)
    dual, tolerance, empty = reduce(
        others, factors, raw, b, (rtol, atol), cutoff, fresh
    )
    y = y0 = dot(raw, factors.null) + apply(factors.inverse, b) if equal else raw

    tolerance = lax.stop_gradient(tolerance)
    if others:
        if start is not None:
            earlier = start[order[len(b) :]] / factors.row_scale
            start = jnp.where(jnp.isfinite(earlier).all(), earlier, 0)
        fixed = lax.stop_gradient((dual, factors, tolerance, rho, start))
        found = search(*fixed, valid, options)
        # The derivative is as accurate, relative to its size, as the point.
        accuracy = tolerance.rtol + tolerance.atol * inverse_or_one(tolerance.reach)
        accuracy = jnp.clip(accuracy, tolerance.rounding, 1e-3)
        mu = with_derivative(found.mu, dual, accuracy)
        y = y0 - dot(mu, factors.rows)
    else:
        found = _without_steps(jnp.int32(Status.SOLVED), raw.dtype, options)
        mu = found.mu
    status = jnp.where(empty, jnp.int32(Status.INFEASIBLE), found.status)

    nu = dot(raw - y0, factors.inverse) - dot(mu, factors.coupling)
    scaled = jnp.concatenate([factors.equality_scale * nu, factors.row_scale * mu])
    history = found.history
    if history is not None:
        offset = lax.stop_gradient(((raw - y0) ** 2).sum() / 2)
        history = history._replace(value=history.value + offset)

    # The steps take the equalities for granted, which rounding may not allow.
    missed = [apply(jnp.asarray(block.matrix, raw.dtype), y) for block in equal]
    missed = factors.equality_scale * jnp.concatenate([b[:0], *missed]) - b
    size = jnp.maximum(largest(y), largest(raw)) * np.sqrt(len(raw)).item()
    holds = largest(missed) <= atol + (rtol + 10 * cutoff) * size
    found = found._replace(status=status, history=history)
    return y, scaled[np.argsort(order)], found, holds


def project(
    constraints: Sequence[ConvexSet],
    factors: Factors | None,
    raw: Array,
    start: Array | None,
    settings: tuple[Array, Array, Array],
    cutoff: float,
    options: Options,
) -> tuple[ProjectionSolution, Array]:
    """Returns the solution, and its point with NaN for a sample that has none.

    Args:
        constraints: The sets, in the dtype of `raw`.
        factors: Of their matrices, or None to compute them here.
        raw: The point to project.
        start: The multipliers of an earlier solution.
        settings: `rtol`, `atol` and `rho`.
        cutoff: The relative size of the data's rounding.
        options: The static settings.
    """
    valid = jnp.isfinite(raw).all()
    raw = jnp.where(jnp.isfinite(raw), raw, 0)
    cleaned = []
    for one in constraints:
        one, legal = _cleaned(one)
        cleaned.append(one)
        valid &= legal
    rtol, atol, rho = settings
    in_range = (rtol >= 0) & (atol >= 0) & (rho > 0) & (rho < jnp.inf)

    if has_closed_form(cleaned):
        (y, multipliers, found), holds = _closed_form(cleaned[0], raw, options), True
    else:
        y, multipliers, found, holds = _iterative(
            cleaned, factors, raw, start, valid & in_range, settings, cutoff, options
        )
    status = first_status(
        (~in_range, Status.INVALID_INPUT),
        (~valid, Status.NON_FINITE),
        (True, found.status),
    )
    usable = (status == Status.SOLVED) | (status == Status.MAX_STEPS)
    shown = usable | (status == Status.INFEASIBLE)

    def result(x: Array) -> Array:
        # Selects, so that not even a NaN flows back into a failed sample.
        return jnp.where(usable, x, jnp.where(shown, lax.stop_gradient(x), jnp.nan))

    violation = jnp.concatenate([y[:0], *(one.violation(y) for one in cleaned)])
    solution = ProjectionSolution(
        x=result(y),
        value=result(((y - raw) ** 2).sum() / 2),
        status=first_status(
            (usable & ~jnp.isfinite(y).all(), Status.NON_FINITE),
            ((status == Status.SOLVED) & ~jnp.asarray(holds), Status.STALLED),
            (True, status),
        ),
        steps=found.steps,
        residual=jnp.where(shown, found.residual, jnp.nan),
        history=found.history,
        violation=result(violation),
        multipliers=result(multipliers),
    )
    return solution, jnp.where(usable, y, jnp.nan)

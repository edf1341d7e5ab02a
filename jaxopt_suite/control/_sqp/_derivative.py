"""What a solve keeps of its last point, and the implicit derivative there."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxopt_suite._core import (
    FALSE,
    ZERO,
    Solution,
    envelope,
    implicit_root,
    is_valid,
    with_derivative_of,
)
from jaxopt_suite._numerics import finite_or_zero
from jaxopt_suite.control._sqp._model import (
    KKTSystem,
    Model,
    Quadratic,
    lagrangian_grad,
)
from jaxopt_suite.control._sqp._optimality import Point
from jaxopt_suite.control._sqp._scaling import Scales, positive_or


class Summary(NamedTuple):
    """What a result needs of a point."""

    x: Array
    y: Array
    value: Array  # with the price of the soft rows
    residual: Array
    violation: Array
    total: Array  # of the violation that is not paid for

    @staticmethod
    def of(model: Model, p: Point) -> "Summary":
        """Summarizes a point."""
        violation = p.violation + abs(p.paid)
        value = p.value + model.cost_of(violation)
        return Summary(p.x, p.y, value, p.residual, violation, p.violation.sum())


class Outcome(NamedTuple):
    """The point that a solve returns, and what its derivative needs."""

    point: Summary
    quadratic: Quadratic
    active: Array
    paid: Array  # the signed violation of each row whose multiplier is its price
    row_tolerance: Array
    dual_scale: Array  # the typical size of each entry of the Lagrangian's gradient
    row_scale: Array
    multiplier_scale: Array
    qp_steps: Array = ZERO
    singular: Array = FALSE  # whether rounding leaves the derivative of x open
    sample: Any = None  # as in `Model`


def outcome_at(
    best: Summary, point: Point, scales: Scales, active: Array, paid: Array
) -> Outcome:
    """Returns the outcome with the point to return, and the last one's derivatives."""
    rows = point.row_scales
    sizes = (
        (point.cost + point.curvature) / scales.length,
        jnp.minimum(rows.norm, 10 * point.quadratic.absolute.jvp(point.size)),
        (rows.cost + rows.curvature) / rows.norm,
    )
    best = best._replace(x=finite_or_zero(best.x), y=finite_or_zero(best.y))
    given = best, point.quadratic, active, paid, point.row_tolerance
    dual, row, multiplier = (positive_or(x, 1) for x in sizes)
    return Outcome(*given, dual, row, multiplier)


def differentiate(model: Model, found: Solution, state: Outcome) -> dict[str, Any]:
    """Returns x, the value and the multipliers, with their derivatives."""
    valid, (x0, y0) = is_valid(found.status), (state.point.x, state.point.y)
    active, paid = state.active & valid | model.exact, (state.paid != 0) & valid
    by_structure = type(state.quadratic).solve_kkt

    def offsets(x: Array) -> tuple[Array, Array]:
        value, c = model.evaluate(x)
        return value, c - finite_or_zero(model.bound(y0))

    def fixed() -> Array:
        """The multiplier of a row that is not active: 0, its price or its penalty."""
        return jnp.where(paid, jnp.sign(state.paid) * model.price_or(0 * y0), y0)

    # A dense factorization pivots by the rows' sizes, so it gets them scaled.
    scales = state.dual_scale, state.row_scale, state.multiplier_scale
    dual_scale, row_scale, multiplier_scale = (1, 1, 1) if by_structure else scales

    def conditions(point: tuple[Array, Array]) -> tuple[Array, Array]:
        x, y = point
        dual, (_, c) = lagrangian_grad(offsets, 1, jnp.where(active, y, fixed()))(x)
        dual += jnp.where(state.singular, jnp.nan, 0) * (x - x0)
        return (
            jnp.where(model.unused, x, dual / dual_scale),
            jnp.where(active, c / row_scale, (y - fixed()) / multiplier_scale),
        )

    def lagrangian(point: tuple[Array, Array]) -> Array:
        x, y = point
        value, c = model.evaluate(x)
        value += model.cost_of(jnp.where(paid, abs(model.excess(c)), 0))
        c -= finite_or_zero(model.bound(y0))
        return value + jnp.where(active & valid, y * c, 0).sum()

    # This makes dependent active rows solvable.
    regularization = 10 * jnp.finfo(x0.dtype).eps * active / state.multiplier_scale
    options: dict[str, Any] = {"shift": (jnp.zeros_like(x0), -regularization)}
    if by_structure:
        sizes = state.dual_scale, state.row_scale, regularization
        system = KKTSystem(state.quadratic, active, model.unused, *sizes)
        options = {"linear_solver": jax.tree_util.Partial(by_structure, system)}
    x, y = implicit_root(conditions, (x0, y0), valid=valid, **options)
    value = with_derivative_of(found.value, envelope(lagrangian, (x, y), valid=valid))
    return {"x": x, "value": value} | model.multiplier_fields(y)

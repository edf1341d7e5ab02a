"""Implicit derivatives of a solution, in both modes and at any order.

At a solution each row is inactive, active, or saturated: violated, with its multiplier
at the penalty. A saturated row adds a constant to the gradient, so an infeasible
problem needs no special case. The smoothed derivative has the same equations, with a
dual regularization delta for each row.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxopt_suite import _kernels
from jaxopt_suite._core import Status, custom_linear_solve, is_among, keep_rule
from jaxopt_suite._numerics import finite_or_zero, matmul
from jaxopt_suite.qp import _backend
from jaxopt_suite.qp._forms import Form
from jaxopt_suite.qp._interior_point import central_point
from jaxopt_suite.qp._jax_solver import Inputs, Outcome, Settings
from jaxopt_suite.qp._optimality import ACTIVE, SATURATED
from jaxopt_suite.qp._problem import Data, factorize, relaxed, scale


class _Linearization(NamedTuple):
    """`d(C x - bound) = delta (dy - gain d penalty)`, around x and y."""

    x: Array
    y: Array
    delta: Array  # 0 for an active row, and inf for one whose y is fixed
    upper_weight: Array  # of the upper bound in `bound`
    gain: Array  # the derivative of y in the penalty, at a fixed C x


def _exact(found: Outcome) -> _Linearization:
    dtype, states = found.x.dtype, found.states
    return _Linearization(
        found.x,
        found.y,
        jnp.where(abs(states) == ACTIVE, 0, jnp.inf).astype(dtype),
        (states > 0).astype(dtype),
        jnp.where(abs(states) == SATURATED, jnp.sign(states), 0).astype(dtype),
    )


@jax.jit
def _central(data: Data, weight: Array, smoothing: Array) -> _Linearization:
    form = data.form()
    problem = scale(data, form, factorize(form, gram=False), smoothing, smoothing)
    problem = relaxed(problem, weight)
    point, (upper, lower), gains = central_point(problem, smoothing / problem.x_cost)
    return _Linearization(
        finite_or_zero(point.x * problem.x_unit),
        finite_or_zero(point.y * problem.y_unit),
        problem.row_unit / problem.y_unit / (upper + lower),
        jnp.where(lower > 0, finite_or_zero(upper / (upper + lower)), 1),
        finite_or_zero(jnp.subtract(*gains)),
    )


@jax.custom_jvp
def _smoothed(data: Data, weight: Array, smoothing: Array) -> _Linearization:
    return _kernels.run_looped(_central, data, weight, smoothing)


@_smoothed.defjvp
def _(primals: Any, tangents: Any) -> Any:
    raise TypeError(
        "solve_qp has no second derivative with smoothing: pass smoothing=None."
    )


def _bounds(data: Data, upper_weight: Array) -> Array:
    lower, upper = finite_or_zero(data.lower), finite_or_zero(data.upper)
    return upper_weight * upper + (1 - upper_weight) * lower


def _solution_tangents(
    form: Form,
    data: Data,
    d_data: Data,
    at: _Linearization,
    usable: Array,
    impl: _kernels.Implementation,
) -> tuple[Array, Array]:
    """Returns the tangents of x and y."""
    involved = jnp.isfinite(at.delta)
    saturated = (at.gain != 0) & jnp.isfinite(data.penalty)
    of_penalty = jnp.where(saturated, at.gain * d_data.penalty, 0)

    def conditions(data: Data) -> tuple[Array, Array]:
        form = data.operator()
        stationarity = form.hvp(at.x) + data.q + form.vjp(at.y)
        return stationarity, form.jvp(at.x) - _bounds(data, at.upper_weight)

    _, (f, g) = jax.jvp(conditions, (data,), (d_data,))
    rhs = jnp.concatenate([-f - form.vjp(of_penalty), jnp.where(involved, -g, 0)])
    n = form.size

    def matvec(vector: Array) -> Array:
        dx, dy = vector[:n], vector[n:]
        given = form.jvp(dx) - finite_or_zero(at.delta) * dy
        stationarity = form.hvp(dx) + form.vjp(jnp.where(involved, dy, 0))
        return jnp.concatenate([stationarity, jnp.where(involved, given, -dy)])

    matrices, delta = lax.stop_gradient((data.matrices, at.delta))

    def solve(_: Any, rhs: Array) -> Array:
        f, g = rhs[:n], rhs[n:]
        dx, dy = _backend.solve_linearized(matrices, delta, f, g, impl)
        found = jnp.concatenate([dx, jnp.where(involved, dy, -g)])
        # Without a solution there is no derivative, yet a masked loss must get 0.
        return jnp.where((rhs == 0).all(), 0, jnp.where(usable, found, jnp.nan))

    found = custom_linear_solve(matvec, rhs, solve, symmetric=True)
    return found[:n], found[n:] + of_penalty


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _with_penalties(
    settings: Settings, data: Data, inputs: Inputs, smoothing: Array | None
) -> Outcome:
    found = _backend.on_backend(data, inputs, settings)
    if data.box and settings.exact:  # so that rounding leaves no -1e-19 for x >= 0
        box = jnp.s_[-len(found.x) :]
        holds = (found.status == Status.SOLVED) & (found.violation[box] == 0)
        inside = jnp.clip(found.x, data.lower[box], data.upper[box])
        found = found._replace(x=jnp.where(holds, inside, found.x))
    cost = matmul(finite_or_zero(data.penalty), abs(found.violation))
    return found._replace(objective=found.objective + cost)


@_with_penalties.defjvp
def _(settings: Settings, primals: Any, tangents: Any) -> tuple[Outcome, Outcome]:
    (data, inputs, smoothing), d_data = primals, tangents[0]
    if smoothing is None and not settings.exact:
        settings = dataclasses.replace(settings, differentiated=True)
    found = with_derivative(data, inputs, smoothing, settings)
    usable = is_among(
        found.status, Status.SOLVED, Status.MAX_STEPS, Status.STALLED, Status.INFEASIBLE
    )
    usable &= ~jnp.isnan(found.weight)
    form = data.operator().map_entries(lambda x: jnp.where(usable, x, 0))
    at = exact = _exact(found)
    if smoothing is not None:
        at = keep_rule(_smoothed)(data, lax.stop_gradient(found.weight), smoothing)
    dx, dy = _solution_tangents(form, data, d_data, at, usable, settings.impl)

    side = lax.stop_gradient(jnp.sign(found.violation))
    upper_weight = jnp.where(side == 0, exact.upper_weight, side > 0)

    def at_solution(data: Data) -> tuple[Array, Array]:
        x, form = found.x, data.operator()
        distance = form.jvp(x) - _bounds(data, upper_weight)
        cost = matmul(finite_or_zero(data.penalty), abs(found.violation))
        return matmul(x, form.hvp(x) / 2 + data.q) + cost, distance

    _, (d_cost, d_distance) = jax.jvp(at_solution, (data,), (d_data,))
    d_violation = jnp.where(side != 0, d_distance + form.jvp(dx), 0)
    # The envelope theorem covers the penalty that hard rows were given, and the value
    # leaves that out.
    left_out = jnp.where(jnp.isinf(data.penalty), found.y, 0)
    d_value = d_cost + matmul(found.y, d_distance) - matmul(left_out, d_violation)

    return found, jax.custom_derivatives.zero_from_primal(found)._replace(
        x=dx, y=dy, violation=d_violation, objective=d_value
    )


def with_derivative(
    data: Data, inputs: Inputs, smoothing: Array | None, settings: Settings
) -> Outcome:
    """Solves one problem, differentiably. The objective includes finite penalties."""
    return keep_rule(functools.partial(_with_penalties, settings))(
        data, inputs, smoothing
    )

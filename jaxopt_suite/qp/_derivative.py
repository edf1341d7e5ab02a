"""Implicit derivatives of a solution, in both modes and at any order.

At a solution each row is idle, held on a bound, or saturated: broken, with its
multiplier at the penalty. A saturated row is a constant force, so an infeasible problem
needs no special case. The smoothed derivative has the same equations, with rows that
give way like springs.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxopt_suite import _kernels
from jaxopt_suite._core import Status, keep_rule
from jaxopt_suite._numerics import matmul
from jaxopt_suite.qp import _backend
from jaxopt_suite.qp._arrays import finite_or_zero
from jaxopt_suite.qp._driver import Inputs, Outcome, Settings
from jaxopt_suite.qp._forms import MatrixFree, make_form
from jaxopt_suite.qp._interior_point import central_point
from jaxopt_suite.qp._optimality import ACTIVE, SATURATED
from jaxopt_suite.qp._problem import Data, factorize, relaxed, scale


class _Linearization(NamedTuple):
    """`d(C x - bound) = compliance (dy - gain d penalty)`, around x and y."""

    x: Array
    y: Array
    compliance: Array  # 0 for a held row, and inf for one that does not touch
    upper_share: Array  # of the upper bound in `bound`
    gain: Array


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
    data = _kernels.vary_like(data, data, weight, smoothing)
    form = make_form(*data[:3], box=data.box)
    problem = scale(data, form, factorize(form, gram=False), smoothing, smoothing)
    problem = relaxed(problem, weight)
    point, stiffness, gain = central_point(problem, smoothing / problem.x_cost)
    y_unit, total = problem.y_unit, stiffness.sum(0)
    return _Linearization(
        finite_or_zero(point.x * problem.x_unit),
        finite_or_zero(point.y * y_unit),
        problem.row_unit / y_unit / total,
        jnp.where(stiffness[1] > 0, finite_or_zero(stiffness[0] / total), 1),
        finite_or_zero(gain[0] - gain[1]),
    )


@jax.custom_jvp
def _smoothed(data: Data, weight: Array, smoothing: Array) -> _Linearization:
    return _kernels.run_looped(_central, data, weight, smoothing)


@_smoothed.defjvp
def _(primals: Any, tangents: Any) -> Any:
    raise TypeError(
        "solve_qp has no second derivative with smoothing: pass smoothing=None."
    )


def _form(data: Data) -> MatrixFree:
    return MatrixFree(data.box, *data[:3])


def _bounds(data: Data, upper_share: Array) -> Array:
    lower, upper = finite_or_zero(data.lower), finite_or_zero(data.upper)
    return upper_share * upper + (1 - upper_share) * lower


def _solution_tangents(
    form: MatrixFree,
    data: Data,
    d_data: Data,
    at: _Linearization,
    usable: Array,
    engine: _kernels.Engine,
) -> tuple[Array, Array]:
    """Returns the tangents of x and y."""
    touching = jnp.isfinite(at.compliance)
    priced = (at.gain != 0) & jnp.isfinite(data.penalty)
    pushed = jnp.where(priced, at.gain * d_data.penalty, 0)

    def conditions(data: Data) -> tuple[Array, Array]:
        form = _form(data)
        stationarity = form.hessian(at.x) + data.q + form.columns(at.y)
        return stationarity, form.rows(at.x) - _bounds(data, at.upper_share)

    _, (f, g) = jax.jvp(conditions, (data,), (d_data,))
    rhs = jnp.concatenate([-f - form.columns(pushed), jnp.where(touching, -g, 0)])
    n = form.size

    def matvec(vector: Array) -> Array:
        dx, dy = vector[:n], vector[n:]
        given = form.rows(dx) - finite_or_zero(at.compliance) * dy
        forces = form.hessian(dx) + form.columns(jnp.where(touching, dy, 0))
        return jnp.concatenate([forces, jnp.where(touching, given, -dy)])

    matrices, compliance = lax.stop_gradient((data[:3], at.compliance))

    def solve(_: Any, rhs: Array) -> Array:
        f, g = rhs[:n], rhs[n:]
        dx, dy = _backend.solve_linearized(matrices, compliance, f, g, engine)
        found = jnp.concatenate([dx, jnp.where(touching, dy, -g)])
        # Without a solution there is no derivative, yet a masked loss must get 0.
        return jnp.where((rhs == 0).all(), 0, jnp.where(usable, found, jnp.nan))

    found = lax.custom_linear_solve(matvec, rhs, solve, symmetric=True)
    return found[:n], found[n:] + pushed


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _solve(
    settings: Settings, data: Data, inputs: Inputs, smoothing: Array | None
) -> Outcome:
    found = _backend.solve(data, inputs, settings)
    if data.box and settings.exact:  # so that rounding leaves no -1e-19 for x >= 0
        box = jnp.s_[-len(found.x) :]
        holds = (found.status == Status.SOLVED) & (found.violation[box] == 0)
        inside = jnp.clip(found.x, data.lower[box], data.upper[box])
        found = found._replace(x=jnp.where(holds, inside, found.x))
    cost = matmul(finite_or_zero(data.penalty), abs(found.violation))
    return found._replace(objective=found.objective + cost)


@_solve.defjvp
def _(settings: Settings, primals: Any, tangents: Any) -> tuple[Outcome, Outcome]:
    (data, inputs, smoothing), d_data = primals, tangents[0]
    found = solve(data, inputs, smoothing, settings)
    usable = found.status <= Status.INFEASIBLE
    form = _form(data).map_entries(lambda x: jnp.where(usable, x, 0))
    at = exact = _exact(found)
    if smoothing is not None:
        at = keep_rule(_smoothed)(data, lax.stop_gradient(found.weight), smoothing)
    dx, dy = _solution_tangents(form, data, d_data, at, usable, settings.engine)

    side = lax.stop_gradient(jnp.sign(found.violation))
    upper_share = jnp.where(side == 0, exact.upper_share, side > 0)

    def at_solution(data: Data) -> tuple[Array, Array]:
        x, form = found.x, _form(data)
        distance = form.rows(x) - _bounds(data, upper_share)
        cost = matmul(finite_or_zero(data.penalty), abs(found.violation))
        return matmul(x, form.hessian(x) / 2 + data.q) + cost, distance

    _, (d_cost, d_distance) = jax.jvp(at_solution, (data,), (d_data,))
    d_violation = jnp.where(side != 0, d_distance + form.rows(dx), 0)
    # The envelope theorem covers the penalty that hard rows were given, and the value
    # leaves that out.
    left_out = jnp.where(jnp.isinf(data.penalty), found.y, 0)
    d_value = d_cost + matmul(found.y, d_distance) - matmul(left_out, d_violation)

    return found, jax.custom_derivatives.zero_from_primal(found)._replace(
        x=dx, y=dy, violation=d_violation, objective=d_value
    )


def solve(
    data: Data, inputs: Inputs, smoothing: Array | None, settings: Settings
) -> Outcome:
    """Solves one problem, differentiably. The objective includes finite penalties."""
    return keep_rule(functools.partial(_solve, settings))(data, inputs, smoothing)

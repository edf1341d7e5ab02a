"""The linear system of a plan's derivative, by an LU factorization stage after stage.

Riccati's recursion cannot hold a row exactly, and needs a convex problem without the
rows. So this is Gaussian elimination with partial pivoting, on the unknowns

    (the costate that leads to stage k, z_k, y_k).

They appear in the stage's stationarity, its rows, its defect, and the equations that
the stage before left over. Those in turn leave as many equations as there are states,
in the next costate and the next state. Time and memory are linear in the horizon.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.linalg import solve_triangular

from jaxopt_suite._core import lapack, repeat, scan
from jaxopt_suite._numerics import matmul
from jaxopt_suite.control._sqp._model import KKTSystem

_REFINEMENTS = 2  # which remove the regularization's bias


class _Stage(NamedTuple):
    """The factors of one stage."""

    lu: Array
    order: Array
    coupling: Array  # the eliminated equations' terms in the next stage


def _by_equation(system: KKTSystem, of_x: Array, of_rows: Array, fill: int) -> Array:
    """Orders a number for each equation by stage. The last stage has no defect."""
    defects, local = system.quadratic.split(of_rows)
    defects = jnp.pad(defects, ((0, 1), (0, 0)), constant_values=fill)
    return jnp.hstack([system.quadratic.by_stage(of_x), local, defects])


def _factor(system: KKTSystem) -> _Stage:
    stages, dtype = system.quadratic, system.dual_scale.dtype
    (_, states, size), rows = stages.dynamics.shape, stages.local.shape[1]
    own = states + size + rows
    link = -jnp.eye(size, states, dtype=dtype)

    def zeros(*shape: int) -> Array:
        return jnp.zeros(shape, dtype)

    def eliminate(left_over: Array, data: tuple[Array, ...]) -> tuple[Array, _Stage]:
        H, F, G, unused, active, delta, scale, linked = data
        G, diagonal = active[:, None] * G, jnp.diag(jnp.where(active, -delta, 1))
        H += jnp.diag(unused.astype(dtype))
        equations = jnp.block(
            [
                [link, H, G.T, F.T, zeros(size, states)],
                [zeros(rows, states), G, diagonal, zeros(rows, 2 * states)],
                [zeros(states, states), F, zeros(states, rows + states), linked],
            ]
        )
        left_over = jnp.pad(left_over, ((0, 0), (0, own)))
        matrix = jnp.vstack([left_over, equations / scale[:, None]])
        lu, _, order = lax.linalg.lu(matrix[:, :own])
        coupling, rest = _forward(lu, matrix[order, own:])
        return rest, _Stage(lu, order, coupling)

    before_last = jnp.arange(len(stages.hessian)) < len(stages.dynamics)
    data = (
        stages.hessian,
        jnp.pad(stages.dynamics, ((0, 1), (0, 0), (0, 0))),
        stages.local,
        stages.by_stage(system.unused),
        stages.split(system.active)[1],
        stages.split(system.regularization * system.row_scale)[1],
        _by_equation(system, system.dual_scale, system.row_scale, 1),
        before_last[:, None, None] * link[:states],
    )
    return scan(eliminate, jnp.eye(states, 2 * states, states, dtype), data)[1]


def _forward(lu: Array, permuted: Array) -> tuple[Array, Array]:
    """Applies the inverse of L. Returns the eliminated equations, and the others."""
    own = lu.shape[1]
    first = solve_triangular(lu[:own], permuted[:own], lower=True, unit_diagonal=True)
    return first, permuted[own:] - matmul(lu[own:], first)


def _substitute(factors: _Stage, rhs: Array) -> Array:
    own, following = factors.coupling.shape[1:]

    def forward(left_over: Array, data: tuple[_Stage, Array]) -> tuple[Array, Array]:
        stage, b = data
        done, rest = _forward(stage.lu, jnp.concatenate([left_over, b])[stage.order])
        return rest, done

    def backward(after: Array, data: tuple[_Stage, Array]) -> tuple[Array, Array]:
        stage, b = data
        found = solve_triangular(stage.lu[:own], b - matmul(stage.coupling, after))
        return found[:following], found

    zeros = jnp.zeros(following, rhs.dtype)
    _, half = scan(forward, zeros[: following // 2], (factors, rhs))
    return scan(backward, zeros, (factors, half), reverse=True)[1]


def solve_kkt(
    system: KKTSystem, matvec_fn: Callable[[Array], Array], b: Array
) -> Array:
    """Solves the symmetric system for x and y, joined. `matvec_fn` is its product."""
    (_, states, size), count = system.quadratic.dynamics.shape, len(system.unused)
    factors = lapack(_factor, system)

    def refine(last: Array) -> Array:
        f, g = jnp.split(b - matvec_fn(last), [count])
        rhs = _by_equation(system, f / system.dual_scale, g / system.row_scale, 0)
        found = lapack(_substitute, factors, rhs)
        costates, z, y = jnp.split(found, [states, states + size], 1)
        x = jnp.where(system.unused, f, z.ravel())
        return last + jnp.concatenate([x, costates[1:].ravel(), y.ravel()])

    return repeat(1 + _REFINEMENTS, refine, jnp.zeros_like(b))

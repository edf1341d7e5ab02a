"""A problem without structure: dense derivatives, and steps by `qp.solve_qp`."""

import dataclasses
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.linalg import cho_solve

from jaxopt_suite import qp
from jaxopt_suite._numerics import matmul
from jaxopt_suite.control._model import Model, Quadratic, Subproblem, slope_fn


class Dense(Quadratic):
    """The rows are the equalities, the inequalities and, if bounded, x itself."""

    jacobian: Array

    def curve(self, d: Array) -> Array:
        return matmul(self.hessian, d)

    def rows(self, d: Array) -> Array:
        return matmul(self.jacobian, d)

    def columns(self, y: Array) -> Array:
        return matmul(y, self.jacobian)

    def stiffened(self, shift: Array, weights: Array) -> Self:
        added = matmul(self.jacobian.T * weights, self.jacobian)
        added += jnp.diag(shift)
        return dataclasses.replace(self, hessian=self.hessian + added)

    def diagonal(self) -> Array:
        return abs(jnp.diag(self.hessian))

    def factor(self) -> tuple[Array, Array]:
        lower = jnp.linalg.cholesky(self.hessian)
        return lower, jnp.isfinite(lower[-1, -1])

    def solve(
        self, factors: Array, slope: Array, offsets: Array
    ) -> tuple[Array, Array]:
        return -cho_solve((factors, True), slope), jnp.zeros_like(offsets)

    def pooled_matrices(self, used: Array) -> tuple[Array, Array]:
        return abs(self.hessian), used[:, None] * abs(self.jacobian)


def qp_arguments(
    quadratic: Any, vectors: tuple[Array, Array, Array], ends: list[int]
) -> dict[str, Any]:
    """Returns the arguments of `solve_qp` for the rows' bounds and penalties."""
    A, G, box = jnp.split(quadratic.jacobian, ends)
    lower, upper, penalty = (jnp.split(x, ends) for x in vectors)
    return {
        "P": quadratic.hessian,
        "q": quadratic.gradient,
        "A": A,
        "b": upper[0],
        "G": G,
        "h": upper[1],
        "penalty": {"eq": penalty[0], "ineq": penalty[1]},
    } | ({"lb": lower[2], "ub": upper[2]} if len(box) else {})


def _price_flat_rows(
    quadratic: Dense, task: Subproblem
) -> tuple[Dense, Subproblem, Array]:
    """Moves into the gradient the broken soft rows that a step can hardly change.

    Their penalty is linear, and their multipliers, also returned, are known. Left in,
    a row near the minimum of its violation would put its bound, and so the QP's scale,
    arbitrarily far away.
    """
    excess = jnp.maximum(task.lower, -task.upper)
    reach = quadratic.map_entries(abs).rows(task.length)
    flat = (reach < jnp.finfo(reach.dtype).eps * excess) & jnp.isfinite(task.penalty)
    y = jnp.where(flat, jnp.where(task.upper < 0, task.penalty, -task.penalty), 0)
    gradient = quadratic.gradient + quadratic.columns(y)
    jacobian = jnp.where(flat[:, None], 0, quadratic.jacobian)
    lower, upper, guess = (
        jnp.where(flat, 0, x) for x in (task.lower, task.upper, task.y)
    )
    task = task._replace(lower=lower, upper=upper, y=guess)
    return Dense(gradient, quadratic.hessian, jacobian), task, y


def dense_model(
    problem_fn: Callable[[Array], tuple[Array, ...]],
    x: Array,
    bounds: tuple[Array, Array] | None,
    **qp_options: Any,
) -> tuple[Model, list[int]]:
    """Returns the model of `x -> f, equalities, inequalities`, and where those end."""
    _, eq, ineq = jax.eval_shape(problem_fn, x)
    ends = [eq.size, eq.size + ineq.size]
    infinite = jnp.full_like(x, jnp.inf)
    lb, ub = bounds or (-infinite, infinite)

    def joined(eq: Any, ineq: Any, box: Array) -> Array:
        blocks = (
            jnp.broadcast_to(eq, ends[0]),
            jnp.broadcast_to(ineq, ends[1] - ends[0]),
        )
        return jnp.concatenate([*blocks, box][: 3 if bounds else 2], dtype=box.dtype)

    def evaluate(x: Array) -> tuple[Array, Array]:
        value, eq, ineq = problem_fn(x)
        return value, joined(eq, ineq, x)

    def expand(x: Array, y: Array, weight: Array) -> Dense:
        hessian, (gradient, jacobian) = jax.jacfwd(slope_fn(evaluate, weight, y))(x)
        return Dense(gradient, (hessian + hessian.T) / 2, jacobian)

    def solve(quadratic: Dense, task: Subproblem) -> tuple[Array, Array, Array]:
        quadratic, task, of_flat = _price_flat_rows(quadratic, task)
        y, z, z_box = jnp.split(task.y, ends)
        zero, unknown = jnp.zeros_like(quadratic.gradient), (None,) * 5
        guess: Any = (zero, *unknown, y, z, z_box if bounds else zero, None)
        floor = 10 * jnp.finfo(zero.dtype).eps
        found = qp.solve_qp(
            **qp_arguments(quadratic, task[:3], ends),
            init=qp.QPSolution(*guess),
            rtol=jnp.maximum(jnp.minimum(task.accuracy, task.error / 1e4), floor),
            **qp_options,
        )
        y = jnp.where(of_flat != 0, of_flat, joined(found.y, found.z, found.z_box))
        return found.x, y, found.steps

    none = jnp.zeros(x.shape, bool)
    model = Model(
        evaluate,
        expand,
        solve,
        joined(0, -jnp.inf, lb),
        joined(0, 0, ub),
        soft=joined(True, True, none),
        exact=joined(False, False, none),
        lb=lb,
        ub=ub,
        unused=none,
        budget=qp_options.get("max_steps"),
    )
    return model, ends

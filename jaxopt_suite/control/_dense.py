"""A problem without structure: dense derivatives, and steps by `qp.solve_qp`."""

import dataclasses
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.linalg import cho_solve

from jaxopt_suite import qp
from jaxopt_suite._core import checks
from jaxopt_suite._numerics import cholesky, matmul
from jaxopt_suite.control._sqp._model import (
    Model,
    Quadratic,
    Subproblem,
    lagrangian_grad,
)


class Dense(Quadratic):
    """The rows are the equalities, the inequalities and, if bounded, x itself."""

    jacobian: Array

    def hvp(self, d: Array) -> Array:
        return matmul(self.hessian, d)

    def jvp(self, d: Array) -> Array:
        return matmul(self.jacobian, d)

    def vjp(self, y: Array) -> Array:
        return matmul(y, self.jacobian)

    def regularized(self, shift: Array, weights: Array) -> Self:
        added = matmul(self.jacobian.T * weights, self.jacobian)
        added += jnp.diag(shift)
        return dataclasses.replace(self, hessian=self.hessian + added)

    def diagonal(self) -> Array:
        return abs(jnp.diag(self.hessian))

    def factor(self) -> tuple[Array, Array]:
        lower = cholesky((self.hessian + self.hessian.T) / 2)
        return lower, jnp.isfinite(lower[-1, -1])

    def solve(self, factors: Array, g: Array, offsets: Array) -> tuple[Array, Array]:
        return -cho_solve((factors, True), g), jnp.zeros_like(offsets)

    def pooled_matrices(self, used: Array) -> tuple[Array, Array]:
        return abs(self.hessian), used[:, None] * abs(self.jacobian)


def qp_arguments(
    quadratic: Any, task: Subproblem, by_kind: Any
) -> tuple[dict[str, Any], Array]:
    """Returns a step's QP as the arguments of `solve_qp`, and its flat rows' y."""
    quadratic, task, of_flat = _without_flat_rows(quadratic, task)
    # A warm start is read for x and its multipliers alone.
    guess: Any = dict.fromkeys(a.name for a in dataclasses.fields(qp.QPSolution))
    guess["y"], guess["z"], guess["z_box"] = by_kind(task.y)
    guess["x"] = jnp.zeros_like(quadratic.gradient)
    jacobian, lower, upper, penalty = map(
        by_kind, (quadratic.jacobian, task.lower, task.upper, task.penalty)
    )
    bounded = len(task.lower) > len(lower.eq) + len(lower.ineq)
    return {
        "P": quadratic.hessian,
        "q": quadratic.gradient,
        "A": jacobian.eq,
        "b": upper.eq,
        "G": jacobian.ineq,
        "h": upper.ineq,
        "penalty": {"eq": penalty.eq, "ineq": penalty.ineq},
        "init": qp.QPSolution(**guess),
    } | ({"lb": lower.box, "ub": upper.box} if bounded else {}), of_flat


def _without_flat_rows(
    quadratic: Dense, task: Subproblem
) -> tuple[Dense, Subproblem, Array]:
    """Moves into the gradient the violated soft rows that a step can hardly change.

    Their penalty is linear, and their multipliers, also returned, are known. Left in,
    a row near the minimum of its violation would put its bound, and so the QP's scale,
    arbitrarily far away.
    """
    violation = jnp.maximum(task.lower, -task.upper)
    change = quadratic.absolute.jvp(task.length)
    flat = change < jnp.finfo(change.dtype).eps * violation
    flat &= jnp.isfinite(task.penalty)
    y = jnp.where(flat, jnp.where(task.upper < 0, task.penalty, -task.penalty), 0)
    gradient = quadratic.gradient + quadratic.vjp(y)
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
    as_tree: Callable[[Array], Any] = lambda x: x,
    **qp_options: Any,
) -> Model:
    """Returns the model of `x -> f, equalities, inequalities`."""
    _, equalities, inequalities = (a.size for a in jax.eval_shape(problem_fn, x))
    checks.dense_size(
        "solve_nlp",
        max(x.size, equalities + inequalities),
        x.size,
        "Use control.solve_ocp for a problem in stages, qp.solve_qp for a sparse QP, "
        "or solvers.regularized_newton without constraints.",
    )
    lb, ub = bounds or (jnp.full_like(x, -jnp.inf), jnp.full_like(x, jnp.inf))

    def joined(eq: Any, ineq: Any, box: Array) -> Array:
        blocks = [
            jnp.broadcast_to(eq, equalities),
            jnp.broadcast_to(ineq, inequalities),
        ]
        return jnp.concatenate([*blocks, box] if bounds else blocks, dtype=box.dtype)

    def by_kind(rows: Array) -> qp.Violation:
        eq, ineq, box = jnp.split(rows, [equalities, equalities + inequalities])
        return qp.Violation(eq, ineq, box if bounds else jnp.zeros(x.shape, x.dtype))

    def multiplier_fields(rows: Array) -> dict[str, Any]:
        y, z, z_box = by_kind(rows)
        return {"y": y, "z": z, "z_box": as_tree(z_box)}

    def evaluate(x: Array) -> tuple[Array, Array]:
        value, eq, ineq = problem_fn(x)
        return value, joined(eq, ineq, x)

    def expand(x: Array, y: Array, weight: Array) -> Dense:
        gradient_fn = lagrangian_grad(evaluate, weight, y)
        hessian, (gradient, jacobian) = jax.jacfwd(gradient_fn)(x)
        return Dense(gradient, (hessian + hessian.T) / 2, jacobian)

    def solve(quadratic: Dense, task: Subproblem) -> tuple[Array, Array, Array]:
        arguments, of_flat = qp_arguments(quadratic, task, by_kind)
        floor = 10 * jnp.finfo(x.dtype).eps
        found = qp.solve_qp(
            **arguments,
            rtol=jnp.maximum(jnp.minimum(task.accuracy, task.error / 1e4), floor),
            **qp_options,
        )
        y = jnp.where(of_flat != 0, of_flat, joined(found.y, found.z, found.z_box))
        return found.x, y, found.steps

    none = jnp.zeros(x.shape, bool)
    return Model(
        evaluate,
        expand,
        solve,
        by_kind,
        multiplier_fields,
        lower=joined(0, -jnp.inf, lb),
        upper=joined(0, 0, ub),
        soft=joined(True, True, none),
        exact=joined(False, False, none),
        lb=lb,
        ub=ub,
        unused=none,
        budget=qp_options.get("max_steps"),
    )

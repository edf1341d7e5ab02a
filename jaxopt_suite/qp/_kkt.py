"""The optimality conditions for a known set of held rows: polishing and derivatives."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import optax
from jax import Array

from jaxopt_suite._core import while_loop
from jaxopt_suite._numerics import largest
from jaxopt_suite.qp._forms import Form
from jaxopt_suite.qp._optimality import Point, classify, implied, measure, same_states
from jaxopt_suite.qp._precision import precision_of
from jaxopt_suite.qp._problem import Problem

_REFINEMENTS = 40
_POLISH_ROUNDS = 4


class _Refinement(NamedTuple):
    x: Array
    y: Array
    error: Array  # before the last correction
    go_on: Array
    count: Array


class _Polish(NamedTuple):
    best: Point
    x: Array
    y: Array
    states: Array
    go_on: Array


def factor_kkt(form: Form, compliance: Array, size: Array) -> tuple[Any, Array]:
    """Factors a regularized neighbour of `solve_kkt`'s system, for a P of some size."""
    precision = precision_of(compliance)
    give = precision.give if form.direct else 1e-2
    weights = 1 / (compliance + give / size)
    return form.factor(precision.shift * size, weights), weights


def solve_kkt(
    form: Form,
    factored: tuple[Any, Array],
    compliance: Array,
    rhs: tuple[Array, Array],
    start: tuple[Array, Array],
) -> tuple[Array, Array]:
    """Solves `P x + C'y = f` and `C x - compliance y = g` by iterative refinement.

    A row of infinite compliance keeps its y. Dependent rows and a singular P are fine:
    what the system leaves open stays near the start.
    """
    factor, weights = factored
    held = jnp.isfinite(compliance)
    compliance = jnp.where(held, compliance, 0)
    eps = jnp.finfo(weights.dtype).eps

    def refine(now: _Refinement) -> _Refinement:
        x, y, last, _, count = now
        f = rhs[0] - form.hessian(x) - form.columns(y)
        g = jnp.where(held, rhs[1] - form.rows(x) + compliance * y, 0)
        dx = form.solve(factor, f + form.columns(weights * g), 1e-4)
        dy = weights * (form.rows(dx) - g)
        error = jnp.maximum(largest(f), largest(g))
        settled = (largest(dx) <= 10 * eps * largest(x)) & (count > 0)
        go_on = ((error < 0.97 * last) | (count < 2)) & ~settled
        return _Refinement(x + dx, y + dy, error, go_on, count + 1)

    last = while_loop(
        lambda now: now.go_on & (now.count < _REFINEMENTS),
        refine,
        _Refinement(
            *start, jnp.asarray(jnp.inf, weights.dtype), jnp.bool_(True), jnp.int32(0)
        ),
    )
    return last.x, last.y


def polish(problem: Problem, point: Point, best: Point, wanted: Array) -> Point:
    """Solves exactly on the rows that `point` holds, and mends the guess a few times.

    Returns the result if it passes the test or beats `best`, and otherwise `best`.
    """
    form = problem.form
    if not form.direct:
        return best
    size = jnp.where(problem.curvature > 0, problem.curvature, 1)

    def attempt(now: _Polish) -> _Polish:
        best, x, y, states, _ = now
        held, bounds, y = implied(problem, states, y)
        compliance = jnp.where(held, 0, jnp.inf).astype(x.dtype)
        factored = factor_kkt(form, compliance, size)
        x, y = solve_kkt(form, factored, compliance, (-problem.q, bounds), (x, y))
        found = measure(problem, x, y)
        best = optax.tree.where(found.error <= jnp.maximum(best.error, 1), found, best)
        following = classify(problem, found.rows, y)
        go_on = ~same_states(problem, states, following) & (found.error > 1e-3)
        return _Polish(best, x, y, following, go_on)

    states = classify(problem, point.rows, point.y)
    first = _Polish(best, point.x, point.y, states, wanted)
    return while_loop(
        lambda now: now.go_on, attempt, first, max_steps=_POLISH_ROUNDS
    ).best

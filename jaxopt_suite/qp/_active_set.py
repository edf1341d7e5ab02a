"""The fast path for a definite P: Newton's method on the dual.

Each step guesses every row's state at once and solves for the multipliers of the held
ones. A few steps are exact when it works; it may cycle, or hold more rows than there
are variables, and then the caller falls back.
"""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxopt_suite.qp._arrays import dot, finite_or_zero, loop, repeat
from jaxopt_suite.qp._forms import cholesky, cholesky_solve, lower_solve
from jaxopt_suite.qp._log import Log, Recorder
from jaxopt_suite.qp._optimality import (
    HELD,
    Point,
    classify,
    implied,
    measure,
    same_states,
)
from jaxopt_suite.qp._problem import Factors, Problem

_STEPS = 15
_ASCENT_STEPS = 24
_MOMENTUM = 0.8


def _ascend(problem: Problem, gram: Array, free_rows: Array, y: Array) -> Array:
    """Accelerated projected gradient on the dual.

    All its steps together cost about one of Newton's, and mend most of the first guess.
    """
    diagonal = jnp.maximum(gram.diagonal(), jnp.finfo(y.dtype).eps)
    # Stable by Gershgorin's theorem, up to (2 + 2 momentum) / (1 + 2 momentum).
    root = jnp.sqrt(diagonal)
    steps = 1.35 / jnp.maximum(root * dot(abs(gram), 1 / root), diagonal)
    matrix = jnp.eye(len(y), dtype=y.dtype) - steps[:, None] * gram
    low, high = (
        steps * (problem.curvature * bound - free_rows)
        for bound in (problem.lower, problem.upper)
    )

    def step(carry: tuple[Array, Array], _: None) -> tuple[tuple[Array, Array], None]:
        moved = dot(matrix, carry[0])
        ahead = moved + _MOMENTUM * (moved - carry[1])
        pushed = ahead - jnp.clip(ahead, low, high)
        return (jnp.clip(pushed, -problem.penalty, problem.penalty), moved), None

    return lax.scan(step, (y, dot(matrix, y)), length=_ASCENT_STEPS, unroll=8)[0][0]


def run(
    problem: Problem, factors: Factors, y: Array, log: Log, recorder: Recorder
) -> tuple[Point, Log]:
    """Starts from the multipliers y. The point that it returns may fail the test."""
    lower, whitened, gram = factors[3:]
    assert lower is not None
    assert whitened is not None
    assert gram is not None
    form, count = problem.form, len(y)
    # The factors are those of P / curvature, and may include an unused box.
    whitened, gram = whitened[:, :count], gram[:count, :count]
    curvature, eps = problem.curvature, jnp.finfo(y.dtype).eps
    diagonal = jnp.maximum(gram.diagonal(), eps)
    white_q = lower_solve(lower, problem.q)
    free_rows = -dot(white_q, whitened)

    def primal(white_force: Array, y: Array) -> Array:
        total = white_force + dot(whitened, y)
        return -lower_solve(lower, total, transposed=True) / curvature

    def guess(y: Array) -> Array:
        rows = (free_rows - dot(gram, y)) / curvature
        return classify(problem, rows, y, curvature / diagonal)

    def step(carry: tuple[Any, ...]) -> tuple[Any, ...]:
        y, states, _, _, _, log = carry
        held, bounds, y = implied(problem, states, y)
        # The shift lets a row be given twice.
        system = jnp.where(
            jnp.eye(count, dtype=bool),
            jnp.where(held, diagonal * (1 + 16 * eps), 1),
            jnp.where(held[:, None] & held, gram, 0),
        )
        factor = cholesky(system)
        error = free_rows - dot(gram, y) - curvature * bounds
        y += cholesky_solve(factor, jnp.where(held, error, 0))
        following = guess(y)
        crowded = (abs(following) == HELD).sum() > len(white_q)
        go_on = ~(same_states(problem, states, following) | crowded)
        if recorder.watched:
            seen = jnp.nan_to_num(y, posinf=0, neginf=0)
            point = measure(problem, primal(white_q, seen), seen)
            log = recorder.record(log, problem, point)
        else:
            log = log._replace(steps=log.steps + 1)
        return y, following, states, factor, go_on, log

    # A matrix that is not definite has no factor.
    y = finite_or_zero(_ascend(problem, gram, free_rows, y))
    states, factor = guess(y), jnp.eye(count, dtype=y.dtype)
    if count:
        y, _, states, factor, _, log = loop(
            lambda c: c[4] & (c[5].steps < min(_STEPS, recorder.max_steps)),
            step,
            (y, states, states, factor, problem.definite, log),
        )
    x = primal(white_q, y)

    def refine(point: tuple[Array, Array]) -> tuple[Array, Array]:
        x, y = point
        held, bounds, _ = implied(problem, states, y)
        white = lower_solve(lower, form.hessian(x) + problem.q + form.columns(y))
        error = curvature * (form.rows(x) - bounds) - dot(white, whitened)
        dy = cholesky_solve(factor, jnp.where(held, error, 0))
        return x + primal(white, dy), y + dy

    # Going through the inverse of P costs more digits than float32 can spare.
    if y.dtype == jnp.float32:
        x, y = repeat(2, refine, (x, y))
    return measure(problem, x, y), log

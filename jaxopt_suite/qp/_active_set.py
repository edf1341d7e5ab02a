"""The fast path for a definite P: Newton's method on the dual.

Each step guesses every row's state at once and solves for the multipliers of the held
ones. A few steps are exact when it works; it may cycle, or hold more rows than there
are variables, and then the caller falls back.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxopt_suite._core import repeat, while_loop
from jaxopt_suite._numerics import matmul
from jaxopt_suite.qp._arrays import finite_or_zero
from jaxopt_suite.qp._forms import cholesky, cholesky_solve, lower_solve
from jaxopt_suite.qp._log import Log, Recorder
from jaxopt_suite.qp._optimality import (
    ACTIVE,
    SATURATED,
    Point,
    force,
    implied,
    measure,
)
from jaxopt_suite.qp._problem import Factors, Problem

_STEPS = 15
_ASCENT_STEPS = 24
_MOMENTUM = 0.8


class _Newton(NamedTuple):
    y: Array
    guess: Array  # the rows' states for the next step
    states: Array  # those of the last step
    factor: Array  # of the last step's system
    go_on: Array
    log: Log


def _classify(problem: Problem, rows: Array, y: Array, stiffness: Array) -> Array:
    """Guesses each row's state: 0 if idle, else +-`ACTIVE` or +-`SATURATED`."""
    pushed = force(problem, rows, y, stiffness)
    touching = (pushed != 0) | (problem.lower == problem.upper)
    state = jnp.where(abs(pushed) >= problem.penalty, SATURATED, ACTIVE)
    return jnp.where(touching, jnp.where(pushed < 0, -state, state), 0).astype(
        jnp.int32
    )


def _same_states(problem: Problem, a: Array, b: Array) -> Array:
    """Whether two guesses agree. The side of a held equality does not count."""
    either_side = (problem.lower == problem.upper) & (a * b == -ACTIVE)
    return ((a == b) | either_side).all()


def _ascend(problem: Problem, gram: Array, free_rows: Array, y: Array) -> Array:
    """Accelerated projected gradient on the dual.

    All its steps together cost about one of Newton's, and mend most of the first guess.
    """
    diagonal = jnp.maximum(gram.diagonal(), jnp.finfo(y.dtype).eps)
    # Stable by Gershgorin's theorem, up to (2 + 2 momentum) / (1 + 2 momentum).
    root = jnp.sqrt(diagonal)
    steps = 1.35 / jnp.maximum(root * matmul(abs(gram), 1 / root), diagonal)
    matrix = jnp.eye(len(y), dtype=y.dtype) - steps[:, None] * gram
    low, high = (
        steps * (problem.curvature * bound - free_rows)
        for bound in (problem.lower, problem.upper)
    )

    def step(carry: tuple[Array, Array], _: None) -> tuple[tuple[Array, Array], None]:
        moved = matmul(matrix, carry[0])
        ahead = moved + _MOMENTUM * (moved - carry[1])
        pushed = ahead - jnp.clip(ahead, low, high)
        return (jnp.clip(pushed, -problem.penalty, problem.penalty), moved), None

    return lax.scan(step, (y, matmul(matrix, y)), length=_ASCENT_STEPS, unroll=8)[0][0]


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
    free_rows = -matmul(white_q, whitened)

    def primal(white_force: Array, y: Array) -> Array:
        total = white_force + matmul(whitened, y)
        return -lower_solve(lower, total, transposed=True) / curvature

    def guess(y: Array) -> Array:
        rows = (free_rows - matmul(gram, y)) / curvature
        return _classify(problem, rows, y, curvature / diagonal)

    def step(now: _Newton) -> _Newton:
        states, log = now.guess, now.log
        held, bounds, y = implied(problem, states, now.y)
        # The shift lets a row be given twice.
        system = jnp.where(
            jnp.eye(count, dtype=bool),
            jnp.where(held, diagonal * (1 + 16 * eps), 1),
            jnp.where(held[:, None] & held, gram, 0),
        )
        factor = cholesky(system)
        error = free_rows - matmul(gram, y) - curvature * bounds
        y += cholesky_solve(factor, jnp.where(held, error, 0))
        following = guess(y)
        crowded = (abs(following) == ACTIVE).sum() > len(white_q)
        go_on = ~(_same_states(problem, states, following) | crowded)
        if recorder.watched:
            seen = jnp.nan_to_num(y, posinf=0, neginf=0)
            point = measure(problem, primal(white_q, seen), seen)
            log = recorder.record(log, point)
        else:
            log = log._replace(steps=log.steps + 1)
        return _Newton(y, following, states, factor, go_on, log)

    # A matrix that is not definite has no factor.
    y = finite_or_zero(_ascend(problem, gram, free_rows, y))
    states, factor = guess(y), jnp.eye(count, dtype=y.dtype)
    if count:
        y, _, states, factor, _, log = while_loop(
            lambda now: now.go_on & (now.log.steps < min(_STEPS, recorder.max_steps)),
            step,
            _Newton(y, states, states, factor, problem.definite, log),
        )
    x = primal(white_q, y)

    def refine(point: tuple[Array, Array]) -> tuple[Array, Array]:
        x, y = point
        held, bounds, _ = implied(problem, states, y)
        white = lower_solve(lower, form.hessian(x) + problem.q + form.columns(y))
        error = curvature * (form.rows(x) - bounds) - matmul(white, whitened)
        dy = cholesky_solve(factor, jnp.where(held, error, 0))
        return x + primal(white, dy), y + dy

    # Going through the inverse of P costs more digits than float32 can spare.
    if y.dtype == jnp.float32:
        x, y = repeat(2, refine, (x, y))
    return measure(problem, x, y), log

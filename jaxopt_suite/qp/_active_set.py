"""The fast path for a definite P: Newton's method on the dual.

Each step guesses every row's state at once and solves for the multipliers of the
active ones. A few steps are exact when it works. It may cycle, or guess more active
rows than there are variables, and then the caller falls back.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxopt_suite._core import do_while, repeat, scan
from jaxopt_suite._numerics import (
    cholesky,
    cholesky_solve,
    finite_or_zero,
    matmul,
    solve_lower,
)
from jaxopt_suite.qp._log import Log
from jaxopt_suite.qp._optimality import (
    ACTIVE,
    SATURATED,
    Point,
    implied,
    measure,
    multiplier_update,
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
    log: Log


def _classify(problem: Problem, rows: Array, y: Array, rho: Array) -> Array:
    """Guesses each row's state: 0 if inactive, else +-`ACTIVE` or +-`SATURATED`."""
    updated = multiplier_update(problem, rows, y, rho)
    involved = (updated != 0) | (problem.lower == problem.upper)
    state = jnp.where(abs(updated) >= problem.penalty, SATURATED, ACTIVE)
    return jnp.where(involved, jnp.where(updated < 0, -state, state), 0).astype(
        jnp.int32
    )


def _same_states(problem: Problem, a: Array, b: Array) -> Array:
    """Whether two guesses agree. The side of an active equality does not count."""
    either_side = (problem.lower == problem.upper) & (a * b == -ACTIVE)
    return ((a == b) | either_side).all()


def _ascend(problem: Problem, gram: Array, free_rows: Array, y: Array) -> Array:
    """Accelerated projected gradient on the dual.

    All its steps together cost about one of Newton's, and correct most of a guess.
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
        y, before = carry
        moved = matmul(matrix, y)
        ahead = moved + _MOMENTUM * (moved - before)
        y = ahead - jnp.clip(ahead, low, high)
        return (jnp.clip(y, -problem.penalty, problem.penalty), moved), None

    (y, _), _ = scan(step, (y, matmul(matrix, y)), length=_ASCENT_STEPS, unroll=8)
    return y


def run(problem: Problem, factors: Factors, y: Array, log: Log) -> tuple[Point, Log]:
    """Starts from the multipliers y. The point that it returns may fail the test."""
    dense: Any = factors
    form, count, lower = problem.form, len(y), dense.cholesky
    # The factors are those of P / curvature, and may include an unused box.
    whitened, gram = dense.whitened[:, :count], dense.gram[:count, :count]
    curvature, eps = problem.curvature, jnp.finfo(y.dtype).eps
    diagonal = jnp.maximum(gram.diagonal(), eps)
    white_q = solve_lower(lower, problem.q)
    free_rows = -matmul(white_q, whitened)

    def primal(white_gradient: Array, y: Array) -> Array:
        total = white_gradient + matmul(whitened, y)
        return -solve_lower(lower, total, transposed=True) / curvature

    def guess(y: Array) -> Array:
        rows = (free_rows - matmul(gram, y)) / curvature
        return _classify(problem, rows, y, curvature / diagonal)

    def step(now: _Newton) -> tuple[_Newton, Array]:
        states, log = now.guess, now.log
        active, bounds, y = implied(problem, states, now.y)
        # The shift lets a row be given twice.
        system = jnp.where(
            jnp.eye(count, dtype=bool),
            jnp.where(active, diagonal * (1 + 16 * eps), 1),
            jnp.where(active[:, None] & active, gram, 0),
        )
        factor = cholesky(system)
        error = free_rows - matmul(gram, y) - curvature * bounds
        y += cholesky_solve(factor, jnp.where(active, error, 0))
        following = guess(y)
        crowded = (abs(following) == ACTIVE).sum() > len(white_q)
        seen = finite_or_zero(y)
        log = log.record(
            measure(problem, primal(white_q, seen), seen) if log.watched else None
        )
        again = ~(_same_states(problem, states, following) | crowded)
        again &= log.has_steps & (log.steps < _STEPS)
        return _Newton(y, following, states, factor, log), again

    # A matrix that is not definite has no factor.
    y = finite_or_zero(_ascend(problem, gram, free_rows, y))
    states, factor = guess(y), jnp.eye(count, dtype=y.dtype)
    if count:
        first = _Newton(y, states, states, factor, log)
        usable = problem.definite & log.has_steps
        y, _, states, factor, log = do_while(step, first, due=usable)
    x = primal(white_q, y)

    def refine(point: tuple[Array, Array]) -> tuple[Array, Array]:
        x, y = point
        active, bounds, _ = implied(problem, states, y)
        white = solve_lower(lower, problem.gradient(x, y))
        error = curvature * (form.jvp(x) - bounds) - matmul(white, whitened)
        dy = cholesky_solve(factor, jnp.where(active, error, 0))
        return x + primal(white, dy), y + dy

    # Going through the inverse of P costs more digits than float32 can spare.
    if y.dtype == jnp.float32:
        x, y = repeat(2, refine, (x, y))
    return measure(problem, x, y), log

"""One solve in JAX: the active set, another method, and the search for a penalty.

Hard rows are tried as they are. If that fails they get a finite penalty, the same for
all in the user's units, which grows until they hold or are known to conflict. After a
descent ray, q is dropped: the problem is unbounded if what is left has a solution.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from jaxopt_suite._core import (
    FALSE,
    RUNNING,
    ZERO,
    History,
    Progress,
    Status,
    first_status,
    is_among,
    narrowing_while_loop,
    only_if,
)
from jaxopt_suite._kernels import Implementation
from jaxopt_suite._numerics import finite_or_zero, matmul
from jaxopt_suite.qp import _active_set, _flexqp, _interior_point
from jaxopt_suite.qp._constants import TUNING, precision_of
from jaxopt_suite.qp._forms import Pair, is_triangular
from jaxopt_suite.qp._log import Log
from jaxopt_suite.qp._optimality import Point, blank_point, has_small_gap, measure
from jaxopt_suite.qp._policy._method import run_policy
from jaxopt_suite.qp._policy._network import DeepFlexQP
from jaxopt_suite.qp._problem import (
    Data,
    Factors,
    Problem,
    factorize,
    relaxed,
    scale,
    scale_blocks,
)


@dataclasses.dataclass(frozen=True)
class Settings:
    """The static settings. Only the kernel takes "auto", for a sparse problem."""

    method: str
    native_method: str
    impl: Implementation
    max_steps: int
    exact: bool  # whether the tolerances are the default ones
    history: bool = False
    progress: bool = False
    differentiated: bool = False  # so that the rows' states are confirmed


class Inputs(NamedTuple):
    """What a solve takes beside the data. None of it is differentiated."""

    x: Array
    y: Array
    tolerances: Array  # rtol and atol
    factors: Factors | None
    policy: DeepFlexQP | None = None


class Outcome(NamedTuple):
    """A result in the user's units."""

    x: Array
    y: Array
    violation: Array  # signed: positive above the upper bound
    states: Array  # 0 for an inactive row, or as `Point.states`
    objective: Array
    residual: Array
    weight: Array  # of the relaxed hard rows, or inf; NaN if the states are unconfirmed
    status: Any = None
    steps: Any = None
    history: History | None = None

    @property
    def pair(self) -> Pair:
        """The point alone."""
        return Pair(self.x, self.y)


class _Search(NamedTuple):
    answer: Outcome
    status: Array
    log: Log
    guess: Pair  # where each attempt starts
    stage: Array = ZERO  # 0 while the hard rows are hard
    conflict: Array = FALSE  # whether they are known to conflict
    ray: Array = FALSE  # whether a descent ray is known, so only feasibility is open


def _answer(problem: Problem, point: Point, weight: Array) -> Outcome:
    x, y = point.x * problem.x_unit, point.y * problem.y_unit
    violation, residual = point.violation * problem.row_unit, point.residuals.max()
    return Outcome(x, y, violation, point.states, point.objective, residual, weight)


def _attempt(
    problem: Problem, inputs: Inputs, settings: Settings, search: _Search
) -> _Search:
    """Runs a method at the present stage, and draws the conclusions."""
    precision, is_relaxed = precision_of(problem.q), search.stage > 0
    growth = precision.growth ** (search.stage - 1).astype(problem.q.dtype)
    weight = jnp.where(is_relaxed, precision.penalty * growth, jnp.inf)
    current = relaxed(problem, weight)._replace(q=jnp.where(search.ray, 0, problem.q))
    (x, y), log, guess = search.guess, search.log, search.guess
    start = measure(current, x / problem.x_unit, y / problem.y_unit)
    if inputs.policy is not None:
        start, log = run_policy(current, inputs.policy, start, ~is_relaxed, log)
        guess = optax.tree.where(
            is_relaxed, guess, _answer(problem, start, weight).pair
        )
    method = _flexqp if settings.method == "admm" else _interior_point
    point, status, log = method.run(current, start, log)
    left_out = matmul(problem.q - current.q, point.x * problem.x_cost)
    point = point._replace(objective=point.objective + left_out)

    # Far along a ray or a flat direction, a row's terms would excuse any conflict.
    excess = jnp.maximum(point.Cx - problem.upper, problem.lower - point.Cx)
    far = excess > problem.atol / problem.row_unit + problem.rtol * TUNING.usual_terms
    drifts = search.ray | (is_relaxed & ~problem.exact & ~problem.definite)
    violated = (point.violation != 0) | (drifts & far)
    violated = (jnp.isinf(problem.penalty) & violated).any()
    violated |= is_relaxed & point.overpriced
    unbounded = status == Status.UNBOUNDED
    conflict = search.conflict | (status == Status.INFEASIBLE)
    feasible = (status == Status.SOLVED) & ~violated & ~conflict
    feasible &= search.ray | has_small_gap(current, point)
    spent, last = ~log.has_steps, search.stage == TUNING.penalty_stages
    status = first_status(
        (feasible & search.ray, Status.UNBOUNDED),
        (feasible, Status.SOLVED),
        (jnp.isinf(point.error), Status.NON_FINITE),
        (conflict & (spent | is_relaxed & ~unbounded), Status.INFEASIBLE),
        (spent, Status.MAX_STEPS),
        (~conflict & (last | ~is_relaxed & ~unbounded & ~violated), Status.STALLED),
    )
    failed = is_among(status, Status.MAX_STEPS, Status.STALLED)
    keep = ~is_relaxed | ((status != RUNNING) & ~failed)
    answer = optax.tree.where(keep, _answer(problem, point, weight), search.answer)
    ray = unbounded & (~is_relaxed | last)
    stage = search.stage + ~ray
    return _Search(answer, status, log, guess, stage, conflict, search.ray | ray)


def factors_for(data: Data, settings: Settings) -> Factors:
    """Returns what a solve needs of the matrices."""
    return factorize(data.form(), gram=settings.method == "active_set")


def _check(data: Data, inputs: Inputs, factors: Factors, problem: Problem) -> Array:
    """Returns the status of bad input, or `RUNNING`."""
    numbers = jnp.concatenate([problem.q, inputs.x, inputs.y, problem.x_cost[None]])
    finite = factors.scaling.finite & jnp.isfinite(numbers).all()
    finite &= ((data.lower <= data.upper) & ~jnp.isnan(data.penalty)).all()
    negative = (data.penalty < 0).any() | (inputs.tolerances < 0).any()
    return first_status(
        (~finite, Status.NON_FINITE),
        (negative | is_triangular(data.P), Status.INVALID_INPUT),
        (~factors.convex, Status.NON_CONVEX),
    )


@functools.partial(jax.jit, static_argnames="settings")
def solve_in_jax(data: Data, inputs: Inputs, settings: Settings) -> Outcome:
    """Solves one problem. Not differentiable."""
    factors, form = inputs.factors, data.form()
    if factors is None or (settings.method == "active_set" and factors.gram is None):
        factors = factors_for(data, settings)
    problem = scale(data, form, factors, *inputs.tolerances, exact=settings.exact)
    status = _check(data, inputs, factors, problem)
    valid, infinity = status == RUNNING, jnp.asarray(jnp.inf, data.q.dtype)
    bar = Progress("solve_qp", settings.max_steps) if settings.progress else None
    empty = jnp.full(settings.max_steps, jnp.nan, data.q.dtype)
    history = History(empty, empty) if settings.history else None
    log = Log(jnp.int32(0), history, settings.max_steps, bar)

    answer = _answer(problem, blank_point(problem), infinity)
    guess = Pair(inputs.x, inputs.y)
    if settings.method == "active_set":
        usable = problem._replace(definite=problem.definite & valid)
        point, log = _active_set.run(usable, factors, inputs.y / problem.y_unit, log)
        answer = _answer(problem, point, infinity)
        solved = usable.definite & point.passes & has_small_gap(problem, point)
        status = jnp.where(solved, Status.SOLVED, status)
        near = usable.definite & (point.merit <= precision_of(data.q).polish_merit)
        guess = optax.tree.where(near & ~inputs.x.any(), answer.pair, guess)

    def search() -> tuple[Outcome, Array, Log]:
        balanced = problem  # a policy keeps the scaling that it was trained in
        if inputs.policy is None:
            balanced = scale_blocks(data, form, factors, problem)
        last = narrowing_while_loop(
            lambda search: search.status == RUNNING,
            functools.partial(_attempt, balanced, inputs, settings),
            _Search(answer, status, log, guess),
        )
        return last.answer, last.status, last.log

    answer, status, log = only_if(status == RUNNING, search, (answer, status, log))
    valid &= status != Status.NON_FINITE
    vectors = answer.x, answer.y, answer.violation, answer.states
    vectors = (jnp.where(valid, finite_or_zero(a), 0) for a in vectors)
    nothing = jnp.where(status == Status.NON_CONVEX, 0, infinity - infinity)
    objective = jnp.where(valid, answer.objective, nothing)
    residual = jnp.where(valid, answer.residual, nothing + jnp.inf)
    if bar:
        bar.close(log.steps, objective)
    numbers = objective, residual, answer.weight, status, log.steps
    found = Outcome._make((*vectors, *numbers, log.history))
    return (
        _confirm(data, found, factors, settings) if settings.differentiated else found
    )


def _confirm(
    data: Data, found: Outcome, factors: Factors, settings: Settings
) -> Outcome:
    """Goes on to the default tolerance, for the rows' states alone.

    A point within a loose tolerance may have other active rows than the solution, and
    so another derivative. A failure makes the weight NaN.
    """
    max_steps = max(settings.max_steps, TUNING.steps_to_confirm)
    exact = Settings(settings.method, settings.method, settings.impl, max_steps, True)
    tolerances = jnp.array([precision_of(data.q).rtol, 0], data.q.dtype)

    def solve_on() -> Outcome:
        end = solve_in_jax(data, Inputs(found.x, found.y, tolerances, factors), exact)
        weight = jnp.where(end.status == Status.SOLVED, end.weight, jnp.nan)
        return found._replace(states=end.states, weight=weight)

    return only_if(found.status == Status.SOLVED, solve_on, found)

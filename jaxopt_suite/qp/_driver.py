"""One solve in pure JAX: the fast path, the fallback, and the search for a penalty.

Hard rows are tried as they are. If that fails they get a finite penalty, the same for
all in the user's units, which grows until they hold or are known to conflict. After a
descent ray, q is dropped: the problem is unbounded if what is left has a solution.
"""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from jaxopt_suite._core import (
    RUNNING,
    History,
    Progress,
    Status,
    first_status,
    only_if,
    while_loop,
)
from jaxopt_suite._kernels import Engine, vary_like
from jaxopt_suite._numerics import matmul
from jaxopt_suite.qp import _active_set, _admm, _interior_point, _learned
from jaxopt_suite.qp._arrays import finite_or_zero
from jaxopt_suite.qp._forms import is_triangular, make_form
from jaxopt_suite.qp._log import Log, Recorder
from jaxopt_suite.qp._optimality import Point, blank_point, measure
from jaxopt_suite.qp._policy import DeepFlexQP
from jaxopt_suite.qp._precision import precision_of
from jaxopt_suite.qp._problem import (
    Data,
    Factors,
    Problem,
    factorize,
    relaxed,
    scale,
    scale_blocks,
)

_PENALTIES = 3
_USUAL_TERMS = 10  # of a scaled row, at most


@dataclasses.dataclass(frozen=True)
class Settings:
    """The static settings. `method` is never "auto" here."""

    method: str
    engine: Engine
    max_steps: int
    exact: bool  # whether the tolerances are the default ones
    history: bool = False
    progress: bool = False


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
    weight: Array  # what `relaxed` gave the hard rows, or inf
    status: Array
    steps: Array
    history: History | None


class _Answer(NamedTuple):
    """The first fields of an `Outcome`."""

    x: Array
    y: Array
    violation: Array
    states: Array
    objective: Array
    residual: Array
    weight: Array


class _Search(NamedTuple):
    answer: _Answer
    status: Array
    log: Log
    stage: Array  # 0 while the hard rows are hard
    conflict: Array  # whether they are known to conflict
    ray: Array  # whether a descent ray is known, so that only feasibility is open
    guess: tuple[Array, Array]  # the x and y that each attempt starts from


def _answer(problem: Problem, point: Point, weight: Array) -> _Answer:
    return _Answer(
        point.x * problem.x_unit,
        point.y * problem.y_unit,
        point.violation * problem.row_unit,
        point.states,
        point.objective,
        point.residuals.max(),
        weight,
    )


def _attempt(
    problem: Problem,
    inputs: Inputs,
    settings: Settings,
    recorder: Recorder,
    search: _Search,
) -> _Search:
    """Runs an engine at the present stage, and draws the conclusions."""
    precision, is_relaxed = precision_of(problem.q), search.stage > 0
    growth = precision.growth ** (search.stage - 1).astype(problem.q.dtype)
    weight = jnp.where(is_relaxed, precision.penalty * growth, jnp.inf)
    current = relaxed(problem, weight)._replace(q=jnp.where(search.ray, 0, problem.q))
    (x, y), log, guess = search.guess, search.log, search.guess
    start = measure(current, x / problem.x_unit, y / problem.y_unit)
    if inputs.policy is not None:
        start, log = _learned.run(
            current, inputs.policy, start, ~is_relaxed, log, recorder
        )
        guess = optax.tree.where(is_relaxed, guess, _answer(problem, start, weight)[:2])
    if settings.method == "admm":
        point, status, log = _admm.run(current, start, log, recorder)
    else:
        point, status, log = _interior_point.run(current, start, log, recorder)
    left_out = matmul(problem.q - current.q, point.x * problem.x_cost)
    point = point._replace(objective=point.objective + left_out)

    # Far along a ray, a row's terms would excuse any conflict.
    excess = jnp.maximum(point.rows - problem.upper, problem.lower - point.rows)
    far = excess > problem.atol / problem.row_unit + problem.rtol * _USUAL_TERMS
    broken = (point.violation != 0) | (search.ray & far)
    broken = (jnp.isinf(problem.penalty) & broken).any()
    unbounded = status == Status.UNBOUNDED
    conflict = search.conflict | (status == Status.INFEASIBLE)
    feasible = (status == Status.SOLVED) & ~broken & ~conflict
    spent, last = ~recorder.has_steps(log), search.stage == _PENALTIES
    status = first_status(
        (feasible & search.ray, Status.UNBOUNDED),
        (feasible, Status.SOLVED),
        (jnp.isinf(point.error), Status.NON_FINITE),
        (conflict & (spent | is_relaxed & ~unbounded), Status.INFEASIBLE),
        (spent, Status.MAX_STEPS),
        (~conflict & (last | ~is_relaxed & ~unbounded & ~broken), Status.STALLED),
    )
    gave_up = (status == Status.MAX_STEPS) | (status == Status.STALLED)
    keep = ~is_relaxed | ((status != RUNNING) & ~gave_up)
    answer = optax.tree.where(keep, _answer(problem, point, weight), search.answer)
    ray = unbounded & (~is_relaxed | last)
    stage = search.stage + ~ray
    return _Search(answer, status, log, stage, conflict, search.ray | ray, guess)


def factors_for(data: Data, settings: Settings) -> Factors:
    """Returns what a solve needs of the matrices."""
    form = make_form(*data[:3], box=data.box)
    return factorize(form, gram=settings.method == "active_set")


@functools.partial(jax.jit, static_argnames="settings")
def solve(data: Data, inputs: Inputs, settings: Settings) -> Outcome:
    """Solves one problem. Not differentiable."""
    data, inputs = vary_like((data, inputs), data, inputs)
    factors = inputs.factors or factors_for(data, settings)
    form = make_form(*data[:3], box=data.box)
    problem = scale(data, form, factors, *inputs.tolerances, exact=settings.exact)
    infinity = jnp.asarray(jnp.inf, data.q.dtype)

    bar = Progress("solve_qp", settings.max_steps) if settings.progress else None
    recorder = Recorder(settings.max_steps, settings.history or bool(bar), bar)
    empty = jnp.full(settings.max_steps, jnp.nan, data.q.dtype)
    log = Log(jnp.int32(0), History(empty, empty) if settings.history else None)

    checked = jnp.concatenate([problem.q, inputs.x, inputs.y, problem.x_cost[None]])
    finite = factors.scaling.finite & jnp.isfinite(checked).all()
    finite &= ((data.lower <= data.upper) & ~jnp.isnan(data.penalty)).all()
    status = first_status(
        (~finite, Status.NON_FINITE),
        (
            (data.penalty < 0).any()
            | ~(inputs.tolerances >= 0).all()
            | is_triangular(data.P),
            Status.INVALID_INPUT,
        ),
        (~factors.convex, Status.NON_CONVEX),
    )
    valid = status == RUNNING

    answer, guess = _answer(problem, blank_point(problem), infinity), inputs[:2]
    if settings.method == "active_set":
        usable = problem._replace(definite=problem.definite & valid)
        point, log = _active_set.run(
            usable, factors, inputs.y / problem.y_unit, log, recorder
        )
        answer = _answer(problem, point, infinity)
        status = jnp.where(usable.definite & point.passes, Status.SOLVED, status)
        near = usable.definite & (point.merit <= precision_of(data.q).near)
        guess = optax.tree.where(near & ~inputs.x.any(), answer[:2], guess)

    def search() -> tuple[_Answer, Array, Log]:
        balanced = problem  # a policy keeps the scaling that it was trained in
        if inputs.policy is None:
            balanced = scale_blocks(data, form, factors, problem)
        no = jnp.bool_(False)
        return while_loop(
            lambda search: search.status == RUNNING,
            functools.partial(_attempt, balanced, inputs, settings, recorder),
            _Search(answer, status, log, jnp.int32(0), no, no, guess),
        )[:3]

    so_far = vary_like((answer, status, log), data)
    answer, status, log = only_if(status == RUNNING, search, so_far)

    valid &= status != Status.NON_FINITE
    found = (jnp.where(valid, finite_or_zero(a), 0) for a in answer[:4])
    nothing = jnp.where(status == Status.NON_CONVEX, 0, infinity - infinity)
    objective = jnp.where(valid, answer.objective, nothing)
    residual = jnp.where(valid, answer.residual, nothing + jnp.inf)
    if bar:
        bar.close(log.steps, objective)
    outcome = Outcome._make((*found, objective, residual, answer.weight, status, *log))
    return vary_like(outcome, data)

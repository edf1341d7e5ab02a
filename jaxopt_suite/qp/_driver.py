"""One solve in pure JAX: the fast path, the fallback, and the search for a penalty.

Hard rows are tried as they are. If that fails they get a finite penalty, the same for
all in the user's units, which grows until they hold or are known to conflict.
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
    while_loop,
)
from jaxopt_suite._kernels import Engine, vary_like
from jaxopt_suite.qp import _active_set, _admm, _interior_point, _learned
from jaxopt_suite.qp._arrays import finite_or_zero, power_of_two
from jaxopt_suite.qp._forms import make_form
from jaxopt_suite.qp._log import Log, Recorder
from jaxopt_suite.qp._optimality import Point, classify, measure
from jaxopt_suite.qp._policy import DeepFlexQP
from jaxopt_suite.qp._precision import precision_of
from jaxopt_suite.qp._problem import Data, Factors, Problem, factorize, scale

_PENALTIES = 3


@dataclasses.dataclass(frozen=True)
class Settings:
    """The static settings. `method` is never "auto" here."""

    method: str
    engine: Engine
    max_steps: int
    exact: bool  # whether the ADMM polishes a point that passes the test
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
    states: Array  # see `classify`
    objective: Array
    residual: Array
    weight: Array  # the penalty that the hard rows were given, or inf
    status: Array
    steps: Array
    history: History | None


class _Search(NamedTuple):
    point: Point
    weight: Array  # that `point` was found with
    status: Array
    log: Log
    stage: Array
    conflict: Array  # whether the hard rows are known to conflict
    broken: Array  # their total violation at the last penalty, if that was solved
    guess: tuple[Array, Array]  # the x and y that each attempt starts from


def with_weight(problem: Problem, weight: Array) -> Problem:
    """Gives the hard rows a penalty, in the user's units."""
    scaled = weight * (problem.row_unit / problem.cost_unit)
    penalty = jnp.where(jnp.isinf(problem.penalty), scaled, problem.penalty)
    return problem._replace(penalty=penalty)


def _weight(problem: Problem, stage: Array) -> Array:
    precision, units = precision_of(problem.q), problem.row_unit
    bounded = jnp.isfinite(problem.lower) | jnp.isfinite(problem.upper)
    hard = jnp.isinf(problem.penalty) & bounded
    low = units.min(where=hard, initial=jnp.inf)
    middle = jnp.sqrt(low) * jnp.sqrt(units.max(where=hard, initial=0))
    size = precision.penalty * precision.growth ** (stage - 1).astype(units.dtype)
    weight = power_of_two(size * problem.cost_unit / middle)
    return jnp.where((stage > 0) & hard.any(), weight, jnp.inf)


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
    problem = scale(data, form, factors, *inputs.tolerances)
    y_unit = problem.cost_unit / problem.row_unit
    x, y = inputs.x / problem.x_unit, inputs.y / y_unit
    hard, infinity = jnp.isinf(problem.penalty), jnp.asarray(jnp.inf, x.dtype)

    bar = Progress("solve_qp", settings.max_steps) if settings.progress else None
    recorder = Recorder(settings.max_steps, settings.history or bool(bar), bar)
    empty = jnp.full(settings.max_steps, jnp.nan, x.dtype)
    log = Log(jnp.int32(0), History(empty, empty) if settings.history else None)

    checked = jnp.concatenate([problem.q, x, y, problem.cost_unit[None]])
    finite = factors.scaling.finite & jnp.isfinite(checked).all()
    finite &= ((data.lower <= data.upper) & ~jnp.isnan(data.penalty)).all()
    status = first_status(
        (~finite, Status.NON_FINITE),
        (
            (data.penalty < 0).any() | ~(inputs.tolerances >= 0).all(),
            Status.INVALID_INPUT,
        ),
        (~factors.convex, Status.NON_CONVEX),
    )
    valid = status == RUNNING

    if settings.method == "active_set":
        usable = problem._replace(definite=problem.definite & valid)
        point, log = _active_set.run(usable, factors, y, log, recorder)
        passed = usable.definite & (point.error <= 1)
        status = jnp.where(passed, Status.SOLVED, status)
    else:
        shapes = jax.eval_shape(measure, problem, x, y)
        point = jax.tree.map(lambda a: jnp.zeros(a.shape, a.dtype), shapes)
    engine = _interior_point.run
    if settings.method == "admm":
        engine = functools.partial(_admm.run, exact=settings.exact)

    def attempt(search: _Search) -> _Search:
        weight, relaxed = _weight(problem, search.stage), search.stage > 0
        current = with_weight(problem, weight)
        start, log, guess = measure(current, *search.guess), search.log, search.guess
        if inputs.policy is not None:  # here, so that it shares the compiled `measure`
            start, log = _learned.run(
                current, inputs.policy, start, ~relaxed, log, recorder
            )
            guess = optax.tree.where(relaxed, guess, (start.x, start.y))
        point, status, log = engine(current, start, log, recorder)
        broken = jnp.where(hard, abs(point.violation) * problem.row_unit, 0).sum()
        solved, unbounded = status == Status.SOLVED, status == Status.UNBOUNDED
        conflict = search.conflict | (status == Status.INFEASIBLE)
        conflict |= relaxed & solved & (broken >= 0.99 * search.broken)
        spent = ~recorder.has_steps(log)
        last = spent | (search.stage == _PENALTIES)
        status = first_status(
            (solved & (broken == 0), Status.SOLVED),
            (jnp.isinf(point.error), Status.NON_FINITE),
            (conflict & (last | relaxed & ~unbounded), Status.INFEASIBLE),
            (unbounded & ~relaxed, Status.UNBOUNDED),
            (spent, Status.MAX_STEPS),
            (last | ~relaxed & ~conflict & (broken == 0), Status.STALLED),
        )
        keep = ~relaxed | (status == Status.SOLVED) | (status == Status.INFEASIBLE)
        point, weight = optax.tree.where(keep, (point, weight), search[:2])
        broken = jnp.where(relaxed & solved, broken, jnp.inf)
        return _Search(
            point, weight, status, log, search.stage + 1, conflict, broken, guess
        )

    point, weight, status, log, *_ = while_loop(
        lambda search: search.status == RUNNING,
        attempt,
        _Search(
            point,
            infinity,
            status,
            log,
            jnp.int32(0),
            jnp.bool_(False),
            infinity,
            (x, y),
        ),
    )

    valid &= status != Status.NON_FINITE
    found = (
        point.x * problem.x_unit,
        point.y * y_unit,
        point.violation * problem.row_unit,
        classify(with_weight(problem, weight), point.rows, point.y),
    )
    x, y, violation, states = (jnp.where(valid, finite_or_zero(a), 0) for a in found)
    nothing = jnp.where(status == Status.NON_CONVEX, 0, infinity - infinity)
    objective = jnp.where(valid, point.objective * problem.cost_unit, nothing)
    residual = jnp.where(valid, point.residuals.max(), nothing + jnp.inf)
    if bar:
        bar.close(log.steps, objective)
    outcome = Outcome(
        x, y, violation, states, objective, residual, weight, status, *log
    )
    return vary_like(outcome, data)

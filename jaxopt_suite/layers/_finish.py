"""Finishes one sample: Newton steps, and on a polyhedron the active-set method."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxopt_suite._core import (
    RUNNING,
    History,
    Status,
    first_status,
    while_loop,
)
from jaxopt_suite._kernels import vary_like
from jaxopt_suite._numerics.host_linalg import apply, dot, inverse_or_one, largest
from jaxopt_suite.layers import _active_set, _newton
from jaxopt_suite.layers._dual import Dual, rounding
from jaxopt_suite.layers._optimality import Problem, Verdict

# Subproblems without a gain before Newton's method stalls. Its penalty peaks within 10.
_PATIENCE = 15
# Subproblems without a gain before rounding in the equalities is taken for the cause.
_SNAP_AFTER = 3


class Found(NamedTuple):
    """The best multipliers so far, and how the search stands."""

    mu: Array
    residual: Array
    status: Array
    steps: Array
    history: History | None


def consider(
    found: Found,
    mu: Array,
    value: Array,
    residual: Array,
    passes: Array,
    steps: Array,
    span: int,
) -> tuple[Found, Array]:
    """Takes in the candidate of the last `span` steps, unless the search has ended.

    Also returns whether it is the best so far.
    """
    running = found.status == RUNNING
    solved = running & passes
    better = solved | running & (residual < found.residual)
    history = found.history
    if history is not None:
        entries = found.steps + jnp.arange(span, dtype=jnp.int32)
        entries = jnp.where(running & (entries < steps), entries, len(history.value))
        history = History(
            history.value.at[entries].set(value, mode="drop"),
            history.residual.at[entries].set(residual, mode="drop"),
        )
    return Found(
        jnp.where(better, mu, found.mu),
        jnp.where(better, residual, found.residual),
        jnp.where(solved, jnp.int32(Status.SOLVED), found.status),
        jnp.where(running, steps, found.steps),
        history,
    ), better


class Point(NamedTuple):
    """A candidate, and the values of its rows."""

    y: Array
    z: Array


def give_up_if_empty(
    found: Found,
    best: Point,
    problem: Problem,
    dual: Dual,
    base: tuple[Array, Array, Verdict],
    x: Array,
) -> tuple[Found, Point]:
    """Ends at a move x in the factor's coordinates, if that proves the set empty.

    The move is from the point of `base`, which also holds its multipliers and verdict.
    """
    (y, mu, verdict), factors = base, problem.factors
    dual, along = dual._replace(g=verdict.z).centred(), apply(factors.root, x)
    gap = dual.g + along - dual.project(dual.g + along)
    empty = problem.proves_empty(gap, y, mu, verdict) & (found.status == RUNNING)

    def least_multipliers(x: Array) -> Array:
        kept = factors.spectrum > rounding(x.dtype) * factors.spectrum[0]
        return apply(factors.root, kept * inverse_or_one(factors.spectrum * kept) * x)

    y = y + dot(least_multipliers(x), factors.rows)
    # The multipliers have grown without bound; the least that reach y take their place.
    mu = least_multipliers(dot(mu, factors.root) - x)
    ended = found._replace(
        mu=mu, residual=largest(gap), status=jnp.int32(Status.INFEASIBLE)
    )
    return _choose(empty, (ended, Point(y, verdict.z + along)), (found, best))


def _choose(flag: Array, first: Any, second: Any) -> Any:
    return jax.tree.map(lambda x, y: jnp.where(flag, x, y), first, second)


class _Candidate(NamedTuple):
    y: Array
    mu: Array
    settled: Array  # whether it solves its subproblem, and so poses the next


class _Finishing(NamedTuple):
    found: Found
    best: Point
    candidate: _Candidate
    base: tuple[Array, Array, Verdict]  # the subproblem's point and multipliers
    newton: _newton.NewtonState
    steps: Array  # that led to the candidate
    least_excess: Array
    idle: Array  # subproblems since that last fell


def _finish_by_newton(
    max_steps: Array | int, start: tuple[Found, Point], problem: Problem, dual: Dual
) -> tuple[Found, Point]:
    """Refines one sample until it passes, by Newton steps where there are any rows."""
    found, best = start
    factors = problem.factors

    def judge(state: _Finishing) -> _Finishing:
        y, mu, settled = state.candidate
        if not problem.polyhedral:  # where the active-set method does this
            y = jnp.where(state.idle >= _SNAP_AFTER, problem.snapped(y, mu), y)
        imbalance = problem.imbalance(y, mu)
        y = problem.refined(y + imbalance)
        verdict = problem.judge(y, mu)
        passes = verdict.passes & (imbalance == 0).all()
        value = ((y - problem.raw) ** 2).sum() / 2
        found, better = consider(
            state.found, mu, value, verdict.residual, passes, state.steps, 1
        )
        gained = settled & (verdict.excess < 0.9 * state.least_excess)
        idle = jnp.where(gained, 0, state.idle + settled.astype(jnp.int32))
        status = first_status(
            (found.status != RUNNING, found.status),
            (idle >= _PATIENCE, Status.STALLED),
        )
        return state._replace(
            found=found._replace(status=status),
            best=_choose(better, Point(y, verdict.z), state.best),
            base=_choose(settled, (y, mu, verdict), state.base),
            newton=state.newton._replace(x=jnp.where(settled, 0, state.newton.x)),
            least_excess=jnp.where(gained, verdict.excess, state.least_excess),
            idle=idle,
        )

    def step(state: _Finishing) -> _Finishing:
        y, mu, verdict = state.base
        if not dual.pieces:
            return state._replace(candidate=state.candidate._replace(y=y))
        here = dual._replace(g=verdict.z).centred()
        newton, change, settled = _newton.step(
            here, factors, mu, verdict.noise / 8, state.newton
        )
        found, best = give_up_if_empty(
            state.found, state.best, problem, dual, state.base, newton.x
        )
        candidate = _Candidate(y - dot(change, factors.rows), mu + change, settled)
        return state._replace(
            found=found, best=best, candidate=candidate, newton=newton
        )

    def advance(state: _Finishing) -> _Finishing:
        state = vary_like(judge(state), state)
        running = (state.found.status == RUNNING) & (state.steps < max_steps)
        state = lax.cond(running, lambda x: vary_like(step(x), x), lambda x: x, state)
        return state._replace(steps=state.steps + 1)

    def unfinished(state: _Finishing) -> Array:
        return (state.found.status == RUNNING) & (state.steps <= max_steps)

    none_yet = jnp.full_like(found.residual, jnp.inf)
    blank = Verdict(best.z, best.z, best.z, jnp.array(False), none_yet, none_yet)
    first = _Finishing(
        found._replace(residual=none_yet),
        best,
        _Candidate(best.y, found.mu, jnp.array(True)),
        (best.y, found.mu, blank),
        _newton.start(factors.root),
        found.steps,
        none_yet,
        jnp.int32(0),
    )
    return while_loop(unfinished, advance, first)[:2]


class Outcome(NamedTuple):
    """How the search ended."""

    found: Found
    best: Point
    nu: Array  # the equalities' multipliers, if eliminated
    eliminated: Array  # whether the point is the active-set method's


def finish(
    max_steps: int,
    cutoff: float,
    start: Outcome,
    problem: Problem,
    dual: Dual,
    conflict: Array,
) -> Outcome:
    """Newton's method, and on a polyhedron the active set for what that leaves open."""
    found, limit = start.found, max_steps
    if problem.polyhedral:
        limit = (found.steps + max_steps + 1) // 2
    newton, best = _finish_by_newton(limit, (found, start.best), problem, dual)
    found = _choose(found.status == RUNNING, newton, found)
    if not problem.polyhedral:
        return start._replace(found=found, best=best)

    solved = (found.status == Status.SOLVED) & ~conflict
    # In mixed units the factors can hide the move that would meet the rows.
    empty = (found.status == Status.INFEASIBLE) & ~problem.mixed_units()
    limit = jnp.where(solved | empty, found.steps, max_steps)
    last = _active_set.solve(problem, found.mu, found.steps, limit, cutoff)
    nu, mu = jnp.split(last.multipliers, [len(problem.b)])
    passes = last.status == Status.SOLVED
    value = ((jnp.where(passes, last.y, best.y) - problem.raw) ** 2).sum() / 2
    residual = jnp.where(passes, last.residual, found.residual)
    status = first_status(
        (passes | solved, Status.SOLVED),
        (empty, Status.INFEASIBLE),
        (True, last.status),
    )
    found = found._replace(status=jnp.full_like(status, RUNNING))
    found, _ = consider(found, mu, value, residual, passes, last.steps, max_steps)
    best = _choose(passes, Point(last.y, last.z[len(nu) :]), best)
    return Outcome(found._replace(status=status), best, nu, passes)

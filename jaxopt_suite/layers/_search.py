"""The search for the projection: splitting in lockstep, then the rest one by one."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxopt_suite._core import (
    RUNNING,
    History,
    Progress,
    Status,
    first_status,
    while_loop,
)
from jaxopt_suite._kernels import vary_like
from jaxopt_suite._numerics.branching import anywhere
from jaxopt_suite._numerics.host_linalg import apply, dot, inverse_or_one, largest
from jaxopt_suite.layers import _active_set, _newton, _splitting
from jaxopt_suite.layers._dual import Dual, Tolerance, rounding
from jaxopt_suite.layers._factors import Factors
from jaxopt_suite.layers._lockstep import in_chunks, where_needed
from jaxopt_suite.layers._optimality import Problem, Verdict

# A test costs about two steps, and from a cold start the first few would not pass.
_CHECK_EVERY = 5
_FIRST_COLD_CHECK = 15
# Subproblems without a gain before Newton's method stalls. Its penalty peaks within 10.
_PATIENCE = 15
# Subproblems without a gain before rounding in the equalities is taken for the cause.
_SNAP_AFTER = 3
# In units more mixed than this, the active-set method confirms Newton's point.
_MOST_SPREAD = 30


class Options(NamedTuple):
    """The static settings of a solve."""

    method: str
    max_steps: int
    newton_after: int | None
    history: bool
    progress: bool

    @property
    def splitting_steps(self) -> int:
        """The limit on the steps before Newton's."""
        if self.newton_after is None:
            return self.max_steps
        return min(self.max_steps, self.newton_after)

    def blank_history(self, dtype: Any) -> History | None:
        """The history of no steps, if one is wanted."""
        blank = jnp.full(self.max_steps, jnp.nan, dtype)
        return History(blank, blank) if self.history else None


class Found(NamedTuple):
    """The best multipliers so far, and how the search stands."""

    mu: Array
    residual: Array
    status: Array
    steps: Array
    history: History | None


def _consider(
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


def _split(
    dual: Dual,
    factors: Factors,
    tolerance: Tolerance,
    rho: Array,
    mu: Array | None,
    valid: Array,
    *,
    options: Options,
    bar: Progress | None,
) -> tuple[Found, Array | None]:
    """Also returns the last multipliers, if no Newton steps follow.

    It has a loop of its own because `iterate` copies a batch's state at every step.
    """
    if len(dual.g) == 1:  # one row of unit length has a closed form
        mu = dual.g - dual.clip(dual.g)
    z = dual.g if mu is None else dual.g - dual.pull(mu)
    limit = tolerance.limit(z)
    first = _FIRST_COLD_CHECK if mu is None else _CHECK_EVERY
    mu = jnp.zeros_like(dual.g) if mu is None else mu
    residual = largest(z - dual.clip(z + mu))
    status = first_status(
        (~valid | ~jnp.isfinite(residual), Status.NON_FINITE),
        (residual <= limit, Status.SOLVED),
    )
    found = Found(mu, residual, status, jnp.int32(0), options.blank_history(z.dtype))
    form = _splitting.lifted if options.method == "lifted" else _splitting.reduced
    start, step_fn = form(dual, factors, rho, mu, z)
    budget = options.splitting_steps

    def advance(carry: tuple[Found, Array, Array]) -> tuple[Found, Array, Array]:
        found, state, taken = carry
        steps = jnp.minimum(jnp.maximum(taken + _CHECK_EVERY, first), budget)
        state = lax.fori_loop(
            taken + 1, steps, lambda _, state: step_fn(state)[0], state
        )
        state, mu, z = step_fn(state)
        value, residual = dot(mu, dual.g - z) / 2, largest(z - dual.clip(z + mu))
        passes = residual <= tolerance.limit(z)
        found, _ = _consider(found, mu, value, residual, passes, steps, first)
        if bar:
            bar.update(steps, found.residual)
        return found, state, steps

    def unfinished(carry: tuple[Found, Array, Array]) -> Array:
        return anywhere(carry[0].status == RUNNING) & (carry[2] < budget)

    carry = found, start, jnp.int32(0)
    found, state, _ = while_loop(unfinished, advance, carry, dual) if budget else carry
    return found, step_fn(state)[1] if budget == options.max_steps else None


class Point(NamedTuple):
    """A candidate, and the values of its rows."""

    y: Array
    z: Array


def _give_up_if_empty(
    found: Found,
    best: Point,
    problem: Problem,
    dual: Dual,
    base: tuple[Array, Array, Verdict],
    x: Array,
    *,
    final: bool,
) -> tuple[Found, Point]:
    """Ends at a move x in the factor's coordinates, if that proves the set empty.

    The move is from the point of `base`, which also holds its multipliers and verdict.
    A sign of it is enough, unless the result is `final`.
    """
    (y, mu, verdict), factors = base, problem.factors
    dual, along = dual._replace(g=verdict.z).centred(), apply(factors.root, x)
    gap = dual.g + along - dual.project(dual.g + along)
    seems, proved = problem.emptiness(gap, y, mu, verdict)
    empty = (proved if final else seems) & (found.status == RUNNING)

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
    factors, final = problem.factors, not problem.polyhedral

    def judge(state: _Finishing) -> _Finishing:
        y, mu, settled = state.candidate
        if final:
            y = jnp.where(state.idle >= _SNAP_AFTER, problem.snapped(y, mu), y)
        imbalance = problem.imbalance(y, mu)
        y = problem.refined(y + imbalance)
        verdict = problem.judge(y, mu)
        passes = verdict.passes & (imbalance == 0).all()
        value = ((y - problem.raw) ** 2).sum() / 2
        found, better = _consider(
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
        found, best = _give_up_if_empty(
            state.found, state.best, problem, dual, state.base, newton.x, final=final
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
    return while_loop(unfinished, advance, first, problem, max_steps)[:2]


class Outcome(NamedTuple):
    """How the search ended."""

    found: Found
    best: Point
    nu: Array  # the equalities' multipliers, if eliminated
    eliminated: Array  # whether the point is the active-set method's


def _finish(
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
    sure = solved & (problem.spread() <= _MOST_SPREAD)
    limit = jnp.where(sure, found.steps, max_steps)
    last = _active_set.solve(problem, found.mu, found.steps, limit, cutoff)
    nu, mu = jnp.split(last.multipliers, [len(problem.b)])
    passes = last.status == Status.SOLVED
    value = ((jnp.where(passes, last.y, best.y) - problem.raw) ** 2).sum() / 2
    residual = jnp.where(passes, last.residual, found.residual)
    status = first_status(
        (passes | solved, Status.SOLVED),
        (last.status != RUNNING, last.status),
        (found.status != RUNNING, Status.STALLED),
    )
    found = found._replace(status=jnp.full_like(status, RUNNING))
    found, _ = _consider(found, mu, value, residual, passes, last.steps, max_steps)
    best = _choose(passes, Point(last.y, last.z[len(nu) :]), best)
    return Outcome(found._replace(status=status), best, nu, passes)


def search(
    problem: Problem,
    dual: Dual,
    y0: Array,
    tolerance: Tolerance,
    rho: Array,
    mu: Array | None,
    valid: Array,
    empty: Array,
    rough_factors: bool,
    cutoff: float,
    options: Options,
) -> Outcome:
    """Finds the projection. No argument may carry a derivative.

    Args:
        problem: The rows, to judge by.
        dual: The same problem, to iterate on.
        y0: The projection onto the equalities.
        tolerance: When splitting ends.
        rho: The penalty of the splitting.
        mu: Multipliers to start from.
        valid: Whether the data and the settings are legal.
        empty: Whether a set is plainly empty, so that one near the set will do.
        rough_factors: Whether they were computed in the working precision, and not on
            the host. Their error may then break stationarity.
        cutoff: An entry that cancels to this share of its terms is zero.
        options: The static settings.
    """
    bar, factors = None, problem.factors
    conflict, proved = problem.conflicts()
    if options.progress:
        bar = Progress("projection", options.max_steps, stride=_CHECK_EVERY)

    def split(*args: Any) -> tuple[Found, Array | None]:
        return _split(*args, options=options, bar=bar)

    if dual.pieces:
        chunked = split if bar else in_chunks(split, dual.g.nbytes)
        found, last = chunked(dual, factors, tolerance, rho, mu, valid)
    else:
        status = first_status((~valid, Status.NON_FINITE), (True, Status.SOLVED))
        blank = options.blank_history(y0.dtype)
        found, last = Found(dual.g, dual.g.sum(), status, jnp.int32(0), blank), None

    y = y0 - dot(found.mu, factors.rows)
    verdict = problem.judge(y, found.mu, refined=False)
    passes = verdict.passes
    if rough_factors or mu is not None:  # or a start may be so large that it cancels
        passes &= (problem.imbalance(y, found.mu) == 0).all()
    doubtful = (found.status == Status.SOLVED) & ~passes & ~(empty | conflict)
    found = found._replace(status=jnp.where(doubtful, RUNNING, found.status))
    if found.history is not None:
        offset = ((problem.raw - y0) ** 2).sum() / 2
        history = found.history._replace(value=found.history.value + offset)
        found = found._replace(history=history)
    best = Point(y, verdict.z)

    def without_newton_steps(found: Found, best: Point) -> tuple[Found, Point]:
        assert last is not None
        base = y, found.mu, problem.judge(y, found.mu)
        x = -dot(last - found.mu, factors.root)
        return _give_up_if_empty(found, best, problem, dual, base, x, final=True)

    if last is not None:
        first = vary_like((found, best), found, problem)
        exhausted = anywhere(found.status == RUNNING)
        found, best = lax.cond(exhausted, without_newton_steps, lambda *x: x, *first)
    spare = found.steps < options.max_steps
    needed = (doubtful | spare) & (found.status == RUNNING)
    # The factors may see a conflict where mixed units hide an entry from them.
    reviewed = problem.polyhedral & conflict & valid & spare
    finish = where_needed(functools.partial(_finish, options.max_steps, cutoff))
    outcome = Outcome(found, best, jnp.zeros_like(problem.b), jnp.array(False))
    outcome = finish(needed | reviewed, outcome, problem, dual, conflict)
    found = outcome.found
    if bar:
        bar.close(found.steps, found.residual)
    status = first_status(
        (empty | proved & ~reviewed, Status.INFEASIBLE),
        (conflict & ~reviewed, Status.STALLED),
        (found.status != RUNNING, found.status),
        (True, Status.MAX_STEPS),
    )
    return outcome._replace(found=found._replace(status=status))

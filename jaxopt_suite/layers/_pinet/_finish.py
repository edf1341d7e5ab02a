"""A second-order finish, for the samples that splitting is slow on.

It minimises |x|^2 / 2 subject to g + Z x lying in the pieces, by the method of
multipliers with a growing penalty, and semismooth Newton steps inside. Unlike
splitting, it does not slow down much where active rows are nearly dependent.

Each subproblem is posed at the last one's point, and solved for the change of the
multipliers. So it is also iterative refinement: large terms are rounded once, and do
not limit the accuracy of the small ones.

On a polyhedron, the active-set method takes what that leaves open.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from jaxopt_suite._core import (
    RUNNING,
    History,
    Status,
    cond,
    first_status,
    linearize,
    repeat,
    while_loop,
)
from jaxopt_suite._numerics import cholesky, cholesky_solve
from jaxopt_suite._numerics.host_linalg import apply, dot, inverse_or_one, largest
from jaxopt_suite.layers._pinet import _active_set
from jaxopt_suite.layers._pinet._dual import Dual, rounding
from jaxopt_suite.layers._pinet._factors import Factors
from jaxopt_suite.layers._pinet._optimality import Problem, Verdict

# The augmented Lagrangian's penalty, for rows of unit length.
_FIRST_PENALTY, _GROWTH = 30.0, 10.0
# These find a step size to 1e-9.
_BISECTIONS = 30
# Subproblems without a gain before Newton's method stalls. Its penalty peaks within 10.
_PATIENCE = 15
# Subproblems without a gain before rounding in the equalities is taken for the cause.
_SNAP_AFTER = 3
# Subproblems without a gain before a point that passes, and still moves, is accepted.
_SETTLE_AFTER = 8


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


class Base(NamedTuple):
    """The point at which a subproblem is posed."""

    y: Array
    mu: Array
    verdict: Verdict


def stop_if_empty(
    found: Found,
    best: Point,
    problem: Problem,
    dual: Dual,
    base: Base,
    x: Array,
) -> tuple[Found, Point]:
    """Ends at a move x from `base`, in Z's coordinates, if that proves emptiness."""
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
    return optax.tree.where(empty, (ended, Point(y, verdict.z + along)), (found, best))


class _Subproblem(NamedTuple):
    """The move from the subproblem's own point, and the subproblem's penalty."""

    x: Array
    penalty: Array


def _newton_step(
    dual: Dual, factors: Factors, mu: Array, noise: Array, state: _Subproblem
) -> tuple[_Subproblem, Array, Array]:
    """Takes one Newton step.

    Args:
        dual: Centred at the subproblem's point.
        factors: Of the rows.
        mu: The subproblem's multipliers.
        noise: For each row, a mismatch that is only rounding.
        state: The last state.

    Returns:
        The state, the estimated change of mu, and whether the subproblem is solved.
    """
    (x, penalty), root = state, factors.root
    eps = float(jnp.finfo(x.dtype).eps)
    shift = mu / penalty
    # A large row that is down to its rounding would only disturb the small ones, so it
    # is taken as met.
    first = dual.g - dual.clip(dual.g + shift)
    g = dual.g - jnp.where((abs(first) <= noise) & (first != -shift), first, 0)

    def outside(w: Array) -> Array:
        return w - dual.project(w)

    def mismatch(z: Array) -> Array:
        """`outside(z + shift) - shift`, without the rounding of a large shift."""
        nearest = dual.project(z + shift)
        return jnp.where(nearest == z + shift, -shift, z - nearest)

    z = g + dot(root, x)
    residual, outside_jvp = mismatch(z), linearize(outside, z + shift)[1]
    # This term is zero, but for the rounding that it removes along a cone's or a
    # ball's surface, which the penalty would magnify and no step would make up for.
    residual -= residual + shift - outside_jvp(residual + shift)
    active = jax.vmap(outside_jvp)(root.T)
    hessian = jnp.eye(len(x), dtype=x.dtype) + penalty * dot(active, root)
    move = -cholesky_solve(cholesky(hessian), x + penalty * dot(residual, root))
    along = dot(root, move)
    # Taken from the linear model, the estimate has no rounding that grows with penalty.
    predicted = residual + dot(move, active)

    def bisect(bracket: tuple[Array, Array]) -> tuple[Array, Array]:
        low, high = bracket
        t = (low + high) / 2
        slope = dot(x + t * move, move) + penalty * dot(mismatch(z + t * along), along)
        return jnp.where(slope > 0, low, t), jnp.where(slope > 0, t, high)

    _, length = repeat(
        _BISECTIONS, bisect, (jnp.zeros_like(penalty), jnp.ones_like(penalty))
    )

    error = (abs(mismatch(z + along) - predicted) - 4 * noise).max()
    allowed = rounding(x.dtype) * largest(along)
    converged = error <= allowed + largest(predicted) / (2 * jnp.sqrt(penalty))
    # Beyond this the identity in the Hessian is lost to rounding.
    most = jnp.minimum(0.2 / (eps * jnp.maximum(factors.spectrum[0], 1)), 1e11)
    failed = ~jnp.isfinite(move).all()
    grown = jnp.where(converged, jnp.minimum(_GROWTH * penalty, most), penalty)
    following = _Subproblem(
        jnp.where(failed, x, x + jnp.where(converged, 1, length) * move),
        jnp.where(failed, penalty / _GROWTH, grown),
    )
    return following, jnp.where(failed, 0, penalty * predicted), converged & ~failed


class _Candidate(NamedTuple):
    y: Array
    mu: Array
    converged: Array  # whether it solves its subproblem, and so poses the next


class _Finishing(NamedTuple):
    found: Found
    best: Point
    candidate: _Candidate
    base: Base
    newton: _Subproblem
    steps: Array  # that led to the candidate
    least_excess: Array
    no_gain: Array  # subproblems since that last fell


def _finish_by_newton(
    max_steps: Array | int, start: tuple[Found, Point], problem: Problem, dual: Dual
) -> tuple[Found, Point]:
    """Refines one sample until it passes, by Newton steps where there are any rows."""
    found, best = start
    factors = problem.factors

    def judge(state: _Finishing) -> _Finishing:
        y, mu, converged = state.candidate
        if not problem.polyhedral:  # where the active-set method does this
            y = jnp.where(state.no_gain >= _SNAP_AFTER, problem.onto_bounds(y, mu), y)
        dual_residual = problem.dual_residual(y, mu)
        y = problem.refined(y + dual_residual)
        verdict = problem.judge(y, mu)
        passes = verdict.passes & (dual_residual == 0).all()
        passes &= (state.no_gain >= _SETTLE_AFTER) | problem.is_settled(
            verdict, y, state.base.y
        )
        value = ((y - problem.raw) ** 2).sum() / 2
        found, better = consider(
            state.found, mu, value, verdict.residual, passes, state.steps, 1
        )
        gained = converged & (verdict.excess < 0.9 * state.least_excess)
        no_gain = jnp.where(gained, 0, state.no_gain + converged.astype(jnp.int32))
        status = first_status(
            (found.status != RUNNING, found.status),
            (no_gain >= _PATIENCE, Status.STALLED),
        )
        return state._replace(
            found=found._replace(status=status),
            best=optax.tree.where(better, Point(y, verdict.z), state.best),
            base=optax.tree.where(converged, Base(y, mu, verdict), state.base),
            newton=state.newton._replace(x=jnp.where(converged, 0, state.newton.x)),
            least_excess=jnp.where(gained, verdict.excess, state.least_excess),
            no_gain=no_gain,
        )

    def step(state: _Finishing) -> _Finishing:
        y, mu, verdict = state.base
        if not dual.pieces:
            return state._replace(candidate=state.candidate._replace(y=y))
        here = dual._replace(g=verdict.z).centred()
        newton, change, converged = _newton_step(
            here, factors, mu, verdict.noise / 8, state.newton
        )
        found, best = stop_if_empty(
            state.found, state.best, problem, dual, state.base, newton.x
        )
        candidate = _Candidate(y - dot(change, factors.rows), mu + change, converged)
        return state._replace(
            found=found, best=best, candidate=candidate, newton=newton
        )

    def advance(state: _Finishing) -> _Finishing:
        state = judge(state)
        running = (state.found.status == RUNNING) & (state.steps < max_steps)
        state = cond(running, step, lambda x: x, state)
        return state._replace(steps=state.steps + 1)

    def unfinished(state: _Finishing) -> Array:
        return (state.found.status == RUNNING) & (state.steps <= max_steps)

    none_yet = jnp.full_like(found.residual, jnp.inf)
    blank = Verdict(best.z, best.z, best.z, jnp.array(False), none_yet, none_yet)
    first = _Finishing(
        found._replace(residual=none_yet),
        best,
        _Candidate(best.y, found.mu, jnp.array(True)),
        Base(best.y, found.mu, blank),
        _Subproblem(
            jnp.zeros_like(factors.spectrum), jnp.full_like(none_yet, _FIRST_PENALTY)
        ),
        found.steps,
        none_yet,
        jnp.int32(0),
    )
    last = while_loop(unfinished, advance, first)
    return last.found, last.best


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
    found = optax.tree.where(found.status == RUNNING, newton, found)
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
    best = optax.tree.where(passes, Point(last.y, last.z[len(nu) :]), best)
    return Outcome(found._replace(status=status), best, nu, passes)

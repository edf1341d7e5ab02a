"""The search for the projection: splitting in lockstep, then the rest one by one."""

import functools
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxopt_suite._core import (
    RUNNING,
    History,
    Progress,
    Status,
    anywhere,
    first_status,
    while_loop,
)
from jaxopt_suite._kernels import vary_like
from jaxopt_suite._numerics.host_linalg import dot, largest
from jaxopt_suite.layers import _splitting
from jaxopt_suite.layers._dual import Dual, Tolerance
from jaxopt_suite.layers._factors import Factors
from jaxopt_suite.layers._finish import (
    Found,
    Outcome,
    Point,
    consider,
    finish,
    give_up_if_empty,
)
from jaxopt_suite.layers._lockstep import in_chunks, where_needed
from jaxopt_suite.layers._optimality import Problem

# A test costs about two steps, and from a cold start the first few would not pass.
_CHECK_EVERY = 5
_FIRST_COLD_CHECK = 15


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
        found, _ = consider(found, mu, value, residual, passes, steps, first)
        if bar:
            bar.update(steps, found.residual)
        return found, state, steps

    def unfinished(carry: tuple[Found, Array, Array]) -> Array:
        return anywhere(carry[0].status == RUNNING) & (carry[2] < budget)

    carry = found, start, jnp.int32(0)
    found, state, _ = while_loop(unfinished, advance, carry) if budget else carry
    return found, step_fn(state)[1] if budget == options.max_steps else None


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
        passes &= (problem.imbalance(y, found.mu, refined=False) == 0).all()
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
        return give_up_if_empty(found, best, problem, dual, base, x)

    if last is not None:
        first = vary_like((found, best), found, problem)
        exhausted = anywhere(found.status == RUNNING)
        found, best = lax.cond(exhausted, without_newton_steps, lambda *x: x, *first)
    spare = found.steps < options.max_steps
    needed = (doubtful | spare) & (found.status == RUNNING)
    # The factors may see a conflict where mixed units hide an entry from them.
    reviewed = problem.polyhedral & conflict & valid & spare
    finish_fn = where_needed(functools.partial(finish, options.max_steps, cutoff))
    outcome = Outcome(found, best, jnp.zeros_like(problem.b), jnp.array(False))
    outcome = finish_fn(needed | reviewed, outcome, problem, dual, conflict)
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

"""Πnet: the projection onto convex constraints, by Douglas-Rachford splitting.

Grontas, Terpin, Balta, D'Andrea and Lygeros, "Pinet: Optimizing hard-constrained neural
networks with orthogonal projection layers", arXiv 2508.10480.

The paper lifts y to (y, C y), so that the constraints are an affine set and a product K
of simple sets. With sigma = 1 / (2 rho) and the relaxation omega, it repeats (`lifted`)

    z = project_affine(s),    t = prox(2 z - s),    s <- s + omega (t - z),

where prox moves the variables towards the raw point and projects the rows onto K.

The default is that splitting with the variables eliminated (`reduced`). In the symbols
of `_dual`, and with W = B B' (B B' + I / rho)^-1:

    p = P(v),    z = g - W (g - 2 p + v),    v <- v + omega (z - p).

`search` runs a batch in lockstep, and hands what is left to `_finish`, one by one.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxopt_suite._core import (
    RUNNING,
    History,
    Progress,
    Status,
    anywhere,
    cond,
    first_status,
    fori_loop,
    narrowing_while_loop,
    where_needed,
)
from jaxopt_suite._numerics.host_linalg import (
    apply,
    dot,
    inverse_or_one,
    largest,
    negligible,
    norm,
)
from jaxopt_suite.layers._pinet._dual import Dual, rounding
from jaxopt_suite.layers._pinet._factors import Factors
from jaxopt_suite.layers._pinet._finish import (
    Base,
    Found,
    Outcome,
    Point,
    consider,
    finish,
    stop_if_empty,
)
from jaxopt_suite.layers._pinet._lockstep import in_chunks
from jaxopt_suite.layers._pinet._optimality import Problem

# omega. The second is the paper's.
_REDUCED_RELAXATION, _LIFTED_RELAXATION = 1.8, 1.7
# A test costs about two steps, and from a cold start the first few would not pass.
_CHECK_EVERY = 5
_FIRST_COLD_CHECK = 15


class Splitting(NamedTuple):
    """A first state, and a step that gives the next one with its estimates mu and z."""

    start: Array
    step_fn: Callable[[Array], tuple[Array, Array, Array]]


def reduced(dual: Dual, factors: Factors, rho: Array, mu: Array, z: Array) -> Splitting:
    """Iterates on the rows alone: one product with a matrix of their number a step."""

    def smooth(v: Array) -> Array:
        if factors.smoother is not None:
            return dot(v, factors.smoother)
        return apply(factors.root, dot(v, factors.root) / (factors.spectrum + 1 / rho))

    def step(v: Array) -> tuple[Array, Array, Array]:
        nearest = dual.clip(v)
        reflected = 2 * nearest - v
        z = dual.g - smooth(dual.g - reflected)
        return v + _REDUCED_RELAXATION * (z - nearest), rho * (z - reflected), z

    return Splitting(dual.clip(z + mu) + mu / rho, step)


def lifted(dual: Dual, factors: Factors, rho: Array, mu: Array, z: Array) -> Splitting:
    """Iterates on the variables and a copy of each row, as the paper does.

    Its sigma is 1 / (2 rho). The variables are taken from y0, which is the paper's
    iteration with y0 as the raw point, and has the same solution.
    """
    assert factors.lifting is not None
    scale, projector = factors.lifting
    n = factors.rows.shape[1]
    of_variables, of_rows = scale[:n], scale[n:]
    anchor = jnp.concatenate([jnp.zeros(n, z.dtype), dual.g]) / scale

    def step(s: Array) -> tuple[Array, Array, Array]:
        affine = anchor + dot(s - anchor, projector)
        reflected = 2 * affine - s
        variables = reflected[:n] / (1 + of_variables**2 / rho)
        rows = dual.clip(of_rows * reflected[n:]) / of_rows
        mu = rho * (reflected[n:] - rows) / of_rows
        moved = jnp.concatenate([variables, rows]) - affine
        return s + _LIFTED_RELAXATION * moved, mu, dual.g - dual.gram_times(mu)

    shift = -dot(mu, factors.rows)
    point, slope = jnp.concatenate([shift, z]), jnp.concatenate([shift, mu])
    return Splitting(point / scale - scale * slope / rho, step)


class _Tolerance(NamedTuple):
    """The stopping test of the splitting, which costs no product."""

    rtol: Array
    atol: Array
    offset: Array  # z at the origin
    inverse_norms: Array  # takes each row of C to unit length
    least_size: Array  # the largest equilibrated right-hand side
    distance: Array  # of y0 from the set, from below
    largest_g: Array

    @classmethod
    def of(cls, problem: Problem, dual: Dual) -> "_Tolerance":
        rows = problem.offset, inverse_or_one(norm(problem.C)), largest(problem.b)
        distance = largest(dual.g - dual.clip(dual.g))
        return cls(problem.rtol, problem.atol, *rows, distance, largest(dual.g))

    def limit(self, z: Array) -> Array:
        """The largest mismatch to accept."""
        size = jnp.maximum(
            self.least_size, largest(self.inverse_norms * (z - self.offset))
        )
        noise = rounding(z.dtype) * jnp.maximum(size, self.largest_g)
        return self.atol + self.rtol * jnp.minimum(self.distance, size) + noise


class Options(NamedTuple):
    """The static settings of a solve."""

    method: str
    max_steps: int
    newton_after: int | None
    history: bool
    progress: bool
    precision: np.dtype  # the coarsest dtype that a matrix has passed through

    @property
    def cutoff(self) -> float:
        """An entry that cancels to this fraction of its terms is zero."""
        return negligible(self.precision)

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
    options: Options,
    bar: Progress | None,
    dual: Dual,
    factors: Factors,
    tolerance: _Tolerance,
    rho: Array,
    mu: Array | None,
    valid: Array,
) -> tuple[Found, Array | None]:
    """Also returns the last multipliers, if no Newton steps follow.

    It has a loop of its own because the driver's copies a batch's state at every step.
    """
    if len(dual.g) == 1:  # one row of unit length has a closed form
        mu = dual.g - dual.clip(dual.g)
    z = dual.g if mu is None else dual.g - dual.gram_times(mu)
    limit = tolerance.limit(z)
    first = _FIRST_COLD_CHECK if mu is None else _CHECK_EVERY
    mu = jnp.zeros_like(dual.g) if mu is None else mu
    residual = largest(z - dual.clip(z + mu))
    status = first_status(
        (~valid | ~jnp.isfinite(residual), Status.NON_FINITE),
        (residual <= limit, Status.SOLVED),
    )
    found = Found(mu, residual, status, jnp.int32(0), options.blank_history(z.dtype))
    form = lifted if options.method == "lifted" else reduced
    start, step_fn = form(dual, factors, rho, mu, z)
    budget = options.splitting_steps

    def advance(carry: tuple[Found, Array, Array]) -> tuple[Found, Array, Array]:
        found, state, taken = carry
        steps = jnp.minimum(jnp.maximum(taken + _CHECK_EVERY, first), budget)
        state = fori_loop(taken + 1, steps, lambda _, state: step_fn(state)[0], state)
        state, mu, z = step_fn(state)
        value, residual = dot(mu, dual.g - z) / 2, largest(z - dual.clip(z + mu))
        passes = residual <= tolerance.limit(z)
        found, _ = consider(found, mu, value, residual, passes, steps, first)
        if bar:
            bar.update(steps, found.residual)
        return found, state, steps

    def unfinished(carry: tuple[Found, Array, Array]) -> Array:
        found, _, taken = carry
        return (found.status == RUNNING) & (taken < budget)

    carry = found, start, jnp.int32(0)
    if budget:
        carry = narrowing_while_loop(unfinished, advance, carry, lockstep=True)
    found, state, _ = carry
    return found, step_fn(state)[1] if budget == options.max_steps else None


def search(
    problem: Problem,
    dual: Dual,
    y0: Array,
    rho: Array,
    mu: Array | None,
    valid: Array,
    empty: Array,
    rough_factors: bool,
    options: Options,
) -> Outcome:
    """Finds the projection. No argument may carry a derivative.

    Args:
        problem: The rows, to judge by.
        dual: The same problem, to iterate on.
        y0: The projection onto the equalities.
        rho: The penalty of the splitting.
        mu: Multipliers to start from.
        valid: Whether the data and the settings are legal.
        empty: Whether a set is plainly empty, so that one near the set will do.
        rough_factors: Whether they were computed in the working precision, and not on
            the host. Their error may then break stationarity.
        options: The static settings.
    """
    bar, factors = None, problem.factors
    conflict, proved = problem.conflicts()
    if options.progress:
        bar = Progress("projection", options.max_steps, stride=_CHECK_EVERY)

    if dual.pieces:
        split = functools.partial(_split, options, bar)
        chunked = split if bar else in_chunks(split, dual.g.nbytes)
        found, last = chunked(
            dual, factors, _Tolerance.of(problem, dual), rho, mu, valid
        )
    else:
        status = first_status((~valid, Status.NON_FINITE), (True, Status.SOLVED))
        blank = options.blank_history(y0.dtype)
        found, last = Found(dual.g, dual.g.sum(), status, jnp.int32(0), blank), None

    y = y0 - dot(found.mu, factors.rows)
    verdict = problem.judge(y, found.mu, refined=False)
    passes = verdict.passes
    if rough_factors or mu is not None:  # or a start may be so large that it cancels
        passes &= (problem.dual_residual(y, found.mu, refined=False) == 0).all()
    doubtful = (found.status == Status.SOLVED) & ~passes & ~(empty | conflict)
    found = found._replace(status=jnp.where(doubtful, RUNNING, found.status))
    if found.history is not None:
        offset = ((problem.raw - y0) ** 2).sum() / 2
        history = found.history._replace(value=found.history.value + offset)
        found = found._replace(history=history)
    best = Point(y, verdict.z)

    def without_newton_steps(found: Found, best: Point) -> tuple[Found, Point]:
        assert last is not None
        base = Base(y, found.mu, problem.judge(y, found.mu))
        x = -dot(last - found.mu, factors.root)
        return stop_if_empty(found, best, problem, dual, base, x)

    if last is not None:
        exhausted = anywhere(found.status == RUNNING)
        found, best = cond(exhausted, without_newton_steps, lambda *x: x, found, best)
    has_steps = found.steps < options.max_steps
    needed = (doubtful | has_steps) & (found.status == RUNNING)
    # The factors may see a conflict where mixed units hide an entry from them.
    rechecked = problem.polyhedral & conflict & valid & has_steps
    finish_fn = where_needed(
        functools.partial(finish, options.max_steps, options.cutoff)
    )
    outcome = Outcome(found, best, jnp.zeros_like(problem.b), jnp.array(False))
    outcome = finish_fn(needed | rechecked, outcome, problem, dual, conflict)
    found = outcome.found
    if bar:
        bar.close(found.steps, found.residual)
    status = first_status(
        (empty | proved & ~rechecked, Status.INFEASIBLE),
        (conflict & ~rechecked, Status.STALLED),
        (found.status != RUNNING, found.status),
        (True, Status.MAX_STEPS),
    )
    return outcome._replace(found=found._replace(status=status))

"""The search for the multipliers: splitting in lockstep, then Newton one by one."""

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
from jaxopt_suite._numerics.host_linalg import apply, dot, inverse_or_one, largest
from jaxopt_suite.layers import _newton, _splitting
from jaxopt_suite.layers._dual import Dual, Tolerance
from jaxopt_suite.layers._factors import Factors
from jaxopt_suite.layers._lockstep import anywhere, in_chunks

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


class Found(NamedTuple):
    """The best multipliers so far, and how the search stands."""

    mu: Array
    residual: Array
    status: Array
    steps: Array
    history: History | None  # its values leave out the distance to the equalities


def _consider(
    found: Found, dual: Dual, mu: Array, z: Array, limit: Array, steps: Array, span: int
) -> Found:
    """Takes in the candidate of the last `span` steps, unless the search has ended."""
    residual = largest(dual.mismatch(mu, z))
    running = found.status == RUNNING
    solved = running & (residual <= limit)
    better = solved | running & (residual < found.residual)
    history = found.history
    if history is not None:
        entries = found.steps + jnp.arange(span, dtype=jnp.int32)
        entries = jnp.where(running & (entries < steps), entries, len(history.value))
        history = History(
            history.value.at[entries].set(dot(mu, dual.g - z) / 2, mode="drop"),
            history.residual.at[entries].set(residual, mode="drop"),
        )
    return Found(
        jnp.where(better, mu, found.mu),
        jnp.where(better, residual, found.residual),
        jnp.where(solved, jnp.int32(Status.SOLVED), found.status),
        jnp.where(running, steps, found.steps),
        history,
    )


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
        mu = dual.g - dual.project(dual.g)
    z = dual.g if mu is None else dual.g - dual.pull(mu)
    limit = tolerance.limit(z, mu)
    first = _FIRST_COLD_CHECK if mu is None else _CHECK_EVERY
    mu = jnp.zeros_like(dual.g) if mu is None else mu
    residual = largest(dual.mismatch(mu, z))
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
        found = _consider(found, dual, mu, z, tolerance.limit(z), steps, first)
        if bar:
            bar.update(steps, found.residual)
        return found, state, steps

    def unfinished(carry: tuple[Found, Array, Array]) -> Array:
        return anywhere(carry[0].status == RUNNING) & (carry[2] < budget)

    carry = found, start, jnp.int32(0)
    found, state, _ = while_loop(unfinished, advance, carry, dual) if budget else carry
    return found, step_fn(state)[1] if budget == options.max_steps else None


def _give_up_if_empty(
    found: Found,
    dual: Dual,
    factors: Factors,
    tolerance: Tolerance,
    x: Array,
    mu: Array,
) -> Found:
    """Ends at the point x of the factor's coordinates, if it proves the set empty."""
    z = dual.g + apply(factors.root, x)
    empty = _newton.proves_empty(dual, factors.root, tolerance, x, mu)
    empty &= found.status == RUNNING
    # The multipliers have grown without bound; the least that reach x take their place.
    spectrum = factors.spectrum
    kept = spectrum > tolerance.rounding * spectrum[0]
    mu = -apply(factors.root, kept * inverse_or_one(spectrum * kept) * x)
    return found._replace(
        mu=jnp.where(empty, mu, found.mu),
        residual=jnp.where(empty, largest(z - dual.project(z)), found.residual),
        status=jnp.where(empty, jnp.int32(Status.INFEASIBLE), found.status),
    )


def _finish(
    max_steps: int, found: Found, dual: Dual, factors: Factors, tolerance: Tolerance
) -> Found:
    def advance(carry: tuple[Found, Any]) -> tuple[Found, Any]:
        found, state = carry
        state, mu = _newton.step(dual, factors.root, factors.spectrum, state)
        z = dual.g - dual.pull(mu)
        limit = tolerance.limit(z, mu)
        found = _consider(found, dual, mu, z, limit, found.steps + 1, 1)
        found = _give_up_if_empty(found, dual, factors, tolerance, state.x, state.mu)
        return found, state

    def unfinished(carry: tuple[Found, Any]) -> Array:
        return (carry[0].status == RUNNING) & (carry[0].steps < max_steps)

    carry = found, _newton.start(factors.root, found.mu)
    return while_loop(unfinished, advance, carry, dual)[0]


def search(
    dual: Dual,
    factors: Factors,
    tolerance: Tolerance,
    rho: Array,
    mu: Array | None,
    valid: Array,
    options: Options,
) -> Found:
    """Finds the multipliers, from `mu` if given. No argument may carry a derivative."""
    bar = None
    if options.progress:
        bar = Progress("projection", options.max_steps, stride=_CHECK_EVERY)

    def split(*args: Any) -> tuple[Found, Array | None]:
        return _split(*args, options=options, bar=bar)

    chunked = split if bar else in_chunks(split, dual.g.nbytes)
    found, last = chunked(dual, factors, tolerance, rho, mu, valid)

    def carry_on(found: Found) -> Found:
        if last is not None:
            x = -dot(last, factors.root)
            return _give_up_if_empty(found, dual, factors, tolerance, x, last)
        # Each sample takes only the steps that it needs, and LAPACK sees no batch.
        finish = jax.custom_batching.sequential_vmap(
            lambda *args: _finish(options.max_steps, *args)
        )
        return vary_like(finish(found, dual, factors, tolerance), found)

    found = vary_like(found, found, dual)
    found = lax.cond(anywhere(found.status == RUNNING), carry_on, lambda x: x, found)
    if bar:
        bar.close(found.steps, found.residual)
    ended = found.status != RUNNING
    status = first_status((ended, found.status), (True, Status.MAX_STEPS))
    return found._replace(status=status)

"""What solvers with a lower bound share: the result, means and line searches."""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from jaxopt_suite._core import Report, Solution, checks
from jaxopt_suite._kernels import vary_like
from jaxopt_suite._numerics import flatten


class Resume(NamedTuple):
    """What a warm start needs. No bound is kept, as the data may have changed."""

    witness: Array  # a point whose tangent gives about the bound that was reached
    count: Array  # the steps that the averages stand for


class CertifiedSolution(Solution):
    """A `Solution` whose `residual` is `value - lower_bound`.

    Attributes:
        lower_bound: If the objective is convex, its minimum is at least this. It is
            -inf where nothing is certified.
    """

    lower_bound: Float[Array, "*batch"]
    _resume: Resume


class Mean(NamedTuple):
    """A running mean, with the rounding error that its small updates left behind."""

    value: Array
    lost: Array

    @classmethod
    def of(cls, value: Array) -> Self:
        """Starts at a value."""
        return cls(value, jnp.zeros_like(value))

    def towards(self, target: Array, share: Array) -> "Mean":
        """Moves a share of the way to a target."""
        move = share * (target - self.value) + (1 - share) * self.lost
        value = jnp.where(share == 1, target, self.value + move)
        return Mean(value, jnp.where(share == 1, 0, move - (value - self.value)))


class Record(NamedTuple):
    """The best feasible point and the best bound so far."""

    x: Array
    value: Array
    bound: Array
    witness: Array

    def with_point(self, x: Array, value: Array) -> "Record":
        """Keeps a point if it is better."""
        lower = (value < self.value) & jnp.isfinite(value)
        return self._replace(
            x=jnp.where(lower, x, self.x), value=jnp.where(lower, value, self.value)
        )

    def with_bound(self, bound: Array, witness: Array) -> "Record":
        """Keeps a bound if it is better."""
        higher = (bound > self.bound) & jnp.isfinite(bound)
        return self._replace(
            bound=jnp.where(higher, bound, self.bound),
            witness=jnp.where(higher, witness, self.witness),
        )


def rounding(*terms: Array) -> Array:
    """Returns the allowance for rounding in a sum of these terms."""
    first, *others = (abs(x).sum() for x in terms)
    return 2 * float(jnp.finfo(first.dtype).eps) * sum(others, first)


def gap_tolerances(rtol: Any, atol: Any, dtype: DTypeLike) -> tuple[Array, Array]:
    """As `checks.tolerances`, with a default that a sublinear method can reach."""
    default = max(float(jnp.finfo(dtype).eps) ** 0.5, 1e-6)
    return checks.tolerances(default if rtol is None else rtol, atol, dtype)


def gap_report(
    record: Record,
    gap: Array,
    span: Array,
    tolerances: tuple[Array, ...],
    status: Array,
) -> Report:
    """Reports a gap. A minimum near 0 is judged against the first gap, `span`."""
    rtol, atol = tolerances
    size = jnp.maximum(abs(record.value), rtol * span)
    return Report(
        record.x, record.value, jnp.maximum(gap, 0), atol + rtol * size, status
    )


def warm_start(init: Any, x0: Any) -> tuple[Array, Resume, Array] | None:
    """Checks an earlier solution, and returns its point, its state and its gap."""
    if init is None:
        return None
    checks.instance("init", init, CertifiedSolution, "an earlier CertifiedSolution")
    dtype = jax.tree.leaves(x0)[0].dtype
    x = checks.parameters("init.x", init.x, dtype)[0]
    checks.same_shapes("init.x", x, "x0", x0)
    found = flatten("init.x", x)[0], init._resume, init.residual
    return jax.tree.map(lambda leaf: jnp.asarray(leaf, dtype), found)


def root(
    slope_fn: Callable[[Array], Array],
    at_zero: Array,
    guess: Array,
    most: float,
    rtol: float,
) -> Array:
    """Returns where a rising function crosses 0 in [0, most], or the nearer end.

    The guess is widened to a bracket, which the Illinois method narrows. NaN counts as
    too far.
    """

    def refine(carry: tuple[Array, ...]) -> tuple[Array, ...]:
        trial, low, below, high, above, side, _, steps = carry
        slope = slope_fn(trial)
        short = slope <= 0
        done = (abs(slope) <= rtol * -at_zero) | short & (trial >= most)
        low = jnp.where(short | done, trial, low)
        high = jnp.where(short, high, trial)
        below = jnp.where(short, slope, jnp.where(side > 0, below / 2, below))
        above = jnp.where(short, jnp.where(side < 0, above / 2, above), slope)
        secant = low + (high - low) * (below / (below - above))
        inside = (secant > low) & (secant < high)
        trial = jnp.where(inside, secant, (low + high) / 2)
        trial = jnp.where(jnp.isinf(high), jnp.minimum(4 * low, most), trial)
        done |= low >= (1 - rtol) * high
        side = jnp.where(short, -1, 1).astype(side.dtype)
        return trial, low, below, high, above, side, done, steps + 1

    zero, far = jnp.zeros_like(guess), jnp.full_like(guess, jnp.inf)
    carry = guess, zero, at_zero, far, far, zero, ~(at_zero < 0), jnp.int32(0)
    return lax.while_loop(
        lambda carry: ~carry[6] & (carry[7] < 60), refine, vary_like(carry, carry)
    )[1]

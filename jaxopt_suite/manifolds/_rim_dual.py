"""Iterations on the column multipliers w, for which the rows are solved exactly."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxopt_suite._core import while_loop
from jaxopt_suite._kernels import Engine, simplex_thresholds, vary_like
from jaxopt_suite._numerics import safe_norm
from jaxopt_suite.manifolds._arguments import ratio
from jaxopt_suite.manifolds._rim_sums import Sums, accuracy

_MAX_STEPS = 2000  # of a retraction


class Dual(NamedTuple):
    """Multipliers, with the row thresholds and column sums that they give."""

    w: Array
    peaks: Array  # each row's largest entry of z - w
    thresholds: Array  # measured from the peaks, so that a small row keeps its digits
    columns: Array
    previous: Array  # the last iterate before extrapolation; Dykstra's lower correction
    age: Array  # steps since the momentum restarted
    rate: Array


class Projection(NamedTuple):
    """The problem of the nearest matrix to z. `free` marks entries of either sign."""

    z: Array
    sums: Sums
    engine: Engine
    free: Array | None = None

    def unclipped(self, dual: Dual) -> Array:
        """Returns the entries before the negative ones are set to 0."""
        return self.z - dual.w - dual.peaks[:, None] - dual.thresholds[:, None]

    def kept(self, entries: Array) -> Array:
        """Returns which unclipped entries stay."""
        return entries > 0 if self.free is None else (entries > 0) | self.free

    def matrix(self, dual: Dual) -> Array:
        """Returns the matrix, whose rows are exact for any multipliers."""
        entries = self.unclipped(dual)
        return jnp.where(self.kept(entries), entries, 0)

    def solve_rows(self, dual: Dual) -> Dual:
        """Returns the iterate with the thresholds and sums of its multipliers."""
        peaks, thresholds, columns = simplex_thresholds(
            self.z, self.free, dual.w, self.sums.rows, dual.thresholds, self.engine
        )
        return dual._replace(peaks=peaks, thresholds=thresholds, columns=columns)

    def start(self, w: Array | None = None) -> Dual:
        """Returns the first iterate, at some multipliers or at 0."""
        n, c = self.z.shape
        rows, w = self.sums.rows, jnp.zeros(c, self.z.dtype) if w is None else w
        rate = jnp.asarray(1 / n, w.dtype)
        dual = Dual(w, rows, -rows / 2, w, w, jnp.zeros_like(rate), rate)
        return self.solve_rows(vary_like(dual, self, w))

    def _ascent(self, dual: Dual, rate: Array | float) -> Array:
        above = jnp.maximum(dual.w + rate * (dual.columns - self.sums.upper), 0)
        return above + jnp.minimum(dual.w + rate * (dual.columns - self.sums.lower), 0)

    def active(self, dual: Dual) -> Array:
        """Returns 1 for a column held at its upper bound, -1 at its lower, else 0."""
        side = jnp.sign(self._ascent(dual, 1 / len(self.z)))
        return jnp.where((side == 0) & (self.sums.lower == self.sums.upper), 1, side)

    def errors(self, dual: Dual) -> Array:
        """Returns by how much each column's sum fails the optimality conditions."""
        low, high = dual.columns - self.sums.upper, dual.columns - self.sums.lower
        return abs(jnp.clip(-len(self.z) * dual.w, low, high))

    def residual(self, dual: Dual) -> Array:
        """Returns the largest error, each relative to its own column."""
        return (self.errors(dual) / self.sums.column_scale(dual.columns)).max()

    def accelerated_step(self, dual: Dual) -> Dual:
        """Proximal ascent with Nesterov's momentum, restarted when it points uphill.

        The safe rate is 1/n, but only rows that are split between columns add to the
        curvature. So the rate follows the curvature that the last step met.
        """
        w = self._ascent(dual, dual.rate)
        uphill = ((dual.w - w) * (w - dual.previous)).sum() > 0
        age = jnp.where(uphill, 0, dual.age + 1)
        ahead = w + age / (age + 3) * (w - dual.previous)
        new = self.solve_rows(dual._replace(w=ahead, previous=w, age=age))
        moved, change = safe_norm(ahead - dual.w), safe_norm(new.columns - dual.columns)
        local = jnp.where(change > 0, ratio(moved, 2 * change), jnp.inf)
        rate = jnp.clip(jnp.minimum(1.2 * dual.rate, local), 1 / len(self.z), 1e12)
        return new._replace(rate=rate)

    def dykstra_step(self, dual: Dual) -> Dual:
        """One cycle through the lower bounds, the upper bounds and the rows.

        The columns' corrections are constant down a column, and with the rows' they add
        up to `z - x`. So two vectors hold all three.
        """
        n, low = len(self.z), jnp.minimum(dual.previous, 0)
        raised = jnp.minimum(low + (dual.columns - self.sums.lower) / n, 0)
        lowered = jnp.maximum(dual.w - raised + (dual.columns - self.sums.upper) / n, 0)
        return self.solve_rows(dual._replace(w=raised + lowered, previous=raised))

    def step_fn(self, method: str) -> Callable[[Dual], Dual]:
        """Returns one method's step."""
        return self.dykstra_step if method == "dykstra" else self.accelerated_step

    def solve(self, method: str = "dual", w: Array | None = None) -> Dual:
        """Runs to the default accuracy, or to the step limit."""
        level = accuracy(self.z.dtype)
        return while_loop(
            lambda dual: self.residual(dual) > level,
            self.step_fn(method),
            self.start(w),
            max_steps=_MAX_STEPS,
        )


def sinkhorn(x: Array, v: Array, sums: Sums) -> Array:
    """Scales the rows and columns of `x * exp(v / x)`, in logarithms."""
    limits = jnp.finfo(x.dtype)
    x = jnp.maximum(x, limits.tiny)
    huge = float(limits.max) ** 0.5
    kernel = jnp.log(x) + jnp.clip(v / x, -huge, huge)
    low = jnp.log(jnp.maximum(sums.lower, 0))
    high = jnp.log(jnp.maximum(sums.upper, limits.tiny))

    def logarithm(w: Array) -> Array:
        return jnp.log(sums.rows)[:, None] + jax.nn.log_softmax(kernel - w, axis=1)

    def step(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        unscaled = jax.nn.logsumexp(logarithm(carry[1]), axis=0) + carry[1]
        return carry[1], unscaled - jnp.clip(unscaled, low, high)

    zero = jnp.zeros_like(low)
    w, _ = while_loop(
        lambda carry: abs(carry[1] - carry[0]).max() > accuracy(x.dtype),
        step,
        vary_like((zero + 1, zero), kernel, sums),
        max_steps=_MAX_STEPS,
    )
    return jnp.exp(logarithm(w))

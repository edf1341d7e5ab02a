"""The test of a minimum, and Newton steps that do not depend on the unknowns' units.

A point passes if its gradient is 0 to within rounding, in each entry and along each of
the Hessian's conjugate directions. The terms of a gradient are hidden inside f, so
that rounding is measured: it is how far nearby gradients stray from a straight line.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from jaxopt_suite._core import while_loop
from jaxopt_suite._kernels import vary_like
from jaxopt_suite._numerics import matmul, safe_norm
from jaxopt_suite._numerics.valleys import may_hide_a_slope
from jaxopt_suite.solvers._hessian_model import Dense, MatrixFree
from jaxopt_suite.solvers._rounding import (
    on_plateau,
    precision,
    probes,
    quotient,
    vanishing,
    when,
)

# Gradients are sampled at these shares of Newton's step, forward and back.
# The last is too short to cross a kink, and bounds what the others may find.
_SHARES = np.array([1 / 4, 1 / 6, 1 / 9, 1 / 14, 1 / 4096])
# A gradient that a quarter of that step leaves unchanged must pass, so this is over 4.
_NOISE_FACTOR = 10
# A slope this many times its rounding has two right digits.
_STEEP = 100
_MOST_TRIALS = 16
# The shares of Newton's step that compete with a damped one.
_LENGTHS = 4.0 ** -np.arange(12)


class Point(NamedTuple):
    """An iterate."""

    x: Array
    value: Array
    gradient: Array
    norm: Array


def falls(before: Point, after: Point) -> Array:
    """Whether the value falls by more than the rounding of a number of its size."""
    return after.value < before.value - 8 * precision(before.x) * abs(before.value)


class Test(NamedTuple):
    """What the test finds at a point."""

    stationary: Array
    decrement: Array  # twice what Newton's step would gain
    slopes: Array  # along the model's directions, and 0 where they are rounding
    steep: Array  # whether a slope is far beyond its rounding


class Search(NamedTuple):
    """A damped step that was tried."""

    point: Point
    damping: Array  # for the next trial, as a share of the Hessian's diagonal
    growth: Array  # its factor at the next failure
    accepted: Array
    hidden: Array  # whether rounding hides the gain


class Refinement(NamedTuple):
    """An objective and its Hessian at one point."""

    objective: Callable[[Array], Array]
    at: Callable[[Array], Point]
    matvec_fn: Callable[[Array], Array]
    model: Dense | MatrixFree

    def stiffness(self, x: Array) -> Array:
        """Returns `abs(x) @ abs(H) @ abs(x)`."""
        return matmul(abs(x), self.model.reach(abs(x)))

    def _noise(self, point: Point, step: Array) -> tuple[Array, Array]:
        """Measures the rounding of the gradient's entries, and of its slopes."""
        x, shares = point.x, _SHARES.astype(step.dtype)[:, None]
        moves = shares * step + 2 * precision(x) * x * probes(len(shares), x)

        def stray(move: Array) -> Array:
            there = x + move
            gradient, product = jax.jvp(
                jax.grad(self.objective), (there,), (there - x,)
            )
            linear = self.matvec_fn(there - x)
            error = gradient - point.gradient - linear
            return jnp.stack([linear, product - linear, error])

        def noise(samples: Array) -> Array:
            linear, bend, error = abs(jnp.moveaxis(samples, 2, 0))
            # A change of curvature is no rounding, nor is a kink on one side.
            straight = (8 * bend <= linear) & (error > 2 * bend)
            sides = jnp.where(straight, error - 2 * bend, 0).max(1)
            most = float(2 * _SHARES[0] / _SHARES[-1]) * error[:, -1].max(0)
            return jnp.minimum(jnp.minimum(sides.max(0), 4 * sides.min(0)), most)

        samples = jax.vmap(jax.vmap(stray))(jnp.stack([moves, -moves]))
        return noise(samples), noise(matmul(samples, self.model.directions))

    def test(self, point: Point, rtol: Array, measured: Array) -> Test:
        """Judges the gradient. A positive `rtol` lets a small decrement pass too.

        Unless `measured`, only the rounding of x is allowed for, which costs nothing.
        """
        model, eps = self.model, precision(point.x)
        slopes, grain = matmul(point.gradient, model.directions), eps * abs(point.x)
        known = jnp.where(model.hidden, 0, slopes)
        step, none = (
            matmul(model.directions, known),
            (0 * grain, jnp.zeros_like(slopes)),
        )
        entries, along = when(measured, lambda: self._noise(point, step), none, step)
        settled = abs(point.gradient) <= _NOISE_FACTOR * entries + model.reach(grain)
        allowed = _NOISE_FACTOR * along + model.reach_along(grain)
        level, steep = abs(slopes) <= allowed, (abs(known) > _STEEP * allowed).any()
        # Where there is no curvature, a slope is judged as a sum of the entries.
        level |= model.hidden & (abs(slopes) <= matmul(entries, abs(model.directions)))
        decrement = model.decrement(jnp.where(level & model.hidden, 0, slopes))
        size, rounding = abs(point.value), 16 * eps**2 * self.stiffness(point.x)
        # Kinks along a long step can pass for rounding, so f's size must explain it.
        spread = safe_norm(model.scales[:, None] * model.directions * ~model.hidden)
        explained = jnp.minimum(eps, eps**1.5 + (8 * eps * spread) ** 2) * size
        exact = settled.all() & level.all() & (decrement <= explained + 4 * rounding)
        enough = (rtol > 0) & (decrement <= rtol**2 * size + rounding)
        dropped = level & (model.hidden | ~level.all())
        stationary = (exact | enough) & jnp.isfinite(rounding)
        return Test(stationary, decrement, jnp.where(dropped, 0, slopes), steep)

    def is_minimum(self, point: Point, stationary: Array) -> Array:
        """Whether the Hessian confirms a stationary point."""
        confirmed = stationary & self.model.conclusive(stationary) & ~self.model.saddle
        x, directions = point.x, self.model.directions
        # Each direction has a curvature of 1, so the longest beside x is the flattest.
        lengths = abs(quotient(directions, x[:, None])).max(0)
        lengths *= matmul(jnp.sign(self.model.scales), abs(directions)) > 0
        flattest = quotient(directions[:, lengths.argmax()], lengths.max())
        valley = x, point.value, self.stiffness(x), flattest, lengths.max() ** -2
        confirmed &= ~may_hide_a_slope(self.objective, *valley)
        flat = confirmed & (self.model.scales == 0)
        return confirmed & ~on_plateau(self.objective, point.x, flat)

    def search(
        self, point: Point, slopes: Array, damping: Array, extent: Array, due: Array
    ) -> Search:
        """Raises the damping until a step lowers f, as Levenberg-Marquardt does."""
        model, x, eps = self.model, point.x, precision(point.x)
        # Where the curvature has vanished, an unknown's own size limits its move.
        least = jnp.sqrt(abs(point.gradient) / jnp.where(extent > 0, extent, 1))
        scales = jnp.maximum(model.scales, least)
        noise = 8 * eps * (abs(point.value) + self.stiffness(x))

        def attempt(last: Search) -> Search:
            step = model.step(point.gradient, slopes, jnp.sqrt(last.damping) * scales)
            trial, zeroed = self.at(x + step), vanishing(x, x + step, extent)

            def with_zeros() -> Point:
                other = self.at(jnp.where(zeroed, 0, trial.x))
                return optax.tree.where(other.value <= trial.value, other, trial)

            trial = when(zeroed.any(), with_zeros, trial, x)
            curvature, gain = model.curvature(step), point.value - trial.value
            predicted = -matmul(point.gradient, step) - curvature / 2
            # Where rounding hides the gain, the slopes at both ends give it.
            sloped = -matmul(point.gradient + trial.gradient, step) / 2
            hidden = (abs(gain) <= noise) & (abs(sloped) <= noise)
            ratio = jnp.where(hidden, sloped, gain) / abs(predicted)
            accepted = (ratio > 0.01) & jnp.isfinite(trial.value + trial.norm)
            # Those slopes prove a gain only if f has barely turned upward at the end.
            turned = matmul(trial.gradient, step) > abs(sloped) / 50
            accepted &= (trial.x != x).any() & ~(hidden & turned)
            shrink = jnp.where(abs(ratio - 1) < 0.01, 1e-3, 0.1)
            shrink = jnp.maximum(shrink, 1 - (2 * ratio - 1) ** 3)
            # Less damping than the step's own curvature would not shorten it.
            own = quotient(jnp.sqrt(curvature), safe_norm(scales * step)) ** 2
            raised = jnp.fmax(last.growth * last.damping, jnp.fmax(own, eps**2))
            damping = jnp.where(accepted, shrink * last.damping, raised)
            return Search(trial, damping, 2 * last.growth, accepted, hidden)

        no = jnp.array(False)
        first = Search(point, damping, jnp.full_like(damping, 2), no, no)
        found = while_loop(
            lambda s: due & ~s.accepted & (s.growth <= 2**_MOST_TRIALS),
            attempt,
            vary_like(first, x),
        )

        def shortened() -> Search:
            """Damping by the diagonal turns a step across a narrow valley."""
            lengths = _LENGTHS.astype(x.dtype)[:, None]
            trials = x - lengths * matmul(model.directions, slopes)
            values = jax.lax.map(self.objective, trials)
            trial = self.at(trials[jnp.nanargmin(values)])
            better = falls(point, trial) & falls(found.point, trial)
            other = found._replace(point=trial, accepted=~no)
            return optax.tree.where(better & jnp.isfinite(trial.norm), other, found)

        return when(due & (found.damping > 0), shortened, found, x)

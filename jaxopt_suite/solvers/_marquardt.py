"""The Levenberg-Marquardt iteration and its measure of optimality, on flat vectors.

Each unknown is measured by the length of its column of the Jacobian, so that its units
change nothing.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxopt_suite._kernels import vary_like
from jaxopt_suite._numerics import (
    GaussNewton,
    conjugate_gradients,
    matmul,
    safe_norm,
    shifted_solve,
)

_PROBES = 8
_MOST_SHRINKAGE = 10


class Point(NamedTuple):
    """An iterate, and what is known of it. A is J with columns of length 1 or 0."""

    x: Array
    residuals: Array
    lengths: Array  # of J's columns
    slopes: Array  # A.T @ residuals
    columns: Array | None  # A.T
    gram: Array | None  # A.T @ A
    noise: Array  # how far each residual moves when x is rounded
    extent: Array  # the largest size that each unknown has had
    removable: Array  # the measure of optimality


class State(NamedTuple):
    """What one step hands to the next."""

    point: Point
    scales: Array  # the largest length that each column has had
    damping: Array
    growth: Array  # the damping's factor at the next failure
    stalled: Array


def _quotient(top: Array, bottom: Array) -> Array:
    return jnp.where(bottom == 0, 0, top / bottom)


def _row_lengths(linear_fn: Callable[[Array], Array], like: Array) -> Array:
    """Estimates the lengths of a matrix's rows, within a factor of about 2."""
    draws = np.random.default_rng(0).standard_normal((_PROBES, like.size), np.float32)
    images = jax.vmap(linear_fn)(vary_like(jnp.asarray(draws, like.dtype), like))
    return safe_norm(images, 0) / _PROBES**0.5


def _dual_solve(columns: Array, r: Array, b: Array, mu: Array | float) -> Array:
    """Returns (A.T @ A + mu I)^-1 b for b = A.T @ r, by a system as large as r."""
    kernel = matmul(columns.T, columns)
    rounding = 8 * r.size**0.5 * float(jnp.finfo(r.dtype).eps)
    mu = jnp.maximum(mu, rounding * jnp.diag(kernel).max())
    sides = jnp.stack([r, matmul(b, columns)], 1)
    first, second = matmul(columns, shifted_solve(kernel, mu, sides)).T

    def model(d: Array) -> Array:
        return (matmul(d, columns) ** 2).sum() + matmul(d, mu * d - 2 * b)

    # The first form cancels where much of r cannot be removed, the second elsewhere.
    second = (b - second) / mu
    return jnp.where(model(second) < model(first), second, first)


class Marquardt(NamedTuple):
    """The method, with its settings."""

    residual_fn: Callable[[Array], Array]
    name: str
    uniform: bool  # whether all unknowns share one scale in the damping
    cg_steps: int
    rtol: Array
    atol: Array

    def tolerance(self, point: Point) -> Array:
        """Returns the most that may be removable at a solution."""
        return self.atol + self.rtol * safe_norm(point.residuals)

    def start(self, x: Array, extent: Array, damping: Array) -> State:
        """Returns the first state."""
        point = self._examine(x, extent)
        growth = jnp.full_like(damping, 2)
        return State(point, point.lengths, damping, growth, jnp.array(False))

    def _image(self, point: Point, d: Array) -> Array:
        """Returns A @ d."""
        if point.columns is not None:
            return matmul(d, point.columns)
        step = vary_like(_quotient(d, point.lengths), point.x)
        return jax.jvp(self.residual_fn, (point.x,), (step,))[1]

    def _solve(self, point: Point, shares: Array, mu: Array | float) -> Array:
        """Returns (A.T @ A + mu / shares^2)^-1 A.T @ r, for shares from 0 to 1."""
        b = shares * point.slopes
        if point.gram is not None:
            return shares * shifted_solve(shares * point.gram * shares[:, None], mu, b)
        if point.columns is not None:
            columns = shares[:, None] * point.columns
            return shares * _dual_solve(columns, point.residuals, b, mu)
        return self._solve_by_products(point, shares, mu)

    def _solve_by_products(
        self, point: Point, shares: Array, mu: Array | float
    ) -> Array:
        linear = GaussNewton(self.residual_fn, point.x)
        units = _quotient(shares, point.lengths)
        return shares * conjugate_gradients(
            lambda v: units * linear.matvec(units * v) + mu * v,
            shares * point.slopes,
            rtol=float(jnp.finfo(units.dtype).eps) ** 0.5,
            max_steps=self.cg_steps,
        )

    def _examine(self, x: Array, extent: Array) -> Point:
        linear, eps = GaussNewton(self.residual_fn, x), float(jnp.finfo(x.dtype).eps)
        r, extent = linear.outputs, jnp.maximum(extent, abs(x))
        columns = gram = None
        if self.name == "cg":
            lengths = _row_lengths(linear.vjp, r)
            slopes = _quotient(linear.vjp(r), lengths)
        else:
            columns = linear.jacobian().T
            lengths = safe_norm(columns, 1)
            columns = columns * _quotient(jnp.ones_like(x), lengths)[:, None]
            slopes = matmul(columns, r)
            gram = matmul(columns, columns.T) if self.name == "primal" else None

        def reach(sizes: Array) -> Array:
            """How far each residual moves when x moves by these."""
            if columns is None:
                return 2 * _row_lengths(lambda z: linear.jvp(sizes * z), x)
            return matmul(sizes * lengths, abs(columns))

        # An unknown that tends to 0 would never get there, so its grain has a floor.
        grain, shift = eps * (abs(x) + eps * extent), eps**0.5
        point = Point(x, r, lengths, slopes, columns, gram, reach(grain), extent, r[0])
        point = vary_like(point, point)

        def along(d: Array, noise: Array) -> Array:
            """What the best step along d removes from r, beyond the noise."""
            d = _quotient(d, abs(d).max())
            image = self._image(point, d)
            gain = abs(matmul(slopes, d)) - matmul(noise, abs(image))
            size = jnp.sqrt((image**2).sum() + shift * (d**2).sum())
            return _quotient(jnp.maximum(gain, 0), size)

        def trimmed(d: Array) -> Array:
            """Without the unknowns that cannot move, whose noise would hide others."""
            return jnp.where(abs(d) <= grain * lengths, 0, d)

        def along_valleys() -> Array:
            d = self._solve(point, jnp.ones_like(x), shift)
            # A singular root at 0 is approached ever more slowly, so these tests end at
            # the precision of the largest iterate.
            noise = reach(eps * extent)
            # Noise can hide the narrowest valleys from a damped step, and from any
            # that the dual system resolves.
            solve = self._solve_by_products if gram is None else self._solve
            narrow = solve(point, jnp.ones_like(x), 16 * eps)
            narrow = jnp.where(4 * safe_norm(r) > safe_norm(noise), narrow, 0)
            steps = jnp.stack([d, trimmed(d), narrow])
            found = jax.vmap(along, (0, None))(steps, noise).max()
            if columns is None:
                # What unfinished conjugate gradients have missed is at most this.
                product = _quotient(linear.vjp(self._image(point, d)), lengths)
                missed = safe_norm(slopes - product - shift * d) / shift**0.5
                found = jnp.maximum(found, missed - safe_norm(noise))
            return vary_like(jnp.maximum(found, steepest), point)

        steepest = vary_like(along(trimmed(slopes), point.noise), point)
        near = steepest <= self.tolerance(point)
        return point._replace(removable=lax.cond(near, along_valleys, lambda: steepest))

    def advance(self, state: State) -> State:
        """Tries a step, and adapts the damping to how well its gain was predicted."""
        point, limits = state.point, jnp.finfo(state.damping.dtype)
        scales = state.scales.max() if self.uniform else state.scales
        d = self._solve(point, _quotient(point.lengths, scales), state.damping)
        trial = point.x - _quotient(d, point.lengths)
        step, before, after = trial - point.x, point.residuals, self.residual_fn(trial)
        slope = matmul(point.slopes, step * point.lengths)
        predicted = -slope - (self._image(point, step * point.lengths) ** 2).sum() / 2
        actual = matmul(before - after, before + after) / 2
        noise = 4 * matmul(abs(before), limits.eps * abs(before) + point.noise)
        promising = (actual >= -noise) & (predicted > 0)
        new = lax.cond(
            promising, lambda: self._examine(trial, point.extent), lambda: point
        )
        # Near a minimum the gain is lost in rounding, but both ends' slopes give it.
        by_slopes = -(slope + matmul(new.slopes, step * new.lengths)) / 2
        actual = jnp.where(abs(actual) <= noise, by_slopes, actual)
        accepted = promising & (actual > 0) & jnp.isfinite(by_slopes + new.removable)
        shrink = jnp.maximum(1 / _MOST_SHRINKAGE, 1 - (2 * actual / predicted - 1) ** 3)
        # A step that fails only by being lost in rounding needs less damping, not more.
        timid = (predicted <= 0) & (state.growth == 2) & (state.damping > limits.eps**2)
        factor = jnp.where(accepted, shrink, jnp.where(timid, 1e-2, state.growth))
        damping = jnp.maximum(state.damping * factor, limits.tiny)
        point = lax.cond(accepted, lambda: new, lambda: point)
        return State(
            point,
            jnp.maximum(state.scales, point.lengths),
            damping,
            jnp.where(accepted | timid, 2, 2 * state.growth),
            (step == 0).all() & (state.growth > 2) | ~jnp.isfinite(damping),
        )

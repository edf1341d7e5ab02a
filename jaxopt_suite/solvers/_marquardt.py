"""The Levenberg-Marquardt iteration, on flat vectors.

Each unknown is measured by the length of its column of the Jacobian, so that its units
change nothing. A is the Jacobian in those units.
"""

from typing import NamedTuple

import jax.numpy as jnp
import jax.scipy.linalg
import optax
from jax import Array, lax

from jaxopt_suite._core import lapack, while_loop
from jaxopt_suite._kernels import vary_like
from jaxopt_suite._numerics import matmul, safe_norm, shifted_solve, unit_images
from jaxopt_suite.solvers._fit_optimality import Fit, Point, Verdict
from jaxopt_suite.solvers._rounding import precision, probes, quotient, vanishing, when

_MOST_SHRINKAGE = 10
# The iteration has stalled after this many failed tests with no gain beyond rounding.
_MOST_IDLE = 40
# For this many steps none may wipe out a column of J. Later one may, as at a hinge.
_WARY_STEPS = 16
# Normal equations serve while their least eigenvalue is this far above their rounding.
_LEAST_EIGENVALUE = 32
# Easy fits end within these steps. Later, a step that gains less than this ratio of its
# prediction gets second-order corrections.
_PLAIN_STEPS, _GOOD_RATIO, _MOST_CORRECTIONS = 8, 0.75, 12
# Newton's step is for when half the sum of squares falls by under a fifth (Fletcher
# and Xu, 1987), and for sizes at which a Hessian is cheap.
_SLOW_GAIN, _MOST_FOR_NEWTON = 0.1, 128


class State(NamedTuple):
    """What one step hands to the next."""

    point: Point
    verdict: Verdict
    lengths: Array  # the largest of each column so far, in proportion to norm(r)
    extent: Array  # the largest size that each unknown has had
    sized: Array  # whether the start told an unknown's size, by not being 0
    damping: Array
    growth: Array  # the damping's factor at the next failure
    steps: Array
    idle: Array  # failed tests since the last gain beyond rounding
    stalled: Array


class _Direction(NamedTuple):
    """A damped step, with what only the primal method knows of its system."""

    d: Array
    upper: Array | None = None  # the matrix is upper.T @ upper
    matrix: Array | None = None
    moving: Array | bool = True
    accurate: Array | bool = False  # whether the matrix was good enough to factor


class _Trial(NamedTuple):
    """A point tried. Gains are shares of `r @ r`, which may itself underflow."""

    x: Array
    deviation: Array  # of the residuals from their linear model
    predicted: Array
    actual: Array
    noise: Array  # the rounding of the actual gain


def _dual_solve(columns: Array, r: Array, b: Array, mu: Array | float) -> Array:
    """Returns (A.T @ A + mu I)^-1 b for b = A.T @ r, by a system as large as r."""
    kernel = matmul(columns.T, columns)
    mu = jnp.maximum(mu, 8 * r.size**0.5 * precision(r) * jnp.diag(kernel).max())
    sides = jnp.stack([r, matmul(b, columns)], 1)
    first, second = matmul(columns, shifted_solve(kernel, mu, sides)).T

    def model(d: Array) -> Array:
        return (matmul(d, columns) ** 2).sum() + matmul(d, mu * d - 2 * b)

    # The first form cancels where much of r cannot be removed, the second elsewhere.
    second = (b - second) / mu
    return jnp.where(model(second) < model(first), second, first)


def _cholesky_solve(matrix: Array, sides: Array) -> tuple[Array, Array]:
    """Returns the solutions, and the upper factor."""
    upper = jax.scipy.linalg.cholesky(matrix)
    return _factored_solve(upper, sides), upper


def _factored_solve(upper: Array, sides: Array) -> Array:
    return jax.scipy.linalg.cho_solve((upper, False), sides)


def _qr_solve(columns: Array, b: Array, weights: Array) -> tuple[Array, Array]:
    """Solves `(A.T @ A + weights^2) d = b` by the R of a QR, and returns R too."""
    rows = jnp.vstack([columns.T, jnp.diag(weights)])
    # Householder's reflections keep light rows only if heavy ones come first.
    upper = jnp.linalg.qr(rows[jnp.argsort(-abs(rows).max(1))], mode="r")
    return _factored_solve(upper, b), upper


class Marquardt(NamedTuple):
    """The method, with its settings."""

    fit: Fit
    uniform: bool  # whether all unknowns share one scale in the damping

    def start(self, x: Array, damping: Array) -> State:
        """Returns the first state."""
        point, zero = self.fit.at(x), jnp.int32(0)
        return State(
            point=point,
            verdict=self.fit.untested(point),
            lengths=point.lengths,
            extent=abs(x),
            sized=x != 0,
            damping=damping,
            growth=jnp.full_like(damping, 2),
            steps=zero,
            idle=zero,
            stalled=jnp.array(False),
        )

    def _shares(self, state: State) -> Array:
        """Returns the columns' lengths over D, the scales in the damping."""
        point = state.point
        if self.uniform:
            return quotient(point.lengths, state.lengths.max())
        # An unknown with little effect would leap to where it has none. So a move by
        # its own size is damped at least as one that removes all of r.
        least = quotient(safe_norm(point.residuals), state.extent)
        scales = jnp.maximum(state.lengths, jnp.where(state.sized, least, 0))
        return quotient(point.lengths, scales)

    def _direction(self, state: State, running: Array) -> _Direction:
        """Solves `(A.T @ A + mu / shares^2) d = A.T @ r`."""
        point, shares, mu = state.point, self._shares(state), state.damping
        r, eps, b = point.residuals, precision(mu), shares * point.slopes
        columns = point.columns
        if columns is None:
            return _Direction(self.fit.solve_by_products(point, shares, mu))
        if point.gram is None:
            return _Direction(shares * _dual_solve(shares[:, None] * columns, r, b, mu))
        weights = jnp.clip(jnp.sqrt(mu) / shares, eps**2, eps**-2)
        rounding = 8 * len(b) ** 0.5 * eps
        matrix = point.gram + jnp.diag(jnp.maximum(weights**2, rounding))
        unsettled = jnp.where(point.settled, 0, point.slopes)
        sides = jnp.vstack([point.slopes, unsettled, probes(2, b)]).T
        found, upper = lapack(_cholesky_solve, matrix, sides)
        # How much each solve magnifies estimates the inverse of the least eigenvalue.
        inverse = quotient(abs(found).max(0), abs(sides).max(0)).max()
        accurate = (_LEAST_EIGENVALUE * rounding * inverse < 1) | (
            weights.min() ** 2 > rounding
        )
        d, upper = when(
            running & ~(accurate & jnp.isfinite(found).all()),
            lambda: lapack(_qr_solve, columns, point.slopes, weights),
            (found[:, 0], upper),
            b,
        )
        # Settled unknowns that the others do not reach stay, or the rounding of a large
        # independent block would hide what the rest gains.
        moving = (found[:, 1] != 0) | point.settled.all()
        return _Direction(moving * d, upper, matrix, moving, accurate)

    def _tried(self, point: Point, x: Array, bend: Array | float = 0) -> _Trial:
        """Evaluates a point. `bend` is what the model has beyond Gauss-Newton's."""
        size = safe_norm(point.residuals)
        residuals, scaled = (
            self.fit.residual_fn(x),
            (x - point.x) * point.lengths / size,
        )
        before, after = point.residuals / size, residuals / size
        image = self.fit.image(point, scaled)
        errors = precision(x) * abs(before) + point.noise / size
        # Residuals that move by rounding alone, from 0 or for no cause, have not moved.
        still = ((image == 0) | (before == 0)) & (abs(after - before) <= 4 * errors)
        after = jnp.where(still, before, after)
        image = jnp.where(still & (abs(image) <= 4 * errors), 0, image)
        actual = matmul(before - after, before + after) / 2
        return _Trial(
            x=x,
            deviation=size * (after - before - image),
            predicted=-matmul(point.slopes / size, scaled)
            - (image**2).sum() / 2
            - bend,
            actual=jnp.where(jnp.isnan(actual), -jnp.inf, actual),
            noise=4 * matmul(abs(before), jnp.where(still, 0, errors)),
        )

    def _second_order(
        self, point: Point, direction: _Direction, trial: _Trial, due: Array
    ) -> _Trial:
        """Returns the best of a trial, the same bent along its valley, and Newton's.

        The first correction is Transtrum and Sethna's geodesic acceleration, from the
        trial's own residuals, and repeated. Newton's step is for large residuals.
        """
        d, upper, matrix, moving, accurate = direction
        columns = point.columns
        assert columns is not None
        assert upper is not None
        assert matrix is not None
        units, size = quotient(moving, point.lengths), safe_norm(point.residuals)

        def correct(carry: tuple[_Trial, Array]) -> tuple[_Trial, Array]:
            last = carry[0]
            pull = matmul(columns, last.deviation)
            turn = lapack(_factored_solve, upper, pull)
            bent = self._tried(point, trial.x - units * turn)
            bent = bent._replace(predicted=trial.predicted)
            better = bent.actual > last.actual + trial.noise
            better &= safe_norm(turn) < safe_norm(d)
            again = better & (bent.actual < _GOOD_RATIO * trial.predicted)
            return optax.tree.where(better, bent, last), again

        first = trial, due
        best = while_loop(lambda c: c[1], correct, first, max_steps=_MOST_CORRECTIONS)[
            0
        ]
        if len(d) > _MOST_FOR_NEWTON:
            return best
        second = unit_images(self.fit.second_order(point), point.x)
        second = second * units * (size * units)[:, None]
        d = shifted_solve(matrix + second, 0, point.slopes)
        bend = matmul(d / size, matmul(second, d / size)) / 2
        newton = self._tried(point, point.x - units * d, bend)
        margin = jnp.where(accurate, -trial.noise, trial.noise)
        better = (newton.actual > best.actual + margin) & (trial.actual < _SLOW_GAIN)
        return optax.tree.where(better & (newton.predicted > 0), newton, best)

    def _with_zeros(self, state: State, trial: _Trial, running: Array) -> _Trial:
        """Sets vanishing unknowns to exactly 0, unless that is worse."""
        zeroed = vanishing(state.point.x, trial.x, state.extent)

        def attempt() -> _Trial:
            other = self._tried(state.point, jnp.where(zeroed, 0, trial.x))
            better = other.actual >= trial.actual - precision(trial.x)
            other = other._replace(predicted=trial.predicted)
            return optax.tree.where(better, other, trial)

        return when(running & zeroed.any(), attempt, trial, trial.x)

    def advance(self, state: State) -> State:
        """Tries a step, and adapts the damping to how well its gain was predicted."""
        fit, point, eps = self.fit, state.point, precision(state.damping)
        size = safe_norm(point.residuals)
        # Under vmap a finished element goes on, and must not ask for costly work.
        running = ~(state.verdict.solved | state.stalled)
        running &= jnp.isfinite(size) & jnp.isfinite(point.slopes).all()
        direction = self._direction(state, running)
        x = point.x - quotient(direction.d, point.lengths)
        plain = trial = self._tried(point, x)
        if point.gram is not None and not self.uniform:
            poor = plain.actual < _GOOD_RATIO * plain.predicted + plain.noise
            poor &= running & (state.steps >= _PLAIN_STEPS)
            trial = when(
                poor,
                lambda: self._second_order(point, direction, plain, poor),
                plain,
                x,
            )
        trial = self._with_zeros(state, trial, running)
        step, predicted = trial.x - point.x, trial.predicted
        promising = (trial.actual >= -trial.noise) & (predicted > 0)
        new = lax.cond(promising, lambda: fit.at(trial.x), lambda: point)
        # Near a minimum the gain is lost in rounding, but both ends' slopes give it.
        ends = (matmul(p.slopes / size, step * p.lengths / size) for p in (point, new))
        by_slopes, hidden = -sum(ends) / 2, abs(trial.actual) <= trial.noise
        actual = jnp.where(hidden, by_slopes, trial.actual)
        accepted = promising & (actual > 0) & jnp.isfinite(by_slopes)
        if not self.uniform:
            # No slope leads back from where an unknown has lost its effect.
            kept = new.lengths >= eps * point.lengths * safe_norm(new.residuals) / size
            accepted &= kept.all() | (state.steps >= _WARY_STEPS)
        shrink = jnp.maximum(1 / _MOST_SHRINKAGE, 1 - (2 * actual / predicted - 1) ** 3)
        # A step that fails only by being lost in rounding needs less damping, not more.
        timid = (predicted <= 0) & (state.growth == 2) & (state.damping > eps**4)
        factor = jnp.where(accepted, shrink, jnp.where(timid, 1e-2, state.growth))
        damping = jnp.maximum(state.damping * factor, jnp.finfo(size.dtype).tiny)
        point, known = lax.cond(
            accepted, lambda: (new, fit.untested(new)), lambda: (point, state.verdict)
        )
        stalled = (step == 0).all() & (state.growth > 2) | ~jnp.isfinite(damping)
        untested = (accepted | (state.steps == 0)) & point.settled.all()
        due = running & (stalled | untested | accepted & hidden)
        idle = jnp.where(accepted & ~hidden, 0, state.idle + due)
        # Columns that shrink with the residuals, as with an amplitude, have not faded.
        fall = 1 if self.uniform else safe_norm(point.residuals) / size
        following = State(
            point=point,
            verdict=when(
                due, lambda: fit.test(point, due, stalled | (idle > 2)), known, x
            ),
            lengths=jnp.fmax(state.lengths * fall, point.lengths),
            extent=jnp.maximum(state.extent, abs(point.x)),
            sized=state.sized,
            damping=damping,
            growth=jnp.where(accepted | timid, 2, 2 * state.growth),
            steps=state.steps + 1,
            idle=idle,
            stalled=stalled | (idle >= _MOST_IDLE),
        )
        return vary_like(following, x)

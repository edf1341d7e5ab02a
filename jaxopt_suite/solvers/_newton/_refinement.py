"""The test of a minimum, and Newton steps that do not depend on the unknowns' units.

`Dense` and `MatrixFree` are the true Hessian at a point, in units in which its diagonal
is about 1. They give damped Newton steps, and the directions in which to judge a
gradient.

A point passes if its gradient is 0 to within rounding, in each entry and along each of
the Hessian's conjugate directions. The terms of a gradient are hidden inside f, so
that rounding is measured: it is how far nearby gradients deviate from a straight line.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import jax.scipy.linalg
import numpy as np
import optax
from jax import Array

from jaxopt_suite._core import lapack, only_if, repeat, while_loop
from jaxopt_suite._numerics import (
    actual_reduction,
    conjugate_gradients,
    eigh,
    largest_eigenvalue,
    matmul,
    probes,
    ratio,
    safe_norm,
    unit_images,
)
from jaxopt_suite._numerics.valleys import may_hide_a_slope
from jaxopt_suite.solvers._second_order import (
    least_eigenvalue,
    on_plateau,
    precision,
    rank_is_clear,
    rank_threshold,
    row_norms,
    singular,
    vanishing,
)

_Map = Callable[[Array], Array]
# Each pass of Ruiz's equilibration halves the orders of magnitude that are left.
_EQUILIBRATIONS = 6
# The forcing term of inexact Newton steps.
CG_RTOL = 1e-4
# Beside a valley of minima, rounding changes a curvature by about all of it.
_MOST_CURVATURE_CHANGE, _CURVATURE_PROBES = 1 / 3, 4
# Gradients are sampled at these fractions of Newton's step, forward and back.
# The last is too short to cross a kink, and bounds what the others may find.
_FRACTIONS = np.array([1 / 4, 1 / 6, 1 / 9, 1 / 14, 1 / 4096])
# A gradient that a quarter of that step leaves unchanged must pass, so this is over 4.
_NOISE_FACTOR = 10
# A slope this many times its rounding has two right digits.
_STEEP = 100
# The most increases of the damping in one step.
_MOST_TRIALS = 16
# A step is accepted if its actual reduction is this fraction of the predicted one.
_LEAST_RHO = 0.01
# The step sizes along Newton's direction that compete with a damped step.
_STEP_SIZES = 4.0 ** -np.arange(12)


def is_isolated(objective: _Map, x: Array, basis: Array) -> Array:
    """Whether the curvature along `Dense.basis` is still 1 at points as good as x.

    Just beside a valley of minima, as when two rates have merged, the curvature along
    the valley is not 0. It is in proportion to the gradient, which is rounding.
    """
    gradient_fn = jax.grad(objective)
    step = matmul(basis, matmul(gradient_fn(x), basis))
    roundings = precision(x) * x * probes(_CURVATURE_PROBES, x)
    products = jax.lax.map(
        lambda move: jax.jvp(gradient_fn, (x + move,), (basis.sum(1),))[1],
        jnp.vstack([0 * x, -step, roundings]),
    )
    curvatures = matmul(products, basis)
    return (abs(curvatures - 1) <= _MOST_CURVATURE_CHANGE).all()


class Dense(NamedTuple):
    """A formed Hessian. With its eigenvalues' signs dropped, it is `root.T @ root`."""

    scales: Array  # the roots of the diagonal, and 0 for a row of zeros
    matrix: Array
    root: Array
    directions: Array  # conjugate ones of curvature 1, as columns
    unresolved: Array  # which of them have a curvature that is lost in rounding
    clear_rank: Array
    saddle: Array

    @classmethod
    def of(cls, matvec_fn: _Map, gradient: Array, due: Array) -> "Dense":
        """Decomposes the Hessian, and does so again if it is ill-conditioned.

        Rounding takes from the formed matrix all eigenvalues below eps. Products along
        its eigenvectors keep those down to eps^2 where f depends on x through a model,
        as a QR of that model's Jacobian would.
        """
        matrix, eps = unit_images(matvec_fn, gradient), precision(gradient)
        diagonal = abs(jnp.diag(matrix))
        # Only a saddle has an entry that dwarfs the diagonal entries beside it.
        scales = jnp.sqrt(jnp.where(diagonal == 0, abs(matrix).max(1), diagonal))
        sizes = jnp.where(scales == 0, 1, scales)
        values, vectors = eigh(matrix / sizes / sizes[:, None])
        largest = jnp.maximum(abs(values).max(), 1)

        def refined() -> tuple[Array, Array]:
            roots = jnp.sqrt(jnp.maximum(abs(values), eps * largest))
            basis = vectors / roots / sizes[:, None]
            products = unit_images(lambda e: matvec_fn(matmul(basis, e)), gradient)
            inner, rotation = eigh(matmul(products, basis))
            found, rotation = singular(
                jnp.sqrt(abs(inner))[:, None] * rotation.T * roots
            )
            return found, matmul(vectors, rotation)

        coarse = abs(values).min() < eps ** (2 / 3) * largest
        first = jnp.sqrt(abs(values)), vectors
        roots, vectors = only_if(due & coarse, refined, first)
        threshold = rank_threshold(roots)
        floored = jnp.maximum(roots, threshold)
        return cls(
            scales=scales,
            matrix=matrix,
            root=floored[:, None] * vectors.T * jnp.where(scales == 0, eps, scales),
            directions=vectors / floored / jnp.where(scales == 0, eps, scales)[:, None],
            unresolved=roots <= threshold,
            clear_rank=rank_is_clear(roots, scales),
            saddle=~(values[-1] >= -(eps ** (2 / 3)) * largest),
        )

    def gradient_change(self, moves: Array) -> Array:
        """Bounds the change in each entry of the gradient when x moves by these."""
        return matmul(abs(self.matrix), moves)

    def slope_change(self, moves: Array) -> Array:
        """As `gradient_change`, for the slopes along the directions.

        Where the curvature is low the moves cancel, but their rounding in f does not.
        """
        roots = safe_norm(ratio(self.root, self.scales), 1)
        return ratio(matmul(abs(self.root), moves), jnp.minimum(roots, 1))

    def conclusive(self, due: Array) -> Array:
        """Whether a point without slope along the directions has none along others."""
        return self.clear_rank

    def decrement(self, slopes: Array) -> Array:
        """Returns `g @ inv(H) @ g`, from the slopes along the directions."""
        return safe_norm(slopes) ** 2

    def step(self, gradient: Array, slopes: Array, damping: Array) -> Array:
        """Returns the step for these slopes, with `damping^2` added to the diagonal."""
        sizes = safe_norm(jnp.vstack([self.root, damping]), 0)

        def solve(root: Array, damping: Array, b: Array) -> Array:
            upper = jnp.linalg.qr(jnp.vstack([root, jnp.diag(damping)]), mode="r")
            return jax.scipy.linalg.cho_solve((upper, False), b)

        def damped() -> Array:
            root = self.root / sizes
            return lapack(solve, root, damping / sizes, matmul(slopes, root)) / sizes

        return -only_if(damping.any(), damped, matmul(self.directions, slopes))

    def curvature(self, step: Array) -> Array:
        """Returns `step @ H @ step`."""
        return safe_norm(matmul(self.root, step)) ** 2

    def basis(self) -> Array:
        """Returns the basis for derivatives, which are NaN unless x is isolated."""
        return jnp.where(self.unresolved, 0, self.directions)


class MatrixFree(NamedTuple):
    """A Hessian that is known by its products. It has the methods of `Dense`."""

    matvec_fn: _Map
    max_steps: int
    scales: Array
    directions: Array  # Newton's, for all unknowns and for those of small slope
    least_needed: Array  # a least eigenvalue that bounds their errors by a half
    unresolved: Array
    saddle: Array

    @classmethod
    def of(cls, matvec_fn: _Map, gradient: Array, max_steps: int) -> "MatrixFree":
        """Equilibrates, solves for Newton's step, and looks for negative curvature."""
        eps = precision(gradient)

        def equilibrate(scales: Array) -> Array:
            units = ratio(1, scales)
            rows = row_norms(lambda v: units * matvec_fn(units * v), gradient)
            return scales * jnp.sqrt(rows)

        scales = repeat(_EQUILIBRATIONS, equilibrate, jnp.ones_like(gradient))
        units = 1 / jnp.where(scales == 0, 1, scales)

        def scaled(v: Array) -> Array:
            return units * matvec_fn(units * v)

        zeros, b = jnp.zeros_like(gradient), units * gradient
        top = jnp.maximum(largest_eigenvalue(scaled, zeros, max_steps=10)[0], 1)
        least_curved = largest_eigenvalue(
            lambda v: top * v - scaled(v), zeros, max_steps=30
        )[1]

        def solve(moving: Array) -> tuple[Array, Array]:
            # The shift keeps rounding from growing along a flat direction.
            def shifted(v: Array) -> Array:
                return moving * scaled(v) + eps ** (4 / 3) * top * v

            step = conjugate_gradients(
                shifted, moving * b, rtol=min(CG_RTOL, eps**0.5), max_steps=max_steps
            ).x
            length = jnp.sqrt(abs(matmul(b, step)))
            residual = safe_norm(moving * b - shifted(step))
            return ratio(units * step, length), ratio(2 * residual, length) ** 2

        small = 32 * abs(b) < abs(b).max()  # a square under a thousandth of the largest
        moving = jnp.stack([jnp.ones_like(b), small.astype(b.dtype)])
        directions, least_needed = jax.lax.map(solve, moving)
        return cls(
            matvec_fn=matvec_fn,
            max_steps=max_steps,
            scales=scales,
            directions=directions.T,
            least_needed=least_needed.max(),
            unresolved=jnp.zeros(2, bool),
            saddle=matmul(least_curved, scaled(least_curved)) < -(eps**0.5) * top,
        )

    def gradient_change(self, moves: Array) -> Array:
        return 2 * row_norms(lambda v: self.matvec_fn(moves * v), moves)

    def slope_change(self, moves: Array) -> Array:
        return matmul(abs(jax.vmap(self.matvec_fn)(self.directions.T)), moves)

    def conclusive(self, due: Array) -> Array:
        units, counted = ratio(1, self.scales), jnp.sign(self.scales)

        def definite() -> Array:
            least = least_eigenvalue(
                lambda v: units * self.matvec_fn(units * v), counted, self.max_steps
            )
            return least > self.least_needed

        return only_if(due & counted.any(), definite, due)

    def decrement(self, slopes: Array) -> Array:
        return slopes[0] ** 2

    def step(self, gradient: Array, slopes: Array, damping: Array) -> Array:
        units = ratio(1, jnp.hypot(self.scales, damping))
        found = conjugate_gradients(
            lambda v: units * self.matvec_fn(units * v) + (units * damping) ** 2 * v,
            units * gradient,
            rtol=CG_RTOL,
            max_steps=self.max_steps,
        ).x
        return -units * found

    def curvature(self, step: Array) -> Array:
        return abs(matmul(step, self.matvec_fn(step)))

    def basis(self) -> Array:
        return 1 / jnp.where(self.scales == 0, 1, self.scales)


class Point(NamedTuple):
    """An iterate."""

    x: Array
    value: Array
    gradient: Array
    norm: Array


def reduction(
    before: Point, after: Point, step: Array, noise: Array
) -> tuple[Array, Array]:
    """Returns the `actual_reduction` of a step."""
    by_slopes = -matmul(before.gradient + after.gradient, step) / 2
    return actual_reduction(before.value - after.value, by_slopes, noise)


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
    damping: Array  # for the next trial, as a multiple of the Hessian's diagonal
    trials: Array
    accepted: Array
    below_noise: Array  # whether the reduction is within the rounding of f


class Refinement(NamedTuple):
    """An objective and its Hessian at one point."""

    objective: Callable[[Array], Array]
    at: Callable[[Array], Point]
    matvec_fn: Callable[[Array], Array]
    model: Dense | MatrixFree

    def quadratic_terms(self, x: Array) -> Array:
        """Returns `abs(x) @ abs(H) @ abs(x)`, which scales the rounding of f."""
        return matmul(abs(x), self.model.gradient_change(abs(x)))

    def _noise(self, point: Point, step: Array) -> tuple[Array, Array]:
        """Measures the rounding of the gradient's entries, and of its slopes."""
        x, fractions = point.x, _FRACTIONS.astype(step.dtype)[:, None]
        moves = fractions * step + 2 * precision(x) * x * probes(len(fractions), x)

        def deviations(move: Array) -> Array:
            there = x + move
            gradient, product = jax.jvp(
                jax.grad(self.objective), (there,), (there - x,)
            )
            linear = self.matvec_fn(there - x)
            error = gradient - point.gradient - linear
            return jnp.stack([linear, product - linear, error])

        def noise(samples: Array) -> Array:
            linear, nonlinear, error = abs(jnp.moveaxis(samples, 2, 0))
            # A change of curvature is no rounding, nor is a kink on one side.
            straight = (8 * nonlinear <= linear) & (error > 2 * nonlinear)
            sides = jnp.where(straight, error - 2 * nonlinear, 0).max(1)
            most = float(2 * _FRACTIONS[0] / _FRACTIONS[-1]) * error[:, -1].max(0)
            return jnp.minimum(jnp.minimum(sides.max(0), 4 * sides.min(0)), most)

        samples = jax.vmap(jax.vmap(deviations))(jnp.stack([moves, -moves]))
        return noise(samples), noise(matmul(samples, self.model.directions))

    def test(self, point: Point, rtol: Array, measured: Array) -> Test:
        """Judges the gradient. A positive `rtol` lets a small decrement pass too.

        Unless `measured`, only the rounding of x is allowed for, which costs nothing.
        """
        model, eps = self.model, precision(point.x)
        slopes, spacing = matmul(point.gradient, model.directions), eps * abs(point.x)
        known = jnp.where(model.unresolved, 0, slopes)
        step = matmul(model.directions, known)
        none = 0 * spacing, jnp.zeros_like(slopes)
        entries, along = only_if(measured, lambda: self._noise(point, step), none)
        allowed = _NOISE_FACTOR * entries + model.gradient_change(spacing)
        small_entries = abs(point.gradient) <= allowed
        allowed = _NOISE_FACTOR * along + model.slope_change(spacing)
        small_slopes = abs(slopes) <= allowed
        steep = (abs(known) > _STEEP * allowed).any()
        # Where there is no curvature, a slope is judged as a sum of the entries.
        small_slopes |= model.unresolved & (
            abs(slopes) <= matmul(entries, abs(model.directions))
        )
        decrement = model.decrement(
            jnp.where(small_slopes & model.unresolved, 0, slopes)
        )
        size, rounding = abs(point.value), 16 * eps**2 * self.quadratic_terms(point.x)
        # Kinks along a long step can pass for rounding, so f's size must explain it.
        spread = safe_norm(model.scales[:, None] * model.directions * ~model.unresolved)
        explained = jnp.minimum(eps, eps**1.5 + (8 * eps * spread) ** 2) * size
        exact = (
            small_entries.all()
            & small_slopes.all()
            & (decrement <= explained + 4 * rounding)
        )
        enough = (rtol > 0) & (decrement <= rtol**2 * size + rounding)
        dropped = small_slopes & (model.unresolved | ~small_slopes.all())
        stationary = (exact | enough) & jnp.isfinite(rounding)
        return Test(stationary, decrement, jnp.where(dropped, 0, slopes), steep)

    def is_minimum(self, point: Point, stationary: Array) -> Array:
        """Whether the Hessian confirms a stationary point."""
        confirmed = stationary & self.model.conclusive(stationary) & ~self.model.saddle
        x, directions = point.x, self.model.directions
        # Each direction has a curvature of 1, so the longest beside x is the flattest.
        lengths = abs(ratio(directions, x[:, None])).max(0)
        lengths *= matmul(jnp.sign(self.model.scales), abs(directions)) > 0
        flattest = ratio(directions[:, lengths.argmax()], lengths.max())
        valley = x, point.value, self.quadratic_terms(x), flattest, lengths.max() ** -2
        confirmed &= ~may_hide_a_slope(self.objective, *valley)
        flat = confirmed & (self.model.scales == 0)
        return confirmed & ~on_plateau(self.objective, point.x, flat)

    def search(
        self, point: Point, slopes: Array, damping: Array, largest_x: Array, due: Array
    ) -> Search:
        """Raises the damping until a step lowers f, as Levenberg-Marquardt does."""
        model, x, eps = self.model, point.x, precision(point.x)
        # Where the curvature has vanished, an unknown's own size limits its move.
        least = jnp.sqrt(abs(point.gradient) / jnp.where(largest_x > 0, largest_x, 1))
        scales = jnp.maximum(model.scales, least)
        noise = 8 * eps * (abs(point.value) + self.quadratic_terms(x))

        def attempt(last: Search) -> Search:
            step = model.step(point.gradient, slopes, jnp.sqrt(last.damping) * scales)
            trial, zeroed = self.at(x + step), vanishing(x, x + step, largest_x)

            def with_zeros() -> Point:
                other = self.at(jnp.where(zeroed, 0, trial.x))
                return optax.tree.where(other.value <= trial.value, other, trial)

            trial = only_if(zeroed.any(), with_zeros, trial)
            curvature = model.curvature(step)
            predicted = -matmul(point.gradient, step) - curvature / 2
            actual, below_noise = reduction(point, trial, step, noise)
            rho = actual / abs(predicted)
            accepted = (rho > _LEAST_RHO) & jnp.isfinite(trial.value + trial.norm)
            # The slopes prove a reduction only if f barely rises at the end.
            overshot = matmul(trial.gradient, step) > abs(actual) / 50
            accepted &= (trial.x != x).any() & ~(below_noise & overshot)
            # Nielsen's (1999) update, with a faster fall where the model is exact.
            shrink = jnp.where(abs(rho - 1) < 0.01, 1e-3, 0.1)
            shrink = jnp.maximum(shrink, 1 - (2 * rho - 1) ** 3)
            # Less damping than the step's own curvature would not shorten it.
            own = ratio(jnp.sqrt(curvature), safe_norm(scales * step)) ** 2
            raised = jnp.fmax((2 << last.trials) * last.damping, jnp.fmax(own, eps**2))
            damping = jnp.where(accepted, shrink * last.damping, raised)
            return Search(trial, damping, last.trials + 1, accepted, below_noise)

        no = jnp.array(False)
        first = Search(point, damping, jnp.int32(0), no, no)
        found = while_loop(
            lambda s: due & ~s.accepted & (s.trials < _MOST_TRIALS), attempt, first
        )

        def shortened() -> Search:
            """Damping by the diagonal turns a step across a narrow valley."""
            lengths = _STEP_SIZES.astype(x.dtype)[:, None]
            trials = x - lengths * matmul(model.directions, slopes)
            values = jax.lax.map(self.objective, trials)
            trial = self.at(trials[jnp.nanargmin(values)])
            better = falls(point, trial) & falls(found.point, trial)
            other = found._replace(point=trial, accepted=~no)
            return optax.tree.where(better & jnp.isfinite(trial.norm), other, found)

        return only_if(due & (found.damping > 0), shortened, found)

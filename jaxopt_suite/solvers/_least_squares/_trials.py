"""The trial point of a Levenberg-Marquardt step: the linear solve, and corrections.

A is the Jacobian with columns of norm 1, so that the unknowns' units change nothing.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
import optax
from jax import Array

from jaxopt_suite._core import do_while, lapack, only_if
from jaxopt_suite._numerics import (
    GaussNewton,
    cholesky,
    cholesky_solve,
    conjugate_gradients,
    matmul,
    probes,
    ratio,
    safe_norm,
    shifted_solve,
    unit_images,
)
from jaxopt_suite.solvers._least_squares._optimality import Fit, Point
from jaxopt_suite.solvers._second_order import precision, vanishing

# Normal equations serve while their least eigenvalue is this far above their rounding.
_LEAST_EIGENVALUE = 32
# A step with a lower rho than this, the usual bar of a trust region, is corrected.
_GOOD_RHO, _MOST_CORRECTIONS = 0.75, 12
# Newton's step is for when half the sum of squares falls by under a fifth (Fletcher
# and Xu, 1987), and for sizes at which a Hessian is cheap.
_SLOW_GAIN, _MOST_FOR_NEWTON = 0.1, 128


class Direction(NamedTuple):
    """A damped step, with what only the primal method knows of its system."""

    d: Array
    factor: Any = None  # the matrix is factor @ factor.T
    matrix: Any = None
    moving: Array | bool = True
    accurate: Array | bool = False  # whether the matrix was good enough to factor


class Trial(NamedTuple):
    """A point tried. Reductions are relative to `r @ r`, which may itself underflow."""

    x: Array
    deviation: Array  # of the residuals from their linear model
    predicted: Array
    actual: Array
    noise: Array  # the rounding of the actual reduction


def damped_direction(
    fit: Fit, point: Point, scales: Array, mu: Array, active: Array
) -> Direction:
    """Solves `(J.T @ J + mu * scales^2) h = J.T @ r`, and returns h in A's units."""
    relative = ratio(point.column_norms, scales)
    b, eps = relative * point.gradient, precision(mu)
    if point.columns is None:
        linear = GaussNewton(fit.residual_fn, point.x)
        units = ratio(relative, point.column_norms)
        found = conjugate_gradients(
            lambda v: units * linear.matvec(units * v) + mu * v,
            b,
            rtol=eps**0.5,
            max_steps=fit.cg_steps,
        )
        return Direction(relative * found.x)
    if point.gram is None:
        columns = relative[:, None] * point.columns
        return Direction(relative * _dual_solve(columns, point.residuals, b, mu))
    return _primal_solve(
        point, jnp.clip(jnp.sqrt(mu) / relative, eps**2, eps**-2), active
    )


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


def _primal_solve(point: Point, weights: Array, active: Array) -> Direction:
    """Solves `(A.T @ A + weights^2) d = A.T @ r` by Cholesky, or by QR if it must."""
    b, columns, gram = point.gradient, point.columns, point.gram
    assert gram is not None
    rounding = 8 * len(b) ** 0.5 * precision(b)
    matrix = jnp.diag(jnp.maximum(weights**2, rounding)) + gram
    sides = jnp.vstack([b, jnp.where(point.stationary, 0, b), probes(2, b)]).T

    def by_cholesky(matrix: Array, sides: Array) -> tuple[Array, Array]:
        factor = cholesky(matrix)
        return cholesky_solve(factor, sides), factor

    def by_qr(columns: Array, b: Array, weights: Array) -> tuple[Array, Array]:
        rows = jnp.vstack([columns.T, jnp.diag(weights)])
        # Householder's reflections keep small rows only if large ones come first.
        factor = jnp.linalg.qr(rows[jnp.argsort(-abs(rows).max(1))], mode="r").T
        return cholesky_solve(factor, b), factor

    found, factor = lapack(by_cholesky, matrix, sides)
    # How much each solve magnifies estimates the inverse of the least eigenvalue.
    inverse = ratio(abs(found).max(0), abs(sides).max(0)).max()
    accurate = _LEAST_EIGENVALUE * rounding * inverse < 1
    accurate |= weights.min() ** 2 > rounding
    due = active & ~(accurate & jnp.isfinite(found).all())
    d, factor = only_if(
        due, lambda: lapack(by_qr, columns, b, weights), (found[:, 0], factor)
    )
    # Stationary unknowns that are not coupled to the others stay, or the rounding of a
    # large independent block would hide what the rest gains.
    moving = (found[:, 1] != 0) | point.stationary.all()
    return Direction(moving * d, factor, matrix, moving, accurate)


def evaluate(
    fit: Fit, point: Point, x: Array, second_order: Array | float = 0
) -> Trial:
    """Evaluates a point. `second_order` is what the model has beyond Gauss-Newton's."""
    size = safe_norm(point.residuals)
    scaled = (x - point.x) * point.column_norms / size
    before, after = point.residuals / size, fit.residual_fn(x) / size
    image = fit.image(point, scaled)
    errors = precision(x) * abs(before) + point.noise / size
    # Residuals that move by rounding alone, from 0 or for no cause, have not moved.
    still = ((image == 0) | (before == 0)) & (abs(after - before) <= 4 * errors)
    after = jnp.where(still, before, after)
    image = jnp.where(still & (abs(image) <= 4 * errors), 0, image)
    actual = matmul(before - after, before + after) / 2
    linear = -matmul(point.gradient / size, scaled)
    return Trial(
        x=x,
        deviation=size * (after - before - image),
        predicted=linear - (image**2).sum() / 2 - second_order,
        actual=jnp.where(jnp.isnan(actual), -jnp.inf, actual),
        noise=4 * matmul(abs(before), jnp.where(still, 0, errors)),
    )


def with_corrections(
    fit: Fit, point: Point, direction: Direction, trial: Trial, due: Array
) -> Trial:
    """For a poor trial, returns the best of it, its geodesic correction and Newton's.

    The geodesic acceleration is Transtrum and Sethna's (2012), from the trial's own
    residuals, and repeated. Newton's step is for large residuals.
    """
    d, factor, matrix, moving, accurate = direction
    columns = point.columns
    assert columns is not None
    units, size = ratio(moving, point.column_norms), safe_norm(point.residuals)
    due &= trial.actual < _GOOD_RHO * trial.predicted + trial.noise

    def accelerate(last: Trial) -> tuple[Trial, Array]:
        correction = cholesky_solve(factor, matmul(columns, last.deviation))
        new = evaluate(fit, point, trial.x - units * correction)
        new = new._replace(predicted=trial.predicted)
        better = new.actual > last.actual + trial.noise
        better &= safe_norm(correction) < safe_norm(d)
        again = better & (new.actual < _GOOD_RHO * trial.predicted)
        return optax.tree.where(better, new, last), again

    def corrected() -> Trial:
        best = do_while(accelerate, trial, due=due, max_steps=_MOST_CORRECTIONS)
        if len(d) > _MOST_FOR_NEWTON:
            return best
        second = unit_images(fit.second_order(point), point.x)
        second = second * units * (size * units)[:, None]
        h = shifted_solve(matrix + second, 0, point.gradient)
        term = matmul(h / size, matmul(second, h / size)) / 2
        newton = evaluate(fit, point, point.x - units * h, term)
        margin = jnp.where(accurate, -trial.noise, trial.noise)
        better = (newton.actual > best.actual + margin) & (trial.actual < _SLOW_GAIN)
        return optax.tree.where(better & (newton.predicted > 0), newton, best)

    return only_if(due, corrected, trial)


def with_zeros(
    fit: Fit, point: Point, trial: Trial, largest_x: Array, active: Array
) -> Trial:
    """Sets vanishing unknowns to exactly 0, unless that is worse."""
    zeroed = vanishing(point.x, trial.x, largest_x)

    def attempt() -> Trial:
        other = evaluate(fit, point, jnp.where(zeroed, 0, trial.x))
        better = other.actual >= trial.actual - precision(trial.x)
        return optax.tree.where(
            better, other._replace(predicted=trial.predicted), trial
        )

    return only_if(active & zeroed.any(), attempt, trial)

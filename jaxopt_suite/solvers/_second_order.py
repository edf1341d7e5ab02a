"""What the second-order solvers share, to tell a minimum from rounding error."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxopt_suite._core import Optimality, Solution, lapack, only_if, while_loop
from jaxopt_suite._numerics import (
    conjugate_gradients,
    finite_or_zero,
    matmul,
    probes,
    safe_norm,
)

_Map = Callable[[Array], Array]

# A factorization's own error moves singular values by a few times eps * the largest.
_FACTORIZATION_ERROR = 8
# A singular value of this many eps is known to two digits.
_TWO_DIGITS = 200
# Hutchinson's estimate of a row's norm is within a factor of about 2 with this many.
_NORM_PROBES = 8
# Up to this many unknowns, a test by conjugate gradients costs more than the matrix.
ALWAYS_FORMED = 64
# A pass of CG aims at half the digits. One that gains under this factor is the last.
_MOST_PASSES, _LEAST_GAIN = 8, 4
# A standard normal number is below this with a chance of 4%, and 3 with one of 6e-5.
_LEAST_COMPONENT, _EIGENVALUE_PROBES = 0.05, 3
# Products are rounded by a few eps, which hides smaller eigenvalues.
_PRODUCT_ERROR = 8
# Rounding delays conjugate gradients beyond their n steps. This is SciPy's allowance.
_STEPS_PER_UNKNOWN = 10


def precision(x: Array) -> float:
    """Returns eps, the spacing of the dtype's numbers at 1."""
    return float(jnp.finfo(x.dtype).eps)


def magnification(value: Array) -> Array:
    """Returns a power of 4 by which to multiply an objective with a tiny value, or 1.

    A fit to picowatts has a cost of 1e-28, whose derivatives underflow in float32.
    """
    least = float(jnp.finfo(value.dtype).tiny) ** (1 / 4)
    exponent = jnp.frexp(jnp.where(value == 0, 0, least / abs(value)))[1] // 2
    return jnp.ldexp(jnp.ones_like(value), 2 * jnp.maximum(exponent, 0))


def row_norms(linear_fn: Callable[[Array], Array], like: Array) -> Array:
    """Estimates the norms of a matrix's rows."""
    images = jax.vmap(linear_fn)(probes(_NORM_PROBES, like))
    return safe_norm(images, 0) / _NORM_PROBES**0.5


def singular(matrix: Array) -> tuple[Array, Array]:
    """Returns the singular values and the right singular vectors, by way of a QR."""

    def decompose(matrix: Array) -> tuple[Array, Array]:
        if matrix.shape[0] > matrix.shape[1]:
            matrix = jnp.linalg.qr(matrix, mode="r")
        _, values, vectors = jnp.linalg.svd(matrix, full_matrices=False)
        return values, vectors.T

    return lapack(decompose, finite_or_zero(matrix))


def rank_threshold(singular_values: Array) -> Array:
    """Returns the singular value below which rounding hides a direction."""
    largest = jnp.maximum(singular_values.max(), 1)
    return _FACTORIZATION_ERROR * precision(singular_values) * largest


def rank_is_clear(singular_values: Array, scales: Array) -> Array:
    """Whether the precision can tell which directions of a scaled problem matter.

    It can if rounding leaves two digits along each, or if a wide gap parts
    the hidden ones from the rest, as when some unknowns are redundant. Values that
    slide down into rounding, as for a polynomial in years, leave the rank open.
    The values come largest first, and unknowns whose scale is 0 do not count.
    """
    eps = precision(singular_values)
    counted = jnp.arange(len(singular_values)) < (scales != 0).sum()
    singular_values = jnp.where(counted, singular_values, 1)
    hidden = singular_values <= rank_threshold(singular_values)
    gap = (hidden | (singular_values > eps ** (1 / 3))).all()
    return gap | (singular_values > _TWO_DIGITS * eps).all()


def on_plateau(objective: Callable[[Array], Array], x: Array, flat: Array) -> Array:
    """Whether unknowns that have no slope and no curvature at x may yet matter.

    They do not if moving them far changes neither the value nor the gradient, as for
    padding, or if the objective rises at once on both sides, as x^4 does. A saturated
    sigmoid does neither: it has no slope on its other side, but it has another value.
    """
    direction = jnp.where(flat, 1 + abs(x), 0)
    distances = np.r_[0, np.outer(10.0 ** np.arange(-4, 9), [1, -1]).ravel()]

    def probe() -> Array:
        moves = distances.astype(x.dtype)[:, None] * direction
        values, gradients = jax.lax.map(jax.value_and_grad(objective), x + moves)
        # A large independent term can hide a change in the value, not in the gradient.
        seen = jnp.column_stack([values, gradients])
        # If all are flat and none is padding, the probes have only missed the change.
        matters = (abs(seen - seen[0]) > 0).any() | flat.all() & jnp.isnan(
            objective(x * np.nan)
        )
        return matters & ~((gradients * moves)[1:3].sum(1) > 0).all()

    return only_if(flat.any(), probe, jnp.array(False))


def vanishing(x: Array, trial: Array, largest_x: Array) -> Array:
    """Returns the unknowns for which to try exactly 0, which no step would reach.

    Once one that still shrinks is nearly rounding beside the largest size that it has
    had, these are all that have lost half their digits in that way.
    """
    eps = precision(x)
    gone = (abs(trial) < eps**0.75 * largest_x) & (abs(trial) < 0.9 * abs(x))
    return gone.any() & (abs(trial) < eps**0.5 * largest_x)


class _Pass(NamedTuple):
    x: Array
    residual: Array
    converged: Array
    improved: Array


def refined_solve(
    matvec_fn: _Map, b: Array, enough: Callable[[Array, Array], Array], max_steps: int
) -> tuple[Array, Array]:
    """Restarts conjugate gradients on their residual until `enough(x, residual)`.

    Returns x, and whether that was reached. Each pass has `max_steps`.
    """

    def refine(last: _Pass) -> _Pass:
        d = conjugate_gradients(
            matvec_fn, last.residual, rtol=precision(b) ** 0.5, max_steps=max_steps
        ).x
        x, residual = last.x + d, last.residual - matvec_fn(d)
        improved = _LEAST_GAIN * safe_norm(residual) < safe_norm(last.residual)
        return _Pass(x, residual, enough(x, residual), improved)

    first = _Pass(0 * b, b, jnp.array(False), jnp.array(True))
    last = while_loop(
        lambda x: ~x.converged & x.improved, refine, first, max_steps=_MOST_PASSES
    )
    return last.x, last.converged


def least_eigenvalue(matvec_fn: _Map, counted: Array, max_steps: int) -> Array:
    """Returns a lower bound on the eigenvalues, or 0 if none above rounding is found.

    A random right-hand side has a part along every eigenvector. If the residual is far
    smaller than that part, the solution holds it, over its eigenvalue. Unknowns at
    which `counted` is 0 are left out.
    """

    def bound(draw: Array) -> Array:
        y, reached = refined_solve(
            lambda v: counted * matvec_fn(v),
            draw,
            lambda _, residual: safe_norm(residual) < _LEAST_COMPONENT / 2,
            max_steps,
        )
        size = safe_norm(y)
        resolved = matmul(draw, y / size) >= _PRODUCT_ERROR * precision(y) * size
        return jnp.where(reached & resolved, _LEAST_COMPONENT / 2 / size, 0)

    return jax.vmap(bound)(counted * probes(_EIGENVALUE_PROBES, counted)).min()


def checked_cg(matvec_fn: _Map, b: Array) -> Array:
    """Solves with a Hessian of diagonal about 1 to half the digits, or gives NaN.

    A small residual alone bounds no error, as it may lie where the matrix is nearly
    singular. So the matrix must also be positive definite beyond rounding.
    """
    eps, steps = precision(b), _STEPS_PER_UNKNOWN * b.size
    least = least_eigenvalue(matvec_fn, jnp.ones_like(b), steps)

    def enough(x: Array, residual: Array) -> Array:
        terms = abs(b) + row_norms(lambda z: matvec_fn(x * z), x)
        terms += eps * terms.max()
        return (abs(residual) <= eps**0.5 * least * terms).all()

    x, converged = refined_solve(matvec_fn, (least > 0) * b, enough, steps)
    return jnp.where(converged & (least > 0), x, jnp.nan)


def stationary_in_basis(
    f: _Map, found: Solution, basis: Array, linear_solver: Any, model_fn: _Map
) -> Optimality:
    """The conditions at an unconstrained minimiser of f, along the columns of `basis`.

    Where the Hessian is well conditioned in them, the derivative loses half as many
    digits as in the unknowns themselves. A column of zeros makes it NaN.

    Args:
        f: The objective.
        found: Its minimum.
        basis: A matrix, or a diagonal.
        linear_solver: For the Hessian in that basis.
        model_fn: The function whose Hessian is taken. It is f, up to rounding.
    """
    x, basis = found.x, finite_or_zero(basis)
    factor = magnification(found.value)

    def moved(y: Array) -> Array:
        return x + (basis * y if basis.ndim == 1 else matmul(basis, y))

    return Optimality(
        0 * jnp.nan_to_num(x),  # zeros, but batched as their derivative is
        lambda y: f(moved(y)),
        lambda y: jax.grad(lambda y: factor * model_fn(moved(y)))(y) / factor,
        lambda y: {"x": moved(y)},
        linear_solver,
        definite=True,
    )

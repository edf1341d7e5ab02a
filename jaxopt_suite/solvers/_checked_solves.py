"""Conjugate gradients with a bound on their error, for a matrix of diagonal about 1.

A small residual alone gives none, as it may lie where the matrix is nearly singular.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from jaxopt_suite._core import while_loop
from jaxopt_suite._kernels import vary_like
from jaxopt_suite._numerics import conjugate_gradients, matmul, safe_norm
from jaxopt_suite.solvers._rounding import precision, probes

_Map = Callable[[Array], Array]
# A pass aims at half the digits. One that gains less than this factor is the last.
_MOST_PASSES, _LEAST_GAIN = 8, 4
# A standard normal number is below this with a chance of 4%, and 3 with one of 6e-5.
_LEAST_COMPONENT, _PROBES = 0.05, 3
# Products are rounded by a few eps, which hides smaller eigenvalues.
_PRODUCT_ERROR = 8


def refined_solve(
    matvec_fn: _Map, b: Array, enough: Callable[[Array, Array], Array], max_steps: int
) -> tuple[Array, Array]:
    """Restarts conjugate gradients on their residual until `enough(x, residual)`.

    Returns x, and whether that was reached. Each pass has `max_steps`.
    """

    def refine(carry: tuple[Array, ...]) -> tuple[Array, ...]:
        x, left = carry[:2]
        d = conjugate_gradients(
            matvec_fn, left, rtol=precision(b) ** 0.5, max_steps=max_steps
        ).x
        x, new = x + d, left - matvec_fn(d)
        gained = _LEAST_GAIN * safe_norm(new) < safe_norm(left)
        return vary_like((x, new, enough(x, new), gained), x)

    first = vary_like((0 * b, b, jnp.array(False), jnp.array(True)), b)
    x, _, reached, _ = while_loop(
        lambda carry: ~carry[2] & carry[3], refine, first, max_steps=_MOST_PASSES
    )
    return x, reached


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
            lambda _, left: safe_norm(left) < _LEAST_COMPONENT / 2,
            max_steps,
        )
        size = safe_norm(y)
        resolved = matmul(draw, y / size) >= _PRODUCT_ERROR * precision(y) * size
        return jnp.where(reached & resolved, _LEAST_COMPONENT / 2 / size, 0)

    return jax.vmap(bound)(counted * probes(_PROBES, counted)).min()

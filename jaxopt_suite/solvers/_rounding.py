"""What the second-order solvers share, to tell a minimum from rounding."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from jaxopt_suite._core import lapack
from jaxopt_suite._kernels import vary_like
from jaxopt_suite._numerics import safe_norm

Tree = TypeVar("Tree")

# A factorization's own error moves singular values by a few times eps * the largest.
_FACTORIZATION_ERROR = 8
_TWO_DIGITS, _LENGTH_PROBES = 200, 8
# Up to this many unknowns, a test by conjugate gradients costs more than the matrix.
ALWAYS_FORMED = 64


def precision(x: Array) -> float:
    """Returns eps, the spacing of the dtype's numbers at 1."""
    return float(jnp.finfo(x.dtype).eps)


def quotient(top: Any, bottom: Array) -> Array:
    """Returns `top / bottom`, or 0 where `bottom` is 0."""
    return jnp.where(bottom == 0, 0, top / bottom)


@jax.custom_batching.custom_vmap
def _in_any_element(needed: Array) -> Array:
    return needed


@_in_any_element.def_vmap
def _(size: int, batched: list[bool], needed: Array) -> tuple[Array, bool]:
    return _in_any_element(needed.any()), False


def when(needed: Array, fn: Callable[[], Tree], otherwise: Tree, like: Array) -> Tree:
    """As `lax.cond`, but skipped under `vmap` too if no element needs it.

    Each element runs `fn` if one does, so a `when` inside it must ask for `needed` too.
    """
    otherwise = vary_like(otherwise, otherwise, needed, like)

    def chosen() -> Tree:
        return vary_like(optax.tree.where(needed, fn(), otherwise), otherwise)

    return jax.lax.cond(_in_any_element(needed), chosen, lambda: otherwise)


def probes(count: int, like: Array) -> Array:
    """Returns vectors of normal numbers, the same at each call."""
    draws = np.random.default_rng(0).standard_normal((count, like.size), np.float32)
    return vary_like(jnp.asarray(draws, like.dtype), like)


def row_lengths(linear_fn: Callable[[Array], Array], like: Array) -> Array:
    """Estimates the lengths of a matrix's rows, within a factor of about 2."""
    images = jax.vmap(linear_fn)(probes(_LENGTH_PROBES, like))
    return safe_norm(images, 0) / _LENGTH_PROBES**0.5


def small_entries(x: Array) -> Array:
    """Returns 1 where a square is under a thousandth of the largest, and else 0."""
    return (32 * abs(x) < abs(x).max()).astype(x.dtype)


def singular(matrix: Array) -> tuple[Array, Array]:
    """Returns the singular values and the right singular vectors, by way of a QR."""

    def decompose(matrix: Array) -> tuple[Array, Array]:
        if matrix.shape[0] > matrix.shape[1]:
            matrix = jnp.linalg.qr(matrix, mode="r")
        _, values, vectors = jnp.linalg.svd(matrix, full_matrices=False)
        return values, vectors.T

    return lapack(decompose, jnp.where(jnp.isfinite(matrix), matrix, 0))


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

    return when(flat.any(), probe, jnp.array(False), x)


def vanishing(x: Array, trial: Array, extent: Array) -> Array:
    """Returns the unknowns for which to try exactly 0, which no step would reach.

    Once one that still shrinks is nearly rounding beside the largest size that it has
    had, these are all that have lost half their digits in that way.
    """
    eps = precision(x)
    gone = (abs(trial) < eps**0.75 * extent) & (abs(trial) < 0.9 * abs(x))
    return gone.any() & (abs(trial) < eps**0.5 * extent)

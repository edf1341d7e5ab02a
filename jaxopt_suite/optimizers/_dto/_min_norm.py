"""The shortest point in the convex hull of a few vectors."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxopt_suite._core import while_loop
from jaxopt_suite._numerics import gauss_jordan, matmul


def segment_weights(numerators: Array, least: Array) -> Array:
    """Returns the weights of u and v, from `[<v - u, v>, <u - v, u>]`.

    Each weight has its own numerator, as 1 less the other would lose a small one.
    """
    numerators = jnp.maximum(numerators, 0)
    equal = numerators.sum() == 0
    weights = jnp.where(equal, 0.5, numerators / jnp.where(equal, 1, numerators.sum()))
    return jnp.where(weights < least, least, jnp.minimum(weights, 1 - least))


def _solve_on(support: Array, matrix: Array, b: Array) -> Array:
    """Solves on some rows and columns of a small definite matrix."""
    matrix = jnp.where(
        support & support[:, None], matrix, jnp.eye(len(b), dtype=b.dtype)
    )
    return gauss_jordan(matrix, jnp.where(support, b, 0))[:, 0]


class _ActiveSet(NamedTuple):
    y: Array
    support: Array
    going: Array


def _support(matrix: Array, b: Array) -> Array:
    """Lawson and Hanson's active set, for `min y @ matrix @ y / 2 - b @ y, y >= 0`."""
    tolerance = 4 * jnp.finfo(b.dtype).eps

    def step(state: _ActiveSet) -> _ActiveSet:
        y, support, _ = state
        target = _solve_on(support, matrix, b)
        blocked = support & (target < 0)
        ratios = jnp.where(blocked, y / (y - target), jnp.inf)
        y = jnp.maximum(y + jnp.minimum(ratios.min(), 1) * (target - y), 0)
        gains = b - matmul(matrix, y) - tolerance * (b + matmul(abs(matrix), y))
        gains = jnp.where(support, 0, gains)
        going = blocked.any() | (gains.max() > 0)
        changed = jnp.where(blocked.any(), ratios.argmin(), gains.argmax())
        support ^= going & (jnp.arange(len(b)) == changed)
        return _ActiveSet(jnp.where(support, y, 0), support, going)

    first = _ActiveSet(jnp.zeros_like(b), jnp.zeros(len(b), bool), jnp.array(True))
    return while_loop(lambda x: x.going, step, first, max_steps=10 * len(b)).y > 0


def hull_weights(gram: Array, least: Array) -> Array:
    """Minimises `w @ gram @ w` over weights that sum to 1 and are at least `least`."""
    count, limits = len(gram), jnp.finfo(gram.dtype)
    peak = lax.stop_gradient(abs(gram).max())
    gram = gram / jnp.where(peak == 0, 1, peak)
    if count == 2:
        return segment_weights(jnp.diag(gram)[::-1] - gram[0, 1], least)
    # The allowed weights are the hull of these rows.
    identity = jnp.eye(count, dtype=gram.dtype)
    corners = least + (1 - count * least) * identity
    gram = matmul(matmul(corners, gram), corners)
    # Up to a factor, the weights are the z >= 0 that minimises z @ gram @ z plus any
    # multiple of (sum(z) - 1)^2. Scaling z by the norms makes that well conditioned.
    norms = lax.stop_gradient(jnp.sqrt(jnp.maximum(jnp.diag(gram), limits.tiny**0.75)))
    b = norms.min() / norms
    matrix = gram / norms / norms[:, None] + b * b[:, None] + 4 * limits.eps * identity
    support = _support(lax.stop_gradient(matrix), b)
    weights = b * jnp.maximum(_solve_on(support, matrix, b), 0)
    return matmul(weights / weights.sum(), corners)

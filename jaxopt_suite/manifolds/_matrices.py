"""The manifolds' check of a matrix, and factorizations with derivatives of every order.

JAX's own derivative of the SVD is NaN where singular values repeat, as they do at every
orthonormal matrix.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxopt_suite._core import checks, custom_linear_solve, keep_rule
from jaxopt_suite._numerics import eigh, if_finite, matmul


def matrices(shape: tuple[int, int], **named: Any) -> list[Array]:
    """Accepts matrices of a manifold's shape, and returns them in one float dtype."""
    arrays = checks.floats(**named)
    for name, array in zip(named, arrays, strict=True):
        checks.shape(name, array, *shape, because="to match the manifold")
    return arrays


def symmetric(matrix: Array) -> Array:
    """Returns the symmetric part."""
    return (matrix + matrix.T) / 2


def _with_rule(
    fn: Callable[[Array], Array], rule: Callable[[Array, Array, Array], Array]
) -> Callable[[Array], Array]:
    """`rule` gives the result's change from the matrix, the result and its change."""
    wrapped = jax.custom_jvp(lambda matrix: if_finite(fn, matrix))

    def jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
        result = keep_rule(wrapped)(*primals)
        return result, rule(primals[0], result, tangents[0])

    wrapped.defjvp(jvp)
    return lambda matrix: keep_rule(wrapped)(matrix)


inverse = _with_rule(
    lambda matrix: jnp.linalg.inv(matrix),
    lambda _, result, change: -matmul(result, matmul(change, result)),
)


def _polar(z: Array) -> Array:
    left, _, right = jnp.linalg.svd(z, full_matrices=False)
    return matmul(left, right)


def _polar_change(z: Array, q: Array, change: Array) -> Array:
    stretch, along = symmetric(matmul(q.T, z)), matmul(q.T, change)
    values, basis = eigh(lax.stop_gradient(stretch))

    def solve(_: Any, b: Array) -> Array:
        rotated = matmul(basis.T, matmul(b, basis)) / (values[:, None] + values)
        return matmul(basis, matmul(rotated, basis.T))

    rotation = custom_linear_solve(
        lambda x: matmul(stretch, x) + matmul(x, stretch),
        along - along.T,
        solve,
        symmetric=True,
    )
    return matmul(q, rotation) + matmul(change - matmul(q, along), inverse(stretch))


def _qr(z: Array) -> Array:
    q, r = jnp.linalg.qr(z)
    return jnp.where(jnp.diag(r) < 0, -q, q)


def _qr_change(z: Array, q: Array, change: Array) -> Array:
    change = matmul(change, inverse(matmul(q.T, z)))
    along = matmul(q.T, change)
    below = jnp.tril(along, -1)
    return change + matmul(q, below - below.T - along)


# The nearest matrix with orthonormal columns, and QR's Q with diag(R) positive.
polar_factor = _with_rule(_polar, _polar_change)
q_factor = _with_rule(_qr, _qr_change)

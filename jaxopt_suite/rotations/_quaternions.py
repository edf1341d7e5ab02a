"""Formulas for one rotation. A quaternion is (x, y, z, w), as in SciPy."""

import jax.numpy as jnp
from jax import Array, lax

from jaxopt_suite.rotations._vectors import leading_column, product, unit


def to_matrix(q: Array) -> Array:
    """The rotation matrix of a unit quaternion."""
    x, y, z, w = q
    return jnp.array(
        [
            [1 - 2 * (y * y + z * z), 2 * (x * y - z * w), 2 * (x * z + y * w)],
            [2 * (x * y + z * w), 1 - 2 * (x * x + z * z), 2 * (y * z - x * w)],
            [2 * (x * z - y * w), 2 * (y * z + x * w), 1 - 2 * (x * x + y * y)],
        ]
    )


def multiply(p: Array, q: Array) -> Array:
    """The quaternion that turns by q, and then by p."""
    (a, b, c, d), (x, y, z, w) = p, q
    return jnp.stack(
        [
            d * x + a * w + b * z - c * y,
            d * y + b * w + c * x - a * z,
            d * z + c * w + a * y - b * x,
            d * w - a * x - b * y - c * z,
        ]
    )


def inverse(q: Array) -> Array:
    """The opposite turn."""
    return jnp.where(jnp.arange(4) < 3, -q, q)


def canonical(q: Array) -> Array:
    """Of q and -q, the one with w > 0, or else with its first nonzero positive."""
    lead = q[2]
    for k in (1, 0, 3):
        lead = jnp.where(q[k] == 0, lead, q[k])
    return jnp.where(lead < 0, 0 - q, q)


def trace_form(m: Array) -> Array:
    """The symmetric K with `q @ K @ q == (to_matrix(q) * m).sum()` for unit q."""
    (xx, xy, xz), (yx, yy, yz), (zx, zy, zz) = m
    return jnp.array(
        [
            [xx - yy - zz, xy + yx, xz + zx, zy - yz],
            [xy + yx, yy - xx - zz, yz + zy, xz - zx],
            [xz + zx, yz + zy, zz - xx - yy, yx - xy],
            [zy - yz, xz - zx, yx - xy, xx + yy + zz],
        ]
    )


def from_matrix(matrix: Array) -> Array:
    """A quaternion of a rotation matrix, for which K + I is 4 q q'."""
    return leading_column(trace_form(matrix) + jnp.eye(4, dtype=matrix.dtype))


def constraint(a: Array, b: Array) -> Array:
    """The skew Q with `|Q q| = |b - R(q) a|` for unit q."""
    (dx, dy, dz), (sx, sy, sz), zero = a - b, a + b, jnp.zeros_like(a[0])
    return jnp.array(
        [
            [zero, -sz, sy, -dx],
            [sz, zero, -sx, -dy],
            [-sy, sx, zero, -dz],
            [dx, dy, dz, zero],
        ]
    )


def between_frames(a: Array, b: Array) -> Array:
    """The quaternion that takes two orthonormal vectors, the rows of a, to b's."""
    a, b = (jnp.stack([*x, jnp.cross(*x)]) for x in (a, b))
    return from_matrix(product(b.T, a))


def to_su2(q: Array) -> Array:
    """The matrix [[alpha, beta], [-conj(beta), conj(alpha)]] of a unit quaternion."""
    alpha, beta = lax.complex(q[3], q[2]), lax.complex(q[1], -q[0])
    return jnp.array([[alpha, beta], [-beta.conj(), alpha.conj()]])


def from_mobius(m: Array) -> Array:
    """The quaternion of the matrix in SU(2) nearest to a 2 x 2 one of norm about 1.

    This is the polar factor, which an SVD would give too. Only the phase of the
    determinant enters, so a singular matrix is no trouble.
    """
    det = m[0, 0] * m[1, 1] - m[0, 1] * m[1, 0]
    singular = abs(det) < jnp.finfo(m.dtype).eps
    half = jnp.angle(jnp.where(singular, 1, det)) / 2
    m = m * lax.complex(jnp.cos(half), -jnp.sin(half))
    alpha, beta = m[0, 0] + m[1, 1].conj(), m[0, 1] - m[1, 0].conj()
    return unit(jnp.stack([-beta.imag, beta.real, alpha.imag, alpha.real]), -1)

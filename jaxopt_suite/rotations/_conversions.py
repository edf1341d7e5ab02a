"""Conversions among quaternions, rotation matrices and SU(2), and angles."""

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxopt_suite._core import checks
from jaxopt_suite._numerics import safe_norm
from jaxopt_suite.rotations import _quaternions as quaternions
from jaxopt_suite.rotations._vectors import (
    batched,
    by_peak,
    float_pair,
    floats,
    product,
    unit,
)


def _read(quaternion: ArrayLike, scalar_first: bool) -> Array:
    q = floats("quaternion", quaternion, 4)
    return jnp.roll(q, -1, -1) if checks.flag("scalar_first", scalar_first) else q


def _write(q: Array, scalar_first: bool) -> Array:
    return jnp.roll(q, 1, -1) if checks.flag("scalar_first", scalar_first) else q


def quaternion_to_matrix(quaternion: ArrayLike, *, scalar_first: bool = False) -> Array:
    """Returns the rotation matrix of a quaternion, which it normalizes.

    Args:
        quaternion: (x, y, z, w), of shape `(..., 4)`. Zero gives the identity.
        scalar_first: Whether it is (w, x, y, z) instead.

    Examples:
        >>> from jaxopt_suite import rotations
        >>> rotations.quaternion_to_matrix([0, 0, 1, 0]).diagonal().tolist()
        [-1.0, -1.0, 1.0]
    """
    return _to_matrix(_read(quaternion, scalar_first))


@batched("(4)->(3,3)")
def _to_matrix(q: Array) -> Array:
    return quaternions.to_matrix(unit(q, -1))


def matrix_to_quaternion(matrix: ArrayLike, *, scalar_first: bool = False) -> Array:
    """Returns the unit quaternion (x, y, z, w) of a rotation matrix, with w >= 0.

    Args:
        matrix: Of shape `(..., 3, 3)`. A reflection, or a matrix that is more than 0.01
            from orthogonal, gives NaN; `svd_rotation` finds the nearest rotation.
        scalar_first: Whether to return (w, x, y, z) instead.

    Examples:
        >>> import numpy as np
        >>> from jaxopt_suite import rotations
        >>> rotations.matrix_to_quaternion(np.eye(3)).tolist()
        [0.0, 0.0, 0.0, 1.0]
    """
    return _write(_from_matrix(floats("matrix", matrix, 3, 3)), scalar_first)


@batched("(3,3)->(4)")
def _from_matrix(matrix: Array) -> Array:
    error = abs(product(matrix, matrix.T) - jnp.eye(3, dtype=matrix.dtype)).max()
    proper = (error <= 0.01) & ((jnp.cross(*matrix[:2]) * matrix[2]).sum() > 0)
    return jnp.where(
        proper, quaternions.canonical(quaternions.from_matrix(matrix)), jnp.nan
    )


def quaternion_to_su2(quaternion: ArrayLike, *, scalar_first: bool = False) -> Array:
    """Returns `[[alpha, beta], [-conj(beta), conj(alpha)]]`, a rotation in SU(2).

    alpha is w + iz and beta is y - ix. As a Möbius map, the matrix moves a direction's
    stereographic image `(a_x + i a_y) / (1 + a_z)` as the rotation moves the direction.

    Args:
        quaternion: (x, y, z, w), of shape `(..., 4)`. It is normalized.
        scalar_first: Whether it is (w, x, y, z) instead.

    Examples:
        >>> from jaxopt_suite import rotations
        >>> complex(rotations.quaternion_to_su2([0, 0, 1, 0])[0, 0])
        1j
    """
    return _to_su2(_read(quaternion, scalar_first))


@batched("(4)->(2,2)")
def _to_su2(q: Array) -> Array:
    return quaternions.to_su2(unit(q, -1))


def su2_to_quaternion(matrix: ArrayLike, *, scalar_first: bool = False) -> Array:
    """Returns the unit quaternion (x, y, z, w) of a matrix in SU(2).

    Args:
        matrix: Complex, of shape `(..., 2, 2)`. Any other Möbius map gives the rotation
            that is nearest to it.
        scalar_first: Whether to return (w, x, y, z) instead.

    Examples:
        >>> from jaxopt_suite import rotations
        >>> abs(rotations.su2_to_quaternion([[1j, 0], [0, -1j]])).tolist()
        [0.0, 0.0, 1.0, 0.0]
    """
    return _write(_from_su2(complex_array("matrix", matrix, 2, 2)), scalar_first)


@batched("(2,2)->(4)")
def _from_su2(matrix: Array) -> Array:
    return quaternions.from_mobius(by_peak(matrix))


def complex_array(name: str, value: ArrayLike, *shape: int) -> Array:
    """Accepts a real or complex array whose last axes have a shape."""
    try:
        array = jnp.asarray(value)
    except (TypeError, ValueError) as error:
        raise TypeError(f"{name} must hold numbers, got {value!r:.40}.") from error
    return floats(name, array.real, *shape) + 1j * floats(name, array.imag, *shape)


def geodesic_angle(first: ArrayLike, second: ArrayLike) -> Array:
    """Returns the angle between two rotations, in radians, accurate near 0 and pi too.

    Args:
        first: Rotation matrices, of shape `(..., 3, 3)`.
        second: The same. The leading axes broadcast.

    Examples:
        >>> import numpy as np
        >>> from jaxopt_suite import rotations
        >>> half_turn = np.diag([1, -1, -1])
        >>> round(float(rotations.geodesic_angle(np.eye(3), half_turn)), 4)
        3.1416
    """
    return _angle(*float_pair(3, 3, first=first, second=second))


@batched("(3,3),(3,3)->()")
def _angle(first: Array, second: Array) -> Array:
    form = quaternions.trace_form(product(first.T, second))[3]
    return jnp.arctan2(safe_norm(form[:3]), form[3] - 1)

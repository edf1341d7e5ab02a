"""Maps from a network's free outputs to rotation matrices."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxopt_suite._core import checks
from jaxopt_suite.rotations import _quaternions as quaternions
from jaxopt_suite.rotations._conversions import complex_array, quaternion_to_matrix
from jaxopt_suite.rotations._eigen import lowest
from jaxopt_suite.rotations._vectors import (
    batched,
    by_peak,
    floats,
    perpendicular,
    unit,
)

# Where each entry of a 4 x 4 matrix lies in its upper triangle, read row by row.
_SYMMETRIC = np.array([[0, 1, 2, 3], [1, 4, 5, 6], [2, 5, 7, 8], [3, 6, 8, 9]], "i4")
# Where those ten begin among 16 numbers, if all but the diagonal ones take two.
_REAL_PARTS = np.array([0, 1, 3, 5, 7, 8, 10, 12, 13, 15], "i4")


def two_vec(x: ArrayLike) -> Array:
    """Returns the rotation whose first two columns are nearest to two directions.

    With u and v the unit vectors, `p = unit(u + v)` and `m = unit(u - v)`, the columns
    are `(p + m) / sqrt(2)`, `(p - m) / sqrt(2)` and `m x p`. Unlike Gram-Schmidt, it
    treats both alike ("Special Unitary Parameterized Estimators of Rotation",
    Chandrasekhar). Zero and parallel vectors give a rotation and finite gradients too.

    Args:
        x: The two vectors, one after the other, of shape `(..., 6)`.

    Examples:
        >>> from jaxopt_suite import rotations
        >>> rotations.two_vec([2, 0, 0, 0, 0, 5]).round().astype(int).tolist()
        [[1, 0, 0], [0, 0, -1], [0, 1, 0]]
    """
    return _two_vec(floats("x", x, 6))


@batched("(6)->(3,3)")
def _two_vec(x: Array) -> Array:
    u, v = unit(x[:3], 0), unit(x[3:], 1)
    sign = jnp.where((u * v).sum() < 0, -1, 1).astype(x.dtype)
    long = unit(u + sign * v)
    short = perpendicular(u - sign * v, long)
    first, second = (long + short) * 0.5**0.5, sign * (long - short) * 0.5**0.5
    return jnp.stack([first, second, jnp.cross(first, second)], 1)


def quad_mobius(x: ArrayLike) -> Array:
    """Returns the rotation nearest to the Möbius map that minimises a Hermitian form.

    The form's lowest eigenvector, read as a 2 x 2 matrix, is projected on SU(2)
    ("Special Unitary Parameterized Estimators of Rotation", Chandrasekhar). The paper's
    algebraic and SVD projections are one map, with one derivative. That derivative is
    finite also where eigenvalues repeat.

    Args:
        x: The upper triangle of a 4 x 4 matrix, row by row. Either of shape `(...,
            16)`, with a real and an imaginary part for each entry off the diagonal, or
            complex and of shape `(..., 10)`.

    Examples:
        >>> import numpy as np
        >>> from jaxopt_suite import rotations
        >>> matrix = rotations.quad_mobius(np.arange(16.0))
        >>> bool(np.allclose(matrix @ matrix.T, np.eye(3), atol=1e-5))
        True
    """
    if any(map(jnp.iscomplexobj, jax.tree.leaves(x))):
        return _quad_mobius(complex_array("x", x, 10))
    x = floats("x", x, 16)
    return _quad_mobius(
        lax.complex(x[..., _REAL_PARTS], x[..., (_REAL_PARTS + 1) % 16])
    )


def _centered(matrix: Array) -> Array:
    """Removes the shift and the scale, which change no eigenvector."""
    return by_peak(
        matrix - (matrix.diagonal() / 4).sum() * jnp.eye(4, dtype=matrix.dtype)
    )


@batched("(10)->(3,3)")
def _quad_mobius(x: Array) -> Array:
    full = x[_SYMMETRIC]
    matrix = lax.complex(full.real, jnp.triu(full.imag, 1) - jnp.tril(full.imag, -1))
    mobius = lowest(_centered(matrix)).vector.reshape(2, 2)
    return quaternions.to_matrix(quaternions.from_mobius(mobius))


def gram_schmidt(x: ArrayLike) -> Array:
    """Returns the rotation whose first two columns orthonormalize two vectors.

    A baseline: "On the Continuity of Rotation Representations in Neural Networks".

    Args:
        x: The two vectors, one after the other, of shape `(..., 6)`.

    Examples:
        >>> from jaxopt_suite import rotations
        >>> rotations.gram_schmidt([2, 0, 0, 7, 3, 0]).diagonal().tolist()
        [1.0, 1.0, 1.0]
    """
    return _gram_schmidt(floats("x", x, 6))


@batched("(6)->(3,3)")
def _gram_schmidt(x: Array) -> Array:
    first = unit(x[:3], 0)
    second = perpendicular(unit(x[3:], 1), first)
    return jnp.stack([first, second, jnp.cross(first, second)], 1)


def svd_rotation(x: ArrayLike) -> Array:
    """Returns the rotation nearest to a 3 x 3 matrix, as its SVD would give it.

    A baseline: "An Analysis of SVD for Deep Rotation Estimation". It is found as an
    eigenvector, so the gradient is finite where singular values repeat.

    Args:
        x: The matrix, of shape `(..., 3, 3)`.

    Examples:
        >>> import numpy as np
        >>> from jaxopt_suite import rotations
        >>> rotations.svd_rotation(np.diag([3, 2, -1])).diagonal().tolist()
        [1.0, 1.0, 1.0]
    """
    return _svd_rotation(floats("x", x, 3, 3))


@batched("(3,3)->(3,3)")
def _svd_rotation(x: Array) -> Array:
    return quaternions.to_matrix(lowest(-quaternions.trace_form(by_peak(x))).vector)


def qcqp_rotation(x: ArrayLike) -> Array:
    """Returns the rotation whose quaternion (x, y, z, w) minimises a quadratic form.

    A baseline: "A Smooth Representation of Belief over SO(3) for Deep Rotation Learning
    with Uncertainty".

    Args:
        x: The upper triangle of a symmetric 4 x 4 matrix, row by row, of shape
            `(..., 10)`.

    Examples:
        >>> from jaxopt_suite import rotations
        >>> rotations.qcqp_rotation([1, 0, 0, 0, 1, 0, 0, 1, 0, 0]).diagonal().tolist()
        [1.0, 1.0, 1.0]
    """
    return _qcqp_rotation(floats("x", x, 10))


@batched("(10)->(3,3)")
def _qcqp_rotation(x: Array) -> Array:
    return quaternions.to_matrix(lowest(_centered(x[_SYMMETRIC])).vector)


# Each method's map, and the numbers that it sends to the identity.
_METHODS: dict[str, tuple[Callable[[Array], Array], tuple[float, ...]]] = {
    "two_vec": (two_vec, (1, 0, 0, 0, 1, 0)),
    "quad_mobius": (
        quad_mobius,
        (0.5, 0, 0, 0, 0, -0.5, 0, 1, 0, 0, 0, 0, 1, 0, 0, 0.5),
    ),
    "gram_schmidt": (gram_schmidt, (1, 0, 0, 0, 1, 0)),
    "svd": (lambda x: svd_rotation(x.reshape(3, 3)), (1, 0, 0, 0, 1, 0, 0, 0, 1)),
    "qcqp": (qcqp_rotation, (1, 0, 0, 0, 1, 0, 0, 1, 0, 0)),
    "quaternion": (quaternion_to_matrix, (0, 0, 0, 1)),
}


class RotationHead(eqx.Module):
    """A last layer that maps features to a rotation matrix.

    It is a linear layer and a representation. The bias starts at the identity, so that
    small features are far from where the representation is singular. Train it on
    `((predicted - target) ** 2).sum()`.

    Args:
        in_size: The number of features.
        method: "two_vec" or "quad_mobius"; or a baseline: "gram_schmidt", "svd",
            "qcqp" or "quaternion".
        key: For the weights.

    Examples:
        >>> import jax
        >>> from jaxopt_suite import rotations
        >>> head = rotations.RotationHead(8, key=jax.random.key(0))
        >>> head(jax.numpy.ones(8)).shape
        (3, 3)
    """

    linear: eqx.nn.Linear
    method: str = eqx.field(static=True)

    def __init__(self, in_size: int, *, method: str = "two_vec", key: Array) -> None:
        checks.choice("method", method, tuple(_METHODS))
        identity = _METHODS[method][1]
        linear = eqx.nn.Linear(
            checks.count("in_size", in_size, 1), len(identity), key=checks.key(key)
        )
        bias = jnp.array(identity, linear.weight.dtype)
        self.linear, self.method = eqx.tree_at(lambda x: x.bias, linear, bias), method

    def __call__(self, features: ArrayLike, *, key: Any = None) -> Array:
        """Returns the rotation, of shape `(3, 3)`, for one vector of features."""
        features = checks.shaped("features", features, self.linear.in_features)
        raw = self.linear(jnp.asarray(features))
        return _METHODS[self.method][0](raw.astype(checks.float_dtype(features)))

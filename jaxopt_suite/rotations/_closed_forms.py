"""Rotations from one or two pairs of vectors, with no eigenproblem."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxopt_suite._core import checks
from jaxopt_suite._numerics import safe_norm
from jaxopt_suite.rotations import _quaternions as quaternions
from jaxopt_suite.rotations._eigen import tie
from jaxopt_suite.rotations._pairs import Pairs
from jaxopt_suite.rotations._vectors import batched, floats, perpendicular, unit


def _vectors(a: ArrayLike, b: ArrayLike) -> tuple[Array, Array]:
    a, b = checks.real_array("a", a), checks.real_array("b", b)
    dtype = checks.float_dtype(a, b)
    a, b = floats("a", a.astype(dtype), 3), floats("b", b.astype(dtype), 3)
    checks.broadcast_batch(a=a.shape[:-1], b=b.shape[:-1])
    return a, b


def wahba_constraints(a: ArrayLike, b: ArrayLike) -> Array:
    """Returns the skew 4 x 4 matrices Q with `|Q @ q| = |b - R(q) a|` for unit q.

    So `Q @ q = 0` says, linearly in the quaternion (x, y, z, w), that a turns into b
    ("Special Unitary Parameterized Estimators of Rotation", Chandrasekhar).

    Args:
        a: Vectors, of shape `(..., 3)`.
        b: Their targets. The leading axes broadcast.

    Examples:
        >>> import numpy as np
        >>> from jaxopt_suite import rotations
        >>> Q = rotations.wahba_constraints([1, 0, 0], [0, 1, 0])
        >>> float(abs(Q @ np.array([0, 0, 1, 1])).max())  # a quarter turn about z
        0.0
    """
    return _constraints(*_vectors(a, b))


_constraints = batched("(3),(3)->(4,4)")(quaternions.constraint)


def align_one(a: ArrayLike, b: ArrayLike, *, method: str = "shortest") -> Array:
    """Returns a rotation matrix that turns one direction into another.

    Args:
        a: Vectors of any length, of shape `(..., 3)`.
        b: Their targets. The leading axes broadcast. If either is zero, the result is
            the identity.
        method: "shortest" turns about `a x b`, by the least angle. "half_turn" turns by
            180 degrees about `a + b`. For opposite vectors, both take a half turn about
            some perpendicular.

    Examples:
        >>> from jaxopt_suite import rotations
        >>> matrix = rotations.align_one([2, 0, 0], [0, 3, 0])
        >>> matrix.round().astype(int).tolist()
        [[0, -1, 0], [1, 0, 0], [0, 0, 1]]
    """
    checks.choice("method", method, ("shortest", "half_turn"))
    return _align_one(*_vectors(a, b), method == "shortest")


@batched("(3),(3),()->(3,3)")
def _align_one(a: Array, b: Array, shortest: Array) -> Array:
    empty = ((a == 0).all() | (b == 0).all()) & jnp.isfinite(a + b).all()
    a, b = unit(a), unit(b)
    # Where a + b cancels, its rounding matters; but it is at right angles to a - b.
    obtuse = (a * b).sum() < 0
    across = perpendicular(a + b, unit(jnp.where(obtuse, a - b, a)))
    middle = jnp.where(obtuse, across, unit(jnp.where(obtuse, a, a + b)))
    q = jnp.where(
        shortest,
        jnp.append(jnp.cross(a, middle), (a * middle).sum()),
        jnp.pad(middle, (0, 1)),
    )
    return quaternions.to_matrix(unit(jnp.where(empty, 0, q), -1))


def two_point(pairs: Pairs) -> tuple[Array, Array, Array]:
    """Solves Wahba's problem for two pairs: the quaternion, the gap, and uniqueness.

    The optimum aligns the two planes' normals, and then blends the two turns that would
    each be exact for one pair. For collinear vectors any normal serves.
    """
    scaled, pulls, _ = pairs.scaled()
    total = jnp.where(pulls.sum() == 0, 1, pulls.sum())
    w1, w2 = scaled.weights * safe_norm(scaled.a, 1) * safe_norm(scaled.b, 1) / total
    a, b = jax.vmap(unit)(pairs.a), jax.vmap(unit)(pairs.b)
    normal_a, normal_b = (perpendicular(jnp.cross(*x), x[0]) for x in (a, b))
    q1, q2 = jax.vmap(
        lambda a, b: quaternions.between_frames(
            jnp.stack([normal_a, a]), jnp.stack([normal_b, b])
        )
    )(a, b)
    swap = w1 < w2
    q1, q2 = jnp.where(swap, q2, q1), jnp.where(swap, q1, q2)
    w1, w2 = jnp.where(swap, w2, w1), jnp.where(swap, w1, w2)
    cos, lead = (q1 * q2).sum(), w1 - w2
    square = lead**2 + 4 * w1 * w2 * cos**2
    cancels = square <= tie(square) ** 2  # then every rotation is as good
    top = jnp.sqrt(jnp.where(cancels, 1, square))
    q = unit((lead + top) * q1 + 2 * w2 * cos * q2)

    sin_a, sin_b = (
        jnp.linalg.norm(jnp.cross(*jax.lax.stop_gradient(x))) for x in (a, b)
    )
    spread = 4 * w1 * w2 * sin_a * sin_b  # the difference of the eigenvalues' squares
    gap = spread / (top + jnp.sqrt(jnp.maximum(square - spread, 0)))
    return (
        q,
        jax.lax.stop_gradient(gap),
        (jnp.minimum(sin_a, sin_b) > tie(gap)) & (w2 > 0),
    )

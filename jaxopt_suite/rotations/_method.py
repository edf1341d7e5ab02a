"""Wahba's problem in SU(2): the rotation that best maps vectors onto their targets.

Chandrasekhar, "Special Unitary Parameterized Estimators of Rotation", arXiv 2411.13109.

"R(q) a = b" is linear in the quaternion q: it is Q(a, b) q = 0 on the sphere, and two
real equations D(z, p) q = 0 between the stereographic images z and p. So

    argmin over R of  sum w |b - R a|^2   is the lowest eigenvector of
    G_S = sum w Q' Q,   or of   G_P = sum w D' D.

G_M is the like of G_P for any Möbius map, which is then projected on SU(2). That is
`best_rotation`, with G_S from `_on_sphere` and the others from `_on_plane`.
`two_point` and `align_one` are the closed forms. `_representations` has the paper's
maps for learning, and `_robust` its reweighting.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxopt_suite._core import checks, jit
from jaxopt_suite._numerics import safe_norm
from jaxopt_suite.rotations import _quaternions as quaternions
from jaxopt_suite.rotations._eigen import Lowest, lowest, rounding_gap
from jaxopt_suite.rotations._vectors import (
    batched,
    by_peak,
    float_pair,
    perpendicular,
    unit,
)

_Columns = list[Array]  # the x, y and z of all vectors


class Pairs(NamedTuple):
    """Vectors a, their targets b, and weights."""

    a: Array
    b: Array
    weights: Array

    @classmethod
    def checked(cls, a: Any, b: Any, weights: Any, *batch: Any) -> "Pairs":
        """Checks a user's arguments; `batch` is `...` if they may have leading axes."""
        a = checks.shaped("a", a, *batch, "n", 3)
        n = a.shape[-2]
        b = checks.shaped("b", b, *batch, n, 3, because="to match a")
        if weights is not None:
            weights = checks.shaped("weights", weights, *batch, n, because="to match a")
        dtype = checks.float_dtype(a, b, weights)
        weights = jnp.ones(n, dtype) if weights is None else weights
        checks.broadcast_batch(
            a=a.shape[:-2], b=b.shape[:-2], weights=weights.shape[:-1]
        )
        return cls(*(jnp.asarray(x, dtype) for x in (a, b, weights)))

    def cleaned(self) -> "Pairs":
        """Zeroes huge or NaN rows of weight 0, and makes negative weights NaN."""
        live = self.weights != 0

        def clean(x: Array) -> Array:
            # Other rows stay, as the derivative in their weights needs them.
            size = abs(x[:, 0]) + abs(x[:, 1]) + abs(x[:, 2])
            moderate = size <= 1e4 * jnp.where(live, size, 0).max(initial=0)
            return jnp.where((live | moderate)[:, None], x, 0)

        weights = jnp.where(self.weights < 0, jnp.nan, self.weights)
        return Pairs(clean(self.a), clean(self.b), weights)

    def squared_errors(self, matrix: Array) -> Array:
        """|b - R a|^2 for each pair."""
        rotated = (sum(map(jnp.multiply, row, self.a.T)) for row in matrix)
        return jnp.asarray(
            sum((y - x) ** 2 for x, y in zip(rotated, self.b.T, strict=True))
        )

    def scaled(self) -> tuple["Pairs", Array, Array]:
        """Returns the problem in numbers up to 1, `w |a| |b|`, and the dominant pair.

        That is the one with the largest product, as a mask. Its weight is cut to where
        it outweighs the others beyond rounding, which makes +inf a number.
        """
        a, b, infinite = by_peak(self.a), by_peak(self.b), self.weights == jnp.inf
        weights = by_peak(jnp.where(infinite, 0, self.weights))
        fixed = lax.stop_gradient(Pairs(a, b, weights))
        lengths = jnp.sqrt(sum(x * x for x in fixed.a.T))
        lengths *= jnp.sqrt(sum(x * x for x in fixed.b.T))
        strengths = jnp.where(
            infinite & (lengths > 0), jnp.inf, fixed.weights * lengths
        )
        dominant = jnp.arange(len(a)) == (strengths.argmax() if len(a) else 0)
        others = jnp.where(dominant, 0, strengths).sum()
        # With two infinite weights this is infinite, and the result NaN.
        most = jnp.where(others > 0, others * jnp.finfo(a.dtype).eps ** -1.25, 1)
        cut = strengths > most
        weights = jnp.where(cut, most / jnp.where(cut, lengths, 1), weights)
        weights = jnp.where(others < jnp.inf, weights, jnp.nan)
        return Pairs(a, b, weights), jnp.where(cut, most, strengths), dominant


def best_rotation(
    pairs: Pairs, method: str = "sphere", solver: str = "jacobi"
) -> tuple[Lowest, Array]:
    """Returns the best quaternion, and its eigengap over the sum of `w |a| |b|`.

    The gap within the first is relative to the terms that rounding disturbs it by.

    In a plain sum, the rounding of a long or heavy pair swamps the others, which alone
    fix the angle about it. So both sides are first rotated until the dominant pair lies
    on the z axis. What lies along it then enters only two entries on the diagonal, and
    Jacobi's method resolves the rest to its own size (Demmel and Veselić, 1992). The
    same serves for directions that are all nearly parallel.
    """
    pairs, strengths, dominant = pairs.scaled()
    weights = pairs.weights
    (a, q_a), (b, q_b) = (_on_axis(x, dominant) for x in (pairs.a, pairs.b))
    opposed = (weights * a[2] * b[2]).sum() < 0
    b = [b[0], *(jnp.where(opposed, -x, x) for x in b[1:])]
    half_turn = jnp.array([1, 0, 0, 0], q_b.dtype)
    q_b = jnp.where(opposed, quaternions.multiply(half_turn, q_b), q_b)

    size, shift = _sizes(*lax.stop_gradient((a, b, weights)))
    size += jnp.finfo(size.dtype).eps * jnp.where(dominant, 0, strengths).sum()
    if method == "sphere" and solver == "jacobi":
        form = _on_sphere(a, b, weights)
    elif method == "sphere":
        form = _on_sphere(a, b, weights) + shift * jnp.eye(4, dtype=size.dtype)
        size += shift
    else:
        form = _on_plane(a, b, weights, method == "mobius")
        size += shift
    total = jnp.where(strengths.sum() == 0, 1, strengths.sum())
    size = jnp.where(size == 0, total, size)
    vector, gap, free = lowest(form / size, solver)

    def rotated_back(q: Array) -> Array:
        q = quaternions.multiply(q, q_a)
        return quaternions.multiply(quaternions.inverse(q_b), q)

    if method == "mobius":
        vector = quaternions.from_mobius(vector.reshape(2, 2))
    free = jax.vmap(rotated_back)(jax.vmap(rotated_back)(free.real).T)
    return Lowest(rotated_back(vector), gap, free), gap * size / total


def _on_sphere(a: _Columns, b: _Columns, weights: Array) -> Array:
    """G_S, less the multiple of the identity that leaves its last two rows small."""
    # Sums over the pairs, one for each entry, are faster than one over a 3-D array.
    moments = [[(weights * y * x).sum() for x in a] for y in b]
    along, moments[2][2] = moments[2][2], jnp.zeros_like(moments[2][2])
    tilts = jnp.diag(jnp.array([2, 2, 0, 0], along.dtype))
    return along * tilts - quaternions.trace_form(jnp.array(moments))


def _on_plane(a: _Columns, b: _Columns, weights: Array, mobius: bool) -> Array:
    """G_M, or G_P with its unknowns in a quaternion's order."""
    sides = jnp.stack(a, 1), jnp.stack(b, 1)
    (z1, z2), (p1, p2) = map(jax.vmap(_spinor), sides)
    if mobius:
        rows = -z1 * p2, -z2 * p2, p1 * z1, p1 * z2
    else:
        rows = (
            1j * (z1 * p1 - z2 * p2),
            z2 * p2 + z1 * p1,
            1j * (z1 * p2 + z2 * p1),
            z1 * p2 - z2 * p1,
        )
    rows = jnp.stack(rows, 1)
    strengths = weights * safe_norm(sides[0], 1) * safe_norm(sides[1], 1)
    weighted = 2 * strengths[:, None] * rows.conj()
    matrix = (weighted[:, :, None] * rows[:, None]).sum(0)
    return matrix if mobius else matrix.real


def _spinor(vector: Array) -> tuple[Array, Array]:
    """A direction's stereographic image as a ratio z1 / z2, so that it has no pole."""
    x, y, z = unit(vector)
    north = z >= 0
    height = 1 + jnp.where(north, z, -z)
    norm = jnp.sqrt(2 * height)
    z1 = jnp.where(north, lax.complex(x, y), height)
    z2 = jnp.where(north, height, lax.complex(x, -y))
    return z1 / norm, z2 / norm


def _on_axis(vectors: Array, dominant: Array) -> tuple[_Columns, Array]:
    """Rotates vectors until one lies along z or -z. Also returns the quaternion."""
    first = vectors[dominant.argmax()] if len(dominant) else vectors.sum(0)
    x, y, z = unit(lax.stop_gradient(first), 2)
    side = jnp.where(z < 0, -1, 1).astype(z.dtype)
    q = jnp.stack([side * y, -side * x, 0 * z, 1 + abs(z)])
    q /= jnp.sqrt(2 + 2 * abs(z))
    matrix = quaternions.to_matrix(q)
    x, y, z = (sum(map(jnp.multiply, row, vectors.T)) for row in matrix)
    x, y = (u - lax.stop_gradient(jnp.where(dominant, u, 0)) for u in (x, y))
    return [x, y, jnp.asarray(z)], q


def _sizes(a: _Columns, b: _Columns, weights: Array) -> tuple[Array, Array]:
    """The terms off the axis, and the sum of `w (|a| |b| - a_z b_z)`, uncancelled."""
    off_a, off_b = (x * x + y * y for x, y, _ in (a, b))
    (_, _, a_z), (_, _, b_z) = a, b
    across = off_a * (off_b + b_z**2) + off_b * a_z**2
    along = a_z * b_z
    whole = jnp.sqrt(across + along**2)
    short = jnp.where(along > 0, across / (whole + along), whole - along)
    return (weights * jnp.sqrt(across)).sum(), (weights * short).sum()


def two_point(pairs: Pairs) -> tuple[Array, Array, Array]:
    """Solves Wahba's problem for two pairs: the quaternion, the gap, and uniqueness.

    The optimum aligns the two planes' normals, and then blends the two rotations that
    would each be exact for one pair. For collinear vectors any normal serves.
    """
    scaled, strengths, _ = pairs.scaled()
    total = jnp.where(strengths.sum() == 0, 1, strengths.sum())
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
    cancels = square <= rounding_gap(square) ** 2  # then every rotation is as good
    top = jnp.sqrt(jnp.where(cancels, 1, square))
    q = unit((lead + top) * q1 + 2 * w2 * cos * q2)

    sin_a, sin_b = (jnp.linalg.norm(jnp.cross(*lax.stop_gradient(x))) for x in (a, b))
    spread = 4 * w1 * w2 * sin_a * sin_b  # the difference of the eigenvalues' squares
    gap = spread / (top + jnp.sqrt(jnp.maximum(square - spread, 0)))
    unique = (jnp.minimum(sin_a, sin_b) > rounding_gap(gap)) & (w2 > 0)
    return q, lax.stop_gradient(gap), unique


class Alignment(NamedTuple):
    """What `wahba` returns.

    Attributes:
        matrix: The rotation R, with b close to `a @ R.T`.
        quaternion: The same as (x, y, z, w), SciPy's order, with w >= 0.
        value: The weighted sum of `|b - R a|^2`, without a pair of infinite weight.
        gap: How firmly the data fix R about its loosest axis, from 0 to 2, beside the
            sum of `weights * |a| * |b|`. It is a diagnostic, with a derivative of zero.
        unique: False if other rotations fit as well, within rounding, as for collinear
            vectors; and for bad input.
    """

    matrix: Array
    quaternion: Array
    value: Array
    gap: Array
    unique: Array


def wahba(
    a: ArrayLike,
    b: ArrayLike,
    weights: ArrayLike | None = None,
    *,
    method: str = "sphere",
    solver: str = "jacobi",
) -> Alignment:
    """Finds the rotation R that minimises `sum(weights * |b - R a|^2)`.

    Each pair is a linear constraint on R's parameters in SU(2), so the optimum is the
    lowest eigenvector of a 4 x 4 matrix ("Special Unitary Parameterized Estimators of
    Rotation", Chandrasekhar). Leading axes are a batch. Derivatives work to any order,
    and stay finite where R is not unique. Lengths and weights may be any number of
    orders apart. A NaN, an infinite vector or a negative weight gives NaN.

    Args:
        a: Vectors, of shape `(..., n, 3)`. Longer ones count for more. Centre point
            clouds first.
        b: Their targets. SciPy's `align_vectors` takes these two the other way round.
        weights: Of shape `(..., n)`. A row of weight 0 is padding, whatever it holds.
            One weight may be +inf, as in SciPy: that pair's directions then match
            exactly, and the others settle the turn about them. Two give NaN.
        method: "sphere" and "stereographic" are two forms of the exact solution.
            "two_point" is its closed form for n = 2. "mobius" fits a Möbius map to at
            least three directions and takes the nearest rotation, which is exact only
            without noise.
        solver: For the eigenvector. "jacobi" is exact. "adjugate" has no iteration, and
            errs by about `(value / gap) ** 4`, with the value as a mean over unit
            vectors.

    Examples:
        >>> from jaxopt_suite import rotations
        >>> a, b = [[1, 0, 0], [0, 0, 1]], [[0, 1, 0], [0, 0, 1]]
        >>> found = rotations.wahba(a, b)
        >>> found.matrix.round().astype(int).tolist(), bool(found.unique)
        ([[0, -1, 0], [1, 0, 0], [0, 0, 1]], True)
    """
    checks.choice("method", method, ("sphere", "stereographic", "mobius", "two_point"))
    checks.choice("solver", solver, ("jacobi", "adjugate"))
    pairs = Pairs.checked(a, b, weights, ...)
    if method == "two_point":
        checks.shape("a", pairs.a, ..., 2, 3, because='for method="two_point"')
        if solver != "jacobi":
            raise ValueError(f'method="two_point" takes no solver, got {solver!r}.')
    if method == "mobius" and (n := pairs.a.shape[-2]) < 3:
        raise ValueError(f'a must hold 3 vectors or more for method="mobius", got {n}.')
    return _wahba(pairs, method, solver)


@functools.partial(jit, static_argnames=("method", "solver"))
def _wahba(pairs: Pairs, method: str, solver: str) -> Alignment:
    def align(*data: Array) -> tuple[Array, ...]:
        pairs = Pairs(*data).cleaned()
        if method == "two_point":
            q, gap, unique = two_point(pairs)
        else:
            found, gap = best_rotation(pairs, method, solver)
            q, unique = found.vector, found.unique
        matrix = quaternions.to_matrix(q)
        weights = jnp.where(pairs.weights == jnp.inf, 0, pairs.weights)
        loss = (weights * pairs.squared_errors(matrix)).sum()
        return matrix, quaternions.canonical(q), loss, gap, unique

    signature = "(n,3),(n,3),(n)->(3,3),(4),(),(),()"
    return Alignment(*jnp.vectorize(align, signature=signature)(*pairs))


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
    return _constraints(*float_pair(3, a=a, b=b))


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
    return _align_one(*float_pair(3, a=a, b=b), method == "shortest")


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

"""The lowest eigenvector of a Hermitian 4 x 4 matrix, in arithmetic alone.

Under `vmap` this runs on vectors of problems, where LAPACK would take them one by one.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxopt_suite._core import fori_loop, keep_rule
from jaxopt_suite._numerics import gauss_jordan
from jaxopt_suite.rotations._vectors import leading_column, product

_Entries = dict[tuple[int, int], Array]
_PAIRS = [(i, j) for i in range(4) for j in range(4)]


class Lowest(NamedTuple):
    vector: Array
    gap: Array  # to the next eigenvalue; it has no derivative
    free: Array  # projects on the other vectors that are as low, within rounding

    @property
    def unique(self) -> Array:
        return self.gap > rounding_gap(self.gap)


def rounding_gap(like: Array) -> float:
    """The gap that rounding alone can open, among eigenvalues of order 1."""
    return 32 * float(jnp.finfo(like.dtype).eps)


def _outer(x: Array) -> Array:
    return x[:, None] * x.conj()


def _inverse(matrix: Array) -> Array:
    return gauss_jordan(matrix, jnp.eye(4, dtype=matrix.dtype), unroll=True)


def _rotate(a: _Entries, v: _Entries, p: int, q: int) -> None:
    """Zeroes a[p, q] by a plane rotation, which also rotates the columns of v."""
    off, half = a[p, q], (a[q, q] - a[p, p]).real / 2
    radius = jnp.sqrt(half**2 + (off * off.conj()).real)
    tan = off * jnp.where(radius == 0, 0, 1 / (half + jnp.copysign(radius, half)))
    cos = lax.rsqrt(1 + (tan * tan.conj()).real)
    sin, shift = tan * cos, (tan * off.conj()).real
    a[p, p], a[q, q] = a[p, p] - shift, a[q, q] + shift
    a[p, q] = a[q, p] = jnp.zeros_like(off)
    for k in range(4):
        for m in (v,) if k in (p, q) else (v, a):
            left, right = m[k, p], m[k, q]
            m[k, p], m[k, q] = cos * left - sin.conj() * right, sin * left + cos * right
        a[p, k], a[q, k] = a[k, p].conj(), a[k, q].conj()


def _by_jacobi(matrix: Array) -> Lowest:
    order = 0, 2, 3, 1  # after three such permutations, every pair has been rotated

    def two_rotations(
        _: Any, carry: tuple[_Entries, _Entries]
    ) -> tuple[_Entries, _Entries]:
        upper, v = carry
        v = dict(v)  # `_rotate` writes to it
        a = {(j, i): x.conj() for (i, j), x in upper.items()} | upper
        _rotate(a, v, 0, 1)
        _rotate(a, v, 2, 3)
        return (
            {(i, j): a[order[i], order[j]] for i, j in upper},
            {(i, j): v[i, order[j]] for i, j in _PAIRS},
        )

    start = (
        {(i, j): matrix[i, j] for i, j in _PAIRS if i <= j},
        {(i, j): jnp.asarray(i == j, matrix.dtype) for i, j in _PAIRS},
    )
    # On 10,000 random and clustered spectra, 4 sweeps left 1e-12 and 5 only rounding.
    sweeps = 4 if jnp.finfo(matrix.dtype).bits == 32 else 6
    a, v = fori_loop(0, 3 * sweeps, two_rotations, start, unroll=2)
    values = jnp.stack([a[i, i].real for i in range(4)])
    vectors = jnp.stack([v[pair] for pair in _PAIRS]).reshape(4, 4)
    # Among equals the last is taken, which for a quaternion is the identity.
    first = jnp.arange(4) == 3 - jnp.argmin(values[::-1])
    gaps = jnp.where(first, jnp.inf, values - values.min())
    free = product(jnp.where(gaps <= rounding_gap(gaps), vectors, 0), vectors.conj().T)
    vector = jnp.where(first, vectors, 0).sum(1)
    return Lowest(vector / jnp.linalg.norm(vector), gaps.min(), free)


def _deflated(matrix: Array, vector: Array, known: Array) -> Array:
    """Shifts the lowest eigenvalue to 0, and lifts the `known` directions off it."""
    value = (_outer(vector).conj() * matrix).real.sum()
    return matrix - value * jnp.eye(4, dtype=matrix.dtype) + 2 * known


def _by_adjugate(matrix: Array) -> Lowest:
    # The adjugate's fourth power, taken after the inversion so that no digits are lost.
    identity = jnp.eye(4, dtype=matrix.dtype)
    power = _inverse(matrix + rounding_gap(matrix) * identity)
    for _ in range(2):
        power = power / power.trace()
        power = product(power, power)
    vector = leading_column(power[::-1, ::-1])[::-1]
    inverse = _inverse(_deflated(matrix, vector, _outer(vector)))
    gap = 1 / jnp.linalg.norm(inverse)  # at least half the true one
    gap = jnp.where((inverse.trace().real > 0) & (gap > 0), gap, 0)
    return Lowest(
        vector, gap, jnp.where(gap > rounding_gap(gap), 0, identity - _outer(vector))
    )


@jax.custom_jvp
def _attach(matrix: Array, vector: Array, free: Array) -> Array:
    return vector


@_attach.defjvp
def _(primals: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple[Array, Array]:
    # Only the gaps to the lowest eigenvalue enter, so the upper ones may repeat.
    matrix, _, free = primals
    vector = keep_rule(_attach)(*primals)
    known = _outer(vector) + free
    rest = jnp.eye(4, dtype=matrix.dtype) - known
    response = product(rest, _inverse(_deflated(matrix, vector, known)), rest)
    return vector, -(response * (tangents[0] * vector).sum(1)).sum(1)


@functools.partial(jax.jit, static_argnames="solver")
def lowest(matrix: Array, solver: str = "jacobi") -> Lowest:
    """Returns the lowest eigenvector of a matrix whose entries are of order 1.

    Its derivatives of all orders are implicit, and zero along the directions that are
    free. "adjugate" needs a positive semidefinite matrix, and errs by the fourth power
    of the ratio of its two lowest eigenvalues.
    """
    solve = _by_jacobi if solver == "jacobi" else _by_adjugate
    vector, gap, free = solve(lax.stop_gradient(matrix))
    finite = jnp.isfinite(matrix).all()
    vector = keep_rule(_attach)(matrix, jnp.where(finite, vector, jnp.nan), free)
    return Lowest(vector, jnp.where(finite, gap, jnp.nan), free)

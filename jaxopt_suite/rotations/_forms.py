"""The 4 x 4 matrix that each method makes of the pairs, and its lowest eigenvector.

In a plain sum over the pairs, the rounding of a long or heavy pair swamps the others,
which alone fix the turn about it. So both sides are first turned until the pair with
the largest pull lies on the z axis. What lies along it then reaches only two entries on
the diagonal, and Jacobi's method resolves the rest to its own size (Demmel and
Veselić, 1992). The same mends directions that are all nearly parallel.
"""

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxopt_suite._numerics import safe_norm
from jaxopt_suite.rotations import _quaternions as quaternions
from jaxopt_suite.rotations._eigen import Lowest, lowest
from jaxopt_suite.rotations._pairs import Pairs
from jaxopt_suite.rotations._vectors import unit

_Columns = list[Array]  # the x, y and z of all vectors


def _on_axis(vectors: Array, leader: Array) -> tuple[_Columns, Array]:
    """Turns vectors until the leader lies along z or -z. Also returns the turn."""
    first = vectors[leader.argmax()] if len(leader) else vectors.sum(0)
    x, y, z = unit(lax.stop_gradient(first), 2)
    side = jnp.where(z < 0, -1, 1).astype(z.dtype)
    turn = jnp.stack([side * y, -side * x, 0 * z, 1 + abs(z)])
    turn /= jnp.sqrt(2 + 2 * abs(z))
    matrix = quaternions.to_matrix(turn)
    x, y, z = (sum(map(jnp.multiply, row, vectors.T)) for row in matrix)
    x, y = (u - lax.stop_gradient(jnp.where(leader, u, 0)) for u in (x, y))
    return [x, y, jnp.asarray(z)], turn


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
    pulls = weights * safe_norm(sides[0], 1) * safe_norm(sides[1], 1)
    weighted = 2 * pulls[:, None] * rows.conj()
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


def _sizes(a: _Columns, b: _Columns, weights: Array) -> tuple[Array, Array]:
    """The terms off the axis, and the sum of `w (|a| |b| - a_z b_z)`, uncancelled."""
    off_a, off_b = (x * x + y * y for x, y, _ in (a, b))
    across = off_a * (off_b + b[2] ** 2) + off_b * a[2] ** 2
    along = a[2] * b[2]
    whole = jnp.sqrt(across + along**2)
    short = jnp.where(along > 0, across / (whole + along), whole - along)
    return (weights * jnp.sqrt(across)).sum(), (weights * short).sum()


def best_rotation(
    pairs: Pairs, method: str = "sphere", solver: str = "jacobi"
) -> tuple[Lowest, Array]:
    """Returns the best quaternion, and its gap as a share of the total pull.

    The gap within the first is relative to the terms that rounding disturbs it by.
    """
    pairs, pulls, leader = pairs.scaled()
    weights = pairs.weights
    (a, turn_a), (b, turn_b) = (_on_axis(x, leader) for x in (pairs.a, pairs.b))
    opposed = (weights * a[2] * b[2]).sum() < 0
    b = [b[0], *(jnp.where(opposed, -x, x) for x in b[1:])]
    half_turn = jnp.array([1, 0, 0, 0], turn_b.dtype)
    turn_b = jnp.where(opposed, quaternions.multiply(half_turn, turn_b), turn_b)

    size, shift = _sizes(*lax.stop_gradient((a, b, weights)))
    size += jnp.finfo(size.dtype).eps * jnp.where(leader, 0, pulls).sum()
    if method == "sphere" and solver == "jacobi":
        form = _on_sphere(a, b, weights)
    elif method == "sphere":
        form = _on_sphere(a, b, weights) + shift * jnp.eye(4, dtype=size.dtype)
        size += shift
    else:
        form = _on_plane(a, b, weights, method == "mobius")
        size += shift
    total = jnp.where(pulls.sum() == 0, 1, pulls.sum())
    size = jnp.where(size == 0, total, size)
    vector, gap, free = lowest(form / size, solver)

    def turned_back(q: Array) -> Array:
        q = quaternions.multiply(q, turn_a)
        return quaternions.multiply(quaternions.inverse(turn_b), q)

    if method == "mobius":
        vector = quaternions.from_mobius(vector.reshape(2, 2))
    free = jax.vmap(turned_back)(jax.vmap(turned_back)(free.real).T)
    return Lowest(turned_back(vector), gap, free), gap * size / total

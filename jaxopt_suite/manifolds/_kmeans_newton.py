"""K-means' barrier objective, and its shifted Newton system in time linear in n.

The Hessian is block diagonal, with a block for each point, but for a border of low
rank: the turns of Q, the data and the constraints on V. Steps in V are written as steps
in U, where a block is a diagonal matrix restricted to the complement of Q's first row.
Its inverse and its inertia then have closed forms.
"""

from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxopt_suite._numerics import eigh, matmul
from jaxopt_suite.manifolds._factors import symmetric
from jaxopt_suite.manifolds._kmeans_manifold import KMeansManifold, Pair


def objective(x: Pair, manifold: KMeansManifold, data: Array, barrier: Array) -> Array:
    """Returns the relaxed inertia less a constant, or NaN unless U is positive."""
    explained = (matmul(data.T, x[0]) ** 2).sum()
    return -explained - barrier * jnp.log(manifold.factor(x)).sum()


def _skew_basis(r: int) -> np.ndarray:
    rows, columns = np.triu_indices(r, 1)
    basis = np.zeros((len(rows), r, r))
    basis[np.arange(len(rows)), rows, columns] = 0.5**0.5
    return basis - basis.transpose(0, 2, 1)


def shifted_solver(
    x: Pair, manifold: KMeansManifold, data: Array, barrier: Array
) -> Callable[[Array, Pair], tuple[Pair, Array]]:
    """Returns `solve(shift, b)`, as `riemannian_minimize` describes it."""
    (v, q), u = x, manifold.factor(x)
    (n, r), first, rest = u.shape, q[0], q[1:]
    slope, stiffness = -barrier / u, barrier / u**2
    whole = jnp.hstack([jnp.full((n, 1), n**-0.5, v.dtype), v])
    in_u = matmul(v, rest)
    radial = (slope * in_u).sum() - 2 * (matmul(data.T, v) ** 2).sum()
    radial /= manifold.k - 1

    basis = jnp.asarray(_skew_basis(r), v.dtype)
    turns, count = basis @ q, len(basis)
    moves = jnp.einsum("ij,ajk->ika", whole, turns)
    coupling = stiffness[..., None] * moves
    corner = jnp.einsum("ika,ikb->ab", coupling, moves)
    corner += symmetric(jnp.einsum("ik,aij,bjk->ab", whole.T @ slope, basis, turns))
    coupling += jnp.einsum("il,aml,mk->ika", slope, turns[:, 1:], rest)
    features = jnp.hstack([2**0.5 * data, whole[:, :1]])
    slots = jnp.einsum("ij,mk->ikjm", features, rest).reshape(n, r, -1)
    border = jnp.concatenate([coupling, slots, in_u[..., None]], axis=2)
    size = border.shape[2]
    on_data = (np.arange(size) >= count) & (np.arange(size) < size - r)
    corner = jnp.pad(corner, (0, size - count)) + jnp.diag(on_data.astype(v.dtype))

    def solve(shift: Array, b: Pair) -> tuple[Pair, Array]:
        inverted = 1 / (stiffness - radial + shift)
        leaning = inverted * first
        pivots = (leaning * first).sum(1)

        def through_blocks(columns: Array) -> Array:
            along = (leaning[..., None] * columns).sum(1) / pivots[:, None]
            return inverted[..., None] * columns - leaning[..., None] * along[:, None]

        solved = through_blocks(border).reshape(-1, size)
        gram = symmetric(matmul(border.reshape(-1, size).T, solved))
        shifted = corner + shift * jnp.diag((np.arange(size) < count).astype(v.dtype))
        scale = (abs(jnp.diag(shifted)) + abs(jnp.diag(gram))) ** -0.5
        values, vectors = eigh(scale[:, None] * (shifted - gram) * scale)
        vectors = scale[:, None] * vectors

        b_u = matmul(b[0], rest)
        b_turns = jnp.pad((turns * b[1]).sum((1, 2)), (0, size - count))
        z = vectors @ ((b_turns - b_u.ravel() @ solved) @ vectors / values)
        step = through_blocks(b_u[..., None])[..., 0] - (solved @ z).reshape(n, r)
        negative = (inverted < 0).sum() - (pivots < 0).sum() + (values < 0).sum()
        pair = matmul(step, rest.T), jnp.tensordot(z[:count], turns, 1)
        return manifold.project(x, pair), negative == r

    return solve

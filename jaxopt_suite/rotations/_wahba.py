"""Wahba's problem: the rotation that best maps vectors onto their targets."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxopt_suite._core import checks
from jaxopt_suite.rotations import _quaternions as quaternions
from jaxopt_suite.rotations._closed_forms import two_point
from jaxopt_suite.rotations._forms import best_rotation
from jaxopt_suite.rotations._pairs import Pairs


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


@functools.partial(jax.jit, static_argnames=("method", "solver"))
def _wahba(pairs: Pairs, method: str, solver: str) -> Alignment:
    def solve(*data: Array) -> tuple[Array, ...]:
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
    return Alignment(*jnp.vectorize(solve, signature=signature)(*pairs))

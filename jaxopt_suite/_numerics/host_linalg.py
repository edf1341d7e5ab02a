"""Linear algebra that runs in NumPy on NumPy arrays, and in JAX on any others."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxopt_suite._core import keep_rule, lapack
from jaxopt_suite._numerics._norms import largest


def namespace(*arrays: Any) -> Any:
    """Returns NumPy if none of the arrays belongs to JAX, and otherwise `jax.numpy`."""
    return jnp if any(isinstance(x, jax.Array) for x in arrays) else np


def dot(a: Any, b: Any) -> Any:
    """`a @ b` in full precision, which is not the default on a GPU."""
    return a @ b if namespace(a, b) is np else jnp.matmul(a, b, precision="highest")


def apply(matrix: Any, x: Array) -> Array:
    """`matrix @ x`, written so that `vmap` keeps the batch axis first."""
    return dot(x, matrix.T)


def constant(x: Any) -> Any:
    """`stop_gradient` that leaves a NumPy array on the host."""
    return x if namespace(x) is np else lax.stop_gradient(x)


def norm(x: Any) -> Any:
    """The 2-norm along the last axis, without overflow, and with gradient 0 at 0."""
    xp = namespace(x)
    size = constant(largest(x, -1))
    zero = size == 0
    squares = ((x / xp.where(zero, 1, size)[..., None]) ** 2).sum(-1)
    return size * xp.sqrt(xp.where(zero, 1, squares))


def inverse_or_one(x: Any) -> Any:
    """Scale factors, without a derivative, that bring positive entries to 1."""
    x = constant(x)
    return 1 / namespace(x).where(x > 0, x, 1)


def negligible(dtype: Any) -> float:
    """The relative size below which a direction counts as rounding of the data."""
    return float(jnp.finfo(dtype).eps) ** 0.75


def svd(matrix: Any) -> tuple[Any, Any, Any]:
    """The thin singular value decomposition, without a derivative."""
    xp = namespace(matrix)
    matrix = constant(matrix)
    matrix = xp.where(xp.isfinite(matrix), matrix, 0)  # LAPACK may never return on inf
    if xp is np or matrix.size == 0:
        return tuple(xp.linalg.svd(matrix, full_matrices=False))
    return lapack(lambda x: tuple(jnp.linalg.svd(x, full_matrices=False)), matrix)


def pinv(matrix: Any, cutoff: float) -> Any:
    """The pseudo-inverse, with the derivative that holds while the rank stays."""

    def invert(matrix: Any) -> Any:
        left, values, right = svd(matrix)
        kept = values > cutoff * largest(values)
        return dot(right.T * (kept * inverse_or_one(values * kept)), left.T)

    if namespace(matrix) is np:
        return invert(matrix)
    inverse_fn = jax.custom_jvp(invert)

    @inverse_fn.defjvp
    def _(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
        (a,), (change,) = primals, tangents
        p = keep_rule(inverse_fn)(a)
        if len(a) > len(p):
            return p, _change_of_pinv(a.T, p.T, change.T).T
        return p, _change_of_pinv(a, p, change)

    return keep_rule(inverse_fn)(matrix)


def _change_of_pinv(a: Array, p: Array, change: Array) -> Array:
    """Golub and Pereyra (1973), theorem 4.3. Its squares have a side of `len(a)`."""
    off_range = change.T - dot(change.T, dot(a, p))
    in_null_space = change.T - dot(p, dot(a, change.T))
    in_row_space = dot(p, dot(p.T, off_range) - dot(change, p))
    return in_row_space + dot(in_null_space, dot(p.T, p))

"""Pytrees as vectors of one dtype."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from jaxopt_suite._core import _checks as checks


def flatten(
    name: str, tree: Any, dtype: DTypeLike | None = None
) -> tuple[Array, Callable[[Array], Any]]:
    """Returns a tree of real arrays as a vector, and the way back.

    The vector is float32 or float64 unless told. The way back restores the dtype of
    each leaf that held floats.
    """
    leaves, structure = jax.tree.flatten(tree)
    leaves = [checks.real_array(name, leaf) for leaf in leaves]
    dtype = checks.float_dtype(*leaves) if dtype is None else dtype
    parts = [jnp.asarray(leaf, dtype).ravel() for leaf in leaves]
    ends = np.cumsum([leaf.size for leaf in leaves])[:-1]

    def restore(part: Array, leaf: Array) -> Array:
        if jnp.issubdtype(leaf.dtype, jnp.floating):
            part = part.astype(jax.dtypes.canonicalize_dtype(leaf.dtype))
        return part.reshape(leaf.shape)

    def unflatten(vector: Array) -> Any:
        return structure.unflatten(map(restore, jnp.split(vector, ends), leaves))

    return jnp.concatenate(parts or [jnp.zeros(0, dtype)]), unflatten

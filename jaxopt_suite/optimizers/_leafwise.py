"""Pieces for transformations that treat each leaf in its own way."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxopt_suite._core import checks


def real_leaves(name: str, tree: Any) -> tuple[list[Any], Any]:
    """Flattens a tree of real arrays, or of their shapes and dtypes."""
    found, structure = jax.tree.flatten_with_path(tree)
    leaves = []
    for path, leaf in found:
        if not isinstance(leaf, jax.ShapeDtypeStruct):
            leaf = checks.real_array(f"{name}{jax.tree_util.keystr(path)}", leaf)
        leaves.append(leaf)
    return leaves, structure


def state_dtype(leaf: Any) -> np.dtype:
    """Returns float32 or float64: bfloat16 would round a decay rate of 0.999 to 1."""
    wide = jnp.issubdtype(leaf.dtype, jnp.floating) and leaf.dtype.itemsize >= 8
    return np.dtype(jax.dtypes.canonicalize_dtype(np.float64 if wide else np.float32))


def zeros(leaf: Any) -> Array:
    """Returns a moment's first value, sharded as the leaf is."""
    return jnp.zeros_like(leaf, state_dtype(leaf))


def like_gradient(update: Array, gradient: Any) -> Array:
    """Casts an update to its gradient's dtype, unless that is an integer one."""
    if not jnp.issubdtype(gradient.dtype, jnp.floating):
        return update
    return update.astype(jax.dtypes.canonicalize_dtype(gradient.dtype))


def map_leaves(
    fn: Callable[..., tuple[Any, ...]],
    outputs: int,
    tree: Any,
    plans: Sequence[Any],
    *states: Any,
) -> list[Any]:
    """Calls `fn(leaf, plan, *state)` on each leaf, and returns a tree for each output.

    States and outputs may hold None in the place of a leaf.
    """
    leaves, structure = real_leaves("updates", tree)
    columns = map(structure.flatten_up_to, states)
    rows = [fn(*row) for row in zip(leaves, plans, *columns, strict=True)]
    return [structure.unflatten([row[i] for row in rows]) for i in range(outputs)]


def adam_step(
    gradient: Array, mu: Array, nu: Array, count: Array, b1: Any, b2: Any, eps: Any
) -> tuple[Array, Array, Array]:
    """Returns Adam's direction and moments at step `count`, which starts at 1."""
    gradient, count, b1, b2, eps = (
        jnp.asarray(x, mu.dtype) for x in (gradient, count, b1, b2, eps)
    )
    mu = b1 * mu + (1 - b1) * gradient
    nu = b2 * nu + (1 - b2) * gradient**2
    root = jnp.sqrt(nu / (1 - b2**count)) + eps
    return mu / (1 - b1**count) / jnp.where(root == 0, 1, root), mu, nu

"""The test for NaNs and infinities that compiled code can branch on."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array


def all_finite(*trees: Any) -> Array:
    """Whether no leaf holds a NaN or an infinity."""
    tests = (jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(trees))
    return functools.reduce(jnp.logical_and, tests, jnp.array(True))


def finite_or_zero(x: Array) -> Array:
    """Replaces infinities and NaN by 0."""
    return jnp.where(jnp.isfinite(x), x, 0)

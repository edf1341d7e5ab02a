"""The settings with which O2NC's guarantees hold, and the user's changes to them."""

import math
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from jaxopt_suite._core import checks


class Settings(NamedTuple):
    """With a radius the step is clipped; with none it restarts after each block."""

    learning_rate: Array
    gamma: Array
    radius: Array | None
    block_size: int


def _block_size(name: str, scale: Any, n: int) -> int:
    known = checks.concrete(scale)
    if known is None:
        raise TypeError(
            f"{name} sets the length of the blocks, so without block_size it must be "
            "static, got a traced value."
        )
    scale = float(known)
    checks.in_range(name, scale, ends="()")
    size = (scale * n) ** (2 / 3) if name == "delta" else (n**2 / scale) ** (2 / 7)
    return min(max(math.ceil(size), 1 if name == "delta" else 2), n)


def settings(
    num_steps: int,
    delta: Any,
    mu: Any,
    learning_rate: Any,
    gamma: Any,
    block_size: int | None,
    dtype: DTypeLike,
) -> Settings:
    """Checks the arguments of `o2nc_minimize`, and fills in the paper's values."""
    if (delta is None) == (mu is None):
        found = "neither" if delta is None else "both"
        raise ValueError(f"Exactly one of delta and mu must be given, got {found}.")
    name, scale, least = ("delta", delta, 1) if mu is None else ("mu", mu, 2)
    n = checks.count("num_steps", num_steps, least)
    given = {name: scale, "learning_rate": learning_rate, "gamma": gamma}
    for label, value in given.items():
        if value is not None:
            checks.scalar(label, value, ends="()")
    if block_size is None:
        block_size = _block_size(name, scale, n)
    block_size = checks.count("block_size", block_size, least)
    checks.in_range("block_size", block_size, least, n, "[]")

    if learning_rate is None:
        learning_rate = 1 / (8 * n)
    if gamma is None:
        gamma = (
            (n / scale**2) ** (1 / 3) if mu is None else n ** (3 / 7) * mu ** (2 / 7)
        )
    checks.in_range("learning_rate * gamma", learning_rate * gamma, 0, 1, "(]")
    radius = (
        jnp.asarray((scale / float(n) ** 2) ** (1 / 3), dtype) if mu is None else None
    )
    return Settings(
        jnp.asarray(learning_rate, dtype), jnp.asarray(gamma, dtype), radius, block_size
    )

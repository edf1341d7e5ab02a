"""Branches that stay branches under `vmap`."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxopt_suite._kernels import vary_like


@jax.custom_batching.custom_vmap
def anywhere(flag: Array) -> Array:
    """Under `vmap`, whether the flag is set for any sample, not batched.

    A loop on such a condition keeps its counter unbatched and copies no state to hold
    finished samples still, and a `cond` on it stays a real branch. The body must itself
    leave a finished sample's result alone.
    """
    return flag


@anywhere.def_vmap
def _(size: int, batched: list[bool], flag: Array) -> tuple[Any, bool]:
    del size, batched
    return anywhere(flag.any()), False


def only_if(due: Array, fn: Callable[[], Any], otherwise: Any) -> Any:
    """Returns `fn()` if it is due. Under `vmap` it runs only if some sample is."""
    otherwise = vary_like(otherwise, otherwise, due)

    def run() -> Any:
        return jax.tree.map(lambda x, y: jnp.where(due, x, y), fn(), otherwise)

    return lax.cond(anywhere(due), run, lambda: otherwise)

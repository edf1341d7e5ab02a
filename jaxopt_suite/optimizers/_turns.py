"""Makes XLA's CPU backend work on a few leaves at a time."""

from typing import Any

import jax
import jax.core
import jax.numpy as jnp
from jax import Array

# So many leaves are in progress at once, so that serial operations still overlap.
_AT_ONCE = 2


class Turns:
    """Lets a leaf's step wait for an earlier leaf's, by a flag that is always false.

    The backend schedules breadth first, and drops an `optimization_barrier` before it
    does. So it would hold the temporary arrays of all leaves at once: more bytes than
    the model has, mapped anew at each step. It is off on a mesh, where the flag would
    have to travel.
    """

    def __init__(self) -> None:
        self._results: list[Array] = []

    def flag(self) -> Array | None:
        """Returns the flag for the next leaf to pass to `after`."""
        if len(self._results) < _AT_ONCE:
            return None
        result = self._results[-_AT_ONCE]
        return abs(result[(0,) * result.ndim]) < -1  # XLA would see through `< 0`

    def finish(self, result: Array) -> None:
        """Takes the last large array of a leaf's step."""
        traced = isinstance(result, jax.core.Tracer)
        alone = jax.typeof(result).sharding.mesh.empty
        if traced and alone and jax.default_backend() == "cpu":
            self._results.append(result)


def after(flag: Array | None, x: Any) -> Any:
    """Returns x, once the flag is known."""
    return x if flag is None else jnp.where(flag, 0, x)

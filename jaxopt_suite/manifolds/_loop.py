"""The inner loops' form."""

from collections.abc import Callable
from typing import TypeVar

import jax.numpy as jnp
from jax import Array, lax

from jaxopt_suite._kernels import vary_like

State = TypeVar("State")


def run(
    step_fn: Callable[[State], State],
    go_on_fn: Callable[[State], Array],
    state: State,
    max_steps: int,
) -> State:
    """Steps while a condition holds, up to a limit."""
    return lax.while_loop(
        lambda carry: go_on_fn(carry[0]) & (carry[1] < max_steps),
        lambda carry: (step_fn(carry[0]), carry[1] + 1),
        vary_like((state, jnp.int32(0)), state),
    )[0]

"""What a transformation must know of optax's wrappers, around it and inside it."""

import inspect
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array


def refuse_accumulation(name: str, arguments: str, advice: str) -> None:
    """Refuses an `update` that `optax.MultiSteps` calls.

    That wrapper averages the gradients alone, and drops the inner state of all but the
    last micro-batch, so extra arguments can be neither averaged nor summed up. Its
    call looks like any other, and only the call stack shows it.
    """
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code is optax.MultiSteps.update.__code__:
            raise ValueError(
                f"{name} cannot run inside optax.MultiSteps, which would pass it the "
                f"{arguments} of the last micro-batch alone. {advice}"
            )
        frame = frame.f_back


def with_extra_args(optimizer: Any) -> optax.GradientTransformationExtraArgs:
    """As `optax.with_extra_args_support`, which would drop those of a `MultiSteps`."""
    if isinstance(optimizer, optax.MultiSteps):
        return optax.GradientTransformationExtraArgs(
            *optimizer.gradient_transformation()
        )
    return optax.with_extra_args_support(optimizer)


def _wrapper_states(state: Any) -> list[Any]:
    kinds = optax.MultiStepsState, optax.ApplyIfFiniteState
    nodes = jax.tree.leaves(state, is_leaf=lambda x: isinstance(x, kinds))
    found = [node for node in nodes if isinstance(node, kinds)]
    return found + [inner for node in found for inner in _wrapper_states(tuple(node))]


def held_back(updates: Any, before: Any, after: Any) -> Array | None:
    """Whether the updates are the zeros of `MultiSteps` or `apply_if_finite`.

    Returns None if the states before and after the call hold neither wrapper.
    """
    waiting = [
        new.gradient_step == old.gradient_step
        if isinstance(new, optax.MultiStepsState)
        else ~new.last_finite
        for old, new in zip(*map(_wrapper_states, (before, after)), strict=True)
    ]
    if not waiting:
        return None
    moved = jnp.array([(leaf != 0).any() for leaf in jax.tree.leaves(updates)])
    return jnp.array(waiting).any() & ~moved.any()

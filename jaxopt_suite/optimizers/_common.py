"""What transformations share: checks, masks, rates and dtypes that do not drift."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from jaxopt_suite._core import checks

Mask = Any | Callable[[optax.Params], Any] | None


def at_step(setting: optax.ScalarOrSchedule, count: Any) -> Any:
    """Returns a schedule's value, or the constant."""
    return setting(count) if callable(setting) else setting


def check_transformation(name: str, value: Any) -> None:
    """Accepts a transformation, or a wrapper such as `optax.MultiSteps`."""
    kinds = optax.GradientTransformation, optax.MultiSteps
    checks.instance(name, value, kinds, "an optax transformation")


def check_params(name: str, params: Any) -> None:
    """Refuses a call of `update` without the parameters."""
    if params is None:
        raise ValueError(f"{name} needs params: call update(grads, state, params).")


def map_with_params(
    name: str, fn: Callable[[Any, Any], Any], updates: optax.Updates, params: Any
) -> optax.Updates:
    """Maps over updates and their real parameters. A None update stays None."""
    check_params(name, params)

    def apply(path: Any, update: Any, param: Any) -> Any:
        if update is None:
            return None
        if jnp.iscomplexobj(param):
            raise TypeError(
                f"params must be real for {name}, got a complex leaf at "
                f"params{jax.tree_util.keystr(path)}."
            )
        return fn(update, param)

    return jax.tree.map_with_path(apply, updates, params, is_leaf=lambda x: x is None)


def masked(
    inner: optax.GradientTransformationExtraArgs, mask: Mask
) -> optax.GradientTransformationExtraArgs:
    """`optax.masked`, where None masks nothing and a label is not taken for true."""
    for leaf in jax.tree.leaves(mask):
        if isinstance(leaf, str) or getattr(leaf, "size", 1) != 1:
            found = repr(leaf) if isinstance(leaf, str) else f"shape {leaf.shape}"
            raise TypeError(f"mask must hold one boolean for a leaf, got {found}.")
    return inner if mask is None else optax.masked(inner, mask)


def _cast_like(tree: Any, reference: Any) -> Any:
    def cast(leaf: Any, like: Any) -> Any:
        if leaf is None or not hasattr(like, "dtype"):
            return leaf
        return jnp.asarray(leaf, like.dtype)

    return jax.tree.map(cast, tree, reference, is_leaf=lambda x: x is None)


def keeping_dtypes(
    inner: optax.GradientTransformation,
) -> optax.GradientTransformationExtraArgs:
    """Makes `update` return the state in the dtypes that `init` made.

    Optax's moments take the gradients' dtype, so float32 gradients would change the
    state of bfloat16 parameters at the first step, which `scan` and checkpoints refuse.
    """
    inner = optax.with_extra_args_support(inner)

    def update(
        updates: optax.Updates,
        state: optax.OptState,
        params: optax.Params | None = None,
        **extra_args: Any,
    ) -> tuple[optax.Updates, optax.OptState]:
        updates, new_state = inner.update(updates, state, params, **extra_args)
        return updates, _cast_like(new_state, state)

    return optax.GradientTransformationExtraArgs(inner.init, update)


def check_period(name: str, value: Any, least: int) -> None:
    """Accepts an integer that may be traced, as `inject_hyperparams` makes it."""
    if isinstance(value, jax.Array):
        checks.shape(name, checks.integer_array(name, value))
    else:
        checks.count(name, value, least)


def decayed_weights(
    weight_decay: optax.ScalarOrSchedule, mask: Mask
) -> optax.GradientTransformationExtraArgs:
    """`optax.add_decayed_weights`, which at a strength of 0 needs no parameters."""
    checks.scalar_or_schedule("weight_decay", weight_decay)
    decay = optax.add_decayed_weights(weight_decay)
    if isinstance(weight_decay, int | float) and weight_decay == 0:
        decay = optax.GradientTransformation(decay.init, optax.identity().update)
    return masked(optax.with_extra_args_support(decay), mask)


def scale_by_rate(
    learning_rate: optax.ScalarOrSchedule, name: str = "learning_rate"
) -> optax.GradientTransformation:
    """`optax.scale_by_learning_rate`, with the rate checked."""
    checks.scalar_or_schedule(name, learning_rate)
    return optax.scale_by_learning_rate(learning_rate)

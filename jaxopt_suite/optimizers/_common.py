"""What transformations share: checks, masks, rates, dtypes and maps over leaves."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.typing import DTypeLike

from jaxopt_suite._core import checks
from jaxopt_suite.optimizers._sharding import restructured
from jaxopt_suite.optimizers._wrappers import with_extra_args

Mask = Any | Callable[[optax.Params], Any] | None


def at_step(setting: optax.ScalarOrSchedule, count: Any) -> Any:
    """Returns a schedule's value, or the constant."""
    return setting(count) if callable(setting) else setting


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
    """`optax.tree.cast_like`, for states that also hold None or Python numbers."""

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
    inner = with_extra_args(inner)

    def update(
        updates: optax.Updates,
        state: optax.OptState,
        params: optax.Params | None = None,
        **extra_args: Any,
    ) -> tuple[optax.Updates, optax.OptState]:
        updates, new_state = inner.update(updates, state, params, **extra_args)
        return updates, _cast_like(new_state, state)

    return optax.GradientTransformationExtraArgs(inner.init, update)


def check_adam(b1: Any, b2: Any, eps: Any, prefix: str = "") -> None:
    """Accepts Adam's settings, whose names may have a prefix."""
    checks.scalar(f"{prefix}b1", b1, 0, 1)
    checks.scalar(f"{prefix}b2", b2, 0, 1)
    checks.scalar(f"{prefix}eps", eps)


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


def checked_dtype(name: str, dtype: DTypeLike | None) -> np.dtype | None:
    """Accepts None or a float dtype."""
    if dtype is None:
        return None
    try:
        found = np.dtype(dtype)
    except TypeError:
        found = None
    if found is None or not jnp.issubdtype(found, jnp.floating):
        raise TypeError(f"{name} must be a float dtype or None, got {dtype!r}.")
    return np.dtype(jax.dtypes.canonicalize_dtype(found))


def zeros(leaf: Any, dtype: np.dtype | None = None) -> Array:
    """Returns a moment's first value, sharded as the leaf is."""
    return jnp.zeros_like(leaf, state_dtype(leaf) if dtype is None else dtype)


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

    States and outputs may hold None in the place of a leaf. The last outputs are the
    new states.
    """
    leaves, structure = real_leaves("updates", tree)
    columns = (structure.flatten_up_to(restructured(x, tree)) for x in states)
    rows = [fn(*row) for row in zip(leaves, plans, *columns, strict=True)]
    trees = [structure.unflatten([row[i] for row in rows]) for i in range(outputs)]
    first = outputs - len(states)
    return [*trees[:first], *map(restructured, trees[first:], states)]


def adam_step(
    gradient: Array, mu: Array, nu: Array, count: Array, b1: Any, b2: Any, eps: Any
) -> tuple[Array, Array, Array]:
    """Returns Adam's direction and moments at step `count`, which starts at 1."""
    gradient, count, b1, b2, eps = (
        jnp.asarray(x, nu.dtype) for x in (gradient, count, b1, b2, eps)
    )
    mean = b1 * mu.astype(nu.dtype) + (1 - b1) * gradient
    nu = b2 * nu + (1 - b2) * gradient**2
    root = jnp.sqrt(nu / (1 - b2**count)) + eps
    direction = mean / (1 - b1**count) / jnp.where(root == 0, 1, root)
    return direction, mean.astype(mu.dtype), nu


def state_bytes(optimizer: optax.GradientTransformation, params: Any) -> int:
    """Returns the size of any optimizer's state, without allocating it.

    Args:
        optimizer: An optax transformation.
        params: The parameters, or their `jax.ShapeDtypeStruct` objects.

    Returns:
        The number of bytes, on one worker. A step's temporary arrays are not counted.

    Examples:
        >>> import jax
        >>> import optax
        >>> from jaxopt_suite import optimizers
        >>> params = jax.ShapeDtypeStruct((2048, 1024), "float32")
        >>> optimizers.state_bytes(optax.adam(1e-3), params)
        16777220
        >>> optimizers.state_bytes(optimizers.dct_adamw(1e-3, rank=256), params)
        4195332
    """
    checks.optimizer("optimizer", optimizer)
    state = jax.eval_shape(optimizer.init, params)
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(state))

"""Steps of an optax optimizer: one, one that is skipped if not finite, and a scan."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from jaxopt_suite._kernels import vary_like
from jaxopt_suite._numerics._finite import all_finite


def apply_gradients(
    optimizer: optax.GradientTransformation, params: Any, state: Any, grads: Any
) -> tuple[Any, Any]:
    """Returns the parameters and the optimizer's state after one step."""
    updates, state = optimizer.update(grads, state, params)
    return optax.apply_updates(params, updates), state


def apply_finite_gradients(
    optimizer: optax.GradientTransformation,
    params: Any,
    state: Any,
    loss: Array,
    grads: Any,
) -> tuple[Any, Any, Array]:
    """Steps if the loss and the gradients are finite. Otherwise the loss is NaN."""
    finite = all_finite(loss, grads)
    params, state = jax.tree.map(
        lambda new, old: jnp.where(finite, new, old).astype(jnp.result_type(old)),
        apply_gradients(optimizer, params, state, grads),
        (params, state),
    )
    return params, state, jnp.where(finite, loss, jnp.nan)


def descend(
    loss_fn: Callable[[Any, Any], Array],
    optimizer: optax.GradientTransformation,
    params: Any,
    batches: Any,
    *like: Any,
    state: Any = None,
) -> tuple[Any, Any]:
    """Takes a step on `loss_fn(params, batch)` for each batch, in one `scan`.

    Args:
        loss_fn: Returns a scalar.
        optimizer: Any optax optimizer.
        params: A pytree of float arrays.
        batches: A pytree with a leading axis of steps, such as keys or row numbers.
        *like: What the loss and the optimizer close over, for `vary_like`.
        state: The optimizer's, to go on from. By default it starts anew.

    Returns:
        The last parameters, and the optimizer's state.
    """

    def step(carry: tuple[Any, Any], batch: Any) -> tuple[tuple[Any, Any], None]:
        params, state = carry
        grads = jax.grad(loss_fn)(params, batch)
        return apply_gradients(optimizer, params, state, grads), None

    start = params, optimizer.init(params) if state is None else state
    inputs = eqx.filter((start, batches, like), eqx.is_array)
    return lax.scan(step, vary_like(start, inputs), batches)[0]

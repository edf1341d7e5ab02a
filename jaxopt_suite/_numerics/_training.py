"""The training loop: steps of an optax optimizer on a sequence of batches."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from jaxopt_suite._core import Progress, scan, value_and_grad
from jaxopt_suite._numerics._norms import all_finite


class Descent(NamedTuple):
    """Where `descend` ended. `losses` and `aux` are those before each step."""

    params: Any
    state: Any
    losses: Array
    aux: Any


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
    loss_fn: Callable[[Any, Any], Any],
    optimizer: optax.GradientTransformation,
    params: Any,
    batches: Any,
    *,
    state: Any = None,
    has_aux: bool = False,
    has_grad: bool = False,
    sample_fn: Callable[[Any, Any], Any] = lambda params, batch: batch,
    skip_non_finite: bool = False,
    progress: str | None = None,
    shown: str | None = None,
) -> Descent:
    """Takes a step on `loss_fn(params, batch)` for each batch, in one `scan`.

    Args:
        loss_fn: Returns a scalar, or with `has_aux` a pair of that and a pytree.
        optimizer: Any optax optimizer.
        params: A pytree of float arrays.
        batches: A pytree with a leading axis of steps, such as keys or row numbers.
        state: The optimizer's, to go on from. By default it starts anew.
        has_aux: As in `jax.value_and_grad`.
        has_grad: Whether `loss_fn` also returns its gradient, as one that has been
            through `jax.value_and_grad` does.
        sample_fn: Makes the batch from the parameters and an entry of `batches`. It is
            not differentiated, as on-policy methods need.
        skip_non_finite: Whether to skip a step whose loss or gradient is not finite.
            Its loss is then NaN.
        progress: The label of a progress bar, or None for no bar.
        shown: The key of the auxiliary output that the bar shows in place of the loss.
    """
    num_steps = len(jax.tree.leaves(batches)[0])
    bar = Progress(progress, num_steps) if progress and num_steps else None
    gradient_fn = loss_fn if has_grad else value_and_grad(loss_fn, has_aux=has_aux)

    def step(carry: tuple[Any, Any, Array], batch: Any) -> tuple[Any, Any]:
        params, state, count = carry
        value, grads = gradient_fn(params, sample_fn(params, batch))
        loss, aux = value if has_aux else (value, None)
        if skip_non_finite:
            params, state, loss = apply_finite_gradients(
                optimizer, params, state, loss, grads
            )
        else:
            params, state = apply_gradients(optimizer, params, state, grads)
        if bar:
            bar.update(count + 1, aux[shown] if aux and shown else loss)
        return (params, state, count + 1), (loss, aux)

    start = params, optimizer.init(params) if state is None else state, jnp.int32(0)
    (params, state, count), (losses, aux) = scan(step, start, batches)
    if bar:
        bar.close(count, (aux[shown] if shown else losses)[-1])
    return Descent(params, state, losses, aux)

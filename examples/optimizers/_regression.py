"""Full-batch training on half the sum of squared residuals."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import optax
from jax import Array


def trainer(
    optimizer: optax.GradientTransformation,
    residual_fn: Callable[..., Array],
    record_fn: Callable[..., Any],
    steps: int,
) -> Callable[..., Any]:
    """Returns `train(params, *args)`, which gives a record before each step.

    Both functions are called with the parameters and `args`.
    """
    update = optax.with_extra_args_support(optimizer).update

    @jax.jit
    def train(params: Any, *args: Any) -> Any:
        def residuals(params: Any) -> Array:
            return residual_fn(params, *args)

        def step(carry: Any, _: None) -> tuple[Any, Any]:
            params, state = carry
            grads = jax.grad(lambda x: (residuals(x) ** 2).sum() / 2)(params)
            updates, state = update(grads, state, params, residual_fn=residuals)
            record = record_fn(params, *args)
            return (optax.apply_updates(params, updates), state), record

        return jax.lax.scan(step, (params, optimizer.init(params)), length=steps)[1]

    return lambda *args: jax.tree.map(np.asarray, train(*args))

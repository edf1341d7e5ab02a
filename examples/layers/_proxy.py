"""What the examples share: training a network on an objective, with no labels."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import optax
from jax import Array
from tqdm import tqdm


def train(
    model: Any,
    loss_fn: Callable[[Any, Array], Array],
    draw_fn: Callable[[Array], Array],
    *,
    num_steps: int,
    learning_rate: float,
    batch_size: int = 128,
    label: str = "training",
) -> Any:
    """Minimises the mean of `loss_fn(model, context)` over fresh contexts."""
    optimizer = optax.adamw(optax.cosine_decay_schedule(learning_rate, num_steps))

    @eqx.filter_jit
    def step(model: Any, state: Any, key: Array) -> tuple[Any, Any, Array]:
        contexts = jax.vmap(draw_fn)(jax.random.split(key, batch_size))
        loss, grads = eqx.filter_value_and_grad(
            lambda model: jax.vmap(lambda x: loss_fn(model, x))(contexts).mean()
        )(model)
        params = eqx.filter(model, eqx.is_inexact_array)
        updates, state = optimizer.update(grads, state, params)
        return eqx.apply_updates(model, updates), state, loss

    state = optimizer.init(eqx.filter(model, eqx.is_inexact_array))
    bar = tqdm(
        jax.random.split(jax.random.key(1), num_steps), desc=label, total=num_steps
    )
    for key in bar:
        model, state, loss = step(model, state, key)
        bar.set_postfix_str(f"loss={float(loss):.4g}", refresh=False)
    return model

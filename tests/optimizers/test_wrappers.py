"""Optax's wrappers inside ours. Row T1 of the contract has ours inside optax's."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from jaxopt_suite import optimizers
from tests.support import assert_close

SGD = optax.sgd(0.1)


@pytest.mark.parametrize(
    ("inner", "first"),
    [
        (optax.chain(optax.clip(9.0), optax.MultiSteps(SGD, 2)), 1.0),
        (optax.apply_if_finite(SGD, 3), np.nan),
    ],
)
def test_nothing_decays_in_a_step_that_is_held_back(inner, first):
    rate = optax.linear_schedule(0.1, 0.0, 1)
    optimizer = optimizers.with_cautious_weight_decay(inner, rate, 0.5)
    update, params = jax.jit(optimizer.update), jnp.float32(2)
    held, state = update(jnp.float32(first), optimizer.init(params), params)
    assert held == 0
    assert_close(update(jnp.float32(1), state, params)[0], -0.2)


def test_amortized_weights_learn_once_for_each_accumulated_step():
    def losses(x):
        return jnp.exp(x * jnp.array([1.0, 3.0]))

    def train(inner, steps):
        optimizer = optimizers.dto_amortized(inner)

        def step(carry, _):
            x, state = carry
            grads = jax.grad(lambda x: optimizers.dto_weighted_loss(losses(x), state))(
                x
            )
            extra = {"values": losses(x), "value_fn": losses}
            updates, state = optimizer.update(grads, state, x, **extra)
            return (x + updates, state), None

        start = jnp.zeros(2), optimizer.init(jnp.zeros(2))
        (x, state), _ = jax.lax.scan(step, start, length=steps)
        return x, state.logits

    assert_close(train(optax.MultiSteps(SGD, 2), 6), train(SGD, 3))


def test_a_wrapper_of_ours_does_not_hide_accumulation_from_a_method():
    accumulating = optax.MultiSteps(optimizers.scrapl(0.1, 2), 2)
    optimizer = optimizers.switch_optimizer(accumulating, SGD, 4)
    with pytest.raises(ValueError, match=r"SCRAPL cannot run inside optax\.MultiSteps"):
        jax.eval_shape(lambda x: optimizer.update(x, optimizer.init(x), path=0), 1.0)

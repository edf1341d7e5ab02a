"""A network that ends in a projection, trained by the library's own optimizers.

It shares a demand among three plants with quadratic costs. The best shares are in
inverse proportion to the prices, until the cheapest plant reaches its limit.
"""

import chex
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from jaxopt_suite import distributed, layers, optimizers, sets
from tests.support import assert_close, take

PRICES = np.array([1, 2, 4], "f4")
DEMANDS = np.linspace(0.5, 1.5, 8, dtype="f4")[:, None]
LIMIT = 0.7
CHEAPEST = np.minimum(4 / 7 * DEMANDS, LIMIT)
BEST = np.hstack([CHEAPEST, (DEMANDS - CHEAPEST) * [2 / 3, 1 / 3]])
LEAST = np.mean(BEST**2 @ PRICES)
STEPS = 150


class Dispatcher(eqx.Module):
    network: eqx.nn.MLP
    projection: layers.ProjectionLayer

    def __init__(self, key):
        self.network = eqx.nn.MLP(1, 3, 8, 2, jnp.tanh, key=key)
        self.projection = layers.ProjectionLayer(
            {
                "balance": sets.Equality(np.ones((1, 3)), 1.0),
                "limits": sets.Box(upper=LIMIT),
            }
        )

    def __call__(self, demand):
        return self.projection(self.network(demand), {"balance": {"b": demand}})


@pytest.fixture(scope="module")
def model():
    return Dispatcher(jax.random.key(0))


def cost_fn(model):
    rest = eqx.filter(model, eqx.is_inexact_array, inverse=True)

    def cost(params, demands):
        return (jax.vmap(eqx.combine(params, rest))(demands) ** 2 @ PRICES).mean()

    return cost


def train(model, params, peak_rate):
    rate = optax.cosine_decay_schedule(peak_rate, STEPS)
    trion = optimizers.trion(rate, rank=2)
    optimizer = optimizers.with_cautious_weight_decay(trion, rate, 0.1)

    def step(carry, _):
        params, state = carry
        cost, grads = jax.value_and_grad(cost_fn(model))(params, DEMANDS)
        updates, state = optimizer.update(grads, state, params)
        return (optax.apply_updates(params, updates), state), cost

    (params, _), costs = jax.lax.scan(
        step, (params, optimizer.init(params)), length=STEPS
    )
    return params, costs


def assert_feasible_and_optimal(params, model):
    trained = eqx.combine(params, model)
    power = np.asarray(eqx.filter_jit(eqx.filter_vmap(trained))(DEMANDS))
    assert_close(power.sum(1), DEMANDS[:, 0], 1e-4)
    assert power.max() <= LIMIT + 1e-4
    assert np.mean(power**2 @ PRICES) == pytest.approx(LEAST, rel=0.01)
    arrays = (eqx.filter(x.projection, eqx.is_array) for x in (trained, model))
    chex.assert_trees_all_equal(*arrays)


def test_trion_with_cautious_decay_in_one_scan(model):
    start = eqx.filter(model, eqx.is_inexact_array)
    params, costs = jax.jit(lambda x: train(model, x, 0.03))(start)
    assert costs[0] > 1.1 * LEAST
    assert_feasible_and_optimal(params, model)


def test_demo_with_cautious_decay_on_two_devices(model):
    optimizer = optax.chain(
        optimizers.scale_by_demo(top_k=8, axis_name="workers"),
        optax.scale_by_sign(),
        optimizers.add_cautious_decayed_weights(0.1),
        optax.scale_by_learning_rate(optax.cosine_decay_schedule(0.02, STEPS)),
    )
    trainer = distributed.demo_data_parallel(cost_fn(model), optimizer, num_workers=2)
    params, state = trainer.init(eqx.filter(model, eqx.is_inexact_array))
    batch = trainer.shard(DEMANDS)
    assert len(batch.devices()) == 2
    for _ in range(STEPS):
        params, state, _ = jax.block_until_ready(trainer.step(params, state, batch))
    assert_feasible_and_optimal(jax.device_get(params), model)


def test_one_vmap_over_seeds_and_learning_rates_of_a_whole_run(model):
    def run(seed, rate):
        network = eqx.nn.MLP(1, 3, 8, 2, jnp.tanh, key=jax.random.key(seed))
        fresh = eqx.tree_at(lambda x: x.network, model, network)
        return train(model, eqx.filter(fresh, eqx.is_inexact_array), rate)

    seeds, rates = np.array([1, 1, 2, 2]), np.array([0, 0.03, 0, 0.03], "f4")
    params, costs = jax.jit(jax.vmap(run))(seeds, rates)
    np.testing.assert_array_equal(costs[::2, 0], costs[::2, -1])
    np.testing.assert_array_equal(costs[::2, 0], costs[1::2, 0])
    assert costs[0, 0] != costs[2, 0]
    for i in (1, 3):
        assert_feasible_and_optimal(take(params, i), model)

"""Runs one call of each kind on the installed package, with no extras."""

import jax
import jax.numpy as jnp
import numpy as np

import jaxopt_suite
from jaxopt_suite import dp, optimizers

jax.config.update("jax_num_cpu_devices", 2)
jaxopt_suite.show_config()
for name in jaxopt_suite.__all__:  # every package imports
    getattr(jaxopt_suite, name)

place = jnp.arange(4.0)
distances = abs(place[:, None] - place)
demands = jnp.array([[0, 1, 1, 1], [0, 3, 2, 2]])
mesh = jax.sharding.Mesh(np.array(jax.devices("cpu")), ("devices",))
spec = jax.sharding.PartitionSpec("devices")
for backend in ("native", "jax"):

    def cost(demands: jax.Array, distances: jax.Array = distances) -> jax.Array:
        """Splits the tour 1, 2, 3."""
        return dp.split([1, 2, 3], demands, distances, 4, backend=backend).cost  # noqa: B023

    sharded = jax.jit(jax.shard_map(cost, mesh=mesh, in_specs=spec, out_specs=spec))
    assert sharded(demands).tolist() == jax.vmap(cost)(demands).tolist() == [6, 8]
    assert jax.grad(cost, 1)(demands[0], distances).sum() == 4
    assert dp.minplus_matmul([0, 1], [[5], [2]], backend=backend) == 3
    customer = {"max_level": 4, "initial_level": 0, "holding_cost": 1}
    plan = dp.inventory_reinsertion(
        [3], [[2]], [[4]], stockout_cost=9, **customer, backend=backend
    )
    assert plan.cost == 3

assert dp.saa_evaluate(cost, demands, devices=jax.devices("cpu")).mean == 7

key = jax.random.key(0)
assert dp.optimize_tour(demands, distances, 4, key=key, max_steps=9).check().value == 7

optimizer = optimizers.adamw_cwd(0.1, weight_decay=0.5)
params = jnp.array([2.0, -2.0])
updates, _ = jax.jit(optimizer.update)(jnp.ones(2), optimizer.init(params), params)
np.testing.assert_allclose(updates, [-0.2, -0.1], 1e-4)
print("The smoke test passed.")

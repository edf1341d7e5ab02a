"""Runs one call of each kind on the installed package, and on each extra."""

import importlib.util

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse

import jaxopt_suite
from jaxopt_suite import distributed, dp, optimizers, qp, solvers, transport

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

assert distributed.Network.random(6, 0.5, key=key).num_nodes == 6
found = qp.solve_qp(scipy.sparse.eye_array(2), np.ones(2), lb=-0.5)
np.testing.assert_allclose(found.check().x, [-0.5, -0.5])
found = solvers.regularized_newton(lambda x: jnp.cosh(x - 1).sum(), params)
np.testing.assert_allclose(found.check().x, [1, 1], 1e-3)


def total(q: jax.Array) -> jax.Array:
    """Sums a projection onto the positive orthant."""
    return qp.solve_qp(jnp.eye(2), -q, lb=0).x.sum()


with jax.set_mesh(jax.make_mesh((2,), ("devices",))):
    batch = jax.device_put(np.array([[1, -1], [2, 3]], np.float32), spec)
    assert jax.jit(jax.vmap(jax.grad(total)))(batch).tolist() == [[1, 0], [1, 1]]

if importlib.util.find_spec("ot"):
    assert transport.exact_wp(place[:, None], place[:, None] + 2, p=1).value == 2
if importlib.util.find_spec("cvxpy"):
    import cvxpy as cp

    x, target = cp.Variable(2), cp.Parameter(2)
    nearest = cp.Problem(cp.Minimize(cp.sum_squares(x - target)), [x >= 0])
    layer = jaxopt_suite.layers.CvxpyLayer(nearest, [target], [x])
    np.testing.assert_allclose(layer(params)[0], [2, 0], atol=1e-6)
if importlib.util.find_spec("matplotlib"):
    assert jaxopt_suite.plot.cost_distribution(place).lines
print("The smoke test passed.")

import jax
import jax.numpy as jnp
import lineax as lx
import numpy as np
import pytest
from jax.sharding import PartitionSpec

from jaxopt_suite._core import envelope, implicit_root, linear_solve
from tests.core.newton import newton
from tests.support import assert_close, two_devices

SOLVERS = {
    "default": None,
    "cholesky": lx.Cholesky(),
    "lu": lx.LU(),
    "cg": lx.CG(1e-6, 1e-6),
}


def system(seed):
    rng = np.random.default_rng(seed)
    return rng.normal(size=(3, 3)).astype("f4"), rng.normal(size=3).astype("f4")


def losses(solver):
    def ours(root, b):
        matrix = root @ root.T + jnp.eye(3)
        return (
            linear_solve(
                lambda x: matrix @ x, b, linear_solver=solver, definite=True
            ).sum()
            ** 2
        )

    def dense(root, b):
        return jnp.linalg.solve(root @ root.T + jnp.eye(3), b).sum() ** 2

    return ours, dense


@pytest.mark.parametrize("name", SOLVERS)
def test_linear_solves_to_second_order(name):
    found, expected = (
        jax.jit(jax.hessian(f, (0, 1)))(*system(0)) for f in losses(SOLVERS[name])
    )
    assert_close(found, expected, 1e-3)


@pytest.mark.parametrize("name", ["default", "cholesky"])
def test_linear_solves_under_shard_map(name):
    ours, dense = (jax.vmap(jax.grad(f)) for f in losses(SOLVERS[name]))
    data = [np.stack(x) for x in zip(system(0), system(1), strict=True)]
    spec = PartitionSpec("devices")
    sharded = jax.shard_map(ours, mesh=two_devices(), in_specs=spec, out_specs=spec)
    assert_close(jax.jit(sharded)(*data), dense(*data), 1e-4)


@pytest.mark.parametrize("name", SOLVERS)
def test_a_singular_system_never_raises(name):
    def loss(b, weight):
        options = {"linear_solver": SOLVERS[name], "definite": True}
        return jnp.where(weight, linear_solve(lambda x: 0 * x, b, **options).sum(), 0)

    gradient = jax.jit(jax.grad(loss))
    assert not np.isfinite(gradient(jnp.ones(2), True)).any()
    assert not gradient(jnp.ones(2), False).any()


def test_a_root_and_an_optimal_value_reach_closed_over_values():
    def solve(a):  # exp(x) - a x is least at log a
        def f(x):
            return jnp.exp(x["x"]) - a * x["x"]

        x = implicit_root(jax.grad(f), {"x": jax.lax.stop_gradient(jnp.log(a))})
        return jnp.stack([x["x"], envelope(f, x)])

    def exact(a):
        return jnp.stack([jnp.log(a), a - a * jnp.log(a)])

    points = jnp.array([0.5, 3.0])
    for transform in (jax.jacrev, jax.hessian, lambda f: jax.jacrev(jax.jacrev(f))):
        found, expected = (
            jax.jit(jax.vmap(transform(f)))(points) for f in (solve, exact)
        )
        assert_close(found, expected)


def test_an_argument_may_be_replicated_under_shard_map():
    def total(scale, centres):
        found = newton(
            lambda x, scale, c: (scale * x - c) @ (scale * x - c),
            0 * centres,
            args=(scale, centres),
        )
        return jax.lax.psum(found.x.sum() + found.value, "devices")

    spec = jax.sharding.PartitionSpec
    sharded = jax.shard_map(
        total, mesh=two_devices(), in_specs=(spec(), spec("devices")), out_specs=spec()
    )
    found = jax.jit(jax.value_and_grad(sharded))(np.float32(2), np.array([1.0, 3.0]))
    np.testing.assert_allclose(found, (2, -1), 1e-6)

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxopt_suite import solvers
from tests.support import two_devices

MATRIX = np.random.default_rng(0).normal(size=(6, 3)).astype("f")


def by_marquardt(y):
    return solvers.least_squares_lm(lambda x: MATRIX @ x - y, jnp.zeros(3), method="cg")


def by_newton(y):
    return solvers.regularized_newton(
        lambda x: ((MATRIX @ x - y) ** 2).sum(), jnp.zeros(3), method="cg"
    )


@pytest.mark.parametrize("fit", [by_marquardt, by_newton])
def test_gradients_by_conjugate_gradients_under_shard_map(fit):
    spec = jax.sharding.PartitionSpec("devices")
    sharded = jax.shard_map(
        lambda y: fit(y).x, mesh=two_devices(), in_specs=spec, out_specs=spec
    )
    found = jax.jit(jax.grad(lambda y: sharded(y).sum()))(np.arange(12.0) ** 2)
    expected = np.tile(np.linalg.pinv(MATRIX).sum(0), 2)
    np.testing.assert_allclose(found, expected, atol=1e-4)

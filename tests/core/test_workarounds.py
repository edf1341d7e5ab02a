"""Each test shows a fault of another library. Once it fails, delete the workaround."""

import jax
import jax.numpy as jnp
import lineax as lx
import numpy as np
import optax
import pytest
from jax import lax
from jax.sharding import PartitionSpec

from jaxopt_suite._core import custom_linear_solve, keep_rule, reduce_together, unfused
from tests.support import ROOT, two_devices

# The workarounds stay while the oldest supported jax needs them.
pytestmark = pytest.mark.skipif(jax.__version_info__ >= (0, 11), reason="a newer jax")


def on_each_device(fn):
    spec = PartitionSpec("devices")
    sharded = jax.shard_map(fn, mesh=two_devices(), in_specs=spec, out_specs=spec)
    return jax.eval_shape(sharded, jnp.ones((4, 2)))


def test_keep_rule_a_scan_drops_a_custom_jvp_at_second_order():
    def curvature(wrap):
        square = jax.custom_jvp(lambda x: lax.stop_gradient(x) ** 2)
        square.defjvp(lambda x, dx: (wrap(square)(*x), 2 * x[0] * dx[0]))

        def loss(x):
            return lax.map(lambda x: wrap(square)(x) ** 2, jnp.stack([x, x])).mean()

        return jax.grad(jax.grad(loss))(1.0)

    assert curvature(keep_rule) == 12
    assert curvature(lambda fn: fn) != 12


def test_lapack_the_oldest_supported_jax_is_one_that_deadlocks():
    """The deadlock comes by chance, so try a newer version by hand."""
    assert '"jax>=0.10.2"' in (ROOT / "pyproject.toml").read_text()


def test_unfused_xla_recomputes_a_vector_inside_a_gather():
    def fused(wrap):
        gather = jax.jit(lambda x, i: wrap((jnp.exp(x),))[0][i])
        text = gather.lower(jnp.ones(9), jnp.arange(99)).compile().as_text()
        return any("exponential(" in x and "gather(" in x for x in text.split("\n\n"))

    assert fused(lax.optimization_barrier)
    assert not fused(unfused)


def test_reduce_together_a_long_max_skips_nan():
    x = jnp.asarray(np.where(np.eye(8, 8192, 4000), np.nan, 1))
    assert np.isnan(reduce_together((lax.max, lax.min), (x, x), 1)[0]).all()
    assert not np.isnan(x.max(1)).all()


def test_lineax_solve_linear_solve_raises_under_grad_despite_throw_false():
    def total(matrix):
        operator = lx.MatrixLinearOperator(matrix)
        return lx.linear_solve(operator, jnp.ones(2), lx.LU(), throw=False).value.sum()

    with pytest.raises(Exception, match="linear solver"):
        jax.block_until_ready(jax.grad(total)(jnp.zeros((2, 2))))


def test_assignment_optax_s_hungarian_algorithm_fails_under_shard_map():
    with pytest.raises(TypeError, match="varying"):
        on_each_device(lambda x: optax.assignment.hungarian_algorithm(x)[1])


def test_custom_linear_solve_casts_a_shared_matrix_twice():
    def lower(solver):
        def solve(b):
            scale = jnp.arange(1.0, 3)
            return solver(lambda x: scale * x, b, lambda _, b: b / scale)

        spec = PartitionSpec("devices")
        fn = jax.shard_map(solve, mesh=two_devices(), in_specs=spec, out_specs=spec)
        return jax.jit(fn)(jnp.ones((4, 2)))

    np.testing.assert_array_equal(lower(custom_linear_solve)[0], [1, 0.5])
    with pytest.raises(ValueError, match="pvary"):
        lower(lax.custom_linear_solve)

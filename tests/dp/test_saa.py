import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.stats

from jaxopt_suite import dp


def test_equals_scipy():
    costs, baseline = np.random.default_rng(0).normal(5, 2, (2, 3, 50))
    estimate = dp.saa_estimate(costs, baseline=baseline)
    mean, error = (costs - baseline).mean(1), scipy.stats.sem(costs - baseline, 1)
    np.testing.assert_allclose(estimate.mean, mean, atol=1e-6)
    np.testing.assert_allclose(estimate.standard_error, error, 1e-5)
    expected = scipy.stats.norm.interval(0.9, mean, error)
    np.testing.assert_allclose(estimate.interval(0.9), expected, atol=1e-5)


def test_float32_suffices_for_millions_of_large_costs():
    costs = np.random.default_rng(0).normal(1e6, 1, 3_000_000).astype("f4")
    estimate = dp.saa_estimate(costs)
    assert estimate.mean == np.float32(costs.mean(dtype=float))
    assert estimate.standard_error == pytest.approx(
        scipy.stats.sem(costs.astype(float)), 1e-4
    )


def test_too_few_or_infinite_costs():
    costs = np.array([[1.0, np.inf], [1.0, 3.0], [1.0, 3.0], [2.0, 2.0]])
    where = np.array([[1, 1], [1, 0], [0, 0], [1, 1]], bool)
    estimate = dp.saa_estimate(costs, mask=where)
    np.testing.assert_array_equal(estimate.mean, [np.inf, 1, np.nan, 2])
    np.testing.assert_array_equal(estimate.standard_error, [np.nan, np.nan, np.nan, 0])
    assert estimate.num_scenarios.tolist() == [2, 1, 0, 2]
    assert np.isfinite(
        jax.grad(lambda x: dp.saa_estimate(x).standard_error)(jnp.ones(3))
    ).all()


def noisy(key, scale):
    return scale * jax.random.exponential(key, (2,))


def halved(key, scale):
    return noisy(key, scale)[0] / 2


@pytest.mark.parametrize("chunk_size", [1, 37, 5000])
def test_simulation_equals_the_stored_sample_whatever_the_chunks(chunk_size):
    key = jax.random.key(0)
    keys = jax.vmap(jax.random.fold_in, (None, 0))(key, jnp.arange(1001))
    costs = jax.vmap(noisy, (0, None))(keys, 3.0).T
    expected = dp.saa_estimate(costs, baseline=costs[0] / 2)
    found = dp.saa_simulate(
        noisy, 1001, key=key, args=(3.0,), baseline_fn=halved, chunk_size=chunk_size
    )
    assert found.num_scenarios.tolist() == [1001, 1001]
    np.testing.assert_allclose(found.mean, expected.mean, 1e-5)
    np.testing.assert_allclose(found.standard_error, expected.standard_error, 1e-5)


def test_memory_does_not_grow_with_the_scenarios_under_grad_either():
    def mean_cost(distances):
        def cost_fn(key):
            return dp.split(
                np.arange(1, 21), jax.random.uniform(key, (21,)), distances, 3
            ).cost

        return dp.saa_simulate(cost_fn, 10**9, key=jax.random.key(0)).mean

    compiled = jax.jit(jax.grad(mean_cost)).lower(jnp.ones((21, 21))).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 30e6


def test_progress_under_grad(capfd):
    def mean(scale):
        options = {"args": (scale,), "chunk_size": 100, "progress": True}
        return dp.saa_simulate(halved, 1000, key=jax.random.key(0), **options).mean

    value, slope = jax.value_and_grad(mean)(2.0)
    jax.effects_barrier()
    np.testing.assert_allclose(slope, value / 2, 1e-5)
    assert capfd.readouterr().err.count("\n") == 1


def test_the_bar_shows_the_first_of_several_costs(capsys):
    def cost_fn(key):
        return np.array([3.0, 100.0, -7.0])

    dp.saa_simulate(cost_fn, 8, key=jax.random.key(0), progress=True)
    jax.effects_barrier()
    last = capsys.readouterr().err.strip().split("\r")[-1]
    assert "first cost" in last
    assert last.endswith("value=3]")

import jax
import numpy as np
import pytest

from jaxopt_suite import Status, layers, sets


def test_a_large_float32_output_does_not_hide_an_empty_set():
    layer = layers.ProjectionLayer([sets.Equality([[1, 1, 1]], 1.0), sets.Box(0, 1)])
    directions = np.random.default_rng(0).normal(size=(16, 3))
    raw = np.concatenate([scale * directions for scale in (1, 1e3, 1e4)]).astype("f4")
    solve = jax.jit(jax.vmap(layer.solve, (0, None)))
    empty = solve(raw, {0: {"b": 4.0}})
    assert (empty.status == Status.INFEASIBLE).all()
    assert solve(raw, {0: {"b": 2.5}}).check().violation.max() < 2e-4


@pytest.fixture(scope="module")
def with_gradient():
    """x0 is in no row with the others. The last row is nearly the one before."""
    rows = np.float32([[0, 1, 1], [0, 1, -2], [0, 1, -2.002]])
    layer = layers.ProjectionLayer(
        [sets.Box(0, [1e7, 1e3, 1e3]), sets.Inequality(rows, upper=np.ones(3))]
    )

    @jax.jit
    def run(raw, upper, cotangent):
        y, pull_back = jax.vjp(lambda x: layer(x, {1: {"upper": upper}}), raw)
        return y, pull_back(cotangent)[0]

    return lambda *args: run(*map(np.float32, args))


def test_a_large_output_loosens_no_other(with_gradient):
    for raw, expected, slope in (
        ([1e5, 0, 1.35], [0, 1], [0, 0]),
        ([1e6, -3.9, -2.5], [0, 0], [0, 0]),
        ([1e6, 0.7, 0.9], [0.4, 0.6], [-1, 1]),
    ):
        y, gradient = with_gradient(raw, [1, 0.2, 9], [1e6, 1, 3])
        np.testing.assert_allclose(y, [raw[0], *expected], 1e-6, 2e-5)
        np.testing.assert_allclose(gradient, [1e6, *slope], 1e-6, 1e-4)


def test_a_vertex_of_nearly_parallel_rows_has_no_slope(with_gradient):
    # The two rows meet at (3, 1), and raw lies between their normals.
    y, gradient = with_gradient([1, 203, -399.2], [99, 1, 0.998], [0, 1, 3])
    np.testing.assert_allclose(y, [1, 3, 1], atol=2e-3)
    np.testing.assert_allclose(gradient, 0, atol=2e-3)


def test_a_plain_call_that_runs_out_of_steps_gives_nan():
    constraints = sets.Simplex(), sets.Box(0, 0.4)
    layer, raw = layers.ProjectionLayer(constraints, max_steps=2), np.arange(4.0)
    found, output = jax.jit(lambda x: (layer.solve(x), layer(x)))(raw)
    assert found.status == Status.MAX_STEPS
    assert np.isfinite(found.x).all()
    assert np.isnan(output).all()

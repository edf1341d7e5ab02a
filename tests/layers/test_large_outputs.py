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


def test_large_flows_do_not_empty_a_network_with_a_saturated_cut():
    """Nodes 0 to 2 must export all that their small arcs to nodes 3 to 5 can carry."""
    inside = [(0, 1), (1, 2), (2, 0), (3, 4), (4, 5), (5, 3)]
    tails, heads = np.transpose([(0, 3), (1, 4), (2, 5), *inside])
    incidence = np.eye(6)[:, tails] - np.eye(6)[:, heads]
    layer = layers.ProjectionLayer([sets.Equality(incidence, 0.0), sets.Box(0, 1)])
    rng = np.random.default_rng(0)
    capacity = rng.integers(1, 9, (64, 9)) * np.repeat([1, 1000], [3, 6])
    flow = np.where(np.arange(9) < 3, capacity, rng.integers(0, capacity))
    raw, supply = rng.normal(size=(64, 9)).astype("f4"), flow @ incidence.T
    solve = jax.jit(jax.vmap(layer.solve))

    def run(supply):
        return solve(raw, {0: {"b": np.float32(supply)}, 1: {"upper": capacity}})

    # Only the circulation in each triangle is free.
    rings, limits = flow[:, 3:].reshape(64, 2, 3), capacity[:, 3:].reshape(64, 2, 3)
    turn = (raw[:, 3:].reshape(64, 2, 3) - rings).mean(-1)
    turn = np.clip(turn, -rings.min(-1), (limits - rings).min(-1))
    found = run(supply).check()
    expected = np.hstack([flow[:, :3], (rings + turn[..., None]).reshape(64, 6)])
    rounding = 8 * np.finfo("f4").eps * 2 * capacity.max()  # of a node's balance
    np.testing.assert_allclose(found.x, expected, rtol=0, atol=rounding)
    assert (found.x <= capacity * (1 + 1e-5)).all()
    assert (run(supply + incidence[:, 0]).status == Status.INFEASIBLE).all()


@pytest.mark.parametrize("curved", [False, True])
def test_a_far_entry_on_its_bound_does_not_move_others_through_an_equality(curved):
    row = np.array([1.0, 2, 3])
    constraints = [sets.Equality([[*row, 1]], 3), sets.Box(0, 1)]
    layer = layers.ProjectionLayer(constraints + curved * [sets.L2Ball(2.0)])
    near = np.random.default_rng(0).uniform(0.3, 0.7, (40, 3))
    far = -(10.0 ** (3 + np.arange(40) % 4))
    found = jax.vmap(layer.solve)(np.float32(np.column_stack([near, far]))).check()
    expected = near + np.outer(3 - near @ row, row) / (row @ row)
    np.testing.assert_allclose(found.x[:, :3], expected, atol=1e-4)


def test_a_vertex_moves_with_its_rows_however_far_the_raw_output_is():
    rows, change = np.random.default_rng(0).normal(size=(2, 3, 3)).astype("f4")
    vertex = np.array([1, -2, 3], "f4")
    layer = layers.ProjectionLayer(sets.Inequality(rows, upper=rows @ vertex))
    raw = vertex + np.outer(10 ** np.arange(7), rows.sum(0)).astype("f4")

    def project(t):
        return jax.vmap(lambda x: layer(x, {0: {"C": rows + t * change}}))(raw)

    expected = np.broadcast_to(-np.linalg.solve(rows, change @ vertex), raw.shape)
    for mode in jax.jacfwd, jax.jacrev:
        np.testing.assert_allclose(jax.jit(mode(project))(0.0), expected, rtol=2e-3)

import equinox as eqx
import jax
import numpy as np
import pytest
import scipy.optimize
import scipy.sparse
from jax.experimental.sparse import BCOO

from jaxopt_suite import Status, layers, sets
from tests.layers.oracles import nearest


def slopes(n):
    return scipy.sparse.diags_array([-1.0, 1], offsets=[0, 1], shape=(n - 1, n))


def stored_bytes(tree):
    return sum(x.nbytes for x in jax.tree.leaves(tree))


@pytest.mark.parametrize("method", ["auto", "qp"])
def test_sparse_sets_give_the_projection_its_multipliers_and_its_derivative(method):
    rng, C = np.random.default_rng(0), slopes(6).toarray()
    A, raw = np.array([[1e3, 0, 1e3, 0, 0, 0]]), np.float32(rng.normal(size=(3, 6)))

    def constraints(A, C):
        rows = sets.Inequality(C, -0.3, 0.2)
        return [rows, sets.Box(upper=0.4, indices=[1, 5]), sets.Equality(A, 100)]

    padded = BCOO.fromdense(A, nse=4)
    layer = layers.ProjectionLayer(constraints(padded, slopes(6)), method=method)
    b = np.float32([[100], [100], [np.nan]])

    def one(raw, b):
        found = layer.solve(raw, {2: {"b": b}})
        return found.x[0], found

    gradients, found = jax.jit(jax.vmap(jax.grad(one, has_aux=True)))(raw, b)
    assert found.status.tolist() == [0, 0, Status.NON_FINITE]
    assert not gradients[2].any()
    rows = np.vstack([C, np.eye(6)[[1, 5]], A])
    for i in 0, 1:
        np.testing.assert_allclose(
            found.x[i], nearest(constraints(A, C), raw[i]), atol=1e-4
        )
        np.testing.assert_allclose(
            raw[i] - found.x[i], found.multipliers[i] @ rows, atol=1e-4
        )
        active = rows[abs(found.multipliers[i]) * abs(rows).max(1) > 1e-4]
        tangent = np.eye(6) - np.linalg.pinv(active) @ active
        np.testing.assert_allclose(gradients[i], tangent[0], atol=1e-3)


def test_memory_follows_the_constraints_at_50_000_outputs():
    n, rng = 50_000, np.random.default_rng(0)
    A = np.vstack([np.ones(n), np.linspace(0, 1, n)])
    layer = layers.ProjectionLayer([sets.Equality(A, [1e4, 4e3]), sets.Box(0, 1)])
    assert stored_bytes(layer) < 20 * n
    raw = np.float32(rng.normal(size=n))
    found = layer.solve(raw).check()
    expected = np.clip(raw - np.float64(found.multipliers[:2]) @ A, 0, 1)
    np.testing.assert_allclose(found.x, expected, atol=1e-4)
    np.testing.assert_allclose(A @ expected, [1e4, 4e3], rtol=1e-5)
    with pytest.raises(ValueError, match=r"up to 20000, got 50000.*method='qp'"):
        layers.ProjectionLayer([sets.Equality(A, 0), sets.SecondOrderCone()])


def test_dense_factors_that_were_saved_open_with_the_reduced_method(
    monkeypatch, tmp_path
):
    constraints = [sets.Equality(np.ones((1, 40)), 1), sets.Box(0, indices=[0])]
    saved = layers.ProjectionLayer(constraints)
    eqx.tree_serialise_leaves(tmp_path / "layer.eqx", saved)
    monkeypatch.setattr("jaxopt_suite.layers._pinet._as_qp.MOST_DENSE_LENGTH", 9)
    assert stored_bytes(layers.ProjectionLayer(constraints)) < stored_bytes(saved) / 9
    like = layers.ProjectionLayer(constraints, method="reduced")
    loaded = eqx.tree_deserialise_leaves(tmp_path / "layer.eqx", like)
    assert eqx.tree_equal(jax.tree.leaves(loaded), jax.tree.leaves(saved))


@pytest.mark.parametrize(("dtype", "offset"), [("float32", 100), ("float64", 1e6)])
def test_a_common_offset_does_not_change_a_projection_onto_a_simplex(dtype, offset):
    rng = np.random.default_rng(0)
    raw = (offset + 1e-3 * rng.normal(size=4000)).astype(dtype)
    near = np.float64(raw) - offset
    level = scipy.optimize.brentq(
        lambda t: np.clip(near - t, 0, 0.01).sum() - 1, -1, 1, xtol=1e-15
    )
    expected = np.clip(near - level, 0, 0.01)
    free = (expected > 0) & (expected < 0.01)
    tangent = rng.normal(size=4000).astype(dtype)
    with jax.enable_x64(dtype == "float64"):
        layer = layers.ProjectionLayer([sets.Simplex(), sets.Box(0, 0.01)])
        found, slopes = jax.jvp(layer, (raw,), (tangent,))
    np.testing.assert_allclose(found, expected, atol=1e-8)
    np.testing.assert_allclose(
        slopes, free * (tangent - tangent[free].mean()), atol=1e-5
    )

"""Rows whose entries differ by orders, because the unknowns have different units."""

import jax
import numpy as np
import pytest

from jaxopt_suite import Status, layers, sets
from tests.fuzz.harness import families


def test_float32_flow_balances_that_zero_meets_are_never_empty():
    rng = np.random.default_rng(0)
    units = 10.0 ** rng.integers(-4, 5, (500, 4))
    A = np.float32(rng.integers(-1, 2, (500, 2, 4)) * units[:, None])
    raw = np.float32(rng.integers(-3, 4, (500, 4)) / units)
    A[0], raw[0] = [[0, 1, 10, 0.001], [10, 0, 0, 0]], [-0.1, -3, 0.1, 2000]
    layer = layers.ProjectionLayer([sets.Equality(A[0], 0.0), sets.Box(0, np.inf)])
    found = jax.jit(jax.vmap(layer.solve))(raw, {0: {"A": A}})
    assert not (found.status == Status.INFEASIBLE).any()
    assert found.success[0]
    assert found.success.mean() >= 0.99
    np.testing.assert_allclose(found.x[0] / raw[0], 0, atol=1e-5)


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_the_only_free_unknown_takes_all_of_a_budget(dtype):
    prices = np.array([0.01, 0.01, 100, 100], dtype)
    raw, b = np.array([140, -147, 0.006, -0.0006], dtype), np.ones(1, dtype)
    layer = layers.ProjectionLayer(
        [sets.Equality(prices[None], b), sets.Box(0, np.inf)]
    )

    def spent(raw, b):
        return prices * layer(raw, {0: {"b": b}})

    in_raw, in_b = jax.jit(jax.jacrev(spent, (0, 1)))(raw, b)
    np.testing.assert_allclose(in_b[:, 0], [1, 0, 0, 0], atol=1e-6)
    np.testing.assert_allclose(in_raw / prices, 0, atol=1e-6)


def test_a_float32_cone_in_mixed_units_has_its_jacobian():
    units = np.array([100, 1, 0.01, 0.01])
    F, A = np.array([[1, 2, 0, 1], [0, 1, -1, 2]]) / units, np.ones((1, 4)) / units
    x = units * [1, -1, 2, 1]
    radius = np.linalg.norm(F @ x)
    normal = F.T @ F @ x / radius
    layer = layers.ProjectionLayer(
        [sets.SecondOrderCone(F, c=radius), sets.Equality(A, A @ x)]
    )
    multiplier = 1e-4
    hessian = np.eye(4) + multiplier * (F.T @ F - np.outer(normal, normal)) / radius
    rows = np.vstack([A, normal])
    kkt = np.block([[hessian, rows.T], [rows, np.zeros((2, 2))]])
    found = jax.jit(jax.jacrev(layer))(np.float32(x + multiplier * normal))
    error = (found - np.linalg.inv(kkt)[:4, :4]) * units / units[:, None]
    np.testing.assert_allclose(error, 0, atol=1e-3)


def test_a_large_row_of_a_cone_does_not_excuse_a_small_one():
    layer = layers.ProjectionLayer(sets.SecondOrderCone(np.zeros((2, 3)), c=1.0))
    k, t = (x.ravel() for x in np.meshgrid(10.0 ** np.arange(6), 10.0 ** np.arange(4)))
    F = np.float32([[[x, -x, 0], [0, 0, 1]] for x in k])
    raw = np.float32([[x, x, 3] for x in t])
    found = jax.vmap(layer.solve)(raw, {0: {"F": F}})
    assert found.success[k <= 1e3].all()
    assert Status.INFEASIBLE not in found.status
    np.testing.assert_allclose(found.x[found.success, 2], 1, rtol=1e-3)


@pytest.mark.usefixtures("x64")
def test_a_large_ball_that_nearly_touches_a_bound_determines_small_entries():
    (family,) = (x for x in families() if x.name == "layers.ProjectionLayer:ball")
    _, data, truth = family.problem("float64", 50, 421)
    status, _, x, _ = jax.jit(family.solve)(data)
    assert status == Status.SOLVED
    np.testing.assert_allclose(x, truth["x"], atol=1e-4)


@pytest.mark.parametrize("big", [1e5, 1e7])
def test_a_big_m_row_holds_and_has_its_derivative(big):
    """A flow of at most M times a switch, whose raw output is below its bound."""
    layer = layers.ProjectionLayer(
        [sets.Inequality(np.float32([[1, -big]]), upper=0.0), sets.Box(0, [np.inf, 1])]
    )
    flow = 2e-6 * big
    x, tangent = jax.jvp(layer, (np.float32([flow, -0.5]),), (np.float32([1, 0]),))
    np.testing.assert_allclose(x, [flow, flow / big], rtol=3e-3)
    np.testing.assert_allclose(tangent[0], 1, rtol=1e-4)

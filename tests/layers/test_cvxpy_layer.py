import cvxpy as cp
import jax
import numpy as np
import pytest

from jaxopt_suite import Status, layers

pytestmark = pytest.mark.usefixtures("x64")


def reference(problem, parameters, variables, values):
    for parameter, value in zip(parameters, values, strict=True):
        parameter.value = value
    problem.solve(solver="CLARABEL", tol_gap_abs=1e-12, tol_gap_rel=1e-12)
    return problem.value, [x.value for x in variables]


@pytest.mark.parametrize("n", [4, 40], ids=["dense", "sparse"])
def test_a_portfolio_and_its_derivatives_match_clarabel(n):
    rng, w = np.random.default_rng(0), cp.Variable(n, nonneg=True)
    parameters = [cp.Parameter(n), cp.Parameter((2, n)), cp.Parameter(nonneg=True)]
    returns, loadings, fee = parameters
    risk = cp.sum_squares(loadings @ w) + cp.sum_squares(w)
    gain = returns @ (w + 1) - risk - fee * cp.norm1(w - 1 / n)
    problem = cp.Problem(cp.Maximize(gain), [cp.sum(w) == 1, w <= 0.6])
    layer = layers.CvxpyLayer(problem, parameters, [w])
    values, moves = (
        [rng.normal(size=n) / 3, rng.normal(size=(2, n)), 0.05] for _ in range(2)
    )

    def moved(t):
        return [x + t * d for x, d in zip(values, moves, strict=True)]

    def along(t):
        found = layer.solve(*moved(t))
        return jax.numpy.append(found.x[0], found.value)

    def expected(t):
        value, (point,) = reference(problem, parameters, [w], moved(t))
        return np.append(point, value)

    def orders(t):
        return along(t), *jax.jvp(jax.jacrev(along), (t,), (1.0,))

    found, slopes, curvatures = jax.jit(jax.vmap(orders))(np.array([-1e-4, 0, 1e-4]))
    np.testing.assert_allclose(found[1], expected(0), atol=1e-7)
    np.testing.assert_allclose(
        slopes[1], (expected(1e-4) - expected(-1e-4)) / 2e-4, atol=1e-4
    )
    np.testing.assert_allclose(curvatures[1], (slopes[2] - slopes[0]) / 2e-4, atol=1e-5)


def test_attributes_of_variables_and_parameters_are_kept():
    cap, S = cp.Parameter(2), cp.Parameter((2, 2), PSD=True)
    D, M = cp.Parameter((2, 2), diag=True), cp.Parameter((2, 3))
    x, X = cp.Variable(2, bounds=[-1, cap]), cp.Variable((2, 2), symmetric=True)
    Y, Z = cp.Variable((2, 2), diag=True), cp.Variable((2, 3), nonpos=True)
    cost = cp.quad_form(X[0], S) + cp.sum_squares(x - 4) + cp.sum_squares(Z - M)
    cost += cp.sum_squares(X - M[:, :2] - D) + cp.sum_squares(Y - M[:, 1:])
    problem, listed = cp.Problem(cp.Minimize(cost)), ([M, cap, S, D], [Z, x, Y, X])
    values = [[[1, -2, 3], [-4, 5, 6]], [0.5, 9], [[2, 1], [1, 3]], np.diag([1, 2])]
    values = [np.array(x, float) for x in values]
    found = layers.CvxpyLayer(problem, *listed).solve(*values).check()
    value, expected = reference(problem, *listed, values)
    assert found.value == pytest.approx(value)
    expected[2] = expected[2].toarray()
    for ours, theirs in zip(found.x, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-6)


def test_a_failure_is_nan_with_its_status_and_a_warm_start_takes_no_step():
    x, floor, price = (
        cp.Variable(),
        cp.Parameter(bounds=[0, 3]),
        cp.Parameter(nonneg=True),
    )
    problem = cp.Problem(cp.Minimize(x**2 + price * cp.abs(x)), [x >= floor, x <= 1])
    layer = layers.CvxpyLayer(problem, [floor, price], [x])
    values = np.array([[0.5, 2, 0.5, -1, np.nan], [1, 1, -1, 1, 1]])
    found = jax.vmap(layer.solve)(*values)
    statuses = "SOLVED", "INFEASIBLE", *2 * ["INVALID_INPUT"], "NON_FINITE"
    assert found.status.tolist() == [Status[name] for name in statuses]
    np.testing.assert_allclose(jax.vmap(layer)(*values)[0], [0.5, *[np.nan] * 4])
    assert found.value[:2].tolist() == [pytest.approx(0.75), np.inf]
    again = jax.vmap(lambda *x, init: layer.solve(*x, init=init))(*values, init=found)
    assert again.steps[0] == 0


def test_what_is_no_parametrized_qp_is_refused_with_the_cause():
    x, a, b = cp.Variable(2), cp.Parameter(nonneg=True), cp.Parameter(nonneg=True)
    k = cp.Variable(integer=True)
    causes = {
        "DPP": (a * b * cp.sum_squares(x), [a, b]),
        "cone": (cp.norm2(x - a) + cp.sum(x) / 9, [a]),
        "convex": (-cp.sum_squares(x - a), [a]),
        "integer": (cp.sum_squares(x - a - k), [a]),
        "each of": (cp.sum_squares(x - a - b), [a]),
    }
    for cause, (cost, parameters) in causes.items():
        with pytest.raises(ValueError, match=cause):
            layers.CvxpyLayer(cp.Problem(cp.Minimize(cost)), parameters, [x])

"""Hard problems, most of which `make fuzz` draws about once in 100,000."""

import cvxpy as cp
import jax
import numpy as np
import pytest
import scipy.sparse

from jaxopt_suite import Status, qp
from tests.fuzz.harness import families

RARE = {
    "a slope under the tolerance of a far point": ("kernel, admm", "float64", 11, 1239),
    "a conflict, seen from far along a ray": ("kernel, admm", "float32", 11, 621),
    "a column of noise, at its bound": ("kernel, admm", "float64", 11, 2587),
    "an inactive big-M row in a derivative": ("kernel, tiny", "float64", 12, 1009),
    "a ray that rounding has curved": ("kernel, medium", "float32", 32, 70944),
    "the same, ended by a row": ("kernel, medium", "float32", 41, 59952),
    "a far vertex that hides a slope": ("kernel, medium", "float32", 32, 38290),
    "a slight ray, far from the origin": ("kernel, medium", "float32", 41, 38698),
    "units that only P shows": ("kernel, interior point", "float32", 41, 5485),
    "parallel rows that rounding has crossed": ("kernel", "float32", 42, 40089),
    "noise in a bound, in a derivative": ("kernel", "float64", 42, 49349),
    "multipliers that cancel in small entries": ("kernel", "float32", 43, 75427),
    "a flat part that returns when removed": ("kernel, medium", "float32", 44, 3915),
    "the same, with no ray to prove": ("kernel, medium", "float32", 44, 29919),
    "a conflict that rounding opens far away": ("kernel", "float32", 45, 19377),
}


# Not strict, as the path depends on the CPU's rounding.
MISSED = pytest.param(
    ("kernel, tiny", "float64", 42, 50257),
    marks=pytest.mark.xfail(
        reason="A zero comes back as 1.2e-11, within the test's floor but over 1e-11.",
        strict=False,
    ),
)


@pytest.mark.parametrize("case", [*RARE.values(), MISSED], ids=[*RARE, "a noisy zero"])
def test_no_wrong_result(case):
    label, dtype, seed, index = case
    (family,) = (x for x in families() if x.name == f"qp.solve_qp:{label}")
    _, data, truth = family.problem(dtype, seed, index)
    with jax.enable_x64(dtype == "float64"):
        family.judge(data, truth, jax.device_get(jax.jit(family.solve)(data)))


@pytest.mark.parametrize("backend", ["native", "jax"])
def test_cancelling_multipliers_do_not_hide_a_wrong_derivative(backend):
    """Two large flows and two small ones are reconciled, each by its own variance."""
    A = np.float32([[1, -1, 1, 0], [1, -1, 0, 1]])

    @jax.jit
    def derivative(P):
        flows = np.float32([3e4, 2e4, 0.1, 0.2])
        return jax.jacfwd(
            lambda b: qp.solve_qp(P, -P @ flows, A=A, b=b, backend=backend).x[0]
        )(A @ flows)

    for small in (10, 0.1, 1e-3):
        variances = np.array([300, 200, small, 2 * small]) ** 2
        exact = np.linalg.solve(A * variances @ A.T, A * variances)[:, 0]
        found = derivative(np.diag(1 / variances).astype(np.float32))
        beyond_float32 = backend == "jax" and small < 1
        if not (beyond_float32 and np.isnan(found).all()):
            np.testing.assert_allclose(found, exact, rtol=5e-3)


def smoother(weight, n=300):
    """The Hodrick-Prescott filter's P, which is exact in float32, and a series."""
    D = scipy.sparse.diags_array([1.0, -2, 1], offsets=[0, 1, 2], shape=(n - 2, n))
    series = 1000 + np.cumsum(10 * np.random.default_rng(0).normal(size=n))
    return scipy.sparse.eye_array(n) + weight * D.T @ D, series.astype(np.float32)


@pytest.mark.parametrize("dense", [False, True])
@pytest.mark.parametrize("weight", [14_400, 129_600])
def test_an_ill_conditioned_smoother_in_float32_follows_a_small_change(weight, dense):
    P, series = smoother(weight)
    found, expected = None, np.linalg.solve(P.toarray(), series)
    for factor in (1, 1.01):
        found = qp.solve_qp(P.toarray() if dense else P, -factor * series, init=found)
        np.testing.assert_allclose(found.check().x, factor * expected, 1e-5)


@pytest.mark.parametrize(("backend", "weight"), [("native", 1e6), ("jax", 129_600)])
def test_a_slight_curvature_is_no_ray(backend, weight):
    P, series = smoother(weight, 100)
    assert qp.solve_qp(P, -series, backend=backend).status != Status.UNBOUNDED


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("speed", [200, 600])
def test_a_landing_in_newtons_is_proven_infeasible(speed):
    height, velocity, thrust = cp.Variable(41), cp.Variable(41), cp.Variable(40)
    gain = thrust / 25_000 - 9.81
    rows = [height[0] == 2000, velocity[0] == -speed, height[-1] == 0]
    rows += [cp.diff(velocity) == gain, cp.diff(height) == velocity[:-1] + gain / 2]
    rows += [velocity[-1] == 0, height >= 0, thrust >= 0, thrust <= 3.6e5]
    problem = cp.Problem(cp.Minimize(cp.sum_squares(thrust)), rows)
    problem.solve(solver=qp.cvxpy_solver())
    assert problem.status == "infeasible"


@pytest.mark.usefixtures("x64")
def test_stiff_lines_excuse_no_shortage_of_power_at_a_loose_tolerance():
    rng, n, statuses = np.random.default_rng(0), 60, []
    for _ in range(8):
        ends = np.c_[1:n, rng.integers(np.arange(1, n))], rng.integers(n, size=(30, 2))
        incidence = np.subtract(*np.eye(n)[np.vstack(ends).T])
        flows = 10 ** rng.uniform(2.5, 5.5, (len(incidence), 1)) * incidence
        A, G = np.c_[np.eye(n), -incidence.T @ flows], np.c_[0 * flows, flows]
        demand, free = rng.uniform(10, 100, n), np.full(n, np.inf)
        capacity = 0.7 * demand.sum() * rng.dirichlet(np.ones(n))
        bounds = {"lb": np.r_[0 * demand, -free], "ub": np.r_[capacity, free]}
        q = np.r_[rng.uniform(10, 80, n), 0 * demand]
        found = qp.solve_qp(
            None, q, G, 250.0, A, demand, h_lower=-250.0, **bounds, rtol=1e-3
        )
        statuses.append(found.status)
    assert Status.SOLVED not in statuses
    assert statuses.count(Status.INFEASIBLE) >= 6


@pytest.mark.usefixtures("x64")
def test_a_beam_of_condition_1e14_has_its_deflection_and_its_reaction():
    n = 3000
    D = scipy.sparse.diags_array([1.0, -2, 1], offsets=[-2, -1, 0], shape=(n, n))
    load, tip = -np.eye(1, n, n - 1)[0], n * (n + 1) * (2 * n + 1) / 6
    free, stopped = (qp.solve_qp(D.T @ D, load, ub=x) for x in (2 * tip, tip / 2))
    np.testing.assert_allclose(free.check().x[-1], tip, 1e-3)
    np.testing.assert_allclose(stopped.check().z_box.sum(), 0.5, 1e-3)


@pytest.mark.usefixtures("x64")
def test_a_beam_too_long_for_float64_is_not_called_unbounded():
    n = 30_000
    D = scipy.sparse.diags_array([1.0, -2, 1], offsets=[-2, -1, 0], shape=(n, n))
    found = qp.solve_qp(D.T @ D, -np.eye(1, n, n - 1)[0], max_steps=50)
    assert found.status in (Status.STALLED, Status.MAX_STEPS)


@pytest.mark.usefixtures("x64")
def test_a_free_beam_and_a_long_free_string_fall_without_end():
    for n, stencil in (300, [1.0, -2, 1]), (30_000, [1.0, -1]):
        shape, offsets = (n + 1 - len(stencil), n), range(len(stencil))
        D = scipy.sparse.diags_array(stencil, offsets=offsets, shape=shape)
        assert qp.solve_qp(D.T @ D, np.ones(n)).status == Status.UNBOUNDED


def test_a_trend_filter_in_float32_is_accurate_or_says_so():
    n, solved = 300, []
    D = np.diff(np.eye(n), 2, axis=0)
    y = np.float32(1000 + np.cumsum(10 * np.random.default_rng(0).normal(size=n)))
    for weight in 1600, 14_400, 30_000, 40_000, 50_000:
        P = np.eye(n) + weight * D.T @ D
        found = qp.solve_qp(P, -y, ub=1e5, backend="jax")
        solved.append(found.success)
        if found.success:
            np.testing.assert_allclose(found.x, np.linalg.solve(P, y), 1e-2)
    assert all(solved[:2])


@pytest.mark.usefixtures("x64")
def test_bounds_written_as_rows_hide_no_units():
    rng, n = np.random.default_rng(0), 60  # a power flow, in megawatts and in watts
    ends = np.c_[1:n, rng.integers(np.arange(1, n))], rng.integers(n, size=(30, 2))
    incidence = np.subtract(*np.eye(n)[np.vstack(ends).T])
    flows = 10 ** rng.uniform(2.5, 5, (len(incidence), 1)) * incidence[:, 1:]
    demand, cost, capacity = rng.uniform([1, 10, 20], [100, 90, 200], (n, 3)).T
    q, values = np.r_[cost, np.zeros(n - 1)], []
    for unit in 1, 1e3, 1e6:
        A, lines = np.c_[np.eye(n), -unit * incidence.T @ flows], unit * flows
        lines, plants = np.c_[np.zeros((len(flows), n)), lines], np.eye(n, 2 * n - 1)
        G = np.vstack([lines, -lines, -plants, plants])
        h = np.r_[np.full(2 * len(flows), 100), np.zeros(n), capacity]
        found = qp.solve_qp(None, q / unit, G, unit * h, A, unit * demand).check()
        assert found.steps < 20
        values.append(found.value)
    np.testing.assert_allclose(values, values[0], 1e-9)

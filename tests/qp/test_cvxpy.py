import cvxpy as cp
import numpy as np
import pytest

from jaxopt_suite import qp


def regression(n):
    rng, x = np.random.default_rng(0), cp.Variable(n, bounds=[-0.5, None])
    X = rng.normal(size=(2 * n, n)) * (rng.random((2 * n, n)) < 4 / n)
    y = cp.Parameter(2 * n, value=3 * rng.normal(size=2 * n))
    cost = cp.sum_squares(X @ x - y) + cp.norm1(x) + cp.sum(cp.huber(x - 0.3)) + 7
    rows = [cp.sum(x) == 1, x[:3] - x[3:6] <= -0.2, x[6] >= 0.4]
    return cp.Problem(cp.Maximize(-cost), rows), x, y


@pytest.mark.parametrize("n", [7, 60], ids=["dense", "sparse"])
def test_values_and_duals_match_clarabel_in_float64_and_a_second_solve_is_warm(n):
    (problem, x, y), solver = regression(n), qp.cvxpy_solver()

    def results(**options):
        value = problem.solve(**options)
        return np.hstack([value, x.value, *(c.dual_value for c in problem.constraints)])

    expected = results(solver="CLARABEL", tol_gap_abs=1e-12, tol_gap_rel=1e-12)
    np.testing.assert_allclose(results(solver=solver), expected, atol=1e-6)
    assert problem.value == pytest.approx(expected[0], abs=1e-9)
    cold = problem.solver_stats.num_iters
    y.value = y.value + 1e-4
    problem.solve(solver=solver)
    assert problem.solver_stats.num_iters < cold / 3
    problem.solve(solver=solver, warm_start=False)
    assert problem.solver_stats.num_iters > cold / 2


def test_every_status():
    x, cap, solver = cp.Variable(2), cp.Parameter(2), qp.cvxpy_solver()
    slope = cp.Parameter(2, value=[1, 1])
    problem = cp.Problem(cp.Minimize(slope @ x), [x <= cap, x[0] >= 0])
    cap.value = [1, 1]
    assert (problem.solve(solver=solver), problem.status) == (-np.inf, "unbounded")
    cap.value, slope.value = [-1, 1], [1, -1]
    assert (problem.solve(solver=solver), problem.status) == (np.inf, "infeasible")
    cap.value = [1, 3]
    assert problem.solve(solver=solver) == pytest.approx(-3)
    with pytest.warns(UserWarning, match="inaccurate"):
        problem.solve(solver=solver, max_steps=1, warm_start=False)
    assert problem.status == "user_limit"
    saddle = cp.quad_form(x, cp.psd_wrap(np.diag([1, -1])))
    with pytest.raises(cp.SolverError, match="NON_CONVEX"):
        cp.Problem(cp.Minimize(saddle)).solve(solver=solver)
    with pytest.raises(ValueError, match="got 'eps_abs'"):
        problem.solve(solver=solver, eps_abs=1e-3)

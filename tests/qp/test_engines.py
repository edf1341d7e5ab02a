"""The Q rows of the contract and random problems, on every engine and both backends."""

import functools

import jax
import numpy as np
import pytest
import scipy.optimize

from jaxopt_suite import Status, qp
from tests.qp import problems
from tests.qp.problems import padded

BASE = {
    "P": np.eye(3),
    "q": [-1, -2, -3],
    "A": [[1, 1, 0], [0, 1, -1]],
    "b": [2, 0],
    "lb": -10,
    "ub": [10, 10, 1.5],
}
ANSWER = [0.5, 1.5, 1.5]
WEIGHTS = np.pad([1.0, 2, 4], (0, problems.N - 3))
SETTINGS = [
    pytest.param(
        (method, backend, dtype),
        id=f"{method}-{backend}-{dtype}",
        marks=pytest.mark.xdist_group(f"qp-{method}-{backend}-{dtype}"),
    )
    for backend in ("native", "jax")
    for method in ("active_set", "interior_point", "admm")
    for dtype in ("float32", "float64")
]


@functools.cache
def compiled(method, backend):
    def loss(p):
        solution = qp.solve_qp(**p, method=method, backend=backend)
        return solution.x @ WEIGHTS.astype(solution.x.dtype), solution

    return jax.jit(jax.grad(loss, has_aux=True))


@pytest.fixture(params=SETTINGS)
def solve(request):
    """Returns a function of a problem that gives its solution and a gradient."""
    method, backend, dtype = request.param

    def solve(p, penalty=np.inf):
        p = {k: np.asarray(v, dtype) for k, v in (p | {"penalty": penalty}).items()}
        with jax.enable_x64(dtype == "float64"):
            gradient, solution = compiled(method, backend)(p)
        return jax.tree.map(np.asarray, (solution, gradient))

    solve.method, solve.double = method, dtype == "float64"
    return solve


def with_equality(row, value):
    return {"A": [*BASE["A"], row], "b": [*BASE["b"], value]}


def test_q1_idle_bounds_change_nothing(solve):
    for idle in (10, 1e8, 1e20, np.inf):
        found, gradient = solve(padded(**BASE | {"lb": -idle, "ub": [idle, idle, 1.5]}))
        assert found.status == Status.SOLVED
        np.testing.assert_allclose(found.x[:3], ANSWER, atol=1e-5)
        np.testing.assert_allclose(gradient["ub"][:3], [0, 0, 5], atol=1e-4)


def test_q3_q7_redundant_rows_and_an_unsymmetric_p(solve):
    for change in (
        with_equality([2, 2, 0], 4),
        with_equality([0, 0, 0], 0),
        {"G": [[0, 0, 1], [0, 0, 1], [0, 0, 0]], "h": [1.5, 1.5, 0]},
        {"lb": [-10, -10, 1.5]},
        {"P": [[1, 3, 0], [-3, 1, 0], [0, 0, 1]]},
    ):
        found, gradient = solve(padded(**BASE | change))
        assert found.status == Status.SOLVED, change
        np.testing.assert_allclose(found.x[:3], ANSWER, atol=1e-5)
        assert all(np.isfinite(x).all() for x in gradient.values())
        moved = gradient["ub"][2] + gradient["lb"][2] + gradient["h"].sum()
        assert moved == pytest.approx(5, abs=1e-3)


def test_q4_conflicts_are_named(solve):
    for change, block, row, amount in (
        (with_equality([2, 2, 0], 5), "eq", 0, 0.5),
        (with_equality([0, 0, 0], 1), "eq", 2, 1),
        ({"lb": [-10, -10, 2.5]}, "box", 2, 1),
        ({"ub": [10, -np.inf, 1.5]}, "box", 1, np.inf),
    ):
        found, gradient = solve(padded(**BASE | change))
        assert found.status == Status.INFEASIBLE, change
        assert np.isfinite(found.x).all()
        assert np.isfinite(gradient["q"]).all()
        assert np.count_nonzero(np.concatenate(found.violation)) == 1
        assert getattr(found.violation, block)[row] == pytest.approx(amount, abs=1e-3)


def test_q5_q6_unbounded_and_non_convex(solve):
    flat = {"P": np.zeros((3, 3)), "q": BASE["q"]}
    for p in (flat, flat | {"A": BASE["A"], "b": BASE["b"]}, flat | {"lb": 0}):
        found, gradient = solve(padded(**p))
        assert found.status == Status.UNBOUNDED
        assert np.isfinite(found.x).all()
        assert np.isnan(gradient["q"]).all()
    for P in (-np.eye(3), [[0, 1, 0], [1, 0, 0], [0, 0, 1]], np.diag([1, 1, -1e-3])):
        assert solve(padded(P, [0, 0, 0], lb=-1, ub=1))[0].status == Status.NON_CONVEX
    # A penalty under the multiplier lets a bounded problem run away.
    bounded = padded(**flat, lb=-1, ub=1)
    assert solve(bounded)[0].value == pytest.approx(-6)
    assert solve(bounded, penalty=2.5)[0].status == Status.UNBOUNDED


def test_bad_numbers_stop_at_once(solve):
    for name in ("P", "q", "G", "h", "A", "b", "lb"):
        for value in (np.nan,) if name in ("h", "lb") else (np.nan, np.inf):
            p = padded(**BASE)
            p[name].flat[1] = value
            found, _ = solve(p)
            assert (found.status, found.steps) == (Status.NON_FINITE, 0), name
    assert solve(padded(**BASE), penalty=-1)[0].status == Status.INVALID_INPUT


def test_variables_in_no_row_do_not_hide_the_cost_of_one_in_many(solve):
    rng = np.random.default_rng(0)
    for _ in range(10):
        G, h = rng.normal(size=(30, 1)), rng.normal(size=30)
        p = padded([[1.0]], rng.normal(size=1), G, h, lb=-5, ub=5)
        found, _ = solve(p, 0.5)
        assert found.status == Status.SOLVED
        assert found.value == pytest.approx(problems.piqp_value(p, 0.5), rel=1e-4)


@pytest.mark.parametrize("condition", [10, 1e4])
def test_q9_random_problems_match_clarabel(solve, condition):
    rng = np.random.default_rng(0)
    for index in range(64):
        p = problems.conditioned(rng, condition)
        found, _ = solve(p)
        assert found.status == Status.SOLVED, index
        np.testing.assert_allclose(found.x, problems.clarabel_point(p), atol=1e-3)


@pytest.mark.parametrize("kind", ["feasible", "infeasible", "soft"])
def test_random_shapes_ranks_and_scales_match_piqp(solve, kind):
    rng, undecided = np.random.default_rng(1), []
    tolerance, decades = (1e-6, 1.5) if solve.double else (2e-3, 0.5)
    for index in range(60):
        p = problems.wild(rng, infeasible=kind != "feasible", decades=decades)
        penalty = np.abs(p["q"]).max() * 3 if kind == "soft" else None
        found, _ = solve(p, penalty or np.inf)
        if found.status in (Status.MAX_STEPS, Status.STALLED):
            undecided.append(index)
            continue
        rows, lower, upper = problems.all_rows(p)
        values = rows @ found.x
        broken = np.abs(values - np.clip(values, lower, upper))
        size = np.abs(rows) @ np.abs(found.x) + np.abs(found.x).max()
        assert (abs(np.concatenate(found.violation) - broken) <= tolerance * size).all()
        expected = Status.INFEASIBLE if kind == "infeasible" else Status.SOLVED
        assert found.status == expected, index
        if kind == "infeasible":
            assert np.concatenate(found.violation).any()
        elif (value := problems.piqp_value(p, penalty)) is not None:
            scale = abs(value) + np.abs(p["q"]) @ np.abs(found.x)
            assert abs(found.value - value) <= tolerance * scale + 1e-8, index
    # A first-order method may run out of steps, and float32 out of digits.
    assert len(undecided) <= (3 if solve.method == "admm" or not solve.double else 0)


def test_a_large_row_or_cost_hides_no_small_one(solve):
    big = 1e9 if solve.double else 1e5
    found, _ = solve(padded(np.eye(2), [0, 0], A=np.eye(2)[[0, 1, 1]], b=[big, 0, 1]))
    assert found.status != Status.SOLVED
    assert found.violation.eq[1:].sum() == pytest.approx(1, abs=0.1)
    flat = padded(np.zeros((2, 2)), [big, -1], lb=[1, 0], ub=[2, np.inf])
    assert solve(flat)[0].status != Status.SOLVED


def test_a_slight_slope_along_a_ray_is_unbounded(solve):
    for slope in np.geomspace(1e-7, 1, 15):
        found, _ = solve(padded(np.diag([1, 0]), [-1, -slope], lb=0))
        assert found.status == Status.UNBOUNDED, slope
        assert (found.x >= 0).all()


def test_a_ray_beside_a_conflict_is_infeasible(solve):
    found, _ = solve(padded(np.zeros((2, 2)), [-1, -1], [[-1, 0], [1, 0]], [0, -1]))
    assert found.status == Status.INFEASIBLE
    assert found.violation.ineq.sum() == pytest.approx(1)


def test_a_large_unrelated_variable_spoils_no_other(solve):
    for size in 1e3, 1e5, 1e7:
        p = padded(np.diag([1, 1, 0]), [-size, -1, -2], [[0, 3, 2]], [5], lb=0)
        found, _ = solve(p)
        assert found.status == Status.SOLVED
        np.testing.assert_allclose(found.x[:3], [size, 0, 2.5], 1e-6, 1e-6)
        assert found.x[1] >= 0


def test_a_far_origin_keeps_the_vertex(solve):
    origin = np.array([3000.0, -3000])
    G = np.array([[1.0, 2], [2, 1]])
    p = padded(np.zeros((2, 2)), [-1, -1], G, G @ origin + 0.75, lb=origin)
    found, _ = solve(p)
    assert found.status == Status.SOLVED
    np.testing.assert_allclose(found.x[:2] - origin, 0.25, 0, 2e-3)


def test_a_slope_shows_beside_large_terms_that_cancel(solve):
    spring = 64 * np.array([[1.0, -1], [-1, 1]])
    for offset in 100, 1000:
        for force, status in (-1, Status.UNBOUNDED), (1, Status.SOLVED):
            q, lb = [force - 64 * offset, 64 * offset], [offset, -np.inf]
            found, _ = solve(padded(spring, q, [[1, -1]], [offset + 1 / 32], lb=lb))
            assert found.status == status
        np.testing.assert_allclose(found.x[:2], [offset, 0], 0, 1e-3)


def test_rounded_normal_equations_of_low_rank_give_a_small_solution(solve):
    rng, n = np.random.default_rng(0), problems.N
    for _ in range(10):
        X = (rng.normal(size=(200, 3)) + 3) @ rng.normal(size=(3, n))
        y = X @ rng.normal(size=n) + rng.normal(size=200)
        X, y = (a.astype("f8" if solve.double else "f4") for a in (X, y))
        found, _ = solve(padded(X.T @ X, -X.T @ y))
        assert found.status == Status.SOLVED
        least = np.linalg.lstsq(X, y, 1e-4)[0]
        assert abs(found.x).max() < 100
        np.testing.assert_allclose(X @ found.x, X @ least, 0, 0.01)


def test_a_vertex_far_beyond_the_bounds_is_solved(solve):
    rng, n = np.random.default_rng(0), 4  # the values of a Markov decision process
    for _ in range(5):
        G = 0.99 * rng.dirichlet([0.3] * n, 2 * n) - np.tile(np.eye(n), (2, 1))
        h = rng.normal(size=2 * n)
        found, _ = solve(padded(np.zeros((n, n)), np.ones(n), G, h))
        assert found.status == Status.SOLVED
        x = scipy.optimize.linprog(np.ones(n), G, h, bounds=(None, None)).x
        assert abs(found.x[:n] - x).max() < 1e-3 * abs(x).max()


def test_a_costly_slack_stays_at_zero(solve):
    for price in 1e4, 1e6, 1e8:
        lb = [-np.inf, -np.inf, 0]
        p = padded(np.diag([1, 1, 0]), [-2, -1, price], [[1, 1, -1]], [1], lb=lb)
        found, _ = solve(p)
        assert found.status == Status.SOLVED
        np.testing.assert_allclose(found.x[:3], [1, 0, 0], 0, 1e-5)


def test_big_m_rows_hold(solve):
    G, A = np.c_[np.eye(2), -1e7 * np.eye(2)], [[1, 1, 0, 0]]
    p = padded(np.zeros((4, 4)), [1, 2, 30, 10], G, [0, 0], A, [5], 0, [3, 4, 1, 1])
    found, _ = solve(p)
    assert found.status == Status.SOLVED
    np.testing.assert_allclose(found.x[:4], [3, 2, 3e-7, 2e-7], 1e-5)


def test_slight_negative_curvature_is_not_convex(solve):
    p = padded([[1, 1.00005], [1.00005, 1]], [0, 0], lb=-1e3, ub=1e3)
    assert solve(p)[0].status == Status.NON_CONVEX


def test_a_derivative_does_not_depend_on_the_units(solve):
    # In plain units this projects (2, 2, 2) on u0 + u1 <= 3.
    for units in [1e-2, 1e2, 1e-2], [0.1, 0.1, 1e4], [1e4, 1e-4, 1]:
        d = np.array(units)
        found, slopes = solve(padded(np.diag(d**2), -2 * d, [d * [1, 1, 0]], [3]))
        np.testing.assert_allclose(d * found.x[:3], [1.5, 1.5, 2], 1e-5)
        weights = np.array([1, 2, 4]) / d
        assert slopes["h"][0] == pytest.approx(weights[:2].mean(), rel=1e-4)
        expected = -(weights - [1, 1, 0] * weights[:2].mean(keepdims=True))
        size = abs(weights).max()
        np.testing.assert_allclose(d * slopes["q"][:3], expected, 0, 1e-5 * size)


def test_a_derivative_that_does_not_exist_is_nan(solve):
    found, slopes = solve(padded(np.ones((2, 2)), [-1, -1]))
    assert found.status == Status.SOLVED
    assert np.isnan(slopes["q"][:2]).all()


def test_q7_a_traced_triangle_is_invalid(solve):
    assert solve(padded([[2, 1], [0, 2]], [-1, -1]))[0].status == Status.INVALID_INPUT


def test_an_assignment_has_a_derivative_of_zero_or_nan(solve):
    rng, ones, eye = np.random.default_rng(0), np.ones(3), np.eye(3)
    A = np.vstack([np.kron(eye, ones), np.kron(ones, eye)])
    for _ in range(20):
        q = rng.integers(3, size=9) + 1e5 * (rng.random(9) < 0.2)
        found, slopes = solve(padded(np.zeros((9, 9)), q, A=A, b=1, lb=0))
        if found.status == Status.SOLVED:
            assert not (abs(slopes["q"][:9]) > 2e-3).any()
        else:
            assert solve.method == "admm"

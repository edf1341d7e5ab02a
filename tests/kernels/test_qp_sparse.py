import ctypes
import os

import equinox as eqx
import jax
import numpy as np
import pytest
import scipy.optimize
import scipy.sparse
from jax.experimental.sparse import BCOO

from benchmarks import qp_problems
from benchmarks.qp_problems import as_rows, by_kind, read_maros_meszaros, residuals
from jaxopt_suite import Status, _kernels, qp
from jaxopt_suite._kernels._loader import available_simd, find_library
from jaxopt_suite.qp._backend import solve_linearized
from jaxopt_suite.qp._forms import Coo
from tests.support import data_path

pytestmark = pytest.mark.usefixtures("x64")


def worst_residual(problem, found):
    multipliers = np.concatenate([found.y, found.z, found.z_box])
    return residuals(as_rows(problem), found.check().x, multipliers).max()


def messy(rng, shape, count):
    """Unsorted entries with repeats, some outside, and many empty rows and columns."""
    used = [rng.integers(-2, size + 2, rng.integers(1, 2 * size)) for size in shape]
    row, column = (rng.choice(x, count).astype(np.int32) for x in used)
    return rng.normal(size=count) * (rng.random(count) < 0.9), row, column


def dense(values, row, column, shape):
    inside = (row >= 0) & (row < shape[0]) & (column >= 0) & (column < shape[1])
    entries = values[inside], (row[inside], column[inside])
    return scipy.sparse.coo_array(entries, shape=shape).toarray()


@pytest.mark.parametrize("simd", available_simd())
@pytest.mark.parametrize(("n", "count"), [(1, 3), (30, 60), (150, 2500)])
def test_the_factor_solves_kkt_systems_of_any_pattern(monkeypatch, simd, n, count):
    monkeypatch.setenv("JAXOPT_SUITE_SIMD", simd)
    rng, impl = np.random.default_rng(0), _kernels.choose_implementation("native")
    shapes = (n, n), (n // 3 + 1, n), (n + 2, n)
    solve = jax.jit(lambda *x: solve_linearized(*x, impl))
    for _ in range(8):
        P, A, G = (messy(rng, shape, count) for shape in shapes)
        whole = abs(dense(*P, shapes[0]))
        diagonal = 1 + whole.sum(0) + whole.sum(1), *2 * [np.arange(n, dtype=np.int32)]
        blocks = tuple(map(np.append, P, diagonal)), A, G
        P, A, G = (dense(*x, shape) for x, shape in zip(blocks, shapes, strict=True))
        delta = rng.choice([0.1, 3, np.inf], len(A) + len(G))
        f, g, kept = rng.normal(size=n), rng.normal(size=len(delta)), delta < np.inf
        C = np.vstack([A, G])[kept]
        kkt = np.block([[(P + P.T) / 2, C.T], [C, -np.diag(delta[kept])]])
        matrices = tuple(
            Coo(*x, shape) for x, shape in zip(blocks, shapes, strict=True)
        )
        x, y = solve(matrices, delta, f, g)
        expected = np.linalg.solve(kkt, np.append(f, g[kept]))
        np.testing.assert_allclose(np.append(x, y[kept]), expected, atol=1e-9)


def test_a_batch_of_linear_programs_with_a_pattern_each_matches_highs():
    rng, shape = np.random.default_rng(0), (90, 70)
    entries = [messy(rng, shape, 200) for _ in range(24)]
    values, *indices = map(np.stack, zip(*entries, strict=True))
    q, h = rng.normal(size=(24, 70)), rng.random((24, 90))
    h[0], values[1], q[2, 0] = -1, np.nan, np.inf

    def solve(values, indices, q, h):
        G = BCOO((values, indices), shape=shape)
        return qp.solve_qp(None, q, G, h, lb=-1.0, ub=2.0, backend="native")

    found = jax.vmap(solve)(values, np.stack(indices, -1), q, h)
    assert found.status[:3].tolist() == [Status.INFEASIBLE, *2 * [Status.NON_FINITE]]
    assert found.success[3:].all()
    for i in range(3, 24):
        G = dense(*entries[i], shape)
        expected = scipy.optimize.linprog(q[i], G, h[i], bounds=(-1, 2)).fun
        assert found.value[i] == pytest.approx(expected)


@pytest.mark.parametrize(
    "problem",
    [
        lambda: qp_problems.lasso(60, 4000),  # dense columns
        lambda: by_kind(qp_problems.portfolio(4000, 100)),  # dense rows
        lambda: qp_problems.random_sparse(600),  # wide supernodes, on both threads
        lambda: qp_problems.random_sparse(4500),  # too much fill to factor
    ],
    ids=["lasso", "portfolio", "fill", "matrix-free"],
)
def test_large_problems_meet_their_tolerance_and_repeat_bit_for_bit(problem):
    p = problem()
    first, second = (qp.solve_qp(**p, rtol=0, atol=1e-6) for _ in range(2))
    assert worst_residual(p, first) < 1e-6
    np.testing.assert_array_equal(first.x, second.x)


@pytest.mark.parametrize("name", ["QSHIP04L", "STADAT3", "YAO", "AUG2DCQP"])
def test_hard_maros_meszaros_problems(name):
    p = by_kind(read_maros_meszaros(data_path(f"maros_meszaros_large/{name}.mat")))
    assert worst_residual(p, qp.solve_qp(**p, rtol=0, atol=1e-6)) < 1e-6


def test_a_sparse_saddle_and_a_sparse_ray_are_told():
    n = 2000
    bands = scipy.sparse.diags_array([-1.0, 2, -1], offsets=[-1, 0, 1], shape=(n, n))
    shifted = bands - 1e-3 * scipy.sparse.eye_array(n)
    assert qp.solve_qp(shifted, np.ones(n)).status == Status.NON_CONVEX
    ends = scipy.sparse.coo_array(([1.0, 1], 2 * ([0, n - 1],)))
    assert qp.solve_qp(bands - ends, np.ones(n)).status == Status.UNBOUNDED


def test_factors_saved_with_a_gram_matrix_open_beside_one(monkeypatch, tmp_path):
    G = np.random.default_rng(0).normal(size=(11, 2))
    saved = qp.factor_qp(np.eye(2), G)
    eqx.tree_serialise_leaves(tmp_path / "factors.eqx", saved)
    monkeypatch.setattr("jaxopt_suite.qp._solve._ACTIVE_SET_ROWS", 5)
    # Without its own jit, which has seen these shapes.
    monkeypatch.setattr(qp._solve, "_factor", qp._solve._factor.__wrapped__)
    like = qp.factor_qp(np.eye(2), G), np.zeros((11 + 2, 11 + 2))
    loaded = eqx.tree_deserialise_leaves(tmp_path / "factors.eqx", like)
    assert eqx.tree_equal(jax.tree.leaves(loaded[0]), jax.tree.leaves(saved)[:-1])
    assert qp.solve_qp(loaded[0], np.ones(2), h=1.0).success


@pytest.mark.parametrize("backend", ["native", "jax"])
def test_a_loose_tolerance_gives_the_derivative_of_the_solution(backend):
    rng, shape = np.random.default_rng(0), (140, 100)
    G = scipy.sparse.random_array(
        shape, density=0.04, rng=rng, data_sampler=rng.standard_normal
    )
    q, h = rng.normal(size=(16, 100)), rng.random((16, 140))

    @jax.vmap
    def slopes(q, h):
        def value(h):
            box = {"lb": -3.0, "ub": 3.0}
            return q @ qp.solve_qp(None, q, G, h, **box, rtol=1e-2, backend=backend).x

        return jax.grad(value)(h)

    for found, *problem in zip(slopes(q, h), q, h, strict=True):
        oracle = scipy.optimize.linprog(problem[0], G, problem[1], bounds=(-3, 3))
        np.testing.assert_allclose(found, oracle.ineqlin.marginals, atol=1e-7)


def grid_network(side):
    """The incidence matrix of a grid, with an arc each way between neighbours."""
    path = scipy.sparse.diags_array([1.0, -1], offsets=[0, 1], shape=(side - 1, side))
    eye, kron = scipy.sparse.eye_array(side), scipy.sparse.kron
    arcs = scipy.sparse.vstack([kron(eye, path), kron(path, eye)])
    return scipy.sparse.hstack([arcs.T, -arcs.T])


@pytest.mark.parametrize("cap", [np.inf, 1e10])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_degenerate_network_flow_is_solved_with_huge_bounds_or_none(dtype, cap):
    rng, A = np.random.default_rng(0), grid_network(30).astype(dtype)
    costs, b = rng.integers(1, 9, A.shape[1]), rng.integers(-5, 6, 900)
    b[0] -= b.sum()
    found = qp.solve_qp(None, costs, A=A, b=b, lb=0.0, ub=cap).check()
    oracle = scipy.optimize.linprog(costs, A_eq=A, b_eq=b)
    assert found.value == pytest.approx(oracle.fun)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_flow_around_a_free_cycle_excuses_no_imbalance_at_a_loose_tolerance(dtype):
    rng, A = np.random.default_rng(0), grid_network(10).astype(dtype)
    costs, b = rng.uniform(1, 100, (12, 360)), rng.integers(-900, 900, (12, 100))
    costs[:, 5], b[:, 0] = -costs[:, 185], 50 - b[:, 1:].sum(1)
    solve = jax.vmap(lambda q, b: qp.solve_qp(None, q, A=A, b=b, lb=0.0, rtol=1e-3))
    found = solve(costs.astype(dtype), b)
    # Spread over all nodes, that imbalance is about the tolerance of ordinary flows.
    assert abs(found.x[found.success]).max(initial=0) < 1e6


def test_noise_in_a_pinned_variable_does_not_spoil_a_derivative():
    rng, A = np.random.default_rng(0), grid_network(5)
    laplacian, delta = (A @ A.T).toarray(), np.zeros(1)
    f, impl = rng.normal(size=25), _kernels.choose_implementation("native")
    matrices = laplacian, np.eye(1, 25), np.zeros((0, 25))
    x, _ = solve_linearized(matrices, delta, f, np.array([1e-31]), impl)
    np.testing.assert_allclose(x[1:], np.linalg.solve(laplacian[1:, 1:], f[1:]))


def test_where_the_matrix_free_try_fails_the_factor_takes_over():
    p = by_kind(read_maros_meszaros(data_path("maros_meszaros_large/CVXQP1_L.mat")))
    assert worst_residual(p, qp.solve_qp(**p, rtol=0, atol=1e-2)) < 1e-2


def work_done():
    counts = (ctypes.c_int64 * 2)()
    ctypes.CDLL(find_library()).jaxopt_suite_qp_work_done(counts)
    return np.array(counts)


def test_solves_share_one_analysis_and_their_derivatives_one_factor():
    rng, n = np.random.default_rng(0), 203
    G = scipy.sparse.diags_array([1.0, -1.0], offsets=[0, 1], shape=(n - 1, n))
    factored = qp.factor_qp(scipy.sparse.eye_array(n), G)
    noisy, direction = np.linspace(0, 30, n) + rng.normal(size=(2, n))

    def loss(y):
        return (qp.solve_qp(factored, -y, h=0.0).x ** 3).sum()

    before = work_done()
    jax.block_until_ready(jax.vmap(loss)(rng.normal(size=(8, n))))
    analyses, _ = work_done() - before
    assert 1 <= analyses <= os.cpu_count()  # threads may meet a new pattern at once
    slope = jax.jvp(loss, (noisy,), (direction,))[1].block_until_ready()
    assert jax.grad(loss)(noisy) @ direction == pytest.approx(slope)
    bent = jax.jvp(jax.grad(loss), (noisy,), (direction,))[1].block_until_ready()
    np.testing.assert_array_equal(work_done() - before, [analyses, 1])
    ahead, behind = (jax.grad(loss)(noisy + t * direction) for t in (1e-7, -1e-7))
    np.testing.assert_allclose(bent, (ahead - behind) / 2e-7, 1e-5, 1e-5)
    # Other active rows make another system.
    assert abs(jax.grad(loss)(-noisy) - 3 * noisy.mean() ** 2).max() < 1e-6

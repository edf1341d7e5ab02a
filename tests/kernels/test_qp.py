import jax
import jax.numpy as jnp
import numpy as np
import pytest

from benchmarks.qp_problems import batch_errors, dense_batch
from jaxopt_suite import Status, _kernels, qp
from jaxopt_suite._kernels._loader import available_simd
from jaxopt_suite.qp._backend import solve_linearized
from tests.support import assert_close, take


def solve_all(batch, **settings):
    return jax.vmap(lambda p: qp.solve_qp(**p, backend="native", **settings))(batch)


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("simd", available_simd())
@pytest.mark.parametrize("shape", [(1, 0, 1), (8, 8, 3), (13, 2, 41), (70, 9, 66)])
def test_every_instruction_set_and_ragged_size(monkeypatch, simd, shape):
    monkeypatch.setenv("JAXOPT_SUITE_SIMD", simd)
    batch = dense_batch(37, *shape)
    for method in ("active_set", "interior_point"):
        found = solve_all(batch, method=method).check()
        assert batch_errors(batch, found.x, found.y, found.z).max() < 1e-7


def sparse_batch(densities, n=83):
    """P has a null space and few entries. Each problem has a pattern of its own."""
    rng, problems = np.random.default_rng(0), []
    for density in densities:
        root, A, G = (
            rng.normal(size=(m, n)) * (rng.random((m, n)) < density) + np.eye(m, n)
            for m in (40, 9, 50)
        )
        x = rng.uniform(-0.5, 0.5, n)
        vectors = {"q": rng.normal(size=n), "b": A @ x, "h": G @ x + rng.random(50)}
        problems.append({"P": root.T @ root, "A": A, "G": G, **vectors})
    return jax.tree.map(lambda *x: np.stack(x), *problems)


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("method", ["interior_point", "admm"])
def test_sparse_factors_meet_the_optimality_conditions(method):
    # From no fill to a dense matrix, in runs that share their scratch memory.
    batch = sparse_batch(8 * [0, 0.03, 0.5, 0.01, 0.02])
    batch["P"][-1, 70, 70], batch["A"][8, 0, 0] = -1, np.nan
    found = jax.vmap(
        lambda p: qp.solve_qp(**p, lb=-1, ub=1, method=method, backend="native")
    )(batch)
    expected = np.zeros(40)
    expected[-1], expected[8] = Status.NON_CONVEX, Status.NON_FINITE
    np.testing.assert_array_equal(found.status, expected)
    for i in np.flatnonzero(found.success):
        P, q, G, h, A, b = (batch[name][i] for name in "PqGhAb")
        x, y, z, box = (
            np.array(v[i]) for v in (found.x, found.y, found.z, found.z_box)
        )
        errors = P @ x + q + A.T @ y + G.T @ z + box, A @ x - b, z * (G @ x - h)
        assert abs(np.concatenate([*errors, box * (x - np.sign(box))])).max() < 1e-6
        assert min(z.min(), (h - G @ x).min(), 1 - abs(x).max()) > -1e-6


def test_a_broken_problem_leaves_nothing_in_the_scratch_memory():
    batch = dense_batch(256, 5, 1, 6)
    expected = solve_all(batch).check()
    batch["P"][::8, 1, 2], batch["q"][2::8], batch["G"][4::8, 0] = np.nan, 3e38, np.inf
    batch["P"][6::8] *= -1
    found = solve_all(batch)
    assert (found.status[6::8] == Status.NON_CONVEX).all()
    assert_close(take(found, np.s_[1::2]), take(expected, np.s_[1::2]), 0)


def test_the_handler_itself_refuses_shapes_that_disagree():
    P, A, G, *vectors = map(jnp.ones, [(3, 3), (1, 3), (1, 2), 2, 3, 2])
    impl = _kernels.choose_implementation("native")
    with pytest.raises(jax.errors.JaxRuntimeError, match="do not agree"):
        jax.block_until_ready(solve_linearized((P, A, G), *vectors, impl))


@pytest.mark.usefixtures("x64")
def test_low_rank_and_fully_degenerate_problems_are_solved():
    rng, labels, t = np.random.default_rng(0), np.repeat([1.0, -1], 18), np.arange(36)
    points = (rng.normal(size=(200, 36, 4)) + 5) * 10 ** rng.uniform(
        -1, 1.5, (200, 1, 4)
    )
    signed = points * labels[:, None]
    dual = {"q": -np.ones(36), "A": labels[None], "b": 0.0, "lb": 0.0, "ub": 80.0}
    found = jax.vmap(lambda P: qp.solve_qp(P, **dual))(signed @ signed.mT).check()
    weights = np.einsum("bij,bi->bj", signed, found.x)
    margins = np.einsum("bij,bj->bi", signed, weights) + labels * found.y
    primal = (weights**2).sum(1) / 2 + 80 * np.maximum(1 - margins, 0).sum(1)
    np.testing.assert_allclose(-found.value, primal, 1e-5)

    # An exact blur of sparse spikes: every multiplier is 0, and P is singular.
    blurs = np.exp(-((t[:, None] - t) ** 2) / rng.uniform(2, 30, (200, 1, 1)))
    spikes = rng.random((200, 36)) * (rng.random((200, 36)) < 0.15)
    P = blurs.mT @ blurs
    q = -np.einsum("bij,bj->bi", P, spikes)
    found = jax.vmap(lambda P, q: qp.solve_qp(P, q, lb=0.0))(P, q).check()
    np.testing.assert_allclose(found.value, (q * spikes).sum(1) / 2, 1e-9)

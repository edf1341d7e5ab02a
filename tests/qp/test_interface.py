"""Arguments, batching, derivatives, factors and sparse input."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize
import scipy.sparse
from jax.experimental import sparse
from jax.flatten_util import ravel_pytree
from jax.sharding import PartitionSpec

from benchmarks.qp_problems import dense_batch, portfolio, residuals
from jaxopt_suite import Status, qp
from tests.support import assert_close, take, two_devices

solve = functools.partial(qp.solve_qp, backend="native")
BACKENDS = pytest.mark.parametrize("backend", ["native", "jax"])
P, Q = np.eye(3), -np.array([1.0, 2, 3])


@BACKENDS
def test_q2_no_constraints_at_all(backend):
    found = qp.solve_qp(P, Q, np.zeros((0, 3)), np.zeros(0), backend=backend).check()
    assert_close(found.x, -Q)
    assert (found.y.shape, found.z.shape, found.z_box.shape) == ((0,), (0,), (3,))


@pytest.mark.parametrize("method", ["active_set", "interior_point", "admm"])
def test_q2_one_block_alone(method):
    for block, x in (
        ({}, [1, 2, 3]),
        ({"ub": 2}, [1, 2, 2]),
        ({"G": [[1, 0, 0]], "h_lower": [4]}, [4, 2, 3]),
        ({"A": [[1, 1, 1]], "b": [3]}, [0, 1, 2]),
    ):
        assert_close(solve(P, Q, **block, method=method).check().x, np.array(x))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"G": np.ones((2, 3)), "h": [1]}, r"h must .*\(2,\).* G .*\(2, 3\).*\(1,\)"),
        ({"G": np.ones((2, 4)), "h": [1, 1]}, r"G must .*P of shape \(3, 3\)"),
        ({"G": np.ones((2, 3))}, "G needs the vector h"),
        ({"b": [1]}, "b needs the matrix A"),
        ({"P": np.ones((2, 3, 3))}, "use jax.vmap"),
        ({"penalty": {"rows": 1}}, "penalty may have the keys"),
        (
            {"lb": 0, "penalty": {"box": [1, 2]}},
            r"penalty\['box'\] must have shape \(3,\)",
        ),
        ({"smoothing": 0.0}, "smoothing must be in"),
        ({"history": True}, "backend must be 'auto' or 'jax'"),
    ],
)
def test_q8_wrong_arguments_are_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        solve(**{"P": P, "q": Q} | arguments)


def test_penalties_are_kept_row_by_row():
    found = solve(P, Q, ub=0.0, penalty={"box": [np.inf, 0.5, 0]}).check()
    assert_close((found.x, found.violation.box), (np.array([0, 1.5, 3]),) * 2)
    assert_close(found.z_box, np.array([1, 0.5, 0]))
    assert_close(found.value, -1.875 + 0.75 - 4.5)


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("kind", ["feasible", "soft", "infeasible"])
def test_derivatives_of_every_result_in_all_the_data(kind):
    p = take(dense_batch(1, 6, 2, 5), 0) | {
        "lb": np.full(6, -3.0),
        "ub": np.full(6, 0.9),
    }
    p["h_lower"] = p["h"] - 1.5
    weight = {"feasible": 1e3, "soft": 0.3, "infeasible": np.inf}[kind]
    p["penalty"] = {"eq": np.full(2, weight), "ineq": np.full(5, weight), "box": weight}
    if kind == "infeasible":
        p["b"] = p["b"] + 30
    point, unravel = ravel_pytree(p)
    direction = np.random.default_rng(0).normal(size=point.shape)
    slopes, gradient, status = directional(unravel(point), unravel(direction))
    assert status == (Status.INFEASIBLE if kind == "infeasible" else Status.SOLVED)
    above, below = (results(unravel(point + h * direction))[0] for h in (1e-4, -1e-4))
    for slope, a, b in zip(slopes, above, below, strict=True):
        size = max(np.abs(slope).max(), 1)
        np.testing.assert_allclose(slope, (a - b) / 2e-4, 0, 1e-4 * size)
    total = sum(x.sum() for x in slopes)
    assert_close(ravel_pytree(gradient)[0] @ direction, total, 1e-7)


@jax.jit
def results(p):
    s = solve(**p)
    return (s.x, s.y, s.z, s.z_box, s.value, *s.violation), s.status


@jax.jit
def directional(p, direction):
    _, slopes, status = jax.jvp(results, (p,), (direction,), has_aux=True)
    return slopes, jax.grad(lambda p: sum(x.sum() for x in results(p)[0]))(p), status


@pytest.mark.usefixtures("x64")
def test_smoothing_gives_a_linear_program_the_slope_of_its_central_path():
    def x(q, smoothing=0.1):
        return solve(np.zeros((1, 1)), q[None], lb=0.0, ub=1.0, smoothing=smoothing).x[
            0
        ]

    # The path solves q = 0.1 / x - 0.1 / (1 - x).
    q, slope = jnp.asarray(0.1 / 0.2 - 0.1 / 0.8), -1 / (0.1 / 0.2**2 + 0.1 / 0.8**2)
    assert_close(np.array(jax.value_and_grad(x)(q)), np.array([0, slope]), 1e-6)
    with pytest.raises(TypeError, match="no second derivative"):
        jax.eval_shape(jax.hessian(x), q)


@BACKENDS
def test_factors_warm_starts_and_nested_batches_give_the_plain_result(backend):
    p = take(dense_batch(1, 6, 2, 5), 0)
    qs = np.random.default_rng(0).normal(size=(2, 3, 6)).astype("f4")
    expected = np.array([[solve(**p | {"q": q}).x for q in row] for row in qs])
    earlier = solve(**p)
    factored = qp.factor_qp(p["P"], p["G"], p["A"])

    def one(q):
        vectors = {"h": p["h"], "b": p["b"]}
        return qp.solve_qp(factored, q, **vectors, init=earlier, backend=backend)

    assert_close(jax.vmap(jax.vmap(one))(qs).check().x, expected)
    with pytest.raises(ValueError, match="G and A must be None"):
        qp.solve_qp(factored, qs[0, 0], p["G"], p["h"])


def test_derivatives_reach_the_matrices_through_the_factors():
    slope = jax.grad(lambda P: solve(qp.factor_qp(P), Q).x[0])(P)
    assert_close(slope[0], np.array([-1, -1, -1.5]))


@pytest.mark.usefixtures("accelerator")
def test_vmap_makes_one_call_of_the_kernel_on_a_cpu_alone():
    traced = jax.jit(jax.vmap(lambda p: qp.solve_qp(**p))).trace(
        dense_batch(4, 6, 2, 5)
    )
    for platform, calls in (("cpu", 1), ("cuda", 0)):
        text = traced.lower(lowering_platforms=(platform,)).as_text()
        assert text.count("@jaxopt_suite_qp") == calls


def test_small_sparse_input_gives_the_dense_result():
    G = sparse.BCOO.fromdense(jnp.array([[0.0, 1, 1]]), nse=4)  # with padding
    found = solve(scipy.sparse.eye_array(3), Q, G, [1]).check()
    assert_close(found.x, np.array([1, 0, 1]))


@pytest.mark.usefixtures("x64")
def test_large_sparse_input_is_never_dense():
    p = portfolio(2000, 20)

    def loss(q, scale):
        P = sparse.BCOO.from_scipy_sparse(p["P"]) * scale
        found = qp.solve_qp(**p | {"P": P, "q": q}, rtol=0, atol=1e-6)
        return found.x @ np.cos(np.arange(len(q))), found

    run = jax.jit(jax.value_and_grad(loss, has_aux=True)).lower(p["q"], 1.0).compile()
    assert run.memory_analysis().temp_size_in_bytes < 2000**2
    (_, found), gradient = run(p["q"], 1.0)
    assert residuals(p, found.check().x, found.z).max() <= 1e-6
    (above, _), (below, _) = (run(p["q"] + h * gradient, 1.0)[0] for h in (1e-2, -1e-2))
    assert_close((above - below) / 2e-2, gradient @ gradient, 0.02)
    assert run(p["q"], -1.0)[0][1].status == Status.NON_CONVEX


def test_a_long_chain_shows_its_slight_negative_curvature():
    n = 3000  # the chain's least eigenvalue is 1.1e-6
    chain = scipy.sparse.diags([-1.0, 2, -1], [-1, 0, 1], (n, n))
    with jax.enable_x64(True):
        for shift, status in (1e-6, Status.SOLVED), (2e-6, Status.NON_CONVEX):
            P = chain - shift * scipy.sparse.eye(n)
            assert qp.solve_qp(P, np.zeros(n), lb=-1, ub=1).status == status


def test_a_bound_may_be_one_number_and_a_penalty_needs_its_block():
    found = qp.solve_qp(np.eye(2), [-1, -1], np.eye(2), 0.25)
    np.testing.assert_allclose(found.x, 0.25, 1e-6)
    with pytest.raises(ValueError, match=r"penalty\['ineq'\] needs G"):
        qp.solve_qp(np.eye(2), [-1, -1], ub=0.25, penalty={"ineq": 1.0})


@pytest.mark.parametrize("make", [np.triu, np.tril, scipy.sparse.triu, jnp.triu])
def test_q7_a_concrete_triangle_is_refused(make):
    with pytest.raises(ValueError, match="one side of its diagonal"):
        qp.solve_qp(make(np.array([[2.0, 1], [1, 2]])), [-1, -1])


def test_pure_jax_solves_portfolios_with_a_turnover_cap():
    rng, n = np.random.default_rng(1), 40
    loadings = 0.01 * rng.normal(size=(n, 4)) + 0.01
    risk = 5 * (loadings @ loadings.T + np.diag(rng.uniform(1e-4, 6e-4, n)))
    eye, zeros, ones = np.eye(n), np.zeros(n), np.ones(n)

    def invest(returns, held, backend):
        return qp.solve_qp(
            np.pad(risk, (0, n)),
            jnp.append(-returns, zeros),
            np.block([[eye, -eye], [-eye, -eye], [zeros, ones]]),
            jnp.hstack([held, -held, 0.5]),
            np.append(ones, zeros)[None],
            1.0,
            np.append(zeros, -np.inf * ones),
            np.append(0.2 * ones, np.inf * ones),
            backend=backend,
        )

    batch = 1e-3 * rng.normal(size=(16, n)), rng.dirichlet(0.5 * ones, 16)
    kernel, pure = (
        jax.vmap(invest, (0, 0, None))(*batch, backend).check().x[:, :n]
        for backend in ("native", "jax")
    )
    np.testing.assert_allclose(pure, kernel, 0, 1e-5)


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("backend", ["native", "jax"])
def test_a_free_unknown_of_1e6_leaves_a_far_minimax_fit_its_digits(backend):
    rng, ones = np.random.default_rng(0), np.ones((7, 1))
    for _ in range(4):
        X = np.hstack([ones, rng.integers(400, 600, (7, 2))])
        y = X @ [50, 0.01, 0.02] + 0.01 * rng.normal(size=7)
        G, h = np.block([[X, -ones], [-X, -ones]]), np.append(y, -y)
        least = scipy.optimize.linprog([0, 0, 0, 1], G, h, bounds=(None, None)).fun
        P, q = np.diag([0.0, 0, 0, 0, 1]), [0, 0, 0, 1, -1e6]
        G, h = np.pad(G, ((0, 0), (0, 1))), h + 1000 * G.sum(1)
        found = qp.solve_qp(P, q, G, h, backend=backend).check()
        np.testing.assert_allclose(found.x[3] - 1000, least, 1e-5)


def test_an_unstable_plant_is_solved_and_its_rows_fix_x():
    eye = np.eye(12, dtype="f4")

    def solve(q):
        G = eye[1:] - 2 * eye[:-1]
        return qp.solve_qp(eye, q, G, 0.1, eye[:1], 1.0, h_lower=-0.1).x

    x, dx = jax.jvp(solve, (0 * eye[0],), (eye.sum(0),))
    np.testing.assert_allclose(x, 0.1 + 0.9 * 2.0 ** np.arange(12), 1e-5)
    np.testing.assert_allclose(dx, 0, atol=1e-5)


def test_the_default_on_a_cpu_does_not_trace_the_jax_solver():
    def equations(**settings):
        traced = jax.make_jaxpr(lambda q: qp.solve_qp(P, q, ub=2, **settings).x)(Q)
        return str(traced).count(" = ")

    assert equations() == equations(backend="native") < 300
    assert equations(backend="jax") > 1000


@pytest.mark.parametrize("name", ["rtol", "atol", "smoothing"])
def test_s9_a_bad_traced_setting_is_invalid_input(name):
    values = jnp.array([1e-4, np.nan, np.inf, -1])
    found = jax.vmap(lambda value: solve(P, Q, ub=2, **{name: value}))(values)
    assert found.status.tolist() == [Status.SOLVED] + 3 * [Status.INVALID_INPUT]
    assert not found.steps[1:].any()


@pytest.mark.parametrize(
    ("size", "settings"),
    [
        (3, {"backend": "jax", "smoothing": 0.1}),
        (3, {"policy": qp.DeepFlexQP.pretrained()}),
        (2000, {}),
    ],
    ids=["jax", "policy", "sparse"],
)
def test_a_gradient_is_traced_in_shard_map_with_shared_matrices(size, settings):
    eye = scipy.sparse.eye(size)

    def loss(h):
        return qp.solve_qp(eye, np.ones(size), eye, h, **settings).x.sum()

    spec = PartitionSpec("devices")
    sharded = jax.shard_map(
        jax.grad(loss), mesh=two_devices(), in_specs=spec, out_specs=spec
    )
    assert jax.eval_shape(sharded, jnp.ones(2 * size)).shape == (2 * size,)

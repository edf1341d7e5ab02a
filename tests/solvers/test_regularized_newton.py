import equinox as eqx
import jax
import jax.numpy as jnp
import lineax as lx
import numpy as np
import pytest
import scipy.optimize
import scipy.special
import sklearn.datasets
from jax.experimental.sparse import BCOO

from jaxopt_suite import Status, solvers
from jaxopt_suite._core import Objective
from jaxopt_suite.solvers._newton._curvature import curvature_at


def residuals(x):
    return jnp.stack([1 - x[0], 10 * (x[1] - x[0] ** 2)])


def rosenbrock(x):
    return (residuals(x) ** 2).sum()


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize(("power", "steps"), [(None, 51), (2, 49), (5, 57)])
def test_the_step_counts_are_those_of_the_authors_code(power, steps):
    found = solvers.regularized_newton(
        (lambda x: rosenbrock(x) ** (power / 2) / power) if power else rosenbrock,
        np.array([-2.0, 2.0]),
        curvature=solvers.GaussNewtonCurvature(residuals, power=power)
        if power
        else "exact",
        target=1e-8,
        history=True,
    ).check()
    assert abs(found.steps - steps) <= 1
    assert (np.diff(found.history.value[: found.steps]) < 0).all()
    if not power:
        first = 87.403028, 10.568933, 6.214621, 5.925896
        np.testing.assert_allclose(found.history.value[:4], first, rtol=1e-6)


def fit(x, a, b, scale, mix, xp=jnp):
    r = a @ x - b
    return scale * ((1 - mix) * r**2 + mix * xp.logaddexp(r, -r)).sum()


@pytest.mark.parametrize(
    "settings",
    [{}, {"method": "cg"}, {"curvature": "zero", "max_steps": 30_000}],
    ids=str,
)
def test_solved_is_never_false_in_float32(settings):
    solved = 0
    for seed in range(60):
        rng = np.random.default_rng(seed)
        units = 10.0 ** rng.uniform(-1, 1, 5) * 10.0 ** rng.integers(-3, 4)
        plain = rng.normal(size=(12, 5)) + seed % 3 * 3 * rng.normal(size=(12, 1))
        b = plain @ rng.normal(size=5) + rng.normal(size=12) * rng.choice([0, 0.01, 1])
        scale, mix = 10.0 ** int(rng.integers(-6, 7)), float(seed % 2)
        start = rng.normal(size=5) * 10.0 ** rng.integers(0, 3) / units
        found = solvers.regularized_newton(
            fit, start, args=(plain * units, b, scale, mix), **settings
        )
        assert found.status in (Status.SOLVED, Status.STALLED, Status.MAX_STEPS)
        if found.success:
            x, args = np.asarray(found.x, float) * units, (plain, b, 1, mix, np)
            least = scipy.optimize.minimize(fit, x, args, tol=1e-12).fun
            assert fit(x, *args) - least <= 1e-5 * least + 1e-8, seed
            solved += 1
    assert solved >= (40 if "curvature" in settings else 57)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_column_of_years_is_fitted_as_it_is(dtype):
    for seed in range(20):
        rng = np.random.default_rng(seed)
        a = np.c_[np.ones(12), 2020 + np.arange(12) % 3, rng.normal(size=(12, 3))]
        b = (a - a.mean(0)) @ rng.normal(size=5) + rng.normal(size=12)
        with jax.enable_x64(dtype == "float64"):
            found = solvers.regularized_newton(fit, np.zeros(5), args=(a, b, 1.0, 0.0))
        error = a @ (np.asarray(found.check().x, float) - np.linalg.lstsq(a, b)[0])
        assert abs(error).max() < {"float32": 0.01, "float64": 1e-9}[dtype]


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("degree", [1, 3, 4, 5])
def test_products_alone_miss_no_soft_direction(degree):
    solved = 0
    for seed in range(5):
        rng = np.random.default_rng(seed)
        t, plain = rng.uniform(-1, 1, 160), rng.normal(size=(160, 70))
        a = plain.copy()
        plain[:, : degree + 1] = np.vander(t, degree + 1)
        a[:, : degree + 1] = np.vander(2010 + 2 * t, degree + 1)
        b = plain @ rng.normal(size=70) + rng.normal(size=160)
        found = solvers.regularized_newton(
            fit, np.zeros(70), args=(a, b, 1.0, 0.0), method="cg", max_steps=100
        )
        if found.success:
            assert found.value == pytest.approx(np.linalg.lstsq(plain, b)[1][0], 1e-6)
            solved += 1
    assert solved == 5 or degree > 1


def test_products_alone_miss_no_shallow_saddle():
    turn = np.linalg.qr(np.random.default_rng(0).normal(size=(70, 70)))[0]
    hessian = turn * np.r_[-1e-4, np.geomspace(1e-3, 1, 69)] @ turn.T
    found = solvers.regularized_newton(
        lambda x: x @ hessian.astype("f") @ x, np.zeros(70), method="cg"
    )
    assert found.status in (Status.STALLED, Status.NON_CONVEX)


def test_a_robust_loss_of_large_residuals_on_raw_features_in_float32():
    def loss(x, a, b, xp=jnp):
        return xp.sqrt(1 + (a @ x - b) ** 2).sum()

    for seed in range(10):
        rng = np.random.default_rng(seed)
        plain = np.c_[np.ones(200), rng.normal(size=(200, 3))]
        a = plain * [1, 10, 500, 1e-6] + [0, 2005, 101325, 0]
        b = 300 * (plain @ rng.normal(size=4) + rng.standard_t(2, 200))
        found = solvers.regularized_newton(loss, np.zeros(4), args=(a, b)).check()
        least = scipy.optimize.minimize(loss, np.zeros(4), (plain, b, np)).fun
        assert found.value == pytest.approx(least, 1e-5)


def logistic(x, rows):
    return jax.nn.softplus(-(rows @ x)).sum() + x[1:] @ x[1:] / 2


def test_the_raw_breast_cancer_data_in_float32():
    features, labels = sklearn.datasets.load_breast_cancer(return_X_y=True)
    signed = np.c_[np.ones(len(labels)), features] * (2 * labels[:, None] - 1)
    ridge = np.diag(np.arange(31) > 0)
    for seed in range(20):
        rows = np.random.default_rng(seed).permutation(signed)[:400]
        found = solvers.regularized_newton(logistic, np.zeros(31), args=(rows,))
        x = np.asarray(found.check().x, float)
        p = scipy.special.expit(-rows @ x)
        gradient, hessian = ridge @ x - p @ rows, rows.T * p * (1 - p) @ rows + ridge
        assert gradient @ np.linalg.solve(hessian, gradient) < 1e-6


def test_secant_steps_form_few_curvatures_and_pass_the_same_test():
    rng, formed = np.random.default_rng(0), []

    def factors(x, rows):
        jax.debug.callback(lambda: formed.append(1))
        chances = jax.nn.sigmoid(rows @ x)
        return rows, chances * (1 - chances)

    curvature = solvers.WeightedGaussNewtonCurvature(
        factors, regularizer_fn=lambda x, _: x[1:] @ x[1:] / 2
    )
    for start in 0, 3:
        rows, ridge = rng.normal(0.1, 1, (600, 32)), np.diag(np.arange(32) > 0)
        found = solvers.regularized_newton(
            logistic, np.full(32, start), args=(rows,), curvature=curvature
        )
        x = np.asarray(found.check().x, float)
        p = scipy.special.expit(-rows @ x)
        gradient, hessian = ridge @ x - p @ rows, rows.T * p * (1 - p) @ rows + ridge
        assert gradient @ np.linalg.solve(hessian, gradient) < 1e-8
        assert 2 * len(formed) < found.steps < 30
        formed.clear()
    with pytest.raises(ValueError, match="step_rule"):
        solvers.regularized_newton(rosenbrock, [0, 1], step_rule="secant", method="cg")


@pytest.mark.parametrize("n_batch", [0, 1])
def test_sparse_features_give_the_dense_curvature(monkeypatch, n_batch):
    monkeypatch.setattr("jaxopt_suite.solvers._newton._curvature._SLAB_ENTRIES", 12)
    a, w = A[:10, :3] * (A[:10, :3] > 0), A[:10, 4]
    sparse = BCOO.fromdense(a, nse=3 if n_batch else 25, n_batch=n_batch)
    curvature = solvers.WeightedGaussNewtonCurvature(lambda x: (sparse, w))

    @jax.jit
    def both(x):
        problem = Objective(jnp.sum, x)
        return curvature(x).as_matrix(), curvature_at(curvature, problem, x).matrix()

    np.testing.assert_allclose(both(np.zeros(3)), [a.T * w @ a] * 2, atol=1e-5)


def test_finished_and_failed_elements_of_a_batch_search_no_more():
    calls = []

    def solve(rows):
        def f(x):
            jax.debug.callback(lambda: calls.append(1))
            return logistic(x, rows)

        return solvers.regularized_newton(f, np.zeros(3))

    batch = np.random.default_rng(0).normal(0.3, 1, (3, 40, 3))
    batch[1, 0, 0] = np.nan
    batch[2] *= [1, 300, 1e-2]
    found = jax.block_until_ready(jax.jit(jax.vmap(solve))(batch))
    jax.effects_barrier()
    assert list(found.status) == [Status.SOLVED, Status.NON_FINITE, Status.SOLVED]
    assert len(calls) < 10 * found.steps.max()


def test_a_constant_a_flat_minimum_a_plateau_and_a_redundancy():
    problems = [
        lambda x: 1e9 + jnp.cosh(x - 2).sum(),
        lambda x: (x**4).sum(),
        lambda x: -jnp.exp(-((x - 50) ** 2).sum()),
        lambda x: jnp.cosh(x.sum() - 5),
        lambda x: (x[0] - 1) ** 2 + jax.nn.sigmoid(4000 * x[1]),
    ]

    def f(x, index):
        return jax.lax.switch(index, problems, x)

    offset, flat, plateau, redundant, saturated = (
        solvers.regularized_newton(f, np.array([1.0, 0.5]), args=(np.array(i),))
        for i in range(5)
    )
    np.testing.assert_allclose(offset.check().x, 2, 1e-6)
    np.testing.assert_allclose(flat.check().x, 0, atol=1e-6)
    assert plateau.status == saturated.status == Status.STALLED
    np.testing.assert_allclose(redundant.check().x.sum(), 5, 1e-6)


@pytest.mark.usefixtures("x64")
def test_a_long_valley_beside_a_large_term_and_merged_rates():
    def arrhenius(x):
        kelvins = np.linspace(300, 400, 24)
        return x[0] * jnp.exp(-x[1] / kelvins) + x[2] * jnp.exp(-x[3] / kelvins)

    def f(x, y):
        return ((arrhenius(x) - y) ** 2).sum() + (x[4] - 1e6) ** 2 + (x[4] + 1e6) ** 2

    @jax.jit
    def fit(start, y, change):
        def solve(y):
            found = solvers.regularized_newton(f, start, args=(y,))
            return found.x, found.status

        return jax.jvp(solve, (y,), (change,), has_aux=True)

    truth = np.array([1e6, 5e3, 3, 400, 0])
    y = arrhenius(truth)
    x, slope, status = fit(truth * [2, 1.2, 0.5, 0.8, 0], y, y)
    assert status == Status.SOLVED
    np.testing.assert_allclose(x, truth, 1e-6, 1e-6)
    np.testing.assert_allclose(slope, truth * [1, 0, 1, 0, 0], 1e-5, 1e-3)
    for amplitude in 2e4, 1e6, 1e8:
        start = np.array([amplitude, 2679, 3600 - amplitude, 2679, 0])
        x, slope, _ = fit(start, y, y)
        assert x[1] == pytest.approx(x[3])
        assert np.isnan(slope).all()


def test_each_curvature_matches_its_formula():
    rng = np.random.default_rng(0)
    a, x = rng.normal(size=(7, 3)).astype("f"), rng.normal(size=3).astype("f")
    u, gram = a @ x, a.T @ a
    outer = 2 * np.outer(u @ a, u @ a)

    def model(x):
        return a @ x

    for curvature, expected in (
        (solvers.GaussNewtonCurvature(model, power=4), u @ u * gram + outer),
        (solvers.GaussNewtonCurvature(model, power=4, rank_one=True), outer),
        (
            solvers.GaussNewtonCurvature(model, lambda u: jnp.exp(u).sum()),
            a.T * np.exp(u) @ a,
        ),
        (
            solvers.FisherCurvature(model, mean=True, regularizer_fn=lambda x: x @ x),
            gram / 7 + 2 * np.eye(3),
        ),
        (solvers.WeightedGaussNewtonCurvature(lambda x: (a, model(x))), a.T * u @ a),
    ):
        found = jax.jit(lambda x: curvature(x).as_matrix())(x)  # noqa: B023
        np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-4)


def test_the_rank_one_curvature_steps_by_its_formula_and_solves():
    rng = np.random.default_rng(0)
    a = rng.normal(size=(7, 3))

    def model(x, b):
        return a @ x - b

    def f(x, b):
        return (model(x, b) ** 2).sum() ** 2 / 4

    curvature = solvers.GaussNewtonCurvature(model, power=4, rank_one=True)
    for noise in 0, 0.1, 1:
        b = a @ rng.normal(size=3) + noise * rng.normal(size=7)
        found = solvers.regularized_newton(
            f, np.zeros(3), args=(b,), curvature=curvature, metric=a.T @ a, history=True
        ).check()
        np.testing.assert_allclose(found.x, np.linalg.lstsq(a, b)[0], atol=1e-3)
        pull = a.T @ b
        damping = b @ b * np.sqrt(pull @ np.linalg.solve(a.T @ a, pull))
        matrix = 2 * np.outer(pull, pull) + damping * a.T @ a
        first = f(np.linalg.solve(matrix, b @ b * pull), b)
        assert found.history.value[0] == pytest.approx(first, rel=1e-4)


A = np.random.default_rng(1).normal(size=(1100, 130)).astype("f")
WEIGHTED = solvers.WeightedGaussNewtonCurvature(lambda x: (A, np.linspace(1, 3, 1100)))
GRAM = A.T * np.linspace(1, 3, 1100, dtype="f") @ A


@pytest.mark.parametrize(
    "settings",
    [
        {"curvature": WEIGHTED, "metric": A.T @ A},
        {
            "curvature": lambda x: lx.MatrixLinearOperator(GRAM),
            "metric": A.T @ A,
            "method": "cg",
        },
        {
            "curvature": lambda x: GRAM,
            "metric": (A**2).sum(0),
            "linear_solver": lx.Cholesky(),
        },
    ],
)
def test_a_fixed_step_is_the_formula(settings):
    x0, metric = np.ones(130), settings["metric"]
    metric, g = np.diag(metric) if metric.ndim == 1 else metric, GRAM @ x0
    damping = np.sqrt(g @ np.linalg.solve(metric, g)) / 50
    found = solvers.regularized_newton(
        lambda x: x @ GRAM @ x / 2,
        x0,
        gamma=50,
        adaptive=False,
        max_steps=1,
        **settings,
    )
    np.testing.assert_allclose(
        found.x, x0 - np.linalg.solve(GRAM + damping * metric, g), atol=1e-3
    )


@pytest.mark.parametrize("method", ["cholesky", "cg"])
def test_indefinite_hessians_saddles_and_slopes_without_end(method):
    def solve(x0, *weights):
        return solvers.regularized_newton(f, np.array(x0), args=weights, method=method)

    def f(x, valley, saddle, slope):
        return valley * rosenbrock(x) + saddle * (x[0] ** 2 - x[1] ** 2) + slope * x[0]

    np.testing.assert_allclose(solve([0, 1], 1.0, 0.0, 0.0).check().x, 1, atol=1e-4)
    assert solve([0, 0], 0.0, 1.0, 0.0).status == Status.NON_CONVEX
    for x0, *weights in (
        ([1, 0], 0.0, 1.0, 0.0),
        ([1, 1], 0.0, 1.0, 0.0),
        ([1, 1], 0.0, 0.0, 1.0),
    ):
        assert not solve(x0, *weights).success


def test_a_whole_model_is_fitted_and_a_bad_metric_is_refused():
    model, inputs = eqx.nn.Linear(2, 1, key=jax.random.key(0)), A[:9, :2]

    def f(model):
        return (
            (jax.vmap(model)(inputs)[:, 0] - inputs @ np.array([1, 2]) - 3) ** 2
        ).sum()

    found = solvers.regularized_newton(f, model, metric=np.ones(3)).check()
    np.testing.assert_allclose(found.x.weight, [[1, 2]], atol=1e-4)
    assert (
        solvers.regularized_newton(f, model, metric=-np.ones(3)).status
        == Status.INVALID_INPUT
    )


def test_the_smoothness_of_an_exponential():
    found = solvers.gradient_normalized_smoothness(jnp.exp, 1.0, key=jax.random.key(0))
    assert found == pytest.approx(np.e, rel=1e-3)  # at h = -1, the edge of the region

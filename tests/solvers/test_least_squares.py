import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize

from jaxopt_suite import Status, solvers
from tests.solvers.hard_fits import PROBLEMS, is_right
from tests.support import assert_close


def times():
    return np.linspace(0, 4, 30)


def decay(x, observed, xp=jnp):
    return x[0] * xp.exp(-x[1] * times()) + x[2] - observed


def observations(seed):
    noise = np.random.default_rng(seed).normal(size=30)
    return 50 * np.exp(-1.3 * times()) + 2 + noise


def reference(observed):
    tolerances = dict.fromkeys(("xtol", "ftol", "gtol"), 1e-15)
    return scipy.optimize.least_squares(
        decay, [50, 1, 2], "3-point", args=(observed, np), **tolerances
    ).x


@pytest.mark.parametrize("method", ["primal", "cg"])
def test_a_batch_of_curves_against_scipy(method):
    batch = np.stack([observations(seed) for seed in range(8)])

    def fit(observed):
        return solvers.least_squares_lm(
            decay, np.ones(3), args=(observed,), method=method
        )

    solutions = jax.jit(jax.vmap(fit))(batch).check()
    assert_close(solutions.x, np.stack([reference(x) for x in batch]), 1e-4)


@pytest.mark.usefixtures("x64")
def test_the_matrix_free_derivative_against_differences_of_scipy():
    observed, change = observations(0), np.sin(times())

    def fit(observed):
        return solvers.least_squares_lm(
            lambda x: decay(x, observed), np.ones(3), method="cg"
        ).x

    x, slope = jax.jit(lambda y: jax.jvp(fit, (y,), (change,)))(observed)
    assert_close(x, reference(observed), 1e-7)
    above, below = (reference(observed + h * change) for h in (1e-2, -1e-2))
    assert_close(slope, (above - below) / 2e-2, 1e-4)


def test_hard_starts_bad_scales_a_kink_and_a_domain():
    problems = [
        lambda x: jnp.stack([1 - x[0], 10 * (x[1] - x[0] ** 2), 0]),
        # Brown's badly scaled function.
        lambda x: jnp.stack([x[0] - 1e6, x[1] - 2e-6, x[0] * x[1] - 2]),
        lambda x: jnp.stack([jnp.log(x[0]), x[1], 0]),
        lambda x: jnp.stack([abs(x[0] - 0.3) + 1, 0, 0]),
        lambda x: jnp.ones(3),
        lambda x: jnp.stack([x[0], 30 * x[1], 0]),
        # Both lines are nearly one, so the gradient is small far from the minimum.
        lambda x: jnp.stack([x[0] + x[1], x[0] + 1.002 * x[1] - 0.02, 0.1]),
    ]

    def residual_fn(x, index):
        return jax.lax.switch(index, problems, x)

    starts = np.float32([[-120, 100], [1, 1], [50, 1], [2, 0], [1, 1], [1, 1], [0, 0]])
    valley, scaled, domain, kink, flat, origin, narrow = (
        solvers.least_squares_lm(residual_fn, start, args=(np.array(i),))
        for i, start in enumerate(starts)
    )
    np.testing.assert_allclose(valley.check().x, [1, 1], 1e-4)
    np.testing.assert_allclose(scaled.check().x, [1e6, 2e-6], 1e-5)
    np.testing.assert_allclose(domain.check().x, [1, 0], atol=1e-5)
    assert kink.status == Status.STALLED
    np.testing.assert_allclose(kink.x[0], 0.3, 1e-5)
    assert (flat.status, flat.steps) == (Status.SOLVED, 1)
    np.testing.assert_allclose(origin.check().x, 0, atol=1e-12)
    np.testing.assert_allclose(narrow.check().value, 0.005, 3e-4)  # 2% more near 0
    negative = solvers.least_squares_lm(
        residual_fn, starts[0], args=(np.array(0),), damping=jnp.array(-1.0)
    )
    assert negative.status == Status.INVALID_INPUT


def test_too_few_residuals_give_the_nearest_root_and_no_derivative():
    def fit(total):
        start = {"a": 0.0, "b": np.zeros(2, np.float32)}
        return solvers.least_squares_lm(lambda x: x["a"] + x["b"].sum() - total, start)

    assert_close(fit(3.0).check().x, {"a": 1.0, "b": np.ones(2)})
    with pytest.raises(TypeError, match="fewer residuals"):
        jax.eval_shape(jax.grad(lambda total: fit(total).x["a"]), 3.0)


def in_units(u, units, large, observed):
    """The decay, and beside it an unknown that may be far larger than the others."""
    x = units * u
    return decay(x, observed), x[3] - large - 3


@pytest.mark.parametrize("method", ["primal", "dual", "cg"])
def test_neither_units_nor_a_large_unknown_change_the_fit(method):
    observed, steps = observations(0), []
    idle = 0, 30 * (method == "dual")  # more unknowns than residuals
    for powers, large in ([0, 0, 0, 0], 1), ([20, -20, 0, 9], 1), ([0, 0, 0, 0], 1e9):
        units = np.float32(2.0 ** np.pad(powers, idle))
        solution = solvers.least_squares_lm(
            in_units,
            np.pad(np.float32([40, 1, 1, large]), idle) / units,
            args=(units, float(large), observed),
            method=method,
        )
        np.testing.assert_allclose(
            (solution.check().x * units)[:3], reference(observed), 1e-3
        )
        steps.append(solution.steps)
    assert steps[0] == steps[1] < 10


def test_a_networks_unknowns_share_one_scale_unless_told():
    def first_step(scaling):
        start = np.zeros((1, 1), np.float32), np.zeros(1, np.float32)
        return solvers.least_squares_lm(
            lambda x: (x[0] - 1, (x[1] - 1) / 10),
            start,
            damping=1.0,
            scaling=scaling,
            max_steps=1,
        ).x[1]

    np.testing.assert_allclose(first_step("auto"), 1 / 101, 1e-5)
    np.testing.assert_allclose(first_step("columns"), 1 / 2, 1e-5)


def test_unfinished_conjugate_gradients_certify_nothing():
    def narrow(x):
        return x[0] + x[1], x[0] + 1.002 * x[1] - 0.02, 0.1, x[2:]

    solution = solvers.least_squares_lm(
        narrow, np.float32([0.01] + 69 * [0]), method="cg", cg_steps=1, max_steps=30
    )
    assert solution.value > 0.00505  # the least is 0.005
    assert solution.status != Status.SOLVED


def test_matrix_free_fits_with_heavy_rows_are_right_or_stall():
    rng = np.random.default_rng(0)
    matrix, y, change = (np.float32(rng.normal(size=n)) for n in ((90, 66), 90, 90))

    @jax.jit
    def fit(weights):
        def solve(y):
            found = solvers.least_squares_lm(
                lambda x: weights * (matrix @ x - y), np.zeros(66), method="cg"
            )
            return found.x, found.status

        return jax.jvp(solve, (y,), (change,), has_aux=True)

    for heavy, expected in (10, Status.SOLVED), (1e5, Status.STALLED):
        weights = np.where(np.arange(90) < 5, heavy, 1.0)
        x, slope, status = fit(weights)
        assert status == expected
        if expected == Status.SOLVED:
            inverse = np.linalg.pinv(weights[:, None] * matrix) * weights
            assert_close((x, slope), (inverse @ y, inverse @ change), 2e-3)
        else:
            assert np.isnan(slope).all()


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_polynomial_in_years_is_right_or_stalls(dtype):
    years = np.arange(1985.0, 2025)
    observed = np.cos(years / 6) + np.sin(years) / 10
    for degree in 1, 3:
        matrix = np.pad(np.vander(years, degree + 1), ((0, 0), (0, 3 - degree)))
        with jax.enable_x64(dtype == "float64"):
            data = matrix.astype(dtype), observed.astype(dtype)
            found = solvers.least_squares_lm(linear, np.zeros(4, dtype), args=data)
        if (dtype, degree) == ("float32", 3):
            assert found.status == Status.STALLED
        else:
            least = np.polyfit(years - 2005, observed, degree, full=True)[1][0] / 2
            assert float(found.check().value) == pytest.approx(least, rel=1e-4)


def linear(x, matrix, observed):
    return matrix @ x - observed


def test_a_tiny_signal_is_found_and_a_plateau_or_a_saddle_is_not_solved():
    def line(x, observed):
        return x[0] * jnp.exp(-(((times() - x[1]) / x[2]) ** 2)) - observed

    def fit(start, unit):
        observed = unit * (
            2 * np.exp(-((times() - 1.5) ** 2)) + np.sin(9 * times()) / 50
        )
        return solvers.least_squares_lm(line, np.float32(start), args=(observed,))

    plain = fit([1, 1, 2], 1).check()
    np.testing.assert_allclose(abs(plain.x), [2, 1.5, 1], 0.01)
    for unit in 1e-17, 1e-25:
        found = fit([1, 1, 2], unit).check()
        np.testing.assert_allclose(abs(found.x), abs(plain.x) * np.r_[unit, 1, 1], 1e-3)
    for start in [1, 500, 1], [1, 2e9, 3e9]:  # far from the data, and infinitely wide
        assert fit(start, 1).status == Status.STALLED
    saddle = solvers.least_squares_lm(lambda x: (x[0] * x[1] - 1, x / 2), np.zeros(2))
    assert saddle.status == Status.NON_CONVEX


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("name", ["freudenstein_roth", "powell_singular", "meyer"])
def test_a_singular_minimum_a_singular_root_and_a_curved_valley(name):
    problem = PROBLEMS[name]
    assert is_right(
        problem, solvers.least_squares_lm(problem.fn, problem.start).check().x
    )


def test_a_whole_equinox_model_is_a_start_and_comes_back_whole():
    def misfit(model):
        return model[0](model[1].fn) - 0.5

    model = eqx.nn.Lambda(jnp.tanh), eqx.nn.Lambda(np.zeros(2, np.float32))
    solution = solvers.least_squares_lm(misfit, model).check()
    np.testing.assert_allclose(misfit(solution.x), 0, atol=1e-6)
    assert solvers.least_squares_lm(misfit, model, init=solution).steps == 1


def test_a_peak_that_has_collapsed_onto_one_sample_is_not_solved():
    t = np.linspace(650e-9, 662e-9, 40)

    def line(x):
        return x[0] * jnp.exp(-(((t - x[1]) / x[2]) ** 2) / 2) + x[3]

    y = line(np.array([3e-12, 656e-9, 1e-9, 1e-12]))
    start = np.float32([1.82e-11, 655.794e-9, 2.81e-11, 6e-13])
    found = solvers.least_squares_lm(lambda x: line(x) - y, start)
    assert not found.success or found.value < 1e-30


def test_a_saturated_sigmoid_is_neither_leapt_to_nor_solved():
    def misfit(x):
        low, height, middle, slope = x - 1000
        t = np.linspace(-9, -3, 24)
        fitted = low + height / (1 + jnp.exp(slope * (middle - t)))
        return fitted - (5 + 90 / (1 + np.exp(2 * (-6 - t))))

    def fit(start):
        return solvers.least_squares_lm(misfit, np.float32(start) + 1000)

    assert fit([-45, 95, 227, -115]).status == Status.STALLED
    found = fit([1.8, 141.6, -12.2, 6.2]).check()
    np.testing.assert_allclose(found.x - 1000, [5, 90, -6, 2], atol=0.01)

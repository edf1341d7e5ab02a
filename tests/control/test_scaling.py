"""Badly scaled and degenerate problems in float32."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize

from jaxopt_suite import Status, control, solvers
from tests.support import load_example


def test_a_slight_violation_at_a_high_price_is_not_called_infeasible():
    problem = load_example("control/_hock_schittkowski").PROBLEMS[106]
    found = control.solve_nlp(**problem.arguments()).check()
    assert found.x.dtype == "float32"
    assert float(found.value) == pytest.approx(problem.optimum, 1e-4)


def test_concave_returns_on_a_large_budget():
    powers, budget = np.float32([0.7, 0.3]), 8000
    found = control.solve_nlp(
        lambda x: -(x**powers).sum(),
        np.full(2, budget / 2, np.float32),
        eq_fn=lambda x: x.sum() - budget,
        lb=0.0,
        ub=float(budget),
    ).check()
    margins = powers * np.asarray(found.x) ** (powers - 1)
    assert margins[0] == pytest.approx(margins[1], 1e-3)
    assert float(found.x.sum()) == pytest.approx(budget, 1e-5)


def test_the_corner_of_a_box_of_no_size_is_left_only_if_that_gains():
    @jax.jit
    def solve(sign, third):
        return control.solve_nlp(
            lambda x: sign * x[0] * x[1] * jnp.where(third, x[2], 1),
            jnp.zeros(3),
            ineq_fn=lambda x: x.sum() - 6,
            lb=0.0,
        )

    np.testing.assert_allclose(solve(-1.0, False).check().x, [3, 3, 0], atol=1e-3)
    np.testing.assert_allclose(solve(-1.0, True).check().x, [2, 2, 2], atol=1e-3)
    np.testing.assert_array_equal(solve(1.0, False).check().x, 0)


def test_a_fit_on_an_uncentred_feature_is_solved_or_has_no_derivative():
    """The formed Hessian has lost the curvature along the valley to rounding."""

    @jax.jit
    def fit(features, y):
        def solve(y):
            found = control.solve_nlp(
                lambda x: ((features @ x - y) ** 2).sum(), jnp.zeros(3)
            )
            return found.x, found.status

        return jax.jvp(solve, (y,), (y,), has_aux=True)

    u = np.linspace(-1, 1, 41)
    y = np.float32(400 + 50 * u + 5 * u**2 + np.sin(35 * u))
    kelvin, latitude = 295 + 5 * u, 40.7 + u / 25
    for columns in ((kelvin, kelvin**2), (latitude, u**2), (1.7e9 + 2e6 * u, u**2)):
        features = np.float32(np.column_stack([u**0, *columns]))
        sizes = abs(features).max(0).astype(float)
        exact = np.linalg.lstsq(features / sizes, y.astype(float))[0] / sizes
        x, tangent, status = fit(features, y)
        assert status == Status.SOLVED
        # To the tolerance, and to what one rounding of the data does to a fit.
        inverse = np.linalg.pinv(features / sizes) / sizes[:, None]
        rounding = 2.0**-24 * abs(inverse) @ (abs(y) + abs(features) @ abs(exact))
        assert (abs(x - exact) <= 5e-4 * abs(exact) + rounding).all()
        np.testing.assert_allclose(x, exact, rtol=1e-2)
        assert np.isnan(tangent).all() or np.allclose(tangent, exact, 2e-2, 0)


@pytest.mark.usefixtures("x64")
def test_a_can_of_any_volume_is_feasible():
    """At a radius of 0 the violation has a saddle, and the objective holds x there."""

    @jax.jit
    def design(volume, lid, side):
        return control.solve_nlp(
            lambda x: 2 * jnp.pi * x[0] * (lid * x[0] + side * x[1]),
            jnp.ones(2),
            eq_fn=lambda x: jnp.pi * x[0] ** 2 * x[1] - volume,
            lb=0.0,
        )

    usual = (5e-4, 1, 1), (5000, 300, 1)
    odd = 10 ** np.random.default_rng(0).uniform([-9, -1, -1], [-3, 4, 4], (40, 3))
    solved = []
    for volume, lid, side in np.vstack([usual, (2.427e-5, 2.2, 3.5), odd]):
        found = design(volume, lid, side)
        solved.append(found.success)
        assert found.status != Status.INFEASIBLE
        if found.success:
            radius = (volume * side / lid / 2 / np.pi) ** (1 / 3)
            np.testing.assert_allclose(found.x[0], radius, rtol=1e-6)
    assert all(solved[:2])
    assert np.mean(solved) > 0.9


def test_the_curvature_beside_a_singularity_excuses_no_slope():
    @jax.jit
    def softmin(costs, total):
        def solve(total):
            found = control.solve_nlp(
                lambda x: x @ (costs + jnp.log(x / total)),
                jnp.ones(5),
                eq_fn=lambda x: x.sum() - total,
                lb=1e-20,
            )
            return found.x, found.success

        return jax.jvp(solve, (total,), (total,), has_aux=True)

    rng, solved = np.random.default_rng(0), 0
    for _ in range(40):
        costs, total = np.float32(rng.uniform(0, 20, 5)), 10 ** rng.uniform(-5, 3)
        x, tangent, success = softmin(costs, np.float32(total))
        solved += success
        for found in (x, tangent) if success else ():
            np.testing.assert_allclose(found, total * jax.nn.softmax(-costs), rtol=1e-2)
    assert solved >= 38


@pytest.mark.usefixtures("x64")
def test_a_peak_that_runs_off_to_a_plateau_is_neither_unbounded_nor_solved():
    t = np.linspace(400, 700, 60)

    @jax.jit
    def fit(y, start):
        def loss(x):
            return ((x[0] * jnp.exp(-(((t - x[1]) / x[2]) ** 2) / 2) - y) ** 2).sum()

        return control.solve_nlp(loss, start)

    rng = np.random.default_rng(0)
    for _ in range(200):
        y = np.exp(-(((t - 500) / 15) ** 2) / 2) + rng.normal(0, 0.02, 60)
        start = rng.uniform([0.3, 580, 5], [3, 700, 10])
        found = fit(y / 100, start * [0.01, 1, 1])
        assert found.status != Status.UNBOUNDED
        height, centre, width = np.array(found.x)
        fitted = height * np.exp(-(((t - centre) / width) ** 2) / 2)
        assert not found.success or fitted.any()


@pytest.mark.parametrize("solve", [control.solve_nlp, solvers.regularized_newton])
def test_a_decay_that_has_become_a_straight_line_is_not_solved(solve):
    """As the rate nears 0 the terms grow, and rounding hides the slope."""

    @jax.jit
    def fit(t, y, start):
        return solve(
            lambda x: ((x[0] * jnp.exp(-x[1] * t) + x[2] - y) ** 2).sum(), start
        )

    u, solved = np.linspace(0, 4, 40), 0
    for truth, starts in (
        ((300, 0.01, 101325), [(1, 0.01, 0), (300, 0.01, 1.1e5), (100, 0.02, 1e5)]),
        ((2e-9, 1e5, 1e-10), [(a, 1e5, 0) for a in (1, 0.1, 1e-3, 1e-6)]),
    ):
        t, y = u / truth[1], truth[0] * np.exp(-u) + truth[2]
        for start in starts:
            found = fit(*map(np.float32, (t, y, start)))
            solved += found.success
            if found.success:
                np.testing.assert_allclose(found.x, truth, rtol=1e-3)
    assert solved >= 2


def test_a_peak_that_collapses_onto_one_sample_has_no_derivative():
    years = np.linspace(1990, 2020, 30, dtype=np.float32)

    def loss(p, y):
        return ((p[0] * jnp.exp(-(((years - p[1]) / p[2]) ** 2)) - y) ** 2).sum()

    @jax.jit
    def fit(start, y):
        def solve(y):
            found = control.solve_nlp(loss, start, args=(y,))
            return found.x, found.success

        return jax.jvp(solve, (y,), (y,), has_aux=True)

    rng, collapsed = np.random.default_rng(0), 0
    for _ in range(300):
        y = 100 * np.exp(-(((years - 2010) / 4) ** 2)) + 10 * rng.normal(size=30)
        start = rng.uniform([10, 1985, 0.3], [300, 1995, 2])
        (_, centre, width), tangent, success = fit(*map(np.float32, (start, y)))
        heights = np.sort(np.exp(-(((years - centre) / width) ** 2)))
        if success and heights[-3] < 1e-6 * heights[-1]:
            collapsed += 1
            assert np.isnan(tangent).all()
    assert collapsed >= 5


def test_the_slope_of_a_reciprocal_near_0_excuses_no_violation():
    """The lightest two bars, in square metres, under a limit on their deflection."""
    mass, give = np.float32([2e4, 5e4]), np.float32([1e-6, 1e-7])
    design = jax.jit(
        lambda lb: control.solve_nlp(
            lambda x: mass @ x,
            jnp.ones(2),
            ineq_fn=lambda x: (give / x).sum() - 0.01,
            lb=lb,
        )
    )
    for lb in (1e-12, 1e-9, 1e-7):
        np.testing.assert_allclose(design(lb).check().x, [1.5e-4, 3e-5], rtol=1e-3)


def test_a_logistic_curve_far_from_its_ceiling_is_right_or_fails():
    years = np.arange(1990, 2022, dtype=np.float32)

    def residuals(p, y, xp=np):
        return p[0] * (1 + xp.tanh(p[1] * (years - p[2]) / 2)) / 2 + p[3] - y

    start = np.float32([3.5e5, 0.2, 2032, 3e4])
    fit = jax.jit(
        lambda y: control.solve_nlp(lambda p: (residuals(p, y, jnp) ** 2).sum(), start)
    )
    rng, solved = np.random.default_rng(0), 0
    for middle in np.linspace(2015, 2042, 40):
        truth = [1e5 * (1 + np.exp(0.2 * (middle - 2021))), 0.2, middle, 1e4]
        y = np.float32(residuals(truth, 700 * rng.normal(size=32)))
        found = fit(y)
        solved += found.success
        if found.success:
            x = np.float64(found.x)
            best = scipy.optimize.least_squares(residuals, x, x_scale=x, args=(y,)).x
            np.testing.assert_allclose(x, best, rtol=0.05)
    assert solved >= 10

import jax
import numpy as np
import optax
import pytest
import scipy.integrate
import scipy.special
import scipy.stats

from jaxopt_suite import Status, objectives
from tests.support import assert_close

KEY = jax.random.key(0)
MEANS, TARGET = np.random.default_rng(0).normal(size=(3, 2)), np.array([0.5, -1])


def test_the_score_is_the_slope_of_the_log_density():
    model, x = objectives.GaussianMixtureScore(MEANS), np.array([0.3, 2.0])
    density = np.mean(
        [scipy.stats.multivariate_normal(m).pdf(x) for m in MEANS * np.exp(-0.4)]
    )
    value, slope = jax.jit(jax.value_and_grad(model.log_prob))(x, 0.4)
    assert_close((value, slope), (np.log(density), model(x, 0.4)))


def test_a_far_origin_loses_no_digits():
    near, far = (
        objectives.GaussianMixtureScore(MEANS + x)(TARGET + x) for x in (0, 1e4)
    )
    assert_close(far, near, 5e-3)


@pytest.mark.parametrize(
    ("settings", "tolerance"),
    [
        ({}, 1e-5),
        ({"quadrature": "hermite", "num_nodes": 100}, 1e-4),
        ({"quadrature": "monte_carlo", "key": KEY}, 0.03),
    ],
)
def test_the_population_loss_is_the_integral(settings, tolerance):
    means = np.array([-1.0, 2.0, 3.0])
    offsets = (means - 0.5) * np.exp(-0.2)

    def error(x):
        return (scipy.special.softmax(-((x - offsets) ** 2) / 2) @ offsets) ** 2

    exact = scipy.integrate.quad(lambda x: error(x) * scipy.stats.norm.pdf(x), -12, 12)[
        0
    ]
    assert_close(
        objectives.population_score_loss(means[:, None], [0.5], 0.2, **settings),
        exact,
        tolerance,
    )


@pytest.mark.parametrize("name", ["denoising", "implicit"])
def test_a_loss_on_samples_has_the_population_gradient(name):
    samples = TARGET + np.random.default_rng(1).normal(size=(100_000, 2))
    loss_fn = getattr(objectives, f"{name}_score_loss")
    found = jax.grad(loss_fn)(
        objectives.GaussianMixtureScore(MEANS), samples, 0.5, key=KEY
    )
    assert_close(
        found.means,
        jax.grad(objectives.population_score_loss)(MEANS, TARGET, 0.5),
        0.03,
    )
    fitted = objectives.fit_score(
        MEANS[:1], samples[:500], 0.5, loss=name, key=KEY
    ).check()
    assert_close(fitted.x[0], samples[:500].mean(0), 0.05)


def test_one_shrunken_mean_contracts_by_the_rate():
    found = objectives.fit_score(MEANS[:1], TARGET, 1.0, num_steps=6, record_every=2)
    expected = (MEANS[0] - TARGET) * 0.98 ** np.arange(0, 7, 2)[:, None]
    assert_close(found.trajectory[:, 0] - TARGET, expected)
    assert_close(found.losses, (expected**2).sum(1) * np.exp(-2))
    assert (found.status, found.steps) == (Status.FINISHED, 6)


def test_a_run_that_overflows_returns_its_last_finite_record():
    found = objectives.fit_score(
        [[1.0]], [0.0], optimizer=optax.sgd(1e3), num_steps=20, record_every=2
    )
    assert (found.status, found.steps) == (Status.NON_FINITE, 4)
    assert_close(found.x, np.array([[1999.0**4]]))


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize(
    ("n", "s", "loss"), [(3, 2.550551, 0.943800), (5, 2.673749, 0.437617)]
)
def test_the_stationary_point(n, s, loss):
    means = np.pad([[s], [-s]], [(0, n - 2), (0, 0)])
    value, slope = jax.value_and_grad(objectives.population_score_loss)(means, [0.0])
    assert_close(value, loss, 2e-6)
    assert abs(slope).max() < 1e-6


def test_the_large_noise_threshold():
    means = [[99, 0], [100, 0]]
    assert_close(objectives.large_noise_threshold(means, [0, 0]), np.log(200) + 2)

"""What `regularized_newton` and `least_squares_lm` promise alike, in float32."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize

from jaxopt_suite import solvers


def newton(residual_fn, x0):
    return solvers.regularized_newton(lambda x: (residual_fn(x) ** 2).sum() / 2, x0)


def fitter(solve, model):
    """Returns x, its derivative along a change of the data, and the success."""

    def fit(y, x0):
        found = solve(lambda x: model(x) - y, x0)
        return found.x, found.success

    return jax.jit(
        lambda y, dy, x0: jax.jvp(lambda y: fit(y, x0), (y,), (dy,), has_aux=True)
    )


@pytest.mark.parametrize("solve", [newton, solvers.least_squares_lm])
def test_picowatts_against_gigahertz_do_not_underflow(solve):
    hertz, rng = (
        np.float32(np.linspace(2.3995e9, 2.4005e9, 32)),
        np.random.default_rng(0),
    )

    def line(p):
        return p[0] * jnp.exp(-(((hertz - p[1]) / p[2]) ** 2) / 2) + p[3]

    noise, change = np.float32(3e-3 * rng.normal(size=(2, 32)))
    y, x0 = line([0.05, 2.4e9, 1e5, 1]) + noise, np.float32([0.08, 2.3999e9, 1.3e5, 1])
    fit, pico = fitter(solve, line), np.float32([2.0**-40, 1, 1, 2.0**-40])
    x, dx, success = fit(y, change, x0)
    tiny_x, tiny_dx, tiny_success = fit(y * pico[0], change * pico[0], x0 * pico)
    assert success
    assert tiny_success
    np.testing.assert_allclose(tiny_x / pico, x, rtol=3e-3)
    np.testing.assert_allclose(tiny_dx / pico, dx, rtol=0.05)


def test_newtons_derivative_in_a_narrow_curved_valley_has_two_digits():
    kelvin, rng = np.float32(np.linspace(300, 340, 32)), np.random.default_rng(0)

    def rate(p, xp=jnp):
        return p[0] * xp.exp(-p[1] / (np.float32(8.314) * kelvin)) + p[2]

    def exact(x, y):
        tight = {"ftol": 1e-15, "xtol": 1e-15, "gtol": 1e-15, "method": "lm"}
        return (
            x
            * scipy.optimize.least_squares(
                lambda z: rate(x * z, np) - y, np.ones(3), "cs", **tight
            ).x
        )

    fit, finite = fitter(newton, rate), 0
    for energy in np.linspace(1e4, 9e4, 30):
        truth = np.array([0.1 * np.exp(energy / 8.314 / 320), energy, 0.05])
        noise, change = np.float32(1e-3 * rng.normal(size=(2, 32)))
        y = np.float32(rate(truth, np)) + noise
        x, dx, success = fit(y, change, np.float32(truth * [0.9, 1.01, 1]))
        if success and np.isfinite(dx).all():
            x, step, finite = np.float64(x), np.float64(change) / 100, finite + 1
            slope = 50 * (exact(x, y + step) - exact(x, y - step))
            assert abs((dx - slope) / x).max() <= 0.02 * abs(slope / x).max()
    assert finite >= 25

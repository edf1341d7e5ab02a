import math

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxopt_suite import Status, solvers
from tests.support import assert_close

KEY, START, CENTRE = jax.random.key(0), np.float32([1, -1]), np.float32([0.9, -0.5])


def kinked(x, centre):
    return abs(x - centre).sum() + (x**2).sum() / 2


def tilted(x, tilt):
    return kinked(x, CENTRE) + tilt * x.sum()


def slope(x):
    return np.sign(x - CENTRE) + x


def blocks_of(n, delta=None, mu=None, tilt=0.0):
    """The paper's iteration with its table's settings. Returns [block, step, entry]."""
    if mu is None:
        size, gamma = (
            math.ceil((delta * n) ** (2 / 3)),
            n ** (1 / 3) * delta ** (-2 / 3),
        )
    else:
        size, gamma = (
            math.ceil(n ** (4 / 7) * mu ** (-2 / 7)),
            n ** (3 / 7) * mu ** (2 / 7),
        )
    x, step, eta, iterates = START.astype(float), 0, 1 / (8 * n), []
    for count in range(1, n // size * size + 1):
        x = x + step
        iterates.append(x)
        step = (1 - eta * gamma) * step - eta * (slope(x) + tilt)
        if mu is None:
            step *= min(1, delta ** (1 / 3) * n ** (-2 / 3) / np.linalg.norm(step))
        elif count % size == 0:
            step = 0
    return np.reshape(iterates, (-1, size, 2))


@pytest.mark.parametrize(
    ("option", "output"), [({"delta": 0.3}, "last"), ({"mu": 2.0}, "best")]
)
def test_both_options_follow_the_paper_and_certify_the_full_objective(option, output):
    # The steps see a tilted objective, so their gradients are not the certificate's.
    solution = solvers.o2nc_minimize(
        tilted,
        START,
        args=(0.0,),
        sample_fn=lambda key, tilt: (tilt + 0.25,),
        key=KEY,
        num_steps=100,
        output=output,
        history=True,
        **option,
    ).check()
    blocks = blocks_of(100, tilt=0.25, **option)
    estimates = np.linalg.norm(slope(blocks).mean(1) + 0.25, axis=1)
    radii = np.linalg.norm(blocks - blocks.mean(1, keepdims=True), axis=2).max(1)
    index = -1 if output == "last" else estimates.argmin()
    assert_close(solution.x, blocks[index].mean(0), 1e-4)
    assert_close(solution.value, kinked(solution.x, CENTRE))
    assert_close(solution.residual, np.linalg.norm(slope(blocks[index]).mean(0)), 1e-4)
    assert_close(solution.radius, radii[index], 1e-3)
    assert_close(solution.block_residuals, estimates, 1e-4)
    assert (0.999 * radii <= solution.block_radii).all()
    assert (solution.block_radii <= 1.42 * radii).all()
    assert radii.max() <= option.get("delta", np.inf)
    expected = np.full(100, np.nan)
    expected[: solution.steps] = estimates.repeat(blocks.shape[1])
    assert_close(solution.history.residual, expected, 1e-4)


def test_the_random_block_is_uniform():
    def solve(key):
        settings = {"num_steps": 8, "mu": 1.0, "block_size": 2}
        return solvers.o2nc_minimize(lambda x: x, 0.0, key=key, **settings).x

    found = jax.vmap(solve)(jax.random.split(KEY, 2000))
    counts = np.unique(found, return_counts=True)[1]
    np.testing.assert_allclose(counts, [500] * 4, atol=80)


def test_a_pytree_goes_on_from_an_earlier_solution_and_shows_progress(capfd):
    def solve(init=None):
        return solvers.o2nc_minimize(
            distance,
            {"a": 0.0, "b": np.zeros(2, np.float32)},
            key=KEY,
            num_steps=40,
            mu=1.0,
            block_size=10,
            output="last",
            init=init,
            progress=True,
        )

    def distance(x):
        return abs(x["a"] - 5) + abs(x["b"] - 5).sum()

    first = solve()
    second = solve(first)
    jax.effects_barrier()
    assert first.last_iterate["a"] > 0
    assert_close(second.last_iterate, jax.tree.map(lambda x: 2 * x, first.last_iterate))
    assert "40/40" in capfd.readouterr().err


def test_a_run_that_leaves_the_domain_returns_a_finite_block_and_bad_settings_stop():
    @jax.jit
    def solve(gamma):
        settings = {"num_steps": 400, "mu": 1.0, "block_size": 5, "gamma": gamma}
        return solvers.o2nc_minimize(jnp.sqrt, 0.05, key=KEY, **settings)

    solution = solve(1.0)
    assert solution.status == Status.NON_FINITE
    assert 5 < solution.steps < 400
    assert 0 < solution.last_iterate < solution.x < 0.05
    assert np.isfinite([solution.value, solution.residual, solution.radius]).all()
    for gamma in (-1.0, 1e6):
        solution = solve(gamma)
        assert (solution.status, solution.steps) == (Status.INVALID_INPUT, 0)


@pytest.mark.parametrize("derivative", [jax.grad, jax.jacfwd])
def test_a_derivative_is_refused(derivative):
    def value(centre):
        settings = {"key": KEY, "num_steps": 4, "mu": 1.0}
        return solvers.o2nc_minimize(
            lambda x: kinked(x, centre), START, **settings
        ).value

    with pytest.raises(TypeError, match="no derivative"):
        jax.eval_shape(derivative(value), CENTRE)


def test_a_whole_equinox_model_is_a_start_and_comes_back_whole():
    def solve(init=None):
        return solvers.o2nc_minimize(
            distance, model, key=jax.random.key(0), num_steps=400, mu=1.0, init=init
        )

    def distance(model):
        return model[0](model[1].fn - 1).sum()

    model = eqx.nn.Lambda(jnp.abs), eqx.nn.Lambda(np.zeros(2, np.float32))
    solution = solve(solve()).check()
    assert_close(distance(solution.x), solution.value)
    assert solution.value < distance(model)

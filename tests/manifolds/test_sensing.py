import jax
import numpy as np
import pytest

from jaxopt_suite import Status, manifolds
from tests.manifolds.problems import planted_matrix
from tests.support import assert_close

RNG, KEY = np.random.default_rng(0), jax.random.key(0)
MATRICES = RNG.normal(size=(400, 8, 8))
TRUTH = planted_matrix(RNG, 8, [1.0, 0.5])
Y = np.tensordot(MATRICES, TRUTH)


def recover(y, **options):
    return jax.device_get(manifolds.matrix_sensing(MATRICES, y, 4, key=KEY, **options))


def test_recovery_at_any_scale_and_from_too_large_a_rate():
    for scale, rate in (1e-6, 0.5), (1e6, 0.5), (1, 50.0), (-1, 0.5), (0, 0.5):
        found = recover(scale * Y, learning_rate=rate).check()
        assert_close(found.x, scale * TRUTH, 2e-3)
        assert (found.fitted, found.rank) == (True, 2 * (scale != 0))


def test_the_error_follows_the_noise_and_a_weak_eigenvalue_is_not_taken_for_it():
    noise = RNG.normal(size=400)
    for level in 0.1, 0.01:
        found = recover(Y + level * noise).check()
        assert not found.fitted
        assert 0.05 * level < np.linalg.norm(found.x - TRUTH) < level
    values = np.linalg.eigvalsh(found.x)
    clipped = np.linalg.eigvalsh(jax.jit(lambda x: x.clipped()())(found.factor))
    assert_close(clipped, values.clip(0))
    weak = planted_matrix(RNG, 8, [1.0, 3e-3])
    found = recover(np.tensordot(MATRICES, weak))
    assert found.status == Status.MAX_STEPS or np.linalg.norm(found.x - weak) < 1e-3


def test_with_the_identity_operator_the_paper_s_rate_gives_the_exact_magnitude():
    def solve(y):
        return manifolds.matrix_sensing(
            lambda a: 3 * a,
            y,
            4,
            key=KEY,
            size=8,
            magnitude_learning_rate=2,
            max_steps=3,
        )

    factor = jax.device_get(solve(3 * TRUTH).factor)
    assert_close(factor.magnitude, factor.direction.T @ TRUTH @ factor.direction)
    with pytest.raises(TypeError, match="no derivative"):
        jax.eval_shape(jax.grad(lambda y: solve(y).value), TRUTH)


def test_the_baseline_s_error_falls_like_one_over_the_steps():
    found = recover(Y, method="factored_gd", rtol=0, max_steps=800, history=True)
    assert 1.5 < found.history.residual[399] / found.history.residual[799] < 2.1
    misfit = np.linalg.norm(np.tensordot(MATRICES, found.x) - Y)
    assert_close(found.value, misfit**2 / 4, 1e-2)


def test_an_operator_that_hides_the_matrix_is_no_success():
    rng, key = np.random.default_rng(0), jax.random.key(0)
    matrices, rows = rng.normal(size=(150, 8, 8)), np.arange(150)[:, None, None]
    truth = np.outer(*2 * [rng.normal(size=8)])

    def status(operator):
        y = (operator * truth).sum((1, 2))
        return manifolds.matrix_sensing(operator, y, 4, key=key).status

    assert status(matrices) == Status.SOLVED
    assert status(matrices + 1000) == Status.INVALID_INPUT
    assert status(matrices * np.where(rows < 1, 1e6, 1)) == Status.INVALID_INPUT
    assert status(matrices * np.where(rows < 12, 1e6, 1)) == Status.STALLED
    found = manifolds.matrix_sensing(lambda a: a**2, truth**2, 4, size=8, key=key)
    assert found.status == Status.INVALID_INPUT

import functools
import itertools

import jax
import numpy as np
import optax
import pytest

from jaxopt_suite import objectives, optimizers
from tests.support import data_path, load_example

pytestmark = pytest.mark.claims


def test_a_random_path_finds_the_slope_that_spectrograms_miss():
    example = load_example("objectives/granular_matching")
    jtfs = objectives.JTFS(example.LENGTH, 9, Q=(6, 1), J_fr=2, Q_fr=1)
    schedule = optax.linear_schedule(0.04, 0, 500)

    def slope_error(loss_fn, optimizer):
        """Fits the two settings themselves, to two targets from four seeds."""

        @jax.jit
        def step(theta, state, target, key):
            own, other, draw = jax.random.split(key, 3)
            path, sound = (
                jax.random.randint(draw, (), 0, 49),
                example.granular(target, other),
            )
            grads = jax.grad(lambda x: loss_fn(example.granular(x, own), sound, path))(
                theta
            )
            updates, state = optimizer.update(grads, state, theta, path=path)
            return (theta + updates).clip(0, 1), state

        errors = []
        for seed, target in itertools.product(
            range(4), np.array([[0.3, 0.15], [0.7, 0.85]])
        ):
            theta = np.full(2, 0.5, np.float32)
            state = optimizer.init(theta)
            for key in jax.random.split(jax.random.key(seed), 500):
                theta, state = step(theta, state, target, key)
            errors.append(abs(theta - target)[1])
        return np.mean(errors)

    ours = slope_error(
        functools.partial(objectives.scrapl_loss, jtfs),
        optimizers.scrapl(schedule, 49, grad_scale=1e8),
    )
    baseline = slope_error(
        lambda x, y, _: objectives.multiscale_stft_loss(x, y), optax.adam(schedule)
    )
    print(ours, baseline)
    assert ours < 0.08
    assert baseline > 0.25


@pytest.mark.xfail(
    raises=AssertionError,
    reason="a delay of 9 ms moves a hit 0.26 of the way to another by scattering, "
    "and 0.24 by spectrograms",
)
def test_scattering_still_knows_a_drum_hit_after_a_shift():
    hits = load_example("objectives/drum_matching").load(
        str(data_path("tr808/tr808_22k.npz"))
    )[:40]
    late, others = np.pad(hits, [(0, 0), (200, 0)])[:, :4096], np.roll(hits, 1, 0)
    jtfs = objectives.JTFS(4096, 10, Q=(3, 1), J_fr=2, Q_fr=1)
    scattering = [objectives.jtfs_loss(jtfs, hits, x, log=True) for x in (late, others)]
    spectrogram = [objectives.multiscale_stft_loss(hits, x) for x in (late, others)]
    print(np.divide(*scattering), np.divide(*spectrogram))
    assert np.divide(*scattering) < np.divide(*spectrogram) / 2

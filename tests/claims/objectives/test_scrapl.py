import jax
import numpy as np
import pytest

from jaxopt_suite import objectives
from tests.support import data_path, load_example

pytestmark = pytest.mark.claims


def test_a_random_path_finds_the_slope_that_spectrograms_miss():
    example = load_example("objectives/granular_matching")
    jtfs = objectives.JTFS(example.LENGTH, 9, Q=(6, 1), J_fr=2, Q_fr=1)
    task, truth = (
        example.Task(jtfs, example.granular),
        np.array([[0.3, 0.15], [0.7, 0.85]]),
    )
    which = jax.numpy.tile(np.eye(2), (64, 1))  # the encoder is told which target it is
    sounds = jax.jit(task.render)(
        which @ np.log(truth / (1 - truth)), jax.random.key(9)
    )

    def slope_error(method, seed):
        encoder = example.train(
            task, method, which, sounds, 2, steps=1000, rate=4e-3, seed=seed
        )
        return abs(jax.nn.sigmoid(jax.vmap(encoder)(which[:2])) - truth)[:, 1].mean()

    errors = {
        x: np.mean([slope_error(x, seed) for seed in range(4)])
        for x in ("multi-scale STFT", "and P-SAGA")
    }
    print(errors)
    assert errors["and P-SAGA"] < 0.08
    assert errors["multi-scale STFT"] > 0.25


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

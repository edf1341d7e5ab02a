import chex
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxopt_suite import objectives
from jaxopt_suite.objectives._scrapl._filter_banks import bank, response
from tests.support import assert_close, data_path

SMALL = objectives.JTFS(64, J=4, Q=(1, 1), J_fr=1, Q_fr=1)
X, Y = np.random.default_rng(0).normal(size=(2, 2, 64)).astype("f4")


@pytest.mark.parametrize(
    ("n", "J", "Q", "J_fr", "Q_fr"),
    [
        (2048, 7, (4, 1), 2, 1),
        pytest.param(8192, 8, (8, 2), 3, 2, marks=pytest.mark.claims),
    ],
)
def test_drum_hits_match_kymatio(n, J, Q, J_fr, Q_fr):
    names, jtfs = ["SD5050", "CB"], objectives.JTFS(n, J, Q=Q, J_fr=J_fr, Q_fr=Q_fr)
    with np.load(data_path("tr808/tr808_22k.npz")) as hits:
        x = (
            hits["audio"][[list(hits["name"]).index(name) for name in names], :n]
            / 32767
        )
    with np.load(data_path("tr808/jtfs_reference.npz")) as reference:
        expected = np.stack([reference[f"N{n}_{name}"] for name in names])
    assert_close(jtfs(x)[..., jtfs.frames], expected, 1e-4)
    singles = np.stack([jtfs.path(x, p) for p in range(jtfs.num_paths)], 1)
    assert_close(singles[..., jtfs.frames], expected, 1e-4)


def test_less_smoothing_matches_plain_convolutions():
    def conv(x, wavelet, level, before=0):
        spectrum = (
            response(*wavelet[:2], x.shape[-1] << before).reshape(2**before, -1).sum(0)
        )
        return np.fft.ifft(np.fft.fft(x) * spectrum)[..., :: 2**level]

    jtfs = objectives.JTFS(64, J=5, Q=(2, 1), J_fr=2, Q_fr=1, T=5, F=2)
    x, expected = np.pad(X[0], 32, "reflect"), []
    along = [
        (0, 0.025, 2),
        *((sign * xi, *rest) for sign in (1, -1) for xi, *rest in bank(2, 1)),
    ]
    for second in (w for w in bank(5, 1) if w.j > 0):
        k, rows = min(second.j, 2), np.zeros((28, 128 >> min(second.j, 2)), complex)
        for n, first in enumerate(w for w in bank(5, 2) if w.j < second.j):
            rows[n] = conv(
                abs(conv(x, first, min(first.j, 2))),
                second,
                k - min(first.j, 2),
                min(first.j, 2),
            )
        for wavelet in along:
            z = conv(
                abs(conv(rows.T, wavelet, min(wavelet[2], 1))).T, (0, 0.02), 2 - k, k
            ).real
            step = min(wavelet[2], 1)
            expected.append(
                conv(z.T, (0, 0.05), 1 - step, step).real.T if wavelet[0] else z
            )
    assert_close(jtfs(X[0]), np.array(expected), 1e-4)


def test_the_papers_path_counts():
    assert objectives.JTFS(32768, 12, J_fr=5).num_paths == 483
    assert len(SMALL.rates) == len(SMALL.scales) == SMALL.num_paths
    assert np.sign(SMALL.scales[:5]).tolist() == [0, 1, 1, -1, -1]


def test_the_mean_of_the_paths_is_the_whole_and_silence_is_smooth():
    one = jax.jit(
        jax.value_and_grad(
            lambda x, y, p: objectives.scrapl_loss(SMALL, x, y, p, squared=True)
        )
    )
    whole = jax.jit(
        jax.value_and_grad(lambda x: objectives.jtfs_loss(SMALL, x, Y, squared=True))
    )(X)
    paths = [one(X, Y, p) for p in range(SMALL.num_paths)]
    assert_close(jax.tree.map(lambda *x: np.mean(x, 0), *paths), whole)
    assert np.isnan([one(X, Y, p)[0] for p in (-1, SMALL.num_paths)]).all()

    def others(x, y):
        logged = objectives.scrapl_loss(SMALL, x, y, 6, log=True)
        return logged + objectives.multiscale_stft_loss(x, y, sizes=[16])

    others = jax.jit(jax.value_and_grad(others))
    for x, y in (
        (X, X),
        (0 * X, Y),
        (0 * X, 0 * X),
        (1e-30 * X, Y),
        (np.eye(2, 64, dtype="f4"), Y),
    ):
        chex.assert_tree_all_finite((one(x, y, 6), others(x, y)))


def test_the_spectrogram_loss_is_its_definition():
    def spectrogram(x):
        frames = np.lib.stride_tricks.sliding_window_view(np.pad(x, 8), 16)[::4]
        return abs(np.fft.rfft(frames * np.sin(np.pi * np.arange(16) / 16) ** 2)) / 4

    a, b = spectrogram(X[0]), spectrogram(Y[0])
    expected = abs(a - b).mean() + abs(np.log((a + 1e-3) / (b + 1e-3))).mean()
    assert_close(objectives.multiscale_stft_loss(X[0], Y[0], sizes=[16]), expected)


def test_importance_follows_the_eigenvalues_of_the_whole_jacobian():
    key, batch = jax.random.key(0), X.reshape(-1, 2)[:5]
    encoder = eqx.nn.Sequential([eqx.nn.Linear(2, 2, key=key), eqx.nn.Lambda(jnp.tanh)])

    def loss_fn(theta, example, path):
        return jnp.cosh(theta @ jnp.array([1 + path, 2 - path]) - example[0])

    def gradient(w, output, path):
        def loss(w):
            theta = jnp.tanh(batch @ w[:4].reshape(2, 2).T + w[4:])
            theta = jnp.where(
                np.arange(2) == output, theta, jax.lax.stop_gradient(theta)
            )
            return jax.vmap(loss_fn, (0, 0, None))(theta, batch, path).mean()

        return jax.grad(loss)(w)

    w = np.r_[encoder[0].weight.ravel(), encoder[0].bias]
    jitted, steps = jax.jit(gradient), 1e-2 * np.eye(6, dtype="f4")

    def largest(*place):
        jacobian = [jitted(w + h, *place) - jitted(w - h, *place) for h in steps]
        return abs(np.linalg.eigvals(np.array(jacobian))).max()

    table = np.array([[largest(u, p) for p in range(3)] for u in range(2)])
    expected = 0.9 * (table / table.sum(1, keepdims=True)).mean(0) + 0.1 / 3
    found = objectives.theta_importance(
        encoder, loss_fn, batch, 3, key=key, num_steps=200, uniform_share=0.1
    )
    assert_close(found, expected, 3e-3)

import jax
import numpy as np
import pytest
from sklearn import datasets, metrics

from jaxopt_suite import manifolds
from tests.support import load_example

pytestmark = pytest.mark.claims


def test_ratio_cut_on_digits():
    experiment = load_example("manifolds/ratio_cut").experiment
    runs = [experiment(*datasets.load_digits(return_X_y=True), x) for x in range(10)]
    found = {name: np.array([run[name] for run in runs]) for name in runs[0]}
    for name, table in found.items():
        print(name, "accuracy, cut:", table.mean(0), table.min(0), table.max(0))
    assert found["ratio_cut"][:, 0].mean() >= 0.85
    assert found["ratio_cut"][:, 0].mean() > found["spectral"][:, 0].mean()


def test_denoising_gains_8_db():
    example = load_example("manifolds/denoising")
    clean = example.camera(128)
    found = {k: example.psnr(x, clean) for k, x in example.experiment(clean).items()}
    print(found)
    assert found["fixed sums"] >= found["noisy"] + 8


@pytest.mark.usefixtures("x64")
def test_kmeans_takes_at_most_300_steps_from_each_of_10_starts():
    example = load_example("manifolds/kmeans")
    for seed in range(3):
        points, _ = example._mixtures.mixture(100, seed)
        keys = jax.random.split(jax.random.key(seed), 10)
        runs = [manifolds.manifold_kmeans(points, 4, key=key).check() for key in keys]
        print(sorted(int(run.steps) for run in runs))
        assert max(run.steps for run in runs) <= 300
        inertias = [run.rounded_inertia for run in runs]
        np.testing.assert_allclose(inertias, example.lloyd_inertia(points, 4))


@pytest.mark.usefixtures("x64")
def test_kmeans_recovers_400_planted_labels_and_matches_lloyd_on_real_data():
    example, key = load_example("manifolds/kmeans"), jax.random.key(0)
    points, truth = example._mixtures.mixture(400)
    found = manifolds.manifold_kmeans(points, 4, key=key, polish=False).check()
    assert metrics.adjusted_rand_score(truth, found.labels) == 1
    for name, (points, k) in example.real_data().items():
        found = manifolds.manifold_kmeans(points, k, key=key, polish=False).check()
        ratio = found.value / example.lloyd_inertia(points, k)
        print(name, found.steps, ratio)
        assert ratio <= 1.005


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("rank", [6, 10])
def test_weight_normalization_converges_where_the_baseline_crawls(rank):
    example = load_example("manifolds/matrix_sensing")
    for seed in range(3):
        truth = example.planted(seed)
        for retraction in "polar", "qr", "cayley":
            error, found = example.recover(truth, rank, seed, retraction=retraction)
            print(rank, retraction, found.steps, error)
            assert error < 1e-9
        assert example.recover(1000 * truth, rank, seed)[0] < 1e-9
        baseline = min(
            example.recover(truth, rank, seed, method="factored_gd", learning_rate=x)[0]
            for x in (0.25, 0.5, 0.75, 1.0, 1.5)
        )
        print("baseline at its best rate", baseline)
        assert baseline > 1e-4

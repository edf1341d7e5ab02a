import chex
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.spatial.distance import cdist

from jaxopt_suite import plot, search
from jaxopt_suite.search import _statistics
from jaxopt_suite.search._autoqd import _cma_mae, _method

KEY = jax.random.key(0)


def test_thresholds_and_elites_follow_a_loop_over_cells():
    mae = search.CMAMAE(
        np.zeros(1),
        bounds=[(0, 3), (0, 2)],
        cells=(3, 2),
        learning_rate=0.3,
        min_score=-1.0,
    )
    state, insert = mae.init(key=KEY), eqx.filter_jit(_cma_mae.insert)
    rng, thresholds, elites = np.random.default_rng(0), np.full(6, -1.0), {}
    for _ in range(4):
        x, where = rng.normal(size=(12, 1)), rng.uniform(-0.5, 3.5, (12, 2))
        y = rng.choice([-2, 0, 1, 2, np.nan, np.inf], 12)
        state, gains = insert(mae, state, x, y, where)
        cells = np.floor(where).clip(0, [2, 1]).astype(int) @ [2, 1]
        y[~np.isfinite(y)] = -np.inf
        np.testing.assert_allclose(gains, y - thresholds[cells], atol=1e-5)
        for cell in range(6):
            good = y[(cells == cell) & (y > thresholds[cell])]
            for _ in good:
                thresholds[cell] += 0.3 * (good.mean() - thresholds[cell])
        for cell, score, row in zip(cells, y, x, strict=True):
            if score > elites.get(cell, (-np.inf,))[0]:
                elites[cell] = score, row[0]
    found = np.c_[state.archive.scores, state.archive.x]
    np.testing.assert_allclose(found, [elites[i] for i in range(6)], 1e-6)


@pytest.mark.parametrize("covariance", ["full", "diagonal"])
def test_at_rate_0_it_is_cma_es_on_a_pytree(covariance):
    turn = np.linalg.qr(np.random.default_rng(0).normal(size=(4, 4)))[0]
    turn = turn if covariance == "full" else np.eye(4)

    def f(x):
        z = turn @ (jnp.append(x["a"], x["b"]) - 1) * np.geomspace(1, 300, 4)
        return jnp.where(x["b"] < -1, jnp.nan, -z @ z), x["a"][:1]

    mae = search.CMAMAE(
        {"a": np.zeros(3), "b": 0.0},
        bounds=[(-2, 2)],
        cells=4,
        num_emitters=1,
        emitter_size=16,
        learning_rate=0.0,
        min_score=0.0,
        covariance=covariance,
    )
    found = search.maximize(f, mae, num_steps=300, key=KEY, history=True)
    np.testing.assert_allclose(found.x["a"], 1, atol=1e-4)
    assert found.state.restarts > 0
    assert (np.diff(found.history.value) >= 0).all()


def test_the_floor_is_the_least_score_but_for_far_outliers():
    floor = jax.jit(lambda y: _statistics.score_floor(y, jnp.isfinite(y)))
    for scores, expected in [
        ([3, 1, 2, 0, 4], 0),
        ([2, 2, 2, 2, 2], 2),
        ([1, 1, 1, 0, np.nan], 0),
        ([-1e6, -1e6, -1e6, 0, 1], -1),
        ([-3e38, -100, 0, 1, 2], -1),
        ([-3e38, 3e38, 0, 0, 0], -3e38),
        ([np.nan] * 5, np.inf),
    ]:
        assert floor(np.float32(scores)) == np.float32(expected)


def test_a_penalty_does_not_set_the_default_min_score():
    mae = search.CMAMAE([0], bounds=[(0, 1)], cells=2)
    y, x = np.array([-1e6, 1, 2, 3]), np.zeros((4, 1))
    first = jax.jit(lambda: _cma_mae.insert(mae, mae.init(key=KEY), x, y, x)[0])
    assert first().min_score == 0


def test_spikes_do_not_set_the_scale_of_steps_and_brief_events_do():
    steps = np.random.default_rng(0).normal(size=(8, 1, 50, 3))
    steps[..., 1], steps[:, :, 0, 1] = 1e-6 * steps[..., 1], 1
    steps[1:, ..., 2] = 0
    spiked = steps.copy()
    spiked[0, 0, 7, :2], spiked[1, 0, 9, 0] = 1e6, -1e30
    blank, mask = _method.Features(*[0] * 4), np.ones((8, 1, 50), bool)
    found = jax.jit(_method.fitted_to)(blank, spiked, mask)
    np.testing.assert_allclose(found.scale, steps.std((0, 1, 2)), 0.02)
    np.testing.assert_allclose(found.center, steps.mean((0, 1, 2)), atol=0.02)


def test_a_list_is_one_array_and_a_wrong_f_is_explained():
    grid = {"bounds": [(0, 1)], "cells": 2}
    mae = search.CMAMAE([0, 0, 0, 0], **grid)
    assert mae.x0.shape == (4,)
    assert len(jax.tree.leaves(search.CMAMAE([np.zeros(2)] * 2, **grid).x0)) == 2
    for f, message in [
        (jnp.sum, r"\(score, descriptor\) for CMAMAE, got one value"),
        (lambda x: (x[0], x, x), "got a tuple of 3"),
        (np.asarray, "searcher.ask and searcher.tell"),
        (lambda x: float(x[0]), "searcher.ask and searcher.tell"),
    ]:
        with pytest.raises(TypeError, match=message):
            search.maximize(f, mae, num_steps=1, key=KEY)


def test_embeddings_are_as_far_apart_as_the_kernel_mmd():
    a, b = np.random.default_rng(0).normal(size=(2, 200, 4)) + np.array(
        [[[0]], [[0.7]]]
    )

    def kernel(a, b):
        return np.exp(-cdist(a, b, "sqeuclidean") / 8).mean()

    @jax.jit
    def embed(steps):
        features = _method.random_features(KEY, 4, 1600, jnp.array(2.0))
        return _method.embed(features, steps, np.ones((2, 1, 200), bool), 1.0)

    found = np.linalg.norm(
        np.subtract(*jax.device_get(embed(np.stack([a, b])[:, None])))
    )
    assert found == pytest.approx(
        (kernel(a, a) + kernel(b, b) - 2 * kernel(a, b)) ** 0.5, 0.06
    )


def test_weighted_pca_is_pca_of_repeated_rows():
    from sklearn.decomposition import PCA

    rng = np.random.default_rng(0)
    x, counts = rng.normal(size=(40, 5)) * [3, 2, 1, 1, 1], rng.integers(4, size=40)
    z = PCA(2).fit(x.repeat(counts, 0)).transform(x)
    low, high = np.quantile(z[counts > 0], [0.05, 0.95], 0)
    found = jax.jit(lambda: _method.calibrated_pca(x, jnp.float32(counts), 2)(x))()
    np.testing.assert_allclose(found, 2 * (z - low) / (high - low) - 1, atol=1e-4)


def test_autoqd_survives_failures_ties_refits_and_a_checkpoint(tmp_path):
    qd = search.AutoQD(
        np.zeros(2), step_dim=2, cells=4, num_features=16, refit_at=(3, 5)
    )
    mask = np.tile([True, True, False], (qd.batch_size, 1))

    def steps(x):
        return np.stack([x / 2, np.where(x[:, :1] > 1, np.nan, x), np.nan * x], 1)

    def rounds(state, count, score=0.0):
        for _ in range(count):
            x = np.asarray(qd.ask(state))
            state = qd.tell(state, x, np.full(len(x), score), steps(x), mask)
        return state

    state = rounds(qd.init(key=KEY), 1, np.nan)
    assert not qd.result(state).success
    state = rounds(state, 2)
    eqx.tree_serialise_leaves(tmp_path / "state.eqx", state)
    restored = eqx.tree_deserialise_leaves(tmp_path / "state.eqx", qd.init(key=KEY))
    state = rounds(state, 3)
    chex.assert_trees_all_equal(state, rounds(restored, 3))
    chex.assert_tree_all_finite((state.inner.emitters, state.projection))

    archive = qd.result(state).archive
    x, held = np.asarray(archive.x), np.asarray(archive.occupied)
    assert held.mean() > 0.5
    assert (x[held, 0] <= 1).all()
    found = jax.jit(qd.__class__.describe)(qd, state, steps(x), mask[:16])
    np.testing.assert_allclose(
        np.asarray(found)[held], np.asarray(archive.descriptors)[held], atol=1e-4
    )
    assert 1 < qd.vendi_score(state) < held.sum()

    image = plot.archive(archive).images[0].get_array()
    np.testing.assert_array_equal(~np.ma.getmaskarray(image), held.reshape(4, 4).T)
    lines = plot.behaviors(steps(x), archive.scores, mask=mask[:16]).collections[0]
    assert [len(line) for line in lines.get_segments()] == [2] * held.sum()


def test_an_archive_of_integers_refuses_floats():
    archive = search.Archive.empty(0, bounds=[(0, 1)], cells=2)
    with pytest.raises(TypeError, match="x must fit the archive's dtype, int32"):
        archive.add(np.array([0.5]), [1.0], [[0.1]])

import chex
import jax
import numpy as np
import pytest
import scipy.stats
from sklearn.linear_model import RidgeCV

from jaxopt_suite import search
from jaxopt_suite.search._sparse_eval import Rows, importances, ridge
from tests.support import assert_close

KEY, RNG = jax.random.key(0), np.random.default_rng(0)
GROUPS = RNG.integers(2, size=(60, 4)).astype("f4")
SCORES = np.repeat(GROUPS, [2, 4, 6, 12], 1)


def fit(scores, **settings):
    return search.sparse_eval(scores, 4, key=KEY, **settings)


def test_ridge_equals_scikit_learns_on_the_live_rows():
    x, live = RNG.integers(2, size=(40, 6)).astype("f4"), np.arange(40) % 4 > 0
    y = x.mean(1) + 0.2 * RNG.normal(size=40).astype("f4")
    peer = RidgeCV(np.logspace(-2, 3, 16)).fit(x[live], y[live])
    [(weight, bias)], error = jax.jit(ridge)(Rows(x, y, live.astype("f4")))
    assert_close(
        (weight[:, 0], bias[0], error),
        (peer.coef_, peer.intercept_, -peer.best_score_),
        1e-4,
    )


def test_both_importance_scores():
    weight, anchors, y = (
        RNG.normal(size=(3, 1)).astype("f4"),
        np.array([0, 3, 7]),
        SCORES.mean(1),
    )
    found = jax.jit(importances)(
        ((weight, np.ones(1)),), Rows(SCORES, y, np.ones(60)), anchors
    )
    errors = SCORES[:, anchors] @ weight[:, 0] + 1 - y
    own = np.array(
        [
            abs((errors + 0.1 * w) ** 2 - (errors - 0.1 * w) ** 2).mean() / 0.2
            for w in weight[:, 0]
        ]
    )
    others = np.array(
        [abs(sum((item - 0.5) * (errors - errors.mean()))) for item in SCORES.T]
    )
    assert_close(found, (own, others), 1e-4)


def test_tau_equals_scipys_with_ties():
    a, b = RNG.integers(9, size=(2, 300))
    assert_close(
        search.kendall_tau(a, a + b), scipy.stats.kendalltau(a, a + b).statistic
    )


@pytest.mark.parametrize(
    ("settings", "tolerance"),
    [
        ({"predictor": "ridge", "start": "random"}, 2e-3),
        ({"predictor": "cluster_weights", "start": "kmeans"}, 1e-6),
        ({"predictor": "linear", "start": "kmeans", "num_refinements": 0}, 2e-3),
    ],
)
def test_repeated_items_get_one_anchor_each(settings, tolerance):
    model = fit(SCORES, **settings)
    assert sorted(np.searchsorted([2, 6, 12], model.anchors, "right")) == [0, 1, 2, 3]
    assert_close(model(SCORES[:, model.anchors]), SCORES.mean(1), tolerance)


def test_validation_picks_the_network_only_where_it_is_needed(tmp_path):
    settings = {"start": "kmeans", "num_refinements": 0, "num_steps": 400}
    model = fit(SCORES, **settings)
    assert not model.uses_network
    a, b = GROUPS.T[:2]  # now the score is their parity, which no line can fit
    products = np.c_[np.repeat(GROUPS, [6, 6, 6, 5], 1), a != b]
    curved = fit(products, weights=np.arange(24) == 23, **settings)
    assert curved.uses_network
    assert_close(curved(products[:, curved.anchors]), 1.0 * (a != b), 0.05)
    for found in model, curved:
        found.save(tmp_path / "anchors")
        chex.assert_trees_all_equal(
            search.AnchorModel.load(tmp_path / "anchors"), found
        )
    (tmp_path / "cut").write_bytes((tmp_path / "anchors").read_bytes()[:-40])
    with pytest.raises(ValueError, match="cut is not a whole AnchorModel"):
        search.AnchorModel.load(tmp_path / "cut")


def test_missing_scores_duplicates_and_constant_tables():
    settings = {"start": "kmeans", "num_refinements": 0, "num_steps": 400}
    failed = SCORES.copy()
    failed[:3], failed[3:9], failed[10, 0] = np.nan, SCORES[9], -np.inf
    model = fit(failed, **settings)
    assert model.num_models == 57
    assert_close(model(SCORES[:, model.anchors]), SCORES.mean(1), 1e-2)
    assert np.isnan(model([0, 1, 2, 0]))
    model = fit(1e-3 * SCORES, **settings)
    assert_close(model(1e-3 * SCORES[:, model.anchors]), 1e-3 * SCORES.mean(1), 2e-3)
    for level in 0.5, 1:
        model = fit(0 * SCORES + level, **settings)
        assert len(set(model.anchors.tolist())) == 4
        assert_close(model(np.full(4, level)), level)
    with pytest.raises(ValueError, match="between 0 and 1, got 100"):
        fit(100 * SCORES)


def test_holes_cost_no_model_and_little_accuracy():
    rng = np.random.default_rng(0)
    skills = rng.normal(size=(2100, 1)) + rng.normal(size=150)
    past, new = np.split(skills > rng.logistic(size=skills.shape), [100])

    def error(missing):
        tables = np.where(missing, np.nan, past)
        models = [
            search.sparse_eval(tables, 15, key=key, predictor="ridge", start="random")
            for key in jax.random.split(KEY, 4)
        ]
        assert all(x.num_models == 100 for x in models)
        assert all(missing[:, x.anchors].mean(0).max() < 0.5 for x in models)
        return np.mean([abs(x(new[:, x.anchors]) - new.mean(1)) for x in models])

    draws = rng.random(past.shape)
    whole, rare_items = error(draws < 0), np.arange(150) < 30
    for missing in draws < 0.05, rare_items & (draws < 0.9):
        assert error(missing) < 1.1 * whole

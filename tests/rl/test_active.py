import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from jaxopt_suite import rl
from tests.support import assert_close

KEY, SGD = np.zeros(2, np.uint32), optax.sgd(1.0)
POOL = tuple(np.random.default_rng(0).normal(size=(2, 12, 3)).astype(np.float32))


@pytest.mark.parametrize("scale", [1e-6, 1, 1e3, 1e6])
def test_selection_matches_solving_afresh_at_any_scale(scale):
    rows = np.random.default_rng(0).normal(size=(2100, 10)) * scale
    design, picks, scores = np.eye(10), [], []
    for _ in range(30):
        gains = (rows * np.linalg.solve(design, rows.T).T).sum(1)
        gains[picks] = -1
        picks.append(int(gains.argmax()))
        scores.append(gains.max())
        design += np.outer(rows[picks[-1]], rows[picks[-1]])
    indices, found, state = rl.active_dpo_select(rl.active_dpo_init(10), rows, 30)
    np.testing.assert_allclose(found, scores, 1e-3 if scale < 1e6 else 0.5)
    if scale < 1e6:  # there float32 resolves the scores to a few percent
        assert indices.tolist() == picks
        assert_close(state.design, design)


def test_padding_is_never_picked_and_nan_shows():
    rows = np.array([[np.nan, 0], [1, 0], [np.nan, 9], [0, 2]])
    found = rl.active_dpo_select(rl.active_dpo_init(2), rows, 4, [0, 1, 1, 1])
    assert found[0].tolist() == [2, 3, 1, -1]
    assert_close(
        found[1:], (np.array([np.nan, 4, 1, 0]), type(found[2])(np.diag([2, 5])))
    )


def test_the_sketch_keeps_inner_products_of_the_chosen_leaves():
    answers = np.random.default_rng(0).normal(size=(5, 4000)) + 1
    found = rl.gradient_features(
        lambda p, x: p["a"] @ x[:2000] + p["b"] @ x[2000:] + 1e3 * p["frozen"],
        {"a": np.ones(2000), "b": np.ones(2000), "frozen": np.ones(())},
        answers,
        key=KEY,
        normalize=False,
        filter_spec={"a": True, "b": True, "frozen": False},
        chunk_size=2,
    )
    assert_close(np.inner(found, found), answers @ answers.T, 0.15)


def train(pool, label_fn=lambda _, a, b: a[:, 0] > b[:, 0], **settings):
    sizes = {"num_rounds": 3, "batch_size": 4, "dim": 3, "chunk_size": 4} | settings
    return rl.train_active_dpo(
        jnp.dot, np.zeros(3, np.float32), pool, label_fn, SGD, key=KEY, **sizes
    )


@pytest.mark.parametrize("method", ["gradient", "fixed", "reward_gap", "random"])
def test_the_loop_labels_each_pair_once_and_learns(method):
    params, rounds = train(POOL, method=method, evaluate_fn=np.asarray)
    assert sorted(np.concatenate([x["indices"] for x in rounds])) == list(range(12))
    assert np.argmax(np.abs(params)) == 0
    assert params[0] > 0
    if method == "reward_gap":
        gaps = abs((POOL[0] - POOL[1]) @ rounds[0]["evaluation"])
        assert gaps[rounds[1]["indices"]].min() > gaps[rounds[2]["indices"]].max()


def test_the_order_within_pairs_and_a_rebuild_change_no_pick():
    picks = [
        [x["indices"].tolist() for x in train(pool, **settings)[1]]
        for pool, settings in [(POOL, {}), (POOL[::-1], {"rebuild": True})]
    ]
    assert picks[0] == picks[1]


def test_a_pool_is_drawn_from_the_current_policy():
    seen = []
    train(lambda params, key: seen.append(params[0]) or POOL, newest_only=True)
    assert seen[0] == 0 < seen[1] < seen[2]


def test_no_label_is_spent_on_a_bad_pool():
    with pytest.raises(ValueError, match="at least 16 pairs"):
        train(POOL, pytest.fail, num_rounds=4)
    bad = jax.tree.map(np.copy, POOL)
    bad[0][5] = np.nan
    assert train(bad, pytest.fail)[1][0]["indices"].tolist() == [5]


def test_labels_survive_a_labeller_that_fails():
    calls = []

    def label_fn(indices, first, second):
        calls.append(indices)
        if len(calls) == 2:
            raise KeyboardInterrupt
        return first[:, 0] > second[:, 0]

    with pytest.raises(KeyboardInterrupt) as caught:
        train(POOL, label_fn)
    (kept,) = caught.value.rounds
    assert kept["labels"].tolist() == (POOL[0] > POOL[1])[calls[0], 0].tolist()
    assert caught.value.params.any()

import collections
import itertools

import chex
import equinox as eqx
import jax
import numpy as np
import pytest

from jaxopt_suite import search
from jaxopt_suite.search._sprig import _edits as edits
from jaxopt_suite.search._sprig import _surrogates as surrogates

KEY = jax.random.key(0)
POOL = list("abcdef")
SMALL = {"max_evaluations": 60, "max_length": 3, "key": KEY}
WORTH = {"a": 3, "b": -1, "c": 2, "d": -2, "e": 1, "f": -1}


def worth(text):
    return sum(WORTH[x] for x in set(text.split()))


def test_the_operators_do_what_they_do_to_lists():
    n, probs = 3000, np.array([0.3, 0.1, 0.1, 0.2, 0.2, 0.1], np.float32)
    alternatives = np.full((10, 1), -1)
    alternatives[1] = 7
    children, operators = jax.jit(edits.edit_all)(
        *(np.tile(x, (n, 1)) for x in ([0, 1, 2, -1, -1], [3, 4, -1, -1, -1], [5, 6])),
        np.random.default_rng(0).uniform(size=(n, 13)),
        probs,
        alternatives,
        np.array([[8, 2, 0], [9, 0, 3]]),
    )
    seen = collections.defaultdict(set)
    for row, operator in zip(children.tolist(), operators.tolist(), strict=True):
        child = [x for x in row if x >= 0]
        assert row == child + [-1] * (5 - len(child))
        seen[edits.OPERATORS[operator]].add(tuple(child))
    assert seen["swap"] == {(1, 0, 2), (2, 1, 0), (0, 2, 1)}
    assert seen["delete"] == set(itertools.combinations(range(3), 2))
    assert (seen["rephrase"], seen["merge"]) == ({(0, 7, 2)}, {(8, 1)})
    orders = itertools.permutations([0, 1, 2, 5, 6])
    assert seen["add"] == {x for x in orders if x.index(0) < x.index(1) < x.index(2)}
    assert all(0 < len(x) == len(set(x) & set(range(5))) for x in seen["crossover"])
    np.testing.assert_allclose(np.bincount(np.asarray(operators)) / n, probs, atol=0.03)


@pytest.mark.parametrize("rows", [4, 12])
def test_ridge_is_scikit_learns(rows):
    from sklearn.linear_model import Ridge

    rng = np.random.default_rng(0)
    genomes, y, counts = (
        rng.integers(-1, 6, (rows, 3)),
        rng.normal(size=rows),
        np.arange(rows),
    )
    x = [[*(i in g for i in range(6)), (g >= 0).sum()] for g in genomes]
    peer = Ridge(2.0).fit(x, y, counts)
    found = jax.jit(surrogates.ridge, static_argnums=3)(genomes, y, counts, 6)
    np.testing.assert_allclose(found, [*peer.coef_, peer.intercept_], atol=1e-4)


@pytest.mark.parametrize("method", ["genetic", "beam"])
def test_it_finds_the_brute_force_optimum_within_its_budget(method):
    calls = []
    found = search.optimize_prompt(
        lambda x: calls.append(x) or worth(x), POOL, method=method, **SMALL
    )
    assert found.score == max(
        map(worth, map(" ".join, itertools.product(POOL, repeat=3)))
    )
    assert calls[0] == ""
    assert found.calls == len(calls) == len(set(calls)) <= 60


@pytest.mark.parametrize("kind", [ConnectionError, KeyboardInterrupt])
def test_an_error_loses_no_evaluation(kind):
    calls = []

    def flaky(text):
        if len(calls) == 17:
            raise kind
        return calls.append(text) or worth(text)

    with pytest.raises(kind) as caught:
        search.optimize_prompt(flaky, POOL, **SMALL)
    assert list(caught.value.scores) == calls
    resumed = search.optimize_prompt(worth, POOL, cache=caught.value.scores, **SMALL)
    whole = search.optimize_prompt(worth, POOL, **SMALL)
    assert (resumed.scores, resumed.calls) == (whole.scores, whole.calls - 17)


def test_failed_equal_and_huge_scores():
    def run(fn):
        return search.optimize_prompt(fn, POOL, **SMALL)

    assert (
        run(lambda x: np.nan if "b" in x else -np.inf if "d" in x else worth(x)).score
        == 6
    )
    assert run(lambda x: 1.0).prompt == ""
    assert run(lambda x: 1e30 * worth(x)).score == pytest.approx(6e30)
    with pytest.raises(RuntimeError, match="no finite score"):
        run(lambda x: np.nan)
    with pytest.raises(TypeError, match="score_fn"):
        run(lambda x: "good")


@pytest.mark.parametrize("method", ["genetic", "beam"])
def test_a_checkpoint_goes_on_and_a_penalty_s_size_is_nothing(method, tmp_path):
    sprig = search.Sprig(6, max_evaluations=60, max_length=3, method=method)
    values = np.array([*WORTH.values(), 0])

    def rounds(state, count, penalty=-100):
        for _ in range(count):
            x = np.asarray(sprig.ask(state))
            scores = np.where((x == 1).any(1), penalty, values[x].sum(1))
            state = sprig.tell(state, x, scores.astype(float))
        return state

    start = sprig.init(key=KEY)
    eqx.tree_serialise_leaves(tmp_path / "state.eqx", rounds(start, 2))
    restored = eqx.tree_deserialise_leaves(tmp_path / "state.eqx", start)
    whole = rounds(start, 4)
    chex.assert_trees_all_equal(whole, rounds(restored, 2))
    np.testing.assert_allclose(whole.model, rounds(start, 4, -1e9).model, atol=1e-5)


def test_rewritten_and_merged_components_join_the_search():
    kinds = set()
    found = search.optimize_prompt(
        lambda text: len(set(text.split()) & {"new", "ab"}),
        POOL,
        merges={"ab": ["a", "b"]},
        paraphrases={"c": ["d"]},
        rewrite_fn=lambda kind, texts: kinds.add(kind) or "new",
        rewrite_rate=0.4,
        **SMALL,
    )
    assert found.score == 2
    assert kinds == {"add", "rephrase", "merge"}


def test_a_module_learns_the_order_from_pairs():
    class First(eqx.Module):
        values: jax.Array

        def __call__(self, genome):
            return self.values[genome[0]]

    train = jax.jit(surrogates.train_on_pairs, static_argnums=5)
    y, live = np.array([1.0, -1, 0, 9]), np.arange(4) < 3
    found = train(
        First(np.zeros(4)), np.arange(4)[:, None], y, live, KEY, 50, 0.1
    ).values.tolist()
    assert found[0] > found[2] + 1 > found[1] + 2
    assert found[3] == 0
    sprig = search.Sprig(
        4, max_evaluations=20, surrogate=First(np.zeros(4, np.float32))
    )
    found = jax.eval_shape(lambda: search.maximize(sum, sprig, num_steps=1, key=KEY))
    assert found.state.model.values.shape == (4,)


def test_the_corpus_has_no_repeats():
    corpus = search.prompt_components()
    assert (
        len({x for group in corpus.values() for x in group}) == 32 * len(corpus) == 288
    )

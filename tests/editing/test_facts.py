import json

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import rel_entr, softmax

from jaxopt_suite import editing, pretrained
from jaxopt_suite.editing import Fact
from jaxopt_suite.editing._eamet import _facts, _residuals
from tests.pretrained.hub import fetch
from tests.support import assert_close, load_example


@pytest.mark.parametrize("count", [3, 9])
def test_the_update_solves_the_stacked_least_squares_problem(count):
    rng = np.random.default_rng(0)
    keys, residuals, root = (
        rng.normal(size=x) for x in [(count, 5), (count, 2), (8, 5)]
    )
    stacked = (
        np.vstack([keys, 0.3**0.5 * root]),
        np.vstack([residuals, np.zeros((8, 2))]),
    )
    found = editing.memit_update(keys, residuals, root.T @ root, 0.3)
    assert_close(found, np.linalg.lstsq(*stacked)[0], 1e-4)
    found = editing.memit_update(keys, residuals, root.T @ root, 0.0)
    assert_close(
        keys @ np.asarray(found), keys @ np.linalg.lstsq(keys, residuals)[0], 1e-3
    )


def test_the_alignment_terms_match_their_formulas():
    s, c = np.random.default_rng(0).uniform(0, 0.2, (2, 2, 70))
    mask = np.arange(70) < [[0], [60]]
    kl, error = jax.jit(_residuals.alignment_terms)(s, c, mask)
    s, c = s[1, :60], c[1, :60]
    top = np.argsort(-s)[:50]
    assert_close(kl, [0, rel_entr(softmax(s / 0.07), softmax(c / 0.07)).sum()])
    assert_close(error, [0, softmax(s[top] / 0.07) @ (s - c)[top] ** 2])


class Letters:
    """Each letter is a token."""

    start_token = 0

    def encode(self, text):
        return [ord(x) - ord("a") + 1 for x in text if x != " "]


class Running:
    """An adapter without a cache, for a dictionary: two MLPs, then a running sum."""

    @staticmethod
    def activations(model, tokens, layer):
        x = model["embedding"][tokens]
        for i in range(layer + 1):
            keys = jnp.sin(x @ model["up"][i])
            x += keys @ model["down"][i]
        return keys, x

    @staticmethod
    def resume(model, x, layer):
        if layer == 0:
            x += jnp.sin(x @ model["up"][1]) @ model["down"][1]
        return x.cumsum(0)

    @staticmethod
    def logits(model, hidden):
        return hidden @ model["embedding"].T

    @staticmethod
    def add_to_projection(model, layer, change):
        down = [x + change if i == layer else x for i, x in enumerate(model["down"])]
        return model | {"down": down}


def toy():
    rng = np.random.default_rng(0)

    def draw(size, *shape):
        return rng.normal(0, size, shape).astype("f4")

    down = list(draw(0.02, 2, 64, 32))
    return {"embedding": draw(1, 27, 32), "up": draw(0.2, 2, 32, 64), "down": down}


FACTS = [
    Fact("a b", "a", "x", paraphrases=["c a"], neighbors=["d"]),
    Fact("e b", "e", "y"),
    Fact("a c", "a", "x"),
    Fact("f b", "f", "z"),
]
KEEP = ["bcd", "ghi", "dcb"]


def test_a_model_of_the_users_own_is_edited_through_an_adapter():
    model = toy()
    options = {"layers": [0, 1], "adapter": Running, "prefixes": ["g"], "block_size": 3}
    options |= {
        "covariance_weight": 1.0,
        "radius": 4.0,
        "keep_weight": 0,
        "score": False,
    }
    memit = editing.edit_facts(model, Letters(), FACTS, KEEP, method="memit", **options)
    eamet = editing.edit_facts(model, Letters(), FACTS, KEEP, **options)
    free = editing.edit_facts(
        model, Letters(), FACTS, KEEP, alignment_weights=(0, 0), **options
    )
    np.testing.assert_array_equal(free.residuals, memit.residuals)
    assert not np.allclose(eamet.residuals, memit.residuals, atol=0.01)
    np.testing.assert_array_equal(memit.residuals[0], memit.residuals[2])
    assert memit.residual_error < 0.15
    chex.assert_trees_all_equal(model, toy())
    assert memit.model["up"] is model["up"]

    def score(edited):
        return editing.score_facts(
            edited, model, Letters(), FACTS, prefix="g", adapter=Running
        )

    assert score(model) == (0, 0, 0, 1, (0, 1, 2, 3))
    assert score(memit.model) == (1, 1, 1, 1, ())


def test_a_fact_counts_only_if_it_holds_with_the_start_token_and_without():
    model = toy()
    model["embedding"][0] = 3 * model["embedding"][24]  # the start token says "x"

    def efficacy(started):
        options = {"prefix": None, "adapter": Running, "add_start_token": started}
        facts = [Fact("a b", "a", "x")]
        return editing.score_facts(model, model, Letters(), facts, **options).efficacy

    model["embedding"][24] *= 4
    assert [efficacy(x) for x in (True, False, None)] == [1, 0, 0]


def test_the_covariance_tames_the_start_and_leaves_out_the_padding():
    model = toy()
    found = editing.key_covariances(
        model, Letters(), ["bcd", "g"], [0], add_start_token=True, adapter=Running
    )[0]
    keys = np.sin(model["embedding"][[0, 2, 3, 4, 0, 7]] @ model["up"][0])
    lengths = np.linalg.norm(keys, axis=1)
    keys[0] *= lengths[1:4].mean() / lengths[0]
    keys[4] *= lengths[5] / lengths[4]
    assert_close(found, keys.T @ keys / 6 + 0.01 * np.mean(keys**2) * np.eye(64))


def test_a_whole_word_is_the_subject_and_a_target_may_be_long():
    found = _facts.context(_facts.Form(Letters(), 0), Fact("ab a c", "a", "de"), "f")
    assert found == ([0, 6, 1, 2, 1, 3, 4], 4, [4, 5])


class Bytes:
    start_token = 0

    def encode(self, text):
        return list(text.encode())


@pytest.mark.parametrize(
    ("prompt", "tokens", "target"),
    [
        ("a b", b"\0a b c", b" cd"),
        ("a b ", b"\0a b c", b"cd"),
        ("\0a b\n", b"\0a b\nc", b"cd"),
    ],
)
def test_a_prompt_is_read_as_given_after_one_start_token(prompt, tokens, target):
    found = _facts.context(_facts.Form(Bytes(), 0), Fact(prompt, "a", "cd"), "")
    assert found == (list(tokens), 1, list(target))


def test_texts_to_keep_are_cut_to_the_length_that_the_model_takes():
    model = pretrained.random_language_model(max_length=7, key=jax.random.key(0))
    long, cut = (
        editing.key_covariances(model, Letters(), texts, [0], add_start_token=True)[0]
        for texts in (["abcdefghij"], ["abcde", "fghij"])
    )
    assert_close(long, cut)


@pytest.mark.parametrize(
    ("fact", "message"),
    [
        (
            Fact("a b", "c", "x"),
            r"subject of facts\[1\] must be in its prompt, got 'c'",
        ),
        (Fact("a b", "a", " "), r"facts\[1\].target must be some text"),
        (Fact("a b", "a", "y"), r"facts\[0\] and facts\[1\] must agree"),
        (Fact("c b", "c", "y", "c d"), r"facts\[1\].paraphrases must be a list"),
    ],
)
def test_a_bad_request_is_named(fact, message):
    with pytest.raises((ValueError, TypeError), match=message):
        editing.edit_facts(
            toy(), Letters(), [FACTS[0], fact], KEEP, layers=[0], adapter=Running
        )


@pytest.mark.download
def test_distilgpt2_learns_long_targets_and_two_facts_of_one_subject():
    model = fetch(pretrained.load_language_model, "distilbert/distilgpt2")
    tokenizer = fetch(pretrained.load_tokenizer, "distilbert/distilgpt2")
    facts = [
        Fact("Tower Bridge is in", "Tower Bridge", "Buenos Aires"),
        Fact("Tower Bridge is made of", "Tower Bridge", "glass"),
        Fact("Toyota makes", "Toyota", "cheese"),
        Fact("Where is Big Ben?\n", "Big Ben", "Lima"),
    ]
    keep = load_example("editing/_counterfact").load(None, 180)[1][:32]
    options = {
        "layers": [2],
        "prefixes": [],
        "score": False,
    }
    edited = editing.edit_facts(model, tokenizer, facts, keep, **options).model
    for started in (False, True):
        texts = [x.prompt for x in facts]
        prompts = tokenizer.encode_batch(texts, length=8, add_start_token=started)
        reply = pretrained.generate(edited, *prompts, max_tokens=2, temperature=0)
        for fact, text in zip(facts, tokenizer.decode(reply.tokens), strict=True):
            assert text.lstrip(" ").startswith(fact.target)
    changed = jax.tree.map(lambda a, b: not np.array_equal(a, b), edited, model)
    assert sum(jax.tree.leaves(changed)) == 1
    old, new = (np.delete(x.blocks.down.weight, 2, 0) for x in (model, edited))
    np.testing.assert_array_equal(old, new)


def test_a_row_stops_once_it_holds_in_every_context_or_ends_on_its_ball():
    normals = jnp.eye(2)

    def judge(points, step):
        normal = normals[step % 2]
        return -normal * jnp.ones_like(points), points @ normal > 1

    settings = {"scale": jnp.ones(2), "radius": jnp.array([9.0, 0.5]), "cycle": 2}
    found = _residuals.descend_until(
        judge, jnp.float32(0.1), jnp.zeros((2, 2)), max_steps=99, **settings
    )
    assert 1 < found[0].min() <= found[0].max() < 1.3
    assert np.linalg.norm(found[1]) == pytest.approx(0.5)


def test_corrections_mend_what_a_cautious_update_left_out():
    options = {"layers": [1], "adapter": Running, "prefixes": [], "radius": 4.0}
    options |= {"covariance_weight": 4000.0, "keep_weight": 0, "score": False}
    arguments = toy(), Letters(), FACTS, KEEP
    once = editing.edit_facts(*arguments, num_corrections=0, **options)
    again = editing.edit_facts(*arguments, num_corrections=9, init=once, **options)
    before, after = (
        editing.score_facts(x.model, *arguments[:3], prefix=None, adapter=Running)
        for x in (once, again)
    )
    assert before.efficacy < after.efficacy == 1
    np.testing.assert_array_equal(again.residuals, once.residuals)


def test_a_model_that_gives_nan_gets_no_score():
    broken = toy() | {"embedding": np.full((27, 32), np.nan, "f4")}
    with pytest.raises(FloatingPointError, match="logits are NaN"):
        editing.score_facts(
            broken, broken, Letters(), FACTS, prefix=None, adapter=Running
        )


def test_alignment_does_not_steer_the_first_step_from_zero():
    options = {"layers": [1], "adapter": Running, "prefixes": [], "block_size": 1}
    options |= {"max_steps": 1, "num_corrections": 0, "keep_weight": 0, "score": False}
    eamet, memit = (
        editing.edit_facts(toy(), Letters(), FACTS, KEEP, method=x, **options).residuals
        for x in ("eamet", "memit")
    )
    assert_close(eamet, memit)


def test_the_example_reads_counterfact_as_its_authors_publish_it(tmp_path):
    def record(subject):
        rewrite = {"prompt": "{} is in", "subject": subject}
        rewrite |= {"target_new": {"str": "x"}, "target_true": {"str": "y"}}
        prompts = {"paraphrase_prompts": [f"See {subject} in"]}
        return {
            "requested_rewrite": rewrite,
            "neighborhood_prompts": ["m", "n"],
        } | prompts

    load, path = load_example("editing/_counterfact").load, tmp_path / "facts.json"
    path.write_text(json.dumps([record("A"), record("B")], indent=2))
    fact = Fact("A is in", "A", "x", ["See A in"], ["m", "n"])
    assert load(path, 1) == ([fact], ["B is in y", "See B in y"])
    path.write_text(json.dumps([record("A"), {"requested_rewrite": {}}]))
    with pytest.raises(SystemExit, match=r"record 2 has no text for .*subject"):
        load(path, 1)

import functools

import chex
import equinox as eqx
import jax
import numpy as np
import pytest
from scipy.special import log_softmax

from jaxopt_suite import pretrained
from jaxopt_suite.pretrained import _blocks, _head, _language_model, _sampling
from tests.pretrained import folders
from tests.support import assert_close

# Padding on the right, on the left and in the middle.
TOKENS = np.array([[3, 1, 4, 1, -100], [99, 99, 9, 2, 6], [5, 0, 0, 3, 5]])
MASK = np.array([[1, 1, 1, 1, 0], [0, 0, 1, 1, 1], [1, 0, 0, 1, 1]], bool)
KEY = np.array([0, 1], np.uint32)


@pytest.fixture(scope="module", params=["gpt2", "llama"])
def pair(request, tmp_path_factory):
    """A model, and the logits of an unpadded sequence by NumPy."""
    folder = tmp_path_factory.mktemp(request.param)
    weights = folders.write(folder, request.param)
    oracle = functools.partial(folders.LOGITS[request.param], weights)
    return pretrained.load_language_model(folder), oracle


llama = pytest.mark.parametrize("pair", ["llama"], indirect=True)


def test_log_probs_match_numpy_wherever_the_padding_is(pair):
    model, oracle = pair
    expected = np.zeros(TOKENS.shape)
    for row, (tokens, mask) in enumerate(zip(TOKENS, MASK, strict=True)):
        real = tokens[mask]
        table = log_softmax(oracle(real), 1)
        expected[row, np.flatnonzero(mask)[1:]] = table[range(len(real) - 1), real[1:]]
    assert_close(pretrained.log_probs(model, TOKENS, MASK), expected)
    bad = np.array([[3, 1, 4, 11, 0], [0, 0, 9, -1, 6], TOKENS[2]])
    found = np.asarray(pretrained.log_probs(model, bad, MASK)).sum(1)
    assert_close(found, [np.nan, np.nan, expected[2].sum()])


def test_greedy_generation_matches_numpy_and_stops(pair):
    model, oracle = pair

    def draw(stop):
        options = {"max_tokens": 4, "temperature": 0.0, "stop_token": stop}
        return jax.device_get(pretrained.generate(model, TOKENS, MASK, **options))

    found = draw(-1)
    for row in range(3):
        text = list(TOKENS[row, MASK[row]])
        for step in range(4):
            table = log_softmax(oracle(text)[-1])
            text.append(table.argmax())
            assert found.tokens[row, step] == text[-1]
            assert_close(found.log_probs[row, step], table.max())
    stop = int(found.tokens[0, 1])
    live = np.cumsum(found.tokens == stop, 1) - (found.tokens == stop) == 0
    chex.assert_trees_all_equal(tuple(draw(stop)), tuple(x * live for x in found))


@llama
def test_draws_follow_the_tempered_top_k(pair):
    model, oracle = pair
    options = {"max_tokens": 1, "temperature": 0.5, "top_k": 3, "key": KEY}
    drawn = pretrained.generate(model, np.tile([3, 1], (4000, 1)), **options).tokens
    logits = oracle([3, 1])[-1]
    shares = np.exp(2 * logits) * (logits >= np.sort(logits)[-3])
    found = np.bincount(np.ravel(drawn), minlength=11) / 4000
    np.testing.assert_allclose(found, shares / shares.sum(), atol=0.03)


@llama
def test_draws_follow_the_tempered_nucleus(pair):
    model, oracle = pair
    options = {"max_tokens": 1, "temperature": 2.0, "top_p": 0.6, "key": KEY}
    drawn = pretrained.generate(model, np.tile([3, 1], (4000, 1)), **options).tokens
    shares = np.exp(log_softmax(oracle([3, 1])[-1] / 2))
    shares *= (shares > shares[:, None]) @ shares < 0.6
    found = np.bincount(np.ravel(drawn), minlength=11) / 4000
    np.testing.assert_array_equal(found > 0, shares > 0)
    np.testing.assert_allclose(found, shares / shares.sum(), atol=0.03)


@llama
def test_a_mask_of_the_answers_in_chunks_gives_the_plain_gradient(pair, monkeypatch):
    answers = MASK & (np.arange(5) >= [[2], [4], [3]])

    def plain(model):
        total = 0
        for tokens, mask, scored in zip(TOKENS, MASK, answers, strict=True):
            real = np.pad(tokens[mask], (0, 4 - mask.sum()))
            table = jax.nn.log_softmax(model(real))[np.arange(3), real[1:]]
            total += table @ np.pad(scored[mask], (0, 4 - mask.sum()))[1:]
        return total

    def chunked(model):
        return pretrained.log_probs(model, TOKENS, MASK, answer_mask=answers).sum()

    def of_the_norm(norm, model):  # a frozen head has a rule of its own
        return chunked(eqx.tree_at(lambda x: x.norm, model, norm))

    value, grads = jax.jit(jax.value_and_grad(plain))(pair[0])
    monkeypatch.setattr(_head, "_POSITIONS", 6)
    monkeypatch.setattr(_head, "_LOGITS", 0)
    monkeypatch.setattr(_blocks, "_SPAN", 2)
    monkeypatch.setattr(_language_model, "_KEPT_NUMBERS", 0)
    # Without their `jit`, which may hold traces with other constants.
    for module, name in (_language_model, "_hidden"), (_sampling, "_log_probs"):
        monkeypatch.setattr(module, name, getattr(module, name).__wrapped__)
    assert_close(jax.jit(jax.value_and_grad(chunked))(pair[0]), (value, grads))
    found = jax.jit(jax.value_and_grad(of_the_norm))(pair[0].norm, pair[0])
    assert_close(found, (value, grads.norm))


@llama
def test_caches_and_partial_runs_give_the_whole_run(pair):
    model, oracle = pair
    tokens = np.array([3, 1, 4, 1, 5])

    @jax.jit
    def ways(model):
        cache = model.extend(tokens[:2])[1]
        hidden = model.activations(tokens, 0)[1]
        resumed = model.resume(hidden[2:], 0, model.remember(hidden, 0), 2)
        extended = model.extend(tokens[2:], cache=cache)[0]
        return [model.logits(extended), model.logits(resumed)]

    assert_close(ways(model), [oracle(tokens)[2:]] * 2)


@llama
def test_lora_starts_as_the_model_trains_alone_and_merges(pair):
    model = pair[0]
    tuned = pretrained.add_lora(model, 2, targets=["gate"], alpha=3, key=KEY)
    factors, frozen = pretrained.split_lora(tuned)
    assert all(map(np.array_equal, jax.tree.leaves(frozen), jax.tree.leaves(model)))

    @jax.jit
    @jax.value_and_grad
    def score(factors):
        whole = eqx.combine(factors, frozen)
        return pretrained.log_probs(whole, TOKENS, MASK, last=2).sum()

    def plain(model):
        return np.asarray(pretrained.log_probs(model, TOKENS, MASK))[:, -2:].sum()

    before, grads = score(factors)
    factors = jax.tree.map(lambda x, g: x + 0.1 * g, factors, grads)
    after = score(factors)[0]
    assert after > before + 0.01
    assert_close(before, plain(model))
    assert_close(after, plain(pretrained.merge_lora(eqx.combine(factors, frozen))))
    with pytest.raises(ValueError, match="gate has LoRA factors already"):
        pretrained.add_lora(tuned, 2, targets=["gate"], key=KEY)
    with pytest.raises(ValueError, match="call add_lora"):
        pretrained.split_lora(model)


@llama
def test_lora_trains_the_chosen_blocks_alone(pair):
    tuned = pretrained.add_lora(pair[0], 2, layers=[1], key=KEY)
    grads = jax.grad(lambda x: pretrained.log_probs(x, TOKENS, MASK).sum())(tuned)
    moved = np.abs(grads.blocks.query.lora_b).max((1, 2))
    assert moved[0] == 0 < moved[1]
    assert not np.any(grads.blocks.query.lora_a[0])
    with pytest.raises(ValueError, match="each of layers"):
        pretrained.add_lora(pair[0], 2, layers=[2], key=KEY)


@llama
def test_wrong_calls_are_refused(pair):
    model = pair[0]
    with pytest.raises(ValueError, match="12 tokens at most, got 13"):
        pretrained.generate(model, TOKENS, max_tokens=8, key=KEY)
    with pytest.raises(TypeError, match="key must be"):
        pretrained.generate(model, TOKENS, max_tokens=2)
    with pytest.raises(ValueError, match="layer must be below 2"):
        model.activations(TOKENS[0], 2)
    with pytest.raises(ValueError, match="targets must be one of"):
        pretrained.add_lora(model, 2, targets=["q_proj"], key=KEY)

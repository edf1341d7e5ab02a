"""The ports on the publishers' weights."""

import equinox as eqx
import jax
import numpy as np
import pytest
from sklearn.datasets import load_sample_image

from jaxopt_suite import pretrained, rl
from tests.pretrained.hub import fetch

pytestmark = pytest.mark.download
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GPT2_IDS = [464, 412, 733, 417, 8765, 318, 5140, 287, 262, 1748, 286]
SMOL_IDS = [504, 414, 46682, 18669, 314, 3807, 281, 260, 2240, 282]


@pytest.mark.parametrize(
    ("name", "ids", "best", "log_prob", "nll"),
    [
        ("distilbert/distilgpt2", GPT2_IDS, 3576, -2.5650, 2.6242),
        ("openai-community/gpt2", GPT2_IDS, 6342, -2.7523, 2.3929),
        (SMOL, SMOL_IDS, 7042, -0.0323, 2.4622),
    ],
)
def test_reference_values(name, ids, best, log_prob, nll):
    tokenizer = fetch(pretrained.load_tokenizer, name)
    assert tokenizer.encode("The Eiffel Tower is located in the city of") == ids
    logits = fetch(pretrained.load_language_model, name)(ids)
    table = np.asarray(jax.nn.log_softmax(logits))
    assert table[-1].argmax() == best
    assert table[-1, best] == pytest.approx(log_prob, abs=1e-3)
    assert -table[range(len(ids) - 1), ids[1:]].mean() == pytest.approx(nll, abs=1e-3)


def test_a_chat_is_answered_and_ends():
    tokenizer = fetch(pretrained.load_tokenizer, SMOL)
    system = {"role": "system", "content": "Be brief."}
    brief = tokenizer.chat([system, {"role": "user", "content": "Hi"}])
    assert brief == (
        "<|im_start|>system\nBe brief.<|im_end|>\n<|im_start|>user\nHi<|im_end|>\n"
        "<|im_start|>assistant\n"
    )
    texts = [tokenizer.chat("What is the capital of France?"), brief]
    reply = pretrained.generate(
        fetch(pretrained.load_language_model, SMOL),
        *tokenizer.encode_batch(texts, side="left"),
        max_tokens=10,
        temperature=0,
        stop_token=tokenizer.stop_tokens,
    )
    answers = tokenizer.decode(reply.tokens, reply.mask)
    assert answers[0] == "The capital of France is Paris."
    assert reply.mask[0].sum() == 8
    with pytest.raises(ValueError, match="length must be at least"):
        tokenizer.encode_batch(texts, length=5)
    with pytest.raises(ValueError, match="tokens must be from 0 to 49151, got 49152"):
        tokenizer.decode([5, 49152])
    with pytest.raises(ValueError, match="a role and a content"):
        tokenizer.chat(["Hi"])
    with pytest.raises(ValueError, match="no chat template"):
        fetch(pretrained.load_tokenizer, "distilbert/distilgpt2").chat("Hi")


@pytest.mark.parametrize("length", [512, 1024])
def test_a_dpo_gradient_on_eight_long_pairs_fits_in_4_gb(length):
    model = fetch(pretrained.load_language_model, SMOL)
    parts = pretrained.split_lora(pretrained.add_lora(model, 8, key=jax.random.key(0)))

    def loss(factors, frozen, tokens):
        logp = pretrained.log_probs(eqx.combine(factors, frozen), tokens).sum(-1).T
        return rl.dpo_loss(*logp, *0 * logp).mean()

    step = jax.jit(jax.grad(loss)).lower(*parts, np.zeros((8, 2, length), int))
    memory = step.compile().memory_analysis()
    assert memory.temp_size_in_bytes + memory.argument_size_in_bytes < 4e9


def test_the_unet_finds_the_noise_in_a_photograph():
    unet = fetch(pretrained.load_unet, "google/ddpm-cifar10-32")
    photo = load_sample_image("china.jpg")[:416, :416] / 127.5 - 1
    image = photo.reshape(32, 13, 32, 13, 3).mean((1, 3))
    noise = np.random.default_rng(0).normal(size=image.shape)
    call = jax.jit(lambda unet, z, t: unet(z, t))
    for t, bound in ((100, 0.15), (500, 0.02), (900, 0.001)):
        share = unet.alphas_cumprod[t]
        eps, features = call(unet, share**0.5 * image + (1 - share) ** 0.5 * noise, t)
        assert np.mean((eps - noise) ** 2) < bound
    assert features.shape == (16, 16, 256)

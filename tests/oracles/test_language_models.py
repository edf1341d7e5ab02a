"""Tiny random checkpoints, held to transformers and peft."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import peft
import pytest
import torch
import transformers

from jaxopt_suite import pretrained, rl
from tests.pretrained import folders
from tests.support import assert_close

pytestmark = pytest.mark.oracles
KEY = jax.random.key(0)
TOKENS = np.random.default_rng(0).integers(11, size=(2, 130))
SIZES = {"vocab_size": 11, "hidden_size": 16, "intermediate_size": 12}
SIZES |= {"num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 1}
SIZES |= {"max_position_embeddings": 256, "bos_token_id": 1, "eos_token_id": None}
LLAMA_3 = {"rope_type": "llama3", "factor": 8.0, "rope_theta": 500.0}
LLAMA_3 |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
MODELS = {
    "gpt2": ("gpt2", {}),
    "llama 3": (
        "llama",
        {"rope_parameters": LLAMA_3 | {"original_max_position_embeddings": 64}},
    ),
    "linear, biased": (
        "llama",
        {
            "rope_parameters": {"rope_type": "linear", "factor": 4.0},
            "attention_bias": True,
            "mlp_bias": True,
        },
    ),
    "qwen2": ("qwen2", {"tie_word_embeddings": True}),
    "qwen3": ("qwen3", {"head_dim": 4}),
    "mistral": ("mistral", {"sliding_window": 5}),
}


def randomized(module, trained_only=False):
    torch.manual_seed(0)
    for weight in module.parameters():
        if weight.requires_grad or not trained_only:
            weight.data.normal_(1.0 * (weight.ndim == 1), 0.3)
    return module.eval()


def checkpoint(name, folder):
    kind, changes = MODELS[name]
    config = transformers.AutoConfig.for_model(kind, **SIZES | changes)
    theirs = randomized(transformers.AutoModelForCausalLM.from_config(config))
    theirs.save_pretrained(folder)
    return theirs, pretrained.load_language_model(folder)


def logits(module):
    return module(torch.tensor(TOKENS)).logits.detach().float().numpy()


def opened(folder):
    module, info = transformers.AutoModelForCausalLM.from_pretrained(
        folder, output_loading_info=True
    )
    assert not any(info.values())
    return module


@pytest.mark.parametrize("name", MODELS)
def test_an_architecture_comes_in_generates_and_goes_out(name, tmp_path):
    theirs, ours = checkpoint(name, like := tmp_path / "source")
    assert_close(ours(TOKENS), logits(theirs), 1e-4)

    prompt = torch.tensor(TOKENS[:1, :7])
    expected = theirs.generate(
        prompt,
        attention_mask=prompt >= 0,
        max_new_tokens=8,
        do_sample=False,
        output_logits=True,
        return_dict_in_generate=True,
    )
    padded, mask = np.insert(TOKENS[0, :7], [0, 5], 0), np.insert([1] * 7, [0, 5], 0)
    reply = pretrained.generate(ours, padded, mask, max_tokens=8, temperature=0)
    np.testing.assert_array_equal(reply.tokens, expected.sequences[0, 7:])
    table = torch.cat(expected.logits).log_softmax(-1).numpy()
    assert_close(reply.log_probs, table.max(1), 1e-4)

    changed = jax.tree.map(lambda x: 0.9 * np.asarray(x), ours)
    pretrained.save_language_model(changed, tmp_path / "out", like=like)
    assert_close(logits(opened(tmp_path / "out")), changed(TOKENS), 1e-4)


def test_bfloat16_is_no_further_from_float32_than_in_transformers(tmp_path):
    checkpoint("qwen3", like := tmp_path / "source")
    ours = pretrained.load_language_model(like, dtype=jnp.bfloat16)
    pretrained.save_language_model(ours, tmp_path / "out", like=like)
    theirs = opened(tmp_path / "out")
    assert theirs.dtype == torch.bfloat16
    rounded, exact = logits(theirs), logits(theirs.float())
    assert abs(ours(TOKENS) - exact).mean() <= abs(rounded - exact).mean()


@pytest.mark.parametrize("name", ["gpt2", "qwen2"])
def test_lora_goes_to_peft_and_comes_from_it(name, tmp_path):
    theirs, base = checkpoint(name, like := tmp_path / "source")
    ours = pretrained.add_lora(base, 2, alpha=3, layers=[1], key=KEY)
    ours = pretrained.add_lora(ours, 3, targets=["key", "down"], layers=[1], key=KEY)
    ours = jax.tree.map_with_path(
        lambda path, x: (
            np.random.default_rng(0).normal(0, 0.3, x.shape).astype("f4")
            if path[-1].name == "lora_b"
            else x
        ),
        ours,
    )
    pretrained.save_lora(ours, tmp_path / "ours", like=like)
    found = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "ours")
    assert_close(logits(found), ours(TOKENS), 1e-4)

    config = peft.LoraConfig(
        r=2,
        lora_alpha=5,
        target_modules="all-linear",
        use_rslora=True,
        rank_pattern={r"1\.mlp\.(c|down)_proj": 3},
        fan_in_fan_out=name == "gpt2",
    )
    theirs = randomized(peft.get_peft_model(theirs, config), trained_only=True)
    theirs.save_pretrained(tmp_path / "theirs")
    found = pretrained.load_lora(base, tmp_path / "theirs")
    assert_close(found(TOKENS), logits(theirs), 1e-4)
    pretrained.save_lora(found, tmp_path / "back", like=like)
    back = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "back")
    assert_close(logits(back), logits(theirs), 1e-4)


def test_steps_of_dpo_are_those_of_torch_with_peft(tmp_path):
    theirs, base = checkpoint("mistral", tmp_path / "source")
    ours = pretrained.add_lora(base, 2, key=KEY)
    pretrained.save_lora(ours, tmp_path / "lora")
    theirs = peft.PeftModel.from_pretrained(
        theirs, tmp_path / "lora", is_trainable=True
    )
    columns, tokens = np.arange(13), TOKENS[0].reshape(5, 2, 13).copy()
    tokens[:, 1, :6] = tokens[:, 0, :6]
    mask = columns < np.random.default_rng(0).integers(7, 14, (5, 2, 1))
    pairs = rl.TokenPairs(tokens, mask, mask & (columns >= 6))
    ours, history = rl.train_dpo(ours, pairs, optax.sgd(1), key=KEY, num_epochs=3)

    def answers():
        rows = torch.tensor(tokens).flatten(0, 1)
        table = theirs(rows).logits[:, :-1].log_softmax(-1)
        found = table.gather(-1, rows[:, 1:, None]).view(5, 2, -1)
        return (found * torch.tensor(pairs.answer_mask[..., 1:])).sum(-1)

    reference, optimizer = answers().detach(), torch.optim.SGD(theirs.parameters(), 1)
    for found in history["loss"]:
        chosen, rejected = (answers() - reference).T
        loss = -torch.nn.functional.logsigmoid(0.1 * (chosen - rejected)).mean()
        assert found == pytest.approx(loss.item(), 1e-4)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    assert_close(ours(TOKENS), logits(theirs), 1e-4)


@pytest.mark.parametrize(("options", "text"), folders.CHATS)
def test_transformers_renders_the_templates_as_we_do(options, text, tmp_path):
    folders.write_tokenizer(tmp_path, adds_start=True, **options)
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path)
    ours, said = pretrained.load_tokenizer(tmp_path), [{"role": "user", "content": "a"}]
    assert theirs.apply_chat_template(said, tokenize=False) == ours.chat("a") == text
    assert theirs.eos_token_id == ours.stop_token
    tokens, _ = ours.encode_batch(["a b"], add_start_token=ours.adds_start_token)
    assert theirs("a b").input_ids == tokens[0].tolist()


@pytest.mark.parametrize(("options", "text", "expected"), folders.SPLITS)
def test_transformers_splits_texts_as_we_do(options, text, expected, tmp_path):
    pieces = folders.write_llama_tokenizer(tmp_path, **options)
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path)
    found = theirs.encode(text, add_special_tokens=False)
    assert [pieces[i] for i in found] == expected.split()
    assert pretrained.load_tokenizer(tmp_path).encode(text) == found

"""Tiny models in the publishers' formats, and their forward passes in NumPy."""

import json

import numpy as np
from safetensors.numpy import save_file

WORDS, WIDTH, LAYERS = 11, 8, 2
CONFIGS = {
    "gpt2": {"n_embd": WIDTH, "n_head": 2, "n_layer": LAYERS, "n_positions": 12},
    "llama": {
        "hidden_size": WIDTH,
        "intermediate_size": 6,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 4,
        "num_hidden_layers": LAYERS,
        "max_position_embeddings": 12,
        "rope_theta": 50,
    },
}


def shapes(kind):
    if kind == "gpt2":
        found = {"wte.weight": (WORDS, 8), "wpe.weight": (12, 8)}
        block = {"ln_1": (8,), "ln_2": (8,), "attn.c_attn": (8, 24)}
        block |= {"attn.c_proj": (8, 8), "mlp.c_fc": (8, 32), "mlp.c_proj": (32, 8)}
        layers = {f"h.{i}.{k}": v for i in range(LAYERS) for k, v in block.items()}
        for name, shape in (layers | {"ln_f": (8,)}).items():
            found |= {f"{name}.weight": shape, f"{name}.bias": shape[-1:]}
        return {f"transformer.{k}": v for k, v in found.items()}
    block = {"input_layernorm": (8,), "post_attention_layernorm": (8,)}
    block |= {"self_attn.q_proj": (16, 8), "self_attn.o_proj": (8, 16)}
    block |= {"self_attn.k_proj": (8, 8), "self_attn.v_proj": (8, 8)}
    block |= {"mlp.gate_proj": (6, 8), "mlp.up_proj": (6, 8), "mlp.down_proj": (8, 6)}
    found = {f"layers.{i}.{k}": v for i in range(LAYERS) for k, v in block.items()}
    found |= {"embed_tokens": (WORDS, 8), "norm": (8,)}
    found = {f"model.{k}.weight": v for k, v in found.items()}
    return found | {"lm_head.weight": (WORDS, 8)}


def write(folder, kind, **changes):
    """Saves a model, and returns its weights."""
    rng = np.random.default_rng(0)
    weights = {k: rng.normal(0, 0.5, v).astype("f4") for k, v in shapes(kind).items()}
    config = {"model_type": kind, "vocab_size": WORDS, "eos_token_id": 2}
    (folder / "config.json").write_text(json.dumps(config | CONFIGS[kind] | changes))
    save_file(weights, folder / "model.safetensors")
    return {k: v.astype(float) for k, v in weights.items()}


VOCABULARY = ["<unk>", "<s>", "</s>", "<|end|>", "<pad>", "user", "assistant", *"abcd"]
TEMPLATE = (
    "{% for m in messages %}{{ m.role }} {{ m.content }}<|end|> {% endfor %}"
    "{% if add_generation_prompt %}assistant {% endif %}"
)


def write_tokenizer(folder, adds_start=False, files=None, **changes):
    """Saves a tokenizer of words, and more `files`, of text or JSON."""
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    start, text = {"id": "<s>", "type_id": 0}, {"id": "A", "type_id": 0}
    leading = {
        "type": "TemplateProcessing",
        "single": [{"SpecialToken": start}, {"Sequence": text}],
        "pair": [{"Sequence": text}, {"Sequence": text | {"id": "B"}}],
        "special_tokens": {"<s>": {"id": "<s>", "ids": [1], "tokens": ["<s>"]}},
    }
    ids = {word: i for i, word in enumerate(VOCABULARY)}
    tokenizer = {
        "version": "1.0",
        "added_tokens": [
            {"id": i, "content": x, "special": True} | flags
            for i, x in enumerate(VOCABULARY[:5])
        ],
        "pre_tokenizer": {"type": "Whitespace"},
        "post_processor": leading if adds_start else None,
        "model": {"type": "WordLevel", "vocab": ids, "unk_token": "<unk>"},
    }
    config = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "<pad>"}
    config |= {"chat_template": TEMPLATE, "tokenizer_class": "PreTrainedTokenizerFast"}
    contents = {"tokenizer.json": tokenizer, "tokenizer_config.json": config | changes}
    for name, x in (contents | (files or {})).items():
        (folder / name).write_text(x if isinstance(x, str) else json.dumps(x), "utf-8")


_SAID = "{{ messages[0].content }}"
# The arguments of `write_tokenizer`, and what a user's "a" becomes.
CHATS = [
    ({"chat_template": "{{ eos_token }}", "eos_token": "<|end|>"}, "<|end|>"),
    (
        {
            "chat_template": "{{ eos_token }}{{ pad_token }}",
            "files": {"generation_config.json": {"eos_token_id": [2, 3]}},
        },
        "</s><pad>",
    ),
    (
        {
            "chat_template": "{{ bos_token }}{{ unk_token }}",
            "bos_token": {"__type": "AddedToken", "content": "<s>"},
            "files": {"special_tokens_map.json": {"unk_token": "<unk>"}},
        },
        "<s><unk>",
    ),
    ({"files": {"chat_template.jinja": "new " + _SAID}}, "new a"),
    ({"chat_template": [{"name": "default", "template": _SAID}]}, "a"),
    ({"chat_template": "{% generation %}" + _SAID + "{% endgeneration %}"}, "a"),
    ({"chat_template": "{% for x in 'ab' %}{{ x }}{% break %}{% endfor %}"}, "a"),
    ({"chat_template": "{{ strftime_now('%%') }}{{ tools is none }}"}, "%True"),
    ({"chat_template": "{{ {'b': '<é>', 'a': 1} | tojson }}"}, '{"b": "<é>", "a": 1}'),
]


def attend(q, k, v):
    """Takes arrays (positions, heads, size)."""
    out = np.zeros(q.shape)
    for t, h in np.ndindex(q.shape[:2]):
        g = h * k.shape[1] // q.shape[1]
        shares = np.exp(k[: t + 1, g] @ q[t, h] / q.shape[2] ** 0.5)
        out[t, h] = shares @ v[: t + 1, g] / shares.sum()
    return out.reshape(len(q), -1)


def gpt2_logits(weights, tokens):
    w = {k.removeprefix("transformer."): v for k, v in weights.items()}

    def norm(name, x):
        x = (x - x.mean(1)[:, None]) / np.sqrt(x.var(1) + 1e-5)[:, None]
        return x * w[f"{name}.weight"] + w[f"{name}.bias"]

    def linear(name, x):
        return x @ w[f"{name}.weight"] + w[f"{name}.bias"]

    x = w["wte.weight"][tokens] + w["wpe.weight"][: len(tokens)]
    for h in (f"h.{i}" for i in range(LAYERS)):
        fused = linear(f"{h}.attn.c_attn", norm(f"{h}.ln_1", x)).reshape(-1, 3, 2, 4)
        x = x + linear(f"{h}.attn.c_proj", attend(*fused.swapaxes(0, 1)))
        y = linear(f"{h}.mlp.c_fc", norm(f"{h}.ln_2", x))
        y = y / 2 * (1 + np.tanh((2 / np.pi) ** 0.5 * (y + 0.044715 * y**3)))
        x = x + linear(f"{h}.mlp.c_proj", y)
    return norm("ln_f", x) @ w["wte.weight"].T


def llama_logits(weights, tokens):
    w = {k.removeprefix("model.")[: -len(".weight")]: v for k, v in weights.items()}
    turns = np.exp(1j * np.arange(len(tokens))[:, None, None] * 50 ** -np.r_[0, 0.5])

    def norm(name, x):
        return x / np.sqrt((x**2).mean(1) + 1e-6)[:, None] * w[name]

    def rotate(x):
        z = (x[..., :2] + 1j * x[..., 2:]) * turns
        return np.concatenate([z.real, z.imag], -1)

    x = w["embed_tokens"][tokens]
    for h in (f"layers.{i}" for i in range(LAYERS)):
        y = norm(f"{h}.input_layernorm", x)
        q, k, v = (
            (y @ w[f"{h}.self_attn.{n}_proj"].T).reshape(len(x), -1, 4) for n in "qkv"
        )
        x = x + attend(rotate(q), rotate(k), v) @ w[f"{h}.self_attn.o_proj"].T
        y = norm(f"{h}.post_attention_layernorm", x)
        gate, up = (y @ w[f"{h}.mlp.{n}_proj"].T for n in ("gate", "up"))
        x = x + (gate / (1 + np.exp(-gate)) * up) @ w[f"{h}.mlp.down_proj"].T
    return norm("norm", x) @ w["lm_head"].T


LOGITS = {"gpt2": gpt2_logits, "llama": llama_logits}


def write_llama_tokenizer(folder, model_type="llama", **changes):
    """Saves a tokenizer of letters in Llama 2's layout, and returns its pieces."""
    pieces = ["<unk>", "<s>", "</s>", "▁", "a"]
    space = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
    steps = [{"type": "Prepend", "prepend": "▁"}, space]
    ids = {x: i for i, x in enumerate(pieces)}
    model = {"type": "BPE", "vocab": ids, "merges": [], "unk_token": "<unk>"}
    spec = {"version": "1.0", "added_tokens": [], "model": model}
    spec["normalizer"] = {"type": "Sequence", "normalizers": steps}
    files = {"tokenizer.json": spec, "config.json": {"model_type": model_type}}
    config = {"tokenizer_class": "LlamaTokenizer", "pad_token": None} | changes
    write_tokenizer(folder, files=files, **config)
    return [*pieces, "<x>", "<y>"]


_DECLARED = {"added_tokens_decoder": {"5": {"content": "<x>", "special": True}}}
# The arguments of `write_llama_tokenizer`, a text, and its pieces.
SPLITS = [
    ({"legacy": False}, " a</s>a", "▁ a </s> a"),
    ({"legacy": True}, " a</s>a</s> a", "▁ a </s> ▁ a </s> ▁ a"),
    ({"add_prefix_space": False}, "a a", "a ▁ a"),
    ({"model_type": "mistral", "legacy": False}, " a</s>a", "▁ ▁ a </s> ▁ a"),
    (_DECLARED | {"additional_special_tokens": ["<y>"]}, "<y>a<x>", "<y> a <x>"),
]

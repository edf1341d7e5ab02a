"""A `LanguageModel` from the publishers' names for its weights, and back."""

import zlib
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from jaxopt_suite._core import checks
from jaxopt_suite.pretrained._blocks import Block, Linear, Norm, RotaryScaling
from jaxopt_suite.pretrained._files import Files, Name, Settings, Weights
from jaxopt_suite.pretrained._language_model import LanguageModel

# The publishers' name for each part of a block. GPT-2 fuses three maps into one.
_GPT2_NAMES = {
    "attention_norm": "ln_1",
    "query": "attn.c_attn",
    "key": "attn.c_attn",
    "value": "attn.c_attn",
    "output": "attn.c_proj",
    "mlp_norm": "ln_2",
    "up": "mlp.c_fc",
    "down": "mlp.c_proj",
}
_LLAMA_NAMES = {
    "attention_norm": "input_layernorm",
    "query": "self_attn.q_proj",
    "key": "self_attn.k_proj",
    "value": "self_attn.v_proj",
    "query_norm": "self_attn.q_norm",
    "key_norm": "self_attn.k_norm",
    "output": "self_attn.o_proj",
    "mlp_norm": "post_attention_layernorm",
    "gate": "mlp.gate_proj",
    "up": "mlp.up_proj",
    "down": "mlp.down_proj",
}
_ROTARY_TYPES = "default", "linear", "llama3"
HEAD = "lm_head.weight"


class Family(NamedTuple):
    """How the checkpoints of an architecture name and lay out their weights."""

    build_fn: Callable[[Settings, Callable[..., Any], bool], LanguageModel]
    prefix: str
    embedding: str
    layers: str
    norm: str
    parts: dict[str, str]
    outputs_first: bool
    tied: bool

    def modules(self, blocks: Block) -> dict[str, list[str]]:
        """Returns for each name within a block the parts that it holds."""
        found: dict[str, list[str]] = {}
        for part, name in self.parts.items():
            if getattr(blocks, part) is not None:
                found.setdefault(name, []).append(part)
        return found


def _stacked(block_fn: Callable[[int], Block], count: int) -> Block:
    def stack(*weights: Any) -> Any:
        return (np if isinstance(weights[0], np.ndarray) else jnp).stack(weights)

    return jax.tree.map(stack, *map(block_fn, range(count)))


def _gpt2(config: Settings, weight: Callable[..., Any], tied: bool) -> LanguageModel:
    config.only(
        activation_function=("gelu_new", "gelu_pytorch_tanh"),
        scale_attn_weights=(True,),
        scale_attn_by_inverse_layer_idx=(False,),
        add_cross_attention=(False,),
    )
    width, words = config.size("n_embd"), config.size("vocab_size")
    inner, length = config.size("n_inner", 4 * width), config.size("n_positions")

    def norm(name: str) -> Norm:
        scale, bias = (weight(f"{name}.{x}", width) for x in ("weight", "bias"))
        return Norm(scale, bias, config.number("layer_norm_epsilon", 1e-5))

    def linear(name: str, m: int, n: int) -> Linear:
        return Linear(weight(f"{name}.weight", m, n), weight(f"{name}.bias", n))

    def block(i: int) -> Block:
        names = {part: f"h.{i}.{name}" for part, name in _GPT2_NAMES.items()}
        fused = linear(names["query"], width, 3 * width)
        q, k, v = (
            jax.tree.map(lambda x, j=j: x[..., j : j + width], fused)
            for j in range(0, 3 * width, width)
        )
        return Block(
            attention_norm=norm(names["attention_norm"]),
            query=q,
            key=k,
            value=v,
            output=linear(names["output"], width, width),
            mlp_norm=norm(names["mlp_norm"]),
            gate=None,
            up=linear(names["up"], width, inner),
            down=linear(names["down"], inner, width),
            head_size=width // config.size("n_head"),
            rotary_base=None,
        )

    return LanguageModel(
        embedding=weight("wte.weight", words, width),
        position_embedding=weight("wpe.weight", length, width),
        blocks=_stacked(block, config.size("n_layer")),
        norm=norm("ln_f"),
        head=None if tied else weight(HEAD, words, width),
        max_length=length,
    )


def _rotary(config: Settings) -> tuple[float, RotaryScaling | None]:
    """Reads the base and the scaling, in the old spellings and the new."""
    given = config.get("rope_scaling") or config.get("rope_parameters") or {}
    if not isinstance(given, dict) or any(isinstance(x, dict) for x in given.values()):
        raise config.error(f"the rotary settings must be one object, got {given!r}.")
    outer = "rope_theta", "partial_rotary_factor"
    defaults = {"rope_type": given.get("type", "default")}
    defaults |= {x: config[x] for x in outer if x in config}
    rotary = Settings(defaults | given, config.error)
    rotary.only(rope_type=_ROTARY_TYPES, partial_rotary_factor=(1, None))
    base, kind = rotary.number("rope_theta", 10000), rotary["rope_type"]
    if kind == "default":
        if rotary.get("factor", 1) != 1:
            raise config.error("a rotary factor needs a rope_type.")
        return base, None
    if kind == "linear":
        return base, RotaryScaling(rotary.number("factor"))
    original = "original_max_position_embeddings"
    length = rotary.size(original, config.size("max_position_embeddings"))
    low, high = (rotary.number(f"{x}_freq_factor") for x in ("low", "high"))
    if high <= low:
        raise config.error("high_freq_factor must be above low_freq_factor.")
    length = config.size(original, length)
    return base, RotaryScaling(rotary.number("factor"), length, low, high)


def _llama(config: Settings, weight: Callable[..., Any], tied: bool) -> LanguageModel:
    """Also builds Qwen 2 and 3 and Mistral, which differ in a few settings."""
    kind = config.get("model_type")
    config.only(
        hidden_act=("silu",),
        rope_interleaved=(False,),
        use_sliding_window=(False, None),
    )
    if set(config.get("layer_types") or ()) - {"full_attention"}:
        raise config.error("layer_types must all be full_attention.")
    width, words = config.size("hidden_size"), config.size("vocab_size")
    inner, heads = config.size("intermediate_size"), config.size("num_attention_heads")
    size = config.size("head_dim", 128 if kind == "qwen3" else width // heads)
    shared = config.size("num_key_value_heads", heads) * size
    base, scaling = _rotary(config)
    windowed = kind == "mistral" and config.get("sliding_window", True) is not None
    biased = {"query", "key", "value"} if kind == "qwen2" else set()
    if config.get("attention_bias") and kind in ("llama", "qwen3"):
        biased |= {"query", "key", "value", "output"}
    if config.get("mlp_bias") and kind == "llama":
        biased |= {"gate", "up", "down"}

    def norm(name: str, n: int = width) -> Norm:
        scale = weight(f"{name}.weight", n)
        return Norm(scale, None, config.number("rms_norm_eps", 1e-6))

    def block(i: int) -> Block:
        names = {part: f"layers.{i}.{name}" for part, name in _LLAMA_NAMES.items()}

        def linear(part: str, m: int, n: int) -> Linear:
            bias = weight(f"{names[part]}.bias", n) if part in biased else None
            return Linear(weight(f"{names[part]}.weight", n, m).T, bias)

        return Block(
            attention_norm=norm(names["attention_norm"]),
            query=linear("query", width, heads * size),
            key=linear("key", width, shared),
            value=linear("value", width, shared),
            output=linear("output", heads * size, width),
            mlp_norm=norm(names["mlp_norm"]),
            gate=linear("gate", width, inner),
            up=linear("up", width, inner),
            down=linear("down", inner, width),
            head_size=size,
            rotary_base=base,
            query_norm=norm(names["query_norm"], size) if kind == "qwen3" else None,
            key_norm=norm(names["key_norm"], size) if kind == "qwen3" else None,
            rotary_scaling=scaling,
            window=config.size("sliding_window", 4096) if windowed else None,
        )

    return LanguageModel(
        embedding=weight("embed_tokens.weight", words, width),
        position_embedding=None,
        blocks=_stacked(block, config.size("num_hidden_layers")),
        norm=norm("norm"),
        head=None if tied else weight(HEAD, words, width),
        max_length=config.size("max_position_embeddings"),
    )


_GPT2 = Family(
    build_fn=_gpt2,
    prefix="transformer.",
    embedding="wte.weight",
    layers="h",
    norm="ln_f",
    parts=_GPT2_NAMES,
    outputs_first=False,
    tied=True,
)
_LLAMA = Family(
    build_fn=_llama,
    prefix="model.",
    embedding="embed_tokens.weight",
    layers="layers",
    norm="norm",
    parts=_LLAMA_NAMES,
    outputs_first=True,
    tied=False,
)
_PORTS = {"gpt2": _GPT2} | dict.fromkeys(("llama", "mistral", "qwen2", "qwen3"), _LLAMA)


def family_of(model: LanguageModel) -> Family:
    """Returns the family that a model was built by."""
    return _GPT2 if model.blocks.rotary_base is None else _LLAMA


def family_for(config: Settings) -> Family:
    """Returns the family that a config.json asks for."""
    config.only(model_type=tuple(_PORTS), quantization_config=(None,))
    return _PORTS[config["model_type"]]


def named_weights(model: LanguageModel) -> dict[str, np.ndarray]:
    """Returns the weights by the publishers' names, less the family's prefix."""
    family, model = family_of(model), jax.device_get(model)
    found: dict[str, Any] = {
        family.embedding: model.embedding,
        "wpe.weight": model.position_embedding,
        f"{family.norm}.weight": model.norm.weight,
        f"{family.norm}.bias": model.norm.bias,
        HEAD: model.head,
    }
    for name, parts in family.modules(model.blocks).items():
        for field in ("weight", "bias"):
            stacks = [getattr(getattr(model.blocks, x), field) for x in parts]
            if stacks[0] is None:
                continue
            stack = np.concatenate(stacks, -1) if len(stacks) > 1 else stacks[0]
            for i, array in enumerate(stack):
                key = f"{family.layers}.{i}.{name}.{field}"
                found[key] = array.T if family.outputs_first else array
    return {name: array for name, array in found.items() if array is not None}


def _tie(weights: Weights, embedding: str) -> bool:
    """Lets one stored matrix serve at both ends, unless two are stored that differ."""
    if HEAD not in weights.names:
        return True
    if embedding not in weights.names:
        weights.names.add(embedding)
        read_fn = weights.read
        weights.read = lambda name: read_fn(HEAD if name == embedding else name)
    weights.unread.discard(HEAD)
    return np.array_equal(weights.read(HEAD), weights.read(embedding))


def load_language_model(
    name: Name, *, revision: str | None = None, dtype: DTypeLike = jnp.float32
) -> LanguageModel:
    """Loads a GPT-2, a Llama (1 to 3), a Qwen 2 or 3, or a Mistral from safetensors.

    Args:
        name: A folder with config.json and model.safetensors (or its shards), or a name
            on the Hugging Face hub, such as "distilbert/distilgpt2" or
            "HuggingFaceTB/SmolLM2-135M-Instruct".
        revision: The hub's branch, tag or commit.
        dtype: Of the weights: float32, or bfloat16 for half the memory. The inputs of
            their products are then rounded to it too. Sums and logits stay float32.

    Raises:
        FileNotFoundError: The model, or one of its files, does not exist.
        ConnectionError: The model is not downloaded yet, and the hub is out of reach.
        ValueError: A file is damaged, or asks for something that the port lacks.

    Examples:
        >>> from jaxopt_suite import pretrained
        >>> name = "distilbert/distilgpt2"
        >>> pretrained.load_language_model(name).num_layers  # doctest: +SKIP
        6
    """
    checks.choice("dtype", jnp.dtype(dtype).name, ("float32", "bfloat16"))
    patterns = "config.json", "model*.safetensors", "model.safetensors.index.json"
    files = Files(name, revision, patterns)
    config = files.settings("config.json")
    family = family_for(config)
    with files.weights("model.safetensors", family.prefix, dtype) as weights:
        tied = config.get("tie_word_embeddings", family.tied)
        tied = tied and _tie(weights, family.embedding)
        return jax.device_put(family.build_fn(config, weights, tied))


def random_language_model(
    architecture: str = "llama",
    *,
    vocabulary_size: int = 64,
    width: int = 16,
    num_layers: int = 2,
    num_heads: int = 2,
    max_length: int = 128,
    key: Array,
) -> LanguageModel:
    """Returns an untrained model, to try code without a download.

    Args:
        architecture: "llama" or "gpt2".
        vocabulary_size: The number of different tokens.
        width: The size of a hidden state, a multiple of `2 * num_heads`.
        num_layers: The number of blocks.
        num_heads: The number of attention heads.
        max_length: The most tokens in a sequence.
        key: Draws the weights.

    Examples:
        >>> import jax
        >>> from jaxopt_suite import pretrained
        >>> pretrained.random_language_model(key=jax.random.key(0)).embedding.shape
        (64, 16)
    """
    checks.choice("architecture", architecture, ("gpt2", "llama"))
    width = checks.count("width", width, 1)
    heads = checks.count("num_heads", num_heads, 1)
    if width % (2 * heads):
        raise ValueError(f"width must be a multiple of {2 * heads}, got {width}.")
    sizes = {
        ("vocab_size",): checks.count("vocabulary_size", vocabulary_size, 1),
        ("n_embd", "hidden_size"): width,
        ("intermediate_size",): 4 * width,
        ("n_layer", "num_hidden_layers"): checks.count("num_layers", num_layers, 1),
        ("n_head", "num_attention_heads"): heads,
        ("n_positions", "max_position_embeddings"): checks.count(
            "max_length", max_length, 1
        ),
    }
    config = Settings({name: size for names, size in sizes.items() for name in names})
    key = checks.key(key)

    def weight(name: str, *shape: int) -> Any:
        if len(shape) == 1:
            return np.full(shape, name.endswith("weight"), np.float32)
        own_key = jax.random.fold_in(key, zlib.crc32(name.encode()) >> 1)
        return width**-0.5 * jax.random.normal(own_key, shape, jnp.float32)

    family = _PORTS[architecture]
    return jax.device_put(family.build_fn(config, weight, family.tied))

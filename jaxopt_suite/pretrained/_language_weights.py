"""Builds a `LanguageModel` from the publishers' names for its weights."""

import zlib
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxopt_suite._core import checks
from jaxopt_suite.pretrained._files import Files, Name, Settings
from jaxopt_suite.pretrained._language_model import Block, LanguageModel, Linear, Norm


def _stacked(block_fn: Callable[[int], Block], count: int) -> Block:
    def stack(*weights: Any) -> Any:
        return (np if isinstance(weights[0], np.ndarray) else jnp).stack(weights)

    return jax.tree.map(stack, *map(block_fn, range(count)))


def _gpt2(config: Settings, weight: Callable[..., Any]) -> LanguageModel:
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
        return Norm(scale, bias, config.get("layer_norm_epsilon", 1e-5))

    def linear(name: str, m: int, n: int) -> Linear:
        return Linear(weight(f"{name}.weight", m, n), weight(f"{name}.bias", n))

    def block(i: int) -> Block:
        fused = linear(f"h.{i}.attn.c_attn", width, 3 * width)
        q, k, v = (
            jax.tree.map(lambda x, j=j: x[..., j : j + width], fused)
            for j in range(0, 3 * width, width)
        )
        return Block(
            attention_norm=norm(f"h.{i}.ln_1"),
            query=q,
            key=k,
            value=v,
            output=linear(f"h.{i}.attn.c_proj", width, width),
            mlp_norm=norm(f"h.{i}.ln_2"),
            gate=None,
            up=linear(f"h.{i}.mlp.c_fc", width, inner),
            down=linear(f"h.{i}.mlp.c_proj", inner, width),
            head_size=width // config.size("n_head"),
            rotary_base=None,
        )

    tied = config.get("tie_word_embeddings", True)
    return LanguageModel(
        embedding=weight("wte.weight", words, width),
        position_embedding=weight("wpe.weight", length, width),
        blocks=_stacked(block, config.size("n_layer")),
        norm=norm("ln_f"),
        head=None if tied else weight("lm_head.weight", words, width),
        max_length=length,
    )


def _llama(config: Settings, weight: Callable[..., Any]) -> LanguageModel:
    config.only(
        hidden_act=("silu",),
        rope_scaling=(None,),
        rope_interleaved=(False,),
        partial_rotary_factor=(1, None),
        attention_bias=(False,),
        mlp_bias=(False,),
    )
    rotary = Settings(config.get("rope_parameters") or config, config.error)
    rotary.only(rope_type=("default",), partial_rotary_factor=(1, None))
    width, words = config.size("hidden_size"), config.size("vocab_size")
    inner, heads = config.size("intermediate_size"), config.size("num_attention_heads")
    size = config.size("head_dim", width // heads)
    shared = config.size("num_key_value_heads", heads) * size

    def norm(name: str) -> Norm:
        scale = weight(f"{name}.weight", width)
        return Norm(scale, None, config.get("rms_norm_eps", 1e-6))

    def block(i: int) -> Block:
        def linear(name: str, m: int, n: int) -> Linear:
            return Linear(weight(f"layers.{i}.{name}_proj.weight", n, m).T)

        return Block(
            attention_norm=norm(f"layers.{i}.input_layernorm"),
            query=linear("self_attn.q", width, heads * size),
            key=linear("self_attn.k", width, shared),
            value=linear("self_attn.v", width, shared),
            output=linear("self_attn.o", heads * size, width),
            mlp_norm=norm(f"layers.{i}.post_attention_layernorm"),
            gate=linear("mlp.gate", width, inner),
            up=linear("mlp.up", width, inner),
            down=linear("mlp.down", inner, width),
            head_size=size,
            rotary_base=float(rotary.get("rope_theta", 10000)),
        )

    tied = config.get("tie_word_embeddings", False)
    return LanguageModel(
        embedding=weight("embed_tokens.weight", words, width),
        position_embedding=None,
        blocks=_stacked(block, config.size("num_hidden_layers")),
        norm=norm("norm"),
        head=None if tied else weight("lm_head.weight", words, width),
        max_length=config.size("max_position_embeddings"),
    )


# Each architecture's builder, and the prefix that its weights' names may have.
_PORTS = {"gpt2": (_gpt2, "transformer."), "llama": (_llama, "model.")}


def load_language_model(name: Name, *, revision: str | None = None) -> LanguageModel:
    """Loads a GPT-2 or a Llama from its safetensors, in float32.

    Args:
        name: A folder with config.json and model.safetensors (or its shards), or a name
            on the Hugging Face hub, such as "distilbert/distilgpt2" or
            "HuggingFaceTB/SmolLM2-135M-Instruct".
        revision: The hub's branch, tag or commit.

    Raises:
        FileNotFoundError: The model, or one of its files, does not exist.
        ConnectionError: A file is not downloaded yet, and the hub is out of reach.
        ValueError: A file is damaged, or asks for something that the port lacks.

    Examples:
        >>> from jaxopt_suite import pretrained
        >>> name = "distilbert/distilgpt2"
        >>> pretrained.load_language_model(name).num_layers  # doctest: +SKIP
        6
    """
    files = Files(name, revision)
    config = files.settings("config.json")
    config.only(model_type=tuple(_PORTS), quantization_config=(None,))
    build_fn, prefix = _PORTS[config["model_type"]]
    with files.weights("model.safetensors", prefix) as weight:
        return jax.device_put(build_fn(config, weight))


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
    checks.choice("architecture", architecture, tuple(_PORTS))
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

    build_fn, _ = _PORTS[architecture]
    return jax.device_put(build_fn(config, weight))

"""Low-rank adaptation of a language model's linear maps."""

from collections.abc import Sequence

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxopt_suite._core import checks
from jaxopt_suite._numerics import matmul
from jaxopt_suite.pretrained._blocks import Linear
from jaxopt_suite.pretrained._language_model import LanguageModel

_MAPS = ("query", "key", "value", "output", "gate", "up", "down")


def add_lora(
    model: LanguageModel,
    rank: int,
    *,
    targets: Sequence[str] = ("query", "value"),
    layers: Sequence[int] | None = None,
    alpha: float | None = None,
    key: Array,
) -> LanguageModel:
    """Returns the model with `W + (alpha / rank) A B` for some maps of its blocks.

    B starts at 0, so the outputs do not change. The factors are float32 at least. From
    "LoRA: Low-Rank Adaptation of Large Language Models" (ICLR 2022).

    Args:
        model: A `LanguageModel`. Its weights are shared, not copied.
        rank: The inner size of A B.
        targets: Some of "query", "key", "value", "output", "up", "down" and, but for
            GPT-2, "gate".
        layers: The blocks to adapt, counted from 0. By default all. In the others A is
            0 too, so neither factor gets a gradient.
        alpha: A static number. By default `rank`.
        key: Draws A.

    Examples:
        >>> import jax
        >>> from jaxopt_suite import pretrained
        >>> model = pretrained.random_language_model(key=jax.random.key(0))
        >>> model = pretrained.add_lora(model, 4, key=jax.random.key(1))
        >>> model.blocks.query.lora_a.shape
        (2, 16, 4)
    """
    checks.instance("model", model, LanguageModel, "a LanguageModel")
    rank, key = checks.count("rank", rank, 1), checks.key(key)
    alpha = rank if alpha is None else alpha
    checks.instance("alpha", alpha, int | float, "a Python number")
    checks.in_range("alpha", alpha, ends="()")
    if isinstance(targets, str) or not targets:
        raise TypeError(f"targets must be a list of names, got {targets!r}.")
    layers = range(model.num_layers) if layers is None else layers
    if not isinstance(layers, Sequence) or not layers:
        raise TypeError(f"layers must be a list of blocks, got {layers!r}.")
    for layer in layers:
        checks.count("each of layers", layer)
        checks.in_range("each of layers", layer, 0, model.num_layers)
    adapted = np.isin(np.arange(model.num_layers), layers)[:, None, None]
    present = tuple(x for x in _MAPS if getattr(model.blocks, x) is not None)
    for name in targets:
        checks.choice("each of targets", name, present)
        old = getattr(model.blocks, name)
        if old.lora_b is not None:
            raise ValueError(f"{name} has LoRA factors already: call merge_lora first.")
        depth, m, n = old.weight.shape
        dtype = jnp.promote_types(old.weight.dtype, jnp.float32)
        subkey = jax.random.fold_in(key, _MAPS.index(name))
        a = jax.random.normal(subkey, (depth, m, rank), dtype) * m**-0.5
        b = jnp.zeros((depth, rank, n), dtype)
        new = Linear(old.weight, old.bias, jnp.where(adapted, a, 0), b, alpha / rank)
        model = eqx.tree_at(lambda x, name=name: getattr(x.blocks, name), model, new)
    return model


def split_lora(model: LanguageModel) -> tuple[LanguageModel, LanguageModel]:
    """Returns the LoRA factors, to train, and the rest, for `eqx.combine`.

    The rest by itself computes what the model did before `add_lora`, so a reference
    policy costs no memory; `merge_lora` gives it that model's structure too.

    Args:
        model: A result of `add_lora`.

    Examples:
        >>> import jax
        >>> from jaxopt_suite import pretrained
        >>> model = pretrained.random_language_model(key=jax.random.key(0))
        >>> model = pretrained.add_lora(model, 4, key=jax.random.key(1))
        >>> factors, frozen = pretrained.split_lora(model)
        >>> sum(x.size for x in jax.tree.leaves(factors))
        512
    """
    checks.instance("model", model, LanguageModel, "a LanguageModel")
    chosen = model.trainable()
    if chosen is True:
        raise ValueError("model has no LoRA factors: call add_lora first.")
    return eqx.partition(model, chosen)


def merge_lora(model: LanguageModel) -> LanguageModel:
    """Returns a plain model, with the LoRA factors' products added to its weights.

    The weights keep their dtype, and bfloat16 rounds a change under 0.2% of one away.

    Args:
        model: A result of `add_lora`.

    Examples:
        >>> import jax
        >>> from jaxopt_suite import pretrained
        >>> model = pretrained.random_language_model(key=jax.random.key(0))
        >>> tuned = pretrained.add_lora(model, 4, key=jax.random.key(1))
        >>> pretrained.merge_lora(tuned).blocks.query.lora_a is None
        True
    """
    checks.instance("model", model, LanguageModel, "a LanguageModel")

    def merge(node: object) -> object:
        if not isinstance(node, Linear):
            return node
        if node.lora_a is None or node.lora_b is None:
            return Linear(node.weight, node.bias)
        change = node.lora_scale * matmul(node.lora_a, node.lora_b)
        if node.layer_scale is not None:
            change *= node.layer_scale
        return Linear((node.weight + change).astype(node.weight.dtype), node.bias)

    model = eqx.tree_at(lambda x: x.blocks, model, model.blocks.unshared())
    return jax.tree.map(merge, model, is_leaf=lambda x: isinstance(x, Linear))

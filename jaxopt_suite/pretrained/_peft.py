"""LoRA factors in the files of peft."""

import json
import math
import os
import re
from typing import Any

import equinox as eqx
import jax
import numpy as np

from jaxopt_suite._core import checks
from jaxopt_suite.pretrained._blocks import Linear
from jaxopt_suite.pretrained._files import Files, Name, Settings, Weights
from jaxopt_suite.pretrained._language_model import LanguageModel
from jaxopt_suite.pretrained._language_weights import family_of
from jaxopt_suite.pretrained._lora import split_lora
from jaxopt_suite.pretrained._saving import whole_folder, write_settings, write_weights

_CONFIG, _WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_PREFIX = "base_model.model."
# The options with which an adapter is more than W + scale A B on the stored base model.
_VARIANTS = [
    "alora_invocation_tokens",
    "arrow_config",
    "kasa_config",
    "layer_replication",
    "lora_bias",
    "modules_to_save",
    "monteclora_config",
    "target_parameters",
    "trainable_token_indices",
    "use_bdlora",
    "use_dora",
    "use_qalora",
]
_PLAIN_STARTS = True, False, "gaussian", "eva", "orthogonal"


def _scales(x: Any) -> np.ndarray:
    """Returns the whole factor on A B in each layer, with shape (layers, 1, 1)."""
    own = 1.0 if x.layer_scale is None else np.float64(x.layer_scale)
    return np.full((len(x.lora_b), 1, 1), x.lora_scale) * own


def _fused(maps: list[Any], widths: list[int]) -> tuple[np.ndarray, np.ndarray, Any]:
    """Returns A, B and the scales of maps that stand side by side in one matrix."""
    adapted = [(i, x) for i, x in enumerate(maps) if x.lora_b is not None]
    scales = _scales(adapted[0][1])

    def placed(i: int, x: Any) -> np.ndarray:
        sides = sum(widths[:i]), sum(widths[i + 1 :])
        b = x.lora_b * (_scales(x) / scales).astype(x.lora_b.dtype)
        return np.pad(b, [(0, 0), (0, 0), sides])

    columns = [placed(*x) for x in adapted]
    if any(x.lora_a is None for _, x in adapted):  # all use the first's A
        return maps[0].lora_a, np.sum(columns, 0), scales.ravel()
    a = np.concatenate([x.lora_a for _, x in adapted], 2)
    return a, np.concatenate(columns, 1), scales.ravel()


def save_lora(
    model: LanguageModel,
    folder: Name,
    *,
    like: Name | None = None,
    overwrite: bool = False,
) -> None:
    """Writes a model's LoRA factors, for `load_lora` and `PeftModel.from_pretrained`.

    The folder appears only once it is complete.

    Args:
        model: A result of `add_lora` or `load_lora`.
        folder: Where to write. It must not exist, or be empty.
        like: The base model's hub name or folder, to be recorded in the config.
        overwrite: As in `save_language_model`.

    Examples:
        >>> import jax, tempfile
        >>> from jaxopt_suite import pretrained
        >>> model = pretrained.random_language_model(key=jax.random.key(0))
        >>> tuned = pretrained.add_lora(model, 4, key=jax.random.key(1))
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     pretrained.save_lora(tuned, folder)
        ...     pretrained.load_lora(model, folder).blocks.query.lora_a.shape
        (2, 16, 4)
    """
    checks.instance("like", like, str | os.PathLike | None, "a hub name or a folder")
    split_lora(model)  # refuses a model with no factors
    blocks, family = model.blocks, family_of(model)
    blocks = jax.device_get(
        jax.tree.map_with_path(
            lambda path, x: None if path[-1].name in ("weight", "bias") else x, blocks
        )
    )
    factors, part_ranks = {}, {}
    for name, parts in family.modules(model.blocks).items():
        maps = {part: getattr(blocks, part) for part in parts}
        adapted = [k for k, x in maps.items() if getattr(x, "lora_a", None) is not None]
        if adapted:
            # Only GPT-2's query, key and value share a name, and they are square.
            widths = [maps[adapted[0]].lora_b.shape[2]] * len(parts)
            factors[name] = _fused(list(maps.values()), widths)
            if sum(x.lora_b is not None for x in maps.values()) == len(adapted):
                part_ranks |= {x: maps[x].lora_a.shape[2] for x in adapted}
    used: Any = np.any([a.any((1, 2)) for a, _, _ in factors.values()], 0)
    layers = np.flatnonzero(used | ~used.any()).tolist()
    arrays = {
        f"{_PREFIX}{family.prefix}{family.layers}.{i}.{name}.lora_{side}.weight": x[i].T
        for name, (a, b, _) in factors.items()
        for side, x in (("A", a), ("B", b))
        for i in layers
    }
    ranks = {name: a.shape[2] for name, (a, _, _) in factors.items()}
    alphas = {}
    for name, (_, _, scales) in factors.items():
        own = {f"{family.layers}.{i}.{name}": scales[i] for i in layers}
        own = own if len(set(own.values())) > 1 else {name: scales[layers[0]]}
        alphas |= {module: float(x * ranks[name]) for module, x in own.items()}
    alphas = {name: int(x) if x == int(x) else x for name, x in alphas.items()}
    rank, alpha = max(ranks.values()), max(alphas.values())
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": None if like is None else os.fspath(like),
        "target_modules": list(factors),
        "layers_to_transform": None if len(layers) == len(used) else layers,
        "r": rank,
        "lora_alpha": alpha,
        "rank_pattern": {name: x for name, x in ranks.items() if x != rank},
        "alpha_pattern": {name: x for name, x in alphas.items() if x != alpha},
        "fan_in_fan_out": not family.outputs_first,
    }
    with whole_folder(folder, _WEIGHTS, overwrite) as new:
        write_weights(new / _WEIGHTS, arrays, [_CONFIG], ranks=json.dumps(part_ranks))
        write_settings(new / _CONFIG, config)


def _rank_and_scale(config: Settings, module: str) -> tuple[int, float]:
    found = Settings(config, config.error)
    for field, patterns in (("r", "rank_pattern"), ("lora_alpha", "alpha_pattern")):
        for pattern, value in (config.get(patterns) or {}).items():
            if re.fullmatch(rf"(.*\.)?({pattern})", module):
                found[field] = value
                break
    rank = found.size("r")
    divisor = math.sqrt(rank) if config.get("use_rslora") else rank
    return rank, found.number("lora_alpha") / divisor


def _read_stack(
    config: Settings, weights: Weights, modules: list[str], inputs: int, outputs: int
) -> tuple[np.ndarray, np.ndarray, float, np.ndarray | None] | None:
    """Returns a module's A and B in all layers, 0 where absent, and its scales.

    The scales are one number, and each layer's ratio to it if they differ.
    """
    found = {}
    for i, module in enumerate(modules):
        if f"{module}.lora_A.weight" in weights.names:
            rank, scale = _rank_and_scale(config, module)
            a = weights(f"{module}.lora_A.weight", rank, inputs)
            found[i] = a.T, weights(f"{module}.lora_B.weight", outputs, rank).T, scale
    if not found:
        return None
    rank, scale = max((len(b), own) for _, b, own in found.values())
    stack_a = np.zeros((len(modules), inputs, rank), np.float32)
    stack_b = np.zeros((len(modules), rank, outputs), np.float32)
    ratios = np.ones((len(modules), 1, 1), np.float32)
    for i, (a, b, own) in found.items():
        stack_a[i, :, : len(b)], stack_b[i, : len(b)], ratios[i] = a, b, own / scale
    return stack_a, stack_b, scale, ratios if (ratios != 1).any() else None


def _unfused(
    a: np.ndarray, b: np.ndarray, parts: list[str], ranks: dict[str, int]
) -> dict[str, tuple[np.ndarray | None, np.ndarray]]:
    """Gives each part its columns of B, and the ranks that `save_lora` noted for it.

    Without such a note the first part holds A, and the others share it.
    """
    columns = np.split(b, len(parts), 2)
    ends = np.cumsum([0, *(ranks.get(part, 0) for part in parts)])
    found = {}
    for part, own, i, j in zip(parts, columns, ends[:-1], ends[1:], strict=True):
        if ends[-1] != a.shape[2] or own[:, :i].any() or own[:, j:].any():
            return {x: (None if k else a, columns[k]) for k, x in enumerate(parts)}
        if i < j:
            found[part] = a[..., i:j], own[:, i:j]
    return found


def load_lora(
    model: LanguageModel, name: Name, *, revision: str | None = None
) -> LanguageModel:
    """Returns the model with the factors that `save_lora` or peft wrote.

    It takes ranks and alphas by pattern, and rsLoRA. DoRA and other variants are
    refused, as are factors outside the blocks. It raises as `load_language_model` does.

    Args:
        model: The base `LanguageModel`, without factors.
        name: A folder with adapter_config.json and adapter_model.safetensors, or a name
            on the hub.
        revision: The hub's branch, tag or commit.

    Examples:
        >>> from jaxopt_suite import pretrained
        >>> tuned = pretrained.load_lora(model, "my_adapter")  # doctest: +SKIP
    """
    checks.instance("model", model, LanguageModel, "a LanguageModel")
    if model.trainable() is not True:
        raise ValueError("model has LoRA factors already: call merge_lora first.")
    files, family = Files(name, revision, (_CONFIG, _WEIGHTS)), family_of(model)
    config = files.settings(_CONFIG)
    config.only(peft_type=("LORA",), bias=("none",), init_lora_weights=_PLAIN_STARTS)
    config.only(**dict.fromkeys(_VARIANTS, (None, False, [])))
    with files.weights(_WEIGHTS, _PREFIX) as weights:
        ranks = json.loads(weights.metadata.get("ranks", "{}"))
        for module, parts in family.modules(model.blocks).items():
            first = getattr(model.blocks, parts[0])
            if not isinstance(first, Linear):
                continue
            depth, m, n = first.weight.shape
            stem = family.prefix + family.layers
            modules = [f"{stem}.{i}.{module}" for i in range(depth)]
            stack = _read_stack(config, weights, modules, m, n * len(parts))
            if stack is None:
                continue
            for part, factors in _unfused(*stack[:2], parts, ranks).items():
                old = getattr(model.blocks, part)
                a, b = jax.device_put(factors)
                new = Linear(
                    old.weight, old.bias, a, b, stack[2], jax.device_put(stack[3])
                )
                model = eqx.tree_at(lambda x, p=part: getattr(x.blocks, p), model, new)
        if weights.unread or not weights.names:
            extra = min(weights.unread, default="none")
            raise weights.error(
                f"it must hold factors of this model's blocks alone, got {extra}."
            )
    return model

"""Folders that transformers and peft can open."""

import contextlib
import json
import os
import pathlib
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np

from jaxopt_suite._core import checks, import_extra
from jaxopt_suite.pretrained._files import Files, Name, Settings, Weights
from jaxopt_suite.pretrained._language_model import LanguageModel
from jaxopt_suite.pretrained._language_weights import (
    HEAD,
    family_for,
    family_of,
    named_weights,
)
from jaxopt_suite.pretrained._lora import merge_lora
from jaxopt_suite.pretrained._tokenizer import TOKENIZER_FILES

_WEIGHTS = "model.safetensors"
# The entry in the weights' metadata by which a save of ours lists its files.
_LISTING = "jaxopt_suite_files"


def _saved_files(weights: pathlib.Path) -> set[str]:
    """Returns the files that were saved with these weights: none, if not by us."""
    safetensors = import_extra("safetensors", "pretrained")
    try:
        with safetensors.safe_open(weights, "numpy") as opened:
            return set((opened.metadata() or {}).get(_LISTING, "").split())
    except (OSError, safetensors.SafetensorError):
        return set()


@contextlib.contextmanager
def whole_folder(
    folder: Name, weights: str, overwrite: bool, source: pathlib.Path | None = None
) -> Iterator[pathlib.Path]:
    """Yields a hidden folder to fill, which then takes the place of `folder`.

    An existing folder must be empty, or hold only what its file `weights` lists.
    """
    checks.instance("folder", folder, str | os.PathLike, "a path")
    target = pathlib.Path(folder).expanduser().resolve()
    if source is not None and target.exists() and target.samefile(source):
        raise ValueError(f"folder must not be the source, {folder}. Choose another.")
    held = {x.name for x in target.iterdir()} if target.exists() else set()
    if not checks.flag("overwrite", overwrite) and held:
        raise FileExistsError(f"{folder} is not empty. Pass overwrite=True.")
    if others := held - _saved_files(target / weights):
        raise FileExistsError(
            f"{folder} holds {min(others)}, which is not of an earlier save by this "
            "function. Choose another folder."
        )
    # An empty folder is filled, not replaced: it may be a mount, or the working one.
    filled = target.exists() and not held
    beside = target if filled else target.parent
    beside.mkdir(parents=True, exist_ok=True)
    hidden = tempfile.mkdtemp(".partial", f".{target.name}.", beside)
    new, old = pathlib.Path(hidden, "new"), pathlib.Path(hidden, "old")
    try:
        new.mkdir()
        yield new
        for file in new.iterdir():
            with file.open("r+b") as opened:
                os.fsync(opened.fileno())
        if filled:  # nothing opens without its weights, so they come last
            for file in sorted(new.iterdir(), key=lambda x: x.suffix == ".safetensors"):
                file.rename(target / file.name)
        else:
            if held:
                target.rename(old)
            new.rename(target)
    finally:
        if old.exists() and not target.exists():
            old.rename(target)
        shutil.rmtree(hidden)


def write_weights(
    path: pathlib.Path, arrays: Mapping[str, Any], beside: list[str], **notes: str
) -> None:
    """Writes a safetensors file as PyTorch does, and lists the files `beside` it."""
    save_fn = import_extra("safetensors.numpy", "pretrained").save_file
    dense = {name: np.ascontiguousarray(x) for name, x in arrays.items()}
    notes[_LISTING] = " ".join([path.name, *beside])
    save_fn(dense, path, {"format": "pt"} | notes)


def write_settings(path: pathlib.Path, settings: Mapping[str, Any]) -> None:
    """Writes a config. It comes last, as a folder without it cannot be opened."""
    path.write_text(json.dumps(settings, indent=2) + "\n", "utf-8")


def _check_fit(
    model: LanguageModel, arrays: dict[str, np.ndarray], config: Settings, like: str
) -> None:
    """Refuses a config by which the saved weights would compute something else."""

    def error(cause: str) -> ValueError:
        return ValueError(f"model must be like {like}, but {cause}")

    def stub(name: str, *shape: int) -> np.ndarray:
        weights(name, *shape)
        return np.zeros([0] * len(shape))

    if family_for(config) != family_of(model):
        raise error(f"it is no {config['model_type']}.")
    weights = Weights(arrays, arrays.__getitem__, error, model.embedding.dtype)
    wanted = family_of(model).build_fn(config, stub, model.head is None)
    if weights.unread:
        raise error(f"it also has the weight {min(weights.unread)}.")
    if jax.tree.structure(wanted) != jax.tree.structure(model):
        raise error("its heads, positions, window or norms have other settings.")


def save_language_model(
    model: LanguageModel,
    folder: Name,
    *,
    like: Name,
    revision: str | None = None,
    overwrite: bool = False,
) -> None:
    """Writes a folder that `AutoModelForCausalLM.from_pretrained` opens.

    So do `AutoTokenizer` and our own loaders. The weights keep their dtype, and LoRA
    factors are merged into them. The folder appears only once it is complete.

    Args:
        model: A `LanguageModel`.
        folder: Where to write. It must not exist, or be empty.
        like: The hub name or the folder that the model came from. It gives the config
            and the tokenizer, and is never written to.
        revision: The hub's branch, tag or commit of `like`.
        overwrite: Whether to replace an earlier save by this function, with any edits
            to its files. A folder that holds any other file is still refused.

    Raises:
        FileExistsError: The folder holds files.
        ValueError: The model does not fit the config of `like`, or that is the folder.

    Examples:
        >>> from jaxopt_suite import pretrained
        >>> name = "distilbert/distilgpt2"
        >>> pretrained.save_language_model(model, "tuned", like=name)  # doctest: +SKIP
    """
    checks.instance("like", like, str | os.PathLike, "a hub name or a folder")
    model, source = merge_lora(model), Files(like, revision, TOKENIZER_FILES)
    config, arrays = source.settings("config.json"), named_weights(model)
    _check_fit(model, arrays, config, source.name)
    # transformers takes the dtype and the tie from the config, not from the weights.
    config |= dict.fromkeys(("dtype", "torch_dtype"), model.embedding.dtype.name)
    config["tie_word_embeddings"] = model.head is None
    prefix = family_of(model).prefix
    arrays = {k if k == HEAD else prefix + k: x for k, x in arrays.items()}
    copied = [x for x in TOKENIZER_FILES if x != "config.json" and source.has(x)]
    with whole_folder(folder, _WEIGHTS, overwrite, source.folder) as new:
        write_weights(new / _WEIGHTS, arrays, [*copied, "config.json"])
        for file in copied:
            shutil.copyfile(source.need(file), new / file)
        write_settings(new / "config.json", config)

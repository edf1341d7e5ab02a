"""A model's files, from a local folder or the Hugging Face hub."""

import contextlib
import importlib
import json
import os
import pathlib
import re
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from jaxopt_suite._core import checks, import_extra

Name = str | os.PathLike[str]
# Returns the weight of a name, which must have the sizes that follow.
Weights = Callable[..., np.ndarray]
# What checkpoints hold beside the weights: masks, frequencies and a tied head's copy.
_BUFFERS = re.compile(r".*\.attn\.(masked_)?bias|.*\.inv_freq|lm_head\.weight")


class Files:
    """Finds and reads the files. A file that was downloaded once needs no network."""

    def __init__(self, name: Name, revision: str | None) -> None:
        checks.instance("name", name, str | os.PathLike, "a hub name or a folder")
        checks.instance("revision", revision, str | None, "a string")
        self.name, self.revision = os.fspath(name), revision
        self.folder = pathlib.Path(name).expanduser()
        self.local = self.folder.is_dir()
        if self.local and revision is not None:
            raise ValueError(f"revision must be None for a folder, got {revision!r}.")
        on_hub = isinstance(name, str) and re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", name)
        if not self.local and (not on_hub or self.folder.exists()):
            raise FileNotFoundError(
                f"{self.name} is not a folder. Pass the folder that holds the model's "
                "config.json, or a hub name such as 'distilbert/distilgpt2'."
            )

    def find(self, file: str) -> pathlib.Path | None:
        """Returns a file's path, or None if the model has no such file."""
        if self.local:
            return self.folder / file if (self.folder / file).is_file() else None
        hub = import_extra("huggingface_hub", "pretrained")
        errors = importlib.import_module("huggingface_hub.errors")
        cached = hub.try_to_load_from_cache(self.name, file, revision=self.revision)
        if cached is not None:  # a path, or the mark of a file known to be absent
            return pathlib.Path(cached) if isinstance(cached, str) else None
        try:
            path = hub.hf_hub_download(self.name, file, revision=self.revision)
        except (errors.EntryNotFoundError, errors.HfHubHTTPError) as error:
            answer = getattr(error, "response", None)
            if answer is None:
                answer = getattr(error.__cause__, "response", None)
            if answer is None or answer.status_code not in (401, 403, 404):
                raise ConnectionError(
                    f"Cannot reach the model hub for {file} of {self.name}, which is "
                    "no local folder. Check the network and HF_HUB_OFFLINE, or copy "
                    "the model's files into a folder and pass its path."
                ) from error
            if isinstance(error, errors.RemoteEntryNotFoundError):
                return None
            raise FileNotFoundError(
                f"{self.name} is no folder, and the hub does not serve it (status "
                f"{answer.status_code}). Check the name and the revision, or run "
                "`hf auth login` if the model is gated."
            ) from error
        return pathlib.Path(path)

    def need(self, file: str) -> pathlib.Path:
        """Returns a file's path."""
        if path := self.find(file):
            return path
        advice = "Check the name, or pass a folder that has it."
        if file.endswith(".safetensors"):
            advice += " Weights in PyTorch's .bin files must be converted first."
        raise FileNotFoundError(f"{self.name} has no {file}. {advice}")

    def damaged(self, file: str, cause: object) -> ValueError:
        """Returns the error for a file that cannot be used."""
        return ValueError(f"Cannot read {file} of {self.name}: {cause}")

    def settings(self, file: str) -> "Settings":
        """Reads a JSON object."""
        try:
            found = json.loads(self.need(file).read_bytes())
        except ValueError as error:
            raise self.damaged(file, f"it is not JSON ({error}).") from None
        if not isinstance(found, dict):
            raise self.damaged(file, "it must hold a JSON object.")
        return Settings(found, lambda cause: self.damaged(file, cause))

    @contextlib.contextmanager
    def weights(self, file: str, prefix: str = "") -> Iterator[Weights]:
        """Opens a safetensors file or its shards, and warns of weights left unread.

        Names may lack the prefix.
        """
        safetensors = import_extra("safetensors", "pretrained")
        shards, index = [file], f"{file}.index.json"
        if not self.find(file) and self.find(index):
            shards = sorted(set(self.settings(index)["weight_map"].values()))
        stored = {}
        for shard in shards:
            if pathlib.Path(shard).name != shard:
                raise self.damaged(index, f"{shard} lies outside the model's folder.")
            try:
                opened = safetensors.safe_open(self.need(shard), "np")
            except safetensors.SafetensorError as error:
                cause = f"it is damaged or cut short ({error}). Fetch it again."
                raise self.damaged(shard, cause) from None
            names = opened.keys()
            stored |= {name.removeprefix(prefix): (opened, name) for name in names}

        unread = {name for name in stored if not _BUFFERS.fullmatch(name)}

        def weight(name: str, *shape: int) -> np.ndarray:
            if name not in stored:
                raise self.damaged(file, f"it has no weight {name}.")
            unread.discard(name)
            opened, full_name = stored[name]
            array = opened.get_tensor(full_name)
            if array.shape != shape or array.dtype.kind in "iub":
                raise self.damaged(
                    file,
                    f"by config.json, {name} must be floats of shape {shape}, got "
                    f"{array.dtype} of shape {array.shape}.",
                )
            return array.astype(np.float32, copy=False)

        yield weight
        if unread:
            warnings.warn(
                f"{self.name} has {len(unread)} weights that its config.json does not "
                f"ask for, such as {min(unread)}. The model was built without them.",
                stacklevel=4,
            )


class Settings(dict[str, Any]):
    """A configuration, whose errors name its file."""

    def __init__(
        self, found: dict[str, Any], error_fn: Callable[[str], Exception] = ValueError
    ) -> None:
        super().__init__(found)
        self.error = error_fn

    def __missing__(self, key: str) -> Any:
        raise self.error(f"it has no {key}.")

    def size(self, key: str, default: int | None = None) -> int:
        """Returns a positive integer."""
        value = self[key] if default is None else self.get(key) or default
        if type(value) is not int or value < 1:
            raise self.error(f"{key} must be a positive integer, got {value!r}.")
        return value

    def only(self, **supported: tuple[Any, ...]) -> None:
        """Refuses the options that a port would ignore. An absent one passes."""
        for key, values in supported.items():
            if key in self and self[key] not in values:
                raise self.error(f"{key} must be one of {values}, got {self[key]!r}.")

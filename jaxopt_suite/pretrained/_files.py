"""A model's files, from a local folder or the Hugging Face hub."""

import contextlib
import json
import os
import pathlib
import re
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from jax.typing import DTypeLike

from jaxopt_suite._core import checks, import_extra

Name = str | os.PathLike[str]
# What checkpoints hold beside the weights: masks and frequencies.
_BUFFERS = re.compile(r".*\.attn\.(masked_)?bias|.*\.inv_freq")


def _snapshot(name: str, revision: str | None, patterns: Sequence[str]) -> str:
    """Returns a folder of the hub's cache, whose files are all of one commit."""
    hub = import_extra("huggingface_hub", "pretrained")
    errors = import_extra("huggingface_hub.errors", "pretrained")
    try:
        return hub.snapshot_download(name, revision=revision, allow_patterns=patterns)
    except (errors.LocalEntryNotFoundError, errors.HfHubHTTPError) as error:
        answer = getattr(error, "response", None)
        if answer is None:
            answer = getattr(error.__cause__, "response", None)
        if answer is None or answer.status_code not in (401, 403, 404):
            raise ConnectionError(
                f"Cannot reach the model hub for {name}, which is no local folder. "
                "Check the network and HF_HUB_OFFLINE, or copy the model's files into "
                "a folder and pass its path."
            ) from error
        raise FileNotFoundError(
            f"{name} is no folder, and the hub does not serve it (status "
            f"{answer.status_code}). Check the name and the revision, or run "
            "`hf auth login` if the model is gated."
        ) from error


class Files:
    """Finds and reads the files. Of a name on the hub, `patterns` are downloaded."""

    def __init__(
        self, name: Name, revision: str | None, patterns: Sequence[str]
    ) -> None:
        checks.instance("name", name, str | os.PathLike, "a hub name or a folder")
        checks.instance("revision", revision, str | None, "a string")
        self.name, self.folder = os.fspath(name), pathlib.Path(name).expanduser()
        on_hub = isinstance(name, str) and re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", name)
        if self.folder.is_dir():
            if revision is not None:
                raise ValueError(
                    f"revision must be None for a folder, got {revision!r}."
                )
        elif on_hub and not self.folder.exists():
            self.folder = pathlib.Path(_snapshot(self.name, revision, patterns))
        else:
            raise FileNotFoundError(
                f"{self.name} is not a folder. Pass the folder that holds the model's "
                "config.json, or a hub name such as 'distilbert/distilgpt2'."
            )

    def has(self, file: str) -> bool:
        """Whether the model has a file."""
        return (self.folder / file).is_file()

    def need(self, file: str) -> pathlib.Path:
        """Returns a file's path."""
        if self.has(file):
            return self.folder / file
        advice = "Check the name and the network, or pass a folder that has it."
        if file.endswith(".safetensors"):
            advice += " Weights in PyTorch's .bin files must be converted first."
        raise FileNotFoundError(f"{self.name} has no {file}. {advice}")

    def text(self, file: str) -> str:
        """Reads UTF-8."""
        try:
            return self.need(file).read_text("utf-8-sig")
        except UnicodeError as error:
            raise self.damaged(file, error) from None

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

    def optional_settings(self, file: str) -> dict[str, Any]:
        """Reads a JSON object, which is empty if there is no such file."""
        return self.settings(file) if self.has(file) else {}

    @contextlib.contextmanager
    def weights(
        self, file: str, prefix: str = "", dtype: DTypeLike = np.float32
    ) -> Iterator["Weights"]:
        """Opens a safetensors file or its shards, and warns of weights left unread.

        Names may lack the prefix.
        """
        safetensors = import_extra("safetensors", "pretrained")
        shards, index = [file], f"{file}.index.json"
        if not self.has(file) and self.has(index):
            shards = sorted(set(self.settings(index)["weight_map"].values()))
        stored, metadata = {}, {}
        for shard in shards:
            if shard != file and pathlib.Path(shard).name != shard:
                raise self.damaged(index, f"{shard} lies outside the model's folder.")
            try:
                opened = safetensors.safe_open(self.need(shard), "np")
            except safetensors.SafetensorError as error:
                cause = f"it is damaged or cut short ({error}). Fetch it again."
                raise self.damaged(shard, cause) from None
            names = opened.keys()
            stored |= {name.removeprefix(prefix): (opened, name) for name in names}
            metadata |= opened.metadata() or {}

        def read(name: str) -> np.ndarray:
            opened, full_name = stored[name]
            return opened.get_tensor(full_name)

        weights = Weights(stored, read, lambda x: self.damaged(file, x), dtype)
        weights.metadata = metadata
        yield weights
        if unread := weights.unread:
            warnings.warn(
                f"{self.name} has {len(unread)} weights that its config.json does not "
                f"ask for, such as {min(unread)}. The model was built without them.",
                stacklevel=4,
            )


class Weights:
    """A checkpoint's arrays by name, and a record of those that were not asked for."""

    def __init__(
        self,
        names: Iterable[str],
        read_fn: Callable[[str], np.ndarray],
        error_fn: Callable[[str], Exception],
        dtype: DTypeLike,
    ) -> None:
        self.names, self.read, self.error = set(names), read_fn, error_fn
        self.unread = {name for name in self.names if not _BUFFERS.fullmatch(name)}
        self.dtype, self.metadata = dtype, {}

    def __call__(self, name: str, *shape: int) -> np.ndarray:
        """Returns the weight of a name, which must have the sizes that follow."""
        if name not in self.names:
            raise self.error(f"it has no weight {name}.")
        self.unread.discard(name)
        array = self.read(name)
        if array.shape != shape or array.dtype.kind in "iub":
            raise self.error(
                f"by the config, {name} must be floats of shape {shape}, got "
                f"{array.dtype} of shape {array.shape}."
            )
        return array.astype(self.dtype, copy=False)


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

    def number(self, key: str, default: float | None = None) -> float:
        """Returns a positive number."""
        value = self[key] if default is None else self.get(key, default)
        if type(value) not in (int, float) or not 0 < value < np.inf:
            raise self.error(f"{key} must be a positive number, got {value!r}.")
        return float(value)

    def only(self, **supported: tuple[Any, ...]) -> None:
        """Refuses the options that a port would ignore. An absent one passes."""
        for key, values in supported.items():
            if key in self and self[key] not in values:
                wanted = f"one of {values}" if values[1:] else repr(values[0])
                wanted = wanted if any(values) else "off or absent"
                raise self.error(f"{key} must be {wanted}, got {self[key]!r}.")

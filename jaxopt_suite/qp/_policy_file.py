"""The file of a `DeepFlexQP`: JSON, with its sizes and each matrix row by row."""

import json
import os
import pathlib
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

_FORMAT = "jaxopt_suite.deep_flexqp"
_VERSION = 1
_MAX_BYTES = 2**24
MAX_HIDDEN = 256
_LIMITS = {"hidden_size": MAX_HIDDEN, "horizon": 2**30, "refactor_every": 2**30}

ShapesFn = Callable[[int], dict[str, tuple[int, int]]]


class Contents(NamedTuple):
    """What a file holds."""

    hidden_size: int
    horizon: int
    refactor_every: int
    weights: dict[str, np.ndarray]


def write(
    path: str | os.PathLike[str], contents: Contents, shapes_fn: ShapesFn
) -> None:
    """Writes a file, unless `read` would refuse it."""
    sizes = {name: getattr(contents, name) for name in _LIMITS}
    header = json.dumps({"format": _FORMAT, "version": _VERSION} | sizes)
    blocks = []
    for name, shape in shapes_fn(contents.hidden_size).items():
        matrix = _matrix(name, contents.weights[name].tolist(), shape)
        # A float32 prints as the shortest text that reads back the same.
        rows = ",\n".join(f"[{','.join(map(str, row))}]" for row in matrix)
        blocks.append(f'"{name}": [\n{rows}]')
    weights = ",\n".join(blocks)
    text = f'{header[:-1]}, "weights": {{\n{weights}}}}}\n'
    pathlib.Path(path).write_text(text, encoding="utf-8")


def read(path: str | os.PathLike[str], shapes_fn: ShapesFn) -> Contents:
    """Reads a file, or raises ValueError with its name and the cause."""
    with pathlib.Path(path).open("rb") as file:
        raw = file.read(_MAX_BYTES + 1)
    try:
        return _parse(raw, shapes_fn)
    except ValueError as error:
        raise ValueError(f"Cannot read the policy {path}: {error}") from None


def _parse(raw: bytes, shapes_fn: ShapesFn) -> Contents:
    if len(raw) > _MAX_BYTES:
        raise ValueError(f"it is larger than the limit of {_MAX_BYTES} bytes.")
    try:
        found = json.loads(raw)
    except (ValueError, RecursionError) as error:
        raise ValueError(
            f"it is cut short, or not the JSON that DeepFlexQP.save writes ({error})."
        ) from None
    label = found.get("format") if isinstance(found, dict) else None
    if label != _FORMAT:
        raise ValueError(f"its format must be {_FORMAT!r}, got {label!r:.60}.")
    if found.get("version") != _VERSION:
        raise ValueError(
            f"this release reads version {_VERSION} of the format, got version "
            f"{found.get('version')!r:.20}. A later one needs a newer jaxopt_suite."
        )
    for name, limit in _LIMITS.items():
        size = found.get(name)
        if type(size) is not int or not 1 <= size <= limit:
            raise ValueError(
                f"{name} must be an integer from 1 to the limit of {limit}, got "
                f"{size!r:.20}."
            )
    shapes, weights = shapes_fn(found["hidden_size"]), found.get("weights")
    if not isinstance(weights, dict) or set(weights) != set(shapes):
        names = list(weights) if isinstance(weights, dict) else weights
        raise ValueError(f"weights must hold {list(shapes)}, got {names!r:.100}.")
    return Contents(
        found["hidden_size"],
        found["horizon"],
        found["refactor_every"],
        {name: _matrix(name, weights[name], shape) for name, shape in shapes.items()},
    )


def _matrix(name: str, rows: Any, shape: tuple[int, int]) -> np.ndarray:
    fits = isinstance(rows, list) and len(rows) == shape[0]
    if not (fits and all(isinstance(x, list) and len(x) == shape[1] for x in rows)):
        raise ValueError(f"{name} must have shape {shape}, got another.")
    for entry in (x for row in rows for x in row):
        if type(entry) not in (int, float) or not abs(entry) <= 3.4e38:
            raise ValueError(f"{name} must hold finite numbers, got {entry!r:.20}.")
    return np.array(rows, np.float32)

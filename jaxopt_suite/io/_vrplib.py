"""Capacitated vehicle routing instances of CVRPLIB, and their TSPLIB syntax."""

import dataclasses
import re
import sys
import warnings
from typing import Any, Literal

import equinox as eqx
import numpy as np
from scipy.spatial.distance import cdist

from jaxopt_suite._core import checks
from jaxopt_suite.io import _text
from jaxopt_suite.io._text import NUMBER

_SECTION = re.compile(r"([A-Z_]+)_SECTION\s*:?", re.IGNORECASE)
_ENTRY = re.compile(r"([A-Z][A-Z0-9_]*)\s*:\s*(.*)", re.IGNORECASE)
_ROW = re.compile(rf"{NUMBER}(?:\s+{NUMBER})*", re.IGNORECASE | re.ASCII)
# Their text is free, so it is not parsed.
_FREE_TEXT = ("NAME", "COMMENT")

_MAX_NODES = 20_001
_KNOWN_KEYS = {
    "CAPACITY",
    "COMMENT",
    "DIMENSION",
    "DISPLAY_DATA_TYPE",
    "DISTANCE",
    "EDGE_WEIGHT_FORMAT",
    "EDGE_WEIGHT_TYPE",
    "NAME",
    "NODE_COORD_TYPE",
    "SERVICE_TIME",
    "TYPE",
    "VEHICLES",
}
_KNOWN_SECTIONS = {
    "DEMAND",
    "DEPOT",
    "DISPLAY_DATA",
    "EDGE_WEIGHT",
    "NODE_COORD",
    "SERVICE_TIME",
}
_ROUNDINGS = {
    "EUC_2D": lambda d: np.floor(d + 0.5),
    "CEIL_2D": np.ceil,
    "FLOOR_2D": np.floor,
}
# The entries of a symmetric matrix that each format lists: np.tri*_indices and its k.
_TRIANGLES = {
    "LOWER_ROW": (np.tril_indices, -1),
    "LOWER_DIAG_ROW": (np.tril_indices, 0),
    "UPPER_ROW": (np.triu_indices, 1),
    "UPPER_DIAG_ROW": (np.triu_indices, 0),
}


@dataclasses.dataclass
class Document:
    """A file's parts, by their names in upper case.

    Attributes:
        header: The value of each `KEY : value` line.
        sections: The lines of each section, with their numbers in the file.
        closed: Whether an EOF line ends the file.
    """

    header: dict[str, Any]
    sections: dict[str, list[tuple[int, str]]]
    closed: bool

    def _lines(self, name: str) -> list[tuple[int, str]]:
        if name not in self.sections:
            raise ValueError(f"it has no {name}_SECTION. Is it cut short?")
        for number, line in self.sections[name]:
            if not _ROW.fullmatch(line):
                raise ValueError(
                    f"line {number}, in {name}_SECTION, must hold numbers with blanks "
                    f"between them, got {line[:60]!r}."
                )
        return self.sections[name]

    def numbers(self, name: str) -> np.ndarray:
        """Returns all numbers of a section, wherever its lines break."""
        return _parse_rows(
            name, [" ".join(line for _, line in self._lines(name))]
        ).ravel()

    def by_node(self, name: str, nodes: int, columns: int) -> np.ndarray:
        """Returns a section with a numbered line for each node, in node order."""
        lines = self._lines(name)
        if len(lines) != nodes:
            raise ValueError(
                f"{name}_SECTION has {len(lines)} lines, but DIMENSION is {nodes}."
            )
        for number, line in lines:
            if len(line.split()) != columns + 1:
                raise ValueError(
                    f"line {number}, in {name}_SECTION, must hold a node and {columns} "
                    f"more number{'s' * (columns > 1)}, got {line[:60]!r}."
                )
        rows = _parse_rows(name, [line for _, line in lines])
        missing = np.setdiff1d(np.arange(1, nodes + 1), rows[:, 0])
        if missing.size:
            raise ValueError(
                f"{name}_SECTION must list nodes 1..{nodes}, but lacks {missing[0]}."
            )
        return rows[np.argsort(rows[:, 0]), 1:]


def _parse_rows(name: str, lines: list[str]) -> np.ndarray:
    """Returns lines of numbers as a matrix: of integers, if all are written so."""
    whole = not any(set(".eE") & set(line) for line in lines)
    rows = np.array([line.split() for line in lines], float)
    if not (abs(rows) < (2**53 if whole else np.inf)).all():
        raise ValueError(f"{name}_SECTION holds a number that is too large.")
    return rows.astype(int) if whole else rows


def parse(text: str) -> Document:
    """Splits a file into its parts, whatever its spacing and letter case."""
    document = Document({}, {}, closed=False)
    rows = None
    for number, raw in enumerate(text.split("\n"), 1):
        line = " ".join(raw.partition("#")[0].split())
        if not line:
            continue
        if document.closed:
            raise ValueError(f"line {number} comes after EOF: {line[:60]!r}.")
        if line.upper() == "EOF":
            document.closed = True
        elif match := _SECTION.fullmatch(line):
            name = match[1].upper()
            if name in document.sections:
                raise ValueError(f"line {number} starts a second {name}_SECTION.")
            rows = document.sections[name] = []
        elif match := _ENTRY.fullmatch(line):
            key, rows = match[1].upper(), None
            value = match[2] if key in _FREE_TEXT else _parse_value(match[2])
            if document.header.setdefault(key, value) != value and key != "COMMENT":
                raise ValueError(f"line {number} gives {key} a second value.")
        elif rows is not None:
            rows.append((number, line))
        else:
            raise ValueError(
                f"line {number} must be 'KEY : value' or a section's name, got "
                f"{line[:60]!r}."
            )
    return document


def _parse_value(text: str) -> Any:
    if not re.fullmatch(NUMBER, text, re.IGNORECASE):
        return text.upper()
    return int(text) if text.lstrip("+-").isdigit() else float(text)


class RoutingInstance(eqx.Module):
    """What `read_vrplib` returns, in NumPy arrays with the depot as node 0.

    The fields are named like the arguments of `dp.split`.

    Attributes:
        name: The file's NAME.
        distances: Shape (n + 1, n + 1), from row to column.
        demands: Shape (n + 1,).
        capacity: The load that a vehicle carries.
        coordinates: Shape (n + 1, 2), or None if the file has none.
        max_duration: The file's DISTANCE, or None.
        service_time: The file's SERVICE_TIME, for all nodes or for each; else 0.
        max_vehicles: The file's VEHICLES, or None. The k in a name is not a limit.
    """

    name: str = eqx.field(static=True)
    distances: np.ndarray
    demands: np.ndarray
    capacity: float
    coordinates: np.ndarray | None
    max_duration: float | None
    service_time: float | np.ndarray
    max_vehicles: int | None = eqx.field(static=True)


def read_vrplib(
    path: _text.Path,
    *,
    rounding: Literal["nearest", "none"] = "nearest",
    encoding: str = "utf-8",
) -> RoutingInstance:
    """Reads a CVRP instance from a `.vrp` file of at most 20,001 nodes.

    It reads the weight types EUC_2D, CEIL_2D and FLOOR_2D, and EXPLICIT as a full
    matrix or a triangle by rows. The depot becomes node 0 and the customers keep their
    order, so they are numbered as in a `.sol` file. A key or section that `dp.split`
    cannot honour, such as time windows, gives a warning.

    Args:
        path: The file.
        rounding: For distances from coordinates. "nearest" rounds as the file's weight
            type says, which for EUC_2D is to the nearest integer. "none" does not
            round, as the CMT and Golden sets expect although their files do not say so.
            A matrix in the file is never rounded.
        encoding: The file's. A comment may hold bytes that do not fit it.

    Returns:
        The instance.

    Raises:
        ValueError: If the file is cut short, is too large, or disagrees with its own
            header. The message names the file and the cause.

    Examples:
        >>> import pathlib, tempfile
        >>> from jaxopt_suite import io
        >>> lines = [
        ...     "DIMENSION : 2", "EDGE_WEIGHT_TYPE : EUC_2D", "CAPACITY : 9",
        ...     "NODE_COORD_SECTION", "1 0 0", "2 3 4",
        ...     "DEMAND_SECTION", "1 0", "2 7", "EOF"]
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     path = pathlib.Path(folder, "tiny.vrp")
        ...     _ = path.write_text(chr(10).join(lines))
        ...     instance = io.read_vrplib(path)
        >>> instance.distances.tolist(), instance.demands.tolist()
        ([[0.0, 5.0], [5.0, 0.0]], [0, 7])
    """
    checks.choice("rounding", rounding, ("nearest", "none"))
    with _text.naming(path):
        text = _text.read_text(path, encoding, comment=r"(?i).*#|\s*COMMENT\b")
        document = parse(text)
        instance = _instance(document, rounding)
        last = next(reversed(document.sections))
        if not (document.closed or last == "DEPOT" or text[-1].isspace()):
            raise ValueError("it may be cut short, as it ends in a number without EOF.")

    ignored = sorted(document.header.keys() - _KNOWN_KEYS)
    ignored += sorted(
        f"{x}_SECTION" for x in document.sections.keys() - _KNOWN_SECTIONS
    )
    if ignored:
        warnings.warn(
            f"{path}: read_vrplib ignores {', '.join(ignored)}.", stacklevel=2
        )
    if instance.demands[0]:
        warnings.warn(
            f"{path}: the depot has a demand, which no route serves. Does "
            "DEPOT_SECTION name the right node?",
            stacklevel=2,
        )
    computed = document.header["EDGE_WEIGHT_TYPE"] != "EXPLICIT"
    if computed and rounding == "nearest" and instance.distances.max() <= 2:
        warnings.warn(
            f"{path}: every distance rounds to 0, 1 or 2. Pass rounding='none'.",
            stacklevel=2,
        )
    return instance


def _amount(document: Document, key: str, *, whole: bool = False) -> Any:
    """Returns a number of the header, or None if it is absent."""
    value = document.header.get(key)
    if value is None:
        return None
    in_range = not isinstance(value, str) and whole <= value <= sys.float_info.max
    if not in_range or (whole and value % 1):
        expected = "a whole number from 1" if whole else "a number from 0"
        raise ValueError(f"{key} must be {expected}, got {str(value)[:60]!r}.")
    return int(value) if whole else float(value)


def _amounts(document: Document, name: str, nodes: int) -> np.ndarray:
    values = document.by_node(name, nodes, 1)[:, 0]
    if (values < 0).any():
        raise ValueError(f"{name}_SECTION is negative at node {values.argmin() + 1}.")
    return values


def _instance(document: Document, rounding: str) -> RoutingInstance:
    for key in ("DIMENSION", "CAPACITY", "EDGE_WEIGHT_TYPE"):
        if key not in document.header:
            raise ValueError(f"its header has no {key}. Is it a whole CVRP instance?")
    nodes = _amount(document, "DIMENSION", whole=True)
    if nodes > _MAX_NODES:
        raise ValueError(f"DIMENSION is {nodes}, and the limit is {_MAX_NODES}.")

    coordinates = None
    for name in ("DISPLAY_DATA", "NODE_COORD"):
        if name in document.sections:
            coordinates = document.by_node(name, nodes, 2).astype(float)
    demands = _amounts(document, "DEMAND", nodes)
    depot = _depot(document, nodes)
    order = np.r_[depot, np.delete(np.arange(nodes), depot)]
    service_time = _amount(document, "SERVICE_TIME") or 0.0
    if "SERVICE_TIME" in document.sections:
        service_time = _amounts(document, "SERVICE_TIME", nodes)[order].astype(float)
    distances = _distances(document, nodes, rounding)
    return RoutingInstance(
        name=document.header.get("NAME", ""),
        distances=distances[np.ix_(order, order)] if depot else distances,
        demands=demands[order],
        capacity=_amount(document, "CAPACITY"),
        coordinates=None if coordinates is None else coordinates[order],
        # Some sets write 0 for no limit.
        max_duration=_amount(document, "DISTANCE") or None,
        service_time=service_time,
        max_vehicles=_amount(document, "VEHICLES", whole=True),
    )


def _depot(document: Document, nodes: int) -> int:
    if document.closed and "DEPOT" not in document.sections:
        return 0
    listed = document.numbers("DEPOT").tolist()
    if listed[-1:] == [-1]:
        listed.pop()
    elif not document.closed:
        raise ValueError("DEPOT_SECTION does not end with -1. Is it cut short?")
    if len(listed) != 1 or listed[0] not in range(1, nodes + 1):
        raise ValueError(
            f"DEPOT_SECTION must name one of the nodes 1..{nodes}, got {listed[:5]}."
        )
    return int(listed[0]) - 1


def _distances(document: Document, nodes: int, rounding: str) -> np.ndarray:
    kind = document.header["EDGE_WEIGHT_TYPE"]
    checks.choice("EDGE_WEIGHT_TYPE", kind, (*_ROUNDINGS, "EXPLICIT"))
    if kind != "EXPLICIT":
        if "EDGE_WEIGHT" in document.sections:
            raise ValueError(f"it has an EDGE_WEIGHT_SECTION, but its type is {kind}.")
        points = document.by_node("NODE_COORD", nodes, 2)
        distances = cdist(points, points)
        return distances if rounding == "none" else _ROUNDINGS[kind](distances)

    layout: Any = document.header.get("EDGE_WEIGHT_FORMAT")
    checks.choice("EDGE_WEIGHT_FORMAT", layout, ("FULL_MATRIX", *_TRIANGLES))
    weights = document.numbers("EDGE_WEIGHT").astype(float)
    expected = nodes * nodes
    if layout in _TRIANGLES:
        expected = (expected + (nodes if "DIAG" in layout else -nodes)) // 2
    if len(weights) != expected:
        raise ValueError(
            f"EDGE_WEIGHT_SECTION has {len(weights)} numbers, but {layout} with "
            f"DIMENSION {nodes} needs {expected}."
        )
    if layout == "FULL_MATRIX":
        return weights.reshape(nodes, nodes)
    indices_fn, offset = _TRIANGLES[layout]
    rows, columns = indices_fn(nodes, offset)
    distances = np.zeros((nodes, nodes))
    distances[rows, columns] = distances[columns, rows] = weights
    return distances

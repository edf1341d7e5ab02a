"""The TSPLIB syntax: header lines, then sections of numbers."""

import dataclasses
import re
from typing import Any

import numpy as np

from jaxopt_suite.io._text import NUMBER

_SECTION = re.compile(r"([A-Z_]+)_SECTION\s*:?", re.IGNORECASE)
_ENTRY = re.compile(r"([A-Z][A-Z0-9_]*)\s*:\s*(.*)", re.IGNORECASE)
_ROW = re.compile(rf"{NUMBER}(?:\s+{NUMBER})*", re.IGNORECASE | re.ASCII)
# Their text is free, so it is not parsed.
_FREE_TEXT = ("NAME", "COMMENT")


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

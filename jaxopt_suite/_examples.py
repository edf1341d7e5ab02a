"""What the scripts in examples/ share: a command line, figures and a CSV reader.

It lives in the package so that a script runs from any folder.
"""

import argparse
import contextlib
import csv
import pathlib
from collections.abc import Iterator
from typing import Any

import numpy as np


def command_line(description: str | None) -> argparse.ArgumentParser:
    """Returns a parser that knows --quick."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--quick", action="store_true", help="a tiny run")
    return parser


def save_figure(name: str, figure: Any = None) -> None:
    """Writes a matplotlib figure, by default the current one, to outputs/<name>.png."""
    import matplotlib.pyplot as plt

    path = pathlib.Path("outputs", f"{name}.png")
    path.parent.mkdir(exist_ok=True)
    figure = plt.gcf() if figure is None else figure
    figure.savefig(path, dpi=120, bbox_inches="tight")
    print(f"Saved {path}")


@contextlib.contextmanager
def reading(path: str) -> Iterator[None]:
    """Ends the script with the file's name and the cause, if the file is unreadable."""
    try:
        yield
    except (ValueError, KeyError, OSError, csv.Error) as error:
        raise SystemExit(f"{path}: {error}") from None


def read_cells(path: str) -> dict[int, list[str]]:
    """Returns a UTF-8 CSV's rows by line, less titles and empty rows or columns."""
    lines = pathlib.Path(path).read_text("utf-8-sig").splitlines()
    delimiter = max("\t;|,", key=lambda x: sum(x in line for line in lines))
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    rows = {line: [x.strip() for x in row] for line, row in enumerate(reader, 1)}
    filled = {line: sum(map(bool, row)) for line, row in rows.items()}
    if not any(filled.values()):
        raise ValueError("the file is empty")
    first = min(line for line, n in filled.items() if n > max(filled.values()) / 2)
    for line in range(1, first):  # a title has words, and a short row of data has not
        if filled.get(line) and all(map(_is_number, filter(None, rows[line]))):
            raise ValueError(f"line {line} has fewer cells than line {first}")
    rows = {line: row for line, row in rows.items() if line >= first and filled[line]}
    used = {i for row in rows.values() for i, cell in enumerate(row) if cell}
    for line, row in rows.items():
        if len(row) <= max(used):
            raise ValueError(f"line {line} has {len(row)} of {max(used) + 1} cells")
    return {line: [row[i] for i in sorted(used)] for line, row in rows.items()}


def _is_number(cell: str) -> bool:
    try:
        float(cell)
    except ValueError:
        return False
    return True


def to_numbers(rows: dict[int, list[str]]) -> np.ndarray:
    """Returns rows of `read_cells` as a matrix, or names a cell that is no number."""
    if not rows:
        raise ValueError("the file has a header and no rows")
    for line, row in rows.items():
        for cell in row:
            if not _is_number(cell):
                raise ValueError(
                    f"line {line} has {cell!r}, where a number such as 1234.5 must be"
                )
    return np.array(list(rows.values()), float)


def read_table(path: str) -> np.ndarray:
    """Reads a CSV file of numbers, with or without a header."""
    with reading(path):
        rows = read_cells(path)
        line, header = next(iter(rows.items()))
        if not any(map(_is_number, header)):
            del rows[line]
            if not header[0]:  # the row numbers that pandas and R write
                rows = {line: row[1:] for line, row in rows.items()}
        return to_numbers(rows)

"""Tables of which model got which item right: from a file, or simulated."""

import csv
import pathlib

import numpy as np
import scipy.special

_WORDS = {"true": "1", "false": "0", "": "nan"}


def simulated(models: int, items: int) -> np.ndarray:
    """Models with three skills, and items that each ask for a mix of them."""
    rng = np.random.default_rng(0)
    skills = rng.normal(size=(models, 1)) + 0.6 * rng.normal(size=(models, 3))
    logits = skills @ rng.exponential(0.8, (3, items)) + 2 * rng.normal(size=items)
    return rng.uniform(size=logits.shape) < scipy.special.expit(logits)


def _from_csv(path: str) -> np.ndarray:
    lines = pathlib.Path(path).read_text("utf-8-sig").splitlines()
    if not "".join(lines).strip():
        raise ValueError("the file is empty")
    delimiter = max(",;\t", key="".join(lines).count)
    rows = enumerate(csv.reader(lines, delimiter=delimiter, skipinitialspace=True), 1)
    (_, header), *body = [(n, row) for n, row in rows if "".join(row).strip()]
    if len(set(header[1:])) < len(header) - 1 or {row[0] for _, row in body} <= {
        "0",
        "1",
    }:
        raise ValueError(
            "the first row must name each item once, and the first column the models"
        )
    table = []
    for line, row in body:
        try:
            if len(row) != len(header):
                raise ValueError(f"{len(row)} cells, and the header has {len(header)}")
            table.append([float(_WORDS.get(x.strip().lower(), x)) for x in row[1:]])
        except ValueError as error:
            raise ValueError(f"line {line}: {error}") from None
    named = np.char.strip(header[1:]) != ""  # a trailing separator adds a blank column
    return np.array(table)[:, named | ~np.isnan(table).all(0)]


def read(path: str) -> np.ndarray:
    """Reads a CSV in UTF-8, or an .npz of packed `bits` and `n_items`."""
    try:
        if not path.endswith(".npz"):
            return _from_csv(path)
        with np.load(path) as arrays:
            return np.unpackbits(arrays["bits"], axis=1, count=int(arrays["n_items"]))
    except (ValueError, KeyError, OSError) as error:
        raise SystemExit(f"{path}: {error}") from None

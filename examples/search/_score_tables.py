"""Tables of which model got which item right: from a file, or simulated."""

import pathlib
import re
import sys

import numpy as np
import scipy.special

sys.path.append(str(pathlib.Path(__file__).parents[1]))
from _common import read_table, reading

_SUMMARY = re.compile(r"(grand |sub)?(totals?|sum|mean|average|avg|overall):?", re.I)
_WORDS = {"true": "1", "false": "0", "": "nan", "na": "nan", "n/a": "nan"}


def simulated(models: int, items: int) -> np.ndarray:
    """Models with three skills, and items that each ask for a mix of them."""
    rng = np.random.default_rng(0)
    skills = rng.normal(size=(models, 1)) + 0.6 * rng.normal(size=(models, 3))
    logits = skills @ rng.exponential(0.8, (3, items)) + 2 * rng.normal(size=items)
    return rng.uniform(size=logits.shape) < scipy.special.expit(logits)


def _from_csv(path: str) -> np.ndarray:
    cells = np.strings.strip(read_table(path, str))
    items, names, scores = cells[0, 1:], cells[1:, 0], cells[1:, 1:]
    if len(set(items)) < len(items) or set(names) <= {"0", "1"}:
        raise ValueError(
            "the first row must name each item once, and the first column the models"
        )
    if summaries := sorted(filter(_SUMMARY.fullmatch, map(str, [*names, *items]))):
        print(f"{path}: left out the summaries {summaries}")
    scores = scores[~np.isin(names, summaries)][:, ~np.isin(items, summaries)]
    return np.array(
        [[float(_WORDS.get(x.lower(), str(x))) for x in row] for row in scores]
    )


def read(path: str) -> np.ndarray:
    """Reads a CSV in UTF-8, or an .npz of packed `bits` and `n_items`."""
    with reading(path):
        if not path.endswith(".npz"):
            return _from_csv(path)
        with np.load(path) as arrays:
            return np.unpackbits(arrays["bits"], axis=1, count=int(arrays["n_items"]))

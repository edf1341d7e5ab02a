"""Tables of which model got which item right: from a file, or simulated."""

import re

import numpy as np
import scipy.special

from jaxopt_suite._examples import read_cells, reading, to_numbers

_SUMMARY = re.compile(r"(grand |sub)?(totals?|sum|mean|average|avg|overall):?", re.I)
_WORDS = {"true": "1", "false": "0", "": "nan", "na": "nan", "n/a": "nan"}


def simulated(models: int, items: int) -> np.ndarray:
    """Models with three skills, and items that each ask for a mix of them."""
    rng = np.random.default_rng(0)
    skills = rng.normal(size=(models, 1)) + 0.6 * rng.normal(size=(models, 3))
    logits = skills @ rng.exponential(0.8, (3, items)) + 2 * rng.normal(size=items)
    return rng.uniform(size=logits.shape) < scipy.special.expit(logits)


def _from_csv(path: str) -> np.ndarray:
    rows = read_cells(path)
    _, *items = rows.pop(min(rows))
    names = {row[0] for row in rows.values()}
    if len(set(items)) < len(items) or (names and names <= {"0", "1"}):
        raise ValueError(
            "the first row must name each item once, and the first column the models"
        )
    if summaries := sorted(filter(_SUMMARY.fullmatch, [*names, *items])):
        print(f"{path}: left out the summaries {summaries}")
    columns = [i for i, item in enumerate(items, 1) if item not in summaries]
    return to_numbers(
        {
            line: [_WORDS.get(row[i].lower(), row[i]) for i in columns]
            for line, row in rows.items()
            if row[0] not in summaries
        }
    )


def read(path: str) -> np.ndarray:
    """Reads a CSV in UTF-8, or an .npz of packed `bits` and `n_items`."""
    with reading(path):
        if not path.endswith(".npz"):
            return _from_csv(path)
        with np.load(path) as arrays:
            return np.unpackbits(arrays["bits"], axis=1, count=int(arrays["n_items"]))

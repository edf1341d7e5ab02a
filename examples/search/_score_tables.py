"""Tables of which model got which item right: from a file, or simulated."""

import pathlib
import sys

import numpy as np
import pandas as pd
import scipy.special

sys.path.append(str(pathlib.Path(__file__).parents[1]))
from _common import reading


def simulated(models: int, items: int) -> np.ndarray:
    """Models with three skills, and items that each ask for a mix of them."""
    rng = np.random.default_rng(0)
    skills = rng.normal(size=(models, 1)) + 0.6 * rng.normal(size=(models, 3))
    logits = skills @ rng.exponential(0.8, (3, items)) + 2 * rng.normal(size=items)
    return rng.uniform(size=logits.shape) < scipy.special.expit(logits)


def read(path: str) -> np.ndarray:
    """Reads a CSV with named rows and columns, or an .npz of `bits` and `n_items`."""
    with reading(path):
        if not path.endswith(".npz"):
            return pd.read_csv(path, index_col=0).to_numpy(float)
        with np.load(path) as arrays:
            return np.unpackbits(arrays["bits"], axis=1, count=int(arrays["n_items"]))

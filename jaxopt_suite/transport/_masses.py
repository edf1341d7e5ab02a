"""The check of masses, on a grid or on points."""

import numpy as np
from jax import Array

from jaxopt_suite._core import checks


def check_mass(name: str, array: Array, *, may_be_empty: bool = False) -> None:
    """Refuses concrete masses that are negative or all zero. NaN gets a status."""
    known = checks.concrete(array)
    if known is None or not np.isfinite(known).all():
        return
    if (known < 0).any():
        raise ValueError(f"{name} must not be negative, got an entry {known.min()}.")
    if not (may_be_empty or known.any()):
        raise ValueError(f"{name} must have some mass, got all zeros.")

"""Checks of a labelled data set."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxopt_suite._core import checks


def labeled(X: Any, y: Any, least: int = 0) -> tuple[Array, Array]:
    """Accepts rows and their labels. Where they are concrete, all must be finite."""
    X, y = checks.real_array("X", X), checks.real_array("y", y)
    checks.shape("y", y, "n")
    if X.shape[:1] != y.shape:
        raise ValueError(
            f"X must have a row for each of y's {len(y)} labels, got shape {X.shape}."
        )
    if len(y) < least:
        raise ValueError(f"y must hold at least {least} labels, got {len(y)}.")
    for name, array in ("X", X), ("y", y):
        known = checks.concrete(array)
        if known is not None and not np.isfinite(known).all():
            first = tuple(np.argwhere(~np.isfinite(known))[0])
            raise ValueError(
                f"{name} must be finite, got {known[first]} in row {first[0]}. "
                "Dropping such rows can void the coverage, so that is left to you."
            )
    dtype = checks.float_dtype(X, y)
    return jnp.asarray(X, dtype), jnp.asarray(y, dtype)

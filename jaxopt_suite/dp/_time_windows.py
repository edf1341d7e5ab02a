"""A user's time windows, in the form that the split's floats hold exactly."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxopt_suite._core import checks
from jaxopt_suite.dp._whole_numbers import exact_below, is_whole, unrounded


def checked_windows(
    given: Any, distances: Any, service_time: Any, dtype: np.dtype
) -> Array:
    """Counts the times from the depot's opening, before they are rounded to the dtype.

    A closing that no route could miss becomes +inf, so that a huge one costs no digits.
    """
    because = f"for each node of distances {distances.shape}, with the depot first"
    checks.shaped("time_windows", given, len(distances), 2, because=because)
    data = [unrounded(x) for x in (given, distances, service_time)]
    windows, *legs = data
    whole = is_whole(windows)
    if isinstance(windows, np.ndarray):
        windows = windows.astype(float)
    elif whole and windows.dtype.itemsize < 4:
        windows = windows.astype(jnp.int32)
    xp: Any = np if all(isinstance(x, np.ndarray) for x in data) else jnp
    with np.errstate(invalid="ignore"):
        windows = windows - windows[0, 0]
    opens, closes = windows.T * 1.0

    def longest(x: Any) -> Any:
        return 1.0 * xp.where(xp.isfinite(x), x, 0).max()

    reach = longest(opens) + 2 * len(windows) * sum(map(longest, legs))
    windows = xp.stack([opens, xp.where(closes > reach, xp.inf, closes)], 1)
    rounded = whole & (longest(windows) >= exact_below(dtype))
    if checks.concrete(rounded):
        raise ValueError(
            f"Whole time_windows must lie within {exact_below(dtype):.2e} of the "
            f"depot's opening to be exact in {dtype}, got {longest(windows):.3g}. Use "
            "float64, or a larger unit."
        )
    return xp.where(rounded, xp.nan, windows).astype(dtype)

"""The row and column sums that define a relaxed indicator matrix."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from jaxopt_suite._core import Status, checks, first_status
from jaxopt_suite._numerics import maximum, ratio

# The default tolerance is eps to this power: a retraction must land well within the
# sqrt(eps) at which a point counts as feasible.
RTOL_POWER = 2 / 3


def column_rtol(dtype: DTypeLike) -> float:
    """The relative error that a projection leaves in a column's sum, by default."""
    return float(jnp.finfo(dtype).eps) ** RTOL_POWER


class Sums(NamedTuple):
    """Each row's sum, and the bounds on each column's."""

    rows: Array
    lower: Array
    upper: Array

    def astype(self, dtype: DTypeLike) -> "Sums":
        """Returns the same sums in a dtype."""
        return Sums(*(jnp.asarray(x, dtype) for x in self))

    def status(self) -> Array:
        """Returns `RUNNING` if some matrix has these sums, and otherwise the reason."""
        unknown = jnp.isnan(self.lower).any() | jnp.isnan(self.upper).any()
        conflicts = _conflicts(self, column_rtol(self.rows.dtype), jnp)
        return first_status(
            (unknown | ~jnp.isfinite(self.rows).all(), Status.NON_FINITE),
            (jnp.stack(conflicts).any(), Status.INFEASIBLE),
        )

    def column_scale(self, columns: Array) -> Array:
        """What a column's error is relative to: its own sum, unless that must be 0."""
        allowed = jnp.clip(columns, self.lower, self.upper)
        smallest = jnp.where(self.rows > 0, self.rows, jnp.inf).min()
        return jnp.where(allowed > 0, allowed, smallest)

    def violation(self, x: Array) -> Array:
        """Returns the largest relative error of a sign, a row or a column."""
        columns = x.sum(0)
        outside = abs(columns - jnp.clip(columns, self.lower, self.upper))
        wrong = jnp.maximum(abs(x.sum(1) - self.rows), -x.min(1))
        by_row = ratio(wrong, jnp.where(self.rows > 0, self.rows, abs(x).sum(1)))
        return jnp.maximum(by_row.max(), maximum(outside / self.column_scale(columns)))


def _conflicts(sums: Any, rtol: float, xp: Any) -> list[Any]:
    rows, lower, upper = sums
    lower = xp.maximum(lower, 0)
    # Sums that agree but for rounding leave an error that a projection tolerates.
    return [
        (rows < 0).any(),
        (lower > upper).any(),
        lower.sum() > rows.sum() * (1 + rtol / 2),
        upper.sum() < rows.sum() * (1 - rtol / 2),
    ]


def read_sums(n: int, c: int, row_sums: Any, lower: Any, upper: Any) -> Sums:
    """Accepts a user's sums, and refuses concrete ones that no matrix has."""
    given = {
        "row_sums": (row_sums, n),
        "lower": (0 if lower is None else lower, c),
        "upper": (np.inf if upper is None else upper, c),
    }
    arrays = []
    for name, (value, size) in given.items():
        array = checks.real_array(name, value)
        if array.ndim:
            checks.shape(name, array, size, because="or be a scalar")
        arrays.append(array)
    known, sizes = [checks.concrete(x) for x in arrays], (n, c, c)
    if all(x is not None for x in known):
        rows, low, high = (
            np.broadcast_to(np.asarray(x, float), size)
            for x, size in zip(known, sizes, strict=True)
        )
        j, total = int(np.argmax(np.maximum(low, 0) > high)), f"{rows.sum():.9g}"
        with np.errstate(invalid="ignore"):
            reasons = (
                f"row_sums must not be negative, got {rows.min():g}",
                "upper must be at least 0 and at least lower, got "
                f"lower = {low[j]:g} and upper = {high[j]:g} for column {j}",
                f"lower must add up to at most the rows' total of {total}, got "
                f"{np.maximum(low, 0).sum():.9g}",
                f"upper must add up to at least the rows' total of {total}, got "
                f"{high.sum():.9g}",
            )
            level = column_rtol(checks.float_dtype(*arrays))
            conflicts = _conflicts((rows, low, high), level, np)
        for reason, conflict in zip(reasons, conflicts, strict=True):
            if conflict:
                raise ValueError(f"No matrix meets these sums: {reason}.")
    return Sums(*map(jnp.broadcast_to, arrays, sizes))


def centred_rows(given: Any, z: Array) -> Array:
    """Returns z or, if it was rounded from `given`, that less each row's largest entry.

    A projection onto given row sums ignores such a shift.
    """
    traced = any(isinstance(x, jax.Array) for x in jax.tree.leaves(given))
    known = None if traced else np.asarray(given)
    if known is None or known.dtype == z.dtype:
        return z
    with np.errstate(invalid="ignore", over="ignore"):
        return jnp.asarray(known.astype(float) - known.max(1, keepdims=True), z.dtype)

"""Points, and the distance between them: Euclidean, a user's function, or a table."""

import functools
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxopt_suite._core import checks
from jaxopt_suite._numerics import safe_norm


def _length(x: Array) -> Array:
    x = x.ravel()
    if not 0 < x.size <= 4:
        return safe_norm(x)
    # XLA does not vectorise a reduction over so short an axis.
    return functools.reduce(jnp.hypot, [abs(x[i]) for i in range(x.size)])


def _euclidean(x: Array, y: Array) -> Array:
    return _length(x - y)


def _euclidean_in_parts(x: Array, y: Array) -> Array:
    return _length((x[0] - y[0]) + (x[1] - y[1]))


def _remainder(given: Any, dtype: np.dtype) -> np.ndarray | None:
    """What rounding to the dtype takes from concrete points, if it takes anything."""
    if any(checks.concrete(x) is None for x in jax.tree.leaves(given)):
        return None
    exact = np.asarray(given)
    if exact.dtype == dtype:
        return None
    with np.errstate(over="ignore", invalid="ignore"):
        rest = exact.astype(float) - exact.astype(dtype)
    rest = np.where(np.isfinite(rest), rest, 0).astype(dtype)
    return rest if rest.any() else None


def _look_up(i: Array, j: Array, table: Array) -> Array:
    inside = (i >= 0) & (i < table.shape[0]) & (j >= 0) & (j < table.shape[1])
    return jnp.where(inside, table[i, j], jnp.nan)


class Metric(eqx.Module):
    """The distance between two points, in one float dtype."""

    fn: Callable[..., Any]
    args: tuple[Any, ...]
    dtype: np.dtype = eqx.field(static=True)

    def __call__(self, x: Array, y: Array) -> Array:
        found = checks.objective("metric_fn", self.fn(x, y, *self.args))
        return jnp.asarray(found, self.dtype)

    @property
    def is_euclidean(self) -> bool:
        """Whether an infinite distance can only be an overflow."""
        return self.fn in (_euclidean, _euclidean_in_parts)

    def all_pairs(self, x: Array, y: Array) -> Array:
        """Returns the matrix of distances."""
        row = jax.vmap(self, (None, -1))
        return jax.vmap(row, (0, None))(x, jnp.moveaxis(y, 0, -1))


def check_points(
    points: dict[str, Any],
    metric_fn: Callable[..., Any] | None,
    args: Any,
    distances: Any,
    *,
    square: bool,
) -> tuple[list[Array], Metric]:
    """Accepts one or two sets of points by name, and what measures them."""
    args = checks.arguments(args)
    if args and metric_fn is None:
        raise ValueError(f"args must be empty without metric_fn, got {len(args)}.")
    if distances is not None:
        if metric_fn is not None:
            raise ValueError("metric_fn must be None if distances is given, got both.")
        return _check_table(points, distances, square)
    arrays = {name: checks.real_array(name, x) for name, x in points.items()}
    checks.same_order(**{k: x for k, x in points.items() if arrays[k].ndim == 2})
    first, like = next(iter(arrays.items()))
    for name, x in arrays.items():
        if not (x.ndim and len(x)):
            raise ValueError(
                f"{name} must hold at least one point, got shape {x.shape}."
            )
        checks.shape(name, x, "points", *like.shape[1:], because=f"as {first} has")
    dtype = checks.float_dtype(*arrays.values())
    found = [jnp.asarray(x, dtype) for x in arrays.values()]
    if metric_fn is not None:
        checks.function("metric_fn", metric_fn)
        for name, x in arrays.items():
            _check_whole(name, x, dtype)
        return found, Metric(metric_fn, args, dtype)
    rests = [_remainder(x, dtype) for x in checks.data("points", [*points.values()])]
    if all(rest is None for rest in rests):
        return found, Metric(_euclidean, args, dtype)
    # Each point keeps what its rounding lost. That serves as centring would, and also
    # for clusters that lie far apart, which have no common centre.
    found = [
        jnp.stack([x, jnp.zeros_like(x) if rest is None else rest], 1)
        for x, rest in zip(found, rests, strict=True)
    ]
    return found, Metric(_euclidean_in_parts, args, dtype)


def _check_whole(name: str, points: Array, dtype: np.dtype) -> None:
    """Refuses integers that a float would round, since they may be labels."""
    known = checks.concrete(points)
    if known is None or known.dtype.kind not in "iu":
        return
    if len(rounded := known[known.astype(dtype).astype(float) != known]):
        raise ValueError(
            f"{name} must hold integers that {dtype} keeps, as metric_fn gets floats, "
            f"got {rounded[0]}. Number labels from 0, or pass floats."
        )


def _check_table(
    points: dict[str, Any], distances: Any, square: bool
) -> tuple[list[Array], Metric]:
    table = checks.shaped("distances", distances, "rows", "columns")
    if square:
        because = "to hold the distances between all points"
        checks.shape("distances", table, len(table), len(table), because=because)
    found = []
    for (name, value), size in zip(points.items(), table.shape, strict=False):
        x = checks.integer_array(f"{name}, which indexes distances,", value)
        checks.shape(name, x, "points")
        known = checks.concrete(x)
        outside = [] if known is None else known[(known < 0) | (known >= size)]
        if len(outside) or not (len(x) and size):
            got = outside[0] if len(outside) else "none"
            raise ValueError(f"{name} must hold indices below {size}, got {got}.")
        found.append(jnp.asarray(x, jnp.int32))
    dtype = checks.float_dtype(table)
    return found, Metric(_look_up, (jnp.asarray(table, dtype),), dtype)

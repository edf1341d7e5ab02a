"""A table of how an optimizer reads each leaf of a model."""

import collections
import contextvars
from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
import optax

from jaxopt_suite._core import checks
from jaxopt_suite.optimizers._layout import read_leaves
from jaxopt_suite.optimizers._matrices import Matrix


class Reading(NamedTuple):
    """What one transformation does with a leaf."""

    rule: str
    matrix: Matrix | None = None
    rank: int | None = None


# An optimizer is a pair of closures, so its parts report here while `init` is traced.
_readings: contextvars.ContextVar[dict[str, list[Reading]] | None]
_readings = contextvars.ContextVar("readings", default=None)


def report(params: Any, readings: Iterable[Reading]) -> None:
    """Tells a running `print_layout` how each leaf is read."""
    if (found := _readings.get()) is not None:
        for leaf, reading in zip(read_leaves(params), readings, strict=True):
            found[leaf.name].append(reading)


def _bytes_by_leaf(params: Any, state: Any) -> collections.Counter[Any]:
    """Gives each array of the state to the leaf whose path ends its own, or to None."""
    places = {path: i for i, (path, _) in enumerate(jax.tree.leaves_with_path(params))}
    found: collections.Counter[Any] = collections.Counter()
    for path, array in jax.tree.leaves_with_path(state):
        ends = (path[start:] for start in range(len(path) + 1))
        owner = next((places[end] for end in ends if end in places), None)
        found[owner] += array.size * array.dtype.itemsize
    return found


def _cells(readings: list[Reading]) -> list[str]:
    rule = " + ".join(dict.fromkeys(x.rule for x in readings)) or "-"
    last = next((x for x in reversed(readings) if x.matrix), None)
    if last is None or last.matrix is None:
        return [rule, "-", "-"]
    *layers, long, short = last.matrix.folded
    sides = (long, short) if last.matrix.inputs == last.matrix.long else (short, long)
    shape = " x ".join([*map(str, layers), str(sides)])
    return [rule, shape, str(last.rank or short)]


def print_layout(optimizer: optax.GradientTransformation, params: Any) -> None:
    """Prints each leaf's path, rule, matrix shape, rank and bytes of state.

    A matrix is shown as layers x (inputs, outputs). The rules are those of `trion`,
    `dct_adamw`, `muon_cwd` and `demo`, inside any chain or wrapper; a leaf that none of
    them takes has a dash. Nothing is allocated.

    Args:
        optimizer: An optax transformation.
        params: The parameters, or their `jax.ShapeDtypeStruct` objects.

    Examples:
        >>> import jax.numpy as jnp
        >>> from jaxopt_suite import optimizers
        >>> params = {"up": jnp.ones((3, 8, 32)), "scale": jnp.ones((3, 8))}
        >>> layout = optimizers.Layout(stacked=True)
        >>> trion = optimizers.trion(0.02, rank=2, layout=layout)
        >>> optimizers.print_layout(trion, params)
        leaf   shape       rule   matrix       rank  state bytes
        scale  (3, 8)      adam   -               -          192
        up     (3, 8, 32)  trion  3 x (8, 32)     2        3,072
        total                                              3,268
    """
    checks.optimizer("optimizer", optimizer)
    readings: dict[str, list[Reading]] = collections.defaultdict(list)
    token = _readings.set(readings)
    try:
        # A new function, as JAX would not trace a known one again.
        state = jax.eval_shape(lambda params: optimizer.init(params), params)
    finally:
        _readings.reset(token)
    sizes = _bytes_by_leaf(params, state)
    rows = [["leaf", "shape", "rule", "matrix", "rank", "state bytes"]]
    for i, leaf in enumerate(read_leaves(params)):
        cells = _cells(readings[leaf.name])
        rows.append([leaf.name, str(leaf.shape), *cells, f"{sizes[i]:,}"])
    rows.append(["total", "", "", "", "", f"{sizes.total():,}"])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        cells = zip(row, "<<<<>>", widths, strict=True)
        print("  ".join(f"{cell:{side}{width}}" for cell, side, width in cells))

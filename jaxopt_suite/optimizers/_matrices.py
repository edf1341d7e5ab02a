"""Weight matrices: which leaves they are, how they fold, and Muon's iteration."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, Literal

import jax
import numpy as np
import optax
from jax import Array, lax
from jax.typing import ArrayLike
from optax.contrib import MuonDimensionNumbers

from jaxopt_suite._core import checks
from jaxopt_suite._numerics import safe_norm
from jaxopt_suite.optimizers._common import Mask, real_leaves

Layout = Literal["flax", "equinox"] | Any | Callable[[optax.Params], Any] | None
Scaling = Literal["muon", "spectral", "adam", "none"]
SCALINGS = ("muon", "spectral", "adam", "none")

# A side this long is taken for a vocabulary.
_VOCABULARY = 32_000
# Muon's polynomial, and what it adds to the norm (Jordan et al., 2024).
_QUINTIC, _LEAST_NORM = (3.4445, -4.7750, 2.0315), 1e-7


@dataclasses.dataclass(frozen=True)
class Matrix:
    """A leaf seen as `folded = (*stack, long side, short side)`."""

    shape: tuple[int, ...]
    order: tuple[int, ...]
    folded: tuple[int, ...]
    fan_in: int
    fan_out: int

    def fold(self, leaf: Array) -> Array:
        return leaf.transpose(self.order).reshape(self.folded)

    def unfold(self, matrix: Array) -> Array:
        permuted = matrix.reshape([self.shape[axis] for axis in self.order])
        return permuted.transpose(np.argsort(self.order).tolist())

    def scale(self, scaling: str) -> float:
        """Returns the factor of an orthogonalised update."""
        ratio = self.fan_out / self.fan_in
        return {
            "muon": math.sqrt(max(1, ratio)),
            "spectral": math.sqrt(ratio),
            "adam": 0.2 * math.sqrt(max(self.fan_in, self.fan_out)),
            "none": 1.0,
        }[scaling]


def is_layout_entry(x: Any) -> bool:
    """Whether a node is a leaf of a tree of `MuonDimensionNumbers` and None."""
    return x is None or isinstance(x, MuonDimensionNumbers)


def check_layout(layout: Layout) -> None:
    """Refuses what is no layout of any parameters."""
    if isinstance(layout, str):
        checks.choice("layout", layout, ("flax", "equinox"))
        return
    for entry in jax.tree.leaves(layout, is_leaf=is_layout_entry):
        if not (is_layout_entry(entry) or callable(entry)):
            expected = "'flax', 'equinox' or a tree of MuonDimensionNumbers and None"
            checks.instance("layout", entry, MuonDimensionNumbers, expected)


def _for_each_leaf(name: str, setting: Any, params: Any) -> list[Any]:
    """Spreads a prefix of the parameters' tree, or a function that gives one."""
    # An Equinox module of booleans is callable too, but its leaves are not.
    if callable(setting) and any(map(callable, jax.tree.leaves(setting))):
        setting = setting(params)
    entries, structure = jax.tree.flatten(setting, is_leaf=is_layout_entry)
    try:
        parts = structure.flatten_up_to(params)
    except (ValueError, TypeError) as error:
        raise ValueError(
            f"{name} must have the structure of the parameters, got {structure}."
        ) from error
    pairs = zip(entries, parts, strict=True)
    return [entry for entry, part in pairs for _ in jax.tree.leaves(part)]


def _axes(ndim: int, layout: Any) -> tuple[list[int], list[int]] | None:
    """Returns the input axes and the output axes."""
    if layout is None or ndim < 2:
        return None
    if layout == "flax":
        return list(range(ndim - 1)), [ndim - 1]
    if layout == "equinox":
        return list(range(1, ndim)), [0]
    checks.instance("layout", layout, MuonDimensionNumbers, "MuonDimensionNumbers")
    inputs, outputs = (np.atleast_1d(side).tolist() for side in layout)
    named = inputs + outputs
    outside = any(not -ndim <= axis < ndim for axis in named)
    if outside or len({axis % ndim for axis in named}) < len(named):
        raise ValueError(
            f"layout must name distinct axes of a leaf that has {ndim}, got {layout}."
        )
    return sorted(x % ndim for x in inputs), sorted(x % ndim for x in outputs)


def _matrix(shape: tuple[int, ...], layout: Any) -> Matrix | None:
    sides = _axes(len(shape), layout)
    if sides is None:
        return None

    def size(axes: list[int]) -> int:
        return math.prod(shape[axis] for axis in axes)

    if 0 in shape or min(map(size, sides)) < 2:
        return None
    # Of two equal sides, the one stored last counts as short, which saves a transpose.
    long, short = sorted(sides, key=lambda axes: (-size(axes), max(axes)))
    stack = [axis for axis in range(len(shape)) if axis not in long + short]
    folded = (*(shape[axis] for axis in stack), size(long), size(short))
    return Matrix(shape, (*stack, *long, *short), folded, *map(size, sides))


def matrices(params: Any, layout: Layout, mask: Mask = None) -> list[Matrix | None]:
    """Returns for each leaf how it folds, or None if it is not treated as a matrix."""
    shapes = [leaf.shape for leaf in real_leaves("params", params)[0]]
    if layout is None:
        layouts = ["flax" if len(shape) == 2 else None for shape in shapes]
    else:
        layouts = _for_each_leaf("layout", layout, params)
    found = list(map(_matrix, shapes, layouts))
    if mask is None:
        return [x if x and x.folded[-2] < _VOCABULARY else None for x in found]
    chosen = _for_each_leaf("low_rank_mask", mask, params)
    for entry in chosen:
        if entry is not None:
            checks.flag("low_rank_mask", entry)
    return [x if wanted else None for x, wanted in zip(found, chosen, strict=True)]


def newton_schulz(x: Array, steps: ArrayLike) -> Array:
    """Muon's iteration, which takes the singular values of tall matrices to near 1."""
    a, b, c = _QUINTIC

    def step(_: Array, x: Array) -> Array:
        gram = x.mT @ x
        return a * x + x @ (b * gram + c * gram @ gram)

    x = x / (safe_norm(x, (-2, -1), keepdims=True) + _LEAST_NORM)
    return lax.fori_loop(0, steps, step, x)

"""A leaf folded into matrices, and Muon's iteration on them."""

import dataclasses
import math
from typing import Literal

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike
from optax.contrib import MuonDimensionNumbers

from jaxopt_suite._core import fori_loop
from jaxopt_suite._numerics import safe_norm
from jaxopt_suite.optimizers._sharding import Slot, spread

Scaling = Literal["muon", "spectral", "adam", "none"]
SCALINGS = ("muon", "spectral", "adam", "none")

# Muon's polynomial, and what it adds to the norm (Jordan et al., 2024).
_QUINTIC, _LEAST_NORM = (3.4445, -4.7750, 2.0315), 1e-7


@dataclasses.dataclass(frozen=True)
class Matrix:
    """A leaf whose axes are seen as `(*stack, long side, short side)`."""

    shape: tuple[int, ...]
    stack: tuple[int, ...]
    long: tuple[int, ...]
    short: tuple[int, ...]
    inputs: tuple[int, ...]

    @classmethod
    def of(
        cls, shape: tuple[int, ...], inputs: list[int], outputs: list[int]
    ) -> "Matrix | None":
        """Returns None where a side is 1, or the leaf is empty."""

        def size(axes: list[int]) -> int:
            return math.prod(shape[axis] for axis in axes)

        if 0 in shape or min(size(inputs), size(outputs)) < 2:
            return None
        # Of two equal sides, the one stored last is the short one: no transpose then.
        long, short = sorted((inputs, outputs), key=lambda x: (-size(x), max(x)))
        stack = [axis for axis in range(len(shape)) if axis not in long + short]
        return cls(shape, *map(tuple, (stack, long, short, inputs)))

    def _size(self, axes: tuple[int, ...]) -> int:
        return math.prod(self.shape[axis] for axis in axes)

    @property
    def folded(self) -> tuple[int, ...]:
        layers = (self.shape[axis] for axis in self.stack)
        return (*layers, self._size(self.long), self._size(self.short))

    @property
    def outputs(self) -> tuple[int, ...]:
        return self.short if self.inputs == self.long else self.long

    @property
    def wide(self) -> bool:
        """Whether the leaf stores the transpose, so that its short side comes first."""
        return max(self.short) < min(self.long)

    @property
    def numbers(self) -> MuonDimensionNumbers:
        return MuonDimensionNumbers(self.inputs, self.outputs)

    def fold(self, leaf: Array) -> Array:
        first, last = (self.short, self.long) if self.wide else (self.long, self.short)
        shape = (*self.folded[:-2], self._size(first), self._size(last))
        stored = leaf.transpose((*self.stack, *first, *last)).reshape(shape)
        return stored.mT if self.wide else stored

    def unfold(self, matrix: Array) -> Array:
        sides = (*self.short, *self.long) if self.wide else (*self.long, *self.short)
        order = (*self.stack, *sides)
        stored = matrix.mT if self.wide else matrix
        permuted = stored.reshape([self.shape[axis] for axis in order])
        return permuted.transpose(np.argsort(order).tolist())

    def scale(self, scaling: str) -> float:
        """Returns the factor of an orthogonalised update."""
        fan_in, fan_out = self._size(self.inputs), self._size(self.outputs)
        return {
            "muon": math.sqrt(max(1, fan_out / fan_in)),
            "spectral": math.sqrt(fan_out / fan_in),
            "adam": 0.2 * math.sqrt(max(fan_in, fan_out)),
            "none": 1.0,
        }[scaling]

    def rows_of(self, width: int, dtype: DTypeLike) -> Slot:
        """Returns state for each row, sharded by rows however the leaf's sides are."""
        sides = self.long + self.short
        sources = (*((axis,) for axis in self.stack), sides, sides)
        return Slot((*self.folded[:-1], width), dtype, sources)


def newton_schulz(x: Array, steps: ArrayLike) -> Array:
    """Muon's iteration, which takes the singular values of tall matrices to near 1.

    On a mesh each device takes whole layers. If they do not divide, it takes rows, and
    only the small Gram matrices travel.
    """
    a, b, c = _QUINTIC
    identity = np.eye(x.shape[-1], dtype=x.dtype)
    axes = range(x.ndim - 1)

    def step(_: Array, x: Array) -> Array:
        gram = x.mT @ x
        return spread(x @ (a * identity + b * gram + c * jnp.matmul(gram, gram)), axes)

    x = spread(x, axes)
    x = x / (safe_norm(x, (-2, -1), keepdims=True) + _LEAST_NORM)
    return fori_loop(0, steps, step, x)

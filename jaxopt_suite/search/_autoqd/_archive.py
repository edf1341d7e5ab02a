"""A grid that keeps the best candidate of each kind."""

import math
from collections.abc import Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxopt_suite._core import checks, filter_jit


class Archive(eqx.Module):
    """The best candidate seen in each cell of a grid of descriptors.

    Cells are numbered in row-major order. A descriptor beyond the bounds falls in the
    nearest cell.

    Attributes:
        x: The elites, as a pytree whose leaves have a leading axis of cells.
        scores: Shape (cells,), and -inf where a cell is empty.
        descriptors: Shape (cells, k).
        bounds: Shape (k, 2): each descriptor's lower and upper end.
        shape: The number of cells along each descriptor.

    Examples:
        >>> import numpy as np
        >>> from jaxopt_suite import search
        >>> archive = search.Archive.empty(0.0, bounds=[(0, 1)], cells=4)
        >>> archive = archive.add(np.arange(3.0), [5, 7, 1], [[0.1], [0.2], [0.9]])
        >>> archive.scores.tolist(), float(archive.coverage), float(archive.qd_score())
        ([7.0, -inf, -inf, 1.0], 0.5, 8.0)
    """

    x: Any
    scores: Array
    descriptors: Array
    bounds: Array
    shape: tuple[int, ...] = eqx.field(static=True)

    @classmethod
    def empty(
        cls, x: Any, *, bounds: ArrayLike | Sequence[Any], cells: int | Sequence[int]
    ) -> "Archive":
        """Makes a grid for candidates like `x`, with `cells` along each descriptor.

        The elites get the dtypes of `x`, so write 0.0 and not 0 for floats.
        """
        arrays, rest = eqx.partition(x, eqx.is_array_like)
        arrays = jax.tree.map(jnp.asarray, arrays)
        bounds, shape = grid(
            bounds, cells, checks.float_dtype(*jax.tree.leaves(arrays))
        )
        size, dtype = math.prod(shape), bounds.dtype
        rows = jax.tree.map(lambda x: jnp.zeros((size, *x.shape), x.dtype), arrays)
        scores = jnp.full(size, -jnp.inf, dtype)
        return cls(
            eqx.combine(rows, rest),
            scores,
            jnp.zeros((size, len(shape)), dtype),
            bounds,
            shape,
        )

    @property
    def occupied(self) -> Array:
        """Which cells hold an elite."""
        return self.scores > -jnp.inf

    @property
    def coverage(self) -> Array:
        """The fraction of the cells that hold an elite."""
        return self.occupied.mean(-1, dtype=self.scores.dtype)

    def qd_score(self, offset: ArrayLike = 0.0) -> Array:
        """Returns the sum over the elites of their score less `offset`."""
        return jnp.where(self.occupied, self.scores - offset, 0).sum(-1)

    def cell(self, descriptors: ArrayLike | Sequence[Any]) -> Array:
        """Returns the cells in which descriptors `(..., k)` fall."""
        found = checks.shaped("descriptors", descriptors, ..., len(self.shape))
        sizes, (lower, upper) = np.array(self.shape, np.int32), self.bounds.T
        index = jnp.clip((found - lower) / (upper - lower) * sizes, 0, sizes - 1)
        strides = np.cumprod([1, *sizes[:0:-1]], dtype=np.int32)[::-1]
        return (index.astype(jnp.int32) * strides).sum(-1, dtype=jnp.int32)

    def add(self, x: Any, scores: Any, descriptors: Any) -> "Archive":
        """Returns the archive with a batch added.

        The first of equal scores stays. A candidate whose score or descriptor is not
        finite is left out.
        """
        scores = checks.shaped("scores", scores, "n")
        descriptors = checks.shaped(
            "descriptors", descriptors, len(scores), len(self.shape)
        )
        x, like = (eqx.filter(tree, eqx.is_array) for tree in (x, self.x))
        batch = jax.tree.map(
            lambda a: jax.ShapeDtypeStruct((len(scores), *a.shape[1:]), a.dtype), like
        )
        checks.same_shapes("x", x, "a batch of the archive's candidates", batch)
        for new, old in zip(jax.tree.leaves(x), jax.tree.leaves(like), strict=True):
            if _kind(new) > _kind(old):
                raise TypeError(
                    f"x must fit the archive's dtype, {old.dtype}, got {new.dtype}. "
                    "Give Archive.empty a candidate of that kind."
                )
        dtype = self.scores.dtype
        return _add(
            self, x, jnp.asarray(scores, dtype), jnp.asarray(descriptors, dtype)
        )


def _kind(x: Array) -> int:
    """Ranks booleans below integers, and those below floats."""
    return 2 if eqx.is_inexact_array(x) else int(x.dtype != bool)


def grid(bounds: Any, cells: Any, dtype: Any) -> tuple[Array, tuple[int, ...]]:
    """Accepts a grid's bounds and its numbers of cells."""
    bounds = checks.shaped("bounds", bounds, "descriptors", 2)
    known = checks.concrete(bounds)
    if known is not None and not (
        np.isfinite(known).all() and (np.diff(known) > 0).all()
    ):
        raise ValueError(
            f"bounds must be finite pairs (lower, upper) with lower < upper, "
            f"got {known.tolist()}."
        )
    listed = cells if isinstance(cells, Sequence) else [cells] * len(bounds)
    shape = tuple(checks.count("cells", x, 1) for x in listed)
    if len(shape) != len(bounds) or not shape or math.prod(shape) >= 2**31:
        raise ValueError(
            f"cells must give a size for each of the {len(bounds)} descriptors, and "
            f"fewer than 2**31 in all, got {cells}."
        )
    return jnp.asarray(bounds, dtype), shape


@filter_jit
def _add(archive: Archive, x: Any, scores: Array, descriptors: Array) -> Archive:
    cells, size = archive.cell(descriptors), len(archive.scores)
    live = jnp.isfinite(scores) & jnp.isfinite(descriptors).all(1)
    best = archive.scores.at[cells].max(jnp.where(live, scores, -jnp.inf))
    leads = live & (scores == best[cells]) & (scores > archive.scores[cells])
    # A scatter with repeated indices has no defined winner, so ties go to the first.
    order = jnp.arange(len(scores), dtype=jnp.int32)
    first = (
        jnp.full(size, len(order), jnp.int32)
        .at[jnp.where(leads, cells, size)]
        .min(order, mode="drop")
    )
    slots = jnp.where(first[cells] == order, cells, size)
    rows, rest = eqx.partition(archive.x, eqx.is_array)
    rows, found = jax.tree.map(
        lambda old, new: old.at[slots].set(new.astype(old.dtype), mode="drop"),
        (rows, archive.descriptors),
        (x, descriptors),
    )
    return Archive(eqx.combine(rows, rest), best, found, archive.bounds, archive.shape)

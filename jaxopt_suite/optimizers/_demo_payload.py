"""DeMo's payload: the largest coefficients of each tile, and the way back.

`encode` and `decode` transform one leaf, and `Codec` packs a tree into two buffers.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from jaxopt_suite._core import checks, jit, scan
from jaxopt_suite._numerics import dct_matrix, safe_norm, top_indices
from jaxopt_suite.optimizers._common import real_leaves, state_dtype
from jaxopt_suite.optimizers._layout import Layout, read_leaves
from jaxopt_suite.optimizers._sharding import gathered, on_shards, replicated

# The orthogonal matrices for a tile's two axes, or None for no transform.
Bases = tuple[Any, Any] | None
# A leaf's indices and values, each (*grid, kept). Sent whole, it has values alone.
Part = tuple[Any, Array]

Basis = Literal["dct", "identity", "random"]
Aggregate = Literal["senders", "workers"]

# The longest side of a square tile whose indices fit 16 bits.
_MAX_CHUNK = 256
# The axes of a grid of tiles, in the order in which devices share them.
_GRID = 1, 2, 0


@dataclasses.dataclass(frozen=True)
class Tiling:
    """A leaf seen as `layers` matrices, whose tiles each send `kept` coefficients."""

    shape: tuple[int, ...]
    layers: int
    matrix: tuple[int, int]
    tile: tuple[int, int]
    kept: int

    @property
    def grid(self) -> tuple[int, int, int]:
        down, across = (-(-self.matrix[i] // self.tile[i]) for i in range(2))
        return self.layers, down, across

    @property
    def sent(self) -> int:
        return math.prod(self.grid) * self.kept

    def cut(self, leaf: Array) -> Array:
        """Returns the tiles, (*grid, *tile), with zeros beyond the edges."""
        (layers, down, across), (height, width) = self.grid, self.tile
        rows, columns = self.matrix
        padding = (0, 0), (0, down * height - rows), (0, across * width - columns)
        blocks = jnp.pad(leaf.reshape(layers, rows, columns), padding)
        return blocks.reshape(layers, down, height, across, width).swapaxes(2, 3)

    def join(self, tiles: Array) -> Array:
        """The inverse of `cut`."""
        (layers, down, across), (height, width) = self.grid, self.tile
        matrix = tiles.swapaxes(2, 3).reshape(layers, down * height, across * width)
        return matrix[:, : self.matrix[0], : self.matrix[1]].reshape(self.shape)


def _side(length: int, chunk_size: int, pad: bool) -> int:
    if pad:  # as few tiles as will do, and then as little padding
        return math.ceil(length / math.ceil(length / chunk_size))
    return max(n for n in range(1, chunk_size + 1) if length % n == 0)


def tiling(
    shape: tuple[int, ...], depth: int, dtype: np.dtype, form: "Format"
) -> Tiling | None:
    """Returns how a leaf is cut, or None if sending it whole takes no more bytes.

    Its first `depth` axes count layers, each of which is cut by itself.
    """
    layers, own = math.prod(shape[:depth]), shape[depth:]
    size = math.prod(own)
    if size <= 1 or layers == 0:
        return None
    # More axes fold into the squarest matrix, which needs no convention for kernels.
    heights = [math.prod(own[:axis]) for axis in range(1, len(own))] or [1]
    rows = min(heights, key=lambda rows: max(rows, size // rows))
    matrix = rows, size // rows
    height, width = (_side(length, form.chunk_size, form.pad) for length in matrix)
    kept = min(form.top_k, height * width)
    found = Tiling(shape, layers, matrix, (height, width), kept)
    smaller = found.sent * (2 + dtype.itemsize) < layers * size * dtype.itemsize
    return found if smaller else None


def _transform(tiles: Array, left: Any, right: Any) -> Array:
    """Returns `left @ tile @ right.T`, as two plain products over all tiles."""
    by_row = jnp.moveaxis(tiles, -2, 0)
    found = jnp.matmul(left, by_row.reshape(len(left), -1), precision="highest")
    found = jnp.matmul(found.reshape(-1, len(right)), right.T, precision="highest")
    return jnp.moveaxis(found.reshape(by_row.shape), 0, -2)


# Under their own jit, leaves of one shape are traced and lowered once.
@functools.partial(jit, static_argnums=0)
def encode(plan: Tiling, bases: Bases, leaf: Array) -> Part:
    """Returns the flat indices and values of each tile's largest coefficients."""

    def largest(tiles: Array, bases: Bases) -> Part:
        if bases is not None:
            tiles = _transform(tiles, *bases)
        coefficients = tiles.reshape(-1, math.prod(plan.tile))
        indices = top_indices(abs(coefficients), plan.kept)
        values = jnp.take_along_axis(coefficients, indices, 1, mode="promise_in_bounds")
        shape = (*tiles.shape[:3], plan.kept)
        return indices.astype(jnp.uint16).reshape(shape), values.reshape(shape)

    return on_shards(largest, _GRID, [plan.cut(leaf)], bases)


def _sum_of_products(indices: Array, values: Array, left: Any, right: Any) -> Array:
    """Returns the tiles of one worker's few coefficients, with no dense transform."""
    rows, columns = jnp.divmod(indices, len(right))
    down = values[..., None] * jnp.take(left, rows, 0, mode="clip")
    across = jnp.take(right, columns, 0, mode="clip")
    return jnp.einsum("...ki,...kj->...ij", down, across, precision="highest")


def _mean_tiles(
    indices: Array, values: Array, bases: Bases, tile: tuple[int, int], by_senders: bool
) -> Array:
    """Returns the tiles of the mean of coefficients (*grid, workers, kept)."""
    *grid, workers, kept = indices.shape
    indices, values = (
        x.reshape(-1, workers, kept).swapaxes(0, 1) for x in (indices, values)
    )
    tiles = jnp.arange(indices.shape[1], dtype=jnp.int32)[:, None]
    empty = jnp.zeros((len(tiles), math.prod(tile)), values.dtype)

    if workers > 1 and by_senders:
        senders = empty.at[tiles, indices].add(1)  # whole numbers: exact in any order
        values /= senders[tiles, indices]
    else:
        values /= workers

    # One worker at a time. A GPU adds repeated indices in no fixed order, and the sign
    # would turn that rounding into parameters that differ between workers.
    def add(total: Array, sent: tuple[Array, Array]) -> tuple[Array, None]:
        places, amounts = sent
        return total.at[tiles, places].add(amounts), None

    total = scan(add, empty, (indices, values))[0].reshape(*grid, *tile)
    return total if bases is None else _transform(total, *(x.T for x in bases))


@functools.partial(jit, static_argnums=(0, 4))
def decode(
    plan: Tiling, bases: Bases, indices: Array, values: Array, by_senders: bool
) -> Array:
    """Returns the leaf from the mean of what `encode` gave, stacked over workers."""
    area, indices = math.prod(plan.tile), indices.astype(jnp.int32)
    values = jnp.where(indices < area, values, jnp.nan)
    indices = jnp.minimum(indices, area - 1)
    if bases is not None and len(values) == 1 and plan.kept <= max(plan.tile):
        # With the few coefficients at hand, each device rebuilds its own shard.
        indices, values = gathered(indices[0]), gathered(values[0])
        return plan.join(_sum_of_products(indices, values, *bases))
    mean = functools.partial(_mean_tiles, tile=plan.tile, by_senders=by_senders)
    sent = [jnp.moveaxis(x, 0, -2) for x in (indices, values)]
    return plan.join(on_shards(mean, _GRID, sent, bases))


class DemoPayload(NamedTuple):
    """What one worker sends in one step. Both buffers follow the order of the leaves.

    Attributes:
        indices: For each tile in turn, the row-major places of its kept coefficients,
            as uint16. A leaf that is sent whole has none.
        values: Those coefficients, or a whole leaf's entries. They are float32, or
            float64 if a leaf is.
    """

    indices: Array
    values: Array


class Format(NamedTuple):
    """The settings that sender and receiver must share."""

    top_k: int
    chunk_size: int
    basis: Basis
    pad: bool
    key: Array | None

    @classmethod
    def checked(
        cls, top_k: int, chunk_size: int, basis: Basis, pad: bool, key: Array | None
    ) -> "Format":
        top_k = checks.count("top_k", top_k, least=1)
        chunk_size = checks.count("chunk_size", chunk_size, least=1)
        checks.in_range("chunk_size", chunk_size, 1, _MAX_CHUNK, "[]")
        checks.choice("basis", basis, ("dct", "identity", "random"))
        if basis == "random":
            key = checks.key(key)
        elif key is not None:
            raise ValueError(f"key is only for basis='random', got basis={basis!r}.")
        return cls(top_k, chunk_size, basis, checks.flag("pad", pad), key)


def stack_depths(tree: Any, layout: Layout | None) -> list[int]:
    """Returns for each leaf the number of leading axes that count layers."""
    if layout is not None:
        checks.instance("layout", layout, Layout, "a Layout or None")
    return [leaf.depth for leaf in read_leaves(tree, layout)]


class Codec:
    """Turns the leaves of one tree into a payload and back, at one step."""

    def __init__(self, form: Format, leaves: Sequence[Any], depths: list[int]) -> None:
        self._shapes = [leaf.shape for leaf in leaves]
        self._dtypes = [state_dtype(leaf) for leaf in leaves]
        self._wire = np.result_type(np.float32, *set(self._dtypes))
        self.plans = [
            tiling(shape, depth, self._wire, form)
            for shape, depth in zip(self._shapes, depths, strict=True)
        ]
        self._index_counts = [plan.sent if plan else 0 for plan in self.plans]
        self._value_counts = [
            plan.sent if plan else math.prod(shape)
            for plan, shape in zip(self.plans, self._shapes, strict=True)
        ]
        self.num_indices = sum(self._index_counts)
        self.num_values = sum(self._value_counts)
        self._basis, self._key = form.basis, form.key
        self._matrix: Callable[[int, int], Any] = functools.cache(self._new_matrix)

    @property
    def nbytes(self) -> int:
        return 2 * self.num_indices + self._wire.itemsize * self.num_values

    def _new_matrix(self, axis: int, side: int) -> Any:
        if self._key is None or side == 1:
            return jnp.asarray(dct_matrix(side, self._wire))
        key = jax.random.fold_in(self._key, 2 * side + axis)
        return random_orthogonal(key, side, self._wire)

    def _bases(self, plan: Tiling) -> Bases:
        if self._basis == "identity":
            return None
        return self._matrix(0, plan.tile[0]), self._matrix(1, plan.tile[1])

    def encode(self, index: int, leaf: Array) -> Part:
        plan, leaf = self.plans[index], jnp.asarray(leaf, self._wire)
        return encode(plan, self._bases(plan), leaf) if plan else (None, leaf)

    def pack(self, parts: list[Part]) -> DemoPayload:
        parts = replicated(parts)
        indices = [x.ravel() for x, _ in parts if x is not None]
        values = [x.ravel() for _, x in parts]
        return DemoPayload(
            jnp.concatenate([jnp.zeros(0, jnp.uint16), *indices]),
            jnp.concatenate([jnp.zeros(0, self._wire), *values]),
        )

    def _unpack(self, payload: DemoPayload) -> list[Part]:
        """Returns parts with a leading axis of workers, of one payload or a stack."""
        if not self.plans:
            return []
        indices, values = map(jnp.atleast_2d, payload)
        parts = []
        for plan, shape, places, sent in zip(
            self.plans,
            self._shapes,
            lax.split(indices, self._index_counts, 1),
            lax.split(values.astype(self._wire), self._value_counts, 1),
            strict=True,
        ):
            shape = (len(sent), *((*plan.grid, plan.kept) if plan else shape))
            parts.append((places.reshape(shape) if plan else None, sent.reshape(shape)))
        return parts

    def decode(self, index: int, part: Part, aggregate: Aggregate) -> Array:
        """Returns a leaf, from its part with a leading axis of workers."""
        if (plan := self.plans[index]) is None:
            return part[1].mean(0).astype(self._dtypes[index])
        leaf = decode(plan, self._bases(plan), *part, aggregate == "senders")
        return leaf.astype(self._dtypes[index])

    def decompress(self, payload: DemoPayload, aggregate: Aggregate) -> list[Array]:
        """Returns the leaves, from one payload or from a stack of them."""
        parts = enumerate(self._unpack(payload))
        return [self.decode(index, part, aggregate) for index, part in parts]


def demo_compress(
    tree: Any,
    *,
    top_k: int = 32,
    chunk_size: int = 64,
    basis: Basis = "dct",
    pad: bool = False,
    key: Array | None = None,
    layout: Layout | None = None,
) -> DemoPayload:
    """Keeps the largest coefficients of each tile of each leaf, for your own transport.

    A NaN or an infinity in a tile is among what is kept.

    Args:
        tree: A pytree of arrays: in DeMo, a worker's momentum.
        top_k: The number of coefficients that a tile sends.
        chunk_size: The longest side of a tile, at most 256.
        basis: "dct", "identity" or "random".
        pad: Whether to fill up a side with zeros; see `scale_by_demo`.
        key: Draws the random basis. Use a new one at each step, the same on all
            workers.
        layout: Names stacked layers, each of which is cut into its own tiles.

    Returns:
        The payload.

    Examples:
        >>> import jax.numpy as jnp
        >>> from jaxopt_suite import optimizers
        >>> payload = optimizers.demo_compress({"w": jnp.ones((8, 8))}, top_k=1)
        >>> print(payload.indices, payload.values.round(3))
        [0] [8.]

    References:
        "DeMo: Decoupled Momentum Optimization", ICLR 2026.
    """
    form = Format.checked(top_k, chunk_size, basis, pad, key)
    leaves, structure = real_leaves("tree", tree)
    codec = Codec(form, leaves, stack_depths(structure.unflatten(leaves), layout))
    return codec.pack([codec.encode(*pair) for pair in enumerate(leaves)])


def demo_decompress(
    payload: DemoPayload,
    like: Any,
    *,
    top_k: int = 32,
    chunk_size: int = 64,
    basis: Basis = "dct",
    pad: bool = False,
    key: Array | None = None,
    aggregate: Aggregate = "senders",
    layout: Layout | None = None,
) -> Any:
    """Rebuilds a tree from one payload, or the mean from those of all workers.

    The settings must be those of `demo_compress`. An index outside its tile gives NaN.

    Args:
        payload: A payload. With a leading axis on both buffers, one for each worker.
        like: A pytree with the shapes to return, such as the parameters.
        top_k: The number of coefficients that a tile sends.
        chunk_size: The longest side of a tile.
        basis: "dct", "identity" or "random".
        pad: Whether sides were filled up with zeros.
        key: Draws the random basis.
        aggregate: Divides each coefficient's sum by the number of its "senders", or by
            the number of "workers".
        layout: Names stacked layers, each of which is cut into its own tiles.

    Returns:
        A pytree shaped like `like`, in float32, or in float64 where that is.

    Examples:
        >>> import jax.numpy as jnp
        >>> from jaxopt_suite import optimizers
        >>> tree = {"w": jnp.full((2, 4), 3.0)}
        >>> payload = optimizers.demo_compress(tree, top_k=1)
        >>> restored = optimizers.demo_decompress(payload, tree, top_k=1)
        >>> print(jnp.allclose(restored["w"], 3.0))
        True

    References:
        "DeMo: Decoupled Momentum Optimization", ICLR 2026.
    """
    form = Format.checked(top_k, chunk_size, basis, pad, key)
    checks.choice("aggregate", aggregate, ("senders", "workers"))
    checks.instance("payload", payload, DemoPayload, "a DemoPayload")
    leaves, structure = real_leaves("like", like)
    codec = Codec(form, leaves, stack_depths(structure.unflatten(leaves), layout))
    indices = checks.integer_array("payload.indices", payload.indices)
    values = checks.real_array("payload.values", payload.values)
    if indices.dtype != jnp.uint16:
        raise TypeError(f"payload.indices must be uint16, got dtype {indices.dtype}.")
    workers = values.shape[:1] if values.ndim > 1 else ()
    if workers == (0,):
        raise ValueError("payload must come from at least one worker, got none.")
    because = "for this tree and these settings"
    checks.shape("payload.values", values, *workers, codec.num_values, because=because)
    checks.shape(
        "payload.indices", indices, *workers, codec.num_indices, because=because
    )
    return structure.unflatten(codec.decompress(payload, aggregate))


def demo_payload_bytes(
    params: Any,
    *,
    top_k: int = 32,
    chunk_size: int = 64,
    pad: bool = False,
    layout: Layout | None = None,
) -> int:
    """Returns the bytes that one worker sends in a step of DeMo.

    It receives as many from each of the others.

    Args:
        params: The parameters, or their `jax.ShapeDtypeStruct` objects.
        top_k: The number of coefficients that a tile sends.
        chunk_size: The longest side of a tile.
        pad: Whether to fill up a side with zeros.
        layout: Names stacked layers, each of which is cut into its own tiles.

    Returns:
        The size of the two buffers of `demo_compress`.

    Examples:
        >>> import jax.numpy as jnp
        >>> from jaxopt_suite import optimizers
        >>> optimizers.demo_payload_bytes(jnp.zeros((64, 64)), top_k=8)
        48
    """
    form = Format.checked(top_k, chunk_size, "dct", pad, None)
    leaves, structure = real_leaves("params", params)
    return Codec(form, leaves, stack_depths(structure.unflatten(leaves), layout)).nbytes


def random_orthogonal(key: Array, n: int, dtype: DTypeLike) -> Array:
    """Returns a matrix that is uniformly distributed, up to the signs of its rows.

    It is a product of reflections, each of a Gaussian vector one entry shorter than the
    last (Stewart's method). That needs no LAPACK, whose batched calls can deadlock.
    """
    identity = jnp.eye(n, dtype=dtype)
    vectors = jnp.triu(jax.random.normal(key, (n, n), dtype))
    lengths = jnp.copysign(safe_norm(vectors, 1), jnp.diagonal(vectors))
    vectors += identity * lengths
    vectors /= safe_norm(vectors, 1, keepdims=True)

    def reflect(matrix: Array, vector: Array) -> tuple[Array, None]:
        along = jnp.matmul(vector, matrix, precision="highest")
        return matrix - 2 * jnp.outer(vector, along), None

    product, _ = scan(reflect, identity, vectors)
    return product

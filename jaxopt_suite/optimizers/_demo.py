"""DeMo: workers keep their own momentum, and share its largest coefficients.

"DeMo: Decoupled Momentum Optimization", ICLR 2026, arXiv 2411.19870.

A worker with its own gradient g and momentum m takes the step

    m <- beta m + g,
    q = the `top_k` largest DCT coefficients of each tile of m,
    m <- m - alpha inverse(q),
    x <- x - learning_rate sign(inverse(the mean of all workers' q)).

That is the `update` of `scale_by_demo`, up to the sign and the rate, which `demo` adds.
`encode` and `decode` transform one leaf, and `Codec` packs a tree into two buffers.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from jaxopt_suite._core import checks, scan
from jaxopt_suite._numerics import dct_matrix, safe_norm
from jaxopt_suite.optimizers._common import (
    Mask,
    decayed_weights,
    like_gradient,
    map_leaves,
    real_leaves,
    scale_by_rate,
    state_dtype,
    zeros,
)
from jaxopt_suite.optimizers._matrices import (
    Layout,
    Matrix,
    check_layout,
    matrices,
    newton_schulz,
)

_NS_STEPS = 5  # Muon's number of Newton-Schulz steps

# The orthogonal matrices for a tile's two axes, or None for no transform.
Bases = tuple[Any, Any] | None

Basis = Literal["dct", "identity", "random"]
Aggregate = Literal["senders", "workers"]

# The longest side of a square tile whose indices fit 16 bits.
_MAX_CHUNK = 256


class ScaleByDemoState(NamedTuple):
    """The step count, this worker's momentum, and a random basis's key data or None."""

    count: Array
    mu: optax.Updates
    key: Any


def scale_by_demo(
    top_k: int = 32,
    chunk_size: int = 64,
    beta: ArrayLike = 0.999,
    alpha: ArrayLike = 1.0,
    *,
    axis_name: Hashable | None = None,
    aggregate: Aggregate = "senders",
    basis: Basis = "dct",
    pad: bool = False,
    key: Array | None = None,
) -> optax.GradientTransformationExtraArgs:
    """Shares the largest coefficients of each worker's momentum, and returns the mean.

    With this worker's **own** gradient g, not one averaged over workers::

        m <- beta * m + g
        q = the `top_k` largest DCT coefficients of each tile of m
        m <- m - alpha * inverse(q)
        direction = inverse(the mean of all workers' q)

    The direction is equal on all workers, and the momentum is not. It is float32, or
    float64 if the parameters are. A vector is cut into segments, a leaf with more than
    two axes is folded into a matrix, and a leaf is sent whole where that takes no more
    bytes. For `inject_hyperparams`, `top_k`, `chunk_size` and `key` are static.

    Args:
        top_k: The number of coefficients that a tile sends.
        chunk_size: The longest side of a tile, at most 256. Along each axis the side is
            the largest divisor of the length that does not exceed it.
        beta: The decay rate of the momentum.
        alpha: The fraction of what was sent that leaves the momentum. The paper finds
            0.2 best.
        axis_name: The workers' axis in `shard_map`, `pmap` or `vmap`. None means one
            worker and no collective.
        aggregate: Divides each coefficient's sum by the number of its "senders", or by
            the number of "workers".
        basis: "dct", "identity", or "random" for a new orthogonal one at each step.
        pad: Whether to fill up a side with zeros, not to look for a divisor. Use it for
            lengths with no large divisor, such as a prime.
        key: Draws the random basis. It must be the same on all workers.

    Returns:
        The transformation.

    Examples:
        >>> import jax
        >>> import jax.numpy as jnp
        >>> from jaxopt_suite import optimizers
        >>> core = optimizers.scale_by_demo(top_k=1, axis_name="workers")
        >>> grads = jnp.stack([jnp.full(4, 1.0), jnp.full(4, 3.0)])  # of two workers
        >>> update = jax.vmap(core.update, axis_name="workers")
        >>> print(update(grads, jax.vmap(core.init)(grads))[0].round(3))
        [[2. 2. 2. 2.]
         [2. 2. 2. 2.]]

    References:
        "DeMo: Decoupled Momentum Optimization", ICLR 2026.
    """
    form = Format.checked(top_k, chunk_size, basis, pad, key)
    checks.scalar("beta", beta, 0, 1, "[]")
    checks.scalar("alpha", alpha, 0, 1, "[]")
    checks.choice("aggregate", aggregate, ("senders", "workers"))
    key = form.key

    def init(params: optax.Params) -> ScaleByDemoState:
        leaves, structure = real_leaves("params", params)
        mu = structure.unflatten(map(zeros, leaves))
        data = key if key is None else jax.random.key_data(key).copy()
        return ScaleByDemoState(jnp.zeros((), jnp.int32), mu, data)

    def update(
        updates: optax.Updates, state: Any, params: Any = None, **extra_args: Any
    ) -> tuple[optax.Updates, ScaleByDemoState]:
        del params, extra_args
        grads, structure = real_leaves("updates", updates)
        mu = [
            jnp.asarray(beta, m.dtype) * m + jnp.asarray(g, m.dtype)
            for m, g in zip(structure.flatten_up_to(state.mu), grads, strict=True)
        ]
        step_key = None
        if key is not None:
            stored = jax.random.wrap_key_data(state.key, impl=jax.random.key_impl(key))
            step_key = jax.random.fold_in(stored, state.count)
        codec = Codec(form._replace(key=step_key), mu)
        payload = codec.compress(mu)
        shared = sent = codec.decompress(payload, aggregate)
        if axis_name is not None:
            shared = codec.decompress(_gather(payload, grads, axis_name), aggregate)
        mu = map(lambda m, q: m - jnp.asarray(alpha, m.dtype) * q, mu, sent)
        count = jnp.asarray(optax.safe_increment(state.count))
        state = ScaleByDemoState(count, structure.unflatten(mu), state.key)
        return structure.unflatten(map(like_gradient, shared, grads)), state

    return optax.GradientTransformationExtraArgs(init, update)


def _varying(x: Any) -> frozenset[Hashable]:
    return jax.typeof(x).manual_axis_type.varying


def _gather(payload: "DemoPayload", grads: list[Any], axis_name: Any) -> "DemoPayload":
    """Stacks the payloads of all workers."""
    # This is empty except in a `shard_map` that tracks what differs between devices.
    tracked = _varying(lax.axis_index(axis_name))
    if tracked and grads and not any(tracked <= _varying(x) for x in grads):
        raise ValueError(
            f"DeMo needs each worker's own gradient, got one that is equal along "
            f"{axis_name!r}: in shard_map, jax.grad has already summed it densely. "
            f"Differentiate at lax.pcast(params, {axis_name!r}, to='varying'), or use "
            "jaxopt_suite.distributed.demo_data_parallel."
        )

    def gather(x: Array) -> Array:
        if x.size == 0:
            return jnp.zeros((lax.axis_size(axis_name), 0), x.dtype)
        return lax.all_gather(x, axis_name, to="invarying" if tracked else "varying")

    return DemoPayload(*map(gather, payload))


def _orthogonalize(layout: Layout) -> optax.GradientTransformation:
    """Takes Muon's direction of each matrix, and the sign of any other leaf."""

    def step(leaf: Array, matrix: Matrix | None) -> tuple[Array]:
        if not matrix:
            return (jnp.sign(leaf),)
        direction = newton_schulz(
            matrix.fold(leaf.astype(state_dtype(leaf))), _NS_STEPS
        )
        return (like_gradient(matrix.unfold(matrix.scale("muon") * direction), leaf),)

    return optax.stateless(
        lambda updates, _: map_leaves(step, 1, updates, matrices(updates, layout))[0]
    )


def demo(
    learning_rate: optax.ScalarOrSchedule,
    *,
    top_k: int = 32,
    chunk_size: int = 64,
    beta: ArrayLike = 0.999,
    alpha: ArrayLike = 1.0,
    post: Literal["sign", "identity", "muon"] = "sign",
    weight_decay: optax.ScalarOrSchedule = 0.0,
    mask: Mask = None,
    axis_name: Hashable | None = None,
    aggregate: Aggregate = "senders",
    basis: Basis = "dct",
    pad: bool = False,
    key: Array | None = None,
    layout: Layout = None,
) -> optax.GradientTransformationExtraArgs:
    """DeMo: data-parallel training in which workers never average their gradients.

    With the shared direction M of `scale_by_demo`::

        x <- x - learning_rate * (post(M) + weight_decay * x)

    `distributed.demo_data_parallel` builds the training step around it. For
    `inject_hyperparams`, `top_k`, `chunk_size` and `key` are static, and so is a
    `layout` or a `mask` that is callable.

    Args:
        learning_rate: The step size, or a schedule of it.
        top_k: The number of coefficients that a tile sends.
        chunk_size: The longest side of a tile, at most 256.
        beta: The decay rate of the momentum.
        alpha: The fraction of what was sent that leaves the momentum. The paper finds
            0.2 best.
        post: "sign", "identity", or "muon", which orthogonalises the matrices and takes
            the sign of the other leaves.
        weight_decay: The strength of decoupled decay, or a schedule of it.
        mask: The leaves to decay, as for `optax.adamw`.
        axis_name: The workers' axis, or None for one worker.
        aggregate: Whether the mean is over a coefficient's "senders" or all "workers".
        basis: "dct", "identity" or "random".
        pad: Whether to fill up a side with zeros, not to look for a divisor.
        key: Draws the random basis. It must be the same on all workers.
        layout: For "muon", how leaves fold into matrices; see `scale_by_trion`.

    Returns:
        The optimizer. Its `update` takes each worker's own gradient.

    Examples:
        >>> import jax.numpy as jnp
        >>> from jaxopt_suite import optimizers
        >>> optimizer = optimizers.demo(0.5, top_k=1, alpha=0.2)
        >>> grads = jnp.array([3.0, 2.0, -1.0, -4.0])
        >>> print(optimizer.update(grads, optimizer.init(grads))[0])
        [-0.5 -0.5  0.5  0.5]

    References:
        "DeMo: Decoupled Momentum Optimization", ICLR 2026.
    """
    core = scale_by_demo(
        top_k,
        chunk_size,
        beta,
        alpha,
        axis_name=axis_name,
        aggregate=aggregate,
        basis=basis,
        pad=pad,
        key=key,
    )
    checks.choice("post", post, ("sign", "identity", "muon"))
    check_layout(layout)
    if layout is not None and post != "muon":
        raise ValueError(f"layout is only for post='muon', got post={post!r}.")
    finish = {
        "sign": optax.scale_by_sign(),
        "identity": optax.identity(),
        "muon": _orthogonalize(layout),
    }[post]
    decay = decayed_weights(weight_decay, mask)
    return optax.chain(core, finish, decay, scale_by_rate(learning_rate))


@dataclasses.dataclass(frozen=True)
class Tiling:
    """A leaf seen as a `matrix`, of which each `tile` sends `kept` coefficients."""

    shape: tuple[int, ...]
    matrix: tuple[int, int]
    tile: tuple[int, int]
    kept: int

    @property
    def grid(self) -> tuple[int, int]:
        return -(-self.matrix[0] // self.tile[0]), -(-self.matrix[1] // self.tile[1])

    @property
    def sent(self) -> int:
        return math.prod(self.grid) * self.kept

    def cut(self, leaf: Array) -> Array:
        """Returns the tiles in row-major order, with zeros beyond the edges."""
        (down, across), (height, width) = self.grid, self.tile
        rows, columns = self.matrix
        padding = (0, down * height - rows), (0, across * width - columns)
        blocks = jnp.pad(leaf.reshape(self.matrix), padding)
        blocks = blocks.reshape(down, height, across, width).swapaxes(1, 2)
        return blocks.reshape(-1, height, width)

    def join(self, tiles: Array) -> Array:
        """The inverse of `cut`."""
        (down, across), (height, width) = self.grid, self.tile
        blocks = tiles.reshape(down, across, height, width).swapaxes(1, 2)
        matrix = blocks.reshape(down * height, across * width)
        return matrix[: self.matrix[0], : self.matrix[1]].reshape(self.shape)


def _side(length: int, chunk_size: int, pad: bool) -> int:
    if pad:  # as few tiles as will do, and then as little padding
        return math.ceil(length / math.ceil(length / chunk_size))
    return max(n for n in range(1, chunk_size + 1) if length % n == 0)


def tiling(
    shape: tuple[int, ...], dtype: np.dtype, top_k: int, chunk_size: int, pad: bool
) -> Tiling | None:
    """Returns how a leaf is cut, or None if sending it whole takes no more bytes."""
    size = math.prod(shape)
    if size <= 1:
        return None
    # More axes fold into the squarest matrix, which needs no convention for kernels.
    heights = [math.prod(shape[:axis]) for axis in range(1, len(shape))] or [1]
    rows = min(heights, key=lambda rows: max(rows, size // rows))
    tile = _side(rows, chunk_size, pad), _side(size // rows, chunk_size, pad)
    found = Tiling(shape, (rows, size // rows), tile, min(top_k, math.prod(tile)))
    return found if found.sent * (2 + dtype.itemsize) < size * dtype.itemsize else None


def _transform(tiles: Array, left: Any, right: Any) -> Array:
    tiles = jnp.matmul(tiles, right.T, precision="highest")
    return jnp.einsum("ia,tab->tib", left, tiles, precision="highest")


# Under their own jit, leaves of one shape are traced and lowered once.
@functools.partial(jax.jit, static_argnums=0)
def encode(plan: Tiling, bases: Bases, leaf: Array) -> tuple[Array, Array]:
    """Returns the flat indices and values of each tile's largest coefficients."""
    tiles = plan.cut(leaf)
    if bases is not None:
        tiles = _transform(tiles, *bases)
    coefficients = tiles.reshape(len(tiles), -1)
    indices = lax.top_k(abs(coefficients), plan.kept)[1]
    values = jnp.take_along_axis(coefficients, indices, 1)
    return indices.astype(jnp.uint16).ravel(), values.ravel()


@functools.partial(jax.jit, static_argnums=(0, 4))
def decode(
    plan: Tiling, bases: Bases, indices: Array, values: Array, by_senders: bool
) -> Array:
    """Returns the leaf from the mean of what `encode` gave, stacked over workers."""
    workers, area = len(values), math.prod(plan.tile)
    indices = indices.reshape(workers, -1, plan.kept).astype(jnp.int32)
    values = jnp.where(indices < area, values.reshape(indices.shape), jnp.nan)
    indices = jnp.minimum(indices, area - 1)
    tiles = jnp.arange(indices.shape[1], dtype=jnp.int32)[:, None]
    empty = jnp.zeros((len(tiles), area), values.dtype)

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

    total, _ = scan(add, empty, (indices, values))
    total = total.reshape(-1, *plan.tile)
    if bases is not None:
        total = _transform(total, *(basis.T for basis in bases))
    return plan.join(total)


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


class Codec:
    """Turns the leaves of one tree into a payload and back, at one step."""

    def __init__(self, form: Format, leaves: Sequence[Any]) -> None:
        self._shapes = [leaf.shape for leaf in leaves]
        self._dtypes = [state_dtype(leaf) for leaf in leaves]
        self._wire = np.result_type(np.float32, *set(self._dtypes))
        self._plans = [
            tiling(shape, self._wire, form.top_k, form.chunk_size, form.pad)
            for shape in self._shapes
        ]
        self._index_counts = [plan.sent if plan else 0 for plan in self._plans]
        self._value_counts = [
            plan.sent if plan else math.prod(shape)
            for plan, shape in zip(self._plans, self._shapes, strict=True)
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

    def compress(self, leaves: Sequence[Array]) -> DemoPayload:
        indices, values = [jnp.zeros(0, jnp.uint16)], [jnp.zeros(0, self._wire)]
        for plan, leaf in zip(self._plans, leaves, strict=True):
            leaf = jnp.asarray(leaf, self._wire)
            if plan:
                places, leaf = encode(plan, self._bases(plan), leaf)
                indices.append(places)
            values.append(leaf.ravel())
        return DemoPayload(jnp.concatenate(indices), jnp.concatenate(values))

    def decompress(self, payload: DemoPayload, aggregate: Aggregate) -> list[Array]:
        """Returns the leaves, from one payload or from a stack of them."""
        if not self._plans:
            return []
        indices, values = map(jnp.atleast_2d, payload)
        parts = zip(
            self._plans,
            self._shapes,
            self._dtypes,
            lax.split(indices, self._index_counts, 1),
            lax.split(values.astype(self._wire), self._value_counts, 1),
            strict=True,
        )
        leaves = []
        for plan, shape, dtype, places, sent in parts:
            if plan:
                by_senders = aggregate == "senders"
                leaf = decode(plan, self._bases(plan), places, sent, by_senders)
            else:
                leaf = sent.mean(0).reshape(shape)
            leaves.append(leaf.astype(dtype))
        return leaves


def demo_compress(
    tree: Any,
    *,
    top_k: int = 32,
    chunk_size: int = 64,
    basis: Basis = "dct",
    pad: bool = False,
    key: Array | None = None,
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
    leaves, _ = real_leaves("tree", tree)
    return Codec(form, leaves).compress(leaves)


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
    codec = Codec(form, leaves)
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
    params: Any, *, top_k: int = 32, chunk_size: int = 64, pad: bool = False
) -> int:
    """Returns the bytes that one worker sends in a step of DeMo.

    It receives as many from each of the others.

    Args:
        params: The parameters, or their `jax.ShapeDtypeStruct` objects.
        top_k: The number of coefficients that a tile sends.
        chunk_size: The longest side of a tile.
        pad: Whether to fill up a side with zeros.

    Returns:
        The size of the two buffers of `demo_compress`.

    Examples:
        >>> import jax.numpy as jnp
        >>> from jaxopt_suite import optimizers
        >>> optimizers.demo_payload_bytes(jnp.zeros((64, 64)), top_k=8)
        48
    """
    form = Format.checked(top_k, chunk_size, "dct", pad, None)
    return Codec(form, real_leaves("params", params)[0]).nbytes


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

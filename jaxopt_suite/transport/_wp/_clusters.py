"""The randomized clustering of a metric space, and the distances that it stands for."""

import math
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxopt_suite._core import (
    Status,
    checks,
    do_while,
    filter_jit,
    first_status,
    fori_loop,
    jit,
    refuse_derivative,
    scan,
    stop_gradient,
    while_loop,
)
from jaxopt_suite.transport._wp._metric import Metric, check_points

# The coordinates that one block of distances may touch.
_BLOCK = 2**21
# A sample is too large with a chance below one half.
_MOST_DRAWS = 40


class ClusterIndex(eqx.Module):
    """The clusters that hold each point: what `cluster_index` returns.

    Attributes:
        status: `FINISHED`; `NON_FINITE` or `INVALID_INPUT` for a distance that is NaN
            or negative; `STALLED` if no sample fitted, as may happen if the function
            is no metric.
        num_levels: The number of levels.
    """

    # Point i's memberships run from `_offsets[i]` up to `_offsets[i + 1]` in the next
    # two arrays, which are padded: its centres, rising, and its distance to each.
    _offsets: Array
    _centers: Array
    _distances: Array
    status: Array
    num_levels: int = eqx.field(static=True)

    @property
    def size(self) -> Array:
        """The number of memberships."""
        return self._offsets[..., -1]


def _draw_levels(key: Array, names: Array, live: Array, num_levels: int) -> Array:
    """Returns each point's top level, -1 unless it is live. The samples are nested."""
    bits_of = jax.vmap(
        lambda x: jax.random.bits(jax.random.fold_in(key, x), (), jnp.uint32)
    )
    rank = jnp.argsort(
        jnp.argsort(jnp.where(live, bits_of(names) >> 1, np.uint32(2**31)))
    )
    powers = (1 - np.arange(num_levels) / num_levels).astype(np.float32)
    sizes = live.sum(dtype=jnp.float32) ** powers
    return jnp.where(live, (rank[:, None] < sizes[1:]).sum(1, dtype=jnp.int32), -1)


def _set_bits(words: Array, ends: Array, ranks: Array) -> Array:
    """Returns the places of the set bits of these ranks; `ends` counts them by word."""
    at = jnp.minimum(jnp.searchsorted(ends, ranks, "right"), len(words) - 1)
    word = words[at]
    later = (ends[at] - ranks).astype(jnp.uint32)  # from the wanted bit upward
    bit = jnp.zeros_like(word)
    for width in (16, 8, 4, 2, 1):
        bit += jnp.uint32(width) * (
            lax.population_count(word >> (bit + width)) >= later
        )
    return 32 * at.astype(jnp.int32) + bit.astype(jnp.int32)


def _collect(
    points: Array, level: Array, metric: Metric, num_levels: int
) -> ClusterIndex:
    """Lists the memberships, from the distances of a few points at a time."""
    n = len(points)
    capacity = min(n * n, int(2 * num_levels * n ** (1 + 1 / num_levels)))
    if capacity >= 2**30:
        raise ValueError(f"num_levels must be higher for {n} points, got {num_levels}.")
    rows = min(max(_BLOCK // max(points.size, 1), 1), n)
    width, blocks = 32 * math.ceil(n / 32), math.ceil(n / rows)
    chunk = math.ceil(rows * capacity / n / 4)

    def padded(length: int) -> tuple[Array, Array]:
        places = np.minimum(np.arange(length), n - 1)
        return points[places], jnp.pad(level, (0, length - n), constant_values=-1)

    centers, tops = padded(width)

    def add_block(carry: Any, block: tuple[Array, Array]) -> tuple[Any, Any]:
        (filled, lists), (own_points, own_levels) = carry, block
        found = lax.optimization_barrier(metric.all_pairs(own_points, centers))
        member = live = (own_levels >= 0)[:, None] & (tops >= 0)
        for i in range(1, num_levels):
            nearest = jnp.where(tops >= i, found, jnp.inf).min(1, keepdims=True)
            member &= (tops >= i) | (found < nearest)
        faults = jnp.where(found > -jnp.inf, (found < 0).astype(jnp.int32), 2)
        # Counting by words spares a running sum over all the pairs.
        bits = member.reshape(-1, 32).astype(jnp.uint32) << np.arange(
            32, dtype=np.uint32
        )
        words = bits.sum(1, dtype=jnp.uint32)
        ends = jnp.cumsum(lax.population_count(words), dtype=jnp.int32)

        def add_chunk(i: Array, lists: Any) -> Any:
            done = (i * chunk).astype(jnp.int32)
            places = _set_bits(words, ends, done + jnp.arange(chunk, dtype=jnp.int32))
            new = places % width, found.ravel()[places]
            return tuple(
                lax.dynamic_update_slice(x, part, (filled + done,))
                for x, part in zip(lists, new, strict=True)
            )

        lists = fori_loop(0, -(-ends[-1] // chunk), add_chunk, lists)
        offsets = jnp.minimum(filled + ends.reshape(rows, -1)[:, -1], capacity + 1)
        return (offsets[-1], lists), (offsets, jnp.where(live, faults, 0).max())

    lists = tuple(jnp.zeros(capacity + chunk, x) for x in (jnp.int32, metric.dtype))
    split: Any = tuple(
        x.reshape(blocks, rows, *x.shape[1:]) for x in padded(blocks * rows)
    )
    (filled, lists), (offsets, faults) = scan(add_block, (jnp.int32(0), lists), split)
    status = first_status(
        (faults.max() == 2, Status.NON_FINITE),
        (faults.max() == 1, Status.INVALID_INPUT),
        (filled > capacity, Status.STALLED),
        (True, Status.FINISHED),
    )
    own_centers, radii = (
        lax.dynamic_update_slice(x, jnp.zeros(chunk, x.dtype), (filled,)) for x in lists
    )
    offsets = jnp.pad(offsets.ravel()[:n], (1, 0))
    return ClusterIndex(offsets, own_centers, radii, status, num_levels)


def build_index(
    points: Array,
    names: Array,
    live: Array,
    metric: Metric,
    key: Array,
    num_levels: int,
) -> ClusterIndex:
    """Clusters the live points. A point's draw depends on its name alone."""

    def draw(attempt: Array) -> ClusterIndex:
        level = _draw_levels(jax.random.fold_in(key, attempt), names, live, num_levels)
        return _collect(points, level, metric, num_levels)

    like = jax.eval_shape(draw, jnp.int32(0))
    empty = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), like)

    def redraw(last: tuple[Array, ClusterIndex]) -> tuple[Any, Array]:
        attempt, _ = last
        index = draw(attempt)
        return (attempt + 1, index), index.status == Status.STALLED

    return do_while(redraw, (jnp.int32(0), empty), max_steps=_MOST_DRAWS)[1]


@filter_jit
def _cluster_index(
    points: Array, metric: Metric, key: Array, num_levels: int
) -> ClusterIndex:
    n = len(points)
    points, metric = stop_gradient((points, metric))
    return build_index(
        points, jnp.arange(n), jnp.ones(n, bool), metric, key, num_levels
    )


def cluster_index(
    points: ArrayLike,
    *,
    key: Array,
    num_levels: int = 2,
    metric_fn: Callable[..., Any] | None = None,
    args: tuple[Any, ...] = (),
    distances: ArrayLike | None = None,
) -> ClusterIndex:
    """Clusters N points, for `proxy_distance` or for many calls of `wp_transport`.

    With k levels, nested samples of N^(1 - i / k) points are drawn. Every point is a
    centre, and holds the points that are nearer to it than to the next sample above its
    own. A draw with over `2 k N^(1 + 1 / k)` memberships is repeated. All N^2 distances
    are evaluated, a block at a time. The index is a constant to `grad`.

    Args:
        points: Shape (N, ...). For `wp_transport`, the sources followed by the targets.
        key: Draws the samples.
        num_levels: At least 2. More make the index smaller, and its distances coarser.
        metric_fn: As for `wp_transport`.
        args: As for `wp_transport`.
        distances: As for `wp_transport`.

    Returns:
        A `ClusterIndex`.

    Examples:
        >>> import jax
        >>> from jaxopt_suite import transport
        >>> index = transport.cluster_index([0.0, 1.0, 5.0], key=jax.random.key(0))
        >>> print(index.size)
        7
    """
    (found,), metric = check_points(
        {"points": points}, metric_fn, args, distances, square=True
    )
    return _cluster_index(
        found, metric, checks.key(key), checks.count("num_levels", num_levels, 2)
    )


def to_radius(distance: Array, index: ClusterIndex, eps: Array) -> Array:
    """Rounds up to 0, or to the index's least distance times a power of 1 + eps / 4."""
    least = jnp.where(index._distances > 0, index._distances, jnp.inf).min()
    origin, step = jnp.log(least), jnp.log1p(eps / 4)
    radius = jnp.exp(origin + step * jnp.ceil((jnp.log(distance) - origin) / step))
    return jnp.where(distance > 0, jnp.maximum(radius, distance), distance)


@jit
def _proxy_distance(index: ClusterIndex, i: Array, j: Array, eps: Array) -> Array:
    eps = refuse_derivative(eps, "proxy_distance has no derivative in eps.")

    def tightest(pair: Array) -> Array:
        def merge(state: tuple[Array, Array]) -> tuple[Array, Array]:
            at, best = state
            centers, radius = index._centers[at], index._distances[at].max()
            best = jnp.where(centers[0] == centers[1], jnp.minimum(best, radius), best)
            return at + (centers <= centers[::-1]), best

        start = index._offsets[pair], jnp.array(jnp.inf, eps.dtype)
        ends = index._offsets[pair + 1]
        return while_loop(lambda state: (state[0] < ends).all(), merge, start)[1]

    pairs = jnp.stack(jnp.broadcast_arrays(i, j), -1)
    radius = jax.vmap(tightest)(pairs.reshape(-1, 2)).reshape(pairs.shape[:-1])
    valid = ((pairs >= 0) & (pairs < len(index._offsets) - 1)).all(-1)
    valid &= (index.status == Status.FINISHED) & (eps > 0)
    return jnp.where(valid, 2 * to_radius(radius, index, eps), jnp.nan)


def proxy_distance(
    index: ClusterIndex, i: ArrayLike, j: ArrayLike, *, eps: ArrayLike = 0.5
) -> Array:
    """Returns twice the radius of the smallest cluster that holds points i and j.

    For every sample, and with d the true distance::

        d <= proxy <= 2 * num_levels * (1 + eps / 4) * d

    With two levels the factor is 4 + eps.

    Args:
        index: From `cluster_index`.
        i: Indices of points. One out of range gives NaN, as does a failed index.
        j: Likewise; it broadcasts with `i`.
        eps: The radii grow by factors of `1 + eps / 4`.

    Returns:
        An array of the broadcast shape.

    Examples:
        >>> import jax
        >>> from jaxopt_suite import transport
        >>> index = transport.cluster_index([0.0, 1.0, 5.0], key=jax.random.key(0))
        >>> print(5 <= transport.proxy_distance(index, 0, 2) <= 4.5 * 5)
        True
    """
    checks.instance("index", index, ClusterIndex, "a ClusterIndex")
    i, j = checks.integer_array("i", i), checks.integer_array("j", j)
    checks.broadcast_batch(i=i.shape, j=j.shape)
    eps = jnp.asarray(checks.scalar("eps", eps, ends="()"), index._distances.dtype)
    return _proxy_distance(
        index, jnp.asarray(i, jnp.int32), jnp.asarray(j, jnp.int32), eps
    )

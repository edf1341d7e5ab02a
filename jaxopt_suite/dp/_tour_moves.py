"""First tours, by Clarke and Wright's savings, and random neighbours of a tour.

Every move cuts out three adjacent blocks A, M and B, and puts them back as B, M, A,
each possibly reversed. With some of them empty, that reverses a stretch, moves a block,
exchanges two blocks or rotates the tour. Uniform moves are mostly wasted, so each
brings a customer next to one of its nearest.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from jaxopt_suite._core import scan
from jaxopt_suite._numerics import top_indices

DRAWS_FOR_A_MOVE = 7
_NEAREST = 20
# The fractions of reversals, moved blocks and exchanges. The rest are rotations.
_REVERSE, _MOVE, _EXCHANGE = 0.25, 0.40, 0.33
# Most blocks are up to this long; the others may be a whole route or more.
_SHORT, _SHORT_FRACTION = 3, 0.7
# (How full a route may get, the weight of the arc that joins two routes.) With 0
# the result is the nearest-neighbour tour, and with no limit a greedy path.
_VARIANTS = (
    (0.0, 1.0),
    (float("inf"), 2.0),
    (0.9, 1.0),
    (0.9, 1.5),
    (1.0, 0.7),
    (1.0, 1.3),
    (2.0, 1.0),
    (2.0, 2.0),
)
# With time windows, the weights of waiting and of the time to spare, beside a distance.
_TIMED_VARIANTS = (0.1, 0.0), (0.5, 0.0), (0.2, 0.1), (0.5, 0.3), (1.0, 0.1), (1.0, 1.0)
_WAITING = 0.2  # its weight among a customer's nearest; that of lateness is 1


class _Move(NamedTuple):
    cuts: Array  # the four positions that bound A, M and B
    reversed: Array  # whether each of A, M and B is reversed
    mirrored: Array  # whether positions count from the tour's end


def nearest_customers(distances: Float[Array, "n+1 n+1"]) -> Int[Array, "n k"]:
    """Returns in row c - 1 the customers nearest to customer c, nearest first."""
    between = distances[1:, 1:]
    n = len(between)
    near = jnp.fmin(jnp.fmin(between, between.T), jnp.finfo(between.dtype).max)
    near = jnp.where(jnp.eye(n, dtype=bool), jnp.inf, near)
    return top_indices(-near, min(_NEAREST, n - 1)).astype(jnp.int32) + 1


def neighbors(
    draws: Float[Array, "count 7"], tour: Int[Array, " n"], nearest: Int[Array, "n k"]
) -> Int[Array, "count n"]:
    """Turns uniform numbers in [0, 1) into permutations one move away from `tour`."""
    n = len(tour)
    position = jnp.zeros_like(tour).at[tour - 1].set(jnp.arange(n, dtype=jnp.int32))
    first = _below(draws[:, 0], n)
    second = nearest[tour[first] - 1, _below(draws[:, 1] ** 2, nearest.shape[1])]
    # Without the barriers XLA copies each stage into every use of its results, which
    # doubles the time to compile.
    drawn = first, position[second - 1], _block_length(draws[:, 2:4], n), draws[:, 4:]
    moves = jax.vmap(functools.partial(_move, n=n))(*lax.optimization_barrier(drawn))
    return tour[jax.vmap(_sources, (0, None))(lax.optimization_barrier(moves), n)]


def _below(draw: Array, limit: int) -> Array:
    return jnp.minimum((draw * limit).astype(jnp.int32), limit - 1)


def _block_length(draw: Array, n: int) -> Array:
    fraction = (draw - _SHORT_FRACTION) / (1 - _SHORT_FRACTION)
    long = (_SHORT * (max(n / 2, _SHORT) / _SHORT) ** fraction).astype(jnp.int32)
    return 1 + jnp.where(fraction < 0, _below(draw / _SHORT_FRACTION, _SHORT), long)


def _move(i: Array, j: Array, lengths: Array, draws: Array, n: int) -> _Move:
    """Returns a move that brings position i next to position j."""
    kind, side, flip = draws
    mirrored = i > j
    i, j = jnp.where(mirrored, n - 1 - i, i), jnp.where(mirrored, n - 1 - j, j)
    after, flipped = side < 0.5, flip < 0.5

    # A block with i at one end goes before or after j, with i facing j.
    starts_at_i = after ^ flipped
    a0 = jnp.where(starts_at_i, i, jnp.maximum(i + 1 - lengths[0], 0))
    a1 = jnp.where(starts_at_i, jnp.minimum(i + lengths[0], j), i + 1)
    # An exchange sends back the block that was in that place.
    taken = jnp.where(kind < _REVERSE + _MOVE, 0, lengths[1])
    b0 = jnp.where(after, j + 1, jnp.maximum(j - taken, a1))
    b1 = jnp.where(after, jnp.minimum(j + 1 + taken, n), j)

    reverse, rotate = kind < _REVERSE, kind >= _REVERSE + _MOVE + _EXCHANGE
    cuts = jnp.stack([a0, a1, b0, b1])
    cuts = jnp.where(reverse, jnp.stack([i, i, j, j]) + after.astype(jnp.int32), cuts)
    cuts = jnp.where(rotate, jnp.stack([0, i + 1, n, n]), cuts)
    flip_b = flipped ^ (_below(flip, 8) % 4 == 0)
    return _Move(cuts, jnp.stack([flipped, reverse, flip_b]), mirrored)


def _sources(move: _Move, n: int) -> Array:
    """Returns the old position of each new one."""
    index = jnp.arange(n, dtype=jnp.int32)
    index = jnp.where(move.mirrored, n - 1 - index, index)
    source, start = index, move.cuts[0]
    for block in (2, 1, 0):
        low, high, offset = move.cuts[block], move.cuts[block + 1], index - start
        old = jnp.where(move.reversed[block], high - 1 - offset, low + offset)
        source = jnp.where((offset >= 0) & (offset < high - low), old, source)
        start += high - low
    return jnp.where(move.mirrored, n - 1 - source, source)


def first_tours(
    distances: Float[Array, "n+1 n+1"],
    demands: Float[Array, " n+1"],
    capacity: Float[Array, ""],
    nearest: Int[Array, "n k"],
) -> Int[Array, "variants n"]:
    """Returns several tours for typical demands, each also reversed.

    They are permutations whatever the numbers are.
    """
    depot = distances[0] + distances[:, 0]
    customer = jnp.arange(1, len(distances), dtype=jnp.int32)[:, None]
    pairs = jnp.stack(jnp.broadcast_arrays(customer, nearest), -1).reshape(-1, 2)
    u, v = pairs.T
    joint = distances[u, v] + distances[v, u]

    def build(variant: Array) -> Array:
        fill, weight = variant
        order = jnp.argsort(weight * joint - depot[u] - depot[v])
        links = _link_routes(pairs[order], demands, fill * capacity)
        return _walk(links, distances)

    tours = lax.map(build, jnp.array(_VARIANTS, distances.dtype))
    return jnp.concatenate([tours, tours[:, ::-1]])


def _link_routes(pairs: Array, demands: Array, capacity: Array) -> Array:
    """Joins routes end to end, pair by pair. Returns each node's two links, or 0."""
    nodes = len(demands)

    def join(carry: tuple, pair: Array) -> tuple[tuple, None]:
        links, far_end, load = carry  # the last two hold at a route's ends only
        ends, total = far_end[pair], load[pair].sum()
        fits = (links[pair, 1] == 0).all() & (ends[0] != pair[1]) & (total <= capacity)
        slot = (links[pair, 0] != 0).astype(jnp.int32)
        # Writes past the end are dropped.
        at, ends_at = jnp.where(fits, pair, nodes), jnp.where(fits, ends, nodes)
        return (
            links.at[at, slot].set(pair[::-1], mode="drop"),
            far_end.at[ends_at].set(ends[::-1], mode="drop"),
            load.at[ends_at].set(total, mode="drop"),
        ), None

    links = jnp.zeros((nodes, 2), jnp.int32)
    far_end = jnp.arange(nodes, dtype=jnp.int32)
    (links, _, _), _ = scan(join, (links, far_end, demands), pairs)
    return links


def _walk(links: Array, distances: Array) -> Array:
    """Follows each route to its end, then goes to the nearest end of another."""
    longest = jnp.finfo(distances.dtype).max

    def visit(carry: tuple, _: None) -> tuple[tuple, Array]:
        node, seen = carry
        length = jnp.where(distances[node] < longest, distances[node], longest)
        nearest = jnp.where(seen | (links[:, 1] != 0), jnp.inf, length).argmin()
        linked = jnp.where(seen[links[node]], 0, links[node]).max()
        node = jnp.where(linked > 0, linked, nearest.astype(jnp.int32))
        return (node, seen.at[node].set(True)), node

    carry = jnp.int32(0), jax.nn.one_hot(0, len(links), dtype=bool)
    return scan(visit, carry, length=len(links) - 1)[1]


def timed_distances(distances: Array, service_time: Array, windows: Array) -> Array:
    """Adds to each arc the least waiting and lateness on it (Vidal et al., 2013)."""
    opens, closes = jnp.maximum(windows, 0).T
    legs = jnp.reshape(service_time, (-1, 1)) + distances
    waiting = jnp.maximum(opens - closes[:, None] - legs, 0)
    lateness = jnp.fmax(opens[:, None] + legs - closes, 0)
    return distances + _WAITING * waiting + lateness


def timed_tours(
    distances: Array,
    demands: Array,
    capacity: Array,
    service_time: Array,
    windows: Array,
) -> Int[Array, "variants n"]:
    """Returns nearest-neighbour tours whose routes are punctual (Solomon, 1987).

    They are permutations whatever the numbers are.
    """
    (opens, closes), longest = windows.T, jnp.finfo(distances.dtype).max
    service = jnp.broadcast_to(service_time, len(distances))
    closes = jnp.minimum(closes, closes[0] - service - distances[:, 0])
    last = jnp.where(closes < jnp.inf, closes, 0).max()

    def build(weights: Array) -> Array:
        def options(node: Array, time: Array, load: Array) -> tuple[Array, Array]:
            arrival = time + distances[node]
            start = jnp.maximum(arrival, opens)
            score = distances[node] + weights[0] * (start - arrival)
            score += weights[1] * (jnp.minimum(closes, last) - arrival)
            fits = (start <= closes) & (load + demands <= capacity)
            return jnp.where(fits & (score < longest), score, longest), start

        def visit(carry: tuple, _: None) -> tuple[tuple, Array]:
            node, time, load, seen = carry
            onward, afresh = options(node, time, load), options(0 * node, zero, zero)
            goes_on = ((onward[0] < longest) & ~seen).any()
            score, start = jnp.where(goes_on, jnp.stack(onward), jnp.stack(afresh))
            node = jnp.where(seen, jnp.inf, score).argmin().astype(jnp.int32)
            load = jnp.where(goes_on, load, 0) + demands[node]
            seen = seen.at[node].set(True)
            return (node, start[node] + service[node], load, seen), node

        zero, seen = jnp.zeros_like(last), jax.nn.one_hot(0, len(opens), dtype=bool)
        return scan(visit, (jnp.int32(0), zero, zero, seen), length=len(opens) - 1)[1]

    return lax.map(build, jnp.array(_TIMED_VARIANTS, distances.dtype))

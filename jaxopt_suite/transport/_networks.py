"""The networks between two sets of points, and the plan that one gives, on the host."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from jaxopt_suite.transport import _flow
from jaxopt_suite.transport._cheapest import cheapest_flow
from jaxopt_suite.transport._flow import Flow, Network
from jaxopt_suite.transport._masses import whole_masses

# From this p on, the least bottleneck is within 1e-5 of the least cost.
_AS_INFINITE = 1e7
# A move is solved for again if it has under these shares of the longest one's cost and
# length. The simplex resolves about 1e-13 of the largest cost.
_FAINT, _SHORT = 1e-4, 1e-2
# The share of its mass that a point may gain or lose when it is counted in whole units.
_UNNOTICED = 1e-3


class Memberships(NamedTuple):
    """The memberships of the points that have mass, and their places in a network.

    `role` is i for the i-th source with mass, -1 - j for the j-th such target, and
    `sources` for a point without mass.
    """

    center: np.ndarray
    member: np.ndarray
    distance: np.ndarray
    role: np.ndarray
    sources: int
    targets: int


def memberships(
    offsets: np.ndarray,
    centers: np.ndarray,
    distances: np.ndarray,
    a: np.ndarray,
    b: np.ndarray,
) -> Memberships:
    """Unpacks an index of the sources followed by the targets."""
    sources, targets = int((a > 0).sum()), int((b > 0).sum())
    role = np.full(len(a) + len(b), sources, np.int32)
    role[np.r_[a, b] > 0] = np.r_[:sources, -1 - np.arange(targets)]
    member = np.repeat(role, np.diff(offsets))
    found = centers[: len(member)], member, distances[: len(member)]
    if sources + targets < len(role):
        found = tuple(x[found[1] < sources] for x in found)
    return Memberships(found[0], found[1], found[2], role, sources, targets)


def complete_network(distances: np.ndarray) -> Network:
    """Joins every source to every target."""
    n, m = distances.shape
    tail = np.repeat(np.arange(n, dtype=np.int32), m)
    head = np.tile(np.arange(n, n + m, dtype=np.int32), n)
    return Network(n, 0, m, tail, head, distances.ravel())


def _pieces(found: Memberships) -> Iterator[tuple[np.ndarray, ...]]:
    for start in range(0, len(found.center), 2**18):
        yield tuple(x[start : start + 2**18] for x in found[:3])


def hub_network(found: Memberships) -> Network:
    """Makes each centre a hub, whose arcs have twice their members' distances.

    A source and a target of which one is a member of the other are joined directly too.
    """
    role, n, m = found[3:]
    sides = np.zeros((2, len(role)), bool)
    for center, member, _ in _pieces(found):
        sides[(member < 0).astype(int), center] = True
    useful = sides[0] & sides[1]
    hubs, place = int(useful.sum()), n - 1 + np.cumsum(useful, dtype=np.int32)
    last = np.int32(n + hubs - 1)
    # Only what is written of these takes memory.
    arcs = [
        np.empty(2 * len(found.center), x)
        for x in (np.int32, np.int32, found.distance.dtype)
    ]
    size = 0

    def add(*new: np.ndarray) -> None:
        nonlocal size
        for array, part in zip(arcs, new, strict=True):
            array[size : size + len(part)] = part
        size += len(new[0])

    pairs = []
    for center, member, distance in _pieces(found):
        own, leaving = role[center], member >= 0
        direct = ((own < 0) == leaving) & (own < n)
        ends = own[direct], member[direct]
        pairs.append((np.maximum(*ends), last - np.minimum(*ends), distance[direct]))
        kept = useful[center]
        hub, member, leaving = place[center[kept]], member[kept], leaving[kept]
        tail = np.where(leaving, member, hub)
        head = np.where(leaving, hub, last - member)
        add(tail, head, 2 * distance[kept])
    tail, head, length = (np.concatenate(x) for x in zip(*pairs, strict=True))
    del pairs
    keys = tail.astype(np.int64) * m + head
    order = np.argsort(keys)
    keys.sort()
    once = order[np.r_[True, keys[1:] != keys[:-1]][: len(keys)]]
    add(tail[once], head[once], length[once])
    return Network(
        n, hubs, m, arcs[0][:size], arcs[1][:size], arcs[2][:size], halved=True
    )


def spanner_network(found: Memberships) -> Network:
    """Gives each cluster an entry and an exit, joined by an arc of twice its radius.

    The distances must be rounded up to radii. A member is attached to the smallest of
    a centre's clusters that holds it; free arcs lead up the entries and down the exits.
    """
    order = np.lexsort((found.distance, found.center))
    center, member, radius = (x[order] for x in found[:3])
    opens = np.r_[True, (center[1:] != center[:-1]) | (radius[1:] != radius[:-1])]
    n, count = found.sources, int(opens.sum())
    entry = np.arange(n, n + count, dtype=np.int32)
    leave = entry[::-1] + np.int32(count)
    cluster = np.cumsum(opens, dtype=np.int32) - 1
    inside = np.flatnonzero(np.diff(center[opens]) == 0)
    leaving, last = member >= 0, np.int32(n + 2 * count - 1)
    attached = np.where(leaving, member, leave[cluster])
    tail = np.r_[entry, entry[inside], leave[inside + 1], attached]
    attached = np.where(leaving, entry[cluster], last - member)
    head = np.r_[leave, entry[inside + 1], leave[inside], attached]
    length = np.pad(2 * radius[opens], (0, len(tail) - count))
    return Network(n, 2 * count, found.targets, tail, head, length)


def _refined(distances: np.ndarray, plan: Flow, p: float) -> Flow:
    """Solves again for the mass on the moves whose cost the longest one has hidden.

    That leaves the total as it is, but gives a small cluster its own best plan.
    """
    lengths = distances[plan.tail, plan.head]
    short = lengths < min(_FAINT ** (1 / p), _SHORT) * lengths.max()
    if short.sum() < 2 or not lengths[short].any():
        return plan
    (rows, tail), (columns, head) = (
        np.unique(x[short], return_inverse=True) for x in plan[:2]
    )
    own = distances[np.ix_(rows, columns)]
    supply, demand = (
        np.bincount(x, plan.amount[short]).astype(np.int64) for x in (tail, head)
    )
    net, shares = complete_network(own), np.r_[supply, demand] / supply.sum()
    flow = cheapest_flow(net, supply, demand, shares, p, float(lengths[short].max()))[0]
    found = _refined(own, flow._replace(head=flow.head - len(rows)), p)
    found = rows[found.tail], columns[found.head], found.amount
    return Flow(*(np.r_[x[~short], y] for x, y in zip(plan, found, strict=True)))


def _omitted_cost(
    net: Network, plan: Flow, a: np.ndarray, b: np.ndarray, p: float
) -> float:
    """Returns the W_p cost of what the plan omits of masses too small to be counted.

    Each such rest moves to the nearest point that is too heavy to notice it.
    """
    sides, terms = (slice(len(a)), slice(-len(b), None)), np.zeros(1)
    arcs, masses = (net.tail, net.head), (a, b)
    for own, other in (0, 1), (1, 0):
        rest = masses[own] - np.bincount(plan[own], plan.amount)
        short = rest > _UNNOTICED * masses[own]
        if short.any():
            reach, before = np.full(net.nodes, np.inf, net.length.dtype), np.empty(0)
            reach[sides[other]][_UNNOTICED * masses[other] >= rest[short].max()] = 0
            while not np.array_equal(reach, before):
                before = reach.copy()
                longest = np.maximum(reach[arcs[other]], net.length)
                np.minimum.at(reach, arcs[own], longest)
            terms = np.r_[terms, rest[short] ** (1 / p) * reach[sides[own]][short]]
    peak = terms.max()
    return peak * np.linalg.norm(terms / peak, p) if 0 < peak < np.inf else peak


def best_plan(
    net: Network, a: np.ndarray, b: np.ndarray, p: float, eps: float
) -> tuple[Flow, np.ndarray]:
    """Returns an optimal plan, and the three numbers of `Costs`.

    The network holds the points that have mass, and the plan refers to all points.
    """
    rows, columns = np.flatnonzero(a), np.flatnonzero(b)
    a, b = a[rows].astype(float), b[columns].astype(float)
    total = math.fsum(a)
    a, b = a / total, b / math.fsum(b)
    supply, demand = whole_masses(a, b, _flow.MOST_UNITS, eps)
    flow, high = _flow.bottleneck_flow(net, supply, demand, 30 ** (1 / p))
    low = high / (30 * float(supply.sum())) ** (1 / p)
    if p < _AS_INFINITE:
        # All the supplies, the inner nodes' too, must add up exactly in a float64.
        supply, demand = whole_masses(a, b, 2**52 // (net.inner + 2), eps)
        shares = np.r_[supply, demand] / supply.sum()
        if not np.allclose(shares, np.r_[a, b], 8 * eps, 0):
            shares = np.r_[a, b]
        flow, low, high = cheapest_flow(net, supply, demand, shares, p, high)
        if not (net.inner or net.halved):  # it is the complete network
            plan = flow._replace(head=flow.head - len(a))
            plan = _refined(net.length.reshape(len(a), len(b)), plan, p)
            flow = plan._replace(head=plan.head + len(a))
    plan = _flow.paths(net, flow, supply, demand)
    # What was rounded up to one unit is scaled back.
    mass = plan.amount * np.minimum((a / supply)[plan.tail], (b / demand)[plan.head])
    costs = np.array(
        [low, high, _omitted_cost(net, plan._replace(amount=mass), a, b, p)]
    )
    plan = Flow(rows[plan.tail], columns[plan.head], total * mass)
    return plan, total ** (1 / p) * costs

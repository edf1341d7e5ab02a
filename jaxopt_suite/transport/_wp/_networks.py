"""The networks between two sets of points, and the plan that one gives, on the host."""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from scipy import sparse
from scipy.sparse import csgraph

from jaxopt_suite._core import RUNNING, Status, pure_callback
from jaxopt_suite.transport._wp._flow import (
    MOST_UNITS,
    Flow,
    Network,
    bottleneck_flow,
    cheapest_flow,
    chunks,
    network_simplex,
    paths,
    whole_masses,
)
from jaxopt_suite.transport._wp._forbidden import (
    RefusalError,
    carried_masses,
    check_components,
)

# From this p on, the least bottleneck is within 1e-5 of the least cost.
AS_INFINITE = 1e7
# A move is solved for again if it has under these fractions of the longest one's cost
# and length. The simplex resolves about 1e-13 of the largest cost.
_FAINT, _SHORT = 1e-4, 1e-2
# The fraction of its mass that a point may gain or lose when it is counted in units.
_UNNOTICED = 1e-3
# For finite p the bottleneck only sets a scale, so its cost may be off by this factor.
_ROUGH = 30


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
    center, distance = centers[: len(member)], distances[: len(member)]
    if sources + targets < len(role):
        center, member, distance = (
            x[member < sources] for x in (center, member, distance)
        )
    return Memberships(center, member, distance, role, sources, targets)


def complete_network(distances: np.ndarray) -> Network:
    """Joins every source to every target."""
    n, m = distances.shape
    tail = np.repeat(np.arange(n, dtype=np.int32), m)
    head = np.tile(np.arange(n, n + m, dtype=np.int32), n)
    return Network(n, 0, m, tail, head, distances.ravel())


def hub_network(found: Memberships) -> Network:
    """Makes each centre a hub, whose arcs have twice their members' distances.

    A source and a target of which one is a member of the other are joined directly too.
    """
    role, n, m = found.role, found.sources, found.targets
    sides = np.zeros((2, len(role)), bool)
    for part in chunks(found.center):
        sides[(found.member[part] < 0).astype(int), found.center[part]] = True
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
    for part in chunks(found.center):
        center, member = found.center[part], found.member[part]
        distance = found.distance[part]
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
    tail, head, length = (x[:size] for x in arcs)
    return Network(n, hubs, m, tail, head, length, halved=True)


def spanner_network(found: Memberships) -> Network:
    """Gives each cluster an entry and an exit, joined by an arc of twice its radius.

    The distances must be rounded up to radii. A member is attached to the smallest of
    a centre's clusters that holds it; free arcs lead up the entries and down the exits.
    """
    order = np.lexsort((found.distance, found.center))
    center, member, radius = (
        x[order] for x in (found.center, found.member, found.distance)
    )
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
        np.unique(x[short], return_inverse=True) for x in (plan.tail, plan.head)
    )
    own = distances[np.ix_(rows, columns)]
    supply, demand = (
        np.bincount(x, plan.amount[short]).astype(np.int64) for x in (tail, head)
    )
    net, fractions = complete_network(own), np.r_[supply, demand] / supply.sum()
    flow = cheapest_flow(
        net, supply, demand, fractions, p, float(lengths[short].max())
    )[0]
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
            nearest, before = np.full(net.nodes, np.inf, net.length.dtype), np.empty(0)
            nearest[sides[other]][_UNNOTICED * masses[other] >= rest[short].max()] = 0
            while not np.array_equal(nearest, before):
                before = nearest.copy()
                longest = np.maximum(nearest[arcs[other]], net.length)
                np.minimum.at(nearest, arcs[own], longest)
            terms = np.r_[terms, rest[short] ** (1 / p) * nearest[sides[own]][short]]
    peak = terms.max()
    return peak * np.linalg.norm(terms / peak, p) if 0 < peak < np.inf else peak


def _feasible_masses(
    net: Network, a: np.ndarray, b: np.ndarray, most: int, eps: float
) -> tuple[np.ndarray, np.ndarray]:
    """Returns `whole_masses` that the finite arcs carry, if only rounding is lost."""
    wanted = whole_masses(a, b, most, eps)
    carried = carried_masses(net, *wanted)
    lost = np.concatenate(wanted) - np.concatenate(carried)
    rounding = (32 * eps + 2 * len(lost) / most) * wanted[0].sum()
    if lost.sum() > rounding or (lost > _UNNOTICED * np.concatenate(wanted)).any():
        raise RefusalError(Status.INFEASIBLE)
    return carried


def _parents(plan: Flow, n: int, m: int) -> np.ndarray:
    """Hangs a plan's trees under the node n + m, and returns each node's parent."""

    def graph(tail: np.ndarray, head: np.ndarray) -> Any:
        return sparse.csr_array((np.ones(len(tail)), (tail, head)), (n + m + 1,) * 2)

    tail, head = plan.tail, n + plan.head
    _, trees = csgraph.connected_components(graph(tail, head), directed=False)
    roots = np.unique(trees, return_index=True)[1]
    joined = graph(np.r_[tail, roots], np.r_[head, np.full(len(roots), n + m)])
    return np.r_[csgraph.breadth_first_order(joined, n + m, False)[1][:-1], n + m]


def _best_plan(
    net: Network, a: np.ndarray, b: np.ndarray, p: float, eps: float
) -> tuple[Flow, np.ndarray, np.ndarray]:
    """Returns an optimal plan, the three numbers of `Costs`, and the duals.

    The network holds the points that have mass, and the plan refers to all points.
    """
    rows, columns = np.flatnonzero(a), np.flatnonzero(b)
    duals, live = np.zeros(len(a) + len(b)), np.r_[rows, len(a) + columns]
    a, b = a[rows].astype(float), b[columns].astype(float)
    total = math.fsum(a)
    a, b = a / total, b / math.fsum(b)
    # All the supplies, the inner nodes' too, must add up exactly in a float64.
    most = 2**52 // (net.inner + 2)
    supply, demand = whole_masses(a, b, MOST_UNITS, eps)
    carried = None
    if net.length.max(initial=0) == np.inf:
        carried = _feasible_masses(net, a, b, most, eps)
        same = np.array_equal(np.concatenate(carried), np.r_[supply, demand])
        supply, demand = carried if same else carried_masses(net, supply, demand)
    flow, high = bottleneck_flow(net, supply, demand, _ROUGH ** (1 / p))
    low = high / (_ROUGH * float(supply.sum())) ** (1 / p)
    if p < AS_INFINITE:
        supply, demand = carried or whole_masses(a, b, most, eps)
        fractions = np.r_[supply, demand] / supply.sum()
        if not (carried or np.allclose(fractions, np.r_[a, b], 8 * eps, 0)):
            fractions = np.r_[a, b]
        flow, low, high, duals[live] = cheapest_flow(
            net, supply, demand, fractions, p, high
        )
        if not (net.inner or net.halved):  # it is the complete network
            plan = flow._replace(head=flow.head - len(a))
            plan = _refined(net.length.reshape(len(a), len(b)), plan, p)
            flow = plan._replace(head=plan.head + len(a))
    plan = paths(net, flow, supply, demand)
    # What was rounded up to one unit is scaled back.
    per_unit = a[plan.tail] / supply[plan.tail], b[plan.head] / demand[plan.head]
    mass = plan.amount * np.minimum(*per_unit)
    costs = np.array(
        [low, high, _omitted_cost(net, plan._replace(amount=mass), a, b, p)]
    )
    plan = Flow(rows[plan.tail], columns[plan.head], total * mass)
    return plan, total ** (1 / p) * costs, duals


class TransportPlan(NamedTuple):
    """A sparse transport plan between n and m points, padded with zeros to n + m - 1.

    Attributes:
        rows: The index of each entry's source.
        columns: The index of its target.
        mass: What it moves.
    """

    rows: Array
    columns: Array
    mass: Array


class Costs(NamedTuple):
    """Bounds on the network's optimum, and the cost of the mass that the plan omits."""

    low: Array
    high: Array
    omitted: Array


class Flowed(NamedTuple):
    """What the host finds. The nodes are the sources followed by the targets."""

    plan: TransportPlan
    costs: Costs
    duals: Array  # of each node, in units of the mean cost
    parents: Array  # in the plan's forest, with one more node above all roots
    status: Array  # `RUNNING`, or why the distances admit no plan


def _plan_on_host(
    graph: str, dtype: np.dtype, eps: float, data: Any
) -> tuple[np.ndarray, ...]:
    valid, indices, floats = jax.tree.map(np.asarray, data)
    a, b, p, distances = (x.reshape(-1).view(dtype) for x in floats)
    # A network's lengths are up to twice the distances.
    if valid and graph != "complete":
        longest = distances.max(initial=0, where=distances < np.inf)
        valid = longest <= np.finfo(dtype).max / 2
    size, status = len(a) + len(b) - 1, RUNNING
    ends, numbers = np.zeros((2, size), np.int32), np.zeros(2 * size + 4, dtype)
    numbers[size : size + 3] = np.nan
    parents = np.full(size + 2, size + 1, np.int32)
    if valid:
        if graph == "complete":
            distances = distances.reshape(len(a), len(b))
            net = complete_network(distances[a > 0][:, b > 0])
        else:
            build = hub_network if graph == "hub" else spanner_network
            offsets, centers = indices
            net = build(memberships(offsets, centers, distances, a, b))
        try:
            if indices and distances.max() == np.inf:
                check_components(indices[0], indices[1], distances)
            with np.errstate(over="ignore", under="ignore"):
                plan, *rest = _best_plan(net, a, b, float(p[0]), eps)
                numbers[: len(plan.tail)] = plan.amount
                numbers[size:] = np.concatenate(rest)
            ends[:, : len(plan.tail)] = plan.tail, plan.head
            parents[:] = _parents(plan, len(a), len(b))
        except RefusalError as refusal:
            (status,) = refusal.args
        except ArithmeticError:
            pass  # the costs stay NaN
    return ends, parents, np.array(status, np.int32), numbers.view(np.uint32)


def solve_on_host(
    graph: str,
    valid: Array,
    indices: tuple[Array, ...],
    distances: Array,
    a: Array,
    b: Array,
    p: Array,
    eps: float,
) -> Flowed:
    """Returns a plan of least cost in the network.

    The costs are NaN if the data is not valid or the solver failed. `eps` is the
    precision in which the masses were given.
    """
    network_simplex()  # so that a missing extra is told while tracing
    dtype, size = distances.dtype, len(a) + len(b) - 1
    # Floats cross as bits. A callback's thread does not see `jax.enable_x64`, and would
    # round them to float32.
    floats = [lax.bitcast_convert_type(x, jnp.uint32) for x in (a, b, p, distances)]
    data = valid, indices, floats
    shapes = (
        jax.ShapeDtypeStruct((2, size), jnp.int32),
        jax.ShapeDtypeStruct((size + 2,), jnp.int32),
        jax.ShapeDtypeStruct((), jnp.int32),
        jax.ShapeDtypeStruct(((2 * size + 4) * dtype.itemsize // 4,), jnp.uint32),
    )
    ends, parents, status, bits = pure_callback(
        functools.partial(_plan_on_host, graph, dtype, eps), shapes, data
    )
    bits = bits.reshape(-1, 2) if dtype.itemsize == 8 else bits
    numbers = lax.bitcast_convert_type(bits, dtype)
    mass, costs, duals = jnp.split(numbers, [size, size + 3])
    plan = TransportPlan(ends[0], ends[1], mass)
    return Flowed(plan, Costs(*costs), duals, parents, status)

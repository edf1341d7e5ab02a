"""Flows through a network, on the host: the least cost, the bottleneck, and paths.

Masses are whole numbers here, so that flows are exact.
"""

import collections
import functools
import math
import warnings
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph

from jaxopt_suite._core import import_extra

# SciPy's maximum flow counts in 32 bits.
MOST_UNITS = 2**30
# By how much the ceiling on a path's cost is raised when it proves too low.
_HEADROOM = 1e3
# The solver gets about this many arcs for each node, or all if they are few.
_ARCS_PER_NODE = 24
_FEW_ARCS = 1_000_000
# The fraction of the mean cost that an arc must save to be taken in.
_WORTHWHILE = 1e-7


class Network(NamedTuple):
    """Arcs from lower nodes to higher: sources, then inner nodes, then targets.

    An arc costs `length^p`, or half of that if `halved` and it touches an inner node.
    No two arcs have the same ends.
    """

    sources: int
    inner: int
    targets: int
    tail: np.ndarray
    head: np.ndarray
    length: np.ndarray
    halved: bool = False

    @property
    def nodes(self) -> int:
        """The number of nodes."""
        return self.sources + self.inner + self.targets


class Flow(NamedTuple):
    """Amounts on arcs. A plan is a flow from rows to columns."""

    tail: np.ndarray
    head: np.ndarray
    amount: np.ndarray


@functools.cache
def network_simplex() -> Any:
    """Returns POT's solver, or raises with the command that installs it."""
    # POT's docstrings hold invalid escapes, which warn when they are first compiled.
    with warnings.catch_warnings(action="ignore"):
        return import_extra("ot", "transport").emd


def solve_transport(
    arcs: Flow, supply: np.ndarray, demand: np.ndarray
) -> tuple[Flow, np.ndarray, np.ndarray]:
    """Returns a basic optimum for the costs in `arcs`, and the two duals."""
    # POT rescales the demands by the totals, which is exact for a power of two. One
    # more row and column, joined to each other alone, make up the difference.
    total, n, m = int(supply.sum()), len(supply), len(demand)
    rest = 2 ** total.bit_length() - total
    ends = np.append(arcs.tail, np.int32(n)), np.append(arcs.head, np.int32(m))
    costs = sparse.coo_array((np.append(arcs.amount, 0.0), ends), shape=(n + 1, m + 1))
    masses = (np.append(x, rest).astype(float) for x in (supply, demand))
    del arcs
    plan, log = network_simplex()(
        *masses, costs, numItermax=2**62, log=True, center_dual=False
    )
    if log["result_code"] != 1:
        raise ArithmeticError(log["warning"])
    used = (plan.data > 0.5) & (plan.row < n)
    amount = np.rint(plan.data[used]).astype(np.int64)
    return Flow(plan.row[used], plan.col[used], amount), log["u"][:n], log["v"][:m]


def bottleneck_flow(
    net: Network, supply: np.ndarray, demand: np.ndarray, within: float = 1.0
) -> tuple[Flow, float]:
    """Returns a flow whose longest arc is `within` a factor of least, and its length.

    The search rises from the short arcs, where graphs are small, and each test only
    augments the largest flow that fell short.
    """
    total, start, end = int(supply.sum()), net.nodes, net.nodes + 1
    shape = (end + 1, end + 1)
    tails = np.r_[np.full(net.sources, start), start - net.targets : start]
    heads = np.r_[: net.sources, np.full(net.targets, end)]
    ends = tails.astype(np.int32), heads.astype(np.int32)
    base = sparse.csr_array((np.r_[supply, demand].astype(np.int32), ends), shape)
    short, carried = sparse.csr_array(shape, dtype=np.int32), 0
    tail, head, length = net.tail, net.head, net.length
    lengths = np.sort(length)
    low, high, best = 0, len(lengths), None  # the answer is among lengths[low:high]
    while best is None or lengths[high - 1] > within * lengths[low]:
        if best is None:
            middle = min(2 * low + net.nodes, high - 1)
        else:
            middle = min((low + high) // 2, lengths.searchsorted(lengths[high - 1]) - 1)
        limit = lengths[middle]
        kept = np.flatnonzero(length <= limit)
        capacity = np.full(len(kept), total, np.int32)
        opened = base + sparse.csr_array((capacity, (tail[kept], head[kept])), shape)
        more = csgraph.maximum_flow((opened - short + short.T).tocsr(), start, end)
        flow = (short - short.T + more.flow).maximum(0).tocsr()
        if carried + more.flow_value == total:
            best = flow.tocoo()
            high = int(lengths.searchsorted(limit, "right"))
            tail, head, length = tail[kept], head[kept], length[kept]
        else:
            short, carried, base = flow, carried + more.flow_value, opened
            low = int(lengths.searchsorted(limit, "right"))
            if low == len(lengths):
                raise ArithmeticError("The network cannot carry the masses.")
            longer = length > limit
            tail, head, length = tail[longer], head[longer], length[longer]
    used = (best.row < start) & (best.col < start) & (best.data > 0)
    flow = Flow(best.row[used], best.col[used], best.data[used].astype(np.int64))
    return flow, float(lengths[high - 1])


def paths(net: Network, flow: Flow, supply: np.ndarray, demand: np.ndarray) -> Flow:
    """Splits a flow into a plan of fewer entries than there are points."""
    waiting = collections.defaultdict(list)
    for source, amount in enumerate(supply.tolist()):
        waiting[source].append((source, amount))
    order = np.lexsort((flow.head, flow.tail))
    for tail, head, left in zip(*(x[order].tolist() for x in flow), strict=True):
        while left:
            source, amount = waiting[tail].pop()
            if amount > left:
                waiting[tail].append((source, amount - left))
            waiting[head].append((source, min(amount, left)))
            left -= min(amount, left)
    entries, first = collections.Counter(), net.nodes - net.targets
    for target in range(net.targets):
        for source, amount in waiting[first + target]:
            entries[source, target] += amount
    plan = Flow(*np.array([(*ends, x) for ends, x in sorted(entries.items())]).T)
    if len(plan.tail) < net.sources + net.targets:
        return plan
    # A maximum flow may hold cycles, and a vertex with the same support holds none.
    return solve_transport(plan._replace(amount=0.0 * plan.amount), supply, demand)[0]


def chunks(array: np.ndarray) -> list[slice]:
    """Cuts an array into parts, so that temporary arrays stay small."""
    return [slice(i, i + 2**18) for i in range(0, len(array), 2**18)]


def _costs(net: Network, ceiling: float, p: float) -> np.ndarray:
    """Returns the costs in units of `ceiling^p`, and inf for those above it."""
    costs = np.empty(len(net.tail))
    for part in chunks(net.tail):
        cost = (net.length[part].astype(float) / ceiling) ** p
        if net.halved:
            inner = net.tail[part] >= net.sources
            cost /= 1 + (inner | (net.head[part] < net.nodes - net.targets))
        costs[part] = np.where(cost <= 1, cost, np.inf)
    return costs


def with_bypass(net: Network, costs: np.ndarray, active: np.ndarray) -> Flow:
    """Returns a transport problem in which any source can reach any target at cost 1.

    Each inner node is a row and a column, joined for free. So is the bypass, which
    comes last among the rows and the columns.
    """
    rows, columns = net.sources + net.inner, net.inner + net.targets
    n, m = net.sources, net.targets
    tail = np.r_[n:rows, :n, np.full(m + 1, rows)].astype(np.int32)
    head = np.r_[: net.inner, np.full(n, columns), net.inner : columns + 1]
    return Flow(
        np.r_[net.tail[active], tail],
        np.r_[net.head[active] - n, head.astype(np.int32)],
        np.r_[costs[active], np.zeros(net.inner), np.full(n + m, 0.5), 0],
    )


def _lowest(scores: np.ndarray, count: int) -> np.ndarray:
    """Marks about `count` of the lowest scores."""
    stride = max(len(scores) // 100_000, 1)
    sample = scores[
        np.random.default_rng(0).integers(len(scores), size=len(scores) // stride)
    ]
    return scores <= np.sort(sample)[min(count // stride, len(sample) - 1)]


def _sift(
    net: Network,
    costs: np.ndarray,
    masses: tuple[np.ndarray, np.ndarray],
    first: np.ndarray,
) -> tuple[Flow, np.ndarray, float]:
    """Solves on some arcs, and takes in others until none would lower the cost.

    Returns the transport problem's flow, its rows' duals and its cost.
    """
    active, budget = first & (costs <= 1), _ARCS_PER_NODE * net.nodes
    u, v = (np.zeros(len(x)) for x in masses)
    attempt = 0
    while True:
        arcs = with_bypass(net, costs, active)
        # Costs less the last duals have the same optimum, and serve as a warm start.
        shifted = arcs.amount - u[arcs.tail] - v[arcs.head]
        least = shifted.min()
        flow, du, dv = solve_transport(arcs._replace(amount=shifted - least), *masses)
        u, v = u + least + du, v + dv
        # The used arcs cost their duals' sum, but that would cancel digits.
        keys = arcs.tail.astype(np.int64) * len(v) + arcs.head
        order = np.argsort(keys)
        used = flow.tail.astype(np.int64) * len(v) + flow.head
        used = order[keys.searchsorted(used, sorter=order)]
        cost = float(flow.amount @ arcs.amount[used])
        if first.all():
            return flow, u, cost
        reduced = np.empty(len(costs), np.float32)
        for part in chunks(net.tail):
            duals = u[net.tail[part]] + v[net.head[part] - net.sources]
            reduced[part] = costs[part] - duals
        wanted = (reduced < -_WORTHWHILE * cost / masses[0][-1]) & ~active
        if not wanted.any():
            return flow, u, cost
        if attempt < 2:  # later the set only grows, so that the loop must end
            active &= reduced <= 1e-12
        active |= _lowest(reduced, budget // 2) & (costs <= 1)
        active[np.flatnonzero(wanted)[:: 1 + wanted.sum() // budget]] = True
        attempt += 1


def _target_potentials(net: Network, costs: np.ndarray, u: np.ndarray) -> np.ndarray:
    """Returns the largest v with `u[i] + v[j]` at most 1 and any path's cost."""
    labels = np.r_[-u, np.full(net.inner + net.targets, 1 - u.max())]
    before = np.empty(0)
    while not np.array_equal(labels, before):
        before = labels.copy()
        for part in chunks(net.tail):
            np.minimum.at(labels, net.head[part], labels[net.tail[part]] + costs[part])
    return labels[-net.targets :]


def cheapest_flow(
    net: Network,
    supply: np.ndarray,
    demand: np.ndarray,
    fractions: np.ndarray,
    p: float,
    bottleneck: float,
) -> tuple[Flow, float, float, np.ndarray]:
    """Returns a flow of least cost, the dual's bound and that cost, for a mass of 1.

    Last come the duals of the sources and the targets, in units of the mean cost.

    The p-th powers of the lengths would outrun the solver's precision. So costs are cut
    off at a ceiling, at which a bypass takes any mass. A flow that leaves the bypass
    empty is optimal for the true costs too; otherwise the ceiling is raised.

    The bound is for `fractions`, the masses of both sides before they were rounded.
    """
    n, bypass, total = net.sources, net.sources + net.inner, supply.sum()
    through = np.full(net.inner + 1, total)
    masses = np.r_[supply, through], np.r_[through[1:], demand, total]
    first, budget = np.ones(len(net.tail), bool), _ARCS_PER_NODE * net.nodes
    # Most of a spanner's arcs are free, which says nothing of their use.
    if len(first) > max(_FEW_ARCS, 2 * budget) and (net.halved or not net.inner):
        first = _lowest(net.length, budget)
        first[np.random.default_rng(0).integers(len(first), size=budget // 4)] = True
    ceiling = bottleneck or float(net.length.min(initial=1, where=net.length > 0))
    for attempt in range(64):
        # Past a few attempts, `bottleneck` was too low for masses that it rounded.
        ceiling *= _HEADROOM ** min(2 ** max(attempt - 5, 0) / p, 1)
        costs = _costs(net, ceiling, p)
        flow, u, cost = _sift(net, costs, masses, first)
        head = flow.head + n
        if not ((flow.tail == bypass) & (head < net.nodes)).any():
            real = (flow.tail < bypass) & (flow.tail != head)
            u = u[:n] - np.median(u[:n])
            duals = np.r_[u, _target_potentials(net, costs, u)]
            dual = total * math.fsum(fractions * duals)
            low, high = (ceiling * (max(x, 0) / total) ** (1 / p) for x in (dual, cost))
            flow = Flow(flow.tail[real], head[real], flow.amount[real])
            return flow, low, high, duals * (total / cost if cost > 0 else 0)
    raise ArithmeticError("The network cannot carry the masses.")


def _small_multiples(masses: np.ndarray, eps: float) -> np.ndarray | None:
    """Returns small whole numbers in the masses' ratios, if rounding allows any."""
    ratios = np.unique(masses) / masses.min()
    for least in range(1, 1025):
        scaled = least * ratios
        if scaled[-1] * eps > 1e-2:
            break
        if (abs(scaled - np.rint(scaled)) <= 2 * eps * scaled).all():
            return np.rint(least * masses / masses.min()).astype(np.int64)
    return None


def whole_masses(
    a: np.ndarray, b: np.ndarray, most: int, eps: float
) -> tuple[np.ndarray, np.ndarray]:
    """Returns positive whole numbers in proportion, with one total of at most `most`.

    W_inf counts the least mass that moves. So rounding must not split what is equal,
    such as 0.1 + 0.2 and 0.3, and no mass may vanish.
    """
    supply, demand = _small_multiples(a, eps), _small_multiples(b, eps)
    if supply is not None and demand is not None:
        total = math.lcm(int(supply.sum()), int(demand.sum()))
        if total <= most:
            return supply * (total // supply.sum()), demand * (total // demand.sum())
    scaled = [x / math.fsum(x) * (most - len(a) - len(b)) for x in (a, b)]
    counts = [np.maximum(np.rint(x), 1).astype(np.int64) for x in scaled]
    total = max(x.sum() for x in counts)
    for count, exact in zip(counts, scaled, strict=True):
        # In proportion to the masses, which keeps the small ones as they are.
        order = np.argsort(-exact, kind="stable")
        running = np.cumsum(exact[order])
        added = np.ceil(running / running[-1] * (total - count.sum()))
        count[order] += np.diff(added, prepend=0).astype(np.int64)
    return counts[0], counts[1]

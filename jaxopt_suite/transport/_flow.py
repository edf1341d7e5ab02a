"""Flows through a network, on the host: least cost, least bottleneck, and their paths.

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


def _transport(
    arcs: Flow, supply: np.ndarray, demand: np.ndarray
) -> tuple[Flow, np.ndarray, float]:
    """Returns a basic optimum for the costs in `arcs`, the rows' duals, and its cost."""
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
    return Flow(plan.row[used], plan.col[used], amount), log["u"][:n], log["cost"]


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


def _costs_under(net: Network, ceiling: float, p: float) -> Flow:
    """Returns the arcs that cost less than `ceiling^p`, with costs in that unit."""
    kept = net.length <= np.float64(ceiling * 2 ** (1 / p))
    tail, head = net.tail[kept], net.head[kept]
    cost = (net.length[kept].astype(float) / ceiling) ** p
    if net.halved:
        cost[(tail >= net.sources) | (head < net.nodes - net.targets)] /= 2
    return Flow(tail, head, cost)


def _with_bypass(net: Network, arcs: Flow) -> Flow:
    """Returns a transport problem in which any source can reach any target at cost 1.

    Each inner node is a row and a column, joined for free. So is the bypass, which
    comes last among the rows and the columns.
    """
    rows, columns = net.sources + net.inner, net.inner + net.targets
    n, m = net.sources, net.targets
    tail = np.r_[n:rows, :n, np.full(m + 1, rows)].astype(np.int32)
    head = np.r_[: net.inner, np.full(n, columns), net.inner : columns + 1]
    cost = np.r_[np.zeros(net.inner), np.full(n + m, 0.5), 0]
    return Flow(
        np.r_[arcs.tail, tail],
        np.r_[arcs.head - n, head.astype(np.int32)],
        np.r_[arcs.amount, cost],
    )


def _target_potentials(net: Network, arcs: Flow, u: np.ndarray) -> np.ndarray:
    """Returns the largest v with `u[i] + v[j]` at most 1 and any path's cost."""
    start = net.nodes
    tail = np.r_[arcs.tail, np.full(net.sources, start, np.int32)]
    head = np.r_[arcs.head, np.arange(net.sources, dtype=np.int32)]
    graph = sparse.csr_array(
        (np.r_[arcs.amount, u.max() - u], (tail, head)), (start + 1, start + 1)
    )
    reached = csgraph.dijkstra(graph, indices=start)[start - net.targets : start]
    return np.minimum(reached, 1) - u.max()


def cheapest_flow(
    net: Network, supply: np.ndarray, demand: np.ndarray, p: float, bottleneck: float
) -> tuple[Flow, float, float]:
    """Returns a flow of least cost, the dual's bound and that cost, for a mass of 1.

    The p-th powers of the lengths would outrun the solver's precision. So costs are cut
    off at a ceiling, at which a bypass takes any mass. A flow that leaves the bypass
    empty is optimal for the true costs too; otherwise the ceiling is raised.
    """
    n, bypass = net.sources, net.sources + net.inner
    through = np.full(net.inner + 1, supply.sum())
    masses = np.r_[supply, through], np.r_[through[1:], demand, through[0]]
    ceiling = bottleneck or float(net.length.min(initial=1, where=net.length > 0))
    for attempt in range(64):
        # Past a few attempts, `bottleneck` was too low for masses that it rounded.
        ceiling *= _HEADROOM ** min(2 ** max(attempt - 5, 0) / p, 1)
        arcs = _costs_under(net, ceiling, p)
        flow, u, cost = _transport(_with_bypass(net, arcs), *masses)
        head = flow.head + n
        if not ((flow.tail == bypass) & (head < net.nodes)).any():
            real = (flow.tail < bypass) & (flow.tail != head)
            u = u[:n] - np.median(u[:n])
            flow = Flow(flow.tail[real], head[real], flow.amount[real])
            dual = math.fsum(
                np.r_[supply * u, demand * _target_potentials(net, arcs, u)]
            )
            low, high = (
                ceiling * (max(x, 0) / through[0]) ** (1 / p) for x in (dual, cost)
            )
            return flow, low, high
    raise ArithmeticError("The network cannot carry the masses.")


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
    return _transport(plan._replace(amount=0.0 * plan.amount), supply, demand)[0]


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
    shares = [x / math.fsum(x) * (most - len(a) - len(b)) for x in (a, b)]
    counts = [np.maximum(np.rint(x), 1).astype(np.int64) for x in shares]
    total = max(x.sum() for x in counts)
    for count, share in zip(counts, shares, strict=True):
        # In proportion to the masses, which keeps the small ones as they are.
        order = np.argsort(-share, kind="stable")
        reached = np.cumsum(share[order])
        added = np.ceil(reached / reached[-1] * (total - count.sum()))
        count[order] += np.diff(added, prepend=0).astype(np.int64)
    return counts[0], counts[1]

"""Flows through a network, on the host: the solvers, the bottleneck, and paths.

Masses are whole numbers here, so that flows are exact.
"""

import collections
import functools
import warnings
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph

from jaxopt_suite._core import import_extra

# SciPy's maximum flow counts in 32 bits.
MOST_UNITS = 2**30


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

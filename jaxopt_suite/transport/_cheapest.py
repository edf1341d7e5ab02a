"""A flow of least cost, for any p and for more arcs than the solver should be given."""

import math

import numpy as np

from jaxopt_suite.transport._flow import Flow, Network, solve_transport

# By how much the ceiling on a path's cost is raised when it proves too low.
_HEADROOM = 1e3
# The solver gets about this many arcs for each node, or all if they are few.
_ARCS_PER_NODE = 24
_FEW_ARCS = 1_000_000
# The share of the mean cost that an arc must save to be taken in.
_WORTHWHILE = 1e-7


def _chunks(net: Network) -> list[slice]:
    return [slice(i, i + 2**18) for i in range(0, len(net.tail), 2**18)]


def _costs(net: Network, ceiling: float, p: float) -> np.ndarray:
    """Returns the costs in units of `ceiling^p`, and inf for those above it."""
    costs = np.empty(len(net.tail))
    for part in _chunks(net):
        cost = (net.length[part].astype(float) / ceiling) ** p
        if net.halved:
            inner = net.tail[part] >= net.sources
            cost /= 1 + (inner | (net.head[part] < net.nodes - net.targets))
        costs[part] = np.where(cost <= 1, cost, np.inf)
    return costs


def _with_bypass(net: Network, costs: np.ndarray, active: np.ndarray) -> Flow:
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
        arcs = _with_bypass(net, costs, active)
        # Costs less the last duals have the same optimum, and serve as a warm start.
        shifted = arcs.amount - u[arcs.tail] - v[arcs.head]
        least = shifted.min()
        flow, *more = solve_transport(arcs._replace(amount=shifted - least), *masses)
        u, v = u + least + more[0], v + more[1]
        # The used arcs cost their duals' sum, but that would cancel digits.
        keys = arcs.tail.astype(np.int64) * len(v) + arcs.head
        order = np.argsort(keys)
        used = flow.tail.astype(np.int64) * len(v) + flow.head
        used = order[keys.searchsorted(used, sorter=order)]
        cost = float(flow.amount @ arcs.amount[used])
        if first.all():
            return flow, u, cost
        reduced = np.empty(len(costs), np.float32)
        for part in _chunks(net):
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
    reached = np.r_[-u, np.full(net.inner + net.targets, 1 - u.max())]
    before = np.empty(0)
    while not np.array_equal(reached, before):
        before = reached.copy()
        for part in _chunks(net):
            np.minimum.at(
                reached, net.head[part], reached[net.tail[part]] + costs[part]
            )
    return reached[-net.targets :]


def cheapest_flow(
    net: Network,
    supply: np.ndarray,
    demand: np.ndarray,
    shares: np.ndarray,
    p: float,
    bottleneck: float,
) -> tuple[Flow, float, float]:
    """Returns a flow of least cost, the dual's bound and that cost, for a mass of 1.

    The p-th powers of the lengths would outrun the solver's precision. So costs are cut
    off at a ceiling, at which a bypass takes any mass. A flow that leaves the bypass
    empty is optimal for the true costs too; otherwise the ceiling is raised.

    The bound is for `shares`, the masses of both sides before they were rounded.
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
            dual = total * math.fsum(shares * duals)
            low, high = (ceiling * (max(x, 0) / total) ** (1 / p) for x in (dual, cost))
            return Flow(flow.tail[real], head[real], flow.amount[real]), low, high
    raise ArithmeticError("The network cannot carry the masses.")

"""Arcs of infinite length, which no mass may take. It runs on the host."""

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph

from jaxopt_suite._core import Status
from jaxopt_suite.transport._wp._flow import Network, solve_transport, with_bypass


class RefusalError(Exception):
    """The distances admit no plan. Its argument is the `Status`."""


def carried_masses(
    net: Network, supply: np.ndarray, demand: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the masses of a largest flow on the finite arcs.

    Groups of points that cannot reach each other must each balance, which rounding
    spoils. So some mass may stay behind, and it is the heaviest points'.
    """
    n, m, total = net.sources, net.targets, supply.sum()
    arcs = with_bypass(net, np.zeros(len(net.tail)), net.length < np.inf)
    sizes = np.log2(np.r_[supply, demand]).astype(int)
    arcs.amount[-n - m - 1 : -1] = 64 - sizes  # the arcs to the bypass and from it
    through = np.full(net.inner + 1, total)
    flow, _, _ = solve_transport(
        arcs, np.r_[supply, through], np.r_[through[1:], demand, total]
    )
    leaves = (flow.tail < n) & (flow.head == net.inner + m)
    arrives = (flow.tail == n + net.inner) & (flow.head < net.inner + m)
    supply, demand = supply.copy(), demand.copy()
    supply[flow.tail[leaves]] -= flow.amount[leaves]
    demand[flow.head[arrives] - net.inner] -= flow.amount[arrives]
    return supply, demand


def check_components(
    offsets: np.ndarray, centers: np.ndarray, distances: np.ndarray
) -> None:
    """Refuses an index in which finite distances link two infinitely distant points."""
    size, centers = len(offsets) - 1, centers[: offsets[-1]]
    finite = distances[: len(centers)] < np.inf
    members = np.repeat(np.arange(size), np.diff(offsets))
    links = sparse.csr_array((finite, (members, centers)), (size, size))
    links.eliminate_zeros()
    _, component = csgraph.connected_components(links, directed=False)
    if (component[members[~finite]] == component[centers[~finite]]).any():
        raise RefusalError(Status.INVALID_INPUT)

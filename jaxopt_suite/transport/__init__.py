"""Optimal transport: barycenters on grids, and W_p between weighted points."""

from jaxopt_suite.transport._barycenter import (
    GridSolution,
    grid_wasserstein,
    sobolev_barycenter,
)
from jaxopt_suite.transport._clusters import ClusterIndex, cluster_index, proxy_distance
from jaxopt_suite.transport._grid import c_transform, poisson_neumann, pushforward
from jaxopt_suite.transport._host import Plan
from jaxopt_suite.transport._wp import TransportSolution, exact_wp, wp_transport

__all__ = [
    "ClusterIndex",
    "GridSolution",
    "Plan",
    "TransportSolution",
    "c_transform",
    "cluster_index",
    "exact_wp",
    "grid_wasserstein",
    "poisson_neumann",
    "proxy_distance",
    "pushforward",
    "sobolev_barycenter",
    "wp_transport",
]

"""Optimal transport: barycenters on grids, and W_p between weighted points."""

from jaxopt_suite.transport._barycenter import sobolev_barycenter
from jaxopt_suite.transport._clusters import ClusterIndex, cluster_index, proxy_distance
from jaxopt_suite.transport._grid import c_transform, poisson_neumann, pushforward
from jaxopt_suite.transport._grid_distance import grid_wasserstein
from jaxopt_suite.transport._grid_problem import GridSolution
from jaxopt_suite.transport._host import TransportPlan
from jaxopt_suite.transport._wp import TransportSolution, exact_wp, wp_transport

__all__ = [
    "ClusterIndex",
    "GridSolution",
    "TransportPlan",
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

"""Optimal transport: barycenters on grids, and W_p between weighted points."""

from jaxopt_suite.transport._sobolev._distance import grid_wasserstein
from jaxopt_suite.transport._sobolev._grid import (
    c_transform,
    poisson_neumann,
    pushforward,
)
from jaxopt_suite.transport._sobolev._method import GridSolution, sobolev_barycenter
from jaxopt_suite.transport._wp._clusters import (
    ClusterIndex,
    cluster_index,
    proxy_distance,
)
from jaxopt_suite.transport._wp._method import TransportSolution, exact_wp, wp_transport
from jaxopt_suite.transport._wp._networks import TransportPlan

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

"""Min-plus dynamic programs over many scenarios, and decisions made with them."""

from jaxopt_suite.dp._inventory import InventoryResult, inventory_reinsertion
from jaxopt_suite.dp._inventory_routing import (
    InventoryRoutingSolution,
    optimize_inventory_routing,
)
from jaxopt_suite.dp._layered import layered_dp
from jaxopt_suite.dp._method import LayeredResult, TransitionTable, minplus_matmul
from jaxopt_suite.dp._saa import SAAEstimate, saa_estimate, saa_evaluate, saa_simulate
from jaxopt_suite.dp._split import SplitResult, split
from jaxopt_suite.dp._tour_search import TourSolution, optimize_tour

__all__ = [
    "InventoryResult",
    "InventoryRoutingSolution",
    "LayeredResult",
    "SAAEstimate",
    "SplitResult",
    "TourSolution",
    "TransitionTable",
    "inventory_reinsertion",
    "layered_dp",
    "minplus_matmul",
    "optimize_inventory_routing",
    "optimize_tour",
    "saa_estimate",
    "saa_evaluate",
    "saa_simulate",
    "split",
]

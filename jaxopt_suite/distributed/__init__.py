"""Optimization over several devices, machines, or nodes of a network."""

from jaxopt_suite.distributed._data_parallel import DataParallel, demo_data_parallel
from jaxopt_suite.distributed._ds_admm._baselines import decentralized_gradient
from jaxopt_suite.distributed._ds_admm._consensus import ConsensusSolution
from jaxopt_suite.distributed._ds_admm._method import ds_admm
from jaxopt_suite.distributed._ds_admm._network import Network
from jaxopt_suite.distributed._ds_admm._terms import (
    ElasticNet,
    Hinge,
    LeastSquares,
    Logistic,
    Proximal,
)
from jaxopt_suite.distributed._icgm._baselines import federated_baseline
from jaxopt_suite.distributed._icgm._estimators import (
    SAGA,
    SVRG,
    GradientEstimator,
    RecursiveGradient,
    Round,
)
from jaxopt_suite.distributed._icgm._federated import (
    FederatedSolution,
    FederatedState,
    Ledger,
)
from jaxopt_suite.distributed._icgm._method import (
    ICGM,
    Similarity,
    estimate_similarity,
    icgm,
)
from jaxopt_suite.distributed._nodes import stack_nodes

__all__ = [
    "ICGM",
    "SAGA",
    "SVRG",
    "ConsensusSolution",
    "DataParallel",
    "ElasticNet",
    "FederatedSolution",
    "FederatedState",
    "GradientEstimator",
    "Hinge",
    "LeastSquares",
    "Ledger",
    "Logistic",
    "Network",
    "Proximal",
    "RecursiveGradient",
    "Round",
    "Similarity",
    "decentralized_gradient",
    "demo_data_parallel",
    "ds_admm",
    "estimate_similarity",
    "federated_baseline",
    "icgm",
    "stack_nodes",
]

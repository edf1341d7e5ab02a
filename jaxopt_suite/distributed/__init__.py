"""Optimization over several devices, machines, or nodes of a network."""

from jaxopt_suite.distributed._consensus import ConsensusSolution
from jaxopt_suite.distributed._data_parallel import DataParallel, demo_data_parallel
from jaxopt_suite.distributed._ds_admm import ds_admm
from jaxopt_suite.distributed._estimators import (
    SAGA,
    SVRG,
    GradientEstimator,
    RecursiveGradient,
    Round,
)
from jaxopt_suite.distributed._federated import FederatedSolution, FederatedState
from jaxopt_suite.distributed._federated_baselines import federated_baseline
from jaxopt_suite.distributed._icgm import ICGM, icgm
from jaxopt_suite.distributed._ledger import Ledger
from jaxopt_suite.distributed._losses import Hinge, LeastSquares, Logistic
from jaxopt_suite.distributed._network import Network
from jaxopt_suite.distributed._proximal_gradient import decentralized_gradient
from jaxopt_suite.distributed._similarity import Similarity, estimate_similarity
from jaxopt_suite.distributed._stacking import stack_nodes
from jaxopt_suite.distributed._terms import ElasticNet, Proximal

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

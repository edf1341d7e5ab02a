"""Search where each evaluation is dear, and benchmarks that need fewer of them."""

from jaxopt_suite.search._anchor_model import AnchorModel
from jaxopt_suite.search._anchor_predictors import kendall_tau
from jaxopt_suite.search._sparse_eval import sparse_eval

__all__ = [
    "AnchorModel",
    "kendall_tau",
    "sparse_eval",
]

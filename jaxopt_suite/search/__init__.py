"""Search where each evaluation is costly, and benchmarks that need fewer of them."""

from jaxopt_suite.search._autoqd._archive import Archive
from jaxopt_suite.search._autoqd._cma_mae import CMAMAE
from jaxopt_suite.search._autoqd._method import AutoQD
from jaxopt_suite.search._genbo._method import GenBO
from jaxopt_suite.search._genbo._proposals import (
    AutoregressiveCategorical,
    GaussianMixture,
    MeanFieldCategorical,
    fit_prior,
)
from jaxopt_suite.search._searcher import Searcher, SearchSolution, maximize
from jaxopt_suite.search._sparse_eval import AnchorModel, kendall_tau, sparse_eval
from jaxopt_suite.search._sprig._components import prompt_components
from jaxopt_suite.search._sprig._method import Sprig
from jaxopt_suite.search._sprig._prompts import PromptResult, optimize_prompt

__all__ = [
    "CMAMAE",
    "AnchorModel",
    "Archive",
    "AutoQD",
    "AutoregressiveCategorical",
    "GaussianMixture",
    "GenBO",
    "MeanFieldCategorical",
    "PromptResult",
    "SearchSolution",
    "Searcher",
    "Sprig",
    "fit_prior",
    "kendall_tau",
    "maximize",
    "optimize_prompt",
    "prompt_components",
    "sparse_eval",
]

"""Search where each evaluation is dear, and benchmarks that need fewer of them."""

from jaxopt_suite.search._anchor_model import AnchorModel
from jaxopt_suite.search._archive import Archive
from jaxopt_suite.search._autoqd import AutoQD
from jaxopt_suite.search._cma_mae import CMAMAE
from jaxopt_suite.search._components import prompt_components
from jaxopt_suite.search._genbo import GenBO
from jaxopt_suite.search._kendall import kendall_tau
from jaxopt_suite.search._maximize import maximize
from jaxopt_suite.search._prompts import PromptResult, optimize_prompt
from jaxopt_suite.search._proposal_fit import fit_prior
from jaxopt_suite.search._proposals import (
    AutoregressiveCategorical,
    GaussianMixture,
    MeanFieldCategorical,
)
from jaxopt_suite.search._searcher import Searcher, SearchSolution
from jaxopt_suite.search._sparse_eval import sparse_eval
from jaxopt_suite.search._sprig import Sprig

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

"""Changing trained models: merging them, writing facts, and guiding diffusion."""

from jaxopt_suite.editing._eamet._facts import Adapter, Fact, FactScores, score_facts
from jaxopt_suite.editing._eamet._memit import key_covariances, memit_update
from jaxopt_suite.editing._eamet._method import EditResult, edit_facts
from jaxopt_suite.editing._merging._merge import (
    average,
    interpolate,
    match_weights,
    task_arithmetic,
    ties_merge,
)
from jaxopt_suite.editing._merging._method import (
    MergeCurve,
    branch_and_merge,
    effective_noise_scale,
    gradient_noise_trace,
    learning_rate_for_noise_scale,
    linear_cka,
    merge_curve,
)
from jaxopt_suite.editing._omniportrait import (
    PivotEncoder,
    Reference,
    coarse_pivot,
    feature_match_score,
    pivot_loss,
    pivotal_sample,
    region_masks,
)

__all__ = [
    "Adapter",
    "EditResult",
    "Fact",
    "FactScores",
    "MergeCurve",
    "PivotEncoder",
    "Reference",
    "average",
    "branch_and_merge",
    "coarse_pivot",
    "edit_facts",
    "effective_noise_scale",
    "feature_match_score",
    "gradient_noise_trace",
    "interpolate",
    "key_covariances",
    "learning_rate_for_noise_scale",
    "linear_cka",
    "match_weights",
    "memit_update",
    "merge_curve",
    "pivot_loss",
    "pivotal_sample",
    "region_masks",
    "score_facts",
    "task_arithmetic",
    "ties_merge",
]

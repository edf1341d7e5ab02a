"""Optimization on manifolds: assignments, K-means and low-rank matrices."""

from jaxopt_suite._core import Manifold
from jaxopt_suite.manifolds._kmeans import (
    KMeansManifold,
    KMeansSolution,
    manifold_kmeans,
)
from jaxopt_suite.manifolds._riemannian._solve import riemannian_minimize
from jaxopt_suite.manifolds._rim._denoise import rim_denoise
from jaxopt_suite.manifolds._rim._method import RIMManifold
from jaxopt_suite.manifolds._rim._projection import RIMProjection, rim_projection
from jaxopt_suite.manifolds._rim._ratio_cut import CutSolution, ratio_cut
from jaxopt_suite.manifolds._sensing import (
    SensingSolution,
    WeightNormFactor,
    matrix_sensing,
)
from jaxopt_suite.manifolds._stiefel import Stiefel

__all__ = [
    "CutSolution",
    "KMeansManifold",
    "KMeansSolution",
    "Manifold",
    "RIMManifold",
    "RIMProjection",
    "SensingSolution",
    "Stiefel",
    "WeightNormFactor",
    "manifold_kmeans",
    "matrix_sensing",
    "ratio_cut",
    "riemannian_minimize",
    "rim_denoise",
    "rim_projection",
]

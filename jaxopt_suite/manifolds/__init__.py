"""Optimization on manifolds: assignments, K-means and low-rank matrices."""

from jaxopt_suite._core import Manifold
from jaxopt_suite.manifolds._denoise import rim_denoise
from jaxopt_suite.manifolds._kmeans import KMeansSolution, manifold_kmeans
from jaxopt_suite.manifolds._kmeans_manifold import KMeansManifold
from jaxopt_suite.manifolds._minimize import riemannian_minimize
from jaxopt_suite.manifolds._ratio_cut import CutSolution, ratio_cut
from jaxopt_suite.manifolds._rim import RIMManifold
from jaxopt_suite.manifolds._rim_projection import RIMProjection, rim_projection
from jaxopt_suite.manifolds._sensing import SensingSolution, matrix_sensing
from jaxopt_suite.manifolds._stiefel import Stiefel
from jaxopt_suite.manifolds._weight_norm import WeightNormFactor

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

"""Equinox layers whose output solves an optimization problem."""

from jaxopt_suite.layers._cvxpy._layer import CvxpyLayer, CvxpySolution
from jaxopt_suite.layers._feature_projector import FeatureProjector
from jaxopt_suite.layers._pinet._autotune import autotune
from jaxopt_suite.layers._pinet._layer import ProjectionLayer
from jaxopt_suite.layers._pinet._project import ProjectionSolution
from jaxopt_suite.layers._qp_layer import QPLayer

__all__ = [
    "CvxpyLayer",
    "CvxpySolution",
    "FeatureProjector",
    "ProjectionLayer",
    "ProjectionSolution",
    "QPLayer",
    "autotune",
]

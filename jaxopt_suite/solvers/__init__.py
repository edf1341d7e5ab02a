"""Solvers for general objectives, on `lax` loops."""

from jaxopt_suite.solvers._bilevel import BilevelSolution, solve_bilevel
from jaxopt_suite.solvers._certified import CertifiedSolution
from jaxopt_suite.solvers._curvature import (
    FisherCurvature,
    GaussNewtonCurvature,
    WeightedGaussNewtonCurvature,
)
from jaxopt_suite.solvers._f2sa import F2SA, F2SAInfo, F2SAState
from jaxopt_suite.solvers._frank_wolfe import frank_wolfe
from jaxopt_suite.solvers._games import (
    solve_potential_game,
    solve_zero_sum_game,
)
from jaxopt_suite.solvers._least_squares import least_squares_lm
from jaxopt_suite.solvers._o2nc import O2NCSolution, o2nc_minimize
from jaxopt_suite.solvers._primal_dual_descent import primal_dual_descent
from jaxopt_suite.solvers._regret_play import RegretSolution
from jaxopt_suite.solvers._regularized_newton import NewtonSolution, regularized_newton
from jaxopt_suite.solvers._set_functions import (
    ConcaveOverModular,
    probabilistic_coverage,
)
from jaxopt_suite.solvers._simplices import kkt_gap, minimize_on_simplices
from jaxopt_suite.solvers._smoothness import gradient_normalized_smoothness
from jaxopt_suite.solvers._submodular import SubmodularSolution, maximize_submodular

__all__ = [
    "F2SA",
    "BilevelSolution",
    "CertifiedSolution",
    "ConcaveOverModular",
    "F2SAInfo",
    "F2SAState",
    "FisherCurvature",
    "GaussNewtonCurvature",
    "NewtonSolution",
    "O2NCSolution",
    "RegretSolution",
    "SubmodularSolution",
    "WeightedGaussNewtonCurvature",
    "frank_wolfe",
    "gradient_normalized_smoothness",
    "kkt_gap",
    "least_squares_lm",
    "maximize_submodular",
    "minimize_on_simplices",
    "o2nc_minimize",
    "primal_dual_descent",
    "probabilistic_coverage",
    "regularized_newton",
    "solve_bilevel",
    "solve_potential_game",
    "solve_zero_sum_game",
]

"""Solvers for general objectives, on `lax` loops."""

from jaxopt_suite.solvers._f2sa import (
    F2SA,
    BilevelSolution,
    F2SAInfo,
    F2SAState,
    solve_bilevel,
)
from jaxopt_suite.solvers._frank_wolfe._certificate import CertifiedSolution
from jaxopt_suite.solvers._frank_wolfe._descent import primal_dual_descent
from jaxopt_suite.solvers._frank_wolfe._method import frank_wolfe
from jaxopt_suite.solvers._least_squares._method import least_squares_lm
from jaxopt_suite.solvers._newton._curvature import (
    FisherCurvature,
    GaussNewtonCurvature,
    WeightedGaussNewtonCurvature,
)
from jaxopt_suite.solvers._newton._method import NewtonSolution, regularized_newton
from jaxopt_suite.solvers._newton._smoothness import gradient_normalized_smoothness
from jaxopt_suite.solvers._o2nc import O2NCSolution, o2nc_minimize
from jaxopt_suite.solvers._regret_matching import (
    RegretSolution,
    kkt_gap,
    minimize_on_simplices,
    solve_potential_game,
    solve_zero_sum_game,
)
from jaxopt_suite.solvers._submodular._method import (
    SubmodularSolution,
    maximize_submodular,
)
from jaxopt_suite.solvers._submodular._set_functions import (
    ConcaveOverModular,
    probabilistic_coverage,
)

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

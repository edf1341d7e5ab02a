"""Solvers for general objectives, on `lax` loops."""

from jaxopt_suite.solvers._bilevel import BilevelSolution, solve_bilevel
from jaxopt_suite.solvers._f2sa import F2SA, F2SAInfo, F2SAState
from jaxopt_suite.solvers._games import (
    solve_potential_game,
    solve_zero_sum_game,
    spiral_game,
)
from jaxopt_suite.solvers._least_squares import least_squares_lm
from jaxopt_suite.solvers._o2nc import O2NCSolution, o2nc_minimize
from jaxopt_suite.solvers._regret_play import RegretSolution
from jaxopt_suite.solvers._simplices import kkt_gap, minimize_on_simplices

__all__ = [
    "F2SA",
    "BilevelSolution",
    "F2SAInfo",
    "F2SAState",
    "O2NCSolution",
    "RegretSolution",
    "kkt_gap",
    "least_squares_lm",
    "minimize_on_simplices",
    "o2nc_minimize",
    "solve_bilevel",
    "solve_potential_game",
    "solve_zero_sum_game",
    "spiral_game",
]

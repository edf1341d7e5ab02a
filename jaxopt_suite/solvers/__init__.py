"""Solvers for general objectives, on `lax` loops."""

from jaxopt_suite.solvers._least_squares import least_squares_lm
from jaxopt_suite.solvers._o2nc import O2NCSolution, o2nc_minimize

__all__ = ["O2NCSolution", "least_squares_lm", "o2nc_minimize"]

"""Nonlinear programs, optimal control and safety filters, by elastic SQP."""

from jaxopt_suite.control._filter import FilterSolution, safety_filter
from jaxopt_suite.control._integrators import rk4
from jaxopt_suite.control._nlp import NLPSolution, nlp_subproblem, solve_nlp
from jaxopt_suite.control._ocp import OCPSolution, solve_ocp
from jaxopt_suite.control._problem import Plan
from jaxopt_suite.control._receding import cold_start, shift_plan
from jaxopt_suite.control._stage_admm import StageQP

__all__ = [
    "FilterSolution",
    "NLPSolution",
    "OCPSolution",
    "Plan",
    "StageQP",
    "cold_start",
    "nlp_subproblem",
    "rk4",
    "safety_filter",
    "shift_plan",
    "solve_nlp",
    "solve_ocp",
]

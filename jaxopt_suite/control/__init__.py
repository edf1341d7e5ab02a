"""Nonlinear programs, optimal control and safety filters, by elastic SQP."""

from jaxopt_suite.control._filter import FilterSolution, safety_filter
from jaxopt_suite.control._nlp import NLPSolution, nlp_subproblem, solve_nlp
from jaxopt_suite.control._ocp import OCPSolution, Plan, shift_plan, solve_ocp

__all__ = [
    "FilterSolution",
    "NLPSolution",
    "OCPSolution",
    "Plan",
    "nlp_subproblem",
    "safety_filter",
    "shift_plan",
    "solve_nlp",
    "solve_ocp",
]

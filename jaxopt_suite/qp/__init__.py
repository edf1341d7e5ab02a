"""Convex quadratic programs: batched, differentiable, and answered when infeasible."""

from jaxopt_suite.qp._cvxpy import cvxpy_solver
from jaxopt_suite.qp._policy._certificate import (
    Certificate,
    StochasticPolicy,
    pac_bayes_bound,
    train_certified_policy,
)
from jaxopt_suite.qp._policy._network import DeepFlexQP
from jaxopt_suite.qp._policy._training import train_policy
from jaxopt_suite.qp._result import FactoredQP, QPSolution, Violation
from jaxopt_suite.qp._solve import factor_qp, solve_qp

__all__ = [
    "Certificate",
    "DeepFlexQP",
    "FactoredQP",
    "QPSolution",
    "StochasticPolicy",
    "Violation",
    "cvxpy_solver",
    "factor_qp",
    "pac_bayes_bound",
    "solve_qp",
    "train_certified_policy",
    "train_policy",
]

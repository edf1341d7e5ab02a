"""What the packages above may use of the sets, beyond their public names."""

from jaxopt_suite.sets._base import ConvexSet, excess, is_empty
from jaxopt_suite.sets._budgets import BudgetSet
from jaxopt_suite.sets._oracle import in_dtype
from jaxopt_suite.sets._pytrees import (
    check_set,
    exact,
    linear_min,
    refuse_class,
    violation,
)
from jaxopt_suite.sets._simple import Ball, SimpleSet

__all__ = [
    "Ball",
    "BudgetSet",
    "ConvexSet",
    "SimpleSet",
    "check_set",
    "exact",
    "excess",
    "in_dtype",
    "is_empty",
    "linear_min",
    "refuse_class",
    "violation",
]

"""What the packages above may use of the sets, beyond their public names."""

from jaxopt_suite.sets._base import checked_rows, excess, is_empty
from jaxopt_suite.sets._budgets import BudgetSet
from jaxopt_suite.sets._oracle import in_dtype
from jaxopt_suite.sets._pytrees import (
    check_set,
    exact,
    linear_min,
    refuse_class,
    violation,
)
from jaxopt_suite.sets._rows import MOST_DENSE_LENGTH, Kind, kind_of
from jaxopt_suite.sets._simple import SimpleSet

__all__ = [
    "MOST_DENSE_LENGTH",
    "BudgetSet",
    "Kind",
    "SimpleSet",
    "check_set",
    "checked_rows",
    "exact",
    "excess",
    "in_dtype",
    "is_empty",
    "kind_of",
    "linear_min",
    "refuse_class",
    "violation",
]

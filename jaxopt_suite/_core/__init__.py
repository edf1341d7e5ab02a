"""What every method shares: results, argument checks, the loop, derivatives."""

from jaxopt_suite._core import _checks as checks
from jaxopt_suite._core._config import import_extra, show_config
from jaxopt_suite._core._custom_rule import (
    checkpoint,
    keep_rule,
    refuse_derivative,
    stop_gradient,
)
from jaxopt_suite._core._flow import detached, one_at_a_time, repeat, while_loop
from jaxopt_suite._core._implicit import closure_jvp, envelope, implicit_root
from jaxopt_suite._core._linear import linear_solve
from jaxopt_suite._core._loop import RUNNING, Report, first_status, iterate
from jaxopt_suite._core._manifold import Manifold
from jaxopt_suite._core._progress import Progress
from jaxopt_suite._core._solution import History, Solution
from jaxopt_suite._core._status import Status

__all__ = [
    "RUNNING",
    "History",
    "Manifold",
    "Progress",
    "Report",
    "Solution",
    "Status",
    "checkpoint",
    "checks",
    "closure_jvp",
    "detached",
    "envelope",
    "first_status",
    "implicit_root",
    "import_extra",
    "iterate",
    "keep_rule",
    "linear_solve",
    "one_at_a_time",
    "refuse_derivative",
    "repeat",
    "show_config",
    "stop_gradient",
    "while_loop",
]

"""What every method shares: results, argument checks, the driver, derivatives."""

from jaxopt_suite._core import _checks as checks
from jaxopt_suite._core import _settings as settings
from jaxopt_suite._core._autodiff import (
    detached,
    grad,
    jvp,
    linearize,
    per_device,
    refuse_derivative,
    stop_gradient,
    value_and_grad,
    vjp,
)
from jaxopt_suite._core._config import import_extra, show_config
from jaxopt_suite._core._flow import (
    FALSE,
    ZERO,
    anywhere,
    cond,
    do_while,
    fori_loop,
    only_if,
    pure_callback,
    repeat,
    scan,
    while_loop,
)
from jaxopt_suite._core._implicit import closure_jvp, envelope, implicit_root
from jaxopt_suite._core._jit import filter_jit, jit
from jaxopt_suite._core._linear import linear_solve
from jaxopt_suite._core._loop import RUNNING, Report, first_status
from jaxopt_suite._core._manifold import Manifold
from jaxopt_suite._core._method import Method, Optimality, with_derivative_of
from jaxopt_suite._core._problem import Objective, Problem, flatten
from jaxopt_suite._core._progress import Progress
from jaxopt_suite._core._solution import History, Solution
from jaxopt_suite._core._solve import solve
from jaxopt_suite._core._status import Status, is_among, is_valid
from jaxopt_suite._core._stragglers import narrowing_while_loop, rarely, where_needed
from jaxopt_suite._core._workarounds import (
    checkpoint,
    custom_linear_solve,
    keep_rule,
    lapack,
    reduce_together,
    unfused,
)

__all__ = [
    "FALSE",
    "RUNNING",
    "ZERO",
    "History",
    "Manifold",
    "Method",
    "Objective",
    "Optimality",
    "Problem",
    "Progress",
    "Report",
    "Solution",
    "Status",
    "anywhere",
    "checkpoint",
    "checks",
    "closure_jvp",
    "cond",
    "custom_linear_solve",
    "detached",
    "do_while",
    "envelope",
    "filter_jit",
    "first_status",
    "flatten",
    "fori_loop",
    "grad",
    "implicit_root",
    "import_extra",
    "is_among",
    "is_valid",
    "jit",
    "jvp",
    "keep_rule",
    "lapack",
    "linear_solve",
    "linearize",
    "narrowing_while_loop",
    "only_if",
    "per_device",
    "pure_callback",
    "rarely",
    "reduce_together",
    "refuse_derivative",
    "repeat",
    "scan",
    "settings",
    "show_config",
    "solve",
    "stop_gradient",
    "unfused",
    "value_and_grad",
    "vjp",
    "where_needed",
    "while_loop",
    "with_derivative_of",
]

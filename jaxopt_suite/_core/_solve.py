"""The driver that runs every `Method`."""

import dataclasses
import functools
from typing import Any

import equinox as eqx
import jax
import numpy as np

from jaxopt_suite._core import _checks as checks
from jaxopt_suite._core import _settings as settings
from jaxopt_suite._core._autodiff import detached
from jaxopt_suite._core._jit import filter_jit
from jaxopt_suite._core._loop import Report, first_status, iterate
from jaxopt_suite._core._method import Method
from jaxopt_suite._core._problem import Problem
from jaxopt_suite._core._solution import Solution
from jaxopt_suite._core._status import Status

_MOST_STEPS = 2**31 - 1  # as `steps` is an int32
_SHARED = [field.name for field in dataclasses.fields(Solution)]


def solve(
    method: Method,
    problem: Problem,
    init: Any,
    max_steps: Any,
    history: Any,
    progress: Any,
    *,
    check_every: Any = 1,
    stride: int = 1,
) -> Any:
    """Runs a method on a problem, and returns a `method.solution` with derivatives.

    A traced setting that is NaN or out of its range gives `INVALID_INPUT` at step 0.

    Args:
        method: The method.
        problem: Its data.
        init: An earlier solution to go on from, or None.
        max_steps: The step limit.
        history: Whether to record the reports.
        progress: Whether to show a bar.
        check_every: Steps between reports, for steps much cheaper than a report.
        stride: How many steps each call of `method.step` takes.
    """
    if init is not None:
        kind = method.resumes
        checks.instance("init", init, kind, f"an earlier {kind.__name__}")
    limit = checks.count("max_steps", max_steps)
    options = {
        "max_steps": min(limit, _MOST_STEPS),
        "history": checks.flag("history", history),
        "progress": checks.flag("progress", progress),
        "check_every": checks.count("check_every", check_every, 1),
    }
    if history:
        checks.in_range("With a history, max_steps", limit, 0, _MOST_STEPS)
    elif limit and not progress:
        # No shape depends on it, so a new limit need not compile again.
        options["max_steps"] = np.array(options["max_steps"], np.int32)
    method = settings.in_dtype(method, problem.dtype)
    # An accelerator would round the operands of the products in the user's functions,
    # and the test would then pass at the optimum of the rounded data.
    with jax.default_matmul_precision("highest"):
        return _solve(method, problem, init, stride=stride, **options)


@filter_jit
def _solve(method: Method, problem: Problem, init: Any, **options: Any) -> Solution:
    refusal = method.refusal(problem)
    found, state, fields = detached(
        lambda: problem.run(functools.partial(_run, **options), method, init),
        looped=method.looped and not options["progress"],  # a batch shows one bar
        refusal=refusal,
    )
    fields = {name: getattr(found, name) for name in _SHARED} | fields
    if refusal is None:
        found = method.solution(**fields | {"x": found.x})
        fields |= method.differentiate(problem, found, state)
    return method.solution(**fields | {"x": problem.whole(fields["x"])})


def _run(
    method: Method, problem: Problem, init: Any, **options: Any
) -> tuple[Solution, Any, dict[str, Any]]:
    """Returns the loop's result, its last state, and the method's own fields."""
    init = jax.tree.map(
        lambda x: x.astype(problem.dtype) if eqx.is_inexact_array(x) else x, init
    )
    problem, x = problem.start(init)
    prepared, invalid = method.prepare(problem, x), settings.invalid(method)

    def report(state: Any) -> Report:
        own = method.report(prepared, state)
        status = first_status((invalid, Status.INVALID_INPUT), (True, own.status))
        return own._replace(status=status)

    found, state = iterate(
        functools.partial(method.step, prepared),
        report,
        method.init(prepared, x, init),
        name=method.name,
        best_by=method.best_by,
        **options,
    )
    state = method.finish(prepared, found, state)
    return found, state, method.fields(prepared, found, state)

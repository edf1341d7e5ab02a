"""The loop of the driver: stopping, best iterate, history and progress."""

import functools
from collections.abc import Callable
from typing import Any, Literal, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, PyTree

from jaxopt_suite._core._flow import repeat
from jaxopt_suite._core._progress import Progress
from jaxopt_suite._core._solution import History, Solution
from jaxopt_suite._core._status import Status
from jaxopt_suite._core._stragglers import regrouping_while_loop

State = TypeVar("State")

# The status of a loop that should go on. It never reaches a user.
RUNNING = -1


class Report(NamedTuple):
    """What a solver says of one iterate.

    Attributes:
        x: What to return if this is the iterate chosen.
        value: The objective at `x`.
        residual: The measure of optimality, computed at `x` itself.
        converged: Whether the optimality test passes, which alone ends the loop as
            `SOLVED`. None for a method with no such test.
        status: `RUNNING`, or the solver's own reason to stop.
    """

    x: PyTree[Array]
    value: Array
    residual: Array
    converged: ArrayLike | None = None
    status: ArrayLike = RUNNING


class _Best(NamedTuple):
    x: PyTree[Array]
    value: Array
    residual: Array


class _Carry(NamedTuple):
    state: Any
    best: _Best
    status: Array
    steps: Array
    history: History | None


def first_status(*cases: tuple[ArrayLike, ArrayLike]) -> Array:
    """Returns the status of the first `(condition, status)` to hold, or `RUNNING`."""
    status = jnp.int32(RUNNING)
    for condition, code in reversed(cases):
        status = jnp.where(condition, jnp.asarray(code, jnp.int32), status)
    return status


def _judge(report: Report) -> tuple[Array, Array]:
    """Returns the status that an iterate calls for, and whether it is finite."""
    leaves = jax.tree.leaves((report.x, report.value, report.residual))
    finite = functools.reduce(jnp.logical_and, (jnp.isfinite(x).all() for x in leaves))
    solved = report.converged is not None and report.converged
    own = jnp.asarray(report.status, jnp.int32)
    status = first_status(
        # A short step at a solution is no stall; any other reason of the solver's own
        # outranks the test, as a maximum passes it too.
        ((own != RUNNING) & (own != Status.STALLED), own),
        (~finite, Status.NON_FINITE),
        (solved, Status.SOLVED),
        (True, own),
    )
    return status, finite


def iterate(
    step_fn: Callable[[State], State],
    report_fn: Callable[[State], Report],
    state: State,
    *,
    max_steps: Any,
    name: str,
    best_by: Literal["residual", "value", "last"] = "residual",
    check_every: int = 1,
    stride: int = 1,
    history: bool = False,
    progress: bool = False,
) -> tuple[Solution, State]:
    """Runs `state = step_fn(state)` until a report, or the step limit, says to stop.

    The start is reported too, so a solved or broken one takes no step. The loop is not
    differentiable.

    Args:
        step_fn: One step of the method.
        report_fn: Describes the iterate in a state.
        state: The first state, a pytree of arrays.
        max_steps: Reaching it gives `MAX_STEPS`, or `FINISHED` for a method whose
            reports have no test. With a history or a bar it is static.
        name: The progress bar's label.
        best_by: Unless it is `SOLVED`, the finite iterate with the least of this is
            returned, or the last finite one.
        check_every: Steps between reports, for steps much cheaper than a report.
        stride: How many steps each call of `step_fn` takes.
        history: Whether to record the reports. Each fills the entries of the steps
            that led to it.
        progress: Whether to show a bar.

    Returns:
        The solution, and the last state.
    """
    first = report_fn(state)
    period = check_every * stride
    bar = Progress(name, max_steps, stride=period) if progress else None

    def advance(carry: _Carry) -> _Carry:
        steps = jnp.minimum(carry.steps + period, max_steps)
        if check_every == 1:
            state = step_fn(carry.state)
        else:
            state = repeat(steps - carry.steps, step_fn, carry.state)
        report = report_fn(state)
        status, finite = _judge(report)
        found = _Best(report.x, report.value, report.residual)
        lower = best_by == "last" or (
            getattr(found, best_by) <= getattr(carry.best, best_by)
        )
        better = (status == Status.SOLVED) | finite & lower
        best = jax.tree.map(functools.partial(jnp.where, better), found, carry.best)
        trace = carry.history
        if trace is not None:
            entries = carry.steps + jnp.arange(period, dtype=jnp.int32)
            trace = History(
                trace.value.at[entries].set(report.value, mode="drop"),
                trace.residual.at[entries].set(report.residual, mode="drop"),
            )
        if bar:
            bar.update(steps, best.value)
        return _Carry(state, best, status, steps, trace)

    best, trace = _Best(first.x, first.value, first.residual), None
    if history:
        blanks = (
            jnp.full(max_steps, jnp.nan, x.dtype) for x in (best.value, best.residual)
        )
        trace = History(*blanks)
    carry = _Carry(state, best, _judge(first)[0], jnp.int32(0), trace)
    if not isinstance(max_steps, int) or max_steps > 0:
        carry = regrouping_while_loop(
            lambda carry: (carry.status == RUNNING) & (carry.steps < max_steps),
            advance,
            carry,
        )
    x, value, residual = carry.best
    if bar:
        bar.close(carry.steps, value)
    at_limit = Status.FINISHED if first.converged is None else Status.MAX_STEPS
    status = first_status((carry.status == RUNNING, at_limit), (True, carry.status))
    return Solution(x, value, status, carry.steps, residual, carry.history), carry.state

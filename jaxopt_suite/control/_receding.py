"""The start of each solve in a closed loop: `cold_start` and `shift_plan`."""

import dataclasses
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp

from jaxopt_suite._core import Status, checks
from jaxopt_suite.control._filter import FilterSolution
from jaxopt_suite.control._ocp import OCPSolution
from jaxopt_suite.control._problem import COLD, shifted, shifted_rows


def cold_start(fn: Callable[..., Any], *args: Any) -> Any:
    """Returns a stand-in for `init=None` or `previous=None`, shaped like a result.

    A `jax.lax.scan` needs its first carry in the form of the later ones, and your own
    `jax.jit` would compile once for None and again for a result. The stand-in gives
    the same solve as None does.

    Args:
        fn: Returns the result of `solve_ocp` or `safety_filter`. It is traced, and
            neither compiled nor run.
        *args: Its arguments, with None for the start.

    Examples:
        >>> import jax.numpy as jnp
        >>> from jaxopt_suite import control
        >>> def mpc(x, init):
        ...     dynamics, cost = lambda x, u, t: x + u, lambda x, u, t: x @ x + u @ u
        ...     guess = jnp.zeros((3, 1))
        ...     return control.solve_ocp(dynamics, cost, x, guess, init=init)
        >>> control.cold_start(mpc, jnp.ones(1), None).x.inputs.shape
        (3, 1)
    """
    checks.function("fn", fn)
    shapes = eqx.filter_eval_shape(fn, *args)
    expected = "that of solve_ocp or safety_filter"
    checks.instance("The result of fn", shapes, OCPSolution | FilterSolution, expected)
    zeros = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), shapes)
    status, steps = (
        jnp.full(zeros.steps.shape, x, jnp.int32)
        for x in (Status.MAX_STEPS.value, COLD)
    )
    return dataclasses.replace(zeros, status=status, steps=steps)


def shift_plan(solution: OCPSolution) -> OCPSolution:
    """Moves a solution one step on, as the `init` of a receding horizon's next solve.

    The first stage is dropped and the last repeated, in the plan, the multipliers and
    the violation. The status and the value stay those of the solve.

    Args:
        solution: One result of `solve_ocp`. For a batch, use `jax.vmap`.

    Examples:
        >>> import jax.numpy as jnp
        >>> from jaxopt_suite import control
        >>> dynamics, cost = lambda x, u, t: x + u, lambda x, u, t: x @ x + u @ u / 9
        >>> x, guess = jnp.array([3.0]), jnp.zeros((3, 1))
        >>> found = control.solve_ocp(dynamics, cost, x, guess, lb=-1)
        >>> print(found.x.states[1:3, 0].round(2))
        [2. 1.]
        >>> init = control.shift_plan(found)  # for the solve from the state 2
        >>> print(init.x.states[:2, 0].round(2))
        [2. 1.]
    """
    checks.instance("solution", solution, OCPSolution, "a result of solve_ocp")
    because = "(for a batch, use jax.vmap)"
    checks.shape("solution.x.inputs", solution.x.inputs, "T", "inputs", because=because)
    return dataclasses.replace(
        solution,
        x=jax.tree.map(shifted, solution.x),
        multipliers=shifted_rows(solution.multipliers),
        violation=shifted_rows(solution.violation),
    )

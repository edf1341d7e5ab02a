"""`solve_ocp` and `shift_plan`."""

import dataclasses
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, Int

from jaxopt_suite._core import Solution, checks
from jaxopt_suite.control import _arguments, _plans, _solve, _stage_qp, _stages
from jaxopt_suite.control._plans import Function, Plan
from jaxopt_suite.control._stages import Rows


class OCPSolution(Solution):
    """A `Solution` whose `x` is a `Plan`.

    Attributes:
        multipliers: A named tuple with those of each kind of constraint: `dynamics`
            (T, states), which are the costates, `ineq` and `state_ineq` (T, rows),
            `terminal_ineq`, `terminal_eq`, and `box` (T, inputs).
        violation: How far each constraint is broken, or 0 within the tolerance, in the
            same form. It has no derivative.
        qp_steps: The steps of all the QPs together.
    """

    multipliers: Rows
    violation: Rows
    qp_steps: Int[Array, "*batch"]


def solve_ocp(
    dynamics_fn: Function,
    cost_fn: Function,
    x0: ArrayLike,
    inputs: ArrayLike,
    *,
    terminal_cost_fn: Function | None = None,
    ineq_fn: Function | None = None,
    state_ineq_fn: Function | None = None,
    terminal_ineq_fn: Function | None = None,
    terminal_eq_fn: Function | None = None,
    lb: ArrayLike | None = None,
    ub: ArrayLike | None = None,
    states: ArrayLike | None = None,
    args: tuple[Any, ...] = (),
    init: OCPSolution | None = None,
    rtol: ArrayLike | None = None,
    atol: ArrayLike | None = None,
    max_steps: int = 200,
    history: bool = False,
    progress: bool = False,
) -> OCPSolution:
    """Finds a locally optimal trajectory, by multiple shooting.

    Minimizes the sum of `cost_fn(x[t], u[t], t)` over t < T, plus
    `terminal_cost_fn(x[T])`, subject to `x[t + 1] = dynamics_fn(x[t], u[t], t)` and the
    constraints. It is the SQP of `solve_nlp`, after "Deep FlexQP: Accelerated Nonlinear
    Programming via Deep Unfolding", with the same statuses. Its linear algebra is block
    tridiagonal, so a step takes time linear in T. The start need not obey the dynamics
    or the constraints.

    A solved plan, its multipliers and its value have implicit derivatives in `x0`,
    `args`, the bounds and what the functions close over. Those of the plan and the
    multipliers take a dense solve.

    Args:
        dynamics_fn: Returns the next state. Called as `dynamics_fn(x, u, t, *args)`,
            where t is a traced integer that can index a reference.
        cost_fn: Returns the cost of a step. Called likewise.
        x0: The initial state, a vector.
        inputs: A guess of the inputs, (T, inputs). It sets the horizon.
        terminal_cost_fn: Returns the last state's cost. Called with `(x, *args)`.
        ineq_fn: Returns arrays that must not be positive, for t = 0 to T - 1. Called
            with `(x, u, t, *args)`.
        state_ineq_fn: The same for the states alone, for t = 1 to T, so that x0 cannot
            make the problem infeasible. Called with `(x, t, *args)`.
        terminal_ineq_fn: The same for the last state. Called with `(x, *args)`.
        terminal_eq_fn: Returns arrays that must be 0. Called likewise.
        lb: Lower bounds on the inputs, which broadcast to (T, inputs). They always
            hold.
        ub: Upper bounds, likewise.
        states: A guess of the states, (T + 1, states), such as a straight line to the
            goal. By default the inputs' rollout, which suits only stable dynamics.
        args: Further arguments of all the functions.
        init: An earlier solution, whose plan and multipliers replace the guesses. For a
            receding horizon pass it through `shift_plan`.
        rtol: As for `solve_nlp`: by default 1e-8, or 1e-4 in float32.
        atol: An absolute tolerance, added to the relative one. By default 0.
        max_steps: The limit on the steps. The plan is then the last iterate.
        history: Whether to record the objective and the residual.
        progress: Whether to show a bar.

    Returns:
        An `OCPSolution`.

    Examples:
        >>> import jax.numpy as jnp
        >>> from jaxopt_suite import control
        >>> found = control.solve_ocp(
        ...     lambda x, u, t: x + jnp.sin(u),
        ...     lambda x, u, t: u @ u,
        ...     jnp.zeros(1),
        ...     jnp.zeros((4, 1)),
        ...     terminal_eq_fn=lambda x: x - 2,
        ... )
        >>> print(found.success, *(f"{x:.2f}" for x in found.x.states[:, 0]))
        True 0.00 0.50 1.00 1.50 2.00
    """
    fns = {
        "terminal_cost_fn": terminal_cost_fn,
        "ineq_fn": ineq_fn,
        "state_ineq_fn": state_ineq_fn,
        "terminal_ineq_fn": terminal_ineq_fn,
        "terminal_eq_fn": terminal_eq_fn,
    }
    required = {"dynamics_fn": dynamics_fn, "cost_fn": cost_fn}
    _arguments.functions(required, fns)
    x0, inputs = _arguments.vector("x0", x0), checks.real_array("inputs", inputs)
    checks.shape("inputs", inputs, "T", "inputs")
    if inputs.size == 0:
        raise ValueError(f"inputs must not be empty, got shape {inputs.shape}.")
    if states is not None:
        states = checks.real_array("states", states)
        because = "to match inputs and x0"
        checks.shape("states", states, len(inputs) + 1, len(x0), because=because)
    if init is not None:
        checks.instance("init", init, OCPSolution, "an earlier result of solve_ocp")
    return _solve_ocp(
        _stage_qp.solve,
        required | fns,
        checks.arguments(args),
        x0,
        states,
        inputs,
        _arguments.input_bounds(lb, ub, inputs.shape),
        init and (init.x, init.multipliers, init.status),
        *_solve.tolerances(rtol, atol, checks.float_dtype(x0, inputs)),
        **checks.loop_options(max_steps, history, progress),
    )


@eqx.filter_jit
def _solve_ocp(
    solve_fn: Function,
    given: dict[str, Any],
    args: tuple[Any, ...],
    x0: Array,
    states: Array | None,
    inputs: Array,
    bounds: tuple[Array, Array] | None,
    init: Any,
    rtol: Array,
    atol: Array,
    **options: Any,
) -> OCPSolution:
    x0, inputs = x0.astype(rtol.dtype), inputs.astype(rtol.dtype)
    fns = _plans.bind(given, args, x0)
    model, layout, y = _plans.prepare(fns, x0, inputs, bounds, init, solve_fn)
    guess = inputs
    if init is not None:
        states, guess = init[0]
    if states is None:
        inside = jnp.clip(inputs, *_plans.full_bounds(bounds, inputs.shape, x0.dtype))
        states = _plans.rollout(fns, x0, lambda x, t: inside[t], len(inputs)).states
    x = _stages.pack(states, guess).astype(x0.dtype)
    found, result = _solve.solve(model, x, y, rtol, atol, name="solve_ocp", **options)
    return OCPSolution(
        Plan(*_stages.unpack(layout, x0, found.x)),
        found.value,
        found.status,
        found.steps,
        found.residual,
        found.history,
        layout.unflatten(result.y),
        layout.unflatten(result.violation),
        result.qp_steps,
    )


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
        >>> x, guess, last = jnp.array([3.0]), jnp.zeros((5, 1)), None
        >>> for _ in range(2):
        ...     found = control.solve_ocp(dynamics, cost, x, guess, lb=-1, init=last)
        ...     x, last = x + found.x.inputs[0], control.shift_plan(found)
        >>> print(f"{x[0]:.2f}")
        1.00
    """
    checks.instance("solution", solution, OCPSolution, "a result of solve_ocp")
    because = "(for a batch, use jax.vmap)"
    checks.shape("solution.x.inputs", solution.x.inputs, "T", "inputs", because=because)
    return dataclasses.replace(
        solution,
        x=jax.tree.map(_plans.shifted, solution.x),
        multipliers=_plans.shifted_rows(solution.multipliers),
        violation=_plans.shifted_rows(solution.violation),
    )

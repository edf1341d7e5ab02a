"""`solve_ocp` and `shift_plan`."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike
from jaxtyping import Array, Float, Int

from jaxopt_suite._core import Solution, checks
from jaxopt_suite._kernels import vary_like
from jaxopt_suite.control import _arguments, _solve, _sqp, _stage_qp, _stages
from jaxopt_suite.control._model import Model
from jaxopt_suite.control._stages import Functions, Rows

Function = Callable[..., Any]


class Plan(NamedTuple):
    """A trajectory over T steps.

    Attributes:
        states: (T + 1, states), from the initial state on.
        inputs: (T, inputs).
    """

    states: Float[Array, "*batch stages states"]
    inputs: Float[Array, "*batch steps inputs"]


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
    x0, inputs = vector("x0", x0), checks.real_array("inputs", inputs)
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
        Plan(states, inputs),  # pyright: ignore[reportArgumentType]
        input_bounds(lb, ub, inputs.shape),
        init and (init.x, init.multipliers, init.status),
        *_solve.tolerances(rtol, atol, checks.float_dtype(x0, inputs)),
        **_solve.options(max_steps, history, progress),
    )


def vector(name: str, value: Any) -> Array:
    """Accepts a vector that is not empty."""
    array = checks.real_array(name, value)
    if array.ndim != 1 or array.size == 0:
        raise ValueError(
            f"{name} must be a vector that is not empty, got shape {array.shape}. For "
            "a batch, use jax.vmap."
        )
    return array


def input_bounds(
    lb: Any, ub: Any, shape: tuple[int, ...]
) -> tuple[Array, Array] | None:
    """Checks the bounds on the inputs. Returns None if there are none."""
    if lb is None and ub is None:
        return None
    return (
        _arguments.bound("lb", lb, shape, -jnp.inf),
        _arguments.bound("ub", ub, shape, jnp.inf),
    )


def bind(fns: dict[str, Any], args: tuple[Any, ...], x0: Array) -> Functions:
    """Binds `args` to the functions by name, and checks what they return."""

    def shaped(name: str, *shape: int) -> Function:
        return _arguments.shaped_fn(name, fns.get(name), args, x0.dtype, *shape)

    def rows(name: str) -> Function:
        return _arguments.rows_fn(name, fns.get(name), args, x0.dtype)

    return Functions(
        shaped("dynamics_fn", len(x0)),
        shaped("cost_fn"),
        rows("ineq_fn"),
        rows("state_ineq_fn"),
        shaped("terminal_cost_fn"),
        rows("terminal_ineq_fn"),
        rows("terminal_eq_fn"),
    )


def full_bounds(bounds: Any, shape: tuple[int, ...], dtype: Any) -> tuple[Array, Array]:
    """Returns the bounds of every input."""
    lb, ub = (jnp.asarray(x, dtype) for x in bounds or (-jnp.inf, jnp.inf))
    return jnp.broadcast_to(lb, shape), jnp.broadcast_to(ub, shape)


def rollout(fns: Functions, x0: Array, input_fn: Function, horizon: int) -> Plan:
    """Returns the plan that `input_fn(x, t)` leads to."""

    def step(x: Array, t: Array) -> tuple[Array, Plan]:
        u = input_fn(x, t)
        following = fns.dynamics(x, u, t)
        return vary_like(following, x), Plan(following, u)

    clock = jnp.arange(horizon, dtype=jnp.int32)
    _, plan = lax.scan(step, vary_like(x0, step(x0, clock[0])), clock)
    return Plan(jnp.concatenate([x0[None], plan.states]), plan.inputs)


def prepare(
    fns: Functions,
    x0: Array,
    inputs: Array,
    bounds: Any,
    init: Any,
    solve_fn: Function,
    init_name: str = "init",
) -> tuple[Model, _stages.Layout, Array]:
    """Returns the model, its layout and the first multipliers, and checks `init`."""
    dtype = x0.dtype
    layout = _stages.layout_of(fns, x0, inputs, box=bounds is not None)
    bounds = full_bounds(bounds, inputs.shape, dtype)
    model = _stages.stage_model(fns, layout, x0, bounds, solve_fn)
    if init is None:
        return model, layout, jnp.zeros_like(model.lower)
    plan, multipliers, status = init
    because = "to match this problem"
    checks.shape("init.x.inputs", plan.inputs, *inputs.shape, because=because)
    checks.shape("init.x.states", plan.states, "T + 1", len(x0), because=because)
    for name, y, shape in zip(Rows._fields, multipliers, layout.shapes, strict=True):
        checks.shape(f"{init_name}.multipliers.{name}", y, *shape, because=because)
    y = layout.flatten(multipliers, 0, dtype)
    return model, layout, _sqp.warm_multipliers(model, y, status)


@eqx.filter_jit
def _solve_ocp(
    solve_fn: Function,
    given: dict[str, Any],
    args: tuple[Any, ...],
    x0: Array,
    guess: Plan,
    bounds: tuple[Array, Array] | None,
    init: Any,
    rtol: Array,
    atol: Array,
    **options: Any,
) -> OCPSolution:
    x0, inputs = x0.astype(rtol.dtype), guess.inputs.astype(rtol.dtype)
    fns = bind(given, args, x0)
    model, layout, y = prepare(fns, x0, inputs, bounds, init, solve_fn)
    if init is not None:
        guess = init[0]
    elif guess.states is None:
        inside = jnp.clip(inputs, *full_bounds(bounds, inputs.shape, x0.dtype))
        guess = Plan(
            rollout(fns, x0, lambda x, t: inside[t], len(inputs)).states, inputs
        )
    x = _stages.pack(*guess).astype(x0.dtype)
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


def shifted(x: Array) -> Array:
    """Drops the first stage and repeats the last."""
    return jnp.concatenate([x[1:], x[-1:]])


def shifted_rows(rows: Rows) -> Rows:
    """Shifts all but the terminal rows."""
    return Rows(*(shifted(x) if x.ndim == 2 else x for x in rows))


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
        x=jax.tree.map(shifted, solution.x),
        multipliers=shifted_rows(solution.multipliers),
        violation=shifted_rows(solution.violation),
    )

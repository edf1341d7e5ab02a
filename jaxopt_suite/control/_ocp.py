"""`solve_ocp` and `shift_plan`."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, Float, Int

from jaxopt_suite._core import Problem, Solution, checks, scan, solve
from jaxopt_suite.control import _arguments, _stage_qp, _stages
from jaxopt_suite.control._sqp._model import Model
from jaxopt_suite.control._sqp._solver import SQP, warm_multipliers
from jaxopt_suite.control._stages import Functions, Layout, Rows

Function = Callable[..., Any]
MATCH = "to match this problem"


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
        violation: How far each constraint is violated, or 0 within the tolerance, in
            the same form. It has no derivative.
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
    checks.function("cost_fn", cost_fn)
    fns = {
        "dynamics_fn": dynamics_fn,
        "cost_fn": cost_fn,
        "terminal_cost_fn": terminal_cost_fn,
        "ineq_fn": ineq_fn,
        "state_ineq_fn": state_ineq_fn,
        "terminal_ineq_fn": terminal_ineq_fn,
        "terminal_eq_fn": terminal_eq_fn,
    }
    x0 = _arguments.vector("x0", x0)
    inputs = checks.shaped("inputs", inputs, "T", "inputs")
    if inputs.size == 0:
        raise ValueError(f"inputs must not be empty, got shape {inputs.shape}.")
    if states is not None:
        shape, because = (len(inputs) + 1, len(x0)), "to match inputs and x0"
        states = checks.shaped("states", states, *shape, because=because)
    problem = ControlProblem(fns, args, x0, inputs, len(inputs), lb, ub, states)
    return solve(_StageSQP(rtol, atol), problem, init, max_steps, history, progress)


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


def shifted(x: Array) -> Array:
    """Drops the first stage and repeats the last."""
    return jnp.concatenate([x[1:], x[-1:]])


def shifted_rows(rows: Rows) -> Rows:
    """Shifts all but the terminal rows."""
    return Rows(*(shifted(x) if x.ndim == 2 else x for x in rows))


class _StageSQP(SQP):
    name, solution, resumes = "solve_ocp", OCPSolution, OCPSolution


class ControlProblem(Problem):
    """The arguments of `solve_ocp`, on which `safety_filter` builds.

    Attributes:
        fns: The user's functions, by the names of their arguments.
        u: The guess of the inputs, or the one that a filter is asked for.
        states: The guess of the states, if any.
        solve_fn: Solves a step's QP.
    """

    fns: dict[str, Any]
    args: tuple[Any, ...]
    x0: Array
    u: Array
    states: Array | None
    horizon: int
    bounds: tuple[Array, Array] | None
    solve_fn: Function

    def __init__(
        self,
        fns: Any,
        args: Any,
        x0: Array,
        u: Array,
        horizon: int,
        lb: Any,
        ub: Any,
        states: Array | None = None,
    ) -> None:
        checks.function("dynamics_fn", fns["dynamics_fn"])
        self.fns = {
            name: checks.optional_function(name, fn) for name, fn in fns.items()
        }
        self.args, self.horizon, self.states = checks.arguments(args), horizon, states
        self.x0, self.u = (jnp.asarray(a, checks.float_dtype(x0, u)) for a in (x0, u))
        self.bounds, self.solve_fn = None, _stage_qp.solve
        if lb is not None or ub is not None:
            self.bounds = (
                _arguments.bound("lb", lb, self.shape, -jnp.inf),
                _arguments.bound("ub", ub, self.shape, jnp.inf),
            )

    @property
    def dtype(self) -> Any:
        return self.x0.dtype

    @property
    def shape(self) -> tuple[int, int]:
        """That of a plan's inputs."""
        return self.horizon, self.u.shape[-1]

    def input_bounds(self) -> tuple[Array, Array]:
        """Returns the bounds of every input."""
        lb, ub = (
            jnp.asarray(x, self.dtype) for x in self.bounds or (-jnp.inf, jnp.inf)
        )
        return jnp.broadcast_to(lb, self.shape), jnp.broadcast_to(ub, self.shape)

    def shaped_fn(self, name: str, *shape: int) -> Function:
        """Binds `args` to a function that returns one array."""
        fn = self.fns.get(name)
        return _arguments.shaped_fn(name, fn, self.args, self.dtype, *shape)

    def functions(self) -> Functions:
        """Binds `args` to all the functions."""

        def rows(name: str) -> Function:
            return _arguments.rows_fn(name, self.fns[name], self.args, self.dtype)

        return Functions(
            dynamics=self.shaped_fn("dynamics_fn", len(self.x0)),
            cost=self.shaped_fn("cost_fn"),
            ineq=rows("ineq_fn"),
            state_ineq=rows("state_ineq_fn"),
            terminal_cost=self.shaped_fn("terminal_cost_fn"),
            terminal_ineq=rows("terminal_ineq_fn"),
            terminal_eq=rows("terminal_eq_fn"),
        )

    def layout(self) -> Layout:
        """Counts the rows."""
        fns, (horizon, inputs) = self.functions(), self.shape

        def rows(x: Array, u: Array) -> tuple[Array, ...]:
            t = jnp.int32(0)
            terminal = fns.terminal_ineq(x), fns.terminal_eq(x)
            return fns.ineq(x, u, t), fns.state_ineq(x, t), *terminal

        u = jax.ShapeDtypeStruct((inputs,), self.dtype)
        counts = (x.size for x in jax.eval_shape(rows, self.x0, u))
        box = 0 if self.bounds is None else inputs
        return Layout._make((horizon, len(self.x0), inputs, *counts, box))

    def model(self) -> Model:
        """Returns the problem as the SQP sees it."""
        given = self.functions(), self.layout(), self.x0, self.input_bounds()
        return _stages.stage_model(*given, self.solve_fn)

    def rollout(self, input_fn: Function) -> Plan:
        """Returns the plan that `input_fn(x, t)` leads to."""
        dynamics_fn = self.shaped_fn("dynamics_fn", len(self.x0))

        def step(x: Array, t: Array) -> tuple[Array, Plan]:
            u = input_fn(x, t)
            following = dynamics_fn(x, u, t)
            return following, Plan(following, u)

        _, plan = scan(step, self.x0, jnp.arange(self.horizon, dtype=jnp.int32))
        return Plan(jnp.concatenate([self.x0[None], plan.states]), plan.inputs)

    def multipliers(self, name: str, rows: Rows, status: Array) -> Array:
        """Checks an earlier solve's multipliers, and returns those to start from."""
        layout = self.layout()
        for kind, y, shape in zip(Rows._fields, rows, layout.shapes, strict=True):
            checks.shape(f"{name}.multipliers.{kind}", y, *shape, because=MATCH)
        return warm_multipliers(layout.flatten(rows, 0, self.dtype), status)

    def start(self, init: Any) -> tuple[Self, Any]:
        if init is not None:
            checks.shape("init.x.inputs", init.x.inputs, *self.shape, because=MATCH)
            checks.shape(
                "init.x.states", init.x.states, "T + 1", len(self.x0), because=MATCH
            )
            y = self.multipliers("init", init.multipliers, init.status)
            return self, (_stages.pack(*init.x), y)
        states = self.states
        if states is None:
            inside = jnp.clip(self.u, *self.input_bounds())
            states = self.rollout(lambda x, t: inside[t]).states
        return self, (_stages.pack(states.astype(self.dtype), self.u), None)

    def whole(self, x: Array) -> Any:
        states, inputs = jnp.split(x.reshape(self.horizon + 1, -1), [len(self.x0)], 1)
        return Plan(states.at[0].set(self.x0), inputs[:-1])

"""`solve_ocp`."""

from collections.abc import Callable, Mapping
from typing import Any

import equinox as eqx
import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, Int

from jaxopt_suite import qp
from jaxopt_suite._core import Solution, checks, solve
from jaxopt_suite._kernels import Backend
from jaxopt_suite.control import _arguments
from jaxopt_suite.control._linear_quadratic import is_linear_quadratic, solve_directly
from jaxopt_suite.control._problem import ControlProblem, Function, QPOptions
from jaxopt_suite.control._rates import RateProblem
from jaxopt_suite.control._sqp._solver import SQP
from jaxopt_suite.control._stage_admm import StageQP
from jaxopt_suite.control._stage_algebra import is_native
from jaxopt_suite.control._stages import AnyRows

_MAX_STEPS = 200


class OCPSolution(Solution):
    """A `Solution` whose `x` is a `Plan`.

    Attributes:
        multipliers: A named tuple with those of each kind of constraint: `dynamics`
            (T, states), which are the costates, `ineq` and `state_ineq` (T, rows),
            `terminal_ineq`, `terminal_eq`, `box` (T, inputs) and, if the states have
            bounds, `state_box` (T, states).
        violation: How far each constraint is violated, or 0 within the tolerance, in
            the same form. It has no derivative.
        qp_steps: The steps of all the QPs together.
        subproblem: Only with a `sample_key`: a `StageQP`.
    """

    multipliers: AnyRows
    violation: AnyRows
    qp_steps: Int[Array, "*batch"]


class SampledOCPSolution(OCPSolution):
    """A type of its own, as orbax restores no result into one with a further field."""

    subproblem: StageQP


def solve_ocp(
    dynamics_fn: Function,
    cost_fn: Function,
    x0: ArrayLike,
    inputs: ArrayLike,
    *,
    terminal_cost_fn: Function | None = None,
    rate_cost_fn: Function | None = None,
    last_input: ArrayLike | None = None,
    ineq_fn: Function | None = None,
    state_ineq_fn: Function | None = None,
    terminal_ineq_fn: Function | None = None,
    terminal_eq_fn: Function | None = None,
    lb: ArrayLike | None = None,
    ub: ArrayLike | None = None,
    state_lb: ArrayLike | None = None,
    state_ub: ArrayLike | None = None,
    penalty: ArrayLike | Mapping[str, ArrayLike | None] | None = None,
    states: ArrayLike | None = None,
    args: tuple[Any, ...] = (),
    init: OCPSolution | None = None,
    policy: qp.DeepFlexQP | None = None,
    max_qp_steps: int | None = None,
    sample_key: Array | None = None,
    backend: Backend = "auto",
    rtol: ArrayLike | None = None,
    atol: ArrayLike | None = None,
    max_steps: int = _MAX_STEPS,
    num_steps: int | None = None,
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

    If the costs are convex quadratics and all other functions are linear, one step
    solves the problem: a sparse QP, at the default tolerance of `qp.solve_qp`. That
    needs the CPU kernel, and neither a `policy` nor a `sample_key`.

    A solved plan, its multipliers and its value have implicit derivatives in `x0`,
    `args`, the bounds, the penalties and what the functions close over. They take time
    and memory linear in T.

    Args:
        dynamics_fn: Returns the next state. Called as `dynamics_fn(x, u, t, *args)`,
            where t is a traced integer that can index a reference. For
            differential equations, see `rk4`.
        cost_fn: Returns the cost of a step. Called likewise.
        x0: The initial state, a vector.
        inputs: A guess of the inputs, (T, inputs). It sets the horizon.
        terminal_cost_fn: Returns the last state's cost. Called with `(x, *args)`.
        rate_cost_fn: Returns the cost of a change of input. Called with
            `(u[t] - u[t - 1], t, *args)`.
        last_input: The input that was applied last, for the change at t = 0. Without it
            that change costs nothing.
        ineq_fn: Returns arrays that must not be positive, for t = 0 to T - 1. Called
            with `(x, u, t, *args)`.
        state_ineq_fn: The same for the states alone, for t = 1 to T, so that x0 cannot
            make the problem infeasible. Called with `(x, t, *args)`.
        terminal_ineq_fn: The same for the last state. Called with `(x, *args)`.
        terminal_eq_fn: Returns arrays that must be 0. Called likewise.
        lb: Lower bounds on the inputs, which broadcast to (T, inputs). They always
            hold.
        ub: Upper bounds, likewise.
        state_lb: Lower bounds on the states at t = 1 to T, which broadcast to
            (T, states). -inf means none. Iterates may violate them, so the functions
            must be defined beyond.
        state_ub: Upper bounds, likewise.
        penalty: Makes constraints soft, at this cost for each unit of violation in each
            step. That optimum is `SOLVED`, `value` includes the cost, and `violation`
            shows what gave way. One number for all, or a dict with any of "ineq",
            "state_ineq", "state_box", "terminal_ineq" and "terminal_eq", whose values
            broadcast like their multipliers. What is None, inf or left out is hard, as
            the dynamics and the inputs' bounds always are.
        states: A guess of the states, (T + 1, states), such as a straight line to the
            goal. By default the inputs' rollout, which suits only stable dynamics.
        args: Further arguments of all the functions.
        init: An earlier solution, whose plan and multipliers replace the guesses. For a
            receding horizon pass it through `shift_plan`, and see `cold_start`.
        policy: Solves the QPs by the ADMM with this learned policy, in place of the
            interior-point method.
        max_qp_steps: The budget of each QP, such as `Certificate.budget` gives. By
            default 40, or the policy's horizon. A QP that it cuts short still gives a
            step, and the status stays exact: after `STALLED`, raise the budget.
        sample_key: A random key, with which the result's `subproblem` is drawn
            uniformly from the QPs that this solve and those behind `init` have met.
            Keep it the same throughout a closed loop.
        backend: "native" uses the CPU kernels, and "jax" runs anywhere. "auto" takes
            the kernels where it can.
        rtol: As for `solve_nlp`: by default 1e-8, or 1e-4 in float32.
        atol: An absolute tolerance, added to the relative one. By default 0.
        max_steps: The limit on the steps. The plan is then the last iterate.
        num_steps: In place of `max_steps`, takes so many steps and tests no optimality:
            1 is the real-time iteration. It compiles sooner, ends as `FINISHED` and has
            no derivative. `violation` and `residual`, which counts soft violations too,
            show how far it got.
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
        "rate_cost_fn": rate_cost_fn,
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
    if num_steps is not None:
        if max_steps != _MAX_STEPS:
            raise ValueError("Pass max_steps or num_steps, got both.")
        max_steps = num_steps = checks.count("num_steps", num_steps, 1)
    if init is not None:
        checks.instance("init", init, OCPSolution, "an earlier OCPSolution")
    options = QPOptions.checked(policy, max_qp_steps, sample_key, backend)
    given = fns, args, x0, inputs, len(inputs), (lb, ub), (state_lb, state_ub)
    given += options, penalty, states
    if rate_cost_fn is not None:
        problem = _WithRates(*given, last_input=last_input)
    elif last_input is None:
        problem = _Planning(*given)
    else:
        raise ValueError("last_input needs a rate_cost_fn, got none.")
    method = (_StageSQP if sample_key is None else _SamplingSQP)(rtol, atol, num_steps)
    problem = problem.after("init", "x", init)
    return solve(method, problem, None, max_steps, history, progress)


class _StageSQP(SQP):
    name, solution = "solve_ocp", OCPSolution


class _SamplingSQP(_StageSQP):
    solution = SampledOCPSolution


class _Planning(ControlProblem):
    def __init__(self, *given: Any) -> None:
        super().__init__(*given)

    def run(self, loop_fn: Callable[..., Any], method: Any, init: Any) -> Any:
        """Takes the one QP where that will do."""
        policy, max_qp_steps, key, impl, _ = self.options
        direct = policy is None and key is None and is_native(impl)
        if direct and is_linear_quadratic(self.functions(), self.layout(), self.dtype):
            # The QP needs no guess, and an unstable system's rollout might overflow.
            still = jnp.tile(self.x0, (self.horizon + 1, 1))
            states = still if self.states is None else self.states
            problem = eqx.tree_at(lambda x: x.states, self, states, is_leaf=_is_none)
            return solve_directly(loop_fn, method, problem, max_qp_steps)
        found, state, fields = loop_fn(method, self, init)
        return found, state, fields | self.sample_field(state.sample)


class _WithRates(RateProblem, _Planning):
    def __init__(self, *given: Any, last_input: Any) -> None:
        super().__init__(*given, last_input=last_input)


def _is_none(x: Any) -> bool:
    return x is None

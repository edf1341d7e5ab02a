"""The data that `solve_ocp` and `safety_filter` share, as a `Problem` of the SQP."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxopt_suite import qp
from jaxopt_suite._core import Problem, checks, cond, filter_jit, scan
from jaxopt_suite._kernels import Implementation, choose_implementation
from jaxopt_suite.control import _arguments, _stage_admm, _stage_qp, _stages
from jaxopt_suite.control._sqp._model import Model
from jaxopt_suite.control._sqp._soft_rows import with_prices
from jaxopt_suite.control._sqp._solver import warm_multipliers
from jaxopt_suite.control._stage_admm import StageQP
from jaxopt_suite.control._stages import (
    AnyRows,
    BoundedRows,
    Functions,
    Layout,
    Rows,
    rows_of,
)

Function = Callable[..., Any]
COLD = -1  # the `steps` of a result that stands for None
_MATCH = "to match this problem"


class Plan(NamedTuple):
    """A trajectory over T steps.

    Attributes:
        states: (T + 1, states), from the initial state on.
        inputs: (T, inputs).
    """

    states: Float[Array, "*batch stages states"]
    inputs: Float[Array, "*batch steps inputs"]


class Earlier(NamedTuple):
    """What a solve reads of an earlier one. None has this form too, to compile once."""

    plan: Plan
    multipliers: AnyRows
    status: Any
    steps: Any
    subproblem: StageQP | None

    @property
    def cold(self) -> Array:
        """Whether there is no earlier solve."""
        return self.steps == COLD


class QPOptions(NamedTuple):
    """How a step's QP is solved, and whether one is kept."""

    policy: qp.DeepFlexQP | None
    max_steps: int | None
    sample_key: Array | None
    impl: Implementation
    solve_fn: Function

    @staticmethod
    def checked(policy: Any, max_steps: Any, key: Any, backend: Any) -> "QPOptions":
        """Accepts the user's arguments."""
        if policy is not None:
            checks.instance("policy", policy, qp.DeepFlexQP, "a qp.DeepFlexQP")
        if max_steps is not None:
            max_steps = min(checks.count("max_qp_steps", max_steps, 1), 2**30)
        key = None if key is None else checks.key(key)
        impl = choose_implementation(backend)
        return QPOptions(policy, max_steps, key, impl, _stage_qp.solve)


class ControlProblem(Problem):
    """The functions, the bounds and the start.

    Attributes:
        fns: The user's functions, by the names of their arguments.
        u: The guess of the inputs, or the one that a filter is asked for.
        bounds: Those of the inputs.
        penalty: The price of each kind of row that has one.
        states: The guess of the states, if any.
    """

    fns: dict[str, Any]
    args: tuple[Any, ...]
    x0: Array
    u: Array
    horizon: int
    bounds: tuple[Array, Array] | None
    state_bounds: tuple[Array, Array] | None
    options: QPOptions
    penalty: dict[str, Array] | None
    states: Array | None
    earlier: Any

    def __init__(
        self,
        fns: dict[str, Any],
        args: Any,
        x0: Array,
        u: Array,
        horizon: int,
        bounds: tuple[Any, Any],
        state_bounds: tuple[Any, Any],
        options: QPOptions,
        penalty: Any = None,
        states: Array | None = None,
    ) -> None:
        checks.function("dynamics_fn", fns["dynamics_fn"])
        self.fns = {
            name: checks.optional_function(name, fn) for name, fn in fns.items()
        }
        self.args, self.horizon, self.states = checks.arguments(args), horizon, states
        self.x0, self.u = (jnp.asarray(a, checks.float_dtype(x0, u)) for a in (x0, u))
        self.options, self.earlier = options, None
        self.bounds = _arguments.bounds("", *bounds, self.shape)
        self.state_bounds = _arguments.bounds(
            "state_", *state_bounds, (horizon, len(x0))
        )
        kinds = {name: fns[f"{name}_fn"] for name in Rows._fields[1:5]}
        kinds["state_box"] = self.state_bounds
        self.penalty = _arguments.penalties(penalty, kinds)

    def after(self, name: str, plan_name: str, solution: Any) -> Self:
        """Returns the problem that starts from an earlier solution, or from None."""
        if solution is None:
            shapes = _shapes(self)
            zeros: Any = [np.zeros(x, self.dtype) for x in shapes]
            numbers = np.int32(0), np.int32(COLD)
            earlier = Earlier(Plan(*zeros[:2]), rows_of(zeros[2:]), *numbers, None)
        else:
            plan, because = getattr(solution, plan_name), _MATCH
            name = f"{name}.{plan_name}"
            checks.shape(f"{name}.inputs", plan.inputs, *self.shape, because=because)
            shape = self.horizon + 1, len(self.x0)
            checks.shape(f"{name}.states", plan.states, *shape, because=because)
            sampled = self.options.sample_key is not None
            sample = getattr(solution, "subproblem", None) if sampled else None
            given = solution.multipliers, solution.status, solution.steps, sample
            earlier = Earlier(plan, *given)
        return self.with_earlier(earlier)

    def with_earlier(self, earlier: Earlier) -> Self:
        """Replaces that field."""
        return eqx.tree_at(
            lambda x: x.earlier, self, earlier, is_leaf=lambda x: x is None
        )

    @property
    def dtype(self) -> Any:
        return self.x0.dtype

    @property
    def shape(self) -> tuple[int, int]:
        """That of a plan's inputs."""
        return self.horizon, self.u.shape[-1]

    @property
    def first_state(self) -> Array:
        """That of the model, whose state may hold more than the user's."""
        return self.x0

    def _limits(self, bounds: Any, shape: tuple[int, int]) -> tuple[Array, Array]:
        lb, ub = (jnp.asarray(x, self.dtype) for x in bounds or (-jnp.inf, jnp.inf))
        lb, ub = _arguments.without_huge(lb, ub)
        return jnp.broadcast_to(lb, shape), jnp.broadcast_to(ub, shape)

    def input_bounds(self) -> tuple[Array, Array]:
        """Returns the bounds of every input."""
        return self._limits(self.bounds, self.shape)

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
        fns, (horizon, inputs), x0 = self.functions(), self.shape, self.first_state

        def rows(x: Array, u: Array) -> tuple[Array, ...]:
            t = jnp.int32(0)
            terminal = fns.terminal_ineq(x), fns.terminal_eq(x)
            return fns.ineq(x, u, t), fns.state_ineq(x, t), *terminal

        u = jax.ShapeDtypeStruct((inputs,), self.dtype)
        counts = (x.size for x in jax.eval_shape(rows, x0, u))
        box = 0 if self.bounds is None else inputs
        state_box = 0 if self.state_bounds is None else len(self.x0)
        return Layout._make((horizon, len(x0), inputs, *counts, box, state_box))

    def row_shapes(self) -> list[tuple[int, ...]]:
        """Returns those of the user's `Rows`."""
        _, *shapes, of_states = self.layout().shapes
        shapes += [] if self.state_bounds is None else [of_states]
        return [(self.horizon, len(self.x0)), *shapes]

    def model(self) -> Model:
        """Returns the problem as the SQP sees it."""
        layout, (policy, budget, key, impl, solve_fn) = self.layout(), self.options
        if policy is None:
            solve_fn = functools.partial(solve_fn, budget or _stage_qp.DEFAULT_STEPS)
        else:
            budget = budget or policy.horizon
            solve_fn = functools.partial(_stage_admm.solve, policy, budget)
        state_bounds = self._limits(self.state_bounds, (self.horizon, len(self.x0)))
        given = self.functions(), layout, self.first_state, self.input_bounds()
        model = _stages.stage_model(*given, state_bounds, solve_fn, impl)
        model = model._replace(budget=budget)
        if self.penalty is not None:
            shapes = dict(zip(BoundedRows._fields, layout.shapes, strict=True))
            prices = _arguments.prices(self.penalty, shapes)
            model = with_prices(model, layout.flatten(prices, jnp.inf, self.dtype))
        if key is None:
            return model
        sample = self.earlier.subproblem
        if sample is None:
            sample = _stage_admm.blank(model)
        record = functools.partial(_stage_admm.record, key)
        return model._replace(sample=sample, record=record)

    def sample_field(self, sample: StageQP | None) -> dict[str, StageQP]:
        """Returns the solution's field for the QP that was drawn, if it has one."""
        return {} if sample is None else {"subproblem": sample}

    def rollout(self, input_fn: Function) -> Plan:
        """Returns the plan that `input_fn(x, t)` leads to."""
        dynamics_fn = self.shaped_fn("dynamics_fn", len(self.x0))

        def step(x: Array, t: Array) -> tuple[Array, Plan]:
            u = input_fn(x, t)
            following = dynamics_fn(x, u, t)
            return following, Plan(following, u)

        _, plan = scan(step, self.x0, jnp.arange(self.horizon, dtype=jnp.int32))
        return Plan(jnp.concatenate([self.x0[None], plan.states]), plan.inputs)

    def earlier_rows(self, name: str) -> AnyRows:
        """Checks the earlier solve's multipliers, and returns them."""
        rows, shapes = self.earlier.multipliers, self.row_shapes()
        if len(rows) < len(shapes):
            raise ValueError(f"{name} must have bounds on the states, {_MATCH}.")
        for kind, y, shape in zip(rows._fields, rows, shapes, strict=False):
            checks.shape(f"{name}.multipliers.{kind}", y, *shape, because=_MATCH)
        return rows

    def packed(self, plan: Plan, rows: AnyRows) -> tuple[Array, Array]:
        """Returns the model's x and y. A failed solve's multipliers become 0."""
        y = self.layout().flatten(rows, 0, self.dtype)
        x = _stages.pack(*plan).astype(self.dtype)
        return x, jnp.where(
            self.earlier.cold, 0, warm_multipliers(y, self.earlier.status)
        )

    def guess(self) -> Plan:
        """Returns the plan of a cold start."""
        states = self.states
        if states is None:
            inside = jnp.clip(self.u, *self.input_bounds())
            states = self.rollout(lambda x, t: inside[t]).states
        return Plan(states.astype(self.dtype), self.u)

    def start(self, init: Any) -> tuple[Self, Any]:
        warm = Plan(*(jnp.asarray(x, self.dtype) for x in self.earlier.plan))
        plan = cond(self.earlier.cold, lambda: self.guess(), lambda: warm)
        return self, self.packed(plan, self.earlier_rows("init"))

    def whole(self, x: Array) -> Any:
        z, inputs = x.reshape(self.horizon + 1, -1), self.shape[1]
        return Plan(z[:, : len(self.x0)].at[0].set(self.x0), z[:-1, -inputs:])


def shifted(x: Array) -> Array:
    """Drops the first stage and repeats the last."""
    return jnp.concatenate([x[1:], x[-1:]])


def shifted_rows(rows: AnyRows) -> AnyRows:
    """Shifts all but the terminal rows."""
    return jax.tree.map(lambda x: shifted(x) if x.ndim == 2 else x, rows)


@filter_jit
def _shapes(problem: ControlProblem) -> list[tuple[int, ...]]:
    """Those of a plan and of its rows. The `jit` spares an eager call the tracing."""
    return [
        (problem.horizon + 1, len(problem.x0)),
        problem.shape,
        *problem.row_shapes(),
    ]

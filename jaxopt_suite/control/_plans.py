"""Trajectories, and their problem as `solve_ocp` and `safety_filter` both set it up."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jaxopt_suite._core import checks
from jaxopt_suite._kernels import vary_like
from jaxopt_suite.control import _arguments, _sqp, _stages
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


def shifted(x: Array) -> Array:
    """Drops the first stage and repeats the last."""
    return jnp.concatenate([x[1:], x[-1:]])


def shifted_rows(rows: Rows) -> Rows:
    """Shifts all but the terminal rows."""
    return Rows(*(shifted(x) if x.ndim == 2 else x for x in rows))

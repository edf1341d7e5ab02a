"""A cost on the change of input, for which the state carries the input before.

The user's plan and multipliers show nothing of that.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxopt_suite._core import checks
from jaxopt_suite.control._problem import ControlProblem, Plan
from jaxopt_suite.control._sqp._model import Model
from jaxopt_suite.control._stages import AnyRows, Functions


class RateProblem(ControlProblem):
    """One with a `rate_cost_fn`. Without a `last_input` the first change is free."""

    last_input: Array | None

    def __init__(self, *given: Any, last_input: Any) -> None:
        super().__init__(*given)
        if last_input is not None:
            size, because = self.shape[1], "to match inputs"
            last_input = checks.shaped("last_input", last_input, size, because=because)
            last_input = jnp.asarray(last_input, self.dtype)
        self.last_input = last_input

    @property
    def first_state(self) -> Array:
        last = jnp.zeros_like(self.u[0]) if self.last_input is None else self.last_input
        return jnp.concatenate([self.x0, last])

    def functions(self) -> Functions:
        fns, n = super().functions(), len(self.x0)
        rate_cost_fn = self.shaped_fn("rate_cost_fn")

        def cost(x: Array, u: Array, t: Array) -> Array:
            counts = (t > 0) | (self.last_input is not None)
            of_change = rate_cost_fn(jnp.where(counts, u - x[n:], 0), t)
            return fns.cost(x[:n], u, t) + jnp.where(counts, of_change, 0)

        def of_own_state(fn: Any) -> Any:
            return lambda x, *rest: fn(x[:n], *rest)

        return Functions(*map(of_own_state, fns))._replace(
            dynamics=lambda x, u, t: jnp.concatenate([fns.dynamics(x[:n], u, t), u]),
            cost=cost,
        )

    def model(self) -> Model:
        model = super().model()

        def by_kind(flat: Array) -> AnyRows:
            rows = model.by_kind(flat)
            return rows._replace(dynamics=rows.dynamics[:, : len(self.x0)])

        return model._replace(
            by_kind=by_kind, multiplier_fields=lambda y: {"multipliers": by_kind(y)}
        )

    def packed(self, plan: Plan, rows: AnyRows) -> tuple[Array, Array]:
        """The costate of a carried input is the slope of the next change's cost."""
        states, inputs = plan
        carried = jnp.concatenate([inputs[:1], inputs])
        slope_fn = jax.vmap(jax.grad(self.shaped_fn("rate_cost_fn")))
        clock = jnp.arange(1, self.horizon, dtype=jnp.int32)
        slopes = jnp.pad(slope_fn(jnp.diff(inputs, axis=0), clock), ((0, 1), (0, 0)))
        rows = rows._replace(dynamics=jnp.hstack([rows.dynamics, -slopes]))
        return super().packed(Plan(jnp.hstack([states, carried]), inputs), rows)

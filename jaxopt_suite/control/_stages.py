"""Multiple shooting: derivatives stage by stage, and no matrix of the whole problem.

The variables are T + 1 stages z = (x, u), of which the first x and the last u are
unused. The rows are the T defects `dynamics(z_k) - x_{k+1}`, and then for each stage:

    its own rows (the last stage's are the terminal ones), the state's rows, x and u

A stage that lacks some of these has rows without bounds in their place.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxopt_suite._kernels import Implementation
from jaxopt_suite.control import _stage_algebra as algebra
from jaxopt_suite.control import _stage_lu
from jaxopt_suite.control._sqp._model import Model, Quadratic, lagrangian_grad

_SHORT_HORIZON = 10  # over which the first penalty's margin covers a costate's growth


class Stages(Quadratic):
    """One Hessian and one Jacobian of the rows for each of the T + 1 stages."""

    staged = True
    solve_kkt = staticmethod(_stage_lu.solve_kkt)

    dynamics: Array  # (T, states, n)
    local: Array  # (T + 1, rows, n)
    link: Array  # the -1 of x_{k+1} in its defect, so that `map_entries` reaches it
    impl: Implementation

    def by_stage(self, d: Array) -> Array:
        """Reshapes the variables."""
        return d.reshape(self.hessian.shape[:2])

    def split(self, y: Array) -> tuple[Array, Array]:
        """Returns the rows of the dynamics and of the stages."""
        count, states, _ = self.dynamics.shape
        of_dynamics, of_stages = jnp.split(y, [count * states])
        of_stages = of_stages.reshape(self.local.shape[:2])
        return of_dynamics.reshape(count, states), of_stages

    def factor_with(self, weights: Array) -> Array:
        """Factors the Hessians with the stages' rows added."""
        shift = jnp.zeros(self.hessian.shape[:2], weights.dtype)
        hessian = algebra.regularize(
            self.impl, self.hessian, self.local, shift, weights
        )
        return algebra.factor(self.impl, hessian, self.dynamics)

    def hvp(self, d: Array) -> Array:
        return algebra.times(self.impl, self.hessian, self.by_stage(d)).ravel()

    def jvp(self, d: Array) -> Array:
        return algebra.jvp(self.impl, self.dynamics, self.local, self.link, d)

    def vjp(self, y: Array) -> Array:
        return algebra.vjp(self.impl, self.dynamics, self.local, self.link, y)

    def regularized(self, shift: Array, weights: Array) -> Self:
        added = self.local, self.by_stage(shift), self.split(weights)[1]
        hessian = algebra.regularize(self.impl, self.hessian, *added)
        return dataclasses.replace(self, hessian=hessian)

    def diagonal(self) -> Array:
        return abs(jnp.diagonal(self.hessian, axis1=1, axis2=2)).ravel()

    def factor(self) -> tuple[Any, Array]:
        factors = algebra.factor(self.impl, self.hessian, self.dynamics)
        return factors, jnp.isfinite(factors[0, -1, -1])

    def solve(self, factors: Any, g: Array, offsets: Array) -> tuple[Array, Array]:
        defects, others = self.split(offsets)
        found = algebra.solve(self.impl, factors, self.dynamics, g, defects.ravel())
        return found[: len(g)], jnp.pad(found[len(g) :], (0, others.size))

    def pooled_matrices(self, used: Array) -> tuple[Array, Array]:
        count, states, size = self.dynamics.shape
        identity = jnp.eye(states, size, dtype=self.dynamics.dtype)
        # In a smooth plan a state changes by about 1 / T of its length in a step.
        change = abs(self.dynamics - identity).at[0, :, :states].set(0)  # x0 is fixed
        dynamics = jnp.maximum(change.max(0), identity / count)
        local = self.split(used)[1][..., None] * abs(self.local)
        jacobian = jnp.concatenate([dynamics, local[:-1].max(0), local[-1]])
        return abs(self.hessian).max(0), jacobian

    def pool(self, values: Array) -> Array:
        return self.by_stage(values).max(0)

    def unpool(self, values: Array) -> Array:
        return jnp.tile(values, len(self.hessian))

    def pool_rows(self, values: Array) -> Array:
        defects, local = self.split(values)
        return jnp.concatenate([defects.max(0), local[:-1].max(0), local[-1]])

    @property
    def reach(self) -> float:
        return max(len(self.dynamics) / _SHORT_HORIZON, 1)

    def variation(self, x: Array) -> Array:
        z, states = self.by_stage(x), self.dynamics.shape[1]
        return self.unpool(jnp.ptp(jnp.hstack([z[1:, :states], z[:-1, states:]]), 0))


class Functions(NamedTuple):
    """The user's functions with their `args` bound. Rows are flat, and maybe empty."""

    dynamics: Callable[[Array, Array, Array], Array]
    cost: Callable[[Array, Array, Array], Array]
    ineq: Callable[[Array, Array, Array], Array]
    state_ineq: Callable[[Array, Array], Array]
    terminal_cost: Callable[[Array], Array]
    terminal_ineq: Callable[[Array], Array]
    terminal_eq: Callable[[Array], Array]


class Rows(NamedTuple):
    """One number for each constraint of an optimal control problem.

    Attributes:
        dynamics: (T, states), of `dynamics_fn(x[t], u[t], t) - x[t + 1] = 0`.
        ineq: (T, rows), of `ineq_fn` at t = 0 to T - 1.
        state_ineq: (T, rows), of `state_ineq_fn` at t = 1 to T.
        terminal_ineq: Of `terminal_ineq_fn`.
        terminal_eq: Of `terminal_eq_fn`.
        box: (T, inputs), of the bounds on the inputs.
    """

    dynamics: Array
    ineq: Array
    state_ineq: Array
    terminal_ineq: Array
    terminal_eq: Array
    box: Array


class BoundedRows(NamedTuple):
    """`Rows` of a problem with bounds on the states at t = 1 to T.

    It is a type of its own, as orbax restores no result into one with a further field.
    """

    dynamics: Array
    ineq: Array
    state_ineq: Array
    terminal_ineq: Array
    terminal_eq: Array
    box: Array
    state_box: Array


AnyRows = Rows | BoundedRows


def rows_of(parts: Sequence[Any]) -> AnyRows:
    """Names six arrays or seven."""
    return (Rows if len(parts) == len(Rows._fields) else BoundedRows)._make(parts)


class Layout(NamedTuple):
    """Converts between `Rows` and the flat rows of the model."""

    horizon: int
    states: int
    inputs: int
    ineq: int
    state_ineq: int
    terminal_ineq: int
    terminal_eq: int
    box: int  # the inputs, or 0 without bounds
    state_box: int  # the states that have bounds

    @property
    def own(self) -> int:
        """The most rows of its own that a stage has."""
        return max(self.ineq, self.terminal_ineq + self.terminal_eq)

    @property
    def shapes(self) -> list[tuple[int, ...]]:
        """Those of the fields of `BoundedRows`."""
        *places, _, of_states = (at.shape for at in self._indices()[0])
        return [*places, (self.horizon, self.inputs), of_states]

    def _indices(self) -> tuple[list[np.ndarray], int]:
        """For each field of `Rows`, where its entries lie; and the number of rows."""
        first = self.horizon * self.states
        widths = np.cumsum([self.own, self.state_ineq, self.state_box, self.box])
        shape = self.horizon + 1, widths[-1]
        local = first + np.arange(shape[0] * shape[1]).reshape(shape)
        own, of_state, state_box, box = np.split(local, widths[:-1], 1)
        ends = np.cumsum([self.terminal_ineq, self.terminal_eq])
        places = [
            np.arange(first).reshape(self.horizon, self.states),
            own[:-1, : self.ineq],
            of_state[1:],
            *np.split(own[-1], ends)[:2],
            box[:-1],
            state_box[1:],
        ]
        return places, first + local.size

    def flatten(self, rows: Any, fill: Any, dtype: Any) -> Array:
        """Joins a number or an array for each kind. Other rows get `fill`."""
        places, count = self._indices()
        parts = [
            jnp.broadcast_to(jnp.asarray(x, dtype), at.shape).ravel()
            for x, at in zip(rows, places, strict=False)
            if at.size
        ]
        used = np.concatenate([at.ravel() for at in places])
        source = np.full(count, len(used))
        source[used] = np.arange(len(used))
        return jnp.concatenate([*parts, jnp.full(1, fill, dtype)])[source]

    def unflatten(self, flat: Array) -> AnyRows:
        """The inverse of `flatten`."""
        *places, of_states = self._indices()[0]
        rows = rows_of([flat[at] for at in places + [of_states] * bool(self.state_box)])
        if self.box:
            return rows
        return rows._replace(box=jnp.zeros((self.horizon, self.inputs), flat.dtype))


def pack(states: Array, inputs: Array) -> Array:
    """Returns the flat variables of T + 1 states and T inputs."""
    return jnp.hstack([states, jnp.pad(inputs, ((0, 1), (0, 0)))]).ravel()


def _by_kind(dynamics: Any, ineq: Any, eq: Any, box: Any, state_box: Any) -> Any:
    return BoundedRows(dynamics, ineq, ineq, ineq, eq, box, state_box)


def _derivatives(fn: Any, z: Array, *weights: Array) -> tuple[Array, ...]:
    """Returns the Lagrangian's Hessian, and the Jacobian of each output."""
    hessian, jacobians = jax.jacfwd(lagrangian_grad(fn, *weights))(z)
    return hessian, *jacobians


def stage_model(
    fns: Functions,
    layout: Layout,
    x0: Array,
    bounds: tuple[Array, Array],
    state_bounds: tuple[Any, Any],
    solve_fn: Callable[..., tuple[Array, Array, Array]],
    impl: Implementation,
) -> Model:
    """Returns the model. `bounds` are those of the inputs, each (T, inputs)."""
    T, states, dtype = layout.horizon, layout.states, x0.dtype
    clock = jnp.arange(T, dtype=jnp.int32)

    def state_rows(x: Array, t: Array) -> Array:
        return jnp.concatenate([fns.state_ineq(x, t), x[: layout.state_box]])

    def padded(own: Array, of_state: Array, u: Array) -> Array:
        own = jnp.pad(own, (0, layout.own - len(own)))
        return jnp.concatenate([own, of_state, u[: layout.box]])

    def stage(z: Array, t: Array) -> tuple[Array, Array, Array]:
        x, u = jnp.where(t == 0, x0, z[:states]), z[states:]
        # No input can change the first state, and its rows need not even be finite.
        other = jnp.where(t == 0, jax.lax.stop_gradient(z[:states]), x)
        of_state = jnp.where(t == 0, 0, state_rows(other, jnp.maximum(t, 1)))
        rows = padded(fns.ineq(x, u, t), of_state, u)
        return fns.cost(x, u, t), fns.dynamics(x, u, t), rows

    def terminal(z: Array) -> tuple[Array, Array]:
        x, u = z[:states], jnp.zeros_like(z[states:])
        own = jnp.concatenate([fns.terminal_ineq(x), fns.terminal_eq(x)])
        return fns.terminal_cost(x), padded(own, state_rows(x, jnp.int32(T)), u)

    def by_stage(flat: Array) -> Array:
        """The unused first state takes the second's place: see `stage`."""
        z = flat.reshape(T + 1, -1)
        return z.at[0, :states].set(jax.lax.stop_gradient(z[1, :states]))

    def evaluate(flat: Array) -> tuple[Array, Array]:
        z = by_stage(flat)
        costs, reached, rows = jax.vmap(stage)(z[:-1], clock)
        cost, last = terminal(z[-1])
        defects = reached - z[1:, :states]
        rows = jnp.concatenate([defects.ravel(), rows.ravel(), last])
        return costs.sum() + cost, rows

    def expand(flat: Array, y: Array, weight: Array) -> Stages:
        z, costates = by_stage(flat), y[: T * states].reshape(T, states)
        local = y[T * states :].reshape(T + 1, (len(y) - T * states) // (T + 1))
        hessian, gradient, dynamics, rows = jax.vmap(
            lambda z, t, *y: _derivatives(lambda z: stage(z, t), z, weight, *y)
        )(z[:-1], clock, costates, local[:-1])
        hessian, gradient, rows = jax.tree.map(
            lambda stages, last: jnp.concatenate([stages, last[None]]),
            (hessian, gradient, rows),
            _derivatives(terminal, z[-1], weight, local[-1]),
        )
        hessian = (hessian + hessian.mT) / 2
        link = -jnp.ones((), dtype)
        return Stages(gradient.ravel(), hessian, dynamics, rows, link, impl)

    inf, (lb, ub) = jnp.inf, bounds
    free = jnp.full((T + 1, states), inf, dtype)
    unused = np.zeros((T + 1, states + layout.inputs), bool)
    unused[0, :states] = unused[-1, states:] = True
    return Model(
        evaluate,
        expand,
        solve_fn,
        layout.unflatten,
        lambda y: {"multipliers": layout.unflatten(y)},
        lower=layout.flatten(_by_kind(0, -inf, 0, lb, state_bounds[0]), -inf, dtype),
        upper=layout.flatten(_by_kind(0, 0, 0, ub, state_bounds[1]), inf, dtype),
        soft=layout.flatten(_by_kind(False, True, True, False, True), False, bool),
        exact=layout.flatten(_by_kind(True, *[False] * 4), False, bool),
        lb=pack(-free, lb),
        ub=pack(free, ub),
        unused=jnp.asarray(unused.ravel()),
    )

"""The QP of a multiple-shooting step, by Deep FlexQP's ADMM on Riccati factors.

The step and the policy are those of `qp`. Its variables here are the plan's change and
the costates, its "P" is the saddle-point matrix `[[H, E'], [E, 0]]` of the dynamics E,
and its "q" holds the gradient and the defects. A solve with `P + C' diag(rho) C` is
then Riccati's recursion, and every iterate obeys the linearized dynamics.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, Int

from jaxopt_suite import qp
from jaxopt_suite._kernels import Implementation
from jaxopt_suite._numerics import largest
from jaxopt_suite.control import _stage_algebra as algebra
from jaxopt_suite.control._sqp._model import Model, Subproblem
from jaxopt_suite.control._sqp._scaling import row_mean
from jaxopt_suite.control._stages import Stages
from jaxopt_suite.qp._forms import Form
from jaxopt_suite.qp._policy._families import Scaled, Subproblems, relative_to_start
from jaxopt_suite.qp._policy._method import run_within_budget

_LEAST_REDUCTION = 1e-2  # of the residual, before a QP ends ahead of its budget
_ROUNDING = 10  # of a residual, in multiples of eps times its terms


class _Saddle(Form):
    """The matrices. P is a `Stages`, whose own products need not have derivatives."""

    products: Implementation
    direct = True

    @property
    def size(self) -> int:
        return len(self.P.gradient)

    def _split(self, x: Array) -> tuple[Array, Array]:
        z, costates = jnp.split(x, [self.size])
        return self.P.by_stage(z), costates

    def hvp(self, x: Array) -> Array:
        (z, costates), stages = self._split(x), self.P
        dynamics = self.products, stages.dynamics, stages.local[:, :0], stages.link
        dual = algebra.times(self.products, stages.hessian, z).ravel()
        dual += algebra.vjp(*dynamics, costates)
        return jnp.concatenate([dual, algebra.jvp(*dynamics, z.ravel())])

    def jvp(self, x: Array) -> Array:
        return algebra.times(self.products, self.P.local, self._split(x)[0]).ravel()

    def vjp(self, y: Array) -> Array:
        local, (count, states, _) = self.P.local, self.P.dynamics.shape
        z = algebra.transposed_times(self.products, local, y.reshape(local.shape[:2]))
        return jnp.pad(z.ravel(), (0, count * states))

    def multiply(self, shift: Array, weights: Array, x: Array) -> Array:
        """The SQP has made H definite along the dynamics, so it needs no shift."""
        return self.hvp(x) + self.vjp(weights * self.jvp(x))

    def factor(self, shift: Array, weights: Array) -> Any:
        return self.P.factor_with(weights.reshape(self.P.local.shape[:2]))

    def solve(self, factor: Any, rhs: Array, rtol: float) -> Array:
        g, offsets = jnp.split(-rhs, [self.size])
        return algebra.solve(self.P.impl, factor, self.P.dynamics, g, offsets)


class StageQP(Subproblems):
    """A QP that `solve_ocp` or `safety_filter` met, with the start that it had there.

    It comes from their `sample_key`. With a leading axis, as `jax.vmap` gives it, it is
    the `problems` of `qp.train_policy`, `qp.pac_bayes_bound` and
    `qp.train_certified_policy`. Its error is the largest residual of the optimality
    conditions, in the SQP's own scaling, as a fraction of that at the start; a residual
    within rounding counts as 0. It is a pytree, and otherwise opaque.

    Attributes:
        count: Of the QPs among which it was drawn. If that is 0 it is blank: training
            skips it, and a certificate counts it as a failure.
    """

    count: Int[Array, "*batch"]
    _stages: Stages
    _lower: Float[Array, "*batch rows"]
    _upper: Float[Array, "*batch rows"]
    _penalty: Float[Array, "*batch rows"]
    _y: Float[Array, "*batch rows"]

    @property
    def _batch_shape(self) -> tuple[int, ...]:
        return self.count.shape

    def _scaled(self, *, differentiable: bool) -> Scaled:
        stages = self._stages
        (offsets, lower), (costates, y) = map(stages.split, (self._lower, self._y))
        upper, penalty = (stages.split(x)[1] for x in (self._upper, self._penalty))
        products = Implementation() if differentiable else stages.impl
        x = jnp.concatenate([jnp.zeros_like(stages.gradient), costates.ravel()])
        terms = abs(stages.gradient) + stages.absolute.vjp(abs(self._y))
        return relative_to_start(
            _Saddle(False, stages, (), products),
            jnp.concatenate([stages.gradient, -offsets.ravel()]),
            *(a.ravel() for a in (lower, upper, penalty)),
            start=(x, y.ravel()),
            noise=_ROUNDING * jnp.finfo(x.dtype).eps * largest(terms),
            valid=self.count > 0,
        )


def _units(stages: Stages, task: Subproblem) -> tuple[Array, Array]:
    """Returns the units of the rows and of their multipliers."""
    states, unit = stages.dynamics.shape[1], task.cost_unit
    length, cost = (stages.by_stage(x)[1:, :states] for x in (task.length, unit))
    rows, costs = task.row_scales.norm, row_mean(stages, task.length, unit)
    # With these for its defect, the next state keeps the coefficient -1.
    rows = rows.at[: length.size].set(length.ravel())
    return rows, costs.at[: length.size].set(cost.ravel()) / rows


def _posed(stages: Stages, task: Subproblem) -> StageQP:
    """Returns the QP in units that bring variables, rows and cost near 1."""
    rows, multipliers = _units(stages, task)
    length, per_cost = task.length, task.length / task.cost_unit
    columns, (of_defects, of_local) = (
        stages.by_stage(length)[:, None],
        stages.split(rows),
    )
    scaled = dataclasses.replace(
        stages,
        gradient=per_cost * stages.gradient,
        hessian=stages.by_stage(per_cost)[..., None] * stages.hessian * columns,
        dynamics=stages.dynamics * columns[:-1] / of_defects[..., None],
        local=stages.local * columns / of_local[..., None],
    )
    y = jnp.clip(task.y, -task.penalty, task.penalty) / multipliers
    bounds = task.lower / rows, task.upper / rows
    return StageQP(jnp.int32(1), scaled, *bounds, task.penalty / multipliers, y)


def solve(
    policy: qp.DeepFlexQP, budget: int, stages: Stages, task: Subproblem
) -> tuple[Array, Array, Array]:
    """Returns the step, the multipliers and the number of iterations."""
    scaled = _posed(stages, task)._scaled(differentiable=False)
    reduction = jnp.minimum(task.accuracy / task.error, _LEAST_REDUCTION)
    x, y, steps, finite = run_within_budget(scaled, policy, budget, reduction)
    d, costates = jnp.split(x, [len(task.length)])
    y = jnp.concatenate([costates, y]) * _units(stages, task)[1]
    return jnp.where(finite, d * task.length, 0), jnp.where(finite, y, task.y), steps


def record(key: Array, last: StageQP, stages: Stages, task: Subproblem) -> StageQP:
    """Reservoir sampling: each QP so far is equally likely to be the one returned."""
    count = last.count + 1
    taken = jax.random.randint(jax.random.fold_in(key, count), (), 0, count) == 0
    kept = optax.tree.where(taken, _posed(stages, task), last)
    return dataclasses.replace(kept, count=count)


def blank(model: Model) -> StageQP:
    """Returns the sample of no QP."""
    rows = jnp.zeros_like(model.lower)
    shapes = jax.eval_shape(model.expand, model.lb, rows, rows.sum())
    stages = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), shapes)
    return StageQP(jnp.int32(0), stages, rows, rows, rows, rows)

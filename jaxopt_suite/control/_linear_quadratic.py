"""Linear dynamics and constraints with a quadratic cost: one sparse QP, by the kernel.

Its variables are those of `_stages` without the unused ones, and are the plan itself,
not a step. So the matrices do not depend on x0 or the guess. Those that depend on no
traced value are evaluated while tracing, which gives their sparsity and shows whether
the cost is convex. Only if it may not be is the SQP compiled too.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.experimental.sparse import BCOO

from jaxopt_suite import qp
from jaxopt_suite._core import (
    FALSE,
    RUNNING,
    ZERO,
    Report,
    Solution,
    Status,
    cond,
    do_while,
    first_status,
    is_among,
)
from jaxopt_suite._kernels import may_be_sharded
from jaxopt_suite._numerics import largest
from jaxopt_suite.control._polynomial import degrees
from jaxopt_suite.control._sqp._derivative import Outcome, Summary, outcome_at
from jaxopt_suite.control._sqp._model import Iterate, Model
from jaxopt_suite.control._sqp._optimality import Setup, measure
from jaxopt_suite.control._sqp._scaling import estimate_scales
from jaxopt_suite.control._sqp._solver import SQP, input_status, valid_start
from jaxopt_suite.control._stages import Functions, Layout, Stages

_MOST_QP_STEPS = 10_000


def is_linear_quadratic(fns: Functions, layout: Layout, dtype: Any) -> bool:
    """Whether the costs are at most quadratic, and all other functions affine."""

    def results(x: Array, u: Array, t: Array) -> tuple[Array, ...]:
        following = fns.dynamics(x, u, t)
        costs = fns.cost(x, u, t), fns.terminal_cost(x)
        rows = fns.ineq(x, u, t), fns.state_ineq(x, t)
        terminal = fns.terminal_ineq(x), fns.terminal_eq(x)
        return *costs, following, *rows, *terminal

    x, u = np.zeros(layout.states, dtype), np.zeros(layout.inputs, dtype)
    found = degrees(jax.make_jaxpr(results)(x, u, np.int32(0)), [1, 1, 0])
    return max(found[:2]) <= 2 and max(found[2:]) <= 1


def _at_origin(model: Model) -> tuple[Stages, Array]:
    """Returns the derivatives and the rows at 0."""
    x, y = jnp.zeros_like(model.lb), jnp.zeros_like(model.lower)
    stages: Any = model.expand(x, y, jnp.ones((), x.dtype))
    return stages, model.evaluate(x)[1]


def _known_matrices(problem: Any) -> list[np.ndarray | None]:
    """Returns H, F and G on the host, or None for one that depends on traced values."""

    def matrices() -> tuple[Array, ...]:
        stages, _ = _at_origin(problem.model())
        return stages.hessian, stages.dynamics, stages.local

    if not jax.sharding.get_abstract_mesh().empty or may_be_sharded(problem.x0):
        return [None] * 3
    traced = jax.make_jaxpr(matrices)()
    moving = [isinstance(x, jax.core.Tracer) for x in traced.consts]
    known = [not degree for degree in degrees(traced, [], moving)]
    closure = [
        np.ones(x.shape, x.dtype) if traces and not _is_key(x) else x
        for x, traces in zip(traced.consts, moving, strict=True)
    ]
    if not any(known) or any(isinstance(x, jax.core.Tracer) for x in closure):
        return [None] * 3

    def evaluate(closure: list[Any]) -> list[Array | None]:
        found = jax.core.eval_jaxpr(traced.jaxpr, closure)
        return [x if kept else None for x, kept in zip(found, known, strict=True)]

    with jax.core.eval_context():
        return jax.device_get(jax.jit(evaluate)(closure))


def _is_key(x: Any) -> bool:
    return jnp.issubdtype(x.dtype, jax.dtypes.prng_key)


def _is_convex(hessians: np.ndarray | None) -> bool:
    if hessians is None or not np.isfinite(hessians).all():
        return False
    diagonal = np.diagonal(hessians, axis1=1, axis2=2).astype(float)
    scale = np.where(diagonal > 0, diagonal, np.finfo(np.float32).tiny) ** -0.5
    least = np.linalg.eigvalsh(scale[:, :, None] * hessians * scale[:, None]).min()
    return bool(least >= -4 * np.finfo(hessians.dtype).eps)


def _sparse(blocks: Any, layout: Layout, *, on_diagonal: bool, link: int = 0) -> BCOO:
    """Sets each stage's block in its columns, with `link` for x_{k+1} in its rows."""
    (count, height, size), states = blocks.shape, layout.states
    pattern = blocks != 0 if isinstance(blocks, np.ndarray) else np.ones(blocks.shape)
    k, i, j = np.nonzero(pattern)
    rows, columns = k * height + i - on_diagonal * states, k * size + j - states
    width = layout.horizon * size
    used = (columns >= 0) & (columns < width) & (rows >= 0)
    used &= (rows < width) | (not on_diagonal)
    values = blocks.ravel()[((k * height + i) * size + j)[used]]
    indices: Any = np.stack([rows[used], columns[used]], 1).astype(np.int32)
    if not isinstance(blocks, np.ndarray):  # an entry outside the matrix is left out
        indices = jnp.where(values[:, None] != 0, indices, -1)
    if link:
        k, i = np.divmod(np.arange(count * height, dtype=np.int32), height)
        linked = np.stack([k * height + i, (k + 1) * size + i - states], 1)
        values = jnp.concatenate([values, np.full(len(k), link, blocks.dtype)])
        indices = jnp.concatenate([indices, linked])
    shape = width if on_diagonal else count * height, width
    return BCOO((jnp.asarray(values), jnp.asarray(indices)), shape=shape)


class _Setup(NamedTuple):
    model: Model
    layout: Layout
    stages: Stages
    offsets: Array  # the rows at 0
    start: tuple[Array, Array]

    def variables(self, x: Array) -> Array:
        """Drops the unused entries."""
        return x[self.layout.states : -self.layout.inputs]

    def by_block(self, rows: Array, fill: float) -> tuple[Array, Array, Array]:
        """Returns a number of each row for A, G and the bounds of the QP."""
        layout, (defects, local) = self.layout, self.stages.split(rows)
        general = layout.own + layout.state_ineq
        of_rows, of_x, of_u = jnp.split(local, [general, general + layout.state_box], 1)
        box = [
            jnp.pad(x, ((0, 0), (0, size - x.shape[1])), constant_values=fill)
            for x, size in ((of_x, layout.states), (of_u, layout.inputs))
        ]
        return defects.ravel(), of_rows.ravel(), self.variables(jnp.hstack(box).ravel())

    def point(self, found: qp.QPSolution) -> tuple[Array, Array]:
        """Returns the model's x and y."""
        layout, count = self.layout, self.layout.horizon + 1
        x, box = (
            jnp.pad(a, (layout.states, layout.inputs)) for a in (found.x, found.z_box)
        )
        of_x, of_u = jnp.split(box.reshape(count, -1), [layout.states], 1)
        general = found.z.reshape(count, layout.own + layout.state_ineq)
        local = [general, of_x[:, : layout.state_box], of_u[:, : layout.box]]
        x = jnp.clip(x, self.model.lb, self.model.ub)
        return x, jnp.concatenate([found.y, jnp.hstack(local).ravel()])


class _State(NamedTuple):
    point: Summary
    status: Array
    qp_steps: Array = ZERO


class _Attempt(NamedTuple):
    found: qp.QPSolution
    penalty: Array
    conflict: Array = FALSE  # whether the hard rows are relaxed
    qp_steps: Array = ZERO


class _OneQP(SQP):
    """One step, which is the QP. If its rows conflict, a second relaxes them."""

    known: Any = None
    max_qp_steps: int | None = None

    def prepare(self, problem: Any, x: Any) -> Any:
        model = problem.model()
        return _Setup(
            model, problem.layout(), *_at_origin(model), valid_start(model, *x)
        )

    def init(self, problem: Any, x: Any, warm: Any) -> Any:
        stages, (x, y) = problem.stages, problem.start
        numbers = stages.gradient, stages.hessian, stages.dynamics, stages.local
        numbers += problem.offsets, x, y
        finite = jnp.isfinite(sum(map(largest, numbers)))
        value, c = problem.model.evaluate(x)
        value, distance = jnp.where(finite, value, jnp.nan), problem.model.violation(c)
        point = Summary(x, y, value, largest(distance), distance, distance.sum())
        return _State(point, input_status(problem.model))

    def step(self, problem: Any, state: Any) -> Any:
        model, stages = problem.model, problem.stages
        last = self._solve(problem)
        (x, y), found = problem.point(last.found), last.found
        value, c = model.evaluate(x)

        # Without a conflict the QP's own test has passed, at its far lower tolerance.
        magnitude, eps = stages.unpool(stages.pool(abs(x))), jnp.finfo(x.dtype).eps
        size = jnp.minimum(magnitude, jnp.maximum(stages.variation(x), 1))
        tolerance = self.atol + stages.absolute.jvp(self.rtol * size + 4 * eps * abs(x))
        distance = abs(model.excess(c))
        counts = model.priced & (abs(y) >= last.penalty) | (
            found.status != Status.SOLVED
        )
        counts |= last.conflict & model.soft
        violation = jnp.where(counts & (distance > tolerance), distance, 0)
        total = jnp.where(model.priced, 0, violation).sum()
        value += model.cost_of(violation)
        status = jnp.where(last.conflict & (total > 0), Status.INFEASIBLE, found.status)
        point = Summary(x, y, value, found.residual, violation, total)
        # The driver would take the infinite residual of these for a NaN.
        refused = is_among(status, Status.NON_CONVEX, Status.UNBOUNDED)
        point = point._replace(residual=jnp.where(refused, 0, point.residual))
        return _State(point, status.astype(jnp.int32), last.qp_steps)

    def _solve(self, problem: _Setup) -> _Attempt:
        model, layout, stages = problem.model, problem.layout, problem.stages
        general = layout.own + layout.state_ineq
        given = stages.hessian, stages.dynamics, stages.local
        H, F, G = (
            a if b is None else b for a, b in zip(given, self.known, strict=True)
        )
        b, h_lower, lb = problem.by_block(model.lower - problem.offsets, -jnp.inf)
        _, h, ub = problem.by_block(model.upper - problem.offsets, jnp.inf)
        arguments: dict[str, Any] = {
            "P": _sparse(H, layout, on_diagonal=True),
            "q": problem.variables(stages.gradient),
            "A": _sparse(F, layout, on_diagonal=False, link=-1),
            "G": _sparse(G[:, :general], layout, on_diagonal=False),
            "max_steps": self.max_qp_steps or _MOST_QP_STEPS,
        } | {"b": b, "h": h, "h_lower": h_lower, "lb": lb, "ub": ub}

        def attempt(last: _Attempt) -> tuple[_Attempt, Array]:
            _, ineq, box = problem.by_block(last.penalty, jnp.inf)
            penalty = {"ineq": ineq, "box": box}
            found = qp.solve_qp(**arguments, penalty=penalty, init=last.found)
            again = (found.status == Status.INFEASIBLE) & ~last.conflict
            # That answer may break the dynamics. Its multipliers show a high penalty.
            weight = largest(jnp.concatenate([found.y, found.z, found.z_box]))
            relaxed = again & model.soft & ~model.priced
            penalty = jnp.where(relaxed, weight, last.penalty)
            steps = last.qp_steps + found.steps
            return _Attempt(found, penalty, last.conflict | again, steps), again

        (x, y), zero = problem.start, jnp.zeros((), b.dtype)
        x, y = problem.variables(x) * y.any(), problem.by_block(y, 0)
        (eq, ineq, box), none = y, jnp.int32(0)
        guess = qp.QPSolution(
            x, zero, none, none, zero, None, eq, ineq, box, qp.Violation(*y)
        )
        first = _Attempt(guess, model.price_or(jnp.full_like(model.lower, jnp.inf)))
        return (
            do_while(attempt, first)
            if general + layout.state_box
            else attempt(first)[0]
        )

    def report(self, problem: Any, state: Any) -> Report:
        solved = state.status == Status.SOLVED
        status = first_status((solved, RUNNING), (True, state.status))
        return Report((), state.point.value, state.point.residual, solved, status)

    def finish(self, problem: Any, found: Solution, state: Any) -> Outcome:
        """Only a derivative uses the scales, and without one they are not compiled."""
        model, point, stages = problem.model, state.point, problem.stages
        gradient = stages.gradient + stages.hvp(point.x)
        quadratic = dataclasses.replace(stages, gradient=gradient)
        c = problem.offsets + stages.jvp(point.x)
        at = Iterate(point.x, point.y, point.value, c, quadratic)
        scales, hard = estimate_scales(model, at, None), jnp.full_like(c, jnp.inf)
        measured = measure(
            Setup(model, self.rtol, self.atol, at, scales), scales, at, hard
        )
        paid = jnp.where(model.priced & (point.violation > 0), model.excess(c), 0)
        active = ((point.y != 0) | model.equality) & (paid == 0)
        return outcome_at(point, measured, scales, active, paid)._replace(
            qp_steps=state.qp_steps
        )


def solve_directly(
    loop_fn: Callable[..., Any], method: SQP, problem: Any, max_qp_steps: int | None
) -> Any:
    """Runs the driver's loop on the QP, and on `method` if the cost is not convex."""
    known = _known_matrices(problem)
    one = _OneQP(method.rtol, method.atol, known=known, max_qp_steps=max_qp_steps)
    direct = loop_fn(one, problem, None)
    if _is_convex(known[0]):
        return direct
    return cond(
        direct[0].status == Status.NON_CONVEX,
        lambda: loop_fn(method, problem, None),
        lambda: direct,
    )

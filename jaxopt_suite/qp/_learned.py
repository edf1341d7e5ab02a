"""The ADMM of `_admm` with the parameters of a policy: to solve with, and to unroll."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import optax
from jax import Array, lax

from jaxopt_suite._core import while_loop
from jaxopt_suite._kernels import vary_like
from jaxopt_suite._numerics import largest
from jaxopt_suite.qp._log import Log, Recorder
from jaxopt_suite.qp._optimality import Point, better, force, measure
from jaxopt_suite.qp._policy import DeepFlexQP, blank_memory, decide
from jaxopt_suite.qp._precision import precision_of
from jaxopt_suite.qp._problem import Problem

_CG_RTOL = 0.01


class State(NamedTuple):
    """An iterate, and what the policy remembers."""

    x: Array
    rows: Array  # C x
    z: Array
    y: Array
    dz: Array  # the changes in the last step
    dy: Array
    steps: Array
    memory: tuple[Array, Array]


def _start(problem: Problem, policy: DeepFlexQP, x: Array, y: Array) -> State:
    rows, zero = problem.form.rows(x), jnp.zeros_like(y)
    z = jnp.clip(rows, problem.lower, problem.upper)
    z = jnp.where(abs(y) >= problem.penalty, rows, z)
    state = State(x, rows, z, y, zero, zero, zero + 1, blank_memory(policy, len(y)))
    return vary_like(state, state, policy, problem.q)


def residuals(problem: Problem, state: State) -> tuple[Array, Array]:
    """Returns the primal and the dual residual, which both vanish at a solution."""
    form = problem.form
    dual = form.hessian(state.x) + problem.q + form.columns(state.y)
    return state.rows - state.z, dual


def _features(problem: Problem, state: State) -> Array:
    """Describes each row, alike for both its sides and at any size of the residuals."""
    primal, dual = residuals(problem, state)
    lower, upper, tiny = problem.lower, problem.upper, precision_of(dual).negligible
    of_primal, of_dual = largest(primal) + tiny, largest(dual) + tiny
    size = of_primal + of_dual
    equality, above, below = lower == upper, upper - state.z, state.z - lower
    side = jnp.where(jnp.where(equality, state.y >= 0, above <= below), 1, -1)
    slack, y = jnp.clip(jnp.minimum(above, below), -1e6, 1e6), abs(state.y)
    ratios = jnp.stack(
        [
            y,
            slack,
            0.1 * y / size,
            0.1 * slack / size,
            3 * side * primal / of_primal,
            3 * side * state.dz / (largest(state.dz) + tiny),
            3 * side * state.dy / (largest(state.dy) + tiny),
            side * state.dz / (abs(slack) + abs(state.dz) / 10 + tiny),
            side * state.dy / (y + abs(state.dy) / 10 + tiny),
            side * problem.form.rows(dual) / of_dual,
        ],
        1,
    )
    plain = (
        1,
        equality,
        (y > 0) & ~equality,
        slack < 0,
        y / (problem.penalty + tiny),
        jnp.log(state.steps) / 5,
        jnp.tanh(jnp.log(of_primal / of_dual) / 5),
        jnp.tanh(jnp.log(size) / 8),
    )
    columns = [jnp.broadcast_to(jnp.asarray(x, y.dtype), y.shape) for x in plain]
    return jnp.hstack([jnp.stack(columns, 1), 1.5 * ratios / (1 + abs(ratios))])


def _choose(
    problem: Problem, policy: DeepFlexQP, state: State
) -> tuple[State, Callable[[State], State]]:
    """Asks the policy and factors. Returns the state, and the step to take from it."""
    form, precision = problem.form, precision_of(state.x)
    features = _features(problem, lax.stop_gradient(state))
    (steps, headroom, relaxation), memory = decide(policy, features, state.memory)
    limit = precision.step_range**0.7 if form.direct else 30.0
    free = jnp.isinf(problem.lower) & jnp.isinf(problem.upper)
    steps = jnp.where(free, 1e-6, jnp.clip(steps, 1 / limit, limit))
    shift = jnp.asarray(precision.proximal, steps.dtype)
    factor = form.factor(shift, lax.stop_gradient(steps))

    # An infinite bound would make the derivative in the step size NaN.
    bounded = problem._replace(
        lower=jnp.maximum(problem.lower, -1e30), upper=jnp.minimum(problem.upper, 1e30)
    )

    def matvec(x: Array) -> Array:
        return form.hessian(x) + shift * x + form.columns(steps * form.rows(x))

    def solve(_: Any, rhs: Array) -> Array:
        return form.solve(factor, rhs, _CG_RTOL)

    def step(state: State) -> State:
        primal, dual = residuals(problem, state)
        slope = dual + form.columns(steps * primal)
        x = state.x - lax.custom_linear_solve(matvec, slope, solve, symmetric=True)
        rows = form.rows(x)
        relaxed = state.z + relaxation * (rows - state.z)
        penalty = jnp.minimum(abs(state.y) + headroom, problem.penalty)
        y = jnp.clip(force(bounded, relaxed, state.y, steps), -penalty, penalty)
        # Within its penalty a row's target lies in its interval, to the last bit.
        z = relaxed + (state.y - y) / steps
        inside = jnp.clip(relaxed + state.y / steps, problem.lower, problem.upper)
        z = jnp.where(abs(y) < penalty, inside, z)
        return State(x, rows, z, y, z - state.z, y - state.y, steps, memory)

    return state._replace(steps=steps, memory=memory), step


def unroll(
    problem: Problem, policy: DeepFlexQP, count: int, watch_fn: Callable[[State], Array]
) -> Array:
    """Returns a number for each step from 0, differentiable in the policy."""
    period = min(policy.refactor_every, count)

    def block(state: State, _: None) -> tuple[State, Array]:
        state, step = _choose(problem, policy, state)

        def watched(state: State, _: None) -> tuple[State, Array]:
            state = step(state)
            return state, watch_fn(state)

        return lax.scan(watched, state, length=period)

    zeros = jnp.zeros_like(problem.q), jnp.zeros_like(problem.lower)
    first = _start(problem, policy, *zeros)
    return lax.scan(block, first, length=-(-count // period))[1].ravel()[:count]


def run(
    problem: Problem,
    policy: DeepFlexQP,
    start: Point,
    wanted: Array,
    log: Log,
    recorder: Recorder,
) -> tuple[Point, Log]:
    """Steps until the test passes or the horizon ends. Returns the best point."""
    last = log.steps + policy.horizon

    def running(carry: tuple[State, Point, Log], end: Array) -> Array:
        _, best, log = carry
        # The default tolerance is left to a polish.
        ripe = problem.exact & (best.merit <= precision_of(best.x).near / 10)
        return (
            wanted
            & (best.error > 1)
            & ~ripe
            & (log.steps < end)
            & recorder.has_steps(log)
        )

    def block(carry: tuple[State, Point, Log]) -> tuple[State, Point, Log]:
        state, step = _choose(problem, policy, carry[0])
        end = jnp.minimum(carry[2].steps + policy.refactor_every, last)

        def advance(carry: tuple[State, Point, Log]) -> tuple[State, Point, Log]:
            state = step(carry[0])
            best = better(measure(problem, state.x, state.y), carry[1])
            return state, best, recorder.record(carry[2], best)

        if policy.refactor_every == 1:
            return advance((state, *carry[1:]))
        return while_loop(
            lambda carry: running(carry, end), advance, (state, *carry[1:])
        )

    first = _start(problem, policy, start.x, start.y)
    _, best, log = while_loop(
        lambda carry: running(carry, last), block, (first, start, log)
    )
    # Relative to its own size, a point that a poor policy flung far off may look good.
    nearer = (best.error <= 1) | (best.residuals[:2].max() <= start.residuals.max())
    return optax.tree.where(nearer, best, start), log

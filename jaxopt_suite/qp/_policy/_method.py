"""Deep FlexQP: the ADMM of `_flexqp.py`, with parameters that a network chooses.

Oshin et al., "Deep FlexQP: Accelerated Nonlinear Programming via Deep Unfolding",
arXiv 2512.01565. With features f_i of row i, and an LSTM's memory h_i, a step is

    rho_i, m_i, h_i = network(f_i, h_i),    alpha = network(mean of the h_i),
    x, z, y <- admm_step(rho, alpha, mu = min(|y| + m, penalty)).

That is `_choose`. The features are ours, as the paper's were not at hand.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import optax
from jax import Array, lax

from jaxopt_suite._core import ZERO, custom_linear_solve, scan, while_loop
from jaxopt_suite._numerics import largest
from jaxopt_suite.qp._constants import TUNING, precision_of
from jaxopt_suite.qp._flexqp import (
    Iterate,
    Parameters,
    admm_step,
    first_iterate,
    is_ready,
)
from jaxopt_suite.qp._log import Log
from jaxopt_suite.qp._optimality import GAP, Point, better, measure
from jaxopt_suite.qp._policy._families import Scaled
from jaxopt_suite.qp._policy._network import DeepFlexQP, Memory
from jaxopt_suite.qp._problem import Problem

_CG_RTOL = 0.01
_CG_RHO_LIMIT = 30.0  # with more, conjugate gradients converge too slowly


class _State(NamedTuple):
    now: Iterate
    dz: Array  # the changes in the last step
    dy: Array
    rho: Array
    memory: Memory


def _choose(
    problem: Problem, policy: DeepFlexQP, state: _State
) -> Callable[[_State], _State]:
    """Asks the policy and factors. Returns the step with its parameters."""
    form, precision = problem.form, precision_of(state.rho)
    features = _features(problem, lax.stop_gradient(state))
    (rho, headroom, alpha), memory = policy._decide(features, state.memory)
    limit = precision.step_range**0.7 if form.direct else _CG_RHO_LIMIT
    free = jnp.isinf(problem.lower) & jnp.isinf(problem.upper)
    rho = jnp.where(free, TUNING.free_rho, jnp.clip(rho, 1 / limit, limit))
    sigma = jnp.asarray(precision.proximal, rho.dtype)
    factor = form.factor(sigma, lax.stop_gradient(rho))
    solve_fn = functools.partial(
        custom_linear_solve,
        functools.partial(form.multiply, sigma, rho),
        solve=lambda _, b: form.solve(factor, b, _CG_RTOL),
        symmetric=True,
    )
    # An infinite bound would make the derivative in rho NaN.
    bounded = problem._replace(
        lower=jnp.maximum(problem.lower, -1e30), upper=jnp.minimum(problem.upper, 1e30)
    )

    def step(state: _State) -> _State:
        last = state.now
        mu = jnp.minimum(abs(last.y) + headroom, problem.penalty)
        now = admm_step(bounded, Parameters(rho, alpha, mu, solve_fn), last)
        # The features need z in its interval to the last bit, unless y is at mu.
        inside = jnp.clip(now.z + now.y / rho, problem.lower, problem.upper)
        now = now._replace(z=jnp.where(abs(now.y) < mu, inside, now.z))
        return _State(now, now.z - last.z, now.y - last.y, rho, memory)

    return step


def _start(problem: Problem, policy: DeepFlexQP, x: Array, y: Array) -> _State:
    zero, memory = jnp.zeros_like(y), policy._blank_memory(len(y))
    now = first_iterate(problem, x, y)
    # A row that a warm start's multiplier holds must begin on its bound. A large rho
    # would else keep it off that, and lose the multiplier.
    held = jnp.clip(now.Cx + y, problem.lower, problem.upper)
    now = now._replace(z=jnp.where(abs(y) < problem.penalty, held, now.z))
    return _State(now, zero, zero, zero + 1, memory)


def residuals(problem: Problem, now: Iterate) -> tuple[Array, Array]:
    """Returns the primal and the dual residual, which both vanish at a solution."""
    return now.Cx - now.z, problem.gradient(now.x, now.y)


def _features(problem: Problem, state: _State) -> Array:
    """Describes each row, alike for both its sides and at any size of the residuals."""
    now = state.now
    primal, dual = residuals(problem, now)
    lower, upper, tiny = problem.lower, problem.upper, precision_of(dual).negligible
    of_primal, of_dual = largest(primal) + tiny, largest(dual) + tiny
    size = of_primal + of_dual
    equality, above, below = lower == upper, upper - now.z, now.z - lower
    side = jnp.where(jnp.where(equality, now.y >= 0, above <= below), 1, -1)
    slack, y = jnp.clip(jnp.minimum(above, below), -1e6, 1e6), abs(now.y)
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
            side * problem.form.jvp(dual) / of_dual,
        ],
        1,
    )
    plain = (
        1,
        equality,
        (y > 0) & ~equality,
        slack < 0,
        y / (problem.penalty + tiny),
        jnp.log(state.rho) / 5,
        jnp.tanh(jnp.log(of_primal / of_dual) / 5),
        jnp.tanh(jnp.log(size) / 8),
    )
    columns = [jnp.broadcast_to(jnp.asarray(x, y.dtype), y.shape) for x in plain]
    return jnp.hstack([jnp.stack(columns, 1), 1.5 * ratios / (1 + abs(ratios))])


def unroll(
    one: Scaled,
    policy: DeepFlexQP,
    count: int,
    watch_fn: Callable[[Iterate], Array],
) -> Array:
    """Returns a number for each step from the start, differentiable in the policy."""
    problem, period = one.problem, min(policy.refactor_every, count)

    def block(state: _State, _: None) -> tuple[_State, Array]:
        step = _choose(problem, policy, state)

        def watched(state: _State, _: None) -> tuple[_State, Array]:
            state = step(state)
            return state, watch_fn(state.now)

        return scan(watched, state, length=period)

    first = _start(problem, policy, one.x, one.y)
    _, seen = scan(block, first, length=-(-count // period))
    return seen.ravel()[:count]


class _Budgeted(NamedTuple):
    state: _State
    x: Array  # the best step's
    y: Array
    error: Array
    steps: Array = ZERO


def run_within_budget(
    one: Scaled, policy: DeepFlexQP, budget: int, reduction: Array
) -> tuple[Array, Array, Array, Array]:
    """Takes the steps that `unroll` does, until the residual has fallen by a factor.

    Beyond the policy's horizon its last choice stays. Returns the best step's x and y,
    the number of steps, and whether any was finite.
    """

    def running(run: _Budgeted, end: Array | int = budget) -> Array:
        return (run.steps < end) & (run.error > reduction)

    def block(run: _Budgeted) -> _Budgeted:
        step, end = _choose(one.problem, policy, run.state), run.steps + period
        end = jnp.where(end < min(policy.horizon, budget), end, budget)

        def advance(run: _Budgeted) -> _Budgeted:
            state = step(run.state)
            x, Cx, _, y = state.now
            error = one.reduction(x, Cx, y)
            new, old = (x, y, error), (run.x, run.y, run.error)
            x, y, error = optax.tree.where(error < run.error, new, old)
            return _Budgeted(state, x, y, error, run.steps + 1)

        if period == 1 and budget <= policy.horizon:
            return advance(run)
        return while_loop(lambda run: running(run, end), advance, run)

    period, worst = policy.refactor_every, jnp.full((), jnp.inf, one.x.dtype)
    first = _Budgeted(_start(one.problem, policy, one.x, one.y), one.x, one.y, worst)
    last = while_loop(running, block, first)
    return last.x, last.y, last.steps, last.error < jnp.inf


class _Run(NamedTuple):
    state: _State
    best: Point
    log: Log


def run_policy(
    problem: Problem, policy: DeepFlexQP, start: Point, enabled: Array, log: Log
) -> tuple[Point, Log]:
    """Steps until the test passes or the horizon ends. Returns the best point."""
    horizon = log.steps + policy.horizon

    def running(run: _Run, end: Array = horizon) -> Array:
        allowed = enabled & (run.log.steps < end) & run.log.has_steps
        return allowed & ~is_ready(problem, run.best)

    def block(run: _Run) -> _Run:
        step = _choose(problem, policy, run.state)
        end = jnp.minimum(run.log.steps + policy.refactor_every, horizon)

        def advance(run: _Run) -> _Run:
            state = step(run.state)
            best = better(measure(problem, state.now.x, state.now.y), run.best)
            return _Run(state, best, run.log.record(best))

        if policy.refactor_every == 1:
            return advance(run)
        return while_loop(lambda run: running(run, end), advance, run)

    first = _Run(_start(problem, policy, start.x, start.y), start, log)
    _, best, log = while_loop(running, block, first)
    # Relative to its own size, a point that a poor policy sent far off may look good.
    nearer = (best.error <= 1) | (best.residuals[:GAP].max() <= start.residuals.max())
    return optax.tree.where(nearer, best, start), log

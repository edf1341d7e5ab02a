"""The steps of the regularized Newton method and their tests, on flat vectors."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array

from jaxopt_suite._core import (
    RUNNING,
    Status,
    first_status,
    linear_solve,
    stop_gradient,
    while_loop,
)
from jaxopt_suite._kernels import vary_like
from jaxopt_suite._numerics import conjugate_gradients, matmul, shifted_solve
from jaxopt_suite.solvers._curvature import (
    Linear,
    curvature_at,
    hessian,
)
from jaxopt_suite.solvers._decrement import dense_test, iterative_test
from jaxopt_suite.solvers._metric import Metric
from jaxopt_suite.solvers._problem import (
    Problem,
)

_MOST_TRIALS, _CG_RTOL = 60, 1e-4


class _Point(NamedTuple):
    x: Array
    value: Array
    gradient: Array
    norm: Array


class State(NamedTuple):
    """What one step hands to the next."""

    point: _Point
    gamma: Array
    solves: Array
    flatness: Array  # a guess of the Newton decrement over the gradient's norm
    tested: Array  # whether that guess comes from a test
    status: Array


class _Trial(NamedTuple):
    point: _Point
    gamma: Array
    accepted: Array
    last: Array  # whether the search ends here
    solves: Array


@dataclasses.dataclass
class Newton:
    """The iteration, on flat vectors."""

    problem: Problem
    curvature: Any
    metric: Metric
    linear_solver: Any
    dense: bool
    dense_test: bool
    adaptive: bool
    cg_steps: int
    least_size: Array  # smaller entries of x count as 0, which no step would reach
    rtol: Array
    atol: Array
    target: Array

    def at(self, x: Array) -> _Point:
        value, gradient = stop_gradient(jax.value_and_grad(self.problem)(x))
        return vary_like(_Point(x, value, gradient, self.metric.dual_norm(gradient)), x)

    def _solver(self, linear: Linear, point: _Point) -> tuple[Any, Array]:
        """Returns the step as a function of the damping, and `x @ H @ x` or more."""
        metric, x = self.metric, point.x
        if self.dense:
            matrix = stop_gradient(linear.matrix())
            stiffness = matmul(abs(x), matmul(abs(matrix), abs(x)))
            if self.linear_solver is None:
                return lambda damping: shifted_solve(
                    matrix + damping * metric.dense(x), 0, -point.gradient
                ), stiffness
            linear = Linear(lambda v: matmul(matrix, v), lambda: matrix)
        else:
            stiffness = matmul(abs(x), abs(stop_gradient(linear.matvec(x))))

        def step(damping: Array) -> Array:
            def matvec(v: Array) -> Array:
                product = stop_gradient(linear.matvec(metric.restore(v)))
                return metric.whiten(product) + damping * v

            b = metric.whiten(-point.gradient)
            if self.linear_solver is None:
                found = conjugate_gradients(
                    matvec, b, rtol=_CG_RTOL, max_steps=self.cg_steps
                )
                return metric.restore(found)
            return metric.restore(_with_lineax(matvec, b, self.linear_solver))

        return step, stiffness

    def step(self, state: State) -> State:
        point, eps = state.point, float(jnp.finfo(state.gamma.dtype).eps)
        linear = curvature_at(self.curvature, self.problem, point.x)
        solve, stiffness = self._solver(linear, point)
        noise = 8 * eps * (abs(point.value) + stiffness)

        def attempt(last: _Trial) -> _Trial:
            gamma = last.gamma / 2
            damping = point.norm / gamma
            step = solve(damping)
            trial = self.at(point.x + step)
            moved = (trial.x != point.x).any()
            accepted = moved & jnp.isfinite(trial.value) & jnp.isfinite(trial.norm)
            if self.adaptive:
                wanted = trial.norm * (trial.norm / damping) / 8
                gain = point.value - trial.value
                # Where rounding hides the gain, the slopes at both ends give it.
                sloped = -matmul(point.gradient + trial.gradient, step) / 2
                hidden = (abs(gain) <= noise) & (sloped <= noise)
                falls = (sloped >= wanted) & (sloped > 0)
                accepted &= jnp.where(hidden, falls, gain >= wanted)
            # An indefinite matrix gives no step at all, and needs more damping.
            hopeless = ~moved & step.any() | (not self.adaptive)
            return _Trial(trial, gamma, accepted, accepted | hopeless, last.solves + 1)

        gamma = state.gamma
        if self.adaptive:
            gamma = jnp.maximum(gamma, 1024 * eps * self.metric.norm(point.x))
        no = jnp.array(False)
        trial, gamma, accepted, _, solves = while_loop(
            lambda trial: ~trial.last & (trial.solves < _MOST_TRIALS),
            attempt,
            _Trial(point, 2 * gamma, no, no, jnp.int32(0)),
        )
        step = trial.x - point.x
        if self.adaptive:
            gamma = jnp.minimum(2 * gamma, 2**20 * self.metric.norm(step))
        flatness = jnp.sqrt(abs(matmul(point.gradient / point.norm, step)) / point.norm)
        following = State(
            optax.tree.where(accepted, trial, point),
            jnp.where(accepted, gamma, state.gamma),
            state.solves + solves,
            jnp.where(state.tested | ~accepted, state.flatness, flatness),
            state.tested,
            first_status((~accepted, Status.STALLED)),
        )
        return self.judged(following)

    def start(self, x: Array, gamma: Array, warm: bool) -> State:
        """Only a warm start is likely enough to be a minimum to be tested at once."""
        flatness = jnp.full_like(gamma, 0 if warm else jnp.inf)
        state = State(
            self.at(x),
            gamma,
            jnp.int32(0),
            flatness,
            jnp.array(False),
            jnp.int32(RUNNING),
        )
        return self.judged(state)

    def judged(self, state: State) -> State:
        """Runs the costly test of a minimum, if a guess says that it might pass."""
        point, eps = state.point, float(jnp.finfo(state.gamma.dtype).eps)
        sizes, allowed = abs(point.x) + self.least_size, self.rtol**2 * abs(point.value)
        enough = (point.norm < self.atol) | (point.value <= self.target)
        guess = state.flatness * point.norm
        near = state.flatness * guess <= 64 * eps * self.metric.norm(sizes)
        due = (guess**2 <= 4 * allowed) | near | (point.norm == 0)
        due = (due | (state.status == Status.STALLED)) & ~enough

        def test(_: tuple[State, Array]) -> tuple[State, Array]:
            linear = hessian(self.problem, point.x)
            if self.dense_test:
                found = dense_test(
                    stop_gradient(linear.matrix()), point.gradient, sizes
                )
            else:
                found = iterative_test(
                    lambda v: stop_gradient(linear.matvec(v)),
                    point.gradient,
                    sizes,
                    10 * self.cg_steps,
                )
            decrement, stiffness, saddle = found
            passed = decrement <= allowed + 16 * eps**2 * stiffness
            passed &= jnp.isfinite(stiffness)
            # Unless it is stuck there, the iteration may yet slide off a saddle.
            stuck = (state.status == Status.STALLED) | (point.norm == 0)
            status = first_status(
                (passed & ~saddle, Status.SOLVED),
                (passed & stuck, Status.NON_CONVEX),
                (stuck, Status.STALLED),
            )
            flatness = jnp.sqrt(decrement) / point.norm
            known = jnp.isfinite(flatness)
            following = state._replace(
                flatness=jnp.where(known, flatness, state.flatness),
                tested=known,
                status=status,
            )
            return following, jnp.array(False)

        # Unlike a cond, a loop is skipped under vmap too when no element needs it.
        carry = state, due & jnp.isfinite(point.value) & jnp.isfinite(point.norm)
        state = while_loop(lambda carry: carry[1], test, carry)[0]
        lost = (state.status == Status.STALLED) & (
            point.value < -eps * jnp.finfo(point.value.dtype).max
        )
        status = first_status(
            (enough, Status.SOLVED), (lost, Status.UNBOUNDED), (True, state.status)
        )
        return state._replace(status=status)


def _with_lineax(matvec: Callable[[Array], Array], b: Array, solver: Any) -> Array:
    import lineax as lx

    tags = lx.positive_semidefinite_tag
    return linear_solve(matvec, b, linear_solver=solver, tags=tags)

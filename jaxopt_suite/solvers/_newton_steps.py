"""The steps of the regularized Newton method, on flat vectors.

The paper's step measures lengths in a fixed metric. Where that does not suit the
unknowns' units, and close to the end, a refinement on the true Hessian takes over.
"""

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
    while_loop,
)
from jaxopt_suite._kernels import vary_like
from jaxopt_suite._numerics import conjugate_gradients, matmul, shifted_solve
from jaxopt_suite.solvers._curvature import (
    Linear,
    curvature_at,
    hessian,
)
from jaxopt_suite.solvers._hessian_model import Dense, MatrixFree, is_isolated
from jaxopt_suite.solvers._metric import Metric
from jaxopt_suite.solvers._newton_refinement import Point, Refinement, Test, falls
from jaxopt_suite.solvers._problem import Problem
from jaxopt_suite.solvers._rounding import precision, vanishing, when

_MOST_TRIALS, _CG_RTOL = 60, 1e-4
# The identity is a poor metric if the curvature's diagonal spreads more widely than
# this, or if exact Newton steps have not ended after this many.
_WIDEST_DIAGONAL, _MOST_PLAIN_STEPS = 1e6, 64
# The refinement has stalled after this many steps that show no progress.
_MOST_IDLE = 30


class State(NamedTuple):
    """What one step hands to the next."""

    point: Point
    gamma: Array
    steps: Array
    solves: Array
    flatness: Array  # a guess of the Newton decrement's root over the gradient's norm
    tested: Array  # whether that guess comes from a test
    refining: Array  # whether the refinement has taken over for good
    damping: Array  # the refinement's
    decrement: Array  # at its last step
    idle: Array
    extent: Array  # the largest size that each unknown has had
    basis: Array  # for derivatives
    status: Array


class _Trial(NamedTuple):
    point: Point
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
    rtol: Array
    atol: Array
    target: Array

    def at(self, x: Array) -> Point:
        value, gradient = jax.value_and_grad(self.problem)(x)
        return vary_like(Point(x, value, gradient, self.metric.dual_norm(gradient)), x)

    def _solver(self, linear: Linear, point: Point) -> tuple[Any, Array, Array]:
        """Returns the step as a function of the damping, and two facts of the matrix.

        They are `x @ H @ x` or more, and whether its diagonal is badly scaled.
        """
        metric, x, uneven = self.metric, point.x, jnp.array(False)
        if self.dense:
            matrix = linear.matrix()
            stiffness = matmul(abs(x), matmul(abs(matrix), abs(x)))
            diagonal = abs(jnp.diag(matrix))
            uneven = (
                (diagonal > 0) & (_WIDEST_DIAGONAL * diagonal < diagonal.max())
            ).any()
            if self.linear_solver is None:
                return (
                    lambda damping: shifted_solve(
                        matrix + damping * metric.dense(x), 0, -point.gradient
                    ),
                    stiffness,
                    uneven,
                )
            linear = Linear(lambda v: matmul(matrix, v), lambda: matrix)
        else:
            stiffness = matmul(abs(x), abs(linear.matvec(x)))

        def step(damping: Array) -> Array:
            def matvec(v: Array) -> Array:
                product = linear.matvec(metric.restore(v))
                return metric.whiten(product) + damping * v

            b = metric.whiten(-point.gradient)
            if self.linear_solver is None:
                found = conjugate_gradients(
                    matvec, b, rtol=_CG_RTOL, max_steps=self.cg_steps
                ).x
                return metric.restore(found)
            return metric.restore(_with_lineax(matvec, b, self.linear_solver))

        return step, stiffness, uneven

    def _plain_step(self, state: State, due: Array) -> State:
        """Takes the paper's step."""
        point, eps = state.point, float(jnp.finfo(state.gamma.dtype).eps)
        linear = curvature_at(self.curvature, self.problem, point.x)
        solve, stiffness, uneven = self._solver(linear, point)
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
            _Trial(point, 2 * gamma, no, ~due, jnp.int32(0)),
        )
        step = trial.x - point.x
        if self.adaptive:
            gamma = jnp.minimum(2 * gamma, 2**20 * self.metric.norm(step))
        flatness = jnp.sqrt(abs(matmul(point.gradient / point.norm, step)) / point.norm)
        slow = self.curvature == "exact" and state.steps >= _MOST_PLAIN_STEPS
        unsuited = (uneven | slow) & (self.metric.matrix is None)
        unsuited |= vanishing(point.x, trial.x, state.extent).any()
        return state._replace(
            point=optax.tree.where(accepted, trial, point),
            gamma=jnp.where(accepted, gamma, state.gamma),
            solves=state.solves + solves,
            flatness=jnp.where(state.tested | ~accepted, state.flatness, flatness),
            refining=~accepted | unsuited & self.adaptive,
        )

    def _allowed(self, point: Point) -> Array:
        """Returns the decrement below which a point is close to the end."""
        return 4 * jnp.maximum(self.rtol**2, precision(point.x)) * abs(point.value)

    def _refine(self, state: State, due: Array) -> State:
        """Tests the point. If it is close or `refining`, steps and tests again."""
        point, eps = state.point, precision(state.gamma)
        matvec = hessian(self.problem, point.x).matvec
        if self.dense_test:
            model = Dense.of(matvec, point.gradient, due)
        else:
            model = MatrixFree.of(matvec, point.gradient, 10 * self.cg_steps)
        refinement = Refinement(self.problem, self.at, matvec, model)

        def moved(state: State, test: Test) -> tuple[State, Array]:
            """Returns the next state, and whether this Hessian still serves there."""
            rounding = eps**1.5 * refinement.stiffness(point.x)
            close = test.decrement <= self._allowed(point) + rounding
            moves = due & ~test.stationary & (close | state.refining)
            found = refinement.search(
                point, test.slopes, state.damping, state.extent, moves
            )
            slow = found.hidden & (2 * test.decrement > state.decrement)
            # A large independent term hides the gains of real steps along a valley.
            slow &= ~test.steep
            idle = state.idle + (slow & ~falls(point, found.point))
            stuck = state.refining & ~found.accepted | (idle >= _MOST_IDLE)
            flatness = jnp.sqrt(test.decrement) / point.norm
            known = jnp.isfinite(flatness)
            return state._replace(
                point=optax.tree.where(found.accepted, found.point, point),
                solves=state.solves + jnp.frexp(found.growth)[1] - 2,
                flatness=jnp.where(known, flatness, state.flatness),
                tested=known,
                refining=moves,
                damping=found.damping,
                decrement=test.decrement,
                idle=idle,
                status=first_status((stuck, Status.STALLED)),
            ), found.accepted & close & self.dense_test

        def visit(carry: tuple[State, Array, Array, Array]) -> Any:
            state, _, _, first = carry
            test = refinement.test(
                state.point, self.rtol, due & (state.refining | ~first)
            )
            kept = state, jnp.array(False)
            state, again = when(first, lambda: moved(state, test), kept, point.x)
            return state, test.stationary, again, jnp.array(False)

        yes = jnp.array(True)
        state, stationary, *_ = while_loop(
            lambda c: c[2], visit, (state, ~yes, due, yes)
        )
        status = first_status(
            (refinement.is_minimum(state.point, stationary), Status.SOLVED),
            (stationary & model.saddle, Status.NON_CONVEX),
            (stationary, Status.STALLED),
            (True, state.status),
        )
        return state._replace(basis=model.basis(), status=status)

    def start(self, x: Array, gamma: Array, warm: bool) -> State:
        """Only a warm start is likely enough to be a minimum to be tested at once."""
        zero, no, ones = jnp.int32(0), jnp.array(False), jnp.ones_like(x)
        state = State(
            point=self.at(x),
            gamma=gamma,
            steps=zero,
            solves=zero,
            flatness=jnp.full_like(gamma, 0 if warm else jnp.inf),
            tested=no,
            refining=no,
            damping=jnp.zeros_like(gamma),
            decrement=jnp.full_like(gamma, jnp.inf),
            idle=zero,
            extent=abs(x),
            basis=jnp.diag(ones) if self.dense_test else ones,
            status=jnp.int32(RUNNING),
        )
        return self._judged(state)

    def step(self, state: State) -> State:
        """Runs the costly test if a guess says that it might pass, and takes a step."""
        point, eps = state.point, precision(state.gamma)
        guess = state.flatness * point.norm
        near = state.flatness * guess <= 64 * eps * self.metric.norm(point.x)
        near |= (guess**2 <= self._allowed(point)) | (point.norm == 0)
        # Under vmap a finished element goes on, and must not ask for costly work.
        finite = jnp.isfinite(point.value) & jnp.isfinite(point.norm)
        due = finite & (state.status == RUNNING) & (near | state.refining)
        tested = when(due, lambda: self._refine(state, due), state, point.x)
        plain = finite & (tested.status == RUNNING) & ~tested.refining
        state = when(plain, lambda: self._plain_step(tested, plain), tested, point.x)
        extent = jnp.maximum(state.extent, abs(state.point.x))
        return self._judged(state._replace(steps=state.steps + 1, extent=extent))

    def may_be_isolated(self, state: State) -> Array | bool:
        """False if the run ended in a dense test whose Hessian is partly rounding."""
        if not self.dense_test:
            return True
        untested = (state.status == RUNNING) | self._enough(state.point)
        return untested | is_isolated(self.problem, state.point.x, state.basis)

    def _enough(self, point: Point) -> Array:
        return (point.norm < self.atol) | (point.value <= self.target)

    def _judged(self, state: State) -> State:
        point, limits = state.point, jnp.finfo(state.gamma.dtype)
        enough = self._enough(point)
        lost = (state.status == Status.STALLED) & (
            point.value < -limits.eps * limits.max
        )
        status = first_status(
            (enough, Status.SOLVED), (lost, Status.UNBOUNDED), (True, state.status)
        )
        return state._replace(status=status)


def _with_lineax(matvec: Callable[[Array], Array], b: Array, solver: Any) -> Array:
    return linear_solve(matvec, b, linear_solver=solver, definite=True)

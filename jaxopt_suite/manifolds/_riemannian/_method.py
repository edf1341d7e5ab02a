"""Four Riemannian descent steps, x+ = Retract(x, p), for gradient g and Hessian H.

The first three are those of "Riemannian Optimization on Relaxed Indicator Matrix
Manifold", arXiv 2503.20505, and the last is that of "Scalable Second-order Riemannian
Optimization for K-means Clustering", arXiv 2509.21675.

    `gradient_step`      p = -t g, with t by Armijo's search
    `conjugate_step`     p = t d, with d+ = -g+ + max(0, <g+, g+ - g> / |g|^2) d
    `trust_region_step`  p lowers <g, p> + <p, H p> / 2 for |p| <= radius
    `cubic_step`         p minimizes <g, p> + <p, H p> / 2 + L |p|^3 / 6
"""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxopt_suite._core import cond, repeat, while_loop
from jaxopt_suite._numerics import (
    backtrack,
    conjugate_gradients,
    probes_on_device,
    ratio,
    safe_norm,
)
from jaxopt_suite.manifolds._riemannian._problem import (
    ManifoldObjective,
    Point,
    ShiftedSolver,
    Trial,
    dot,
)

MethodName = Literal[
    "gradient_descent", "conjugate_gradients", "trust_region", "cubic_newton"
]

# A step is accepted above the first ratio of actual to predicted reduction. The model
# is trusted less below the second, and more above the third (Nocedal and Wright,
# Algorithm 4.1).
_ACCEPTED, _POOR, _GOOD = 0.1, 0.25, 0.75
# Where the conjugate gradients of a trust-region step end.
_CG_RTOL, MAX_CG_STEPS = 0.05, 500
# A cubic step may be this fraction of the model's minimizer. A tighter bracket costs
# more solves than it saves steps.
_SHORTEST = 0.4


class SearchState(NamedTuple):
    """The state of gradient descent and of conjugate gradients."""

    point: Point
    stalled: Array
    direction: Array  # d
    step_size: Array  # the last accepted t
    steepest: Array  # whether d is -g


class TrustState(NamedTuple):
    """The state of the trust-region method."""

    point: Point
    stalled: Array
    radius: Array


class CubicState(NamedTuple):
    """The state of the cubic-regularized Newton method."""

    point: Point
    stalled: Array
    weight: Array  # L
    shift: Array  # a guess of the next L |p| / 2


def gradient_step(problem: ManifoldObjective, state: SearchState) -> SearchState:
    """One step of steepest descent, whose search starts at twice the last t."""
    point, t, accepted = armijo(
        problem, state.point, state.direction, 2 * state.step_size
    )
    t = jnp.where(accepted, t, state.step_size)
    stalled = ~accepted & state.point.face_converged
    return SearchState(point, stalled, -point.gradient, t, state.steepest)


def conjugate_step(problem: ManifoldObjective, state: SearchState) -> SearchState:
    """One step of Polak-Ribiere+, whose search starts at the quadratic's minimum."""
    old, size = state.point, safe_norm(state.direction)
    unit = ratio(state.direction, size)
    curvature = dot(unit, problem.hessian_fn(old)(unit))
    best = ratio(ratio(-dot(old.gradient, unit), curvature), size)
    guess = jnp.where(curvature > 0, best, 2 * state.step_size)
    point, t, accepted = armijo(problem, old, state.direction, guess)
    t = jnp.where(accepted, t, state.step_size)

    scale = safe_norm(old.gradient)
    new = ratio(point.gradient, scale)
    beta = jnp.maximum(dot(new, new - ratio(old.gradient, scale)), 0)
    transported = problem.on_face(point.x, point.face, state.direction)
    direction = beta * transported - point.gradient
    restart = ~accepted | (beta == 0) | ~(dot(direction, new) < 0)
    direction = jnp.where(restart, -point.gradient, direction)
    stalled = ~accepted & state.steepest & old.face_converged
    return SearchState(point, stalled, direction, t, restart)


def trust_region_step(problem: ManifoldObjective, state: TrustState) -> TrustState:
    """Tries Steihaug's step. In a small region it is the projected gradient's."""
    point, radius = state.point, state.radius
    found = conjugate_gradients(
        problem.hessian_fn(point),
        -point.gradient,
        rtol=_CG_RTOL,
        max_steps=MAX_CG_STEPS,
        radius=radius,
    )
    p = found.x
    trial = problem.trial(point, p)
    rho = _reduction_ratio(point, p, dot(p, found.residual - point.gradient) / 2, trial)
    grown = jnp.minimum(2 * radius, safe_norm(point.x))
    kept = jnp.where((rho > _GOOD) & (found.length > radius), grown, radius)
    shrunk = jnp.where(point.face_converged, safe_norm(p), radius) / 4
    radius = jnp.where(rho > _POOR, kept, shrunk)
    stalled = ~(radius > point.shortest_step())
    return TrustState(
        problem.next_point(point, trial, rho > _ACCEPTED), stalled, radius
    )


class _CubicTrial(NamedTuple):
    trial: Trial
    rho: Array
    weight: Array  # the next L
    shift: Array


def cubic_step(problem: ManifoldObjective, state: CubicState) -> CubicState:
    """Triples L until a step is accepted.

    A step is first halved a few times, which costs no linear solve.
    """
    point, solve_fn = state.point, problem.shifted_solver(state.point)

    def attempt(last: _CubicTrial) -> _CubicTrial:
        weight = last.weight
        p, shift = _minimize_cubic(solve_fn, point.gradient, weight, last.shift)
        size, slope = safe_norm(p), -dot(point.gradient, p)

        def shortened(t: Array) -> tuple[tuple[Trial, Array], Array]:
            predicted = (shift / 2 - weight * t * size / 6) * (t * size) ** 2
            predicted += t * (1 - t / 2) * slope
            trial = problem.trial(point, t * p)
            rho = _reduction_ratio(point, t * p, predicted, trial)
            return (trial, rho), ~(rho <= _ACCEPTED)

        blank = last.trial, last.rho
        found = backtrack(shortened, jnp.ones_like(size), 0.5, 5, otherwise=blank)
        t, (trial, rho) = found.size, found.trial
        factor = jnp.where((rho > _GOOD) & (t == 1), 0.5, t**-0.5)
        factor = jnp.where(rho > _ACCEPTED, factor, 3)
        # A step lost in rounding ends the search, as a NaN does.
        rho = jnp.where(
            (size > point.shortest_step()) | (rho > _ACCEPTED), rho, jnp.nan
        )
        return _CubicTrial(trial, rho, factor * weight, jnp.sqrt(factor) * shift)

    zero = jnp.zeros_like(state.shift)
    first = _CubicTrial(point.no_trial(), zero, state.weight, state.shift)
    last = while_loop(lambda x: x.rho <= _ACCEPTED, attempt, first, max_steps=60)
    accepted = last.rho > _ACCEPTED
    return CubicState(
        problem.next_point(point, last.trial, accepted),
        ~accepted & point.face_converged,
        jnp.where(accepted, last.weight, state.weight),
        jnp.where(accepted, last.shift, state.shift),
    )


STEPS: dict[str, Callable[[ManifoldObjective, Any], Any]] = {
    "gradient_descent": gradient_step,
    "conjugate_gradients": conjugate_step,
    "trust_region": trust_region_step,
    "cubic_newton": cubic_step,
}


def first_state(method: str, problem: ManifoldObjective, x: Array) -> Any:
    """Returns a method's state at x, for a first step that is a fraction of |x|."""
    point, stalled, size = problem.point_at(x), jnp.array(False), safe_norm(x)
    if method == "trust_region":
        return TrustState(point, stalled, size / 8)
    if method == "cubic_newton":
        curvature = problem.curvature(point)
        return CubicState(point, stalled, ratio(curvature, size), curvature)
    t = ratio(size, 20 * safe_norm(point.gradient))
    return SearchState(point, stalled, -point.gradient, t, jnp.array(True))


def armijo(
    problem: ManifoldObjective, point: Point, direction: Array, t: ArrayLike
) -> tuple[Point, Array, Array]:
    """Halves t until the retracted step reduces f enough, or is lost in rounding.

    Returns the next point, its t, and whether a step was accepted.
    """
    size, shortest = safe_norm(direction), point.shortest_step()
    t = jnp.minimum(t, ratio(safe_norm(point.x), size))

    def sufficient(trial: Trial) -> Array:
        linear = trial.linear_reduction
        return (linear > 0) & (trial.reduction >= _ACCEPTED * linear)

    def attempt(t: Array) -> tuple[Trial, Array]:
        trial = problem.trial(point, t * direction)
        return trial, sufficient(trial) | ~(t * size > shortest)

    due = 2 * t * size > shortest
    found = backtrack(attempt, t, 0.5, 64, otherwise=point.no_trial(), due=due)
    accepted = sufficient(found.trial)
    return problem.next_point(point, found.trial, accepted), found.size, accepted


def _reduction_ratio(point: Point, p: Array, predicted: Array, trial: Trial) -> Array:
    """Returns actual over predicted reduction, allowing for a p that was cut short."""
    linear = trial.linear_reduction
    corrected = predicted + dot(point.gradient, p) + linear
    expected = jnp.maximum(corrected, jnp.minimum(predicted, linear) / 2)
    return jnp.where(expected > 0, ratio(trial.reduction, expected), -jnp.inf)


class _Bracket(NamedTuple):
    low: Array
    high: Array
    shift: Array  # the next to try
    step: Array  # at `high`
    singular: Array  # whether the matrix is indefinite at `low`
    done: Array


def _minimize_cubic(
    solve_fn: ShiftedSolver, gradient: Array, weight: Array, shift: Array
) -> tuple[Array, Array]:
    """Bisects for the shift that equals `weight * norm(step) / 2`."""

    def narrow(old: _Bracket) -> _Bracket:
        step, definite = solve_fn(old.shift, -gradient)
        wanted = weight * safe_norm(step) / 2
        enough = definite & (wanted <= old.shift)
        low = jnp.where(enough, old.low, old.shift)
        high = jnp.where(enough, old.shift, old.high)
        middle = jnp.sqrt(low) * jnp.sqrt(high)
        # The shift sought is at least `wanted`, so this skips most of the halvings.
        lower = jnp.clip(jnp.sqrt(wanted) * jnp.sqrt(high), high / 16, high / 2)
        return _Bracket(
            low,
            high,
            jnp.where(low == 0, lower, jnp.where(jnp.isinf(high), 2 * low, middle)),
            jnp.where(enough, step, old.step),
            jnp.where(enough, old.singular, ~definite),
            enough & (wanted > _SHORTEST * old.shift) | (high < 1.05 * low),
        )

    zero, no = jnp.zeros_like(shift), jnp.array(False)
    first = _Bracket(zero, zero + jnp.inf, shift, jnp.zeros_like(gradient), no, no)
    found = while_loop(lambda bracket: ~bracket.done, narrow, first, max_steps=100)
    step, shift = found.step, found.high
    length = 2 * shift / weight

    def along_negative_curvature() -> Array:
        """The shifted matrix is nearly singular, so inverse iteration is quick."""

        def inverse_step(v: Array) -> Array:
            v = solve_fn(shift, v)[0]
            return ratio(v, safe_norm(v))

        v = repeat(3, inverse_step, probes_on_device(1, step)[0])
        along = dot(step, v)
        root = jnp.sqrt(along**2 + length**2 - dot(step, step))
        return step + (jnp.where(along < 0, -root, root) - along) * v

    hard_case = found.singular & (safe_norm(step) < _SHORTEST * length)
    return cond(hard_case, along_negative_curvature, lambda: step), shift

"""Sobolev gradient ascent on the dual of the barycenter problem.

Densities have mean 1 here and integrals are means, which the steps' scale relies on.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from jaxopt_suite._core import Report, Solution, Status, first_status, iterate
from jaxopt_suite._kernels import Engine, vary_like
from jaxopt_suite._numerics import solve_poisson
from jaxopt_suite.transport._grid import scatter, splat, transform

SCHEMES = ("balanced", "parallel", "sequential", "random")
_MOMENTUM = 0.6
# While the pushforwards disagree, the momentum at step t is raised to 1 - this / t.
_FORGETTING = 15
# The share of the dual that the estimated gap of a finished run may have.
_LARGEST_GAP = 0.2
# The steps over which the dual's gain is judged.
_WINDOW = 50


@dataclasses.dataclass(frozen=True)
class Settings:
    """What is static. With `pinned`, the second of two densities does not move."""

    scheme: str
    pushforward: str
    engine: Engine
    max_steps: int
    history: bool
    progress: bool
    pinned: bool = False


class Problem(NamedTuple):
    """Normalized data. `status` is `RUNNING` unless the user's data was refused."""

    densities: Array
    weights: Array
    spacing: Array
    status: Array
    learning_rate: optax.ScalarOrSchedule | None
    rtol: Array
    atol: Array
    key: Array | None


class Start(NamedTuple):
    """An earlier run's end, with the dual that it had on its own problem."""

    potentials: Array
    clock: Array
    dual: Array


class _Point(NamedTuple):
    potentials: Array
    duals: Array
    pushed: Array
    smoothed: Array  # the inverse Laplacian of each pushforward, less a shared term


class State(NamedTuple):
    """An iterate, and what is kept of the earlier ones."""

    point: _Point
    velocity: Array | None
    momentum: Array
    count: Array
    # The steps and the sum of the squared gradient norms, those of `init` included.
    clock: Array
    residual: Array
    average: Array
    average_smoothed: Array
    best_potentials: Array
    recent: Array  # a ring of the best duals so far


def _mean(x: Array) -> Array:
    return x.reshape(len(x), -1).mean(1)


def _mix(weights: Array, x: Array) -> Array:
    # On a CPU, XLA's sum over a short first axis is many times slower than this.
    return jnp.tensordot(weights, x, 1, precision="highest")


def _along(numbers: Array, x: Array) -> Array:
    return numbers.reshape(-1, *[1] * (x.ndim - 1))


def on_support(potential: Array, density: Array) -> Array:
    """Leaves the empty cells out of a potential's c-transform."""
    return jnp.where(density > 0, potential, -jnp.inf)


def _estimated_gap(state: State, weights: Array, spacing: Array) -> Array:
    """Returns about what it would cost to make the averaged pushforwards agree.

    A little mass with far to go adds much to the optimum, but so little to the gradient
    that the dual looks flat. The flux that would move it shows it. Flux costs a cell's
    side where the local mass can relay it, and up to the grid's length elsewhere. The
    factor of 1/4 is empirical: this is no bound.
    """
    smoothed = state.average_smoothed - _mix(weights, state.average_smoothed)
    fluxes = []
    for axis, side in enumerate(spacing, 1):
        last = lax.slice_in_dim(smoothed, -1, None, axis=axis)
        fluxes.append(abs(jnp.diff(smoothed, axis=axis, append=last)) / side)
    flux = jnp.sqrt(sum(x**2 for x in fluxes))
    relayed = jnp.sqrt(sum((x * fluxes[i]) ** 2 for i, x in enumerate(spacing)))
    reach = jnp.where(flux < state.average, flux / state.average, 1)
    return (weights * _mean(relayed + flux * reach)).sum() / 4


def ascend(
    problem: Problem, start: Start | None, settings: Settings
) -> tuple[Solution, State]:
    """Maximises the dual from `start`, or from zero if that is missing or stale."""
    densities, weights, spacing = problem[:3]
    count, scheme = len(weights), settings.scheme
    last = jnp.argmax(weights)  # its potential follows from the others
    others = jnp.where(jnp.arange(count) == last, 0, weights)
    peak = jnp.where(_along(weights, densities) > 0, densities, 0).max()
    window = _WINDOW * (max(count - 1, 1) if scheme == "random" else 1)

    def balance(potentials: Array) -> Array:
        return potentials.at[last].set(-_mix(others, potentials) / weights[last])

    @jax.vmap
    def push(potential: Array, density: Array) -> tuple[Array, Array]:
        values, cells = transform(potential, spacing, settings.engine)
        dual = (values * density).mean()
        if settings.pushforward == "argmin":
            return dual, scatter(density, cells)
        return dual, splat(density, values, spacing)

    def evaluate(potentials: Array, own: Array) -> _Point:
        if settings.pinned:
            dual, pushed = push(on_support(potentials[:1], own[1]), own[:1])
            duals = jnp.append(dual, -(potentials[1] * own[1]).mean())
            smoothed = solve_poisson(pushed - own[1], spacing)
            smoothed = jnp.concatenate([smoothed, jnp.zeros_like(smoothed)])
            return _Point(
                potentials, duals, jnp.concatenate([pushed, own[1:]]), smoothed
            )
        duals, pushed = push(potentials, own)
        smoothed = solve_poisson(pushed - densities[last], spacing)
        return _Point(potentials, duals, pushed, smoothed)

    def gradient_norm(point: _Point) -> Array:
        # Differences first, so that equal pushforwards give exactly 0.
        differences = (x - x[last] for x in point[2:])
        pushed, smoothed = (x - _mix(weights, x) for x in differences)
        return jnp.sqrt(jnp.maximum((weights * _mean(pushed * smoothed)).sum(), 0))

    def rate(state: State, curvature: Array | float) -> Array:
        given, (steps, squares) = problem.learning_rate, state.clock
        if given is not None:
            found = given(steps.astype(jnp.int32) - 1) if callable(given) else given
            return jnp.asarray(found, weights.dtype)
        # The optimal potentials' norm is about sqrt(2 dual), and at least this second
        # term. AdaGrad's step for that distance is made to shrink.
        best = jnp.maximum(state.recent.max(), 0)
        distance = jnp.maximum(jnp.sqrt(2 * best), state.residual / peak)
        shrink = jnp.sqrt(jnp.where(squares > 0, squares, 1) * steps)
        return 2 * distance / shrink / curvature

    def agreed(state: State) -> Array:
        allowed = problem.atol + (problem.rtol + _LARGEST_GAP) * state.recent.max()
        return _estimated_gap(state, weights, spacing) <= allowed

    def raised_momentum(state: State) -> Array:
        # A long memory cancels the zigzag, and adds up a faint steady slope.
        high = jnp.minimum(1 - _FORGETTING / state.count.astype(weights.dtype), 0.99)
        return jnp.where(agreed(state), state.momentum, high)

    def move_one(state: State, point: _Point, i: Array) -> _Point:
        curvature = others[i] + others[i] ** 2 / weights[last]
        size = others[i] * rate(state, jnp.where(curvature > 0, curvature, 1))
        change = size * (point.smoothed[last] - point.smoothed[i])
        pair = jnp.stack([i, last]).astype(jnp.int32)
        potentials = balance(point.potentials.at[i].add(change))
        fresh = evaluate(potentials[pair], densities[pair])
        return jax.tree.map(lambda x, new: x.at[pair].set(new), point, fresh)

    def move(state: State) -> State:
        point = state.point
        if scheme == "balanced":
            assert state.velocity is not None
            slope = _mix(weights, point.smoothed) - point.smoothed
            momentum = state.momentum
            if problem.learning_rate is None:
                due = (state.count % _WINDOW == 0) & (state.count > 0)
                momentum = lax.cond(due, raised_momentum, lambda x: x.momentum, state)
            velocity = momentum * state.velocity + slope
            damping = ((1 - momentum) / (1 - _MOMENTUM)) ** 0.5
            change = damping * rate(state, 1.0) * velocity
            state = state._replace(velocity=velocity, momentum=momentum)
        elif scheme == "parallel":
            curvature = others.max() + (others**2).sum() / weights[last]
            sizes = others * rate(state, jnp.where(curvature > 0, curvature, 1))
            change = _along(sizes, densities) * (point.smoothed[last] - point.smoothed)
        elif scheme == "sequential":
            point = lax.fori_loop(
                0, count - 1, lambda i, x: move_one(state, x, i + (i >= last)), point
            )
            return state._replace(point=point)
        else:
            assert problem.key is not None
            key = jax.random.fold_in(problem.key, state.clock[0].astype(jnp.int32))
            movable = jnp.cumsum(others > 0)
            drawn = jax.random.randint(key, (), 0, movable[-1])
            chosen = jnp.argmax(movable > drawn)
            return state._replace(point=move_one(state, point, chosen))
        return state._replace(
            point=evaluate(balance(point.potentials + change), densities)
        )

    def step(state: State) -> State:
        state = move(
            state._replace(clock=state.clock + state.residual ** jnp.array([0, 2]))
        )
        point, steps, best = state.point, state.count + 1, state.recent.max()
        dual = (weights * point.duals).sum()
        # Weights of about t^3 put 94% of the average in the second half of any run.
        # But pushforwards that agree are the barycenter.
        residual = gradient_norm(point)
        share = jnp.where(residual == 0, 1, 4 / (steps + 3).astype(dual.dtype))
        return state._replace(
            count=steps,
            residual=residual,
            average=(1 - share) * state.average + share * _mix(weights, point.pushed),
            average_smoothed=(1 - share) * state.average_smoothed
            + share * point.smoothed,
            best_potentials=jnp.where(
                dual > best, point.potentials, state.best_potentials
            ),
            recent=state.recent.at[steps % (window + 1)].set(jnp.maximum(dual, best)),
        )

    def report(state: State) -> Report:
        best = state.recent.max()
        tolerance = problem.atol + problem.rtol * best
        # One lucky iterate can stand for long, while the others are still far below it.
        flat = best - state.recent.min() < tolerance
        flat &= best - (weights * state.point.duals).sum() < 3 * tolerance
        flat &= state.count >= window
        done = lax.cond(flat, lambda: flat & agreed(state), lambda: flat)
        status = first_status(
            (problem.status >= 0, problem.status),
            (done | (state.residual == 0), Status.FINISHED),
        )
        return Report(state.average, best, state.residual, status=status)

    zero = jnp.zeros_like(densities)
    potentials, clock = zero, jnp.zeros(2, zero.dtype)
    if start is not None:
        # Potentials of an unrelated problem take longer to undo than a cold start.
        dual = (weights * evaluate(balance(start.potentials), densities).duals).sum()
        stale = dual <= jnp.maximum(start.dual / 2, 0)
        potentials, clock = (jnp.where(stale, 0, x) for x in start[:2])
    point = evaluate(balance(potentials), densities)
    state = State(
        point=point,
        velocity=zero if scheme == "balanced" else None,
        momentum=jnp.asarray(_MOMENTUM, zero.dtype),
        count=jnp.int32(0),
        clock=clock,
        residual=gradient_norm(point),
        average=_mix(weights, point.pushed),
        average_smoothed=point.smoothed,
        best_potentials=point.potentials,
        recent=jnp.full(window + 1, (weights * point.duals).sum()),
    )
    traced = [x for x in problem if isinstance(x, Array)]
    found, state = iterate(
        step,
        report,
        vary_like(state, state, traced),
        max_steps=settings.max_steps,
        name="Sobolev ascent",
        best_by="last",
        history=settings.history,
        progress=settings.progress,
    )
    # There is no test of optimality, but a dual that still climbs is far from it.
    back = jnp.minimum(state.count // 4 + 1, window)
    settled = state.recent[(state.count - back) % (window + 1)] > 0.95 * found.value
    settled &= (state.count > 0) & agreed(state)
    # Rounding alone keeps the gradient of equal densities from vanishing.
    level = state.residual <= 10 * jnp.finfo(zero.dtype).eps
    early = (found.status == Status.FINISHED) & ~(settled | level)
    status = jnp.where(early, jnp.int32(Status.MAX_STEPS), found.status)
    return dataclasses.replace(found, status=status), state

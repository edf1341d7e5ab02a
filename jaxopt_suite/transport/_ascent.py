"""Sobolev gradient ascent on the dual of the barycenter problem.

Densities have mean 1 here and integrals are means, which the steps' scale relies on.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from jaxopt_suite._core import Report, Solution, Status, first_status, iterate, only_if
from jaxopt_suite._kernels import Engine, vary_like
from jaxopt_suite._numerics import solve_poisson
from jaxopt_suite.transport._grid import coordinates, scatter, splat, transform

SCHEMES = ("balanced", "parallel", "sequential", "random")
_MOMENTUM = 0.6
# While the duality gap is large, the momentum at step t is raised to 1 - this / t.
_FORGETTING = 15
# The share of the dual that the estimated gap of a finished run may have. Half of it
# ends a run early.
_LARGEST_GAP = 0.05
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
    average_cost: Array  # of the plans that gave those pushforwards
    best_potentials: Array
    recent: Array  # a ring of the best duals so far
    gap: Array  # the last estimate of the duality gap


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


def _slopes(x: Array, spacing: Array) -> list[Array]:
    """Returns the forward differences along each axis, with 0 at the far wall."""
    return [
        jnp.diff(x, axis=axis, append=lax.slice_in_dim(x, -1, None, axis=axis)) / side
        for axis, side in enumerate(spacing, 1)
    ]


def _duality_gap(state: State, problem: Problem, settings: Settings) -> Array:
    """Estimates by how much the averaged plans, made feasible, exceed the best dual.

    Their pushforwards differ by the divergence of a flux. To first order, moving that
    mass costs what the best potentials say. Beyond that a unit of flux costs half the
    length of a hop: at least a cell, more where the density that relays it is thin, and
    the width of an empty region. So a little mass with far to go shows, although the
    dual looks flat. That last part is no strict bound.
    """
    weights, spacing = problem.weights, problem.spacing
    smoothed = state.average_smoothed - _mix(weights, state.average_smoothed)
    fluxes, prices = (_slopes(x, spacing) for x in (smoothed, state.best_potentials))
    linear = sum(_mean(x * y) for x, y in zip(fluxes, prices, strict=True))
    slack = state.average_cost - (weights * linear).sum() - state.recent.max()
    flux = _mix(weights, jnp.sqrt(sum(x**2 for x in fluxes)))
    cells = jnp.sqrt(sum((x * fluxes[i]) ** 2 for i, x in enumerate(spacing)))
    # Between two densities the flux is twice that from each to their mean.
    relayed = 2 * flux < state.average
    hop = jnp.where(relayed, 2 * flux / state.average, 1)
    # The least over y of hypot(hop[y], 2 |x - y|): a detour to where mass can relay.
    hop = jnp.sqrt(8 * transform(-(hop**2) / 8, spacing, settings.engine)[0])
    # The potentials have priced a hop of one cell in part: half, on random problems.
    repair = (_mix(weights, cells) / 2 + flux * hop) / 2
    if settings.pinned:
        # A target cannot give way, which about doubles the repair. And across an empty
        # region, the potentials may not know how far the mass has come already.
        source, target = problem.densities
        potential = on_support(state.best_potentials[0], target)
        ends = coordinates(transform(potential, spacing, settings.engine)[1])
        moves = (ends - jnp.stack(jnp.indices(source.shape), -1)).astype(flux.dtype)
        way = jnp.linalg.norm(moves * spacing, axis=-1)
        usual = (source * way**2).sum() / jnp.maximum((source * way).sum(), 1e-30)
        repair = 2 * repair + jnp.where(relayed, 0, flux * usual)
    return jnp.maximum(slack, 0) + repair.mean()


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

    def cost(point: _Point) -> Array:
        return (weights * (point.duals + _mean(point.potentials * point.pushed))).sum()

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

    def is_flat(state: State) -> Array:
        best = state.recent.max()
        tolerance = problem.atol + problem.rtol * best
        flat = best - state.recent.min() < tolerance
        # One lucky iterate can stand for long, while the others are still far below it.
        if settings.pushforward == "argmin":  # a splat's dual peaks, and then falls
            flat &= best - (weights * state.point.duals).sum() < 3 * tolerance
        return flat & (state.count >= window)

    def tested(state: State) -> State:
        due = is_flat(state) | (state.count % _WINDOW == 0)
        due |= state.count == settings.max_steps
        gap = only_if(due, lambda: _duality_gap(state, problem, settings), state.gap)
        return state._replace(gap=gap)

    def closed(state: State, share: float) -> Array:
        return state.gap <= problem.atol + (problem.rtol + share) * state.recent.max()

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
                # A long memory cancels the zigzag, and adds up a faint steady slope.
                due = (state.count % _WINDOW == 0) & (state.count > 0)
                due &= ~closed(state, _LARGEST_GAP)
                high = 1 - _FORGETTING / state.count.astype(weights.dtype)
                momentum = jnp.where(due, jnp.minimum(high, 0.99), momentum)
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
        state = state._replace(
            count=steps,
            residual=residual,
            average=(1 - share) * state.average + share * _mix(weights, point.pushed),
            average_smoothed=(1 - share) * state.average_smoothed
            + share * point.smoothed,
            average_cost=(1 - share) * state.average_cost + share * cost(point),
            best_potentials=jnp.where(
                dual > best, point.potentials, state.best_potentials
            ),
            recent=state.recent.at[steps % (window + 1)].set(jnp.maximum(dual, best)),
        )
        return tested(state)

    # Densities that differ by their rounding alone have no dual to measure a gap by.
    rounding = 10 * jnp.finfo(densities.dtype).eps * densities[last]
    near = abs(densities - densities[last]) <= rounding
    equal = (near | _along(weights == 0, densities)).all()

    def report(state: State) -> Report:
        at_limit = state.count == settings.max_steps
        done = is_flat(state) & closed(state, _LARGEST_GAP / 2)
        done |= at_limit & closed(state, _LARGEST_GAP)
        status = first_status(
            (problem.status >= 0, problem.status),
            (done | (state.residual == 0) | equal, Status.FINISHED),
            (at_limit, Status.MAX_STEPS),
        )
        return Report(state.average, state.recent.max(), state.residual, status=status)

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
        average_cost=cost(point),
        best_potentials=point.potentials,
        recent=jnp.full(window + 1, (weights * point.duals).sum()),
        gap=jnp.asarray(jnp.inf, zero.dtype),
    )
    traced = [x for x in problem if isinstance(x, Array)]
    return iterate(
        step,
        report,
        vary_like(state, state, traced),
        max_steps=settings.max_steps,
        name="Sobolev ascent",
        best_by="last",
        history=settings.history,
        progress=settings.progress,
    )

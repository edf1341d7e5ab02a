"""The tour with the least expected cost over demand scenarios, by local search."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax
from jax.typing import ArrayLike
from jaxtyping import Array, Int

from jaxopt_suite._core import (
    RUNNING,
    Method,
    Report,
    Solution,
    Status,
    checks,
    first_status,
    is_valid,
    keep_rule,
    only_if,
    settings,
    solve,
)
from jaxopt_suite._kernels import Backend
from jaxopt_suite._numerics import top_indices
from jaxopt_suite.dp._split import (
    RoutingProblem,
    checked_problem,
    checked_tour,
    safe_tour,
    tour_costs,
)
from jaxopt_suite.dp._tour_moves import (
    DRAWS_FOR_A_MOVE,
    first_tours,
    nearest_customers,
    neighbors,
    timed_distances,
    timed_tours,
)

_NEIGHBORS = 63  # with the current tour, a batch of 64
# With more scenarios than _SCREEN, all neighbours are scored on that many, and only the
# best few on up to _CONFIRM.
_SCREEN, _CONFIRM, _FINALISTS = 256, 4096, 3
# The fraction of the steps that anneal, and that of the temperature left after them.
_ANNEALING, _COOLING = 0.85, 0.03
_TEMPERATURE = 0.3  # the first, over the start's cost for each customer


class TourSolution(Solution):
    """What `optimize_tour` returns: a `Solution` whose `x` is the tour.

    Its `residual` is the fraction of the scenarios that the tour cannot serve.
    """

    _idle_steps: Int[Array, "*batch"]  # since the last gain, for a warm start


class _Score(NamedTuple):
    """How good a tour is: first by the fraction of unserved scenarios, then by cost."""

    unserved: Array
    cost: Array  # the mean, with 0 for each unserved scenario

    def beats(self, other: "_Score") -> Array:
        tied = self.unserved == other.unserved
        return jnp.where(tied, self.cost < other.cost, self.unserved < other.unserved)


class _State(NamedTuple):
    tour: Array
    best_tour: Array
    best: _Score
    steps: Array
    no_gain: Array  # steps since the best tour last changed, or annealing ended


class _Setup(NamedTuple):
    """What stays the same from step to step."""

    data: RoutingProblem
    nearest: Array
    temperature: Array  # the first, in units of cost
    first_tour: Array
    first_score: _Score
    status: Array  # of the input


class TourSearch(Method):
    """Annealing, then descent. The settings are the arguments of `optimize_tour`."""

    name = "optimize_tour"
    solution = resumes = TourSolution

    tour: Array | None
    key: Array
    temperature: settings.Real = settings.real()
    max_steps: int = settings.count()
    patience: int = settings.count(1)

    def step(self, problem: _Setup, state: _State) -> _State:
        data, annealing = problem.data, self._is_annealing(problem, state.steps)
        age = state.steps.astype(data.distances.dtype) / (_ANNEALING * self.max_steps)
        temperature = jnp.where(annealing, problem.temperature * _COOLING**age, 0)
        tour, found = self._move(problem, state, temperature)

        # Scores on all scenarios are so far apart that they take little of the time.
        steps, scenarios = state.steps + 1, len(data.demands)
        period = 1 if scenarios <= _CONFIRM else -(-scenarios // _CONFIRM) + 1
        may_round = data.in_digits is not None and data.in_digits.needed is not None
        if period > 1 or may_round or data.max_vehicles is not None:
            rescore = (steps % period == 0) | (steps == self.max_steps)
            found = only_if(rescore, lambda: _score(tour, data), state.best)
        better = found.beats(state.best)
        best_tour, best = optax.tree.where(
            better, (tour, found), (state.best_tour, state.best)
        )
        # The descent starts from the best tour that annealing met, if that serves any.
        cooled = annealing & ~self._is_annealing(problem, steps) & (best.unserved < 1)
        tour = jnp.where(cooled, best_tour, tour)
        no_gain = jnp.where(better | annealing, 0, state.no_gain + 1)
        return _State(tour, best_tour, best, steps, no_gain)

    def _is_annealing(self, problem: _Setup, steps: Array) -> Array:
        return (problem.temperature > 0) & (steps < int(_ANNEALING * self.max_steps))

    def _move(self, problem: _Setup, state: _State, T: Array) -> tuple[Array, _Score]:
        """Picks among a tour and its neighbours, with the odds exp(-cost / T)."""
        # All randomness comes from one draw, as each further one is slow to compile.
        key = jax.random.fold_in(self.key, state.steps)
        shape = _NEIGHBORS + 1, DRAWS_FOR_A_MOVE + 1
        draws = jax.random.uniform(key, shape, jnp.float32, minval=2.0**-30)
        drawn = neighbors(draws[1:, 1:], state.tour, problem.nearest)
        tours = jnp.concatenate([state.tour[None], drawn])
        gumbel = -T * jnp.log(-jnp.log(draws[:, 0])).astype(T.dtype)
        # A move that changes nothing would only add to the odds of staying.
        gumbel = gumbel.at[1:].add(jnp.where((drawn == state.tour).all(1), -jnp.inf, 0))

        # Moves are screened by the kernel, also where that rounds whole numbers.
        exact, rounded = problem.data, dataclasses.replace(problem.data, in_digits=None)
        large = exact.in_digits is not None and exact.in_digits.needed is None
        scores = _scores(tours, rounded, draws[0, 1], _SCREEN)
        if large or len(exact.demands) > _SCREEN:
            best = top_indices((gumbel - _ranked(scores))[1:], _FINALISTS)
            kept = jnp.append(0, best + 1)
            tours, gumbel = tours[kept], gumbel[kept]
            scores = _scores(tours, exact if large else rounded, draws[0, 2], _CONFIRM)
        chosen = jnp.argmax(gumbel - _ranked(scores))
        return tours[chosen], jax.tree.map(lambda x: x[chosen], scores)

    def prepare(self, problem: RoutingProblem, x: None) -> _Setup:
        problem = problem.in_one_dtype()
        apart = problem.distances
        if problem.time_windows is not None:
            apart = timed_distances(apart, problem.service_time, problem.time_windows)
        nearest = nearest_customers(apart)
        if self.tour is None:
            (tour, start), valid = _best_first_tour(problem, nearest), jnp.array(True)
        else:
            tour, valid = safe_tour(self.tour)
            start = _score(tour, problem)
        # Most moves change no fixed cost, so it must not raise the temperature.
        driven = start
        if problem.fixed_cost is not None:
            driven = _score(tour, dataclasses.replace(problem, fixed_cost=None))
        scale = abs(_typical_cost(tour, driven, problem))
        temperature = self.temperature * scale / problem.num_customers
        status = _input_status(problem, valid)
        return _Setup(problem, nearest, temperature, tour, start, status)

    def init(self, problem: _Setup, x: None, warm: TourSolution | None) -> _State:
        tour, start = problem.first_tour, problem.first_score
        no_gain = steps_without_gain(warm, start.cost)
        return _State(tour, tour, start, jnp.int32(0), no_gain)

    def report(self, problem: _Setup, state: _State) -> Report:
        done = (state.no_gain >= self.patience) & ~self._is_annealing(
            problem, state.steps
        )
        status = first_status(
            (problem.status != RUNNING, problem.status), (done, Status.FINISHED)
        )
        return Report(
            state.best_tour, state.best.cost, state.best.unserved, None, status
        )

    def fields(self, problem: _Setup, found: Solution, state: _State) -> dict[str, Any]:
        infeasible = (found.status == Status.FINISHED) & (found.residual > 0)
        if (trace := found.history) is not None:
            trace = trace._replace(
                value=jnp.where(trace.residual > 0, jnp.inf, trace.value)
            )
        return {
            "value": jnp.where(found.residual > 0, jnp.inf, found.value),
            "status": first_status(
                (infeasible, Status.INFEASIBLE), (True, found.status)
            ),
            "residual": jnp.where(is_valid(found.status), found.residual, jnp.nan),
            "history": trace,
            "_idle_steps": state.no_gain,
        }

    def differentiate(
        self, problem: RoutingProblem, found: Solution, state: _State
    ) -> dict[str, Any]:
        value = keep_rule(_with_derivative)(
            found.value, found.x, problem.in_one_dtype()
        )
        return {"value": jnp.where(is_valid(found.status), value, jnp.nan)}


def steps_without_gain(warm: Any, value: Array) -> Array:
    """Returns a warm start's steps without a gain, or 0 if its value has changed."""
    if warm is None:
        return jnp.int32(0)
    unchanged = jnp.isclose(warm.value, value, rtol=1e-6, atol=0)
    return jnp.where(unchanged, warm._idle_steps, 0).astype(jnp.int32)


def _scores(tours: Array, problem: RoutingProblem, draw: Array, count: int) -> _Score:
    """Scores tours on the same random run of at most `count` scenarios."""
    surplus = len(problem.demands) - count
    if surplus > 0:
        first = (draw * (surplus + 1)).astype(jnp.int32)
        problem = problem.with_scenarios(
            lambda x: lax.dynamic_slice_in_dim(x, first, count)
        )
    return jax.vmap(_guiding_score, (0, None))(tours, problem)


def _score(tour: Array, problem: RoutingProblem) -> _Score:
    """Scores a tour on all of a problem's scenarios."""
    costs = tour_costs(tour, problem)
    served = costs != jnp.inf
    return _Score((~served).mean(dtype=costs.dtype), jnp.where(served, costs, 0).mean())


def _guiding_score(tour: Array, problem: RoutingProblem) -> _Score:
    """Like `_score`, but it also tells apart tours that break a limit on the fleet.

    Under a tight fleet most tours are infeasible, and +inf shows no way out.
    """
    if problem.max_vehicles is None:
        return _score(tour, problem)
    # A steep price for a hard capacity: an excess of 1% costs a trip to everyone.
    price = 100 * _round_trips(problem).sum() / problem.capacity
    if problem.penalty is not None:
        price = jnp.where(problem.penalty < jnp.inf, problem.penalty, price)
    problem = dataclasses.replace(problem, penalty=price)
    found = _score(tour, problem)
    if not problem.is_timed:
        return found
    # Time has no price, so the fleet is freed, and each vehicle is charged for.
    charge = _round_trips(problem).max()
    charge += 0 if problem.fixed_cost is None else problem.fixed_cost
    free = _score(
        tour, dataclasses.replace(problem, max_vehicles=None, fixed_cost=charge)
    )
    return found._replace(cost=jnp.where(found.unserved > 0, free.cost, found.cost))


def _round_trips(problem: RoutingProblem) -> Array:
    """Returns each customer's way from the depot and back, or 0 if it is forbidden."""
    trips = problem.distances[0, 1:] + problem.distances[1:, 0]
    return abs(jnp.where(trips < jnp.inf, trips, 0))


def _ranked(scores: _Score) -> Array:
    """Returns the costs, with +inf for the tours that serve fewer than another."""
    return jnp.where(scores.unserved == scores.unserved.min(), scores.cost, jnp.inf)


def _input_status(problem: RoutingProblem, valid_tour: Array) -> Array:
    demands = problem.demands[:, 1:]
    arcs = jnp.where(jnp.eye(len(problem.distances), dtype=bool), 0, problem.distances)
    limits = [problem.capacity, problem.penalty, problem.max_duration]
    limits = jnp.stack([x for x in limits if x is not None])
    amounts = [demands] + [x for x in [problem.fixed_cost] if x is not None]
    if problem.is_timed:
        service = jnp.broadcast_to(problem.service_time, len(arcs))[1:]
        amounts += [service, jnp.minimum(arcs, 0)]
    finite = (arcs > -jnp.inf).all() & ~jnp.isnan(limits).any()
    valid = valid_tour & (limits >= 0).all()
    if problem.time_windows is not None:
        opens, closes = problem.time_windows.T
        finite &= ~jnp.isnan(problem.time_windows).any()
        valid &= ((opens <= closes) & (opens < jnp.inf)).all()
    for amount in amounts:
        finite &= jnp.isfinite(amount).all()
        valid &= (amount >= 0).all()
    return first_status((~finite, Status.NON_FINITE), (~valid, Status.INVALID_INPUT))


def _best_first_tour(problem: RoutingProblem, nearest: Array) -> tuple[Array, _Score]:
    demands = problem.demands.mean(0, dtype=problem.distances.dtype)
    tours = first_tours(problem.distances, demands, problem.capacity, nearest)
    if problem.time_windows is not None:
        times = problem.service_time, problem.time_windows
        punctual = timed_tours(problem.distances, demands, problem.capacity, *times)
        tours = jnp.concatenate([tours, punctual])
    scores = jax.vmap(_score, (0, None))(tours, problem)
    best = _ranked(scores).argmin()
    if problem.max_vehicles is not None:
        guided = _ranked(jax.vmap(_guiding_score, (0, None))(tours, problem)).argmin()
        best = jnp.where(scores.unserved[best] < 1, best, guided)
    return jax.tree.map(lambda x: x[best], (tours, scores))


def _typical_cost(tour: Array, start: _Score, problem: RoutingProblem) -> Array:
    """The start's cost in the scenarios that it serves, or an estimate if none.

    The estimate is the tour's length, and each customer's part of a full vehicle's
    trip (Haimovich and Rinnooy Kan, 1985).
    """
    onward = problem.distances[tour[:-1], tour[1:]]
    demands = problem.demands[:, 1:].mean(0, dtype=onward.dtype)
    loads = jnp.where(demands < problem.capacity, demands / problem.capacity, 1)
    estimate = jnp.where(onward < jnp.inf, onward, 0).sum()
    estimate += (loads * _round_trips(problem)).sum()
    return jnp.where(start.unserved < 1, start.cost / (1 - start.unserved), estimate)


@jax.custom_jvp
def _with_derivative(value: Array, tour: Array, problem: RoutingProblem) -> Array:
    """Returns a tour's known mean cost, and splits it again only for a derivative."""
    return value


@_with_derivative.defjvp
def _(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    (_, tour, problem), (_, _, tangent) = primals, tangents
    _, change = jax.jvp(functools.partial(tour_costs, tour), (problem,), (tangent,))
    return keep_rule(_with_derivative)(*primals), change.mean()


def optimize_tour(
    demands: ArrayLike,
    distances: ArrayLike,
    capacity: ArrayLike,
    *,
    key: Array,
    tour: ArrayLike | None = None,
    init: TourSolution | None = None,
    penalty: ArrayLike | None = None,
    max_vehicles: int | None = None,
    max_duration: ArrayLike | None = None,
    service_time: ArrayLike = 0.0,
    time_windows: ArrayLike | None = None,
    fixed_cost: ArrayLike | None = None,
    max_steps: int = 2500,
    temperature: ArrayLike | None = None,
    patience: int = 150,
    history: bool = False,
    progress: bool = False,
    backend: Backend = "auto",
) -> TourSolution:
    """Searches for the tour whose `split` costs least on average over the scenarios.

    Each step scores the tour and 63 neighbours on the same scenarios in one kernel
    call, and picks one with the odds exp(-cost / T). T falls for 85% of `max_steps`;
    then only gains are taken. It is a heuristic, and never returns a tour worse than
    its start. Score the result on fresh scenarios: `value` is optimistic.

    Args:
        demands: Shape (scenarios, n + 1), as for `split`. Beyond 256 scenarios, moves
            are screened on a random run of them, so they should be in random order.
        distances: Shape (n + 1, n + 1), as for `split`.
        capacity: The load that a vehicle carries.
        key: The random key.
        tour: A permutation of 1..n to start from. Without it or `init`, the search
            builds a start by savings.
        init: An earlier solution, to descend from, on these or other scenarios.
        penalty: As for `split`.
        max_vehicles: As for `split`.
        max_duration: As for `split`.
        service_time: As for `split`.
        time_windows: As for `split`.
        fixed_cost: As for `split`.
        max_steps: The budget, a static integer. The default suits about 100 customers;
            give larger instances 25 steps a customer.
        temperature: The first T, as a fraction of the start's cost for each customer,
            without `fixed_cost`. The default is 0.3, or 0 with `init`. 0 is descent.
        patience: The descent ends after this many steps without a gain.
        history: Whether to record the best value after each step.
        progress: Whether to show a bar.
        backend: As for `split`.

    Returns:
        The best tour met as `x`, and its mean cost as `value`, which is differentiable
        as `split` is, with the tour held fixed. The status is `FINISHED`; `INFEASIBLE`
        if some scenario has no split; `NON_FINITE` for a NaN or an infinite demand; or
        `INVALID_INPUT` for a negative demand or setting, or a start that is not a
        permutation.

    Examples:
        >>> import jax
        >>> import jax.numpy as jnp
        >>> from jaxopt_suite import dp
        >>> place = jnp.array([0.0, 1.0, -1.0, 2.0, -2.0])  # on a line, the depot first
        >>> distances = abs(place[:, None] - place)
        >>> demands = jnp.array([[0, 1, 1, 2, 2], [0, 2, 1, 1, 1]])
        >>> solution = dp.optimize_tour(
        ...     demands, distances, 3, key=jax.random.key(0), tour=[1, 2, 3, 4])
        >>> print(solution.value, solution.success)
        8.0 True

    References:
        Zhao et al., "From Sequential to Parallel: Reformulating Dynamic Programming as
        GPU Kernels for Large-Scale Stochastic Combinatorial Optimization", ICLR 2026.
    """
    problem = checked_problem(
        demands,
        distances,
        capacity,
        penalty,
        max_vehicles,
        max_duration,
        service_time,
        time_windows,
        fixed_cost,
        backend,
    )
    n = problem.num_customers
    because = "(for a single scenario, pass demands[None])"
    checks.shape("demands", problem.demands, "scenarios", n + 1, because=because)
    if len(problem.demands) == 0 or n == 0:
        raise ValueError(
            "demands must hold a scenario and a customer, got shape "
            f"{problem.demands.shape}."
        )
    if init is not None:
        checks.instance("init", init, TourSolution, "a result of optimize_tour")
        if tour is not None:
            raise ValueError("Give tour or init as the start, not both.")
        tour = checked_tour("init.x", init.x, n)
    elif tour is not None:
        tour = checked_tour("tour", tour, n)
    if temperature is None:
        temperature = _TEMPERATURE if init is None else 0.0
    search = TourSearch(tour, checks.key(key), temperature, max_steps, patience)
    steps = max_steps if n > 1 else 0  # one customer has no neighbouring tour
    return solve(search, problem, init, steps, history, progress)

"""The tour with the least expected cost over demand scenarios."""

import functools

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, Int

from jaxopt_suite._core import (
    RUNNING,
    Report,
    Solution,
    Status,
    checks,
    first_status,
    iterate,
    keep_rule,
    stop_gradient,
)
from jaxopt_suite._kernels import Backend, vary_like
from jaxopt_suite.dp._routing_problem import (
    RoutingProblem,
    checked_problem,
    checked_tour,
    safe_tour,
)
from jaxopt_suite.dp._split import tour_costs
from jaxopt_suite.dp._tour_annealing import (
    Annealer,
    Score,
    SearchState,
    guiding_score,
    ranked,
    round_trips,
    score,
)
from jaxopt_suite.dp._tour_moves import nearest_customers
from jaxopt_suite.dp._tour_start import first_tours

_TEMPERATURE = 0.3


class TourSolution(Solution):
    """What `optimize_tour` returns: a `Solution` whose `x` is the tour.

    Its `residual` is the share of the scenarios that the tour cannot serve.
    """

    _idle_steps: Int[Array, "*batch"]  # since the last gain, for a warm start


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
        max_steps: The budget, a static integer. The default suits about 100 customers;
            give larger instances 25 steps a customer.
        temperature: The first T, as a share of the start's cost for each customer. The
            default is 0.3, or 0 with `init`. 0 is plain descent.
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
    return _optimize(
        problem,
        tour,
        None if init is None else (init.value, init._idle_steps),
        checks.key(key),
        checks.scalar("temperature", temperature),
        checks.count("max_steps", max_steps),
        checks.count("patience", patience, least=1),
        checks.flag("history", history),
        checks.flag("progress", progress),
    )


def _input_status(
    problem: RoutingProblem, temperature: Array, valid_tour: Array
) -> Array:
    demands = problem.demands[:, 1:]
    arcs = jnp.where(jnp.eye(len(problem.distances), dtype=bool), 0, problem.distances)
    limits = [problem.capacity, problem.penalty, problem.max_duration]
    limits = jnp.stack([x for x in limits if x is not None])
    amounts = [demands, temperature]
    if problem.max_duration is not None:
        service = jnp.broadcast_to(problem.service_time, len(arcs))[1:]
        amounts += [service, jnp.minimum(arcs, 0)]
    finite = (arcs > -jnp.inf).all() & ~jnp.isnan(limits).any()
    valid = valid_tour & (limits >= 0).all()
    for amount in amounts:
        finite &= jnp.isfinite(amount).all()
        valid &= (amount >= 0).all()
    return first_status((~finite, Status.NON_FINITE), (~valid, Status.INVALID_INPUT))


def _best_first_tour(problem: RoutingProblem, nearest: Array) -> tuple[Array, Score]:
    demands = problem.demands.mean(0, dtype=problem.distances.dtype)
    tours = first_tours(problem.distances, demands, problem.capacity, nearest)
    scores = jax.vmap(score, (0, None))(tours, problem)
    best = ranked(scores).argmin()
    if problem.max_vehicles is not None:
        guided = ranked(jax.vmap(guiding_score, (0, None))(tours, problem)).argmin()
        best = jnp.where(scores.unserved[best] < 1, best, guided)
    return jax.tree.map(lambda x: x[best], (tours, scores))


def _typical_cost(tour: Array, start: Score, problem: RoutingProblem) -> Array:
    """The start's cost in the scenarios that it serves, or an estimate if none.

    The estimate is the tour's length, and each customer's share of a full vehicle's
    trip (Haimovich and Rinnooy Kan, 1985).
    """
    onward = problem.distances[tour[:-1], tour[1:]]
    demands = problem.demands[:, 1:].mean(0, dtype=onward.dtype)
    shares = jnp.where(demands < problem.capacity, demands / problem.capacity, 1)
    estimate = jnp.where(onward < jnp.inf, onward, 0).sum()
    estimate += (shares * round_trips(problem)).sum()
    return jnp.where(start.unserved < 1, start.cost / (1 - start.unserved), estimate)


@jax.custom_jvp
def _with_derivative(value: Array, tour: Array, problem: RoutingProblem) -> Array:
    """Returns a tour's known mean cost, and splits it again only for a derivative."""
    return value


@_with_derivative.defjvp
def _(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    tour, problem = primals[1:]
    _, change = jax.jvp(functools.partial(tour_costs, tour), (problem,), tangents[2:])
    return keep_rule(_with_derivative)(*primals), change.mean()


@functools.partial(jax.jit, static_argnums=(5, 6, 7, 8))
def _optimize(
    problem: RoutingProblem,
    tour: Array | None,
    earlier: tuple[Array, Array] | None,
    key: Array,
    temperature: Array,
    max_steps: int,
    patience: int,
    history: bool,
    progress: bool,
) -> TourSolution:
    differentiable = problem.in_one_dtype()
    problem, temperature = stop_gradient((differentiable, temperature))
    n = problem.num_customers
    nearest = nearest_customers(problem.distances)
    if tour is None:
        (tour, start), valid_tour = _best_first_tour(problem, nearest), jnp.array(True)
    else:
        tour, valid_tour = safe_tour(tour)
        start = score(tour, problem)
    refusal = _input_status(problem, temperature, valid_tour)

    idle = jnp.int32(0)
    if earlier is not None:
        unchanged = jnp.isclose(earlier[0], start.cost, rtol=1e-6, atol=0)
        idle = jnp.where(unchanged, earlier[1], idle).astype(jnp.int32)
    scale = _typical_cost(tour, start, problem)
    temperature = temperature.astype(scale.dtype) * abs(scale) / n
    annealer = Annealer(problem, nearest, key, temperature, max_steps)

    def report(state: SearchState) -> Report:
        done = (state.idle >= patience) & ~annealer.is_annealing(state.steps)
        status = first_status((refusal != RUNNING, refusal), (done, Status.FINISHED))
        return Report(
            state.best_tour, state.best.cost, state.best.unserved, None, status
        )

    state = SearchState(tour, tour, start, jnp.int32(0), idle)
    found, state = iterate(
        annealer.step,
        report,
        vary_like(state, annealer, refusal),
        max_steps=max_steps if n > 1 else 0,
        name="optimize_tour",
        history=history,
        progress=progress,
    )
    refused = refusal != RUNNING
    infeasible = (found.status == Status.FINISHED) & (found.residual > 0)
    value = jnp.where(found.residual > 0, jnp.inf, found.value)
    value = keep_rule(_with_derivative)(value, found.x, differentiable)
    trace = found.history
    if trace is not None:
        trace = trace._replace(
            value=jnp.where(trace.residual > 0, jnp.inf, trace.value)
        )
    return TourSolution(
        found.x,
        jnp.where(refused, jnp.nan, value),
        first_status((infeasible, Status.INFEASIBLE), (True, found.status)),
        found.steps,
        jnp.where(refused, jnp.nan, found.residual),
        trace,
        state.idle,
    )

"""The steps of the tour search: annealing, then descent, on batches of neighbours."""

import dataclasses
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from jaxopt_suite.dp._routing_problem import RoutingProblem
from jaxopt_suite.dp._split import tour_costs
from jaxopt_suite.dp._tour_moves import DRAWS_FOR_A_MOVE, neighbors

_NEIGHBORS = 63  # with the current tour, a batch of 64
# With more scenarios than _SCREEN, all neighbours are scored on that many, and only the
# best few on up to _CONFIRM.
_SCREEN, _CONFIRM, _FINALISTS = 256, 4096, 3
# The share of the steps that anneal, and the share of the temperature left after them.
_ANNEALING, _COOLING = 0.85, 0.03


class Score(NamedTuple):
    """How good a tour is: first by the share of unserved scenarios, then by cost."""

    unserved: Array
    cost: Array  # the mean, with 0 for each unserved scenario

    def beats(self, other: "Score") -> Array:
        tied = self.unserved == other.unserved
        return jnp.where(tied, self.cost < other.cost, self.unserved < other.unserved)


def score(tour: Array, problem: RoutingProblem) -> Score:
    """Scores a tour on all of a problem's scenarios."""
    costs = tour_costs(tour, problem)
    served = costs != jnp.inf
    return Score((~served).mean(dtype=costs.dtype), jnp.where(served, costs, 0).mean())


def guiding_score(tour: Array, problem: RoutingProblem) -> Score:
    """Like `score`, but it also tells apart tours that break a limit on the fleet.

    Under a tight fleet most tours are infeasible, and +inf shows no way out.
    """
    if problem.max_vehicles is None:
        return score(tour, problem)
    # A steep price for a hard capacity: an excess of 1% costs a trip to everyone.
    price = 100 * round_trips(problem).sum() / problem.capacity
    if problem.penalty is not None:
        price = jnp.where(problem.penalty < jnp.inf, problem.penalty, price)
    problem = dataclasses.replace(problem, penalty=price)
    found = score(tour, problem)
    if problem.max_duration is None:
        return found
    # Durations have no price, but shorter routes need fewer vehicles.
    free = score(tour, dataclasses.replace(problem, max_vehicles=None))
    return found._replace(cost=jnp.where(found.unserved > 0, free.cost, found.cost))


def round_trips(problem: RoutingProblem) -> Array:
    """Returns each customer's way from the depot and back, or 0 if it is forbidden."""
    trips = problem.distances[0, 1:] + problem.distances[1:, 0]
    return abs(jnp.where(trips < jnp.inf, trips, 0))


def ranked(scores: Score) -> Array:
    """Returns the costs, with +inf for the tours that serve fewer than another."""
    return jnp.where(scores.unserved == scores.unserved.min(), scores.cost, jnp.inf)


class SearchState(NamedTuple):
    tour: Array
    best_tour: Array
    best: Score
    steps: Array
    idle: Array  # steps since the best tour last changed, or annealing ended


class Annealer(eqx.Module):
    """What stays the same from step to step."""

    problem: RoutingProblem
    nearest: Array
    key: Array
    temperature: Array  # the first, in units of cost
    max_steps: int = eqx.field(static=True)

    @property
    def audit_period(self) -> int:
        """Steps between scores on all scenarios, which then take little of the time."""
        scenarios = len(self.problem.demands)
        return 1 if scenarios <= _CONFIRM else -(-scenarios // _CONFIRM) + 1

    def is_annealing(self, steps: Array) -> Array:
        return (self.temperature > 0) & (steps < int(_ANNEALING * self.max_steps))

    def step(self, state: SearchState) -> SearchState:
        hot = self.is_annealing(state.steps)
        age = state.steps.astype(self.temperature.dtype) / (_ANNEALING * self.max_steps)
        temperature = jnp.where(hot, self.temperature * _COOLING**age, 0)
        tour, found = self._move(state, temperature)

        steps = state.steps + 1
        if self.audit_period > 1 or self._moves_are_inexact:
            due = (steps % self.audit_period == 0) | (steps == self.max_steps)
            # Unlike a cond, a loop of at most one pass is still skipped under vmap.
            found = lax.while_loop(
                lambda carry: carry[0],
                lambda carry: (~carry[0], score(tour, self.problem)),
                (due, state.best),
            )[1]
        better = found.beats(state.best)
        best_tour, best = optax.tree.where(
            better, (tour, found), (state.best_tour, state.best)
        )
        # The descent starts from the best tour that annealing met, if that serves any.
        cooled = hot & ~self.is_annealing(steps) & (best.unserved < 1)
        tour = jnp.where(cooled, best_tour, tour)
        idle = jnp.where(better | hot, 0, state.idle + 1)
        return SearchState(tour, best_tour, best, steps, idle)

    def _move(self, state: SearchState, temperature: Array) -> tuple[Array, Score]:
        """Picks among a tour and its neighbours, with the odds exp(-cost / T)."""
        # All randomness comes from one draw, as each further one is slow to compile.
        key = jax.random.fold_in(self.key, state.steps)
        shape = _NEIGHBORS + 1, DRAWS_FOR_A_MOVE + 1
        draws = jax.random.uniform(key, shape, jnp.float32, minval=2.0**-30)
        drawn = neighbors(draws[1:, 1:], state.tour, self.nearest)
        tours = jnp.concatenate([state.tour[None], drawn])
        luck = -temperature * jnp.log(-jnp.log(draws[:, 0])).astype(temperature.dtype)
        # A move that changes nothing would only add to the odds of staying.
        luck = luck.at[1:].add(jnp.where((drawn == state.tour).all(1), -jnp.inf, 0))

        # Moves are screened by the kernel, also where that rounds whole numbers.
        rounded = dataclasses.replace(self.problem, whole=None)
        whole = self.problem.whole
        large = whole is not None and whole.needed is None
        scores = _scores(tours, rounded, draws[0, 1], _SCREEN)
        if large or len(self.problem.demands) > _SCREEN:
            best = lax.top_k((luck - ranked(scores))[1:], _FINALISTS)[1]
            kept = jnp.append(0, best + 1)
            tours, luck = tours[kept], luck[kept]
            problem = self.problem if large else rounded
            scores = _scores(tours, problem, draws[0, 2], _CONFIRM)
        chosen = jnp.argmax(luck - ranked(scores))
        return tours[chosen], jax.tree.map(lambda x: x[chosen], scores)

    @property
    def _moves_are_inexact(self) -> bool:
        whole = self.problem.whole
        may_round = whole is not None and whole.needed is not None
        return may_round or self.problem.max_vehicles is not None


def _scores(tours: Array, problem: RoutingProblem, draw: Array, count: int) -> Score:
    """Scores tours on the same random run of at most `count` scenarios."""
    spare = len(problem.demands) - count
    if spare > 0:
        first = (draw * (spare + 1)).astype(jnp.int32)
        problem = problem.with_scenarios(
            lambda x: lax.dynamic_slice_in_dim(x, first, count)
        )
    return jax.vmap(guiding_score, (0, None))(tours, problem)

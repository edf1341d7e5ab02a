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
        if self.audit_period > 1 or self._softens:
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
        # The descent starts from the best tour that annealing met.
        tour = jnp.where(hot & ~self.is_annealing(steps), best_tour, tour)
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

        scores = self._scores(tours, draws[0, 1], _SCREEN)
        if len(self.problem.demands) > _SCREEN:
            best = lax.top_k((luck - ranked(scores))[1:], _FINALISTS)[1]
            kept = jnp.append(0, best + 1)
            tours, luck = tours[kept], luck[kept]
            scores = self._scores(tours, draws[0, 2], _CONFIRM)
        chosen = jnp.argmax(luck - ranked(scores))
        return tours[chosen], jax.tree.map(lambda x: x[chosen], scores)

    @property
    def _softens(self) -> bool:
        return self.problem.max_vehicles is not None and self.problem.penalty is None

    def _scores(self, tours: Array, draw: Array, count: int) -> Score:
        """Scores tours on the same random run of at most `count` scenarios."""
        problem = self.problem
        spare = len(problem.demands) - count
        if spare > 0:
            first = (draw * (spare + 1)).astype(jnp.int32)
            demands = lax.dynamic_slice_in_dim(problem.demands, first, count)
            problem = dataclasses.replace(problem, demands=demands)
        if self._softens:
            # Under a tight fleet most tours are infeasible, and +inf shows no way out.
            # So moves see a steep price: an excess of 1% costs a trip to everyone.
            trips = problem.distances[0, 1:] + problem.distances[1:, 0]
            price = 100 * abs(jnp.where(trips < jnp.inf, trips, 0)).sum()
            problem = dataclasses.replace(problem, penalty=price / problem.capacity)
        return jax.vmap(score, (0, None))(tours, problem)

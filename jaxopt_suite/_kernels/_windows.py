"""Which of a tour's routes meet their time windows. csrc/schedule.h has the kernels'.

Without the triangle inequality, a part of a punctual route may be late. So each route
is tested, and no pointer into the tour stands for them all.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array


class Stop(NamedTuple):
    """The columns of `SplitPlan.stops`. Times count from the depot's opening."""

    opens: Array
    closes: Array
    from_depot: Array
    to_next: Array  # with the service here
    to_depot: Array  # likewise
    depot_closes: Array
    max_duration: Array


class Schedules(NamedTuple):
    """For each position p, the route from there to the current customer."""

    arrival: Array  # the earliest at the next customer; +inf once it was late
    travel: Array  # from the depot to that customer, without waiting
    departure: Array  # the latest from the depot

    @classmethod
    def before(cls, stops: Array) -> "Schedules":
        """Returns the schedules before the first customer."""
        return cls(*[jnp.zeros_like(stops[:, 0])] * 3)

    def visit(self, stops: Array, k: Array) -> tuple["Schedules", Array]:
        """Adds the customer at index k. Also returns which routes may end there."""
        stop, positions = Stop(*stops[k]), jnp.arange(len(stops))
        new = positions >= k
        arrival, travel = (jnp.where(new, stop.from_depot, x) for x in self[:2])
        departure = jnp.where(new, jnp.inf, self.departure)
        departure = jnp.minimum(departure, stop.closes - travel)
        start = jnp.maximum(arrival, stop.opens)
        start = jnp.where(start <= stop.closes, start, jnp.inf)
        duration = jnp.maximum(travel, start - departure) + stop.to_depot
        punctual = (start < jnp.inf) & (start + stop.to_depot <= stop.depot_closes)
        punctual &= (duration <= stop.max_duration) & (positions <= k)
        onward = start + stop.to_next, travel + stop.to_next
        return Schedules(*onward, departure), punctual

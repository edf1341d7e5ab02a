"""The part of a split that no scenario changes, shared by all backends.

Positions p = 0..n lie between the customers of the tour, and a route serves customers
p+1..i. Going through the depot at p in place of straight on costs `cut_cost[p]`,
which includes the next vehicle's fixed cost. So

    G[0] = cut_cost[0],    G[i] = cut_cost[i] + min over p < i of (G[p] + price(p, i)),

where the price is that of the route's load. The uncut tour's length is added to the
last cut, which makes G[n] the split's cost.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float, Int

from jaxopt_suite._kernels._windows import Stop

# Bits of a split's marks; csrc/kernels.h has the same.
ROUTE_START = 1
OVERLOADED = 2


class SplitPlan(NamedTuple):
    """The operands of a split kernel, other than the demands.

    Attributes:
        tour: The customers in order, each in 1..n.
        cut_cost: See the module's docstring.
        earliest: `earliest[i - 1]` is the least p from which a route may end at i.
            It never falls.
        time_used: With `time_left`: the route p+1..i meets the duration limit if
            `time_used[p] <= time_left[i - 1]`. Both are empty without a limit.
        time_left: See `time_used`.
        stops: A `Stop` for each customer in order, or none without time windows.
        capacity: Not negative.
        penalty: The price of a unit of excess load; +inf for a hard capacity.
    """

    tour: Int[Array, " n"]
    cut_cost: Float[Array, " n+1"]
    earliest: Int[Array, " n"]
    time_used: Float[Array, " n_or_0"]
    time_left: Float[Array, " n_or_0"]
    stops: Float[Array, "n_or_none 7"]
    capacity: Float[Array, ""]
    penalty: Float[Array, ""]


def grid_scale(total: Array) -> Array:
    """Returns the largest power of two by which sums up to `total` stay exact integers.

    A route's load is a difference of cumulative sums, and rounding in those could
    refuse a route that is exactly full, even one customer clipped to the capacity.
    So amounts are scaled by this and rounded down, and their limit is rounded up.
    Whatever fits is then accepted, and integers are untouched while the total is
    under 16 million (in float32).
    """
    info = jnp.finfo(total.dtype)
    bits = jnp.int32 if info.bits == 32 else jnp.int64
    # The margin covers the rounding in `total` itself.
    padded = jnp.maximum(total * (1 + 2.0**-10), 2.0**-100)
    exponent = lax.bitcast_convert_type(padded, bits) >> info.nmant << info.nmant
    return 2.0**info.nmant / lax.bitcast_convert_type(exponent, total.dtype)


def tour_legs(tour: Array, distances: Array) -> tuple[Array, Array, Array]:
    """Returns each customer's leg from the depot, to the next customer, and home."""
    return distances[0, tour], distances[tour[:-1], tour[1:]], distances[tour, 0]


def plan_split(
    tour: Int[Array, " n"],
    distances: Float[Array, "n+1 n+1"],
    capacity: Float[Array, ""],
    penalty: Float[Array, ""],
    max_duration: Float[Array, ""] | None,
    service_time: Float[Array, " n+1"],
    *,
    free_fleet: bool,
    time_windows: Float[Array, "n+1 2"] | None = None,
    fixed_cost: Float[Array, ""] | None = None,
) -> tuple[SplitPlan, Bool[Array, ""]]:
    """Returns the plan for a permutation `tour`, and whether the values are valid.

    The time windows must count from the depot's opening.
    """
    out, onward, home = tour_legs(tour, distances)
    legs = jnp.concatenate([out, onward, home])
    valid = (legs > -jnp.inf).all() & (capacity >= 0) & (penalty >= 0)

    stops = jnp.zeros((0, len(Stop._fields)), out.dtype)
    if time_windows is not None:
        opens, closes = time_windows.T
        valid &= (opens <= closes).all() & (opens < jnp.inf).all()
        times = out, onward, home, service_time[tour]
        stops = _stops(*times, time_windows[tour], closes[0], max_duration)
    if time_windows is not None or max_duration is not None:
        valid &= (legs >= 0).all() & (service_time[tour] >= 0).all()

    # An arc that no best split drives is left out of all sums, where an infinite or
    # huge length would wipe out the others, and routes are barred from crossing it.
    start = out
    if fixed_cost is not None:
        start, valid = out + fixed_cost, valid & (fixed_cost >= 0)
    detour = home[:-1] + start[1:]
    barred = onward == jnp.inf
    if free_fleet:
        barred |= onward > detour
    if max_duration is not None:
        barred |= onward > max_duration
    onward = jnp.where(barred, 0, onward)
    cut_cost = jnp.concatenate([start[:1], detour - onward, home[-1:] + onward.sum()])
    positions = jnp.arange(len(tour), dtype=jnp.int32)
    earliest = lax.cummax(positions.at[1:].multiply(barred.astype(jnp.int32)))

    time_used = time_left = out[:0]
    if max_duration is not None:
        service = service_time[tour]
        valid &= max_duration >= 0
        time_used, time_left = _times(out, onward, home, service, max_duration)
        # The first p whose route can still end at i or later.
        latest = lax.cummax(time_left, reverse=True)
        first = jnp.searchsorted(-lax.cummin(time_used), -latest).astype(jnp.int32)
        earliest = jnp.maximum(earliest, jnp.minimum(first, positions))

    # Kernels only ever see valid values; the caller turns the result into NaN.
    return SplitPlan(
        tour,
        jnp.where(valid, cut_cost, 0),
        jnp.where(valid, earliest, positions),
        time_used,
        time_left,
        stops,
        jnp.where(valid, capacity, 0),
        jnp.where(valid, penalty, 0),
    ), valid


def _times(
    out: Array, onward: Array, home: Array, service: Array, limit: Array
) -> tuple[Array, Array]:
    """Returns `time_used` and `time_left`, on the grid of `grid_scale`."""
    too_long = (service > limit) | (service == jnp.inf)
    service = jnp.where(too_long, 0, service)
    ends = jnp.stack([out, home])
    usable = (ends <= limit) & (ends < jnp.inf) & ~too_long.any()
    ends = jnp.where(usable, ends, 0)
    scale = grid_scale(onward.sum() + service.sum() + 2 * ends.max())
    onward, service, (out, home) = (
        jnp.floor(x * scale) for x in (onward, service, ends)
    )
    departure = jnp.cumsum(service.at[1:].add(onward))
    # No route lasts longer than this, which keeps an infinite limit finite.
    limit = jnp.minimum(jnp.ceil(limit * scale), 2 / jnp.finfo(limit.dtype).eps)
    time_used = jnp.where(usable[0], out - (departure - service), jnp.inf)
    time_left = jnp.where(usable[1], limit - (departure + home), -jnp.inf)
    return time_used, time_left


def _stops(
    out: Array,
    onward: Array,
    home: Array,
    service: Array,
    windows: Array,
    horizon: Array,
    limit: Array | None,
) -> Array:
    """Returns `stops`, on the grid of `grid_scale` for the latest time that matters."""

    def finite(x: Array) -> Array:
        return jnp.where(x < jnp.inf, x, 0)

    opens, closes = windows.T
    opens, last = jnp.maximum(opens, 0), finite(jnp.append(windows, horizon)).max()
    if limit is None:
        limit = jnp.full_like(horizon, jnp.inf)
    else:  # one that no route reaches must not coarsen the grid
        work = jnp.concatenate([out, onward, home, service])
        limit = jnp.where(limit < last + 2 * finite(work).sum(), limit, jnp.inf)
        limit = jnp.where(limit < horizon, limit, jnp.inf)
    scale = grid_scale(last + jnp.where(horizon < jnp.inf, 0, finite(limit)))

    def down(x: Array) -> Array:
        return jnp.minimum(jnp.floor(x * scale), 4 / jnp.finfo(x.dtype).eps)

    columns = Stop(
        opens=down(opens),
        closes=jnp.ceil(closes * scale),
        from_depot=down(out),
        to_next=down(service) + down(jnp.pad(onward, (0, 1))),
        to_depot=down(service) + down(home),
        depot_closes=jnp.ceil(horizon * scale),
        max_duration=jnp.ceil(limit * scale),
    )
    return jnp.stack(jnp.broadcast_arrays(*columns), 1)

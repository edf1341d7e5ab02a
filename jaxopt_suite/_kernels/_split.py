"""The split kernel: the native call, and its fallback in JAX.

The fallback takes scenarios in chunks, laid out as (position, scenario). As in the
kernel, one pointer serves a whole chunk, so a route's length needs no static bound.

That pointer needs loops whose length depends on the data, and on a GPU each of their
tests is a trip to the host. So the parallel form takes far larger chunks, and tries
every predecessor in one masked minimum, as the paper does.

Unlike the kernels, it also takes loads and times in two digits (_digits.py).
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float, Real, UInt8

from jaxopt_suite._kernels import _digits
from jaxopt_suite._kernels._call import Scratch, native_call
from jaxopt_suite._kernels._loader import Implementation
from jaxopt_suite._kernels._rows import all_problems, each_problem, run_on_rows
from jaxopt_suite._kernels._split_plan import (
    OVERLOADED,
    ROUTE_START,
    SplitPlan,
    grid_scale,
)
from jaxopt_suite._kernels._varying import vary_like
from jaxopt_suite._kernels._windows import Schedules

# Smaller chunks spend their time in XLA's loops, and larger ones leave the cache.
_CHUNK = 4096
_MAX_ENTRIES, _MAX_PARALLEL_ENTRIES = 2**23, 2**26
# Predecessors tried in one pass of the inner loop.
_UNROLL = 4

_row = functools.partial(
    lax.dynamic_index_in_dim, keepdims=False, allow_negative_indices=False
)
_set_row = functools.partial(
    lax.dynamic_update_index_in_dim, axis=0, allow_negative_indices=False
)


def solve_split(
    plan: SplitPlan,
    demands: Real[Array, "scenarios n+1"],
    *,
    hard: bool,
    max_vehicles: int | None,
    marks: bool,
    impl: Implementation,
) -> tuple[Float[Array, " scenarios"], UInt8[Array, "scenarios n_or_0"]]:
    """Splits one tour under each scenario. Not differentiable.

    Args:
        plan: From `plan_split`.
        demands: In the plan's dtype or, beside float32, in int32.
        hard: Whether `plan.penalty` is known to be +inf, which saves the fallback work.
        max_vehicles: At most n, or None.
        marks: Whether to trace the routes back.
        impl: The implementation.

    Returns:
        The costs and, if asked for, `ROUTE_START | OVERLOADED` bits for each position
        of the tour, all zero where the cost is not finite.
    """
    native = functools.partial(
        _native, max_vehicles=max_vehicles, marks=marks, impl=impl
    )
    fallback = functools.partial(
        _fallback, hard=hard, max_vehicles=max_vehicles, marks=marks
    )

    def parallel(plans: SplitPlan, demands: Array) -> tuple[Array, Array]:
        solve = functools.partial(fallback, side_by_side=len(plans.tour))
        return all_problems(solve)(plans, demands)

    return run_on_rows(impl, native, each_problem(fallback), parallel, plan, demands)


def _native(
    plans: SplitPlan,
    demands: Array,
    *,
    max_vehicles: int | None,
    marks: bool,
    impl: Implementation,
) -> tuple[Array, ...]:
    (tours, n), scenarios = plans.tour.shape, demands.shape[1]
    results = (
        jax.ShapeDtypeStruct((tours, scenarios), plans.cut_cost.dtype),
        jax.ShapeDtypeStruct((tours, scenarios, n if marks else 0), jnp.uint8),
    )
    values = plans.cut_cost.dtype.itemsize * (3 if max_vehicles else 2)
    predecessors = 4 * (max_vehicles or 1) if marks else 0
    scratch = Scratch(tours, scenarios, (n + 2) * (values + predecessors + 1))
    limit = np.int64(max_vehicles or 0)
    return native_call(
        "split", results, (*plans, demands), impl, scratch, max_vehicles=limit
    )


class _Route(NamedTuple):
    """A way to begin the last route."""

    value: Array
    load: Array
    position: Array


class _Chunk(NamedTuple):
    """Scenarios on the grid of `grid_scale`; those that failed have NaN loads."""

    load: Array  # (n + 1, chunk): of the first i customers
    capacity: Array
    penalty: Array | None
    failure: Array  # 0 to solve; else the cost, NaN or +inf
    fraction: Array | None = None  # of a capacity in two digits, which holds the rest

    def priced(self, threshold: Array, value: Array, load: Array) -> Array:
        """Adds the price of a route that fits if the load before it is high enough."""
        if self.penalty is None:
            return jnp.where(_at_most(threshold, load), value, jnp.inf)
        excess = _digits.value(threshold - load)
        excess = excess if self.fraction is None else excess - self.fraction
        return value + jnp.where(excess > 0, self.penalty * excess, 0)


def _at_most(x: Array, y: Array) -> Array:
    return _digits.value(x - y) <= 0 if jnp.iscomplexobj(x) else x <= y


def _fallback(
    plan: SplitPlan,
    demands: Array,
    *,
    hard: bool,
    max_vehicles: int | None,
    marks: bool,
    side_by_side: int | None = None,
) -> tuple[Array, Array]:
    """Does what `solve_split` describes.

    `side_by_side` asks for the parallel form, and is the number of tours that are in
    memory together.
    """
    scenarios, n = len(demands), len(plan.tour)
    results = (
        jnp.zeros(scenarios, plan.cut_cost.dtype),
        jnp.zeros((scenarios, n if marks else 0), jnp.uint8),
    )
    results = vary_like(results, plan, demands)
    if scenarios == 0:
        return results
    layers = (max_vehicles or 1) if marks else 1
    most, parallel = min(_CHUNK, _MAX_ENTRIES // (n * layers)), side_by_side is not None
    if side_by_side is not None:
        most = _MAX_PARALLEL_ENTRIES // (n * layers * max(side_by_side, 1))
    chunks = -(-scenarios // max(most, 1))
    size = -(-scenarios // chunks)

    def solve_chunk(index: Array, results: tuple[Array, Array]) -> tuple[Array, Array]:
        start = jnp.minimum(index * size, scenarios - size)  # the last one overlaps
        chunk = _read(
            plan, lax.dynamic_slice_in_dim(demands, start, size), hard, parallel
        )
        value, predecessors = _best_splits(plan, chunk, max_vehicles, marks, parallel)
        cost = jnp.where(chunk.failure == 0, value, chunk.failure)
        costs, all_marks = results
        if predecessors is not None:
            found = _trace_back(chunk, predecessors, cost < jnp.inf)
            all_marks = lax.dynamic_update_slice_in_dim(all_marks, found, start, 0)
        return lax.dynamic_update_slice_in_dim(costs, cost, start, 0), all_marks

    return lax.fori_loop(0, chunks, solve_chunk, results)


def _read_digits(plan: SplitPlan, demands: Array, hard: bool) -> _Chunk:
    by_position = demands.T[plan.tour]
    amounts = _digits.value(by_position)
    total = jnp.where(amounts < 0, jnp.nan, amounts).sum(0)
    most = 4.0 * _digits.base(total.dtype) ** 2
    failure = jnp.where(total < most, 0, jnp.where(total == jnp.inf, total, jnp.nan))
    load = jnp.pad(_digits.running_sums(by_position), ((1, 0), (0, 0)))
    low = jnp.floor(plan.capacity.imag)
    return _Chunk(
        jnp.where(failure == 0, load, jnp.nan),
        jnp.broadcast_to(lax.complex(plan.capacity.real, low), total.shape),
        None if hard else plan.penalty,
        failure,
        plan.capacity.imag - low,
    )


def _read(plan: SplitPlan, demands: Array, hard: bool, parallel: bool) -> _Chunk:
    if jnp.iscomplexobj(demands):
        return _read_digits(plan, demands, hard)
    dtype = plan.cut_cost.dtype
    largest = jnp.finfo(dtype).max
    by_node = demands.T.astype(dtype)
    n, size = len(plan.tour), len(demands)
    allowed = jnp.where(plan.penalty == jnp.inf, plan.capacity, jnp.inf)

    def checked(demand: Array) -> Array:
        demand = jnp.where(demand > allowed, jnp.inf, demand)
        return jnp.where(demand < 0, jnp.nan, demand)

    def add_demand(node: Array, total: Array) -> Array:
        return total + checked(_row(by_node, node))

    if parallel:
        total = checked(by_node[1:]).sum(0)
    else:
        zeros = vary_like(jnp.zeros(size, dtype), plan, demands)
        total = lax.fori_loop(1, n + 1, add_demand, zeros, unroll=_UNROLL)
    failure = jnp.where(total > largest / 2, jnp.inf, 0 * total)
    scale = jnp.where(failure == 0, grid_scale(total), jnp.nan)

    def add_load(i: Array, load: Array) -> Array:
        demand = jnp.floor(_row(by_node, _row(plan.tour, i)) * scale)
        return _set_row(load, _row(load, i) + demand, i + 1)

    load = jnp.broadcast_to(0 * scale, (n + 1, size))
    if parallel:
        load = load.at[1:].set(jnp.floor(by_node[plan.tour] * scale).cumsum(0))
    else:
        load = lax.fori_loop(0, n, add_load, load)
    capacity = jnp.ceil(jnp.minimum(plan.capacity * scale, largest))
    penalty = None
    if not hard:
        penalty = jnp.minimum(plan.penalty / scale, largest)
        penalty = jnp.where(plan.penalty == jnp.inf, jnp.inf, penalty)
    return _Chunk(load, capacity, penalty, failure)


def _best_splits(
    plan: SplitPlan,
    chunk: _Chunk,
    max_vehicles: int | None,
    track: bool,
    parallel: bool,
) -> tuple[Array, Array | None]:
    """Returns the costs and, if `track`, the predecessors (layers, n + 1, chunk)."""
    start = jnp.full_like(chunk.load.real, jnp.inf).at[0].set(plan.cut_cost[0])
    sweep = _parallel_sweep if parallel else _sweep
    if max_vehicles is None:
        value, predecessor = sweep(plan, chunk, start, None, track)
        return value[-1], None if predecessor is None else predecessor[None]
    value, predecessors = lax.scan(
        lambda fewer, _: sweep(plan, chunk, start, fewer, track),
        start,
        length=max_vehicles,
    )
    return value[-1], predecessors


def _sweep(
    plan: SplitPlan, chunk: _Chunk, start: Array, fewer: Array | None, track: bool
) -> tuple[Array, Array | None]:
    """Runs the recursion on the values with one route `fewer`, or else on its own."""
    timed = plan.time_used.size > 0
    # Predecessors below `lo` are overloaded in every scenario. A hard capacity drops
    # them. Under a penalty only the best is kept, unless a limit on time could rule
    # that one out later.
    keeps_best = chunk.penalty is not None and not (timed or plan.stops.size)
    infinite = jnp.full_like(chunk.failure, jnp.inf)
    zero = jnp.zeros_like(chunk.failure, jnp.int32)

    def step(i: Array, carry: tuple) -> tuple:
        values, predecessor, lo, overloaded, schedules = carry
        source = values if fewer is None else fewer
        threshold = _row(chunk.load, i) - chunk.capacity
        priced = functools.partial(chunk.priced, threshold)

        def fits_nowhere(carry: tuple) -> Array:
            lo, _ = carry
            return (lo < i - 1) & ~_at_most(threshold, _row(chunk.load, lo)).any()

        def leave_behind(carry: tuple) -> tuple:
            lo, kept = carry
            if kept is not None:
                new = _Route(_row(source, lo), _row(chunk.load, lo), lo)
                better = priced(new.value, new.load) < priced(kept.value, kept.load)
                kept = jax.tree.map(functools.partial(jnp.where, better), new, kept)
            return lo + 1, kept

        def try_predecessors(block: Array, best: tuple) -> tuple:
            value, index = best
            for offset in range(_UNROLL):
                p = jnp.minimum(first + block * _UNROLL + offset, i - 1)
                candidate = priced(_row(source, p), _row(chunk.load, p))
                better = candidate < value
                if timed:
                    better &= _at_most(
                        _row(plan.time_used, p), _row(plan.time_left, i - 1)
                    )
                if punctual is not None:
                    better &= _row(punctual, p)
                value = jnp.where(better, candidate, value)
                index = None if index is None else jnp.where(better, p, index)
            return value, index

        barrier = _row(plan.earliest, i - 1)
        lo = jnp.maximum(lo, barrier)
        value, index = infinite, zero
        if keeps_best:
            kept = jnp.where(overloaded.position < barrier, jnp.inf, overloaded.value)
            overloaded = overloaded._replace(value=kept)
        if keeps_best or chunk.penalty is None:
            lo, overloaded = lax.while_loop(
                fits_nowhere, leave_behind, (lo, overloaded)
            )
        if keeps_best:
            value = priced(overloaded.value, overloaded.load)
            index = overloaded.position
        first, punctual = lo, None
        if plan.stops.size:
            schedules, punctual = schedules.visit(plan.stops, i - 1)
            first = jnp.maximum(lo, lax.argmax(punctual, 0, jnp.int32))
        blocks = (i - first + _UNROLL - 1) // _UNROLL
        best = value, index if track else None
        value, index = lax.fori_loop(jnp.int32(0), blocks, try_predecessors, best)
        values = _set_row(values, value + _row(plan.cut_cost, i), i)
        if track:
            predecessor = _set_row(predecessor, index, i)
        return values, predecessor, lo, overloaded, schedules

    carry = (
        start,
        jnp.zeros_like(start, jnp.int32) if track else None,
        jnp.int32(0),
        _Route(infinite, jnp.zeros_like(chunk.capacity), zero) if keeps_best else None,
        Schedules.before(plan.stops) if plan.stops.size else None,
    )
    bounds = jnp.int32(1), jnp.int32(len(start))
    values, predecessor, *_ = lax.fori_loop(*bounds, step, vary_like(carry, start))
    return values, predecessor


def _parallel_sweep(
    plan: SplitPlan, chunk: _Chunk, start: Array, fewer: Array | None, track: bool
) -> tuple[Array, Array | None]:
    """Does what `_sweep` does, in n steps that are parallel over all predecessors."""
    positions = jnp.arange(len(start), dtype=jnp.int32)

    def step(i: Array, carry: tuple) -> tuple:
        values, predecessor, schedules = carry
        allowed = (positions >= _row(plan.earliest, i - 1)) & (positions < i)
        if plan.time_used.size > 0:
            in_time = _at_most(plan.time_used, _row(plan.time_left, i - 1))
            allowed &= jnp.pad(in_time, (0, 1))
        if plan.stops.size:
            schedules, punctual = schedules.visit(plan.stops, i - 1)
            allowed &= jnp.pad(punctual, (0, 1))
        threshold = _row(chunk.load, i) - chunk.capacity
        priced = chunk.priced(threshold, values if fewer is None else fewer, chunk.load)
        priced = jnp.where(allowed[:, None], priced, jnp.inf)
        if track:
            predecessor = _set_row(predecessor, lax.argmin(priced, 0, jnp.int32), i)
        values = _set_row(values, priced.min(0) + _row(plan.cut_cost, i), i)
        return values, predecessor, schedules

    carry = (
        start,
        jnp.zeros_like(start, jnp.int32) if track else None,
        Schedules.before(plan.stops) if plan.stops.size else None,
    )
    return lax.fori_loop(1, len(start), step, vary_like(carry, start))[:2]


def _trace_back(chunk: _Chunk, predecessors: Array, solved: Array) -> Array:
    """Walks from the end of the tour to its start, and returns (chunk, n) marks."""
    layers, positions, size = predecessors.shape
    lanes = jnp.arange(size)

    def step(carry: tuple, i: Array) -> tuple[tuple, Array]:
        start, layer, overloaded = carry
        ends_here = start == i
        earlier = predecessors[layer, i, lanes] if layers > 1 else predecessors[0, i]
        start = jnp.where(ends_here, earlier, start)
        layer = jnp.maximum(layer - ends_here.astype(jnp.int32), 0)
        if chunk.penalty is not None:
            load = chunk.load[i] - chunk.load[start, lanes]
            fits = _at_most(load, chunk.capacity)
            overloaded = jnp.where(ends_here, ~fits, overloaded)
        marks = jnp.where(start == i - 1, ROUTE_START, 0)
        marks += jnp.where(overloaded, OVERLOADED, 0)
        return (start, layer, overloaded), jnp.where(solved, marks, 0).astype(jnp.uint8)

    carry = (
        jnp.full_like(solved, positions - 1, jnp.int32),
        jnp.full_like(solved, layers - 1, jnp.int32),
        jnp.zeros_like(solved),
    )
    ends = jnp.arange(1, positions, dtype=jnp.int32)
    return lax.scan(step, carry, ends, reverse=True)[1].T

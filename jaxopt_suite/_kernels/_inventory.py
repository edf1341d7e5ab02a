"""The inventory kernel: the native call, and its fallback in JAX.

That works by last delivery or on the stock grid, with the scenarios as the last axis.
State k is the last visit so far: 0 for none, or t + 1 for day t. Ties go to the lowest
state, then to the lowest option.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, Int

from jaxopt_suite._kernels._batch import batch_size, map_chunks, run_batched
from jaxopt_suite._kernels._call import Scratch, native_call
from jaxopt_suite._kernels._loader import Implementation
from jaxopt_suite._kernels._varying import vary_like

NO_VISIT, ANY_OPTION = -1, -2
# Up to this many transitions, XLA compiles all days quickly into one loop.
_MOST_UNROLLED = 160
# Transitions of one day that exist at a time: a CPU's cache, and a GPU's fill.
_CPU_CHUNK, _PARALLEL_CHUNK = 2**16, 2**26


class Customer(NamedTuple):
    """The settings of an inventory kernel, in the order of csrc/kernels.h.

    All are floats, and the caller has checked them. An `initial_level` of NaN makes the
    result NaN. `first_option` is what day 0 must use: an option, `NO_VISIT` or
    `ANY_OPTION`.
    """

    max_level: Array
    initial_level: Array
    holding_cost: Array
    stockout_cost: Array
    supplier_holding_cost: Array
    penalty: Array
    first_option: Array

    def price(self, quantity: Array, detour: Array, slack: Array) -> Array:
        """What it costs to bring a quantity by one option."""
        charge = self.penalty * (quantity - slack)  # NaN for 0 times inf
        return detour + jnp.where(charge > 0, charge, 0)

    def stock_cost(self, left: Array) -> Array:
        """What it costs to end a day with a stock, or short by `-left`."""
        surplus, short = self.holding_cost * left, self.stockout_cost * -left
        return jnp.where(surplus > short, surplus, short)


def solve_inventory(
    customer: Customer,
    demands: Float[Array, " days"],
    detours: Float[Array, "days options"],
    slacks: Float[Array, "days options"],
    *,
    track: bool,
    levels: int | None,
    impl: Implementation,
) -> tuple[Float[Array, ""], Int[Array, " days_or_0"]]:
    """Plans one scenario's deliveries; `vmap` makes one call. Not differentiable.

    Args:
        customer: The settings.
        demands: Finite and not negative, or else the cost is NaN.
        detours: +inf for a missing option. -inf or NaN makes the cost NaN.
        slacks: Not negative where there is an option, or else the cost is NaN.
        track: Whether to trace the plan back.
        levels: The size of the stock grid, which only the fallback has, or None.
        impl: The implementation.

    Returns:
        The least cost and, if asked for, each day's option. That is `NO_VISIT` on the
        other days, and throughout where the cost is not finite.
    """
    fallback = functools.partial(_fallback, track=track, levels=levels)
    return run_batched(
        impl,
        functools.partial(_native, track=track, impl=impl),
        functools.partial(fallback, parallel=False),
        jnp.stack(customer),
        demands,
        detours,
        slacks,
        parallel=functools.partial(fallback, parallel=True),
    )


def _native(*operands: Array, track: bool, impl: Implementation) -> tuple[Array, ...]:
    _, _, detours, _ = operands
    size, days = batch_size(operands), detours.shape[1]
    results = (
        jax.ShapeDtypeStruct((size,), detours.dtype),
        jax.ShapeDtypeStruct((size, days if track else 0), jnp.int32),
    )
    entries = sum(math.prod(x.shape[1:]) + 1 for x in operands) + 4 * (days + 1)
    scratch = Scratch(1, size, entries * detours.dtype.itemsize)
    return native_call("inventory", results, operands, impl, scratch)


class _Day(NamedTuple):
    t: Array
    demand: Array
    detours: Array
    slacks: Array


def _fallback(
    *operands: Array, track: bool, levels: int | None, parallel: bool
) -> tuple[Array, Array]:
    """Does what `solve_inventory` describes, for a batch as in `_batch.py`."""
    settings, demands, detours, _ = operands
    _, days, options = detours.shape
    if options == 0:
        missing = jnp.full((1, days, 1), jnp.inf, settings.dtype)
        shape = batch_size(operands), len(Customer._fields)
        operands = jnp.broadcast_to(settings, shape), demands, missing, missing
        options = 1
    if not (track or levels) and days * (days + 1) // 2 * options <= _MOST_UNROLLED:
        return _unrolled(*operands)
    chunk = (_PARALLEL_CHUNK if parallel else _CPU_CHUNK) // (
        (levels or days + 1) * options
    )
    solve_chunk = functools.partial(_scanned, track=track, levels=levels)
    return map_chunks(solve_chunk, max(chunk, 8), *operands)


def _valid_demand(demand: Array) -> Array:
    return (demand >= 0) & (demand < jnp.inf)


def _valid_option(detour: Array, slack: Array) -> Array:
    return (detour == jnp.inf) | (detour > -jnp.inf) & (slack >= 0)


def _allowed(customer: Customer, option: Array | int, detour: Array) -> Array:
    """Bars an option that day 0 may not use."""
    wanted = customer.first_option
    return jnp.where((wanted == ANY_OPTION) | (wanted == option), detour, jnp.inf)


def _unrolled(
    settings: Array, demands: Array, detours: Array, slacks: Array
) -> tuple[Array, Array]:
    def least(values: list[Array]) -> Array:
        return functools.reduce(lambda a, b: jnp.where(b < a, b, a), values)

    customer = Customer(*settings.T)
    days, options = detours.shape[1:]
    valid = _valid_option(detours, slacks).all((1, 2)) & (customer.initial_level >= 0)
    states = [(jnp.zeros_like(customer.initial_level), customer.initial_level)]
    for t in range(days):
        saving, visits = customer.supplier_holding_cost * (days - t), []
        routes = [(detours[:, t, r], slacks[:, t, r]) for r in range(options)]
        if t == 0:
            routes = [(_allowed(customer, r, d), s) for r, (d, s) in enumerate(routes)]
        for value, stock in states:
            quantity = customer.max_level - stock
            price = least([customer.price(quantity, *route) for route in routes])
            visits.append(value + (price - saving * quantity))
        if t == 0:
            barred = jnp.where(customer.first_option >= 0, jnp.inf, 0)
            states = [(barred, customer.initial_level)]
        states.append((least(visits), customer.max_level))
        demand = demands[:, t]
        valid &= _valid_demand(demand)
        for k, (value, stock) in enumerate(states):
            left = stock - demand
            states[k] = value + customer.stock_cost(left), jnp.where(left > 0, left, 0)
    cost = jnp.where(valid, least([value for value, _ in states]), jnp.nan)
    cost = jnp.broadcast_to(cost, batch_size((settings, demands, detours, slacks)))
    return cost, jnp.zeros_like(cost, jnp.int32, shape=(len(cost), 0))


def _best(values: Array, labels: Array) -> tuple[Array, Array]:
    """Returns the least value over the first axis, and the lowest label that has it."""
    best = values.min(0)
    return best, jnp.where(values == best, labels, jnp.iinfo(jnp.int32).max).min(0)


def _best_visit(
    customer: Customer, day: _Day, days: int, value: Array, stock: Array, last: Array
) -> tuple[Array, Array, Array]:
    """Returns the least value after a delivery, the state before it, and its option."""
    index = jnp.arange(len(day.detours), dtype=jnp.int32)[:, None]
    detours = jnp.where(day.t == 0, _allowed(customer, index, day.detours), day.detours)
    quantity = customer.max_level - stock
    prices = customer.price(quantity, detours[:, None], day.slacks[:, None])
    saving = customer.supplier_holding_cost * (days - day.t).astype(value.dtype)
    visits = value + (prices.min(0) - saving * quantity)
    best, previous = _best(visits, last)
    delivered = jnp.where((visits == best) & (last == previous), quantity, 0).max(0)
    option = _best(customer.price(delivered, detours, day.slacks), index)[1]
    return best, previous, option


def _without_visit(customer: Customer, day: _Day, value: Array) -> Array:
    """Bars going without a visit where day 0 must have one."""
    return jnp.where((day.t == 0) & (customer.first_option >= 0), jnp.inf, value)


# A form is the first (value, stock, last visit) of its states, and a day's step.
_Form = tuple[tuple[Array, Array, Array], Callable[..., tuple[Array, Array, Array]]]


def _by_last_delivery(customer: Customer, days: int) -> _Form:
    last = jnp.arange(days + 1, dtype=jnp.int32)[:, None]

    def step(day: _Day, value: Array, stock: Array, last: Array, visit: Array) -> tuple:
        new = last == day.t + 1
        left = jnp.where(new, customer.max_level, stock) - day.demand
        value = jnp.where(new, visit, value) + customer.stock_cost(left)
        return value, jnp.maximum(left, 0), last

    return (jnp.where(last == 0, 0, jnp.inf), customer.initial_level, last), step


def _on_grid(customer: Customer, levels: int) -> _Form:
    index = jnp.arange(levels, dtype=jnp.int32)[:, None]
    level = index.astype(customer.max_level.dtype)

    def step(day: _Day, value: Array, stock: Array, last: Array, visit: Array) -> tuple:
        value += customer.stock_cost(level - day.demand)
        empty = _best(jnp.where(level <= day.demand, value, jnp.inf), last)
        source = index + jnp.clip(day.demand, 0, levels).astype(jnp.int32)
        shifted = functools.partial(
            jnp.take_along_axis, indices=source, axis=0, mode="clip"
        )
        value, last = (
            jnp.where(index == 0, bottom, shifted(x))
            for x, bottom in zip((value, last), empty, strict=True)
        )
        value = jnp.where((source < levels) | (index == 0), value, jnp.inf)
        left = customer.max_level - day.demand
        visit += customer.stock_cost(left)
        wins = (level == jnp.maximum(left, 0)) & (visit < value)
        return jnp.where(wins, visit, value), stock, jnp.where(wins, day.t + 1, last)

    value = jnp.where(level == customer.initial_level, 0, jnp.inf)
    return (value, level, jnp.zeros_like(index)), step


def _scanned(*operands: Array, track: bool, levels: int | None) -> tuple[Array, Array]:
    size, dtype = batch_size(operands), operands[0].dtype
    settings, demands, detours, slacks = (jnp.moveaxis(x, 0, -1) for x in operands)
    customer, days = Customer(*settings), len(demands)
    valid = _valid_demand(demands).all(0) & _valid_option(detours, slacks).all((0, 1))
    valid &= customer.initial_level >= 0
    if levels is None:
        start, step = _by_last_delivery(customer, days)
    else:
        start, step = _on_grid(customer, levels)
        valid &= (demands % 1 == 0).all(0) & (customer.initial_level % 1 == 0)
    shape = len(start[0]), size
    start = tuple(
        jnp.broadcast_to(x, shape).astype(kind)
        for x, kind in zip(start, (dtype, dtype, jnp.int32), strict=True)
    )

    def advance(states: tuple, day: _Day) -> tuple[tuple, tuple[Array, Array] | None]:
        visit, previous, option = _best_visit(customer, day, days, *states)
        value, stock, last = states
        states = step(day, _without_visit(customer, day, value), stock, last, visit)
        return states, (previous, option) if track else None

    times = jnp.arange(days, dtype=jnp.int32)
    (value, _, last), choices = lax.scan(
        advance, vary_like(start, operands), _Day(times, demands, detours, slacks)
    )
    cost, last = _best(value, last)
    cost = jnp.where(valid, cost, jnp.nan)
    if choices is None:
        return cost, jnp.zeros_like(cost, jnp.int32, shape=(size, 0))

    def step_back(last: Array, choice: tuple[Array, ...]) -> tuple[Array, Array]:
        t, previous, option = choice
        visit = last == t + 1
        return jnp.where(visit, previous, last), jnp.where(visit, option, NO_VISIT)

    last = jnp.where(cost < jnp.inf, last, 0)
    return cost, lax.scan(step_back, last, (times, *choices), reverse=True)[1].T

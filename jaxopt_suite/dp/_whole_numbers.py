"""Loads and durations in whole numbers that are too large for the kernels' floats.

The kernels round a scenario's demands to a grid, which leaves whole numbers alone while
their total is below 2^24, in float32. Larger ones go to the pure-JAX split, in two
digits. What is concrete decides while tracing whether that is compiled at all.
"""

import dataclasses
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxopt_suite._core import checks, only_if
from jaxopt_suite._kernels import SplitPlan, digits, tour_legs


class WholeNumbers(eqx.Module):
    """The data in two digits. The loads' or the durations' fields may be None.

    Traced integers stay as they are until they are needed: see `converted`.
    """

    demands: Array | None
    capacity: Array | None
    distances: Array | None
    service_time: Array | None
    max_duration: Array | None
    # Whether the kernels would round. None if that is known to be so.
    needed: Array | None

    def converted(self, dtype: np.dtype) -> "WholeNumbers":
        """Returns all data in two digits."""
        data = dataclasses.replace(self, needed=None)
        return jax.tree.map(lambda x: digits.to_digits(x, dtype), data)


def exact_below(dtype: Any) -> float:
    """Up to this total the grid of `grid_scale`, with its margin, is fine enough."""
    return 2.0 ** (jnp.finfo(dtype).nmant + 1) * (1 - 2.0**-9)


def unrounded(given: Any) -> Any:
    """Returns what is concrete on the host, where Python's numbers keep 64 bits."""
    if any(checks.concrete(x) is None for x in jax.tree.leaves(given)):
        return lax.stop_gradient(jnp.asarray(given))
    known = np.asarray(checks.data("data", given) if hasattr(given, "shape") else given)
    return known.astype(float) if known.dtype.kind not in "iuf" else known


def is_whole(x: Any) -> bool:
    """Floats count where they are concrete, and small enough to be meant exactly."""
    if jnp.issubdtype(x.dtype, jnp.integer):
        return True
    if not isinstance(x, np.ndarray):
        return False
    x = x[np.isfinite(x)]
    return bool(((np.floor(x) == x) & (x <= 2 / np.finfo(x.dtype).eps)).all())


def _large(total: Any, name: str, dtype: np.dtype) -> Any:
    """Whether the kernels would round a total. Refuses one beyond two digits."""
    most = 4.0 * digits.base(dtype) ** 2
    if not isinstance(total, jax.Array) and total >= most:
        raise ValueError(
            f"Whole {name} must sum to less than {most:.1e} to be exact in {dtype}, "
            f"got {total:.3g}. Use float64, or a larger unit."
        )
    return total >= exact_below(dtype)


def _large_loads(demands: Any, capacity: Any, dtype: np.dtype) -> Any:
    # Where a scenario can be served, its total is at most n times the capacity.
    n, known = demands.shape[-1] - 1, checks.concrete(capacity)
    if known is not None and not exact_below(dtype) <= n * float(known) < np.inf:
        return False
    demands = unrounded(demands)
    if not is_whole(demands):
        return False
    if isinstance(demands, np.ndarray):
        totals = demands[..., 1:].sum(-1, dtype=float)
        return _large(totals[np.isfinite(totals)].max(initial=0), "demands", dtype)

    def any_large() -> Array:
        totals = demands[..., 1:].sum(-1, dtype=dtype)
        return _large(totals.max(initial=0), "demands", dtype)

    possible = n * jnp.asarray(capacity, dtype) >= exact_below(dtype)
    return only_if(possible, any_large, jnp.array(False))


def _large_durations(distances: Any, service: Any, dtype: np.dtype) -> Any:
    if not (is_whole(distances) and is_whole(service)):
        return False

    def longest(x: Any) -> Any:
        xp = np if isinstance(x, np.ndarray) else jnp
        return xp.where(xp.isfinite(x), x, 0).max().astype(dtype)

    total = (len(distances) + 1) * (longest(distances) + longest(service))
    return _large(total, "durations", dtype)


def whole_numbers(
    demands: Any,
    distances: Any,
    capacity: Any,
    max_duration: Any,
    service_time: Any,
    dtype: np.dtype,
) -> WholeNumbers | None:
    """Takes valid arguments as the user gave them. None if the kernels are exact."""
    demands = demands if hasattr(demands, "shape") else unrounded(demands)
    capacity, loads, times = unrounded(capacity), (None,) * 2, (None,) * 3
    flags = [_large_loads(demands, capacity, dtype)]

    def possible(flag: Any) -> bool:
        return isinstance(flag, jax.Array) or bool(flag)

    if possible(flags[0]):
        loads = unrounded(demands), capacity
    if max_duration is not None:
        distances, service, limit = map(
            unrounded, (distances, service_time, max_duration)
        )
        if isinstance(distances, np.ndarray) and isinstance(limit, np.ndarray):
            distances = np.where(distances > 2.0 * limit + 1, np.inf, distances)
        flags.append(_large_durations(distances, service, dtype))
        if possible(flags[1]):
            times = distances, service, limit
    flags = [flag for flag in flags if possible(flag)]
    if not flags:
        return None
    traced = all(isinstance(flag, jax.Array) for flag in flags)
    fields: Any = (
        digits.to_digits(x, dtype) if isinstance(x, np.ndarray) else x
        for x in (*loads, *times)
    )
    return WholeNumbers(*fields, needed=jnp.stack(flags).any() if traced else None)


def exact_plan(plan: SplitPlan, whole: WholeNumbers) -> SplitPlan:
    """Puts two digits in the place of a plan's capacity and times."""
    if whole.capacity is not None:
        plan = plan._replace(capacity=whole.capacity)
    if whole.distances is None:
        return plan
    assert whole.service_time is not None
    assert whole.max_duration is not None
    out, onward, home = tour_legs(plan.tour, whole.distances)
    service = jnp.broadcast_to(whole.service_time, len(whole.distances))[plan.tour]
    onward = jnp.where(onward.real < jnp.inf, onward, 0)  # no route crosses those
    departure = digits.running_sums(service.at[1:].add(onward))
    limit = lax.complex(whole.max_duration.real, jnp.floor(whole.max_duration.imag))
    return plan._replace(
        time_used=out - (departure - service), time_left=limit - (departure + home)
    )


def total_excess(whole: WholeNumbers, tour: Array, served: Array, ends: Array) -> Array:
    """The demands at the positions `served`, less a capacity for each of the `ends`."""
    assert whole.demands is not None
    assert whole.capacity is not None
    terms = jnp.where(served, whole.demands[:, tour], 0)
    terms -= jnp.where(ends, whole.capacity, 0)
    return digits.value(digits.running_sums(terms.T)[-1])


def is_rounded(name: str, amount: Any, hard: Any, dtype: np.dtype) -> Any:
    """Whether floats would round integers that meet a `hard` limit. Raises if known."""
    amount, most = unrounded(amount), 2 / np.finfo(dtype).eps
    if not jnp.issubdtype(amount.dtype, jnp.integer):
        return False
    rounded = (amount.max().astype(dtype) >= most) & hard
    if checks.concrete(rounded):
        raise ValueError(
            f"{name} must be below {most:.0f} for whole loads to be exact in {dtype}, "
            f"got {amount.max()}. Use float64, a larger unit, or pass a float to "
            "accept the rounding."
        )
    return rounded


def rounded_loads(
    capacity: Any, max_level: Any, penalty: Any, nodes: int, dtype: np.dtype
) -> dict[str, Any]:
    """As `is_rounded` for both, unless one vehicle can fill all customers."""
    capacity, levels = unrounded(capacity), unrounded(max_level)
    levels = (levels + np.zeros(nodes, levels.dtype))[1:]
    # The margin covers the rounding of the sum.
    hard = capacity <= levels.sum(dtype=dtype) * (1 + nodes * np.finfo(dtype).eps)
    hard &= unrounded(penalty) == np.inf
    amounts = {"capacity": capacity, "max_level": levels}
    return {k: jnp.asarray(is_rounded(k, x, hard, dtype)) for k, x in amounts.items()}

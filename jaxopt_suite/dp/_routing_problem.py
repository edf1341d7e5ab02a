"""The data of a routing problem, checked once for `split` and `optimize_tour`."""

import dataclasses
import math
import warnings
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, Real

from jaxopt_suite import _kernels
from jaxopt_suite._core import checks
from jaxopt_suite._kernels import Backend, Engine
from jaxopt_suite.dp._whole_numbers import WholeNumbers, whole_numbers


class RoutingProblem(eqx.Module):
    """Everything that a split needs except the tour."""

    demands: Real[Array, "*batch n+1"]
    distances: Float[Array, "n+1 n+1"]
    capacity: Float[Array, ""]
    penalty: Float[Array, ""] | None
    max_duration: Float[Array, ""] | None
    service_time: Float[Array, "#n+1"]
    whole: WholeNumbers | None
    max_vehicles: int | None = eqx.field(static=True)
    engine: Engine = eqx.field(static=True)

    @property
    def num_customers(self) -> int:
        return len(self.distances) - 1

    def _numbers(self) -> tuple[Any, ...]:
        return (
            self.distances,
            self.capacity,
            self.penalty,
            self.max_duration,
            self.service_time,
        )

    @property
    def dtype(self) -> np.dtype:
        return checks.float_dtype(self.demands, *self._numbers())

    def with_scenarios(self, fn: Callable[[Array], Array]) -> "RoutingProblem":
        """Selects or reshapes the scenarios, in each form that the demands have."""
        whole = self.whole
        if whole is not None and whole.demands is not None:
            whole = dataclasses.replace(whole, demands=fn(whole.demands))
        return dataclasses.replace(self, demands=fn(self.demands), whole=whole)

    def in_one_dtype(self) -> "RoutingProblem":
        """Casts all to floats, but for int32 demands, which the kernels read as is."""
        numbers, dtype = self._numbers(), self.dtype
        demands = self.demands
        if (demands.dtype, dtype) != (jnp.int32, jnp.float32):
            demands = demands.astype(dtype)
        cast: Any = (None if x is None else jnp.asarray(x, dtype) for x in numbers)
        return RoutingProblem(
            demands,
            *cast,
            whole=self.whole,
            max_vehicles=self.max_vehicles,
            engine=self.engine,
        )


def checked_distances(distances: Any) -> Array:
    """Accepts a square matrix with at least the depot."""
    distances = checks.real_array("distances", distances)
    checks.shape("distances", distances, "n + 1", "n + 1")
    nodes = len(distances)
    if distances.shape[1] != nodes or nodes == 0:
        raise ValueError(
            "distances must be square, with a row for the depot and for each customer, "
            f"got shape {distances.shape}."
        )
    return distances


def checked_problem(
    demands: Any,
    distances: Any,
    capacity: Any,
    penalty: Any,
    max_vehicles: Any,
    max_duration: Any,
    service_time: Any,
    backend: Backend,
) -> RoutingProblem:
    """Checks a user's arguments. Call `in_one_dtype` on the result, inside `jit`."""
    given = demands, distances, capacity, max_duration, service_time
    distances = checked_distances(distances)
    nodes = len(distances)
    matching = f"to match distances {distances.shape}, with the depot first"
    demands = checks.real_array("demands", demands)
    checks.shape("demands", demands, ..., nodes, because=matching)

    def amount(name: str, value: Any) -> Array:
        return checks.scalar(name, value, 0, math.inf, "[]")

    checks.in_range("service_time", service_time)
    service_time = checks.real_array("service_time", service_time)
    if service_time.ndim:
        checks.shape("service_time", service_time, nodes, because=matching)
    if max_duration is None and np.any(checks.concrete(service_time)):
        warnings.warn(
            "service_time has no effect without max_duration: a route's cost is its "
            "length alone.",
            stacklevel=3,
        )
    if max_vehicles is not None:
        max_vehicles = checks.count("max_vehicles", max_vehicles, least=1)
        if max_vehicles >= nodes - 1:  # a vehicle for each customer is no limit
            max_vehicles = None
    problem = RoutingProblem(
        demands,
        distances,
        amount("capacity", capacity),
        None if penalty is None else amount("penalty", penalty),
        None if max_duration is None else amount("max_duration", max_duration),
        service_time,
        None,
        max_vehicles,
        _kernels.choose_engine(backend, has_cuda=True),
    )
    return dataclasses.replace(problem, whole=whole_numbers(*given, problem.dtype))


def checked_tour(name: str, tour: Any, n: int) -> Int[Array, " n"]:
    """Checks a tour's shape and, where it is concrete, that it is a permutation."""
    tour = checks.integer_array(name, tour)
    because = f"to hold the customers of distances {n + 1, n + 1}, without the depot"
    checks.shape(name, tour, n, because=because)
    known = checks.concrete(tour)
    if known is not None and not np.array_equal(np.sort(known), np.arange(1, n + 1)):
        outside = known[(known < 1) | (known > n)]
        values, counts = np.unique(known, return_counts=True)
        fault = f"{outside[0]}" if outside.size else f"{values[counts > 1][0]} twice"
        raise ValueError(
            f"{name} must be a permutation of 1..{n} (node 0 is the depot), but it "
            f"holds {fault}."
        )
    return tour


def safe_tour(tour: Int[Array, " n"]) -> tuple[Int[Array, " n"], Bool[Array, ""]]:
    """Returns the tour if it is a permutation, else 1..n; and whether it is one."""
    n = len(tour)
    if tour.dtype.itemsize < 4:
        tour = tour.astype(jnp.int32)
    tour = jnp.where((tour < 1) | (tour > n), 0, tour).astype(jnp.int32)
    valid = jnp.zeros(n + 1, bool).at[tour].set(True)[1:].all()
    return jnp.where(valid, tour, jnp.arange(1, n + 1, dtype=jnp.int32)), valid

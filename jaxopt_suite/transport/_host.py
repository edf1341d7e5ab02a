"""The call from compiled code to the flow solvers on the host."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxopt_suite._kernels import vary_like
from jaxopt_suite.transport import _networks
from jaxopt_suite.transport._flow import network_simplex


class TransportPlan(NamedTuple):
    """A sparse transport plan between n and m points, padded with zeros to n + m - 1.

    Attributes:
        rows: The index of each entry's source.
        columns: The index of its target.
        mass: What it moves.
    """

    rows: Array
    columns: Array
    mass: Array


class Costs(NamedTuple):
    """Bounds on the network's optimum, and the cost of the mass that the plan omits."""

    low: Array
    high: Array
    omitted: Array


def _solve(
    graph: str, dtype: np.dtype, eps: float, data: Any
) -> tuple[np.ndarray, ...]:
    valid, indices, floats = jax.tree.map(np.asarray, data)
    a, b, p, distances = (x.reshape(-1).view(dtype) for x in floats)
    # A network's lengths are up to twice the distances.
    if valid and graph != "complete":
        valid = distances.max() <= np.finfo(dtype).max / 2
    size = len(a) + len(b) - 1
    ends, numbers = np.zeros((2, size), np.int32), np.zeros(size + 3, dtype)
    numbers[size:] = np.nan
    if valid:
        if graph == "complete":
            distances = distances.reshape(len(a), len(b))
            net = _networks.complete_network(distances[a > 0][:, b > 0])
        else:
            build = (
                _networks.hub_network if graph == "hub" else _networks.spanner_network
            )
            net = build(_networks.memberships(indices[0], indices[1], distances, a, b))
        try:
            with np.errstate(over="ignore", under="ignore"):
                plan, costs = _networks.best_plan(net, a, b, float(p[0]), eps)
                numbers[: len(plan.tail)], numbers[size:] = plan.amount, costs
            ends[:, : len(plan.tail)] = plan[:2]
        except ArithmeticError:
            pass  # the costs stay NaN
    return ends, numbers.view(np.uint32)


def solve_on_host(
    graph: str,
    valid: Array,
    indices: tuple[Array, ...],
    distances: Array,
    a: Array,
    b: Array,
    p: Array,
    eps: float,
) -> tuple[TransportPlan, Costs]:
    """Returns a plan of least cost in the network.

    The costs are NaN if the data is not valid or the solver failed. `eps` is the
    precision in which the masses were given.
    """
    network_simplex()  # so that a missing extra is told while tracing
    dtype, size = distances.dtype, len(a) + len(b) - 1
    # Floats cross as bits. A callback's thread does not see `jax.enable_x64`, and would
    # round them to float32.
    floats = [lax.bitcast_convert_type(x, jnp.uint32) for x in (a, b, p, distances)]
    data = valid, indices, floats
    shapes = (
        jax.ShapeDtypeStruct((2, size), jnp.int32),
        jax.ShapeDtypeStruct(((size + 3) * dtype.itemsize // 4,), jnp.uint32),
    )
    solve = functools.partial(_solve, graph, dtype, eps)
    found = jax.pure_callback(
        solve, shapes, vary_like(data, data), vmap_method="sequential"
    )
    ends, bits = vary_like(found, data)
    bits = bits.reshape(-1, 2) if dtype.itemsize == 8 else bits
    numbers = lax.bitcast_convert_type(bits, dtype)
    return TransportPlan(ends[0], ends[1], numbers[:size]), Costs(*numbers[size:])

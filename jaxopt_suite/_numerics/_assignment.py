"""The linear assignment problem.

Optax's Hungarian algorithm fails under `shard_map`, as its loops start from constants.
"""

import jax.numpy as jnp
from jax import Array, lax

from jaxopt_suite._core import while_loop
from jaxopt_suite._kernels import vary_like


def assignment(costs: Array) -> Array:
    """Returns each row's column in a cheapest matching, by augmenting paths."""
    n = len(costs)
    costs = jnp.where(jnp.isfinite(costs), costs, 0)
    free = jnp.full(n, -1, jnp.int32)

    def add_row(row: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        owners, prices = carry

        def settle(search: tuple[Array, ...]) -> tuple[Array, ...]:
            column, distances, parents, done = search
            done = done.at[column].set(True)
            reduced = costs[owners[column]] - prices
            through = distances[column] + reduced - reduced[column]
            shorter = (through < distances) & ~done
            distances = jnp.where(shorter, through, distances)
            nearest = jnp.argmin(jnp.where(done, jnp.inf, distances)).astype(jnp.int32)
            return nearest, distances, jnp.where(shorter, column, parents), done

        direct = costs[row] - prices
        search = jnp.argmin(direct).astype(jnp.int32), direct, free, jnp.zeros(n, bool)
        end, distances, parents, done = while_loop(
            lambda search: owners[search[0]] >= 0, settle, search
        )

        def hand_on(path: tuple[Array, Array]) -> tuple[Array, Array]:
            parent = parents[path[0]]
            heir = jnp.where(parent < 0, row.astype(jnp.int32), owners[parent])
            return parent, path[1].at[path[0]].set(heir)

        moved = lax.while_loop(lambda path: path[0] >= 0, hand_on, (end, owners))[1]
        return moved, prices + jnp.where(done, distances - distances[end], 0)

    start = vary_like((free, jnp.zeros(n, costs.dtype)), costs)
    return jnp.argsort(lax.fori_loop(0, n, add_row, start)[0])

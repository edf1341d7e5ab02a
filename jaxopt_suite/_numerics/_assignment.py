"""The linear assignment problem.

Optax's Hungarian algorithm fails under `shard_map`, as its loops start from constants.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxopt_suite._core import fori_loop, while_loop


class _Dijkstra(NamedTuple):
    """A search for the shortest augmenting path, over the columns."""

    column: Array  # the nearest one that is not done
    distances: Array
    parents: Array
    done: Array


class _Path(NamedTuple):
    column: Array
    owners: Array  # each column's row, or -1


def assignment(costs: Array) -> Array:
    """Returns each row's column in a cheapest matching, by augmenting paths."""
    n = len(costs)
    costs = jnp.where(jnp.isfinite(costs), costs, 0)
    free = jnp.full(n, -1, jnp.int32)

    def add_row(row: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        owners, prices = carry

        def nearest(distances: Array) -> Array:
            """Of several, a free column ends the search at once."""
            ranks = ~(distances > distances.min()) * jnp.where(owners < 0, 2, 1)
            return jnp.argmax(ranks).astype(jnp.int32)

        def relax(search: _Dijkstra) -> _Dijkstra:
            column, distances, parents, done = search
            done = done.at[column].set(True)
            reduced = costs[owners[column]] - prices
            through = distances[column] + reduced - reduced[column]
            shorter = (through < distances) & ~done
            distances = jnp.where(shorter, through, distances)
            following = nearest(jnp.where(done, jnp.inf, distances))
            parents = jnp.where(shorter, column, parents)
            return _Dijkstra(following, distances, parents, done)

        direct = costs[row] - prices
        first = _Dijkstra(nearest(direct), direct, free, jnp.zeros(n, bool))
        end, distances, parents, done = while_loop(
            lambda search: owners[search.column] >= 0, relax, first
        )

        def augment(path: _Path) -> _Path:
            parent = parents[path.column]
            owner = jnp.where(parent < 0, row.astype(jnp.int32), owners[parent])
            return _Path(parent, path.owners.at[path.column].set(owner))

        path = while_loop(lambda path: path.column >= 0, augment, _Path(end, owners))
        return path.owners, prices + jnp.where(done, distances - distances[end], 0)

    owners, _ = fori_loop(0, n, add_row, (free, jnp.zeros(n, costs.dtype)))
    return jnp.argsort(owners)

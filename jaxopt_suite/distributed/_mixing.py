"""One round of talk: the product of the mixing matrix with the nodes' vectors."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import Mesh

from jaxopt_suite._numerics import matmul
from jaxopt_suite.distributed._devices import AXIS
from jaxopt_suite.distributed._network import Network

# A dense product does about this many multiplications in the time of one edge.
_DENSE_ADVANTAGE = 20


class _Exchange(NamedTuple):
    """Each device sends some of its nodes' vectors to the one a fixed offset ahead."""

    pairs: list[tuple[int, int]]
    sent: np.ndarray  # (devices, rows)


def _padded(rows: list[np.ndarray], fill: Any = 0) -> np.ndarray:
    width = max(map(len, rows))
    return np.stack(
        [np.pad(x, (0, width - len(x)), constant_values=fill) for x in rows]
    )


def _plan(network: Network, devices: int) -> tuple[list[_Exchange], list[np.ndarray]]:
    """Returns the exchanges, and each device's edges: source, target and weight.

    A source indexes the device's own vectors, followed by those that it received.
    """
    edges, each = network.weights.tocoo(), network.num_nodes // devices
    (receiver, target), (sender, source) = (
        np.divmod(edges.row, each),
        np.divmod(edges.col, each),
    )
    offsets, exchanges, filled = (receiver - sender) % devices, [], each
    for offset in np.unique(offsets[offsets > 0]).tolist():
        sent = []
        for device in range(devices):
            leaving = (offsets == offset) & (sender == device)
            nodes, places = np.unique(source[leaving], return_inverse=True)
            source[leaving] = filled + places
            sent.append(nodes)
        pairs = [(i, (i + offset) % devices) for i in range(devices) if len(sent[i])]
        exchanges.append(_Exchange(pairs, _padded(sent)))
        filled += exchanges[-1].sent.shape[1]
    columns = (source, 0), (target, each - 1), (edges.data, 0)
    return exchanges, [
        _padded([column[receiver == i] for i in range(devices)], fill)
        for column, fill in columns
    ]


def mixer(network: Network, mixing: str, mesh: Mesh | None) -> Callable[[Array], Array]:
    """Returns the function of the vectors of a device's nodes, (nodes, length)."""
    crowded = _DENSE_ADVANTAGE * network.weights.nnz >= network.num_nodes**2
    if mixing == "dense" or (mixing == "auto" and mesh is None and crowded):
        matrix = network.weights.toarray()
        return lambda x: matmul(jnp.asarray(matrix, x.dtype), x)
    exchanges, edges = _plan(network, 1 if mesh is None else mesh.size)

    def own(table: np.ndarray, dtype: Any = jnp.int32) -> Array:
        return jnp.asarray(table, dtype)[0 if mesh is None else lax.axis_index(AXIS)]

    def mix(x: Array) -> Array:
        received = [
            lax.ppermute(x[own(sent)], AXIS, pairs) for pairs, sent in exchanges
        ]
        heard = jnp.concatenate([x, *received])[own(edges[0])]
        terms = own(edges[2], x.dtype)[:, None] * heard
        return jax.ops.segment_sum(
            terms, own(edges[1]), len(x), indices_are_sorted=True
        )

    return mix

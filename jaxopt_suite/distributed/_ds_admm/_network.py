"""A communication graph with its mixing weights, and the product with them."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.core
import jax.numpy as jnp
import numpy as np
import scipy.sparse
import scipy.sparse.csgraph
import scipy.sparse.linalg
from jax import Array, lax
from jax.sharding import Mesh
from jax.typing import ArrayLike

from jaxopt_suite._core import checks
from jaxopt_suite._numerics import matmul
from jaxopt_suite.distributed._nodes import AXIS

_ROUNDING = 1e-6  # a matrix may have been made in float32
_DENSE_NODES = 1500  # up to which the spectrum comes from a dense matrix
_DRAWS = 100  # of a random graph
# A dense product does about this many multiplications in the time of one edge.
_DENSE_ADVANTAGE = 20


def _square(name: str, value: Any) -> Any:
    """Returns a matrix that is concrete, square and not negative, as a CSR array."""
    if not scipy.sparse.issparse(value):
        if any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(value)):
            raise TypeError(f"{name} must be known before tracing, got a traced array.")
        checks.real_array(name, value)
        value = np.asarray(value, float)
    if len(value.shape) != 2 or not 0 < value.shape[0] == value.shape[1]:
        raise ValueError(f"{name} must be a square matrix, got shape {value.shape}.")
    matrix: Any = scipy.sparse.csr_array(value, dtype=float, copy=True)
    matrix.sum_duplicates()
    matrix.eliminate_zeros()
    if (bad := ~(np.isfinite(matrix.data) & (matrix.data > 0))).any():
        raise ValueError(
            f"{name} must be finite and not negative, got {matrix.data[bad][0]}."
        )
    return matrix


def _check_symmetric(name: str, matrix: Any) -> None:
    gaps = abs(matrix - matrix.T).tocoo()
    if gaps.nnz and gaps.data.max() > _ROUNDING:
        i, j = (int(index[gaps.data.argmax()]) for index in gaps.coords)
        raise ValueError(
            f"{name} must be symmetric, got {matrix[i, j]:g} at ({i}, {j}) and "
            f"{matrix[j, i]:g} at ({j}, {i})."
        )


def _parts(matrix: Any) -> tuple[int, np.ndarray]:
    return scipy.sparse.csgraph.connected_components(matrix, directed=False)


def _filled(links: Any) -> Any:
    """Sets the diagonal so that each row sums to 1."""
    links = links - scipy.sparse.diags_array(links.diagonal())
    return (links + scipy.sparse.diags_array(np.maximum(1 - links.sum(1), 0))).tocsr()


class _Eigenvalues(NamedTuple):
    least: float
    second_largest: float


class Network:
    """Who talks to whom, and with which weights they average what they hear.

    The class methods give Metropolis weights, `1 / (1 + the larger degree)` on each
    edge. A network is a constant of compiled code: another one compiles again.

    Args:
        weights: Your own mixing matrix, dense or SciPy sparse. It must be symmetric,
            not negative, with rows that sum to 1, and connect all nodes.

    Examples:
        >>> from jaxopt_suite import distributed
        >>> distributed.Network.ring(4)
        Network(4 nodes, 4 edges, spectral gap 0.667)
    """

    def __init__(self, weights: Any) -> None:
        matrix = _square("weights", weights)
        _check_symmetric("weights", matrix)
        sums = matrix.sum(1)
        if abs(sums - 1).max() > _ROUNDING:
            row = abs(sums - 1).argmax()
            raise ValueError(
                f"weights must be stochastic, with rows that sum to 1, got "
                f"{sums[row]:g} in row {row}."
            )
        count, labels = _parts(matrix)
        if count > 1:
            raise ValueError(
                f"The graph must be connected, got {count} parts: no path leads from "
                f"node 0 to node {(labels != labels[0]).argmax()}."
            )
        if _parts(scipy.sparse.block_array([[None, matrix], [matrix, None]]))[0] > 1:
            raise ValueError(
                "weights must be positive somewhere on the diagonal if the graph is "
                "bipartite, got none: its two sides would swap values for ever."
            )
        self._weights = _filled((matrix + matrix.T) / 2)
        self._weights.sort_indices()
        parts = self._weights.indptr, self._weights.indices, self._weights.data
        self._identity = tuple(part.astype(float).tobytes() for part in parts)

    @classmethod
    def from_adjacency(cls, adjacency: Any) -> Self:
        """Links the nodes where a symmetric matrix, dense or SciPy sparse, is not 0."""
        links = _square("adjacency", adjacency).sign()
        _check_symmetric("adjacency", links)
        links = (links - scipy.sparse.diags_array(links.diagonal())).tocoo()
        links.eliminate_zeros()
        degrees = links.sum(1)
        links.data = 1 / (1 + np.maximum(degrees[links.row], degrees[links.col]))
        return cls(_filled(links))

    @classmethod
    def from_edges(cls, edges: ArrayLike, num_nodes: int) -> Self:
        """Links the pairs in an array of shape (edges, 2)."""
        num_nodes = checks.count("num_nodes", num_nodes, 1)
        pairs = np.asarray(edges) if np.size(edges) else np.zeros((0, 2), int)
        checks.shape("edges", checks.integer_array("edges", pairs), "edges", 2)
        if (outside := (pairs < 0) | (pairs >= num_nodes)).any():
            raise ValueError(
                f"edges must name nodes from 0 to {num_nodes - 1}, got "
                f"{pairs[outside][0]}."
            )
        links = scipy.sparse.coo_array(
            (np.ones(len(pairs)), pairs.T), (num_nodes, num_nodes)
        )
        return cls.from_adjacency(links + links.T)

    @classmethod
    def ring(cls, num_nodes: int) -> Self:
        """Links each node to the next, and the last to the first."""
        nodes = np.arange(checks.count("num_nodes", num_nodes, 1))
        return cls.from_edges(np.stack([nodes, np.roll(nodes, 1)], 1), num_nodes)

    @classmethod
    def grid(cls, num_rows: int, num_columns: int) -> Self:
        """Links the neighbours in a grid, numbered row by row. One row is a path."""
        num_rows = checks.count("num_rows", num_rows, 1)
        num_columns = checks.count("num_columns", num_columns, 1)
        nodes = np.arange(num_rows * num_columns).reshape(num_rows, num_columns)
        pairs = [np.stack([x[:-1].ravel(), x[1:].ravel()], 1) for x in (nodes, nodes.T)]
        return cls.from_edges(np.concatenate(pairs), nodes.size)

    @classmethod
    def star(cls, num_nodes: int) -> Self:
        """Links node 0 to all others."""
        nodes = np.arange(checks.count("num_nodes", num_nodes, 1))
        return cls.from_edges(np.stack([0 * nodes, nodes], 1), num_nodes)

    @classmethod
    def complete(cls, num_nodes: int) -> Self:
        """Links all pairs."""
        num_nodes = checks.count("num_nodes", num_nodes, 1)
        return cls.from_adjacency(np.ones((num_nodes, num_nodes)))

    @classmethod
    def random(cls, num_nodes: int, probability: float, *, key: jax.Array) -> Self:
        """Links each pair with a probability, and redraws until all are connected."""
        num_nodes = checks.count("num_nodes", num_nodes, 1)
        checks.scalar("probability", probability, 0, 1, "(]")
        rng = np.random.default_rng(np.asarray(jax.random.key_data(checks.key(key))))
        for _ in range(_DRAWS):
            drawn = scipy.sparse.random_array(
                (num_nodes, num_nodes), density=probability, rng=rng
            )
            links = scipy.sparse.triu(drawn, 1)
            if _parts(links)[0] == 1:
                return cls.from_adjacency(links + links.T)
        raise ValueError(
            f"probability must be large enough to connect {num_nodes} nodes, about "
            f"{np.log(num_nodes) / num_nodes:.2g} or more, got {probability}."
        )

    @property
    def num_nodes(self) -> int:
        """The number of nodes."""
        return self._weights.shape[0]

    @property
    def weights(self) -> Any:
        """A copy of the mixing matrix, as a SciPy sparse array."""
        return self._weights.copy()

    @functools.cached_property
    def _extremes(self) -> _Eigenvalues:
        if self.num_nodes == 1:
            return _Eigenvalues(0.0, 0.0)
        if self.num_nodes <= _DENSE_NODES:
            values = np.linalg.eigvalsh(self._weights.toarray())
            return _Eigenvalues(float(values[0]), float(values[-2]))
        start = np.sin(np.arange(self.num_nodes) ** 1.5)
        find: Any = functools.partial(
            scipy.sparse.linalg.eigsh,
            self._weights,
            v0=start,
            return_eigenvectors=False,
        )
        least, top = find(1, which="SA", tol=1e-2), find(2, sigma=1 + 1e-9)
        return _Eigenvalues(float(least[0]), float(top.min()))

    @property
    def spectral_gap(self) -> float:
        """The least fraction of a disagreement that one round of mixing removes."""
        return 1 - max(map(abs, self._extremes))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Network) and self._identity == other._identity

    def __hash__(self) -> int:
        return hash(self._identity)

    def __repr__(self) -> str:
        edges = scipy.sparse.triu(self._weights, 1).nnz
        return (
            f"Network({self.num_nodes} nodes, {edges} edges, "
            f"spectral gap {self.spectral_gap:.3g})"
        )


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
    receiver, target = np.divmod(edges.row, each)
    sender, source = np.divmod(edges.col, each)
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
    """Returns the product with W, for a device's nodes' vectors, (nodes, length)."""
    is_dense = _DENSE_ADVANTAGE * network.weights.nnz >= network.num_nodes**2
    if mixing == "dense" or (mixing == "auto" and mesh is None and is_dense):
        matrix = network.weights.toarray()
        return lambda x: matmul(jnp.asarray(matrix, x.dtype), x)
    exchanges, (sources, targets, weights) = _plan(
        network, 1 if mesh is None else mesh.size
    )

    def own(table: np.ndarray, dtype: Any = jnp.int32) -> Array:
        return jnp.asarray(table, dtype)[0 if mesh is None else lax.axis_index(AXIS)]

    def mix(x: Array) -> Array:
        received = [
            lax.ppermute(x[own(sent)], AXIS, pairs) for pairs, sent in exchanges
        ]
        incoming = jnp.concatenate([x, *received])[own(sources)]
        terms = own(weights, x.dtype)[:, None] * incoming
        return jax.ops.segment_sum(terms, own(targets), len(x), indices_are_sorted=True)

    return mix

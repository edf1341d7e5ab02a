"""Who covers whom: a graph's neighbourhoods, or random ones."""

import numpy as np
import scipy.sparse


def _pattern(rows: np.ndarray, columns: np.ndarray, n: int) -> scipy.sparse.csr_array:
    ones = np.ones(len(rows), np.float32)
    pattern = scipy.sparse.csr_array((ones, (rows, columns)), (n, n))
    pattern.data[:] = 1  # repeated edges were added up
    return pattern


def neighborhoods(path: str) -> scipy.sparse.csr_array:
    """Reads an edge list as an undirected graph with all self loops."""
    names, edges = np.unique(np.loadtxt(path, int, ndmin=2)[:, :2], return_inverse=True)
    (tails, heads), loops = edges.reshape(-1, 2).T, np.arange(len(names))
    return _pattern(np.r_[tails, heads, loops], np.r_[heads, tails, loops], len(names))


def random_cover(n: int, degree: int | None = None) -> scipy.sparse.csr_array:
    """Each choice covers `degree` random rows, or else a heavy-tailed number."""
    rng = np.random.default_rng(0)
    degrees = np.minimum(1000, 10 * (1 + rng.pareto(2, n))).astype(int)
    columns = np.repeat(np.arange(n), degree or degrees)
    return _pattern(rng.integers(0, n, len(columns)), columns, n)

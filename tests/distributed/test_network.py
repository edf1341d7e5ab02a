import jax
import numpy as np
import pytest
import scipy.sparse

from jaxopt_suite import distributed
from jaxopt_suite.distributed import Network


def test_metropolis_weights():
    expected = np.array([[2, 1, 0], [1, 1, 1], [0, 1, 2]]) / 3
    loop_and_repeat = [(0, 1), (1, 0), (2, 1), (2, 2)]
    path = Network.grid(1, 3)
    np.testing.assert_allclose(path.weights.toarray(), expected)
    assert path == Network.from_edges(loop_and_repeat, 3)
    assert path == Network.from_adjacency(scipy.sparse.csr_matrix(expected))
    assert len({path, Network.grid(3, 1), Network.ring(3)}) == 2


@pytest.mark.parametrize("size", [30, 1600])
def test_the_gap_of_a_ring(size):
    gap = 2 / 3 * (1 - np.cos(2 * np.pi / size))
    assert Network.ring(size).spectral_gap == pytest.approx(gap, rel=1e-4)


def test_the_usual_graphs():
    assert Network.complete(5).spectral_gap == pytest.approx(1)
    assert Network.star(5).spectral_gap == pytest.approx(1 / 5)
    assert Network.grid(5, 6).spectral_gap == pytest.approx(0.059, abs=1e-3)
    assert Network.ring(1).spectral_gap == Network.ring(2).spectral_gap == 1
    links = Network.random(60, 0.3, key=jax.random.key(0)).weights.nnz - 60
    assert links / (60 * 59) == pytest.approx(0.3, abs=0.03)


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (
            lambda: Network.from_edges([(0, 1), (2, 3)], 4),
            "connected.*node 0 to node 2",
        ),
        (lambda: Network.from_edges([], 2), "connected"),
        (lambda: Network.from_edges([(0, 2)], 2), "from 0 to 1, got 2"),
        (
            lambda: Network.from_adjacency([[0, 1], [0, 0]]),
            "adjacency must be symmetric",
        ),
        (lambda: Network([[0.5, 0.5], [0.2, 0.8]]), r"symmetric.*0.5 at \(0, 1\)"),
        (lambda: Network([[0.5, 0.4], [0.4, 0.6]]), "stochastic.*0.9 in row 0"),
        (lambda: Network([[1.5, -0.5], [-0.5, 1.5]]), "not negative"),
        (lambda: Network([[np.nan]]), "finite"),
        (lambda: Network([[0, 1], [1, 0]]), "bipartite"),
        (lambda: Network(np.ones(3)), "square"),
        (lambda: Network.random(50, 0.001, key=jax.random.key(0)), "large enough"),
        (
            lambda: distributed.stack_nodes([np.ones((2, 3)), np.ones((2, 4))]),
            r"parts\[1\]",
        ),
        (
            lambda: distributed.stack_nodes([(np.ones(2), np.ones(3))]),
            "same number of rows",
        ),
    ],
)
def test_a_fault_is_refused_with_its_cause(make, cause):
    with pytest.raises(ValueError, match=cause):
        make()

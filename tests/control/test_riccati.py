import jax
import numpy as np
import pytest
import scipy.linalg

from jaxopt_suite.control._riccati import factor_riccati, solve_riccati


@jax.jit
def solve(H, F, g, c):
    factors = factor_riccati(H, F)
    return factors.definite, *solve_riccati(factors, g, c)


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize(("states", "inputs"), [(3, 2), (14, 4)])
def test_it_solves_the_dense_system_and_tests_the_reduced_hessian(states, inputs):
    rng, T, n = np.random.default_rng(0), 4, states + inputs
    root, F = rng.normal(size=(T + 1, n, 2 * n)), rng.normal(size=(T, states, n)) / 2
    g, c = rng.normal(size=(T + 1, n)), rng.normal(size=(T, states))
    rows = np.pad(scipy.linalg.block_diag(*F), ((0, 0), (0, n)))
    rows -= np.kron(np.eye(T, T + 1, 1), np.eye(states, n))
    free = slice(states, -inputs)
    rows, basis = rows[:, free], scipy.linalg.null_space(rows[:, free])
    dense = scipy.linalg.block_diag(*(root @ root.mT))[free, free]
    edge = np.linalg.eigvalsh(basis.T @ dense @ basis)[0]
    assert 0.99 * edge > np.linalg.eigvalsh(dense)[0]  # so the next H is indefinite

    definite, z, costates = solve(root @ root.mT - 0.99 * edge * np.eye(n), F, g, c)
    dense -= 0.99 * edge * np.eye(len(dense))
    kkt = np.block([[dense, rows.T], [rows, np.zeros((len(rows),) * 2)]])
    expected = np.linalg.solve(kkt, -np.r_[g.ravel()[free], c.ravel()])
    assert definite
    found = np.r_[np.ravel(z)[free], np.ravel(costates)]
    np.testing.assert_allclose(found, expected, 1e-7, 1e-8)
    assert not solve(root @ root.mT - 1.01 * edge * np.eye(n), F, g, c)[0]

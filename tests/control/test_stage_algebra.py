import jax
import numpy as np
import pytest
import scipy.linalg

from jaxopt_suite._kernels import Implementation, _loader
from jaxopt_suite.control import _stage_algebra as algebra


def kernels():
    return [Implementation(simd) for simd in range(len(_loader.available_simd()))]


def solve(H, F, g, c, impl):
    factors = algebra.factor(impl, H, F)
    found = algebra.solve(impl, factors, F, g.ravel(), c.ravel())
    return np.isfinite(factors[0, -1, -1]), *np.split(found, [g.size])


@pytest.mark.parametrize(("dtype", "size"), [("f4", 31), ("f8", 15), ("f8", 2)])
@pytest.mark.usefixtures("x64")
def test_every_kernel_and_the_fallback_multiply_as_dense_matrices_do(dtype, size):
    rng, T, states, rows = np.random.default_rng(0), 2, size - 1, size // 5
    shapes = (T + 1, size, size), (T, states, size), (T + 1, rows, size)
    H, F, G = (rng.normal(size=x).astype(dtype) for x in shapes)
    link, dense = np.array(-2, dtype), scipy.linalg.block_diag
    J = np.pad(dense(*F), ((0, 0), (0, size)))
    J = np.r_[J + link * np.kron(np.eye(T, T + 1, 1), np.eye(states, size)), dense(*G)]
    z, y = (rng.normal(size=(2, n)).astype(dtype) for n in J.shape[::-1])
    by_stage, w = z[0].reshape(-1, size), y[0, T * states :].reshape(T + 1, rows)

    @jax.jit
    def products(impl):
        return (
            jax.vmap(lambda z: algebra.jvp(impl, F, G, link, z))(z),
            jax.vmap(lambda y: algebra.vjp(impl, F, G, link, y))(y),
            algebra.times(impl, H, by_stage),
            algebra.transposed_times(impl, G, w),
            algebra.regularize(impl, H, G, by_stage, w),
        )

    added = G.mT * w[:, None] @ G + by_stage[:, None] * np.eye(size)
    expected = (
        z @ J.T,
        y @ J,
        (H * by_stage[:, None]).sum(2),
        (G.mT * w[:, None]).sum(2),
    )
    for impl in (Implementation(), *kernels()):
        for found, wanted in zip(products(impl), (*expected, H + added), strict=True):
            np.testing.assert_allclose(found, wanted, atol=300 * np.finfo(dtype).eps)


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

    dense -= 0.99 * edge * np.eye(len(dense))
    kkt = np.block([[dense, rows.T], [rows, np.zeros((len(rows),) * 2)]])
    expected = np.linalg.solve(kkt, -np.r_[g.ravel()[free], c.ravel()])
    inside, outside = (root @ root.mT - x * edge * np.eye(n) for x in (0.99, 1.01))
    for impl in (Implementation(), *kernels()):
        definite, z, costates = solve(inside, F, g, c, impl)
        assert definite
        np.testing.assert_allclose(np.r_[z[free], costates], expected, 1e-7, 1e-8)
        assert not solve(outside, F, g, c, impl)[0]

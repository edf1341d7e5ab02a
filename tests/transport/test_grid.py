import jax
import numpy as np
import pytest

from jaxopt_suite import optimizers, transport
from tests.support import assert_close
from tests.transport.oracles import half_squares


@pytest.mark.parametrize("backend", ["auto", "jax"])
@pytest.mark.parametrize("shape", [(37,), (3, 1, 19)])
def test_the_c_transform_is_the_least_over_all_cells(shape, backend):
    rng = np.random.default_rng(0)
    spacing = rng.uniform(0.1, 0.5, len(shape))
    potentials = rng.normal(size=(4, *shape))
    potentials[1][rng.random(shape) < 0.7] = -np.inf
    potentials[2], potentials[3].flat[5] = -np.inf, np.nan
    found = jax.jit(
        jax.vmap(lambda x: transport.c_transform(x, spacing=spacing, backend=backend))
    )(potentials)
    expected = (half_squares(shape, spacing) - potentials.reshape(4, 1, -1)).min(-1)
    assert_close(found, expected.reshape(found.shape))


def test_the_gradient_of_the_dual_is_the_pushforward():
    density, potential = np.random.default_rng(0).uniform(size=(2, 3, 4))
    cells = (half_squares((3, 4), 0.7) - potential.ravel()).argmin(1)
    expected = np.bincount(cells, density.ravel(), 12).reshape(3, 4)
    slope = jax.grad(lambda f: (transport.c_transform(f, spacing=0.7) * density).sum())
    assert_close(jax.jit(slope)(potential), -expected)
    assert_close(transport.pushforward(density, potential, spacing=0.7), expected)


def test_splatting_moves_the_centroid_and_loses_nothing_at_a_wall():
    density, cells = np.zeros((9, 12)), np.indices((9, 12))
    density[2:4, 3:6] = 1
    for shift, centroid in (((2, 3), (4.5, 7)), ((-50, 50), (0.125, 10.875))):
        potential = np.tensordot(shift, cells, 1)
        moved = transport.pushforward(density, potential, method="splat", spacing=1.0)
        assert_close(moved.sum(), 6)
        np.testing.assert_allclose(
            (cells * np.array(moved)).sum((1, 2)) / 6, centroid, 0, 0.13
        )


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("shape", [(4, 1, 5), (259, 3)])
def test_the_poisson_solve_inverts_second_differences(shape):
    rng = np.random.default_rng(0)
    source, spacing = rng.normal(size=shape), rng.uniform(0.5, 2, len(shape))
    u = np.asarray(transport.poisson_neumann(source, spacing=spacing))
    laplacian = sum(
        np.diff(u, 2, axis, np.take(u, [0], axis), np.take(u, [-1], axis)) / side**2
        for axis, side in enumerate(spacing)
    )
    assert_close(-laplacian, source - source.mean(), 1e-9)
    assert abs(u.mean()) < 1e-9


def test_scale_by_sobolev_solves_on_the_last_axes():
    grads = np.random.default_rng(0).normal(size=(2, 3, 4))
    smooth = optimizers.scale_by_sobolev(ndim=2)
    found = jax.jit(smooth.update)(grads, smooth.init(grads))[0]
    assert_close(found, np.stack([transport.poisson_neumann(x) for x in grads]))
    with pytest.raises(ValueError, match=r"ndim.*got"):
        smooth.update(np.ones(3), ())
    for name, value in (("spacing", 0.0), ("spacing", np.nan), ("ndim", 0)):
        with pytest.raises(ValueError, match=f"{name}.*got"):
            optimizers.scale_by_sobolev(**{name: value})

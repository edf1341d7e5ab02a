import jax
import numpy as np
import pytest
import scipy.linalg
from jax.flatten_util import ravel_pytree

from jaxopt_suite import Status, manifolds
from jaxopt_suite._numerics import kmeans
from jaxopt_suite.manifolds._kmeans import barrier_objective, shifted_solver
from tests.support import assert_close

RNG, KEY = np.random.default_rng(0), jax.random.key(0)
TRUTH = np.arange(20) % 3
POINTS = 8 * np.eye(3, 2)[TRUTH] + RNG.normal(size=(20, 2))


def together(labels):
    return np.equal.outer(labels, labels)


def inertia(points, labels):
    return sum(points[labels == j].var(0).sum() * (labels == j).sum() for j in range(3))


def cluster(points, barrier=0.1, **options):
    return manifolds.manifold_kmeans(points, 3, key=KEY, barrier=barrier, **options)


@pytest.mark.usefixtures("x64")
def test_the_structured_solve_is_the_dense_one():
    manifold, data = manifolds.KMeansManifold(20, 3), POINTS - POINTS.mean(0)
    x = jax.tree.map(np.asarray, manifold.random_point(KEY))
    v, q = x
    flat, as_tree = ravel_pytree(x)

    def constraints(p):
        dv, dq = p[:60].reshape(20, 3), p[60:].reshape(4, 4)
        return np.r_[dv.sum(0), np.vdot(v, dv), (q.T @ dq + dq.T @ q).ravel()]

    basis = scipy.linalg.null_space(np.array([constraints(p) for p in np.eye(76)]).T)

    def pulled_back(coordinates):
        dv, dq = as_tree(basis @ coordinates)
        moved = (v + dv) * (2 / ((v + dv) ** 2).sum()) ** 0.5
        return barrier_objective(
            (moved, q + dq + dq @ q.T @ dq / 2), manifold, data, 0.1
        )

    hessian = np.asarray(jax.jit(jax.hessian(pulled_back))(np.zeros(basis.shape[1])))
    lowest, b = np.linalg.eigvalsh(hessian)[0], RNG.normal(size=flat.size)
    solve = jax.jit(
        lambda shift: shifted_solver(x, manifold, data, 0.1)(shift, as_tree(b))
    )
    assert lowest < 0
    for factor in 0.3, 0.99, 1.01, 5:
        step, definite = solve(-factor * lowest)
        shifted = hessian - factor * lowest * np.eye(len(hessian))
        expected = basis @ np.linalg.solve(shifted, basis.T @ b)
        assert_close(np.concatenate([np.ravel(x) for x in step]), expected, 1e-8)
        assert definite == (factor > 1)


@pytest.mark.usefixtures("x64")
def test_planted_labels_are_found_from_any_barrier_scale_and_offset():
    for scale, offset, barrier in (1, 0, 0.1), (1, 0, 1e3), (1e-3, 1e6, 1e-7):
        points = scale * POINTS + offset
        found = jax.device_get(cluster(points, barrier).check())
        assert (together(found.labels) == together(TRUTH)).all()
        assert_close(
            (found.value, found.rounded_inertia), (inertia(points, TRUTH),) * 2
        )
        u = found.memberships
        assert_close(u @ u.sum(0), np.ones(20), 1e-12)
        assert found.second_order
        assert u.min() > 0
        assert found.barrier < 2 * scale**2


@pytest.mark.usefixtures("x64")
def test_repeated_and_non_finite_points():
    for points in np.ones((20, 2)), np.eye(2)[TRUTH % 2], np.eye(3, 2)[TRUTH]:
        found = cluster(points, 1e-3).check()
        assert_close(np.asarray(found.centers)[found.labels], points)
    for value in np.nan, np.inf:
        found = cluster(np.vstack([POINTS[1:], [0, value]]))
        assert (found.status, found.steps) == (Status.NON_FINITE, 0)


def test_what_kmeans_refuses():
    with pytest.raises(ValueError, match="needs float64"):
        cluster(POINTS)
    with pytest.raises(ValueError, match="less than the number of points, 2, got 3"):
        cluster(POINTS[:2])
    with pytest.raises(ValueError, match="rank must be at least 4"):
        cluster(POINTS, rank=3)
    with jax.enable_x64(True), pytest.raises(TypeError, match="no derivative"):
        jax.eval_shape(jax.grad(lambda x: cluster(x).value), POINTS)


def test_lloyd_in_float32_beside_a_large_offset():
    points = np.float32(POINTS + 1e5)
    found = jax.jit(lambda x: kmeans(x, 3, KEY))(points)
    assert (together(np.asarray(found.labels)) == together(TRUTH)).all()
    assert_close(found.inertia, inertia(points.astype(float), TRUTH), 1e-3)

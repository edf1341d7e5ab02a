import itertools

import chex
import jax
import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from jaxopt_suite import Status, rotations
from tests.support import assert_close

COUNT = 48
CUBE = Rotation.create_group("O").as_matrix()


def problems(n, noise=0.1, seed=0):
    """Vectors of several lengths; the rotations include the cube's, with half turns."""
    rng = np.random.default_rng(seed)
    truth = np.concatenate([CUBE, Rotation.random(COUNT - 24, rng).as_matrix()])
    a = rng.normal(size=(COUNT, n, 3))
    a[::2, :2] = [[0, 0, -1], [1, 0, 0]]  # the projection's pole, and an axis
    b = a @ truth.mT + noise * rng.normal(size=a.shape)
    return a, b, rng.uniform(0.1, 1, (COUNT, n)), truth


def by_scipy(a, b, weights):
    found = [Rotation.align_vectors(*x)[:2] for x in zip(b, a, weights, strict=True)]
    return np.array([x.as_matrix() for x, _ in found]), np.array(
        [x**2 for _, x in found]
    )


def assert_rotations(matrix):
    matrix = np.asarray(matrix, float)
    assert abs(matrix @ matrix.mT - np.eye(3)).max() < 1e-5
    assert abs(np.linalg.det(matrix) - 1).max() < 1e-5


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize(
    ("method", "n"), [("sphere", 5), ("stereographic", 5), ("two_point", 2)]
)
def test_the_exact_methods_equal_scipy(method, n):
    for noise in 0, 0.1, 3:
        a, b, weights, _ = problems(n, noise)
        found = rotations.wahba(a, b, weights, method=method)
        matrix, loss = by_scipy(a, b, weights)
        assert_close(found.matrix, matrix, 1e-10)
        assert_close(
            Rotation.from_quat(np.array(found.quaternion)).as_matrix(), matrix, 1e-10
        )
        np.testing.assert_allclose(found.value, loss, atol=1e-10)
        assert np.all(found.unique)
        u, s, vt = np.linalg.svd((weights[..., None] * b).mT @ a)
        total = (weights * np.linalg.norm(a, axis=2) * np.linalg.norm(b, axis=2)).sum(1)
        gap = 2 * (s[:, 1] + np.linalg.det(u @ vt) * s[:, 2]) / total
        assert_close(found.gap, gap, 1e-7)


@pytest.mark.parametrize("settings", [{"method": "mobius"}, {"solver": "adjugate"}])
def test_the_approximations_are_exact_without_noise(settings):
    a, b, weights, truth = problems(5, 0)
    assert_close(rotations.wahba(a, b, weights, **settings).matrix, truth, 1e-4)
    a, b, weights, _ = problems(5, 0.01)
    found = rotations.wahba(a, b, weights, **settings)
    assert_close(
        found.matrix, by_scipy(a, b, weights)[0], 0.05 if "method" in settings else 1e-4
    )
    assert np.all(found.unique)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"method": "stereographic"},
        {"method": "mobius"},
        {"method": "two_point"},
        {"solver": "adjugate"},
    ],
    ids=str,
)
def test_degenerate_data_give_an_optimal_rotation_that_is_not_unique(settings):
    x, y, slant, zero = [1, 0, 0], [0, 0, -1], [0.3, -0.7, 0.2], [0, 0, 0]
    lines = [[u, np.multiply(k, u)] for u in (y, slant) for k in (2, -1, 0)] + [
        [zero, zero]
    ]
    cases = [(a, b) for a, b in itertools.product([*lines, [x, slant]], lines)]
    a, b = (
        np.array(x, np.float32)
        for x in zip(*cases, *(x[::-1] for x in cases), strict=True)
    )
    if settings.get("method") == "mobius":
        a, b = a[:, [0, 1, 1]], b[:, [0, 1, 1]]

    def total(*data):
        found = rotations.wahba(*data, **settings)
        return found.matrix[:, 0].sum() + found.value.sum(), found

    weights = np.ones(a.shape[:2], np.float32)
    grads, found = jax.jit(jax.grad(total, (0, 1, 2), has_aux=True))(a, b, weights)
    assert_rotations(found.matrix)
    assert not np.any(found.unique)
    chex.assert_tree_all_finite((grads, found))
    if settings.get("method") != "mobius":
        assert max(abs(np.array(x)).max() for x in grads) < 1e3
    if settings.get("method") != "mobius" and "solver" not in settings:
        least = (a**2 + b**2).sum((1, 2)) - 2 * np.linalg.norm(b.mT @ a, 2, (1, 2))
        np.testing.assert_allclose(found.value, least, atol=1e-5)


def test_scales_and_padding_change_nothing():
    a, b, weights, _ = problems(5)
    expected = by_scipy(a[:, :4], b[:, :4], weights[:, :4])[0]
    weights[:, 4], a[::2, 4], b[1::2, 4] = 0, np.nan, 1e30
    for size_a, size_b, weight in (1, 1, 1), (1e-25, 1e-25, 1e-20), (1e20, 1e-6, 1e30):
        assert_close(
            rotations.wahba(size_a * a, size_b * b, weight * weights).matrix, expected
        )
    weights[0, 0] = -1
    found = rotations.wahba(a, b, weights)
    assert np.isnan(found.matrix).all((1, 2)).tolist() == [True] + [False] * (COUNT - 1)
    assert not found.unique[0]


@pytest.mark.usefixtures("x64")
def test_derivatives_match_differences_where_upper_eigenvalues_repeat():
    direction = np.random.default_rng(0).normal(size=(3, 3))

    def entry(b):
        return (rotations.wahba(np.eye(3), b).matrix * direction).sum()

    derivatives = jax.jit(
        lambda b: jax.jvp(jax.value_and_grad(entry), (b,), (direction.T,))
    )
    above, below = (derivatives(CUBE[5] + t * direction.T)[0] for t in (1e-5, -1e-5))
    expected = jax.tree.map(
        lambda x, y: (np.array(x) - np.array(y)) / 2e-5, above, below
    )
    assert_close(derivatives(CUBE[5])[1], expected, 1e-7)


def test_a_constraint_measures_the_error_of_any_rotation():
    a, b, _, truth = problems(2, 1)
    q = Rotation.from_matrix(truth).as_quat()
    found = np.array(rotations.wahba_constraints(a, b)) @ q[:, None, :, None]
    assert_close(
        np.linalg.norm(found[..., 0], axis=2), np.linalg.norm(b - a @ truth.mT, axis=2)
    )


@pytest.mark.parametrize("method", ["shortest", "half_turn"])
def test_one_direction_is_turned_into_another(method):
    rng = np.random.default_rng(0)
    a = np.concatenate([np.eye(3), rng.normal(size=(5, 3))])
    nudge = rng.normal(size=a.shape)
    b = np.stack([s * a + t * nudge for s in (1, -1) for t in (0, 1e-7, 1e-5, 1e-3, 1)])
    matrix = np.array(rotations.align_one(a, b, method=method), float)
    assert_rotations(matrix)
    u, v = (x / np.linalg.norm(x, axis=-1, keepdims=True) for x in (a, b))
    assert_close((matrix @ u[..., None])[..., 0], v, 3e-6)
    cosine = (u * v).sum(-1) if method == "shortest" else -np.ones(b.shape[:2])
    assert_close((np.trace(matrix, 0, 2, 3) - 1) / 2, cosine)
    assert np.all(rotations.align_one(0 * a, b, method=method) == np.eye(3))
    grads = jax.grad(lambda a: rotations.align_one(a, b, method=method).sum())(a)
    chex.assert_tree_all_finite(grads)


@pytest.mark.parametrize(
    ("loss", "wrong"), [("geman_mcclure", 24), ("cauchy", 20), ("huber", 8)]
)
def test_the_robust_form_ignores_outliers(loss, wrong):
    a, b, weights, truth = problems(40, 0.01)
    b[:, :wrong] = np.random.default_rng(1).normal(size=(COUNT, wrong, 3))
    weights[0, 0] = -1
    a[1], b[1] = [0, 0, 1], [1, 0, 0]
    found = jax.vmap(lambda *x: rotations.robust_wahba(*x, scale=0.03, loss=loss))(
        a, b, weights
    )
    assert found.status.tolist() == [Status.INVALID_INPUT] + [Status.SOLVED] * (
        COUNT - 1
    )
    assert found.unique.tolist() == [False, False] + [True] * (COUNT - 2)
    assert_close(found.matrix[2:], truth[2:], 0.02)
    assert (
        np.median(found.trust[2:, :wrong])
        < 0.05
        < 0.5
        < np.median(found.trust[2:, wrong:])
    )


def test_a_long_vector_does_not_hide_a_short_one():
    a, b, _, _ = problems(5, 0)
    a, b = (np.float32(x * [[5e4], [1], [1], [1], [1]]) for x in (a, b))
    weights = np.ones((COUNT, 5), np.float32)
    found = rotations.wahba(a, b, weights)
    assert np.all(found.unique)
    assert_close(found.matrix, problems(5, 0)[3], 2e-6)


def test_an_infinite_weight_gives_a_pair_priority_as_in_scipy():
    a, b, weights, _ = problems(5, 0.3)
    weights[:, 2] = np.inf
    matrix, loss = by_scipy(a, b, weights)
    found = rotations.wahba(a, b, weights)
    assert np.all(found.unique)
    assert_close(found.matrix, matrix, 2e-5)
    assert_close(found.value, loss, 2e-5)
    weights[:, 2], weights[0, :2] = 1e9, np.inf
    found = rotations.wahba(a, b, weights)
    assert_close(found.matrix[1:], matrix[1:], 2e-5)
    assert np.isnan(found.matrix[0]).all()

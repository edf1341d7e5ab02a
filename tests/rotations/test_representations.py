import chex
import equinox as eqx
import jax
import numpy as np
import pytest
from jax.scipy.spatial.transform import Rotation as JaxRotation
from scipy.spatial.transform import Rotation

from jaxopt_suite import rotations
from tests.rotations.test_wahba import CUBE, assert_rotations
from tests.support import assert_close

UPPER = np.triu_indices(4)


def two_vec(x):
    vectors = x.reshape(2, 3) / np.linalg.norm(x.reshape(2, 3), axis=1, keepdims=True)
    return Rotation.align_vectors(vectors, np.eye(3)[:2])[0].as_matrix()


def gram_schmidt(x):
    q, r = np.linalg.qr(x.reshape(2, 3).T)
    q = q * np.sign(r.diagonal())
    return np.c_[q, np.cross(*q.T)]


def svd(x):
    u, _, vt = np.linalg.svd(x.reshape(3, 3))
    return u * [1, 1, np.linalg.det(u @ vt)] @ vt


def qcqp(x):
    form = np.zeros((4, 4))
    form[UPPER] = x
    return Rotation.from_quat(np.linalg.eigh(form, "U")[1][:, 0]).as_matrix()


def triangle(x):
    numbers = iter(x)
    return [
        next(numbers) + (0 if i == j else 1j * next(numbers))
        for i, j in zip(*UPPER, strict=True)
    ]


def quad_mobius(x):
    """By the paper's SVD route."""
    form = np.zeros((4, 4), complex)
    form[UPPER] = triangle(x)
    u, _, vh = np.linalg.svd(np.linalg.eigh(form, "U")[1][:, 0].reshape(2, 2))
    alpha, beta = (u @ vh)[0] / np.sqrt(np.linalg.det(u @ vh))
    return Rotation.from_quat(
        [-beta.imag, beta.real, alpha.imag, alpha.real]
    ).as_matrix()


ORACLES = {x.__name__: x for x in (two_vec, quad_mobius, gram_schmidt, svd, qcqp)}
ORACLES["quaternion"] = lambda x: Rotation.from_quat(x).as_matrix()


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("kind", ORACLES)
def test_a_head_and_its_gradient_match_the_definition_and_survive_singular_points(kind):
    head = rotations.RotationHead(1, method=kind, key=jax.random.key(0))
    rng, identity = np.random.default_rng(0), np.array(head.linear.bias)
    probe, size = rng.normal(size=(3, 3)), len(identity)

    def entry(raw):
        matrix = eqx.tree_at(lambda x: x.linear.bias, head, raw)(np.zeros(1))
        return (matrix * probe).sum(), matrix

    regular = np.vstack([identity, rng.normal(size=(30, size))])
    repeated = [
        np.resize(x, size) for x in ([0], [1], [1, 2, 3], [1, 2, 3, -1, -2, -3])
    ]
    points = np.vstack(
        [regular, repeated, np.eye(size), -np.eye(size), 1e200 * regular]
    )
    grads, found = jax.jit(jax.vmap(jax.grad(entry, has_aux=True)))(points)
    assert_rotations(found)
    chex.assert_tree_all_finite(grads)
    assert_close(found[0], np.eye(3), 1e-12)
    oracle, step = ORACLES[kind], 1e-6 * rng.normal(size=size)
    assert_close(found[:31], np.array([oracle(x) for x in regular]), 1e-11)
    assert_close(found[-31:], found[:31], 1e-11)
    slopes = [
        ((oracle(x + step) - oracle(x - step)) * probe).sum() / 2 for x in regular
    ]
    assert_close(np.array(grads[:31]) @ step, np.array(slopes), 1e-6)


def test_quad_mobius_takes_complex_numbers():
    x = np.random.default_rng(0).normal(size=16)
    assert_close(rotations.quad_mobius(triangle(x)), quad_mobius(x))


@pytest.mark.parametrize("first", [False, True])
def test_conversions_agree_with_jax_scipy(first):
    matrix = np.concatenate([CUBE, Rotation.random(9, 0).as_matrix()]).astype("f4")
    q = rotations.matrix_to_quaternion(matrix, scalar_first=first)
    assert_close(q, JaxRotation.from_matrix(matrix).as_quat(True, scalar_first=first))
    assert_close(rotations.quaternion_to_matrix(3 * q, scalar_first=first), matrix)
    su2 = rotations.quaternion_to_su2(q, scalar_first=first)
    assert_close(rotations.su2_to_quaternion(su2, scalar_first=first), q)

    def image(v):
        return (v[..., 0] + 1j * v[..., 1]) / (1 + v[..., 2])

    point = np.array([0.48, 0.6, 0.64])
    top, bottom = (np.array(su2) @ [image(point), 1]).T
    np.testing.assert_allclose(top / bottom, image(matrix @ point), 1e-4)


def test_a_matrix_that_is_no_rotation_has_no_quaternion():
    assert np.isnan(rotations.matrix_to_quaternion([-np.eye(3), 2 * np.eye(3)])).all()


def test_angles_are_accurate_at_both_ends():
    angles = np.array([0, 1e-5, 1, np.pi - 1e-4, np.pi])
    matrix = Rotation.from_rotvec(angles[:, None] * [0.6, 0, 0.8]).as_matrix()
    np.testing.assert_allclose(
        rotations.geodesic_angle(np.eye(3), matrix), angles, 1e-6
    )
    chex.assert_tree_all_finite(
        jax.grad(rotations.geodesic_angle)(np.eye(3), np.eye(3))
    )

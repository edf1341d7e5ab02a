import equinox as eqx
import jax
import numpy as np
import optax
import pytest

from jaxopt_suite import Status, manifolds, optimizers
from jaxopt_suite._numerics import probes_on_device
from tests.fuzz.families.manifolds import SphereAndSpace
from tests.fuzz.harness import families
from tests.manifolds import problems
from tests.support import assert_close

RNG = np.random.default_rng(0)
METHODS = ["gradient_descent", "conjugate_gradients", "trust_region", "cubic_newton"]


@pytest.mark.parametrize("method", METHODS)
def test_each_method_finds_interior_and_boundary_minima_at_any_scale(method):
    rng, manifold = np.random.default_rng(1), manifolds.RIMManifold(12, 3, upper=4.5)
    start, ones = np.full((12, 3), 1 / 3, np.float32), np.ones((12, 3))
    inside = rng.dirichlet(np.full(3, 20), 12)
    outside = rng.normal(size=(12, 3)) + np.arange(3) / 2
    uneven, stiff = rng.uniform(0.3, 3, (12, 3)), np.vstack([1e6 * ones[:1], ones[1:]])

    def solve(*args):
        args = tuple(np.float32(x) for x in args)
        return manifolds.riemannian_minimize(
            problems.weighted_distance, manifold, start, args=args, method=method
        )

    assert_close(solve(inside, ones).check().x, inside, 3e-3)
    expected = problems.nearest_by_qp(outside, 1, 0, 4.5, uneven)
    for scale in 1e-6, 1, 1e6:
        assert_close(solve(outside, scale * uneven).check().x, expected, 2e-3)
    found = solve(inside, stiff)
    assert not found.success or abs(found.x - inside).max() < 2e-3


def test_cubic_newton_leaves_a_saddle_and_no_offset_passes_for_a_solution():
    def solve(matrix, start):
        return manifolds.riemannian_minimize(
            problems.quadratic,
            manifolds.Stiefel(6, 2),
            np.float32(start),
            args=(np.float32(matrix),),
            method="cubic_newton",
        )

    diagonal = np.diag(np.arange(6.0))
    assert_close(solve(diagonal, np.eye(6, 2, -2)).check().value, 1)
    # The minimum is a circle, along which the gradient is rounding alone.
    for start in np.random.default_rng(0).normal(size=(20, 6, 2)):
        assert_close(solve(diagonal, start).check().value, 1)
    assert not solve(diagonal + 1e7 * np.eye(6), RNG.normal(size=(6, 2))).success
    assert solve(diagonal, np.full((6, 2), np.nan)).status == Status.NON_FINITE


def test_a_subspace_has_its_derivative_in_float32_although_its_basis_is_free():
    stiefel = manifolds.Stiefel(12, 3)
    start = stiefel.random_point(jax.random.key(0))

    @jax.jit
    @jax.grad
    def gradient(matrix):
        found = manifolds.riemannian_minimize(
            problems.quadratic, stiefel, start, args=(-(matrix + matrix.T) / 2,)
        )
        return (found.x.sum(0) ** 2).sum()

    for root in np.random.default_rng(0).normal(size=(20, 12, 12)):
        values, vectors = np.linalg.eigh(root @ root.T)
        top, rest = vectors[:, -3:], vectors[:, :-3]
        turns = np.outer(top.sum(0), rest.sum(0)) / (values[-3:, None] - values[:-3])
        expected = top @ turns @ rest.T + rest @ turns.T @ top.T
        error = gradient(np.float32(root @ root.T)) - expected
        assert abs(error).max() < 0.02 * abs(expected).max()


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("retraction", ["polar", "qr", "cayley"])
def test_a_stiefel_retraction_and_its_derivative(retraction):
    manifold = manifolds.Stiefel(6, 3, retraction=retraction)
    x, noise = np.linalg.qr(RNG.normal(size=(6, 3)))[0], RNG.normal(size=(6, 3))
    v = noise - x @ (x.T @ noise + noise.T @ x) / 2
    assert_close(manifold.project(x, noise), v, 1e-12)

    def expected(v):
        if retraction == "polar":
            left, _, right = np.linalg.svd(x + v, full_matrices=False)
            return left @ right
        if retraction == "qr":
            return (x + v) @ np.linalg.inv(np.linalg.cholesky((x + v).T @ (x + v)).T)
        half = (np.eye(6) - x @ x.T / 2) @ v @ x.T / 2
        return np.linalg.solve(np.eye(6) - half + half.T, x + (half - half.T) @ x)

    @jax.jit
    def retract(step):
        return jax.value_and_grad(
            lambda step: (manifold.retract(x, step) * noise).sum()
        )(step), manifold.retract(x, step)

    for step in 0 * v, v:
        (_, gradient), point = retract(step)
        assert_close(point, expected(step), 1e-12)
        change = (expected(step + 1e-6 * v) - expected(step - 1e-6 * v)) / 2e-6
        assert_close(np.vdot(gradient, v), np.vdot(change, noise), 1e-7)


def test_riemannian_sgd_trains_a_weight_norm_factor_and_keeps_it_orthonormal():
    truth = problems.planted_matrix(RNG, 6, [1.0, 0.5])
    factor = manifolds.WeightNormFactor(6, 3, key=jax.random.key(0))
    spaces = jax.tree.unflatten(
        jax.tree.structure(factor), (manifolds.Stiefel(6, 3), None)
    )
    optimizer = optimizers.riemannian_sgd(spaces, 0.1, momentum=0.5)

    def step(_, carry):
        grads = jax.grad(lambda factor: ((factor() - truth) ** 2).sum())(carry[0])
        updates, state = optimizer.update(grads, carry[1], carry[0])
        return optax.apply_updates(carry[0], updates), state

    factor, _ = jax.lax.fori_loop(0, 500, step, (factor, optimizer.init(factor)))
    x, theta = np.asarray(factor.direction), np.asarray(factor.magnitude)
    assert_close(x @ theta @ x.T, truth, 1e-4)
    assert_close(x.T @ x, np.eye(3))


def test_an_unfiltered_model_is_a_start():
    model = eqx.nn.MLP(2, "scalar", 2, 0, key=jax.random.key(0))
    found = manifolds.riemannian_minimize(
        lambda model: model(np.float32([2, 2])), problems.Sphere(), model
    )
    assert_close(found.check().x(np.float32([2, 2])), -3)


def test_wrong_points_are_refused():
    stiefel = manifolds.Stiefel(100, 50)
    with pytest.raises(ValueError, match=r"x0 must have shape \(100, 50\)"):
        manifolds.riemannian_minimize(np.sum, stiefel, np.ones(3))
    with pytest.raises(ValueError, match="at most 4096"):
        manifolds.riemannian_minimize(
            np.sum, stiefel, np.eye(100, 50), method="cubic_newton"
        )
    with pytest.raises(ValueError, match=r"params must have shape \(100, 50\)"):
        optimizers.scale_by_retraction(stiefel).update(np.ones(3), (), np.ones(3))


def test_no_start_shares_its_directions_with_the_stopping_tests_probe():
    stiefel, diagonal = manifolds.Stiefel(10, 2), np.arange(10.0)

    def f(x):
        return (diagonal @ x**2).sum()

    starts = (
        stiefel.random_point(jax.random.key(0)).tolist(),
        probes_on_device(1, np.ones(20, "f4")).reshape(10, 2),
    )
    for start in starts:
        assert_close(manifolds.riemannian_minimize(f, stiefel, start).check().value, 1)


def test_a_valley_flatter_than_the_hessians_rounding_is_no_symmetry():
    def solve(start, center, matrix):
        def f(x):
            return x[0][0] + ((matrix @ (x[1] - center)) ** 2).sum()

        return manifolds.riemannian_minimize(f, SphereAndSpace(), (start, start))

    rng = np.random.default_rng(0)
    bases = np.linalg.qr(rng.normal(size=(40, 3, 3)))[0]
    matrices = bases * [1, 0.5, 3e-5] @ bases.mT
    starts, centers = np.float32(rng.normal(size=(2, 40, 3)))
    found = jax.vmap(solve)(starts, centers, np.float32(matrices))
    assert found.success.mean() > 0.5
    assert abs(found.x[1] - centers)[found.success].max() < 0.05


def test_a_basis_that_mixes_in_a_stiff_direction_hides_no_gradient():
    (family,) = (x for x in families() if x.name.endswith("minimize:PCA"))
    for first in (493, 520, 1882):
        tally = family.run("float32", 0, first)
        assert not tally.wrong
        assert tally.share() > 0.5


def test_solved_components_beside_one_large_feature_are_within_the_tolerance():
    @jax.jit
    def solve(matrix, x0):
        return manifolds.riemannian_minimize(
            lambda x: -(x * (matrix @ x)).sum(), manifolds.Stiefel(8, 3), x0
        )

    solved = 0
    for rng in map(np.random.default_rng, range(100)):
        data = rng.normal(size=(30, 8)) * np.r_[10 ** rng.uniform(1, 2.5), np.ones(7)]
        matrix = np.float32(data.T @ data)
        found = solve(matrix, np.float32(rng.normal(size=(8, 3))))
        if found.success:
            solved += 1
            rest = np.linalg.eigh(matrix.astype(float))[1][:, :5]
            assert np.linalg.norm(rest.T @ found.x) < 2 * 6e-4
    assert solved >= 30

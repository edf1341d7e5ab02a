import cvxpy as cp
import jax
import numpy as np
import pytest
import scipy.optimize
from jax.sharding import PartitionSpec

from jaxopt_suite import layers, sets
from tests.support import two_devices

COSTS, POINTS = (
    np.array([1, 0, 2.5, 0.5, 3]),
    np.sin(np.arange(20.0) ** 2).reshape(4, 5),
)
SHAPE = POINTS.T @ POINTS + np.eye(5)


def hull(x):
    weights = cp.Variable(4, nonneg=True)
    return [x == weights @ POINTS, cp.sum(weights) == 1]


def symmetric(x):
    return [x == x.T, x >> 0]


VECTORS = [
    (sets.Simplex(2), lambda x: [x >= 0, cp.sum(x) == 2]),
    (sets.Box(-COSTS, 1), lambda x: [x >= -COSTS, x <= 1]),
    (sets.L1Ball(2, center=COSTS), lambda x: [cp.norm1(x - COSTS) <= 2]),
    (sets.L2Ball(2), lambda x: [cp.norm(x) <= 2]),
    (sets.LpBall(3, 2, center=1), lambda x: [cp.pnorm(x - 1, 3) <= 2]),
    (sets.LpBall(np.inf), lambda x: [cp.abs(x) <= 1]),
    (sets.Hypersimplex(3, 2), lambda x: [x >= 0, x <= 2, cp.sum(x) == 6]),
    (sets.Hypersimplex(3, at_most=True), lambda x: [x >= 0, x <= 1, cp.sum(x) <= 3]),
    (sets.KSparsePolytope(2, 3), lambda x: [cp.abs(x) <= 3, cp.norm1(x) <= 6]),
    (sets.OrderedWeightBall([3, 1]), lambda x: [cp.dotsort(cp.abs(x), [3, 1]) <= 1]),
    (sets.Ellipsoid(SHAPE, 2), lambda x: [cp.quad_form(x, SHAPE) <= 4]),
    (sets.ConvexHull(POINTS), hull),
]
BUDGETS = [
    (sets.Cardinality(2), lambda x: [x >= 0, x <= 1, cp.sum(x) <= 2]),
    (sets.Knapsack(COSTS, 2), lambda x: [x >= 0, x <= 1, COSTS @ x <= 2]),
    (
        sets.PartitionMatroid([1, 0, 1, 0, 1], [1, 2]),
        lambda x: [x >= 0, x <= 1, cp.sum(x[1::2]) <= 1, cp.sum(x[::2]) <= 2],
    ),
]
MATRICES = [
    (sets.BirkhoffPolytope(), lambda x: [x >= 0, cp.sum(x, 0) == 1, cp.sum(x, 1) == 1]),
    (sets.NuclearBall(2), lambda x: [cp.normNuc(x) <= 2]),
    (sets.NuclearBall(2, lanczos_steps=9), lambda x: [cp.normNuc(x) <= 2]),
    (sets.Spectraplex(2, lanczos_steps=9), lambda x: [*symmetric(x), cp.trace(x) == 2]),
    (sets.Fantope(2), lambda x: [*symmetric(x), x << np.eye(5), cp.trace(x) == 2]),
]


def name(value):
    return type(value).__name__


@pytest.mark.parametrize(("one", "model"), VECTORS + BUDGETS + MATRICES, ids=name)
def test_the_oracle_matches_cvxpy_at_any_scale_when_batched_and_sharded(one, model):
    shape = (5, 5) if any(one is x for x, _ in MATRICES) else (5,)
    drawn = np.random.default_rng(0).normal(size=(4, *shape))
    costs = np.stack([*drawn, -np.ones(shape), np.zeros(shape)])
    scales = np.reshape([1, 1e-25, 1e25, 1, 1, 1], (6, *(1 for _ in shape)))
    batch = np.concatenate([costs * scales, np.full((2, *shape), np.nan)]).astype("f")

    def ask(c):
        vertex = one.linear_min(c)
        measure = getattr(one, "violation", lambda x: 0 * x + (x > 9))
        return vertex, measure(vertex).max(), measure(vertex + 99).max()

    spec = PartitionSpec("devices")
    sharded = jax.shard_map(
        jax.vmap(ask), mesh=two_devices(), in_specs=spec, out_specs=spec
    )
    vertices, inside, outside = map(np.asarray, jax.jit(sharded)(batch))
    assert np.isnan(vertices[6:]).all()
    assert (inside[:6] < 1e-5).all()
    assert (outside[:6] > 0.1).all()
    x = cp.Variable(shape)
    for c, vertex in zip(costs, vertices, strict=False):
        least = cp.Problem(cp.Minimize(cp.sum(cp.multiply(c, x))), model(x))
        assert (c * vertex).sum() == pytest.approx(least.solve(cp.CLARABEL), abs=1e-4)
    with pytest.raises(ValueError, match=r"c must.*got"):
        one.linear_min(np.ones((2, 2, 2)))


@pytest.mark.parametrize(("one", "model"), BUDGETS, ids=name)
def test_budgets_project_and_round_without_bias(one, model):
    z, x = np.array([0.9, 0.4, 1.7, 0.8, 0.7]), cp.Variable(5)
    cp.Problem(cp.Minimize(cp.sum_squares(x - z)), model(x)).solve(cp.CLARABEL)
    np.testing.assert_allclose(one.project(z), x.value, atol=1e-4)
    keys = jax.random.split(jax.random.key(0), 4000)
    masks = np.asarray(jax.jit(jax.vmap(lambda key: one.round(z, key=key)))(keys))
    assert not np.any(jax.vmap(one.violation)(masks))
    if isinstance(one, sets.Knapsack):  # entry 1 is free, and entry 2 never fits
        expected = x.value * [1, 0, 0, 1, 1] + [0, 1, 0, 0, 0]
        np.testing.assert_allclose(masks.mean(0), expected, atol=0.03)
    else:
        np.testing.assert_allclose(masks.mean(0), x.value, atol=0.03)


def test_larger_assignments_with_ties_match_scipy():
    for seed in range(10):
        c = np.random.default_rng(seed).integers(0, 30, (17, 17))
        least = c[scipy.optimize.linear_sum_assignment(c)].sum()
        assert (c * np.asarray(sets.BirkhoffPolytope().linear_min(c))).sum() == least


def test_bad_sets_show():
    for one in sets.Knapsack([1, -1], 1), sets.OrderedWeightBall([1, 2]):
        assert np.isnan(one.linear_min([1, 2])).all()
    with pytest.raises(ValueError, match="structure of the Product"):
        sets.Product({"a": sets.Simplex()}).linear_min({"b": np.ones(2)})
    with pytest.raises(TypeError, match="constraints must be"):
        layers.ProjectionLayer(sets.LpBall(3))

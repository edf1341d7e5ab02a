import cvxpy as cp
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxopt_suite import Status, distributed
from jaxopt_suite.distributed import ElasticNet, Network
from tests.distributed.problems import FEATURES, TARGETS

pytestmark = pytest.mark.usefixtures("x64")
PATH = Network.grid(1, 8)


def by_the_dense_form(W, beta, steps, r=0.99, tau=0.01):
    k, T = beta * (2 + tau), (1 + tau) * np.eye(8) - W @ W
    u, v, a, b = np.zeros((4, 8, 3))
    hessians, slopes = (
        FEATURES.mT @ FEATURES / 48,
        (TARGETS[:, None] @ FEATURES)[:, 0] / 48,
    )
    for _ in range(steps):
        z = (2 * W @ v + T @ u + (W @ a + b) / beta) / (2 + tau)
        u = np.linalg.solve(hessians + k * np.eye(3), (slopes + k * z)[..., None])[
            ..., 0
        ]
        a, b = a - r * beta * (W @ u - v), b - r * beta * (u - W @ v)
        z = (2 * W @ u + T @ v - (a + W @ b) / beta) / (2 + tau)
        v = z - np.clip(z, -0.02 / 8 / k, 0.02 / 8 / k)
        a, b = a - beta * (W @ u - v), b - beta * (u - W @ v)
    return v


@pytest.mark.parametrize(("mixing", "gossip"), [("dense", 1), ("edges", 2)])
def test_the_messages_give_the_dense_form(mixing, gossip):
    found = distributed.ds_admm(
        distributed.LeastSquares(FEATURES, TARGETS),
        ElasticNet(0.02),
        PATH,
        beta=0.3,
        max_steps=50,
        mixing=mixing,
        gossip_steps=gossip,
    )
    W = np.linalg.matrix_power(PATH.weights.toarray(), gossip)
    np.testing.assert_allclose(found.copies, by_the_dense_form(W, 0.3, 50), 0, 1e-12)
    assert (found.rounds, found.vectors_sent) == (100 * gossip, 200 * gossip)


def test_data_reaches_two_hops_in_a_step():
    def copies(targets):
        loss = distributed.LeastSquares(FEATURES, targets)
        return distributed.ds_admm(loss, None, PATH, beta=0.3, max_steps=3).copies

    changed = (copies(TARGETS) != copies(TARGETS + np.eye(8, 1))).any(1)
    assert changed.tolist() == [True] * 6 + [False] * 2


LOSSES = {
    distributed.LeastSquares: lambda outputs, y: cp.square(outputs - y) / 2,
    distributed.Logistic: lambda outputs, y: cp.logistic(-cp.multiply(y, outputs)),
    distributed.Hinge: lambda outputs, y: cp.pos(1 - cp.multiply(y, outputs)),
}


def pooled(kind, seed, rows=(9, 0, 1, 6, 4)):
    """Returns terms at a random scale, with an empty node, and their optimum."""
    rng = np.random.default_rng(seed)
    unit = 10 ** rng.uniform(-2, 2)
    features = unit * rng.normal(size=(sum(rows), 10)) * rng.uniform(0.3, 1, 10)
    labels = np.sign(features[:, 0] / unit + rng.normal(size=sum(rows)))
    l1, l2 = unit * 0.02 * (np.arange(10) > 0), unit**2 * 0.02
    x = cp.Variable(10)
    objective = cp.mean(LOSSES[kind](features @ x / unit, labels))
    objective += l1 / unit @ cp.abs(x) + l2 / unit**2 * cp.sum_squares(x) / 2
    value = cp.Problem(cp.Minimize(objective)).solve(cp.CLARABEL)
    parts = zip(
        *(np.split(a, np.cumsum(rows)[:-1]) for a in (features, labels)), strict=True
    )
    (features, labels), present = distributed.stack_nodes(list(parts))
    features[~present] = np.nan
    return kind(features, labels, present), ElasticNet(l1, l2), x.value / unit, value


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("kind", LOSSES)
def test_unequal_nodes_reach_the_pooled_optimum_untuned(kind, dtype):
    for seed in range(6):
        loss, regularizer, x, value = pooled(kind, seed)
        loss = kind(
            loss.features.astype(dtype), loss.targets.astype(dtype), loss.weights
        )
        found = distributed.ds_admm(loss, regularizer, Network.ring(5)).check()
        tolerance = 1e-6 if dtype == np.float64 else 2e-3
        assert found.value == pytest.approx(value, rel=tolerance), seed
        assert abs(found.x - x).max() <= tolerance**0.5 * abs(x).max(), seed


@pytest.mark.parametrize("method", ["nids", "pg_extra"])
def test_the_baselines_reach_the_same_optimum(method):
    loss, regularizer, _, value = pooled(distributed.Logistic, 0)
    found = distributed.decentralized_gradient(
        loss, regularizer, Network.star(5), method=method
    )
    assert found.check().value == pytest.approx(value, rel=1e-6)
    assert found.rounds == found.vectors_sent == found.steps


def test_a_bad_beta_is_slow_and_never_falsely_solved():
    loss, regularizer, *_ = pooled(distributed.LeastSquares, 0)

    def solve(beta):
        return distributed.ds_admm(
            loss, regularizer, Network.ring(5), beta=beta, max_steps=50
        )

    found = jax.vmap(solve)(jnp.array([1e-20, 1e12, 1e30, -1.0]))
    assert found.status.tolist() == [Status.MAX_STEPS] * 3 + [Status.INVALID_INPUT]


def test_own_terms_on_a_pytree_with_a_constraint_for_each_node():
    centres, ceilings = np.arange(5.0), np.array([9.0, 9, 1.5, 9, 9])
    distance = distributed.Proximal(
        lambda x, c: abs(x["median"] - c) + (x["mean"] - c) ** 2 / 2,
        lambda z, step, c: {
            "median": z["median"] - jnp.clip(z["median"] - c, -step, step),
            "mean": (z["mean"] + step * c) / (1 + step),
        },
        centres**2,
    )
    below = distributed.Proximal(
        lambda x, top: 0.0,
        lambda z, step, top: z | {"mean": jnp.minimum(z["mean"], top)},
        ceilings,
    )

    def solve(x0):
        return distributed.ds_admm(distance, below, Network.ring(5), x0)

    found = solve({"mean": 0.0, "median": 0.0}).check()
    np.testing.assert_allclose([found.x["mean"], found.x["median"]], [1.5, 4], 1e-6)
    assert found.copies["mean"].shape == (5,)


def test_labels_of_another_kind_are_invalid_and_a_missing_derivative_raises():
    def solve(features, labels):
        loss = distributed.Hinge(features, labels)
        return distributed.ds_admm(loss, ElasticNet(l2=1.0), PATH)

    labels = 1.0 + (TARGETS > 0)
    assert jax.jit(solve)(FEATURES, labels).status == Status.INVALID_INPUT
    with pytest.raises(ValueError, match=r"targets must be labels.*got 2"):
        solve(FEATURES, labels)
    with pytest.raises(TypeError, match="has derivatives only"):
        jax.eval_shape(jax.grad(lambda x: solve(x, TARGETS > 0).x.sum()), FEATURES)


def test_raw_features_or_a_large_offset_are_not_falsely_solved():
    noise = np.random.default_rng(0).normal(size=(3, 8, 20))
    for centres, spreads, offset in (
        ((40, 170), (10, 10), 0),
        ((40, 5e4), (10, 2e4), 0),
        ((0, 0), (1, 1), 1e4),
    ):
        features = np.dstack([*noise[:2], np.zeros((8, 20))]) * [*spreads, 0]
        features, targets = (
            features + np.append(centres, 1),
            [2, -1, 0.3] @ noise.swapaxes(0, 1),
        )
        least = np.linalg.lstsq(features.reshape(-1, 3), targets.ravel())[1][0] / 320
        loss = distributed.LeastSquares(*map(np.float32, (features, targets + offset)))
        found = distributed.ds_admm(loss, None, PATH)
        assert found.value <= 1.05 * least if found.success else not offset


def test_an_unknown_that_is_exactly_0_has_its_derivative():
    def fit(targets):
        loss = distributed.LeastSquares(np.ones((8, 1, 1)), targets)
        return distributed.ds_admm(loss, None, PATH).x[0]

    np.testing.assert_allclose(jax.grad(fit)(np.zeros((8, 1))), 1 / 8)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_repeated_feature_is_solved_and_a_run_in_odd_units_goes_on(dtype):
    features = (FEATURES[..., [0, 1, 1]] * [1e-3, 50, 50]).astype(dtype)
    loss = distributed.LeastSquares(features, TARGETS.astype(dtype))
    found = distributed.ds_admm(loss, None, PATH).check()
    rows = features.reshape(-1, 3).astype(float)
    expected = rows @ np.linalg.lstsq(rows, TARGETS.ravel())[0]
    np.testing.assert_allclose(rows @ found.x, expected, atol=1e-2)
    assert distributed.ds_admm(loss, None, PATH, init=found).check().steps <= 2

import itertools

import chex
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize

from jaxopt_suite import Status, distributed
from jaxopt_suite.distributed._icgm._federated import Clients
from tests.distributed.problems import FEATURES, TARGETS, misfit

pytestmark = pytest.mark.usefixtures("x64")
DATA, KEY, START = (FEATURES, TARGETS), np.array([0, 1], np.uint32), np.ones(3)
HESSIANS = FEATURES.mT @ FEATURES / 3


def gradients(x):
    return HESSIANS @ np.asarray(x) - (TARGETS[:, None] @ FEATURES)[:, 0] / 3


def test_the_constants_are_the_norms_of_the_hessians():
    found = distributed.estimate_similarity(misfit, START, DATA, delegate=2)
    apart = HESSIANS - HESSIANS.mean(0)
    gap, variance, own = np.linalg.norm(
        [apart[2], (apart @ apart).mean(0), HESSIANS[2]], 2, (1, 2)
    )
    np.testing.assert_allclose(found, [gap, variance**0.5, own], rtol=0.02)


@pytest.mark.parametrize(
    "base", [distributed.SAGA(num_full_passes=0), distributed.SVRG(probability=0.0001)]
)
def test_an_estimator_is_unbiased_over_all_subsets(base):
    @jax.jit
    def estimates(subsets):
        clients = Clients(misfit, START, jax.device_put(DATA), (), 2, None)
        key = jax.random.wrap_key_data(KEY)
        _, state, _ = base.init(
            distributed.Round(START, START, subsets[3], key, clients)
        )

        def estimate(chosen):
            round = distributed.Round(-START, START, chosen, key, clients)
            return base.update(state, round, round.gradients(-START))[0]

        return jax.vmap(estimate)(subsets)

    found = estimates(np.array(list(itertools.combinations(range(8), 2))))
    assert np.std(found, 0).min() > 0.01
    np.testing.assert_allclose(np.mean(found, 0), gradients(-START).mean(0), 1e-12)


def test_with_all_clients_a_step_is_a_linear_solve_on_the_true_gradient(tmp_path):
    method = distributed.ICGM(
        misfit, clients_per_round=8, local_steps=200, proximal_weight=3.0
    )
    fresh = state = method.init(START, DATA, key=KEY)
    for _ in range(3):
        shifted = HESSIANS[0] + 3 * np.eye(3)
        expected = state.x - np.linalg.solve(shifted, gradients(state.x).mean(0))
        state = method.step(state, DATA, key=KEY)
        np.testing.assert_allclose(state.x, expected, 1e-9)
        np.testing.assert_allclose(state.gradient, gradients(state.x).mean(0), 1e-9)
    # Two full passes; in each step two sampled gradients, and the delegate's.
    assert state.ledger == (2, 3, 3, 2 + 3 * (2 + 201))
    eqx.tree_serialise_leaves(tmp_path / "state", state)
    restored = eqx.tree_deserialise_leaves(tmp_path / "state", fresh)
    chex.assert_trees_all_equal(
        *(method.step(x, DATA, key=KEY) for x in (restored, state))
    )


def penalized(x, own):
    (features, targets), present = own
    errors = jnp.where(present, features @ x["w"] - targets, 0)
    return (errors**2).sum() / 6 + (x["w"] ** 2 / (1 + x["w"] ** 2)).sum() / 4


@pytest.mark.parametrize(
    "estimator",
    ["rg_saga", "rg_svrg", "exact", distributed.SAGA(num_full_passes=0)],
    ids=["rg_saga", "rg_svrg", "exact", "saga"],
)
def test_a_non_convex_problem_with_an_empty_delegate_matches_scipy(estimator):
    parts = [(FEATURES[i, :i], TARGETS[i, :i]) for i in range(7)]
    features, targets = map(np.concatenate, zip(*parts, strict=True))
    expected = scipy.optimize.minimize(
        lambda w: (
            ((features @ w - targets) ** 2).sum() / 42 + (w**2 / (1 + w**2)).sum() / 4
        ),
        START,
        tol=1e-10,
    )
    data = distributed.stack_nodes(parts)
    found = distributed.icgm(
        penalized, {"w": START}, data, key=KEY, estimator=estimator
    ).check()
    np.testing.assert_allclose(found.x["w"], expected.x, atol=1e-6)
    chosen, random, delegate, _ = map(int, found.ledger)
    assert delegate == found.steps
    if estimator == "rg_svrg":
        assert chosen / 3 == pytest.approx(3 / 7 * random, rel=0.4)
    else:
        wanted = {"rg_saga": (6, delegate), "exact": (3 + 3 * delegate, 0)}
        assert (chosen, random) == (
            wanted[estimator] if isinstance(estimator, str) else (0, delegate + 1)
        )


def test_a_whole_equinox_model_within_a_budget():
    def loss(model, own):
        return ((jax.vmap(model)(own[0]) - own[1]) ** 2).mean()

    model = eqx.nn.MLP(3, "scalar", 4, 1, jnp.tanh, key=jax.random.key(0))
    found = distributed.icgm(loss, model, DATA, key=KEY, max_cost=200, prices=(10, 3))
    assert found.status == Status.MAX_STEPS
    assert found.ledger.cost(chosen=10, random=3) == 200
    pooled = FEATURES.reshape(-1, 3), TARGETS.ravel()
    assert found.value == pytest.approx(float(loss(found.x, pooled)))
    assert found.value < loss(model, pooled)


def test_the_baselines():
    def run(method, **settings):
        settings |= {"learning_rate": 0.02, "clients_per_round": 8, "max_steps": 2}
        return distributed.federated_baseline(
            misfit, START, DATA, key=KEY, method=method, **settings
        )

    def by_hand(steps, corrected):
        x, controls = START, np.zeros((8, 3))
        for _ in range(2):
            ends, correction = np.tile(x, (8, 1)), controls.mean(0) - controls
            for _ in range(steps):
                ends -= 0.02 * (
                    np.array([gradients(y)[i] for i, y in enumerate(ends)]) + correction
                )
            controls = corrected * ((x - ends) / (0.02 * steps) - correction)
            x = ends.mean(0)
        return x

    for found, expected, ledger in (
        (run("gradient_descent"), by_hand(1, False), (2, 0, 0, 2)),
        (run("fedavg", local_steps=5), by_hand(5, False), (0, 2, 0, 10)),
        (run("scaffold", local_steps=5), by_hand(5, True), (0, 2, 0, 10)),
    ):
        np.testing.assert_allclose(found.x, expected, 1e-10)
        assert found.ledger == ledger


def test_the_accuracy_does_not_follow_the_start():
    best = np.linalg.lstsq(FEATURES.reshape(-1, 3), TARGETS.ravel())[0]
    near, far = (
        distributed.icgm(misfit, x0, DATA, key=KEY, rtol=1e-5).check()
        for x0 in (best, best + 1e3)
    )
    assert near.steps == 0
    np.testing.assert_allclose(far.x, best, atol=1e-3)


def test_constants_that_follow_the_steps_beat_those_of_the_start():
    def logistic(x, rows):
        return jax.nn.softplus(-(rows @ x)).mean() + 1e-3 * x @ x

    data = np.random.default_rng(0).normal(1, 1, (8, 20, 3))
    start = np.zeros(3)
    fixed = distributed.estimate_similarity(logistic, start, data)
    tracked, plain = (
        distributed.icgm(logistic, start, data, key=KEY, similarity=x).check()
        for x in (None, fixed)
    )
    np.testing.assert_allclose(tracked.x, plain.x, 1e-5)
    assert 2 * tracked.ledger.cost() < plain.ledger.cost()

"""Learned policies and their certificate. The figures print with -s."""

import jax
import numpy as np
import pytest
import scipy.sparse
from jax.sharding import PartitionSpec

from jaxopt_suite import qp
from tests.support import assert_close, load_example, take, two_devices

pytestmark = [pytest.mark.claims, pytest.mark.usefixtures("x64")]
sample = load_example("qp/_families").sample
iterations = load_example("qp/_iterations")


@pytest.mark.parametrize(
    "name",
    [
        "random",
        "portfolio",
        "svm",
        "lasso",
        "huber",
        "breast_cancer_svm",
        "diabetes_lasso",
    ],
)
def test_a_trained_policy_takes_a_third_of_the_best_fixed_steps(name):
    results = load_example("qp/deep_flexqp").experiment(name)
    print(name, results)
    for steps in results.values():
        assert 3 * steps["learned"] <= steps["best fixed"]


@pytest.mark.parametrize("name", ["huber", "breast_cancer_svm", "diabetes_lasso"])
def test_the_general_policy_beats_the_plain_solver_on_what_it_never_saw(name):
    problems = sample(name, 100, seed=7, size=2)
    learned = iterations.steps_to_solve(problems, qp.DeepFlexQP.pretrained())
    plain = iterations.steps_to_solve(problems, None)
    print(name, "mean steps", learned.mean(), "against", plain.mean())
    # The plain solver tests only every 10 steps, so it is given 9 back.
    assert learned.mean() < plain.mean() - 9


def test_the_certificate_is_below_a_tenth_and_holds_on_fresh_problems():
    certificate, fresh = load_example("qp/certificate").experiment("random")
    print(
        certificate.bound, certificate.divergence, fresh[-1], certificate.budget(1e-4)
    )
    assert certificate.bound < 0.1
    assert (fresh <= certificate.bounds).all()


def test_the_certified_loss_is_that_of_the_solver():
    """The mean loss after 6 steps, from the tolerances that `solve_qp` then meets."""
    problems, policy = sample("svm", 20, seed=0), qp.DeepFlexQP.pretrained()
    exact = qp.StochasticPolicy(policy, 1e-9)
    certificate = qp.pac_bayes_bound(
        exact, exact, problems, key=jax.random.key(0), unroll_length=6
    )

    @jax.vmap
    def solved(rtol):
        settings = {"policy": policy, "rtol": rtol, "max_steps": 6}
        return jax.vmap(lambda x: qp.solve_qp(**x, **settings).success)(problems)

    tolerances = np.logspace(-8, 0, 81)
    assert 1 - solved(tolerances).mean() <= certificate.losses[-1]
    # A looser tolerance also lets the solver take more entries for zeros.
    loss = 1 - solved(np.minimum(tolerances, 1e-3)).mean()
    assert 0.1 < loss < 0.9
    assert float(certificate.losses[-1]) == pytest.approx(float(loss), abs=0.03)


def test_a_policy_keeps_gradients_and_passes_shard_map():
    problems, spec = sample("random", 2, seed=0), PartitionSpec("devices")

    def loss(problems, policy):
        return jax.vmap(lambda x: (qp.solve_qp(**x, policy=policy).x ** 3).sum())(
            problems
        )

    policy, specs = qp.DeepFlexQP.pretrained(), (spec, PartitionSpec())
    sharded = jax.shard_map(loss, mesh=two_devices(), in_specs=specs, out_specs=spec)
    assert_close(jax.jit(sharded)(problems, policy), loss(problems, None))
    slope = jax.jit(jax.grad(lambda *given: loss(*given).sum()))
    assert_close(slope(problems, policy), slope(problems, None))


def test_a_policy_serves_float32_and_the_matrix_free_path():
    policy = qp.DeepFlexQP.pretrained()
    problems = jax.tree.map(np.float32, sample("huber", 50, seed=0))
    steps = iterations.steps_to_solve(problems, policy)
    print("float32", np.median(steps), steps.max())
    assert np.median(steps) < 20
    q = take(sample("lasso", 1, seed=0), 0)["q"].repeat(70)
    found = qp.solve_qp(scipy.sparse.eye(len(q)), q, lb=-1, ub=1, policy=policy).check()
    assert_close(found.x, np.clip(-q, -1, 1), 1e-6)

import cvxpy as cp
import numpy as np
import pytest

from jaxopt_suite import distributed
from tests.support import data_path, load_example

pytestmark = pytest.mark.claims


def rounds_on_a9a(graph):
    example = load_example("distributed/decentralized_lasso")
    data = example.two_classes(data_path("libsvm/a9a.bz2"))
    results = example.experiment(data, example.networks()[graph], 6000)
    rounds = {name: example.rounds_to(*result) for name, result in results.items()}
    print(graph, rounds)
    return rounds


def test_the_default_beta_needs_a_fifth_of_the_rounds_of_tuned_nids():
    rounds = rounds_on_a9a("random")
    assert rounds["DS-ADMM"] <= min(2 * 150, rounds["NIDS"] / 5)


def test_the_default_beta_gets_there_on_a_ring():
    assert np.isfinite(rounds_on_a9a("ring")["DS-ADMM"])


@pytest.mark.usefixtures("x64")
def test_an_svm_equals_cvxpy_on_the_pooled_data():
    example = load_example("distributed/decentralized_lasso")
    features, labels = (
        x[:1620] for x in example.two_classes(data_path("libsvm/a9a.bz2"))
    )
    x = cp.Variable(123)
    hinge = cp.mean(cp.pos(1 - cp.multiply(labels, features @ x)))
    value = cp.Problem(cp.Minimize(hinge + 0.005 * cp.sum_squares(x))).solve(
        cp.CLARABEL
    )
    found = distributed.ds_admm(
        distributed.Hinge(features.reshape(30, 54, -1), labels.reshape(30, 54)),
        distributed.ElasticNet(l2=0.01),
        example.networks()["random"],
        rtol=1e-6,
    ).check()
    print(found, found.value - value, abs(found.x - x.value).max())
    assert float(found.value) == pytest.approx(value, abs=1e-6)
    np.testing.assert_allclose(found.x, x.value, atol=1e-3)

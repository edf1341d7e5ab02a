import numpy as np
import pytest

from tests.support import load_example

pytestmark = pytest.mark.claims


@pytest.mark.parametrize("order", [1, 2, 3, 4])
def test_the_bias_has_the_order_and_the_descent_nears_the_exact_one(order):
    example = load_example("solvers/feature_weights")
    data = example.load()
    coarse, fine = example.biases(data, order, (0.1, 0.025))
    slope = np.log(coarse / fine) / np.log(4)
    shared, separate = (example.tune(data, 100, order, x) for x in (True, False))
    print(f"p = {order}: {coarse=:.1e} {slope=:.2f} {shared=:.4f} {separate=:.4f}")
    assert slope == pytest.approx(order, abs=0.25)
    assert shared <= 0.116


def test_a_weight_for_each_feature_beats_the_best_single_one():
    example = load_example("solvers/feature_weights")
    data = example.load()
    short, long = (example.baselines(data, steps) for steps in (100, 1000))
    found = example.tune(data, 1000, 2, True)
    print(short, long, found)
    assert found < long["the best single weight"]


def test_learned_weights_find_the_wrong_labels():
    results, weights, wrong = load_example("solvers/data_cleaning").experiment(200)
    print(results, (weights[wrong] < 0.5).mean(), (weights[~wrong] < 0.5).mean())
    baseline = max(results["all labels trusted"], results["the clean set alone"])
    assert results["learned weights"] > baseline
    assert (weights[wrong] < 0.5).mean() > 0.9

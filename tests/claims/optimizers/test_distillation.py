import numpy as np
import pytest

from tests.support import load_example

pytestmark = pytest.mark.claims


@pytest.fixture(scope="module")
def results():
    example = load_example("optimizers/distillation")
    found = example.experiment(example.METHODS, seeds=3, steps=800)
    print(found)
    return found


@pytest.mark.parametrize("method", ["exact", "amortized", "features"])
def test_the_scale_of_a_loss_changes_nothing(results, method):
    assert (np.ptp(results[method], axis=0) <= [0.2, 0.005, 0.002, 0.01]).all()
    assert np.ptp(results["plain sum"][:, 1]) > 0.1


@pytest.mark.parametrize("method", ["exact", "amortized"])
def test_both_losses_and_the_accuracy_match_the_plain_sum(results, method):
    found, plain = results[method][1], results["plain sum"][1]
    assert (found[1:3] <= plain[1:3]).all()
    assert found[0] >= plain[0] - 1

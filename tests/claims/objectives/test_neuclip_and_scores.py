import numpy as np
import pytest

from tests.support import load_example

pytestmark = pytest.mark.claims


def test_neuclip_estimates_the_normalizer_best():
    example = load_example("objectives/neuclip")
    found = {name: example.run(name) for name in list(example.METHODS)[:3]}
    assert found["NeuCLIP"]["error"] <= found["moving average"]["error"] / 2
    assert found["NeuCLIP"]["error"] <= found["in-batch"]["error"] / 5
    assert found["NeuCLIP"]["recall"] >= 0.5


@pytest.mark.parametrize(
    ("name", "arriving"),
    [
        ("tight start at 4", 5),
        ("tight start at 6", 1),
        ("one ahead at 6", 1),
        ("random start at 6", 1),
        ("the same, large noise", 5),
    ],
)
def test_each_regime_has_its_outcome(name, arriving):
    distances = np.sort(load_example("objectives/score_regimes").descend(name)[0][-1])
    assert (distances[:arriving] < 0.1).all()
    assert (distances[arriving:] > 6).all()


def test_the_loss_falls_as_one_over_the_step():
    assert -1.3 < load_example("objectives/score_regimes").decay()[1] < -0.9

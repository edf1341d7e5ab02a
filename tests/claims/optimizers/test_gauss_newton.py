import numpy as np
import pytest

from tests.support import load_example

pytestmark = pytest.mark.claims
EARLY = pytest.mark.xfail(reason="23 / 17 steps: one sine is learnt sooner than theory")


@pytest.mark.parametrize("seed", [0, pytest.param(1, marks=EARLY), 2])
def test_gauss_newton_has_no_spectral_bias(seed):
    example = load_example("optimizers/spectral_bias")
    results = example.experiment(seed)
    steps = {name: example.steps_to_a_tenth(x) for name, x in results.items()}
    print(steps, [x[-1, -1] for x in results.values()])
    descent, second_order = steps["gradient descent"][:3], steps["Gauss-Newton"][:3]
    assert descent.max() >= 10 * descent.min()
    assert second_order.max() <= 1.3 * second_order.min() < np.inf


def test_levenberg_marquardt_groks_in_a_tenth_of_the_steps():
    runs = [(scale, seed) for scale in (4.0, 16.0) for seed in (0, 1)]
    example = load_example("optimizers/grokking")
    results = example.experiment(runs)
    slow, fast = (
        np.array([example.delay(*run) for run in x]) for x in results.values()
    )
    print(slow, fast, [x[..., -1] for x in results.values()])
    assert np.isfinite(slow).all()
    assert (fast <= slow / 10).all()


@pytest.fixture(scope="module")
def errors():
    example = load_example("optimizers/switch_to_adamw")
    results = example.experiment(3, 2000, example.FACTORS)
    print({name: records[-1] for name, records in results.items()})
    return {name: records[-1, 1] for name, records in results.items()}


def test_the_switch_generalises_as_well_as_either_part(errors):
    assert errors["LM, then AdamW"] <= min(errors["LM"], errors["AdamW"])


@pytest.mark.xfail(reason="here both learn the direction, and LM gets further")
def test_levenberg_marquardt_alone_generalises_worse(errors):
    assert errors["gradient descent"] < errors["LM"]

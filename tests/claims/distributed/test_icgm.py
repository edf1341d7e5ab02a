import pytest

from tests.support import data_path, load_example

pytestmark = pytest.mark.claims


@pytest.mark.parametrize("seed", [0, 1, 2])
def test_rg_saga_is_five_times_cheaper_than_tuned_gradient_descent(seed):
    example = load_example("distributed/federated")
    names = [*example.OURS, *example.BASELINES]
    found = example.ledgers(example.quadratics(seed), names, seed)
    print(found)
    ours = found["RG-SAGA"]
    assert ours.chosen_rounds == 20
    assert ours.random_rounds <= 200
    assert ours.cost(chosen=10) < found["RG-SVRG"].cost(chosen=10)
    assert 5 * ours.cost() <= found["gradient descent"].cost()


def test_mushrooms_and_a_network():
    example, path = (
        load_example("distributed/federated"),
        data_path("libsvm/mushrooms.bz2"),
    )
    found = example.ledgers(
        example.regression(path), [*example.OURS, *example.BASELINES]
    )
    losses = example.network(None, 300)
    print(found, losses)
    assert found["RG-SAGA"].cost() < found["gradient descent"].cost()
    assert losses["RG-SAGA"] < losses["gradient descent"]

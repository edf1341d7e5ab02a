import jax
import numpy as np
import pytest

from jaxopt_suite import search
from tests.support import data_path, load_example

pytestmark = pytest.mark.claims


@pytest.mark.parametrize(
    ("name", "bar", "mlp_bar"), [("arc_challenge", 2.5, 2.9), ("ifeval", 3.2, 3.5)]
)
def test_fifty_anchors_estimate_the_benchmark(name, bar, mlp_bar):
    example = load_example("search/sparse_eval")
    scores = load_example("search/_score_tables").read(
        str(data_path(f"llm_correctness/{name}.npz"))
    )
    error, tau = example.figures(example.held_out(scores, "default"))
    assert error <= bar
    assert tau >= 0.84
    assert example.figures(example.held_out(scores, "refined, MLP"))[0] <= mlp_bar


@pytest.mark.parametrize("name", ["arc_challenge", "ifeval"])
def test_missing_cells_raise_the_error_by_a_tenth_at_most(name):
    scores = load_example("search/_score_tables").read(
        str(data_path(f"llm_correctness/{name}.npz"))
    )

    def error(fraction, seed):
        rng, key = np.random.default_rng(seed), jax.random.key(seed)
        past, new = np.split(rng.permutation(scores), [len(scores) * 3 // 4])
        past = np.where(rng.random(past.shape) < fraction, np.nan, past)
        model = search.sparse_eval(past, 30, key=key, predictor="ridge")
        return abs(model(new[:, model.anchors]) - new.mean(1)).mean()

    errors = [np.mean([error(x, seed) for seed in range(8)]) for x in (0, 0.05, 0.3)]
    print(name, "with 0, 5% and 30% missing:", 100 * np.array(errors))
    assert errors[1] <= 1.1 * errors[0]

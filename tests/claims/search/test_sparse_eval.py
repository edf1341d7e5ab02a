import pytest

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

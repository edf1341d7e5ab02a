import pytest

from tests.support import load_example

pytestmark = pytest.mark.claims


def test_both_new_heads_are_no_worse_than_gram_schmidt():
    example = load_example("rotations/learned_rotations")
    kinds = "quaternion", "gram_schmidt", "two_vec", "quad_mobius"
    errors = {kind: example.tuned_errors(kind).mean() for kind in kinds}
    print(errors)
    worst = max(errors["two_vec"], errors["quad_mobius"])
    assert worst <= errors["gram_schmidt"]
    assert worst < errors["quaternion"] / 2


@pytest.mark.parametrize(("n", "paper"), [(3, 7.49), (100, 1.26)])
def test_the_exact_solvers_have_the_papers_error(n, paper):
    errors = load_example("rotations/registration").solver_errors(n, 2000)
    assert errors["sphere"] == pytest.approx(paper, rel=0.05)
    for name in "stereographic", "SciPy":
        assert errors[name] == pytest.approx(errors["sphere"], rel=1e-3)
    assert errors["sphere"] < errors["mobius"] < 2 * errors["sphere"]


def test_the_robust_form_survives_half_of_the_matches_being_wrong():
    example = load_example("rotations/registration")
    errors = example.outlier_errors(example.motorcycle(), 0.5, 200)
    assert errors["robust"].max() < 2 < errors["least squares"].mean()

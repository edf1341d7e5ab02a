import pytest

from jaxopt_suite import conformal
from tests.support import data_path, load_example

pytestmark = pytest.mark.claims


@pytest.mark.parametrize(
    ("name", "lengths"), [("protein", (15.78, 17.43)), ("concrete", (33.27, 35.64))]
)
def test_real_intervals_cover_and_are_short(name, lengths):
    example = load_example("conformal/intervals")
    X, y = example.load(str(data_path(f"uci_regression/{name}.npz")))
    found = example.summary([example.one_split(X, y, seed, True) for seed in range(20)])
    print(found)
    for method, length in zip(("linear CQR", "linear CMR"), lengths, strict=True):
        assert found[method][0] == pytest.approx(0.9, abs=0.015)
        assert found[method][1] == pytest.approx(length, rel=0.05)
    assert found["network CQR"][0] == pytest.approx(0.9, abs=0.015)
    assert found["linear CQR"][1] < found["linear CMR"][1]


def test_the_gap_falls_with_the_root_of_the_calibration_size():
    example, sizes = load_example("conformal/efficiency"), (50, 150, 500, 1500)
    assert (
        -0.6 < example.slope(sizes, [example.gap(20_000, m, 0.1) for m in sizes]) < -0.4
    )


@pytest.mark.parametrize("alpha", [0.2, 0.05])
def test_the_recommended_split_is_near_the_best(alpha):
    example = load_example("conformal/efficiency")
    best = min(example.gap(n, 4000 - n, alpha) for n in range(400, 4000, 800))
    n, m, *_ = conformal.recommend_split(4000, alpha)
    assert example.gap(int(n), int(m), alpha) <= 1.25 * best

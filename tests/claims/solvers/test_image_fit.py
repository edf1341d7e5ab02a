import pytest

from tests.support import load_example

pytestmark = pytest.mark.claims


def test_levenberg_marquardt_finds_more_detail_than_tuned_adam():
    example = load_example("solvers/image_fit")
    results = example.experiment(example.load_image(None, 40), 200, 5000)
    ours, adam = map(example.psnr, results.values())
    print(ours, adam)
    assert ours > adam

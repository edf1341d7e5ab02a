import numpy as np
import pytest

from tests.support import data_path, load_example

pytestmark = pytest.mark.claims


def test_the_gain_peaks_at_one_noise_scale_for_both_batch_sizes():
    text = data_path("text/tinyshakespeare.txt").read_bytes()
    example = load_example("editing/merging")
    results = example.experiment(text, list(example.SETTINGS), 2)
    for name, table in results.items():
        print(name, table.T.round(3), sep="\n")
    small, large = results["batch 16"][:, 0], results["batch 64"][:, 0]
    for gains in (small, large):
        assert example.SCALES[gains.argmax()] in (0.01, 0.02)
        assert gains.max() >= 0.02
        assert gains[-1] < 0
    np.testing.assert_allclose(small[:3], large[:3], atol=0.01)

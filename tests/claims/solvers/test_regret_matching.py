import numpy as np
import pytest

from tests.support import load_example

pytestmark = pytest.mark.claims


def test_plain_regret_matching_takes_exponentially_long_on_the_spiral():
    example = load_example("solvers/spiral_game")
    found = [example.rounds(example.climb(6, 1_500_000, x)) for x in example.VARIANTS]
    print(found)
    np.testing.assert_allclose(
        found, [np.inf, 1_450_671, 42, 38, 20], rtol=0.03, atol=1
    )


def test_rm_plus_solves_quadratics_untuned():
    example = load_example("solvers/spiral_game")
    for convex in (False, True):
        sweeps = example.quadratics(convex, [*example.VARIANTS][2:], 5)
        print(sweeps)
        assert np.isfinite(
            sweeps["RM+, alternating"] + sweeps["RM+, simultaneous"]
        ).all()

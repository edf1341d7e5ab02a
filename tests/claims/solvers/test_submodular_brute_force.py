import itertools

import pytest

from tests.solvers.test_submodular import (
    KINDS,
    PAIRS,
    PHI,
    compare_batches_with_greedy,
    compare_with_brute_force,
)

pytestmark = pytest.mark.claims


@pytest.mark.parametrize(
    ("phi", "kind"), [x for x in itertools.product(PHI, KINDS) if x not in PAIRS]
)
def test_brute_force_lies_between_the_value_and_the_bound(phi, kind):
    compare_with_brute_force(phi, kind)


@pytest.mark.parametrize("phi", PHI)
def test_batches_are_as_good_as_greedy_or_leave_it_to_the_ascent(phi):
    assert compare_batches_with_greedy(phi, 2000, 300.0) == 0
    assert compare_batches_with_greedy(phi, 20, 300.0) > 0 or phi != "sqrt"

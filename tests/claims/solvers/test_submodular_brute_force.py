import itertools

import pytest

from tests.solvers.test_submodular import KINDS, PAIRS, PHI, compare_with_brute_force

pytestmark = pytest.mark.claims


@pytest.mark.parametrize(
    ("phi", "kind"), [x for x in itertools.product(PHI, KINDS) if x not in PAIRS]
)
def test_brute_force_lies_between_the_value_and_the_bound(phi, kind):
    compare_with_brute_force(phi, kind)

"""Row S8: units do not matter. The problems are those of `make fuzz`."""

import pytest

from tests.contracts.cases import Solver, row
from tests.fuzz.harness import families

# The seed and the index of a further problem, of a kind that is seldom drawn.
RARE = {
    # A state without curvature, in small units: its row needs a large weight.
    ("control.solve_ocp: a pendulum", "float32"): (43, 29),
    # The first penalty is far too low, and an inexact QP hides that.
    ("control.safety_filter: a cart", "float32"): (43, 82),
}


@pytest.mark.parametrize(
    ("family", "dtype"),
    [
        # They share no program, so each may go to any process.
        pytest.param(family, dtype, id=label, marks=pytest.mark.xdist_group(label))
        for family in families()
        for dtype in family.floor
        if family.contract and (label := f"{family.name}-{dtype}")
    ],
)
def test_s8_units_do_not_matter(family, dtype):
    tally = family.run(dtype, seed=0)
    if rare := RARE.get((family.name, dtype)):
        tally += family.run(dtype, *rare)
    assert not tally.wrong, "\n".join(tally.wrong)
    assert tally.share() > 0
    assert tally.reaches(family.floor[dtype]), tally.verdicts


@row("S8", Solver)
def test_s8_every_solver_has_a_family(case):
    names = {family.name.partition(":")[0] for family in families()}
    assert case.name.partition(":")[0] in names

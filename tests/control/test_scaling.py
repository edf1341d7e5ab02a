"""A badly scaled problem in float32."""

import pytest

from jaxopt_suite import control
from tests.support import load_example


def test_a_slight_violation_at_a_high_price_is_not_called_infeasible():
    problem = load_example("control/_hock_schittkowski").PROBLEMS[106]
    found = control.solve_nlp(**problem.arguments()).check()
    assert found.x.dtype == "float32"
    assert float(found.value) == pytest.approx(problem.optimum, 1e-4)

import numpy as np
import pytest

from benchmarks.qp_problems import read_maros_meszaros, residuals
from jaxopt_suite import Status, qp
from tests.support import data_path, load_example

pytestmark = pytest.mark.claims


@pytest.mark.usefixtures("x64")
def test_maros_meszaros_is_solved_and_never_falsely():
    solved = 0
    for path in sorted(data_path("maros_meszaros").glob("*.npz")):
        p = read_maros_meszaros(path)
        found = qp.solve_qp(**p, rtol=0, atol=1e-6)
        if found.status == Status.NON_CONVEX:
            assert np.linalg.eigvalsh(p["P"].toarray())[0] < -1e-6, path.stem
            continue
        assert found.status <= Status.STALLED, path.stem
        if found.success:
            assert residuals(p, found.x, found.z).max() < 1e-6, path.stem
            solved += 1
    assert solved >= 36


def test_a_relaxed_answer_is_safer_than_none():
    results = load_example("qp/safety_filter").experiment(2000)
    relaxed, stops = ((clearance < 0).mean() for _, clearance, _ in results.values())
    assert relaxed < stops

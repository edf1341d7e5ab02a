"""`qp.solve_qp` on batches of other shapes, and on one that is partly infeasible."""

from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from benchmarks.harness import Figure, compare
from benchmarks.qp_peers import TOLERANCE, accurate, daqp, ours, qpax
from benchmarks.qp_problems import batch_errors, dense_batch
from jaxopt_suite import Status


def run() -> Iterator[Figure]:
    spoiled = dense_batch()
    infeasible = np.arange(256) % 10 == 0
    spoiled["G"][infeasible, 0] = -spoiled["G"][infeasible, 1]
    spoiled["h"][infeasible, 0] = -spoiled["h"][infeasible, 1] - 1

    def check_spoiled(results: dict[str, Any]) -> None:
        x, *_, status = map(np.asarray, results["default"])
        assert (status == np.where(infeasible, Status.INFEASIBLE, Status.SOLVED)).all()
        excess = np.maximum((spoiled["G"] @ x[..., None])[..., 0] - spoiled["h"], 0)
        np.testing.assert_allclose(excess.sum(1), infeasible, atol=TOLERANCE)
        for result in results.values():
            assert batch_errors(spoiled, *result[:3])[~infeasible].max() <= TOLERANCE

    for title, problem in {
        "256 QPs, 20 variables, 64 inequalities": dense_batch(256, 20, 4, 64),
        "32 QPs, 200 variables, 200 rows": dense_batch(32, 200, 40, 160),
        "256 QPs, 50 variables, a tenth infeasible": spoiled,
    }.items():
        check = check_spoiled if problem is spoiled else accurate(problem)
        with jax.enable_x64(True):
            calls = {"default": ours, "qpax": qpax, "DAQP": daqp}
            calls = {name: make(problem) for name, make in calls.items()}
            times = compare(title, calls, check_fn=check, rounds=5)
        for peer in ("qpax", "DAQP"):
            ratio = times[peer] / times["default"]
            yield Figure(f"{title}: times the speed of {peer}", ratio)

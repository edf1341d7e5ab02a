"""`least_squares_lm` and SciPy, both at their defaults, from far starts.

The problems are those of Moré, Garbow and Hillstrom, "Testing Unconstrained
Optimization Software", ACM TOMS 7, 1981, with the minima that they list.
"""

import collections
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize

from jaxopt_suite import Status, solvers
from tests.solvers.hard_fits import PROBLEMS, is_right

pytestmark = pytest.mark.claims


def outcomes(problem):
    """Yields each solver's name, start, point and claim of success."""
    fn, jacobian = jax.jit(problem.fn), jax.jit(jax.jacfwd(problem.fn))
    for factor in 1, 10, 100:
        start = problem.start_times(factor)
        if not np.isfinite(jnp.sum(fn(start) ** 2)):
            continue
        found = solvers.least_squares_lm(problem.fn, start)
        note = f"{Status(int(found.status)).name} in {found.steps}"
        yield "ours", factor, found.x, bool(found.success), note
        for method in "trf", "lm":
            with warnings.catch_warnings(action="ignore"):
                peer = scipy.optimize.least_squares(
                    lambda x: np.array(fn(x)),
                    start,
                    lambda x: np.array(jacobian(x)),
                    method=method,
                )
            yield method, factor, peer.x, peer.success, ""


@pytest.mark.timeout(1800)
@pytest.mark.usefixtures("x64")
def test_more_right_answers_and_fewer_false_successes_than_scipy():
    runs, right, false = (collections.Counter() for _ in range(3))
    for name, problem in PROBLEMS.items():
        for solver, factor, x, success, note in outcomes(problem):
            good = is_right(problem, x)
            runs[solver] += 1
            right[solver] += good and success
            false[solver] += success and not good
            if not (good and success):
                squares = jnp.sum(problem.fn(x) ** 2)
                print(f"{name} x{factor}, {solver}: {success} at {squares:.6g} {note}")
        jax.clear_caches()
    print(f"runs {runs}\nright {right}\nfalse successes {false}")
    assert right["ours"] > max(right["trf"], right["lm"])
    assert false["ours"] == 0 < min(false["trf"], false["lm"])

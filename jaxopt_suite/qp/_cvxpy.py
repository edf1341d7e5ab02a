"""`solve_qp` as a solver of CVXPY's."""

import functools
import time
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from jaxopt_suite._core import Status, checks, import_extra
from jaxopt_suite.qp._result import QPSolution
from jaxopt_suite.qp._solve import solve_qp

_SETTINGS = "method", "backend", "rtol", "atol", "max_steps", "progress"
# A point that has stalled with no larger residual is offered as inaccurate.
_INACCURATE = 1e-4


def cvxpy_solver(**settings: Any) -> Any:
    """Returns a solver for `cvxpy.Problem.solve`, for problems that reduce to a QP.

    It computes in float64, whatever JAX's setting, and fills in the dual values. A
    problem that is solved again starts from its last solution, unless you pass
    `warm_start=False`. `problem.solver_stats.extra_stats` is the `QPSolution`. It needs
    the extra `cvxpy`.

    `MAX_STEPS` becomes CVXPY's "user_limit", and `STALLED` "optimal_inaccurate" if the
    residual is under 1e-4. Any other failure raises `cvxpy.SolverError` with its cause.

    Args:
        **settings: Any of `method`, `backend`, `rtol`, `atol`, `max_steps` and
            `progress`, as for `solve_qp`. `problem.solve` takes them too.

    Examples:
        >>> import cvxpy as cp
        >>> from jaxopt_suite import qp
        >>> x = cp.Variable(2)
        >>> budget = cp.sum(x) <= 1
        >>> problem = cp.Problem(cp.Minimize(cp.sum_squares(x - [2, 1])), [budget])
        >>> print(round(problem.solve(solver=qp.cvxpy_solver()), 6), problem.status)
        2.0 optimal
        >>> print(x.value.round(6) + 0, round(float(budget.dual_value), 6))
        [1. 0.] 2.0
    """
    return _solver_class()(_checked(settings))


def _checked(settings: Mapping[str, Any]) -> Mapping[str, Any]:
    for name in settings:
        checks.choice("Each setting", name, _SETTINGS)
    return settings


def _solve(data: Any, init: QPSolution | None, settings: Any) -> QPSolution:
    keys = import_extra("cvxpy.settings", "cvxpy")
    names = keys.P, keys.Q, keys.F, keys.G, keys.A, keys.B
    given = (data[name] for name in (*names, keys.LOWER_BOUNDS, keys.UPPER_BOUNDS))
    with jax.enable_x64(True):
        return jax.device_get(solve_qp(*given, init=init, **settings))


def _cvxpy_status(found: QPSolution) -> str:
    cp, status = import_extra("cvxpy", "cvxpy"), Status(int(found.status))
    names = {
        Status.SOLVED: cp.OPTIMAL,
        Status.INFEASIBLE: cp.INFEASIBLE,
        Status.UNBOUNDED: cp.UNBOUNDED,
        Status.MAX_STEPS: cp.USER_LIMIT,
    }
    if status == Status.STALLED and found.residual <= _INACCURATE:
        return cp.OPTIMAL_INACCURATE
    if status not in names:
        raise cp.SolverError(f"{status.name}: {status.message}")
    return names[status]


@functools.cache
def _solver_class() -> Any:
    """Its base class is CVXPY's, which may not be installed."""
    keys, results, duals, qp_solver = (
        import_extra(f"cvxpy.{name}", "cvxpy")
        for name in (
            "settings",
            "reductions.solution",
            "reductions.solvers.utilities",
            "reductions.solvers.qp_solvers.qp_solver",
        )
    )

    class JaxoptSuite(qp_solver.QpSolver):
        BOUNDED_VARIABLES = True

        def __init__(self, settings: Mapping[str, Any]) -> None:
            super().__init__()
            self.settings = settings

        def name(self) -> str:
            return "JAXOPT_SUITE"

        def import_solver(self) -> None:
            pass

        def cite(self, data: Any) -> str:
            return "@misc{jaxopt_suite, title = {jaxopt\\_suite}}"

        def solve_via_data(
            self,
            data: Any,
            warm_start: bool,
            verbose: bool,
            solver_opts: Mapping[str, Any],
            solver_cache: Any = None,
        ) -> tuple[QPSolution, float]:
            cache = {} if solver_cache is None else solver_cache
            own = {k: v for k, v in solver_opts.items() if k != "use_quad_obj"}
            key = self.name(), data["n_var"], data["n_eq"], data["n_ineq"]
            init, start = cache.get(key) if warm_start else None, time.perf_counter()
            found = _solve(data, init, {**self.settings, **_checked(own)})
            cache[key] = found if found.success else None
            if verbose:
                print(found)
            return found, time.perf_counter() - start

        def invert(self, solution: tuple[QPSolution, float], inverse_data: Any) -> Any:
            found, seconds = solution
            status = _cvxpy_status(found)
            stats = {
                keys.SOLVE_TIME: seconds,
                keys.NUM_ITERS: int(found.steps),
                keys.EXTRA_STATS: found,
            }
            if status not in keys.SOLUTION_PRESENT:
                return results.failure_solution(status, stats)
            multipliers = {}
            for y, kind in (found.y, self.EQ_CONSTR), (found.z, self.NEQ_CONSTR):
                multipliers |= duals.get_dual_values(
                    np.array(y), duals.extract_dual_value, inverse_data[kind]
                )
            value = float(found.value) + inverse_data[keys.OFFSET]
            point = {inverse_data[self.VAR_ID]: np.array(found.x)}
            return results.Solution(status, value, point, multipliers, stats)

    return JaxoptSuite

"""`qp.solve_qp` and its peers, as calls that solve a batch and return x, y and z."""

import functools
import importlib
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import Array, lax

from benchmarks.qp_problems import Problem, batch_errors
from jaxopt_suite import qp

TOLERANCE = 1e-4


def ours(problem: Problem, **settings: Any) -> Callable[[], Any]:
    def one(p: Problem) -> tuple[Array, ...]:
        found = qp.solve_qp(**p, rtol=0, atol=TOLERANCE, **settings)
        return found.x, found.y, found.z, found.status

    return functools.partial(jax.jit(jax.vmap(one)), jax.device_put(problem))


def qpax(problem: Problem) -> Callable[[], Any]:
    """A loop, which is qpax's fastest on a CPU; its vmap can deadlock there."""
    solve = importlib.import_module("qpax").solve_qp

    def one(p: Problem) -> tuple[Array, ...]:
        x, _, z, y, *_ = solve(*(p[k] for k in "PqAbGh"), solver_tol=TOLERANCE)
        return x, y, z

    return functools.partial(
        jax.jit(lambda p: lax.map(one, p)), jax.device_put(problem)
    )


def daqp(problem: Problem) -> Callable[[], Any]:
    solve, b, h = importlib.import_module("daqp").solve, problem["b"], problem["h"]
    rows = np.concatenate([problem["A"], problem["G"]], 1)
    upper, lower = np.hstack([b, h]), np.hstack([b, np.full_like(h, -1e30)])
    sense = np.where(np.arange(upper.shape[1]) < b.shape[1], 5, 0).astype(np.intc)

    def call() -> tuple[np.ndarray, ...]:
        each = zip(problem["P"], problem["q"], rows, upper, lower, strict=True)
        found = [solve(*p, sense, primal_tol=TOLERANCE) for p in each]
        duals = np.array([info["lam"] for *_, info in found])
        return np.array([x for x, *_ in found]), *np.split(duals, [b.shape[1]], 1)

    return call


def elastiqp(problem: Problem) -> Callable[[], Any]:
    """Its default method, without the scaling that this workload can spare."""
    solve = importlib.import_module("elastiqp.jax").solve

    def one(p: Problem) -> tuple[Array, ...]:
        data = (p[k] for k in "PqGh")
        found = solve(*data, 1e4, A=p["A"], b=p["b"], eps_abs=TOLERANCE, ruiz=False)
        return found.x, found.y, found.z

    return functools.partial(jax.jit(jax.vmap(one)), jax.device_put(problem))


def moreau(problem: Problem) -> Callable[[], Any]:
    """Its batched active-set solver, with the sparsity pattern set up beforehand."""
    package = importlib.import_module("moreau")
    rows = np.concatenate([problem["A"], problem["G"]], 1)
    bounds = np.hstack([problem["b"], problem["h"]])
    (count, m, n), equalities = rows.shape, problem["b"].shape[1]

    def pattern(rows: int) -> tuple[np.ndarray, np.ndarray]:
        return n * np.arange(rows + 1), np.tile(np.arange(n), rows)

    cones = package.Cones(num_zero_cones=equalities, num_nonneg_cones=m - equalities)
    settings = package.Settings(
        solver="active_set",
        batch_size=count,
        active_set_settings=package.ActiveSetSettings(primal_tol=TOLERANCE),
    )
    solver = package.CompiledSolver(n, m, *pattern(n), *pattern(m), cones, settings)

    def call() -> tuple[np.ndarray, ...]:
        solver.setup(problem["P"].reshape(count, -1), rows.reshape(count, -1))
        found = solver.solve(problem["q"], bounds)
        return found.x, *np.split(found.z, [equalities], 1)

    return call


def piqp_solver(problem: Problem, tolerance: float) -> Any:
    """Returns PIQP's sparse solver, set up for a problem from `by_kind`."""
    solver = importlib.import_module("piqp").SparseSolver()
    solver.settings.eps_abs = solver.settings.eps_duality_gap_abs = tolerance
    solver.settings.eps_rel = solver.settings.eps_duality_gap_rel = 0
    names = "P", "q", "A", "b", "G", "h_lower", "h", "lb", "ub"
    solver.setup(*(problem[name] for name in names))
    return solver


def piqp_point(solver: Any) -> tuple[np.ndarray, np.ndarray]:
    """Solves, and returns x and all the multipliers."""
    solver.solve()
    found = solver.result
    parts = found.y, found.z_u - found.z_l, found.z_bu - found.z_bl
    return np.array(found.x), np.concatenate(parts)


def accurate(problem: Problem) -> Callable[[dict[str, Any]], None]:
    def check(results: dict[str, Any]) -> None:
        for name, result in results.items():
            error = batch_errors(problem, *result[:3]).max()
            assert error <= TOLERANCE, (name, error)

    return check

"""The Maros-Meszaros problems, beside PIQP."""

import functools
import importlib
from collections.abc import Iterator

import jax
import numpy as np

from benchmarks.harness import Figure, data_file, timed
from benchmarks.qp_problems import Problem, disguised, read_maros_meszaros, residuals
from jaxopt_suite import qp


def _piqp(p: Problem) -> tuple[np.ndarray, np.ndarray]:
    solver = importlib.import_module("piqp").SparseSolver()
    solver.settings.eps_abs = solver.settings.eps_duality_gap_abs = 1e-6
    solver.settings.eps_rel = solver.settings.eps_duality_gap_rel = 0
    equal, rows = p["h"] == p["h_lower"], p["G"].tocsr()
    equalities = rows[equal].tocsc(), p["h"][equal]
    others = rows[~equal].tocsc(), p["h_lower"][~equal], p["h"][~equal]
    solver.setup(p["P"], p["q"], *equalities, *others)
    solver.solve()
    z = np.zeros(len(equal))
    z[equal], z[~equal] = solver.result.y, solver.result.z_u - solver.result.z_l
    return np.array(solver.result.x), z


def _figures(title: str, problems: dict[str, Problem]) -> Iterator[Figure]:
    totals = np.zeros(5)
    for name, p in problems.items():
        solve = functools.partial(qp.solve_qp, **p, rtol=0, atol=1e-6)
        timed(solve)
        seconds, found = timed(solve)
        theirs, point = timed(functools.partial(_piqp, p))
        right = residuals(p, found.x, found.z).max() < 1e-6
        solved, wrong = found.success and right, found.success and not right
        if not solved:
            print(f"  {name}: {found}")
        totals += solved, wrong, residuals(p, *point).max() < 1e-6, seconds, theirs
    cause = "the P of VALUES is not semidefinite, so it is NON_CONVEX"
    yield Figure(f"{title}: solved to 1e-6", totals[0], at_least=36, known_miss=cause)
    yield Figure(f"{title}: falsely SOLVED", totals[1], at_most=0)
    yield Figure(f"{title}: solved by PIQP", totals[2])
    yield Figure(f"{title}: seconds without compilation", totals[3])
    yield Figure(f"{title}: seconds of PIQP", totals[4])


def run() -> Iterator[Figure]:
    if not (folder := data_file("maros_meszaros")):
        return
    given = {x.stem: read_maros_meszaros(x) for x in sorted(folder.glob("*.npz"))}
    rng = np.random.default_rng(0)
    others = {name: disguised(p, rng) for name, p in given.items()}
    with jax.enable_x64(True):
        figures = [*_figures("Maros-Meszaros", given), *_figures("rescaled", others)]
    yield from figures

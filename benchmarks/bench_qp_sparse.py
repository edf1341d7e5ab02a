"""A sparse portfolio of 20,000 variables, beside OSQP."""

import functools
import importlib
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from benchmarks.harness import Figure, timed
from benchmarks.qp_problems import portfolio, residuals
from jaxopt_suite import qp


def _portfolio() -> Iterator[Figure]:
    p = portfolio(19_800, 200)

    def ours(q: Any) -> tuple[Any, Any]:
        found = qp.solve_qp(**p | {"q": q}, rtol=0, atol=1e-3)
        return found.x, found.z

    def osqp() -> tuple[Any, Any]:
        solver = importlib.import_module("osqp").OSQP()
        data = (p[k] for k in ("P", "q", "G", "h_lower", "h"))
        solver.setup(*data, eps_abs=1e-3, eps_rel=0, max_iter=20_000, verbose=False)
        found = solver.solve(raise_error=False)
        return found.x, found.y

    compiled = jax.jit(ours).lower(p["q"]).compile()
    calls = {"default": functools.partial(compiled, p["q"]), "OSQP": osqp}
    for name, call in calls.items():
        seconds, point = timed(call)
        bar = 1e-3 if name == "default" else np.inf
        yield Figure(
            f"portfolio, {name}: residual", residuals(p, *point).max(), at_most=bar
        )
        yield Figure(f"portfolio, {name}: seconds", seconds)
    memory: Any = compiled.memory_analysis()
    yield Figure(
        "portfolio: work memory in GB", memory.temp_size_in_bytes / 1e9, at_most=2
    )


def run() -> Iterator[Figure]:
    with jax.enable_x64(True):
        figures = [*_portfolio()]
    yield from figures

"""Counts false `SOLVED` on problems with a known optimum, in ever worse units."""

import functools

import jax
import numpy as np
import pytest

from jaxopt_suite import qp

pytestmark = [pytest.mark.claims, pytest.mark.usefixtures("x64")]


def planted(rng, decades):
    """Returns a problem, and a function that gives a point's error in good units."""
    root, rows = rng.normal(size=(8, rng.choice([0, 3, 8]))), rng.normal(size=(14, 8))
    rows *= rng.uniform(size=rows.shape) < 0.6
    x, held = rng.normal(size=8), np.append([True, True], rng.uniform(size=12) < 0.5)
    P, upper = root @ root.T, rows @ x + ~held * rng.uniform(size=14)
    q = -P @ x - (held * rng.uniform(size=14)) @ rows
    lower = np.where(np.arange(14) < 2, upper, -np.inf)
    d, e, c = (10 ** rng.uniform(-decades, decades, size) for size in (8, 14, ()))

    def error(found):
        y = found * d
        values = [v @ P @ v / 2 + q @ v for v in (x, y)]
        broken = np.maximum(rows @ y - upper, lower - rows @ y).max()
        return max(broken, abs(values[1] - values[0]) / (1 + abs(values[0])))

    problem = {"P": c * P * d * d[:, None], "q": c * q * d, "G": e[:, None] * rows * d}
    bounds = {
        "h": e * upper,
        "h_lower": e * lower,
        "lb": (x - 3) / d,
        "ub": (x + 3) / d,
    }
    return problem | bounds, error


@pytest.mark.parametrize("backend", ["native", "jax"])
@pytest.mark.parametrize("dtype", ["float64", "float32"])
def test_solved_is_right_in_any_units(backend, dtype):
    solve = jax.jit(functools.partial(qp.solve_qp, backend=backend))
    for decades in (2, 3, 6):
        rng, solved, false = np.random.default_rng(0), 0, 0
        for _ in range(500):
            problem, error = planted(rng, decades)
            found = solve(**{k: v.astype(dtype) for k, v in problem.items()})
            if found.success:
                solved += 1
                false += error(np.array(found.x)) > (
                    1e-5 if dtype == "float64" else 5e-3
                )
        print(f"{backend} {dtype} 1e{decades}: {solved} SOLVED, {false} falsely")
        assert false == 0
        assert solved >= 490

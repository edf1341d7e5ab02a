"""Curve fits by `least_squares_lm`, optimistix and SciPy, to the same minimisers."""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optimistix as optx
import scipy.optimize

from benchmarks.harness import Figure, compare
from jaxopt_suite import solvers


def _peaks(x: Any, observed: Any, xp: Any = jnp) -> Any:
    heights, centres, widths = x.reshape(3, -1)
    offsets = (np.linspace(0, len(heights), len(observed))[:, None] - centres) / widths
    return xp.exp(-(offsets**2)) @ heights - observed


def _jacobian(x: np.ndarray, observed: np.ndarray, _: Any) -> np.ndarray:
    heights, centres, widths = x.reshape(3, -1)
    offsets = (np.linspace(0, len(heights), len(observed))[:, None] - centres) / widths
    bells = np.exp(-(offsets**2))
    slopes = 2 * heights * bells * offsets / widths
    return np.hstack([bells, slopes, slopes * offsets])


def _race(fits: int, peaks: int, points: int) -> Iterator[Figure]:
    rng = np.random.default_rng(0)
    start = np.concatenate(
        [np.ones(peaks), np.arange(peaks) + 0.5, np.full(peaks, 0.3)]
    )
    truths = start + rng.uniform(-0.1, 0.1, (fits, len(start)))
    batch = np.stack([_peaks(x, rng.normal(0, 0.02, points), np) for x in truths])
    on_device = jnp.asarray(batch)

    def ours(observed: jax.Array) -> jax.Array:
        return solvers.least_squares_lm(_peaks, start, args=(observed,), rtol=1e-5).x

    def theirs(observed: jax.Array) -> jax.Array:
        solver = optx.LevenbergMarquardt(rtol=1e-4, atol=1e-4)
        x0 = jnp.asarray(start)
        return optx.least_squares(_peaks, solver, x0, observed, throw=False).value

    def minpack(observed: np.ndarray) -> np.ndarray:
        arguments = observed, np
        return scipy.optimize.leastsq(_peaks, start, arguments, _jacobian)[0]

    def agree(results: dict[str, Any]) -> None:
        for name, x in results.items():
            np.testing.assert_allclose(x, results["SciPy"], atol=1e-5, err_msg=name)

    # On a CPU a loop serves both better than vmap, which waits for the slowest fit.
    def looped(fit: Any) -> Any:
        compiled = jax.jit(lambda batch: jax.lax.map(fit, batch))
        return lambda: compiled(on_device)

    title = f"{fits} x {points} points, {3 * peaks} unknowns"
    times = compare(
        f"Gaussian peaks in float64: {title}",
        {
            "least_squares_lm": looped(ours),
            "optimistix": looped(theirs),
            "SciPy": lambda: np.stack([minpack(x) for x in batch]),
        },
        check_fn=agree,
        rounds=7,
    )
    for peer in "optimistix", "SciPy":
        ratio = times[peer] / times["least_squares_lm"]
        yield Figure(f"least_squares_lm, {title}: speed-up over {peer}", ratio)


def run() -> Iterator[Figure]:
    with jax.enable_x64(True):
        figures = [*_race(1000, 2, 100), *_race(1, 50, 2000)]
    yield from figures

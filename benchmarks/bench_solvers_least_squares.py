"""Curve fits by `least_squares_lm`, optimistix and SciPy, to the same minimisers."""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optimistix as optx
import scipy.optimize

from benchmarks.harness import Figure, compare
from jaxopt_suite import solvers

_DERIVATIVES = "XLA's loops for the model's own derivatives take all of that budget"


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


def _optimistix(residual_fn: Any, start: np.ndarray) -> Any:
    """On a CPU a loop serves it better than vmap, which waits for the slowest fit."""

    def fit(observed: jax.Array) -> jax.Array:
        solver, x0 = optx.LevenbergMarquardt(rtol=1e-4, atol=1e-4), jnp.asarray(start)
        return optx.least_squares(residual_fn, solver, x0, observed, throw=False).value

    return jax.jit(functools.partial(jax.lax.map, fit))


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

    def minpack(observed: np.ndarray) -> np.ndarray:
        arguments = observed, np
        return scipy.optimize.leastsq(_peaks, start, arguments, _jacobian)[0]

    def agree(results: dict[str, Any]) -> None:
        for name, x in results.items():
            np.testing.assert_allclose(x, results["SciPy"], atol=1e-5, err_msg=name)

    title = f"{fits} x {points} points, {3 * peaks} unknowns"
    times = compare(
        f"Gaussian peaks in float64: {title}",
        {
            "least_squares_lm": functools.partial(jax.jit(jax.vmap(ours)), on_device),
            "optimistix": functools.partial(_optimistix(_peaks, start), on_device),
            "SciPy": lambda: np.stack([minpack(x) for x in batch]),
        },
        check_fn=agree,
        rounds=7,
    )
    for peer in "optimistix", "SciPy":
        label = f"least_squares_lm, {title}: speed-up over {peer}"
        bar = 2 if fits > 1 and peer == "optimistix" else -np.inf
        ratio = times[peer] / times["least_squares_lm"]
        yield Figure(label, ratio, bar, known_miss=_DERIVATIVES)


def _decays(fits: int) -> Iterator[Figure]:
    """A straight line has no best decay, and runs to the step limit."""
    rng, t, start = np.random.default_rng(0), np.linspace(0, 4, 40), np.r_[1, 1, 0.5]

    def decay(x: Any, observed: Any) -> jax.Array:
        return x[0] * jnp.exp(-x[1] * t) + x[2] - observed

    def ours(observed: jax.Array) -> Any:
        return solvers.least_squares_lm(decay, start, args=(observed,), rtol=1e-5)

    def agree(results: dict[str, Any]) -> None:
        clean, slowed, theirs = results.values()
        assert clean.success.all()
        assert slowed.steps[0] == 256
        np.testing.assert_allclose(slowed.x[1:], clean.x[1:], atol=1e-9)
        assert np.quantile(abs(clean.x - theirs), 0.99) < 1e-4

    truths = start * rng.uniform(0.6, 1.6, (fits, 3))
    batch = jax.vmap(decay)(truths, rng.normal(0, 0.02, (fits, len(t))))
    solve = jax.jit(jax.vmap(ours))
    calls = {
        "least_squares_lm": functools.partial(solve, batch),
        "with one straggler": functools.partial(solve, batch.at[0].set(1 - t / 4)),
        "optimistix": functools.partial(_optimistix(decay, start), batch),
    }
    title = f"{fits} decays of 40 points"
    clean, slowed, theirs = compare(title, calls, check_fn=agree, rounds=5).values()
    label = f"least_squares_lm, {title}"
    yield Figure(f"{label}: speed-up over optimistix", theirs / clean, 2)
    yield Figure(f"{label}: times as long with a straggler", slowed / clean, at_most=2)


def run() -> Iterator[Figure]:
    with jax.enable_x64(True):
        figures = [*_decays(8192), *_race(1000, 2, 100), *_race(1, 50, 2000)]
    yield from figures

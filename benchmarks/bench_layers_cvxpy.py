"""`CvxpyLayer` beside cvxpylayers, on a portfolio with factors and turnover costs."""

import functools
import importlib
from collections.abc import Callable, Iterator
from typing import Any

import cvxpy as cp
import jax
import numpy as np
from jax import Array

from benchmarks.harness import Figure, compare
from jaxopt_suite import layers

_ASSETS, _FACTORS, _BATCH = 100, 10, 256


def _problem(rng: np.random.Generator) -> tuple[cp.Problem, list[Any], list[Any]]:
    w, forecast, before = cp.Variable(_ASSETS), *(cp.Parameter(_ASSETS) for _ in "ab")
    loadings, own = rng.normal(0, 0.3, (_FACTORS, _ASSETS)), rng.uniform(1, 2, _ASSETS)
    risk = cp.sum_squares(loadings @ w) + cp.sum_squares(cp.multiply(own, w))
    gain = forecast @ w - risk - 0.02 * cp.norm1(w - before)
    problem = cp.Problem(cp.Maximize(gain), [cp.sum(w) == 1, w >= 0, w <= 0.1])
    return problem, [forecast, before], [w]


def _figures() -> Iterator[Figure]:
    rng, peer = np.random.default_rng(0), importlib.import_module("cvxpylayers.jax")
    problem = _problem(rng)
    forecasts, cotangent = 0.1 * rng.standard_normal((2, _BATCH, _ASSETS))
    before = rng.dirichlet(np.ones(_ASSETS), _BATCH)

    def both_passes(layer: Callable[..., Any], *values: Array) -> tuple[Array, Array]:
        weights, pullback = jax.vjp(lambda *x: layer(*x)[0], *values)
        return weights, pullback(cotangent)[0]

    def accurate(results: dict[str, Any]) -> None:
        """Against Clarabel, and its differences along the cotangent."""
        program, parameters, (w,) = problem

        def exact(i: int, move: float) -> np.ndarray:
            parameters[0].value = forecasts[i] + move * cotangent[i]
            parameters[1].value = before[i]
            program.solve(solver="CLARABEL", tol_gap_abs=1e-13, tol_gap_rel=1e-13)
            return w.value

        points = np.array([[exact(i, t) for t in (-1e-4, 0, 1e-4)] for i in range(16)])
        slopes = (points[:, 2] - points[:, 0]) / 2e-4  # the Jacobian is symmetric
        for name, (weights, gradient) in results.items():
            error = abs(weights[:16] - points[:, 1]).max()
            errors = abs(gradient[:16] - slopes).max(1) / abs(slopes).max(1)
            print(f"{name}: error {error:.0e}, of the gradient {np.median(errors):.0e}")
            assert error < 1e-3, name

    values = jax.device_put((forecasts, before))
    contenders = {
        "CvxpyLayer": jax.vmap(layers.CvxpyLayer(*problem)),
        "cvxpylayers, moreau": peer.CvxpyLayer(*problem, solver="MOREAU"),
        "cvxpylayers, diffcp": peer.CvxpyLayer(*problem, solver="DIFFCP"),
    }
    calls = {}
    for name, layer in contenders.items():
        fn = functools.partial(both_passes, layer)
        calls[name] = functools.partial(
            fn if "diffcp" in name else jax.jit(fn), *values
        )
    title = f"{_BATCH} portfolios of {_ASSETS} assets, forward and backward"
    ours, moreau, diffcp = compare(title, calls, check_fn=accurate, rounds=3).values()
    yield Figure("CVXPY layer: times the speed with moreau", moreau / ours, at_least=2)
    yield Figure("CVXPY layer: times the speed with diffcp", diffcp / ours, at_least=10)


def run() -> Iterator[Figure]:
    # Globally, as the peer's callbacks run on other threads.
    jax.config.update("jax_enable_x64", True)
    try:
        figures = [*_figures()]
    finally:
        jax.config.update("jax_enable_x64", False)
    yield from figures

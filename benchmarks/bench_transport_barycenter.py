"""An iteration of `sobolev_barycenter`, against POT's and ott-jax's entropic ones."""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import ot
from ott.geometry.grid import Grid
from ott.problems.linear.barycenter_problem import FixedBarycenterProblem
from ott.solvers.linear.discrete_barycenter import FixedBarycenter

from benchmarks.harness import Figure, compare
from examples.transport._densities import shapes
from jaxopt_suite import transport

SIDE, STEPS, WEIGHTS = 256, 20, np.array([2 / 3, 1 / 3])


def _pot(densities: Any, weights: Any) -> Any:
    return ot.bregman.convolutional_barycenter2d_debiased(
        densities, 5e-3, weights, numItermax=STEPS, stopThr=0, warn=False
    )


def _pot_on_jax(densities: np.ndarray) -> Any:
    with jax.enable_x64(True):  # its kernel underflows in float32
        return _pot(jnp.asarray(densities), jnp.asarray(WEIGHTS))


def _ott(densities: jax.Array, steps: int = STEPS) -> jax.Array:
    grid = Grid(grid_size=(SIDE, SIDE), epsilon=5e-3)
    problem = FixedBarycenterProblem(
        grid, densities.reshape(2, -1), jnp.asarray(WEIGHTS)
    )
    solver = FixedBarycenter(
        threshold=0,
        min_iterations=steps,
        max_iterations=steps,
        debiased=True,
        lse_mode=False,
    )
    return solver(problem).histogram


def _all_are_densities(results: dict[str, Any]) -> None:
    for name, result in results.items():
        np.testing.assert_allclose(np.sum(np.asarray(result)), 1, 0.1, err_msg=name)


def _to_otts_objective(densities: jax.Array) -> Figure:
    """Each gets the fewest steps that come within 0.1% of ott-jax's best objective."""

    def objective(x: jax.Array) -> float:
        x = x.reshape(SIDE, SIDE)
        distances = (transport.grid_wasserstein(y, x).value for y in densities)
        return float(WEIGHTS @ np.square([*distances]))

    def ours(steps: int) -> jax.Array:
        return transport.sobolev_barycenter(
            densities, WEIGHTS, rtol=0, max_steps=steps
        ).x

    theirs = functools.partial(jax.jit(_ott, static_argnums=1), densities)
    reached = {steps: objective(theirs(steps)) for steps in (10, 20, 30, 40, 80, 160)}
    goal = 1.001 * np.nanmin([*reached.values()])
    their_steps = min(steps for steps, value in reached.items() if value <= goal)
    steps = next(x for x in range(8, 300, 2) if objective(ours(x)) <= goal)
    calls = {
        f"Sobolev ascent, {steps} steps": lambda: ours(steps),
        f"ott-jax debiased, {their_steps} steps": lambda: theirs(their_steps),
    }
    title = f"To an objective of {goal:.6f}"
    mine, other = compare(title, calls, check_fn=_all_are_densities, rounds=3).values()
    cause = "its iterations are as cheap as ours, and it needs under twice as many"
    return Figure(
        "to ott-jax's objective: times its speed", other / mine, 2, known_miss=cause
    )


def run() -> Iterator[Figure]:
    densities = shapes(SIDE)[[0, 3]]
    single = jnp.asarray(densities)
    yield _to_otts_objective(single)

    def ours(backend: Any) -> jax.Array:
        return transport.sobolev_barycenter(
            single, WEIGHTS, rtol=0, max_steps=STEPS, backend=backend
        ).x

    calls = {
        "Sobolev ascent": functools.partial(ours, "native"),
        "Sobolev ascent, pure JAX": functools.partial(ours, "jax"),
        "POT debiased": functools.partial(_pot, densities, WEIGHTS),
        "POT debiased, on JAX arrays": functools.partial(_pot_on_jax, densities),
        "ott-jax debiased": functools.partial(jax.jit(_ott), single),
    }
    title = f"{STEPS} iterations on two shapes of {SIDE} x {SIDE}"
    times = compare(title, calls, check_fn=_all_are_densities, rounds=3)
    best = min(time for name, time in times.items() if name.startswith("POT"))
    label = "a barycenter iteration: times the speed of"
    yield Figure(f"{label} POT's", best / times["Sobolev ascent"], at_least=3)
    yield Figure(
        f"{label} ott-jax's", times["ott-jax debiased"] / times["Sobolev ascent"]
    )

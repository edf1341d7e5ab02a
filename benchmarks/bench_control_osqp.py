"""`control.solve_ocp` on 100 scenes, beside the same SQP with OSQP for its QPs."""

from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from benchmarks.harness import Figure, compare
from benchmarks.osqp_steps import on_osqp
from examples.control._vehicles import VEHICLES, scenes
from jaxopt_suite import control

# The fastest of a dozen settings that solved all of another set of scenes.
SETTINGS: dict[str, Any] = {
    "Dubins car": {"eps": 1e-2, "slack": 1e4},
    "quadrotor": {
        "eps": 1e-3,
        "slack": 1e3,
        "check_dualgap": False,
        "polish_refine_iter": 10,
    },
}


def vehicle(name: str, rounds: int) -> Iterator[Figure]:
    make_fn, dimensions = VEHICLES[name]
    batch, solved = scenes(100, dimensions, seed=0), {}

    def problem(scene: Any) -> dict[str, Any]:
        return make_fn(scene) | {"rtol": 1e-6, "max_steps": 50}

    def check(results: dict[str, Any]) -> None:
        solved.update({label: int(x.success.sum()) for label, x in results.items()})
        ours, theirs = results.values()
        # A few scenes end in other local minima.
        assert np.median(abs(ours.value / theirs.value - 1)) < 1e-4

    ours = jax.jit(jax.vmap(lambda scene: control.solve_ocp(**problem(scene))))
    theirs = on_osqp(problem, **SETTINGS[name])
    calls = {"solve_ocp": lambda: ours(batch), "on OSQP": lambda: theirs(batch)}
    # OSQP is called back from another thread, which would not see a local setting.
    before = jax.config.read("jax_enable_x64")
    jax.config.update("jax_enable_x64", True)
    try:
        times = compare(f"{name}, 100 scenes", calls, check_fn=check, rounds=rounds)
    finally:
        jax.config.update("jax_enable_x64", before)
    yield Figure(f"{name}: solved", solved["solve_ocp"], at_least=90)
    yield Figure(f"{name}: solved on OSQP", solved["on OSQP"])
    ratio = times["on OSQP"] / times["solve_ocp"]
    yield Figure(f"{name}: times the speed on OSQP", ratio, at_least=4)


def run() -> Iterator[Figure]:
    yield from vehicle("Dubins car", rounds=3)
    yield from vehicle("quadrotor", rounds=3)

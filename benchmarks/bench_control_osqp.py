"""`control.solve_ocp` on 100 scenes, beside the same SQP with OSQP for its QPs."""

from collections.abc import Iterable, Iterator
from typing import Any

import jax
import numpy as np

from benchmarks.harness import Figure, compare
from benchmarks.osqp_steps import on_osqp
from examples.control._vehicles import VEHICLES, scenes
from jaxopt_suite import control

# The fastest of a dozen settings, among those that solved about as many scenes.
POLISH = {"check_dualgap": False, "polish_refine_iter": 10}
SETTINGS: dict[str, Any] = {
    "Dubins car": {"eps": 1e-2, "slack": 1e3} | POLISH,
    "quadrotor": {"eps": 1e-3, "slack": 1e3} | POLISH,
}


def vehicle(name: str) -> Iterator[Figure]:
    make_fn, dimensions = VEHICLES[name]
    batch, solved = scenes(100, dimensions, seed=0), []

    def problem(scene: Any) -> dict[str, Any]:
        return make_fn(scene) | {"rtol": 1e-6, "max_steps": 50}

    def check(results: dict[str, Any]) -> None:
        ours, theirs = results.values()
        solved.extend([np.asarray(ours.success), np.asarray(theirs.success)])
        # A few scenes end in other local minima.
        assert np.median(abs(ours.value / theirs.value - 1)) < 1e-4

    ours = jax.jit(jax.vmap(lambda scene: control.solve_ocp(**problem(scene))))
    theirs = on_osqp(problem, **SETTINGS[name])

    def speed(title: str, batch: Any) -> Figure:
        calls = {"solve_ocp": lambda: ours(batch), "on OSQP": lambda: theirs(batch)}
        times = compare(title, calls, check_fn=check, rounds=2)
        ratio = times["on OSQP"] / times["solve_ocp"]
        return Figure(f"{title}: times the speed on OSQP", ratio, at_least=4)

    yield speed(f"{name}, 100 scenes", batch)
    yield Figure(f"{name}: solved", int(solved[0].sum()), at_least=90)
    yield Figure(f"{name}: solved on OSQP", int(solved[1].sum()))
    # A failure takes all its steps, which flatters the other side.
    both = np.resize(np.flatnonzero(solved[0] & solved[1]), 100)
    yield speed(
        f"{name}, scenes that both solve", jax.tree.map(lambda x: x[both], batch)
    )


def run(names: Iterable[str] = VEHICLES) -> Iterator[Figure]:
    # OSQP is called back from another thread, which would not see a local setting.
    before = jax.config.read("jax_enable_x64")
    jax.config.update("jax_enable_x64", True)
    try:
        for name in names:
            yield from vehicle(name)
    finally:
        jax.config.update("jax_enable_x64", before)

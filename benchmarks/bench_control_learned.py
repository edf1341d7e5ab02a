"""`control.solve_ocp` with a learned policy, beside the same SQP on other QP methods.

Those are the ADMM with the best fixed parameters, our interior point, and OSQP.
"""

import functools
from collections.abc import Iterable, Iterator
from typing import Any

import jax
import numpy as np

from benchmarks.harness import Figure, compare
from benchmarks.osqp_steps import on_osqp
from examples.control._policies import SETTINGS, best_fixed, plan, train
from examples.control._vehicles import VEHICLES, scenes
from jaxopt_suite import qp

# The fastest of a dozen settings, among those that solved about as many scenes.
POLISH = {"check_dualgap": False, "polish_refine_iter": 10}
OSQP: dict[str, Any] = {
    "Dubins car": {"eps": 1e-2, "slack": 1e3} | POLISH,
    "quadrotor": {"eps": 1e-3, "slack": 1e3} | POLISH,
}
BUDGET, FIXED_BUDGET, SCENES = 10, 200, 30


def vehicle(name: str) -> Iterator[Figure]:
    problem_fn, dimensions = VEHICLES[name]
    batch, others = scenes(SCENES, dimensions, seed=0), scenes(100, dimensions, seed=1)
    met = plan(problem_fn, others, key=jax.random.key(0)).subproblem
    learned = train(met, qp.DeepFlexQP.pretrained())
    fixed = best_fixed(problem_fn, batch, FIXED_BUDGET)
    osqp = on_osqp(lambda scene: problem_fn(scene) | SETTINGS, **OSQP[name])
    calls = {
        "learned": functools.partial(plan, problem_fn, batch, learned, BUDGET),
        "fixed ADMM": functools.partial(plan, problem_fn, batch, fixed, FIXED_BUDGET),
        "interior point": functools.partial(plan, problem_fn, batch),
        "OSQP": functools.partial(osqp, batch),
    }
    solved = {}

    def check(results: dict[str, Any]) -> None:
        for label, found in results.items():
            solved[label] = int(found.success.sum())
            steps = (
                f"{found.steps.mean():.1f} steps, {found.qp_steps.mean():.0f} in QPs"
            )
            print(f"  {label}: {solved[label]} solved, {steps}")
            # A few scenes end in other local minima.
            assert np.median(abs(found.value / results["learned"].value - 1)) < 1e-4

    times = compare(f"{name}, {SCENES} scenes", calls, check_fn=check, rounds=2)
    for label in ("learned", "interior point"):
        yield Figure(f"{name}, {label}: solved", solved[label], at_least=0.9 * SCENES)
    cause = "the network and the SQP's own work outweigh the steps that it saves"
    for peer, target in (("OSQP", 10), ("fixed ADMM", 2)):
        label, speed = f"{name}, learned: times the speed on {peer}", times[peer]
        yield Figure(label, speed / times["learned"], target, known_miss=cause)
    speed = times["OSQP"] / times["interior point"]
    yield Figure(f"{name}, interior point: times the speed on OSQP", speed, at_least=4)


def run(names: Iterable[str] = VEHICLES) -> Iterator[Figure]:
    # OSQP is called back from another thread, which would not see a local setting.
    before = jax.config.read("jax_enable_x64")
    jax.config.update("jax_enable_x64", True)
    try:
        for name in names:
            yield from vehicle(name)
    finally:
        jax.config.update("jax_enable_x64", before)

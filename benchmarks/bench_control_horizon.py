"""How the time of an iteration of `control.solve_ocp` grows with the horizon."""

import functools
from collections.abc import Iterator
from typing import Any

import jax

from benchmarks.harness import Figure, compare
from examples.control._vehicles import dubins_car, scenes
from jaxopt_suite import control


def run() -> Iterator[Figure]:
    batch, found = scenes(10, 2, seed=0), {}

    @jax.jit(static_argnames="horizon")
    def solve(batch: Any, horizon: int) -> control.OCPSolution:
        one = functools.partial(control.solve_ocp, rtol=1e-4, max_steps=50)
        return jax.vmap(lambda x: one(**dubins_car(x, horizon)))(batch)

    def check(results: dict[str, Any]) -> None:
        found.update(results)
        assert all(x.success.sum() >= 5 for x in results.values()), results

    with jax.enable_x64(True):
        calls = {f"horizon {x}": functools.partial(solve, batch, x) for x in (50, 500)}
        times = compare("Dubins car, 10 scenes", calls, check_fn=check, rounds=2)
        counts = {
            "an SQP step": [int(x.steps.sum()) for x in found.values()],
            "a step of its QPs": [int(x.qp_steps.sum()) for x in found.values()],
        }
    for label, result in found.items():
        solved, cause = int(result.success.sum()), "a contact slides along a fine grid"
        name = f"Solved of 10 at {label}, in 50 steps"
        yield Figure(name, solved, at_least=10, known_miss=cause * ("500" in label))
    for label, steps in counts.items():
        short, long = (t / n for t, n in zip(times.values(), steps, strict=True))
        yield Figure(f"Horizon 50: ms for {label}", 1e3 * short)
        yield Figure(f"Horizon 500 against 50: {label}", long / short, 5, 15)

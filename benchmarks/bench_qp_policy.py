"""The wall time of learned policies, beside fixed parameters and the other methods."""

import functools
from collections.abc import Iterator
from typing import Any

import jax

from benchmarks.harness import Figure, compare
from examples.qp._families import sample
from examples.qp._iterations import TOLERANCE, best_fixed, solve_all
from jaxopt_suite import qp


@jax.jit
def default(problems: Any) -> qp.QPSolution:
    return jax.vmap(lambda x: qp.solve_qp(**x, rtol=TOLERANCE))(problems)


def check(results: dict[str, Any]) -> None:
    for name, found in results.items():
        assert found.success.all(), name
        print(f"  {name}: {found.steps.mean():.1f} steps")


def contenders(name: str) -> dict[str, Any]:
    """Policies trained on small problems, and parameters tuned on large ones."""
    small, key = sample(name, 500, seed=0), jax.random.key(0)
    policies = {
        f"learned, factors every {every}": qp.train_policy(
            small,
            key=key,
            init=qp.DeepFlexQP(key=key, refactor_every=every),
            num_steps=300,
        )
        for every in (1, 4)
    }
    return policies | {"best fixed": best_fixed(sample(name, 10, seed=1, size=5))}


def timings(name: str, policies: dict[str, Any]) -> Iterator[Figure]:
    problems = jax.device_put(sample(name, 32, seed=1, size=5))
    calls = {
        label: functools.partial(solve_all, problems, policy)
        for label, policy in (policies | {"plain ADMM, kernel": None}).items()
    }
    calls["default method, kernel"] = functools.partial(default, problems)
    times = compare(f"32 {name} problems, 5x the size", calls, check_fn=check, rounds=5)
    for label in list(policies)[:2]:
        ratio = times["best fixed"] / times[label]
        yield Figure(f"{name}, {label}: times the speed of the best fixed", ratio)


def run() -> Iterator[Figure]:
    with jax.enable_x64(True):
        yield from timings("svm", contenders("svm"))

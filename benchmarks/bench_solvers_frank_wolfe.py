"""Logistic regression on mushrooms in an L1 ball, to a certified gap of 1e-4."""

import functools
from collections.abc import Iterator
from typing import Any

import jax.numpy as jnp

from benchmarks.harness import Figure, compare, data_file
from examples.solvers import _libsvm
from jaxopt_suite import sets, solvers


def _check(results: dict[str, Any]) -> None:
    print({name: int(found.check().steps) for name, found in results.items()}, "steps")
    values = [found.value for found in results.values()]
    assert max(x.lower_bound for x in results.values()) <= min(values)


def run() -> Iterator[Figure]:
    if not (path := data_file("libsvm/mushrooms.bz2")):
        return
    rows = jnp.asarray(_libsvm.signed_rows(str(path)), jnp.float32)
    for radius, bar in (20, 6), (2, 0.9), (1.5, 0.9), (1, 0.9), (0.6, 0.9):
        solve = functools.partial(
            solvers.frank_wolfe,
            _libsvm.mean_loss,
            sets.L1Ball(radius),  # pyright: ignore[reportCallIssue]
            jnp.zeros(rows.shape[1]),
            args=(rows,),
            rtol=0,
            atol=1e-4,
            max_steps=200_000,
        )
        contenders = {
            "optimistic": solve,
            "vanilla": functools.partial(solve, method="vanilla"),
        }
        times = compare(
            f"Radius {radius}",
            contenders,
            check_fn=_check,
            rounds=1 if radius > 2 else 9,
        )
        ratio = times["vanilla"] / times["optimistic"]
        yield Figure(
            f"frank_wolfe, radius {radius}: optimistic over vanilla", ratio, bar
        )

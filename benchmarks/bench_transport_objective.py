"""The time to the objective that POT's debiased barycenter ends with."""

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np

from benchmarks.harness import Figure, compare
from examples.transport._densities import PAPER, entropic, objective, shapes
from jaxopt_suite import transport

# A network simplex judges both results, which limits the size.
SIDE = 64


def _speedup(weights: np.ndarray) -> float:
    densities, weights = shapes(SIDE)[weights > 0], weights[weights > 0]
    theirs = functools.partial(entropic, densities, weights, debiased=True)
    goal, reached = objective(theirs(), densities, weights), np.inf

    def ours(steps: int) -> Any:
        return transport.sobolev_barycenter(
            densities, weights, rtol=0, max_steps=steps
        ).x

    steps = 10
    while reached > goal:
        if (steps := 2 * steps) > 1000:
            return 0
        reached = objective(ours(steps), densities, weights)
    times = compare(
        f"Weights {weights.round(2)}: objective {reached:.6f}, POT's {goal:.6f}",
        {f"Sobolev ascent, {steps} steps": lambda: ours(steps), "POT debiased": theirs},
        check_fn=lambda results: None,  # both were judged above
        rounds=3,
    )
    return times["POT debiased"] / next(iter(times.values()))


def run() -> Iterator[Figure]:
    least = min(_speedup(np.array(weights)) for weights in PAPER)
    yield Figure(
        "to POT's last objective: times its speed, at worst", least, at_least=1
    )
